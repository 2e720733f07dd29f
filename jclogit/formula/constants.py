"""The caller's values that a formula uses: what a model keeps of them, and what it may share."""

import ast
import copy
import inspect
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from jclogit.formula.evaluation import compiled
from jclogit.formula.expressions import Expression, Scope, spell

MAX_CONSTANT_SIZE = 256
_SCOPES = ast.Lambda | ast.ListComp | ast.GeneratorExp | ast.DictComp | ast.SetComp


def fold_constants(scope: Scope, expressions: Iterable[Expression], row_count: int) -> Scope:
    """Return `scope` with small values in place of the caller's frames and arrays that give them.

    In `ns(x, knots=data.x.quantile([0.3, 0.6]))` the model then holds two knots and not `data`, so
    a later change to that frame cannot change its predictions.
    """
    sources = {name for name, value in scope.own.items() if _get_shape(value)}
    if not sources:
        return scope
    constants = dict(scope.own)

    class Folder(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            if isinstance(node, _SCOPES | ast.Name):
                return node
            names = find_names(node)
            is_constant = isinstance(node, ast.Call | ast.Subscript) and names & sources
            if is_constant and isinstance(node, ast.expr) and not names & scope.columns:
                value = _evaluate_constant(node, scope)
                is_per_row = _get_shape(value)[:1] == (row_count,)
                if value is not None and not is_per_row:
                    constants[spell(node)] = copy.deepcopy(value)
                    return ast.Name(spell(node), ast.Load())
            return self.generic_visit(node)

    trees = {x.text: Folder().visit(copy.deepcopy(x.tree)) for x in expressions}
    used = {name for tree in trees.values() for name in find_names(tree)}
    own = {name: value for name, value in constants.items() if name in used}
    return replace(scope, own=own, trees=trees)


def remove_large_constants(
    scope: Scope, expressions: Iterable[Expression], label_columns: Collection[str], max_size: int
) -> tuple[Scope, frozenset[str]]:
    """Return `scope` without the values that could describe the data, and their names.

    Those are the values of more than `max_size` elements, and any collection in an expression that
    reads one of the `label_columns`, as `id.map(weight_by_id)` does.
    """
    beside_labels = {
        name
        for expression in expressions
        if not {*label_columns}.isdisjoint(expression.values)
        for name in find_names(scope.get_tree(expression))
    }
    removed = frozenset(
        name
        for name, value in scope.own.items()
        if _count_elements(value, set()) > (1 if name in beside_labels else max_size)
    )
    own = {name: value for name, value in scope.own.items() if name not in removed}
    return replace(scope, own=own), removed


def find_names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _get_shape(value: object) -> tuple[int, ...]:
    """Return the shape of an array or a frame, and `()` for anything else."""
    shape = getattr(value, "shape", ())
    return shape if isinstance(shape, tuple) else ()


def _evaluate_constant(node: ast.expr, scope: Scope) -> object | None:
    """Return None on an error, which the evaluation of the whole expression then reports."""
    try:
        return eval(compiled(node), {name: scope[name] for name in find_names(node)})
    except Exception:
        return None


def _count_elements(value: object, seen: set[int]) -> int:
    """Count the scalars in `value`. Modules and classes are pickled by name, so they have 0."""
    if isinstance(value, ModuleType | type | np.ufunc) or id(value) in seen:
        return 0
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return int(np.prod(shape))
    if isinstance(value, str | bytes | range):
        return 1
    parts: Iterable[object]
    if isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, Collection):
        parts = value
    elif isinstance(value, partial):
        parts = [value.func, value.args, value.keywords]
    elif inspect.isfunction(value):
        # A function of the main script is pickled by value by cloudpickle, with its globals.
        variables = inspect.getclosurevars(value)
        script_globals = variables.globals if value.__module__ == "__main__" else {}
        parts = [
            *variables.nonlocals.values(),
            *script_globals.values(),
            *(value.__defaults__ or ()),
        ]
    elif hasattr(value, "__self__"):
        parts = [value.__self__]
    elif hasattr(value, "__dict__"):
        parts = vars(value).values()
    else:
        return 1
    seen.add(id(value))
    return sum(_count_elements(part, seen) for part in parts)
