"""Lasso, ridge and elastic-net paths, with cross-validation."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from jclogit import checks
from jclogit.aliases import Column, Context, Covariates, Data, Devices, Labels, Name
from jclogit.data.columns import is_pandas_series
from jclogit.data.limits import check_memory
from jclogit.data.matrix import noise_level
from jclogit.data.rows import PerRow
from jclogit.data.strata import Strata
from jclogit.data.study import Study
from jclogit.errors import AliasingWarning, ConvergenceWarning, listing, warn
from jclogit.estimation.search import find_maximum
from jclogit.fitting import read_study
from jclogit.penalized.following import Penalty, follow
from jclogit.penalized.loss import BATCH, MeanLoss
from jclogit.report.path import CrossValidation, PenalizedPath
from jclogit.solvers.policy import Solver
from jclogit.streams import counting
from jclogit.tiles.hardware import Computation
from jclogit.tiles.sending import sent


@checks.suggesting
def penalized_path(
    X: Covariates | str,
    y: Column | Data,
    strata: Labels | None = None,
    *,
    l1_ratio: float = 1.0,
    alphas: int | ArrayLike = 100,
    min_ratio: float | None = None,
    penalty_factor: ArrayLike | Mapping[Name, float] | None = None,
    standardize: bool = True,
    trials: Column | str | None = None,
    offset: Column | str | None = None,
    freq_weights: Column | str | None = None,
    sampling_weights: Column | str | None = None,
    cv: int | None = None,
    cluster: Labels | str | None = None,
    seed: int = 0,
    tol: float = 1e-6,
    max_iter: int = 5000,
    subset: Column | str | None = None,
    context: Context | None = None,
    devices: Devices | None = None,
    progress: bool | None = None,
) -> PenalizedPath:
    """Minimize, for each `alpha`, the mean negative log-likelihood per informative stratum plus

        alpha * sum(penalty_factor * (l1_ratio * abs(b) + (1 - l1_ratio) * b**2 / 2))

    where `b` is each coefficient, times its column's standard deviation within strata if
    `standardize` is set.

    Args:
        X: Covariates, dense or sparse; or a formula, with its data as `y`.
        y: 1 or True for a case.
        strata: Each row's matched set.
        l1_ratio: 1 for the lasso, 0 for ridge.
        alphas: The penalties, or how many to space geometrically, starting from the least at which
            every penalized coefficient is zero.
        min_ratio: The last of those over the first: 1e-3, or 1e-2 with more columns than strata.
        penalty_factor: One number per column, or a dict by name or term in which the rest are 1.
            Zero leaves a column unpenalized.
        standardize: Whether the penalty is on standardized columns. Coefficients are always
            reported on the columns' own scale.
        trials: As for `fit`.
        offset: As for `fit`.
        freq_weights: As for `fit`.
        sampling_weights: As for `fit`.
        cv: The number of folds of whole strata, to choose `alpha` by cross-validation.
        cluster: With `cv`, labels of strata that must share a fold.
        seed: For the folds.
        tol: How closely every optimality condition must hold.
        max_iter: The most steps for each alpha.
        subset: As for `clogit`.
        context: As for `clogit`.
        devices: As for `fit`.
        progress: Whether to show a progress bar. By default long fits at a terminal do.
    """
    if not 0 <= l1_ratio <= 1:
        raise ValueError(f"l1_ratio must be from 0 to 1, not {l1_ratio!r}.")
    tol = checks.positive("tol", tol)
    max_iter = checks.whole_number("max_iter", max_iter, 1)
    computation = Computation.on(devices)
    per_row = PerRow(offset, freq_weights, sampling_weights, cluster, trials)
    study = read_study(
        X,
        y,
        strata,
        context,
        per_row,
        subset=subset,
        send=partial(sent, hardware=computation.hardware),
    )
    folds, weight = _folds(study.strata, cv, seed), study.strata.weight()
    factor = _penalty_factor(penalty_factor, study)
    # Every alpha's coefficients, and a batch's gradients, each with copies.
    p, count = len(factor), alphas if isinstance(alphas, int) else np.size(alphas)
    needed = 8 * p * (4 * count + 12 * BATCH)
    check_memory(
        needed, f"A path over {p:,} columns", "Ask for fewer alphas, or drop empty columns."
    )
    loss, start = _prepare(study, factor, computation)
    scale = np.where(np.isinf(loss.scale), 1, loss.scale)
    unit = np.ones(len(scale)) if standardize else 1 / scale
    tolerance = np.maximum(tol * np.minimum(unit, 1), min(tol, 1e-13))
    penalty = Penalty(factor * l1_ratio * unit, factor * (1 - l1_ratio) * unit**2, tolerance)
    grid = _alphas(alphas, min_ratio, loss, start, factor * max(l1_ratio, 1e-3) * unit, study)

    with counting(progress, "Penalties", len(grid) * (1 + len(folds))) as advance:
        main, *tested = (
            follow(own, penalty, grid, start, max_iter, advance)
            for own in (loss, *map(loss.without, folds))
        )
    converged = np.max([found.violation for found in (main, *tested)], axis=0) <= 1
    if not converged.all():
        warn(
            f"{np.sum(~converged)} of the penalties did not converge, from alpha = "
            f"{grid[~converged][0]:.3g}; see .converged. Raise max_iter, or end the path sooner.",
            ConvergenceWarning,
        )
    sizes = np.array([weight @ fold for fold in folds])
    validation = CrossValidation.of(-np.array([t.scores for t in tested]), sizes) if folds else None
    return PenalizedPath(
        study.coding, grid, main.theta / loss.scale, main.scores, converged, validation
    )


def _prepare(
    study: Study, factor: np.ndarray, computation: Computation
) -> tuple[MeanLoss, np.ndarray]:
    """The loss, with an infinite scale on columns that must stay at zero, and its start."""
    loss = MeanLoss.of(study, computation)
    some = study.strata.rows_of(study.strata.used)[:: max(len(study.X) * len(factor) // 2**20, 1)]
    typical = abs(study.X.take(some).astype(float)).mean(1)
    scale = np.where(loss.scale > noise_level(study.X.eps) * typical, loss.scale, np.inf)

    start = np.zeros(len(factor))
    free = np.flatnonzero(factor == 0)
    if len(free):
        unpenalized = replace(study, X=study.X.select(free))
        data, divergence = find_maximum(unpenalized, computation, Solver())
        if divergence is not None:
            names = listing(study.X.names[j] for j in free[divergence.signs != 0])
            raise ValueError(
                f"The unpenalized columns {names} separate the cases. Give them a penalty."
            )
        if len(aliased := np.delete(free, data.full.free)):
            names = listing(study.X.names[j] for j in aliased)
            warn(f"Not identified, and so held at zero: {names}.", AliasingWarning)
        start[free] = data.full.to_user(data.solution.theta) * loss.scale[free]
        scale[aliased] = np.inf
    return replace(loss, scale=scale), start


def _alphas(
    given: int | ArrayLike,
    min_ratio: float | None,
    loss: MeanLoss,
    start: np.ndarray,
    l1: np.ndarray,
    study: Study,
) -> np.ndarray:
    if not isinstance(given, int | np.integer):
        alphas = np.sort(np.array(given, float, ndmin=1))[::-1]
        if alphas.ndim != 1 or not (len(alphas) and np.isfinite(alphas).all() and alphas[-1] > 0):
            raise ValueError("alphas must be a count or positive numbers. For no penalty, use fit.")
        if min_ratio is not None:
            raise ValueError("min_ratio applies only when alphas is a count.")
        return alphas
    if min_ratio is None:
        min_ratio = 1e-3 if len(l1) < study.tally.strata else 1e-2
    if not 0 < min_ratio < 1:
        raise ValueError(f"min_ratio must lie between 0 and 1, not {min_ratio!r}.")
    gradient = loss.evaluate(start[None])[1][0]
    largest = np.max(abs(gradient)[l1 > 0] / l1[l1 > 0], initial=0)
    if not largest > 1e-14:
        raise ValueError(
            "There is no path: no penalized column differs between cases and controls."
        )
    return largest * np.geomspace(1, min_ratio, checks.whole_number("alphas", given, 1))


def _penalty_factor(given: ArrayLike | Mapping[Name, float] | None, study: Study) -> np.ndarray:
    names = study.X.names
    factor = np.ones(len(names))
    if isinstance(given, Mapping) or is_pandas_series(given):
        for name, value in given.items():
            factor[study.coding.columns_of(name)] = value
    elif given is not None:
        factor = np.array(given, float)
    if factor.shape != (len(names),) or not (np.isfinite(factor) & (factor >= 0)).all():
        raise ValueError(f"penalty_factor must hold {len(names)} finite numbers of at least 0.")
    return factor


def _folds(strata: Strata, cv: int | None, seed: int) -> list[np.ndarray]:
    """A mask over the strata for each fold."""
    if cv is None:
        if strata.cluster is not None:
            raise ValueError("cluster only shapes the folds, so it needs cv.")
        return []
    cv = checks.whole_number("cv", cv, 2)
    used, (unit, units) = strata.used, strata.units()
    if units < cv:
        raise ValueError(
            f"cv={cv} needs that many informative strata or clusters, and there are {units}."
        )
    fold = (np.random.default_rng(seed).permutation(units) % cv)[unit]
    return [used & (fold == k) for k in range(cv)]
