"""Size limits of a formula, checked before its terms or columns are built."""

import ast
from collections.abc import Mapping
from math import comb
from typing import Any, NamedTuple

import numpy as np

from jclogit.data.limits import check_memory

MAX_DEPTH = 200  # Python's own tree walks recurse about four frames per level.
MAX_INTERACTION_ORDER = 10  # The coding of a product of factors visits each subset of them.
MAX_PRODUCT_COUNT = 1_000_000  # formulaic forms each product before it drops duplicates.
MAX_DEGREE = 20
MAX_DF = 1_000
MAX_LEVEL_COUNT = 1_000_000


class _Size(NamedTuple):
    """Upper bounds for a part of a formula."""

    term_count: int
    order: int  # the number of variables in its largest term


def check_depth(tree: ast.AST, text: str) -> None:
    """Raise if the syntax tree of the expression `text` is deeper than `MAX_DEPTH`."""
    stack = [(tree, 0)]
    while stack:
        node, depth = stack.pop()
        if depth > MAX_DEPTH + 4:  # The outer call and the innermost name are not operations.
            raise ValueError(describe_depth_limit(text))
        step = 1 if isinstance(node, ast.BinOp | ast.Name) else 2
        stack += [(child, depth + step) for child in ast.iter_child_nodes(node)]


def describe_depth_limit(text: str) -> str:
    return (
        f"The expression {text[:40]}... exceeds the limit of {MAX_DEPTH} chained operations. "
        "Bracket a long sum in parts, as in (a + b) + (c + d), or compute it as a column."
    )


def list_nodes(root: Any) -> list[Any]:
    """Return the nodes of a formulaic syntax tree, with each parent before its children."""
    nodes = [root]
    for node in nodes:
        nodes.extend(getattr(node, "args", ()))
    return nodes


def check_expansion(root: Any, dot_count: int, max_terms: int | None) -> None:
    """Raise if a formulaic syntax tree expands too far. A dot stands for `dot_count` columns."""
    sizes: dict[int, _Size] = {}
    nodes = list_nodes(root)
    variable_count = len({str(node) for node in nodes if not hasattr(node, "args")}) + dot_count
    for node in reversed(nodes):
        operands = [sizes[id(child)] for child in getattr(node, "args", ())]
        size = _compute_size(node, operands, dot_count)
        if min(size.order, variable_count) > MAX_INTERACTION_ORDER:
            raise ValueError(
                f"The formula has an interaction of more than {MAX_INTERACTION_ORDER} variables, "
                "which is the limit. For main effects, join them with +; for pairs, write "
                "(a + b + c)**2; for one product of numbers, write I(a * b * c)."
            )
        # A plain sum is as long as its text or its data, and its columns are counted later.
        if max_terms is not None and size.order > 1 and size.term_count > max_terms + 100:
            raise ValueError(
                f"The formula expands to {size.term_count:,} terms or more, and the limit is "
                f"{max_terms:,} columns. For more, use jclogit.penalized_path or jclogit.screen."
            )
        sizes[id(node)] = size


def _compute_size(node: Any, operands: list[_Size], dot_count: int) -> _Size:
    if not hasattr(node, "args"):
        return _Size(term_count=1, order=1)
    symbol = node.operator.symbol
    if symbol == ".":
        return _Size(term_count=dot_count, order=1)
    if len(operands) != 2 or symbol == "-":
        return operands[0]
    left, right = operands
    if symbol in ("**", "^") and str(node.args[1]).isdigit():
        power = int(str(node.args[1]))
        _check_product_count(max(left.term_count, 2) ** min(power, 64))
        subset_count = sum(comb(left.term_count, k) for k in range(1, power + 1))
        return _Size(subset_count, left.order * min(power, left.term_count))
    if symbol in ("*", ":"):
        product_count = left.term_count * right.term_count
        _check_product_count(product_count)
        main_count = left.term_count + right.term_count if symbol == "*" else 0
        return _Size(product_count + main_count, left.order + right.order)
    term_count = left.term_count + right.term_count
    if symbol in ("/", "in"):
        parent, nested = operands if symbol == "/" else operands[::-1]
        # a / b is one interaction of every variable of a with b, and a / b / c adds c to it.
        return _Size(term_count, max(parent.term_count, parent.order) + nested.order)
    return _Size(term_count, max(left.order, right.order))


def _check_product_count(count: int) -> None:
    if count > MAX_PRODUCT_COUNT:
        raise ValueError(
            f"Expanding the formula takes at least {count:.3g} products, and the limit is "
            f"{MAX_PRODUCT_COUNT:,}. Lower the power, or list the interactions that you need."
        )


def check_basis_size(arguments: Mapping[str, Any], row_count: int) -> None:
    """Raise if a spline or a polynomial with these call `arguments` would be too large."""
    knots = arguments.get("knots")
    sizes = {
        "degree": (arguments.get("degree"), MAX_DEGREE),
        "df": (arguments.get("df"), MAX_DF),
        "the number of knots": (np.size(knots) if knots is not None else None, MAX_DF),
    }
    for name, (size, limit) in sizes.items():
        if not isinstance(size, int | float | np.number):
            continue
        if size > limit:
            raise ValueError(f"{name} is {size:,}, and the limit is {limit:,}")
        # formulaic holds each column of two successive degrees, and then a copy of the result.
        check_memory(24 * row_count * float(size), "The basis", f"Lower {name}.")


def check_level_count(count: int) -> None:
    if count > MAX_LEVEL_COUNT:
        raise ValueError(f"it has {count:,} levels, and the limit is {MAX_LEVEL_COUNT:,}")
