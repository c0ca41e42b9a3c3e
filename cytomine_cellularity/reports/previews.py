"""Fits the images' previews into one page."""

import base64
from collections.abc import Sequence

import cv2
import numpy as np

from ..parallel import ordered_map
from ..scores.standing import Standing
from ..slides.slide import resized

_ALL_BYTES = 17_000_000  # a third more as text, which keeps the page under 25 MB
_QUALITY, _NARROWEST_PX = 45, 320
_THREADS = 4


def embedded_previews(images: Sequence[Standing]) -> list[str]:
    """A data URI for each image, or "" where there is no picture."""
    most_bytes = _ALL_BYTES // max(1, sum(one.preview is not None for one in images))

    def embedded(image: Standing) -> str:
        content = fitted_jpeg(image.preview(), most_bytes) if image.preview else b""
        return f"data:image/jpeg;base64,{base64.b64encode(content).decode()}" if content else ""

    return list(ordered_map(embedded, images, _THREADS))


def fitted_jpeg(content: bytes, most_bytes: int) -> bytes:
    """As it is if it fits, else coarser and then smaller, though not beyond use. Empty if it is no picture."""
    picture = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR) if content else None
    if picture is None:
        return b""
    height, full_px = picture.shape[:2]
    width_px, options = full_px, (cv2.IMWRITE_JPEG_QUALITY, _QUALITY, cv2.IMWRITE_JPEG_OPTIMIZE, 1)
    while len(content) > most_bytes:
        smaller = resized(np.asarray(picture, np.uint8), width_px, max(1, round(height * width_px / full_px)))
        content = cv2.imencode(".jpg", smaller, options)[1].tobytes()
        if width_px <= _NARROWEST_PX:
            break
        # A smaller picture holds more detail in each pixel, so bytes fall more slowly than the area.
        width_px = max(_NARROWEST_PX, int(0.99 * width_px * (most_bytes / len(content)) ** 0.6))
    return content
