"""The likelihoods of the covariates together with an exposure, for a few exposures at once."""

from dataclasses import dataclass, replace

import jax
import numpy as np
from jax import Array, lax

from jclogit.data.matrix import Matrix
from jclogit.likelihood import products, tile_functions
from jclogit.likelihood.conditional import Likelihood
from jclogit.screening.scores import FEW, Adjustment, Held
from jclogit.solvers.step import Precision
from jclogit.tiles.launching import TileFunction
from jclogit.tiles.tile import Tile
from jclogit.tiles.tiles import Tiles

Derivatives = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Models:
    """Up to `FEW` models. In a row of `theta`, the exposure's coefficient comes last."""

    likelihood: Likelihood
    exposures: Tiles
    null: np.ndarray  # theta at the fit of the covariates alone

    @classmethod
    def of(cls, adjustment: Adjustment, exposures: Matrix) -> "Models":
        held = adjustment.likelihood.tiles.beside(exposures, FEW)
        null = np.tile(np.append(adjustment.theta, 0), (held.p, 1))
        return cls(adjustment.likelihood, held, null)

    @property
    def precision(self) -> Precision:
        return Precision.of(self.likelihood.dtype)

    def derivatives(self, theta: np.ndarray) -> Derivatives:
        free = np.append(self.likelihood.free, -1)
        value, gradient, information = self._sum(each_derivatives, self._beta(theta))
        return value, gradient[:, free], information[:, free][:, :, free]

    def along(self, theta: np.ndarray, slopes: np.ndarray, t: np.ndarray) -> Derivatives:
        """Derivatives in `t`, which multiplies the exposure less `slopes` times the covariates."""
        return self._sum(line_derivatives, self._beta(theta), self.likelihood.padded(slopes), t)

    def _beta(self, theta: np.ndarray) -> np.ndarray:
        return np.c_[self.likelihood.padded(theta[:, :-1]), theta[:, -1]]

    def _sum(self, function: TileFunction, *args: np.ndarray) -> Derivatives:
        count = self.exposures.p
        filled = (np.pad(x, [(0, FEW - count), (0, 0)]) for x in args)
        sums = self.likelihood.tiles.sum(function, *filled, beside=[self.exposures.covariates])
        return sums[0][:count], sums[1][:count], sums[2][:count]


def joint_derivatives(tile: Tile, beta: Array, G: Held) -> tuple[Array, Array, Array]:
    return tile_functions.derivatives(products.with_columns(tile, G[0]), beta, True)


def each_derivatives(tile: Tile, beta: Array, G: Held) -> tuple[Array, Array, Array]:
    # One after another: side by side, each would hold its own copies of the covariates.
    return lax.map(lambda own: joint_derivatives(tile, own[0], (own[1][None], None)), (beta, G[0]))


def line_derivatives(
    tile: Tile, beta: Array, slopes: Array, t: Array, held: Held
) -> tuple[Array, Array, Array]:
    G = held[0]
    eta = products.times(tile, beta[:, :-1]) + beta[:, -1, None, None] * G
    eta = eta if tile.offset is None else eta + tile.offset[None]
    adjusted = G - products.times(tile, slopes)
    return jax.vmap(
        lambda g, eta, t: tile_functions.derivatives(
            replace(tile, X=g[None], offset=eta, entries=None), t, True
        )
    )(adjusted, eta, t)
