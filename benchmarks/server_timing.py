"""What the benchmarks of a real Cytomine share. The server is named by the variables of the live tests."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

import click
import psutil

from cytomine_cellularity.server.connection import Credentials

PROCESS_OPTION = click.option(
    "--process",
    "processes",
    multiple=True,
    metavar="NAME=PID",
    help="A part of the server that runs on this machine, whose CPU time is to be shown.",
)


def manager_credentials() -> Credentials:
    return Credentials(os.environ["CELLULARITY_TEST_HOST"], *os.environ["CELLULARITY_TEST_MANAGER"].split(":"))


def cpu_seconds(processes: Sequence[str], since: Mapping[str, float] | None = None) -> dict[str, float]:
    """By name, for each NAME=PID with its children. `since` is an earlier answer, which is taken off."""
    used = {}
    for name, pid in (entry.split("=") for entry in processes):
        used[name], parent = -since[name] if since else 0.0, psutil.Process(int(pid))
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                used[name] += sum(process.cpu_times()[:4])
    return used


def cpu_text(used: Mapping[str, float], decimals: int = 1) -> str:
    return f"CPU s: {', '.join(f'{name} {abs(seconds):.{decimals}f}' for name, seconds in used.items())}."
