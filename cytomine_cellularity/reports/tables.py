"""summary.csv, regions.csv, outlines.csv and cases.csv."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ..scores.cases import Case, cases_of
from ..scores.result import Result, Scores
from ..scores.standing import OK, Standing
from ..vocabulary import CONTOURS

CASES = "cases.csv"
_COLUMNS = (
    *("status", "message", "analysed_mm2", "excluded_mm2", "nuclei", "malignant", "benign", "lymphocyte", "stromal"),
    *("purity", "purity_low", "purity_high", "purity_area", "cellularity", "purity_raw", "cellularity_raw"),
    *("verdict", "flags", "model"),
)
_OUTLINE_COLUMNS = (
    *("image", "outline", "area_mm2", "malignant", "purity", "cellularity"),
    *("d1_mm", "d2_mm", "in_situ_share", "message"),
)
_CASE_COLUMNS = (
    *("case", "images", "rcb", "rcb_class", "message", "d1_mm", "d2_mm", "diameters_from", "bed_proposed"),
    *("cellularity", "in_situ_share", "nodes_positive", "metastasis_mm"),
)


def tables(results: Sequence[Result]) -> dict[str, bytes]:
    """What `predict` writes: the contents of each file, by name. Only a manifest gives its results cases."""
    cases = cases_of([Standing.on_disk(result) for result in results])
    return _image_tables(results, {}) | (case_table(cases) if cases else {})


def report_tables(images: Sequence[Standing], cases: Sequence[Case]) -> dict[str, bytes]:
    """The same, where an image may also be out of date or not analysed."""
    states = {one.result.image: {"status": one.status, "message": one.message} for one in images if one.status != OK}
    return _image_tables([one.result for one in images], states) | case_table(cases)


def case_table(cases: Sequence[Case]) -> dict[str, bytes]:
    rows = (
        {column: getattr(case, column, None) for column in _CASE_COLUMNS}
        | {"case": case.name}
        | dict(zip(("d1_mm", "d2_mm"), case.diameters_mm or (), strict=False))
        for case in cases
    )
    return {CASES: csv_bytes(_CASE_COLUMNS, rows)}


def _image_tables(results: Sequence[Result], states: Mapping[str, dict[str, str]]) -> dict[str, bytes]:
    def row(result: Result, scores: Scores | None) -> dict[str, Any]:
        return _row(result, scores) | states.get(result.image, {})

    regions = (row(result, scores) | {"region": name} for result in results for name, scores in result.regions)
    outlines = (
        one | {"message": f"{state['message']} {one.get('message', '')}".strip()} if state else one
        for result in results
        for state in [states.get(result.image)]
        for one in _outline_rows(result)
    )
    return {
        "summary.csv": csv_bytes(("image", *_COLUMNS), (row(result, result.scores) for result in results)),
        "regions.csv": csv_bytes(("image", "region", *_COLUMNS), regions),
        "outlines.csv": csv_bytes(_OUTLINE_COLUMNS, outlines),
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


def csv_bytes(columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> bytes:
    writer = csv.DictWriter(text := io.StringIO(), columns)
    writer.writeheader()
    writer.writerows({column: _cell(value) for column, value in row.items()} for row in rows)
    return text.getvalue().encode()


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        value = "; ".join(value)
    if isinstance(value, float):
        return round(value, 6)
    # A spreadsheet would run text that starts like this as a formula.
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
