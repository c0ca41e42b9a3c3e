"""Fits the images' previews into one page."""

import base64
from collections.abc import Sequence

import cv2
import numpy as np

from ..parallel import ordered_map
from ..scores.standing import Standing

_ALL_BYTES = 17_000_000  # a third more as text, which keeps the page under 25 MB
# By the share of its bytes that a preview keeps, at the least, when it is decoded whole, halved or quartered.
_SIZES = {0.35: cv2.IMREAD_COLOR, 0.08: cv2.IMREAD_REDUCED_COLOR_2, 0: cv2.IMREAD_REDUCED_COLOR_4}
_QUALITIES = (65, 50, 38, 28)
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
    fitted = content
    for size in (size for share, size in _SIZES.items() if content and share * len(content) <= most_bytes):
        if (picture := cv2.imdecode(np.frombuffer(content, np.uint8), size)) is None:
            return b""
        for quality in _QUALITIES:
            if len(fitted) > most_bytes:
                options = cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_OPTIMIZE, 1
                fitted = cv2.imencode(".jpg", picture, options)[1].tobytes()
        if len(fitted) <= most_bytes:
            break
    return fitted
