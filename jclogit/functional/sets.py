"""Ragged strata, arranged once so that JAX code can use them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jclogit.aliases import AnyArray, Column, Labels, PyTree
from jclogit.checks import whole_number
from jclogit.data.matrix import Matrix
from jclogit.data.rows import PerRow
from jclogit.data.strata import Strata
from jclogit.data.study import read_arrays, warn_of_missing
from jclogit.functional import distribution
from jclogit.functional.batching import working_dtype
from jclogit.functional.validation import check_draws
from jclogit.kernels.sharding import by_shard, shards_along
from jclogit.tiles.gathering import Spans, locate
from jclogit.tiles.layout import buckets

Seed = int | np.random.Generator | Array | None


class Minibatch(NamedTuple):
    """Whole strata, `[strata, n]`. Padding has `mask` false and repeats a real row's number."""

    rows: np.ndarray
    y: np.ndarray
    mask: np.ndarray


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bucket:
    """Strata of similar size, padded to one."""

    rows: AnyArray  # [S, n], like y and mask
    y: AnyArray
    mask: AnyArray
    members: AnyArray  # [S]: their positions among all the strata
    max_cases: int = field(metadata={"static": True})
    in_order: bool = field(metadata={"static": True})  # whether rows and members are 0, 1, 2, ...

    def take(self, values: Array) -> Array:
        """`[..., rows] -> [..., S, n]`."""
        if self.in_order and len(self.rows) % shards_along(values, -1) == 0:
            return values.reshape(*values.shape[:-1], *self.rows.shape)
        return by_shard(_gathered, values.ndim - 1, values, shared=(self.rows,))


def _gathered(values: Array, places: Array) -> Array:
    return values.at[..., places].get(mode="promise_in_bounds")


