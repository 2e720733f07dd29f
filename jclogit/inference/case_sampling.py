"""The sampling variance of a sum over the cases, and its covariance with the coefficients.

Both come from the contributions of independent units: clusters, or else strata. A stratum that has
a large part of all the cases, as in a frequency-matched study, is a fixed part of the population
and not a draw from it. With model-based errors its people are the units instead. With counts they
are its rows, whose events share an exposure, or the events of a row that is itself that large.
"""

from typing import NamedTuple

import numpy as np

from jclogit.data.set_copies import cluster_copies
from jclogit.data.strata import Strata
from jclogit.estimation.covariance import invert
from jclogit.estimation.estimates import Estimates
from jclogit.estimation.fitted import FittedData
from jclogit.inference.combinations import Combinations
from jclogit.inference.prediction import fitted_expectation

# A stratum is fixed if it has at least this fraction of the cases, and at least this many.
_MIN_FIXED_FRACTION = 0.05
_MIN_FIXED_CASES = 10


class Cases(NamedTuple):
    """One entry for each of the caller's rows that has a case."""

    row: np.ndarray
    case_count: np.ndarray
    freq_weight: np.ndarray
    sampling_weight: np.ndarray
    stratum: np.ndarray
    cluster: np.ndarray  # the stratum again, if there are no clusters

    @property
    def weight(self) -> np.ndarray:
        return self.case_count * self.freq_weight * self.sampling_weight

    def select(self, mask: np.ndarray) -> "Cases":
        return Cases(*(field[mask] for field in self))


class _Units(NamedTuple):
    """One entry for each kind of independent unit."""

    copies: np.ndarray  # how many times it occurs
    total: np.ndarray  # its contribution to the sum over the cases
    score: np.ndarray  # and, up to one factor, to the function of the coefficients
    case_weight: np.ndarray


def collect_cases(fitted: FittedData) -> Cases:
    """Return the complete cases of every stratum, then those that lack a value."""
    strata = cluster_copies(fitted.strata)
    rows = np.flatnonzero(strata.complete() & (strata.y > 0))
    stratum = strata.spread(np.arange(len(strata)))[rows]
    cluster = stratum if strata.cluster is None else strata.cluster[stratum]
    cases = Cases(
        row=rows,
        case_count=strata.y[rows].astype(float),
        freq_weight=_get_weights(strata, strata.freq_weights)[stratum],
        sampling_weight=_get_weights(strata, strata.sampling_weights)[stratum],
        stratum=stratum,
        cluster=cluster if strata.row_cluster is None else strata.row_cluster[rows],
    )
    if (lost := fitted.lost) is None:
        return cases
    lost_cluster = (lost.stratum if lost.cluster is None else lost.cluster).copy()
    if strata.cluster is not None and strata.row_cluster is None:
        is_fitted = lost.stratum < len(strata)
        lost_cluster[is_fitted] = strata.cluster[lost.stratum[is_fitted]]
    incomplete = Cases(
        row=lost.rows,
        case_count=lost.case_count,
        freq_weight=lost.freq_weight,
        sampling_weight=lost.sampling_weight,
        stratum=lost.stratum,
        cluster=lost_cluster,
    )
    return Cases(*map(np.append, cases, incomplete))


def add_sampling_error(
    estimates: Estimates, fitted: FittedData, row: Combinations, cases: Cases, influence: np.ndarray
) -> Combinations:
    """Add the error of `cases.weight @ influence` to that of one linearized `row`.

    The coefficients keep the fit's own variance, and the units give only its correlation with the
    sum, so that the total is never negative.
    """
    if np.isnan(row.error[0]) or not influence.any():
        return row
    assert row.matrix is not None
    residual, projection = _project_scores(estimates, fitted, row.matrix[0])
    strata = cluster_copies(fitted.strata)
    has_sandwich = bool(estimates.errors.invalid)
    is_fixed = np.zeros(max(len(strata), cases.stratum.max() + 1), bool)
    if not has_sandwich:
        case_counts = np.bincount(cases.stratum, cases.case_count, len(is_fixed))
        is_fixed = _mark_fixed(case_counts, cases.weight.sum())
    row_stratum = strata.spread(np.arange(len(strata)))
    scores = np.bincount(row_stratum, residual * projection, len(is_fixed))
    in_fixed = is_fixed[cases.stratum]
    sampled = cases.select(~in_fixed)
    # Crossed clusters do not contain the strata, so the strata may be the larger units.
    groupings = [sampled.cluster]
    if strata.row_cluster is not None:
        groupings.append(sampled.stratum)
    candidates = [
        _sum_by_unit(sampled, influence[~in_fixed], scores, grouping, strata.cluster is not None)
        for grouping in groupings
    ]
    units = max(candidates, key=lambda candidate: candidate.copies @ candidate.total**2)
    if is_fixed.any():
        fixed = cases.select(in_fixed), influence[in_fixed], residual, projection
        if strata.counts:
            parts = _list_rows(strata, *fixed, cases.weight.sum(), estimates.errors.dispersion)
        else:
            parts = _list_people(strata, *fixed)
        units = _Units(*map(np.append, units, parts))

    # Centring on the estimate shrinks a unit's variance by its fraction of the cases.
    leverage = units.case_weight / cases.weight.sum()
    variance = units.copies @ (units.total**2 / np.maximum(1 - leverage, 1e-9))
    scale = np.sqrt((units.copies @ units.total**2) * (units.copies @ units.score**2))
    correlation = units.copies @ (units.total * units.score) / scale if scale else 0
    error = np.sqrt(row.error**2 + variance + 2 * correlation * row.error * np.sqrt(variance))
    # Satterthwaite's degrees of freedom, for units whose variance grows as their size squared.
    squares = leverage**2
    unit_df = max((units.copies @ squares) ** 2 / (units.copies @ squares**2) - 1, 1)
    with np.errstate(divide="ignore"):
        df = unit_df * (1 + row.error**2 / variance) ** 2
    return row._replace(error=error, df=np.fmin(row.df, df))


