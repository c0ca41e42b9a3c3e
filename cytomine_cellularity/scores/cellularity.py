"""The area that malignant cells cover, from their nuclei grown by a margin of cytoplasm."""

from collections.abc import Iterable

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from ..slides.slide import Box

RASTER_PX = 2  # cells are drawn at half the grid's resolution, about 1 µm
_FRACTION_BITS = 4


def cell_mask(outlines: NDArray[np.float64], window: Box, margin_px: float) -> NDArray[np.uint8]:
    """1 where the window lies within `margin_px` of an outline. Overlapping cells count once."""
    # OpenCV fills every pixel that an outline touches, which is already about half a pixel of margin.
    radius = margin_px / RASTER_PX - 0.35
    steps = np.arange(-int(radius), int(radius) + 1)
    disc = (np.hypot(steps, steps[:, None]) <= radius).astype(np.uint8)
    # Where two outlines overlap the fill leaves a hole, but their edges are drawn and the margin closes it.
    return np.asarray(cv2.dilate(_filled(_raster_points(outlines, window), window), disc), np.uint8)


def covered_px2(cells: NDArray[np.uint8], window: Box, core: Box, shape: Geometry) -> float:
    """How much of the part of `shape` in `core` the cells cover."""
    part = shapely.clip_by_rect(shape, *core)
    in_core = cells[core.relative_to(window).shrunk(RASTER_PX).slices]
    if part.area == core.width * core.height:
        return float(np.count_nonzero(in_core) * RASTER_PX**2)
    rings = shapely.get_rings(shapely.get_parts(part))
    inside = _filled([_raster_points(shapely.get_coordinates(ring), core) for ring in rings], core)
    # A share of the exact area, so that the raster's ragged edge cancels and a full region reads 1.
    return float(part.area * np.count_nonzero(in_core & inside) / max(np.count_nonzero(inside), 1))


def _raster_points(xy: NDArray[np.float64], box: Box) -> NDArray[np.int32]:
    return np.asarray(np.rint(((xy - box[:2]) / RASTER_PX - 0.5) * 2**_FRACTION_BITS), np.int32)


def _filled(rings: Iterable[NDArray[np.int32]], box: Box) -> NDArray[np.uint8]:
    mask = np.zeros((box.height // RASTER_PX, box.width // RASTER_PX), np.uint8)
    cv2.fillPoly(mask, list(rings), 1, shift=_FRACTION_BITS)
    return mask
