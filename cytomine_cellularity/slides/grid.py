"""A slide as seen at a model's scale."""

import cv2
import numpy as np

from .slide import Box, PixelSize, Rgb, Slide, coarsest_level, resized

BLOCK_PX = 32  # the network's coarsest stride: boxes aligned to it all see the same features
_SAME_SCALE = 0.03  # well inside the zoom that the network is trained with


class Grid:
    """Each block of `BLOCK_PX` grid pixels covers a whole number of the slide's pixels.

    So a grid pixel has the same value whichever tile reads it, and positions cannot drift. The price is a scale
    up to 3% off the one asked for; `mpp` is the true one.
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
