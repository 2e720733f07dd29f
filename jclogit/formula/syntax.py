"""Split a formula's text into its outcome, terms, strata, offsets and clusters."""

import ast
import keyword
import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from jclogit.data.rows import SEVERAL_CLUSTERS
from jclogit.formula import expressions, limits
from jclogit.formula.bars import Bar, split_bars
from jclogit.formula.expressions import Expression

_EXAMPLE = "as in 'case ~ exposure + strata(matched_set)'"
# R's spellings that are not Python.
_RESPELLED = {
    r"\bas\.factor\(": "factor(",
    r"\b(as|is)\.(numeric|na)\(": r"\1_\2(",
    r"\bBoundary\.knots\b": "boundary_knots",
    r"\b(na|include)\.(rm|lowest)(?= *=)": r"\1_\2",
}
# formulaic takes a column named 1 for the intercept, and drops the backticks around a keyword.
_RESERVED_NAMES = {name: f"column #{name}#" for name in ("1", *keyword.kwlist)}
_QUOTED = r"""`[^`]*`|'[^']*'|"[^"]*\""""
_NAME = r"[A-Za-z_]\w*"
_PLAIN = re.compile(rf"{_NAME}|strata\({_NAME}(, {_NAME})*\)", re.ASCII)

Product = tuple[Expression, ...]  # a term, before any data have been seen


class Block(NamedTuple):
    """The terms inside one pair of brackets with a bar."""

    products: tuple[Product, ...]
    correlated: bool


class Formula(NamedTuple):
    text: str
    outcome: Expression
    products: tuple[Product, ...]
    strata: tuple[Expression, ...]
    offsets: tuple[Expression, ...]
    cluster: tuple[Expression, ...]
    trials: Expression | None
    blocks: tuple[Block, ...]
    groups: tuple[Expression, ...]

    @property
    def random(self) -> list[Product]:
        return [product for block in self.blocks for product in block.products]

    @property
    def variables(self) -> list[Expression]:
        """What the terms are products of."""
        return list(
            dict.fromkeys(part for product in (*self.products, *self.random) for part in product)
        )

    @property
    def expressions(self) -> list[Expression]:
        return [
            self.outcome,
            *self.variables,
            *self.strata,
            *self.offsets,
            *self.cluster,
            *self.groups,
            *filter(None, [self.trials]),
        ]


@lru_cache(maxsize=128)
def parse(
    formula: str, names: tuple[str, ...], taken: tuple[str, ...] = (), max_terms: int | None = None
) -> Formula:
    """A dot stands for the columns in `names` that are not `taken` and have no other role."""
    text = _respelled(formula)
    if crossed := re.search(r"\bstrata\((\s*[\w.]+\s*(?::\s*[\w.]+\s*)+)\)", text):
        parts = ", ".join(part.strip() for part in crossed[1].split(":"))
        raise ValueError(f"For each combination, write strata({parts}) in place of {crossed[0]}.")
    if (
        not (sides := re.fullmatch(r"((?:`[^`]*`|\( *~|[^~`])+)~(.*)", text))
        or not sides[1].strip()
    ):
        raise ValueError(f"The formula needs the outcome on the left of ~, {_EXAMPLE}.")
    left = sides[1].strip().removeprefix("{").removesuffix("}")
    outcome, trials = _outcome(read_expression(left, names))
    right, bars = split_bars(sides[2])
    blocks, groups = _random(bars, names)
    products, roles = _by_role(right, [], names, max_terms)
    if not roles["strata"]:
        raise ValueError(f"The formula needs a strata() term, {_EXAMPLE}.")
    if len(roles["cluster"]) > 1:
        raise ValueError(SEVERAL_CLUSTERS)
    if "." in text:
        busy = {
            key
            for parts in ([outcome, trials or outcome], groups, *roles.values())
            for e in parts
            for key in e.values
        }
        free = [name for name in names if name not in busy and name not in taken]
        products, _ = _by_role(right, free, names, max_terms)
    strata, offsets, cluster = map(tuple, roles.values())
    return Formula(
        formula, outcome, tuple(products), strata, offsets, cluster, trials, blocks, groups
    )


def read_expression(text: str, names: Collection[str]) -> Expression:
    """One that stands alone, as an outcome or a subset does."""
    if text in names:
        return expressions.name(text)
    expressions.refuse_unbracketed_logic(text := _respelled(text).strip())
    return expressions.parse(text)


