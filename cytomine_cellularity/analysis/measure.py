"""The step that reads pixels: it finds a slide's tissue and artefacts, and classifies its nuclei tile by tile."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from ..classes import BENIGN, MALIGNANT, REJECTED
from ..geometry import disc, filled, fixed_point, polygons_of, transformed
from ..inputs.regions import Region, Scope, clip_regions, union_of
from ..methods.nuclei import Nuclei
from ..model import Model
from ..slides.artefacts import CELL_UM, blurred_part, find_tissue_and_artefacts, sharpness
from ..slides.slide import Box, PixelSize, Rgb, Slide, resized
from ..slides.tiling import BLOCK_PX, Grid, Tile
from .familiarity import QualityCheck
from .measurement import RASTER_PX, MeasuredNuclei, Measurement, inputs_of
from .scan import Parallelism, Scanner, owned, pixels
from .suggestions import FIELD_UM, STORED_FIELDS, FieldSums, suggest, unchecked

_OVERVIEW_RANGE_PX, _THUMBNAIL_PX = (700, 4096), 1120


@dataclass(frozen=True)
class _MeasuredTile:
    nuclei: MeasuredNuclei
    outlines: NDArray[np.float64]
    probabilities: NDArray[np.float32]
    cells: NDArray[np.uint8]
    blurred: Geometry
    fields: FieldSums


@dataclass(frozen=True)
class Scanned:
    """One tile's nuclei, and how far the scan has come. All is in slide pixels."""

    nuclei: MeasuredNuclei
    outlines: NDArray[np.float64]
    searched: Geometry  # of the whole slide
    complete_above_px: float  # every nucleus above this y was in an earlier tile


def measure(
    slide: Slide,
    mpp: PixelSize,
    model: Model,
    regions: Sequence[Region],
    parallelism: Parallelism,
    on_progress: Callable[[float], None] = lambda share: None,
    on_nuclei: Callable[[MeasuredNuclei, NDArray[np.float64], NDArray[np.float32]], None] = lambda *_: None,
    on_tile: Callable[[Scanned], None] = lambda scanned: None,
) -> Measurement:
    """Find and classify the nuclei in the tissue that `regions` leave to analyse: all of it, if there are none.

    `mpp` is in µm a slide pixel. A slide without tissue gives a measurement without nuclei. A tile that cannot be read,
    or a region that has no area on the slide, raises `CellularityError`.

    The nuclei's outlines are too large to keep, so `on_nuclei` gets each tile's nuclei with their outlines as
    (nucleus, vertex, xy) in slide pixels, and their probabilities as (nucleus, class). It is called on this thread, in
    the order of the measurement's rows. So is `on_tile`, for work that need not wait for the whole slide.
    """
    scanner, slide_box = Scanner(slide, mpp, model.method, parallelism), slide.levels[0].box
    inputs, regions = inputs_of(model, mpp, regions), clip_regions(regions, slide_box)
    overview = overview_of(slide, mpp)
    tissue, artefacts = find_tissue_and_artefacts(overview, slide_box, mpp)
    searched, check, grid = Scope(regions, tissue, artefacts).whole.searched, QualityCheck.of(model), scanner.grid
    zoom = min(_THUMBNAIL_PX, max(overview.shape)) / max(slide_box)
    overview = resized(overview, max(1, round(slide_box.width * zoom)), max(1, round(slide_box.height * zoom)))
    nuclei, cells, blurred, fields = [], {}, [], []
    tumour = transformed(union_of(regions, "malignant"), lambda xy: xy / grid.scale)
    outcomes = scanner.scan(searched, partial(_measure_tile, grid, model, check, tumour), on_progress)
    with closing(outcomes):
        for tile, outcome in outcomes:
            on_nuclei(outcome.nuclei, outcome.outlines, outcome.probabilities)
            on_tile(Scanned(outcome.nuclei, outcome.outlines, searched, tile.row_reach_px * grid.scale[1]))
            nuclei.append(outcome.nuclei)
            if outcome.cells.any():
                cells[tile.core] = outcome.cells
            blurred.append(outcome.blurred)
            fields.append(outcome.fields)
    return Measurement(
        mpp,
        (slide_box.width, slide_box.height),
        grid.scale,
        model.labels,
        tissue,
        artefacts,
        transformed(shapely.union_all(blurred), lambda xy: xy * grid.scale),
        MeasuredNuclei.joined(nuclei) if nuclei else MeasuredNuclei.none(),
        cells,
        check.familiar,
        model.limits,
        _suggestions(fields, regions, slide_box, mpp),
        searched,
        overview,
        inputs,
    )


def overview_of(slide: Slide, mpp: PixelSize) -> Rgb:
    """The whole slide, fine enough to find its tissue and artefacts."""
    side_px = int(np.clip(np.multiply(slide.levels[0].box[2:], mpp).max() / CELL_UM, *_OVERVIEW_RANGE_PX))
    return pixels("The overview", lambda: slide.overview(side_px))


