"""What the set-aside patients decide: the detection threshold and the interval. They also give the model's figures."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from ..analysis.scan import Parallelism, Scanner
from ..classes import BENIGN, CLASSES, MALIGNANT
from ..methods.examples import is_right
from ..methods.method import MPP, Method
from ..methods.network.features import HEIGHT
from ..methods.nuclei import Nuclei
from ..model import Model
from ..slides.local import ArraySlide
from ..slides.slide import Rgb
from ..slides.tiling import BLOCK_PX
from ..training.calibration import fit_purity_bias
from ..training.labelling import match
from .fields import Field

_THRESHOLDS = np.arange(20, 46) / 100
LOWEST_THRESHOLD = float(_THRESHOLDS[0])
_EPITHELIAL = [MALIGNANT, BENIGN]
_FEWEST_FOR_A_PURITY = 50


@dataclass(frozen=True)
class Found:
    """The nuclei found in a field's labelled part, and the classes that their labels allow."""

    field: Field
    features: NDArray[np.float32]
    allowed: NDArray[np.bool_]
    matched: NDArray[np.bool_]  # to a label, with or without a class
    labels: NDArray[np.bool_]  # the classes allowed by every label there, found or not


def nuclei_of(method: Method, rgb: Rgb, mpp: float = MPP) -> Nuclei:
    """Of a whole field at `mpp`, with positions at the method's scale."""
    scanner = Scanner(ArraySlide(rgb), (mpp, mpp), method, Parallelism(1, 0))
    window = scanner.box.aligned(BLOCK_PX).grown(method.halo_px)
    return method.for_slide(scanner)(scanner.read(window), window, scanner.grid.size)


def found_in(field: Field, model: Model, nuclei: Nuclei | None = None) -> Found:
    """`nuclei` are the field's own, if they are known already."""
    nuclei = nuclei_of(model.method, field.rgb, field.mpp) if nuclei is None else nuclei
    corner, opposite = field.labelled_box.reshape(2, 2) * field.mpp
    found_um, true_um = nuclei.centre * MPP, field.xy * field.mpp
    inside, truth = (((xy >= corner) & (xy <= opposite)).all(axis=1) for xy in (found_um, true_um))
    rows, labels = match(found_um[inside], true_um[truth])
    allowed = np.ones((inside.sum(), len(CLASSES)), bool)
    allowed[rows] = field.allowed[truth][labels]
    return Found(field, nuclei.features[inside], allowed, np.isin(np.arange(len(allowed)), rows), field.allowed[truth])


def validated(model: Model, fields: Sequence[Field]) -> Model:
    """With its best threshold, its error between patients and its figures. It must not have learned from `fields`."""
    candidates = [nuclei_of(model.method, field.rgb, field.mpp) for field in fields]
    (height,) = model.method.columns([HEIGHT])

    def by_set(threshold: float) -> dict[str, list[Found]]:
        sets = defaultdict(list)
        for field, nuclei in zip(fields, candidates, strict=True):
            sets[field.dataset].append(found_in(field, model, nuclei[nuclei.features[:, height] > threshold]))
        return sets

    # Over all nuclei, or the one patient of tnbc would count as much as a whole set.
    threshold = float(max(_THRESHOLDS, key=lambda at: _detection_f1(list(chain(*by_set(at).values())))))
    figures, epithelium = {}, []
    for name, found in by_set(threshold).items():
        figures[f"{name}.detection_f1"] = _detection_f1(found)
        if len(patients := _shares(found, model, [MALIGNANT])):
            # Which epithelium is malignant enters an interval as doubt, and must not count twice.
            epithelium.append(_shares(found, model, _EPITHELIAL))
            figures[f"{name}.accuracy_3_classes"] = _accuracy(found, model)
            figures[f"{name}.purity_error"] = float(np.abs(patients[:, 0] - patients[:, 1]).mean())
    line, patient_error = fit_purity_bias(np.vstack(epithelium))
    return replace(
        model,
        method=replace(model.method, threshold=threshold),
        calibration={"purity": line} if line else {},
        patient_error=patient_error,
        validation={name: round(value, 3) for name, value in sorted(figures.items())},
    )


def _detection_f1(found: Sequence[Found]) -> float:
    return (
        2
        * sum(int(part.matched.sum()) for part in found)
        / sum(len(part.features) + len(part.labels) for part in found)
    )


def _accuracy(found: Sequence[Found], model: Model) -> float:
    """With both kinds of epithelium as one class."""
    allowed, features = np.vstack([part.allowed for part in found]), np.vstack([part.features for part in found])
    known = ~allowed.all(axis=1)
    allowed[:, _EPITHELIAL] = allowed[:, _EPITHELIAL].any(axis=1, keepdims=True)
    return float(is_right(allowed, model.classifier.calls(features))[known].mean())


def _shares(found: Sequence[Found], model: Model, classes: list[int]) -> NDArray[np.float64]:
    """Each patient's counted and labelled share of these classes, and nuclei. In a tumour, epithelial is malignant."""
    sums: defaultdict[str, NDArray[np.int64]] = defaultdict(lambda: np.zeros(4, np.int64))
    for part in found:
        # A nucleus whose label has no class counts on neither side.
        called = np.isin(model.classifier.calls(part.features[~(part.matched & part.allowed.all(axis=1))]), classes)
        if len(known := np.asarray(part.labels[~part.labels.all(axis=1)][:, classes].any(axis=1))):
            sums[part.field.patient] += [called.sum(), len(called), known.sum(), len(known)]
    counts = np.array([row for row in sums.values() if row[[1, 3]].min() >= _FEWEST_FOR_A_PURITY]).reshape(-1, 4)
    return np.column_stack([counts[:, ::2] / counts[:, 1::2], counts[:, 1]])
