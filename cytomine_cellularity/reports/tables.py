"""summary.csv, regions.csv and outlines.csv."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from ..scores.result import Result, Scores
from ..vocabulary import CONTOURS

_COLUMNS = (
    *("status", "message", "analysed_mm2", "excluded_mm2", "nuclei", "malignant", "benign", "lymphocyte", "stromal"),
    *("purity", "purity_low", "purity_high", "purity_area", "cellularity", "purity_raw", "cellularity_raw"),
    *("verdict", "flags", "model"),
)
_OUTLINE_COLUMNS = (
    *("image", "outline", "area_mm2", "malignant", "purity", "cellularity"),
    *("d1_mm", "d2_mm", "in_situ_share", "message"),
)


def tables(results: Sequence[Result]) -> dict[str, bytes]:
    """The contents of each file, by name."""
    images = (_row(result, result.scores) for result in results)
    regions = (_row(result, scores) | {"region": name} for result in results for name, scores in result.regions)
    return {
        "summary.csv": _csv(("image", *_COLUMNS), images),
        "regions.csv": _csv(("image", "region", *_COLUMNS), regions),
        "outlines.csv": _csv(_OUTLINE_COLUMNS, (row for result in results for row in _outline_rows(result))),
    }


def _outline_rows(result: Result) -> list[dict[str, Any]]:
    """The bed, the answer on dissection, and each part to dissect or punch."""
    rows: list[dict[str, Any]] = [
        {"outline": one.kind} | one.measurements for one in result.outlines if one.kind not in CONTOURS
    ]
    if bed := result.bed:
        row = {"outline": "tumour bed", "cellularity": bed.cellularity} if bed.drawn else rows.pop(0)
        row |= dict(zip(("d1_mm", "d2_mm"), bed.diameters_mm, strict=True)) | {"in_situ_share": bed.in_situ_share}
        assumed = "No in situ region is drawn, so that share is assumed 0." if bed.in_situ_share is None else ""
        rows.insert(0, row | {"message": assumed})
    rows += [{"outline": "dissection", "message": result.dissection}] if result.dissection else []
    return [{"image": result.image} | row for row in rows]


def _row(result: Result, scores: Scores | None) -> dict[str, Any]:
    row = {"image": result.image, "model": result.model, "status": "failed", "message": result.failure}
    return row | {"status": "ok", "message": scores.remark} | asdict(scores) if scores else row


def _csv(columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> bytes:
    writer = csv.DictWriter(text := io.StringIO(), columns)
    writer.writeheader()
    writer.writerows({column: _cell(value) for column, value in row.items()} for row in rows)
    return text.getvalue().encode()


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return "; ".join(value)
    if isinstance(value, float):
        return round(value, 6)
    # A spreadsheet would run text that starts like this as a formula.
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
