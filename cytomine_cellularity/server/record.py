"""Each image's record of our annotations and what became of them."""

import gzip
import json
import zlib
from dataclasses import dataclass, field, fields
from enum import StrEnum
from functools import cached_property

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from ..analysis.result import Result
from ..errors import CellularityError
from ..methods.nuclei import RAYS
from ..vocabulary import PROPOSALS
from .connection import Json, PassingError, tolerating
from .metadata import Domain, read_file
from .properties import Shown, as_shown, score_properties

FORMAT_VERSION = 3
SUGGESTION = "suggestion"  # the label of a field to look at next
SAMPLE = "sample"  # the label of a square around a nucleus to review
_GRID_PX = 0.25  # outlines are sent on this grid, which survives a server that keeps two decimals
RECORD = "record.json.gz"
_KEYS_SINCE_FORMAT_2 = (
    *("purity_verdict", "purity_flags", "purity_low_percent", "purity_high_percent"),
    *("purity_dissection", "cellularity_bed"),
)


class State(StrEnum):
    PENDING = "pending"  # about to be uploaded; after a crash it may or may not be there
    UNTOUCHED = "untouched"
    RETIRING = "retiring"  # about to be deleted by us, so its absence is no person's decision
    TOUCHED = "touched"  # a person's work from then on
    DELETED = "deleted"  # by a person, as a false nucleus
    CLEARED = "cleared"  # by a person, along with those around it


GONE = (State.DELETED, State.CLEARED)


def shape_key(shape: Geometry) -> bytes:
    """Equal for the same outline, wherever it starts and whichever way it runs."""
    return bytes(np.rint(shapely.get_coordinates(shapely.normalize(shape)) / _GRID_PX).astype(np.int64).tobytes())


def looks_like_ours(shape: Geometry) -> bool:
    """A drawing by hand does not have its few vertices all on our grid."""
    xy = shapely.get_coordinates(shape)
    return isinstance(shape, shapely.Polygon) and RAYS / 2 < len(xy) <= RAYS + 1 and not (xy % _GRID_PX).any()


def ready_to_send(outlines: NDArray[np.object_]) -> NDArray[np.object_]:
    """Rounded, and still valid, so that the server has nothing to change or refuse."""
    rounded = shapely.transform(outlines, lambda xy: np.rint(xy / _GRID_PX) * _GRID_PX)
    valid = np.where(shapely.is_valid(rounded), rounded, shapely.convex_hull(rounded))
    return np.asarray(shapely.remove_repeated_points(valid))


@dataclass(eq=False)
class Prediction:
    """A nucleus, outline or suggested field that this program uploads."""

    shape: Geometry  # as it was sent
    label: str
    term: int
    user: int
    job_layer: bool  # in the layer of a legacy job, from which no later job can delete
    run: str  # the fingerprint of the model, regions and settings that made it
    state: State = State.PENDING
    id: int | None = None
    batch: str | None = None  # while pending or retiring: the request, or the series of requests, that it is in

    @property
    def is_nucleus(self) -> bool:
        return self.label not in PROPOSALS

    @cached_property
    def key(self) -> bytes:
        return shape_key(self.shape)


