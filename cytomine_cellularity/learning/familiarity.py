"""Whether an image is like those that a model learned from, in its stain, its focus and the size of its nuclei."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..nuclei.appearance import STAIN_FEATURES
from ..nuclei.network import HEIGHT_FEATURE, Network
from ..scores.verdict import PIXEL_SIZE, SOFT_FOCUS, UNFAMILIAR
from .model import Model

FEWEST_NUCLEI, _FEWEST_TO_LEARN_FROM = 30, 10
# With their own hospital left out, 99% of the training patients lie nearer than this to another.
_FURTHEST_STAIN = 1.2
_HEIGHT_SLACK = 0.05  # labelled nuclei, which are all that the model keeps, have higher peaks than the rest
_SOFTEST = 0.4  # 98% of the training patients are sharper
_LARGEST_DOUBLINGS = 0.6  # beyond every set-aside patient, and short of the usual mistake: 20× for 40×, or the reverse
_USUAL_AREA_UM2 = 34.0


@dataclass(frozen=True)
class Look:
    """Sums over an image's nuclei."""

    nuclei: int = 0
    log_area_um2: float = 0.0
    log_sharpness: float = 0.0
    features: NDArray[Any] | float = 0.0

    @classmethod
    def of(cls, features: NDArray[Any], area_um2: NDArray[np.float64], sharpness: NDArray[np.float32]) -> "Look":
        log_area, log_sharpness = np.log(np.vstack([area_um2, sharpness]).clip(1e-3)).sum(axis=1)
        return cls(len(features), log_area, log_sharpness, features.sum(axis=0, dtype=float))

    def __add__(self, other: "Look") -> "Look":
        return Look(*map(operator.add, vars(self).values(), vars(other).values()))


def flags_of(look: Look, model: Model) -> list[str]:
    if look.nuclei < FEWEST_NUCLEI:
        return []
    features = np.divide(look.features, look.nuclei)
    if model.scale_probe:
        doublings = np.dot(model.scale_probe, np.append(features, 1))
    else:  # area alone, which takes more large cancer cells for a wrong scale
        doublings = (look.log_area_um2 / look.nuclei - np.log(_USUAL_AREA_UM2)) / np.log(4)
    raised = {
        # The published methods bring every slide to one stain, and keep no record of the original.
        UNFAMILIAR: isinstance(model.method, Network) and _is_unfamiliar(features, model),
        SOFT_FOCUS: look.log_sharpness / look.nuclei < np.log(_SOFTEST),
        PIXEL_SIZE: abs(doublings) > _LARGEST_DOUBLINGS,
    }
    return [flag for flag, holds in raised.items() if holds]


def _is_unfamiliar(features: NDArray[np.float64], model: Model) -> bool:
    """Its stain is far from every patient and labelled image that the model knows, or its nuclei are less plain."""
    patients = _means(model.reference.features, model.reference.patient)
    known = np.vstack([patients, _means(model.examples.features, model.examples.image)])
    spread = np.cov(patients[:, STAIN_FEATURES].T)
    spread += 0.003 * np.diag(spread).mean() * np.eye(len(spread))  # the channels nearly repeat each other
    gaps = (known - features[HEIGHT_FEATURE:])[:, STAIN_FEATURES].T
    distance = np.sqrt((gaps * np.linalg.solve(spread, gaps)).mean(axis=0).min())
    return bool(distance > _FURTHEST_STAIN or features[HEIGHT_FEATURE] < known[:, HEIGHT_FEATURE].min() - _HEIGHT_SLACK)


def _means(features: NDArray[np.float16], source: NDArray[np.str_]) -> NDArray[np.float64]:
    _, group, counts = np.unique(source, return_inverse=True, return_counts=True)
    sums = np.array([np.bincount(group, column, len(counts)) for column in features[:, HEIGHT_FEATURE:].T])
    return np.asarray((sums / counts).T[counts >= _FEWEST_TO_LEARN_FROM])
