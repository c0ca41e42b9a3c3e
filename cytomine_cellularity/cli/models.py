"""The `models` command."""

from contextlib import closing
from typing import Any

import click

from . import options
from .given import connect


@click.command(params=[*options.MODELS, *options.CONNECTION])
def models(**given: Any) -> None:
    """List a project's models, change its default (marked *), or move a model between projects."""
    from ..workflows.models import manage_models

    with closing(connect(given)) as connection:
        click.echo(
            "\n".join(manage_models(connection, given["project"], given["add"], given["default"], given["export"]))
        )
