"""`train` on local files."""

import logging
from dataclasses import replace
from pathlib import Path

from ..learning.label_files import lesson_from
from ..learning.model import Model
from ..learning.training import Training
from ..reports.training import write_training
from .batch import Progress
from .local_images import LocalImages
from .scan import Effort
from .sources import file_sources
from .train import check_all_used, train

log = logging.getLogger(__name__)


def train_files(
    images: LocalImages, old: Model, effort: Effort, out: Path, progress: Progress, method: str | None = None
) -> Training:
    """Writes the model whether or not it is better, and its report beside it."""
    out.parent.mkdir(parents=True, exist_ok=True)  # a path that cannot be made fails before the work
    # Read before any pixel, so that a class without a meaning stops the run and cannot just thin out the labels.
    lessons = {
        path: lesson_from(images.annotations.of(path) if images.annotations else [], images.entries[path].values)
        for path in images.paths
    }
    if bare := [path.name for path, lesson in lessons.items() if images.annotations and not lesson.marks]:
        log.warning("No labels were found for: %s", ", ".join(bare))
    training = train(file_sources(images, lessons), old, method, effort, "", progress)
    training = replace(training, model=replace(training.model, title=out.stem))
    outcome = f"{training.model.name} is {'' if training.is_better else 'not '}recommended over {old.name}."
    if training.alone:
        outcome = f"{training.model.name} is trained, and not compared with {old.name}."
    report = write_training(training, outcome, out)
    log.info("%s\nWrote %s, and its report %s", training.summary(outcome), out, report)
    check_all_used(training)
    return training
