"""Turn a grid of text cells, from a text file or a sheet, into the table that a fit reads."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jclogit.cli.cells import NUMBER_TYPES, CellFormat, parse_column
from jclogit.data import text
from jclogit.data.limits import MOST_COLUMNS
from jclogit.errors import listing
from jclogit.formula import syntax
from jclogit.formula.expressions import Use

HEADER_SEARCH_ROWS = 30
_FOOTER_SEARCH_ROWS = 6
_TOTAL_LABEL = r"(?i)total|^(all|overall|sum|both)\b"


class FileError(ValueError):
    """A fault in a file. The message is a predicate, which follows the file's name."""


class Request(NamedTuple):
    """The formula, and the options that name columns."""

    formula: str
    subset: str | None = None
    cluster: str | None = None
    numbers: tuple[str, ...] = ()  # the columns of the offset and the weights

    def count_names(self, cells: Iterable[str]) -> int:
        """Count the distinct `cells` that the request mentions as columns, in any case."""
        source = " , ".join(filter(None, (self.formula, self.subset, self.cluster, *self.numbers)))
        source = normalize_name(source).lower()
        names = {normalize_name(cell).lower() for cell in cells if re.search(r"[^\W\d]", cell)}
        patterns = (rf"(?<![\w'\"]){re.escape(x)}(?![\w'\"(])" for x in names if x in source)
        return sum(bool(re.search(pattern, source)) for pattern in patterns)

    def parse_formula(self, names: list[str]) -> syntax.Formula:
        taken = (*self.numbers, *filter(None, [self.cluster]))
        return syntax.parse(self.formula, tuple(names), taken, MOST_COLUMNS)

    def find_uses(self, names: list[str]) -> dict[str, set[Use]]:
        """Return the ways in which the fit reads each of the columns that it needs."""
        formula = self.parse_formula(names)
        groupings = (*formula.strata, *formula.cluster, *formula.groups)
        labels = [part for part in groupings if part.is_name]
        others = [part for part in groupings if not part.is_name]
        others += [formula.outcome, *formula.variables, *formula.offsets]
        others += [formula.trials] if formula.trials else []
        others += [syntax.read_expression(self.subset, names)] if self.subset else []
        uses = defaultdict[str, set[Use]](set)
        for name, use in (pair for part in others for pair in part.uses()):
            uses[name].add(use)
        for name in filter(None, (self.cluster, *(part.text for part in labels))):
            uses[name].add("code")
        for name in self.numbers:
            uses[name].add("number")
        return uses


def normalize_name(cell: str) -> str:
    """Normalize a header cell as other text is, with a space for each line break."""
    if not cell.isascii():
        cell = text.tidy(pa.array([cell]))[0].as_py() or ""
    return re.sub(r"\s*[\r\n]\s*", " ", cell).strip()


def find_header(rows: Sequence[Sequence[str]], request: Request) -> tuple[int, int]:
    """Return the index of the row with the most of the request's names, and their count."""
    rows = rows[:HEADER_SEARCH_ROWS]
    widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
    counts = [request.count_names(row) if width > 1 else 0 for row, width in zip(rows, widths)]
    if not any(counts):
        return 0, 0
    # A title of the same words is told from the header by the width of the rows below.
    index = max(range(len(rows)), key=lambda k: (counts[k], -abs(widths[k] - np.median(widths))))
    while index + 1 < len(rows) and counts[index + 1] == counts[index]:  # a header of two rows
        index += 1
    return index, counts[index]


def get_row(columns: Sequence[pa.Array], index: int) -> list[str]:
    return [column[index].as_py() for column in columns]


def find_filled_rows(columns: Sequence[pa.Array]) -> np.ndarray:
    """Return the indices of the rows that are not blank."""
    is_filled = np.ones(len(columns[0]), bool)
    blank = np.flatnonzero(is_filled)
    for column in columns:
        blank = blank[np.asarray(pc.equal(pc.utf8_trim_whitespace(column.take(blank)), ""))]
    is_filled[blank] = False
    return np.flatnonzero(is_filled)


