"""The log-likelihoods of groups of strata, each with its own slopes on the covariates `Z`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jclogit.aliases import PyTree, sparray
from jclogit.data.arrays import sums_by
from jclogit.likelihood import products
from jclogit.likelihood.conditional import Likelihood
from jclogit.likelihood.marginal import Groups, Sums
from jclogit.likelihood.tile_functions import cumulants_at, linear_predictor
from jclogit.tiles.launching import TileFunction
from jclogit.tiles.tile import Tile
from jclogit.tiles.tiles import Tiles

NODES = 32  # in one pass

Beside = tuple[Array, None]  # Z, as `Tiles.covariates` gives it


@dataclass(frozen=True)
class Grouped(Groups):
    likelihood: Likelihood
    Z: Tiles
    group: np.ndarray  # [strata]
    count: int

    def sums(self, beta: np.ndarray, b: np.ndarray) -> Sums:
        gradient, (value, score, information) = self._pass(group_sums, beta, [], [b])
        return Sums(value, score, information, gradient)

    def bend(
        self, beta: np.ndarray, b: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._pass(group_bends, beta, [], [b, weights])

    def cross(self, beta: np.ndarray, b: np.ndarray, step: np.ndarray) -> np.ndarray:
        return self._pass(group_cross, beta, [], [b, step])[0]

    def values(
        self, beta: np.ndarray, b: np.ndarray, axes: np.ndarray, nodes: np.ndarray
    ) -> np.ndarray:
        result = np.empty((self.count, len(nodes)))
        for some, count in _batches(len(nodes)):
            found = self._pass(node_values, beta, [nodes[some], count], [b, axes])[1]
            result[:, some[:count]] = found[:, :count]
        return result

    def moments(
        self,
        beta: np.ndarray,
        b: np.ndarray,
        axes: np.ndarray,
        nodes: np.ndarray,
        shares: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        gradient, moments = 0 * beta, np.zeros((*b.shape, 1 + nodes.shape[1]))
        for some, count in _batches(len(nodes)):
            found = self._pass(node_moments, beta, [nodes[some], count], [b, axes, shares[:, some]])
            gradient, moments = gradient + found[0], moments + found[1]
        return gradient, moments[..., 0], moments[..., 1:]

    @cached_property
    def _by_group(self) -> sparray:
        return sums_by(self.group, self.count)

    def _pass(
        self, function: TileFunction, beta: np.ndarray, shared: list, own: list[np.ndarray]
    ) -> tuple[np.ndarray, PyTree]:
        """A gradient in beta, and sums by group. The groups are the first axis of those, and of
        the arguments `own`."""
        tiles = self.likelihood.tiles
        beside = [self.Z.covariates, *(tiles.by_stratum(x.T, self.group) for x in own)]
        gradient, each = tiles.sum_and_collect(
            function, self.likelihood.padded(beta), *shared, beside=beside
        )

        def summed(x: np.ndarray) -> np.ndarray:
            return (self._by_group @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])

        return gradient[self.likelihood.free], jax.tree.map(summed, each)


def _batches(total: int) -> Iterator[tuple[np.ndarray, int]]:
    for first in range(0, total, NODES):
        yield np.arange(first, first + NODES) % total, min(NODES, total - first)


# In these, arrays have their axes in the reverse of the groups' order, with the strata last.


def group_sums(tile: Tile, beta: Array, Z: Beside, b: Array) -> tuple[Array, PyTree]:
    at = cumulants_at(tile, _predictor(tile, beta, Z[0], b))
    residual = at.residual * tile.weight[None]
    each = (
        at.value * tile.weight,
        (Z[0] * residual[None]).sum(1),
        at.information(Z[0], tile.weight, _outer),
    )
    return products.transposed(tile, residual), each


def group_bends(tile: Tile, beta: Array, Z: Beside, b: Array, weights: Array) -> PyTree:
    at = cumulants_at(tile, _predictor(tile, beta, Z[0], b))
    slope = at.trace_slope(Z[0], jax.vmap(_moves, (None, 0))(Z[0], weights)) * tile.weight[None]
    return products.transposed(tile, slope), (Z[0] * slope[None]).sum(1)


def group_cross(tile: Tile, beta: Array, Z: Beside, b: Array, step: Array) -> PyTree:
    def residual(eta: Array) -> Array:
        return cumulants_at(tile, eta).residual * tile.weight[None]

    change = jax.jvp(residual, [_predictor(tile, beta, Z[0], b)], [_moves(Z[0], step)])[1]
    return -products.transposed(tile, change), None


def node_values(
    tile: Tile, beta: Array, nodes: Array, count: Array, Z: Beside, b: Array, axes: Array
) -> PyTree:
    eta, along = _predictor(tile, beta, Z[0], b), jax.vmap(_moves, (None, 0))(Z[0], axes)

    def one(k: Array, values: Array) -> Array:
        at = cumulants_at(tile, eta + _moves(along, nodes[k][:, None]))
        return values.at[k].set(at.value * tile.weight)

    return 0 * beta, lax.fori_loop(0, count, one, jnp.zeros((len(nodes), len(tile.weight))))


def node_moments(
    tile: Tile,
    beta: Array,
    nodes: Array,
    count: Array,
    Z: Beside,
    b: Array,
    axes: Array,
    shares: Array,
) -> PyTree:
    eta, along = _predictor(tile, beta, Z[0], b), jax.vmap(_moves, (None, 0))(Z[0], axes)
    factors = jnp.pad(nodes, ((0, 0), (1, 0)), constant_values=1)

    def one(k: Array, sums: Array) -> Array:
        at = cumulants_at(tile, eta + _moves(along, nodes[k][:, None]))
        return sums + factors[k][:, None, None] * (at.residual * shares[k] * tile.weight)[None]

    sums = lax.fori_loop(0, count, one, jnp.zeros((factors.shape[1], *eta.shape)))
    return products.transposed(tile, sums[0]), _outer(sums, Z[0])


def _predictor(tile: Tile, beta: Array, Z: Array, b: Array) -> Array:
    return linear_predictor(tile, beta) + _moves(Z, b)


def _moves(Z: Array, b: Array) -> Array:
    """`[q, n, S] x [q, S] -> [n, S]`."""
    return reduce(add, (Z[j] * b[j][None] for j in range(len(Z))))


def _outer(a: Array, b: Array) -> Array:
    """`[q, n, S] x [r, n, S] -> [q, r, S]`."""
    return (a[:, None] * b[None]).sum(2)
