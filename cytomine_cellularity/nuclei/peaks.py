"""From the network's centre map to centres, and from its radii to outlines."""

import cv2
import numpy as np
from numpy.typing import NDArray

CELL_PX = 2  # the centre map has half the resolution of the image
RAYS = 16
_SMOOTHING = np.array([0.15, 0.7, 0.15], np.float32)
_NEIGHBOURHOOD = np.ones((5, 5), np.uint8)  # two centres are at least 3 µm apart


def ray_directions(count: int = RAYS) -> NDArray[np.float64]:
    """Unit vectors (x, y), evenly spaced, starting along +x and turning towards +y."""
    angles = np.arange(count) * 2 * np.pi / count
    return np.column_stack([np.cos(angles), np.sin(angles)])


def find_peaks(centre_map: NDArray[np.float32], threshold: float) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The local maxima above `threshold`: their positions (x, y) in image pixels, and their heights."""
    smooth = cv2.sepFilter2D(centre_map, -1, _SMOOTHING, _SMOOTHING)
    cells = np.flatnonzero((smooth > threshold) & (smooth == cv2.dilate(smooth, _NEIGHBOURHOOD)))
    rows, columns = np.divmod(cells, smooth.shape[1])
    xy = (np.column_stack([columns, rows]) + 0.5) * CELL_PX
    return xy.astype(np.float32), smooth[rows, columns].astype(np.float32)
