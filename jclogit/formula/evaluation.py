"""The one evaluator: an expression's value on every row of a table, and where it is missing.

To pandas, `NaN > 0` is false. So each step carries the rows on which it is unknown, as R's NA does:
those on which any of its inputs is, unless the step is one that deals with missing values.
"""

import ast
import copy
from functools import lru_cache
from inspect import signature
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jclogit.data.columns import either
from jclogit.data.table import Table
from jclogit.data.text import as_levels
from jclogit.formula import functions
from jclogit.formula.expressions import FACTORS, Expression, Scope, spell
from jclogit.formula.lags import ABSENT_TIMES
from jclogit.formula.values import Basis, Factor, State, locate_missing

# After these, a row is missing only if their own result is.
_FILLING = {"isna", "isnull", "notna", "notnull", "isnan", "isfinite", "is_na", "fillna"}
_FILLING |= {"nan_to_num", "combine_first", "fmin", "fmax", "groupby"}
_FILLING |= {"nanmean", "nansum", "nanmin", "nanmax", "nanmedian"}
_MATCHING = {"isin", "map", "replace", "eq", "ne"}  # their first argument names levels
_ARITHMETIC = ast.Add | ast.Sub | ast.Mult | ast.Div | ast.Pow | ast.USub
_OPAQUE = ast.Lambda | ast.ListComp | ast.GeneratorExp | ast.DictComp | ast.SetComp | ast.JoinedStr
_LOGIC = (
    "and, or, not, in and if take single values. For columns, write &, |, ~, .isin() or ifelse()."
)


class Value(NamedTuple):
    value: Any
    missing: np.ndarray | None = None


def evaluate(expression: Expression, table: Table, scope: Scope, state: State) -> Value:
    """Transforms such as splines leave what they learn in `state`, or take it from there."""
    for name in scope.columns_of([expression]):
        table[name]  # what is wrong with a column is not the expression's fault
    try:
        with np.errstate(all="ignore"):
            tree = scope.get_tree(expression)
            value, missing = _Evaluation(table, scope, state).visit(tree, text=False)
    except Exception as error:
        cause = _LOGIC if "truth value" in str(error) else error
        raise ValueError(f"Cannot evaluate {expression.text}: {cause}") from error
    value = np.full(table.rows, value) if np.isscalar(value) else value
    value = np.asarray(value) if isinstance(value, list | tuple) else value
    if _length(value) != table.rows:
        raise ValueError(f"{expression.text} must give one value per row.")
    return Value(_in_order(value), missing)


def column(expression: Expression, table: Table, scope: Scope) -> pd.Series | np.ndarray:
    """The values of an outcome, an offset or a label."""
    if expression.is_name and expression.text in scope.columns:
        return table.original(expression.text)
    value, missing = evaluate(expression, table, scope, {})
    value = value.values if isinstance(value, Factor) else value
    return value if missing is None else np.ma.array(np.asarray(value), mask=missing)


