"""Tumour purity and cellularity from H&E slides, on Cytomine and on disk."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import CellularityError

if TYPE_CHECKING:
    from .api import Analysis, predict

__all__ = ["Analysis", "CellularityError", "predict"]
__version__ = "0.3.0"
TILE_PX = 2048  # the default, at the model's scale

# ONNX Runtime reports usage to its maker unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    """The API is imported when it is first used, so that the command line starts fast."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".api", __name__), name)
