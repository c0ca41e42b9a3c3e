"""What people may ask of `watch`. An order names one of these and nothing more, since it runs with a manager's keys."""

from functools import partial

from ..nuclei.published import PUBLISHED
from ..scores.verdict import Criteria
from ..server.connection import Connection
from .batch import Progress
from .predict_project import predict_project
from .project import Project, ProjectInputs
from .report_project import report_project
from .scan import Effort
from .train_project import train_project
from .watch import Command


def project_commands(
    connection: Connection, project: int, max_annotations: int, effort: Effort, criteria: Criteria
) -> dict[str, Command]:
    whole = ProjectInputs(project)

    def predict(image: int | None, progress: Progress) -> str:
        """Whoever may write on one image may not write on the others."""
        inputs = whole if image is None else ProjectInputs(project, [image])
        results = predict_project(connection, inputs, max_annotations, effort, None, False, progress, criteria)
        outcome = f"{len(results)} images analysed" if len(results) > 1 else str(results[0].scores).rstrip(".")
        return f"{outcome}. Model: {results[0].model}."

    def train(method: str | None, _: int | None, progress: Progress) -> str:
        training = train_project(connection, whole, (), {}, effort, None, progress, method)
        default = Project(connection, whole, effort).model
        return f"Trained {training.model.name}. The default is {default.name}. {training.reasons}"

    return {
        "predict": predict,
        "train": partial(train, None),
        **{f"train {method}": partial(train, method) for method in ("network", *PUBLISHED)},
        "report": lambda _, progress: report_project(connection, whole, None, progress),
    }
