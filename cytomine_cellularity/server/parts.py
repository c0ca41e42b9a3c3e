"""A large file as several small ones, for the 2023 and 2024 servers, which refuse any file of over 1 MiB.

NAME is stored as NAME.part0001 and so on, and last NAME.3-parts.txt, an index whose id stands for the whole.
"""

import json
import re

from .connection import Json

PART_BYTES = 1_000_000
_HEADING = b"The server refuses large files. Join the parts in order, as with: cat NAME.part* > NAME\n"
_SUFFIX = re.compile(r"\.(?:part\d{4,}|(\d+)-parts\.txt)$")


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
