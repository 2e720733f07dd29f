"""Find the delimiter and the header of a text file, and read its rows with pyarrow."""

import csv
import io
import re
from itertools import islice
from statistics import mode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from jclogit.cli import grid
from jclogit.cli.cells import CellFormat
from jclogit.cli.grid import FileError, Request
from jclogit.errors import counted

_DELIMITERS = ",;\t| "
_SAMPLE_LINES = 200
_MAX_BLOCK_BYTES = 2**30
_QUOTED_CELL = rb'("[^"]*(?:""[^"]*)*")'
_QUOTE_ADVICE = 'Delete the quote, or write it as "" inside a quoted cell'
_UNCLOSED_QUOTE = "has an unclosed quote in row {:,}. " + _QUOTE_ADVICE


def read_delimited(content: bytes, request: Request, cell_format: CellFormat) -> pa.Table:
    """Return the table in `content`, which is UTF-8 with a line feed after each line."""
    if not content or content.isspace():
        raise FileError("is empty")
    csv.field_size_limit(_MAX_BLOCK_BYTES)
    lines = list(islice(io.BytesIO(content), _SAMPLE_LINES))
    heads = {x: _remove_padding(b"".join(lines), x).decode() for x in _DELIMITERS}
    samples = {x: list(csv.reader(io.StringIO(head), delimiter=x)) for x, head in heads.items()}
    delimiter = max(samples, key=lambda x: grid.find_header(samples[x], request)[1])
    sample = samples[delimiter]
    header_index, name_count = grid.find_header(sample, request)
    if not name_count:
        start = lines[0].decode().strip()[:80]
        raise FileError(f"has no header with the formula's names. It begins {start!r}")
    header = sample[header_index]
    body = [row for row in sample[header_index + 1 :] if "".join(row).strip()]
    width = mode(map(len, body or [header]))
    if width > len(header) + 1 or "".join(header[width:]).strip():
        width = len(header)
    line_count = sum("".join(row).count("\n") + 1 for row in sample[: header_index + 1])
    content = _remove_padding(content[sum(map(len, lines[:line_count])) :], delimiter)
    columns, row_numbers = _parse_rows(content, delimiter, width, header_index + 2)
    # One cell more than the header has is a trailing delimiter, or a row name as R writes it.
    if width > len(header) and len(filled := grid.find_filled_rows(columns[-1:])):
        names = columns[0].take(grid.find_filled_rows(columns))
        if len(names.unique()) < len(names):
            cells = delimiter.join(grid.get_row(columns, filled[0]))
            raise FileError(_describe_ragged_row(cells, row_numbers[filled[0]], width, len(header)))
        header = ["", *header]
    if delimiter != "," and cell_format.decimal is None:
        has_commas = any(re.fullmatch(r" *-?[\d.]*\d,\d+", cell) for row in body for cell in row)
        cell_format = cell_format._replace(suspects_decimal_comma=has_commas or delimiter == ";")
    return grid.build_table(header, columns, row_numbers, request, cell_format)


def _remove_padding(content: bytes, delimiter: str) -> bytes:
    """Remove the spaces that would hide an opening quote, or would delimit empty cells."""
    if delimiter != " ":
        mark = re.escape(delimiter.encode())
        if b'"' not in content or not re.search(rb' (?<=[%b\n] ) *"' % mark, b"\n" + content):
            return content
        return re.sub(rb"(?<![^%b\n]) *%b" % (mark, _QUOTED_CELL), rb"\1", content)
    if any(padding in content for padding in (b"\t", b"  ", b"\n ", b" \n")):
        parts = re.split(rb"(?<!\S)" + _QUOTED_CELL, content) if b'"' in content else [content]
        parts[::2] = map(_collapse_spaces, parts[::2])
        content = b"".join(parts)
    return content.strip(b" ")


def _collapse_spaces(content: bytes) -> bytes:
    content = content.replace(b"\t", b" ")
    while b"  " in content:  # Several passes are quicker than one of a regular expression.
        content = content.replace(b"  ", b" ")
    return content.replace(b"\n ", b"\n").replace(b" \n", b"\n")


def _parse_rows(
    content: bytes, delimiter: str, width: int, first_row_number: int
) -> tuple[list[pa.Array], np.ndarray]:
    """Return `width` columns of text, and the number of each of their rows in the file."""
    ragged_rows: list[arrow_csv.InvalidRow] = []

    def record_ragged_row(row: arrow_csv.InvalidRow) -> str:
        ragged_rows.append(row)
        return "skip"

    names = list(map(str, range(width)))
    content += b"\n\n"  # The last row is empty, unless a quote encloses it.
    table = arrow_csv.read_csv(
        pa.BufferReader(content),
        arrow_csv.ReadOptions(
            column_names=names, use_threads=False, block_size=min(len(content), _MAX_BLOCK_BYTES)
        ),
        arrow_csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=record_ragged_row,
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    for row in ragged_rows:
        row_number = first_row_number + row.number - 1
        if "\n" in row.text and row.text.count('"') % 2:
            raise FileError(_UNCLOSED_QUOTE.format(row_number))
        if row.text.replace(delimiter, "").strip():
            raise FileError(_describe_ragged_row(row.text, row_number, row.actual_columns, width))
    row_numbers = first_row_number + np.arange(len(table) + len(ragged_rows))
    row_numbers = np.delete(row_numbers, [row.number - 1 for row in ragged_rows])
    columns = [column.combine_chunks() for column in table.columns]
    if any(grid.get_row(columns, -1)):
        raise FileError(_UNCLOSED_QUOTE.format(row_numbers[-1]))
    for column in columns:
        if (np.frombuffer(column.buffers()[2], np.uint8) == ord("\n")).any():
            _check_enclosed_rows(column, row_numbers, delimiter, width)
    return columns, row_numbers


def _describe_ragged_row(text: str, row_number: int, cell_count: int, width: int) -> str:
    return (
        f"has {counted(cell_count, 'cell')} in row {row_number:,} ({text[:100]}), and {width} were "
        "expected. Write NA for a blank, quote a cell that holds the delimiter, and delete any "
        "stray quote or row of notes"
    )


def _check_enclosed_rows(
    column: pa.Array, row_numbers: np.ndarray, delimiter: str, width: int
) -> None:
    """Raise if two stray quotes in `column` enclose rows, with their delimiters and numbers.

    Notes rarely have as many of both, and hardly ever exactly one row's delimiters per line break.
    """
    is_multiline = pc.match_substring(column, "\n")
    is_suspect = pc.and_(
        is_multiline, pc.less_equal(width - 1, pc.count_substring(column, delimiter))
    )
    for index in np.flatnonzero(is_suspect).tolist():
        text = re.sub(rf"\n[\s{delimiter}]*\n", "\n", column[index].as_py())  # without blank rows
        cells = re.split(f"[{delimiter}\n]", text)
        number_count = sum(bool(re.fullmatch(r" ?-?\d[\d.,]*", cell)) for cell in cells)
        line_count = text.count("\n")
        is_exact = text.count(delimiter) == line_count * (width - 1)
        if number_count >= line_count * (1 if is_exact else 2):
            raise FileError(
                f"has a quote in row {row_numbers[index]:,} that encloses the next "
                f"{counted(line_count, 'line')} of data. {_QUOTE_ADVICE}"
            )
