"""Packs the built image and its descriptor into the zip that the App Engine takes."""

import subprocess
import tempfile
import zipfile
from pathlib import Path

import click

from cytomine_cellularity.cli.task import REPORT_VARIABLE
from cytomine_cellularity.cli.task_descriptor import as_yaml, task_descriptor
from cytomine_cellularity.errors import CellularityError
from cytomine_cellularity.model import load_model


@click.command()
@click.option("--image", default="cytomine-cellularity", show_default=True, help="The built image.")
@click.option("--engine", default="docker", show_default=True, help="Or podman.")
@click.option("--model", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="A model to build in.")
@click.option("--model-input", is_flag=True, help="Take a model file with each run, through the engine's own API.")
@click.option("--report", is_flag=True, help="Also give the report. Only the API can then fetch a run's outputs.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="build", show_default=True)
def bundle(image: str, engine: str, model: Path | None, model_input: bool, report: bool, out: Path) -> None:
    try:
        # The engine refuses a version that it already has.
        variant = [f"model-{load_model(model).digest}"] if model else []
    except CellularityError as error:
        raise click.ClickException(str(error)) from error
    descriptor = task_descriptor(
        "-".join([*variant, *["api"] * model_input, *["report"] * report]), model_input, report
    )
    namespace, version = descriptor["namespace"], descriptor["version"]
    tag, name = f"{namespace.replace('.', '/')}:{version}", f"{namespace}-{version}"

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        context, recipe = Path(scratch), f"FROM {image}\n"
        if model:
            (context / "model.npz").write_bytes(model.read_bytes())
            (context / "model.npz").chmod(0o644)
            recipe += "COPY model.npz /app/model.npz\nENV CELLULARITY_MODEL=/app/model.npz\n"
        if report:
            recipe += f"ENV {REPORT_VARIABLE}=true\n"
        (context / "Dockerfile").write_text(recipe)
        for step in (["build", "--tag", tag, scratch], ["save", "--output", str(context / "image.tar"), tag]):
            if subprocess.run([engine, *step]).returncode:
                raise click.ClickException(f"{engine} {step[0]} failed. Is the image built? Run: make image")
        with zipfile.ZipFile(context / "bundle.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("descriptor.yml", as_yaml(descriptor))  # first, so that it is checked before the push
            archive.write(context / "image.tar", f"{name}.tar")
        click.echo((context / "bundle.zip").replace(out / f"{name}.zip"))


if __name__ == "__main__":
    bundle()
