"""Reads the table of per-image values."""

import csv
from pathlib import Path

from ..errors import CellularityError


def read_pixel_sizes(manifest: Path, images: list[Path]) -> dict[Path, float]:
    """The `mpp` of each image that has one. A row names its image by path, file name or stem."""
    import pandas as pd  # slow to import, and only needed with a manifest

    try:
        table = pd.read_csv(manifest, sep=None, engine="python", encoding="utf-8-sig", dtype=str, na_filter=False)
    except (OSError, ValueError, csv.Error) as error:
        raise CellularityError(f"{manifest} cannot be read as a UTF-8 CSV table: {error}") from error
    headings = [str(heading).strip().casefold() for heading in table.columns]
    if headings.count("image") != 1 or headings.count("mpp") != 1 or "mpp.1" in headings:
        raise CellularityError(f"{manifest} needs one column image and one column mpp. Its first row has: {headings}")

    stated: dict[str, set[float]] = {}
    for name, text in table.iloc[:, [headings.index("image"), headings.index("mpp")]].fillna("").to_numpy():
        values = stated.setdefault(name.strip(), set())
        try:
            # A pixel size is never in the thousands, so a comma can only be the decimal sign.
            values.update([float(text.replace(",", "."))] if text.strip() else [])
        except ValueError:
            raise CellularityError(f'{manifest}: the mpp of {name} is "{text}". Write a number, like 0.25.') from None

    by_path = {(manifest.parent / name).resolve(): values for name, values in stated.items()}
    sizes = {}
    for image in images:
        rows = [by_path.get(image.resolve()), *(stated.get(name) for name in (str(image), image.name, image.stem))]
        found = next((row for row in rows if row is not None), None)
        if found is None:
            raise CellularityError(f"{manifest} has no row for {image.name}. Add one; its mpp may be empty.")
        if len(found) > 1:
            raise CellularityError(f"{manifest} gives {image.name} several pixel sizes: {sorted(found)}")
        if found:
            sizes[image] = min(found)
    return sizes
