"""Where a command gets images and people's input (a source), and where it leaves its results (a sink).

The sources are in `local`, `project` and `task`. `Sink` writes to a folder, and `ProjectSink` to a server as well.
"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ..analysis.measure import Scanned
from ..analysis.measured_error import MeasuredError
from ..analysis.measurement import Measurement
from ..analysis.result import Result
from ..analysis.scan import Parallelism
from ..analysis.status import ImageStatus
from ..batch import Progress
from ..errors import CellularityError
from ..inputs.labels import LabelledImage
from ..inputs.regions import Region
from ..model import Model
from ..outputs.files import SharedFolder
from ..outputs.folder import OutputFolder
from ..slides.slide import PixelSize, Slide, checked_pixel_size

if TYPE_CHECKING:  # slow to import, and only `train` needs it
    from ..training.outcome import Training

log = logging.getLogger(__name__)


@dataclass
class OpenImage:
    """An image while `predict` works on it. As it stands here, nothing is stored with it."""

    slide: Slide
    mpp: PixelSize
    regions: Sequence[Region]
    earlier: Result | None = None  # its stored result, if that is of these very pixels

    def up_to_date(self, run: str, draft: Path) -> Result | None:
        """The stored result, if it is whole and a run with this fingerprint made it."""
        return None

    def fetch_measured(self, draft: Path) -> bool:
        """Put the `MEASURED` files of the earlier result into `draft`. Returns whether they were all there."""
        return False

    def measuring(self, run: str) -> AbstractContextManager[Callable[[Scanned], None]]:
        """Encloses the analysis of the tiles. It gives a function to call with each, which must not take long."""
        return nullcontext(lambda scanned: None)

    def publish(self, result: Result, measurement: Measurement, draft: Path) -> Result:
        """Store with the image what belongs there, from a new result and its files. Returns the result to keep."""
        return result


@dataclass(frozen=True)
class SourceImage:
    """An image to predict on. It can be pickled, and opened on another machine."""

    stem: str
    address: str  # an absolute path or a URL, which tells it from other images of that stem
    open: Callable[[], AbstractContextManager[OpenImage]]
    values: dict[str, str] = field(default_factory=dict)  # the manifest's, which put a failed image in its case too


@dataclass(frozen=True)
class StoredResults:
    """What there is to report on."""

    images: Sequence[ImageStatus]
    chosen: Collection[str]  # the names of those to show; a case may reach beyond them
    # Takes an image's name and its sheet, or None to remove that.
    keep_sheet: Callable[[str, bytes | None], None]
    title: str = ""
    has_tables: bool = False  # whether `predict` keeps tables of them all, as it does in a folder


class ImageSource(Protocol):
    model: Model
    parallelism: Parallelism

    def images_to_predict(self, folder: OutputFolder | None) -> Sequence[SourceImage]:
        """`folder` is where their files will be kept, if anywhere. No pixel is read yet."""

    def measured_errors(self, folder: OutputFolder) -> Mapping[str, MeasuredError]:
        """By the model's name, its error as earlier reviews have measured it."""


class LabelSource(Protocol):
    model: Model
    parallelism: Parallelism
    person: str  # who runs the command, if that is known

    def labelled_images(self, to_evaluate: bool) -> tuple[Sequence[LabelledImage], list[str]]:
        """The images with people's labels and scores, and notes on input that was left out."""


class ResultSource(Protocol):
    def stored_results(self, progress: Progress) -> StoredResults:
        """Reads no slide."""


class Sink:
    """Writes into the folder `out`. With none, nothing is kept on disk."""

    def __init__(self, out: Path | None, progress: Progress) -> None:
        self.out, self.progress, self.outcome = out, progress, ""

    def check_writable(self) -> None:
        """Raise now, rather than after the work whose result could not be stored."""
        if self.out:
            self.out.mkdir(parents=True, exist_ok=True)

    def store(
        self,
        files: Mapping[str, bytes],
        attachments: Mapping[str, bytes],
        stale: Sequence[str] = (),
        tags: Mapping[str, str] | None = None,
    ) -> str:
        """Write `files` as `SharedFolder.write` does; a server gets `attachments`. The last of each is the page.

        Returns where the page is, in words that follow "The page is".
        """
        return str([*SharedFolder(self.out).write(files, stale, tags).values()][-1]) if self.out else ""

    def store_model(
        self, training: "Training", filename: str, page_of: Callable[["Training", str], bytes]
    ) -> tuple["Training", str]:
        """Name and store the model, better or not, with its report. Returns it as named, and its fate in a sentence."""
        training = replace(training, model=replace(training.model, title=Path(filename).stem))
        advice = "recommended over" if training.is_better else "not recommended over"
        outcome = f"{training.model.name} is {'trained, and not compared with' if training.alone else advice}"
        outcome += f" {training.old.name}."
        self.write_model(training.model, filename, page_of(training, outcome))
        return training, outcome

    def write_model(self, model: Model, filename: str, page: bytes) -> None:
        if self.out:
            paths = SharedFolder(self.out).write({filename: model.to_bytes(), f"{filename}.html": page})
            log.info("Wrote %s, and its report %s", *paths.values())

    def summarise(self, values: Mapping[str, str | None]) -> bool:
        """Show figures on all images, where there is a place for them. Returns False if that is refused."""
        return True

    def attach_to_job(self, files: Mapping[str, bytes]) -> None:
        """For whoever launched a job in the web UI. There is none on disk."""

    def finish(self, outcome: str) -> None:
        """The command has succeeded, as this sentence says."""
        self.outcome = outcome


def pixel_size_of(slide: Slide, name: str, given_mpp: float | None, earlier: Result | None, fix: str) -> PixelSize:
    """In µm: the user's, else the slide's if that is usable, else that of its `earlier` result.

    With none of these it raises `CellularityError`, in which `fix` says how to supply one.
    """
    if given_mpp is not None or not earlier:
        return checked_pixel_size(slide, given_mpp, fix)
    earlier_mpp: PixelSize = tuple(earlier.settings["mpp"])
    try:
        mpp = checked_pixel_size(slide, None, fix)
    except CellularityError:
        log.info("%s: taking %.4g µm a pixel, as in the last run.", name, earlier_mpp[0])
        return earlier_mpp
    if mpp != earlier_mpp:
        log.warning("%s states %.4g µm a pixel. The last run used %.4g.", name, mpp[0], earlier_mpp[0])
    return mpp
