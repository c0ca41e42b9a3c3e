"""python -m cytomine_cellularity.pretraining DATA: trains the network and writes the model file."""

import json
import logging
from dataclasses import asdict, replace
from pathlib import Path

import click
import cv2
import torch
from threadpoolctl import threadpool_limits

from .. import __version__
from ..learning.model import SHIPPED
from .architecture import STUDENT
from .assemble import assemble_model
from .datasets import SET_ASIDE_HOSPITALS, SET_ASIDE_PATIENTS, SET_SHARES, read_fields, read_unlabelled
from .fit import Recipe, fit_network

_TEACHERS: list[Recipe] = []
_STUDENT = Recipe(STUDENT, 18000, 0, 16, 1.0)


@click.command(context_settings={"show_default": True})
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), default=SHIPPED, show_default="the shipped model"
)
@click.option("--checkpoints", type=click.Path(file_okay=False, path_type=Path), default="build/pretraining")
@click.option("--teachers", type=click.IntRange(0, len(_TEACHERS)), default=len(_TEACHERS))
@click.option("--steps", type=click.IntRange(1), help="For every network, in place of its own number.")
@click.option("--batch", type=click.IntRange(1), help="Crops a step, likewise.")
@click.option(
    "--loaders", type=click.IntRange(0), default=0, help="Processes that prepare crops. A GPU needs about 12."
)
@click.option("--threads", type=click.IntRange(1), default=1, help="Another number rounds differently.")
def main(data: Path, out: Path, checkpoints: Path, teachers: int, loaders: int, threads: int, **changes: int) -> None:
    """Train on the `train` rows of the labelled sets in DATA. A run continues from its checkpoints."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger(__package__).setLevel(logging.INFO)
    cv2.setNumThreads(0)
    threadpool_limits(threads)
    torch.set_num_threads(threads)
    checkpoints.mkdir(parents=True, exist_ok=True)

    fields = read_fields(data)
    labelled = [field for field in fields if not field.set_aside]
    student, *recipes = (
        replace(recipe, steps=changes["steps"] or recipe.steps, batch=changes["batch"] or recipe.batch)
        for recipe in (_STUDENT, *_TEACHERS[:teachers])
    )
    ensemble = [fit_network(labelled, one, checkpoints / f"teacher-{one.seed}.pt", (), loaders) for one in recipes]
    lessons = labelled + (read_unlabelled(data) if ensemble else [])
    network = fit_network(lessons, student, checkpoints / "student.pt", ensemble, loaders)
    origin = asdict(student) | {
        "teachers": list(map(asdict, recipes)),
        "version": __version__,
        "datasets": list(SET_SHARES),
        "set_aside": sorted(SET_ASIDE_HOSPITALS) + sorted(SET_ASIDE_PATIENTS),
    }
    model = assemble_model(network.cpu(), fields, origin)
    out.write_bytes(model.to_bytes())
    summary = {"model": model.name, "threshold": model.method.threshold, "patient_error": model.patient_error}
    click.echo(json.dumps(summary | model.calibration | model.validation, indent=1))


if __name__ == "__main__":
    main()
