"""Clusters that cut across strata, as a control does who serves in several sets.

Strata with the same set of clusters form a unit, and two units are linked if they share a cluster.
"""

from typing import NamedTuple

import numpy as np

from jclogit.aliases import sparray
from jclogit.data.arrays import Either, dense, gram, sums_by
from jclogit.data.limits import check_memory
from jclogit.data.matrix import Matrix
from jclogit.data.strata import Strata
from jclogit.estimation.fitted import FittedData
from jclogit.estimation.leverage import of_strata
from jclogit.likelihood import tile_functions

_LARGE_STRATUM_ROWS = 10


class Links(NamedTuple):
    """What the links between units add to a sandwich, in whitened coordinates."""

    meat: np.ndarray  # [p, p]: the products of linked units' scores
    noise_ratio: float  # how many times as noisy they make the whole meat
    lone: np.ndarray  # [directions, p]: those whose informative units all share one cluster


def has_large_strata(strata: Strata) -> bool:
    """Return whether a sandwich can treat the rows of a stratum as independent.

    In strata of n rows, that leaves out a share of about 1 / n of the variance.
    """
    return bool(np.mean(_LARGE_STRATUM_ROWS / strata.people[strata.used]) <= 1)


def count(strata: Strata) -> int:
    return int(_clusters(strata, strata.rows_of(strata.used)).max()) + 1


def measure_links(data: FittedData, whitening: np.ndarray, tolerance: float) -> Links:
    """Return the links' terms. A cluster with a share above `1 - tolerance` is a lone one."""
    from scipy import sparse

    strata = data.likelihood.tiles.strata
    unit, units = strata.units()
    rows = strata.rows_of(strata.used)
    pairs = strata.spread(unit)[rows], _clusters(strata, rows)
    member = sparse.csr_array((np.ones(len(rows), bool), pairs))
    remedy = "Risk sets from one cohort need no sandwich: remove cluster."
    if has_large_strata(strata):
        remedy += " Or use cov_type='CR1', which needs no links in strata this large."
    else:
        remedy += " Otherwise use clusters that hold whole strata, such as sites."
    check_memory(30 * min(np.sum(member.sum(0) ** 2.0), units**2), "Linking the strata", remedy)
    linked = (member @ member.T).astype(float) - sparse.eye_array(units)
    by_unit, likelihood = strata.unit_sums(), data.likelihood
    leverage = by_unit @ of_strata(data, whitening)
    share = leverage / leverage.sum()
    scores = by_unit @ likelihood.scores(data.solution.theta)[:, likelihood.free]
    if (density := share @ linked @ share) > 0.5:
        raise ValueError(
            "Most pairs of strata share a cluster, which leaves too few independent ones for a "
            f"sandwich. {remedy}"
        )
    # The scores sum to zero, which takes that share off their products. Only the part that adds
    # variance is kept, so that noise cannot cancel the rest.
    products = dense(scores.T @ (linked @ scores + density * scores))
    values, vectors = np.linalg.eigh(whitening @ products @ whitening.T)
    more = vectors * np.maximum(values, 0) @ vectors.T / (1 - density)
    # A cluster that alone informs a direction has a leverage of at least 1.
    candidates = member.T.tocsr()[member.T @ leverage > 1 - tolerance]
    lone = _find_lone_directions(scores, candidates, whitening, tolerance)
    return Links(meat=more, noise_ratio=1 + density / (share @ share), lone=lone)


def _find_lone_directions(
    scores: Either, candidates: sparray, whitening: np.ndarray, tolerance: float
) -> np.ndarray:
    """Return the directions in which all `scores [units, p]` are 0 outside one cluster's units.

    Those units are all linked, so their products add up to the square of the total score, 0.
    `candidates [clusters, units]` marks the units of each cluster to examine.
    """
    directions = [np.empty((0, len(whitening)))]
    if not candidates.shape[0]:
        return directions[0]
    values, vectors = np.linalg.eigh(whitening @ gram(scores) @ whitening.T)
    kept = values > 1e-14 * values[-1]
    normalizer = vectors[:, kept] / np.sqrt(values[kept])
    transform = whitening.T @ normalizer
    for units in np.split(candidates.indices, candidates.indptr[1:-1]):
        _, singular_values, axes = np.linalg.svd(scores[units] @ transform, full_matrices=False)
        directions.append(axes[singular_values**2 > 1 - tolerance] @ normalizer.T)
    return _normalize_rows(np.concatenate(directions))


def sum_by_rows(
    data: FittedData, X: Matrix, whitening: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return R's meat, and the directions of the columns that are 0 outside one cluster's rows.

    A row's score is its residual times its distance from its stratum's expected covariates.
    """
    tiles = data.likelihood.tiles
    strata, (rows, stratum) = tiles.strata, tiles.strata.informative_rows()
    mean = tiles.per_row(tile_functions.expected, data.beta, out=np.zeros(len(strata.y)))[rows]
    residual = (strata.y[rows] - mean) * strata.weight()[strata.used][stratum]
    cluster, cases = _clusters(strata, rows), np.bincount(stratum, mean)
    by_cluster = sums_by(cluster, cluster.max() + 1, residual)
    means = sums_by(stratum, len(cases), mean / cases[stratum])
    root, totals = data.likelihood.to_user(whitening.T), 0
    membership = sums_by(cluster, cluster.max() + 1)
    confined = np.zeros(len(root), bool)
    for some in (np.flatnonzero(X.sparse), *np.flatnonzero(~X.sparse)[:, None]):
        x = X.select(some).rows(rows)
        confined[some] = (membership @ abs(x) > 0).sum(0) == 1
        if isinstance(x, np.ndarray):
            totals = totals + by_cluster @ (x - (means @ x)[stratum]) @ root[some]
        else:
            each = by_cluster @ sums_by(stratum, len(cases)).T
            totals = totals + (by_cluster @ x - each @ (means @ x)) @ root[some]
    # The inverse of `root` takes a change in one identified coefficient to whitened coordinates.
    free = data.likelihood.free
    lone = np.linalg.solve(root[free], np.eye(len(free))[:, confined[free]]).T
    return gram(totals), _normalize_rows(lone)


def _normalize_rows(directions: np.ndarray) -> np.ndarray:
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _clusters(strata: Strata, rows: np.ndarray) -> np.ndarray:
    assert strata.row_cluster is not None
    return np.unique(strata.row_cluster[rows], return_inverse=True)[1]
