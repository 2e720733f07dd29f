"""A basis for collinear columns, in which a tiny ridge is not lost in the information's rounding.

Along a combination of columns that is constant within strata, the ridge alone decides the estimate.
As a column of its own, with exact zeros, that combination has the ridge for its whole information.
The same holds for a combination that separates some rows and is constant on the undecided rest.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jclogit.kernels.algebra import dot, inner
from jclogit.kernels.limits import zero_where
from jclogit.tiles.gathering import Sides, centres
from jclogit.tiles.tile import Tile

_ROUNDINGS = 16  # a singular value within this many of zero, beside the largest, is zero


class Basis(NamedTuple):
    """The change `beta = matrix @ theta`. Any is exact, so derivatives treat it as constant."""

    matrix: Array  # [p, p]: usually the identity
    null: Array  # [p] bool: the columns that are constant on the undecided rows of each stratum
    undecided: list[Array]  # [n, S] bool, for each tile


def find_basis(tiles: list[Tile], ridge: Array, undecided: list[Array]) -> Basis:
    """Return the basis that isolates the combinations that are constant on the `undecided` rows."""
    rows = [_compute_differences(tile, mask) for tile, mask in zip(tiles, undecided)]
    return Basis(*_decompose(rows, ridge), undecided=undecided)


def apply_basis(
    tiles: list[Tile], ridge: Array, basis: Basis, uniform: bool
) -> tuple[list[Tile], Array]:
    """Return the tiles and ridge for `theta`. `uniform` says that the ridge is one number."""
    null = basis.null

    def transform(tile: Tile, undecided: Array) -> Tile:
        X = change_basis(tile, basis.matrix).X
        X -= lax.stop_gradient(jnp.where(null[:, None, None], _take_first_row(X, undecided), 0))
        return replace(tile, X=zero_where(null[:, None, None] & (undecided | ~tile.mask)[None], X))

    ridge = dot(basis.matrix.T, dot(ridge, basis.matrix))
    if uniform:  # exact zeros, or its derivative would be their rounding over the tiny ridge
        ridge = jnp.where(null[:, None] == null[None], ridge, 0)
    return list(map(transform, tiles, basis.undecided)), ridge


def change_basis(tile: Tile, basis: Array) -> Tile:
    """Return the tile whose columns are the combinations in the columns of `basis`."""
    X = dot(basis.T, tile.X.reshape(len(basis), -1)).reshape(tile.X.shape)
    if tile.kernel == "roots":  # a combination of centres may be far from all of its values
        sides = Sides(tile.y[None], (tile.mask & ~tile.y)[None])
        X -= lax.stop_gradient(centres(X, sides))[:, None]
    return replace(tile, X=X)


def sum_squares(tiles: list[Tile], like: Array) -> Array:
    """Return each column's weighted sum of squares within strata, `[p]`, as a constant."""
    rows = (_compute_differences(tile, tile.mask) for tile in lax.stop_gradient(tiles))
    return sum(((x**2).sum((1, 2)) for x in rows), jnp.zeros_like(like))


def compute_inverse_root(squares: Array) -> Array:
    """Return `1 / sqrt(squares)`, and 1 where `squares` is not positive."""
    return lax.rsqrt(jnp.where(squares > 0, squares, 1))


def _take_first_row(X: Array, mask: Array) -> Array:
    """Return each stratum's first row under `mask`, `[p, 1, S]`, or zeros if it has none."""
    first = mask & (mask.cumsum(0, dtype=jnp.int32) == 1)
    return jnp.where(first[None], X, 0).sum(1, keepdims=True)


def _compute_differences(tile: Tile, mask: Array) -> Array:
    """Return the weighted rows under `mask` less the first, so a constant combination is zero."""
    weight = jnp.where(mask, abs(tile.weight)[None] ** 0.5, 0)
    return (tile.X - _take_first_row(tile.X, mask)) * weight[None]


def _decompose(rows: list[Array], ridge: Array) -> tuple[Array, Array]:
    """Return a basis `[p, p]`, and which of its columns are zero on `rows`."""
    p, eps = len(ridge), float(jnp.finfo(ridge.dtype).eps)
    gram = sum((inner(x, x) for x in rows), jnp.zeros_like(ridge))

    def unit(matrix: Array) -> Array:
        return compute_inverse_root(jnp.diag(matrix))

    def singular_vectors() -> tuple[Array, Array]:
        # From the rows themselves: in `gram`, half of the digits are already gone.
        flat = jnp.concatenate([jnp.zeros_like(gram), *(x.reshape(p, -1).T for x in rows)])
        _, values, vectors = jnp.linalg.svd(jnp.linalg.qr(flat * unit(gram)[None], mode="r"))
        basis, null = unit(gram)[:, None] * vectors.T, values <= _ROUNDINGS * eps * values[0]
        # The columns that the data see are made orthogonal to the rest, which come last.
        unseen = jnp.linalg.qr(basis[:, ::-1])[0][:, ::-1] * null.astype(basis.dtype)[None]
        return jnp.where(null[None], basis, basis - dot(unseen, dot(unseen.T, basis))), null

    def identity() -> tuple[Array, Array]:
        ones = jnp.ones_like(gram[0])
        return jnp.diag(ones), ones < 0

    scale = unit(gram + ridge)
    least = jnp.linalg.eigvalsh((gram + ridge) * jnp.outer(scale, scale))[0]
    basis, null = lax.cond(least < eps**0.5, singular_vectors, identity)
    # Input that overflows fails the solve, and its basis must not make the derivatives NaN.
    return jnp.nan_to_num(basis), null
