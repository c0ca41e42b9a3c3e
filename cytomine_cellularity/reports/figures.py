"""Outlines over tissue, on a page with a caption, a legend and a scale bar."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from shapely import Geometry

from ..nuclei.classes import CLASSES
from ..slides.masks import FRACTION_BITS, rings_of
from ..slides.slide import Box, Rgb, resized
from ..vocabulary import CONCEPTS

MARGIN_PX = 12
_SIDE_RANGE_PX = (560, 1120)
_NARROWEST_PAGE_PX, _FOOTER_PX, _LEGEND_ROW_PX = 760, 108, 40
_BAR_LENGTHS_UM = (10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10000)
# Multiplied into the grey tissue, like a stain: none at 0, then yellow, orange and dark red.
_RAMP_STOPS = np.array([(255, 255, 255), (255, 228, 90), (255, 150, 40), (225, 50, 30), (130, 0, 50)])
RAMP = np.dstack([np.interp(range(256), np.linspace(0, 255, 5), stops) for stops in _RAMP_STOPS.T]).astype(np.uint8)


class Page:
    def __init__(self, picture: Rgb, caption: str, um_per_px: float) -> None:
        height, width = picture.shape[0], max(picture.shape[1], _NARROWEST_PAGE_PX)
        self.image = Image.new("RGB", (width, height + _FOOTER_PX), "white")
        self.image.paste(Image.fromarray(picture))
        self._draw, self._font = ImageDraw.Draw(self.image), ImageFont.load_default(13)
        self.legend_top = height + 40
        # The built-in font has neither µ nor a superscript 2.
        self.write(MARGIN_PX, height + 12, caption.replace("mm²", "sq mm"))
        bar_um = max((length for length in _BAR_LENGTHS_UM if length <= 150 * um_per_px), default=_BAR_LENGTHS_UM[0])
        right = width - MARGIN_PX
        self._draw.rectangle((right - bar_um / um_per_px, self.legend_top + 4, right, self.legend_top + 8), "black")
        self.write(right, self.legend_top + 15, f"{bar_um / 1000:g} mm", "ra")

    def write(self, x: float, y: float, text: str, anchor: str = "la") -> None:
        self._draw.text((x, y), text, "black", self._font, anchor)

    def legend(self, colours: Mapping[str, tuple[int, ...]], row: int = 0) -> None:
        left, top = float(MARGIN_PX), self.legend_top + row * _LEGEND_ROW_PX
        for name, colour in colours.items():
            self._draw.ellipse((left, top, left + 14, top + 14), colour, "black")
            self.write(left + 20, top, name)
            left += 36 + self._font.getlength(name)

    def save(self, path: Path) -> None:
        """As PNG, which OpenCV writes several times as fast as Pillow."""
        path.write_bytes(cv2.imencode(".png", cv2.cvtColor(np.asarray(self.image), cv2.COLOR_RGB2BGR))[1].tobytes())


def overlay(rgb: Rgb, mpp: float, nuclei: Sequence[tuple[str, Geometry]], caption: str) -> Image.Image:
    """`nuclei` holds the class and outline of each, in the pixels of `rgb`."""
    picture, zoom = fitted(rgb, Box(0, 0, rgb.shape[1], rgb.shape[0]), _SIDE_RANGE_PX[0] * 2)
    draw_outlines(picture, nuclei, zoom, 2)
    page = Page(picture, caption, mpp / zoom)
    page.legend({CONCEPTS[name].name: CONCEPTS[name].rgb for name in (*CLASSES, "suggestion")})
    return page.image


def draw_outlines(picture: Rgb, outlines: Sequence[tuple[str, Geometry]], zoom: float, width_px: int) -> None:
    """Each in the colour of its concept."""
    for name in dict.fromkeys(name for name, _ in outlines):
        rings = rings_of([shape for label, shape in outlines if label == name], zoom)
        cv2.polylines(picture, rings, True, CONCEPTS[name].rgb, width_px, cv2.LINE_AA, FRACTION_BITS)


def fitted(rgb: Rgb, slide_box: Box, smallest_px: int = _SIDE_RANGE_PX[0]) -> tuple[Rgb, float]:
    """A copy of a size to look at, and its pixels a slide pixel."""
    zoom = float(np.clip(max(rgb.shape), smallest_px, _SIDE_RANGE_PX[1])) / max(slide_box)
    return resized(rgb, max(1, round(slide_box.width * zoom)), max(1, round(slide_box.height * zoom))).copy(), zoom