@dataclass
class Record:
    """The file stores each field but `image` and `versions`, under its name."""

    image: Domain
    predictions: list[Prediction] = field(default_factory=list)
    finished: Json | None = None  # the fingerprint and result of the last run, once all of it is on the server
    scored_regions: list[int] = field(default_factory=list)  # annotations that may carry our properties
    checked_ms: dict[str, float] = field(default_factory=dict)  # since when each checked region, by id, has been one
    seen_ms: float = 0  # the newest annotation at our last look
    shown: Shown = field(default_factory=dict)
    versions: list[int] = field(default_factory=list)  # the attached files that it was read from

    @classmethod
    def load(cls, image: Domain) -> "Record":
        """A crash or a second job can leave several versions. They are merged, the later one deciding."""
        record, merged = cls(image), dict[object, Prediction]()
        for file_id, stored in stored_records(image).items():
            for entry in stored["predictions"]:
                prediction = Prediction(
                    **entry | {"shape": shapely.from_wkt(entry["shape"]), "state": State(entry["state"])}
                )
                merged[prediction.id or (prediction.user, prediction.key)] = prediction
            record.finished = stored["finished"]
            record.scored_regions = sorted({*record.scored_regions, *stored["scored_regions"]})
            record.checked_ms |= stored["checked_ms"]
            record.seen_ms = max(record.seen_ms, stored["seen_ms"])
            record.shown = stored["shown"]
            record.versions.append(file_id)
        record.predictions = list(merged.values())
        return record

    @property
    def nuclei(self) -> list[Prediction]:
        """The predictions without the proposed outlines and fields."""
        return [sent for sent in self.predictions if sent.is_nucleus]

    def in_state(self, *states: State) -> list[Prediction]:
        return [sent for sent in self.predictions if sent.state in states]

    def is_latest(self) -> bool:
        """Whether no other job has written the record since it was read."""
        return [file["id"] for file in self.image.files(RECORD)] == self.versions

    def save(self) -> None:
        """Replaces only the versions that were read, so what another job wrote meanwhile is not lost."""
        keys = [part.name for part in fields(Prediction)]
        shapes = shapely.to_wkt([sent.shape for sent in self.predictions], rounding_precision=-1)
        pairs = zip(self.predictions, shapes, strict=True)
        predictions = [{key: getattr(sent, key) for key in keys} | {"shape": shape} for sent, shape in pairs]
        stored = {"format_version": FORMAT_VERSION, **vars(self), "predictions": predictions}
        del stored["image"], stored["versions"]
        content = gzip.compress(json.dumps(stored).encode(), compresslevel=3, mtime=0)
        self.versions = [self.image.attach(RECORD, content, replacing=self.versions)]


def stored_records(image: Domain) -> dict[int, Json]:
    """The JSON of each version of the record, in today's format, by the id of its file and oldest first."""

    def attempt() -> dict[int, Json]:
        files = image.files(RECORD)
        with tolerating(404):
            return {file["id"]: _parse(read_file(image.connection, file["id"]), file["filename"]) for file in files}
        raise PassingError("Another job keeps replacing the image's record.")

    return {key: _migrated(stored, image.id) for key, stored in image.connection.retrying(attempt).items()}


def _parse(content: bytes, filename: str) -> Json:
    try:
        stored: Json = json.loads(gzip.decompress(content))
        version = stored["format_version"]
    except (OSError, EOFError, ValueError, KeyError, zlib.error) as error:
        raise CellularityError(
            f"The attached file {filename} is damaged, so earlier predictions cannot be told from people's work. "
            "Delete it, and they will all be left alone."
        ) from error
    if version not in (1, 2, FORMAT_VERSION):
        raise CellularityError(f"The attached file {filename} is from a later release of this app. Upgrade it.")
    return stored


def _migrated(stored: Json, image_id: int) -> Json:
    """Formats 1 and 2 did not note which properties were written, but their last result tells."""
    if stored["format_version"] == FORMAT_VERSION:
        return stored
    shown: Shown = {}
    if finished := stored["finished"]:
        finished.setdefault("regions", None)  # format 1 kept no digest of them
        result = Result.from_json(finished["result"])
        scores = {image_id: result.scores} | {int(name): scores for name, scores in result.regions}
        shown = as_shown({holder: score_properties(values) for holder, values in scores.items()})
    if stored["format_version"] == 1:  # what stands under the later keys is a person's
        shown |= as_shown(dict.fromkeys([image_id, *stored["scored_regions"]], dict.fromkeys(_KEYS_SINCE_FORMAT_2)))
    return stored | {"shown": shown}
