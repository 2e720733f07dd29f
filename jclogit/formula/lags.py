"""Values from earlier times. They follow a column of times, whatever the order of the rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from jclogit.aliases import Column, Labels
from jclogit.checks import whole_number
from jclogit.data.labels import read_labels
from jclogit.data.limits import MOST_COLUMNS, check_memory
from jclogit.data.times import read_lag_times
from jclogit.errors import counted, listing
from jclogit.formula import splines
from jclogit.formula.splines import Points
from jclogit.formula.values import Basis, Factor, State

MAX_LAG = 10_000
# The key under which a first evaluation describes absent times in its state. The evaluator pops it.
ABSENT_TIMES = "absent_times"
_TIME_TOLERANCE = 1e-6
_EPOCH = pd.Timestamp(0).as_unit("s")


class _Timeline:
    """An index from each series and time to the row that holds its value."""

    def __init__(self, x: pd.Series, time: Column, by: Labels | None) -> None:
        keys = None if by is None else read_labels(_unwrapped(by), "by")
        instants = read_lag_times(pd.Series(time))
        if len(instants) != len(x) or (keys and len(keys.keys) != len(x)):
            raise ValueError("time and by must be columns, with several written by=[a, b]")
        self.has_dates = instants.dtype.kind == "M"
        clock = np.asarray((instants - _EPOCH).days if self.has_dates else instants, float)
        series = np.zeros(len(x), int) if keys is None else pd.factorize(keys.keys)[0]
        is_indexed = np.isfinite(clock) & (not keys or keys.missing is None or ~keys.missing)
        self.times, time_index = np.unique(np.where(is_indexed, clock, np.inf), return_inverse=True)
        # A cell is a series and a time. Searches for them in order are many times as fast.
        cells = series * len(self.times) + time_index
        self.cells, self.cell = np.unique(cells, return_inverse=True)
        rows = np.flatnonzero(is_indexed & x.notna().to_numpy())
        values = x.to_numpy()
        self.source = np.full(len(self.cells), -1)  # the row with each cell's value
        self.source[self.cell[rows]] = rows
        conflicts = rows[values[rows] != values[self.source[self.cell[rows]]]]
        if len(conflicts):
            row = conflicts[0]
            other_row = self.source[self.cell[row]]
            is_subdaily = self.has_dates and instants[row] != instants[other_row]
            raise ValueError(_describe_conflict(pd.Series(time).iloc[row], is_subdaily))

    def find_rows(self, lags: Sequence[int], state: State) -> np.ndarray:
        """Return `[lags, rows]`: the row with the value at each lag, or -1.

        The first call with a `state` records `lags` in it, and reports any absent times.
        """
        check_memory(24 * len(self.cell) * len(lags), "Every row's history", "Fit fewer lags.")
        cells = np.array([self._find_cells(k) for k in lags])
        if "lags" not in state:
            state["lags"] = [int(k) for k in lags]
            self._report_absent_times(lags, cells < 0, state)
        return np.append(self.source, -1)[cells][:, self.cell]

    def _find_cells(self, k: int) -> np.ndarray:
        """Return the cell that is `k` units before each cell in the same series, or -1."""
        earlier = np.searchsorted(self.times, self.times - k - _TIME_TOLERANCE)
        earlier = earlier.clip(max=len(self.times) - 1)
        with np.errstate(invalid="ignore"):  # A row without a time or a series is at infinity.
            time_exists = abs(self.times[earlier] - self.times + k) < _TIME_TOLERANCE
        time_index = self.cells % len(self.times)
        targets = self.cells - time_index + earlier[time_index]
        cell = np.searchsorted(self.cells, targets).clip(max=len(self.cells) - 1)
        return np.where(time_exists[time_index] & (self.cells[cell] == targets), cell, -1)

    def _report_absent_times(self, lags: Sequence[int], absent: np.ndarray, state: State) -> None:
        """`absent` is `[lags, cells]`. Raise if no cell has all of its lags."""
        cell_times = self.times[self.cells % len(self.times)]
        is_indexed = np.isfinite(cell_times)
        absent = absent & is_indexed
        is_incomplete = absent.any(axis=0)
        if not is_incomplete.any():
            return
        times = np.unique(np.concatenate([cell_times[mask] - k for k, mask in zip(lags, absent)]))
        # Gaps that all series share are listed first, and times before the first row last.
        times = times[np.lexsort((np.isin(times, self.times), times < self.times[0]))]
        shown = listing(map(self._format_time, times[:4]))
        if len(times) > 4:
            shown += f" and {len(times) - 4:,} more"
        if not is_incomplete[is_indexed].all():
            row_count = int(is_incomplete[self.cell].sum())
            state[ABSENT_TIMES] = (
                f"has no value on {counted(row_count, 'row')}, whose series lack the times {shown}"
            )
            return
        cause = "no row has all of its lags"
        for k, mask in zip(lags, absent):
            if mask[is_indexed].all():
                cause = f"no two times are {abs(k)} apart"
                break
        raise ValueError(
            f"{cause}, as the series lack the times {shown}. Add rows for those times, or give "
            "time as a count of steps, such as 12 * year + month or a number for each working day"
        )

    def _format_time(self, time: float) -> str:
        return str(np.datetime64(int(time), "D")) if self.has_dates else f"{time:.15g}"


def _describe_conflict(time: object, is_subdaily: bool) -> str:
    remedy = "Name the column that tells the series apart, as in by=id"
    if not is_subdaily:
        return f"it has several values at the time {time}. {remedy}"
    origin = pd.Timestamp(time).floor("D")
    return (
        f"it has several values on the day of {time}, and lags of dates count in calendar days. "
        f"For lags in hours, give time as (time - pd.Timestamp('{origin}')) // "
        f"pd.Timedelta('1h'). Are there several series? {remedy}"
    )


def _check_lag(name: str, k: object, minimum: int = -MAX_LAG) -> int:
    k = whole_number(name, k, minimum)
    if k > MAX_LAG:
        raise ValueError(f"{name} is {k:,}, and the limit is {MAX_LAG:,}")
    return k


def _read_numbers(x: pd.Series, function_name: str) -> np.ndarray:
    if getattr(x, "dtype", np.dtype("O")).kind not in "biuf" or np.ndim(x) != 1:
        raise ValueError(f"{function_name}() takes one column of numbers")
    return pd.Series(x).to_numpy(float, na_value=np.nan)


def lag(
    x: pd.Series | Factor, k: int, time: Column, by: Labels | None = None, *, _state: State
) -> pd.Series | Factor:
    """`x` at `k` units of `time` earlier in the same series, or missing."""
    if isinstance(x, Factor):
        return replace(x, values=lag(pd.Series(x.values), k, time, by, _state=_state))
    k = _check_lag("k", k)
    x = pd.Series(x)
    values = x.astype("boolean" if x.dtype == bool else x.dtype).array
    rows = _Timeline(x, time, by).find_rows([k], _state)[0]
    return pd.Series(values.take(rows, allow_fill=True))


def moving_average(
    x: pd.Series, lags: Sequence[int], time: Column, by: Labels | None = None, *, _state: State
) -> pd.Series:
    """Average `x` over the given lags of `time`.

    Args:
        x: A numeric column.
        lags: Each lag of the window, as in `[0, 1, 2]` or `range(7)`.
        time: Dates, which count in days, or numbers.
        by: The labels of each row's series, if there are several.

    Returns:
        The mean for each row. It is missing if the value at any of the lags is.
    """
    values = _read_numbers(x, "moving_average")
    # A number could be a width or a last lag, and a tuple could be a pair of bounds.
    if not isinstance(lags, list | range | np.ndarray) or not 0 < len(lags) <= 2 * MAX_LAG + 1:
        raise ValueError(
            f"lags must list each lag of the window, up to {MAX_LAG:,}, as in [0, 1, 2] or "
            f"range(0, 7), but it is {lags!r:.40}"
        )
    lags = [_check_lag("each lag", k) for k in lags]
    if len(set(lags)) < len(lags):
        raise ValueError(f"lags must be distinct, but they are {listing(lags)}")
    rows = _Timeline(pd.Series(values), time, by).find_rows(lags, _state)
    return pd.Series(np.append(values, np.nan)[rows].mean(axis=0))


def crossbasis(
    x: pd.Series,
    time: Column,
    lag: int,
    knots: Points = None,
    df: int | None = None,
    lag_knots: Points = None,
    lag_df: int | None = None,
    by: Labels | None = None,
    boundary_knots: Points = None,
    *,
    _state: State,
) -> Basis:
    """A basis in `x` times a basis in the lag, summed over the lags from 0 to `lag`."""
    values = _read_numbers(x, "crossbasis")
    lags = np.arange(_check_lag("lag", lag, 0) + 1.0)
    lag_width = lag_df or (len(lags) if lag_knots is None else np.size(lag_knots) + 2)
    width = lag_width * (df or (1 if knots is None else np.size(knots) + 1))
    if width > MOST_COLUMNS + 1:
        raise ValueError(f"it has {width:,} columns, and the limit is {MOST_COLUMNS:,}")
    timeline, curved = _Timeline(pd.Series(values), time, by), not (knots is None and df is None)
    if boundary_knots is not None and not curved:
        raise ValueError("boundary_knots needs knots or df")
    if curved and "knots" not in _state:
        series = values[timeline.source[timeline.source >= 0]]
        _state["knots"] = splines.choose_knots(
            series[np.isfinite(series)], df, knots, boundary_knots
        )
    history = np.append(values, np.nan)[timeline.find_rows(range(lag + 1), _state)].T

    over_lags, fields = np.eye(len(lags)), [f"lag {k}" for k in _state["lags"]]
    if not (lag_knots is None and lag_df is None):
        inner = None if lag_df is None else whole_number("lag_df", lag_df, 2) - 1
        chosen = splines.choose_knots(lags, inner, lag_knots, None)
        if len(chosen) > len(lags):
            raise ValueError(f"the spline of the lags has more columns than the {len(lags)} lags")
        over_lags = splines.natural(chosen, intercept=True)(lags)
        fields = [f"l{k + 1}" for k in range(len(chosen))]
    spline = splines.natural(_state["knots"]) if curved else lambda x: x[:, None]

    def expand(history: np.ndarray) -> np.ndarray:
        each = spline(history.ravel()).reshape(*history.shape, -1)
        return (each.mT @ over_lags).reshape(len(history), -1)

    if curved:
        fields = [f"v{j}, {x}" for j in range(1, len(_state["knots"])) for x in fields]
    return Basis(history, fields, expand)


def _unwrapped(by: Labels) -> Labels:
    if isinstance(by, list | tuple):
        return list(map(_unwrapped, by))
    return pd.Series(by.values) if isinstance(by, Factor) else by
