"""Score tests of many exposures against one null model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jclogit.data.matrix import Matrix, noise_level
from jclogit.estimation.covariance import invert
from jclogit.estimation.fitted import FittedData
from jclogit.likelihood import products, tile_functions
from jclogit.likelihood.conditional import Likelihood
from jclogit.solvers.step import Precision
from jclogit.tiles.entries import Entries, Split
from jclogit.tiles.layout import power_of_two
from jclogit.tiles.tile import Tile
from jclogit.tiles.tiles import Tiles

_BLOCK = 256
FEW = 8  # exposures per batch of tails or refits

Held = tuple[Array, Entries | None]  # a tile's exposures


class Scores(NamedTuple):
    """One entry for each exposure."""

    score: np.ndarray
    variance: np.ndarray  # given the covariates
    raw_variance: np.ndarray
    slopes: np.ndarray  # [exposures, free]: of the exposure's regression on the covariates
    # The most that a case and a control differ:
    reach: np.ndarray  # NaN or infinite if a value is; 0 if constant within strata
    side: np.ndarray  # +1 or -1 if it alone separates cases from controls, else 0
    units: np.ndarray  # whether its differences are whole numbers, and mostly 1

    @property
    def z(self) -> np.ndarray:
        return self.score / np.sqrt(self.variance)

    def some(self, chosen: np.ndarray | slice) -> "Scores":
        return Scores(*(x[chosen] for x in self))


@dataclass(frozen=True)
class Adjustment:
    """The fit of the covariates, in tiles small enough to hold a block of exposures too."""

    likelihood: Likelihood
    theta: np.ndarray
    inverse: np.ndarray  # of the information
    block: int  # exposures per pass of score tests
    sparse: bool = False  # whether those stay sparse

    @classmethod
    def of(cls, data: FittedData, X: Matrix) -> "Adjustment":
        """With room for `FEW` exposures."""
        theta = data.solution.theta
        inverse = invert(data.likelihood.evaluate(theta).information)
        return cls(_repacked(data.likelihood, X, FEW), theta, inverse, FEW)

    def widened(self, X: Matrix, exposures: Matrix) -> "Adjustment":
        """For the score tests of all these exposures, in as few passes as serve."""
        tiles, count = self.likelihood.tiles, len(exposures.names)
        if not tiles.sparse and Split.of(exposures, tiles.computation):
            room = FEW + 5 * int(exposures.nonzeros.sum()) // len(exposures)
            return replace(
                self,
                likelihood=_repacked(self.likelihood, X, room, False),
                block=count,
                sparse=True,
            )
        if (block := min(power_of_two(count), _BLOCK)) <= FEW:
            return self
        return replace(self, likelihood=_repacked(self.likelihood, X, block), block=block)

    @property
    def beta(self) -> np.ndarray:
        return self.likelihood.padded(self.theta)

    @property
    def least_share(self) -> float:
        """The share of its variance that a column must keep, given others, not to be aliased."""
        return max(1e-10, 100 * Precision.of(self.likelihood.dtype).eps)

    def scores(
        self, exposures: Matrix, advance: Callable[[int], object] = lambda _: None
    ) -> Scores:
        parts = []
        for some in batches(np.arange(len(exposures.names)), self.block):
            parts.append(self._block_scores(exposures.select(slice(some[0], some[-1] + 1))))
            advance(len(some))
        return Scores(*map(np.concatenate, zip(*parts)))

    def _block_scores(self, exposures: Matrix) -> Scores:
        tiles, free = self.likelihood.tiles, self.likelihood.free
        own = tiles.beside(exposures, self.block, stored=False, sparse=self.sparse)
        sums, overlaps = tiles.sum_and_max(score_sums, self.beta, beside=[own.covariates])
        (score, raw, fractions, lean), cross = sums[0][:, : own.p], sums[1][: own.p, free]
        with np.errstate(invalid="ignore"):
            slopes = cross @ self.inverse
            variance = raw - np.sum(slopes * cross, axis=1)
        overlaps, reach = overlaps[: own.p], reach_of(own, exposures)
        reach = np.where(np.isfinite(reach) & (reach > 0), overlaps.max(1), reach)
        units = (fractions == 0) & (lean >= 0)
        return Scores(score, variance, raw, slopes, reach, (overlaps == 0) @ [1, -1], units)


def _repacked(likelihood: Likelihood, X: Matrix, room: int, folded: bool = True) -> Likelihood:
    old = likelihood.tiles
    options = {"transform": old.transform, "room": room, "folded": folded}
    return replace(likelihood, tiles=Tiles.pack(X, old.strata, old.computation, **options))  # type: ignore[arg-type]


def batches(chosen: np.ndarray, size: int = FEW) -> list[np.ndarray]:
    return [chosen[first : first + size] for first in range(0, len(chosen), size)]


def reach_of(tiles: Tiles, exposures: Matrix) -> np.ndarray:
    """Each exposure's reach, or 0 if it varies within strata by rounding alone."""
    reach, magnitude = tiles.extent
    noise = noise_level(exposures.eps) * magnitude
    return np.where(np.isfinite(reach) & (reach <= noise), 0, reach)


def score_sums(tile: Tile, beta: Array, held: Held) -> tuple[tuple[Array, Array], Array]:
    """For each exposure: its score, its own information, and two sums that show whether it moves
    in whole units; its information with each covariate; and its overlaps."""
    at = tile_functions.cumulants(tile, beta)
    G = replace(tile, X=held[0].astype(beta.dtype), entries=held[1])
    if tile.entries is None:
        rows = jnp.concatenate([at.residual[None], at.covariance().times(tile.X)])
        both = products.transposed(G, rows)
        score, cross = both[0], both[1:].T
    else:
        score = products.transposed(G, at.residual)
        cross = products.transposed(tile, at.covariance().times(G.X))
    fractions = products.column_sums(G, lambda x: abs(x - jnp.round(x)))
    lean = products.column_sums(G, lambda x: jnp.where(abs(x) == 1, 1, -(x**2)))
    raw = products.diagonal(G, at, tile.weight)
    return (jnp.stack([score, raw, fractions, lean]), cross), products.overlaps(G)
