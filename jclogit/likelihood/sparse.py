"""Products with a tile's sparse columns, at a cost that follows their non-zeros.

The covariance of a stratum's outcomes is a diagonal plus a few outer products. In short strata it
is written out, and weights every pair of the stratum's entries. In long ones the diagonal weights
the pairs within each row, and the outer products become a dense product of the strata's sums.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jclogit.kernels.algebra import Covariance, dot, inner
from jclogit.tiles.entries import CHUNKS, Entries

_TRUSTED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def times(entries: Entries, beta: Array, shape: tuple[int, ...]) -> Array:
    """`[..., p] -> [..., n, S]`."""
    flat = _moved(beta, entries.column, entries.value, entries.place, shape[0] * shape[1])
    return flat.reshape(*beta.shape[:-1], *shape)


def times_by_stratum(entries: Entries, beta: Array, shape: tuple[int, ...]) -> Array:
    """`[p, S] -> [n, S]`."""
    terms = beta[entries.column, entries.place % shape[1]] * entries.value
    return _summed(terms, entries.place, shape[0] * shape[1]).reshape(shape)


def transposed(entries: Entries, rows: Array) -> Array:
    """`[..., n, S] -> [..., p]`."""
    return _moved(_flat(rows), entries.place, entries.value, entries.column, entries.columns)


def half_information(entries: Entries, covariance: Covariance) -> Array:
    """A matrix that with its transpose adds up to the information."""
    p, shape, weights = entries.columns, covariance.diagonal.shape, _weights(entries, covariance)

    def add(total: Array, a: Array, b: Array, cell: Array, product: Array) -> Array:
        return total.at[a * p + b].add(product * _get(weights, cell), **_TRUSTED)

    start = jnp.zeros((p, p), weights.dtype)
    if entries.order == "row":
        start = inner(*_stratum_sums(entries, covariance)) / 2
    return _over_pairs(entries, shape, add, start.ravel()).reshape(p, p)


def traces(entries: Entries, covariance: Covariance, metric: Array) -> Array:
    """The trace of each stratum's information times the symmetric `metric`, `[S]`."""
    p, shape, weights = entries.columns, covariance.diagonal.shape, _weights(entries, covariance)

    def add(total: Array, a: Array, b: Array, cell: Array, product: Array) -> Array:
        return total.at[cell].add(2 * product * _get(metric.ravel(), a * p + b), **_TRUSTED)

    lengths = _over_pairs(entries, shape, add, jnp.zeros(weights.shape, weights.dtype))
    result = (lengths * weights).reshape(-1, shape[1]).sum(0)
    if entries.order == "row":
        left, right = _stratum_sums(entries, covariance)
        result += (dot(metric, left.reshape(p, -1)).reshape(left.shape) * right).sum((0, 2))
    return result


def diagonal(entries: Entries, covariance: Covariance) -> Array:
    """The information's diagonal, from entries in the order of their columns."""
    cell, column, _ = _cells(entries, covariance.diagonal.shape[1])
    left, right = (
        _moved(_flat(x), entries.place, entries.value, cell, len(cell)) for x in covariance[1:]
    )
    own = entries.value**2 * _get(covariance.diagonal.ravel(), entries.place)
    p = entries.columns
    return _summed(own, entries.column, p) + _summed((left * right).sum(0), column, p)


def overlaps(entries: Entries, case: Array, control: Array) -> Array:
    """As `products.overlaps`, from entries in the order of their columns."""
    cell, column, stratum = _cells(entries, case.shape[1])

    def extremes(side: Array) -> Array:
        """The greatest value on that side of each cell's stratum, and minus the least."""
        there = _get(side.ravel(), entries.place) & (entries.value != 0)
        zeros = _summed(there.astype(jnp.int32), cell, len(cell)) < side.sum(0)[stratum]
        start = jnp.where(zeros, 0, -jnp.inf).astype(entries.value.dtype)
        values = jnp.where(there, jnp.stack([entries.value, -entries.value]), -jnp.inf)
        return jnp.stack([start, start]).at[:, cell].max(values, **_TRUSTED)

    gaps = (extremes(control) + extremes(case)[::-1]).T
    return jnp.zeros((entries.columns, 2), gaps.dtype).at[column].max(gaps, **_TRUSTED)


