"""One image of a Cytomine project during `predict`: its regions and tiles come in; nuclei, scores and files go out."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import shapely
from shapely import Geometry

from ..analysis.measure import Scanned
from ..analysis.measured_error import MeasuredError, with_measured_error
from ..analysis.measurement import Measurement
from ..analysis.result import Result
from ..analysis.review import Review
from ..analysis.reviewed import sample_of, with_review
from ..analysis.sample import Sample
from ..batch import failure_text
from ..errors import CellularityError
from ..inputs.regions import clip_regions, regions_digest
from ..outputs.folder import HEATMAP, MEASURED, NUCLEI, SHEET
from ..outputs.nuclei_file import read_outlines, stored_rings
from ..outputs.review_file import REVIEW, review_bytes
from ..parallel import concurrently, ordered_map
from ..server.annotations import Annotation, ImageAnnotations, ListedOnce
from ..server.connection import Connection, Json, ServerError, tolerating
from ..server.head_start import HeadStart
from ..server.history import History
from ..server.labels import diagnosed_tumours, drawn_regions
from ..server.layer import Layer
from ..server.locks import ImageLock, LockLostError
from ..server.metadata import Domain, read_file
from ..server.properties import (
    BASIS,
    STATUS,
    Shown,
    Values,
    advice_properties,
    as_shown,
    proposal_properties,
    score_properties,
    show_scores,
)
from ..server.record import SAMPLE, SUGGESTION, Prediction, Record, ready_to_send
from ..server.review import ANSWER_LABELS, Answers, sample_squares, sent_by_id, store
from ..server.rights import needing_right
from ..server.selection import EarlyFields, choose_nuclei, fitting_fields
from ..server.slide import ServerSlide
from ..server.terms import Terms
from ..slides.slide import PixelSize, Slide
from ..vocabulary import CONTOURS
from .source_sink import OpenImage, pixel_size_of

log = logging.getLogger(__name__)

_PIXEL_SIZE_FIX = "Set its resolution in the image's details on Cytomine, or give it with --mpp."
_REGION_THREADS = 3
_SMALL_IMAGE_PX = 4096  # up to this, exact pixels cost a second or two
_COARSEST_JPEG_MPP = 0.3  # nearer the model's scale, JPEG loses nuclei; see docs/servers.md
_REGION_ROLES = "roi", "in situ", "exclude", "checked", "malignant", "benign", "non-cancer"
_FILES = HEATMAP, *MEASURED


def fetch_image(connection: Connection, image: Json) -> Json:
    """As it is now, and with the fields that a listing may lack."""
    return connection.get(f"imageinstance/{image['id']}.json")


def open_server_slide(
    connection: Connection, image: Json, mpp: float | None, earlier: Result | None = None
) -> tuple[Slide, PixelSize]:
    """The slide and its µm a pixel: `mpp`, else the image's resolution, else that of its `earlier` result."""
    slide = ServerSlide(connection, image)
    pixel_size = pixel_size_of(slide, f"Image {image['id']}", mpp, earlier, _PIXEL_SIZE_FIX)
    if max(slide.levels[0].box) > _SMALL_IMAGE_PX and max(pixel_size) <= _COARSEST_JPEG_MPP:
        slide.allow_jpeg()
    return slide, pixel_size


@dataclass(frozen=True)
class Publisher:
    """What a run does alike for all images."""

    connection: Connection
    terms: Terms
    answers: Answers
    labels: Sequence[str]  # the model's classes, in the order in which their terms are created
    mpp: float | None
    max_annotations: int
    keeps_files: bool  # if not, a finished image's files need not be downloaded
    measured_error: MeasuredError | None

    @contextmanager
    def open(self, image: Json) -> Iterator[OpenImage]:
        """If the block fails, the image's status property says why."""
        connection, domain = self.connection, Domain.of(self.connection, image)
        try:
            with needing_right("write to this image"):
                image, record = concurrently(partial(fetch_image, connection, image), partial(Record.load, domain))
                earlier = Result.from_json(record.finished["result"]) if record.finished else None
                slide, mpp = open_server_slide(connection, image, self.mpp, earlier)
                annotations = ImageAnnotations(connection, image)
                listed = ListedOnce(annotations, [term for role in _REGION_ROLES for term in self.terms.ids[role]])
                drawn = drawn_regions(History(listed, record, self.terms), self.terms)
                regions, scored = [region for region, _ in drawn], [on for region, on in drawn if region.kind == "roi"]
                regions += diagnosed_tumours(listed, self.terms, {sent.id for sent in record.nuclei}, mpp)
                yield _OpenServerImage(
                    slide, mpp, regions, earlier, job=self, annotations=annotations, record=record, scored=scored
                )
        except LockLostError:
            raise  # the status is the other job's
        except BaseException as error:
            with suppress(ServerError):  # the first error is the one to report
                domain.set_properties({STATUS: f"failed: {failure_text(error)}"})
            raise