def _mark_fixed(case_counts: np.ndarray, case_total: float) -> np.ndarray:
    fractions = case_counts / case_total
    is_large = (fractions >= _MIN_FIXED_FRACTION) & (case_counts >= _MIN_FIXED_CASES)
    return is_large | (fractions >= 0.5)  # which leaves too few others to compare it with


def _get_weights(strata: Strata, weights: np.ndarray | None) -> np.ndarray:
    return np.ones(len(strata)) if weights is None else weights


def _project_scores(
    estimates: Estimates, fitted: FittedData, gradient: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's residual and projection, whose product moves `gradient @ params`."""
    likelihood = fitted.likelihood
    strata = fitted.strata
    bread = estimates.covariance
    if not estimates.smooths:
        inverse = invert(fitted.solution.point.information)
        bread = likelihood.to_user(likelihood.to_user(inverse).T)
    direction = bread @ gradient
    projection = np.zeros(len(strata.y))
    for rows, block in fitted.full.tiles.blocks():
        projection[rows] = direction @ block
    is_used = strata.spread(strata.used)
    mean = np.where(is_used, fitted_expectation(estimates, fitted), 0)
    # Centred on the outcome's variance, rows' scores are uncorrelated with the stratum's total.
    variance = mean if strata.counts else mean * (1 - mean / _count_people(strata))
    stratum = strata.spread(np.arange(len(strata)))
    totals = np.bincount(stratum, variance)
    centre = np.bincount(stratum, variance * projection) / np.where(totals > 0, totals, 1)
    return is_used * (strata.y - mean), is_used * (projection - centre[stratum])


def _count_people(strata: Strata) -> np.ndarray:
    return np.ones(len(strata.y)) if strata.trials is None else np.maximum(strata.trials, 1)


def _sum_by_unit(
    cases: Cases, influence: np.ndarray, scores: np.ndarray, keys: np.ndarray, has_clusters: bool
) -> _Units:
    """Group the cases by `keys`. A stratum's copies are separate units, unless in one cluster."""
    _, first, unit = np.unique(keys, return_index=True, return_inverse=True)
    count = np.ones(len(first)) if has_clusters else cases.freq_weight[first]
    weight = cases.weight / count[unit]
    # A stratum's score is shared among its cases.
    score = scores[cases.stratum] / np.bincount(cases.stratum, cases.case_count)[cases.stratum]
    return _Units(
        copies=count,
        total=np.bincount(unit, weight * influence),
        score=np.bincount(unit, weight * score),
        case_weight=np.bincount(unit, weight),
    )


def _list_people(
    strata: Strata,
    cases: Cases,
    influence: np.ndarray,
    residual: np.ndarray,
    projection: np.ndarray,
) -> _Units:
    """Return the cases and then the controls of the strata of `cases`, as separate units."""
    probability = (strata.y - residual) / _count_people(strata)
    control_count = strata.controls() * _compute_row_weights(strata, cases)
    rows = np.flatnonzero(control_count)
    case_score = (1 - probability[cases.row]) * projection[cases.row]
    return _Units(
        copies=np.append(cases.weight, control_count[rows]),
        total=np.append(influence, np.zeros(len(rows))),
        score=np.append(case_score, -probability[rows] * projection[rows]),
        case_weight=np.append(np.ones(len(influence)), np.zeros(len(rows))),
    )


def _list_rows(
    strata: Strata,
    cases: Cases,
    influence: np.ndarray,
    residual: np.ndarray,
    projection: np.ndarray,
    case_total: float,
    dispersion: float,
) -> _Units:
    """Return the rows of the strata of `cases` as units, and a fixed row's events one by one."""
    count = _compute_row_weights(strata, cases)
    score = residual * projection
    total = np.zeros(len(count))
    case_weight = np.zeros(len(count))
    is_fixed = _mark_fixed(cases.case_count, case_total)
    count[cases.row] = np.where(is_fixed, dispersion * cases.weight, cases.freq_weight)
    score[cases.row[is_fixed]] = projection[cases.row[is_fixed]]
    case_weight[cases.row] = np.where(is_fixed, 1, cases.case_count)
    total[cases.row] = case_weight[cases.row] * influence
    return _Units(copies=count, total=total, score=score, case_weight=case_weight)


def _compute_row_weights(strata: Strata, cases: Cases) -> np.ndarray:
    """Return each row's weight in the likelihood, or 0 outside the strata of `cases`."""
    return strata.spread(np.isin(np.arange(len(strata)), cases.stratum) * strata.weight())