def _cells(entries: Entries, strata: int) -> tuple[Array, Array, Array]:
    """Numbers the runs of one column in one stratum; and gives each run's column and stratum."""
    both = jnp.stack([entries.column, entries.place % strata])
    cell = jnp.cumsum(jnp.diff(both, prepend=both[:, :1]).any(0), dtype=jnp.int32)
    column, stratum = jnp.zeros_like(both).at[:, cell].set(both, **_TRUSTED)
    return cell, column, stratum


def _weights(entries: Entries, covariance: Covariance) -> Array:
    """The covariance that each pair needs, flat: `[n, S]` within rows, or else `[n, n, S]`."""
    return (covariance.diagonal if entries.order == "row" else covariance.written_out()).ravel()


def _stratum_sums(entries: Entries, covariance: Covariance) -> tuple[Array, Array]:
    """Each factor's product with each stratum's columns, `[p, S, r]`."""
    (rank, _, strata), p = covariance.left.shape, entries.columns
    cell = entries.column * strata + entries.place % strata
    left, right = (
        _moved(_flat(x), entries.place, entries.value, cell, p * strata).T.reshape(p, strata, rank)
        for x in covariance[1:]
    )
    return left, right


def _over_pairs(
    entries: Entries, shape: tuple[int, ...], add: Callable[..., Array], total: Array
) -> Array:
    """Fold `add(total, a, b, cell, product)` over the pairs, each once.

    It gets their two columns, their cell of `_weights` and the product of their values, which is
    halved where an entry pairs with itself. The loops' lengths are data, so neither the longest run
    nor the number of pairs is compiled in.
    """
    (n, strata), size = shape, len(entries.lead) // CHUNKS

    def chunk(k: Array, total: Array) -> Array:
        lead, run = (
            lax.dynamic_slice_in_dim(x, k * size, size) for x in (entries.lead, entries.run)
        )
        value, a, place = (_get(x, lead) for x in (entries.value, entries.column, entries.place))
        origin = place - place % strata * n

        def further(step: Array, total: Array) -> Array:
            other = lead + jnp.where(step < run, step, 0)
            product = jnp.where(step < run, value * _get(entries.value, other), 0)
            cell = place if entries.order == "row" else origin + n * _get(entries.place, other)
            b = _get(entries.column, other)
            return add(
                total, a, b, cell, product * jnp.where(step == 0, 0.5, 1).astype(value.dtype)
            )

        return lax.fori_loop(jnp.int32(0), run[0], further, total)

    return lax.fori_loop(jnp.int32(0), jnp.int32(CHUNKS), chunk, total)


def _moved(x: Array, source: Array, value: Array, target: Array, count: int) -> Array:
    """`result[..., target] += x[..., source] * value`, with the leading axes side by side.

    In parts, so that the terms stay in cache, and XLA does not compute `x` anew for each.
    """

    def add(total: Array, part: tuple[Array, ...]) -> tuple[Array, None]:
        source, value, target = part
        return total.at[target].add((_get(columns, source).T * value).T, **_TRUSTED), None

    columns, parts = x.T, 16 if x.ndim == 1 else CHUNKS
    each = tuple(y.reshape(parts, -1) for y in (source, value, target))
    return lax.scan(add, jnp.zeros((count, *columns.shape[1:]), x.dtype), each)[0].T


def _get(x: Array, at: Array) -> Array:
    return x.at[at].get(**_TRUSTED)


def _summed(terms: Array, at: Array, count: int) -> Array:
    return jnp.zeros(count, terms.dtype).at[at].add(terms, **_TRUSTED)


def _flat(rows: Array) -> Array:
    return rows.reshape(*rows.shape[:-2], rows.shape[-2] * rows.shape[-1])
