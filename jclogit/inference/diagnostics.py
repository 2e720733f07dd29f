"""How well each stratum fits, and how much it matters."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jclogit.aliases import Labelled
from jclogit.data.arrays import Either, dense
from jclogit.data.coding import NewRows
from jclogit.data.limits import check_memory
from jclogit.data.strata import Strata
from jclogit.estimation.estimates import Estimates
from jclogit.estimation.fitted import FittedData
from jclogit.inference.expectations import (
    LinearPredictor,
    expectation,
    find_decided,
    undecided_tiles,
)
from jclogit.inference.prediction import (
    find_new_groups,
    fitted_expectation,
    held_out_strata,
    linear_predictor,
    per_person,
)
from jclogit.kernels.algebra import traces
from jclogit.likelihood import products, tile_functions
from jclogit.tiles.tile import Tile


class Influence(NamedTuple):
    """One entry for each informative stratum."""

    leverage: Labelled  # its share of the information; they add up to the number of coefficients
    cooks_distance: Labelled  # the squared length of `dfbeta` in standard errors, per coefficient
    dfbeta: Labelled  # the estimate minus the estimate without it, to one Newton step


def residuals(estimates: Estimates, data: FittedData, which: str) -> np.ndarray:
    if which == "deviance" and not data.strata.counts:
        raise ValueError("Deviance residuals need counts=True: cases are not independent by row.")
    mean = fitted_expectation(estimates, data)
    residual = data.strata.y - mean
    if which == "response":
        return residual
    if which == "deviance":
        from scipy.special import kl_div

        return np.sign(residual) * np.sqrt(2 * np.maximum(kl_div(data.strata.y, mean), 0))
    variance = mean if data.strata.counts else mean * (1 - per_person(mean, data.strata))
    with np.errstate(divide="ignore"):
        return residual / np.sqrt(np.where(residual == 0, 1, variance))


def scores(estimates: Estimates, data: FittedData) -> np.ndarray:
    tiles, parts = data.likelihood.tiles, dense(_used(data, _scores(data)))
    parts = parts if tiles.transform is None else np.linalg.solve(tiles.transform.T, parts.T).T
    parts[:, ~estimates.estimated] = np.nan
    return parts


def influence(estimates: Estimates, data: FittedData) -> Influence:
    likelihood, tiles, whitening = data.likelihood, data.likelihood.tiles, data.whitening()
    score, inverse = _scores(data), np.zeros((tiles.p, tiles.columns))
    inverse[np.ix_(likelihood.free, likelihood.free)] = whitening.T @ whitening
    step = score @ inverse
    leverage, length, share = tiles.per_stratum(
        *(stratum_influence, data.beta, likelihood.metric(whitening)),
        beside=[tiles.by_stratum(step.T)],
        width=3,
    ).T
    # Leaving a stratum out also removes its share of the curvature along its own step.
    with np.errstate(divide="ignore"):
        stretch = 1 / np.maximum(1 - share / np.where(length > 0, length, 1), 0)
    dfbeta = (
        step[:, : tiles.p] if tiles.transform is None else step[:, : tiles.p] @ tiles.transform.T
    )
    with np.errstate(invalid="ignore"):
        dfbeta *= stretch[:, None]
    dfbeta[:, ~estimates.estimated] = np.nan
    distance = length * stretch**2 / max(len(whitening), 1)
    return Influence(*(_used(data, x) for x in (leverage, distance, dfbeta)))


def stratum_influence(tile: Tile, beta: Array, metric: Array, step: Array) -> Array:
    """Leverage; and the squared length of each stratum's step, by all the data and by its own."""
    at, change = tile_functions.cumulants(tile, beta), products.times_by_stratum(tile, step)
    length = (change * at.residual).sum(0) * tile.weight
    share = at.information(change[None], tile.weight, traces)
    return jnp.stack([products.leverages(tile, at, metric), length, share])


def _scores(data: FittedData) -> Either:
    """For results that are dense, whatever the columns are."""
    needed = 24 * len(data.strata) * data.likelihood.tiles.p
    check_memory(needed, "A table of every stratum and coefficient", "Fit fewer strata for this.")
    return data.likelihood.scores(data.solution.theta)


def _used(data: FittedData, values: Either) -> Either:
    return values if data.strata.used.all() else values[data.strata.used]