@dataclass(kw_only=True)
class _OpenServerImage(OpenImage):
    job: Publisher
    annotations: ImageAnnotations
    record: Record  # as it was when the image was opened
    scored: Sequence[Annotation]  # the regions that show scores

    def up_to_date(self, run: str, draft: Path) -> Result | None:
        """Otherwise marks the image as running, which shows before any work whether this account may write here."""
        record, finished = self.record, self.record.finished
        if not (
            self.earlier
            and finished
            and finished["run"] == self._with_cap(run)
            and all(self.job.terms.existing_for(label) == term for label, term in finished["terms"].items())
            and self._download(_FILES, draft if self.job.keeps_files else None)
        ):
            record.image.set_properties({STATUS: "running"})
            return None
        shown, _ = self._reviewed(self.earlier, draft)
        with ImageLock(record.image) as lock:
            record = replace(record, image=lock.image)
            if record.is_latest():  # or else another job has just written to the image
                is_news = _expect(record, _properties(shown, record.image, self.scored))
                record.save()  # it has learned what people did since
                self._show(shown, record, lock)
                if is_news:
                    record.image.detach_named(SHEET)
                    record.save()
            record.image.set_properties({STATUS: "ok"})
        return self.earlier

    def fetch_measured(self, draft: Path) -> bool:
        with tolerating(404):  # another job has just replaced them
            return self._download(MEASURED, draft)
        return False

    @contextmanager
    def measuring(self, run: str) -> Iterator[Callable[[Scanned], None]]:
        """On an image that has no nuclei yet, each of the early fields is drawn as soon as it is complete.

        Elsewhere the old nuclei stay until the new result is whole, and the cap leaves no room for both.
        """
        if self.record.finished or self.record.predictions:
            yield lambda scanned: None
            return
        fields: EarlyFields | None = None
        found: defaultdict[int, list[tuple[str, Geometry]]] = defaultdict(list)

        def on_tile(scanned: Scanned) -> None:
            nonlocal fields
            fields = fields or self._early_fields(scanned.searched)
            candidates = fields.count(scanned.nuclei.xy)
            rows = np.flatnonzero(candidates >= 0)
            for row, ring in zip(rows, stored_rings(scanned.outlines[rows]), strict=True):
                found[candidates[row]].append((self.job.labels[scanned.nuclei.label[row]], shapely.Polygon(ring)))
            for chosen in fields.newly_chosen(scanned.complete_above_px):
                head_start.add(partial(self._nuclei, found.pop(chosen), self._with_cap(run)))

        with closing(HeadStart(self.record.image, self.annotations, self.job.terms)) as head_start:
            yield on_tile
        self.record.predictions = head_start.sent  # so that none is taken for a person's answer

    def publish(self, result: Result, measurement: Measurement, draft: Path) -> Result:
        """The scores go first. The status says "ok" only once the annotations and files are there too."""
        domain, run = self.record.image, self._with_cap(result.settings["run"])
        if self.earlier and self.earlier.sample != result.sample:  # answers keep the sample that they were given to
            store(domain, self._review(self.earlier))
        shown, review = self._reviewed(result, draft)
        sample = sample_of(result, review, result.scores) if result.scores else None
        wanted = self._predictions(result, measurement, sample, run, draft / NUCLEI)
        with ImageLock(domain) as lock:
            record = Record.load(lock.image)  # again, since another job may have written meanwhile
            layer = Layer(History(self.annotations, record, self.job.terms), lock)
            record.finished = None
            try:
                self._replace_scored_regions(record, lock)
                _expect(record, _properties(shown, domain, self.scored))
                if self.earlier:
                    lock.image.detach_named(SHEET)
                layer.publish(wanted, self.mpp[0], first=partial(self._show, shown, record, lock))
                lock.keep()
                files = concurrently(*(partial(_attach, lock.image, draft / name) for name in _FILES))
            except BaseException:
                with suppress(ServerError, LockLostError):
                    layer.save()
                raise
            record.finished = {
                "run": run,
                "regions": regions_digest(self.regions),
                "terms": {prediction.label: prediction.term for prediction in wanted},
                "files": dict(zip(_FILES, files, strict=True)),
                "result": result.to_json(),  # without the image's name: the project may be made blind later
            }
            layer.save()
            domain.set_properties({STATUS: "ok"})
        return result

    def _review(self, result: Result) -> Review:
        return self.job.answers.review(self.annotations, self.record.image, result, sent_by_id(self.record.predictions))

    def _reviewed(self, result: Result, draft: Path) -> tuple[Result, Review]:
        """The result as people are shown it, and its review, of which `draft` gets a copy."""
        review = self._review(result)
        (draft / REVIEW).write_bytes(review_bytes(review))
        return with_measured_error(with_review(result, review), self.job.measured_error), review

    def _with_cap(self, run: str) -> str:
        """On a server, the number of nuclei that are drawn is part of the result."""
        return f"{run}-{self.job.max_annotations}"

    def _download(self, names: Sequence[str], folder: Path | None) -> bool:
        """Whether these files of the last complete run are still attached. If so, they are put into `folder`."""
        stored = self.record.finished["files"] if self.record.finished else {}
        if not set(map(stored.get, names)) <= {file["id"] for file in self.record.image.attachments()}:
            return False
        if folder:
            for name in names:
                (folder / name).write_bytes(read_file(self.job.connection, stored[name]))
        return True

    @property
    def _areas(self) -> list[Geometry]:
        regions = clip_regions(self.regions, self.slide.levels[0].box)
        return [region.shape for region in regions if region.bounds_analysis]

    def _early_fields(self, searched: Geometry) -> EarlyFields:
        """Several regions get none, since they are to take turns."""
        return EarlyFields(searched, self.mpp[0], self.job.max_annotations if len(self._areas) <= 1 else 0)

    def _predictions(
        self, result: Result, measurement: Measurement, sample: Sample | None, run: str, table: Path
    ) -> list[Prediction]:
        """The sample and nuclei within the cap, the proposed outlines and the suggested fields, with their terms."""
        centres, terms, cap = measurement.nuclei.xy, self.job.terms, self.job.max_annotations
        squares = sample_squares(sample, cap, result.settings["size_px"], self.mpp) if sample else []
        cap -= len(squares)
        early = self._early_fields(measurement.searched)
        is_early = np.isin(early.count(centres), early.newly_chosen())
        fields, first = fitting_fields(centres, result.suggestions, cap, is_early)
        labels, outlines = read_outlines(table, choose_nuclei(centres, self._areas, self.mpp[0], cap, first))
        nuclei = self._nuclei(list(zip(labels, outlines, strict=True)), run)
        # The viewer fills polygons, and several on top of each other would hide the tissue.
        proposed = [
            (outline.kind, outline.shape if outline.kind in CONTOURS else outline.shape.boundary)
            for outline in result.outlines
        ]
        proposed += [(SUGGESTION, field) for field in fields] + [(SAMPLE, square) for square in squares]
        try:
            ids = terms.for_labels(kind for kind, _ in proposed)
            terms.for_labels(ANSWER_LABELS if squares else ())  # to answer with
        except CellularityError as error:
            log.warning("Some outlines are not drawn, or lack the terms to answer with. %s", error)
            ids = terms.for_labels(kind for kind, _ in proposed if terms.existing_for(kind))
        return nuclei + self._as_predictions(proposed, ids, run)

    def _nuclei(self, drawn: Sequence[tuple[str, Geometry]], run: str) -> list[Prediction]:
        """From their labels and outlines. It creates the terms that they lack."""
        labels = {label for label, _ in drawn}
        ids = self.job.terms.for_labels(label for label in self.job.labels if label in labels)
        return self._as_predictions(drawn, ids, run)

    def _as_predictions(
        self, drawn: Sequence[tuple[str, Geometry]], ids: Mapping[str, int], run: str
    ) -> list[Prediction]:
        """Those whose label has a term in `ids`."""
        shapes, user = ready_to_send(np.array([shape for _, shape in drawn], object)), self.job.connection.user
        return [
            Prediction(shape, label, ids[label], user["id"], bool(user["algo"]), run)
            for (label, _), shape in zip(drawn, shapes, strict=True)
            if label in ids
        ]

    def _show(self, result: Result, record: Record, lock: ImageLock) -> None:
        values = _properties(result, record.image, self.scored)

        def show(region: Annotation) -> None:
            lock.keep()
            _show_on_region(region.domain, values[region.id], result.model, record.shown)

        lock.keep()
        show_scores(record.image, values[record.image.id], result.model, record.shown)
        list(ordered_map(show, self.scored, _REGION_THREADS))

    def _replace_scored_regions(self, record: Record, lock: ImageLock) -> None:
        """An annotation that is no longer a region must not go on showing an old score."""
        connection, current = self.job.connection, [region.id for region in self.scored]
        for former in set(record.scored_regions) - set(current):
            lock.keep()
            _show_on_region_by_id(connection, former, score_properties(None), None, record.shown)
        record.scored_regions = current


