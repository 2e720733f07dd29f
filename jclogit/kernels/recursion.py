"""The elementary-symmetric-polynomial recursion: the definition that the other kernels must match.

It has no closed-form derivatives. They come from autodiff.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jclogit.kernels.tilt import Tilted, tilt

_WRITTEN_OUT = 6  # rows, up to which a loop costs more than its steps


def log_prob(eta: Array, y: Array, max_cases: int) -> Array:
    """`log P(y | m)` for boolean `y`, where `min(m, n - m)` is at most `max_cases`."""
    m = y.sum(0, dtype=jnp.int32)
    trials = tilt(eta, m)
    return trials.log_bernoulli(y) - log_central(trials, ~jnp.isneginf(eta), m, max_cases)


def log_central(trials: Tilted, present: Array, m: Array, max_cases: int) -> Array:
    """`log P(S = m)`, counting the controls in strata where they are fewer."""
    controls = present.sum(0, dtype=m.dtype) - m
    swap = (controls < m)[None] & present
    p, q = trials.swapped(swap)
    # Vector registers run along the last axis: across strata, unless there are few.
    each = jax.vmap(_count_distribution, (1, 1, None), 1)
    mass = (each if len(m) < 8 else _count_distribution)(p, q, max_cases)
    wanted = jnp.clip(jnp.minimum(m, controls), 0, max_cases)
    chosen = jnp.arange(max_cases + 1, dtype=m.dtype)[:, None] == wanted[None]
    return jnp.log(jnp.where(chosen, mass, 0).sum(0))


def _count_distribution(p: Array, q: Array, max_cases: int) -> Array:
    """`P(S = k)`, `[max_cases + 1, ...]`: for each row, `e[k] <- q e[k] + p e[k - 1]`."""

    (n, *strata), unpadded = p.shape, [(0, 0)] * (p.ndim - 1)

    def add_row(e: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        p, q = row
        return q[None] * e + p[None] * jnp.pad(e[:-1], [(1, 0), *unpadded]), None

    def add_rows(e: Array, rows: tuple[Array, Array]) -> tuple[Array, None]:
        return lax.scan(add_row, e, rows, unroll=len(p) <= _WRITTEN_OUT)

    empty = jnp.zeros_like(p, shape=(max_cases + 1, *strata)).at[0].set(1)
    if n <= 128:
        return add_rows(empty, (p, q))[0]
    # Reverse mode would store all n states. In checkpointed blocks it stores 2 sqrt(n).
    block = math.isqrt(n)
    padding = (0, -n % block), *unpadded
    blocks = (
        jnp.pad(p, padding).reshape(-1, block, *strata),
        jnp.pad(q, padding, constant_values=1).reshape(-1, block, *strata),
    )
    return lax.scan(jax.checkpoint(add_rows), empty, blocks)[0]
