"""The `task` command, which the App Engine launches."""

import os
from pathlib import Path
from typing import Any

import click

from . import options
from .params import console, criteria, parallelism

INPUTS, OUTPUTS = Path("/inputs"), Path("/outputs")
REPORT_VARIABLE = "CELLULARITY_TASK_REPORT"  # set in a bundle whose descriptor lists the report

IMAGE = options.Option(
    "--image",
    "A whole slide, or an annotation of at most 10,000 pixels a side.",
    options.FormField("Image", "image"),
    type=click.Path(exists=True, path_type=Path),
    required=True,
)
MODEL = options.Option(
    "--model",
    "A model file, in place of the task's own.",
    options.FormField("Model", "file"),
    type=options.FILE,
    default=lambda: os.environ.get("CELLULARITY_MODEL"),  # a bundle's own; as `envvar`, it would override the input
)
FORM = [
    IMAGE,
    options.Option(
        "--region",
        "The annotation to analyse. By default all tissue. If Image is an annotation, choose the same one here.",
        options.FormField("Region", "geometry"),
        type=options.FILE,
    ),
    options.Option(
        "--pixel-size",
        "The resolution in the image's details, which Cytomine does not pass on. Needed for an annotation. "
        "Left empty, it is read from the slide's file.",
        options.FormField("Pixel size (µm)", "Number"),
        type=float,
    ),
    options.Option(
        "--whole-png",
        "Tick this only if Image is no annotation, and its file is a PNG. Annotations arrive as PNG too.",
        options.FormField("The image is a whole PNG file", "Boolean"),
        type=bool,
        default=False,
    ),
    *options.CRITERIA,
    options.MAX_ANNOTATIONS,
]


def _take_inputs(context: click.Context, _: click.Parameter, folder: Path) -> None:
    """Each file stands for the option of its name. An empty field of the form arrives as the word null."""
    context.default_map = {}
    for option in (*FORM, MODEL):
        path = folder / str(option.name)
        is_short = path.is_file() and path.stat().st_size < 8
        if not path.exists() or (is_short and path.read_bytes().strip() in (b"", b"null")):
            continue
        is_path = isinstance(option.type, click.Path)
        context.default_map[str(option.name)] = path if is_path else path.read_text("utf-8").strip()


@click.command(params=[*FORM, MODEL, *options.PARALLELISM], hidden=True)
@click.option("--inputs", type=Path, default=INPUTS, is_eager=True, expose_value=False, callback=_take_inputs)
@click.option("--outputs", type=Path, default=OUTPUTS)
@click.option("--report", is_flag=True, envvar=REPORT_VARIABLE, help="Also write the report, as report_html.")
def task(**params: Any) -> None:
    """What app-engine/descriptor.yml describes: one image, from files in --inputs to files in --outputs."""
    from ..commands.predict import predict
    from ..commands.source_sink import Sink
    from ..commands.task import TaskSource
    from ..model import load_model

    image = params["image"], params["region"], params["pixel_size"], params["whole_png"]
    model = load_model(params["model"])
    outputs = params["max_annotations"], params["outputs"], params["report"]
    source = TaskSource(*image, *outputs, model, parallelism(params))
    with console() as progress:
        predict(source, Sink(None, progress), criteria(params))
