"""`predict` on one image of a Cytomine project: pull its regions and tiles, push nuclei, scores and files."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import shapely

from .. import __version__
from ..learning.model import Model
from ..nuclei.classes import CLASSES
from ..reports.folder import HEATMAP, NUCLEI
from ..reports.nuclei_file import read_centres, read_outlines
from ..scores.result import Result
from ..server.annotations import Annotation, ImageAnnotations
from ..server.connection import Connection, Json, ServerError
from ..server.layer import NucleiLayer
from ..server.metadata import Domain, read_file
from ..server.properties import STATUS, score_properties
from ..server.record import Prediction, Record, ready_to_send
from ..server.selection import choose_nuclei
from ..server.slide import ServerSlide
from ..server.terms import Terms
from ..slides.regions import Region, clip_regions
from ..slides.slide import PixelSize, checked_pixel_size
from .analyse import Effort, analyse
from .batch import failure_text

log = logging.getLogger(__name__)

_PIXEL_SIZE_FIX = "Set its resolution in the image's details on Cytomine, or give it with --mpp."
_ANALYSIS_SHARE = 0.8  # of an image's progress; the rest is publishing


@dataclass(frozen=True)
class ImagePredictor:
    connection: Connection
    terms: Terms
    model: Model
    effort: Effort
    mpp: float | None
    max_annotations: int

    def run(self, image_id: int, name: str, folder: Path, on_progress: Callable[[float], None]) -> Result:
        """Leaves the nuclei and heat map in `folder` too. The image's status property says how it went."""
        image = self.connection.get(f"imageinstance/{image_id}.json")
        domain = Domain.of(self.connection, image)
        try:
            return self._predict(image, domain, name, folder, lambda done: on_progress(_ANALYSIS_SHARE * done))
        except BaseException as error:
            with suppress(ServerError):  # the first error is the one to report
                domain.set_properties({STATUS: f"failed: {failure_text(error)}"})
            raise

    def _predict(
        self, image: Json, domain: Domain, name: str, folder: Path, on_progress: Callable[[float], None]
    ) -> Result:
        slide = ServerSlide(self.connection, image)
        mpp = checked_pixel_size(slide, self.mpp, _PIXEL_SIZE_FIX)
        annotations, record = ImageAnnotations(self.connection, image), Record.load(domain)
        layer = NucleiLayer(annotations, record, self.terms.ids["checked"])
        layer.reconcile()
        drawn = self._drawn(annotations, record)
        regions = [Region(str(one.id), kind, one.shape) for kind, found in drawn.items() for one in found]
        run = self._fingerprint(mpp, regions)

        if result := self._finished(record, run, folder):
            log.info("%s is up to date.", name)
        else:
            # Also shows, before any work is done, whether this account may write here.
            domain.set_properties({STATUS: "running"})
            result = analyse(name, slide, mpp, regions, self.model, self.effort, folder, on_progress)
            areas = [region.shape for region in clip_regions(regions, slide.levels[0].box) if region.kind == "roi"]
            wanted = self._predictions(folder / NUCLEI, areas, mpp[0], run)
            record.finished = None
            self._replace_scored_regions(record, drawn["roi"])
            record.save()
            layer.publish(wanted, mpp[0])
            record.finished = {
                "run": run,
                "terms": {one.label: one.term for one in wanted},
                "files": {file: domain.attach(file, (folder / file).read_bytes()) for file in (HEATMAP, NUCLEI)},
                "result": replace(result, image="").to_json(),  # the project may be made blind later
            }
        record.save()

        for region, (_, scores) in zip(drawn["roi"], result.regions, strict=True):
            region.domain.set_properties(score_properties(scores, result.model))
        domain.set_properties(score_properties(result.scores, result.model) | {STATUS: "ok"})
        return replace(result, image=name)

    def _drawn(self, annotations: ImageAnnotations, record: Record) -> dict[str, list[Annotation]]:
        """Our own nuclei are never regions, even where one term serves for both."""
        ours = {one.id for one in record.predictions}
        return {
            kind: [one for one in annotations.with_terms(self.terms.ids[kind]) if (one.parent or one.id) not in ours]
            for kind in ("roi", "exclude")
        }

    def _fingerprint(self, mpp: PixelSize, regions: Sequence[Region]) -> str:
        shapes = [(region.name, region.kind, region.shape.wkb_hex) for region in regions]
        decisive = [__version__, self.model.name, mpp, shapes, self.max_annotations]
        return hashlib.sha256(json.dumps(decisive).encode()).hexdigest()[:16]

    def _finished(self, record: Record, run: str, folder: Path) -> Result | None:
        """The stored result, with its files put in `folder`, if this very run is complete on the server."""
        finished = record.finished
        if not finished or finished["run"] != run:
            return None
        if any(self.terms.existing_for(label) != term for label, term in finished["terms"].items()):
            return None
        if any(
            stored not in [file["id"] for file in record.image.files(name)]
            for name, stored in finished["files"].items()
        ):
            return None
        for name, stored in finished["files"].items():
            (folder / name).write_bytes(read_file(self.connection, stored))
        return Result.from_json(finished["result"])

    def _predictions(self, table: Path, areas: Sequence[shapely.Geometry], mpp: float, run: str) -> list[Prediction]:
        labels, outlines = read_outlines(table, choose_nuclei(read_centres(table), areas, mpp, self.max_annotations))
        terms = {label: self.terms.for_label(label) for label in CLASSES if label in labels}
        user = self.connection.user
        return [
            Prediction(outline, label, terms[label], user["id"], bool(user["algo"]), run)
            for label, outline in zip(labels, ready_to_send(outlines), strict=True)
        ]

    def _replace_scored_regions(self, record: Record, regions: Sequence[Annotation]) -> None:
        """An annotation that is no longer a region must not go on showing an old score."""
        current = [region.id for region in regions]
        for former in set(record.scored_regions) - set(current):
            try:
                found = self.connection.get(f"annotation/{former}.json")
                Domain.of(self.connection, found).set_properties(score_properties(None, ""))
            except ServerError as error:
                if error.status != 404:
                    raise
        record.scored_regions = current
