"""Times the `review` command's answers to what its page asks, without a browser."""

import re
import statistics
import subprocess
import sys
import time
from itertools import product

import click
import requests

ANSWERS = 20
TILES_AROUND = (-1, 0, 1)


def time_review(title: str, *arguments: object) -> None:
    """`arguments` name a results folder or a project. Its first image gets some answers, which stay."""
    command = [sys.executable, "-m", "cytomine_cellularity", "review", *map(str, arguments), "--no-browser"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process, requests.Session() as session:
        try:
            if not (address := re.search(r"http\S+", process.stdout.readline() if process.stdout else "")):
                raise click.ClickException("review printed no address.")
            session.hooks["response"] = [lambda reply, **_: reply.raise_for_status()]
            image = f"{address[0]}images/{session.get(address[0] + 'worklist').json()[0]['id']}"
            listed = time.perf_counter()
            slide, state = session.get(f"{image}/slide").json(), session.get(f"{image}/review").json()
            session.get(f"{image}/overview.jpg")
            opened, waits_s, side_px = time.perf_counter(), [], slide["tile_px"]
            for xy in state["sample"][:ANSWERS]:
                before = time.perf_counter()
                near = (
                    {int(min(max(at + step * side_px, 0), size - 1) // side_px) for step in TILES_AROUND}
                    for at, size in zip(xy, slide["size_px"], strict=True)
                )
                for column, row in product(*near):
                    session.get(f"{image}/tiles/0/{column}/{row}.jpg")
                session.post(f"{image}/answer", json={"area": "", "xy": xy, "label": "benign"})
                waits_s.append(time.perf_counter() - before)
        finally:
            process.terminate()
    click.echo(
        f"{title:44}{listed - started:6.1f} s to the worklist, {opened - listed:.2f} s to open, "
        f"{statistics.median(waits_s):.2f} s an answer with its tiles"
    )
