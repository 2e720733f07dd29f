"""The maximizer as a differentiable function of the data."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jclogit.functional.batching import working_dtype
from jclogit.functional.failure import mark_failure
from jclogit.functional.maximizer import Problem, maximize, maximize_with_ridge
from jclogit.functional.ridge_basis import decouple_ridge
from jclogit.functional.sets import Bucket, MatchedSets
from jclogit.kernels.algebra import dot
from jclogit.kernels.limits import reduce_infinite_rows
from jclogit.kernels.sharding import by_shard
from jclogit.solvers.step import Precision
from jclogit.tiles.gathering import Sides, centres
from jclogit.tiles.tile import Tile


def solve(
    X: ArrayLike,
    sets: MatchedSets,
    *,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ridge: ArrayLike = 0.0,
    tol: float | None = None,
    max_iter: int = 100,
) -> Array:
    """The `beta` that maximizes `sets.log_likelihood(X @ beta + offset, weights)` less a penalty.

    It is pure, and composes with `jit` and `vmap`. Its derivatives in `X`, `offset`, `weights`
    and `ridge`, of any order, come from the implicit function theorem. Where there is no single
    finite maximum, or `max_iter` passes do not reach it, the result is NaN. So are its
    derivatives, unless it is masked, as by `jnp.nanmean` or `jnp.where`: then it adds 0 to them.

    Args:
        X: Covariates, `[rows, p]`.
        sets: The cases and strata.
        offset: One value per row. An infinite one gives the limit, as for `log_esp`.
        weights: One value per stratum, in the order of `sets.labels`.
        ridge: The penalty is `sum(ridge * beta**2) / 2`; one number, or one per column. For a
            `[p, p]` matrix it is `beta @ ridge @ beta / 2`.
        tol: As for `fit`.
        max_iter: The most passes over the data.

    Returns:
        The coefficients, `[p]`.
    """
    X = jnp.asarray(X)
    if X.ndim not in (1, 2) or len(X) != sets.n_rows:
        raise ValueError(
            f"X must be [{sets.n_rows:,} rows, p], but has shape {X.shape}. Use vmap for a batch."
        )
    if not (p := X.shape[1] if X.ndim == 2 else 1):
        raise ValueError("X has no columns, so there is nothing to solve for.")
    X = X.reshape(len(X), p)
    penalty = None if isinstance(ridge, int | float) and ridge == 0 else jnp.asarray(ridge)
    if penalty is not None and penalty.shape not in ((), (p,), (p, p)):
        raise ValueError(
            f"ridge must be one number, {p} or a {p} by {p} matrix, but has shape {penalty.shape}."
        )
    if offset is not None:
        offset = sets._per_row(offset, "offset").reshape(len(X))
    tol = Precision.of(working_dtype(X)).tol if tol is None else tol
    return _solve(X, sets, offset, sets._per_stratum(weights), penalty, tol, max_iter)


@partial(jax.jit, static_argnums=(5, 6))
def _solve(
    X: Array,
    sets: MatchedSets,
    offset: Array | None,
    weights: Array | None,
    ridge: Array | None,
    tol: float,
    max_iter: int,
) -> Array:
    def whole(
        X: Array,
        buckets: list[Bucket],
        offset: Array | None,
        weights: Array | None,
        ridge: Array | None,
    ) -> Array:
        tiles = [_tile(bucket, X, offset, weights) for bucket in buckets]
        inputs = [x for tile in tiles for x in (tile.X, tile.offset, tile.weight) if x is not None]
        matrix = jnp.zeros_like(X, working_dtype(X), shape=(X.shape[1],) * 2)
        if ridge is None:
            return mark_failure(*maximize(Problem(tiles, matrix), tol, max_iter), inputs)
        ridge = ridge.astype(matrix.dtype)
        if ridge.ndim == 2:
            tiles, matrix, ridge_basis = decouple_ridge(tiles, (ridge + ridge.T) / 2)
        else:
            matrix = jnp.diag(jnp.broadcast_to(ridge, X.shape[1:]))
        beta, failed = maximize_with_ridge(Problem(tiles, matrix), ridge.ndim == 0, tol, max_iter)
        if ridge.ndim == 2:
            beta = dot(ridge_basis, beta)
        return mark_failure(beta, failed, [*inputs, ridge])

    return by_shard(whole, 0, shared=(X, sets._buckets, offset, weights, ridge))


def _tile(bucket: Bucket, X: Array, offset: Array | None, weights: Array | None) -> Tile:
    dtype, single = working_dtype(X), bucket.max_cases == 1
    # Whole numbers are centred while they are still exact.
    rows = bucket.take(X.T.astype(int if jnp.issubdtype(X.dtype, jnp.integer) else dtype)).mT
    # The residual of a nearly certain case rounds to 0, so its row is made 0.
    sides = Sides(bucket.y.T[None], (bucket.mask & ~bucket.y).T[None])
    centre = jnp.where(sides.case, rows, 0).sum(1) if single else centres(rows, sides)
    weight = jnp.ones_like(bucket.members) if weights is None else weights[bucket.members]
    tile = Tile(
        (rows - centre[:, None]).astype(dtype),
        bucket.y.T,
        bucket.mask.T,
        None,
        weight.astype(dtype),
        "softmax" if single else "roots",
    )
    return tile if offset is None else _add_offset(tile, bucket.take(offset.astype(dtype)).T)


def _add_offset(tile: Tile, offset: Array) -> Tile:
    """Return the tile with `offset`, and without the rows whose outcome an infinite one decides."""
    offset = jnp.where(tile.mask, offset, -jnp.inf)
    strata = reduce_infinite_rows(offset, tile.y.sum(0, dtype=jnp.int32))
    present = ~jnp.isneginf(strata.eta)
    # An outcome that contradicts the offset has probability 0 for every beta: there is no maximum.
    invalid = (~present & (tile.y != strata.certain)).any(0) | strata.has_nan
    mask = present & ~invalid[None]
    largest = lax.stop_gradient(strata.eta.max(0, keepdims=True))
    return replace(
        tile,
        y=tile.y & mask,
        mask=mask,
        offset=jnp.where(mask, strata.eta - largest, 0),
        weight=tile.weight + jnp.where(invalid & (tile.weight != 0), jnp.nan, 0),
    )
