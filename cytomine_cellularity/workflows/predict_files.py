"""`predict` on local files."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ..errors import CellularityError
from ..learning.model import Model
from ..scores.result import Result
from ..slides.local import open_slide
from ..slides.manifest import read_pixel_sizes
from ..slides.region_files import regions_for
from ..slides.slide import checked_pixel_size
from .analyse import Effort, analyse
from .batch import Progress, Task, check_all_analysed, run_batch

_PIXEL_SIZE_FIX = "Give it in µm a pixel, with --mpp or in a --manifest."


@dataclass(frozen=True)
class FileInputs:
    images: Sequence[Path]
    mpp: float | None = None
    manifest: Path | None = None  # its pixel sizes come before `mpp`
    regions: Path | None = None
    labels: Mapping[str, str] = field(default_factory=dict)


def predict_files(
    inputs: FileInputs, model: Model, effort: Effort, out: Path, geojson: bool, progress: Progress
) -> list[Result]:
    """Raises at the end if any image failed; the others' files are written all the same."""
    images = {str(image.resolve()): image for image in inputs.images}
    if inputs.regions and not inputs.regions.is_dir() and len(images) > 1:
        raise CellularityError("For several images, --regions is a folder with a file named after each.")
    if inputs.regions and len({image.stem.casefold() for image in images.values()}) < len(images):
        raise CellularityError("Two images share a name, so their regions cannot be told apart. Run them one by one.")
    pixel_sizes = read_pixel_sizes(inputs.manifest, list(images.values())) if inputs.manifest else {}

    def run(image: Path, name: str, folder: Path, on_progress: Callable[[float], None]) -> Result:
        with closing(open_slide(image)) as slide:
            mpp = checked_pixel_size(slide, pixel_sizes.get(image, inputs.mpp), _PIXEL_SIZE_FIX)
            regions = regions_for(image, inputs.regions, inputs.labels) if inputs.regions else []
            return analyse(name, slide, mpp, regions, model, effort, folder, on_progress)

    tasks = [Task(image.stem, source, partial(run, image)) for source, image in images.items()]
    results = run_batch(tasks, out, model.name, geojson, progress)
    check_all_analysed(results)
    return results
