"""The loss for very many columns: values and gradients alone, at several points in each pass."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jclogit.data.study import Study
from jclogit.kernels.algebra import dot
from jclogit.kernels.softmax import event_counts
from jclogit.likelihood import products, tile_functions
from jclogit.tiles.hardware import Computation
from jclogit.tiles.tile import Tile
from jclogit.tiles.tiles import Tiles

BATCH = 16  # points per pass: enough for a product to outweigh reading the matrix
_LONG_PASS = 2**18  # rows, from which a smaller batch pays for its compilation


@dataclass(frozen=True)
class MeanLoss:
    """Minus the weighted mean log-likelihood of the strata."""

    tiles: Tiles
    columns: np.ndarray | slice  # those of the tiles that the coefficients belong to
    scale: np.ndarray  # the coefficients are those of the columns divided by this
    factors: np.ndarray  # [2, strata]: of the strata's weights, in the loss and in the score

    @classmethod
    def of(cls, study: Study, computation: Computation) -> "MeanLoss":
        """Scaled by each column's standard deviation within strata, and scored on all of them."""
        strata, weight = study.strata, study.strata.weight()
        tiles = Tiles.pack(study.X, strata, computation, sparse="unpaired", room=BATCH)
        squares = tiles.sum(squared_deviations)[: tiles.p]
        scale = np.sqrt(np.maximum(squares, 0) / (weight @ strata.people))
        factors = np.broadcast_to([[1 / weight.sum()], [1]], (2, len(strata)))
        return cls(tiles.trimmed(), slice(tiles.p), scale, factors)

    @property
    def curvature(self) -> float:
        """Roughly that of each scaled column."""
        strata = self.tiles.strata
        return (
            self.factors[0] * strata.weight() @ (strata.cases * (1 - strata.cases / strata.people))
        )

    def without(self, fold: np.ndarray) -> "MeanLoss":
        """Scored on the strata that it leaves out."""
        return replace(self, factors=np.stack([~fold / (self.tiles.strata.weight() @ ~fold), fold]))

    def on(self, columns: np.ndarray) -> "MeanLoss":
        tiles, numbers = self.tiles.select(columns)
        return replace(self, tiles=tiles, columns=numbers, scale=self.scale[columns])

    def evaluate(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For up to `BATCH` rows of coefficients: the loss, its gradient, and the score, which is
        a weighted sum of log-likelihoods."""
        count, tiles = len(theta), self.tiles
        few = count <= BATCH // 4 and tiles.rows > _LONG_PASS
        beta = np.zeros((BATCH // 4 if few else BATCH, tiles.columns))
        beta[:count, self.columns] = theta / self.scale
        values, gradient = tiles.sum(batch_sums, beta, beside=[tiles.by_stratum(self.factors)])
        return -values[:count, 0], -gradient[:count, self.columns] / self.scale, values[:count, 1]


def batch_sums(tile: Tile, betas: Array, factors: Array) -> tuple[Array, Array]:
    def one(eta: Array) -> tuple[Array, Array]:
        return tile_functions.cumulants_at(tile, eta)[:2]

    values, residuals = jax.vmap(one)(tile_functions.linear_predictor(tile, betas))
    weights = factors * tile.weight[None]
    return dot(values, weights.T), products.transposed(tile, residuals * weights[0])


def squared_deviations(tile: Tile) -> Array:
    """From each stratum's mean: the information of an event for each person, all equally likely."""
    tile = tile.unfolded()
    people = (tile.mask if tile.people is None else tile.people).astype(tile.weight.dtype)
    return products.diagonal(tile, event_counts(jnp.log(people), people), tile.weight)
