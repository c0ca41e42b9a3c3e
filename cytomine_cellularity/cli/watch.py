"""The `watch` command."""

import threading
from contextlib import closing
from typing import Any

import click

from . import options
from .console import console
from .given import connect, criteria, effort

_EVERY = options.Option(
    "--every",
    "Seconds between looks at the project.",
    type=click.FloatRange(0.05, 3600),
    default=10.0,
    show_default=True,
    metavar="SECONDS",
)


@click.command(params=[*options.CONNECTION, _EVERY, *options.CRITERIA, options.MAX_ANNOTATIONS, *options.EFFORT])
def watch(**given: Any) -> None:
    """Keep running, and predict, train or report when someone asks for it in Cytomine's web UI.

    To ask, add the property cellularity_run to the project or an image, with one of those words as its value.
    """
    from ..workflows.watch import Watcher
    from ..workflows.watch_commands import project_commands

    with console() as progress, closing(connect(given)) as connection:
        commands = project_commands(
            connection, given["project"], given["max_annotations"], effort(given), criteria(given)
        )
        Watcher(connection, given["project"], commands, given["every"], progress).watch(threading.Event())
