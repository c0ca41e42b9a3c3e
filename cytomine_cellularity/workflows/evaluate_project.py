"""`evaluate` on a Cytomine project. It attaches one page, and changes nothing else there."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

from ..errors import CellularityError
from ..reports.evaluation import evaluation_page, evaluation_summary, write_evaluation
from ..scores.evaluation import Evaluation
from ..server.connection import Connection, Json
from ..server.lessons import LessonReader
from ..server.model_store import NoPlaceError
from .batch import Progress
from .evaluate import check_all_evaluated, evaluate
from .label_image import TrainingImage
from .project import Project, ProjectInputs
from .scan import Effort

log = logging.getLogger(__name__)


def evaluate_project(
    connection: Connection,
    inputs: ProjectInputs,
    users: Sequence[int],
    labels: Mapping[str, str],
    all_labelled: bool,
    effort: Effort,
    out: Path | None,
    progress: Progress,
) -> Evaluation:
    if out:
        out.mkdir(parents=True, exist_ok=True)  # a path that cannot be made fails before the work
    project = Project(connection, inputs, effort)
    names = {user["id"]: user["username"] for user in connection.listing(f"project/{inputs.project}/user.json")}
    if unknown := set(users) - names.keys():
        raise CellularityError(f"Project {inputs.project} has no member with the id {min(unknown)}.")
    reader = LessonReader(connection, project.terms, project.terms.classes_by_term(labels), names, users)
    stems = Counter(map(project.stem, project.images))

    def source(image: Json) -> TrainingImage:
        stem = project.stem(image)
        return TrainingImage(
            str(image["id"]),
            stem if stems[stem] == 1 else f"{stem} ({image['id']})",
            lambda: reader.read(project.fetch(image)),
            lambda: nullcontext(project.open(project.fetch(image))),
        )

    evaluation = evaluate(list(map(source, project.images)), project.model, project.effort, all_labelled, progress)
    page = evaluation_page(evaluation)
    log.info("%s", evaluation_summary(evaluation))
    if out:
        log.info("Wrote %s", write_evaluation(evaluation, page, out))
    try:
        place, _ = project.store._write(lambda holder: holder.attach(f"evaluation-{project.model.digest}.html", page))
        log.info("The page is attached to %s.", place)
    except NoPlaceError as error:
        if not out:
            raise CellularityError(f"{error} Or keep the page on disk, with --out.") from error
        log.warning("The page is not attached. %s", error)
    check_all_evaluated(evaluation)
    return evaluation
