"""Reads the table of per-image values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import CellularityError
from .tables import Row, number_in, read_table, rows_by_image


@dataclass(frozen=True)
class Entry:
    mpp: float | None = None
    values: Row = field(default_factory=dict)  # every cell that is filled in: patient, case, scores


def read_manifest(path: Path | None, images: Sequence[Path]) -> dict[Path, Entry]:
    if path is None:
        return dict.fromkeys(images, Entry())
    table = read_table(path, ["image"])
    if table and not any(column in ("mpp", "patient", "case") or column.startswith("score.") for column in table[0]):
        raise CellularityError(f"{path} has none of the columns mpp, patient and case. It has: {list(table[0])}")
    entries = {}
    for image, rows in rows_by_image(table, path, images).items():
        if not rows:
            raise CellularityError(f"{path} has no row for {image.name}. Add one; its other cells may be empty.")
        if any(row != rows[0] for row in rows):
            raise CellularityError(f"{path} has rows for {image.name} that differ.")
        values = {column: text for column, text in rows[0].items() if text}
        entries[image] = Entry(number_in(values, "mpp", path) if "mpp" in values else None, values)
    return entries
