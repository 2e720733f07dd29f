"""The one dispatcher: the normalizer and the log-probability, by any of the kernels."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jclogit.kernels import recursion, roots, short, softmax
from jclogit.kernels.algebra import Cumulants, sums
from jclogit.kernels.tilt import Tilted, tilt

# "one_case" is the softmax of controls less their case, whose own row of zeros is left out.
ClosedForm = Literal["one_case", "softmax", "roots"]


class Kernel(NamedTuple):
    """A static choice of kernel. `"softmax"` needs `m <= 1`, and `"short"` a bound on it."""

    name: ClosedForm | Literal["short", "recursion"]
    max_cases: int | None = None  # a bound on m, which shortens the recursion

    def states(self, n: int) -> int:
        return n // 2 if self.max_cases is None else min(n // 2, self.max_cases)


_Form = Callable[[Array, Array, Kernel], tuple[Array, Array]]  # a value, and its gradient in eta


def cumulants(eta: Array, y: Array, name: ClosedForm, people: Array | None = None) -> Cumulants:
    if name == "one_case":
        return softmax.one_case(eta)
    if name == "softmax":
        return softmax.event_counts(eta, y.astype(eta.dtype))
    return roots.many_cases(eta, y, people)


def log_esp(eta: Array, m: Array, kernel: Kernel) -> Array:
    exists, m = possible(eta, m)
    if kernel.name == "recursion":
        trials = tilt(eta, m)
        central = recursion.log_central(trials, ~jnp.isneginf(eta), m, kernel.states(len(eta)))
        value = _untilt(eta, m, trials) + central
    elif kernel.name == "softmax":
        top, total, _ = softmax.compute_shares(eta)
        value = jnp.where(m > 0, top + jnp.log(total), 0)
    else:
        value = _in_closed_form(_value_and_gradient, kernel, eta, m)
    return jnp.where(exists, value, -jnp.inf)


def inclusion_probabilities(eta: Array, m: Array, kernel: Kernel) -> Array:
    _, m = possible(eta, m)
    if kernel.name == "recursion":
        chance = jax.grad(lambda eta: log_esp(eta, m, kernel).sum())(eta)
    elif kernel.name == "softmax":
        chance = softmax.compute_shares(eta)[2] * (m > 0).astype(eta.dtype)[None]
    else:
        chance = _value_and_gradient(eta, m, kernel)[1]
    return clip(chance, 0, 1)


def log_prob(eta: Array, y: Array, kernel: Kernel) -> Array:
    barred = y & jnp.isneginf(eta)
    y = y & ~barred
    if kernel.name == "recursion":
        value = recursion.log_prob(eta, y, kernel.states(len(eta)))
    else:
        value = _in_closed_form(_value_and_residual, kernel, eta, y)
    return jnp.where(barred.any(0), -jnp.inf, clip(value, None, 0))


def mode(eta: Array, m: Array, max_cases: int | None) -> Array:
    """The `m` largest rows, and among equals the first."""
    eta, m = feasible(lax.stop_gradient(eta), m)
    largest = lax.top_k(eta.T, len(eta) if max_cases is None else min(max_cases, len(eta)))[0]
    threshold = jnp.take_along_axis(largest.T, jnp.maximum(m - 1, 0)[None], 0, mode="clip")
    above, tied = eta > threshold, eta == threshold
    wanted = m - above.sum(0, dtype=m.dtype)
    return above | (tied & (tied.cumsum(0, dtype=m.dtype) <= wanted[None]))


def possible(eta: Array, m: Array) -> tuple[Array, Array]:
    """Whether there is a set of `m` cases, and `m` with 0 where there is none."""
    (row_count,) = sums((~jnp.isneginf(eta)).astype(m.dtype))
    exists = (m >= 0) & (m <= row_count)
    return exists, jnp.where(exists, m, 0)


def feasible(eta: Array, m: Array) -> tuple[Array, Array]:
    """`eta` and `m`, with no cases wherever they define no distribution."""
    sound = eta < jnp.inf
    return jnp.where(sound, eta, 0), jnp.where(sound.all(0), possible(eta, m)[1], 0)


def occupied(eta: Array) -> Array:
    """`eta`, with zeros in strata that are all padding, whose softmax would be NaN."""
    return jnp.where(jnp.isneginf(eta).all(0, keepdims=True), 0, eta)


def clip(x: Array, low: float | None, high: float | None) -> Array:
    """Remove rounding beyond a bound, leaving the derivatives as they are."""
    fixed = lax.stop_gradient(x)
    return jnp.clip(fixed, low, high) + jnp.where(jnp.isinf(fixed), 0, x - fixed)


def void(x: Array, invalid: Array) -> Array:
    """NaN in the `invalid` strata, as a product so that the gradient says so too."""
    return x * jnp.broadcast_to(jnp.where(invalid, jnp.nan, 1.0).astype(x.dtype), x.shape)


def _untilt(eta: Array, m: Array, trials: Tilted) -> Array:
    """`sum(softplus(eta + a)) - m a`, arranged so that a large `a` cancels in integers."""
    surplus = (trials.likely.sum(0, dtype=m.dtype) - m).astype(eta.dtype)
    rows = jnp.where(trials.likely, eta, 0) - jnp.log1p(-trials.chance)
    return rows.sum(0) + surplus * trials.shift


def _value_and_gradient(eta: Array, m: Array, kernel: Kernel) -> tuple[Array, Array]:
    if kernel.name == "short":
        centred, threshold, rest, shares = short.shares(eta, m, kernel.max_cases or 0)
        above = jnp.where(centred >= 0, centred, 0).sum(0)
        return above + m.astype(eta.dtype) * threshold + rest, shares
    trials = tilt(eta, m)
    nodes = roots.spectrum(trials, m)
    value = _untilt(eta, m, trials) + jnp.log(nodes.central)
    return value, trials.p + roots.mean_delta(trials, nodes)


def _value_and_residual(eta: Array, y: Array, kernel: Kernel) -> tuple[Array, Array]:
    if kernel.name != "short" and kernel.name != "recursion":
        return cumulants(eta, y, kernel.name)[:2]
    centred, _, rest, shares = short.shares(eta, y.sum(0, dtype=jnp.int32), kernel.max_cases or 0)
    misplaced = jnp.where(y == (centred >= 0), 0, jnp.where(y, centred, -centred))
    return misplaced.sum(0) - rest, y.astype(eta.dtype) - shares


# First derivatives are closed forms, so reverse mode stores one number per row. Higher ones
# differentiate those forms.
@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _in_closed_form(form: _Form, kernel: Kernel, eta: Array, given: Array) -> Array:
    return form(eta, given, kernel)[0]


@_in_closed_form.defjvp
def _closed_form_jvp(
    form: _Form, kernel: Kernel, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    value, gradient = form(*primals, kernel)
    return value, (gradient * jnp.where(jnp.isneginf(primals[0]), 0, tangents[0])).sum(0)
