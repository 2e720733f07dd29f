"""Firth's correction: `log L + log det(information) / 2`, which always has a maximum."""

from dataclasses import dataclass

import jax
import numpy as np
from jax import Array

from jclogit.likelihood import products
from jclogit.likelihood.conditional import Likelihood
from jclogit.likelihood.objective import Objective, Point, Wrapper
from jclogit.likelihood.tile_functions import cumulants_at, linear_predictor
from jclogit.tiles.tile import Tile


@dataclass(frozen=True)
class Firth(Wrapper):
    """Its `information` is the unpenalized one, which is the Hessian up to a term of order 1."""

    inner: Likelihood

    is_concave = False

    @property
    def concave(self) -> Objective:
        return self.inner

    def evaluate(self, theta: np.ndarray, information: bool = True) -> Point:
        likelihood, point = self.inner, self.inner.evaluate(theta)
        try:
            root = np.linalg.cholesky(point.information)
        except np.linalg.LinAlgError:
            return point._replace(value=-np.inf)
        slope = log_determinant_slope(likelihood, theta, root)
        if not (abs(2 * slope) < 1e9 * self.reach).all():  # rounding is all there is
            return point._replace(value=-np.inf)
        return point._replace(
            value=point.value + np.log(np.diag(root)).sum(),
            gradient=point.gradient + slope,
        )


def log_determinant_slope(
    likelihood: Likelihood, theta: np.ndarray, root: np.ndarray
) -> np.ndarray:
    """The gradient of `log det(root)`, where `root @ root.T` is the information plus a constant."""
    # d log det(I) = trace(inverse(I) dI), and inverse(I) = whitening' whitening.
    metric = likelihood.metric(np.linalg.inv(root))
    slope = likelihood.tiles.sum(trace_gradient, likelihood.padded(theta), metric)
    return slope[likelihood.free] / 2


def trace_gradient(tile: Tile, beta: Array, metric: Array) -> Array:
    def trace(eta: Array) -> Array:
        return products.leverages(tile, cumulants_at(tile, eta), metric).sum()

    eta = linear_predictor(tile, beta)
    if tile.entries is not None:
        return products.transposed(tile, jax.grad(trace)(eta))
    whitened = products.times(tile, metric)
    slope = cumulants_at(tile, eta).trace_slope(whitened, whitened)
    return products.transposed(tile, slope * tile.weight[None])