def _measure_tile(
    grid: Grid, model: Model, check: QualityCheck, tumour: Geometry, tile: Tile, found: Nuclei, rgb: Rgb
) -> _MeasuredTile:
    core_in_window = tile.core.relative_to(tile.window)
    detail = sharpness(rgb)
    if blurred := blurred_part(detail, tile, model.limits["blurred"]):
        tile = replace(tile, searched=polygons_of(tile.searched.difference(blurred)))
    # Clipping gives this thread its own copy.
    diagnosed = shapely.intersects_xy(polygons_of(tumour.intersection(shapely.box(*tile.window))), found.centre)
    # Where "benign" takes in lymphocytes and stroma, a diagnosis cannot overrule it, and only lifts the doubt.
    overruled = diagnosed & model.classifier.knows_epithelium
    classes, probabilities, doubtful = with_doubt(*model.classify(found), model.doubt, overruled)
    doubtful &= overruled | ~diagnosed
    # Cells reach across seams, so the neighbours' nuclei in the halo are grown too.
    margin_px, gap_px = np.divide([model.cell_margin_um, model.nest_gap_um], grid.mpp.mean())
    cells = cell_mask(found.outline[classes == MALIGNANT], tile.window, margin_px, gap_px)

    kept = owned(tile, found) & (classes != REJECTED)
    nuclei, classes, probabilities = found[kept], classes[kept], probabilities[kept]
    xy, area_um2 = nuclei.centre * grid.scale, nuclei.area_px2 * float(grid.mpp.prod())
    p_malignant = probabilities[:, MALIGNANT].astype(np.float32)
    column, row = ((nuclei.peak - tile.window[:2]) // BLOCK_PX).astype(np.intp).T
    quality = check.quality(nuclei.features, area_um2, detail[row, column])
    appearance = nuclei.features[:, model.method.columns(model.method.appearance_features)]
    return _MeasuredTile(
        MeasuredNuclei(xy, classes.astype(np.uint8), p_malignant, area_um2.astype(np.float32), quality, doubtful[kept]),
        nuclei.outline * grid.scale,
        probabilities,
        np.packbits(cells[core_in_window.shrunk(RASTER_PX).slices], axis=1),
        blurred,
        FieldSums.of((nuclei.centre * grid.mpp // FIELD_UM).astype(np.int64), appearance, probabilities),
    )


def with_doubt(
    classes: NDArray[np.intp], probabilities: NDArray[np.float32], doubt: Sequence[float], diagnosed: NDArray[np.bool_]
) -> tuple[NDArray[np.intp], NDArray[np.float32], NDArray[np.bool_]]:
    """The calls and probabilities after a person's diagnosis, and which epithelial nuclei may be the other kind.

    A call is in doubt while its log odds of malignant against benign lie between the two values of `doubt`. In a
    `diagnosed` tumour all epithelium is malignant, and only what plainly looks benign, such as a trapped duct, is in
    doubt. A model without doubt keeps its calls.
    """
    epithelial, (lowest, highest) = np.isin(classes, [MALIGNANT, BENIGN]), doubt
    if lowest == highest:
        return classes, probabilities, np.zeros(len(classes), bool)
    log_odds = np.subtract(*np.log(probabilities[:, [MALIGNANT, BENIGN]].T + 1e-12))
    doubtful = epithelial & np.where(diagnosed, log_odds < lowest, (lowest < log_odds) & (log_odds < highest))
    probabilities = probabilities.copy()
    probabilities[diagnosed, MALIGNANT] += probabilities[diagnosed, BENIGN]
    probabilities[diagnosed, BENIGN] = 0
    return np.where(epithelial & diagnosed, MALIGNANT, classes), probabilities.clip(0, 1), doubtful


def cell_mask(outlines: NDArray[np.float64], window: Box, margin_px: float, gap_px: float = 0.0) -> NDArray[np.uint8]:
    """1 within `margin_px` of an outline, and in the gaps narrower than `gap_px` that this leaves within a nest."""
    # OpenCV fills every pixel that an outline touches, which is already about half a pixel of margin.
    margin = disc(margin_px / RASTER_PX - 0.35)
    # Where two outlines overlap the fill leaves a hole, but their edges are drawn and the margin closes it.
    nuclei = filled(
        fixed_point((outlines - window[:2]) / RASTER_PX), (window.height // RASTER_PX, window.width // RASTER_PX)
    )
    cells = cv2.dilate(nuclei, margin)
    if gap_px:  # twice with half the disc takes half the time; the 0.2 rounds off its corners
        cells = cv2.morphologyEx(cells, cv2.MORPH_CLOSE, disc(round(gap_px / 4 / RASTER_PX) + 0.2), iterations=2)
    return np.asarray(cells, np.uint8)


def _suggestions(
    sums: Sequence[FieldSums], regions: Sequence[Region], slide_box: Box, mpp: PixelSize
) -> list[list[float]]:
    """Boxes in slide pixels. A field that someone has checked has nothing more to teach."""
    if not sums:
        return []
    fields, side_px = FieldSums.joined(sums).merged(), FIELD_UM / np.array(mpp)
    boxes = np.hstack([fields.field * side_px, np.minimum((fields.field + 1) * side_px, slide_box[2:])])
    fresh = unchecked(boxes, regions)
    return [boxes[fresh][row].round(2).tolist() for row in suggest(fields[fresh], STORED_FIELDS)]
