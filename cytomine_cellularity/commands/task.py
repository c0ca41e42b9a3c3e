"""A task of the App Engine as a source: one image comes as files, and its scores and outlines go as files."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from shapely import Geometry

from ..analysis.measured_error import MeasuredError
from ..analysis.measurement import Measurement
from ..analysis.result import Result, Scores
from ..analysis.scan import Parallelism
from ..analysis.status import ImageStatus
from ..classes import CLASSES, MALIGNANT
from ..errors import CellularityError
from ..inputs.regions import Region
from ..model import Model
from ..outputs.folder import NUCLEI, PREVIEW, OutputFolder
from ..outputs.nuclei_file import read_centres, read_outlines
from ..outputs.report import Cohort, report_page
from ..server.annotations import flipped
from ..server.app_engine import Value, as_one_shape, fitted, read_shape, within_crop, write_outputs
from ..server.properties import advice_properties
from ..server.record import ready_to_send
from ..server.selection import choose_nuclei
from ..slides.local import open_slide
from ..slides.slide import Box, checked_pixel_size
from .source_sink import OpenImage, SourceImage

log = logging.getLogger(__name__)

_PIXEL_SIZE_FIX = 'Copy the resolution from the image\'s details on Cytomine into "Pixel size".'
_NAME = "image"  # the engine does not pass the real one


@dataclass
class TaskSource:
    """Nothing is written to `outputs` if the image fails."""

    path: Path
    region: Path | None  # an annotation, in the slide's coordinates
    mpp: float | None
    is_whole_png: bool
    max_annotations: int
    outputs: Path
    with_report: bool
    model: Model
    parallelism: Parallelism

    def measured_errors(self, folder: OutputFolder) -> dict[str, MeasuredError]:
        return {}

    def images_to_predict(self, folder: OutputFolder | None) -> list[SourceImage]:
        return [SourceImage(_NAME, str(self.path.absolute()), self._open)]

    @contextmanager
    def _open(self) -> Iterator[OpenImage]:
        with closing(open_slide(self._file())) as slide:
            if slide.layout.corner != (0, 0) or slide.layout.scenes > 1:
                raise CellularityError(
                    "Shapes might be misplaced on this kind of slide. Choose an annotation as Image."
                )
            box = slide.levels[0].box
            outline, mpp = self._outline(box), checked_pixel_size(slide, self.mpp, _PIXEL_SIZE_FIX)
            regions = [] if outline is None else [Region("annotation", "roi", flipped(outline, box.height))]
            stated = "from the file" if self.mpp is None else "as given"
            scope = f"{'The annotation' if regions else 'All tissue'}, at {mpp[0]:.4g} µm a pixel ({stated})."
            log.info("%s Workers: %d.", scope, self.parallelism.workers)
            yield _OpenTaskImage(slide, mpp, regions, task=self, scope=scope)

    def _file(self) -> Path:
        """The engine unpacks a DICOM slide into a folder, any of whose images opens it."""
        if not self.path.is_dir():
            return self.path
        return max(self.path.rglob("*"), key=lambda path: path.stat().st_size, default=self.path)

    def _outline(self, box: Box) -> Geometry | None:
        """For an annotation the server sends a PNG of its box. In cluster mode, the engine drops the outline."""
        if (beside := self.path.with_suffix(".geojson")).exists():
            return within_crop(read_shape(self.region or beside), box)
        with self._file().open("rb") as file:
            if file.read(4) != b"\x89PNG" or self.is_whole_png:
                return read_shape(self.region) if self.region else None
        if not self.region:
            raise CellularityError(
                "The picture came without an outline, so an annotation's whole box would be scored. Choose the same "
                'annotation as Region, or tick "The image is a whole PNG file" if it is one.'
            )
        return within_crop(read_shape(self.region), box)


@dataclass(kw_only=True)
class _OpenTaskImage(OpenImage):
    task: TaskSource
    scope: str  # what is analysed, in a sentence

    def publish(self, result: Result, measurement: Measurement, draft: Path) -> Result:
        assert result.scores
        nuclei = _malignant_nuclei(draft / NUCLEI, self.mpp[0], self.task.max_annotations)
        shown = f"Only {len(nuclei):,} malignant nuclei are drawn." if len(nuclei) < result.scores.malignant else ""
        to_dissect = [outline.shape for outline in result.outlines if outline.kind == "dissect here"]
        advice = advice_properties(result)
        values: dict[str, Value] = {
            "remarks": fitted(f"{result.scores.remark} {shown}", ending=self.scope),
            "model_name": result.model,
            "advice": advice["cellularity_advice"] or "None.",
            "dna": advice["cellularity_dna"] or "Not estimated.",
            "outlines": flipped(as_one_shape([*nuclei, *to_dissect]), self.slide.levels[0].box.height),
        }
        if self.task.with_report:
            status = ImageStatus.on_disk(replace(result, image=_NAME), (draft / PREVIEW).read_bytes)
            values["report_html"] = report_page(Cohort([status], []))
        write_outputs(_score_values(result.scores) | values, self.task.outputs)
        return result


def _score_values(scores: Scores) -> dict[str, Value]:
    shares = {name: getattr(scores, name) for name in ("purity", "purity_low", "purity_high", "cellularity")}
    return {f"{name}_percent": share and round(100 * share, 1) for name, share in shares.items()} | {
        "verdict": scores.verdict,
        "flags": ", ".join(scores.flags) or "none",
        "nuclei_count": scores.nuclei,
        "malignant_count": scores.malignant,
        "analysed_mm2": round(scores.analysed_mm2, 4),
    }


def _malignant_nuclei(table: Path, mpp: float, cap: int) -> Geometry:
    """Only these, since the engine's shapes carry no term."""
    chosen = np.asarray(pq.read_table(table, columns=["label"])["label"]) == CLASSES[MALIGNANT]
    centres = read_centres(table)[chosen]
    chosen[chosen] = choose_nuclei(centres, [], mpp, cap, np.zeros(len(centres), bool))
    return ready_to_send(read_outlines(table, chosen)[1])
