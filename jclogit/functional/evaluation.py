"""The compiled functions behind `distribution`: limits at `+inf`, invalid input, then a kernel."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jclogit.functional.batching import over_strata
from jclogit.kernels import dispatch, divergence, sampling
from jclogit.kernels.dispatch import Kernel
from jclogit.kernels.limits import ReducedStrata, add_certain_slopes, reduce_infinite_rows
from jclogit.kernels.sharding import looping_by_shard


class Draw(NamedTuple):
    """A set of cases for each stratum."""

    cases: Array  # [..., n] bool: True on every row of an invalid stratum, padding included
    invalid: Array  # [...] bool: the arguments define no distribution


def compute_log_esp(eta: Array, m: Array, kernel: Kernel) -> Array:
    strata = reduce_infinite_rows(eta, m)
    value = dispatch.log_esp(strata.eta, strata.m, kernel)
    value = add_certain_slopes(value, strata.certain, eta)
    diverges = strata.has_infinity & (m > 0) & (value > -jnp.inf)
    return dispatch.void(value + jnp.where(diverges, jnp.inf, 0), strata.has_nan)


def compute_inclusion_probabilities(eta: Array, m: Array, kernel: Kernel) -> Array:
    strata = reduce_infinite_rows(eta, m)
    probabilities = dispatch.inclusion_probabilities(strata.eta, strata.m, kernel)
    certain = strata.certain & dispatch.possible(strata.eta, strata.m)[0][None]
    return dispatch.void(jnp.where(certain, 1, probabilities), strata.has_nan)


def compute_entropy(eta: Array, m: Array, kernel: Kernel) -> Array:
    return divergence.entropy(reduce_infinite_rows(eta, m), kernel)


def compute_kl_divergence(eta: Array, other: Array, m: Array, kernel: Kernel) -> Array:
    strata = reduce_infinite_rows(eta, m)
    return divergence.kl_divergence(strata, reduce_infinite_rows(other, m), kernel)


@partial(jax.jit, static_argnums=(0, 4, 5))
def evaluate_given_count(
    function: Callable[..., Array],
    eta: Array,
    m: Array,
    where: Array | None,
    kernel: Kernel,
    max_cases: int | None,
    other: Array | None = None,
) -> Array:
    """Apply one of the `compute_` functions to the caller's arrays."""

    def evaluate(m: Array, **log_odds: Array) -> Array:
        m, invalid = _convert_count(m, max_cases)
        return dispatch.void(function(**log_odds, m=m, kernel=kernel), invalid)

    return over_strata(evaluate, eta=eta, other=other, m=m, where=where)


@partial(jax.jit, static_argnums=(3, 4))
def evaluate_log_prob(
    eta: Array, y: Array, where: Array | None, kernel: Kernel, max_cases: int | None
) -> Array:
    def evaluate(eta: Array, y: Array) -> Array:
        cases = y.astype(bool)
        m, invalid = _convert_count(cases.sum(0, dtype=jnp.int32), max_cases)
        strata = reduce_infinite_rows(eta, m)
        value = dispatch.log_prob(strata.eta, cases & ~strata.certain, kernel)
        value = jnp.where((strata.certain & ~cases).any(0), -jnp.inf, value)
        if jnp.issubdtype(y.dtype, jnp.floating):
            # At a fixed m, `y @ eta - log_esp` is linear in y. This term is 0 with that slope.
            slope = jnp.where(jnp.isneginf(strata.eta), 0, strata.eta)
            value += ((y - lax.stop_gradient(y)).astype(eta.dtype) * slope).sum(0)
        if y.dtype != bool:
            invalid |= (cases.astype(y.dtype) != y).any(0)
        return dispatch.void(value, invalid | strata.has_nan)

    return over_strata(evaluate, eta=eta, y=y, where=where)


@partial(jax.jit, static_argnums=3)
def find_mode(eta: Array, m: Array, where: Array | None, bound: int | None) -> Draw:
    def choose(strata: ReducedStrata) -> Array:  # XLA would gather a sharded batch to rank it
        return looping_by_shard(partial(dispatch.mode, max_cases=bound))(strata.eta, strata.m)

    return over_strata(partial(_choose_cases, choose, None), eta=eta, m=m, where=where)


@partial(jax.jit, static_argnums=(4, 5))
def draw_sample(
    key: Array, eta: Array, m: Array, where: Array | None, kernel: Kernel, max_cases: int | None
) -> Draw:
    def draw(key: Array, eta: Array, m: Array) -> Draw:
        def choose(strata: ReducedStrata) -> Array:
            return sampling.sample(key, strata.eta, strata.m, kernel)

        return _choose_cases(choose, max_cases, eta, m)

    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    if key.ndim:
        raise ValueError(
            f"sample takes one key, not an array of shape {key.shape}. For many draws, broadcast "
            "eta or use vmap."
        )
    return over_strata(draw, key=key, eta=eta, m=m, where=where)


@partial(jax.jit, static_argnums=1)
def convert_to_float(draw: Draw, dtype: jnp.dtype, probabilities: Array | None = None) -> Array:
    """Return 0.0 and 1.0, or NaN if invalid, with the derivatives of any `probabilities`."""
    cases = jnp.where(draw.invalid[..., None], jnp.nan, draw.cases.astype(dtype))
    if probabilities is None:
        return cases
    return cases + (probabilities - lax.stop_gradient(probabilities))


def _choose_cases(
    choose: Callable[[ReducedStrata], Array], max_cases: int | None, eta: Array, m: Array
) -> Draw:
    m, invalid = _convert_count(m, max_cases)
    strata = reduce_infinite_rows(lax.stop_gradient(eta), m)
    invalid |= strata.has_nan | ~dispatch.possible(strata.eta, strata.m)[0]
    cases = choose(strata._replace(m=jnp.where(invalid, 0, strata.m)))
    return Draw(cases=cases | strata.certain | invalid[None], invalid=invalid)


def _convert_count(m: Array, max_cases: int | None) -> tuple[Array, Array]:
    """Return `m` as int32, and whether it is not a whole number or is above `max_cases`."""
    count = m.astype(jnp.int32)
    invalid = jnp.zeros_like(count, bool)
    count = jnp.where(count.astype(m.dtype) == m, count, -1)  # beyond 32 bits is impossible
    if jnp.issubdtype(m.dtype, jnp.floating):
        invalid = ~jnp.isfinite(m) | (m != jnp.round(m))
    if max_cases is not None:
        invalid |= count > max_cases
    return count, invalid
