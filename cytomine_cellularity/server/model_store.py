"""A project's numbered models, and which of them is its default."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property, partial

from ..errors import CellularityError
from ..learning.model import Model, load_model, parse_model
from ..parallel import ordered_map
from .connection import Connection, Json, Outcome, ServerError
from .metadata import Domain, read_file
from .rights import try_file

DEFAULT = "cellularity_default_model"
SHIPPED_NUMBER = 0
_FILENAME = re.compile(r"cellularity-model-([1-9]\d*)-[0-9a-f]{12}\.npz")
_LISTING_THREADS = 4


class NoPlaceError(CellularityError):
    """This account may write neither to the project nor to any of its images."""


@dataclass(frozen=True)
class StoredModel:
    file_id: int
    holder: Domain


class ModelStore:
    """Only managers may attach files to a project. Other members use an image, so every image is looked at too."""

    def __init__(self, connection: Connection, project: Json, images: Sequence[Json]) -> None:
        self._connection = connection
        self._holders = [Domain.of(connection, item) for item in (project, *sorted(images, key=lambda one: one["id"]))]

    @cached_property
    def models(self) -> dict[int, StoredModel]:
        """By number. Of two files with one number, as when one is copied from another project, the older has it."""
        listings = ordered_map(Domain.attachments, self._holders, _LISTING_THREADS)
        files = [(file, holder) for holder, listed in zip(self._holders, listings, strict=True) for file in listed]
        models: dict[int, StoredModel] = {}
        for file, holder in sorted(files, key=lambda pair: pair[0]["id"]):
            if named := _FILENAME.fullmatch(file["filename"]):
                models.setdefault(int(named[1]), StoredModel(file["id"], holder))
        return dict(sorted(models.items()))

    def default_number(self) -> int:
        """The property that was set last decides, wherever it is."""
        holders = self._holders if self.models else self._holders[:1]
        listings = ordered_map(Domain.properties, holders, _LISTING_THREADS)
        pointers = [one for listed in listings for one in listed if one["key"] == DEFAULT]
        if not pointers:
            return SHIPPED_NUMBER
        value = max(pointers, key=lambda one: float(one.get("updated") or one["created"]))["value"]
        if not (number := re.match(r"\s*(\d+)(\s|$)", value)) or int(number[1]) not in (SHIPPED_NUMBER, *self.models):
            raise CellularityError(f'The property {DEFAULT} is "{value}". {self._choices()}')
        return int(number[1])

    def load(self, number: int) -> Model:
        if number == SHIPPED_NUMBER:
            return load_model()
        if number not in self.models:
            raise CellularityError(f"The project has no model {number}. {self._choices()}")
        return parse_model(read_file(self._connection, self.models[number].file_id), f"Model {number}")

    def set_default(self, number: int) -> str:
        """Returns where it was written."""
        self.load(number)  # a damaged one would stop every prediction
        value = f"{number} (set by {self._connection.person}, {datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC)"
        place, _ = self.write_somewhere(lambda holder: holder.set_properties({DEFAULT: value}))
        return place

    def add(self, model: Model) -> tuple[int, Model]:
        """Store it under the next number, unless it is the latest one again. Returns it as stored."""
        number = max(self.models, default=SHIPPED_NUMBER)
        with suppress(CellularityError):  # a damaged latest model must not block a new one
            if (latest := self.load(number)).digest == model.digest:
                return number, latest
        while True:
            number += 1
            numbered = replace(model, title=f"model-{number}")
            name = f"{numbered.title}.npz"
            _, (holder, file_id) = self.write_somewhere(partial(_attach_beside_others, name, numbered.to_bytes()))
            del self.models
            if self.models[number].file_id == file_id:
                return number, numbered
            holder.detach(file_id)  # another training took the number first

    def attach(self, name: str, content: bytes) -> None:
        self.write_somewhere(lambda holder: holder.attach(name, content))

    def check_writable(self) -> None:
        """Raises `NoPlaceError` now, rather than after the work whose result is to be stored."""
        self.write_somewhere(try_file)

    def place(self, holder: Domain) -> str:
        return "the project" if holder == self._holders[0] else f"image {holder.id}"

    def write_somewhere(self, write: Callable[[Domain], Outcome]) -> tuple[str, Outcome]:
        """Try it on each holder until one allows it. Returns that place, and what `write` returned."""
        for holder in self._holders:
            try:
                return self.place(holder), write(holder)
            except ServerError as error:
                if error.status != 403:
                    raise
        raise NoPlaceError("This account may write neither to the project nor to any of its images. Ask a manager.")

    def _choices(self) -> str:
        return f"Choose from {', '.join([f'{SHIPPED_NUMBER} (the shipped model)', *map(str, self.models)])}."


def _attach_beside_others(name: str, content: bytes, holder: Domain) -> tuple[Domain, int]:
    return holder, holder.attach(name, content, replacing=())
