"""From people's labels and scores on some images to a validated model. It knows neither where they are nor its fate."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import shapely
from threadpoolctl import threadpool_limits

from .. import __version__
from ..analysis.measure import measure
from ..analysis.scan import Parallelism
from ..analysis.score import Calibration, score
from ..analysis.verdict import USUAL_CRITERIA
from ..batch import Batch, Progress
from ..classes import FALSE_NUCLEUS
from ..errors import CellularityError
from ..inputs.labels import GroundTruth, LabelledImage
from ..inputs.ratings import KINDS, Ratings, area_name, ratings_by_image
from ..inputs.regions import needed_for
from ..methods.examples import Examples, Patients, label_counts
from ..model import Model, starting_model
from .calibration import FEWEST_SCORED, FittedLine, ScoredArea, calibrate
from .doubt import SHIPPED_DOUBT, shipped_doubt
from .label_image import label_image
from .labelling import Labels, agreement
from .outcome import IMAGES_FAILED, Training, checks_of
from .validation import validate, validate_alone

_READING_SHARE = 0.7  # of the progress; the rest is fitting
_NOTABLE_LOG_ODDS = 0.5


def train(
    images: Sequence[LabelledImage],
    old: Model,
    method: str | None,
    parallelism: Parallelism,
    who: str,
    progress: Progress,
) -> Training:
    """Learn the images' labels afresh, calibrate on their scores, and compare the new model with `old`.

    `method` is by default that of `old`, whose labels on other images are then kept. An image that fails is left out
    and listed. Raises `CellularityError` if there is nothing to learn.
    """
    batch = Batch(progress)
    truths = batch.outcomes(images, lambda image, _: image.read_ground_truth(), 0, 0.1)
    ratings = ratings_by_image({image.name: truth.values for image, truth in truths.items()})
    patients = {image.key: truth.patient for image, truth in truths.items()}

    # Labels are stored as one method's features, so with another method nothing of the old model can be used.
    base = starting_model(method) if method and method != old.method.name else old
    drawn_on = [image for image, truth in truths.items() if truth.has_labels]
    labelled = batch.outcomes(
        drawn_on, lambda image, _: label_image(image, truths[image], base, parallelism), 0.1, _READING_SHARE
    )
    taught = [examples for examples, _ in labelled.values()]
    left_out = _left_out(truths.values(), [labels for _, labels in labelled.values()])
    if not any(taught) and not ratings:
        reasons = [*left_out, *(f"{name}: {reason}" for name, reason in batch.failures.items())]
        raise CellularityError("\n".join(["No labels or scores were found, so there is nothing to learn.", *reasons]))
    read = [*labelled, *(image for image, truth in truths.items() if truth.withdraws and not truth.has_labels)]
    unread = old.examples[~np.isin(old.examples.image, [image.key for image in read])]
    examples = Examples.joined([unread if base is old else base.examples, *taught])

    progress(_READING_SHARE, f"Fitting and validating on {len(examples):,} labels")
    with threadpool_limits(1):  # more threads round differently, and the same labels must give the same model
        new = _fitted(base, examples, patients)
        has_rival = base is old and new.digest != replace(old, examples=examples).digest
        validation = validate(old, new.classifier, examples, patients) if has_rival else None
        new = replace(new, doubt=validation.doubt) if validation else new
        alone = None if base is old else validate_alone(new, patients)
        report = new.method.report(new.classifier, examples, patients)

    rated = [image for image in truths if image.name in ratings and image.name not in batch.failures]
    models = [old, new] if has_rival else [new]
    counted = batch.outcomes(
        rated, lambda image, _: _count(image, truths[image], models, ratings[image.name], parallelism), 0.9, 1
    )
    new, calibrations = _calibrated(new, [area for areas, _ in counted.values() for area in areas], patients)

    checks = checks_of(old, new, validation, calibrations) + [IMAGES_FAILED] * bool(batch.failures)
    figures: dict[str, Any] = {kind: asdict(calibration) for kind, calibration in calibrations.items()}
    for part in (validation, alone, report):
        figures |= asdict(part) if part else {}
    origin = _origin(new, truths.values()) | {SHIPPED_DOUBT: shipped_doubt(base)}
    origin |= {"trained_by": who, "compared_with": old.name}
    new = replace(new, validation=figures | {"checks": [asdict(check) for check in checks]}, origin=origin)

    notes = [*_old_label_notes(old, new, len(unread)), *left_out, *report.remarks, *_doubt_notes(new)]
    notes += [note for _, unused in counted.values() for note in unused] + _calibration_notes(calibrations, old, new)
    votes = [(image.name, cast) for image, (_, labels) in labelled.items() for cast in labels.votes.values()]
    return Training(new, old, checks, validation, alone, report, calibrations, *agreement(votes), notes, batch.failures)


def _fitted(base: Model, examples: Examples, patients: Patients) -> Model:
    base.method.check_enough(examples)
    labels = label_counts(examples.allowed).keys()
    two_class = "non-cancer" in labels and labels <= {"malignant", "non-cancer", FALSE_NUCLEUS}
    # The same labels keep the classifier: a fit may depend on patients, who are unknown for images that were not read.
    unchanged = all(map(np.array_equal, astuple(examples), astuple(base.examples)))
    classifier = base.classifier if unchanged else base.refitted(examples, patients)
    return replace(base, classifier=classifier, examples=examples, two_class=two_class or base.method.two_class)


def _count(
    image: LabelledImage, truth: GroundTruth, models: Sequence[Model], ratings: Ratings, parallelism: Parallelism
) -> tuple[list[tuple[str, ScoredArea]], list[str]]:
    """Each score's kind, and what the first and the last model count on its area; and a note on each unused score."""
    regions, areas, unused = needed_for(truth.regions, ratings), [], []
    with image.open() as (slide, mpp):
        results = [
            score(measure(slide, mpp, model, regions, parallelism), regions, USUAL_CRITERIA, Calibration.of(model))
            for model in models
        ]
    centres_um = {region.name: tuple(shapely.get_coordinates(region.shape.centroid)[0] * mpp) for region in regions}
    for area, by_kind in ratings.items():
        old, new, place = results[0].scores_of(area), results[-1].scores_of(area), area_name(image.name, area)
        for kind, raters in by_kind.items():
            old_raw, new_raw = getattr(old, f"{kind}_raw", None), getattr(new, f"{kind}_raw", None)
            if (flags := new and new.flags) or old_raw is None or new_raw is None:
                why = ", ".join(flags or ["no nuclei"])
                unused.append(f"{place} is not assessable ({why}), so its score of {kind} is not used.")
            else:
                mean = float(np.mean(list(raters.values())))
                areas.append((kind, ScoredArea(image.key, centres_um.get(area or "", (0, 0)), mean, old_raw, new_raw)))
    return areas, unused


