"""The Python expressions inside a formula, and where the names in them come from."""

import ast
import builtins
import copy
import keyword
import re
import unicodedata
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any, Literal, NamedTuple

import pandas as pd

from jclogit.aliases import Context
from jclogit.data.arrays import is_sparse
from jclogit.data.table import Table, no_such_column, read_matrix_entry
from jclogit.formula import functions, limits

FACTORS = {"C", "factor", "relevel", "hashed"}
LAG_FUNCTIONS = {"lag", "crossbasis", "moving_average"}
_TAKE_CODES = {*FACTORS, "interaction", "groupby", "factorize"}
_TAKE_ANYTHING = {"astype", "as_numeric", "to_numeric", "to_datetime", "isin", "map", "apply"}
_TAKE_ANYTHING |= {"replace", "isna", "notna", "is_na", "fillna", "dt"}
_GIVE_LABELS = {"where", "ifelse", "mask", "select", "replace"}

# How an expression reads a column: as labels, beside text, as a number, or in no telling way.
Use = Literal["code", "text", "number", "any"]


class Expression(NamedTuple):
    text: str
    values: tuple[str, ...]  # the names that it reads
    calls: tuple[str, ...] = ()  # the names that it calls

    @property
    def is_name(self) -> bool:
        return self.values == (self.text,)

    @property
    def factor_of(self) -> str | None:
        """The name that it stands for as it is, as a factor or at a lag."""
        node = self.tree
        while (
            isinstance(node, ast.Call)
            and getattr(node.func, "id", "") in (*FACTORS, "lag")
            and node.args
        ):
            node = node.args[0]
        return node.id if isinstance(node, ast.Name) else None

    @property
    def tree(self) -> ast.expr:
        return ast.Name(self.text, ast.Load()) if self.is_name else _tree(self.text)

    @property
    def exposures(self) -> set[str]:
        """The names that it reads, other than as the time or the series of a lag."""
        return self._names(timing=False)

    @property
    def timing(self) -> set[str]:
        """And those that it reads as that."""
        return self._names(timing=True)

    def _names(self, timing: bool) -> set[str]:
        nodes = list(ast.walk(self.tree))
        inside = {name for node in nodes for x in _timing(node) for name in ast.walk(x)}
        found = {x.id for x in nodes if isinstance(x, ast.Name) and (x in inside) == timing}
        return found.intersection(self.values)

    @property
    def literals(self) -> set[str]:
        """The text that it matches columns with, unlike the labels that it gives out."""
        given = set()
        for node in ast.walk(self.tree):
            parts = node.values if isinstance(node, ast.Dict) else []
            if isinstance(node, ast.Call):
                word = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
                parts = node.args[1:] if word in _GIVE_LABELS else []
            elif isinstance(node, ast.IfExp):
                parts = [node.body, node.orelse]
            given |= {y for x in parts for y in getattr(x, "elts", [x])}
        return _literals(self.tree, given)

    def uses(self) -> Iterator[tuple[str, Use]]:
        return ((key, use) for key, use in _uses(self.tree, "number") if key in self.values)


def _timing(node: ast.AST) -> list[ast.AST]:
    if not isinstance(node, ast.Call) or getattr(node.func, "id", "") not in LAG_FUNCTIONS:
        return []
    return [*node.args[1:], *(x for x in node.keywords if x.arg != "x")]


def _literals(tree: ast.AST, skipped: Collection[ast.AST] = ()) -> set[str]:
    found = (x.value for x in ast.walk(tree) if isinstance(x, ast.Constant) and x not in skipped)
    return {x for x in found if isinstance(x, str)}


def _casts_to_labels(call: ast.AST) -> bool:
    dtypes = {ast.unparse(x).strip("'") for x in getattr(call, "args", ())}
    return bool(dtypes & {"str", "string", "object", "category"})


