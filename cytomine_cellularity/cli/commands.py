"""The commands that work on local files or on a Cytomine project."""

from contextlib import closing
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from . import options
from .console import console

if TYPE_CHECKING:
    from ..server.connection import Connection
    from ..workflows.local_images import LocalImages
    from ..workflows.project import ProjectInputs
    from ..workflows.scan import Effort

Given = dict[str, Any]

_PREDICT_FILES = [options.FILES, options.MANIFEST, options.REGIONS, options.LABELS]
_PREDICT_SERVER = [*options.CONNECTION, *options.IN_PROJECT, options.MAX_ANNOTATIONS]
_TRAIN_FILES = [options.FILES, options.MANIFEST, options.ANNOTATIONS]
_TRAIN_SERVER = [*options.CONNECTION, *options.IN_PROJECT, options.USERS]


@click.command(params=[*options.PREDICT, *options.ANALYSIS, *_PREDICT_FILES, *_PREDICT_SERVER])
def predict(**given: Any) -> None:
    """Find and classify nuclei, and measure purity and cellularity, in IMAGE files or in a Cytomine --project."""
    if given["geojson"] and not given["out"]:
        raise click.UsageError("--geojson needs --out.")
    with console() as progress:
        if _is_on_server(_PREDICT_FILES, _PREDICT_SERVER):
            from ..workflows.predict_project import predict_project

            with closing(_connect(given)) as connection:
                cap, out = given["max_annotations"], given["out"]
                predict_project(connection, _project(given), cap, _effort(given), out, given["geojson"], progress)
        else:
            from ..learning.model import load_model
            from ..workflows.predict_files import predict_files

            model = load_model(given["model"])
            predict_files(_images(given), model, _effort(given), given["out"], given["geojson"], progress)


@click.command(params=[*options.TRAIN, *options.ANALYSIS, options.LABELS, *_TRAIN_FILES, *_TRAIN_SERVER])
def train(**given: Any) -> None:
    """Learn from labels and scores on IMAGE files or in a Cytomine --project, and compare with the model in use."""
    with console() as progress:
        if _is_on_server(_TRAIN_FILES, _TRAIN_SERVER):
            from ..workflows.train_project import train_project

            with closing(_connect(given)) as connection:
                users, labels = given["users"] or (), dict(given["labels"] or ())
                train_project(connection, _project(given), users, labels, _effort(given), given["out"], progress)
        else:
            from ..learning.model import load_model
            from ..workflows.train_files import train_files

            if not given["annotations"] and not given["manifest"]:
                raise click.MissingParameter(param=options.ANNOTATIONS)
            train_files(_images(given), load_model(given["model"]), _effort(given), given["out"], progress)


@click.command(params=[*options.MODELS, *options.CONNECTION])
def models(**given: Any) -> None:
    """List a project's models, change its default (marked *), or move a model between projects."""
    from ..workflows.models import manage_models

    with closing(_connect(given)) as connection:
        click.echo(
            "\n".join(manage_models(connection, given["project"], given["add"], given["default"], given["export"]))
        )


@click.command(params=[*options.FORM], hidden=True)
def job(**given: Any) -> None:
    """What descriptor.json launches. Its one form serves both commands, so the other's fields are ignored."""
    command = train if given["train"] else predict
    names = {option.name for option in command.params}
    click.get_current_context().invoke(command, **{name: value for name, value in given.items() if name in names})


def _is_on_server(files_only: list[click.Parameter], server_only: list[options.Option]) -> bool:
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


def _connect(given: Given) -> "Connection":
    from ..server.connection import Connection, Credentials

    _require(("host", "public_key", "private_key", "project"))
    return Connection(Credentials(given["host"], given["public_key"], given["private_key"]))


def _project(given: Given) -> "ProjectInputs":
    from ..workflows.project import ProjectInputs

    terms = {"roi": given["region_terms"] or (), "exclude": given["exclude_terms"] or ()}
    terms |= {name: [given[key]] for key, name in options.CLASS_TERMS.items() if given[key] is not None}
    model = given["model"], given["model_id"], given["model_number"]
    return ProjectInputs(given["project"], given["images"] or (), terms, given["mpp"], *model)


def _images(given: Given) -> "LocalImages":
    from ..workflows.local_images import LocalImages

    return LocalImages(
        given["files"], given["mpp"], given["manifest"], given["annotations"], dict(given["labels"] or ())
    )


def _effort(given: Given) -> "Effort":
    from joblib import cpu_count  # unlike os.cpu_count, it heeds a container's limit

    from ..workflows.scan import Effort

    return Effort(given["workers"] or cpu_count(), given["tile_size"])
