"""A basis for a large matrix ridge, in which the information is not lost in the ridge's rounding.

Along the null space of a difference penalty the data alone decide the estimate. Symmetric Gaussian
elimination of the large pivots makes each such direction a column of its own, whose entries of the
ridge are exact zeros.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jclogit.functional.conditioning import change_basis, compute_inverse_root, sum_squares
from jclogit.kernels.algebra import dot
from jclogit.kernels.limits import zero_where
from jclogit.kernels.sharding import looping_by_shard
from jclogit.tiles.tile import Tile

_PIVOT_RATIO = 10  # a pivot is eliminated if it exceeds its column's sum of squares this many times
_ROUNDING_ERRORS = 2  # `t @ R @ t` is known to within this many times `eps * |t| @ |R| @ |t|`
_RANK_GAP = 16  # a pivot between 1 and this many rounding errors leaves the rank undecided


class _Elimination(NamedTuple):
    ridge: Array  # [p, p]: `basis.T @ R @ basis`
    basis: Array  # [p, p]
    pivots: Array  # [p] bool: the columns already eliminated


def decouple_ridge(tiles: list[Tile], ridge: Array) -> tuple[list[Tile], Array, Array]:
    """Return the tiles and ridge for `theta`, and `basis`, where `beta = basis @ theta`.

    The ridge is NaN if rounding decides its rank, or if the data do not identify its null space.
    """
    eps = float(jnp.finfo(ridge.dtype).eps)
    squares = sum_squares(tiles, ridge[0])
    reduced, basis, error = _eliminate_pivots(lax.stop_gradient(ridge), squares)
    tiles = [change_basis(tile, basis) for tile in tiles]

    diagonal = abs(jnp.diag(reduced))
    scale = dot(squares, basis**2)
    undecided = (diagonal > 0) & (diagonal < _RANK_GAP * error) & (error > 0.01 * scale)
    unidentified = (diagonal == 0) & (sum_squares(tiles, ridge[0]) < eps * scale)

    # Where rounding rivals the information, it would swamp the derivative in the ridge's scale
    # too. There the derivative keeps the null space unpenalized, as that of `pinv` keeps the rank.
    null = (diagonal == 0) & (error > eps**0.5 * scale)
    change = zero_where(jnp.ones_like(reduced, bool), dot(basis.T, dot(ridge, basis)))
    reduced += jnp.where(null[:, None] & null[None], 0, change)
    return tiles, jnp.where((undecided | unidentified).any(), jnp.nan, reduced), basis


@looping_by_shard
def _eliminate_pivots(ridge: Array, squares: Array) -> tuple[Array, Array, Array]:
    """Return the reduced ridge, its basis, and the rounding error of each diagonal entry."""
    eps = float(jnp.finfo(ridge.dtype).eps)
    root = jnp.sqrt(abs(jnp.diag(ridge)))
    # `|t| @ |R| @ |t| <= t**2 @ row_sums` for any t, whatever the columns' units.
    row_sums = root * dot(abs(ridge), compute_inverse_root(root**2))

    def bound_error(basis: Array) -> Array:
        return _ROUNDING_ERRORS * eps * dot(row_sums, basis**2)

    def rank_candidates(state: _Elimination) -> Array:
        diagonal = jnp.diag(state.ridge)
        least = jnp.maximum(bound_error(state.basis), _PIVOT_RATIO * squares)
        return jnp.where(~state.pivots & (diagonal > least), diagonal / squares, 0)

    def eliminate(state: _Elimination) -> _Elimination:
        index = rank_candidates(state).argmax()
        chosen = jnp.arange(len(ridge), dtype=index.dtype) == index
        row = state.ridge[index]
        multipliers = jnp.where(chosen, 0, row / row[index])
        reduced = state.ridge - jnp.outer(jnp.where(chosen, 0, row), multipliers)
        return _Elimination(
            ridge=jnp.where(chosen[:, None] == chosen[None], reduced, 0),
            basis=state.basis - jnp.outer(state.basis[:, index], multipliers),
            pivots=state.pivots | chosen,
        )

    start = _Elimination(ridge, jnp.diag(jnp.ones_like(squares)), jnp.zeros_like(squares, bool))
    reduced, basis, _ = lax.while_loop(lambda x: rank_candidates(x).max() > 0, eliminate, start)
    error = bound_error(basis)
    negligible = abs(reduced) <= jnp.outer(jnp.sqrt(error), jnp.sqrt(error))
    return jnp.where(negligible, 0, reduced), jnp.nan_to_num(basis), error
