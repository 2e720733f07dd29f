"""What every kernel returns, and the array operations that they share."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

Product = Callable[[Array, Array], Array]


class Covariance(NamedTuple):
    """Of each stratum's outcomes: `diag(diagonal) + sum(outer(left, right))`."""

    diagonal: Array  # [n, S]
    left: Array  # [r, n, S]
    right: Array

    def weighted(self, weight: Array) -> "Covariance":
        return Covariance(self.diagonal * weight[None], self.left * weight[None, None], self.right)

    def times(self, X: Array) -> Array:
        """`[p, n, S] -> [p, n, S]`."""
        along = _contract("rns,pns->rps", self.right, X)
        return self.diagonal[None] * X + _contract("rns,rps->pns", self.left, along)

    def written_out(self) -> Array:
        """`[n, n, S]`."""
        identity = jnp.eye(len(self.diagonal), dtype=self.diagonal.dtype)[..., None]
        return identity * self.diagonal[None] + _contract("ris,rjs->ijs", self.left, self.right)


class Cumulants(NamedTuple):
    """The log-likelihood of a batch of strata, with its derivatives in `eta`."""

    value: Array  # [S]
    residual: Array  # [n, S]: y - E[y], the gradient
    # (X [p, n, S], weight [S], product): the weighted covariance of X'y. With `inner` as the
    # product it is the [p, p] information; with `traces`, the trace of each stratum's share.
    information: Callable[[Array, Array, Product], Array]
    # (X, Y) -> [n, S]: the derivative in `eta` of the trace of Cov(X'y, Y'y), a third cumulant.
    trace_slope: Callable[[Array, Array], Array]
    covariance: Callable[[], Covariance]  # for sparse columns, which `information` would fill in


def dot(a: Array, b: Array) -> Array:
    """A matrix product in the operands' own precision, which GPUs and TPUs lower by default."""
    return jnp.matmul(a, b, precision=_precision(a, b))


def _contract(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, precision=_precision(a, b))


def _precision(a: Array, b: Array) -> lax.Precision:
    # Nothing lowers float64, and asking for more there turns off the CPU's fast kernels.
    double = jnp.finfo(jnp.result_type(a, b)).bits == 64
    return lax.Precision.DEFAULT if double else lax.Precision.HIGHEST


def inner(a: Array, b: Array) -> Array:
    """`[p, ...] x [q, ...] -> [p, q]`, summed over all the other axes."""
    return dot(a.reshape(len(a), -1), b.reshape(len(b), -1).T)


def traces(a: Array, b: Array) -> Array:
    """`[p, n, S] x [p, n, S] -> [S]`."""
    return sum_leading((a * b).reshape(-1, a.shape[-1]))


def sum_leading(x: Array) -> Array:
    """`x.sum(0)`, as a product: on the CPU, that is several times as fast across columns."""
    return dot(jnp.ones(len(x), x.dtype), x.reshape(len(x), -1)).reshape(x.shape[1:])


def sums(*arrays: Array, axis: int = 0) -> tuple[Array, ...]:
    """Several sums along one axis, in a single loop that fuses with the arithmetic that feeds it.

    On the CPU, XLA hands a plain `sum` to a library and stores its operand first, which on
    `[K, n, S]` arrays is up to thirty times slower.
    """
    zeros = tuple(jnp.zeros((), x.dtype) for x in arrays)
    return lax.reduce(arrays, zeros, lambda a, b: tuple(x + y for x, y in zip(a, b)), (axis,))
