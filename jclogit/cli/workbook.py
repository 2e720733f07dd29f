"""Read a sheet of an Excel workbook with calamine."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from python_calamine import CalamineSheet, CalamineWorkbook

from jclogit.cli import grid
from jclogit.cli.cells import CellFormat
from jclogit.cli.grid import HEADER_SEARCH_ROWS, FileError, Request

_MAX_EXACT = 1e15  # Excel keeps 15 digits.


def load_sheets(path: Path) -> dict[str, CalamineSheet]:
    with CalamineWorkbook.from_path(path) as workbook:
        return {name: workbook.get_sheet_by_name(name) for name in workbook.sheet_names}


def find_sheet_header(sheet: CalamineSheet, request: Request) -> tuple[int, int]:
    """Return the index of the sheet's header row, and its count of the request's names."""
    head = _read_cells(sheet, HEADER_SEARCH_ROWS)
    return grid.find_header([list(map(str, row)) for row in head], request)


def read_sheet(sheet: CalamineSheet, request: Request, cell_format: CellFormat) -> pa.Table:
    """Read the cells as text, so that the rules of a text file apply to them."""
    header_index, name_count = find_sheet_header(sheet, request)
    if not name_count:
        raise FileError(f"has no header with the formula's names in the sheet {sheet.name}")
    decimal = cell_format.decimal or "."  # the mark of any numbers that were typed as text

    def format_cell(value: object) -> str:
        if not isinstance(value, int | float) or isinstance(value, bool):
            return str(value)
        text = f"{value:.16E}" if abs(value) >= _MAX_EXACT else repr(value).removesuffix(".0")
        return text.replace(".", decimal)

    columns = [pa.array(map(format_cell, cells), pa.string()) for cells in _read_cells(sheet).T]
    header = grid.get_row(columns, header_index)
    body = [column[header_index + 1 :] for column in columns]
    row_numbers = header_index + 2 + np.arange(len(body[0]))
    return grid.build_table(header, body, row_numbers, request, cell_format)


def _read_cells(sheet: CalamineSheet, row_count: int | None = None) -> np.ndarray:
    """Return the values from A1 on. Errors are empty, and a merged range is filled."""
    cells = np.array(sheet.to_python(skip_empty_area=False, nrows=row_count), object, ndmin=2)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges:
        merged = cells[top : bottom + 1, left : right + 1]
        merged[:] = merged[:1, :1]
    return cells
