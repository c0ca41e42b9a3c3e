"""The `predict` command."""

from contextlib import closing
from typing import Any

import click
from click.core import ParameterSource

from .options import CLASS_TERMS, COMMON, FILES_ONLY, SERVER_ONLY


@click.command(params=[*COMMON, *FILES_ONLY, *SERVER_ONLY])
def predict(**given: Any) -> None:
    """Find and classify nuclei, and measure purity and cellularity, in IMAGE files or in a Cytomine --project."""
    on_server = given["project"] is not None
    _check_usage(click.get_current_context(), on_server)

    from joblib import cpu_count  # unlike os.cpu_count, it heeds a container's limit

    from ..workflows.analyse import Effort
    from .console import console

    effort = Effort(given["workers"] or cpu_count(), given["tile_size"])
    with console() as progress:
        if on_server:
            from ..server.connection import Connection, Credentials
            from ..workflows.predict_project import ProjectInputs, predict_project

            terms = {"roi": given["region_terms"] or (), "exclude": given["exclude_terms"] or ()}
            terms |= {name: [given[key]] for key, name in CLASS_TERMS.items() if given[key] is not None}
            model = given["model"] or given["model_id"]
            project = ProjectInputs(
                given["project"], given["max_annotations"], given["images"] or (), terms, given["mpp"], model
            )
            credentials = Credentials(given["host"], given["public_key"], given["private_key"])
            with closing(Connection(credentials)) as connection:
                predict_project(connection, project, effort, given["out"], given["geojson"], progress)
        else:
            from ..learning.model import load_model
            from ..workflows.predict_files import FileInputs, predict_files

            files = FileInputs(given["files"], given["mpp"], given["manifest"], given["regions"], dict(given["labels"]))
            predict_files(files, load_model(given["model"]), effort, given["out"], given["geojson"], progress)


def _check_usage(context: click.Context, on_server: bool) -> None:
    """An option that would have no effect is refused: whoever gave it expects another result."""
    given = context.params
    for option in FILES_ONLY if on_server else SERVER_ONLY:
        if (
            context.get_parameter_source(str(option.name)) is ParameterSource.COMMANDLINE
            and given[str(option.name)] != ()
        ):
            hint = option.get_error_hint(context)
            raise click.UsageError(f"{hint} {'cannot be used with' if on_server else 'needs'} --project.")
    if not on_server and not given["files"]:
        raise click.UsageError("Name at least one IMAGE, or a Cytomine --project.")
    for option in context.command.params:
        if option.name in (("host", "public_key", "private_key") if on_server else ("out",)) and not given[option.name]:
            raise click.MissingParameter(ctx=context, param=option)
    if given["model"] and given["model_id"] is not None:
        raise click.UsageError("Give --model or --model-id, not both.")
    if given["geojson"] and not given["out"]:
        raise click.UsageError("--geojson needs --out.")
