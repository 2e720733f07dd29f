"""Strata whose normalizer is a log-sum-exp: those with one case, and those with event counts."""

from functools import partial, reduce
from operator import add

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jclogit.kernels.algebra import Covariance, Cumulants, Product, dot, inner

FEW_ROWS = 6


def one_case(eta: Array) -> Cumulants:
    """`eta` holds the controls, each less its case, whose own row of zeros is implied."""
    top = lax.stop_gradient(_largest(eta, 0))
    odds, own = jnp.exp(eta - top[None]), jnp.exp(-top)
    total = own + _total(odds)
    share = odds / total[None]
    return Cumulants(
        -top - jnp.log(total),
        -share,
        lambda X, weight, product: _covariance(X, share, own / total, weight, product),
        lambda X, Y: _trace_slope(X, Y, share, own / total),
        lambda: Covariance(share, -share[None], share[None]),
    )


def one_case_in_few_steps(
    eta: Array, X: Array, weight: Array, with_information: ArrayLike
) -> tuple[Array, Array, Array]:
    """The summed value, gradient and information of short strata, for an accelerator.

    This is `_covariance` with the mean written into each row. That repeats arithmetic, which a CPU
    would feel, but lets one launch read `X` for the mean, the gradient and `Z` together.
    """
    top = _largest(eta, 0)
    value = -top - jnp.log(reduce(add, (jnp.exp(x - top) for x in jnp.unstack(eta)), jnp.exp(-top)))

    level = value + jnp.log(weight)
    factor = 1 / ((1 + jnp.exp(value / 2)) * jnp.where(weight > 0, weight, 1))

    def summed(with_information: bool) -> tuple[Array, Array]:
        root = jnp.exp((eta + level[None]) / 2)  # of each row's share times the weight
        scaled = X * root[None]
        gradient = -(scaled * root[None]).sum((1, 2))
        if not with_information:
            return gradient, jnp.zeros((len(X), len(X)), X.dtype)
        means = (X[:, j, None] * root[None] * root[j] * root[j] for j in range(len(eta)))
        Z = scaled - reduce(add, means) * factor
        return gradient, inner(Z, Z)

    branches = (partial(summed, wanted) for wanted in (True, False))
    gradient, information = lax.cond(with_information, *branches)
    return dot(value, weight), gradient, information


def compute_shares(eta: Array) -> tuple[Array, Array, Array]:
    """Return the largest `eta`, the sum of `exp(eta - largest)`, and each row's share of that."""
    top = lax.stop_gradient(_largest(eta, float(jnp.finfo(eta.dtype).min)))
    odds = jnp.exp(eta - top[None])
    total = _total(odds)
    total = jnp.where(total == 0, 1, total)  # a stratum that is all padding
    return top, total, odds / total[None]


def event_counts(eta: Array, y: Array) -> Cumulants:
    """`sum(y * eta) - sum(y) * logsumexp(eta)`: each event chooses one row of its stratum."""
    top, total, share = compute_shares(eta)
    events = _total(y)
    return Cumulants(
        _total(y * jnp.where(y > 0, eta - top[None], 0)) - events * jnp.log(total),
        y - events[None] * share,
        lambda X, weight, product: _covariance(X, share, 0 * total, weight * events, product),
        lambda X, Y: events[None] * _trace_slope(X, Y, share, 0 * total),
        lambda: Covariance(share, -share[None], share[None]).weighted(events),
    )


def _covariance(X: Array, share: Array, rest: Array, weight: Array, product: Product) -> Array:
    """The summed covariance of a draw of x: row j with chance `share[j]`, zero with chance `rest`.

    With `mean = sum(share * x)`, it is `sum(share * x x') - mean mean'`. That equals
    `sum(share * z z')` for `z = x - mean / (1 + sqrt(rest))`: one product, and no cancellation.
    """
    centre = _mean(X, share) / (1 + _root(rest))[None]
    Z = (X - centre[:, None]) * _root(share * weight[None])[None]
    return product(Z, Z)


def _total(x: Array) -> Array:
    """Written out over a few rows, where XLA's reductions double the time of a pass."""
    return x.sum(0) if not 0 < len(x) <= FEW_ROWS else reduce(add, jnp.unstack(x))


def _largest(x: Array, least: float) -> Array:
    if not 0 < len(x) <= FEW_ROWS:
        return x.max(0, initial=least)
    return reduce(jnp.maximum, jnp.unstack(x), jnp.array(least, x.dtype))


def _mean(X: Array, share: Array) -> Array:
    """`[p, S]`."""
    if len(share) > FEW_ROWS:
        return (X * share[None]).sum(1)
    return reduce(add, (X[:, j] * share[j][None] for j in range(len(share))))


def _root(x: Array) -> Array:
    """A square root whose derivative is finite at zero, for the higher derivatives of `solve`."""
    return jnp.sqrt(jnp.maximum(x, jnp.finfo(x.dtype).tiny))


def _trace_slope(X: Array, Y: Array, share: Array, rest: Array) -> Array:
    """`Cov(y_j, (x - E[x])'(w - E[w]))` for that same draw, of rows x of `X` and w of `Y`."""
    a, b = _mean(X, share), _mean(Y, share)
    distance = _total((X - a[:, None]) * (Y - b[:, None]))
    return share * (distance - ((share * distance).sum(0) + rest * (a * b).sum(0))[None])
