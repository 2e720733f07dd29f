"""The fraction of a population's cases, and the number of a study's, that are due to an exposure.

Each case would still have occurred at the reference with a probability of one over its ratio. With
lags that is the backward fraction, which attributes each day's cases to the exposures before it.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from jclogit.aliases import Data, Name
from jclogit.data.arrays import dense
from jclogit.data.table import Table
from jclogit.data.windows import UNEXPOSED, find_pre_exposure_levels, is_window_factor
from jclogit.errors import AliasingWarning, counted, listing, warn
from jclogit.estimation.estimates import Estimates
from jclogit.estimation.fitted import FittedData
from jclogit.inference.case_sampling import Cases, add_sampling_error, collect_cases
from jclogit.inference.combinations import Combinations
from jclogit.inference.effects import Scenarios
from jclogit.inference.nonlinear import linearized
from jclogit.inference.projection import Projection


def estimate_attributable(
    estimates: Estimates,
    fitted: FittedData,
    name: str,
    reference: Name,
    levels: Name | Sequence[Name],
    data: Data | None,
    alpha: float,
) -> np.ndarray:
    """Return the fraction's and then the number's estimate, standard error and two limits."""
    if estimates.slopes:
        raise ValueError("attributable() is not available with random slopes.")
    scenarios = Scenarios.of(estimates.coding, name)
    reference = _choose_reference(scenarios, reference)
    exposed = _choose_exposed_levels(scenarios, reference, levels)
    cases = collect_cases(fitted)
    change = _compute_change(scenarios, fitted, cases, reference, exposed, data)
    is_known = np.isfinite(change).all(1)
    if not is_known[fitted.strata.complete()[cases.row] & (cases.weight > 0)].all():
        raise ValueError(f"A term is not defined at that reference for {name}, or on these data.")
    is_counted = is_known & (cases.weight > 0)
    cases = cases.select(is_counted)
    change = change[is_counted]

    case_total = cases.weight.sum()
    columns = scenarios.columns

    def compute_inverse_ratios(beta: np.ndarray) -> np.ndarray:
        return np.exp(-(change @ np.append(beta, 1)))

    def evaluate(beta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log of the fraction of cases that would remain, and its gradient."""
        with np.errstate(all="ignore"):
            weights = cases.weight * compute_inverse_ratios(beta)
            slope = -(weights @ change)[:-1] / weights.sum()
            return np.log([weights.sum() / case_total]), slope[None]

    beta = estimates.finite[columns]
    log_remaining, slope = evaluate(beta)
    gradient = np.zeros((1, len(estimates.names)))
    gradient[:, columns] = slope
    if not (
        _is_identified(scenarios, reference, exposed)
        and estimates.sees(gradient, estimates.aliases).all()
    ):
        warn(
            f"The attributable fraction of {name} is NaN: no variation within strata identifies "
            f"its ratios against {reference!r}, as for a matching variable.",
            AliasingWarning,
        )
        return np.full((2, 4), np.nan)
    row = linearized(estimates, log_remaining, gradient, by_name=False)
    inverse_ratio = compute_inverse_ratios(beta)
    remaining = cases.weight @ inverse_ratio
    influence = inverse_ratio / remaining - 1 / case_total
    fraction = add_sampling_error(estimates, fitted, row, cases, influence)

    # The number is of the study's own cases, of which only sampling weights leave any unobserved.
    unobserved = np.maximum(1 - 1 / cases.sampling_weight, 0)
    number: Combinations | Projection
    if unobserved.any():
        influence = np.sqrt(unobserved) * (inverse_ratio - 1) / remaining
        number = add_sampling_error(estimates, fitted, row, cases, influence)
    else:
        number = Projection(
            estimate=row.estimate,
            error=row.error,
            df=row.df,
            evaluate=evaluate,
            centre=beta,
            covariance=estimates.covariance[np.ix_(columns, columns)],
        )
    return np.stack([_to_fraction(fraction, alpha), case_total * _to_fraction(number, alpha)])


def _to_fraction(row: Combinations | Projection, alpha: float) -> np.ndarray:
    remaining = np.exp(row.estimate[0])
    upper, lower = -np.expm1(row.limits(alpha)[0])
    return np.array([1 - remaining, remaining * row.error[0], lower, upper])


def _choose_reference(scenarios: Scenarios, reference: Name) -> Name:
    if not isinstance(reference, Hashable):
        raise ValueError("reference must be one value.")
    if reference is not None:
        return reference
    # Read back from a file, a case series' levels are sorted, which puts a window first.
    if is_window_factor(scenarios.design.levels(scenarios.name) or []):
        return UNEXPOSED
    return scenarios.plain_reference()


