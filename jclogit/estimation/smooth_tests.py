"""Each smooth's effective degrees of freedom, and what the model loses without it.

The statistic is twice the log of the ratio of two marginal likelihoods, with the penalized
coefficients integrated out: that of the model, and that of the model without the smooth, in which
the other smooths choose their variances again.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jclogit.estimation.covariance import invert
from jclogit.estimation.smoothing import Columns, Smooth, Smoothed, compute_weights, scan_variances
from jclogit.estimation.variance_scan import Quadratic
from jclogit.likelihood.objective import Point
from jclogit.solvers.newton import Status

_MAX_REFITTED_STATISTIC = 100  # above this the p-value is below 1e-20 in any case

# Fits the model of the coefficient indices `kept` with its smooths, from weights and a start.
Refit = Callable[[np.ndarray, Mapping[str, Columns], np.ndarray, np.ndarray], Smoothed]


def describe_smooths(
    fit: Smoothed,
    smooths: Mapping[str, Columns],
    terms: Sequence[Sequence[str]],
    column_scales: np.ndarray,
    refit: Refit,
) -> dict[str, Smooth]:
    """Describe the `smooths`, whose names `terms` groups.

    `column_scales` has the largest change of a linear predictor per unit of each coefficient.
    """
    point = fit.solution.point
    shrinkage = invert(point.information).diagonal() * fit.weights
    scans = scan_variances(Quadratic.from_point(point, fit.weights), fit.weights, smooths)

    def compute_statistic(names: Sequence[str]) -> float:
        removed = np.concatenate([smooths[name].both for name in names])
        if not len(removed):
            return 0.0
        is_large = abs(point.theta[removed]) @ column_scales[removed] > 1
        others = {name: columns for name, columns in smooths.items() if name not in names}
        statistic = _compare_without(fit, removed, others, refit if is_large else None)
        has_outliers = any(smooths[name].trimmed is not None for name in names)
        if has_outliers and statistic < _MAX_REFITTED_STATISTIC:
            statistic = np.maximum(statistic, _bound_statistic(fit, removed, statistic, len(names)))
        return float(np.maximum(statistic, 0))

    described = {}
    for names in terms:
        term_statistic = compute_statistic(names)
        for name in names:
            described[name] = Smooth(
                edf=float(np.sum(1 - shrinkage[smooths[name].both])),
                statistic=compute_statistic([name]) if len(names) > 1 else term_statistic,
                term_statistic=term_statistic,
                lines=len(smooths[name].line),
                spreads=int(scans[name].is_informative),
                scan=fit.scans.get(name),
            )
    return described


def average_statistics(full: Smooth, trimmed: Smooth) -> Smooth:
    """Return `full` with the mean of its likelihood ratios and those without the outliers.

    Either can miss an effect: the first in the bulk of the data, and the second in the tail.
    """
    full_statistics = np.array([full.statistic, full.term_statistic])
    trimmed_statistics = np.array([trimmed.statistic, trimmed.term_statistic])
    means = 2 * (np.logaddexp(full_statistics / 2, trimmed_statistics / 2) - np.log(2))
    return full._replace(statistic=float(means[0]), term_statistic=float(means[1]))


def _compare_without(
    fit: Smoothed, removed: np.ndarray, others: Mapping[str, Columns], refit: Refit | None
) -> float:
    """Return the statistic for the coefficient indices `removed`, from a quadratic expansion.

    Like Wald's, that is too small when a strong effect leaves little information at the estimate.
    So the reduced model is refitted, if `refit` is given and the result could matter.
    """
    point = fit.solution.point
    kept = np.delete(np.arange(len(point.theta)), removed)
    others = {
        name: columns._replace(
            line=np.searchsorted(kept, columns.line), bends=np.searchsorted(kept, columns.bends)
        )
        for name, columns in others.items()
    }
    expansion = Quadratic.from_point(point, fit.weights)
    reduced = expansion.restrict(kept)
    weights = fit.weights[kept]
    scans = scan_variances(reduced, weights, others)
    variances = {name: scan.best_variance for name, scan in scans.items()}
    candidates = [weights, compute_weights(reduced, weights, others, variances)]
    evidences = [_compute_evidence(reduced.maximize(x), x) for x in candidates]
    statistic = 2 * (
        _compute_evidence(expansion.maximize(fit.weights), fit.weights) - max(evidences)
    )
    if refit is not None and statistic < _MAX_REFITTED_STATISTIC:
        refitted = refit(kept, others, candidates[np.argmax(evidences)], point.theta[kept])
        if refitted.solution.status is Status.CONVERGED:
            evidence = _compute_evidence(refitted.solution.point, refitted.weights)
            statistic = 2 * (_compute_evidence(point, fit.weights) - evidence)
    return statistic


def _bound_statistic(fit: Smoothed, removed: np.ndarray, statistic: float, df: int) -> float:
    """Return the chi-squared on `df` whose p-value is that of the penalized likelihood ratio.

    That ratio is at most the unpenalized one, so it is conservative on a degree of freedom for each
    coefficient. Unlike the marginal `statistic`, it does not fall as the outliers' distance grows.
    """
    from scipy.special import chdtrc, chdtri

    point = fit.solution.point
    removed_weights = np.zeros(len(fit.weights))
    removed_weights[removed] = fit.weights[removed]
    ratio = statistic - 2 * (_compute_evidence(point, removed_weights) - point.value)
    return float(chdtri(df, np.maximum(chdtrc(len(removed), np.maximum(ratio, 0)), 1e-300)))


def _compute_evidence(maximum: Point, weights: np.ndarray) -> float:
    """Return Laplace's approximation to the log marginal likelihood at a penalized `maximum`."""
    penalized = np.flatnonzero(weights)
    scale = np.sqrt(weights[penalized])
    covariance = invert(maximum.information)[np.ix_(penalized, penalized)]
    if np.isnan(covariance).any():
        return np.nan
    return float(maximum.value + np.linalg.slogdet(covariance * scale * scale[:, None])[1] / 2)
