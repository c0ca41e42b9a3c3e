"""Random views of a field: turned, flipped, rescaled, restained and refocused."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ..slides.slide import DENSITY
from .fields import FINE_RAYS

# Optical densities of haematoxylin, eosin and a residual (Ruifrok and Johnston, 2001).
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
_UNMIX = np.linalg.inv(_STAINS)
_WIDEST_LOG_ZOOM = 0.2


@dataclass(frozen=True)
class View:
    """A square that lies on a field at some angle."""

    side_px: int
    turn: int  # in steps of a `FINE_RAYS`th of a circle
    flip: int  # 1, or -1 for a mirror image
    zoom: float  # the field's pixels in one of the view's
    centre: NDArray[np.float64]

    @classmethod
    def random(cls, centre: NDArray[np.float64], side_px: int, zoom: float, rng: np.random.Generator) -> "View":
        zoom *= np.exp(rng.uniform(-_WIDEST_LOG_ZOOM, _WIDEST_LOG_ZOOM))
        return cls(side_px, int(rng.integers(FINE_RAYS)), 1 - 2 * int(rng.integers(2)), zoom, centre)

    @property
    def to_field(self) -> NDArray[np.float64]:
        """The 2 × 3 matrix from the view's (x, y, 1) to the field's (x, y)."""
        cos, sin = np.cos(self.turn * 2 * np.pi / FINE_RAYS), np.sin(self.turn * 2 * np.pi / FINE_RAYS)
        linear = self.zoom * np.array([[cos, -sin * self.flip], [sin, cos * self.flip]])
        return np.column_stack([linear, self.centre - linear.sum(axis=1) * self.side_px / 2])

    def positions(self, field_xy: NDArray[np.float64]) -> NDArray[np.float32]:
        matrix = self.to_field
        return np.asarray((field_xy - matrix[:, 2]) @ matrix[:, :2] / self.zoom**2, np.float32)

    def shows(self, box: Iterable[float], steps: NDArray[np.float32]) -> NDArray[np.bool_]:
        """Which of the view's points, at these `steps` across and down, lie in a box of the field."""
        x, y = (across * steps + down * steps[:, None] + at for across, down, at in self.to_field)
        left, top, right, bottom = box
        return np.asarray((x >= left) & (x < right) & (y >= top) & (y < bottom))

    def pixels(self, rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Beyond its edges the field is mirrored, as a slide is."""
        warp = self.to_field
        warp[:, 2] += warp[:, :2].sum(axis=1) / 2 - 0.5  # OpenCV counts from pixel centres, and we from corners
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        return np.asarray(cv2.warpAffine(rgb, warp, (self.side_px,) * 2, flags=flags, borderMode=cv2.BORDER_REFLECT))


def from_another_lab(rgb: NDArray[np.uint8], strength: float, rng: np.random.Generator) -> NDArray[np.uint8]:
    """The picture as another lab might have stained and scanned it. A `strength` of 1 spans the usual labs."""
    return _rescan(_restain(rgb, strength, rng), rng)


def _restain(rgb: NDArray[Any], strength: float, rng: np.random.Generator) -> NDArray[Any]:
    """Other amounts and hues of the stains, another lamp, saturation and contrast."""

    def change(limit: float, *shape: int) -> NDArray[np.float64]:
        return rng.uniform(-limit, limit, shape) * strength

    mixing = (_UNMIX * np.exp(change(0.4, 3))) @ (_STAINS + change(0.13, 3, 3)) * np.exp(change(0.35))
    density = cv2.LUT(rgb, DENSITY ** np.exp(change(0.2)).astype(np.float32))
    lamp = change(0.08, 3) + (rng.uniform(-0.1, 0.45) if rng.random() < 0.4 else 0)
    light = cv2.exp(cv2.transform(density, -np.column_stack([mixing.T, lamp])))
    greying = rng.uniform(0.4, 1) if rng.random() < 0.2 * strength - 0.1 else change(0.3)
    return cv2.transform(np.minimum(light, 1), 255 * (np.eye(3) * (1 - greying) + greying / 3))


def _rescan(rgb: NDArray[Any], rng: np.random.Generator) -> NDArray[np.uint8]:
    """From sharpened to blurred, with sensor noise, and at times with coarser pixels and JPEG."""
    blur, side_px = rng.uniform(-0.9, 1), len(rgb)
    rgb = cv2.addWeighted(rgb, 1 - blur, cv2.GaussianBlur(rgb, (5, 5), rng.uniform(0.6, 1.4)), blur, 0)
    noise = (rng.random(rgb.shape, np.float32) - 0.5) * np.float32(rng.uniform(0, 16))
    levels = cv2.add(rgb, noise, dtype=cv2.CV_8U)
    if rng.random() < 0.15:
        levels = cv2.resize(levels, (int(side_px * rng.uniform(0.5, 0.9)),) * 2, interpolation=cv2.INTER_AREA)
    if rng.random() < 0.2:
        jpeg = cv2.imencode(".jpg", levels, (cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(35, 90))))[1]
        levels = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
    return np.asarray(cv2.resize(levels, (side_px, side_px), interpolation=cv2.INTER_CUBIC), np.uint8)
