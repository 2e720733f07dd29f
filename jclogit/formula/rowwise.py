"""Prove that an expression's value on a row depends on that row alone.

No trial on some rows can show that. So the expression, with any functions of the caller's, runs on
stand-ins for its columns that hold no values, and allow only what works on each row separately.
"""

import ast
import builtins
import copy
from collections.abc import Callable
from functools import partial
from types import CodeType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from jclogit.formula import functions
from jclogit.formula.evaluation import compiled
from jclogit.formula.expressions import FACTORS, Expression, Scope

# These combine columns and single values.
_COMBINING = "where mask clip between fillna combine_first select column_stack isclose nan_to_num "
_COMBINING += "add sub mul div pow eq ne lt le gt ge"
# These take one column, and any settings.
_MAPPING = "abs apply astype around copy digitize interp isin isna isnull map notna notnull "
_MAPPING += "replace round to_numpy zeros_like ones_like full_like"


class _Unproven(TypeError):
    pass


class _Column(np.lib.mixins.NDArrayOperatorsMixin):
    __pandas_priority__ = 10_000

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **kw: object) -> object:
        return _combine(*args, **kw) if method == "__call__" and not ufunc.signature else _refuse()

    def __array_function__(
        self, function: Callable[..., object], _: object, args: tuple, kw: dict[str, object]
    ) -> object:
        args = (*args[0], *args[1], *args[2:]) if function is np.select else args
        return _rule(function.__name__)(*args, **kw)

    def __getattr__(self, name: str) -> object:
        if name in ("str", "dt"):
            return _Accessor()
        return self if name == "values" else partial(_rule(name), self)

    def __getitem__(self, key: object) -> object:
        every_row = isinstance(key, tuple) and isinstance(key[0], slice) and key[0] == slice(None)
        return _map(self, key) if every_row else _refuse()

    def __round__(self, digits: int = 0) -> object:
        return _map(self, digits)

    def __bool__(self) -> bool:
        _refuse()

    __iter__ = None


class _Accessor(_Column):
    """Text and date operations. A property such as `dt.year` is a column as it stands."""

    def __getattr__(self, name: str) -> object:
        if name in ("cat", "get_dummies", "freq") or name.startswith("_"):
            _refuse()
        is_method = any(callable(getattr(x, name, None)) for x in (pd.Series.str, pd.Series.dt))
        is_method |= callable(getattr(pd.Timestamp, name, None)) and name not in ("weekday", "date")
        return partial(_map, self) if is_method or name == "total_seconds" else _Column()

    def __getitem__(self, key: object) -> object:
        return _map(self, key)


def is_rowwise(expression: Expression, scope: Scope, learnt: bool = True) -> bool:
    """`learnt` says whether transforms such as `scale` kept what they learnt."""
    if expression.is_name:
        return expression.text in scope.columns
    tree = scope.get_tree(expression)
    names: dict[str, object] = {}
    for name in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}:
        is_defined = name in scope.own or name in functions.known() or hasattr(builtins, name)
        if is_defined and (name not in scope.columns or name in expression.calls):
            names[name] = _map if name in FACTORS else _stand_in(scope[name], learnt)
    try:
        return isinstance(eval(_with_columns(tree, scope), names | {"_": _Column()}), _Column)
    except Exception:
        return False


def _with_columns(tree: ast.expr, scope: Scope) -> CodeType:
    tree = copy.deepcopy(tree)
    called = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and _keeps_knots(node, scope):
            node.keywords = [x for x in node.keywords if x.arg not in ("knots", "boundary_knots")]
        if isinstance(node, ast.Name) and node.id in scope.columns and node not in called:
            node.id = "_"
    return compiled(tree)


def _keeps_knots(call: ast.Call, scope: Scope) -> bool:
    """Then they may come from a whole column, as quantiles do."""
    name = getattr(call.func, "id", "")
    return name in ("ns", "crossbasis") and name not in scope.own


def _stand_in(value: Any, learnt: bool) -> object:
    if value is pd:
        simple = dict.fromkeys(("isna", "isnull", "notna", "notnull", "Categorical"), _map)
        times = {"Timestamp": pd.Timestamp, "Timedelta": pd.Timedelta}
        return SimpleNamespace(
            cut=_cut, to_numeric=_map, to_datetime=_to_datetime, **simple, **times
        )
    ours = {functions.cut: _cut, functions.interaction: _combine, functions.as_numeric: _map}
    for function, stand_in in (ours | {pd.isna: _map, pd.cut: _cut}).items():
        if value is function:
            return stand_in
    if functions.follows_time(value):  # what it reads of other rows is there, or else is missing
        return lambda *_, **__: _Column()
    if functions.learns(value):
        return _refuse if not learnt else _combine if value is functions.s else _transform
    return value


def _rule(name: str) -> Callable[..., _Column]:
    if name not in (_COMBINING + " " + _MAPPING).split():
        _refuse()
    return _combine if name in _COMBINING.split() else _map


def _combine(*args: object, **options: object) -> _Column:
    for x in (*args, *options.values()):
        listed = isinstance(x, list | tuple) and _has_column(x)
        for part in x if listed else [x]:  # type: ignore[attr-defined]
            if not isinstance(part, _Column) and (callable(part) or np.ndim(part) > 0):
                _refuse()
    return _Column()


def _map(x: object, *settings: object, **options: object) -> _Column:
    alone = isinstance(x, _Column) and not _has_column([*settings, *options.values()])
    return _Column() if alone else _refuse()


def _transform(*args: object, **options: object) -> _Column:
    """Stand in for a stateful transform, whose column may be passed by keyword."""
    if not args:
        args = (options.pop("data" if "data" in options else "x"),)
    return _map(*args, **options)


def _to_datetime(x: object, **options: object) -> _Column:
    """Without a `format`, pandas infers one from the first row."""
    return _map(x, **options) if "format" in options else _refuse()


def _cut(x: object, *settings: object, **options: object) -> _Column:
    """A number of intervals, unlike their edges, would be spread over the column's range."""
    edges = next(iter(settings), options.get("bins", options.get("breaks")))
    return _refuse() if np.isscalar(edges) else _map(x, *settings, **options)


def _has_column(x: object) -> bool:
    return isinstance(x, _Column) or (isinstance(x, list | tuple) and any(map(_has_column, x)))


def _refuse(*_: object, **__: object) -> NoReturn:
    raise _Unproven
