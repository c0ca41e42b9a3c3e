"""`predict`: measures and scores each image, unless what is stored of it still holds."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path

from .. import __version__
from ..analysis.advice import outcome_lines
from ..analysis.measure import measure
from ..analysis.measured_error import with_measured_error
from ..analysis.measurement import Measurement, inputs_of
from ..analysis.result import Result
from ..analysis.reviewed import with_review
from ..analysis.scan import Parallelism
from ..analysis.score import Calibration, score
from ..analysis.verdict import USUAL_CRITERIA, Criteria
from ..batch import Batch, ImageProgress, is_full_disk, raise_failures
from ..errors import CellularityError
from ..model import Model
from ..outputs.folder import MEASUREMENT, NUCLEI, OutputFolder
from ..outputs.nuclei_file import NucleiWriter
from ..outputs.pictures import write_pictures
from ..outputs.review_file import read_review
from ..outputs.tables import tables
from .cluster import Work, spread
from .source_sink import ImageSource, Sink, SourceImage

log = logging.getLogger(__name__)

_MEASURING_SHARE = 0.9  # of an image's progress; the rest is scoring and publishing


@dataclass(frozen=True)
class _Task:
    name: str
    image: SourceImage
    work: Work


def predict(
    source: ImageSource, sink: Sink, criteria: Criteria = USUAL_CRITERIA, geojson: bool = False
) -> list[Result]:
    """Each image's result. If any fails, the others are stored all the same, and it raises at the end."""
    batch, results = Batch(sink.progress), []
    with _results_folder(sink.out) as folder:

        def run(task: _Task, on_progress: ImageProgress) -> Result:
            with folder.draft() as draft:
                result = replace(task.work(draft, on_progress), image=task.name, values=task.image.values)
                if sink.out:
                    result = folder.keep(result, task.image.stem, task.image.address, draft, geojson)
                result = with_review(result, read_review(folder.path / result.image if sink.out else draft))
                result = with_measured_error(result, errors.get(result.model))
                log.info("%s", outcome_lines(result))
                return result

        images = source.images_to_predict(folder if sink.out else None)
        errors = source.measured_errors(folder)
        works = [partial(predict_image, image, source.model, source.parallelism, criteria) for image in images]
        with spread(works, source.parallelism.scheduler) as begun:
            names = [folder.name_for(image.stem, image.address) for image in images]
            for task, result in batch.each(list(map(_Task, names, images, begun)), run):
                if result is None:
                    result = Result(task.name, source.model.name, failure=batch.failures[task.name])
                    result = folder.keep_failure(
                        replace(result, values=task.image.values), task.image.stem, task.image.address
                    )
                results.append(result)
    sink.attach_to_job(tables(results))
    raise_failures(batch.failures, f"{len(batch.failures)} of {len(results)} images failed.")
    # It names no image, since it may stay on a server whose project is made blind later.
    outcome = str(results[0].scores) if len(results) == 1 else f"{len(results)} images analysed"
    sink.finish(f"{outcome.rstrip('.')}. Model: {source.model.name}.")
    return results


def predict_image(
    image: SourceImage, model: Model, parallelism: Parallelism, criteria: Criteria, draft: Path, progress: ImageProgress
) -> Result:
    """One image, from its source to its result, with any new files in `draft`. The caller names the result.

    If only the criteria or the model's calibration have changed, the stored nuclei are scored again.
    """
    with image.open() as opened:
        slide, regions, inputs = opened.slide, opened.regions, inputs_of(model, opened.mpp, opened.regions)
        decisive = [__version__, model.name, model.digest, inputs, astuple(criteria)]
        run = hashlib.sha256(json.dumps(decisive).encode()).hexdigest()[:16]
        if result := opened.up_to_date(run, draft):
            log.info("%s is up to date.", image.stem)
            return result

        rescoring = opened.earlier and opened.earlier.settings.get("inputs") == inputs and opened.fetch_measured(draft)
        if rescoring:
            log.info("%s: scoring the stored nuclei again.", image.stem)
            measurement = Measurement.from_bytes((draft / MEASUREMENT).read_bytes())
        else:
            with closing(NucleiWriter(draft / NUCLEI, model.labels)) as nuclei, opened.measuring(run) as on_tile:
                measurement = measure(
                    slide,
                    opened.mpp,
                    model,
                    regions,
                    parallelism,
                    lambda done: progress(_MEASURING_SHARE * done),
                    nuclei.add,
                    on_tile,
                )
            (draft / MEASUREMENT).write_bytes(measurement.to_bytes())

        result = score(measurement, regions, criteria, Calibration.of(model))
        result = replace(result, settings=result.settings | {"inputs": inputs, "run": run})
        write_pictures(result, measurement, regions, None if rescoring else slide, draft)
        return opened.publish(result, measurement, draft)


@contextmanager
def _results_folder(out: Path | None) -> Iterator[OutputFolder]:
    """A temporary one, if there is no `out`. Its tables are written however the block ends."""
    try:
        with tempfile.TemporaryDirectory() as scratch, closing(OutputFolder(out or Path(scratch))) as folder:
            yield folder
    except OSError as error:
        if not is_full_disk(error):
            raise
        places = " or ".join(str(place) for place in (out, tempfile.gettempdir()) if place)
        raise CellularityError(
            f"There is no room left in {places}. Finished results are intact. Free some space, and run it again."
        ) from error
