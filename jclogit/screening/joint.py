"""The score test of a term with several columns, on as many degrees of freedom as it adds.

The statistic is a sum of squared z, one for each column given the covariates and the columns before
it. A rare level's z is far from normal, so the p-value sums the squared deviates instead. Those
must be nearly independent, which uncorrelated scores are not if they share a few influential rows.
So the sparsest column goes first, and takes its rows out of the rest.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from jclogit.data.matrix import Matrix, read_matrix
from jclogit.estimation.covariance import invert
from jclogit.screening import tails
from jclogit.screening.models import joint_derivatives
from jclogit.screening.scores import FEW, Adjustment, reach_of
from jclogit.tiles.layout import power_of_two


class JointTest(NamedTuple):
    status: str
    statistic: float = np.nan
    df: int = 0
    pvalue: float = np.nan
    saddlepoint: bool = False


def test(adjustment: Adjustment, term: Matrix) -> JointTest:
    raw, covariance, reach = _covariance(adjustment, term)
    if not np.isfinite(reach).all():
        return JointTest("missing")
    if not len(varying := np.flatnonzero(reach)):
        return JointTest("constant")
    # Rank is decided with the largest pivots first: small ones would magnify rounding.
    floor = adjustment.least_share * raw
    kept, _ = _eliminate(covariance, varying, floor, lambda j, variance: variance / raw[j])
    if not len(kept):
        return JointTest("aliased")
    order, weights = _eliminate(covariance, kept, floor, lambda j, v: reach[j] ** 2 / v)

    with np.errstate(invalid="ignore"):  # rows that are left out may hold anything
        parts = read_matrix(term.times(weights))
    scores = adjustment.scores(parts)
    unknown = scores._replace(units=np.zeros(len(order), bool))  # the grids are the columns' own
    grain = tails.grains(adjustment, term.select(order), unknown, tails.is_coarse(scores))
    # The parts smooth each other's grids, so they share one correction for grain.
    deviates, saddlepoint = tails.null_deviates(
        adjustment, parts, scores, grain / len(order), False
    )
    pvalue = chdtrc(len(order), deviates @ deviates)
    return JointTest("ok", scores.z @ scores.z, len(order), pvalue, bool(saddlepoint.any()))


def _covariance(adjustment: Adjustment, term: Matrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The columns' scores' own variances, their covariance given the covariates, and reaches."""
    tiles, free = adjustment.likelihood.tiles, adjustment.likelihood.free
    held = tiles.beside(term, max(power_of_two(len(term.names)), FEW))
    beta = np.pad(adjustment.beta, (0, held.columns))
    information = tiles.sum(joint_derivatives, beta, beside=[held.covariates])[2]
    own = tiles.columns + np.arange(held.p)
    raw, cross = information[np.ix_(own, own)], information[np.ix_(own, free)]
    given = raw - cross @ invert(information[np.ix_(free, free)]) @ cross.T
    return np.diag(raw), given, reach_of(held, term)


def _eliminate(
    covariance: np.ndarray,
    waiting: np.ndarray,
    floor: np.ndarray,
    priority: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Gram-Schmidt on the `waiting` columns whose variance stays above `floor`.

    Gives the order in which they were taken, and the combination of columns that each became.
    """
    order, weights = [], np.eye(len(covariance))
    while len(waiting := waiting[covariance[waiting, waiting] > floor[waiting]]):
        pivot = waiting[priority(waiting, covariance[waiting, waiting]).argmax()]
        order.append(pivot)
        waiting = waiting[waiting != pivot]
        slopes = covariance[pivot] / covariance[pivot, pivot]
        weights[:, waiting] -= np.outer(weights[:, pivot], slopes[waiting])
        covariance = covariance - np.outer(covariance[pivot], slopes)
    return np.array(order, int), weights[:, order]
