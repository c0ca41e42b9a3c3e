"""An image's review on the server. Answers are people's own annotations; samples and sign-offs are an attached file."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import cached_property

import numpy as np
import shapely
from shapely import Geometry

from ..analysis.estimate import USUAL_ANSWERS
from ..analysis.measured_error import MeasuredError
from ..analysis.result import Result
from ..analysis.review import OUTCOME_OF, Answer, Review, as_stored, places_in
from ..analysis.sample import Sample
from ..classes import CANNOT_TELL, CLASSES, FALSE_NUCLEUS, LABEL_CLASSES
from ..errors import CellularityError
from ..inputs.labels import LARGEST_NUCLEUS_UM2
from ..outputs.review_file import REVIEW, parse_review, review_bytes
from ..slides.slide import PixelSize
from .annotations import Annotation, ImageAnnotations
from .connection import Connection, PassingError, tolerating
from .metadata import Domain, read_file
from .record import Prediction, looks_like_ours
from .terms import Terms

ANSWER_LABELS = (*CLASSES, "non-cancer", FALSE_NUCLEUS, CANNOT_TELL)
_MEASURED_ERROR = "cellularity_measured_error"
_SQUARE_UM, _REACH_UM = 14.0, 4.0

Sent = Mapping[int | None, tuple[int, int]]  # the user and term of each annotation that the program uploaded, by id


def sent_by_id(predictions: Iterable[Prediction]) -> Sent:
    return {prediction.id: (prediction.user, prediction.term) for prediction in predictions}


def sample_squares(sample: Sample, cap: int, size_px: Sequence[int], mpp: PixelSize) -> list[Geometry]:
    """Around the first 100 nuclei, or fewer so as to take a quarter of the cap at most.

    At the image's edge they shrink, since the server would cut them and so move their centres.
    """
    xy = np.reshape(sample.xy[: min(USUAL_ANSWERS, cap // 4)], (-1, 2)).clip(1, np.subtract(size_px, 1))
    reach = np.minimum(_SQUARE_UM / 2 / np.array(mpp), np.minimum(xy, size_px - xy))
    return list(shapely.box(*(xy - reach).T, *(xy + reach).T))


def load_stored(image: Domain) -> tuple[Review, list[int]]:
    """The samples and sign-offs, and the files that hold them. Two people who save at once leave two, which merge."""

    def attempt() -> tuple[Review, list[int]]:
        review, files = Review(), image.files(REVIEW)
        with tolerating(404):
            for file in files:
                version = parse_review(read_file(image.connection, file["id"]), file["filename"])
                further = [sign_off for sign_off in version.sign_offs if sign_off not in review.sign_offs]
                review = review.updated(replace(version, sign_offs=further))
            return review, [file["id"] for file in files]
        raise PassingError("Someone else keeps replacing the image's review.")

    return image.connection.retrying(attempt)


def store(image: Domain, news: Review) -> None:
    """Adds its samples and sign-offs to those that are attached."""
    stored, versions = load_stored(image)
    if (updated := stored.updated(replace(news, answers=[]))) != stored:
        image.attach(REVIEW, review_bytes(updated), replacing=versions)


def read_measured_errors(project: Domain) -> dict[str, MeasuredError]:
    """As `report` last stored them. A value that someone has spoilt is ignored, and the model's own error holds."""
    with suppress(ValueError, TypeError, StopIteration):
        text = next(item["value"] for item in project.properties() if item["key"] == _MEASURED_ERROR)
        errors = [MeasuredError(**entry) for entry in json.loads(text)]
        return {error.model: error for error in errors if 0 < error.error <= 1}
    return {}


def store_measured_errors(project: Domain, errors: Mapping[str, MeasuredError]) -> bool:
    """Returns False if this account may not."""
    with tolerating(403):
        project.set_properties({_MEASURED_ERROR: json.dumps(list(map(asdict, errors.values()))) if errors else None})
        return True
    return False


