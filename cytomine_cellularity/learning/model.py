"""The model file: arrays and JSON in a NumPy archive, never a pickle. docs/formats.md describes it."""

import hashlib
import io
import json
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import CellularityError
from ..nuclei.classes import CLASSES
from ..nuclei.network import FEATURES_VERSION, Network
from ..slides.slide import Box
from .classifier import Classifier

FORMAT_VERSION = 1
SHIPPED = Path(__file__).parent / "shipped.npz"


@dataclass(frozen=True)
class Reference:
    """A sample of the nuclei behind a model, so that retraining can keep what it knows and check that it did."""

    features: NDArray[np.float16]
    allowed: NDArray[np.bool_]  # (nucleus, class): the classes that its label allows
    dataset: NDArray[np.str_]
    patient: NDArray[np.str_]
    set_aside: NDArray[np.bool_]  # from a patient that neither the network nor the classifier learned from


@dataclass(frozen=True)
class Model:
    title: str
    network: Network
    classifier: Classifier
    cell_margin_um: float  # how far a malignant cell reaches beyond its nucleus
    calibration: dict[str, list[float]]  # slope and intercept, for "purity" and "cellularity" if they have one
    reference: Reference
    validation: dict[str, float]
    origin: dict[str, Any]

    @cached_property
    def name(self) -> str:
        """The title, and a digest of all that decides a result: two models of one name give the same numbers."""
        settings = json.dumps([self.network.threshold, self.cell_margin_um, self.calibration], sort_keys=True)
        parts = (
            self.network.trunk,
            self.network.heads,
            self.classifier.weights.tobytes(),
            self.classifier.bias.tobytes(),
        )
        return f"{self.title}-{hashlib.sha256(b''.join(parts) + settings.encode()).hexdigest()[:8]}"

    def calibrated(self, score: str, raw: float | None) -> float | None:
        """A raw 0 stays 0: no correction may report tumour where no malignant nucleus was found."""
        if not raw or score not in self.calibration:
            return raw
        slope, intercept = self.calibration[score]
        return min(1.0, max(0.0, slope * raw + intercept))

    def to_bytes(self) -> bytes:
        header = {
            "format_version": FORMAT_VERSION,
            "method": "network",
            "features_version": FEATURES_VERSION,
            "classes": CLASSES,
            "threshold": self.network.threshold,
        } | {key: getattr(self, key) for key in _HEADER_FIELDS}
        blobs = {"header": json.dumps(header).encode(), "trunk": self.network.trunk, "heads": self.network.heads}
        arrays: dict[str, Any] = {key: np.frombuffer(blob, np.uint8) for key, blob in blobs.items()}
        for part in ("classifier", "reference"):
            arrays |= {f"{part}.{key}": array for key, array in asdict(getattr(self, part)).items()}
        np.savez_compressed(file := io.BytesIO(), allow_pickle=False, **arrays)
        return file.getvalue()


_HEADER_FIELDS = ("title", "cell_margin_um", "calibration", "validation", "origin")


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
                network=Network(archive["trunk"].tobytes(), archive["heads"].tobytes(), float(header["threshold"])),
                classifier=Classifier(*(archive[f"classifier.{part.name}"] for part in fields(Classifier))),
                reference=Reference(*(archive[f"reference.{part.name}"] for part in fields(Reference))),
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
    blank = model.network.find_nuclei(
        np.zeros((side, side, 3), np.uint8), Box(0, 0, side, side), np.full(2, 1.0 * side)
    )
    probabilities = model.classifier.probabilities(np.ones((1, blank.features.shape[1]), np.float32))
    if probabilities.shape != (1, len(CLASSES)) or not np.isfinite(probabilities).all():
        raise ValueError("its classifier gives no probabilities")
