"""One slide, from pixels to scores and files. It knows neither where the slide is nor where the files go."""

import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import shapely
from numpy.typing import NDArray
from shapely import Geometry
from threadpoolctl import threadpool_limits

from .. import __version__
from ..errors import CellularityError
from ..learning.model import Model
from ..nuclei import network
from ..nuclei.classes import CLASSES, MALIGNANT
from ..parallel import ordered_map
from ..reports import figures
from ..reports.folder import HEATMAP, NUCLEI
from ..reports.nuclei_file import NucleiWriter, nuclei_batch
from ..scores.cellularity import RASTER_PX, cell_mask, covered_px2
from ..scores.result import Result, Scores
from ..scores.tally import Tally
from ..slides.grid import BLOCK_PX, Grid
from ..slides.regions import Area, Region, clip_regions, scope_of
from ..slides.slide import Box, PixelSize, Rgb, Slide, resized
from ..slides.tiling import Tile, plan_tiles
from ..slides.tissue import CELL_UM, find_tissue

_OVERVIEW_RANGE_PX = (700, 4096)
_SMALLEST_IMAGE_UM = 4.0


@dataclass(frozen=True)
class Effort:
    """How the work is divided. It does not decide the result."""

    workers: int
    tile_px: int
    prefetch: int = 0  # further threads that fetch tiles while the workers compute


@dataclass(frozen=True)
class _TileOutcome:
    nuclei: pa.RecordBatch
    whole: Tally
    regions: dict[int, Tally]
    covered: NDArray[np.uint8]  # the share of each block of the core, of 255


def analyse(
    name: str,
    slide: Slide,
    mpp: PixelSize,
    regions: Sequence[Region],
    model: Model,
    effort: Effort,
    folder: Path,
    on_progress: Callable[[float], None],
) -> Result:
    """Score a slide, and write its nuclei and heat map into `folder`. Any tile that fails fails the slide."""
    cv2.setNumThreads(0)
    slide_box = slide.levels[0].box
    size_um = np.multiply(slide_box[2:], mpp)
    if size_um.min() < _SMALLEST_IMAGE_UM:
        raise CellularityError(
            f"At {slide_box.width} × {slide_box.height} pixels the image is narrower than a nucleus."
        )
    regions = clip_regions(regions, slide_box)
    overview = _pixels(
        "The overview", lambda: slide.overview(int(np.clip(size_um.max() / CELL_UM, *_OVERVIEW_RANGE_PX)))
    )
    scope = scope_of(regions, find_tissue(overview, slide_box, mpp))

    grid = Grid(slide, mpp, network.MPP)
    grid_box = Box(0, 0, *np.ceil(grid.size).astype(int).tolist())
    shapes = [scope.searched, *(area.analysed for _, area in scope.regions)]
    searched, *drawn = (shapely.transform(shape, lambda xy: xy / grid.scale) for shape in shapes)
    tiles = plan_tiles(searched, drawn, grid_box, effort.tile_px)
    cores = threading.Semaphore(effort.workers)

    def work(tile: Tile) -> _TileOutcome:
        x, y = (tile.core[:2] * grid.scale).round()
        rgb = _pixels(f"The tile at x {x:.0f}, y {y:.0f}", lambda: grid.read(tile.window))
        with cores:
            return _analyse_tile(rgb, tile, grid, model)

    whole, tallies = Tally(), [Tally()] * len(drawn)
    covered = np.zeros(grid_box.shrunk(BLOCK_PX)[:1:-1], np.uint8)
    outcomes = ordered_map(work, tiles, effort.workers + effort.prefetch)
    with threadpool_limits(1), closing(outcomes), closing(NucleiWriter(folder / NUCLEI)) as writer:
        for done, (tile, outcome) in enumerate(zip(tiles, outcomes, strict=True), 1):
            writer.add(outcome.nuclei)
            whole += outcome.whole
            for index, tally in outcome.regions.items():
                tallies[index] += tally
            covered[tile.core.shrunk(BLOCK_PX).slices] = outcome.covered
            on_progress(done / len(tiles))

    scores = _scores(whole, scope.whole, mpp, model)
    figure = figures.heatmap(
        overview, slide_box, mpp[0], scope.whole.analysed, covered, grid.scale * BLOCK_PX, str(scores)
    )
    figure.save(folder / HEATMAP, compress_level=1)
    by_region = [
        (title, _scores(tally, area, mpp, model)) for (title, area), tally in zip(scope.regions, tallies, strict=True)
    ]
    settings = {"version": __version__, "mpp": list(mpp), "tile_px": effort.tile_px, "size_px": list(slide_box[2:])}
    return Result(name, model.name, scores, by_region, settings=settings)


def _pixels(what: str, read: Callable[[], Rgb]) -> Rgb:
    try:
        return read()
    except Exception as error:  # every codec has its own
        raise CellularityError(f"{what} cannot be read: {error}") from error


def _analyse_tile(rgb: Rgb, tile: Tile, grid: Grid, model: Model) -> _TileOutcome:
    found = model.network.find_nuclei(rgb, tile.window, grid.size)
    probabilities = model.classifier.probabilities(found.features)
    classes = probabilities.argmax(axis=1)
    # Cells reach across seams, so the neighbours' nuclei in the halo are grown too.
    cells = cell_mask(found.outline[classes == MALIGNANT], tile.window, model.cell_margin_um / grid.mpp.mean())

    owned = ((found.peak >= tile.core[:2]) & (found.peak < tile.core[2:])).all(axis=1)
    owned &= shapely.intersects_xy(tile.searched, found.centre)
    nuclei, classes, pixel_um2 = found[owned], classes[owned], float(grid.mpp.prod())
    area_um2 = nuclei.area_px2 * pixel_um2

    def tally(shape: Geometry, rows: NDArray[np.bool_] | slice) -> Tally:
        return Tally.of(classes[rows], area_um2[rows], covered_px2(cells, tile.window, tile.core, shape) * pixel_um2)

    in_core = cells[tile.core.relative_to(tile.window).shrunk(RASTER_PX).slices]
    blocks = tile.core.shrunk(BLOCK_PX)
    return _TileOutcome(
        nuclei_batch(
            nuclei.centre * grid.scale, nuclei.outline * grid.scale, classes, probabilities[owned, MALIGNANT], area_um2
        ),
        tally(tile.searched, slice(None)),
        {index: tally(shape, shapely.intersects_xy(shape, nuclei.centre)) for index, shape in tile.regions.items()},
        resized(in_core * np.uint8(255), blocks.width, blocks.height),
    )


def _scores(tally: Tally, area: Area, mpp: PixelSize, model: Model) -> Scores:
    pixel_um2 = mpp[0] * mpp[1]
    analysed_um2 = area.analysed.area * pixel_um2
    cellularity = tally.cellularity(analysed_um2)
    return Scores(
        analysed_mm2=analysed_um2 / 1e6,
        excluded_mm2=area.excluded_px2 * pixel_um2 / 1e6,
        nuclei=int(tally.counts.sum()),
        **dict(zip(CLASSES, tally.counts.tolist(), strict=True)),
        purity=model.calibrated("purity", tally.purity),
        purity_area=tally.purity_area,
        cellularity=model.calibrated("cellularity", cellularity),
        purity_raw=tally.purity,
        cellularity_raw=cellularity,
    )
