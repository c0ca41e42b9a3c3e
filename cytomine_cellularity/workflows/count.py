"""Classifies a slide's nuclei tile by tile, writes them to a file, and keeps only sums and samples."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from ..learning.familiarity import Look
from ..learning.model import Model
from ..learning.suggestions import FIELD_UM, FieldSums
from ..nuclei.classes import MALIGNANT, REJECTED
from ..nuclei.table import Nuclei
from ..reports.nuclei_file import NucleiWriter, nuclei_batch
from ..scores.cellularity import RASTER_PX, cell_mask, covered_px2
from ..scores.tally import Tally
from ..slides.artefacts import blurred_part, sharpness
from ..slides.grid import BLOCK_PX, Grid
from ..slides.regions import polygons_of
from ..slides.slide import Rgb, resized
from ..slides.tiling import Tile
from .scan import Scanner, owned


@dataclass(frozen=True)
class Counts:
    whole: Tally
    areas: list[Tally]
    blocks: NDArray[np.uint8]  # (layer, row, column): malignant nuclei, all nuclei, and the share covered (of 255)
    blurred: Geometry  # in slide pixels
    fields: list[FieldSums]
    look: Look


@dataclass(frozen=True)
class _TileCounts:
    nuclei: pa.RecordBatch
    whole: Tally
    areas: dict[int, Tally]
    blocks: NDArray[Any]
    blurred: Geometry
    fields: FieldSums
    look: Look


def count_nuclei(
    scanner: Scanner,
    model: Model,
    searched: Geometry,
    areas: Sequence[Geometry],
    file: Path,
    on_progress: Callable[[float], None],
) -> Counts:
    whole, look, tallies, blurred, fields = Tally(), Look(), [Tally()] * len(areas), [], []
    blocks = np.zeros((3, *scanner.box.shrunk(BLOCK_PX)[:1:-1]), np.uint8)
    outcomes = scanner.scan(searched, areas, partial(_count_tile, scanner.grid, model), on_progress)
    with closing(outcomes), closing(NucleiWriter(file)) as writer:
        for tile, outcome in outcomes:
            writer.add(outcome.nuclei)
            whole, look = whole + outcome.whole, look + outcome.look
            for index, tally in outcome.areas.items():
                tallies[index] += tally
            blocks[:, *tile.core.shrunk(BLOCK_PX).slices] = outcome.blocks
            blurred.append(outcome.blurred)
            fields.append(outcome.fields)
    in_pixels = shapely.transform(shapely.union_all(blurred), lambda xy: xy * scanner.grid.scale)
    return Counts(whole, tallies, blocks, in_pixels, fields, look)


def _count_tile(grid: Grid, model: Model, tile: Tile, found: Nuclei, rgb: Rgb) -> _TileCounts:
    core_in_window = tile.core.relative_to(tile.window)
    detail = sharpness(rgb)[core_in_window.shrunk(BLOCK_PX).slices]
    blurred = blurred_part(detail, tile.core)
    if not blurred.is_empty:
        sharp = {index: polygons_of(shape.difference(blurred)) for index, shape in tile.regions.items()}
        tile = replace(tile, searched=polygons_of(tile.searched.difference(blurred)), regions=sharp)
    classes, probabilities = model.classify(found)
    # Cells reach across seams, so the neighbours' nuclei in the halo are grown too.
    cells = cell_mask(found.outline[classes == MALIGNANT], tile.window, model.cell_margin_um / grid.mpp.mean())

    kept, pixel_um2 = owned(tile, found) & (classes != REJECTED), float(grid.mpp.prod())
    nuclei, classes, probabilities = found[kept], classes[kept], probabilities[kept]
    area_um2, labels = nuclei.area_px2 * pixel_um2, np.array(model.labels, bytes)[classes]

    def tally(shape: Geometry, rows: NDArray[np.bool_] | slice) -> Tally:
        return Tally.of(classes[rows], area_um2[rows], covered_px2(cells, tile.window, tile.core, shape) * pixel_um2)

    in_core = cells[core_in_window.shrunk(RASTER_PX).slices]
    width, height = tile.core.width // BLOCK_PX, tile.core.height // BLOCK_PX
    block = ((nuclei.peak - tile.core[:2]) // BLOCK_PX @ (1, width)).astype(np.intp)
    per_block = [np.bincount(block[rows], minlength=width * height) for rows in (classes == MALIGNANT, slice(None))]
    return _TileCounts(
        nuclei_batch(
            nuclei.centre * grid.scale, nuclei.outline * grid.scale, labels, probabilities[:, MALIGNANT], area_um2
        ),
        tally(tile.searched, slice(None)),
        {index: tally(shape, shapely.intersects_xy(shape, nuclei.centre)) for index, shape in tile.regions.items()},
        np.reshape([*per_block, resized(in_core * np.uint8(255), width, height).ravel()], (3, height, width)),
        blurred,
        FieldSums.of((nuclei.centre * grid.mpp // FIELD_UM).astype(np.int64), nuclei.features, probabilities),
        Look.of(nuclei.features, area_um2, detail.take(block)),
    )
