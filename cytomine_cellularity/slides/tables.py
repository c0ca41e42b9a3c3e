"""Reads users' CSV tables, whose rows each name an image."""

import csv
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..errors import CellularityError

Row = dict[str, str]


def read_table(path: Path, required: Sequence[str]) -> list[Row]:
    """Headings in lower case, and cells as stripped text."""
    import pandas as pd  # slow to import, and most runs read no table

    try:
        table = pd.read_csv(
            path, sep=None, engine="python", encoding="utf-8-sig", header=None, dtype=str, na_filter=False
        )
    except (OSError, ValueError, csv.Error) as error:
        raise CellularityError(f"{path} cannot be read as a UTF-8 CSV table: {error}") from error
    first, *rows = ([unicodedata.normalize("NFC", cell.strip()) for cell in row] for row in table.fillna("").to_numpy())
    headings = [heading.casefold() for heading in first]
    if not set(required) <= set(headings):
        raise CellularityError(f"{path} needs the columns {', '.join(required)}. Its first row has: {first}")
    if doubled := [heading for heading, count in Counter(headings).items() if heading and count > 1]:
        raise CellularityError(f"{path} has two columns called {doubled[0]}.")
    return [dict(zip(headings, row, strict=True)) for row in rows if any(row)]


def rows_by_image(rows: Sequence[Row], path: Path, images: Sequence[Path]) -> dict[Path, list[Row]]:
    """A row names its image by path, file name or stem. Rows of other images are left out."""
    named: defaultdict[object, set[Path]] = defaultdict(set)
    for image in images:
        for name in (image.resolve(), str(image), image.name, image.stem):
            named[unicodedata.normalize("NFC", name) if isinstance(name, str) else name].add(image)
    meant = {name: named[name] or named[(path.parent / name).resolve()] for name in {row["image"] for row in rows}}
    found: dict[Path, list[Row]] = {image: [] for image in images}
    for row in rows:
        if not row["image"] or len(meant[row["image"]]) > 1:
            raise CellularityError(f"{path}: this row names no image, or could mean several: {', '.join(row.values())}")
        for image in meant[row["image"]]:
            found[image].append(row)
    return found


def number_in(row: Row, column: str, path: Path) -> float:
    """A decimal comma is taken, unless it could as well separate thousands."""
    text = row[column]
    try:
        number = math.nan if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) else float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise CellularityError(f'{path}: {row["image"]} has {column} "{text}". Write a plain number, like 12.5.')
    return number
