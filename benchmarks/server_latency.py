"""Times a Cytomine job beside the local one, with a delay added to each request. For Linux.

usage: python benchmarks/server_latency.py SLIDE [--workers N] [--max-annotations N]
"""

import statistics
import time
from contextlib import closing
from pathlib import Path

import click
from speed import Timing, shown, time_predict

from cytomine_cellularity.demo.standin import StandIn
from cytomine_cellularity.slides.local import open_slide


def time_job(path: Path, latency_s: float, pictures: dict[str, bytes], *options: object) -> Timing:
    with StandIn("current") as server, closing(open_slide(path)) as slide:
        server.latency_s, server.pictures = latency_s, pictures
        server.world.add_image(path.name, slide)
        for name in ("Tumour", "Benign", "Lymphocyte", "Stroma"):
            server.world.add_term(name)
        user, start_s = server.world.manager, time.process_time()
        keys = "--public-key", user["publicKey"], "--private-key", user["privateKey"]
        timing = time_predict("--host", server.host, *keys, "--project", server.world.project["id"], *options)
        click.echo(f"{len(server.requests)} requests; the stand-in took {time.process_time() - start_s:.1f} s CPU")
    return timing


@click.command()
@click.argument("slide", type=click.Path(exists=True, path_type=Path))
@click.option("--latency-ms", default=50, show_default=True)
@click.option("--workers", default=1, show_default=True)
@click.option("--max-annotations", type=int)
@click.option("--repeats", default=3, show_default=True)
def main(slide: Path, latency_ms: int, workers: int, max_annotations: int | None, repeats: int) -> None:
    """A first job, which is not counted, makes the stand-in's tiles and keeps them: 13 MB a mm² at 20×."""
    options = ["--workers", workers, *([] if max_annotations is None else ["--max-annotations", max_annotations])]
    pictures: dict[str, bytes] = {}
    time_job(slide, 0, pictures, *options)
    local, remote = [], []
    for _ in range(repeats):
        local.append(shown("local", time_predict(slide, "--workers", workers)).wall_s)
        remote.append(shown("Cytomine", time_job(slide, latency_ms / 1000, pictures, *options)).wall_s)
    click.echo(f"The job takes {statistics.median(remote) / statistics.median(local):.2f} times the local one.")


if __name__ == "__main__":
    main()
