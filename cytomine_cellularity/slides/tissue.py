"""Tells tissue from glass on a slide's overview."""

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from .slide import Box, PixelSize, Rgb, resized

CELL_UM = 8.0
# Both stains absorb green most, and glass, shadows and grey dirt do not. The floor is in levels of 255, and absolute:
# a threshold taken from the image would split a picture that is all tissue, or all glass, in two.
_STAIN_FLOOR = 5.0
_GLASS_LEVEL = 205
_GLASS_TINT_LIMIT = 12.0
_FAT_RADIUS_UM = 64.0
_LARGEST_HOLE_MM2 = 0.5
_SMALLEST_PIECE_UM2 = 400.0


def find_tissue(overview: Rgb, slide_box: Box, mpp: PixelSize) -> Geometry:
    """The outline of the stained tissue with its fat and small lumens closed in, in full-resolution pixels."""
    size_um = np.multiply(slide_box[2:], mpp)
    cells = np.clip((size_um / CELL_UM).round(), 1, overview.shape[1::-1]).astype(int)
    cell_um = float(np.sqrt(np.prod(size_um / cells)))
    mask = _stained(resized(overview, *cells.tolist()))
    if not mask.all():
        mask = mask & ~_small_parts(mask, min(_SMALLEST_PIECE_UM2 / cell_um**2, mask.size / 4))
        radius = max(1, round(_FAT_RADIUS_UM / cell_um))
        disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
        mask = cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_CLOSE, disc) > 0
        # The frame joins all glass that reaches the edge into one part, and marks it as no hole.
        holes = _small_parts(np.pad(~mask, 1, constant_values=True), _LARGEST_HOLE_MM2 * 1e6 / cell_um**2, framed=True)
        mask |= holes[1:-1, 1:-1]
    return shapely.transform(_outline(mask), lambda xy: xy * slide_box[2:] / cells)


def _stained(rgb: Rgb) -> NDArray[np.bool_]:
    red, green, blue = (rgb[..., channel] for channel in range(3))
    magenta = (red.astype(np.float32) + blue) / 2 - green
    # Glass may be tinted by the scanner. Where the brightest cells can be glass, the floor starts from their tint.
    scanned = green[green < 255]
    brightest = max(_GLASS_LEVEL, np.percentile(scanned, 98) - 3) if scanned.size else 255
    glass = magenta[(green >= brightest) & (green < 255)]
    tint = float(np.clip(np.median(glass), 0, _GLASS_TINT_LIMIT)) if glass.size else 0.0
    return np.asarray(magenta > tint + _STAIN_FLOOR)


def _small_parts(mask: NDArray[np.bool_], limit_cells: float, framed: bool = False) -> NDArray[np.bool_]:
    _, parts, statistics, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8), connectivity=4)
    small = statistics[:, cv2.CC_STAT_AREA] < limit_cells
    if framed:
        small[parts[0, 0]] = False
    return np.asarray(small[parts] & mask)


def _outline(mask: NDArray[np.bool_]) -> Geometry:
    """Exactly the cells of the mask, as the union of each row's runs."""
    rows, columns = np.nonzero(np.diff(mask, axis=1, prepend=False, append=False))
    runs = shapely.box(columns[::2], rows[::2], columns[1::2], rows[::2] + 1)
    return shapely.simplify(shapely.union_all(runs), 0)
