"""The `job` command, which the legacy web UI launches."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import click

from ..errors import CellularityError
from . import options
from .given import Given, connect
from .predict import predict
from .report import report
from .train import train

_METHODS = ("peikari", "azimi")


@contextmanager
def _complaints_on_the_job(arguments: list[str]) -> Iterator[None]:
    """Whoever filled in the form sees no terminal, and the server ignores the exit status."""
    try:
        yield
    except click.UsageError as error:
        from ..server.job import Job

        message = error.format_message()
        for option in options.FORM:
            if option.form:
                message = message.replace(f"'{option.opts[0]}'", f'"{option.form.title}"')
        login = click.Command(None, params=[*options.CONNECTION])
        lenient = login.make_context(None, arguments, resilient_parsing=True, ignore_unknown_options=True)
        with suppress(CellularityError, click.UsageError), lenient, closing(connect(lenient.params)) as connection:
            Job(connection).fail(message)
        raise


class _Form(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.obj = list(args)
        with _complaints_on_the_job(list(args)):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _complaints_on_the_job(ctx.obj):
            return super().invoke(ctx)


@click.command(cls=_Form, params=[*options.FORM], hidden=True)
def job(**given: Any) -> None:
    """What descriptor.json launches. Its one form serves three commands, so the others' fields are ignored."""
    _refuse_contradictions(given)
    given["method"] = next((name for name in _METHODS if given[name]), None)
    command = report if given["report"] else train if given["train"] or given["method"] else predict
    names = {option.name for option in command.params}
    click.get_current_context().invoke(command, **{name: value for name, value in given.items() if name in names})


def _refuse_contradictions(given: Given) -> None:
    ticked = [str(option.name) for option in options.MODES if given[str(option.name)]]
    if set(_METHODS) <= set(ticked) or ("report" in ticked and len(ticked) > 1):
        boxes = " and ".join(f"'--{name}'" for name in ticked)
        raise click.UsageError(f"{boxes} cannot be done in one job. Tick only one.")
    if given["model_id"] is not None and given["model_number"] is not None:
        raise click.UsageError("Fill in only one of '--model-id' and '--model-number'.")
