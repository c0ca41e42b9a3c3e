"""Files as a source: slides with their manifest and annotation files, and the results in a folder."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import shapely

from ..analysis.measured_error import MeasuredError, measured_errors
from ..analysis.measurement import Measurement
from ..analysis.result import Result
from ..analysis.review import Review
from ..analysis.reviewed import fair_positions
from ..analysis.scan import Parallelism
from ..analysis.status import ImageStatus
from ..batch import Progress
from ..classes import CLASSES, LABEL_CLASSES
from ..errors import CellularityError
from ..inputs.annotation_files import AnnotationFiles
from ..inputs.labels import GroundTruth, LabelledImage, LabelledShape, ground_truth_from
from ..inputs.manifest import DIAGNOSIS, read_diagnosis, read_manifest
from ..inputs.ratings import read_score_table
from ..inputs.tables import read_table, rows_by_image
from ..model import Model
from ..outputs.files import checksum, copy_unchanged
from ..outputs.folder import MEASUREMENT, PREVIEW, RESULT, OutputFolder, Stored
from ..outputs.review_file import REVIEW, read_review
from ..slides.files import distinct, files_of, images_in, stem_of
from ..slides.local import open_slide
from ..slides.slide import PixelSize, Slide
from .source_sink import OpenImage, SourceImage, StoredResults, pixel_size_of

log = logging.getLogger(__name__)

_PIXEL_SIZE_FIX = "Give it in µm a pixel, with --mpp or in a --manifest."
# These teach nothing, but a nucleus that is found there is no false one.
_WITHOUT_CLASS = {"": frozenset(CLASSES), "skip": frozenset[str]()}


@dataclass(frozen=True)
class FileInputs:
    """The command line's options of these names."""

    files: Sequence[Path]  # a folder stands for the images in it
    mpp: float | None = None  # the manifest's come first
    manifest: Path | None = None
    annotations: Path | None = None
    regions: Path | None = None
    scores: Path | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    with_reviews: bool = False  # whether a results folder stands for its slides, with their answers as labels