def is_behind(shown: Result) -> bool:
    """Whether the image's properties, which are in its `values`, lack what its review says."""
    wanted = score_properties(shown.scores) | advice_properties(shown)
    if not wanted[BASIS] and BASIS not in shown.values and all(area.basis == "model" for _, area in shown.areas):
        return False
    return bool(shown.regions) or any(shown.values.get(key) != value for key, value in wanted.items())


def show_reviewed(image: Domain, shown: Result) -> None:
    """Bring the properties of the image and its regions to this result, if it is still the stored one."""
    try:
        with ImageLock(image) as lock:
            record = Record.load(lock.image)
            if not record.finished or record.finished["result"]["settings"].get("run") != shown.settings.get("run"):
                return
            values = {image.id: score_properties(shown.scores) | proposal_properties(shown)}
            values |= {int(name): score_properties(scores) for name, scores in shown.regions}
            behind = [key for key in values if not as_shown({key: values[key]}).items() <= record.shown.items()]
            if _expect(record, {key: values[key] for key in behind}):
                record.save()
            for key in behind:
                lock.keep()
                if key == image.id:
                    lock.image.detach_named(SHEET)
                    show_scores(image, values[key], shown.model, record.shown)
                else:
                    _show_on_region_by_id(image.connection, key, values[key], shown.model, record.shown)
            if behind:
                record.save()
    except ServerError as error:
        if error.status != 403:
            raise
        log.warning(
            "This account may not write on %s, so its properties lack the review until predict runs.", shown.image
        )


