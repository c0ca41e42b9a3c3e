"""Pairs found nuclei with labelled ones."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

MATCH_UM = 5.0


def match(found_um: NDArray[np.float64], labelled_um: NDArray[np.float64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Row numbers of the most one-to-one pairs within `MATCH_UM`, and among those the closest."""
    distance = cdist(found_um, labelled_um)
    found, labelled = linear_sum_assignment(np.where(distance <= MATCH_UM, distance, 1e6))
    near = distance[found, labelled] <= MATCH_UM
    return found[near], labelled[near]
