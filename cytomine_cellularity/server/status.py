"""Reads the status of an image in a project. It reads no pixels, and writes nothing."""

from dataclasses import dataclass, replace
from functools import partial

from ..analysis.result import Result
from ..analysis.review import Review
from ..analysis.status import ImageStatus
from ..errors import CellularityError
from ..inputs.regions import regions_digest
from ..outputs.folder import MEASUREMENT, PREVIEW
from ..vocabulary import PROPOSALS
from .annotations import ImageAnnotations
from .connection import Connection, Json, ServerError, tolerating
from .labels import diagnosed_tumours, region_values, regions_to_score
from .metadata import Domain, read_file
from .properties import STATUS, entered_values
from .record import stored_records
from .review import Answers
from .slide import ServerSlide
from .terms import Terms


@dataclass(frozen=True)
class StatusReader:
    connection: Connection
    terms: Terms
    answers: Answers
    model: str  # the name of the one that `predict` would use now
    mpp: float | None  # in place of what the images state

    def read(self, image: Json, name: str) -> tuple[ImageStatus, Review]:
        """The status with the model's own result, and the review that goes with it.

        A damaged record shows as the image's failure. A server that fails raises `ServerError`.
        """
        domain = Domain.of(self.connection, image)
        bare = ImageStatus(Result(name, "", values=entered_values(domain)), link=self.connection.link(image))
        status = bare.result.values.get(STATUS, "")
        if status.startswith("failed"):
            failure = status.removeprefix("failed").lstrip(": ") or status
        else:
            try:
                return self._analysed(bare, image, domain, status == "running")
            except ServerError:
                raise  # it says nothing about the image, so the report would be wrong
            except CellularityError as error:
                failure = str(error)
        return replace(bare, result=replace(bare.result, failure=failure)), Review()

    def _analysed(self, bare: ImageStatus, image: Json, domain: Domain, running: bool) -> tuple[ImageStatus, Review]:
        record = next(reversed(stored_records(domain).values()), {})
        if not (finished := record.get("finished")):
            return bare, Review()
        if not image.get("physicalSizeX"):
            image = self.connection.get(f"imageinstance/{image['id']}.json")  # a listing may lack it
        result = replace(Result.from_json(finished["result"]), image=bare.result.image, values=bare.result.values)
        ours = {sent["id"] for sent in record["predictions"] if sent["label"] not in PROPOSALS}
        annotations = ImageAnnotations(self.connection, image)
        drawn = regions_to_score(annotations, self.terms, ours)
        tumours = diagnosed_tumours(annotations, self.terms, ours, tuple(result.settings["mpp"]))
        same_regions = finished["regions"] in (None, regions_digest([region for region, _ in drawn] + tumours))
        changes = {
            "A new analysis is running, or was cut short.": running,
            f"Analysed with {result.model}, not {self.model}.": result.model != self.model,
            "Its regions have changed.": not same_regions,
        }
        preview, measurement = map(finished["files"].get, (PREVIEW, MEASUREMENT))
        status = replace(
            bare,
            result=result,
            changes=[text for text, holds in changes.items() if holds],
            mpp=ServerSlide(self.connection, image).mpp if self.mpp is None else (self.mpp, self.mpp),
            region_values={region.name: region_values(found) for region, found in drawn if region.kind == "roi"},
            preview=partial(self._file, preview) if preview else None,
            measurement=partial(self._file, measurement) if measurement else None,
        )
        sent = {entry["id"]: (entry["user"], entry["term"]) for entry in record["predictions"]}
        return status, self.answers.review(annotations, domain, result, sent)

    def _file(self, file_id: int) -> bytes:
        with tolerating(404):
            return read_file(self.connection, file_id)
        return b""