@dataclass(frozen=True)
class Answers:
    """Reads and writes the answers in a project."""

    connection: Connection
    terms: Terms
    project: int

    @cached_property
    def names(self) -> dict[int, str]:
        """Of the project's members, by id."""
        return {user["id"]: user["username"] for user in self.connection.listing(f"project/{self.project}/user.json")}

    def review(self, annotations: ImageAnnotations, image: Domain, result: Result, sent: Sent) -> Review:
        """All that people have said of the image. Its samples are those that have answers, or had any."""
        if not result.scores or result.sample is None:
            return Review()
        stored, _ = load_stored(image)
        own = {result.scores.area_key: result.sample}
        xy, mpp = [place for sample in (own | stored.samples).values() for place in sample.xy], result.settings["mpp"]
        review = stored.updated(Review(answers=list(self._on_nuclei(annotations, xy, mpp, sent))))
        # A label that happens to lie on a later nucleus does not begin a review.
        return review.updated(Review(own)) if any(review.votes(result.sample, mpp)[:USUAL_ANSWERS]) else review

    def give(self, annotations: ImageAnnotations, answer: Answer, result: Result) -> None:
        """As a point in this account's layer, in place of its earlier ones on that nucleus."""
        user = self.connection.user["id"]
        point = shapely.Point(np.clip((answer.x, answer.y), 0.5, np.subtract(result.settings["size_px"], 0.5)))
        earlier = [
            found
            for found in annotations.by_user(user, near=point.buffer(0.5))
            if isinstance(found.shape, shapely.Point) and found.terms.keys() & self._labels.keys()
        ]
        if not answer.label and not earlier:
            raise CellularityError("That answer was given in Cytomine. Change it there, or answer anew.")
        if answer.label:
            annotations.add([(point, self.terms.for_labels([answer.label])[answer.label])])
        for found in earlier:
            if not (found.reviewed or found.commented or annotations.has_notes(found)):
                annotations.delete(found)

    @property
    def _labels(self) -> dict[int, str]:
        """What each term answers. One that stands for several classes answers only what they have in common."""
        labels = dict.fromkeys(self.terms.ids[CANNOT_TELL], CANNOT_TELL)
        for term, classes in self.terms.classes_by_term({}).items():
            fitting = (label for label, members in LABEL_CLASSES.items() if classes <= set(members))
            labels[term] = next(fitting, CANNOT_TELL)
        return labels

    def _on_nuclei(
        self, annotations: ImageAnnotations, xy: Sequence[tuple[float, float]], mpp: PixelSize, sent: Sent
    ) -> Iterator[Answer]:
        """People's labels within 4 µm of one of these nuclei, moved onto it. The oldest come first."""
        labels = self._labels
        listed = annotations.everything(terms=",".join(map(str, labels))) if labels and xy else []
        by_id = {found.id: found for found in listed}
        given = [
            (Answer(found.shape.centroid.x, found.shape.centroid.y, label, self.names.get(user, f"user {user}")), found)
            for found in listed
            for user, label in _votes(found, by_id.get(found.parent or 0), sent, labels)
            if found.shape.convex_hull.area * mpp[0] * mpp[1] <= LARGEST_NUCLEUS_UM2
            and shapely.get_dimensions(found.shape) != 1
        ]
        places = places_in(xy, [answer for answer, _ in given], mpp, _REACH_UM)
        for (answer, found), place in zip(given, places, strict=True):
            if place is not None:
                time = as_stored(datetime.fromtimestamp(found.created_ms / 1000, UTC))
                yield replace(answer, x=xy[place][0], y=xy[place][1], time=time)


def _votes(
    found: Annotation, original: Annotation | None, sent: Sent, labels: Mapping[int, str]
) -> list[tuple[int, str]]:
    """Who says what. The model's own call is never an answer, even when a reviewer has accepted a whole layer."""
    ours = sent.get(found.parent or found.id)
    terms = {term: users or {found.user} for term, users in found.terms.items() if term in labels}
    if found.parent:
        copied = {*(original.terms if original else ()), ours[1] if ours else None}
        votes = {(found.user, term) for term in terms.keys() - copied}
    else:
        votes = {(user, term) for term, users in terms.items() for user in users} - {ours}
    if not votes or (not ours and looks_like_ours(found.shape)):  # it may be on its way up, and not yet in the record
        return []
    said: dict[int, list[str]] = {}
    for user, term in sorted(votes):
        said.setdefault(user, []).append(labels[term])
    return [(user, own[0] if len(set(map(OUTCOME_OF.get, own))) == 1 else CANNOT_TELL) for user, own in said.items()]
