"""`evaluate` on local files."""

import logging
from dataclasses import replace
from pathlib import Path

from ..learning.label_files import lesson_from
from ..learning.marks import Lesson, Mark
from ..learning.model import Model
from ..learning.score_table import read_score_table
from ..nuclei.classes import CLASSES
from ..reports.evaluation import evaluation_page, evaluation_summary, write_evaluation
from ..scores.evaluation import Evaluation
from ..slides.annotation_files import AnnotationFiles
from .batch import Progress
from .evaluate import check_all_evaluated, evaluate
from .local_images import LocalImages
from .scan import Effort
from .sources import file_sources

log = logging.getLogger(__name__)

# These teach nothing, but a nucleus that is found there is no false one.
_WITHOUT_CLASS = {"": frozenset(CLASSES), "skip": frozenset[str]()}


def evaluate_files(
    images: LocalImages,
    scores: Path | None,
    regions: AnnotationFiles | None,
    all_labelled: bool,
    model: Model,
    effort: Effort,
    out: Path,
    progress: Progress,
) -> Evaluation:
    """Raises at the end if any image failed; the figures of the others are written all the same."""
    # Read before any pixel, so that a fault in a file stops the run and cannot just thin out the evidence.
    lessons, notes = {path: _lesson(path, images, regions) for path in images.paths}, []
    if scores:
        table = read_score_table(scores, images.paths)
        lessons = {path: _with_values(lesson, table.values[path]) for path, lesson in lessons.items()}
        for path, mpp in table.mpp.items():
            images.entries[path] = replace(images.entries[path], mpp=images.entries[path].mpp or mpp)
        notes = [f"Rows of {scores.name} for other images: {table.other_rows:,} left out."] if table.other_rows else []
    out.mkdir(parents=True, exist_ok=True)
    evaluation = evaluate(file_sources(images, lessons), model, effort, all_labelled, progress, notes)
    page = write_evaluation(evaluation, evaluation_page(evaluation), out)
    log.info("%s\nWrote %s", evaluation_summary(evaluation), page)
    check_all_evaluated(evaluation)
    return evaluation


def _lesson(path: Path, images: LocalImages, regions: AnnotationFiles | None) -> Lesson:
    drawings = images.annotations.of(path) if images.annotations else []
    lesson = lesson_from(drawings, images.entries[path].values)
    scored = {id(region.shape) for region in lesson.regions}
    unclassed = [
        Mark(one.shape, _WITHOUT_CLASS[one.meaning], str(one.values.get("annotator") or ""))
        for one in drawings
        if one.meaning in _WITHOUT_CLASS and not one.detection and id(one.shape) not in scored
    ]
    lesson = replace(lesson, marks=[*unclassed, *lesson.marks])
    if not regions:
        return lesson
    lesson = replace(lesson, regions=[*lesson.regions, *regions.regions_of(path)])
    names = {region.name for region in lesson.regions if region.kind == "roi"}
    return _with_values(lesson, {one.name: dict(one.values) for one in regions.of(path) if one.name in names})


def _with_values(lesson: Lesson, values: dict[str | None, dict[str, str]]) -> Lesson:
    """The manifest's patient stands, since BreastPathQ's layout knows only the slide."""
    merged = {area: {**lesson.values.get(area, {}), **values.get(area, {})} for area in (*lesson.values, *values)}
    merged[None] |= {"patient": lesson.patient} if lesson.patient else {}
    return replace(lesson, values=merged)
