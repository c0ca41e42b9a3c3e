"""Properties and attached files, written so that doing it twice leaves what doing it once leaves.

A large file goes up in parts, for the 2023 and 2024 servers, which refuse any file of over 1 MiB.
"""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from ..parallel import concurrently
from .connection import Connection, Json, PassingError, ServerError, tolerating

PART_BYTES = 1_000_000
_HEADING = b"The server refuses large files. Join the parts in order, as with: cat NAME.part* > NAME\n"
_SUFFIX = re.compile(r"\.(?:part\d{4,}|(\d+)-parts\.txt)$")


_TOO_LARGE_STATUSES = (None, 413, 500, 502)  # a server that refuses a file's size does not always say so


def split(filename: str, content: bytes, holder: Json) -> tuple[dict[str, bytes], str, bytes]:
    """The parts by name, and the name and content of their index."""
    pieces = [content[start : start + PART_BYTES] for start in range(0, len(content), PART_BYTES)]
    names = _part_names(filename, len(pieces))
    index = _HEADING + json.dumps(holder | {"parts": names}).encode()
    return dict(zip(names, pieces, strict=True)), f"{filename}.{len(pieces)}-parts.txt", index


def read_index(content: bytes) -> Json | None:
    """None for any other file."""
    return dict(json.loads(content.removeprefix(_HEADING))) if content.startswith(_HEADING) else None


def whole_name(file: Json) -> str:
    return _SUFFIX.sub("", file["filename"])


def whole_files(listed: list[Json]) -> list[Json]:
    """A listing as if nothing were in parts. A file that lacks a part is left out."""
    present = {file["filename"] for file in listed}

    def is_whole(file: Json) -> bool:
        suffix = _SUFFIX.search(file["filename"])
        return not suffix or bool(
            suffix[1]
            and int(suffix[1]) < len(listed)
            and present.issuperset(_part_names(whole_name(file), int(suffix[1])))
        )

    return [file | {"filename": whole_name(file)} for file in listed if is_whole(file)]


def _part_names(filename: str, count: int) -> list[str]:
    return [f"{filename}.part{number:04}" for number in range(1, count + 1)]


