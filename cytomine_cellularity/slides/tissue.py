"""Tells tissue from glass on a slide's overview."""

import cv2
import numpy as np
import shapely
from shapely import Geometry

from .masks import Mask, outline_of
from .slide import Box, PixelSize, Rgb, resized

CELL_UM = 8.0
# Both stains absorb green most, and glass, shadows and grey dirt do not. These are levels of 255, and absolute:
# a threshold taken from the image would split a picture that is all tissue, or all glass, in two.
_PLAIN_STAIN = 16
_FAINT_STAIN = 4  # above the tint of the glass
_FAINT_DARKNESS = 10  # below the level of the glass
_DARKEST_GLASS = 205
_STRONGEST_GLASS_TINT = 12
_FAT_RADIUS_UM = 64.0
_LARGEST_HOLE_MM2 = 0.5
_LEAST_STAINED_UM2 = 100.0


class Cells:
    """An overview in cells of about `CELL_UM`, in which single nuclei no longer stand out."""

    def __init__(self, overview: Rgb, slide_box: Box, mpp: PixelSize) -> None:
        size_um = np.multiply(slide_box[2:], mpp)
        count = np.clip((size_um / CELL_UM).round(), 1, overview.shape[1::-1]).astype(int)
        self.rgb, self.side_um = resized(overview, *count.tolist()), float(np.sqrt(np.prod(size_um / count)))
        self._count, self._slide_px = count, slide_box[2:]

    def shape_of(self, mask: Mask) -> Geometry:
        """In full-resolution pixels."""
        return shapely.transform(outline_of(mask), lambda xy: xy * self._slide_px / self._count)


def find_tissue(overview: Rgb, slide_box: Box, mpp: PixelSize) -> Geometry:
    """The outline of the stained tissue with its fat and small lumens closed in, in full-resolution pixels."""
    cells = Cells(overview, slide_box, mpp)
    plain, faint, cell_um = *_stained(cells.rgb), cells.side_um

    radius = max(1, round(_FAT_RADIUS_UM / cell_um))
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
    closed = cv2.morphologyEx((plain | faint).astype(np.uint8), cv2.MORPH_CLOSE, disc)
    # Faint stain, such as the walls of fat cells, counts only in a piece that is plainly stained somewhere.
    count, pieces = cv2.connectedComponents(closed, connectivity=4)
    is_tissue = np.bincount(pieces[plain], minlength=count) >= min(_LEAST_STAINED_UM2 / cell_um**2, plain.size / 2)
    mask = is_tissue[np.asarray(pieces, np.int32)]
    mask |= _holes(mask, _LARGEST_HOLE_MM2 * 1e6 / cell_um**2)
    return cells.shape_of(mask)


def _stained(rgb: Rgb) -> tuple[Mask, Mask]:
    """The cells that are plainly stained, and those that may be."""
    red, green, blue = cv2.split(rgb)
    stain = cv2.subtract(np.maximum(red, blue), green)
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    # The brightest cells stand for the glass, if they are bright enough. Near white may only be unscanned.
    bright = (grey >= _DARKEST_GLASS) & (grey < 253)
    level = np.percentile(grey[bright], 90) if bright.any() else 255
    tint = min(np.median(stain[bright & (grey >= level)]), _STRONGEST_GLASS_TINT) if bright.any() else 0
    # JPEG smears colour over the glass next to tissue, but not darkness, so a faint stain must also be darker.
    faint = (stain >= tint + _FAINT_STAIN) & (grey <= level - _FAINT_DARKNESS)
    return np.asarray(stain >= _PLAIN_STAIN), np.asarray(faint)


def _holes(mask: Mask, limit_cells: float) -> Mask:
    # The frame joins all glass that reaches the edge into one part, which is no hole.
    glass = np.pad(~mask, 1, constant_values=True)
    _, parts, statistics, _ = cv2.connectedComponentsWithStats(glass.astype(np.uint8), connectivity=4)
    small = statistics[:, cv2.CC_STAT_AREA] < limit_cells
    small[parts[0, 0]] = False
    return np.asarray(small[np.asarray(parts[1:-1, 1:-1], np.int32)])
