"""Predictions for the fitted rows or for new ones, in the limit where there is separation."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jclogit.data.arrays import csr, is_sparse, weighted_sum
from jclogit.data.coding import NewRows
from jclogit.data.matrix import Block, Matrix
from jclogit.data.strata import Strata
from jclogit.data.study import tally_of, warn_of_missing
from jclogit.errors import AliasingWarning, MissingDataWarning, counted, warn
from jclogit.estimation.estimates import Estimates
from jclogit.estimation.fitted import FittedData
from jclogit.estimation.reference import critical_values
from jclogit.estimation.spreads import Slopes
from jclogit.inference.comparing import against, find_unidentified_strata, less_expected
from jclogit.inference.expectations import (
    LinearPredictor,
    choice_probability,
    expectation,
    log_likelihoods,
)
from jclogit.inference.fitted_groups import average_fitted_groups
from jclogit.inference.held_out import GroupedStrata, integrate_held_out
from jclogit.inference.new_groups import Expectation, NewGroups
from jclogit.likelihood import tile_functions

# What each kind of prediction needs besides the covariates.
NEEDS = {"linear": (), "odds": (), "probability": ("y", "strata"), "choice": ("strata",)}

_UNIDENTIFIED = "differ in a way that no fitted stratum's rows do, so no coefficient compares them"


class _SlopeRows(NamedTuple):
    """Random slopes, with the rows' covariates and groups."""

    slopes: Slopes
    Z: np.ndarray
    group: np.ndarray  # negative in a new group


def resolve_groups(estimates: Estimates, new_groups: bool) -> Estimates:
    """Return the estimates to predict from. With `new_groups`, they recognize no group's label."""
    if not new_groups:
        return estimates
    if estimates.slopes is None:
        raise ValueError("new_groups=True applies only to a fit with random slopes. Leave it out.")
    return replace(estimates, slopes=replace(estimates.slopes, all_new=True))


def predict(
    estimates: Estimates,
    rows: FittedData | NewRows,
    which: str,
    se: bool,
    alpha: float | None,
    reference: NewRows | None,
    data: FittedData | None,
) -> np.ndarray:
    """With `se`, a column of errors; with `alpha`, the limits too. `data` are the fit's."""
    uncertain = se or alpha is not None
    if uncertain and which == "probability":
        raise ValueError("se=True applies to which='linear', 'odds' and 'choice', as does alpha.")
    if isinstance(rows, FittedData) and which == "probability" and not estimates.slopes:
        return per_person(fitted_expectation(estimates, rows), rows.strata)
    if isinstance(rows, NewRows) and reference is not None:
        rows = _identified(estimates, against(rows, reference))
    if NEEDS[which]:
        return _predict_probabilities(estimates, rows, which, se, alpha, data)
    linear = linear_predictor(estimates, rows).limit
    with np.errstate(all="ignore"):
        transform = np.exp if which == "odds" else np.positive
        value = transform(linear)
        if not uncertain:
            return value
        random = _random(estimates, rows)
        error, df = _compute_errors(estimates, _blocks(rows), random, np.isfinite(linear), alpha)
        columns = [value]
        if se:
            columns.append(error if which == "linear" else value * error)
        if alpha is not None:
            margin = critical_values(df, alpha) * error
            columns += [transform(linear - margin), transform(linear + margin)]
    return np.column_stack(columns)


def _predict_probabilities(
    estimates: Estimates,
    rows: FittedData | NewRows,
    which: str,
    se: bool,
    alpha: float | None,
    data: FittedData | None,
) -> np.ndarray:
    """Return each person's probability, averaged over any random slopes."""
    strata = rows.strata if isinstance(rows, FittedData) else rows.grouped()
    predictor = linear_predictor(estimates, rows)
    new_groups = find_new_groups(estimates, rows, predictor, strata)
    undefined = strata.spread(_find_undefined(estimates, rows, strata, which))
    compute = expectation if which == "probability" else choice_probability
    expected = compute(predictor, strata)
    expected[undefined] = np.nan
    averaged = _average_fitted_groups(compute, estimates, rows, strata, data, expected)
    if not se and alpha is None:
        if new_groups is not None:
            new_groups.average(compute, out=averaged)
        return per_person(np.where(undefined, np.nan, averaged), strata)

    X = _get_matrix(rows)
    covariates = X.rows(np.arange(len(X)))
    gradients = replace(X, parts=(less_expected(covariates, expected, strata),))
    random = _random(estimates, rows)
    if random is not None:
        random = random._replace(Z=less_expected(random.Z, expected, strata))
    with np.errstate(all="ignore"):
        # These are the errors of the logs of the probabilities.
        error, df = _compute_errors(estimates, gradients.blocks(), random, expected > 0, alpha)
        for block in new_groups.differentiate_choices(covariates) if new_groups else ():
            expected[block.rows] = averaged[block.rows] = block.probability
            error[block.rows] = block.error
            df[block.rows] = estimates.degrees(block.gradient, ~np.isnan(block.error))
        value = per_person(np.where(undefined, np.nan, averaged), strata)
        # A fitted group's limits bound its own probability, whose logit is centred at the mode.
        centre = per_person(np.where(undefined, np.nan, expected), strata)
        logit = np.log(centre / (1 - centre))
        logit_error = np.where(np.isfinite(logit), error / (1 - centre), np.nan)
        columns = [value]
        if se:
            columns.append(value * (1 - value) * logit_error)
        if alpha is not None:
            margin = critical_values(df, alpha) * logit_error
            columns.append(np.minimum(1 / (1 + np.exp(margin - logit)), value))
            columns.append(np.maximum(1 / (1 + np.exp(-margin - logit)), value))
    return np.column_stack(columns)


