"""Rows less other rows: a reference, or the expected choice of their stratum."""

from dataclasses import replace

import numpy as np

from jclogit.data.arrays import Either, dense, is_sparse, sums_by
from jclogit.data.coding import NewRows
from jclogit.data.matrix import Matrix, noise_level
from jclogit.data.strata import Strata

_ALIAS_TOLERANCE = 1e-6  # the relative error of a dependence that was found in float32 columns


def against(rows: NewRows, reference: NewRows) -> NewRows:
    """`reference` has one row, or as many as `rows`."""
    count, each = len(rows.X), np.arange(len(rows.X)) % len(reference.X)
    X = _less(rows.X.rows(np.arange(count)), reference.X.rows(each))
    offset = (
        None if rows.offset is None or reference.offset is None else rows.offset - reference.offset
    )
    slopes = (
        rows.slopes and reference.slopes and (rows.slopes[0] - reference.slopes[0], rows.slopes[1])
    )
    return replace(rows, X=Matrix((X,), rows.X.names, rows.X.eps), offset=offset, slopes=slopes)


def less_expected(X: Either, chances: np.ndarray, strata: Strata) -> Either:
    """The gradient of each row's log chance of being chosen."""
    if not len(strata):
        return X
    stratum, known = strata.spread(np.arange(len(strata))), np.flatnonzero(chances > 0)
    means = sums_by(stratum[known], len(strata), chances[known]) @ X[known]
    return _less(X, means[stratum])


def find_unidentified_strata(X: Matrix, strata: Strata, aliases: np.ndarray) -> np.ndarray:
    """Mark the strata whose rows differ along a column of `aliases`, by more than rounding."""
    columns = np.flatnonzero(aliases.any(1))
    aliases = aliases[columns]
    values = X.select(columns).rows(strata.rows(np.arange(strata.size.sum()))).astype(float)
    differences = values - values[np.repeat(strata.start, strata.size)]
    rounding = abs(values) @ (noise_level(X.eps)[columns, None] * abs(aliases))
    tolerance = rounding + _ALIAS_TOLERANCE * (abs(differences) @ abs(aliases))
    differs = (abs(differences @ aliases) > tolerance).any(1)
    return np.logical_or.reduceat(differs, strata.start)


def _less(a: Either, b: Either) -> Either:
    return a - b if is_sparse(a) and is_sparse(b) else dense(a) - dense(b)
