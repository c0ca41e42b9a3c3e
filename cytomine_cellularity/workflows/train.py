"""From people's marks and scores on some images to a validated model. It knows neither where they are nor its fate."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, astuple, replace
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
from ..learning.decision import NOTHING_NEW, checks, other_method
from ..learning.examples import Examples, label_counts
from ..learning.findings import findings
from ..learning.labelling import Labels
from ..learning.marks import Lesson
from ..learning.model import Model, load_model
from ..learning.recipes import check_enough, untaught_model
from ..learning.training import Training
from ..learning.validation import refitted, validate, validate_alone
from ..nuclei.classes import FALSE_NUCLEUS
from ..nuclei.published import PUBLISHED, Published, published_method
from ..slides.regions import needed_for
from .analyse import analyse
from .batch import Progress
from .label_image import TrainingImage, label_image
from .scan import Effort

log = logging.getLogger(__name__)

Outcome = TypeVar("Outcome")
_READING_SHARE = 0.7  # of the progress; the rest is fitting


def train(
    images: Sequence[TrainingImage], old: Model, method: str | None, effort: Effort, who: str, progress: Progress
) -> Training:
    """The new model starts from the shipped part of `old`, and keeps its labels only for images not read here."""
    base = _starting_point(old, method)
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
    marked = [image for image, lesson in lessons.items() if lesson.marks]
    labelled = each(marked, lambda image: label_image(image, lessons[image], base, effort), 0.1, _READING_SHARE)
    left_out = _left_out(list(lessons.values()), [labels for _, labels in labelled.values()])
    if not any(len(found) for found, _ in labelled.values()) and not scores:
        reasons = [*left_out, *(f"{name}: {reason}" for name, reason in failures.items())]
        raise CellularityError("\n".join(["No labels or scores were found, so there is nothing to learn.", *reasons]))

    unread = old.examples[~np.isin(old.examples.image, [image.key for image in lessons if image.name not in failures])]
    kept = unread if base is old else base.examples
    examples = Examples.joined([kept, *(found for found, _ in labelled.values())])
    patients = {image.key: lesson.patient for image, lesson in lessons.items()}

    progress(_READING_SHARE, f"Fitting and validating on {len(examples):,} labels")
    with threadpool_limits(1):  # more threads round differently, and the same labels must give the same model
        new = _fitted(base, examples, patients)
        same_classifier = new.digest == replace(old, calibration={}).digest
        validation = validate(old, new.classifier, examples, patients) if base is old and not same_classifier else None
        alone = None if base is old else validate_alone(new, patients)
        tables = findings(new, patients)

    progress(0.9, "Calibrating")
    areas = _scored_areas(scores, lessons, (new if same_classifier else old, new), effort)
    calibrations = {kind: calibrate(found, kind in old.calibration, patients) for kind, found in areas.items() if found}
    votes = [(image.name, cast) for image, (_, labels) in labelled.items() for cast in labels.votes.values()]
    new = replace(new, calibration={kind: one.line for kind, one in calibrations.items() if one.line})
    found_checks = [NOTHING_NEW] if new.digest == old.digest else checks(validation, calibrations)
    if alone:
        found_checks = [other_method(new.method_name, old.method_name)]
    figures = {kind: asdict(one) for kind, one in calibrations.items()}
    for part in (validation, alone, tables):
        figures |= asdict(part) if part else {}
    origin: dict[str, Any] = {
        "version": __version__,
        "trained_by": who,
        "trained_at": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "compared_with": old.name,
        "labels": label_counts(examples.allowed),
        "annotators": dict(Counter(mark.who for lesson in lessons.values() for mark in lesson.marks)),
        "images": len(set(examples.image)),
    } | ({} if isinstance(base.method, Published) else {"network": base.origin.get("network", base.origin)})
    new = replace(
        new,
        validation=figures | {"checks": [asdict(check) for check in found_checks]},
        origin=origin,
    )
    fate = "kept from the old model" if base is old else "which the old model has but another method cannot use"
    notes = [f"Labels on other images, {fate}: {len(unread):,}."] if len(unread) else []
    notes += left_out + (tables.remarks if tables else []) + _calibration_notes(calibrations, old, new)
    return Training(new, old, found_checks, validation, alone, tables, calibrations, *agreement(votes), notes, failures)


def check_all_used(training: Training) -> None:
    if training.failures:
        reasons = "".join(f"\n{name}: {reason}" for name, reason in training.failures.items())
        raise CellularityError(f"The model was trained without the images that failed.{reasons}")


def _starting_point(old: Model, method: str | None) -> Model:
    """With another method nothing of the old model can be used, since its labels are stored as its own features."""
    if method in (None, old.method_name):
        return old
    return untaught_model(published_method(method)) if method in PUBLISHED else load_model()


def _fitted(base: Model, examples: Examples, patients: Mapping[str, str]) -> Model:
    labels = label_counts(examples.allowed).keys()
    two_class = "non-cancer" in labels and labels <= {"malignant", "non-cancer", FALSE_NUCLEUS}
    new = replace(base, examples=examples, two_class=two_class or base.method_name == "azimi", calibration={})
    if isinstance(base.method, Published):
        check_enough(base.method, examples)
        # Its search depends on patients, who are not known for images that were not read.
        if all(map(np.array_equal, astuple(examples), astuple(base.examples))):
            return new
    return replace(new, classifier=refitted(base, examples, patients))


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
        regions = needed_for(lessons[image].regions, scored)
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
                if flags := getattr(counted[1].get(area), "flags", None):
                    log.warning("%s is not assessable (%s), so its score is not used.", image.name, ", ".join(flags))
                elif raw[0] is not None and raw[1] is not None:
                    areas[kind].append(ScoredArea(image.key, centres.get(area or "", (0, 0)), score, raw[0], raw[1]))
    return areas


def _left_out(lessons: Sequence[Lesson], labelled: Sequence[Labels]) -> list[str]:
    counts = sum((Counter(lesson.left_out) for lesson in lessons), Counter[str]())
    counts["Points and outlines that are excluded, or have no nucleus within 5 µm"] = sum(
        one.unmatched for one in labelled
    )
    counts["Lines, which mark neither a nucleus nor an area"] = sum(one.lines for one in labelled)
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
