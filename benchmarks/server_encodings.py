"""Compares the ways to fetch tiles from a real Cytomine: each one's purity beside that of the same file on disk.

usage: python benchmarks/server_encodings.py FOLDER IMAGE..., with the variables of the live tests (see docs/servers.md)
It only reads from the server, which has to be a Community Edition or later.
"""

import time
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import click
import imagecodecs
import numpy as np
import shapely
from server_timing import PROCESS_OPTION, cpu_seconds, cpu_text, manager_credentials

from cytomine_cellularity import TILE_PX
from cytomine_cellularity.analysis.measure import measure
from cytomine_cellularity.analysis.result import Scores
from cytomine_cellularity.analysis.scan import Parallelism
from cytomine_cellularity.analysis.score import Calibration, score
from cytomine_cellularity.analysis.verdict import USUAL_CRITERIA
from cytomine_cellularity.model import Model, load_model
from cytomine_cellularity.server.connection import Connection, Json
from cytomine_cellularity.server.slide import ServerSlide
from cytomine_cellularity.slides.local import ArraySlide, open_slide
from cytomine_cellularity.slides.slide import Box, Rgb, Slide

WAYS = ("moved", "full PNG", "full JPEG", "shrunk PNG", "shrunk JPEG")
COARSEST_HALVED_MPP = 0.257  # half of a coarser slide is too coarse for the model
MOVED_PX = 6  # the same pixels, a little to one side, show how far purity moves by chance


class ShrunkSlide(ServerSlide):
    """The server makes its level of half the size. A JPEG loses any colour profile."""

    def __init__(self, connection: Connection, image: Json, suffix: str) -> None:
        super().__init__(connection, image)
        self.allow_jpeg()
        self._suffix = suffix

    def read(self, level: int, box: Box) -> Rgb:
        """A window ignores `maxSize`, but the crop around a shape heeds it. Its y counts from the middle of a row.

        Drawing the shape, in no colour, spares the server a channel of transparency.
        """
        top_y = self.levels[0].box.height - 0.5
        shape = shapely.box(2 * box.left, top_y - 2 * box.bottom, 2 * box.right, top_y - 2 * box.top)
        query = {"location": shape.wkt, "maxSize": max(box.width, box.height), "draw": "true"}
        decode = imagecodecs.png_decode if self._suffix == "png" else imagecodecs.jpeg_decode
        rgb = np.asarray(self._connection.download(f"{self._path}/crop.{self._suffix}", decode, **query))
        if level != 1 or rgb.shape != (box.height, box.width, 3):
            raise click.ClickException(f"The server sent {rgb.shape} for {box}.")
        return rgb


@dataclass(frozen=True)
class Trial:
    scores: Scores
    purity_percent: float
    cpu_s: dict[str, float]


def slide_for(way: str, file: Slide, connection: Connection, image: Json) -> Slide:
    if way == "moved":
        return ArraySlide(file.read(0, file.levels[0].box._replace(left=MOVED_PX, top=MOVED_PX)), file.mpp)
    if "shrunk" in way:
        return ShrunkSlide(connection, image, "png" if "PNG" in way else "jpg")
    slide = ServerSlide(connection, image)
    if "JPEG" in way:
        slide.allow_jpeg()
    return slide


def tried(way: str, slide: Slide, model: Model, processes: tuple[str, ...]) -> Trial:
    if not slide.mpp:
        raise click.ClickException("The slide has no pixel size.")
    client_s, before = time.process_time(), cpu_seconds(processes)
    measurement = measure(slide, slide.mpp, model, [], Parallelism(1, TILE_PX, prefetch=2))
    scores = score(measurement, [], USUAL_CRITERIA, Calibration.of(model)).scores
    if not scores or scores.purity is None:
        raise click.ClickException("The slide has no nuclei.")
    used = {"client": time.process_time() - client_s} | cpu_seconds(processes, before)
    click.echo(
        f"  {way:12} {scores.purity:6.1%} of {scores.nuclei:6} in {scores.analysed_mm2:.1f} mm². {cpu_text(used)}"
    )
    return Trial(scores, 100 * scores.purity, used)


def summary(pairs: list[tuple[Trial, Trial]]) -> str:
    """Of one way's trials, each with that of its file on disk."""
    points = np.array([trial.purity_percent - on_disk.purity_percent for trial, on_disk in pairs])
    nuclei, nuclei_on_disk = np.sum([[trial.scores.nuclei for trial in pair] for pair in pairs], axis=0)
    area_mm2 = sum(trial.scores.analysed_mm2 for trial, _ in pairs)
    used = {name: sum(trial.cpu_s[name] for trial, _ in pairs) / area_mm2 for name in pairs[0][0].cpu_s}
    return (
        f"{len(pairs)} images, points of purity: mean {points.mean():+.2f}, mean size {np.abs(points).mean():.2f}, "
        f"worst {np.abs(points).max():.1f}. Nuclei {nuclei / nuclei_on_disk - 1:+.1%}. A mm², {cpu_text(used, 2)}"
    )


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("image_ids", type=int, nargs=-1, required=True)
@click.option("--model", "model_file", type=click.Path(exists=True, path_type=Path), help="Default: the shipped one.")
@click.option("--way", "ways", type=click.Choice(WAYS), multiple=True, default=WAYS)
@PROCESS_OPTION
def main(
    folder: Path, image_ids: tuple[int, ...], model_file: Path | None, ways: tuple[str, ...], processes: tuple[str, ...]
) -> None:
    """FOLDER holds the files of these images, under the names that they have on the server. Each must fit in memory."""
    model, pairs = load_model(model_file), defaultdict(list)
    with closing(Connection(manager_credentials())) as connection:
        for image in (connection.get(f"imageinstance/{image_id}.json") for image_id in image_ids):
            click.echo(f"{image['instanceFilename']}, {image['physicalSizeX']} µm a pixel")
            with closing(open_slide(folder / image["instanceFilename"])) as file:
                on_disk = tried("on disk", file, model, processes)
                for way in ways:
                    if "shrunk" not in way or image["physicalSizeX"] <= COARSEST_HALVED_MPP:
                        pairs[way].append(
                            (tried(way, slide_for(way, file, connection, image), model, processes), on_disk)
                        )
    click.echo(f"Beside the file on disk, with {model.name}:")
    for way, trials in pairs.items():
        click.echo(f"  {way:12} {summary(trials)}")


if __name__ == "__main__":
    main()
