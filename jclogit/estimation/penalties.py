"""Fit a study that has smooths or random slopes.

Their penalties keep them finite, so aliasing and separation are those of the other columns alone.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jclogit.data.study import Study
from jclogit.estimation.covariance import dispersion, invert
from jclogit.estimation.fitted import FittedData
from jclogit.estimation.mixing import fit_slopes
from jclogit.estimation.search import Divergence
from jclogit.estimation.smooth_tests import average_statistics, describe_smooths
from jclogit.estimation.smoothing import Columns, Smooth, Smoothed, settle
from jclogit.estimation.spreads import Slopes
from jclogit.estimation.unpenalized import fit_unpenalized
from jclogit.estimation.variance_scan import VarianceScan
from jclogit.likelihood.firth import log_determinant_slope
from jclogit.likelihood.objective import Dispersed, Point, Ridge
from jclogit.solvers.inverse import serial_blas
from jclogit.solvers.newton import Solution, Status
from jclogit.solvers.policy import Solver, maximize
from jclogit.tiles.hardware import Computation

_MOST_CASES = 1e11  # beyond which rounding swamps the differences that give the information


class Penalized(NamedTuple):
    data: FittedData  # whose solution has the value and information without the smooths' penalty
    divergence: Divergence | None
    covariance: np.ndarray
    smooths: dict[str, Smooth]
    slopes: Slopes | None
    dispersion: tuple[float, float]  # and its degrees of freedom


def fit_penalized(
    study: Study,
    computation: Computation,
    solver: Solver,
    start: np.ndarray | None,
    points: int | None,
    overdispersion: bool,
) -> Penalized:
    """Fit `study`, with its smooths at least as flexible as they are without their outliers.

    Any curvature costs marginal likelihood in proportion to the log of the variable's range. So one
    missing-value code would otherwise make a smooth straight, and its test miss a clear effect.
    """
    options = computation, solver, start, points, overdispersion
    outliers = _find_smooth_outliers(study)
    if not outliers:
        return _fit(study, {}, *options)
    strata = study.strata.without(np.any(list(outliers.values()), axis=0))
    if 2 * strata.used.sum() <= study.strata.used.sum():
        return _fit(study, {}, *options)
    trimmed_fit = _fit(replace(study, strata=strata), {}, *options)
    is_converged = trimmed_fit.data.solution.status is Status.CONVERGED
    trimmed = {name: trimmed_fit.smooths[name] for name in outliers if is_converged}
    del trimmed_fit
    scans = {name: x.scan for name, x in trimmed.items() if x.scan and x.scan.is_informative}
    full = _fit(study, scans, *options)
    averaged = {name: average_statistics(full.smooths[name], trimmed[name]) for name in trimmed}
    return full._replace(smooths=full.smooths | averaged)


def _find_smooth_outliers(study: Study) -> dict[str, np.ndarray]:
    """Return the rows beyond the fences of each smooth's term, for the terms that have any."""
    outliers: dict[str, np.ndarray] = {}
    all_fences = study.coding.smooth_fences
    for names in study.coding.smooth_terms:
        is_outlier = np.zeros(len(study.X), bool)
        for name in all_fences.keys() & names:
            line = study.X.select(np.array(study.coding.smooths[name][:1])).times(np.ones(1))
            is_beyond = (line < all_fences[name].low) | (line > all_fences[name].high)
            is_outlier |= is_beyond & (line != 0)  # the line is 0 on the rows of other levels
        if is_outlier.any():
            outliers |= dict.fromkeys(names, is_outlier)
    return outliers