def _average_fitted_groups(
    compute: Expectation,
    estimates: Estimates,
    rows: FittedData | NewRows,
    strata: Strata,
    data: FittedData | None,
    at_modes: np.ndarray,
) -> np.ndarray:
    """Return `at_modes`, with the average of `compute` in the strata of fitted groups."""
    slopes = estimates.slopes
    # The rule of `points=1` has the mode as its only node.
    if slopes is None or slopes.all_new or slopes.integral.asked == 1 or data is None:
        return at_modes
    averaged = at_modes.copy()
    target = _group_strata(estimates, rows, strata)
    fitted = _group_strata(estimates, data, data.strata)
    average_fitted_groups(compute, slopes, target, fitted, out=averaged)
    return averaged


def _compute_errors(
    estimates: Estimates,
    blocks: Iterator[Block],
    random: _SlopeRows | None,
    is_defined: np.ndarray,
    alpha: float | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the errors of rows' linear predictors; and, given `alpha`, their df."""
    error = np.full(len(is_defined), np.nan)
    df = np.full(len(is_defined), np.inf)
    for own, X in _short_blocks(blocks, len(is_defined)):
        if random is None:
            error[own] = np.where(is_defined[own], estimates.error(X), np.nan)
            if alpha is not None:
                df[own] = estimates.degrees(X, ~np.isnan(error[own]))
        else:
            arguments = X, random.Z[own], random.group[own]
            error[own] = np.where(is_defined[own], random.slopes.error(*arguments), np.nan)
            if alpha is not None:
                df[own] = random.slopes.compute_df(*arguments, error[own])
    return error, df


def _find_undefined(
    estimates: Estimates, rows: FittedData | NewRows, strata: Strata, which: str
) -> np.ndarray:
    """Mark the strata whose probabilities are NaN, and warn of the reason."""
    undefined = np.zeros(len(strata), bool)
    if which == "choice" and strata.incomplete is not None and strata.incomplete.any():
        undefined |= strata.incomplete
        remedy = "If it was not on offer, drop its row."
        if isinstance(rows, FittedData):
            remedy += " If only its outcome is missing, pass the data to predict, as X."
        warn(
            f"The chances are NaN in {_count_strata(undefined)} where an alternative has a missing "
            f"value. {remedy}",
            MissingDataWarning,
        )
    # An informative stratum of the fit is identified, and a total can leave no outcome in doubt.
    suspect = strata.used if which == "probability" else np.ones(len(strata), bool)
    if isinstance(rows, FittedData):
        suspect = suspect & ~strata.used
    if estimates.aliases.size and suspect.any():
        unidentified = suspect & find_unidentified_strata(
            _get_matrix(rows), strata, estimates.aliases
        )
        undefined |= unidentified
        if unidentified.any():
            count = _count_strata(unidentified)
            warn(f"The chances are NaN in {count} whose rows {_UNIDENTIFIED}.", AliasingWarning)
    return undefined


def _count_strata(marked: np.ndarray) -> str:
    return counted(int(marked.sum()), "stratum", "strata")


def _get_matrix(rows: FittedData | NewRows) -> Matrix:
    if isinstance(rows, NewRows):
        return rows.X
    return rows.with_columns(np.empty((0, len(rows.strata.y))))


def _identified(estimates: Estimates, differences: NewRows) -> NewRows:
    """With NaN where a row differs from its reference in a way that no stratum's rows do."""
    X, count = differences.X.parts[0], len(differences.X)
    unknown = ~estimates.sees(X, estimates.aliases) & np.isfinite(X @ np.ones(X.shape[1]))
    if not unknown.any():
        return differences
    message = "NaN, as no variation within strata identifies their comparison with the reference."
    warn(f"{counted(unknown.sum(), 'row')}: {message}", AliasingWarning)
    offset = np.zeros(count) if differences.offset is None else differences.offset
    return replace(differences, offset=np.where(unknown, np.nan, offset))


def per_person(values: np.ndarray, strata: Strata) -> np.ndarray:
    return values if strata.trials is None else values / np.maximum(strata.trials, 1)


def _random(estimates: Estimates, source: FittedData | NewRows) -> _SlopeRows | None:
    if (slopes := estimates.slopes) is None:
        return None
    if isinstance(source, FittedData):
        assert source.random is not None
        Z, group = source.random.by_row(source.strata)
        return _SlopeRows(slopes, Z, slopes.mark_new(group))
    assert source.slopes is not None
    Z, groups = source.slopes
    Z = Z if source.missing is None else np.where(source.missing[:, None], np.nan, Z)
    return _SlopeRows(slopes, Z, slopes.find_groups(groups, len(Z)))


def find_new_groups(
    estimates: Estimates, source: FittedData | NewRows, predictor: LinearPredictor, strata: Strata
) -> NewGroups | None:
    """Return the strata of the groups whose slopes are unknown; None if there are none."""
    if (random := _random(estimates, source)) is None:
        return None
    is_new = _get_stratum_groups(random, strata) < 0
    return NewGroups(random.slopes, predictor, strata, random.Z, is_new) if is_new.any() else None


def _get_stratum_groups(random: _SlopeRows, strata: Strata) -> np.ndarray:
    group, split = strata.constant(random.group)
    if split is not None:
        raise ValueError(
            f"Stratum {strata.label(split)} has rows of several groups. Give each stratum one "
            "group. If the strata's labels start again in each group, make them distinct."
        )
    return group


def _blocks(source: FittedData | NewRows) -> Iterator[Block]:
    return source.blocks() if isinstance(source, FittedData) else source.X.blocks()


def _short_blocks(blocks: Iterator[Block], count: int) -> Iterator[Block]:
    """As `[rows, p]`, and few enough rows at a time for a sandwich to make them dense."""
    for own, block in blocks:
        if not is_sparse(block):
            yield own, block.T
            continue
        numbers = np.arange(*own.indices(count)) if isinstance(own, slice) else own
        rows, step = csr(block.T), max(2**22 // block.shape[0], 1)
        for first in range(0, len(numbers), step):
            yield numbers[first : first + step], rows[first : first + step]


def held_out_strata(estimates: Estimates, new: NewRows) -> Strata:
    assert new.rows is not None
    warn_of_missing(tally_of(new.rows, strata := new.grouped()))
    if estimates.aliases.size:
        unidentified = strata.used & find_unidentified_strata(new.X, strata, estimates.aliases)
        if unidentified.any():
            first = strata.label(int(unidentified.argmax()))
            raise ValueError(
                f"In {_count_strata(unidentified)}, first {first}, the rows {_UNIDENTIFIED}. Drop "
                "the strata in which predict(which='probability') is NaN."
            )
    return strata


def held_out(estimates: Estimates, new: NewRows, data: FittedData | None) -> float:
    """Return the log-likelihood of `new`. Random slopes are integrated out, given the `data`."""
    strata = held_out_strata(estimates, new)
    value = float(log_likelihoods(linear_predictor(estimates, new), strata).sum())
    if estimates.slopes is None or value == -np.inf:
        return value
    fitted = None
    if data is not None and not estimates.slopes.all_new:
        fitted = _group_strata(estimates, data, data.strata)
    return integrate_held_out(estimates.slopes, _group_strata(estimates, new, strata), fitted)


def _group_strata(
    estimates: Estimates, source: FittedData | NewRows, strata: Strata
) -> GroupedStrata:
    random = _random(estimates, source)
    assert random is not None
    at_mean_slopes = linear_predictor(replace(estimates, slopes=None), source)
    return GroupedStrata(at_mean_slopes, strata, random.Z, _get_stratum_groups(random, strata))


def linear_predictor(estimates: Estimates, source: FittedData | NewRows) -> LinearPredictor:
    if isinstance(source, FittedData):
        size, offset = len(source.strata.y), source.strata.offset
    else:
        size, offset = len(source.X), source.offset
    finite = np.full(size, np.nan)
    drift, slack = (None, None) if estimates.direction is None else np.zeros((2, size))
    floor = 0.0
    if isinstance(source, FittedData) and estimates.direction is not None:
        floor = abs(estimates.direction) @ source.full.tiles.blur()
    for rows, block in _blocks(source):
        finite[rows] = weighted_sum(estimates.finite, block)
        if estimates.direction is not None and drift is not None and slack is not None:
            drift[rows] = estimates.direction @ block
            slack[rows] = abs(estimates.direction) * 1e-12 @ abs(block) + floor
    if random := _random(estimates, source):
        finite += random.slopes.moves(random.Z, random.group)
    return LinearPredictor(
        finite if offset is None else finite + offset, drift, slack, estimates.computation
    )


def fitted_expectation(estimates: Estimates, data: FittedData) -> np.ndarray:
    """`E[y]` given the totals. It is `y` itself where the total or separation leaves no doubt."""
    strata = data.strata
    # No tile holds random slopes, or the strata of no weight.
    if estimates.slopes or (strata.weighted and not strata.used.all()):
        return expectation(linear_predictor(estimates, data), strata)
    out = np.where(strata.complete(), strata.y, np.nan)
    return data.likelihood.tiles.per_row(tile_functions.expected, data.beta, out=out)