def _calibrated(
    model: Model, areas: Sequence[tuple[str, ScoredArea]], patients: Patients
) -> tuple[Model, dict[str, FittedLine]]:
    """A kind of score that no area has keeps the model's line."""
    calibrations = {
        kind: calibrate(own, model.calibration.get(kind), patients)
        for kind in KINDS
        if (own := [area for of, area in areas if of == kind])
    }
    lines = model.calibration | {kind: calibration.line for kind, calibration in calibrations.items()}
    return replace(model, calibration={kind: line for kind, line in lines.items() if line}), calibrations


def _origin(model: Model, truths: Iterable[GroundTruth]) -> dict[str, Any]:
    return {
        "version": __version__,
        "trained_at": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "labels": label_counts(model.examples.allowed),
        "annotators": dict(Counter(drawn.who for truth in truths for drawn in truth.labelled_shapes)),
        "images": len(set(model.examples.image)),
    } | ({"network": model.origin.get("network", model.origin)} if model.classifier.pretrained() else {})


def _left_out(truths: Iterable[GroundTruth], labelled: Sequence[Labels]) -> list[str]:
    counts = sum((Counter(truth.left_out) for truth in truths), Counter[str]())
    for labels in labelled:
        counts["Points and outlines that are excluded, or have no nucleus within 5 µm"] += labels.unmatched
        counts["Lines, which mark neither a nucleus nor an area"] += labels.lines
        counts["Nuclei on which people are evenly split"] += labels.ties
    return [f"{what}: {count:,} left out." for what, count in counts.items() if count]


def _old_label_notes(old: Model, new: Model, unread: int) -> Iterator[str]:
    same_method = new.method.name == old.method.name
    if unread:
        fate = "kept from the old model" if same_method else "which the old model has but another method cannot use"
        yield f"Labels on other images, {fate}: {unread:,}."
    if same_method and (lost := len(old.examples) - len(new.examples)) > 0:
        yield f"The images that were read now have {lost:,} fewer labels than the old model had on them."


def _doubt_notes(model: Model) -> Iterator[str]:
    (lowest, highest), (shipped_lowest, shipped_highest) = model.doubt, shipped_doubt(model)
    if highest > shipped_highest + _NOTABLE_LOG_ODDS:
        yield "It needs more evidence than the shipped model to be sure of cancer. More tumour-free images may help."
    if lowest < shipped_lowest - _NOTABLE_LOG_ODDS:
        yield "It needs more evidence than the shipped model to rule cancer out. More malignant regions may help."


def _calibration_notes(calibrations: Mapping[str, FittedLine], old: Model, new: Model) -> list[str]:
    notes = []
    for kind, fit in calibrations.items():
        if not fit.held_out_by:
            notes.append(
                f"Calibrating {kind} needs {FEWEST_SCORED} scored areas in several places; there are {fit.areas}."
            )
        elif not fit.line:
            notes.append(f"A calibration of {kind} did not help on held-out areas, so there is none.")
    dropped = [kind for kind in old.calibration if kind not in new.calibration]
    return notes + [f"The old model's calibration of {kind} is dropped." for kind in dropped]
