"""Properties and attached files, written so that doing it twice leaves what doing it once leaves."""

import hashlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from .connection import Connection, Json, ServerError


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
        return self.connection.listing(f"{self._path}/property.json")

    def attachments(self) -> list[Json]:
        """Oldest first."""
        return sorted(self.connection.listing(f"{self._path}/attachedfile.json"), key=lambda file: file["id"])

    def set_properties(self, values: Mapping[str, str | None]) -> None:
        """Leave exactly one property for each key, or none where the value is None. Other keys are left alone."""

        def attempt() -> None:
            stored = self.properties()
            for key, value in values.items():
                present = [item for item in stored if item["key"] == key]
                kept = present[:1] if value is not None else []
                for item in present[len(kept) :]:
                    self.connection.delete(f"{self._path}/property/{item['id']}.json")
                body = self._identity | {"key": key, "value": value}
                if kept and kept[0]["value"] != value:
                    self.connection.put(f"{self._path}/property/{kept[0]['id']}.json", body | {"id": kept[0]["id"]})
                elif not kept and value is not None:
                    self.connection.post(f"{self._path}/property.json", body)

        self.connection.retrying(attempt)

    def has_notes(self) -> bool:
        """Whether it carries a property, file, tag or description, all of which deleting it would destroy."""
        kinds = "property", "attachedfile", "tag_domain_association"
        if any(self.connection.listing(f"{self._path}/{kind}.json") for kind in kinds):
            return True
        try:
            return bool(self.connection.get(f"{self._path}/description.json"))
        except ServerError as error:
            if error.status == 404:
                return False
            raise

    def files(self, name: str) -> list[Json]:
        """The stored versions of one of our files, oldest first."""
        pattern = _stored_name(name, "[0-9a-f]{12}").replace(".", r"\.")
        return [file for file in self.attachments() if re.fullmatch(pattern, file["filename"])]

    def attach(self, name: str, content: bytes, replacing: Collection[int] | None = None) -> int:
        """Store a file, then delete its other versions (or only those in `replacing`). Returns its id.

        The stored name holds a digest of the content. That tells our files from people's, and makes a retry safe.
        """
        filename = _stored_name(name, hashlib.sha256(content).hexdigest()[:12])

        def attempt() -> tuple[int, list[Json]]:
            versions = self.files(name)
            if versions and versions[-1]["filename"] == filename:
                return versions[-1]["id"], versions[:-1]
            stored = self.connection.upload("attachedfile.json", filename, content, filename=filename, **self._identity)
            return stored["id"], versions

        file_id, older = self.connection.retrying(attempt)
        for file in older:
            if replacing is None or file["id"] in replacing:
                self.connection.delete(f"attachedfile/{file['id']}.json")
        return file_id


def read_file(connection: Connection, file_id: int) -> bytes:
    return connection.download(f"attachedfile/{file_id}/download", bytes)


def _stored_name(name: str, digest: str) -> str:
    stem, suffix = name.split(".", 1)
    return f"cellularity-{stem}-{digest}.{suffix}"