def _random(
    bars: list[Bar], names: tuple[str, ...]
) -> tuple[tuple[Block, ...], tuple[Expression, ...]]:
    blocks = []
    for bar in bars:
        products, roles = _by_role(bar.slopes, [], names)
        if any(roles.values()) or not products:
            raise ValueError(f"Before a bar there must be covariates alone, not {bar.slopes}.")
        blocks.append(Block(tuple(products), bar.correlated))
    found = general_products(bars[0].groups, []) if bars else [()]
    if len(found) != 1:
        raise ValueError(f"After a bar there must be one grouping, not {bars[0].groups}.")
    return tuple(blocks), found[0]


def _outcome(left: Expression) -> tuple[Expression, Expression | None]:
    """The cases; and with `cbind(cases, controls)`, the people."""
    call = left.tree
    if not isinstance(call, ast.Call) or getattr(call.func, "id", "") != "cbind":
        return left, None
    if len(call.args) != 2 or call.keywords:
        raise ValueError(f"The outcome must be cbind(cases, controls), not {left.text}.")
    cases, controls = map(expressions.spell, call.args)
    first = call.args[0]
    outcome = (
        expressions.name(first.id) if isinstance(first, ast.Name) else expressions.parse(cases)
    )
    return outcome, expressions.parse(f"({cases}) + ({controls})")


def _respelled(text: str) -> str:
    text = " ".join(text.splitlines())
    for pattern, spelling in _RESPELLED.items():
        text = re.sub(pattern, spelling, text)
    return text


def _by_role(
    right: str, free: list[str], names: tuple[str, ...], max_terms: int | None = None
) -> tuple[list[Product], dict[str, list[Expression]]]:
    products = []
    roles: dict[str, list[Expression]] = {"strata": [], "offset": [], "cluster": []}
    for product in plain_products(right) or general_products(right, free, max_terms):
        found = [call for part in product for call in part.calls if call in roles]
        if not found:
            products.append(product)
        elif len(product) == len(found) == 1 and product[0].text.startswith(found[0]):
            roles[found[0]] += (
                expressions.name(part.text) if part.text in names else part  # as is set.id
                for part in expressions.arguments(product[0])
            )
        else:
            raise ValueError(
                f"{found[0]}() must be a term of its own, not part of "
                f"{':'.join(part.text for part in product)}. For an effect that differs with a "
                "matching variable, use that column, as in exposure:sex."
            )
    return products, roles


def plain_products(right: str) -> list[Product] | None:
    """A sum of names needs no formulaic, whose import would add half to a first fit's time."""
    pieces = dict.fromkeys(piece.strip() for piece in right.split("+"))
    if not all(map(_PLAIN.fullmatch, pieces)):
        return None
    return [(expressions.name(x) if x.isidentifier() else expressions.parse(x),) for x in pieces]