@jax.tree_util.register_pytree_node_class
class MatchedSets:
    """The cases and strata of a study, as a pytree that can be passed to a jitted function.

    Methods take `eta` in the caller's row order, `[..., rows]`. Per-stratum arrays follow `labels`.

    Args:
        y: 1 or True for a case.
        strata: Each row's matched set, as for `fit`.

    Example:
        >>> sets = MatchedSets([1, 0, 0, 1, 0], ["a", "a", "b", "b", "b"])
        >>> round(float(jnp.exp(-sets.log_likelihood(jnp.zeros(5)))))
        6
    """

    def __init__(self, y: Column, strata: Labels) -> None:
        try:
            study = read_arrays(Matrix.empty(len(np.asarray(y))), y, strata, PerRow())
        except jax.errors.TracerArrayConversionError:
            raise TypeError(
                "MatchedSets arranges the rows by the values of y and strata, so neither can be "
                "traced. Build it outside jit or vmap, and pass it in as an argument. For cases "
                "that are traced, call log_prob(eta, y, where) on arrays of [strata, rows]."
            ) from None
        warn_of_missing(study.tally)
        self._arrange(study.strata)

    @classmethod
    def _of(cls, strata: Strata) -> "MatchedSets":
        sets = object.__new__(cls)
        sets._arrange(strata)
        return sets

    def _arrange(self, strata: Strata) -> None:
        self.n_rows, self.n_strata = len(strata.y), len(strata)
        labels, self._order = _sorted_labels(strata)
        self.labels: AnyArray = labels
        """The strata's labels, sorted; None in a copy that JAX made, by `jit` or `device_put`."""
        position = np.argsort(self._order).astype(np.int32)
        self._buckets: list[Bucket] = []
        # Where each row's result is found among those of the buckets, after a 0 and a 1.
        self._source, filled = strata.y.astype(np.int32), 2
        for _, members in buckets(strata):
            rows, mask = locate(
                spans := Spans.of(strata, members, False), strata.order, int(spans.size.max())
            )
            rows, mask = np.ascontiguousarray(rows.T, np.int32), np.ascontiguousarray(mask.T)
            self._source[rows[mask]] = filled + np.flatnonzero(mask)
            filled += mask.size
            in_order = np.array_equal(rows.ravel(), np.arange(self.n_rows))
            in_order &= np.array_equal(position[members], np.arange(self.n_strata))
            bound = int(strata.cases[members].max())
            self._buckets.append(
                Bucket(rows, strata.y[rows] & mask, mask, position[members], bound, in_order)
            )

    @property
    def max_cases(self) -> int:
        """The most cases in an informative stratum: the bound for `log_prob` on a minibatch."""
        return max((bucket.max_cases for bucket in self._buckets), default=1)

    def log_likelihood(self, eta: ArrayLike, weights: ArrayLike | None = None) -> Array:
        """The sum of `log_prob` over strata, each times its entry of `weights`."""
        return _log_likelihood(self, self._per_row(eta, "eta"), self._per_stratum(weights))

    def log_prob(self, eta: ArrayLike) -> Array:
        """Each stratum's log-likelihood, `[..., n_strata]`: 0 if it has no case or no control."""
        return _log_prob(self, self._per_row(eta, "eta"))

    def inclusion_probabilities(self, eta: ArrayLike) -> Array:
        """Each row's probability of being a case, given its stratum's total."""
        return _inclusion_probabilities(self, self._per_row(eta, "eta"))

    def sample(self, key: Array, eta: ArrayLike) -> Array:
        """New cases with the same total in each stratum, as booleans in the caller's row order.

        A stratum with NaN in `eta`, or with too few rows above `-inf`, raises ValueError. If `eta`
        is traced, every row of that stratum is True instead.
        """
        cases, invalid_by_bucket = _sample(self, key, self._per_row(eta, "eta"))
        for invalid in invalid_by_bucket:
            check_draws(invalid)
        return cases

    def minibatches(self, batch_size: int, seed: Seed = None) -> Iterator[Minibatch]:
        """One shuffled epoch, in which each informative stratum occurs once.

        There is one shape for each bucket of similar sizes, the same in every epoch. Sum
        `log_prob(eta, y, where=mask)` over a batch, and scale by a constant: a mean over the batch
        would overweight the strata of a partly filled one.

        Args:
            batch_size: The most strata in a batch.
            seed: An integer, a NumPy generator or a JAX key. Vary it between epochs.
        """
        return (batch for batch, _ in self._epoch(batch_size, seed))

    def _epoch(
        self, batch_size: int, seed: Seed, chosen: np.ndarray | None = None
    ) -> Iterator[tuple[Minibatch, np.ndarray]]:
        """Minibatches of the strata marked in `chosen`, each with its strata's positions."""
        batch_size = whole_number("batch_size", batch_size, 1)
        if isinstance(seed, jax.Array):
            whole = seed.ndim == 0 and jnp.issubdtype(seed.dtype, jnp.integer)
            seed = int(seed) if whole else np.asarray(jax.random.key_data(seed)).tolist()
        generator = np.random.default_rng(seed)
        jobs = []
        for bucket in jax.tree.map(np.asarray, self._buckets):
            order = generator.permutation(len(bucket.members))
            order = order if chosen is None else order[chosen[bucket.members[order]]]
            size = min(batch_size, len(bucket.members))
            jobs += [
                (bucket, order[first : first + size], size) for first in range(0, len(order), size)
            ]

        def batch(bucket: Bucket, some: np.ndarray, size: int) -> tuple[Minibatch, np.ndarray]:
            filled = np.resize(some, size)
            real = (np.arange(size) < len(some))[:, None]
            arrays = bucket.rows[filled], bucket.y[filled] & real, bucket.mask[filled] & real
            return Minibatch(*arrays), bucket.members[filled]

        return (batch(*jobs[job]) for job in generator.permutation(len(jobs)))

    def _in_order(self, values: np.ndarray) -> np.ndarray:
        """Values for the strata of the study that this was made from, in the order of `labels`."""
        return values[self._order]

    def _per_row(self, values: ArrayLike, name: str) -> Array:
        values = jnp.asarray(values)
        if values.shape[-1:] != (self.n_rows,):
            raise ValueError(
                f"{name} must have one value for each of the {self.n_rows:,} rows along its last "
                f"axis, but has shape {values.shape}."
                + (f" Pass {name}[..., 0]." if values.shape[-2:] == (self.n_rows, 1) else "")
            )
        return values

    def _per_stratum(self, weights: ArrayLike | None) -> Array | None:
        if weights is not None and np.shape(weights) != (self.n_strata,):
            raise ValueError(
                f"weights must have one value for each of the {self.n_strata:,} strata, in the "
                f"order of labels, but has shape {np.shape(weights)}."
            )
        return None if weights is None else jnp.asarray(weights)

    def tree_flatten(self) -> tuple[PyTree, tuple[int, int]]:
        return (self._buckets, self._source), (self.n_rows, self.n_strata)

    @classmethod
    def tree_unflatten(cls, static: tuple[int, int], children: PyTree) -> "MatchedSets":
        sets = object.__new__(cls)
        (sets.n_rows, sets.n_strata), (sets._buckets, sets._source) = static, children
        sets.labels = None
        return sets

    def __repr__(self) -> str:
        return f"<jclogit.MatchedSets: {self.n_rows:,} rows in {self.n_strata:,} strata>"


