"""The `job` command, which the legacy web UI launches."""

from typing import Any

import click

from . import options
from .predict import predict
from .train import train


@click.command(params=[*options.FORM], hidden=True)
def job(**given: Any) -> None:
    """What descriptor.json launches. Its one form serves both commands, so the other's fields are ignored."""
    command = train if given["train"] else predict
    names = {option.name for option in command.params}
    click.get_current_context().invoke(command, **{name: value for name, value in given.items() if name in names})
