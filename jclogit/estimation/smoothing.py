"""Choose how smooth each smooth is.

A smooth's first column is a straight line. The coefficients of the others are normal effects with
one spread, so their penalty is a ridge. The spreads maximize the marginal likelihood of the
log-likelihood's quadratic expansion, with every other coefficient integrated out as in REML. The
fit and the expansion are then renewed, until they agree.

If the bends can separate some cases, the information vanishes as the spread grows, and the
approximation would rise without end. So the expansion's information has a floor: that of one case
when no covariate has an effect.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from jclogit.estimation.covariance import invert
from jclogit.estimation.variance_scan import Quadratic, VarianceScan
from jclogit.likelihood.marginal import Marginal, expected_information, start_from
from jclogit.likelihood.objective import Point
from jclogit.likelihood.quadrature import Rule
from jclogit.solvers.newton import Solution, Status, Stopping
from jclogit.solvers.summit import summit
from jclogit.streams import announce

_SETTLED = 1e-3  # in standard errors, and in degrees of freedom
_FREE_ROUNDS = 3  # after which a spread that turns back takes shorter steps
_MOST_ROUNDS = 300
_MAX_PENALTY_RATIO = 1e7

Fit = Callable[[np.ndarray, np.ndarray, bool], Solution]  # of weights, a start, and whether roughly
Tilt = Callable[[Point], np.ndarray]  # the gradient of -log det(information) / 2


class Columns(NamedTuple):
    """A smooth's, among the solver's coefficients."""

    line: np.ndarray  # empty if it is aliased
    bends: np.ndarray
    trimmed: VarianceScan | None = None  # from the data without its outliers, if it has any

    @property
    def both(self) -> np.ndarray:
        return np.append(self.line, self.bends)


class Smooth(NamedTuple):
    edf: float
    statistic: float
    term_statistic: float  # of all the smooths of its term together, as `by=` makes several
    lines: int  # 1, unless its straight line is aliased
    spreads: int  # 1, unless its penalized coefficients have no information
    scan: VarianceScan | None  # the one that chose its variance


class Smoothed(NamedTuple):
    solution: Solution  # of the penalized objective
    weights: np.ndarray
    doubt: np.ndarray  # what the uncertain spreads add to the covariance
    scans: Mapping[str, VarianceScan] = MappingProxyType({})


def settle(
    fit: Fit,
    smooths: Mapping[str, Columns],
    weights: np.ndarray,
    start: np.ndarray,
    floor: np.ndarray,
    tilt: Tilt | None = None,
) -> Smoothed:
    """From any positive `weights` on the smooths' bends. With no smooths it is just the fit."""
    steps = 0
    rough = bool(weights.any())
    doubt = np.zeros((len(start), len(start)))
    scans = {}
    share, last = np.ones(len(start)), np.zeros(len(start))
    for count in range(_MOST_ROUNDS):
        solution = fit(weights, start, rough)
        point, steps = solution.point, steps + solution.steps
        if solution.status is not Status.CONVERGED or not weights.any():
            break
        announce("Choosing the smoothness")
        raised = point._replace(information=point.information + floor)
        expansion = Quadratic.from_point(raised, weights, 0 if tilt is None else tilt(raised))
        scans = scan_variances(expansion, weights, smooths)
        chosen = _select_weights(expansion, weights, smooths, scans)
        step = np.log(np.divide(chosen, weights, out=np.ones(len(start)), where=weights > 0))
        if count > _FREE_ROUNDS:
            regain = 1.2 if count < _MOST_ROUNDS / 10 else 1  # in the end, nothing can go round
            share = np.where(step * last < 0, share / 2, np.minimum(regain * share, 1))
        chosen, last = weights * np.exp(share * step), step
        before, after = (
            invert(point.information + np.diag(x - weights)) for x in (weights, chosen)
        )
        move = after @ ((weights - chosen) * solution.theta)
        freedom = abs(before.diagonal() * weights - after.diagonal() * chosen).sum()
        change = max(np.sqrt(move @ point.information @ move) * (freedom < 1), freedom / 3)
        if change < _SETTLED and not rough:
            doubt = _compute_selection_covariance(expansion, weights, smooths, scans)
            break
        rough = rough and change > 30 * _SETTLED
        weights, start = chosen, solution.theta + move
    else:
        solution = solution._replace(status=Status.STALLED)
    return Smoothed(solution._replace(steps=steps), weights, doubt, scans)


