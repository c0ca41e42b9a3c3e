"""python -m cytomine_cellularity"""

from .cli import main

main()
