"""`report` on the folder that `predict` wrote."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import CellularityError
from ..reports.folder import FAILURE, PREVIEW, REPORT, RESULT, stored_results, write_whole
from ..reports.survey import survey_page
from ..reports.tables import CASES, case_table
from ..scores.cases import cases_of
from ..scores.result import Result
from ..scores.standing import Standing
from ..scores.survey import Survey
from ..slides.manifest import read_manifest
from ..slides.tables import read_table, rows_by_image


def report_files(folder: Path, manifest: Path | None = None) -> str:
    """Writes `REPORT` into the folder, and returns the outcome in a sentence."""
    stored = list(stored_results(folder))
    if not stored:
        raise CellularityError(f"{folder} holds no results. Name the folder that predict was given as --out.")
    unanalysed = _update_values(folder, stored, manifest) if manifest else []
    images = []
    for result in sorted([*map(Result.from_json, stored), *unanalysed], key=lambda one: one.image.casefold()):
        preview = folder / result.image / PREVIEW
        images.append(Standing.on_disk(result, preview.read_bytes if result.scores and preview.is_file() else None))
    survey = Survey(images, cases_of(images))
    write_whole(folder / REPORT, survey_page(survey))
    if survey.cases or (folder / CASES).exists():
        write_whole(folder / CASES, case_table(survey.cases)[CASES])
    return f"The report on {survey} is {folder / REPORT}."


def _update_values(folder: Path, stored: Sequence[dict[str, Any]], manifest: Path) -> list[Result]:
    """Stores the manifest's cells with each result. Returns the images that it lists and the folder lacks."""
    # An image from a server has an address as its source, and one behind a link another file. They go by their names.
    rows, sources = read_table(manifest, ["image"]), [Path(one["source"]) for one in stored]
    listed = rows_by_image(rows, manifest, sources)
    sources = [
        source if listed[source] else Path(f"{one['image']}{source.suffix}")
        for one, source in zip(stored, sources, strict=True)
    ]
    known = {row["image"] for found in rows_by_image(rows, manifest, sources).values() for row in found}
    others = {row["image"]: Path(row["image"]) for row in rows if row["image"] not in known}
    entries = read_manifest(manifest, [*sources, *others.values()])
    for one, source in zip(stored, sources, strict=True):
        values = entries[source].values
        if one.get("values") != values:
            one["values"] = values
            file = folder / one["image"] / (RESULT if one["scores"] else FAILURE)
            write_whole(file, json.dumps(one, indent=1).encode())
    return [Result(name, "", values=entries[path].values) for name, path in others.items()]
