"""The `train` command."""

from contextlib import closing
from typing import Any

import click

from . import options
from .console import console
from .given import connect, effort, is_on_server, local_images, project_inputs

_FILES = [options.FILES, options.MANIFEST, options.ANNOTATIONS]
_SERVER = [*options.CONNECTION, *options.IN_PROJECT, options.USERS]


@click.command(params=[*options.TRAIN, *options.ANALYSIS, options.LABELS, *_FILES, *_SERVER])
def train(**given: Any) -> None:
    """Learn from labels and scores on IMAGE files or in a Cytomine --project, and compare with the model in use."""
    with console() as progress:
        if is_on_server(_FILES, _SERVER):
            from ..workflows.train_project import train_project

            with closing(connect(given)) as connection:
                users, labels = given["users"] or (), dict(given["labels"] or ())
                train_project(
                    connection,
                    project_inputs(given),
                    users,
                    labels,
                    effort(given),
                    given["out"],
                    progress,
                    given["method"],
                )
        else:
            from ..learning.model import load_model
            from ..workflows.train_files import train_files

            if not given["annotations"] and not given["manifest"]:
                raise click.MissingParameter(param=options.ANNOTATIONS)
            train_files(
                local_images(given), load_model(given["model"]), effort(given), given["out"], progress, given["method"]
            )
