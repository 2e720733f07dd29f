"""Reduce a stratum with `eta = +inf` to one without, so that no kernel handles that value.

Every `+inf` stands for one number that tends to infinity. With `k` such rows and `m` cases:

- If `k <= m`, those rows are certain cases, and the other rows share `m - k` cases.
- If `k > m`, the finite rows are certain controls, and the `k` rows share the cases as ties.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jclogit.kernels.algebra import sums


class ReducedStrata(NamedTuple):
    """The rows that remain random after the limit is taken."""

    eta: Array  # [n, S]: never +inf, and -inf on rows whose outcome the limit determines
    m: Array  # [S]: the number of cases among the remaining rows
    certain: Array  # [n, S] bool: the rows that are cases in the limit
    has_infinity: Array  # [S] bool
    has_nan: Array  # [S] bool: `eta` keeps the NaN, and the other fields are unspecified


def reduce_infinite_rows(eta: Array, m: Array) -> ReducedStrata:
    """Take the limit at each `+inf` of `eta [n, S]`, given `m [S]` cases."""
    # In the caller's layout, `[S, n]`, XLA can still fold the transpose into a kernel's sums.
    rows = eta.T
    infinite = rows == jnp.inf
    infinite_count, nan_count = sums(
        infinite.astype(m.dtype), jnp.isnan(rows).astype(m.dtype), axis=1
    )
    has_nan = nan_count > 0
    tied = (infinite_count > m) & (infinite_count > 0)
    return ReducedStrata(
        eta=jnp.where(infinite == tied[:, None], zero_where(infinite, rows), -jnp.inf).T,
        m=jnp.where(tied, m, m - infinite_count),
        certain=(infinite & ~tied[:, None]).T,
        has_infinity=infinite_count > 0,
        has_nan=has_nan,
    )


@jax.custom_jvp
def add_certain_slopes(value: Array, certain: Array, eta: Array) -> Array:
    """Return `value [S]` unchanged, with 1 added to its derivative in each `certain` row."""
    return value


@add_certain_slopes.defjvp
def _differentiate_certain_slopes(
    primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    return add_certain_slopes(*primals), tangents[0] + jnp.where(primals[1], tangents[2], 0).sum(0)


@jax.custom_jvp
def zero_where(mask: Array, x: Array) -> Array:
    """Replace the values of `x` under `mask` by 0, and keep their derivatives.

    Unlike `x - stop_gradient(x)`, this is 0 for a value that is infinite or NaN.
    """
    return jnp.where(mask, 0, x)


@zero_where.defjvp
def _differentiate_zero_where(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return zero_where(*primals), tangents[1]