def _sorted_labels(strata: Strata) -> tuple[np.ndarray, np.ndarray]:
    first = strata.labels[0]
    if len(strata.labels) == 1 and isinstance(first, np.ndarray) and first.dtype != object:
        order = np.argsort(first, kind="stable")
        return first[order], order
    import pandas as pd

    index = pd.Index(first) if len(strata.labels) == 1 else pd.MultiIndex.from_arrays(strata.labels)
    order = np.argsort(pd.factorize(index, sort=True)[0])
    return index.to_numpy()[order], order


def _values(sets: MatchedSets, eta: Array) -> list[Array]:
    return [
        distribution.log_prob(b.take(eta), b.y, b.mask, max_cases=b.max_cases)
        for b in sets._buckets
    ]


@jax.jit
def _log_likelihood(sets: MatchedSets, eta: Array, weights: Array | None) -> Array:
    total = jnp.zeros(eta.shape[:-1], working_dtype(eta))
    for bucket, values in zip(sets._buckets, _values(sets, eta)):
        if weights is not None:
            own = weights
            if not bucket.in_order:
                own = by_shard(_gathered, 0, shared=(weights, bucket.members))
            values = by_shard(_weighted, values.ndim, values, own[(None,) * (values.ndim - 1)])
        total += values.sum(-1)
    return total


def _weighted(values: Array, weight: Array) -> Array:
    weight = weight.astype(values.dtype)
    return weight * jnp.where((weight == 0) & jnp.isinf(values), 0, values)


@jax.jit
def _log_prob(sets: MatchedSets, eta: Array) -> Array:
    def gathered(parts: list[Array], members: list[Array]) -> Array:
        # Each stratum's place among the values, after a 0 for those that are in no bucket.
        informative = jnp.concatenate(members)
        places = jnp.arange(1, len(informative) + 1, dtype=informative.dtype)
        source = jnp.zeros_like(informative, shape=sets.n_strata).at[informative].set(places)
        zero = jnp.zeros_like(parts[0][..., :1])
        return _gathered(jnp.concatenate([zero, *parts], -1), source)

    if not (parts := _values(sets, eta)):
        return jnp.zeros((*eta.shape[:-1], sets.n_strata), working_dtype(eta))
    if sets._buckets[0].in_order:
        return parts[0]
    return by_shard(gathered, eta.ndim - 1, parts, shared=([b.members for b in sets._buckets],))


def _back_to_rows(
    sets: MatchedSets, parts: list[Array], batch: tuple[int, ...], dtype: DTypeLike
) -> Array:
    def gathered(parts: list[Array], source: Array) -> Array:
        own = parts[0].shape[:-2] if parts else batch
        certain = jnp.broadcast_to(jnp.arange(2).astype(dtype), (*own, 2))
        flat = jnp.concatenate([certain, *(part.reshape(*own, -1) for part in parts)], axis=-1)
        return _gathered(flat, source)

    if parts and sets._buckets[0].in_order:
        return parts[0].reshape(*batch, sets.n_rows)
    return by_shard(gathered, len(batch), parts, shared=(sets._source,))


@jax.jit
def _inclusion_probabilities(sets: MatchedSets, eta: Array) -> Array:
    parts = [
        distribution.inclusion_probabilities(
            b.take(eta), b.y.sum(-1), b.mask, max_cases=b.max_cases
        )
        for b in sets._buckets
    ]
    return _back_to_rows(sets, parts, eta.shape[:-1], working_dtype(eta))


@jax.jit
def _sample(sets: MatchedSets, key: Array, eta: Array) -> tuple[Array, list[Array]]:
    """Return the cases, and which strata of each bucket have invalid input."""
    parts = [
        distribution.sample(own, b.take(eta), b.y.sum(-1), b.mask, max_cases=b.max_cases)
        for own, b in zip(jax.random.split(key, len(sets._buckets)), sets._buckets)
    ]
    # These strata all have a control, so only an invalid draw is True on every row.
    return _back_to_rows(sets, parts, eta.shape[:-1], bool), [part.all(-1) for part in parts]
