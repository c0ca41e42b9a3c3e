"""Option types, and what an option needs in order to appear in Cytomine's launch form."""

from dataclasses import dataclass
from typing import Any

import click


@dataclass(frozen=True)
class FormField:
    title: str
    type: str  # Domain, ListDomain, Number, or String if the server fills it in: free text would reach a shell
    listing: str = ""  # fills a drop-down
    shown_by: str = "name"
    server_id: str = ""  # the id under which the server fills in the value itself


class FormOption(click.Option):
    """An option that descriptor.json offers too."""

    def __init__(self, *arguments: Any, form: FormField, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.form = form


def form_option(*names: str, form: FormField, **settings: Any) -> Any:
    return click.option(*names, cls=FormOption, form=form, **settings)


def id_list(text: str) -> tuple[int, ...]:
    """Cytomine passes several ids as 12,34."""
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise ValueError(f'"{text}" is not a list of ids, such as 12,34')
    return tuple(map(int, text.split(",")))


def region_label(text: str) -> tuple[str, str]:
    name, _, kind = text.rpartition("=")
    if not name or kind not in ("roi", "exclude"):
        raise ValueError(f'"{text}" is neither NAME=roi nor NAME=exclude')
    return name.casefold(), kind
