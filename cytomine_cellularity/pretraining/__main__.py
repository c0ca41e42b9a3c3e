"""python -m cytomine_cellularity.pretraining DATA: trains the network and writes the model file."""

import json
import logging
from dataclasses import asdict
from pathlib import Path

import click
import cv2
import torch
from threadpoolctl import threadpool_limits

from .. import __version__
from ..learning.classifier import Classifier
from ..learning.model import SHIPPED
from .assemble import assemble_model
from .datasets import SET_ASIDE_HOSPITALS, SET_ASIDE_PATIENTS, SET_SHARES, read_fields
from .export import export_graphs
from .fit import Recipe, fit_network


@click.command(context_settings={"show_default": True})
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), default=SHIPPED, show_default="the shipped model"
)
@click.option("--checkpoint", type=click.Path(dir_okay=False, path_type=Path), default="build/pretraining.pt")
@click.option("--steps", type=click.IntRange(1), default=16000)
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--threads", type=click.IntRange(1), default=1, help="Another number rounds differently.")
def main(data: Path, out: Path, checkpoint: Path, steps: int, seed: int, threads: int) -> None:
    """Train on the `train` rows of the labelled sets in DATA. A run continues from its checkpoint."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    cv2.setNumThreads(0)
    threadpool_limits(threads)
    torch.set_num_threads(threads)
    checkpoint.parent.mkdir(parents=True, exist_ok=True)

    fields, recipe = read_fields(data), Recipe(steps, seed)
    network = fit_network([field for field in fields if not field.set_aside], recipe, checkpoint)
    head = Classifier(network.classes.weight.detach().numpy().T, network.classes.bias.detach().numpy())
    origin = asdict(recipe) | {
        "version": __version__,
        "datasets": list(SET_SHARES),
        "set_aside": sorted(SET_ASIDE_HOSPITALS) + sorted(SET_ASIDE_PATIENTS),
    }
    model = assemble_model(export_graphs(network), head, fields, origin)
    out.write_bytes(model.to_bytes())
    click.echo(json.dumps({"model": model.name, "threshold": model.method.threshold} | model.validation, indent=1))


if __name__ == "__main__":
    main()
