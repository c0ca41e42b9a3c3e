"""One slide, from pixels to scores and files. It knows neither where the slide is nor where the files go."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from .. import __version__
from ..learning.model import Model, calibrated
from ..learning.suggestions import FIELD_UM, FieldSums, suggest
from ..nuclei.classes import CLASSES, MALIGNANT, REJECTED
from ..nuclei.table import Nuclei
from ..reports import figures
from ..reports.folder import HEATMAP, NUCLEI
from ..reports.nuclei_file import NucleiWriter, nuclei_batch
from ..scores.cellularity import RASTER_PX, cell_mask, covered_px2
from ..scores.result import Result, Scores
from ..scores.tally import Tally
from ..slides.grid import BLOCK_PX, Grid
from ..slides.regions import Area, Region, clip_regions, scope_of
from ..slides.slide import Box, PixelSize, Slide, resized
from ..slides.tiling import Tile
from ..slides.tissue import CELL_UM, find_tissue
from .scan import Effort, Scanner, owned, pixels

_OVERVIEW_RANGE_PX = (700, 4096)
_SUGGESTIONS = 4


@dataclass(frozen=True)
class _TileOutcome:
    nuclei: pa.RecordBatch
    whole: Tally
    regions: dict[int, Tally]
    covered: NDArray[np.uint8]  # the share of each block of the core, of 255
    fields: FieldSums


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
    scanner, slide_box = Scanner(slide, mpp, model.method, effort), slide.levels[0].box
    regions = clip_regions(regions, slide_box)
    side_px = int(np.clip(np.multiply(slide_box[2:], mpp).max() / CELL_UM, *_OVERVIEW_RANGE_PX))
    overview = pixels("The overview", lambda: slide.overview(side_px))
    scope = scope_of(regions, find_tissue(overview, slide_box, mpp))

    whole, tallies, fields = Tally(), [Tally()] * len(scope.regions), []
    covered = np.zeros(scanner.box.shrunk(BLOCK_PX)[:1:-1], np.uint8)
    drawn = [area.analysed for _, area in scope.regions]
    outcomes = scanner.scan(scope.searched, drawn, partial(_analyse_tile, scanner.grid, model), on_progress)
    with closing(outcomes), closing(NucleiWriter(folder / NUCLEI)) as writer:
        for tile, outcome in outcomes:
            writer.add(outcome.nuclei)
            whole += outcome.whole
            for index, tally in outcome.regions.items():
                tallies[index] += tally
            covered[tile.core.shrunk(BLOCK_PX).slices] = outcome.covered
            fields.append(outcome.fields)

    scores, block_px = _scores(whole, scope.whole, mpp, model), scanner.grid.scale * BLOCK_PX
    figure = figures.heatmap(overview, slide_box, mpp[0], scope.whole.analysed, covered, block_px, str(scores))
    figure.save(folder / HEATMAP, compress_level=1)
    by_region = [
        (title, _scores(tally, area, mpp, model)) for (title, area), tally in zip(scope.regions, tallies, strict=True)
    ]
    settings = {"version": __version__, "mpp": list(mpp), "tile_px": effort.tile_px, "size_px": list(slide_box[2:])}
    suggestions = _suggestions(FieldSums.joined(fields).merged(), regions, slide_box, mpp) if fields else []
    return Result(name, model.name, scores, by_region, suggestions, settings=settings)


def _analyse_tile(grid: Grid, model: Model, tile: Tile, found: Nuclei) -> _TileOutcome:
    classes, probabilities = model.classify(found)
    # Cells reach across seams, so the neighbours' nuclei in the halo are grown too.
    cells = cell_mask(found.outline[classes == MALIGNANT], tile.window, model.cell_margin_um / grid.mpp.mean())

    kept, pixel_um2 = owned(tile, found) & (classes != REJECTED), float(grid.mpp.prod())
    nuclei, classes, probabilities = found[kept], classes[kept], probabilities[kept]
    area_um2, labels = nuclei.area_px2 * pixel_um2, np.array(model.labels, object)[classes]

    def tally(shape: Geometry, rows: NDArray[np.bool_] | slice) -> Tally:
        return Tally.of(classes[rows], area_um2[rows], covered_px2(cells, tile.window, tile.core, shape) * pixel_um2)

    in_core = cells[tile.core.relative_to(tile.window).shrunk(RASTER_PX).slices]
    blocks = tile.core.shrunk(BLOCK_PX)
    return _TileOutcome(
        nuclei_batch(
            nuclei.centre * grid.scale, nuclei.outline * grid.scale, labels, probabilities[:, MALIGNANT], area_um2
        ),
        tally(tile.searched, slice(None)),
        {index: tally(shape, shapely.intersects_xy(shape, nuclei.centre)) for index, shape in tile.regions.items()},
        resized(in_core * np.uint8(255), blocks.width, blocks.height),
        FieldSums.of((nuclei.centre * grid.mpp // FIELD_UM).astype(np.int64), nuclei.features, probabilities),
    )


def _suggestions(fields: FieldSums, regions: Sequence[Region], slide_box: Box, mpp: PixelSize) -> list[list[float]]:
    """Boxes in slide pixels. A field that someone has checked has nothing more to teach."""
    side_px = FIELD_UM / np.array(mpp)
    checked = shapely.union_all([region.shape for region in regions if region.kind == "checked"])
    boxes = np.hstack([fields.field * side_px, np.minimum((fields.field + 1) * side_px, slide_box[2:])])
    fresh = ~shapely.intersects_xy(checked, (boxes[:, :2] + boxes[:, 2:]) / 2)
    return [boxes[fresh][row].round(2).tolist() for row in suggest(fields[fresh], _SUGGESTIONS)]


def _scores(tally: Tally, area: Area, mpp: PixelSize, model: Model) -> Scores:
    pixel_um2 = mpp[0] * mpp[1]
    analysed_um2 = area.analysed.area * pixel_um2
    raw = {"purity": tally.purity, "cellularity": tally.cellularity(analysed_um2)}
    shown = {kind: value and calibrated(value, model.calibration.get(kind)) for kind, value in raw.items()}
    rows = zip(CLASSES, model.labels, tally.counts.tolist(), strict=True)
    counts: dict[str, Any] = {name: count if name == label else None for name, label, count in rows}
    return Scores(
        analysed_mm2=analysed_um2 / 1e6,
        excluded_mm2=area.excluded_px2 * pixel_um2 / 1e6,
        nuclei=int(tally.counts.sum()),
        **counts,
        purity=shown["purity"],
        purity_area=tally.purity_area,
        cellularity=shown["cellularity"],
        purity_raw=raw["purity"],
        cellularity_raw=raw["cellularity"],
    )
