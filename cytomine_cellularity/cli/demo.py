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
    """Run the real job on a small H&E picture, against a stand-in Cytomine on this machine."""
    from ..demo.run import run_demo
    from .console import console

    with console():
        properties, overlay = run_demo(out)
    click.echo("\nProperties of the image on the server:")
    for key, value in properties.items():
        click.echo(f"  {key:22}{value}")
    click.echo(f"\nIts nuclei annotations, drawn over the picture: {overlay}")
    if sys.stdout.isatty():
        click.launch(str(overlay))
