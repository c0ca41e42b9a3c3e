"""The output folder: a subfolder an image, and tables of all that it holds."""

import itertools
import json
import re
import tempfile
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import CellularityError
from ..scores.result import Result
from .tables import CASES, tables

FORMAT_VERSION = 2  # version 1 only lacks some keys
NUCLEI, HEATMAP, GEOJSON = "nuclei.parquet", "heatmap.png", "nuclei.geojson"
PREVIEW, SUGGESTIONS, OUTLINES = "preview.jpg", "look-here-next.geojson", "outlines.geojson"
REPORT = "report.html"
_FILES = (NUCLEI, HEATMAP, GEOJSON, PREVIEW, SUGGESTIONS, OUTLINES)
RESULT, FAILURE = "result.json", "failure.json"
_HALF_DONE = "The run was cut off while its files were put in place. Run it again."
_LONGEST_NAME_BYTES = 200


class OutputFolder:
    """Later runs add to it. A file appears whole or not at all, and a failure leaves an earlier result in place."""

    def __init__(self, path: Path | None) -> None:
        """With no path, names are still handed out and drafts made, but nothing is kept."""
        self._path = path
        if path:
            path.mkdir(parents=True, exist_ok=True)
        stored = list(stored_results(path)) if path else []
        self._names: dict[str, str] = {one["source"]: one["image"] for one in stored}
        self._taken = {one["image"].casefold() for one in stored} | {*tables([]), CASES, REPORT}

    def name_for(self, stem: str, source: str) -> str:
        """A name that is safe as a folder and in a spreadsheet, and that no other source has here."""
        stem = unicodedata.normalize("NFC", stem)  # macOS stores accents apart from their letters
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
        # Until the last file is in place the image counts as failed, so that a killed run never mixes two results.
        half_done = Result(result.image, result.model, failure=_HALF_DONE, values=result.values)
        records = {FAILURE: half_done, RESULT: result} if result.scores else {FAILURE: result}
        for name, record in records.items():
            stored = {"format_version": FORMAT_VERSION, "source": source} | record.to_json()
            (draft / name).write_text(json.dumps(stored, indent=1), encoding="utf-8")
        stale = [name for name in _FILES if not (draft / name).exists()]
        target.mkdir(exist_ok=True)
        if result.scores:
            _move_in(draft, (FAILURE, *_FILES, RESULT), target, (*stale, FAILURE))
        else:
            _move_in(draft, [FAILURE], target, ())

    def close(self) -> None:
        """Write the tables."""
        if self._path:
            contents = tables([Result.from_json(stored) for stored in stored_results(self._path)])
            with self.draft() as draft:
                for name, content in contents.items():
                    (draft / name).write_bytes(content)
                _move_in(draft, list(contents), self._path, () if CASES in contents else [CASES])


def _move_in(draft: Path, names: Sequence[str], target: Path, stale: Sequence[str]) -> None:
    """Moves files that belong together, then removes the `stale` ones. Ctrl-C takes effect only afterwards."""

    def move_the_rest() -> None:
        for name in names:
            if (draft / name).exists():
                (draft / name).replace(target / name)
        for name in stale:
            (target / name).unlink(missing_ok=True)

    try:
        move_the_rest()
    except (KeyboardInterrupt, SystemExit):
        move_the_rest()
        raise


def write_whole(path: Path, content: bytes) -> None:
    """Replace a file at once, so that a crash or a full disk leaves the old one."""
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent) as draft:
        Path(draft, "file").write_bytes(content)
        Path(draft, "file").replace(path)


def stored_results(path: Path) -> Iterator[dict[str, Any]]:
    """What the last run made of each image."""
    for folder in sorted(path.iterdir()):
        files = [folder / name for name in (FAILURE, RESULT) if (folder / name).is_file()]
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
