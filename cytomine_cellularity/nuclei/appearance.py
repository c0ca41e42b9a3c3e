"""Plain measurements of each nucleus. The network is trained to ignore stain, but within one lab stain tells much."""

import cv2
import numpy as np
from numpy.typing import NDArray

from ..slides.slide import Rgb
from .peaks import RAYS, ray_directions

APPEARANCE_FEATURES = 15
_INNER_RINGS = (0.25, 0.6)  # of the radius
_CYTOPLASM_PX = 4.0  # beyond the outline
DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)


def appearance(rgb: Rgb, centre: NDArray[np.float64], radii: NDArray[np.float32]) -> NDArray[np.float32]:
    """Mean and spread of each channel's density in and around the nucleus, and three harmonics of its outline."""
    if not len(centre):
        return np.empty((0, APPEARANCE_FEATURES), np.float32)
    reach = np.hstack([*(radii * share for share in _INNER_RINGS), radii + _CYTOPLASM_PX])
    directions = np.tile(ray_directions(), (len(_INNER_RINGS) + 1, 1)).astype(np.float32)
    points = (centre.astype(np.float32) - 0.5)[:, None] + reach[..., None] * directions
    columns, rows = (points[..., axis].round().astype(np.intp).clip(0, rgb.shape[1 - axis] - 1) for axis in (0, 1))
    # (channel, nucleus, point), so that the statistics run along memory.
    density = np.array(cv2.split(cv2.LUT(rgb.reshape(-1, 3).take(rows * rgb.shape[1] + columns, axis=0), DENSITY)))
    inside, around = density[..., :-RAYS], density[..., -RAYS:]
    harmonics = np.abs(np.fft.rfft(np.log(radii))[:, 1:4]).T / RAYS
    return np.vstack([inside.mean(2), inside.std(2), around.mean(2), around.std(2), harmonics]).T.astype(np.float32)