class _Evaluation(NamedTuple):
    table: Table
    scope: Scope
    state: State

    def visit(self, node: ast.expr, comparing: bool = False, text: bool = True) -> Value:
        """Under a comparison, float32 is left as it is, so that thresholds agree with pandas."""
        if isinstance(node, ast.Constant):
            return Value(node.value)
        if isinstance(node, ast.Name):
            value, missing = self._name(node.id, text), None
        elif isinstance(node, _OPAQUE):
            value, missing = self._opaque(node)
        elif isinstance(node, ast.Call):
            value, missing = self._call(node, comparing)
        else:
            value, missing = self._operation(node, comparing or isinstance(node, ast.Compare))
        if _length(value) == self.table.rows:
            if isinstance(getattr(value, "index", None), pd.MultiIndex):  # from groupby().apply()
                value = value.set_axis(value.index.get_level_values(-1))
            return Value(value, either(missing, _gaps(_in_order(value))))
        reduced = np.isscalar(value) or _length(value) is not None
        if reduced and missing is not None and np.any(pd.isna(value)):
            raise ValueError(f"{spell(node)} is NaN, as it does not skip the missing values.")
        return Value(value, None if reduced else missing)

    def _name(self, name: str, text: bool) -> Any:
        if name not in self.scope.columns:
            return self.scope[name]
        values = self.table[name]
        if text and self.table.is_text(name):
            return values.astype(values.cat.categories.dtype)
        return values.copy() if text else values  # a function may write into its argument

    def _opaque(self, node: ast.expr) -> Value:
        names = {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}
        names &= {*self.scope.columns, *self.scope.own, *functions.known()}
        found = {name: self.visit(ast.Name(name)) for name in names}
        value = eval(compiled(node), {name: x.value for name, x in found.items()})
        return Value(value, either(*(x.missing for x in found.values())))

    def _operation(self, node: ast.expr, comparing: bool) -> Value:
        code, children = _split(node)
        parts = [self.visit(child, comparing) for child in children]
        values, missing = [x.value for x in parts], either(*(x.missing for x in parts))
        operator = getattr(node, "op", None)
        if isinstance(node, ast.Compare):
            values = [as_levels(x) if isinstance(x, str) else x for x in values]
        elif self._has_exact_nans(getattr(node, "value", None)) and _is_matrix(values[0]):
            is_method = callable(getattr(values[0], getattr(node, "attr", ""), None))
            missing = missing if is_method else None  # a matrix's column has only its own gaps
        elif isinstance(operator, _ARITHMETIC):
            values = [_real(x, comparing) for x in values]
        elif isinstance(operator, ast.BitAnd | ast.BitOr | ast.Invert) and _logical(values):
            values = list(map(_truth, values))
            if missing is not None and len(values) == 2:  # false & unknown is false, and so on
                for x, part in zip(values, parts):
                    deciding = np.asarray(x == isinstance(operator, ast.BitOr))
                    missing = missing & ~(deciding & (part.missing is None or ~part.missing))
        return Value(eval(code, {f"_{k}": x for k, x in enumerate(values)}), missing)

    def _has_exact_nans(self, node: ast.expr | None) -> bool:
        """Whether the value of `node` is NaN at exactly its unknown entries."""
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            return functions.is_standardizer(self.scope[node.func.id])
        return isinstance(node, ast.Name)

    def _call(self, node: ast.Call, comparing: bool) -> Value:
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
        if any(isinstance(x, ast.Starred) for x in node.args):
            return self._opaque(node)
        named = isinstance(node.func, ast.Name)
        function, own = Value(self.scope[str(name)]) if named else self.visit(node.func, comparing)
        text = name not in FACTORS
        parts = [self.visit(x, comparing, text) for x in node.args]
        keywords = {x.arg: self.visit(x.value, comparing) for x in node.keywords}
        missing = either(own, *(x.missing for x in (*parts, *keywords.values())))
        args = [x.value for x in parts]
        options = {key: x.value for key, x in keywords.items() if key}
        options |= keywords[None].value if None in keywords else {}
        on_text = getattr(getattr(node.func, "value", None), "attr", None) == "str"
        if name in _MATCHING and args and not (on_text or options.get("regex")):
            args[0] = as_levels(args[0])
        if functions.follows_time(function):
            return Value(self._in_time(node, function, parts, keywords))
        if functions.learns(function):
            state = self.state.setdefault(ast.dump(node), {})
            return Value(functions.call_learning(function, args, options, missing, state), missing)
        if (function is functions.log or getattr(function, "nin", 0) == 1) and name not in _FILLING:
            args = [_real(x, comparing) for x in args]
        if function is np.where and len(args) == 3:
            if any(map(_is_matrix, args)):
                return _choose_entries(*parts)
            args[0] = _truth(args[0])
            missing = _chosen(args[0], *parts)
        elif name in ("where", "mask") and not named and 0 < len(parts) < 3:
            other = parts[1] if len(parts) > 1 else keywords.get("other", Value(None))
            keep = _truth(args[0]) != (name == "mask")
            missing = _chosen(keep, parts[0], Value(None, own), other)
        value = function(*args, **options)
        if name in ("map", "apply") and str(getattr(value, "dtype", "")) == "category":
            value = value.astype(float) if value.cat.categories.dtype.kind in "biuf" else value
        return Value(
            value, None if name in _FILLING or {"na", "fill_value"} & {*options} else missing
        )

    def _in_time(
        self, node: ast.Call, function: Any, parts: list[Value], keywords: dict[Any, Value]
    ) -> Any:
        """Such a value is missing where the earlier one is, whatever this row lacks."""
        state = self.state.setdefault(ast.dump(node), {})
        given = signature(function).bind(
            *map(_with_gaps, parts), **{k: _with_gaps(x) for k, x in keywords.items()}, _state=state
        )
        if self.table.history:
            given.arguments.update(self.table.history._asdict())
        value = function(*given.args, **given.kwargs)
        if description := state.pop(ABSENT_TIMES, None):
            self.table.absent_times[spell(node)] = description
        return value


