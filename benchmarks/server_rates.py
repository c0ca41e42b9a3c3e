"""Measures how fast a real Cytomine takes annotations and gives tiles. It deletes the annotations that it adds.

usage: python benchmarks/server_rates.py IMAGE TERM, with the variables of the live tests (see docs/servers.md)
"""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import click
import shapely
from server_timing import manager_credentials

from cytomine_cellularity.parallel import ordered_map
from cytomine_cellularity.server.annotations import ImageAnnotations
from cytomine_cellularity.server.connection import Connection

NUCLEI, WINDOWS, WINDOW_PX = 200, 4, 1600


def timed(work: Callable[[Any], Any], items: Sequence[Any], threads: int) -> tuple[float, list[Any]]:
    start = time.perf_counter()
    outcomes = list(ordered_map(work, items, threads))
    return time.perf_counter() - start, outcomes


@click.command()
@click.argument("image_id", type=int)
@click.argument("term", type=int)
def main(image_id: int, term: int) -> None:
    """IMAGE is the id of a slide of at least 4,000 px a side in a project for trials, and TERM one of its terms."""
    with closing(Connection(manager_credentials())) as connection:
        annotations = ImageAnnotations(connection, connection.get(f"imageinstance/{image_id}.json"))
        shapes = [(shapely.Point(10 + 10 * index, 10).buffer(4, 4), term) for index in range(NUCLEI)]
        for size, threads in ((10, 1), (25, 1), (25, 4), (50, 1), (100, 1), (200, 1)):
            chunks = [shapes[start : start + size] for start in range(0, NUCLEI, size)]
            adding_s, added = timed(annotations.add, chunks, threads)
            deleting_s, _ = timed(
                connection.delete, [f"annotation/{annotation_id}.json" for ids in added for annotation_id in ids], 1
            )
            click.echo(
                f"{size:3} a request, {threads} at once: {NUCLEI / adding_s:3.0f} added a second, "
                f"{NUCLEI / deleting_s:3.0f} deleted"
            )
        for row, (suffix, threads) in enumerate((("png", 1), ("png", 4), ("jpg", 1))):
            paths = [
                f"imageinstance/{image_id}/window-{600 * column}-{600 * row}-{WINDOW_PX}-{WINDOW_PX}.{suffix}"
                for column in range(WINDOWS)
            ]
            wall_s, _ = timed(partial(connection.download, decode=bytes), paths, threads)
            click.echo(f"{suffix}, {threads} at once: {WINDOWS * WINDOW_PX**2 / wall_s / 1e6:.1f} megapixels a second")


if __name__ == "__main__":
    main()
