"""The test that a factor's log ratios have no slope on its levels' scores."""

import math
from typing import NamedTuple

import numpy as np

from jclogit.data.arrays import dense
from jclogit.data.study import Tally
from jclogit.estimation.estimates import Estimates
from jclogit.estimation.fitted import FittedData
from jclogit.estimation.refitting import get_estimator, refit
from jclogit.inference.combinations import Combinations
from jclogit.inference.profile import Profile


class Trend(NamedTuple):
    """Each scored level but the first, against the first."""

    matrix: np.ndarray  # [levels - 1, p]: their log ratios
    scores: np.ndarray


def compute_refit_pvalue(
    estimates: Estimates, data: FittedData, tally: Tally, trend: Trend
) -> float:
    """Return the slope's p-value in the fit whose log ratios are proportional to the scores."""
    from scipy.linalg import null_space

    is_factor = trend.matrix.any(0)
    matrix = trend.matrix[:, is_factor]
    slope = np.linalg.lstsq(matrix, trend.scores)[0]
    if not np.allclose(matrix @ slope, trend.scores, atol=1e-8 * abs(trend.scores).max()):
        raise ValueError("trend needs a column for each level. Fit the default contrasts.")
    # Directions that leave the scored levels' ratios alone stay free, as a level with no score is.
    basis = np.column_stack([null_space(matrix), slope])
    basis[abs(basis) < 1e-12 * abs(basis).max(0)] = 0
    row_count = len(data.strata.y)
    factor = data.with_columns(np.empty((0, row_count))).select(np.flatnonzero(is_factor))
    columns = dense(factor.rows(np.arange(row_count)) @ basis).T
    # The slope comes last, so it is the column that is dropped if it is not identified.
    kept = np.flatnonzero(np.append(~is_factor, np.ones(len(columns), bool)))
    X = data.with_columns(columns).select(kept)
    restricted, record, fitted = refit(
        estimates, X, data.strata, tally, get_estimator(estimates, data)
    )
    if not record.converged:
        return math.nan
    last = np.eye(1, len(kept), len(kept) - 1)
    row = Combinations.of(restricted, last, np.zeros(1), True, quiet=True)
    if data.firth:
        row = row._replace(profile=Profile(restricted, fitted))
    return float(row.pvalues()[0])


def compute_wald_pvalue(estimates: Estimates, trend: Trend) -> float:
    """Return the p-value of the generalized least-squares slope, which needs no data."""
    if not estimates.finite_rows(trend.matrix, by_name=False).all():
        return math.nan
    covariance = trend.matrix @ estimates.covariance @ trend.matrix.T
    slope = np.linalg.pinv(covariance, hermitian=True) @ trend.scores @ trend.matrix
    row = Combinations.of(estimates, slope[None], np.zeros(1), False, quiet=True)
    return float(row.pvalues()[0])
