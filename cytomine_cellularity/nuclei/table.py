"""The table of nuclei that a method fills."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..columns import Columns


@dataclass(frozen=True)
class Nuclei(Columns):
    """One row a nucleus. Positions are (x, y)."""

    peak: NDArray[np.float64]  # where it was found: the same in every tile that sees it, so it decides the owner
    centre: NDArray[np.float64]
    outline: NDArray[np.float64]  # (nucleus, vertex, 2), not closed
    features: NDArray[np.float32]

    @property
    def area_px2(self) -> NDArray[np.float64]:
        x, y = np.moveaxis(self.outline - self.centre[:, None], -1, 0)
        return np.asarray(np.abs((x * np.roll(y, -1, 1) - y * np.roll(x, -1, 1)).sum(1)) / 2)
