"""From people's marks and scores on some images to a validated model. It knows neither where they are nor its fate."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import shapely
from threadpoolctl import threadpool_limits

from .. import __version__
from ..errors import CellularityError
from ..learning.agreement import agreement
from ..learning.calibration import FEWEST_SCORED, KINDS, Calibration, ScoredArea, calibrate, read_scores
from ..learning.correction import fit_correction
from ..learning.decision import NOTHING_NEW, checks
from ..learning.examples import Examples, label_counts
from ..learning.labelling import Labels, Marks, label_nuclei
from ..learning.marks import Lesson
from ..learning.model import Model
from ..learning.training import Training
from ..learning.validation import validate
from ..nuclei.classes import FALSE_NUCLEUS
from ..slides.regions import clip_regions, polygons_of
from ..slides.slide import PixelSize, Slide
from .analyse import analyse
from .batch import Progress
from .scan import Effort, Scanner, owned

log = logging.getLogger(__name__)

Outcome = TypeVar("Outcome")
_TILE_PX = 512  # labels are scattered, and a small tile shrinks closer to them
_READING_SHARE = 0.7  # of the progress; the rest is fitting


@dataclass(frozen=True)
class TrainingImage:
    key: str  # stored in the model, which may travel, so never the name
    name: str
    read_lesson: Callable[[], Lesson]
    open: Callable[[], AbstractContextManager[tuple[Slide, PixelSize]]]


def train(images: Sequence[TrainingImage], old: Model, effort: Effort, who: str, progress: Progress) -> Training:
    """The new model starts from the shipped part of `old`, and keeps its labels only for images not read here."""
    failures: dict[str, str] = {}

    def each(
        chosen: Sequence[TrainingImage], work: Callable[[TrainingImage], Outcome], start: float, end: float
    ) -> dict[TrainingImage, Outcome]:
        outcomes = {}
        for done, image in enumerate(chosen):
            progress(start + (end - start) * done / len(chosen), f"Reading {image.name}")
            try:
                outcomes[image] = work(image)
            except CellularityError as error:
                failures[image.name] = str(error)
                log.error("%s failed: %s", image.name, error)
        return outcomes

    lessons = each(images, lambda image: image.read_lesson(), 0, 0.1)
    values = {(image, area): found for image, lesson in lessons.items() for area, found in lesson.values.items()}
    scores = read_scores(values, lambda key: key[0].name + (f", region {key[1]}" if key[1] else ""))
    marked, fine = [image for image, lesson in lessons.items() if lesson.marks], replace(effort, tile_px=_TILE_PX)
    labelled = each(marked, lambda image: _label_image(image, lessons[image], old, fine), 0.1, _READING_SHARE)
    left_out = _left_out(list(lessons.values()), [labels for _, labels in labelled.values()])
    if not any(len(found) for found, _ in labelled.values()) and not scores:
        reasons = [*left_out, *(f"{name}: {reason}" for name, reason in failures.items())]
        raise CellularityError("\n".join(["No labels or scores were found, so there is nothing to learn.", *reasons]))

    kept = old.examples[~np.isin(old.examples.image, [image.key for image in lessons if image.name not in failures])]
    examples = Examples.joined([kept, *(found for found, _ in labelled.values())])
    patients = {image.key: lesson.patient for image, lesson in lessons.items()}
    counts = label_counts(examples.allowed)

    progress(_READING_SHARE, f"Fitting and validating on {len(examples):,} labels")
    with threadpool_limits(1):  # more threads round differently, and the same labels must give the same model
        classifier = fit_correction(old.classifier, old.reference, examples)
        two_class = "non-cancer" in counts and counts.keys() <= {"malignant", "non-cancer", FALSE_NUCLEUS}
        new = replace(old, classifier=classifier, examples=examples, two_class=two_class, calibration={})
        same_classifier = new.digest == replace(old, calibration={}).digest
        validation = None if same_classifier else validate(old, classifier, examples, patients)

    progress(0.9, "Calibrating")
    areas = _scored_areas(scores, lessons, (new if same_classifier else old, new), effort)
    calibrations = {kind: calibrate(found, kind in old.calibration, patients) for kind, found in areas.items() if found}
    votes = [(image.name, cast) for image, (_, labels) in labelled.items() for cast in labels.votes.values()]
    new = replace(new, calibration={kind: one.line for kind, one in calibrations.items() if one.line})
    found_checks = [NOTHING_NEW] if new.digest == old.digest else checks(validation, calibrations)
    figures = {kind: asdict(one) for kind, one in calibrations.items()} | (asdict(validation) if validation else {})
    origin: dict[str, Any] = {
        "version": __version__,
        "trained_by": who,
        "trained_at": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "compared_with": old.name,
        "labels": counts,
        "annotators": dict(Counter(mark.who for lesson in lessons.values() for mark in lesson.marks)),
        "images": len(set(examples.image)),
        "network": old.origin.get("network", old.origin),
    }
    new = replace(
        new,
        validation=figures | {"checks": [asdict(check) for check in found_checks]},
        origin=origin,
    )
    notes = [f"Labels on other images, kept from the old model: {len(kept):,}."] if len(kept) else []
    notes += left_out + _calibration_notes(calibrations, old, new)
    return Training(new, old, found_checks, validation, calibrations, *agreement(votes), notes, failures)


def check_all_used(training: Training) -> None:
    if training.failures:
        reasons = "".join(f"\n{name}: {reason}" for name, reason in training.failures.items())
        raise CellularityError(f"The model was trained without the images that failed.{reasons}")


def _label_image(image: TrainingImage, lesson: Lesson, old: Model, effort: Effort) -> tuple[Examples, Labels]:
    """Reads only the tiles under the marks."""
    with image.open() as (slide, mpp):
        slide_box, scanner = slide.levels[0].box, Scanner(slide, mpp, old.method, effort)
        shapes = shapely.transform([mark.shape for mark in lesson.marks], lambda xy: xy * mpp)
        marks = Marks.sorted_by_size(
            [replace(mark, shape=shape) for mark, shape in zip(lesson.marks, shapes, strict=True)]
        )
        regions = clip_regions([region for region in lesson.regions if region.kind != "roi"], slide_box)
        excluded = shapely.union_all([region.shape for region in regions if region.kind == "exclude"])
        reach = shapely.transform(marks.reach(), lambda xy: xy / mpp)
        searched = polygons_of(polygons_of(reach.intersection(shapely.box(*slide_box))).difference(excluded))
        with closing(
            scanner.scan(searched, [], lambda tile, found: found[owned(tile, found)], lambda _: None)
        ) as tiles:
            parts = [nuclei for _, nuclei in tiles]

    # Rounded as the model stores them, so that it can be refitted from its own file.
    features = np.vstack([old.examples.features[:0], *(part.features.astype(np.float16) for part in parts)])
    # The middle of the outline, which is where people point even if the image's edge cuts the nucleus.
    outlines = [outline for part in parts for outline in shapely.polygons(part.outline)]
    xy_um = shapely.get_coordinates(shapely.centroid(outlines)) * scanner.grid.mpp
    checked = [shapely.transform(region.shape, lambda xy: xy * mpp) for region in regions if region.kind == "checked"]
    shipped = old.classifier.uncorrected().probabilities(features)
    labels = label_nuclei(xy_um, shipped, old.classifier.calls(features), marks, checked)
    keys = np.full(len(xy_um), image.key)
    examples = Examples(features, labels.allowed, labels.complete, labels.by_region, keys, xy_um.astype(np.float32))
    return examples[labels.allowed.any(axis=1)], labels


def _scored_areas(
    scores: Mapping[tuple[TrainingImage, str | None], Mapping[str, float]],
    lessons: Mapping[TrainingImage, Lesson],
    models: tuple[Model, Model],
    effort: Effort,
) -> dict[str, list[ScoredArea]]:
    """What the old and the new model count on each region or image that has a score."""
    areas: dict[str, list[ScoredArea]] = {kind: [] for kind in KINDS}
    for image in dict.fromkeys(image for image, _ in scores):
        scored = {area: given for (of, area), given in scores.items() if of is image}
        regions = [one for one in lessons[image].regions if one.kind != "roi" or one.name in scored or None in scored]
        try:
            with image.open() as (slide, mpp), tempfile.TemporaryDirectory() as scratch:
                results = {
                    model.digest: analyse(image.name, slide, mpp, regions, model, effort, Path(scratch), lambda _: None)
                    for model in {model.digest: model for model in models}.values()
                }
        except CellularityError as error:
            raise CellularityError(f"{image.name} has scores, and cannot be analysed: {error}") from error
        centres = {region.name: tuple(shapely.get_coordinates(region.shape.centroid)[0] * mpp) for region in regions}
        counted = [{None: results[model.digest].scores, **dict(results[model.digest].regions)} for model in models]
        for area, given in scored.items():
            for kind, score in given.items():
                raw = [getattr(one.get(area), f"{kind}_raw", None) for one in counted]
                if raw[0] is not None and raw[1] is not None:
                    areas[kind].append(ScoredArea(image.key, centres.get(area or "", (0, 0)), score, raw[0], raw[1]))
    return areas


def _left_out(lessons: Sequence[Lesson], labelled: Sequence[Labels]) -> list[str]:
    counts = sum((Counter(lesson.left_out) for lesson in lessons), Counter[str]())
    counts["Points and outlines that are excluded, or have no nucleus within 5 µm"] = sum(
        one.unmatched for one in labelled
    )
    counts["Nuclei on which people are evenly split"] = sum(one.ties for one in labelled)
    return [f"{what}: {count:,} left out." for what, count in counts.items() if count]


def _calibration_notes(calibrations: Mapping[str, Calibration], old: Model, new: Model) -> list[str]:
    notes = []
    for kind, one in calibrations.items():
        if not one.held_out_by:
            notes.append(
                f"Calibrating {kind} needs {FEWEST_SCORED} scored areas in several places; there are {one.areas}."
            )
        elif not one.line:
            notes.append(f"A calibration of {kind} did not help on held-out areas, so there is none.")
    notes += [
        f"The old model's calibration of {kind} is dropped." for kind in old.calibration if kind not in new.calibration
    ]
    return notes