class LocalFiles:
    """The images of a run, each once. A fault in the manifest or in a table of points raises at once."""

    def __init__(self, inputs: FileInputs, model: Model, parallelism: Parallelism) -> None:
        self._inputs, self.model, self.parallelism, self.person = inputs, model, parallelism, ""
        folders = [path for path in inputs.files if inputs.with_reviews and holds_results(path)]
        self._reviewed = {path: found for folder in folders for path, found in _reviewed_in(folder, inputs)}
        others = [path for path in inputs.files if path not in folders]
        files = [file for path in others for file in (images_in(path) if path.is_dir() else [path])]
        files += self._reviewed
        self._paths = distinct(files)
        self._here = Path.cwd()  # a worker of a cluster has another
        self._entries = read_manifest(inputs.manifest, self._paths)
        self._annotations, self._regions = (
            AnnotationFiles(path.absolute(), self._paths, inputs.labels) if path else None
            for path in (inputs.annotations, inputs.regions)
        )

    def images_to_predict(self, folder: OutputFolder | None) -> list[SourceImage]:
        assert folder, "the command line asks for --out"
        folder.disown(path for path in (self._inputs.manifest, self._inputs.regions) if path)
        folder.follow_moves(self._paths, _is_same_slide)
        return [
            SourceImage(
                stem_of(path),
                address := str(path.resolve()),
                partial(self._open_to_predict, path, *folder.earlier(address)),
                self._entries[path].values,
            )
            for path in self._paths
        ]

    def measured_errors(self, folder: OutputFolder) -> dict[str, MeasuredError]:
        return measured_errors(folder.reviewed_results()) if any(folder.path.glob(f"*/{REVIEW}")) else {}

    def labelled_images(self, to_evaluate: bool) -> tuple[list[LabelledImage], list[str]]:
        """Every file is read now, so that a fault in one stops the run and cannot just thin out the labels."""
        truths, notes = {path: self._ground_truth(path, to_evaluate) for path in self._paths}, []
        if not to_evaluate:
            truths = {path: self._with_diagnosis(truth, path) for path, truth in truths.items()}
        bare = [path.name for path, truth in truths.items() if not truth.has_labels]
        if bare and self._annotations and not to_evaluate:  # an evaluation lists them on its page
            log.warning("No labels were found for: %s", ", ".join(bare))
        if scores := self._inputs.scores:
            table = read_score_table(scores, self._paths)
            truths = {path: _with_values(truth, table.values[path]) for path, truth in truths.items()}
            for path, mpp in table.mpp.items():
                self._entries[path] = replace(self._entries[path], mpp=self._entries[path].mpp or mpp)
            if table.other_rows:
                notes.append(f"Rows of {scores.name} for other images: {table.other_rows:,} left out.")
        unique = len({path.name for path in self._paths}) == len(self._paths)

        def labelled(path: Path) -> LabelledImage:
            key = hashlib.sha256(os.fsencode(path.name if unique else path)).hexdigest()[:12]
            # Reports are passed on, so they show only as much of a path as tells the images apart.
            top = path.parent if unique else os.path.commonpath([file.absolute() for file in self._paths])
            return LabelledImage(key, os.path.relpath(path, top), lambda: truths[path], partial(opened, path))

        def opened(path: Path) -> AbstractContextManager[tuple[Slide, PixelSize]]:
            if path not in self._reviewed:
                return self._open(path)
            stored, _ = self._reviewed[path]
            return _with_size(open_slide(check_same_slide(stored)), tuple(stored.result.settings["mpp"]))

        return list(map(labelled, self._paths)), notes

    def _with_diagnosis(self, truth: GroundTruth, path: Path) -> GroundTruth:
        try:
            diagnosis = read_diagnosis(self._entries[path].diagnosis)
        except CellularityError as error:
            raise CellularityError(f"{self._inputs.manifest}, row of {path.name}: {error}") from error
        return _with_values(truth, {None: {DIAGNOSIS: diagnosis}}) if diagnosis else truth

    def _ground_truth(self, path: Path, with_unclassed: bool) -> GroundTruth:
        drawings = self._annotations.of(path) if self._annotations else []
        truth = ground_truth_from(drawings, self._entries[path].values)
        if path in self._reviewed:
            truth = self._with_answers(truth, *self._reviewed[path])
        if with_unclassed:
            scored = {id(region.shape) for region in truth.regions}
            unclassed = [
                LabelledShape(drawn.shape, _WITHOUT_CLASS[drawn.meaning], str(drawn.values.get("annotator") or ""))
                for drawn in drawings
                if drawn.meaning in _WITHOUT_CLASS and not drawn.detection and id(drawn.shape) not in scored
            ]
            truth = replace(truth, labelled_shapes=[*unclassed, *truth.labelled_shapes])
        if not self._regions:
            return truth
        truth = replace(truth, regions=[*truth.regions, *self._regions.regions_of(path)])
        names = {region.name for region in truth.regions if region.kind == "roi"}
        return _with_values(
            truth, {drawn.name: dict(drawn.values) for drawn in self._regions.of(path) if drawn.name in names}
        )

    def _with_answers(self, truth: GroundTruth, stored: Stored, review: Review) -> GroundTruth:
        result = stored.result
        if truth.left_standing and result.model != self.model.name:
            raise CellularityError(
                f"The checked regions of {result.image} confirm the calls of {result.model}. Give that one as --model."
            )
        answers = [
            LabelledShape(shapely.Point(answer.x, answer.y), frozenset(LABEL_CLASSES[answer.label]), answer.annotator)
            for answer in review.answers
            if answer.label in LABEL_CLASSES
        ]
        return replace(
            truth,
            labelled_shapes=[*answers, *truth.labelled_shapes],
            values={**truth.values, None: result.values | dict(truth.values[None])},
            sampled=fair_positions(result, review),
        )

    @contextmanager
    def _open(self, path: Path, earlier: Result | None = None) -> Iterator[tuple[Slide, PixelSize]]:
        """The slide and its pixel size. `earlier` is the last result of this very file."""
        listed = self._entries[path].mpp
        given = self._inputs.mpp if listed is None else listed
        with closing(open_slide(self._here / path)) as slide:
            mpp = pixel_size_of(slide, path.name, given, earlier, _PIXEL_SIZE_FIX)
            if slide.layout.scenes > 1:
                log.info("%s: analysing its %d scenes together.", path.name, slide.layout.scenes)
            if slide.layout.focal_planes > 1:
                log.info("%s: analysing the sharpest of %d focal planes.", path.name, slide.layout.focal_planes)
            yield slide, mpp

    @contextmanager
    def _open_to_predict(self, path: Path, earlier: Result | None, measured: dict[Path, str]) -> Iterator[OpenImage]:
        file = _identity(self._here / path, earlier.settings.get("file", {}) if earlier else {})
        earlier = earlier if earlier and _was_made_of(earlier, self._here / path, file) else None
        with self._open(path, earlier) as (slide, mpp):
            is_drawn = self._regions and not self._regions.leaves_whole(path)
            regions = self._regions.regions_of(path) if self._regions and is_drawn else []
            yield _OpenFile(slide, mpp, regions, earlier, file=file, measured=measured)


@dataclass(kw_only=True)
class _OpenFile(OpenImage):
    file: dict[str, Any]  # see `_identity`
    measured: dict[Path, str]  # the earlier result's files with their checksums, if it is whole

    def up_to_date(self, run: str, draft: Path) -> Result | None:
        if self.earlier and self.measured and self.earlier.settings.get("run") == run:
            return self._with_file(self.earlier)
        return None

    def fetch_measured(self, draft: Path) -> bool:
        return bool(self.measured) and copy_unchanged(self.measured, draft)

    def publish(self, result: Result, measurement: Measurement, draft: Path) -> Result:
        return self._with_file(result)

    def _with_file(self, result: Result) -> Result:
        return replace(result, settings=result.settings | {"file": self.file})


