"""One slide, from pixels to scores and files. It knows neither where the slide is nor where the files go."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely import Geometry

from .. import __version__
from ..learning.familiarity import flags_of
from ..learning.model import Model, calibrated
from ..learning.suggestions import FIELD_UM, FieldSums, suggest
from ..nuclei.classes import CLASSES, MALIGNANT
from ..reports.folder import NUCLEI
from ..reports.pictures import write_pictures
from ..scores.density import Density
from ..scores.proposals import Proposer
from ..scores.result import Result, Scores
from ..scores.tally import Tally
from ..scores.verdict import ARTEFACTS, USUAL_CRITERIA, Criteria, purity_interval, verdict
from ..slides.grid import BLOCK_PX, Grid
from ..slides.masks import coverage
from ..slides.regions import Area, Region, clip_regions, scope_of, union_of
from ..slides.slide import Box, PixelSize, Slide
from ..slides.survey import CELL_UM, survey
from .count import Counts, count_nuclei
from .scan import Effort, Scanner, pixels

_OVERVIEW_RANGE_PX = (700, 4096)
_SUGGESTIONS = 4


def analyse(
    name: str,
    slide: Slide,
    mpp: PixelSize,
    regions: Sequence[Region],
    model: Model,
    effort: Effort,
    folder: Path,
    on_progress: Callable[[float], None],
    criteria: Criteria = USUAL_CRITERIA,
) -> Result:
    """Score a slide, and write its nuclei and pictures into `folder`. Any tile that fails fails the slide."""
    scanner, slide_box = Scanner(slide, mpp, model.method, effort), slide.levels[0].box
    regions = clip_regions(regions, slide_box)
    side_px = int(np.clip(np.multiply(slide_box[2:], mpp).max() / CELL_UM, *_OVERVIEW_RANGE_PX))
    overview = pixels("The overview", lambda: slide.overview(side_px))
    tissue, artefacts = survey(overview, slide_box, mpp)
    scope = scope_of(regions, tissue, artefacts)

    areas = [area.analysed for area in scope.areas]
    counts = count_nuclei(scanner, model, scope.searched, areas, folder / NUCLEI, on_progress)
    scope = scope.without("blur", counts.blurred)

    scorer = _Scorer(model, mpp[0] * mpp[1], criteria, flags_of(counts.look, model))
    scores, *of_areas = map(scorer.scores, [counts.whole, *counts.areas], [scope.whole, *scope.areas])
    density = _density(counts, scanner.grid, scope.whole.analysed, tissue)
    proposer = Proposer(density, mpp, scorer.corrected)
    drawn_bed = (union_of(regions, "tumour bed"), of_areas[-1]) if scope.bed else None
    proposed_bed, bed = proposer.bed(
        drawn_bed, union_of(regions, "in situ"), any(one.bounds_analysis for one in regions)
    )
    to_dissect, dissection = proposer.dissection(criteria)

    settings = {"version": __version__, "mpp": list(mpp), "tile_px": effort.tile_px, "size_px": list(slide_box[2:])}
    result = Result(
        name,
        model.name,
        scores,
        list(zip(scope.regions, of_areas, strict=False)),
        _suggestions(counts.fields, regions, slide_box, mpp),
        settings=settings | asdict(criteria) | {"dissection_purity": criteria.wanted_purity},
        artefacts_mm2={kind: shape.area * scorer.pixel_um2 / 1e6 for kind, shape in scope.artefacts.items()},
        outlines=[*proposer.contours(), *proposed_bed, *to_dissect],
        dissection=dissection,
        bed=bed,
    )
    write_pictures(result, overview, scanner.grid, scope, density, folder)
    return result


@dataclass(frozen=True)
class _Scorer:
    model: Model
    pixel_um2: float
    criteria: Criteria
    flags: list[str]  # of the image, which hold for its regions too

    def corrected(self, kind: str, raw: float) -> float:
        return calibrated(raw, self.model.calibration.get(kind))

    def scores(self, tally: Tally, area: Area) -> Scores:
        analysed_um2, nuclei = area.analysed.area * self.pixel_um2, int(tally.counts.sum())
        raw = {"purity": tally.purity, "cellularity": tally.cellularity(analysed_um2)}
        purity, cellularity = (value and self.corrected(kind, value) for kind, value in raw.items())
        interval = None if purity is None else purity_interval(purity, nuclei, self.model.patient_error)
        flags = [*self.flags, ARTEFACTS] if area.is_mostly_spoilt else self.flags
        rows = zip(CLASSES, self.model.labels, tally.counts.tolist(), strict=True)
        counts: dict[str, Any] = {name: count if name == label else None for name, label, count in rows}
        return Scores(
            analysed_mm2=analysed_um2 / 1e6,
            excluded_mm2=area.excluded_px2 * self.pixel_um2 / 1e6,
            nuclei=nuclei,
            **counts,
            purity=purity,
            purity_area=tally.purity_area,
            cellularity=cellularity,
            purity_raw=raw["purity"],
            cellularity_raw=raw["cellularity"],
            purity_low=interval[0] if interval else None,
            purity_high=interval[1] if interval else None,
            verdict=verdict(interval, tally.counts[MALIGNANT], flags, self.criteria),
            flags=flags,
        )


def _density(counts: Counts, grid: Grid, analysed: Geometry, tissue: Geometry) -> Density:
    malignant, nuclei, covered = counts.blocks
    seen, present = (coverage(shape, 1 / (grid.scale * BLOCK_PX), nuclei.shape) for shape in (analysed, tissue))
    hidden = present - np.minimum(present, seen)
    return Density(
        grid.mpp * BLOCK_PX, grid.mpp * grid.size, malignant, nuclei, np.minimum(covered, seen), seen, hidden
    )


def _suggestions(
    sums: Sequence[FieldSums], regions: Sequence[Region], slide_box: Box, mpp: PixelSize
) -> list[list[float]]:
    """Boxes in slide pixels. A field that someone has checked has nothing more to teach."""
    if not sums:
        return []
    fields, side_px = FieldSums.joined(sums).merged(), FIELD_UM / np.array(mpp)
    boxes = np.hstack([fields.field * side_px, np.minimum((fields.field + 1) * side_px, slide_box[2:])])
    fresh = ~shapely.intersects_xy(union_of(regions, "checked"), (boxes[:, :2] + boxes[:, 2:]) / 2)
    return [boxes[fresh][row].round(2).tolist() for row in suggest(fields[fresh], _SUGGESTIONS)]
