"""The container's entry point."""

import os
import sys
import tempfile

from cytomine_cellularity.cli import main
from cytomine_cellularity.cli.task import INPUTS

if __name__ == "__main__":
    # Cytomine puts a descriptor's whole command line after the entry point, and by custom that starts with these.
    arguments = sys.argv[3:] if sys.argv[1:3] == ["python", "run.py"] else sys.argv[1:]
    if not arguments and INPUTS.is_dir():  # the App Engine passes only files
        arguments = ["task"]
    # The home may be missing, or the host's, with its own settings for matplotlib.
    with tempfile.TemporaryDirectory() as os.environ["MPLCONFIGDIR"]:
        main(arguments)
