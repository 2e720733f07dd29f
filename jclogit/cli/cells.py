"""From a text file's cells to a column of numbers, booleans, dates or text."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from decimal import Decimal
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from jclogit.data import text
from jclogit.formula.expressions import Use

MISSING = ("NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>")
# Excel's error values are missing whatever --missing says, in a workbook and in its export.
_ERROR_VALUES = ("#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!")
NUMBER_TYPES = (pa.int64(), pa.float64())


class CellFormat(NamedTuple):
    """The command's options for how a file is written."""

    decimal: str | None = None
    thousands: str | None = None
    missing: list[str] | None = None
    encoding: str | None = None
    suspects_decimal_comma: bool = False  # set by the reader, not by an option


def parse_column(
    cells: pa.Array, name: str, uses: Collection[Use], cell_format: CellFormat
) -> pa.Array:
    """Convert text `cells` to the type that suits the formula's `uses` of the column."""
    markers = pa.array(["", *_list_missing(cell_format), *_ERROR_VALUES], pa.string())
    if {*uses} == {"number"} and cell_format._replace(encoding=None) == CellFormat():
        # Most numeric columns need no other cleaning, which would take most of the time.
        numbers = _first_cast(_mask_cells(cells, pc.is_in(cells, markers)), NUMBER_TYPES)
        if numbers is not None:
            return numbers
    if len(cells[:1000].unique()) < min(len(cells), 1000) * 0.6:  # Parse each distinct cell once.
        encoded = cells.dictionary_encode()
        return parse_column(encoded.dictionary, name, uses, cell_format).take(encoded.indices)
    cells = text.tidy(cells)
    absent = pc.is_in(cells, markers)
    if cell_format.missing:  # -99 is also -99.0
        zeros = rf"^(-?\d+)(?:[{cell_format.decimal or '.'}]0*|([.,]\d*[1-9])0*)$"
        short = (pc.replace_substring_regex(x, zeros, r"\1\2") for x in (cells, markers))
        absent = pc.is_in(*short)
    cells = _mask_cells(cells, absent)
    if cell_format.missing and "" not in cell_format.missing:
        _check_unlisted_missing(cells, name)
    if "code" in uses:
        _check_rounded_codes(cells, name)
    if "text" not in uses and (numbers := _numbers(cells, name, uses, cell_format)) is not None:
        if "code" not in uses or _as_typed(cells, numbers, strictly={*uses} == {"code"}):
            return numbers
        return _in_numeric_order(cells, numbers) if {*uses} == {"code"} else cells
    kinds = pa.bool_(), pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC")
    return cells if (found := _first_cast(cells, kinds["text" in uses :])) is None else found


def _list_missing(cell_format: CellFormat) -> list[str]:
    """Return the missing values, with each number also in the file's own marks."""
    missing = list(MISSING if cell_format.missing is None else cell_format.missing)
    marks = str.maketrans({".": cell_format.decimal or ".", ",": cell_format.thousands})
    numbers = [Decimal(x) for x in missing if re.fullmatch(r"-?([1-9]\d*|0)(\.\d+)?", x)]
    return missing + [format(x, style).translate(marks) for x in numbers for style in ("f", ",f")]


def _check_unlisted_missing(cells: pa.Array, name: str) -> None:
    """Raise for a default missing value that --missing has turned into a label."""
    if len(unlisted := cells.filter(pc.is_in(cells, pa.array(MISSING)))):
        raise ValueError(
            f"Column {name} has the text '{unlisted[0]}', which --missing does not list. If it is "
            f"missing, add --missing '{unlisted[0]}'; if it is a label, add --missing ''."
        )


def _mask_cells(cells: pa.Array, is_missing: pa.Array) -> pa.Array:
    return pc.if_else(is_missing, None, cells) if pc.any(is_missing).as_py() else cells


def _check_rounded_codes(cells: pa.Array, name: str) -> None:
    """Raise for identifiers that a spreadsheet has rounded, which may have merged them."""
    rounded = cells.filter(pc.match_substring(cells, "E+"))
    rounded = rounded.filter(pc.match_substring_regex(rounded, r"^\d([.,]\d+)?E\+[1-9]\d$"))
    if len(rounded):
        raise ValueError(
            f"Column {name} has the identifier {rounded[0].as_py()}, which a spreadsheet has "
            "rounded, so distinct ones may have merged. Store the column as text, from its source."
        )


def _numbers(
    cells: pa.Array, name: str, uses: Collection[Use], cell_format: CellFormat
) -> pa.Array | None:
    decimal, thousands = cell_format.decimal or ".", cell_format.thousands
    if not pc.all(pc.string_is_ascii(cells)).as_py():
        cells = pc.replace_substring(cells, "−", "-")  # the typographic minus sign
    dotted = cells[:0]
    if thousands != "." and (decimal == "," or cell_format.suspects_decimal_comma):
        dotted = cells.filter(pc.match_substring(cells, "."))
    if len(dotted) and {*uses} != {"code"} and _all_match(cells, text.number_pattern(",", ".")):
        raise ValueError(
            f"Column {name} has {dotted[0].as_py()!r}. If the point groups thousands, pass "
            '--decimal "," --thousands "."; if it is the decimal mark, pass --decimal ".".'
        )
    if decimal == "," and len(dotted):
        if {*uses} != {"code"} and _all_match(dotted, text.number_pattern(".", None)):
            raise ValueError(f"Column {name} has {dotted[0].as_py()!r}, but --decimal is a comma.")
        return None
    if thousands and pc.any(pc.match_substring(cells, thousands)).as_py():
        if not _all_match(cells, text.number_pattern(decimal, thousands)):
            return None
        cells = pc.replace_substring(cells, thousands, "")
    cells = cells if decimal == "." else pc.replace_substring(cells, decimal, ".")
    return _first_cast(cells, NUMBER_TYPES)


def _first_cast(cells: pa.Array, kinds: Iterable[pa.DataType]) -> pa.Array | None:
    for kind in kinds:
        with suppress(pa.ArrowInvalid):
            cells[:100].cast(kind)  # a cast that fails still reads to the end
            return cells.cast(kind)
    return None


def _all_match(cells: pa.Array, pattern: str) -> bool:
    return pc.all(pc.match_substring_regex(cells.unique(), f"^(?:{pattern})$")).as_py()


def _as_typed(cells: pa.Array, numbers: pa.Array, strictly: bool) -> bool:
    """Whether codes are still distinct as numbers and, if `strictly`, would look the same too."""
    distinct = cells.unique()
    padded = pc.match_substring_regex(distinct, r"^0\d|[.,]\d*[1-9]0+$|[a-zA-Z]|\d{16}")
    return len(distinct) == len(numbers.unique()) and not (strictly and pc.any(padded).as_py())


def _in_numeric_order(cells: pa.Array, numbers: pa.Array) -> pa.Array:
    found = pa.table({"number": numbers, "code": cells}).drop_null().group_by(["number", "code"])
    order = [("number", "ascending"), ("code", "ascending")]
    levels = found.aggregate([]).sort_by(order)["code"].combine_chunks()
    return pa.DictionaryArray.from_arrays(pc.index_in(cells, levels), levels, ordered=True)
