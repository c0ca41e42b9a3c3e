"""Whether an image is like those that a model learned from, in its stain and in the size of its nuclei."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..nuclei.appearance import STAIN_FEATURES
from ..nuclei.network import Network
from ..scores.verdict import PIXEL_SIZE, UNFAMILIAR
from .model import Model

_FEWEST_NUCLEI, _FEWEST_TO_LEARN_A_STAIN = 30, 10
# With their own hospital left out, 99% of the training patients lie nearer than this to another.
_FURTHEST_STAIN = 1.2
_LARGEST_DOUBLINGS = 0.5  # halfway to the usual mistake, which is 20× for 40× or the reverse
_USUAL_AREA_UM2 = 34.0


@dataclass(frozen=True)
class Look:
    """Sums over an image's nuclei."""

    nuclei: int = 0
    log_area_um2: float = 0.0
    features: NDArray[Any] | float = 0.0

    @classmethod
    def of(cls, features: NDArray[Any], area_um2: NDArray[np.float64]) -> "Look":
        return cls(len(features), float(np.log(area_um2).sum()), features.sum(axis=0, dtype=float))

    def __add__(self, other: "Look") -> "Look":
        return Look(self.nuclei + other.nuclei, self.log_area_um2 + other.log_area_um2, self.features + other.features)


def flags_of(look: Look, model: Model) -> list[str]:
    if look.nuclei < _FEWEST_NUCLEI:
        return []
    # The published methods bring every slide to one stain, and keep no record of the original.
    strange = isinstance(model.method, Network) and stain_distance(look, model) > _FURTHEST_STAIN
    return [UNFAMILIAR] * strange + [PIXEL_SIZE] * (abs(doublings(look, model)) > _LARGEST_DOUBLINGS)


def doublings(look: Look, model: Model) -> float:
    """log2 of how much too large the nuclei look. Size alone mistakes large cancer cells, so a probe is better."""
    if model.scale_probe:
        return float(np.dot(model.scale_probe, np.append(np.divide(look.features, look.nuclei), 1)))
    return float((look.log_area_um2 / look.nuclei - np.log(_USUAL_AREA_UM2)) / np.log(4))


def stain_distance(look: Look, model: Model) -> float:
    """To the nearest patient or labelled image that it learned from, in units of how much patients differ."""
    patients = _means(model.reference.features, model.reference.patient)
    known = np.vstack([patients, _means(model.examples.features, model.examples.image)])
    spread = np.cov(patients.T)
    spread += 0.003 * np.diag(spread).mean() * np.eye(len(spread))  # the channels nearly repeat each other
    gaps = known - np.divide(look.features, look.nuclei)[STAIN_FEATURES]
    return float(np.sqrt((gaps.T * np.linalg.solve(spread, gaps.T)).mean(axis=0).min()))


def _means(features: NDArray[np.float16], source: NDArray[np.str_]) -> NDArray[np.float64]:
    _, group, counts = np.unique(source, return_inverse=True, return_counts=True)
    sums = np.array([np.bincount(group, column, len(counts)) for column in features[:, STAIN_FEATURES].T])
    return np.asarray((sums / counts).T[counts >= _FEWEST_TO_LEARN_A_STAIN])
