"""The `predict` command."""

from contextlib import closing
from typing import Any

import click

from . import options
from .console import console
from .given import connect, criteria, effort, is_on_server, local_images, project_inputs

_SCHEDULER = options.Option("--scheduler", "Spread the images over this Dask cluster.", metavar="ADDRESS")
_FILES = [options.FILES, options.MANIFEST, options.REGIONS, options.LABELS]
_SERVER = [*options.CONNECTION, *options.IN_PROJECT, options.MAX_ANNOTATIONS]


@click.command(params=[*options.PREDICT, *options.CRITERIA, *options.ANALYSIS, _SCHEDULER, *_FILES, *_SERVER])
def predict(**given: Any) -> None:
    """Find and classify nuclei, and measure purity and cellularity, in IMAGE files or in a Cytomine --project."""
    if given["geojson"] and not given["out"]:
        raise click.UsageError("--geojson needs --out.")
    with console() as progress:
        if is_on_server(_FILES, _SERVER):
            from ..workflows.predict_project import predict_project

            with closing(connect(given)) as connection:
                cap, out = given["max_annotations"], given["out"]
                predict_project(
                    connection,
                    project_inputs(given),
                    cap,
                    effort(given),
                    out,
                    given["geojson"],
                    progress,
                    criteria(given),
                )
        else:
            from ..learning.model import load_model
            from ..workflows.predict_files import predict_files

            model = load_model(given["model"])
            predict_files(
                local_images(given), model, effort(given), given["out"], given["geojson"], progress, criteria(given)
            )
