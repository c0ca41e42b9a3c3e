"""The container's entry point."""

import sys

from cytomine_cellularity.cli import main

if __name__ == "__main__":
    # Cytomine puts a descriptor's whole command line after the entry point, and by custom that starts with these.
    main(sys.argv[3:] if sys.argv[1:3] == ["python", "run.py"] else sys.argv[1:])
