"""Mark a failed solve by NaN, without spreading NaN to the derivatives of a batch that masks it."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jclogit.kernels.limits import zero_where


def mark_failure(beta: Array, failed: Array, inputs: list[Array]) -> Array:
    """Return `beta`, or NaN if `failed`.

    The derivatives of that NaN in `inputs` are NaN too, of any order. The exception is a cotangent
    that is zero, as from a mask, or NaN, as from `(beta - truth) ** 2` before a mask. It gives 0.
    """
    total = sum(x.sum() for x in inputs)
    # The probe is 1, and all its derivatives in every input are 1.
    probe = jnp.exp(zero_where(jnp.ones_like(failed), jnp.asarray(total)))
    probe = jnp.where(failed, jnp.broadcast_to(probe, beta.shape), 0)
    return jnp.where(failed, _replace_by_nan(probe), beta)


@jax.custom_jvp
def _replace_by_nan(x: Array) -> Array:
    return x * jnp.nan


@_replace_by_nan.defjvp
def _differentiate_nan(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    def multiply_by_nan(_: object, x: Array) -> Array:
        return jnp.where(abs(x) > 0, jnp.nan, jnp.zeros_like(x))

    # `custom_linear_solve` accepts a map with its own transpose, so reverse mode selects as well.
    tangent = lax.custom_linear_solve(lambda x: x, tangents[0], multiply_by_nan, symmetric=True)
    return _replace_by_nan(primals[0]), tangent
