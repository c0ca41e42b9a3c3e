"""summary.csv and regions.csv."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from ..scores.result import Result, Scores

_COLUMNS = (
    *("status", "message", "analysed_mm2", "excluded_mm2", "nuclei", "malignant", "benign", "lymphocyte", "stromal"),
    *("purity", "purity_low", "purity_high", "purity_area", "cellularity", "purity_raw", "cellularity_raw"),
    *("verdict", "flags", "model"),
)


def tables(results: Sequence[Result]) -> dict[str, bytes]:
    """The contents of both files, by name."""
    images = (_row(result, result.scores) for result in results)
    regions = (_row(result, scores) | {"region": name} for result in results for name, scores in result.regions)
    return {
        "summary.csv": _csv(("image", *_COLUMNS), images),
        "regions.csv": _csv(("image", "region", *_COLUMNS), regions),
    }


def _row(result: Result, scores: Scores | None) -> dict[str, Any]:
    row = {"image": result.image, "model": result.model, "status": "failed", "message": result.failure}
    return row | {"status": "ok", "message": scores.remark} | asdict(scores) if scores else row


def _csv(columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> bytes:
    writer = csv.DictWriter(text := io.StringIO(), columns)
    writer.writeheader()
    writer.writerows({column: _cell(value) for column, value in row.items()} for row in rows)
    return text.getvalue().encode()


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 6)
    # A spreadsheet would run text that starts like this as a formula.
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