def _choose_exposed_levels(
    scenarios: Scenarios, reference: Name, levels: Name | Sequence[Name]
) -> list[Name] | None:
    """Return the levels that the reference replaces, or None if it replaces every value."""
    name = scenarios.name
    known = scenarios.design.levels(name)
    if levels is None:
        excluded = find_pre_exposure_levels(known or [])
        return [level for level in known or [] if level not in excluded] if excluded else None
    if known is None:
        raise ValueError(f"levels needs a factor, and {name} is a number. Fit C({name}).")
    chosen = list(levels) if is_list_like(levels) else [levels]  # type: ignore[call-overload]
    if any(level not in known for level in chosen) or all(x == reference for x in chosen):
        others = listing(repr(level) for level in known if level != reference)
        raise ValueError(f"levels must list some of {others}, not {levels!r}.")
    return chosen


def _is_identified(scenarios: Scenarios, reference: Name, exposed: list[Name] | None) -> bool:
    example = scenarios.design.examples[scenarios.name]
    values = exposed or scenarios.design.levels(scenarios.name) or [example.least, example.greatest]
    return bool(scenarios.is_identified(values, reference).all())


def _compute_change(
    scenarios: Scenarios,
    fitted: FittedData,
    cases: Cases,
    reference: Name,
    exposed: list[Name] | None,
    data: Data | None,
) -> np.ndarray:
    """Return each case's columns and offset, less those that it would have had unexposed."""
    name = scenarios.name
    rows = cases.row[fitted.strata.complete()[cases.row]]
    matrix = fitted.with_columns(np.empty((0, len(fitted.strata.y))))
    X = dense(matrix.select(scenarios.columns).rows(rows))
    if data is not None:
        table = Table(data)
        actual = _evaluate_fitted_rows(scenarios, fitted, table, cases.row, X)
        _check_modifiers_known(
            scenarios, table, cases.row[(cases.weight > 0) & np.isnan(actual).any(1)]
        )
        unexposed = _remove_exposure(scenarios, table, reference, exposed)
        return actual - scenarios.on(unexposed, ~fitted.strata.complete())[cases.row]
    if scenarios.others or scenarios.offsets:
        raise ValueError(
            f"The effect of {name} depends on {listing(scenarios.others) or 'an offset'}, so pass "
            "the fitted frame as data=."
        )
    if fitted.lost is not None:
        X = np.vstack([X, dense(fitted.lost.X[:, scenarios.columns])])
    actual = np.pad(X, ((0, 0), (0, 1)))
    change = actual - scenarios.coded({name: [reference]})
    if exposed is None:
        return change
    return change * _match_levels(scenarios, actual, exposed)[:, None]


def _check_modifiers_known(scenarios: Scenarios, table: Table, rows: np.ndarray) -> None:
    """Raise if any of the cases `rows`, whose ratios are unknown, has a known exposure."""
    rows = rows[np.asarray(table[scenarios.name].notna())[rows]]
    for modifier in scenarios.others:
        is_missing = np.asarray(pd.isna(table[modifier])).reshape(table.rows, -1)
        if count := int(is_missing[rows].any(1).sum()):
            raise ValueError(
                f"{modifier} is missing for {counted(count, 'case')}, and the ratio of "
                f"{scenarios.name} depends on it. Impute it, or fit with "
                f"subset='{modifier}.notna()' for the fraction among those where it is known."
            )


def _match_levels(scenarios: Scenarios, actual: np.ndarray, exposed: list[Name]) -> np.ndarray:
    """Return whether each row of `actual` has the columns of one of the `exposed` levels."""
    known = scenarios.design.levels(scenarios.name) or []
    codes = scenarios.coded({scenarios.name: known})
    if len(scenarios.lags) > 1 or len(np.unique(codes, axis=0)) < len(codes):
        raise ValueError(
            f"The model's columns do not determine each case's levels of {scenarios.name}, so pass "
            "the fitted frame as data=."
        )
    # The nearest code, by the squared distance less the row's own squared length.
    nearest = (np.sum(codes**2, axis=1) - 2 * actual @ codes.T).argmin(1)
    return np.array([level in exposed for level in known])[nearest]


def _evaluate_fitted_rows(
    scenarios: Scenarios, fitted: FittedData, table: Table, rows: np.ndarray, X: np.ndarray
) -> np.ndarray:
    """Return the columns and offset of `rows`, of which the first must have been fitted as `X`."""
    row_count = len(fitted.strata.y)
    if table.rows == row_count:
        actual = scenarios.on(table, ~fitted.strata.complete())[rows]
        # The fit stores each row less its stratum's centre, so it keeps that centre's rounding.
        tiles = fitted.full.tiles
        rounding = 16 * np.finfo(tiles.dtype).eps * abs(X).max(0, initial=0)
        tolerance = 1e-5 * abs(X) + rounding + tiles.blur()[scenarios.columns]
        if (abs(actual[: len(X), :-1] - X) <= tolerance).all():
            return actual
    raise ValueError(f"data must be the {row_count:,} rows that were fitted, in that order.")


def _remove_exposure(
    scenarios: Scenarios, table: Table, reference: Name, exposed: list[Name] | None
) -> Table:
    unexposed = scenarios.at(reference, table)
    if exposed is None:
        return unexposed
    values = table[scenarios.name].astype(object)
    columns = {name: unexposed.original(name) for name in unexposed.names}
    return Table(columns | {scenarios.name: values.mask(values.isin(exposed), reference).tolist()})