def concordance(estimates: Estimates, rows: FittedData | NewRows) -> float:
    """The share of case-control pairs within strata ranked rightly; ties count half."""
    if isinstance(rows, FittedData) and not estimates.slopes:
        tiles, beta, strata = rows.likelihood.tiles, rows.beta, rows.strata
    else:
        strata = rows.strata if isinstance(rows, FittedData) else held_out_strata(estimates, rows)
        predictor = _compute_ranking(estimates, rows, strata)
        tiles = undecided_tiles(predictor, strata, np.zeros(len(strata.y)))
        beta = np.zeros(tiles.columns)
    if not (weight := strata.weight()).any():
        raise ValueError("No stratum of these rows has a case and a control.")
    tie = 1e3 * np.finfo(tiles.dtype).eps

    def misranked(part: tuple[np.ndarray, ...], members: np.ndarray) -> float:
        eta, y, controls = part
        if y[1:].any() or strata.trials is not None:
            return float(_outranked(eta.T, y.T, controls.T, strata.counts, tie) @ weight[members])
        gap = eta[1:] - eta[0]
        return float(((gap > tie).sum(0) + (abs(gap) <= tie).sum(0) / 2) * y[0] @ weight[members])

    # Pairs that separation decides are in no tile, and are all ranked rightly.
    wrong = tiles.sum_then(misranked, predictor_and_outcome, beta) or 0.0
    pairs = strata.cases.astype(float) * (strata.people - (1 if strata.counts else strata.cases))
    return float(1 - wrong / (pairs @ weight))


def _compute_ranking(
    estimates: Estimates, rows: FittedData | NewRows, strata: Strata
) -> LinearPredictor:
    """Return a finite predictor that orders each stratum's rows by their probabilities."""
    predictor = linear_predictor(estimates, rows)
    new_groups = find_new_groups(estimates, rows, predictor, strata)
    if new_groups is None:
        return predictor.ranking()
    expected = np.full(len(strata.y), np.nan)
    new_groups.average(expectation, out=expected)
    log_probability = np.log(np.maximum(per_person(expected, strata), np.finfo(float).tiny))
    # Rows that separation decides have no probability to order them by, so the means do that.
    averaged = ~np.isnan(expected) & (find_decided(predictor, strata) == 0)
    return predictor._replace(
        finite=np.where(averaged, log_probability, predictor.finite)
    ).ranking()


def predictor_and_outcome(tile: Tile, beta: Array) -> tuple[Array, Array, Array]:
    return tile_functions.unfolded_predictor(tile, beta), tile.outcome()[0], tile.controls()


def _outranked(
    eta: np.ndarray, y: np.ndarray, control: np.ndarray, counts: bool, tie: float
) -> np.ndarray:
    """For each stratum `[S, n]`, the controls above a case, summed over cases, by one sort."""
    order = np.argsort(-eta, axis=1)
    eta, y, control = (np.take_along_axis(x, order, 1) for x in (eta, y, control))
    through = np.cumsum(control, axis=1)
    edge = np.ones((len(eta), eta.shape[1] + 1), bool)
    edge[:, 1:-1] = eta[:, 1:] < eta[:, :-1] - tie
    above = np.maximum.accumulate((through - control) * edge[:, :-1], axis=1)
    at_edges = np.where(edge[:, 1:], through, through[:, -1:])
    level_or_above = np.minimum.accumulate(at_edges[:, ::-1], axis=1)[:, ::-1]
    # An event is compared with every row but its own.
    return np.sum(y * ((above + level_or_above - counts) / 2), axis=1)


def column_counts(data: FittedData) -> np.ndarray:
    """`[3, p + 1]`: each column's sum over the cases and over the controls that were used, and how
    many of its values are neither 0 nor 1. The last column is of ones."""
    strata = data.strata
    repeats = strata.spread(
        strata.used if strata.freq_weights is None else strata.used * strata.freq_weights
    )
    people = np.stack([strata.y, strata.controls()]) * repeats.astype(float)
    sums = np.zeros((3, len(data.eps) + 1))
    sums[:2, -1] = people.sum(1)
    nonzero_counts = np.zeros(len(data.eps))
    one_counts = np.zeros(len(data.eps))
    for rows, block in data.full.tiles.blocks():
        sums[:2, :-1] += (block @ people[:, rows].T).T
        sums[2, :-1] += (abs(block * block - block) > 1e-6).sum(1)
        nonzero_counts += (block != 0).sum(1)
        one_counts += (block > 0.5).sum(1)
    # Small values are rounding errors only beside a 1. Without one, the column has small units.
    sums[2, :-1] = np.where(one_counts > 0, sums[2, :-1], nonzero_counts)
    return sums