def _expect(record: Record, values: Mapping[int, Values]) -> bool:
    """Note the values that are about to be shown, since after a crash either they or the old ones may stand.

    Returns whether any is new. Where the old value is unknown, so is the new one.
    """
    before, coming = dict(record.shown), as_shown(values)
    for key in coming.keys() & record.shown.keys():
        record.shown[key] = list(dict.fromkeys(record.shown[key] + coming[key]))
    return record.shown != before


def _properties(result: Result, image: Domain, regions: Sequence[Annotation]) -> dict[int, Values]:
    """By the id of the image or region that shows them."""
    pairs = zip(regions, result.regions, strict=True)
    on_regions = {region.id: score_properties(scores) for region, (_, scores) in pairs}
    return {image.id: score_properties(result.scores) | proposal_properties(result), **on_regions}


def _show_on_region_by_id(connection: Connection, region: int, values: Values, model: str | None, shown: Shown) -> None:
    with tolerating(404):
        _show_on_region(Domain.of(connection, connection.get(f"annotation/{region}.json")), values, model, shown)


def _show_on_region(region: Domain, values: Values, model: str | None, shown: Shown) -> None:
    try:
        with tolerating(404):  # someone has deleted it meanwhile
            show_scores(region, values, model, shown)
    except ServerError as error:
        if error.status != 403:
            raise
        log.warning("This account may not write on region %d. Its scores are in regions.csv.", region.id)


def _attach(image: Domain, file: Path) -> int:
    try:
        return image.attach(file.name, file.read_bytes())
    except ServerError as error:
        size_mb = file.stat().st_size / 1e6
        raise ServerError(f"The file {file.name} ({size_mb:.1f} MB) could not be attached. {error}") from error
