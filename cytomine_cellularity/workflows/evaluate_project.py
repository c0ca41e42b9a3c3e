"""`evaluate` on a Cytomine project. It attaches one page, and changes nothing else there."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..errors import CellularityError
from ..reports.evaluation import evaluation_page, evaluation_summary, write_evaluation
from ..scores.evaluation import Evaluation
from ..server.connection import Connection
from ..server.model_store import NoPlaceError
from .batch import Progress
from .evaluate import check_all_evaluated, evaluate
from .project import Project, ProjectInputs
from .scan import Effort
from .sources import project_sources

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
    if not out:
        project.store.check_writable()
    evaluation = evaluate(
        project_sources(project, users, labels), project.model, project.effort, all_labelled, progress
    )
    page = evaluation_page(evaluation)
    log.info("%s", evaluation_summary(evaluation))
    if out:
        log.info("Wrote %s", write_evaluation(evaluation, page, out))
    try:
        place, _ = project.store.write_somewhere(
            lambda holder: holder.attach(f"evaluation-{project.model.digest}.html", page)
        )
        log.info("The page is attached to %s.", place)
    except NoPlaceError as error:
        if not out:
            raise CellularityError(f"{error} Or keep the page on disk, with --out.") from error
        log.warning("The page is not attached. %s", error)
    check_all_evaluated(evaluation)
    return evaluation
