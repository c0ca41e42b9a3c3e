"""Times every command through every way in, and `predict` beside HistomicsTK's detection. For Linux, with GNU time.

usage: python benchmarks/speed.py DENSE [--large SLIDE] [--slide SLIDE]...
DENSE is tissue from edge to edge at about 0.5 µm a pixel, and --large the same with about ten times the area.
Each --slide goes through every command. Its labels are the shipped model's own calls.
"""

import statistics
import tempfile
from contextlib import closing
from pathlib import Path

import click
import pandas as pd
import shapely
from review_speed import time_review
from server_latency import compare_with_local
from timing import project_options, shown, time_command, time_peer, time_predict

from cytomine_cellularity.classes import CLASSES
from cytomine_cellularity.demo.standin import StandIn
from cytomine_cellularity.methods import PUBLISHED
from cytomine_cellularity.outputs.folder import NUCLEI
from cytomine_cellularity.server.annotations import ImageAnnotations
from cytomine_cellularity.server.connection import Connection, Credentials
from cytomine_cellularity.slides.local import open_slide

LABELS, ONE = 1000, ("--workers", 1)
SLIDE = click.Path(exists=True, path_type=Path)


def beside_the_peer(dense: Path, large: Path | None, repeats: int) -> None:
    """The rounds alternate, and medians are compared."""
    peer, one_worker, two = [], [], []
    for _ in range(repeats):
        peer.append(time_peer(dense))
        one_worker.append(shown(f"{dense.name}, 1 worker", time_predict(dense, *ONE)))
        two.append(shown(f"{dense.name}, 2 workers", time_predict(dense, "--workers", 2)))
    ratio = statistics.median(peer) / statistics.median(timing.cpu_s / timing.area_mm2 for timing in one_worker)
    one_s, two_s = (statistics.median(timing.wall_s for timing in timings) for timings in (one_worker, two))
    click.echo(
        f"The job takes 1/{ratio:.1f} of HistomicsTK's CPU time. Two workers are {one_s / two_s:.2f} times as fast."
    )
    if large:
        big = shown(f"{large.name}, 2 workers", time_predict(large, "--workers", 2))
        click.echo(
            f"{big.area_mm2 / two[0].area_mm2:.1f} times the area takes {big.wall_s / two_s:.1f} times the time and "
            f"{big.peak_mb / statistics.median(timing.peak_mb for timing in two):.2f} times the memory."
        )


def on_disk(slide: Path, folder: Path) -> pd.DataFrame:
    """Returns the labels."""
    shown("  predict", time_predict(slide, *ONE, out=folder / "out"))
    shown("  report", time_command("report", folder / "out"))
    found = pd.read_parquet(next((folder / "out").glob(f"*/{NUCLEI}")), columns=["x", "y", "label"])
    tumour = found[found.label == "malignant"]  # the published methods need some among their labels
    middle = tumour.iloc[len(tumour) // 2]
    labels = found.loc[((found.x - middle.x) ** 2 + (found.y - middle.y) ** 2).nsmallest(LABELS).index]
    labels.assign(image=slide.name).to_csv(folder / "labels.csv", index=False)
    labelled = slide, "--annotations", folder / "labels.csv", *ONE
    shown("  evaluate", time_command("evaluate", *labelled, "--out", folder / "evaluation"))
    for method in ("network", *PUBLISHED):
        shown(f"  train {method}", time_command("train", *labelled, "--method", method, "--out", folder / method))
    for method in PUBLISHED:
        shown(f"  predict {method}", time_predict(slide, *ONE, "--model", folder / method))
    time_review("  review", folder / "out")
    return labels


def as_task(slide: Path, folder: Path) -> None:
    for name in ("inputs", "outputs"):
        (folder / name).mkdir()
    (folder / "inputs/image").symlink_to(slide.resolve())
    folders = "--inputs", folder / "inputs", "--outputs", folder / "outputs"
    shown("  App Engine task", time_command("task", *folders, "--report", *ONE))


def on_cytomine(path: Path, labels: pd.DataFrame) -> None:
    """The job's own process. The stand-in shares the cores with it, which lengthens only the wall time."""
    with StandIn("current") as server, closing(open_slide(path)) as slide:
        world, project = server.world, project_options(server)
        image, terms = world.add_image(path.name, slide), {name: world.add_term(name)["id"] for name in CLASSES}
        shown("  Cytomine predict", time_predict(*project, *ONE))
        shown("  Cytomine report", time_command("report", *project))
        user = world.add_user("script")
        with closing(Connection(Credentials(server.host, user["publicKey"], user["privateKey"]))) as connection:
            points = zip(shapely.points(labels.x, labels.y), labels.label.map(terms), strict=True)
            ImageAnnotations(connection, image).add(list(points))
        shown("  Cytomine evaluate", time_command("evaluate", *project, *ONE))
        for method in (*PUBLISHED, "network"):
            shown(f"  Cytomine train {method}", time_command("train", *project, *ONE, "--method", method))
        time_review("  Cytomine review", *project)


@click.command()
@click.argument("dense", type=SLIDE)
@click.option("--large", type=SLIDE)
@click.option("--slide", "slides", multiple=True, type=SLIDE)
@click.option("--repeats", default=3, show_default=True, help="Of the comparisons on DENSE. With 0 they are left out.")
def main(dense: Path, large: Path | None, slides: tuple[Path, ...], repeats: int) -> None:
    if repeats:
        beside_the_peer(dense, large, repeats)
        compare_with_local(dense, repeats)
    for slide in slides:
        click.echo(slide.name)
        with tempfile.TemporaryDirectory() as scratch:
            labels = on_disk(slide, Path(scratch))
            as_task(slide, Path(scratch))
        on_cytomine(slide, labels)


if __name__ == "__main__":
    main()
