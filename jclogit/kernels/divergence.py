"""Entropy and divergence, measured from each row's likelier outcome.

`log_esp - sum(E[y] * eta)` is a small difference of large numbers. Each kernel's own shift gives

    log P(y) = sum(base + (y - likely) * slope) - log_total,

whose mean needs only `drift = E[y] - likely`. That vanishes where `slope` is large.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jclogit.kernels import recursion, roots, short
from jclogit.kernels.dispatch import Kernel, clip, feasible, occupied, possible, void
from jclogit.kernels.limits import ReducedStrata
from jclogit.kernels.tilt import tilt


class _Expansion(NamedTuple):
    likely: Array  # [n, S]: 0 or 1
    base: Array  # [n, S]
    slope: Array  # [n, S]: eta plus the shift, and 0 on rows whose outcome is certain
    log_total: Array  # [S]


def entropy(strata: ReducedStrata, kernel: Kernel) -> Array:
    """Return each stratum's entropy, to which certain rows add nothing."""
    own, drift = _expand_with_drift(*feasible(strata.eta, strata.m), kernel)
    value = own.log_total - (own.base + drift * own.slope).sum(0)
    value = jnp.where(possible(strata.eta, strata.m)[0], clip(value, 0, None), -jnp.inf)
    return _propagate_nan(value, strata)


def kl_divergence(strata: ReducedStrata, other: ReducedStrata, kernel: Kernel) -> Array:
    """Return the divergence of `other` from `strata`, which have the same total of cases."""
    finite = possible(strata.eta, strata.m)[0] & _is_support_contained(strata, other)
    own, drift = _expand_with_drift(*feasible(strata.eta, jnp.where(finite, strata.m, 0)), kernel)
    theirs = _expand(*feasible(other.eta, jnp.where(finite, other.m, 0)), kernel)[0]
    # The slope of a row that is certain under `other` is 0, so its `likely` has no effect.
    own_likely = jnp.where(strata.certain, 1, own.likely)
    rows = own.base - theirs.base + drift * (own.slope - theirs.slope)
    rows -= (own_likely - theirs.likely) * theirs.slope
    value = clip(rows.sum(0) + (theirs.log_total - own.log_total), 0, None)
    return _propagate_nan(_propagate_nan(jnp.where(finite, value, jnp.inf), strata), other)


def _is_support_contained(strata: ReducedStrata, other: ReducedStrata) -> Array:
    """Return whether every set of cases that `strata` can draw is possible under `other`."""
    present = ~jnp.isneginf(strata.eta)
    all_cases = strata.m == present.sum(0, dtype=strata.m.dtype)
    can_be_case = strata.certain | (present & (strata.m > 0)[None])
    must_be_case = strata.certain | (present & all_cases[None])
    excluded = jnp.isneginf(other.eta) & ~other.certain
    return ~((can_be_case & excluded) | (other.certain & ~must_be_case)).any(0)


def _propagate_nan(value: Array, strata: ReducedStrata) -> Array:
    """Make the value and the gradient NaN in strata whose `eta` has a NaN."""
    return value + void(jnp.where(jnp.isnan(strata.eta), strata.eta, 0).sum(0), strata.has_nan)


def _expand_with_drift(eta: Array, m: Array, kernel: Kernel) -> tuple[_Expansion, Array]:
    """Without a closed form, `drift` is minus the gradient of the formula at `y = likely`."""
    if kernel.name == "roots":
        own, drift = _expand(eta, m, kernel)
        assert drift is not None
        return own, drift

    def surprise(eta: Array) -> tuple[Array, _Expansion]:
        own = _expand(eta, m, kernel)[0]
        return own.log_total.sum() - own.base.sum(), own

    drift, own = jax.grad(surprise, has_aux=True)(eta)
    return own, drift


def _expand(eta: Array, m: Array, kernel: Kernel) -> tuple[_Expansion, Array | None]:
    base, drift = jnp.zeros_like(eta), None
    if kernel.name == "softmax":
        filled = occupied(eta)
        centred = filled - lax.stop_gradient(filled.max(0, keepdims=True))
        likely, slope = base, jnp.where((m > 0)[None], centred, 0)
        log_total = jnp.where(m > 0, jnp.log(jnp.exp(centred).sum(0)), 0)
    elif kernel.name == "short":
        slope = short.centre(eta, m, kernel.max_cases or 0)[0]
        p, q = map(jnp.unstack, short.weights(slope))
        likely, log_total = slope >= 0, jnp.log(short.total(p, q, m, kernel.max_cases or 0))
    else:
        trials = tilt(eta, m)
        likely, base = trials.likely, jnp.log1p(-trials.chance)
        slope = trials.shifted
        if kernel.name == "recursion":
            present = ~jnp.isneginf(eta)
            log_total = recursion.log_central(trials, present, m, kernel.states(len(eta)))
        else:
            nodes = roots.spectrum(trials, m)
            log_total = jnp.log(nodes.central)
            drift = jnp.where(likely, -trials.chance, trials.chance)
            drift += roots.mean_delta(trials, nodes)
    slope = jnp.where(jnp.isinf(slope), 0, slope)
    return _Expansion(likely.astype(eta.dtype), base, slope, log_total), drift
