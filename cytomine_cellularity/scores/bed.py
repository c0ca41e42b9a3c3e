"""The tumour bed: its proposed extent, and its measurements. Shapes here are in µm."""

from dataclasses import dataclass

import cv2
import numpy as np
import shapely
from shapely import Geometry

from .density import Density

_SMOOTHING_UM = 40.0
# Single nuclei are miscalled everywhere, so only a focus counts: this share of a place, and this many in all.
_LEAST_COVERED, _FEWEST_IN_A_FOCUS = 0.15, 30


@dataclass(frozen=True)
class Bed:
    drawn: bool  # by a person; otherwise it is only proposed
    diameters_mm: list[float]  # the longer first
    cellularity: float
    in_situ_share: float | None  # of the tumour's area; None where nobody drew any in situ region
    area_mm2: float  # that the cellularity is of: without exclusions and artefacts, nor glass if only proposed
    partial: bool = False  # proposed within regions, beyond which the tumour may go on


def propose_bed(density: Density) -> Geometry:
    """The convex hull of the foci of tumour, or an empty shape."""
    dense = density.smoothed(density.covered, _SMOOTHING_UM) >= 255 * _LEAST_COVERED
    count, foci = cv2.connectedComponents(dense.astype(np.uint8))
    rows, columns = np.nonzero(dense & (density.malignant > 0))
    focus = np.asarray(foci, np.intp)[rows, columns]
    large = np.bincount(focus, density.malignant[rows, columns], count)[focus] >= _FEWEST_IN_A_FOCUS
    if not large.any():
        return shapely.Polygon()
    corners = cv2.convexHull(np.column_stack([columns, rows])[large].astype(np.int32))[:, 0]
    blocks = shapely.box(*(corners * density.block_um).T, *((corners + 1) * density.block_um).T)
    return shapely.union_all(blocks).convex_hull.intersection(shapely.box(0, 0, *density.size_um))


def diameters_mm(bed: Geometry) -> list[float]:
    """The sides of the smallest rectangle around it."""
    corners = shapely.get_coordinates(shapely.oriented_envelope(bed))
    return sorted((np.linalg.norm(np.diff(corners[:3], axis=0), axis=1) / 1000).tolist(), reverse=True)


def in_situ_share(density: Density, bed: Geometry, in_situ: Geometry) -> float | None:
    if in_situ.is_empty:
        return None
    whole_um2 = density.inside(bed).covered_um2
    return min(1.0, density.inside(bed.intersection(in_situ)).covered_um2 / whole_um2) if whole_um2 else 0.0
