"""Streams a slide's tiles through the network, on all workers."""

import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry
from threadpoolctl import threadpool_limits

from ..errors import CellularityError
from ..nuclei.network import MPP, Network
from ..nuclei.table import Nuclei
from ..parallel import ordered_map
from ..slides.grid import Grid
from ..slides.slide import Box, PixelSize, Rgb, Slide
from ..slides.tiling import Tile, plan_tiles

Outcome = TypeVar("Outcome")
_SMALLEST_IMAGE_UM = 4.0


@dataclass(frozen=True)
class Effort:
    """How the work is divided. It does not decide the result."""

    workers: int
    tile_px: int
    prefetch: int = 0  # further threads that fetch tiles while the workers compute


class Scanner:
    def __init__(self, slide: Slide, mpp: PixelSize, network: Network, effort: Effort) -> None:
        cv2.setNumThreads(0)
        full = slide.levels[0].box
        if np.multiply(full[2:], mpp).min() < _SMALLEST_IMAGE_UM:
            raise CellularityError(f"At {full.width} × {full.height} pixels the image is narrower than a nucleus.")
        self._network, self._effort = network, effort
        self.grid = Grid(slide, mpp, MPP)
        self.box = Box(0, 0, *np.ceil(self.grid.size).astype(int).tolist())

    def scan(
        self,
        searched: Geometry,
        regions: Sequence[Geometry],
        digest: Callable[[Tile, Nuclei], Outcome],
        on_progress: Callable[[float], None],
    ) -> Generator[tuple[Tile, Outcome], None, None]:
        """The shapes are in slide pixels. `digest` runs on a worker, with all nuclei of a window in grid pixels."""
        searched, *regions = (
            shapely.transform(shape, lambda xy: xy / self.grid.scale) for shape in (searched, *regions)
        )
        tiles = plan_tiles(searched, regions, self.box, self._effort.tile_px, self._network.halo_px)
        cores = threading.Semaphore(self._effort.workers)

        def work(tile: Tile) -> Outcome:
            x, y = tile.core[:2] * self.grid.scale
            rgb = pixels(f"The tile at x {x:.0f}, y {y:.0f}", lambda: self.grid.read(tile.window))
            with cores:
                return digest(tile, self._network.find_nuclei(rgb, tile.window, self.grid.size))

        outcomes = ordered_map(work, tiles, self._effort.workers + self._effort.prefetch)
        with threadpool_limits(1), closing(outcomes):
            for done, (tile, outcome) in enumerate(zip(tiles, outcomes, strict=True), 1):
                yield tile, outcome
                on_progress(done / len(tiles))


def owned(tile: Tile, nuclei: Nuclei) -> NDArray[np.bool_]:
    in_core = ((nuclei.peak >= tile.core[:2]) & (nuclei.peak < tile.core[2:])).all(axis=1)
    return np.asarray(in_core & shapely.intersects_xy(tile.searched, nuclei.centre))


def pixels(what: str, read: Callable[[], Rgb]) -> Rgb:
    try:
        return read()
    except Exception as error:  # every codec has its own
        raise CellularityError(f"{what} cannot be read: {error}") from error
