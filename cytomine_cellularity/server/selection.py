"""Chooses which nuclei become annotations when there are too many for the viewer."""

from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

_FIELD_UM = 200.0
_SMALLEST_FIELD_UM = 6.0


def fitting_fields(
    xy: NDArray[np.float64], boxes: Sequence[Sequence[float]], cap: int
) -> tuple[list[Geometry], NDArray[np.bool_]]:
    """The suggested fields whose nuclei all fit under the cap, and those nuclei."""
    fields: list[Geometry] = []
    chosen = np.zeros(len(xy), bool)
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
