"""`predict` on local files."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..learning.model import Model
from ..scores.result import Result
from ..scores.verdict import Criteria
from .analyse import analyse
from .batch import Progress, Task, check_all_analysed, run_batch
from .cluster import spread
from .local_images import LocalImages
from .scan import Effort


def predict_files(
    images: LocalImages, model: Model, effort: Effort, out: Path, geojson: bool, progress: Progress, criteria: Criteria
) -> list[Result]:
    """Raises at the end if any image failed; the others' files are written all the same."""

    def run(path: Path, name: str, folder: Path, on_progress: Callable[[float], None]) -> Result:
        with images.open(path) as (slide, mpp):
            regions = images.annotations.regions_of(path) if images.annotations else []
            return analyse(name, slide, mpp, regions, model, effort, folder, on_progress, criteria)

    tasks = [
        Task(path.stem, str(path.resolve()), partial(run, path), images.entries[path].values) for path in images.paths
    ]
    with spread(tasks, effort.scheduler) as begun:
        results = run_batch(begun, out, model.name, geojson, progress)
    check_all_analysed(results)
    return results
