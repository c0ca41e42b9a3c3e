"""python -m cytomine_cellularity.pretraining DATA...: trains both networks and writes the model file."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import click
import cv2
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from threadpoolctl import threadpool_limits

from .. import __version__
from ..model import SHIPPED
from . import nucleus_crops, tissue_network
from .assemble import bare_model, with_reference
from .datasets import DIAGNOSIS_SETS, NUCLEUS_SETS, SLIDES, read_set
from .export import export_tissue_network
from .fields import SET_ASIDE_HOSPITALS, SET_ASIDE_PATIENTS, Field
from .fit import Batches, Recipe, fit, load_fields, save_fields
from .nucleus_losses import nucleus_losses
from .nucleus_network import NucleusNetwork
from .tissue_network import TissueNetwork
from .validation import validated

_SETS = (*NUCLEUS_SETS, *DIAGNOSIS_SETS, SLIDES)
_RECIPES = {
    "nuclei": Recipe(steps=14000, seed=0, fields=8, rate=6e-3),
    "nuclei-plain": Recipe(steps=6000, seed=1, fields=8, rate=3e-3),
    "nuclei-all-patients": Recipe(steps=2000, seed=2, fields=8, rate=1.5e-3),
    "tissue": Recipe(steps=2500, seed=0, fields=32, rate=1e-3, muon=False),
}
_WINDOWS_FOR_EXPORT = 1024


@click.command(context_settings={"show_default": True})
@click.argument("data", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), default=SHIPPED, show_default="the shipped model"
)
@click.option("--checkpoints", type=click.Path(file_okay=False, path_type=Path), default="build/pretraining")
@click.option("--steps", type=click.IntRange(1), help="For each stage, in place of its own number.")
@click.option("--threads", type=click.IntRange(1), default=1, help="Another number rounds differently.")
def main(data: tuple[Path, ...], out: Path, checkpoints: Path, steps: int | None, threads: int) -> None:
    """Train on the `train` rows of the sets in the DATA folders. A run continues from its checkpoints."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger(__package__).setLevel(logging.INFO)
    cv2.setNumThreads(0)
    threadpool_limits(threads)
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    checkpoints.mkdir(parents=True, exist_ok=True)
    recipes = {stage: replace(recipe, steps=steps or recipe.steps) for stage, recipe in _RECIPES.items()}

    fields = [field for name in _SETS for field in _fields_of(name, data, checkpoints)]
    others = [field for field in fields if not field.set_aside]
    torch.manual_seed(recipes["nuclei"].seed)
    network = NucleusNetwork()

    def train_nuclei(stage: str, taught: Sequence[Field], plain_views: int) -> None:
        draw = partial(nucleus_crops.draw_crops, plain_views=plain_views)
        fit(
            network,
            Batches(taught, nucleus_crops.SHARES, draw, recipes[stage]),
            nucleus_losses,
            checkpoints / f"{stage}.pt",
        )

    train_nuclei("nuclei", others, plain_views=0)
    train_nuclei("nuclei-plain", others, plain_views=1)
    tissue = _train_tissue(others, recipes["tissue"], checkpoints / "tissue.pt")
    set_aside = [field for field in fields if field.set_aside and field.dataset in NUCLEUS_SETS]
    checked = validated(bare_model(network, tissue, others), set_aside)

    # Validation is done, so the last stage may learn from the set-aside patients and their four hospitals too.
    train_nuclei("nuclei-all-patients", fields, plain_views=1)
    bare = bare_model(network, tissue, fields)
    origin = {"version": __version__, "datasets": list(_SETS), "start": tissue_network.IMAGENET_WEIGHTS}
    origin |= {"set_aside": sorted(SET_ASIDE_HOSPITALS) + sorted(SET_ASIDE_PATIENTS)}
    model = replace(
        checked,
        method=replace(bare.method, threshold=checked.method.threshold),
        classifier=bare.classifier,
        origin=origin | {stage: asdict(recipe) for stage, recipe in recipes.items()},
    )
    model = with_reference(model, fields)
    out.write_bytes(model.to_bytes())
    summary = {"model": model.name, "threshold": model.method.threshold, "patient_error": model.patient_error}
    click.echo(json.dumps(summary | model.calibration | model.validation, indent=1))


def _fields_of(name: str, data: Sequence[Path], checkpoints: Path) -> list[Field]:
    """The labelled fields of one set. They are read once, and kept among the checkpoints."""
    if not (kept := checkpoints / f"{name}.pt").exists():
        if not (folders := [folder / name for folder in data if (folder / name / "images.csv").exists()]):
            raise click.ClickException(f"None of the DATA folders holds {name}/images.csv.")
        save_fields(read_set(folders[0]), kept)
    return load_fields(kept)


def _train_tissue(fields: Sequence[Field], recipe: Recipe, checkpoint: Path) -> bytes:
    """Train the tissue network from ImageNet's weights, and return it as ONNX."""
    torch.manual_seed(recipe.seed)
    network, fields = TissueNetwork(), list(map(tissue_network.with_ducts_apart, fields))
    network.load_state_dict(
        load_file(hf_hub_download(tissue_network.IMAGENET_WEIGHTS, "model.safetensors")), strict=False
    )
    batches = Batches(fields, tissue_network.SHARES, tissue_network.draw_windows, recipe)
    network = fit(network, batches, tissue_network.tissue_losses, checkpoint)
    examples = replace(batches, recipe=replace(recipe, fields=_WINDOWS_FOR_EXPORT))[0]
    return bytes(export_tissue_network(network, examples["rgb"].numpy()))


if __name__ == "__main__":
    main()
