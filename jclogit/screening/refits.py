"""An exposure's estimate given the covariates, and the limits at which its test has p = 0.05.

Wald limits would come from another test than the p-value beside them, and could contradict it.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtri

from jclogit.data.matrix import Matrix
from jclogit.estimation.covariance import invert
from jclogit.screening import tails
from jclogit.screening.models import Derivatives, Models
from jclogit.screening.scores import Adjustment, Scores
from jclogit.solvers.halving import maximize_each

_CRITICAL = ndtri(0.975)
_CLOSE = 1e-3  # standard errors
_MOST_TRIALS = 60


def refit(
    adjustment: Adjustment, exposures: Matrix, scores: Scores, deviates: np.ndarray
) -> np.ndarray:
    """Estimates, errors, and lower and upper limits, as columns, for up to `FEW` exposures.

    All are NaN for one that separates the cases only together with the covariates.
    """
    models = Models.of(adjustment, exposures)
    reach = np.c_[np.tile(models.likelihood.reach, (len(deviates), 1)), scores.reach]
    # A NaN reach ends at once the search for an estimate that is known to be infinite.
    searched = np.where(scores.side[:, None] == 0, reach, np.nan)
    # The scores give Newton's first step, which is taken unless it is long.
    step = np.where(scores.side == 0, scores.score / scores.variance, 0)[:, None]
    start = models.null + step * np.c_[-scores.slopes, np.ones(len(step))] * (
        abs(step) * reach[:, -1:] < 5
    )
    theta = maximize_each(models.derivatives, start, searched, 1.0, models.precision, 1e-4)
    finite = ~np.isnan(theta[:, -1])
    estimate = np.select([scores.side > 0, scores.side < 0], [np.inf, -np.inf], theta[:, -1])
    theta = np.where(finite[:, None], theta, models.null)
    fitted = _scores(models.derivatives(theta), scores)
    error = np.where(finite, fitted.variance, np.nan) ** -0.5
    grain = tails.grains(
        adjustment, exposures, scores, ~np.isnan(estimate) & ~(scores.reach * error < 0.02)
    )

    def limit(side: int) -> np.ndarray:
        def excess(x: np.ndarray, wanted: np.ndarray) -> np.ndarray:
            shift = np.where(wanted, side * x - theta[:, -1], 0)[:, None]
            start = theta + shift * np.c_[-fitted.slopes, np.ones(len(x))]
            at, own = _profiled(models, start, reach[:, :-1], scores)
            return (
                -side * np.sign(own.z) * tails.deviates(models, at, own, grain, wanted) - _CRITICAL
            )

        at_zero = -side * np.sign(scores.score) * deviates - _CRITICAL
        return side * _crossing(excess, at_zero, side * estimate, error, 1 / scores.reach)

    return np.c_[estimate, error, limit(-1), limit(1)]


def _scores(derivatives: Derivatives, null: Scores) -> Scores:
    """The efficient scores, which a small error in the covariates' coefficients does not move."""
    _, gradient, information = derivatives
    cross, raw = information[:, -1, :-1], information[:, -1, -1]
    slopes = np.array([x @ invert(matrix[:-1, :-1]) for x, matrix in zip(cross, information)])
    score = gradient[:, -1] - np.sum(slopes * gradient[:, :-1], axis=1)
    variance = raw - np.sum(slopes * cross, axis=1)
    return Scores(score, np.where(variance > 0, variance, np.nan), raw, slopes, *null[4:])


def _profiled(
    models: Models, start: np.ndarray, reach: np.ndarray, null: Scores
) -> tuple[np.ndarray, Scores]:
    """`start` with the covariates' coefficients refitted, and the exposures' scores there."""
    visited = []

    def derivatives(others: np.ndarray) -> Derivatives:
        theta = np.c_[others, start[:, -1]]
        value, gradient, information = found = models.derivatives(theta)
        visited.append((theta, found))
        return value, gradient[:, :-1], information[:, :-1, :-1]

    maximize_each(derivatives, start[:, :-1], reach, 1.0, models.precision, 0.01)
    return visited[-1][0], _scores(visited[-1][1], null)


def _crossing(
    excess: Callable[[np.ndarray, np.ndarray], np.ndarray],
    at_zero: np.ndarray,
    estimate: np.ndarray,
    error: np.ndarray,
    stride: np.ndarray,
) -> np.ndarray:
    """Where `excess` turns positive above `estimate`, by the secant method within a bracket.

    Zero is never inside the bracket, so the result lies on the side that `at_zero` dictates.
    """
    active, finite = estimate < np.inf, np.isfinite(estimate)
    low = np.where(at_zero > 0, estimate, np.maximum(estimate, 0))
    high = np.where(at_zero > 0, 0, np.inf)
    last, previous = np.where(finite, estimate, 0), np.where(finite, -_CRITICAL, at_zero)
    trial, result = estimate + _CRITICAL * error, estimate
    scale = np.where(finite, error, stride)
    for count in range(_MOST_TRIALS):
        if not active.any():
            break
        with np.errstate(invalid="ignore"):
            # An open end is approached in strides: far beyond the limit, the variance underflows.
            stretch = np.maximum(stride, 3 * scale) * 1.2**count
            top, bottom = np.minimum(high, low + stretch), np.maximum(low, high - stretch)
            bottom = np.where(np.isinf(low), bottom, low)
            top = np.where(np.isinf(high), top, high)
            # A tail jumps where its far side meets the end of the support, which stalls secants.
            trusted = (trial > bottom) & (trial < top) & (count < 6 or count % 2 == 1)
            trial = np.where(active, np.where(trusted, trial, (bottom + top) / 2), last)
        with np.errstate(over="ignore", invalid="ignore"):  # NaN counts as beyond the limit
            value = excess(trial, active)
        low, high = np.where(value <= 0, trial, low), np.where(value <= 0, high, trial)
        result = np.where(active, trial, result)
        with np.errstate(invalid="ignore", divide="ignore"):
            active &= ~(abs(value) < _CLOSE) & (high - low > _CLOSE * scale)
            trial, last = trial - value * (trial - last) / (value - previous), trial
        previous = value
    return np.where(active, high, result)
