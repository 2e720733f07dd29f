"""The rows of a design: runs of integers, and the caller's columns taken at them."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from jclogit.data.limits import check_memory
from jclogit.data.table import Table

_WORKSPACE = 80  # bytes a row: the design's own columns, and the indices that build them


def runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(start, start + length)` for each, end to end."""
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())


def distinct(keys: np.ndarray) -> np.ndarray:
    """Sorted, once each. `np.unique` hashes integers, which is many times slower for many."""
    keys = np.sort(keys)
    return keys[np.append(True, keys[1:] != keys[:-1])[: len(keys)]]


def carried(table: Table, names: Iterable[str], reserved: Iterable[str]) -> dict[str, pd.Series]:
    """Columns that pass to the output as they are, beside those with the `reserved` names."""
    found = {name: table.original(name) for name in names}
    for name in (name for name in reserved if name in found):
        raise ValueError(f"The result would have two columns named {name}. Rename yours.")
    for name in (name for name, values in found.items() if values.ndim != 1):
        raise ValueError(f"Column {name} must have one value per row. Split it into columns.")
    return found


def check_size(rows: int, columns: Mapping[str, pd.Series], remedy: str) -> None:
    width = _WORKSPACE + sum(values.nbytes / len(values) for values in columns.values())
    check_memory(rows * width, f"A design of {rows:,} rows", remedy)


def take(columns: Mapping[str, pd.Series], rows: np.ndarray) -> dict[str, pd.Series]:
    return {
        name: pd.Series(values.array.take(rows), dtype=values.dtype, copy=False)
        for name, values in columns.items()
    }
