"""A model and its file: arrays and JSON in a NumPy archive, never a pickle. docs/formats.md describes the file."""

import hashlib
import io
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from .classes import CLASSES
from .errors import CellularityError
from .methods import METHODS, method_class
from .methods.examples import Examples, Patients, Reference
from .methods.method import Called, Classifier, Method
from .methods.nuclei import Nuclei

FORMAT_VERSION = 3
SHIPPED = Path(__file__).parent / "shipped.npz"
UNMEASURED_ERROR = 0.2  # about what the published methods reach
# Beyond these, tissue gets a flag. A model holds its own; these are for those of formats 1 and 2, and untrained ones.
USUAL_LIMITS = {
    "stain_distance": 1.2,  # with their hospital left out, 99% of the training patients lie nearer than this to another
    "confidence_slack": 0.05,  # labelled nuclei, which are all that a model keeps, have higher peaks than the rest
    "sharpness": 0.4,  # 98% of the training patients are sharper
    "blurred": 0.25,  # a part that is less sharp is left out
    # Log2 of the zoom: beyond every set-aside patient, and short of taking 20× for 40× or the reverse.
    "small_nuclei": 0.6,
    "large_nuclei": 0.6,
    "stain_strength": 0.38,  # paler than nearly all training patients
    "exposure_slack": 0.0,  # how far the lamp, the amount of stain and sharpening are left out of `stain_distance`
}
_CELL_MARGIN_UM = 5.5  # Peikari's dilation of size 11, as the radius of a disc
_ARRAY_FIELDS = ("classifier", "reference", "examples")
_DESCRIPTION = ("format_version", "title", "validation", "origin", "former_digests")  # decides no output

Header = dict[str, Any]
Arrays = dict[str, Any]


@dataclass(frozen=True)
class Model:
    """All that turns pixels into scores. The fields after `examples` are the file's header, under their own names."""

    method: Method
    classifier: Classifier
    reference: Reference  # empty unless the classifier is pretrained
    examples: Examples  # what users taught it
    title: str
    two_class: bool = False  # it reports only cancer and the rest, since its users or its method tell no more
    cell_margin_um: float = _CELL_MARGIN_UM  # how far a malignant cell reaches beyond its nucleus
    calibration: dict[str, list[float]] = field(default_factory=dict)  # slope and intercept, by kind of score
    patient_error: float = UNMEASURED_ERROR  # the standard deviation of purity's error over held-out patients
    doubt: list[float] = field(default_factory=lambda: [0.0, 0.0])  # between these log odds of malignant, it is unsure
    nest_gap_um: float = 0.0  # narrower gaps between malignant cells count as tumour
    # From a nucleus's features to the log odds that it looks too small, and too large. A row is a rectified unit:
    # its weights, its bias, and its part in those two.
    # Format 2 has one flat list, which gives log2 of the zoom.
    scale_probe: list[Any] = field(default_factory=list)
    limits: dict[str, float] = field(default_factory=USUAL_LIMITS.copy)
    validation: dict[str, Any] = field(default_factory=dict)
    origin: dict[str, Any] = field(default_factory=dict)
    former_digests: dict[str, str] = field(default_factory=dict)  # by digest: what formats 1 and 2 named it by

    @property
    def labels(self) -> tuple[str, ...]:
        """What it writes for each of `CLASSES`."""
        return _labels(self.two_class)

    @property
    def name(self) -> str:
        """For people, and for results to cite. To tell whether two models give the same outputs, compare `digest`."""
        return f"{self.title}-{self.former_digests.get(self.digest, self.digest)}"

    @cached_property
    def digest(self) -> str:
        """Of all in the file but its description: two models with one digest give the same outputs."""
        header, arrays = self._contents()
        settings = {key: value for key, value in header.items() if key not in _DESCRIPTION}
        return _digest((arrays[key] for key in sorted(arrays)), settings)

    @cached_property
    def measuring_digest(self) -> str:
        """The same without the calibration: two models with one such digest find and classify the same nuclei."""
        return replace(self, calibration={}, patient_error=0.0).digest

    def classify(self, nuclei: Nuclei) -> Called:
        """Give it all nuclei of a window, since a method may judge each by its neighbours."""
        return self.method.corrected(nuclei, self.classifier.classify(nuclei.features))

    def refitted(self, examples: Examples, patients: Patients) -> Classifier:
        """The classifier that its method learns from these labels, in place of the model's own."""
        return self.method.fit(self.classifier, self.reference, examples, patients)

    def to_bytes(self) -> bytes:
        header, arrays = self._contents()
        arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
        np.savez_compressed(file := io.BytesIO(), allow_pickle=False, **arrays)
        return file.getvalue()

    def _contents(self) -> tuple[Header, Arrays]:
        settings = {part.name: getattr(self.method, part.name) for part in fields(self.method)}
        arrays = {key: np.frombuffer(value, np.uint8) for key, value in settings.items() if isinstance(value, bytes)}
        for part in _ARRAY_FIELDS:
            arrays |= {f"{part}.{key}": array for key, array in vars(getattr(self, part)).items()}
        header = _identity(type(self.method)) | {key: value for key, value in settings.items() if key not in arrays}
        header["features"] = self.method.feature_names
        return header | {key: getattr(self, key) for key in _HEADER_FIELDS}, arrays


