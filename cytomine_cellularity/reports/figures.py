"""The heat map of cellularity, and classified nuclei over their tissue."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from shapely import Geometry

from ..nuclei.classes import CLASSES
from ..slides.slide import Box, Rgb, resized
from ..vocabulary import CONCEPTS

_SIDE_RANGE_PX = (560, 1400)
_FOOTER_PX, _MARGIN_PX = 84, 12
_SMOOTHING_UM = 30.0
_BAR_LENGTHS_UM = (10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10000)
# Multiplied into the grey tissue, like a stain: none at 0, then yellow, orange and dark red.
_RAMP_STOPS = np.array([(255, 255, 255), (255, 228, 90), (255, 150, 40), (225, 50, 30), (130, 0, 50)])
_RAMP = np.dstack([np.interp(range(256), np.linspace(0, 255, 5), stops) for stops in _RAMP_STOPS.T]).astype(np.uint8)


def heatmap(
    overview: Rgb,
    slide_box: Box,
    mpp: float,
    analysed: Geometry,
    covered: NDArray[np.uint8],
    block_px: NDArray[np.float64],
    caption: str,
) -> Image.Image:
    """`covered` is the share (of 255) that malignant cells cover in each block of `block_px` slide pixels."""
    picture, zoom = _fitted(overview, slide_box)
    rings = _rings([analysed], zoom)
    inside = cv2.fillPoly(np.zeros(picture.shape[:2], np.uint8), rings, 1, shift=4)

    # Smoothed over analysed blocks only, or the glass would thin out the tissue's edge.
    counted = cv2.fillPoly(np.zeros(covered.shape, np.uint8), _rings([analysed], 1 / block_px), 1, shift=4)
    sigma = _SMOOTHING_UM / (mpp * block_px[0])
    total, weight = (
        cv2.GaussianBlur(layer.astype(np.float32), (0, 0), sigma) for layer in (covered * counted, counted)
    )
    local = np.rint(total / np.maximum(weight, 1e-6)).clip(0, 255).astype(np.uint8)
    across, down = block_px * zoom
    stretch = np.array([[across, 0, across / 2 - 0.5], [0, down, down / 2 - 0.5]])
    heat = cv2.warpAffine(local, stretch, picture.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)

    grey = cv2.cvtColor(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    tinted = cv2.multiply(cv2.LUT(cv2.merge([heat] * 3), _RAMP), grey // 2 + 128, scale=1 / 255)
    cv2.copyTo(tinted, inside, picture)
    cv2.polylines(picture, rings, True, (40, 40, 40), 1, cv2.LINE_AA, shift=4)

    page, draw, top = _page(picture, caption, mpp / zoom)
    page.paste(Image.fromarray((_RAMP * 0.9).astype(np.uint8)).resize((256, 12)), (_MARGIN_PX, top))
    for x, anchor, text in ((0, "la", "0%"), (128, "ma", "local cellularity"), (256, "ra", "100%")):
        draw.text((_MARGIN_PX + x, top + 15), text, "black", ImageFont.load_default(13), anchor)
    return page


def overlay(rgb: Rgb, mpp: float, nuclei: Sequence[tuple[str, Geometry]], caption: str) -> Image.Image:
    """`nuclei` holds the class and outline of each, in the pixels of `rgb`."""
    picture, zoom = _fitted(rgb, Box(0, 0, rgb.shape[1], rgb.shape[0]), _SIDE_RANGE_PX[0] * 2)
    for name in (*CLASSES, "suggestion"):
        rings = _rings([shape for label, shape in nuclei if label == name], zoom)
        cv2.polylines(picture, rings, True, CONCEPTS[name].rgb, 2, cv2.LINE_AA, shift=4)
    page, draw, top = _page(picture, caption, mpp / zoom)
    for index, name in enumerate((*CLASSES, "suggestion")):
        left = _MARGIN_PX + 110 * index
        draw.ellipse((left, top, left + 14, top + 14), CONCEPTS[name].rgb, "black")
        draw.text((left + 20, top), name.replace("suggestion", "look here next"), "black", ImageFont.load_default(13))
    return page


def _fitted(rgb: Rgb, slide_box: Box, smallest_px: int = _SIDE_RANGE_PX[0]) -> tuple[Rgb, float]:
    """A copy of a size to look at, and its pixels a slide pixel."""
    zoom = float(np.clip(max(rgb.shape), smallest_px, _SIDE_RANGE_PX[1])) / max(slide_box)
    return resized(rgb, max(1, round(slide_box.width * zoom)), max(1, round(slide_box.height * zoom))).copy(), zoom


def _rings(shapes: Iterable[Geometry], zoom: float | NDArray[np.float64]) -> list[NDArray[np.int32]]:
    """In OpenCV's fixed point, counted from pixel centres."""
    rings = shapely.get_rings(shapely.get_parts(np.array(list(shapes), object)))
    return [np.rint((shapely.get_coordinates(ring) * zoom - 0.5) * 16).astype(np.int32) for ring in rings]


def _page(picture: Rgb, caption: str, um_per_px: float) -> tuple[Image.Image, ImageDraw.ImageDraw, int]:
    """The picture over a footer with a caption and a scale bar, and the row where a legend can go."""
    height, width = picture.shape[0], max(picture.shape[1], _SIDE_RANGE_PX[0])
    page = Image.new("RGB", (width, height + _FOOTER_PX), "white")
    page.paste(Image.fromarray(picture))
    draw, top = ImageDraw.Draw(page), height + 42
    # The built-in font has neither µ nor a superscript 2.
    draw.text((_MARGIN_PX, height + 12), caption.replace("mm²", "sq mm"), "black", ImageFont.load_default(15))
    bar_um = max((length for length in _BAR_LENGTHS_UM if length <= 150 * um_per_px), default=_BAR_LENGTHS_UM[0])
    right = width - _MARGIN_PX
    draw.rectangle((right - bar_um / um_per_px, top + 4, right, top + 8), "black")
    draw.text((right, top + 15), f"{bar_um / 1000:g} mm", "black", ImageFont.load_default(13), "ra")
    return page, draw, top
