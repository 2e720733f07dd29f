"""Refuse expressions whose values depend on the order of the rows.

Row order is not time order: tables have gaps, hold several series and repeat days. Known window
and scan functions are refused by name. Any other expression that is not provably row-wise, such as
a call of the user's own function, is evaluated in two row orders, and the results are compared.
"""

import ast
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from jclogit.data.table import Table
from jclogit.formula import variables
from jclogit.formula.expressions import Expression, Scope
from jclogit.formula.rowwise import is_rowwise
from jclogit.formula.values import Factor

_SAMPLE_ROW_COUNT = 50_000
# Sums round differently in another order. This is relative to the largest value.
_TOLERANCE = 1e-4

_WINDOW_REMEDY = (
    "Name the time, and the series if there are several, as in lag(x, 1, time, by=id), "
    "x - lag(x, 1, time, by=id) or moving_average(x, [0, 1, 2], time, by=id)."
)
_COLUMN_REMEDY = (
    "Compute it as a column of a series that is sorted by time and has one row per time and place. "
    "Do so before case_crossover or any merge, which repeat rows."
)
_WINDOWS = {"shift", "diff", "pct_change", "rolling", "roll", "ediff1d", "gradient", "convolve"}
_WINDOWS |= {"correlate", "sliding_window_view", "lfilter"}
_SCANS = {"expanding", "ewm", "ffill", "bfill", "interpolate", "accumulate", "cumcount", "unwrap"}
_SCANS |= {"cumsum", "cumprod", "cummax", "cummin", "nancumsum", "nancumprod"}
_SCANS |= {"cumulative_sum", "cumulative_prod"}


def check_window_calls(expression: Expression, scope: Scope) -> None:
    """Raise if `expression` applies a known window or scan to a column."""
    for node in ast.walk(expression.tree):
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
            continue
        function_name = node.func.attr
        if function_name not in _WINDOWS | _SCANS or _runs_along_columns(node):
            continue
        if ast.unparse(node.func) == "contr.diff":
            continue
        if any(getattr(child, "id", None) in scope.columns for child in ast.walk(node)):
            remedy = _WINDOW_REMEDY if function_name in _WINDOWS else _COLUMN_REMEDY
            raise ValueError(
                f"In {expression.text}, {function_name}() follows the order of the rows, across "
                f"strata, gaps and repeated times. {remedy}"
            )


def _runs_along_columns(call: ast.Call) -> bool:
    """Whether the call has `axis=1`, and so stays within each row of a matrix."""
    axes = [ast.unparse(keyword.value) for keyword in call.keywords if keyword.arg == "axis"]
    return axes == ["1"]


def check_row_order(expression: Expression, table: Table, scope: Scope) -> None:
    """Raise if a permutation of the rows changes the value of `expression` on any row."""
    if expression.is_name:
        return
    check_window_calls(expression, scope)
    if is_rowwise(expression, scope):
        return
    row_count = min(table.rows, _SAMPLE_ROW_COUNT)
    permutation = np.random.default_rng(0).permutation(row_count)
    is_invariant = True
    with suppress(ValueError):  # The evaluation on all rows reports any error.
        expected = _evaluate_rows(expression, table, scope, np.arange(row_count))
        permuted = _evaluate_rows(expression, table, scope, permutation)
        is_invariant = _are_equivalent(expected[permutation], permuted)
    if not is_invariant:
        raise ValueError(
            f"{expression.text} changes with the order of the rows. Compute it as a column before "
            f"fitting. Is it a value from earlier times? {_WINDOW_REMEDY}"
        )


def _evaluate_rows(
    expression: Expression, table: Table, scope: Scope, indices: np.ndarray
) -> np.ndarray:
    """Evaluate on the rows `indices`. A factor gives integer codes, and all else gives floats."""

    def take_rows(value: object) -> object:
        if isinstance(value, pd.Series | pd.DataFrame) and len(value) == table.rows:
            return value.iloc[indices].reset_index(drop=True)
        if isinstance(value, list) and len(value) == table.rows:
            return [value[index] for index in indices]
        shape = getattr(value, "shape", ())
        if isinstance(shape, tuple) and shape[:1] == (table.rows,):
            return value[indices]  # type: ignore[index]
        return value

    if not scope.columns_of([expression]):
        raise ValueError("The expression reads no column.")
    sample = Table(
        {name: take_rows(table.original(name)) for name in scope.columns_of([expression])}
    )
    context = {name: x if callable(x) else take_rows(x) for name, x in scope.own.items()}
    values, _ = variables.read(expression, sample, replace(scope, own=context), {})
    if isinstance(values, Factor):
        return pd.factorize(values.values)[0]
    return np.asarray(values).astype(float)


def _are_equivalent(expected: np.ndarray, actual: np.ndarray) -> bool:
    if expected.dtype.kind == "i":  # Factors are equivalent if they partition the rows alike.
        return np.array_equal(pd.factorize(expected)[0], pd.factorize(actual)[0])
    magnitude = abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual, expected, rtol=0, atol=_TOLERANCE * magnitude, equal_nan=True)
