"""The output folder: a subfolder an image, and tables of all that it holds."""

import itertools
import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import CellularityError
from ..scores.result import Result
from .tables import tables

FORMAT_VERSION = 2  # version 1 only lacks some keys
NUCLEI, HEATMAP, GEOJSON = "nuclei.parquet", "heatmap.png", "nuclei.geojson"
PREVIEW, SUGGESTIONS, OUTLINES = "preview.jpg", "look-here-next.geojson", "outlines.geojson"
_RESULT, _FAILURE = "result.json", "failure.json"
_LONGEST_NAME_BYTES = 200


class OutputFolder:
    """Later runs add to it. A file appears whole or not at all, and a failure leaves an earlier result in place."""

    def __init__(self, path: Path | None) -> None:
        """With no path, names are still handed out and drafts made, but nothing is kept."""
        self._path = path
        if path:
            path.mkdir(parents=True, exist_ok=True)
        stored = list(_stored(path)) if path else []
        self._names: dict[str, str] = {one["source"]: one["image"] for one in stored}
        self._taken = {one["image"].casefold() for one in stored} | tables([]).keys()

    def name_for(self, stem: str, source: str) -> str:
        """A name that is safe as a folder and in a spreadsheet, and that no other source has here."""
        safe = re.sub(r"[^\w .,()+-]|^[ .+-]|[ .]$", "_", stem).encode()[:_LONGEST_NAME_BYTES].decode(errors="ignore")
        numbered = (f"{safe}-{number}" for number in itertools.count(2))
        free = (name for name in itertools.chain([safe or "_"], numbered) if name.casefold() not in self._taken)
        name = self._names.setdefault(source, next(free))
        self._taken.add(name.casefold())
        return name

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """A scratch folder on the same disk, from which files can be moved into place at once."""
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=self._path) as draft:
            yield Path(draft)

    def keep(self, result: Result, source: str, draft: Path) -> None:
        """Store a result with the files in `draft`, or a failure without them."""
        if not self._path:
            return
        target = self._path / result.image
        target.mkdir(exist_ok=True)
        stored = {"format_version": FORMAT_VERSION, "source": source} | result.to_json()
        record = draft / (_RESULT if result.scores else _FAILURE)
        record.write_text(json.dumps(stored, indent=1), encoding="utf-8")
        for name in (NUCLEI, HEATMAP, GEOJSON, PREVIEW, SUGGESTIONS, OUTLINES, _FAILURE) if result.scores else ():
            if (draft / name).exists():
                (draft / name).replace(target / name)
            else:
                (target / name).unlink(missing_ok=True)
        record.replace(target / record.name)

    def close(self) -> None:
        """Write the tables."""
        if self._path:
            for name, content in tables([Result.from_json(stored) for stored in _stored(self._path)]).items():
                write_whole(self._path / name, content)


def write_whole(path: Path, content: bytes) -> None:
    """Replace a file at once, so that a crash or a full disk leaves the old one."""
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent) as draft:
        Path(draft, "file").write_bytes(content)
        Path(draft, "file").replace(path)


def _stored(path: Path) -> Iterator[dict[str, Any]]:
    """What the last run made of each image."""
    for folder in sorted(path.iterdir()):
        files = [folder / name for name in (_FAILURE, _RESULT) if (folder / name).is_file()]
        if not files or folder.name.startswith("."):
            continue
        try:
            stored = json.loads(files[0].read_bytes())
            version = stored["format_version"]
        except (ValueError, KeyError, TypeError) as error:
            raise CellularityError(f"{files[0]} is not a result of this program. Choose another --out.") from error
        if version not in (1, FORMAT_VERSION):
            raise CellularityError(f"{files[0]} is from a later release. Upgrade, or choose another --out.")
        yield stored | {"image": folder.name}
