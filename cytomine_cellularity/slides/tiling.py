"""A slide at a model's scale (the grid), and the tiles that cover its searched part. Tiles are in grid pixels."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import shapely
from shapely import Geometry

from ..geometry import polygons_of
from .slide import Box, PixelSize, Rgb, Slide, coarsest_level, resized

BLOCK_PX = 32  # the network's coarsest stride: boxes aligned to it all see the same features
_SAME_SCALE = 0.03  # well inside the zoom that the network is trained with


# A nucleus belongs to the tile whose core holds its peak, but its centre may lie a little way from the peak.
_CENTRE_SLACK_PX = 8


class Grid:
    """A slide resampled to about `wanted_mpp` µm a pixel.

    Each block of `BLOCK_PX` grid pixels covers a whole number of the slide's pixels. So a grid pixel has the same value
    whichever tile reads it, and positions cannot drift. The price is a scale up to 3% off; `mpp` is the true one.
    """

    def __init__(self, slide: Slide, slide_mpp: PixelSize, wanted_mpp: float) -> None:
        self._slide = slide
        self._level = coarsest_level(slide, wanted_mpp / max(slide_mpp))
        downsample = slide.levels[self._level].downsample
        factor = wanted_mpp / (np.array(slide_mpp) * downsample)
        factor = np.where(np.abs(factor.round() / factor - 1) <= _SAME_SCALE, factor.round(), factor)
        self._source_block_px = (factor * BLOCK_PX).round().astype(int)
        self.scale = self._source_block_px / BLOCK_PX * downsample  # full-resolution pixels a grid pixel, as (x, y)
        self.mpp = self.scale * slide_mpp
        self.size = slide.levels[0].box[2:] / self.scale  # not whole numbers

    def read(self, box: Box) -> Rgb:
        """The pixels of a box aligned to `BLOCK_PX`. Beyond its edges the slide is mirrored, as in training."""
        wanted = Box(*(np.array(box.shrunk(BLOCK_PX)) * np.tile(self._source_block_px, 2)).tolist())
        inside = wanted.within(self._slide.levels[self._level].box)
        rgb = self._slide.read(self._level, inside)
        if inside != wanted:
            left, top, right, bottom = np.abs(np.subtract(wanted, inside)).tolist()
            rgb = np.asarray(cv2.copyMakeBorder(rgb, top, bottom, left, right, cv2.BORDER_REFLECT), np.uint8)
        return resized(rgb, box.width, box.height)


@dataclass(frozen=True)
class Tile:
    """Cores never overlap. The shape is this tile's own copy, since GEOS indexes cannot be shared by threads."""

    core: Box
    window: Box  # the core and its halo
    searched: Geometry  # in and just around the core
    row_reach_px: int  # no nucleus of this tile or a later one is centred above this y


def plan_tiles(searched: Geometry, slide_box: Box, tile_px: int, halo_px: int, block_px: int = BLOCK_PX) -> list[Tile]:
    """The tiles that cover `searched`, row by row, all in grid pixels.

    `tile_px` is rounded to whole blocks. A tile on glass is left out, and one at the edge of the tissue shrinks to it.
    """
    if searched.is_empty:
        return []
    tile_px = max(1, round(tile_px / block_px)) * block_px
    extent, tiles = _blocks(searched, slide_box, block_px), []
    for top in range(extent.top, extent.bottom, tile_px):
        # Cutting a strip first spares each tile the whole slide's outline.
        strip = _near(searched, Box(extent.left, top, extent.right, top + tile_px))
        for left in range(extent.left, extent.right, tile_px):
            square = Box(left, top, left + tile_px, top + tile_px)
            piece = _near(strip, square)
            if (
                piece.is_empty
                or min((core := _blocks(piece, slide_box, block_px).within(square)).width, core.height) <= 0
            ):
                continue
            tiles.append(Tile(core, core.grown(halo_px), piece, top - _CENTRE_SLACK_PX))
    return tiles


def _near(shape: Geometry, box: Box) -> Geometry:
    return polygons_of(shape.intersection(shapely.box(*box.grown(_CENTRE_SLACK_PX))))


def _blocks(shape: Geometry, slide_box: Box, block_px: int) -> Box:
    """The whole blocks that can hold the peak of a nucleus centred in `shape`."""
    left, top, right, bottom = shape.bounds
    reach = Box(math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)).grown(_CENTRE_SLACK_PX)
    return reach.within(slide_box).aligned(block_px).within(slide_box.aligned(BLOCK_PX))
