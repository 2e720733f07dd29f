"""Check the terms that depend on the rest of the model: smooths, and lags of the outcome."""

import ast
from collections.abc import Mapping, Sequence
from inspect import signature

from jclogit.data.strata import Strata
from jclogit.errors import listing
from jclogit.formula import expressions, functions
from jclogit.formula.expressions import Expression, Scope
from jclogit.formula.smooths import has_varying_levels, learn_smooth
from jclogit.formula.syntax import Formula, Product
from jclogit.formula.values import Basis, Factor, State

CLOGIT_ONLY = "{} can be fitted only by clogit. {}."


def check_smooths(
    sums: Sequence[Sequence[Product]],
    scope: Scope,
    values: Mapping[Expression, Basis | Factor],
    allows_smooths: bool,
) -> dict[Expression, Basis]:
    """Return the `values` of the smooths, which must be terms of their own in the first sum."""
    smooths = {}
    for index, product in enumerate(product for terms in sums for product in terms):
        for part in product:
            if "s" not in part.calls or scope["s"] is not functions.s:
                continue
            if not allows_smooths:
                raise ValueError(CLOGIT_ONLY.format("Smooths", "Write ns(x, df=4) for s(x)"))
            value = values[part]
            is_term = len(product) == 1 and index < len(sums[0])
            if not (is_term and isinstance(value, Basis) and value.smooths):
                raise ValueError(
                    f"The smooth in {':'.join(x.text for x in product)} must be a term of its "
                    "own, with no bar. For one in each level of a factor, write g + s(x, by=g)."
                )
            smooths[part] = value
    return smooths


def complete_smooth(
    smooth: Expression, values: Basis, state: State, strata: Strata, products: Sequence[Product]
) -> Basis:
    """Return the columns of `smooth`, with knots from `strata`, beside the terms `products`."""
    by_columns = _get_by_columns(smooth, {"s"})
    others = [part for product in products for part in product if "s" not in part.calls]
    has_main_effect = any(by_columns.intersection(part.values) for part in others)
    if not has_main_effect and has_varying_levels(values, strata):
        raise ValueError(
            f"Each smooth of {smooth.text} is centred, which would force the levels of "
            f"{listing(sorted(by_columns))} to be equal on average. Add their main effect, as in "
            "g + s(x, by=g)."
        )
    try:
        return learn_smooth(values, state, strata)
    except ValueError as error:
        raise ValueError(f"Cannot evaluate {smooth.text}: {error}") from error


def check_no_lagged_outcome(formula: Formula) -> None:
    """Conditioning on a stratum's total assumes that its covariates do not hold its outcomes."""
    strata_columns = {name for part in formula.strata for name in part.values}
    for variable in formula.variables:
        reads_outcome = not variable.exposures.isdisjoint(formula.outcome.values)
        if reads_outcome and strata_columns <= _get_by_columns(variable, expressions.LAG_FUNCTIONS):
            raise ValueError(
                f"{variable.text} is an earlier outcome of the same stratum, which biases every "
                "coefficient of a conditional likelihood. Remove that term."
            )


def _get_by_columns(expression: Expression, function_names: set[str]) -> set[str]:
    """Return the names in the `by` arguments of the expression's calls of those functions."""
    names = set()
    for node in ast.walk(expression.tree):
        name = getattr(getattr(node, "func", None), "id", "")
        if isinstance(node, ast.Call) and name in function_names:
            arguments = dict(zip(signature(functions.known()[name]).parameters, node.args))
            arguments |= {str(keyword.arg): keyword.value for keyword in node.keywords}
            by = arguments.get("by", ast.Constant(None))
            names |= {part.id for part in ast.walk(by) if isinstance(part, ast.Name)}
    return names.intersection(expression.values)
