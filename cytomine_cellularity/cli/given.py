"""From the options that a command was given to what its workflow needs."""

from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from . import options

if TYPE_CHECKING:
    from ..scores.verdict import Criteria
    from ..server.connection import Connection
    from ..workflows.local_images import LocalImages
    from ..workflows.project import ProjectInputs
    from ..workflows.scan import Effort

Given = dict[str, Any]


def is_on_server(files_only: list[click.Parameter], server_only: list[options.Option]) -> bool:
    """Also refuses an option that would have no effect: whoever gave it expects another result."""
    context = click.get_current_context()
    given, on_server = context.params, context.params["project"] is not None
    for option in files_only if on_server else server_only:
        if (
            context.get_parameter_source(str(option.name)) is ParameterSource.COMMANDLINE
            and given[str(option.name)] != ()
        ):
            hint = option.get_error_hint(context)
            raise click.UsageError(f"{hint} {'cannot be used with' if on_server else 'needs'} --project.")
    if not on_server and not given["files"]:
        raise click.UsageError("Name at least one IMAGE, or a Cytomine --project.")
    if sum(given[name] is not None for name in ("model", "model_id", "model_number")) > 1:
        raise click.UsageError("Give only one of --model, --model-id and --model-number.")
    _require(() if on_server else ("out",))
    return on_server


def _require(names: tuple[str, ...]) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in names and not context.params[option.name]:
            raise click.MissingParameter(ctx=context, param=option)


def connect(given: Given) -> "Connection":
    from ..server.connection import Connection, Credentials

    _require(("host", "public_key", "private_key", "project"))
    return Connection(Credentials(given["host"], given["public_key"], given["private_key"]))


def project_inputs(given: Given) -> "ProjectInputs":
    from ..workflows.project import ProjectInputs

    terms = {"roi": given["region_terms"] or (), "exclude": given["exclude_terms"] or ()}
    terms |= {name: [given[key]] for key, name in options.CLASS_TERMS.items() if given[key] is not None}
    model = given["model"], given["model_id"], given["model_number"]
    return ProjectInputs(given["project"], given["images"] or (), terms, given["mpp"], *model)


def local_images(given: Given) -> "LocalImages":
    from ..workflows.local_images import LocalImages

    return LocalImages(
        given["files"], given["mpp"], given["manifest"], given["annotations"], dict(given["labels"] or ())
    )


def criteria(given: Given) -> "Criteria":
    from ..scores.verdict import Criteria

    return Criteria(given["threshold"], given["min_tumour_nuclei"], given["dissection_purity"])


def effort(given: Given) -> "Effort":
    from ..workflows.scan import Effort, allowed_cores

    # A cluster already runs an image on each of its threads.
    scheduler = given.get("scheduler")
    return Effort(given["workers"] or (1 if scheduler else allowed_cores()), given["tile_size"], scheduler=scheduler)