def _uses(node: ast.AST, use: Use) -> Iterator[tuple[str, Use]]:
    called = node.func if isinstance(node, ast.Call) else node
    word = getattr(called, "attr", None) or getattr(called, "id", None)
    if isinstance(node, ast.Name):
        yield node.id, use
    elif timing := _timing(node):
        series = getattr(node, "args", [])[3:] if word != "crossbasis" else []  # a positional `by`
        for part in ast.iter_child_nodes(node):
            yield from _uses(part, "code" if part in series else "any" if part in timing else use)
    elif word == "astype" and isinstance(called, ast.Attribute) and _casts_to_labels(node):
        yield from _uses(called.value, "code")
    elif word in _TAKE_CODES and isinstance(node, ast.Call):
        yield from _uses(node.func, "any")
        for part in (*node.args, *node.keywords):
            yield from _uses(part, "code")
    else:
        if isinstance(node, ast.keyword) and node.arg == "by":
            use = "code"
        elif isinstance(node, ast.Compare):
            sides = (x for x in (node.left, *node.comparators) if isinstance(x, ast.Constant))
            use = "text" if any(map(_literals, sides)) else "number"
        elif isinstance(node, ast.Call) and word == "isin":
            use = (
                "text"
                if _literals(node)
                else "any"
                if any(isinstance(x, ast.Name) for x in node.args)
                else "number"
            )
        elif word == "str" or word in _TAKE_ANYTHING - {"isin"}:
            use = "text" if word == "str" else "any"
        elif word != "isin" and not isinstance(node, ast.List | ast.keyword):
            use = "any" if word in ("where", "ifelse") and _literals(node) else "number"
        for child in ast.iter_child_nodes(node):
            yield from _uses(child, use)


def name(text: str) -> Expression:
    return Expression(text, (text,))


@lru_cache(maxsize=512)
def parse(text: str) -> Expression:
    tree = _tree(text)
    if isinstance(tree, ast.Name) and not text.startswith("Q("):
        return name(tree.id)
    nodes = list(ast.walk(tree))
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    calls = [node.id for node in called if isinstance(node, ast.Name)]
    if any(isinstance(node, ast.BitXor) for node in nodes):
        raise ValueError(f"In {text}, ^ would mean exclusive or. For a power, write **.")
    lags = (x for x in nodes if isinstance(x, ast.Call) and getattr(x.func, "id", "") == "lag")
    if any(len(x.args) + len(x.keywords) < 3 for x in lags):
        raise ValueError(
            f"{text} would take values from neighbouring rows, across strata and gaps. Name the "
            "time, and the series if there are several, as in lag(x, 1, time, by=id)."
        )
    names = [node for node in nodes if isinstance(node, ast.Name) and node not in called]
    bound = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    values = dict.fromkeys(node.id for node in names if node.id not in bound)
    return Expression(text, tuple(values), tuple(calls))


def arguments(call: Expression) -> list[Expression]:
    """The arguments of a call such as `strata(a, b)`."""
    tree = call.tree
    if not isinstance(tree, ast.Call) or tree.keywords or not tree.args:
        raise ValueError(f"{call.text} must list one or more columns, and nothing else.")
    for x in tree.args:
        if not (isinstance(x, ast.BinOp) and not call.text.startswith("offset")):
            continue
        if isinstance(x.left, ast.Name) and isinstance(x.right, ast.Name):
            raise ValueError(
                f"In {call.text}, arithmetic would merge different combinations. For each "
                f"combination, write interaction({spell(x.left)}, {spell(x.right)}); for the "
                f"arithmetic, I({spell(x)})."
            )
    return [name(x.id) if isinstance(x, ast.Name) else parse(spell(x)) for x in tree.args]


def refuse_unbracketed_logic(text: str) -> None:
    """Python reads `a | b > 2` as `(a | b) > 2`. Only the text shows whether that was typed."""
    source, _ = _aliased(text.strip())
    for node in (x for x in ast.walk(_tree(text.strip())) if isinstance(x, ast.Compare)):
        for side in (node.left, *node.comparators):
            logic = isinstance(getattr(side, "op", None), ast.BitAnd | ast.BitOr | ast.Invert)
            before, after = (
                source.encode()[: side.col_offset],
                source.encode()[side.end_col_offset :],
            )
            if logic and not (before.rstrip().endswith(b"(") and after.lstrip().startswith(b")")):
                raise ValueError(
                    f"In {text}, Python would apply &, | or ~ before comparing. Put each "
                    f"comparison in brackets: {_bracketed(spell(node))}."
                )


def _bracketed(comparison: str) -> str:
    parts = re.split(r" ([&|]) ", comparison)
    return " ".join(re.sub(r"^(~?)(.*[<>=].*)$", r"\1(\2)", part) for part in parts)


