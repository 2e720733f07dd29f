"""Choose the reader of a file by its suffix."""

import bz2
import codecs
import datetime
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import pandas as pd
import pyarrow as pa

from jclogit.aliases import Data
from jclogit.cli.cells import CellFormat
from jclogit.cli.delimited import read_delimited
from jclogit.cli.grid import FileError, Request
from jclogit.errors import listing

T = TypeVar("T")

_TEXT = ("", ".csv", ".tsv", ".txt", ".tab", ".dat", ".raw", ".prn")
_PARQUET = (".parquet", ".pq")
_EXCEL = (".xlsx", ".xlsm", ".xlsb", ".xls")
_R = (".rds", ".rdata", ".rda")
_READSTAT = (".sav", ".zsav", ".sas7bdat")


def _unzip(content: bytes) -> bytes:
    archive = zipfile.ZipFile(io.BytesIO(content))
    names = [x for x in archive.namelist() if not x.endswith("/") and "__MACOSX/" not in x]
    if len(names) != 1:
        raise FileError(f"holds {len(names)} files ({listing(names)}). Extract the one to fit")
    return archive.read(names[0])


_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
    ".zip": _unzip,
    ".zst": lambda content: pa.input_stream(pa.py_buffer(content), "zstd").read(),
}


def read_file(path: Path, request: Request, cell_format: CellFormat, sheet: str | None) -> Data:
    """Return the file's content in a form that `clogit` takes as its data."""
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    inner = path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path
    suffix = ".parquet" if path.is_dir() else inner.suffix.lower()
    if sheet is not None and suffix not in _EXCEL + _R:
        raise ValueError("--sheet applies only to a workbook or to R data.")
    if cell_format.encoding and suffix in (*_PARQUET, *_EXCEL, ".dta"):
        raise ValueError(f"--encoding does not apply to a {suffix} file, which declares its own.")
    is_typed = suffix in (*_PARQUET, *_R, *_READSTAT, ".dta")
    if is_typed and cell_format._replace(encoding=None) != CellFormat():
        raise ValueError("--decimal, --thousands and --missing apply only to text and workbooks.")
    try:
        return _read_format(path, suffix, request, cell_format, sheet)
    except FileError as error:
        raise ValueError(f"{path} {error}.") from None
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}: install jclogit with its 'files' extra.") from None


def _read_format(
    path: Path, suffix: str, request: Request, cell_format: CellFormat, sheet: str | None
) -> Data:
    if suffix in _PARQUET:
        return path
    if suffix == ".dta":
        with _report_damage(suffix):
            return pd.read_stata(path, convert_categoricals=False, convert_dates=False)
    if suffix in _READSTAT:
        return _read_spss_or_sas(path, suffix, cell_format.encoding)
    if suffix in _EXCEL:
        from jclogit.cli.workbook import find_sheet_header, load_sheets, read_sheet

        with _report_damage(suffix):
            sheets = load_sheets(path)
        chosen = _choose_table(sheets, "sheets", sheet, lambda x: find_sheet_header(x, request)[1])
        return read_sheet(chosen, request, cell_format)
    if suffix in _R:
        from jclogit.cli.r_objects import load_frames

        with _report_damage(suffix):
            frames = load_frames(path, cell_format.encoding)
        return _choose_table(frames, "data frames", sheet, request.count_names)
    return _read_text(path, suffix, request, cell_format)


@contextmanager
def _report_damage(suffix: str) -> Iterator[None]:
    """The libraries raise errors of many types for a truncated or misnamed file."""
    try:
        yield
    except (MemoryError, PermissionError, ImportError, FileError):
        raise
    except Exception as error:
        remedy = "It is damaged, or is not what its name says"
        if suffix in _R:
            remedy += ", or it holds a fitted model. Save the data frame alone, with saveRDS()"
        if suffix in _R + _READSTAT and any(x in str(error) for x in ("encod", "decod", "charac")):
            remedy = "Pass the --encoding of its text, such as latin1"
        raise FileError(f"cannot be read as a {suffix} file ({error}). {remedy}") from None


def _choose_table(
    tables: Mapping[str, T], plural: str, name: str | None, count_names: Callable[[T], int]
) -> T:
    """Return the table called `name`, or else the only one with the most of the formula's names."""
    if not tables:
        raise FileError(f"has no {plural}")
    if name is not None:
        if name not in tables:
            raise FileError(f"has the {plural} {listing(tables)}, but not {name}")
        return tables[name]
    counts = {key: count_names(table) for key, table in tables.items()}
    best = [key for key, count in counts.items() if count == max(counts.values())]
    if len(best) > 1:
        extent = "the formula's columns" if counts[best[0]] else "none of the formula's names"
        raise FileError(f"has {extent} in the {plural} {listing(best)}. Choose one with --sheet")
    return tables[best[0]]


def _read_spss_or_sas(path: Path, suffix: str, encoding: str | None) -> pd.DataFrame:
    import pyreadstat

    read = pyreadstat.read_sas7bdat if suffix == ".sas7bdat" else pyreadstat.read_sav
    with _report_damage(suffix):
        frame = read(path, encoding=encoding)[0]
        # A time of day wraps at 24 hours, so those columns stay numbers of seconds.
        times = [
            x for x in frame if any(isinstance(y, datetime.time) for y in frame[x].dropna()[:1])
        ]
        if times:
            seconds = read(path, encoding=encoding, usecols=times, disable_datetime_conversion=True)
            frame[times] = seconds[0][times]
    return frame


def _read_text(path: Path, suffix: str, request: Request, cell_format: CellFormat) -> Data:
    with _report_damage(path.suffix):
        content = _DECOMPRESSORS.get(path.suffix.lower(), bytes)(path.read_bytes())
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = cell_format.encoding or ("utf-16" if is_utf16 else "utf-8")
    try:
        if encoding != "utf-8" or not content.isascii():
            content = content.decode(encoding).removeprefix("\ufeff").encode()
        if b"\r" in content:
            content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        content = content.removesuffix(b"\x1a")  # the end-of-file mark of DOS
        return read_delimited(content, request, cell_format)
    except (UnicodeError, FileError) as error:
        if suffix not in _TEXT:
            raise FileError(
                f"is a {suffix} file, which cannot be read as text ({error}). Save it as CSV, "
                "Parquet, Excel, R, Stata, SPSS or SAS data"
            ) from None
        if isinstance(error, FileError) and b"\0" not in content[:100]:
            raise
        raise FileError(
            f"is not {encoding} text. Pass its --encoding, such as cp1252 or utf-16-le. If it has "
            "another format, as an Excel workbook does, give it that suffix"
        ) from None