_HEADER_FIELDS = [part.name for part in fields(Model) if part.name not in ("method", *_ARRAY_FIELDS)]


def calibrated(raw: float, line: list[float] | None) -> float:
    """A share on the line (slope, intercept), within 0 to 1. A raw 0 stays 0: no correction may invent tumour."""
    return min(1.0, max(0.0, line[0] * raw + line[1])) if raw and line else raw


def load_model(path: Path | None = None) -> Model:
    """The model in this file, or the shipped one."""
    path = path or SHIPPED
    return parse_model(path.read_bytes(), str(path))


def starting_model(method_name: str) -> Model:
    """What one of `METHODS` is before any user's label: the shipped model, or one that knows nothing."""
    if not (untrained := method_class(method_name).untrained()):
        return load_model()
    count, doubt = len(untrained[0].feature_names), list(untrained[0].first_doubt)
    return Model(*untrained, Reference.none(count), Examples.none(count), method_name, doubt=doubt)


def parse_model(content: bytes, source: str) -> Model:
    """From a file of any format so far. Raises `CellularityError`, naming `source`, if it is damaged or too new."""
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as archive:
            arrays = dict(archive)
        header = json.loads(arrays.pop("header").tobytes())
        former_digest = _migrate(header, arrays) if header["format_version"] in (1, 2) else None
        method_type = method_class(header["method"] if header.get("method") in METHODS else METHODS[0])
        for key, known in _identity(method_type).items():
            if header[key] != known:
                raise CellularityError(f"{source} has {key} {header[key]}, and this release reads {known}. Upgrade it.")
        types: dict[str, Any] = dict(
            zip(_ARRAY_FIELDS, (method_type.classifier_type, Reference, Examples), strict=True)
        )
        model = Model(
            method_type.from_stored(header, arrays),
            *(kind(*(arrays[f"{name}.{part.name}"] for part in fields(kind))) for name, kind in types.items()),
            **{key: header[key] for key in _HEADER_FIELDS},
        )
        # Parts that do not fit together fail here, and not halfway through a slide.
        names = list(model.method.feature_names)
        probabilities = model.classifier.probabilities(np.ones((1, len(names)), np.float32))
        fits = probabilities.shape == (1, len(CLASSES)) and np.isfinite(probabilities).all()
        if not fits or header.get("features", names) != names:
            raise ValueError("its classifier does not fit its features")
    except CellularityError:
        raise
    except Exception as error:  # zipfile, zlib, NumPy and ONNX Runtime each have their own
        raise CellularityError(f"{source} is damaged, or not a cytomine-cellularity model: {error}") from error
    return replace(model, former_digests={model.digest: former_digest}) if former_digest else model


def _migrate(header: Header, arrays: Arrays) -> str:
    """Bring the contents of a file of format 1 or 2 up to date. Returns the digest by which stored results name it."""
    named_by = [arrays[key] for key in ("trunk", "heads") if key in arrays]
    named_by += [array for key, array in arrays.items() if key.startswith("classifier.")]
    settings = [
        float(header["threshold"]),
        header["cell_margin_um"],
        header["calibration"],
        _labels(header["two_class"]),
    ]
    if header["format_version"] == 1:  # all such files hold one network, and these are its figures
        header |= {"halo_px": 128, "patient_error": 0.11, "scale_probe": []}
    header |= {"format_version": FORMAT_VERSION, "limits": USUAL_LIMITS.copy(), "former_digests": {}}
    header |= {"doubt": [0.0, 0.0], "nest_gap_um": 0.0}
    if "trunk" in arrays:
        arrays |= {"tissue_network": np.empty(0, np.uint8), "classifier.malignancy": np.empty(0, np.float32)}
    if "classifier.stromal_ratio" in arrays:
        arrays["classifier.ratio_column"] = np.array(0)
    return _digest(named_by, settings)


def _identity(method: type[Method]) -> Header:
    """What a file must say for this release to read it."""
    versions = {"format_version": FORMAT_VERSION, "method": method.name, "features_version": method.features_version}
    return versions | {"classes": list(CLASSES)}


def _labels(two_class: bool) -> tuple[str, ...]:
    return tuple("non-cancer" if two_class and name != "malignant" else name for name in CLASSES)


def _digest(arrays: Iterable[Any], settings: object) -> str:
    parts = [*(array.tobytes() for array in arrays), json.dumps(settings, sort_keys=True).encode()]
    return hashlib.sha256(b"".join(parts)).hexdigest()[:8]
