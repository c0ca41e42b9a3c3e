"""The `evaluate` command."""

from contextlib import closing
from pathlib import Path
from typing import Any

import click

from . import options
from .console import console
from .given import connect, effort, is_on_server, local_images, project_inputs

_OWN = [
    options.Option(
        "--out",
        "Folder for the page, the figures and the pairs. Optional with --project.",
        type=click.Path(file_okay=False, path_type=Path),
    ),
    options.Option(
        "--complete",
        "Every nucleus is labelled: in an image's checked regions, else in its regions, else all over it.",
        is_flag=True,
    ),
]
_SCORES = options.Option(
    "--scores",
    "A table with image and columns like score.cellularity.anna, or with BreastPathQ's slide, rid and y.",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
)
_REGIONS = options.Option("--regions", "The regions that were scored, as for predict.", type=options.REGIONS.type)
_USERS = options.Option(
    "--users",
    "Whose labels to compare with, besides the review layer. By default everyone's.",
    type=options.USERS.type,
    metavar="IDS",
)
_FILES = [options.FILES, options.MANIFEST, options.ANNOTATIONS, _SCORES, _REGIONS]
_SERVER = [*options.CONNECTION, *options.IN_PROJECT, _USERS]


@click.command(params=[*_OWN, *options.ANALYSIS, options.LABELS, *_FILES, *_SERVER])
def evaluate(**given: Any) -> None:
    """Compare a model with people's labels and scores, on IMAGE files or in a Cytomine --project."""
    labels, complete, out = dict(given["labels"] or ()), given["complete"], given["out"]
    with console() as progress:
        if is_on_server(_FILES, _SERVER):
            from ..workflows.evaluate_project import evaluate_project

            with closing(connect(given)) as connection:
                inputs, users = project_inputs(given), given["users"] or ()
                evaluate_project(connection, inputs, users, labels, complete, effort(given), out, progress)
        else:
            from ..learning.model import load_model
            from ..slides.annotation_files import AnnotationFiles
            from ..workflows.evaluate_files import evaluate_files

            if not any(given[name] for name in ("annotations", "scores", "manifest", "regions")):
                raise click.UsageError("Give labelled nuclei with --annotations, or pathologists' --scores.")
            if given["regions"] and given["annotations"] and given["regions"].samefile(given["annotations"]):
                raise click.UsageError("Give that file as --regions or as --annotations: both would count it twice.")
            images, model = local_images(given), load_model(given["model"])
            regions = given["regions"] and AnnotationFiles(given["regions"], images.paths, labels)
            evaluate_files(images, given["scores"], regions, complete, model, effort(given), out, progress)
