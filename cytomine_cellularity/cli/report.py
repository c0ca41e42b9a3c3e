"""The `report` command."""

from contextlib import closing
from pathlib import Path
from typing import Any

import click

from . import options
from .console import console
from .given import connect, project_inputs

_FOLDER = click.Argument(
    ["folder"], metavar="[DIR]", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
_MANIFEST = options.Option(
    "--manifest",
    "A table of cases, nodes, beds and scores, in place of the one that predict was given.",
    type=options.MANIFEST.type,
)
_OUT = options.Option(
    "--out", "With --project, a folder for a copy of the report.", type=click.Path(file_okay=False, path_type=Path)
)
# As for `predict`: a result is out of date if that, given these, would not come to it.
_CURRENT = [option for option in options.ANALYSIS if option.name in ("mpp", "model")]
_SERVER = [_OUT, *options.CONNECTION, *options.IN_PROJECT, *_CURRENT]


@click.command(params=[_FOLDER, _MANIFEST, *_SERVER])
def report(**given: Any) -> None:
    """Make one page of the results that predict left in DIR or in a Cytomine --project. No slide is read."""
    if (given["folder"] is None) == (given["project"] is None):
        raise click.UsageError("Name either the DIR that predict wrote, or a Cytomine --project.")
    context = click.get_current_context()
    for option in _SERVER if given["folder"] else [_MANIFEST]:
        if context.get_parameter_source(str(option.name)) is click.core.ParameterSource.COMMANDLINE:
            fault = "needs" if given["folder"] else "cannot be used with"
            raise click.UsageError(f"{option.get_error_hint(context)} {fault} --project.")
    if sum(given[name] is not None for name in ("model", "model_id", "model_number")) > 1:
        raise click.UsageError("Give only one of --model, --model-id and --model-number.")
    if given["folder"]:
        from ..workflows.report_files import report_files

        outcome = report_files(given["folder"], given["manifest"])
    else:
        from ..workflows.report_project import report_project

        with console() as progress, closing(connect(given)) as connection:
            outcome = report_project(connection, project_inputs(given), given["out"], progress)
    click.echo(outcome)
