"""Interaction of two exposures on the additive scale: RERI, AP and the synergy index S."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jclogit.data.coding import Coding
from jclogit.errors import AliasingWarning, JclogitWarning, SeparationWarning, warn
from jclogit.estimation.estimates import Estimates
from jclogit.formula.design import Design
from jclogit.inference.combinations import Combinations
from jclogit.inference.effects import Effect, effect
from jclogit.inference.nonlinear import Method, build_evaluator, linearized
from jclogit.inference.projection import Projection

# Combination k has the first exposure at its value if k & 1, and the second if k & 2.
_COMBINATIONS = np.arange(4)


class Cells(NamedTuple):
    """The log ratios of the four combinations to the first: `matrix @ params + offset`."""

    matrix: np.ndarray
    offset: np.ndarray
    levels: tuple[tuple[Any, Any], tuple[Any, Any]]  # each exposure's reference and value


class Interaction(NamedTuple):
    rows: Combinations | Projection  # RERI, AP and the log of S
    reference: str
    exposed: str


def estimate_interaction(
    estimates: Estimates,
    names: tuple[str, str],
    values: Mapping[str, Any],
    reference: Mapping[str, Any],
    at: Mapping[str, Any],
    method: Method,
) -> Interaction:
    """Compare with the lowest-risk combination that `values` and `reference` leave open."""
    cells = _build_cells(estimates.coding, names, values, reference, at)
    log_ratios = estimates.combine(cells.matrix, by_name=False)[0] + cells.offset
    if np.isnan(cells.matrix).any() or not estimates.sees(cells.matrix, estimates.aliases).all():
        log_ratios[:] = np.nan
        warn(
            f"The interaction of {names[0]} and {names[1]} is NaN: it needs the ratio of each, and "
            "variation within strata does not identify both. A matching variable has none; test "
            "its product term instead.",
            AliasingWarning,
        )
    elif np.isnan(log_ratios).any():
        warn(
            f"The interaction of {names[0]} and {names[1]} is NaN: a ratio has no finite "
            "estimate, under separation. Fit with firth=True.",
            SeparationWarning,
        )

    fixed_bits = sum(1 << k for k, name in enumerate(names) if name in values or name in reference)
    candidates = _COMBINATIONS[_COMBINATIONS & fixed_bits == 0]
    base = 0 if np.isnan(log_ratios).any() else int(candidates[log_ratios[candidates].argmin()])
    others = base ^ _COMBINATIONS[1:]
    matrix = cells.matrix[others] - cells.matrix[base]
    log_ratios = log_ratios[others] - log_ratios[base]
    labels = [_format_combination(names, cells, k) for k in (base, base ^ 3)]

    evaluate = build_evaluator(_differentiate_measures)
    measures, jacobian = evaluate(log_ratios)
    if np.isnan(measures[2]) and np.isfinite(log_ratios).all():
        warn(
            f"S is NaN, as the exposures do not raise the risk above that of {labels[0]}. To "
            "compare with the lowest risk, exchange an exposure's entries in values= and "
            "reference=, or leave them out.",
            JclogitWarning,
        )
    rows = linearized(estimates, measures, jacobian @ matrix, by_name=False)
    if method == "delta":
        return Interaction(rows, *labels)
    projection = Projection(
        estimate=rows.estimate,
        error=rows.error,
        df=rows.df,
        evaluate=evaluate,
        centre=log_ratios,
        covariance=matrix @ estimates.covariance @ matrix.T,
    )
    return Interaction(projection, *labels)


def _compute_measures(log_ratios: Array) -> Array:
    first, second, both = jnp.expm1(log_ratios)
    excess = both - first - second
    return jnp.stack([excess, excess / (both + 1), jnp.log(both) - jnp.log(first + second)])


@jax.jit
def _differentiate_measures(log_ratios: Array) -> tuple[Array, Array]:
    return _compute_measures(log_ratios), jax.jacfwd(_compute_measures)(log_ratios)


def _format_combination(names: tuple[str, str], cells: Cells, combination: int) -> str:
    return ", ".join(
        f"{name}={levels[combination >> k & 1]}"
        for k, (name, levels) in enumerate(zip(names, cells.levels))
    )


def _build_cells(
    coding: Coding,
    names: tuple[str, str],
    values: Mapping[str, Any],
    reference: Mapping[str, Any],
    at: Mapping[str, Any],
) -> Cells:
    first, second = names
    settings = [*values.values(), *reference.values(), *at.values()]
    if first == second or {*values, *reference} - {*names} or any(map(np.ndim, settings)):
        raise ValueError(
            "Name two exposures, with one value and reference each, and one for each of at."
        )
    if at.keys() & {*names}:
        raise ValueError(f"at cannot set {first} or {second}. Use values= and reference=.")
    if isinstance(coding, Design) and {*names} <= coding.examples.keys():
        return _build_formula_cells(coding, names, values, reference, at)
    columns = [coding.columns_of(name) for name in names]
    columns.append(coding.find(f"{first}:{second}") or coding.find(f"{second}:{first}") or [])
    if values or reference or at or any(len(indices) != 1 for indices in columns):
        raise ValueError(
            "Name two of a formula's columns; or, without values, reference or at, two "
            f"coefficients with a third named {first}:{second}."
        )
    matrix = np.zeros((4, len(coding.names)))
    matrix[1:, np.ravel(columns)] = [[1, 0, 0], [0, 1, 0], [1, 1, 1]]
    return Cells(matrix=matrix, offset=np.zeros(4), levels=((0, 1), (0, 1)))


def _build_formula_cells(
    design: Design,
    names: tuple[str, str],
    values: Mapping[str, Any],
    reference: Mapping[str, Any],
    at: Mapping[str, Any],
) -> Cells:
    first, second = names

    def build_effect(name: str, other: str, other_level: Any) -> Effect:
        value = values.get(name)
        base = reference.get(name)
        levels = design.levels(name) or ([0, 1] if design.examples[name].is_binary else [])
        if len(levels) == 2 and value is None and base in levels:
            value = levels[1 - levels.index(base)]
        elif len(levels) == 2 and base is None and value in levels:
            base = levels[1 - levels.index(value)]
        result = effect(design, name, value, base, {**at, other: other_level})
        if len(result.index) > 1:
            raise ValueError(
                f"Say which value of {name} is exposed, as in values={{{name!r}: ...}}."
            )
        return result

    second_reference = build_effect(second, first, design.examples[first].typical).reference
    first_alone = build_effect(first, second, second_reference)
    second_alone = build_effect(second, first, first_alone.reference)
    first_value = first_alone.index[0][0]
    second_value = second_alone.index[0][0]
    first_added = build_effect(first, second, second_value)
    second_added = build_effect(second, first, first_value)
    for name, added in ((first, first_added), (second, second_added)):
        if not added.matrix.any():
            raise ValueError(
                f"{name} has the same terms at its value as at its reference. Set both."
            )
    steps = [first_alone, second_alone, first_added]
    paths = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 1, 1]])
    return Cells(
        matrix=paths @ np.vstack([step.matrix for step in steps]),
        offset=paths @ np.concatenate([step.offset for step in steps]),
        levels=((first_alone.reference, first_value), (second_reference, second_value)),
    )
