"""The model file: arrays and JSON in a NumPy archive, never a pickle. docs/formats.md describes it."""

import hashlib
import io
import json
from dataclasses import asdict, astuple, dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import CellularityError
from ..nuclei.classes import CLASSES
from ..nuclei.network import FEATURES_VERSION, Network
from ..nuclei.table import Nuclei
from ..slides.slide import Box
from .classifier import Classifier
from .examples import Examples, Reference

FORMAT_VERSION = 1
SHIPPED = Path(__file__).parent / "shipped.npz"


@dataclass(frozen=True)
class Model:
    title: str
    method: Network
    classifier: Classifier
    cell_margin_um: float  # how far a malignant cell reaches beyond its nucleus
    calibration: dict[str, list[float]]  # slope and intercept, for "purity" and "cellularity" if they have one
    reference: Reference
    examples: Examples  # what users taught it
    two_class: bool  # its users only tell cancer from the rest, so it reports no more than that
    validation: dict[str, Any]
    origin: dict[str, Any]

    @property
    def labels(self) -> tuple[str, ...]:
        """What it writes for each of `CLASSES`."""
        return tuple("non-cancer" if self.two_class and name != "malignant" else name for name in CLASSES)

    def classify(self, nuclei: Nuclei) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """For all nuclei of a window: each one's index in `CALLS`, and the probability of each class."""
        return self.classifier.classify(nuclei.features)

    @property
    def name(self) -> str:
        return f"{self.title}-{self.digest}"

    @cached_property
    def digest(self) -> str:
        """Of all that decides a result: two models with one digest give the same numbers."""
        settings = json.dumps(
            [self.method.threshold, self.cell_margin_um, self.calibration, self.labels], sort_keys=True
        )
        parts = [self.method.trunk, self.method.heads, *(array.tobytes() for array in astuple(self.classifier))]
        return hashlib.sha256(b"".join(parts) + settings.encode()).hexdigest()[:8]

    def to_bytes(self) -> bytes:
        header = {
            "format_version": FORMAT_VERSION,
            "method": "network",
            "features_version": FEATURES_VERSION,
            "classes": CLASSES,
            "threshold": self.method.threshold,
        } | {key: getattr(self, key) for key in _HEADER_FIELDS}
        blobs = {"header": json.dumps(header).encode(), "trunk": self.method.trunk, "heads": self.method.heads}
        arrays: dict[str, Any] = {key: np.frombuffer(blob, np.uint8) for key, blob in blobs.items()}
        for part in _PARTS:
            arrays |= {f"{part}.{key}": array for key, array in asdict(getattr(self, part)).items()}
        np.savez_compressed(file := io.BytesIO(), allow_pickle=False, **arrays)
        return file.getvalue()


_HEADER_FIELDS = ("title", "cell_margin_um", "calibration", "two_class", "validation", "origin")
_PARTS: dict[str, Any] = {"classifier": Classifier, "reference": Reference, "examples": Examples}


def calibrated(raw: float, line: list[float] | None) -> float:
    """A raw 0 stays 0: no correction may report tumour where no malignant nucleus was found."""
    return min(1.0, max(0.0, line[0] * raw + line[1])) if raw and line else raw


def load_model(path: Path | None = None) -> Model:
    """The model in this file, or the shipped one."""
    path = path or SHIPPED
    return parse_model(path.read_bytes(), str(path))


def parse_model(content: bytes, source: str) -> Model:
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as archive:
            header = json.loads(archive["header"].tobytes())
            _check_versions(header, source)
            model = Model(
                method=Network(archive["trunk"].tobytes(), archive["heads"].tobytes(), float(header["threshold"])),
                **{
                    name: kind(*(archive[f"{name}.{part.name}"] for part in fields(kind)))
                    for name, kind in _PARTS.items()
                },
                **{key: header[key] for key in _HEADER_FIELDS},
            )
        _try_out(model)
    except CellularityError:
        raise
    except Exception as error:  # zipfile, zlib, NumPy and ONNX Runtime each have their own
        raise CellularityError(f"{source} is damaged, or not a cytomine-cellularity model: {error}") from error
    return model


def _check_versions(header: dict[str, Any], source: str) -> None:
    known = {"format_version": FORMAT_VERSION, "method": "network", "features_version": FEATURES_VERSION}
    for key, value in (known | {"classes": list(CLASSES)}).items():
        if header[key] != value:
            raise CellularityError(f"{source} has {key} {header[key]}, and this release reads {value}. Upgrade it.")


def _try_out(model: Model) -> None:
    """Parts that do not fit together fail here, and not halfway through a slide."""
    side = 32
    blank = model.method.find_nuclei(np.zeros((side, side, 3), np.uint8), Box(0, 0, side, side), np.full(2, 1.0 * side))
    probabilities = model.classifier.probabilities(np.ones((1, blank.features.shape[1]), np.float32))
    if probabilities.shape != (1, len(CLASSES)) or not np.isfinite(probabilities).all():
        raise ValueError("its classifier gives no probabilities")