def scan_variances(
    expansion: Quadratic, weights: np.ndarray, smooths: Mapping[str, Columns]
) -> dict[str, VarianceScan]:
    """Scan each smooth's variance, with the penalties of the others held at `weights`."""
    information = expansion.information + np.diag(weights)
    covariance = invert(information)
    theta = covariance @ expansion.score
    scans = {}
    for name, columns in smooths.items():
        bends = columns.bends
        precision = invert(covariance[np.ix_(bends, bends)])
        marginal = Quadratic(precision @ theta[bends], precision - np.diag(weights[bends]))
        scans[name] = VarianceScan.from_quadratic(marginal, information.diagonal()[bends])
    return scans


def compute_weights(
    expansion: Quadratic,
    weights: np.ndarray,
    smooths: Mapping[str, Columns],
    variances: Mapping[str, float],
) -> np.ndarray:
    """Return `weights` with the penalties of the smooths in `variances` replaced.

    A penalty is at most `_MAX_PENALTY_RATIO` times its own column's information. That is enough to
    stand for a variance of zero, and leaves the information recoverable from the sum of the two.
    """
    result = weights.copy()
    for name, variance in variances.items():
        bends = smooths[name].bends
        if (trimmed := smooths[name].trimmed) is not None:
            variance = max(variance, trimmed.best_variance)
        ceiling = _MAX_PENALTY_RATIO * expansion.information.diagonal()[bends]
        ceiling = np.where(ceiling > 0, ceiling, weights[bends])
        result[bends] = 1 / np.maximum(variance, 1 / ceiling)
    return result


def _select_weights(
    expansion: Quadratic,
    weights: np.ndarray,
    smooths: Mapping[str, Columns],
    scans: Mapping[str, VarianceScan],
) -> np.ndarray:
    """Start from each smooth's best variance on a grid, then maximize over the positive ones."""
    variances = {name: scan.best_variance for name, scan in scans.items()}
    weights = compute_weights(expansion, weights, smooths, variances)
    active = [name for name, variance in variances.items() if variance > 0]
    if not active:
        return weights
    bends = np.concatenate([smooths[name].bends for name in active])
    owner = np.repeat(np.arange(len(active)), [len(smooths[name].bends) for name in active])
    other_weights = weights.copy()
    other_weights[bends] = 0
    penalized = Quadratic(expansion.score, expansion.information + np.diag(other_weights))
    working = penalized.integrate_out_others(bends)

    pattern = np.diag(owner + 1) - 1
    start = np.sqrt([variances[name] for name in active])
    guide = expected_information(working.information[None], np.diag(start[owner]), pattern)
    guide += np.diag(0.1 / start**2)
    memory = start_from(working.sums(np.empty(0), np.zeros((1, len(bends)))))
    laplace = Rule.of(1, len(bends), 1)
    marginal = Marginal(working, pattern, laplace, 1 / start, np.diag(start), memory)
    maximum = summit(marginal, start, guide, Stopping(1e-4))
    if maximum.status is not Status.CONVERGED:
        return weights
    return compute_weights(expansion, weights, smooths, dict(zip(active, maximum.theta**2)))


def _compute_selection_covariance(
    expansion: Quadratic,
    weights: np.ndarray,
    smooths: Mapping[str, Columns],
    scans: Mapping[str, VarianceScan],
) -> np.ndarray:
    """Return what the uncertainty of the smooths' variances adds to the covariance."""
    covariance = invert(expansion.information + np.diag(weights))
    result = np.zeros_like(covariance)
    for name, scan in scans.items():
        if not scan.is_informative:
            continue
        bends = smooths[name].bends
        regression = covariance[:, bends] @ invert(covariance[np.ix_(bends, bends)])
        variances, probabilities = scan.compute_posterior()
        trimmed = smooths[name].trimmed
        if trimmed is not None and trimmed.best_variance >= scan.best_variance:
            variances, probabilities = trimmed.compute_posterior()
        selected = 1 / weights[bends].max()
        factor = regression @ scan.compute_excess_error_factor(selected, variances, probabilities)
        result += factor @ factor.T
    return result