def _fit(
    study: Study,
    trimmed_scans: Mapping[str, VarianceScan],
    computation: Computation,
    solver: Solver,
    start: np.ndarray | None,
    points: int | None,
    overdispersion: bool,
) -> Penalized:
    data, divergence, beta = fit_unpenalized(study, computation, solver, start)
    likelihood, p = data.likelihood, len(data.likelihood.free)
    cases = likelihood.tiles.total(float(study.strata.weight() @ study.strata.cases))
    if study.random is not None and cases > _MOST_CASES:
        raise ValueError(f"Random slopes take at most {_MOST_CASES:.0e} cases or events.")
    smooths = {
        name: Columns(
            line=np.flatnonzero(np.isin(likelihood.free, columns[:1])),
            bends=np.flatnonzero(np.isin(likelihood.free, columns[1:])),
            trimmed=trimmed_scans.get(name),
        )
        for name, columns in study.coding.smooths.items()
    }
    weights = np.zeros(p)
    for columns in smooths.values():
        reach = likelihood.reach[columns.bends]
        # The median is not set by one outlier. A column that is zero still needs a penalty.
        typical = np.median(reach[reach > 0]) if reach.any() else 1.0
        weights[columns.bends] = data.full.unit * np.maximum(reach, typical) ** 2 / 100

    def penalized(weights: np.ndarray) -> Ridge:
        return Ridge(Dispersed(likelihood, scale), weights)

    def fit(weights: np.ndarray, start: np.ndarray, roughly: bool) -> Solution:
        stopping = solver.stopping._replace(least_gain=0.1 if roughly else None)
        return maximize(penalized(weights), Solver(stopping=stopping), start, near=True)

    def tilt(point: Point) -> np.ndarray:
        root = np.linalg.cholesky(scale * point.information)
        return -log_determinant_slope(likelihood, point.theta, root)

    def refit(
        kept: np.ndarray, others: Mapping[str, Columns], weights: np.ndarray, start: np.ndarray
    ) -> Smoothed:
        """The last of `kept` are the parameters of any random slopes, which start afresh."""
        kept = kept[kept < p]
        weights = weights[: len(kept)]
        reduced = replace(likelihood, free=likelihood.free[kept])
        objective = Ridge(Dispersed(reduced, scale), weights)
        solution = maximize(objective, Solver(), start[: len(kept)], near=True)
        fixed = Smoothed(solution, weights, np.zeros((len(kept), len(kept))))
        if study.random is None or solution.status is not Status.CONVERGED:
            return fixed
        reduced_floor = floor[np.ix_(kept, kept)]
        return fit_slopes(
            reduced, study.random, fixed, others, reduced_floor, points, solver.stopping
        )[0]

    scale, df, floor = 1.0, np.inf, np.zeros((p, p))
    found, slopes = Smoothed(data.solution, weights, np.zeros((p, p))), None
    with serial_blas(max(p, 32)):
        if weights.any():
            floor = likelihood.evaluate(np.zeros(p)).information / cases
            found = settle(fit, smooths, weights, likelihood.from_user(beta), floor, tilt)
        for _ in range(20 * overdispersion):
            shrunk = invert(found.solution.point.information).diagonal() @ found.weights
            before, fitted = scale, replace(data, solution=found.solution)
            scale, df = dispersion(fitted, p - shrunk)
            if scale < 1e-12:
                raise ValueError("The counts are fitted exactly. Leave out overdispersion=True.")
            found = settle(fit, smooths, found.weights, found.solution.theta, floor, tilt)
            if abs(scale / before - 1) < 1e-5:
                break
        if study.random is not None:
            if not likelihood.tiles.strata.used.any():
                raise ValueError(
                    "Separation: the other terms tell every case from its controls, which leaves "
                    "nothing to estimate random slopes from. Fit without them to see which."
                )
            if np.isnan(invert(found.solution.point.information)).any():
                raise ValueError("The fit without the random slopes failed. Look into that first.")
            plain = found.solution.status
            found, slopes = fit_slopes(
                likelihood, study.random, found, smooths, floor, points, solver.stopping
            )
            if plain is Status.UNDIAGNOSED:
                found = found._replace(solution=found.solution._replace(status=plain))
        covariance = invert(found.solution.point.information) + found.doubt
        terms = study.coding.smooth_terms
        described = describe_smooths(found, smooths, terms, likelihood.reach, refit)
    (theta, value, gradient, matrix), weights = found.solution.point, found.weights
    value, matrix = scale * (value + weights @ theta**2 / 2), scale * (matrix - np.diag(weights))
    point = Point(theta[:p], value, scale * (gradient + weights * theta)[:p], matrix[:p, :p])
    solution = Solution(point, found.solution.theta[:p], *found.solution[2:4])
    data = replace(data, solution=solution)
    return Penalized(data, divergence, covariance[:p, :p], described, slopes, (scale, df))