def general_products(right: str, free: list[str], max_terms: int | None = None) -> list[Product]:
    """The terms of a right-hand side, less any intercept."""
    import formulaic
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser
    from formulaic.parser.algos import tokenize

    right = re.sub(_QUOTED, _escape_quoted, right)
    dot = {
        "__formulaic_variables_available__": [_RESERVED_NAMES.get(x, x) for x in free],
        "__formulaic_variables_used_lhs__": [],
    }
    try:
        for token in tokenize(right):
            if token.kind.value == "python" and not token.token.isascii():
                right = right.replace(token.token, re.sub(_QUOTED, _escape_symbols, token.token))
            if token.kind.value == "python" and re.search("[&|~]", token.token):
                expressions.refuse_unbracketed_logic(token.token)
            elif token.kind.value == "python" and len(token.token) > limits.MAX_DEPTH:
                expressions.parse(token.token.strip())  # checks the depth before formulaic recurses
        if re.search(r"[*^:/]|\bin\b", right):
            tree = DefaultFormulaParser().get_ast(right)
            limits.check_expansion(tree, len(free), max_terms)
            _refuse_idle_powers(tree, dot)
        parsed = formulaic.Formula(right, _context=dot)
    except (FormulaicError, SyntaxError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(
            f"Cannot read the formula: {reason} Put a name with spaces or symbols in backticks."
        ) from None
    if not isinstance(parsed, formulaic.SimpleFormula):
        raise ValueError(
            f"The formula must have one ~, and | only in brackets such as (0 + x | g), {_EXAMPLE}."
        )
    products = []
    for term in parsed:
        kinds = [part.eval_method.value for part in term.factors]
        if "literal" in kinds and len(kinds) > 1:
            raise ValueError(f"To multiply a column by a number, write I(2 * x), not {term}.")
        if "literal" not in kinds:
            products.append(tuple(map(_expression, term.factors)))
    return products


def _escape_quoted(quoted: re.Match[str]) -> str:
    """Hide reserved names from formulaic, and the brackets in text such as '(40, 60]'."""
    if quoted[0][0] == "`":
        name = quoted[0][1:-1]
        return f"`{_RESERVED_NAMES.get(name, name)}`"
    is_plain = quoted.string[quoted.start() - 1 : quoted.start()] not in ("r", "R")
    return re.sub(r"[][(){}]", lambda x: f"\\x{ord(x[0]):x}", quoted[0]) if is_plain else quoted[0]


def _escape_symbols(quoted: re.Match[str]) -> str:
    """Hide a name with a character such as ² or µ, which Python's parser rejects or replaces."""
    if quoted[0][0] != "`" or unicodedata.is_normalized("NFKC", quoted[0]):
        return quoted[0]
    return f"`hex #{quoted[0][1:-1].encode().hex()}#`"


def _expression(part: Any) -> Expression:
    read = expressions.name if part.eval_method.value == "lookup" else expressions.parse
    text = re.sub(r"hex #(\w+)#", lambda name: bytes.fromhex(name[1]).decode(), part.expr)
    return read(re.sub(r"column #(\w+)#", r"\1", text))


def _refuse_idle_powers(root: Any, dot: dict[str, list[str]]) -> None:
    """Among terms, `x**2` and `x * x` are just `x`."""
    for node in (x for x in limits.list_nodes(root) if len(getattr(x, "args", ())) == 2):
        symbol, (left, right) = node.operator.symbol, node.args
        power = str(right) if symbol in ("**", "^") else "2"
        twice = symbol in ("*", ":") and not hasattr(left, "args") and str(left) == str(right)
        if (twice or symbol in ("**", "^")) and len(terms := [*left.to_terms(context=dot)]) == 1:
            parts = [expressions.spell(_expression(part).tree) for part in terms[0].factors]
            base = parts[0] if len(parts) == 1 else f"({' * '.join(parts)})"
            raise ValueError(
                f"{base}{symbol}{right} would be just {base}: write I({base}**{power})."
            )


def with_aliases(text: str, names: list[str]) -> tuple[str, list[str]]:
    """Coefficients' names hold brackets, colons and spaces, so they are swapped for plain ones."""
    aliases = [f"_c{j}_" for j in range(len(names))]
    for j in sorted(range(len(names)), key=lambda j: -len(names[j])):
        loose = r"\s*".join(map(re.escape, re.findall(r"\w+|\S", names[j])))
        pattern = loose.replace("'", "['\"]") if "(" in names[j] else re.escape(names[j])
        text = re.sub(rf"`?(?<![\w:]){pattern}(?![\w:\[])`?", aliases[j], text)
    return text, aliases


def linear_equations(text: str, names: list[str]) -> tuple[list[list[float]], list[float]] | None:
    """The matrix and the values of equations such as `a - 2 * b = 0`; None if it is not that."""
    from formulaic.errors import FormulaicError
    from formulaic.utils.constraints import LinearConstraints

    text, aliases = with_aliases(text, names)
    # formulaic reads neither an exponent nor a sign straight after an operator.
    text = re.sub(
        r"(?<![\w.])(?:\d+\.?\d*|\.\d+)[eE][-+]?\d+",
        lambda number: np.format_float_positional(float(number[0]), trim="0"),
        text,
    )
    text = re.sub(r"(?<=[=*/+-])\s*-\s*(_c\d+_|[\d.]+)", r"(-\1)", text)
    try:
        parsed = LinearConstraints.from_spec(text, aliases)
    except (FormulaicError, KeyError, RuntimeError, ValueError):
        return None
    return parsed.constraint_matrix, parsed.constraint_values