def build_table(
    header: Sequence[str],
    columns: Sequence[pa.Array],
    row_numbers: np.ndarray,
    request: Request,
    cell_format: CellFormat,
) -> pa.Table:
    """Drop blank rows and unnamed columns, and parse the columns that the request reads."""
    rows = find_filled_rows(columns)
    names = [normalize_name(cell) for cell in header]
    is_contiguous = len(rows) and rows[-1] - rows[0] + 1 == len(rows)
    columns = [
        column[rows[0] : rows[-1] + 1] if is_contiguous else column.take(rows)
        for name, column in zip(names, columns)
        if name
    ]
    names = [name for name in names if name]
    uses = request.find_uses(names)

    def describe_row(index: int) -> str:
        cells = listing((cell.strip() for cell in get_row(columns, index)), 8)
        return f"row {row_numbers[rows[index]]:,} ({cells[:100]})"

    parsed = []
    for name, column in zip(names, columns):
        values = parse_column(column, name, uses[name], cell_format) if name in uses else column
        if "number" in uses.get(name, ()) and values.type == column.type:
            stray = _find_stray_text(values, cell_format)
            if stray is not None:
                cell = values[stray].as_py()
                raise FileError(
                    f"has the text {cell!r} in {describe_row(stray)}, but column {name} looks "
                    "numeric. If the row holds units, totals, notes or a second header, delete it. "
                    f"Otherwise correct the cell, pass --missing={cell!r}, or for a factor write "
                    f"C({name})"
                )
        parsed.append(values)
    labels = [x for name, x in zip(names, parsed) if "code" in uses.get(name, ())]
    numbers = [x for name, x in zip(names, parsed) if "number" in uses.get(name, ())]
    summary_row = _find_summary_row(labels, numbers, len(rows))
    if summary_row is None:
        outcome = request.parse_formula(names).outcome.values
        counts = [x for name, x in zip(names, parsed) if name in outcome]
        summary_row = _find_subtotal_row([x for k, x in zip(names, parsed) if k in uses], counts)
    if summary_row is not None:
        raise FileError(f"has totals or means in {describe_row(summary_row)}. Delete such rows")
    return pa.table(parsed, names)


def _find_stray_text(cells: pa.Array, cell_format: CellFormat) -> int | None:
    """Return the index of the first cell that is not a number, in a column of mostly numbers."""
    encoded = cells.dictionary_encode()
    pattern = text.number_pattern(cell_format.decimal or ".", cell_format.thousands)
    is_number = pc.match_substring_regex(encoded.dictionary, f"^(?:{pattern})$")
    is_number = pc.and_(is_number, pc.match_substring_regex(encoded.dictionary, r"\d"))
    # Numbers with other marks are left to the check that explains --decimal and --thousands.
    has_marks = pc.match_substring_regex(encoded.dictionary, r"^[-+]?\d[\d ,.']*$")
    if pc.any(pc.and_not(has_marks, is_number)).as_py():
        return None
    if (pc.mean(is_number.take(encoded.indices)).as_py() or 0) <= 0.5:
        return None
    index = pc.index(is_number.take(encoded.indices), False).as_py()
    return index if index >= 0 else None


def _convert_numeric(columns: list[pa.Array]) -> Iterator[np.ndarray]:
    return (np.asarray(x, float) for x in columns if x.type in NUMBER_TYPES)


def _find_summary_row(labels: list[pa.Array], numbers: list[pa.Array], count: int) -> int | None:
    """Find a first or a final row that shares no label, and holds a column's sum or mean."""
    edges = [0, *range(max(count - _FOOTER_SEARCH_ROWS, 1), count)] if count > 4 else []
    unshared = [k for k in edges if any(pc.equal(x, x[k]).true_count <= 1 for x in labels)]
    for values in _convert_numeric(numbers if unshared else []):
        body = np.delete(values, unshared)
        body = body[np.isfinite(body)]
        for index in unshared if np.count_nonzero(body) > 1 else ():
            is_summary = np.isclose(values[index], [body.sum(), body.mean()], 1e-5, 0).any()
            if is_summary and values[index] not in body:
                return index
    return None


def _find_subtotal_row(columns: list[pa.Array], case_counts: list[pa.Array]) -> int | None:
    """Find a row of a table's margins: labelled as totals, they repeat the other rows' cases."""
    for cases in _convert_numeric(case_counts):
        if not (cases > 1).any():
            continue
        is_total = np.zeros(len(cases), bool)
        for column in (x for x in columns if x.type == pa.string()):
            is_total |= np.asarray(pc.match_substring_regex(column, _TOTAL_LABEL).fill_null(False))
        repeated = np.nansum(cases[is_total])
        original = np.nansum(cases[~is_total])
        if 0 < original <= repeated and repeated % original == 0:
            return int(is_total.argmax())
    return None
