"""A tile as a matrix: its products, whether its columns are dense, sparse or some of each."""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jclogit.kernels import algebra
from jclogit.kernels.algebra import Cumulants, dot, inner
from jclogit.likelihood import sparse
from jclogit.tiles.tile import Tile


def times(tile: Tile, beta: Array) -> Array:
    """`[..., p] -> [..., n, S]`."""
    if tile.entries is None:
        return _dense_times(tile, beta)
    rest = sparse.times(tile.entries, beta, tile.mask.shape)
    return _dense_times(tile, beta[..., tile.entries.dense]) + rest


def times_by_stratum(tile: Tile, beta: Array) -> Array:
    """`[p, S] -> [n, S]`: each stratum has its own coefficients."""
    if tile.entries is None:
        return (tile.X * beta[:, None]).sum(0)
    rest = sparse.times_by_stratum(tile.entries, beta, tile.mask.shape)
    return (tile.X * beta[tile.entries.dense, None]).sum(0) + rest


def transposed(tile: Tile, rows: Array) -> Array:
    """`[..., n, S] -> [..., p]`."""
    flat = rows.reshape(*rows.shape[:-2], tile.mask.size)
    dense = dot(tile.X.reshape(len(tile.X), tile.mask.size), flat.T).T
    if tile.entries is None:
        return dense
    return sparse.transposed(tile.entries, rows).at[..., tile.entries.dense].add(dense)


def information(tile: Tile, at: Cumulants, weight: Array) -> Array:
    """`[p, p]`."""
    if (entries := tile.entries) is None:
        return at.information(tile.X, weight, inner)
    covariance = at.covariance().weighted(weight)
    half = sparse.half_information(entries, covariance)
    if len(tile.X):
        rows = sparse.transposed(entries, covariance.times(tile.X))
        own = at.information(tile.X, weight, inner) / 2
        half = half.at[entries.dense].add(rows.at[:, entries.dense].add(own))
    return half + half.T


def diagonal(tile: Tile, at: Cumulants, weight: Array) -> Array:
    """That of the information, `[p]`. Any entries must be in the order of their columns."""

    def each(a: Array, b: Array) -> Array:
        return jnp.einsum("pns,pns->p", a, b, precision="highest")

    if (entries := tile.entries) is None:
        return at.information(tile.X, weight, each)
    result = sparse.diagonal(entries, at.covariance().weighted(weight))
    if len(tile.X):
        result = result.at[entries.dense].add(at.information(tile.X, weight, each))
    return result


def column_sums(tile: Tile, function: Callable[[Array], Array]) -> Array:
    """Of a function of each value, which must leave zero as it is."""
    entries = tile.entries and replace(tile.entries, value=function(tile.entries.value))
    mapped = replace(tile, X=function(tile.X), entries=entries)
    return transposed(mapped, jnp.ones(tile.mask.shape, tile.X.dtype))


def overlaps(tile: Tile) -> Array:
    """`[p, 2]`: the most that a control lies above a case of its stratum, and below one."""
    if tile.kernel == "one_case":
        return jnp.maximum(jnp.stack([tile.X.max((1, 2)), -tile.X.min((1, 2))], axis=1), 0)
    case, control = tile.y, tile.mask & ~tile.y
    each = [
        (jnp.where(control, X, -jnp.inf).max(1) - jnp.where(case, X, jnp.inf).min(1)).max(1)
        for X in (tile.X, -tile.X)
    ]
    dense = jnp.maximum(jnp.stack(each, axis=1), 0)
    if tile.entries is None:
        return dense
    return sparse.overlaps(tile.entries, case, control).at[tile.entries.dense].set(dense)


def leverages(tile: Tile, at: Cumulants, metric: Array) -> Array:
    """Each stratum's share of the information, `[S]`, given `Likelihood.metric`."""
    if (entries := tile.entries) is None:
        return at.information(times(tile, metric), tile.weight, algebra.traces)
    covariance = at.covariance().weighted(tile.weight)
    # The products of dense columns with sparse ones occur on both sides of the diagonal.
    rows = (2 * metric[entries.dense]).at[:, entries.dense].multiply(0.5)
    dense = (covariance.times(tile.X) * times(tile, rows)).sum((0, 1))
    return dense + sparse.traces(entries, covariance, metric)


def with_columns(tile: Tile, more: Array) -> Tile:
    """The tile with further dense columns, which come last."""
    X = jnp.concatenate([tile.X, more])
    if (entries := tile.entries) is None:
        return replace(tile, X=X)
    p = entries.columns + len(more)
    dense = jnp.append(entries.dense, jnp.arange(entries.columns, p, dtype=entries.dense.dtype))
    return replace(tile, X=X, entries=replace(entries, dense=dense, columns=p))


def _dense_times(tile: Tile, beta: Array) -> Array:
    flat = dot(beta, tile.X.reshape(len(tile.X), tile.mask.size))
    return flat.reshape(*beta.shape[:-1], *tile.mask.shape)