@dataclass(frozen=True)
class LocalResults:
    """What `predict` wrote into `folder`. The values of a `manifest` replace those stored with the results."""

    folder: Path
    manifest: Path | None = None

    def stored_results(self, progress: Progress) -> StoredResults:
        out = OutputFolder(self.folder)
        with out.lock:
            if not (stored := out.stored()):
                raise CellularityError(f"{out.path} holds no results. Name the folder that predict was given as --out.")
            lacking = _update_values(out, stored, self.manifest) if self.manifest else []
            results = out.reviewed_results() + lacking
            if any(self.folder.glob(f"*/{REVIEW}")):  # a review that was killed has left the tables behind
                out.close()
        images = [
            replace(
                ImageStatus.on_disk(result, self._reader(result, PREVIEW)),
                measurement=self._reader(result, MEASUREMENT),
            )
            for result in results
        ]
        return StoredResults(images, {result.image for result in results}, out.keep_sheet, has_tables=True)

    def _reader(self, result: Result, name: str) -> Callable[[], bytes] | None:
        path = self.folder / result.image / name
        return path.read_bytes if result.scores and path.is_file() else None


def _update_values(out: OutputFolder, stored: Sequence[Stored], manifest: Path) -> list[Result]:
    """Stores the manifest's cells with each result. Returns the listed images that the folder lacks."""
    # An image from a server has an address as its source, and one behind a link another file. They go by their names.
    rows, paths = read_table(manifest, ["image"]), [Path(record.source) for record in stored]
    listed = rows_by_image(rows, manifest, paths)
    paths = [
        path if listed[path] else Path(f"{record.result.image}{path.suffix}")
        for record, path in zip(stored, paths, strict=True)
    ]
    known = {row["image"] for found in rows_by_image(rows, manifest, paths).values() for row in found}
    others = list(dict.fromkeys(Path(row["image"]) for row in rows if row["image"] not in known))
    entries = read_manifest(manifest, [*paths, *others])
    for record, path in zip(stored, paths, strict=True):
        if (result := replace(record.result, values=entries[path].values)) != record.result:
            out.update(Stored(record.source, result))
    return [Result(path.name, "", values=entries[path].values) for path in others]


def holds_results(path: Path) -> bool:
    """Whether `predict` has written into this folder."""
    return path.is_dir() and any(path.glob(f"*/{RESULT}"))


def check_same_slide(stored: Stored) -> Path:
    """The slide's file. Raises `CellularityError` if it is no longer there as it was analysed."""
    path, result = Path(stored.source), stored.result
    if not path.exists() or not _was_made_of(result, path, _identity(path, result.settings.get("file", {}))):
        raise CellularityError(
            f"{path.name} has been moved or changed since it was analysed. Run predict on it again, with this --out."
        )
    return path


def _reviewed_in(folder: Path, inputs: FileInputs) -> list[tuple[Path, tuple[Stored, Review]]]:
    """The slides of a results folder. Unless annotations or scores come with it, only those with answers."""
    found = [
        (Path(stored.source), (stored, review))
        for stored in OutputFolder(folder).stored()
        for review in [read_review(folder / stored.result.image)]
        if stored.result.scores and "://" not in stored.source
        if review.answers or inputs.annotations or inputs.manifest
    ]
    if not found:
        raise CellularityError(f"{folder} holds no answers on local slides. Run review on it, or give --annotations.")
    return found


@contextmanager
def _with_size(slide: Slide, mpp: PixelSize) -> Iterator[tuple[Slide, PixelSize]]:
    with closing(slide):
        yield slide, mpp


def _with_values(truth: GroundTruth, values: dict[str | None, dict[str, str]]) -> GroundTruth:
    """The manifest's patient stands, since BreastPathQ's layout knows only the slide."""
    merged = {area: {**truth.values.get(area, {}), **values.get(area, {})} for area in (*truth.values, *values)}
    merged[None] |= {"patient": truth.patient} if truth.patient else {}
    return replace(truth, values=merged)


def _identity(path: Path, known: dict[str, Any]) -> dict[str, Any]:
    """The size, time and checksum of a slide's files. They are read only if the first two are not the `known` ones."""
    if not (files := files_of(path)):
        return {}
    stats = [file.stat() for file in files]
    stamp = {"bytes": sum(stat.st_size for stat in stats), "modified_ns": max(stat.st_mtime_ns for stat in stats)}
    if stamp.items() <= known.items():
        return known
    sums = list(map(checksum, files))
    return stamp | {"sha256": sums[0] if len(sums) == 1 else hashlib.sha256("".join(sums).encode()).hexdigest()}


def _was_made_of(result: Result, path: Path, file: dict[str, Any]) -> bool:
    """By the checksum. A result of 0.2.0 has none, and goes by the slide's size in pixels."""
    if "file" in result.settings:
        return bool(file) and file["sha256"] == result.settings["file"].get("sha256")
    with closing(open_slide(path)) as slide:
        return bool(list(slide.levels[0].box[2:]) == result.settings["size_px"])


def _is_same_slide(path: Path, stored: Stored) -> bool:
    """Whether a stored image with this file name has moved here. Without a checksum, its old file must be gone."""
    if "file" not in stored.result.settings and ("://" in stored.source or Path(stored.source).exists()):
        return False
    with suppress(CellularityError, OSError):
        return not stored.result.scores or _was_made_of(stored.result, path, _identity(path, {}))
    return False
