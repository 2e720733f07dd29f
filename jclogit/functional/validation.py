"""Check the number of cases `m` and the draws made with it, wherever their values are concrete."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jclogit.aliases import AnyArray
from jclogit.errors import counted


def read_case_count(m: AnyArray) -> AnyArray:
    """Return `m` as an array. Its dtype is floating only if it is traced, and so unchecked.

    Raises:
        ValueError: If `m` is concrete and is not a whole number.
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(m)):
        return jnp.asarray(m)
    xp = jnp if isinstance(m, jax.Array) else np
    m = xp.asarray(m)
    floating = jnp.issubdtype(m.dtype, jnp.floating)
    if xp is jnp and not floating:
        return m
    with jax.ensure_compile_time_eval():
        if floating and (fractional := ~xp.isfinite(m) | (m != xp.round(m))).any():
            value = xp.where(fractional, m, -xp.inf).max()
            raise ValueError(
                f"m must be a whole number, but has the value {np.asarray(value)!s}. If it is a "
                "sum with rounding error, pass jnp.round(m).astype(int)."
            )
        # An impossible value must stay impossible in 32 bits.
        return xp.clip(m.astype(float), -1, 2**30).astype(np.int32)


def check_draw_size(m: AnyArray, row_count: int, max_cases: int | None) -> None:
    """Refuse an `m` on the host that no draw can have, even if the other arguments are traced."""
    if isinstance(m, jax.Array):
        return
    if np.any(m < 0) or np.any(m > row_count):
        raise ValueError(
            f"m must be from 0 to {row_count}, the length of eta's last axis, but its values "
            f"range from {np.min(m)} to {np.max(m)}."
        )
    if max_cases is not None and np.any(m > max_cases):
        raise ValueError(
            f"m has the value {np.max(m)}, which is above max_cases={max_cases}. Raise max_cases "
            "or omit it."
        )


def check_draws(invalid: Array) -> None:
    """Raise if `invalid`, one flag per stratum, is concrete and has a True."""
    if isinstance(invalid, jax.core.Tracer):
        return
    with jax.ensure_compile_time_eval():
        invalid_count = int(invalid.sum())
    if invalid_count:
        raise ValueError(
            f"No set of m cases exists in {counted(invalid_count, 'stratum', 'strata')}: eta "
            "has NaN, or m is negative, above max_cases, or above the number of rows that are "
            "neither masked nor -inf. Mask NaN with where=, and pass m=0 for a stratum that is "
            "padding."
        )