def spell(tree: ast.expr) -> str:
    """The text of an expression, with backticks where they are needed."""
    tree = copy.deepcopy(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = _quote_name(node.id)
        elif isinstance(node, ast.keyword) and node.arg:
            node.arg = _quote_name(node.arg)
    return ast.unparse(tree)


def _quote_name(text: str) -> str:
    is_plain = text.isidentifier() and unicodedata.is_normalized("NFKC", text)
    return text if is_plain and not keyword.iskeyword(text) else f"`{text}`"


def _aliased(text: str) -> tuple[str, dict[str, str]]:
    """The text with plain stand-ins for quoted names, and what those stand for."""
    quoted: dict[str, str] = {}

    def alias(match: re.Match[str]) -> str:
        quoted[key := f"_quoted_{len(quoted)}"] = match[1] or match[3]
        return key

    return re.sub(r"""`([^`]+)`|\bQ\((['"])(.+?)\2\)""", alias, text), quoted


@lru_cache(maxsize=512)
def _tree(text: str) -> ast.expr:
    """Python's syntax tree, in which a name may have any spelling."""
    source, quoted = _aliased(text)
    try:
        tree = ast.parse(source, mode="eval")
    except SyntaxError:
        raise ValueError(
            f"Cannot read {text!r} in the formula. Put a name with spaces or symbols in backticks."
        ) from None
    except (RecursionError, MemoryError):  # how Python's parser reports its own depth limit
        raise ValueError(limits.describe_depth_limit(text)) from None
    limits.check_depth(tree.body, text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = quoted.get(node.id, node.id)
        elif isinstance(node, ast.keyword) and node.arg:
            node.arg = quoted.get(node.arg, node.arg)
    return tree.body


class CallersNames(ChainMap[str, object]):
    """A context that nobody chose, so it does not redefine the reserved functions."""


@dataclass(frozen=True)
class Scope:
    """What each name in a formula stands for. It is settled once, and holds for new rows too."""

    columns: frozenset[str]
    own: Mapping[str, Any]  # the caller's functions and constants, as far as they are used
    # By expression text: its tree, with constant subexpressions replaced by names in `own`.
    trees: Mapping[str, ast.expr] = field(default_factory=dict)

    @classmethod
    def of(cls, expressions: Iterable[Expression], table: Table, context: Context) -> "Scope":
        columns, own = set(), {}
        for expression in expressions:
            read = [key for key in expression.values if key in table]
            columns.update(read)
            for key in (*expression.calls, *(key for key in expression.values if key not in read)):
                called = key in expression.calls
                if key in context and (callable(context[key]) or not called):
                    if not (isinstance(context, CallersNames) and key in functions.reserved()):
                        own[key] = _outside(key, context[key], expression, table)
                elif expression.is_name or not (key in functions.known() or hasattr(builtins, key)):
                    raise ValueError(_undefined(key, called, expression, table))
        return cls(frozenset(columns), own)

    def __getitem__(self, key: str) -> Any:
        """Anything but a column."""
        if key in self.own:
            return self.own[key]
        return functions.known()[key] if key in functions.known() else getattr(builtins, key)

    def get_tree(self, expression: Expression) -> ast.expr:
        """Return the syntax tree to evaluate for `expression`."""
        return self.trees.get(expression.text) or expression.tree

    def columns_of(self, expressions: Iterable[Expression]) -> list[str]:
        read = (key for expression in expressions for key in expression.values)
        return list(dict.fromkeys(key for key in read if key in self.columns))

    def __reduce__(self) -> tuple[object, ...]:
        modules = {key: x.__name__ for key, x in self.own.items() if isinstance(x, ModuleType)}
        rest = {key: x for key, x in self.own.items() if key not in modules}
        return _restore, (self.columns, rest, modules, self.trees)


def _restore(
    columns: frozenset[str],
    own: dict[str, object],
    modules: dict[str, str],
    trees: Mapping[str, ast.expr],
) -> Scope:
    imported = {key: import_module(module) for key, module in modules.items()}
    return Scope(columns, own | imported, trees)


def _outside(key: str, value: Any, expression: Expression, table: Table) -> object:
    """A value of the caller's. Only a matrix may have one entry per row."""
    shape = getattr(value, "shape", ())
    per_row = isinstance(shape, tuple) and shape[:1] == (table.rows,)
    if expression.is_name and not per_row:
        raise ValueError(no_such_column(key, table.names))
    if per_row and len(shape) == 1:
        raise ValueError(f"The formula uses {key}: make it a column of the data.")
    if per_row and isinstance(value, pd.DataFrame):
        if table.index is not None and not value.index.equals(table.index):
            raise ValueError(f"The pandas indexes of data and {key} differ. Align them with .loc.")
        return value.reset_index(drop=True)
    return read_matrix_entry(value, key) if per_row and is_sparse(value) else value


def _undefined(key: str, called: bool, expression: Expression, table: Table) -> str:
    if called:
        advice = functions.ADVICE.get(key, "If it is your own, pass it in context=.")
        return f"The formula calls {key}(), which is not defined. {advice}"
    for dotted in (x for x in table.names if x.startswith(f"{key}.") and x in expression.text):
        return f"In {expression.text}, write `{dotted}` in backticks."
    return no_such_column(key, table.names)
