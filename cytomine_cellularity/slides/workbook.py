"""The cells of an xlsx workbook as text, with the meaning that they have on screen."""

import re
import warnings
import zipfile
from contextlib import closing
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils import range_boundaries

from ..errors import CellularityError
from .limits import TABLE_MB, WORKBOOK_CELLS

_QUOTED = r'"[^"]*"|\\.'


def read_sheets(path: Path) -> dict[str, list[list[str]]]:
    """The visible sheets, by title."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > TABLE_MB * 1e6:
                raise CellularityError(f"{path} unpacks to over {TABLE_MB} MB. Save the table alone, or as CSV.")
        with (
            warnings.catch_warnings(action="ignore"),  # about styles and extensions that openpyxl does not know
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as values,
            closing(openpyxl.load_workbook(path, read_only=True)) as formulas,
        ):
            shown = [sheet for sheet in values.worksheets if sheet.sheet_state == "visible"]
            return {sheet.title: _cells(sheet, formulas[sheet.title], path) for sheet in shown}
    except CellularityError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each have their own
        raise CellularityError(f"{path} is damaged, locked by a password, or not an xlsx file: {error}") from error


def _cells(values: Any, formulas: Any, path: Path) -> list[list[str]]:
    values.reset_dimensions()  # some programs state a wrong size, which would cut the table short
    formulas.reset_dimensions()
    rows, count = [], 0
    for row, sources in zip(values.iter_rows(), formulas.iter_rows(), strict=True):
        if (count := count + len(row) + 1) > WORKBOOK_CELLS:
            raise CellularityError(f"{path} has a sheet of over {WORKBOOK_CELLS:,} cells. Save the table as CSV.")
        for cell, source in zip(row, sources, strict=True):
            if source.data_type == "f" and cell.value is None and cell.data_type == "n":
                raise CellularityError(
                    f"{path}: the formula in {source.coordinate} has no value. Open the file in Excel and save it."
                )
        rows.append([_text(cell) for cell in row])
    _fill_merged(rows, values)
    return rows


def _fill_merged(rows: list[list[str]], sheet: Any) -> None:
    """A patient or case merged over several rows holds for each. Read-only openpyxl does not list merged cells."""
    with sheet._get_source() as source:
        merged = re.findall(rb'mergeCell\s+ref="([A-Z]+\d+:[A-Z]+\d+)"', source.read())
    for column, top, _, bottom in (range_boundaries(cells.decode()) for cells in merged):
        for row in rows[top:bottom]:
            if value := rows[top - 1][column - 1 : column]:
                row += [""] * (column - len(row))
                row[column - 1 : column] = value


def _text(cell: Any) -> str:
    value = cell.value
    if type(value) not in (int, float):
        return "" if value is None else str(value)
    layout = cell.number_format or ""
    if "%" in layout:  # a quoted sign is only shown, and a bare one also multiplies
        return f"{value * 100 if '%' in re.sub(_QUOTED, '', layout) else value:.15g}%"
    return f"{value:.15g}".zfill(len(layout) if re.fullmatch("0+", layout) else 0)
