"""A result as the contents of a file."""

import io
import json
import math
import os
import shutil
import tempfile
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import pandas as pd

from jclogit.aliases import Interval
from jclogit.errors import listing
from jclogit.result import Result

_TEXT_SUFFIXES = ("", ".txt", ".text", ".log", ".out", ".md")
_TABLE_FORMATS = {".csv": "csv", ".tsv": "tsv", ".json": "json", ".xlsx": "xlsx"}
_BINARY_SUFFIXES = {".xls", ".xlsm", ".ods", ".doc", ".docx", ".pdf", ".parquet", ".pq", ".dta"}
_BINARY_SUFFIXES |= {".sav", ".sas7bdat", ".rds", ".rda", ".rdata", ".gz", ".zip"}


def choose_format(path: Path | None, requested: str | None) -> str:
    """Return the format that the suffix of `path` names, which must agree with any `requested`."""
    suffix = "" if path is None else path.suffix.lower()
    named = _TABLE_FORMATS.get(suffix)
    if requested not in (None, named) and (named or requested == "xlsx"):
        expected = "txt" if requested == "text" else requested
        raise ValueError(f"With --format {requested}, give an --output that ends in .{expected}.")
    if not named and (suffix in _BINARY_SUFFIXES or not (requested or suffix in _TEXT_SUFFIXES)):
        raise ValueError(
            f"--output cannot be a {suffix} file. Use .txt, {listing(_TABLE_FORMATS)}."
        )
    if named == "xlsx" and find_spec("openpyxl") is None:  # before the fit, which may be long
        raise ImportError(".xlsx output needs openpyxl: install jclogit with its 'files' extra.")
    return named or requested or "text"


def render(result: Result, format: str, alpha: float, intervals: Interval | None) -> str | bytes:
    """Return the content of a file in that `format`."""
    if format == "text":
        return f"{result.summary(alpha, method=intervals)}\n"
    table = result.tidy(alpha, method=intervals).reset_index()
    if format in ("csv", "tsv"):
        # A spreadsheet would run a cell that starts with one of these as a formula.
        terms = [
            f"'{t}" if t.lstrip().startswith(("=", "+", "-", "@")) else t
            for t in map(str, table.term)
        ]
        delimiter = "," if format == "csv" else "\t"
        return table.assign(term=terms).to_csv(sep=delimiter, index=False, lineterminator="\n")
    tables = {"coefficients": table}
    if result.points is not None:
        tables["spreads"] = result.spreads(alpha).reset_index()
    if len(result.edf):
        tables["smooths"] = result.smooth_tests().reset_index()
    if format == "xlsx":
        lines = str(result.summary(alpha, method=intervals)).splitlines()
        return _render_workbook(tables | {"summary": pd.DataFrame({"summary": lines})})
    rows = {
        name: [{key: _plain(x) for key, x in row.items()} for row in own.to_dict("records")]
        for name, own in tables.items()
    }
    facts = {
        name: _plain(getattr(result, name))
        for name in ("converged", "llf", "nobs", "n_strata", "aliased", "separated")
    }
    return json.dumps({**rows, **facts, "tally": result.tally._asdict()}, indent=1) + "\n"


def _plain(value: object) -> object:
    """JSON has no NaN and no infinity."""
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value


def _render_workbook(tables: dict[str, pd.DataFrame]) -> bytes:
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
    from openpyxl.styles import Font

    with pd.ExcelWriter(buffer := io.BytesIO(), engine="openpyxl") as writer:
        for name, table in tables.items():
            printable = table.replace(ILLEGAL_CHARACTERS_RE, "\ufffd", regex=True)
            printable.to_excel(writer, sheet_name=name, index=False)
            for cell in chain.from_iterable(writer.sheets[name].rows):
                if isinstance(cell.value, str):
                    cell.data_type = "s"  # openpyxl takes "=..." for a formula.
                if name == "summary":
                    cell.font = Font(name="Courier New")
    return buffer.getvalue()


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace the file in one step, so that a failure leaves the old one as it was."""
    content = content.encode() if isinstance(content, str) else content
    if path.exists() and not path.is_file():  # such as a pipe
        path.write_bytes(content)
        return
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        draft = Path(directory, path.name)
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)
