"""The columns that designs read: labels, and times as numbers, durations or dates."""

from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import TypeAlias

import numpy as np
import pandas as pd

from jclogit.aliases import Data
from jclogit.data.labels import read_labels
from jclogit.data.table import Table, plain
from jclogit.data.times import parse_compact_dates, parse_dates
from jclogit.errors import MissingDataWarning, counted, warn

Names: TypeAlias = str | Sequence[str]

MOST_DAYS = 10**9  # so that a person and a day fit in one 64-bit key


def open_table(data: Data, name: str) -> Table:
    if not (table := Table(data)).rows:
        raise ValueError(f"{name} has no rows.")
    return table


def read_names(option: str, given: Names | None) -> list[str]:
    several = isinstance(given, list | tuple | pd.Index)
    names = [] if given is None else list(given) if several else [given]
    for name in (name for name in names if not isinstance(name, str)):
        raise TypeError(f"{option} takes names of columns, not {type(name).__name__}.")
    return list(dict.fromkeys(map(str, names)))


def column(table: Table, name: str) -> pd.Series:
    if not isinstance(name, str):
        raise TypeError(f"Give the name of a column, not {type(name).__name__}.")
    if table[name].ndim != 1:
        raise ValueError(f"Column {name} must have one value per row.")
    return table[name]


def read_groups(table: Table, names: list[str]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Each row's combination of labels, numbered as they appear, and where each is missing."""
    if not names:
        return np.zeros(table.rows, np.int64), {}
    parts = [column(table, name) for name in names]
    labels = read_labels(parts, " and ".join(names))
    codes = pd.factorize(labels.keys)[0]
    if labels.missing is not None:  # whose keys may equal those of real labels
        codes = pd.factorize(np.where(labels.missing, -1, codes))[0]
    return codes, {name: x.isna().to_numpy() for name, x in zip(names, parts)}


def complete(missing: Mapping[str, np.ndarray], one: str, many: str | None = None) -> np.ndarray:
    """Where no column is missing. Warns of the rest."""
    lost = np.logical_or.reduce(list(missing.values()))
    where = " or ".join(name for name, mask in missing.items() if mask.any())
    if lost.all():
        raise ValueError(f"Every {one} has a missing {where}.")
    if lost.any():
        warn(
            f"Left out {counted(lost.sum(), one, many)} with a missing {where}.", MissingDataWarning
        )
    return ~lost


def refuse_rows(wrong: np.ndarray, table: Table, names: Sequence[str], complaint: str) -> None:
    """Raise for the first wrong row, with its values in those columns."""
    if wrong.any():
        row, more = int(wrong.argmax()), wrong.sum() - 1
        values = ", ".join(f"{name} = {table[name].iloc[row]}" for name in dict.fromkeys(names))
        others = f", and {counted(more, 'other row')}" if more else ""
        raise ValueError(f"{complaint} See row {row} (counting from 0), with {values}{others}.")


def read_times(table: Table, name: str, *, local: bool) -> pd.Index:
    """Numbers, durations or dates. Offsets in text give way to UTC, or if `local` are dropped."""
    try:
        values = column(table, name).array
    except ValueError as error:
        if "tz-aware" not in str(error).lower():
            raise
        raise ValueError(
            f"Column {name} mixes time zones. Convert it to one, with pd.to_datetime(x, utc=True)."
        ) from None
    if isinstance(values, pd.Categorical):
        times = pd.Index(plain(values.categories.array, name))
        if times.dtype.kind == "O":
            times = parse_dates(values.categories.astype(str), name, local)
        refuse_rows(
            np.append(times.isna(), False)[values.codes],
            table,
            [name],
            f"Column {name} has text that is not a date such as 2020-12-31. Correct it, or "
            "convert the column with pd.to_datetime(x, format=...) or pd.to_numeric(x).",
        )
        times = pd.Index(pd.api.extensions.take(times.array, values.codes, allow_fill=True))
    else:
        times = pd.Index(values)
    if times.dtype.kind in "Mm":
        return times
    if times.dtype.kind == "b":
        raise ValueError(f"Column {name} must hold times, but it holds True and False.")
    numbers = times.to_numpy(float, na_value=np.nan)
    refuse_rows(np.isinf(numbers), table, [name], f"Column {name} has an infinite time.")
    return pd.Index(numbers) if times.hasnans or times.dtype.kind == "f" else times.astype(np.int64)


def common_scale(times: Mapping[str, pd.Index]) -> bool:
    """Whether these are dates. Refuses a mixture, in which an empty column has no part."""
    dated = {x.dtype.kind == "M": name for name, x in times.items() if not x.isna().all()}
    if len(dated) > 1:
        raise ValueError(
            f"{dated[True]} holds dates, and {dated[False]} does not. Put them on one scale. For "
            "ages in days, subtract the date of birth from each column of dates."
        )
    return True in dated


def as_days(times: Mapping[str, pd.Index]) -> dict[str, np.ndarray]:
    """Floats with NaN. A date counts from 1970, and belongs to the day on its own clock."""
    for name, values in times.items():
        if parse_compact_dates(values, name) is not values:
            raise ValueError(
                f"{name} holds dates as YYYYMMDD numbers, whose differences are not days. Convert "
                'it with pd.to_datetime(x.astype("Int64").astype("string"), format="%Y%m%d").'
            )
    zoned = {name: x for name, x in times.items() if getattr(x, "tz", None) is not None}
    for (name, values), (other_name, other) in permutations(zoned.items(), 2):
        converted = values.tz_convert(other.tz)
        if not values.tz_localize(None).equals(converted.tz_localize(None)):
            raise ValueError(
                f"{name} is in {values.tz}, and {other_name} is in {other.tz}, so their days "
                "differ. Use .dt.tz_convert() to give them one."
            )
    return {name: _days(x) for name, x in times.items()}


def _days(times: pd.Index) -> np.ndarray:
    if times.dtype.kind not in "Mm":
        return times.to_numpy(float)
    values = (times.tz_localize(None) if times.dtype.kind == "M" else times).to_numpy()
    whole = values.astype(f"{values.dtype.kind}8[D]").view(np.int64)
    return np.where(np.isnat(values), np.nan, whole)
