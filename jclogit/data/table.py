"""Any data frame, read one column at a time as pandas."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from itertools import islice
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd
from narwhals.dependencies import is_pyarrow_table

from jclogit.aliases import Data
from jclogit.data import columns, scratch, text
from jclogit.data.arrays import is_sparse
from jclogit.data.arrow import Source, series
from jclogit.data.limits import check_memory
from jclogit.errors import listing
from jclogit.streams import map_in_streams


class History(NamedTuple):
    """The times and the series of rows that are made up, in place of those that a lag names."""

    time: np.ndarray
    by: np.ndarray


class Table:
    history: History | None = None

    def __init__(self, data: Data) -> None:
        self.index = data.index if isinstance(data, pd.DataFrame) else None
        self._files = Source.of_parquet(data) if isinstance(data, str | os.PathLike) else None
        self._scratch: scratch.Scratch | None = None
        self._columns, self._texts = dict[str, pd.Series](), set[str]()
        self.rows, self.names, self.index_names, self._read = _open(self._files or data)
        self._counts = Counter(self.names)
        self.absent_times: dict[str, str] = {}  # for each lag that lost rows, a description

    def describe_absent_times(self) -> str:
        """Return a sentence for each of the first few lags that found no earlier time."""
        return " ".join(f"{call} {x}." for call, x in islice(self.absent_times.items(), 3))

    def __contains__(self, name: object) -> bool:
        return name in self._counts

    def original(self, name: str) -> pd.Series:
        if name not in self:
            raise ValueError(no_such_column(name, self.names))
        if self._counts[name] > 1:
            raise ValueError(f"The data have several columns named {name}. Rename them.")
        return self._read(name)

    def __getitem__(self, name: str) -> pd.Series:
        """A column in one of the few dtypes that formulas work on, with rows numbered from 0."""
        if self._scratch:
            scratch.forget_pages(self._scratch.mappings, every=1)
        if name not in self._columns:
            if (
                self._scratch
                and self._files
                and self._counts[name] == 1
                and (parts := self._files.floats(name))
            ):
                kept = self._scratch.write(parts, np.float64, (self.rows,))
                return self._columns.setdefault(name, pd.Series(kept, name=name, copy=False))
            original = self.original(name)
            if (matrix := _as_matrix(original, name)) is not None:
                return self._columns.setdefault(name, matrix)
            values = plain(original.array, name)
            if isinstance(values, pd.Categorical) and not _is_dictionary(original):
                self._texts.add(name)
            values = self.keep(values) if isinstance(values, np.ndarray) else values
            self._columns[name] = pd.Series(values, name=name, copy=False)
        return self._columns[name]

    def load(self, names: list[str]) -> None:
        """Read long columns two at a time. More at once would raise the peak of memory."""
        if self.rows > 100_000:
            map_in_streams(self.__getitem__, names, 2)

    def is_text(self, name: str) -> bool:
        """Whether a column is categorical only because text is held that way."""
        return self[name].ndim == 1 and name in self._texts

    def has_lost_order(self, name: str) -> bool:
        """Whether a column was saved as an ordered categorical, but without its order."""
        return self._files is not None and self._files.has_lost_order(name)

    def order(self, name: str, dtype: pd.CategoricalDtype) -> None:
        """From now on, compare a column's levels in this order."""
        values = self[name].astype("category")
        if unseen := [x for x in values.dropna().unique() if x not in dtype.categories]:
            raise ValueError(f"{name} has the unseen level {listing(unseen)}.")
        self._columns[name] = values.cat.set_categories(dtype.categories, ordered=True)
        self._texts.discard(name)

    def expect(self, columns: int) -> None:
        """From now on, keep values in a scratch file if so many columns of a file are too many."""
        if self._files and 8 * self.rows * max(columns, 4) > scratch.IN_MEMORY_BYTES:
            self._scratch = self._scratch or scratch.Scratch([])

    def keep(self, values: np.ndarray) -> np.ndarray:
        on_disk = self._scratch and values.dtype.kind in "iuf" and not scratch.mappings([values])
        return self._scratch.keep(values) if self._scratch and on_disk else values

    def build(
        self, block: Callable[[slice], np.ndarray], width: int, dtype: type[np.floating]
    ) -> np.ndarray:
        """`[rows, width]`, from a function that makes a few of those rows."""
        step, shape = max(2**17 // width, 64), (self.rows, width)
        spans = [slice(start, start + step) for start in range(0, self.rows, step)]
        if self._scratch:
            return self._scratch.write(((s.start, block(s)) for s in spans), dtype, shape)
        check_memory(math.prod(shape) * np.dtype(dtype).itemsize, f"A term of {width:,} columns")
        result = np.empty(shape, dtype)
        for span in spans:
            result[span] = block(span)
        return result


def _open(data: Data | Source) -> tuple[int, list[str], list[str], Callable[[str], pd.Series]]:
    """The number of rows, the columns' names, those of them that are an index, and the reader."""
    if isinstance(data, Source) or is_pyarrow_table(data):
        source = data if isinstance(data, Source) else Source.of_table(data)
        return source.rows, source.names, source.index_names, source.column
    if isinstance(data, Mapping):
        columns.shared_index(data)
        matrices = {str(key): x for key, x in data.items() if len(getattr(x, "shape", ())) == 2}
        rest = {key: x for key, x in data.items() if str(key) not in matrices}
        rows, _, _, read = _open(pd.DataFrame(rest))
        if matrices and not rest:
            rows = next(iter(matrices.values())).shape[0]
        for key, matrix in matrices.items():
            if matrix.shape[0] != rows:
                raise ValueError(f"The data have {rows:,} rows, but {key} has {matrix.shape[0]:,}.")
        return rows, list(map(str, data)), [], lambda x: matrices[x] if x in matrices else read(x)
    if isinstance(data, pd.DataFrame):
        frame, tops = data, data.columns.get_level_values(0)
        labels = {str(label): label for label in tops}
        index = {str(x): x for x in frame.index.names if x is not None and str(x) not in labels}

        def read(name: str) -> pd.Series:
            if name in labels:
                return frame[labels[name]]
            return pd.Series(frame.index.get_level_values(index[name]), frame.index)

        names = list(labels if frame.columns.nlevels > 1 else map(str, tops))
        return len(frame), [*names, *index], list(index), read
    other = nw.from_native(data, pass_through=True)
    other = other.collect() if isinstance(other, nw.LazyFrame) else other
    if not isinstance(other, nw.DataFrame):
        raise TypeError(
            "A formula needs a pandas or polars data frame, a dict of columns or the path of "
            f"a Parquet file, not {type(data).__name__}."
        )
    return len(other), other.columns, [], lambda name: columns.as_series(other[name])


def read_matrix_entry(matrix: Any, name: str) -> pd.DataFrame | np.ndarray:
    """Convert a two-dimensional entry of the data or the context. Formulas hold it dense."""
    if isinstance(matrix, pd.DataFrame):
        return matrix.reset_index(drop=True)
    if is_sparse(matrix):
        remedy = "Pass it as X to jclogit.fit, which keeps it sparse."
        check_memory(16 * math.prod(matrix.shape), f"In a formula, the matrix {name}", remedy)
        matrix = matrix.toarray()
    return columns.numbers(matrix, name)


def _as_matrix(values: pd.Series, name: str) -> pd.DataFrame | np.ndarray | None:
    """A matrix that stands under one name, or whose rows are a column's cells."""
    if values.ndim == 2:
        return read_matrix_entry(values, name)
    if values.dtype.kind != "O" or values.dtype == "category" or not len(values):
        return None
    if not isinstance(first := values.iloc[values.notna().argmax()], list | np.ndarray):
        return None
    cells = [x if np.ndim(x) else np.full(len(first), np.nan) for x in values]
    return columns.numbers(cells, f"Column {name}")


def _is_dictionary(values: pd.Series) -> bool:
    return str(values.dtype).startswith(("category", "dictionary"))


def no_such_column(name: str, names: Iterable[str]) -> str:
    spelled = {other.lower(): other for other in names}
    near = get_close_matches(name.lower(), spelled, 1, 0.6)
    near = near or [other for other in spelled if other.startswith(name.lower())]
    if not near:
        return f"The data have no column {name!r}. They have {listing(names, 20)}."
    best = spelled[near[0]]
    quote = "" if best.isidentifier() else f" In a formula, write it in backticks: `{best}`."
    return f"The data have no column {name!r}. Did you mean {best!r}?{quote}"


def plain(
    values: pd.api.extensions.ExtensionArray, name: str
) -> np.ndarray | pd.api.extensions.ExtensionArray:
    """Booleans, 64-bit integers, which do not overflow in a product, floats or a categorical."""
    if isinstance(values.dtype, pd.ArrowDtype) and values.dtype.kind not in "biuf":
        values = series(values.__arrow_array__()).array
    if isinstance(values, pd.Categorical):
        text.check_float_labels(values.categories, f"Column {name}")
        return text.tidy_levels(values)
    kind = values.dtype.kind
    if kind in "OUS":
        if str(values.dtype) == "object" and _kind_of(values).startswith("mixed"):
            values = pd.array(text.tidy_objects(np.asarray(values)), object)
        found = _kind_of(values)
        if found in ("mixed", "mixed-integer"):
            _refuse_mixed(values, name)
        if found in ("decimal", "integer") and str(values.dtype) == "object":
            return _convert_exact_numbers(np.asarray(values), name)
        kinds = {"boolean": "b", "integer": "i", "floating": "f", "empty": "f"}
        kind = (kinds | {"mixed-integer-float": "f", "date": "M", "datetime": "M"}).get(found, "O")
    if kind == "O":
        codes, levels = text.factorize(
            np.asarray(values) if str(values.dtype) == "object" else values, name
        )
        ranks, levels = pd.factorize(levels, sort=True)
        return pd.Categorical.from_codes(np.append(ranks, -1)[codes], levels)
    if kind in "Mm":
        return (pd.to_datetime if kind == "M" else pd.to_timedelta)(values)
    if kind == "f":
        return columns.numbers(pd.Series(values, copy=False), name)
    is_uint64 = values.dtype.kind == "u" and values.dtype.itemsize == 8
    wide = is_uint64 and pd.Series(values).fillna(0).max() >= 2**63
    if isinstance(values, pd.arrays.NumpyExtensionArray) and values.dtype.kind != "O":
        return np.asarray(values, bool if kind == "b" else np.uint64 if wide else np.int64)
    nullable = pd.array(values, "boolean" if kind == "b" else "UInt64" if wide else "Int64")
    return nullable if nullable.isna().any() else nullable.to_numpy(nullable.dtype.numpy_dtype)


def _convert_exact_numbers(
    values: np.ndarray, name: str
) -> np.ndarray | pd.api.extensions.ExtensionArray:
    """Convert decimals or Python integers to 64-bit integers if all fit, and else to floats."""
    codes, distinct = pd.factorize(values)
    if all(-(2**63) <= x < 2**64 and x == int(x) for x in distinct):
        integers = pd.Index([int(x) for x in distinct])
        if integers.dtype.kind in "iu":
            return plain(pd.array(integers.to_numpy()).take(codes, allow_fill=True), name)
    return np.append(distinct.astype(np.float64), np.nan)[codes]


def _kind_of(values: pd.api.extensions.ExtensionArray) -> str:
    return pd.api.types.infer_dtype(np.asarray(values) if str(values.dtype) == "object" else values)


def _refuse_mixed(values: Iterable[object], name: str) -> None:
    for cell in (value for value in values if isinstance(value, str)):
        raise ValueError(
            f"Column {name} mixes numbers with text such as {cell!r}. Correct those cells or "
            "make them missing; for a factor, convert the whole column to text."
        )