def _with_gaps(found: Value) -> Any:
    value = _in_order(found.value)
    if found.missing is None or not isinstance(value, np.ndarray | pd.Series) or value.ndim != 1:
        return value
    return pd.Series(value, dtype="boolean" if value.dtype == bool else None).mask(found.missing)


def compiled(node: ast.expr) -> CodeType:
    return compile(ast.fix_missing_locations(ast.Expression(node)), "<formula>", "eval")


@lru_cache(maxsize=1024)
def _split(node: ast.expr) -> tuple[CodeType, list[ast.expr]]:
    """One step alone, as code that reads its operands from `_0`, `_1` and so on; and those."""
    children: list[ast.expr] = []

    class Hoist(ast.NodeTransformer):
        def visit(self, child: ast.AST) -> ast.AST:
            if not isinstance(child, ast.expr) or isinstance(child, ast.Starred):
                return self.generic_visit(child)
            children.append(child)
            return ast.Name(f"_{len(children) - 1}", ast.Load())

    step: Any = Hoist().generic_visit(copy.deepcopy(node))
    if isinstance(step, ast.Slice):
        bounds = [x or ast.Constant(None) for x in (step.lower, step.upper, step.step)]
        step = ast.Call(ast.Name("slice", ast.Load()), bounds, [])
    return compiled(step), children


def _length(value: Any) -> int | None:
    value = value.values if isinstance(value, Factor) else value
    shape = getattr(value.x if isinstance(value, Basis) else value, "shape", None)
    return shape[0] if isinstance(shape, tuple) and shape else None


def _gaps(value: Any) -> np.ndarray | None:
    if isinstance(value, Factor):
        return None
    value = value.x if isinstance(value, Basis) else value
    if isinstance(dtype := getattr(value, "dtype", None), np.dtype) and dtype.kind in "biuSU":
        return None
    gaps = np.asarray(pd.isna(value if isinstance(value, pd.Series) else np.asarray(value)))
    return gaps if gaps.ndim == 1 else np.asarray(gaps.any(1))


def _in_order(value: Any) -> Any:
    """Rows that were sorted or grouped go back to their places, as on assignment to a frame."""
    if not isinstance(value, pd.Series | pd.DataFrame) or value.index.equals(
        rows := pd.RangeIndex(len(value))
    ):
        return value
    return value.sort_index() if value.index.sort_values().equals(rows) else value


def _real(x: Any, comparing: bool) -> Any:
    """NumPy would add booleans as a logical or, and let integers overflow."""
    kinds = "biu" if comparing else "biuf"
    is_column = isinstance(x, np.ndarray | pd.Series) and x.dtype.kind in kinds
    return x.astype(float) if is_column and x.dtype != float else x


def _logical(values: list[Any]) -> bool:
    """Whether `&`, `|` or `~` is meant as logic, not as an operation on bits."""
    kinds = [getattr(getattr(x, "dtype", None), "kind", "") for x in values]
    return "b" in kinds or all(
        kind and pd.Series(x).dropna().isin((0, 1)).all() for x, kind in zip(values, kinds)
    )


def _truth(x: Any) -> Any:
    return (x != 0).fillna(False).astype(bool) if isinstance(x, pd.Series) else np.not_equal(x, 0)


def _is_matrix(value: Any) -> bool:
    return getattr(value, "ndim", 1) == 2


def _choose_entries(test: Value, yes: Value, no: Value) -> Value:
    """Evaluate `ifelse` with a matrix among its arguments. A column applies to all of its row."""
    row_count = next(len(x.value) for x in (test, yes, no) if _is_matrix(x.value))
    operands = []
    unknown = []
    for part in (test, yes, no):
        values = np.atleast_2d(part.value) if np.ndim(part.value) != 1 else pd.Series(part.value)
        values = pd.DataFrame(values).to_numpy(float, na_value=np.nan)
        if values.shape[1] == 1 and len(values) not in (1, row_count):
            values = values.T  # one value for each column
        operands.append(values)
        unknown.append(locate_missing(values, part.missing))
    truth = operands[0] != 0
    is_unknown = unknown[0] | np.where(truth, unknown[1], unknown[2])
    return Value(np.where(is_unknown, np.nan, np.where(truth, operands[1], operands[2])))


def _chosen(truth: np.ndarray, test: Value, yes: Value, no: Value) -> np.ndarray | None:
    """A choice is unknown where its test is, or the side that it takes."""
    sides = [False if side.missing is None else side.missing for side in (yes, no)]
    return either(test.missing, np.where(truth, *sides))