@dataclass(frozen=True)
class Domain:
    """Anything on the server that can carry properties and files."""

    connection: Connection
    class_name: str  # differs between generations, so it is always taken from the server's reply
    id: int

    @classmethod
    def of(cls, connection: Connection, item: Json) -> "Domain":
        return cls(connection, item["class"], item["id"])

    @property
    def _path(self) -> str:
        return f"domain/{self.class_name}/{self.id}"

    @property
    def _identity(self) -> Json:
        return {"domainClassName": self.class_name, "domainIdent": self.id}

    def properties(self) -> list[Json]:
        """Oldest first."""
        return sorted(self.connection.listing(f"{self._path}/property.json"), key=lambda item: item["id"])

    def attachments(self) -> list[Json]:
        """Oldest first. One that is stored in parts is listed once, if it is complete."""
        return whole_files(self._stored_files())

    def _stored_files(self) -> list[Json]:
        return sorted(self.connection.listing(f"{self._path}/attachedfile.json"), key=lambda file: file["id"])

    def set_properties(self, *stages: Mapping[str, str | None], listed: list[Json] | None = None) -> None:
        """Leave exactly one property for each key, or none where the value is None. Other keys are left alone.

        Each stage is complete before the next begins. `listed` spares a request if `properties` was just called.
        """
        unused = [] if listed is None else [listed]

        def attempt() -> None:
            stored = unused.pop() if unused else self.properties()
            for values in stages:
                concurrently(*(partial(self._set_property, stored, key, value) for key, value in values.items()))

        self.connection.settling(attempt)

    def _set_property(self, stored: list[Json], key: str, value: str | None) -> None:
        present = [item for item in stored if item["key"] == key]
        self.delete_properties(present if value is None else present[1:])
        if value is not None and not present:
            self.add_property(key, value)
        elif value is not None and present[0]["value"] != value:
            with tolerating(404):
                return self.change_property(present[0], value)
            raise PassingError(f"The property {key} keeps being deleted.")
        return None

    def add_property(self, key: str, value: str) -> None:
        """Sent once."""
        with tolerating(409):  # a legacy server has this very one already
            self.connection.post(f"{self._path}/property.json", self._identity | {"key": key, "value": value})

    def change_property(self, stored: Json, value: str) -> None:
        body = self._identity | {"id": stored["id"], "key": stored["key"], "value": value}
        self.connection.put(f"{self._path}/property/{stored['id']}.json", body)

    def delete_properties(self, stored: Sequence[Json]) -> None:
        for item in stored:
            self.connection.delete(f"{self._path}/property/{item['id']}.json")

    def carries(self, kind: str) -> bool:
        """Whether it has any note of this kind, such as "property" or "description". False if it is gone."""
        with tolerating(404):
            reply = self.connection.get(f"{self._path}/{kind}.json")
            return bool(reply.get("collection", reply))
        return False

    def files(self, name: str) -> list[Json]:
        """The stored versions of one of our files, oldest first."""
        return [file for file in self.attachments() if _is_version(file, name)]

    def is_in_parts(self, name: str) -> bool:
        return any(_is_version(file, name) and file["filename"] != whole_name(file) for file in self._stored_files())

    def attach(self, name: str, content: bytes, replacing: Collection[int] | None = None) -> int:
        """Store a file, then delete its other versions (or only those in `replacing`). Returns its id.

        The stored name holds a digest of the content. That tells our files from people's, and makes a retry safe.
        """
        filename = _stored_name(name, hashlib.sha256(content).hexdigest()[:12])

        try:
            attempt = partial(self._store, name, filename, {}, filename, content)
            file_id, listed = self.connection.settling(attempt, retries=2 if len(content) > PART_BYTES else None)
        except ServerError as error:
            if len(content) <= PART_BYTES or error.status not in _TOO_LARGE_STATUSES:
                raise
            parts, index_name, index = split(filename, content, {"class": self.class_name, "id": self.id})
            file_id, listed = self.connection.settling(partial(self._store, name, filename, parts, index_name, index))

        outdated = {whole_name(file) for file in listed if replacing is None or file["id"] in replacing}
        # The new file's own parts stay, each once.
        kept = {file["filename"]: file["id"] for file in listed if file["filename"].startswith(f"{filename}.part")}
        for file in reversed(listed):  # an index goes before its parts
            if whole_name(file) in {filename, *outdated} and file["id"] not in {file_id, *kept.values()}:
                self.delete_file(file["id"])
        return file_id

    def detach_named(self, name: str) -> None:
        """Delete what `attach` stored under this name."""
        for file in self.attachments():
            if _is_version(file, name):
                self.detach(file["id"])

    def detach(self, file_id: int) -> None:
        """With its parts, unless another index needs them."""
        listed = self._stored_files()
        names = {whole_name(file) for file in listed if file["id"] == file_id}
        names -= {file["filename"] for file in whole_files(listed) if file["id"] != file_id}
        for file in reversed(listed):
            if file["id"] == file_id or whole_name(file) in names:
                self.delete_file(file["id"])

    def delete_file(self, file_id: int) -> None:
        self.connection.delete(f"attachedfile/{file_id}.json")

    def _store(
        self, name: str, filename: str, parts: Mapping[str, bytes], last_name: str, last: bytes
    ) -> tuple[int, list[Json]]:
        """Upload what is lacking. Returns the file's id, and all that was stored under `name` before."""
        listed = [file for file in self._stored_files() if _is_version(file, name)]
        if (versions := whole_files(listed)) and versions[-1]["filename"] == filename:
            return versions[-1]["id"], listed
        lacking = parts.keys() - {file["filename"] for file in listed}
        concurrently(*(partial(self._upload, part, parts[part]) for part in sorted(lacking)))
        return self._upload(last_name, last), listed

    def _upload(self, filename: str, content: bytes) -> int:
        stored = self.connection.upload("attachedfile.json", filename, content, filename=filename, **self._identity)
        return int(stored["id"])


def changed_ms(stored: Json) -> float:
    """When a property was last set, in milliseconds on the server's clock."""
    return float(stored.get("updated") or stored["created"])


def read_file(connection: Connection, file_id: int) -> bytes:
    """An attached file, joined if it is in parts. If it or a part is gone, raises `ServerError` with the status 404."""
    content = connection.download(f"attachedfile/{file_id}/download", bytes)
    if (index := read_index(content)) is None:
        return content
    ids = {file["filename"]: file["id"] for file in Domain.of(connection, index)._stored_files()}
    if missing := set(index["parts"]) - ids.keys():
        raise ServerError(f"The attached file {min(missing)} has been deleted.", 404)
    paths = (f"attachedfile/{ids[part]}/download" for part in index["parts"])
    return b"".join(concurrently(*(partial(connection.download, path, bytes) for path in paths)))


def _is_version(file: Json, name: str) -> bool:
    return bool(re.fullmatch(_stored_name(name, "[0-9a-f]{12}").replace(".", r"\."), whole_name(file)))


def _stored_name(name: str, digest: str) -> str:
    stem, suffix = name.split(".", 1)
    return f"cellularity-{stem}-{digest}.{suffix}"
