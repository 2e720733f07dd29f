"""Diagnose aliasing and separation in a model with smooths, from its unpenalized columns."""

from dataclasses import replace

import numpy as np

from jclogit.data.matrix import Matrix, noise_level
from jclogit.data.study import Study
from jclogit.estimation.aliasing import exact_tiles, identify
from jclogit.estimation.fitted import FittedData, set_aside
from jclogit.estimation.search import Divergence, find_maximum
from jclogit.likelihood.conditional import Likelihood
from jclogit.solvers.policy import Solver
from jclogit.tiles.hardware import Computation
from jclogit.tiles.tiles import Tiles


def fit_unpenalized(
    study: Study, computation: Computation, solver: Solver, start: np.ndarray | None
) -> tuple[FittedData, Divergence | None, np.ndarray]:
    """The fit of the unpenalized columns, in likelihoods of all; and a start for them all."""
    X, every = study.X, np.arange(len(study.X.names))
    if not (each := [np.array(own[1:], int) for own in study.coding.smooths.values()]):
        data, divergence = find_maximum(study, computation, solver, start)
        return data, divergence, np.empty(0)
    plain = np.delete(every, np.concatenate(each))

    def widened(x: np.ndarray) -> np.ndarray:
        (result := np.zeros((len(every), *x.shape[1:])))[plain] = x
        return result

    narrow, first = replace(study, X=X.select(plain)), None if start is None else start[plain]
    data, divergence = find_maximum(narrow, computation, solver, first)
    beta = np.zeros(len(every)) if start is None else start.copy()
    beta[plain] = data.likelihood.to_user(data.solution.theta)
    lines = np.array([own[0] for own in study.coding.smooths.values()])
    tiles = _repacked(data.full, X, plain, lines)
    reach, magnitude = tiles.extent
    rounding = 100 * noise_level(X.eps) * magnitude
    aliases = _find_aliased_smooths(study, computation, plain[data.full.free])
    bends = [j for own in each if (reach > rounding)[own].any() for j in own if j not in aliases]

    def whole(likelihood: Likelihood, tiles: Tiles) -> Likelihood:
        free = np.union1d(plain[likelihood.free], bends).astype(int)
        null = 1.0 * (every[:, None] == (dropped := np.delete(every, free)))
        null[:, np.isin(dropped, plain)] = widened(likelihood.null)
        for column, null_vector in aliases.items():
            null[:, np.searchsorted(dropped, column)] = null_vector
        return Likelihood(tiles, free, null)

    full = limit = whole(data.full, tiles)
    if divergence is not None:
        divergence = Divergence(*map(widened, divergence))
        if not data.likelihood.tiles.strata.used.any():
            divergence.signs[bends], bends = np.nan, []
        limit = whole(data.likelihood, _repacked(data.likelihood, X, plain, lines))
    data = replace(data, full=full, likelihood=limit, eps=X.eps, aside=set_aside(study))
    return data, divergence, beta


def _find_aliased_smooths(
    study: Study, computation: Computation, identified: np.ndarray
) -> dict[int, np.ndarray]:
    """Return a null vector for each penalized column of a smooth that its term's others determine.

    If x is constant within strata, so is the sum of the smooths of `s(x, by=g)`. The reference
    level's smooth is then dropped whole, and the others are differences from it. `identified` are
    the unpenalized columns that were kept: a smooth whose line is among them stays.
    """
    aliases = {}
    for names in study.coding.smooth_terms:
        smooth_columns = np.array([study.coding.smooths[name] for name in names])
        if len(names) == 1 or np.isin(smooth_columns[:, 0], identified).all():
            continue
        columns = smooth_columns.ravel()
        X = study.X.select(columns)
        order = study.coding.order_for_elimination(X.names)
        space = identify(exact_tiles(X, study.strata, computation), X, order=order)
        dropped = np.delete(columns, space.kept)
        is_aliased = np.isin(smooth_columns, dropped).all(1)
        for column in smooth_columns[is_aliased, 1:].ravel():
            aliases[column] = np.zeros(len(study.X.names))
            aliases[column][columns] = space.null[:, np.searchsorted(dropped, column)]
    return aliases


def _repacked(likelihood: Likelihood, X: Matrix, plain: np.ndarray, lines: np.ndarray) -> Tiles:
    """Pack all of `X`, with the whitening of the `plain` columns that `likelihood` has, if any.

    No other whitened column takes in one of the smooths' `lines`, so that a test can remove it.
    """
    tiles, transform = likelihood.tiles, None
    if tiles.transform is not None:
        (transform := np.eye(len(X.names)))[np.ix_(plain, plain)] = tiles.transform
        transform[lines] *= lines[:, None] == np.arange(len(X.names))
    return Tiles.pack(X, tiles.strata, tiles.computation, transform=transform)
