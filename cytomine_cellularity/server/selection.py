"""Which nuclei become annotations, when there are more than the cap allows."""

from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

_FIELD_UM = 200.0
_SMALLEST_FIELD_UM = 6.0
_LEFT_FOR_LAST = 600  # of the cap, for the sample and the suggested fields, which are known only at the end
_NUCLEI_A_CANDIDATE = 50  # so that there are enough candidates for sparse tissue too
_LEAD = 0.2  # the share of the room that may be taken ahead of the scan


class EarlyFields:
    """Whole fields, spread over the `searched` area, that can be chosen before the tiles below them are analysed.

    Candidates are judged from the top down. Each is taken if its nuclei fit into the room that is due by then, so the
    choice is the same during a scan, with any size of tile, and afterwards. A low cap leaves no room for any.
    """

    def __init__(self, searched: Geometry, mpp: float, cap: int) -> None:
        self._side_px, self._room = _FIELD_UM / mpp, max(0, cap - _LEFT_FOR_LAST)
        self._cells = _spread(_cells_inside(searched, self._side_px), self._room // _NUCLEI_A_CANDIDATE)
        self._counts = np.zeros(len(self._cells), int)
        self._judged = self._taken = 0

    def count(self, xy: NDArray[np.float64]) -> NDArray[np.intp]:
        """Takes note of these centres, each once. Returns the number of each one's candidate, or -1."""
        keys, wanted = (cells @ [1, 2**32] for cells in ((xy // self._side_px).astype(np.int64), self._cells))
        candidate = np.where(np.isin(keys, wanted), np.searchsorted(wanted, keys), -1)
        self._counts += np.bincount(candidate[candidate >= 0], minlength=len(wanted))
        return candidate

    def newly_chosen(self, complete_above_px: float = np.inf) -> list[int]:
        """The candidates that are taken, now that all nuclei above this y have been counted."""
        chosen, cells = [], self._cells
        while self._judged < len(cells) and (cells[self._judged, 1] + 1) * self._side_px <= complete_above_px:
            count, due = self._counts[self._judged], min(1, (self._judged + 1) / len(cells) + _LEAD)
            if count and self._taken + count <= self._room * due:
                chosen.append(self._judged)
                self._taken += count
            self._judged += 1
        return chosen


def _cells_inside(shape: Geometry, side_px: float) -> NDArray[np.int64]:
    """The column and row of each field whose corners and middle are in the shape, row by row."""
    if shape.is_empty:
        return np.empty((0, 2), np.int64)
    left, top, right, bottom = (np.array(shape.bounds) // side_px).astype(np.int64)
    cells = np.mgrid[top : bottom + 1, left : right + 1].reshape(2, -1)[::-1].T
    for offset in (0.5, (0, 0), (0, 1), (1, 0), (1, 1)):
        cells = cells[shapely.intersects_xy(shape, (cells + np.array(offset)) * side_px)]
    return np.asarray(cells)


def _spread(cells: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """Up to `count` of them, in their order. After the middle one, each lies furthest from those already picked."""
    picked, distance = np.zeros(len(cells), bool), np.full(len(cells), np.inf)
    for turn in range(min(count, len(cells))):
        picked[best := distance.argmax() if turn else len(cells) // 2] = True
        distance = np.minimum(distance, np.linalg.norm(cells - cells[best], axis=1))
    return cells[picked]


def fitting_fields(
    xy: NDArray[np.float64], boxes: Sequence[Sequence[float]], cap: int, first: NDArray[np.bool_]
) -> tuple[list[Geometry], NDArray[np.bool_]]:
    """The suggested fields whose nuclei all fit under the cap beside those in `first`, and all these nuclei."""
    fields: list[Geometry] = []
    chosen = first
    for box in boxes:
        with_it = chosen | ((xy >= box[:2]) & (xy <= box[2:])).all(axis=1)
        if with_it.sum() <= cap:
            fields, chosen = [*fields, shapely.box(*box)], with_it
    return fields, chosen


def choose_nuclei(
    xy: NDArray[np.float64], regions: Sequence[Geometry], mpp: float, cap: int, first: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """All of them up to `cap`. Above it, whole fields: scattered nuclei would look like a detector that misses most.

    Those in `first` are always chosen. Then the regions take turns, each taking its field that lies furthest
    from those already chosen.
    """
    if len(xy) <= cap or not cap:
        return np.full(len(xy), cap > 0)
    field_um = _FIELD_UM
    while True:
        cells = (xy // (field_um / mpp)).astype(np.int64)
        keys = cells[:, 1] * (cells[:, 0].max() + 1) + cells[:, 0]
        _, member, field_of, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        # Under a low cap, fields shrink until a few of the fullest fit.
        if counts.max() <= cap / 4 or field_um < _SMALLEST_FIELD_UM:
            break
        field_um /= 2

    counts = np.bincount(field_of, ~first).astype(int)
    centres = cells[member].astype(float)
    groups = [np.unique(field_of[shapely.intersects_xy(region, xy)]) for region in regions] or [np.arange(len(counts))]
    # Weighting by the count keeps the choice off the thin fringes, which distance alone would prefer.
    weight, distance = np.sqrt(counts), np.full(len(counts), np.ptp(centres, axis=0).sum() + 1)
    chosen, room = np.zeros(len(counts), bool), cap - int(first.sum())
    while groups:
        group = groups.pop(0)
        group = group[~chosen[group] & (counts[group] <= room)]
        if len(group):
            best = group[np.argmax(distance[group] * weight[group])]
            chosen[best], room = True, room - counts[best]
            distance = np.minimum(distance, np.linalg.norm(centres - centres[best], axis=1))
            groups.append(group)
    return np.asarray(chosen[field_of] | first)
