"""Tumour purity and cellularity from H&E slides, on Cytomine and on disk."""

import os

__version__ = "0.1.0"

# ONNX Runtime reports usage to its maker unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
