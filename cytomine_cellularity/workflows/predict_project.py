"""`predict` on a Cytomine project, as a job from the web UI or with a person's keys."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ..errors import CellularityError
from ..learning.model import load_model, parse_model
from ..reports.tables import tables
from ..scores.result import Result
from ..server.connection import Connection, Json, ServerError
from ..server.job import Job
from ..server.metadata import read_file
from ..server.terms import Terms
from .analyse import Effort
from .batch import Progress, Task, check_all_analysed, failure_text, run_batch
from .predict_image import ImagePredictor

_PREFETCHING_THREADS = 4


@dataclass(frozen=True)
class ProjectInputs:
    project: int
    max_annotations: int
    images: Sequence[int] = ()  # none means all
    terms: Mapping[str, Sequence[int]] = field(default_factory=dict)
    mpp: float | None = None
    model: Path | int | None = None  # a file here, the id of an attached one, or the shipped model


def predict_project(
    connection: Connection, inputs: ProjectInputs, effort: Effort, out: Path | None, geojson: bool, progress: Progress
) -> list[Result]:
    """Raises at the end if any image failed. However it ends, the job is not left running."""
    job = Job(connection)

    def report(share_done: float, doing: str) -> None:
        job.report(share_done, doing)
        progress(share_done, doing)

    try:
        job.report(0, "Starting")
        project = connection.get(f"project/{inputs.project}.json")
        images = _chosen_images(connection, inputs)
        terms = Terms(connection, project, inputs.terms)
        if isinstance(inputs.model, int):
            model = parse_model(read_file(connection, inputs.model), f"Attached file {inputs.model}")
        else:
            model = load_model(inputs.model)
        effort = replace(effort, prefetch=_PREFETCHING_THREADS)
        predictor = ImagePredictor(connection, terms, model, effort, inputs.mpp, inputs.max_annotations)
        tasks = [
            Task(
                _stem(image, project),
                f"{connection.address}/api/imageinstance/{image['id']}.json",
                partial(predictor.run, image["id"]),
            )
            for image in images
        ]
        results = run_batch(tasks, out, model.name, geojson, report)
        for filename, content in tables(results).items():
            job.attach(filename, content)
        check_all_analysed(results)
    except BaseException as error:
        with suppress(ServerError):  # the first error is the one to report
            job.fail(failure_text(error))
        raise
    outcome = f"{results[0].image}: {results[0].scores}" if len(results) == 1 else f"{len(results)} images analysed."
    job.succeed(outcome + (f" Terms created: {', '.join(terms.created)}." if terms.created else ""))
    return results


def _chosen_images(connection: Connection, inputs: ProjectInputs) -> list[Json]:
    images = {image["id"]: image for image in connection.listing(f"project/{inputs.project}/imageinstance.json")}
    if unknown := set(inputs.images) - images.keys():
        raise CellularityError(f"Project {inputs.project} has no image with the id {min(unknown)}.")
    if not images:
        raise CellularityError(f"Project {inputs.project} has no images.")
    return [images[image] for image in sorted(set(inputs.images) or images)]


def _stem(image: Json, project: Json) -> str:
    """A manager is sent the real name even in a blind project, but others will read the job's files."""
    if project.get("blindMode"):
        return str(image.get("blindedName") or image["id"])
    return Path(image.get("instanceFilename") or str(image["id"])).stem
