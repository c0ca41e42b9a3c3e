"""The `demo` command."""

import sys
from pathlib import Path

import click


@click.command()
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="demo-output",
    show_default=True,
    help="Folder for the pictures and tables.",
)
def demo(out: Path) -> None:
    """Predict, correct and retrain on a small H&E picture, against a stand-in Cytomine on this machine."""
    from ..demo.run import run_demo

    overlay = run_demo(out, click.echo)
    click.echo(f"The annotations before and after: {overlay}\nThe training's report: {out / 'model.npz.html'}")
    if sys.stdout.isatty():
        click.launch(str(overlay))
