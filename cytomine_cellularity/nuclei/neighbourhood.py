"""What lies around each nucleus: Peikari's spatial features, and his correction of calls by their neighbours."""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from .classes import CLASSES
from .network import MPP
from .published import Called

DIAMETERS_UM = np.linspace(40, 125, 12)
VOTER_REACH_PX = 64
_RADII_PX = DIAMETERS_UM / 2 / MPP
_VOTERS, _MAJORITY = 8, 7
_STRIPS = (np.arange(32) + 0.5) / 16 - 1  # across a circle of radius 1


def surroundings(
    centre: NDArray[np.float64], values: NDArray[np.float64], size_px: tuple[int, int]
) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
    """The mean and spread of `values` in the square around each nucleus, and the others' number in each circle.

    Where the picture's edge cuts a circle, the count is scaled up to the whole circle.
    """
    count, circles = len(centre), len(_RADII_PX)
    first, second = KDTree(centre).query_pairs(_RADII_PX[-1], p=np.inf, output_type="ndarray").T.copy()
    x, y = centre.T.copy()
    ring = np.searchsorted(_RADII_PX**2, (x[first] - x[second]) ** 2 + (y[first] - y[second]) ** 2)
    rings = sum(np.bincount(row * (circles + 1) + ring, minlength=count * (circles + 1)) for row in (first, second))
    within = np.reshape(rings, (count, circles + 1)).cumsum(axis=1)

    def mean(columns: NDArray[np.float64]) -> NDArray[np.float64]:
        sums = [np.bincount(first, one[second], count) + np.bincount(second, one[first], count) for one in columns.T]
        return np.asarray((np.transpose(sums) + columns) / (within[:, -1:] + 1))

    means = mean(values)
    spreads = np.sqrt(np.maximum(mean(values**2) - means**2, 0))
    return means, spreads, within[:, :-1] / _share_in_picture(centre, size_px)


def by_neighbours(centre: NDArray[np.float64], voting: NDArray[np.bool_], called: Called) -> Called:
    """A nucleus takes the class that most of its nearest neighbours have, and their mean probabilities with it."""
    calls, probabilities = called[0].copy(), called[1].copy()
    rows = np.flatnonzero(voting)
    _, nearest = KDTree(centre[rows]).query(centre[rows], range(2, _VOTERS + 2), distance_upper_bound=VOTER_REACH_PX)
    # A neighbour that is missing has the index past the last, and no vote.
    votes, voters = np.append(calls[rows], -1)[nearest], np.append(rows, 0)[nearest]
    for index in range(len(CLASSES)):
        agree = votes == index
        outvoted = (agree.sum(axis=1) >= _MAJORITY) & (called[0][rows] != index)
        weights = agree[outvoted] / agree[outvoted].sum(axis=1, keepdims=True)
        calls[rows[outvoted]] = index
        probabilities[rows[outvoted]] = (called[1][voters[outvoted]] * weights[..., None]).sum(axis=1)
    return calls, probabilities


def _share_in_picture(centre: NDArray[np.float64], size_px: tuple[int, int]) -> NDArray[np.float64]:
    """(nucleus, circle), as a sum of upright strips."""
    shares = np.ones((len(centre), len(_RADII_PX)))
    cut = np.minimum(centre, size_px - centre).min(axis=1) < _RADII_PX[-1]
    (x, y), (width, height) = centre[cut].T[..., None, None], size_px
    across, half = _RADII_PX[:, None] * _STRIPS, _RADII_PX[:, None] * np.sqrt(1 - _STRIPS**2)
    wide = (np.minimum(x + across, width - x - across) / (across[:, 1:2] - across[:, :1]) + 0.5).clip(0, 1)
    shares[cut] = (wide * (np.minimum(half, y) + np.minimum(half, height - y))).sum(axis=2) / (2 * half.sum(axis=1))
    return shares
