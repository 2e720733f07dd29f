"""The log-likelihood of one tile and its derivatives in the coefficients."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jclogit.kernels import dispatch, roots, sampling, softmax
from jclogit.kernels.algebra import Cumulants, dot, inner
from jclogit.kernels.dispatch import Kernel
from jclogit.likelihood import products
from jclogit.tiles.tile import Tile


def linear_predictor(tile: Tile, beta: Array) -> Array:
    """`[n, S]`, with `-inf` on padding."""
    eta = products.times(tile, beta)
    return jnp.where(tile.mask, eta if tile.offset is None else eta + tile.offset, -jnp.inf)


def cumulants(tile: Tile, beta: Array) -> Cumulants:
    return cumulants_at(tile, linear_predictor(tile, beta))


def cumulants_at(tile: Tile, eta: Array) -> Cumulants:
    return dispatch.cumulants(eta, tile.y, tile.kernel, tile.people)


def value_and_gradient(tile: Tile, beta: Array) -> tuple[Array, Array]:
    if tile.max_cases is not None:
        return _by_recursion(tile, beta, False)[:2]
    return _summed(tile, cumulants(tile, beta))


def derivatives(tile: Tile, beta: Array, with_information: ArrayLike) -> tuple[Array, Array, Array]:
    """Value, gradient and information. The last is skipped at run time, to compile only once."""
    skipped = jnp.zeros((len(beta), len(beta)), beta.dtype)
    if tile.max_cases is not None:
        branches = (partial(_by_recursion, tile, beta, wanted) for wanted in (True, False))
        return lax.cond(with_information, *branches)
    eta = linear_predictor(tile, beta)
    if tile.accelerated and tile.entries is None:
        sums = tile.X, tile.weight, with_information
        if tile.kernel == "one_case" and len(eta) <= softmax.FEW_ROWS:
            return softmax.one_case_in_few_steps(eta, *sums)
        if tile.kernel == "roots" and len(eta) <= roots.FEW_ROWS:
            return roots.many_cases_by_pairs(eta, tile.y, tile.people, *sums)
    at = cumulants_at(tile, eta)
    information = lax.cond(
        with_information, lambda: products.information(tile, at, tile.weight), lambda: skipped
    )
    return *_summed(tile, at), information


def scores(tile: Tile, beta: Array) -> Array:
    """Each stratum's weighted gradient in the dense columns, `[p, S]`."""
    return (tile.X * residuals(tile, beta)[None]).sum(1)


def residuals(tile: Tile, beta: Array) -> Array:
    """Weighted, `[n, S]`."""
    return cumulants(tile, beta).residual * tile.weight[None]


def leverages(tile: Tile, beta: Array, metric: Array) -> Array:
    return products.leverages(tile, cumulants(tile, beta), metric)


def values(tile: Tile, beta: Array) -> Array:
    """Each stratum's unweighted log-likelihood, `[S]`."""
    return cumulants(tile, beta).value


def unfolded_predictor(tile: Tile, beta: Array) -> Array:
    eta = linear_predictor(tile, beta)
    return jnp.pad(eta, ((1, 0), (0, 0))) if tile.kernel == "one_case" else eta


def expected(tile: Tile, beta: Array) -> Array:
    """`E[y]` given each stratum's total, unfolded."""
    if tile.people is not None:
        return jnp.clip(tile.y - cumulants(tile, beta).residual, 0, tile.people)
    eta, total = unfolded_predictor(tile, beta), tile.outcome()[0].sum(0, dtype=beta.dtype)
    if tile.kernel == "roots":
        return dispatch.inclusion_probabilities(eta, total.astype(jnp.int32), Kernel("roots"))
    one = jnp.ones(total.shape, jnp.int32)
    return total[None] * dispatch.inclusion_probabilities(eta, one, Kernel("softmax"))


def drawn(tile: Tile, beta: Array, key: Array) -> Array:
    """Outcomes from the model with each stratum's own total, unfolded."""
    eta, total = unfolded_predictor(tile, beta), tile.outcome()[0].sum(0, dtype=beta.dtype)
    if tile.kernel == "softmax" and tile.y.dtype != bool:
        shares = expected(tile, beta) / jnp.maximum(total, 1)[None]
        return jax.random.multinomial(key, total, shares.T, dtype=beta.dtype).T
    kernel = Kernel(tile.unfolded().kernel)
    return sampling.sample(key, eta, total.astype(jnp.int32), kernel).astype(beta.dtype)


def _summed(tile: Tile, at: Cumulants) -> tuple[Array, Array]:
    return dot(at.value, tile.weight), products.transposed(tile, at.residual * tile.weight[None])


def _by_recursion(tile: Tile, beta: Array, with_information: bool) -> tuple[Array, Array, Array]:
    """Autodiff goes as far as the linear predictor, which for short strata is the smaller space."""
    y, kernel, X = tile.outcome()[0], Kernel("recursion", tile.max_cases), tile.X

    @jax.value_and_grad
    def differentiated(eta: Array) -> Array:
        if tile.kernel == "one_case":
            eta = jnp.concatenate([jnp.where(y[:1], 0, -jnp.inf).astype(eta.dtype), eta])
        return dot(dispatch.log_prob(eta, y, kernel), tile.weight)

    eta, (p, n, _) = linear_predictor(tile, beta), X.shape
    if with_information:
        (value, residual), along = jax.linearize(differentiated, eta)
        rows = jnp.eye(n, dtype=X.dtype)[:, :, None] * tile.mask[None]
        curvature = jax.vmap(lambda direction: along(direction)[1])(rows if n < p else X)
        if n < p:
            curvature = sum(X[:, j, None] * curvature[j][None] for j in range(n))
        information = -inner(X, curvature)
    else:
        (value, residual), information = differentiated(eta), jnp.zeros((p, p), beta.dtype)
    return value, products.transposed(tile, residual), (information + information.T) / 2
