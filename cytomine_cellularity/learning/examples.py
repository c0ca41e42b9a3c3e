"""Labelled nuclei, as models store them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..columns import Columns
from ..nuclei.classes import CALLS, CLASSES, label_of


@dataclass(frozen=True)
class Reference(Columns):
    """A sample of the nuclei behind the network, so that retraining can keep what it knows and check that it did."""

    features: NDArray[np.float16]
    allowed: NDArray[np.bool_]  # (nucleus, class): the classes that its label allows
    dataset: NDArray[np.str_]
    patient: NDArray[np.str_]
    set_aside: NDArray[np.bool_]  # from a patient that neither the network nor the classifier learned from

    @classmethod
    def none(cls, feature_count: int) -> "Reference":
        names, allowed = np.empty(0, str), np.empty((0, len(CLASSES)), bool)
        return cls(np.empty((0, feature_count), np.float16), allowed, names, names, np.empty(0, bool))


@dataclass(frozen=True)
class Examples(Columns):
    """The nuclei that users labelled."""

    features: NDArray[np.float16]
    allowed: NDArray[np.bool_]  # (nucleus, call): a class, or that it is no nucleus
    complete: NDArray[np.bool_]  # in a field where every nucleus was labelled, and not only the errors
    by_region: NDArray[np.bool_]  # labelled only by lying in a large region
    image: NDArray[np.str_]
    xy_um: NDArray[np.float32]

    @classmethod
    def none(cls, feature_count: int) -> "Examples":
        flags, allowed = np.empty(0, bool), np.empty((0, len(CALLS)), bool)
        features = np.empty((0, feature_count), np.float16)
        return cls(features, allowed, flags, flags, np.empty(0, str), np.empty((0, 2), np.float32))


def is_right(allowed: NDArray[np.bool_], calls: NDArray[np.intp]) -> NDArray[np.bool_]:
    padded = np.pad(allowed, ((0, 0), (0, len(CALLS) - allowed.shape[1])))
    return np.asarray(padded[np.arange(len(calls)), calls])


def rows_by_label(allowed: NDArray[np.bool_]) -> dict[str, NDArray[np.bool_]]:
    """For each label that occurs, the rows that have it."""
    sets, which = np.unique(allowed, axis=0, return_inverse=True)
    return {
        label_of(np.compress(one, CALLS).tolist()): which == index for index, one in reversed(list(enumerate(sets)))
    }


def label_counts(allowed: NDArray[np.bool_]) -> dict[str, int]:
    return {label: int(rows.sum()) for label, rows in rows_by_label(allowed).items()}
