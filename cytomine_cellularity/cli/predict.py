"""The `predict` command."""

from contextlib import closing
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from .options import FormField, form_option, id_list, region_label

_PROJECT = "/api/project/$currentProject$"
_TERMS = f"{_PROJECT}/term.json"
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_CLASS_TERMS = ("malignant", "benign", "lymphocyte", "stromal")
_FILES_ONLY = ("files", "regions", "labels", "manifest")
_SERVER_ONLY = (
    "images",
    "model_id",
    "max_annotations",
    "region_terms",
    "exclude_terms",
    *(f"{c}_term" for c in _CLASS_TERMS),
)


def _class_term(name: str) -> Any:
    form = FormField(f"Term for {name} nuclei", "Domain", _TERMS)
    return form_option(
        f"--{name}-term",
        type=int,
        metavar="ID",
        form=form,
        help=f"The term for {name} nuclei. By default it is found by name, or created.",
    )


@click.command()
@click.argument("files", metavar="[IMAGE]...", nargs=-1, type=click.Path(path_type=Path, readable=False))
@click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path), help="Folder for the results. Optional with --project."
)
@click.option("--mpp", type=float, help="Pixel size in µm, in place of what the images state.")
@click.option("--manifest", type=_FILE, help="CSV with the columns image and mpp.")
@click.option(
    "--regions",
    type=click.Path(exists=True, path_type=Path),
    help="GeoJSON of the regions to analyse or exclude, or a folder of such files named after the images.",
)
@click.option(
    "--label",
    "labels",
    type=region_label,
    multiple=True,
    metavar="NAME=KIND",
    help="What a class in --regions means: roi or exclude.",
)
@click.option("--model", type=_FILE, help="A model file, in place of the shipped model.")
@click.option("--geojson", is_flag=True, help="Also write the nuclei as GeoJSON for QuPath.")
@click.option("--workers", type=click.IntRange(1), help="Cores to use. By default all that are allowed.")
@click.option(
    "--tile-size",
    type=click.IntRange(32, 4096),
    default=1024,
    show_default=True,
    help="Side of a tile, in pixels at the model's scale.",
)
@form_option(
    "--host",
    "--cytomine_host",
    envvar="CYTOMINE_HOST",
    show_envvar=True,
    form=FormField("Host", "String", server_id="cytomine_host"),
    help="The Cytomine server. Without a scheme, https.",
)
@form_option(
    "--public-key",
    "--cytomine_public_key",
    envvar="CYTOMINE_PUBLIC_KEY",
    show_envvar=True,
    form=FormField("Public key", "String", server_id="cytomine_public_key"),
    help="From your account page.",
)
@form_option(
    "--private-key",
    "--cytomine_private_key",
    envvar="CYTOMINE_PRIVATE_KEY",
    show_envvar=True,
    form=FormField("Private key", "String", server_id="cytomine_private_key"),
    help="Better given in the environment, which other users cannot see.",
)
@form_option(
    "--project",
    "--cytomine_id_project",
    type=int,
    metavar="ID",
    form=FormField("Project", "Number", server_id="cytomine_id_project"),
    help="Analyse this Cytomine project, in place of files.",
)
@form_option(
    "--cytomine_id_software",
    hidden=True,
    expose_value=False,
    form=FormField("Software", "Number", server_id="cytomine_id_software"),
    help="Passed to every Cytomine app.",
)
@form_option(
    "--images",
    type=id_list,
    metavar="IDS",
    form=FormField("Images", "ListDomain", f"{_PROJECT}/imageinstance.json", "instanceFilename"),
    help="The images to analyse. By default all.",
)
@form_option(
    "--region-terms",
    type=id_list,
    metavar="IDS",
    form=FormField("Terms of regions to analyse", "ListDomain", _TERMS),
    help="By default those called tumour bed or ROI. In an image without regions, all tissue is analysed.",
)
@form_option(
    "--exclude-terms",
    type=id_list,
    metavar="IDS",
    form=FormField("Terms of areas to exclude", "ListDomain", _TERMS),
    help="By default the one called exclude.",
)
@_class_term("malignant")
@_class_term("benign")
@_class_term("lymphocyte")
@_class_term("stromal")
@form_option(
    "--model-id",
    type=int,
    metavar="ID",
    form=FormField(
        "Model", "Domain", "/api/domain/be.cytomine.project.Project/$currentProject$/attachedfile.json", "filename"
    ),
    help="A model file attached to the project, in place of the shipped model.",
)
@form_option(
    "--max-annotations",
    type=click.IntRange(0),
    default=5000,
    show_default=True,
    form=FormField("Most nuclei to draw on an image", "Number"),
    help="Above this, whole fields spread over the regions are drawn. Scores always count every nucleus.",
)
@click.pass_context
def predict(context: click.Context, /, **given: Any) -> None:
    """Find and classify nuclei, and measure purity and cellularity, in IMAGE files or in a Cytomine --project."""
    on_server = given["project"] is not None
    _check_usage(context, on_server)

    from joblib import cpu_count  # unlike os.cpu_count, it heeds a container's limit

    from ..workflows.analyse import Effort
    from .console import console

    effort = Effort(given["workers"] or cpu_count(), given["tile_size"])
    with console() as progress:
        if on_server:
            from ..server.connection import Connection, Credentials
            from ..workflows.predict_project import ProjectInputs, predict_project

            terms = {name: [given[f"{name}_term"]] for name in _CLASS_TERMS if given[f"{name}_term"] is not None}
            terms |= {"roi": given["region_terms"] or (), "exclude": given["exclude_terms"] or ()}
            model = given["model"] or given["model_id"]
            project = ProjectInputs(
                given["project"], given["max_annotations"], given["images"] or (), terms, given["mpp"], model
            )
            with closing(
                Connection(Credentials(given["host"], given["public_key"], given["private_key"]))
            ) as connection:
                predict_project(connection, project, effort, given["out"], given["geojson"], progress)
        else:
            from ..learning.model import load_model
            from ..workflows.predict_files import FileInputs, predict_files

            files = FileInputs(given["files"], given["mpp"], given["manifest"], given["regions"], dict(given["labels"]))
            predict_files(files, load_model(given["model"]), effort, given["out"], given["geojson"], progress)


def _check_usage(context: click.Context, on_server: bool) -> None:
    """An option that would have no effect is refused: whoever gave it expects another result."""
    given, options = context.params, {option.name: option for option in context.command.params}
    for name in _FILES_ONLY if on_server else _SERVER_ONLY:
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE and given[name] != ():
            hint = options[name].get_error_hint(context)
            raise click.UsageError(f"{hint} {'cannot be used with' if on_server else 'needs'} --project.")
    if not on_server and not given["files"]:
        raise click.UsageError("Name at least one IMAGE, or a Cytomine --project.")
    for name in ("host", "public_key", "private_key") if on_server else ("out",):
        if not given[name]:
            raise click.MissingParameter(ctx=context, param=options[name])
    if given["model"] and given["model_id"] is not None:
        raise click.UsageError("Give --model or --model-id, not both.")
    if given["geojson"] and not given["out"]:
        raise click.UsageError("--geojson needs --out.")
