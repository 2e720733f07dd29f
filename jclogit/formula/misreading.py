"""Refuse an expression that would misinterpret its columns."""

import ast
import re

from jclogit.data import text
from jclogit.data.table import Table
from jclogit.formula.expressions import Expression, Scope
from jclogit.formula.row_order import check_row_order

_ORDER_OPERATORS = ast.Lt | ast.LtE | ast.Gt | ast.GtE
_ORDER_METHODS = {"lt", "le", "gt", "ge", "between"}


def refuse_misread(expression: Expression, table: Table, scope: Scope) -> None:
    """Raise if `expression` would misinterpret a text column, or depends on the row order."""
    _check_text_order(expression, table, scope)
    _check_text_columns(expression, table, scope)
    name = expression.factor_of
    if name and table.has_lost_order(name) and not re.search(r"levels=|relevel\(", expression.text):
        raise ValueError(
            f"Column {name} is ordered, but Parquet keeps no order for a partition key, so its "
            f"reference level is unknown. List the levels, as in C({name}, levels=[...])."
        )
    check_row_order(expression, table, scope)


def _check_text_order(expression: Expression, table: Table, scope: Scope) -> None:
    """Raise if `<` or the like would put dates or numbers that are text in alphabetical order."""
    for node in ast.walk(expression.tree):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], _ORDER_OPERATORS):
            operands = [node.left, *node.comparators]
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            operands = [node.func.value, *node.args] if node.func.attr in _ORDER_METHODS else []
        else:
            continue
        names = [x.id for x in operands if isinstance(x, ast.Name)]
        columns = [name for name in names if name in scope.columns]
        if columns and all(map(table.is_text, columns)):
            bounds = [x.value for x in operands if isinstance(x, ast.Constant)]
            bounds += [scope.own.get(name) for name in names]
            levels = [level for name in columns for level in table[name].cat.categories.tolist()]
            text.check_alphabetical_order(levels, bounds, columns[0])


def _check_text_columns(expression: Expression, table: Table, scope: Scope) -> None:
    uses = [(name, use) for name, use in expression.uses() if name in scope.columns]
    for name, use in dict.fromkeys(uses):
        column = table[name]
        if use == "number" and table.is_text(name):
            text.refuse_numbers(name, column.array)
        elif use == "text" and column.ndim == 1 and column.dtype.kind in "biuf":
            raise ValueError(f"{expression.text} treats {name} as text, but it holds numbers.")
    if re.search(r"\.(lower|upper|casefold|title|capitalize)\(|levels=|case=", expression.text):
        return
    own = (scope.own.get(key) for key in expression.values)
    listed = (x if isinstance(x, list | tuple | set | dict) else [x] for x in own)
    named = expression.literals | {x for each in listed for x in each if isinstance(x, str)}
    named = set(map(str.strip, named))
    for name, use in uses if named else ():
        if use != "code" and table[name].ndim == 1 and table[name].dtype == "category":
            text.refuse_other_spellings(table[name].cat.categories, named, name)
