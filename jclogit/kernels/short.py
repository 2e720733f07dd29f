"""The recursion written out in full, for short strata with a static bound on their cases.

It needs no search for a tilt. Dividing each row's factor `1 + z exp(eta)` by the larger of its two
coefficients, after subtracting the m-th largest `eta`, leaves the likeliest set of cases with
weight 1 and every other with less. So the sum lies between 1 and `C(n, m)`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

MOST_TERMS = 64  # rows times cases; beyond this, compilation costs more than the search saves


def shares(eta: Array, m: Array, max_cases: int) -> tuple[Array, Array, Array, Array]:
    """`eta` less the threshold, the threshold, the log of the sum, and each row's share of it."""
    centred, threshold = centre(eta, m, max_cases)
    p, q = map(jnp.unstack, weights(centred))
    value, backward = jax.vjp(lambda p: total(p, q, m, max_cases), p)
    each = jnp.stack([case * slope for case, slope in zip(p, backward(1 / value)[0])])
    return centred, threshold, jnp.log(value), each


def centre(eta: Array, m: Array, max_cases: int) -> tuple[Array, Array]:
    """`eta` less its m-th largest value, and that threshold."""
    largest = [jnp.full_like(eta[0], -jnp.inf)] * max_cases
    for row in jnp.unstack(lax.stop_gradient(eta)):
        for k, other in enumerate(largest):
            largest[k] = jnp.maximum(other, row)
            row = jnp.minimum(other, row)
    threshold = pick(m, [jnp.zeros_like(eta[0]), *largest], 0)
    return jnp.where((m > 0)[None], eta - threshold[None], -jnp.inf), threshold


def weights(centred: Array) -> tuple[Array, Array]:
    """Each row's weight as a case and as a control."""
    likely = centred >= 0
    smaller = jnp.exp(jnp.where(likely, -centred, centred))
    return jnp.where(likely, 1, smaller), jnp.where(likely, smaller, 1)


def products(p: Sequence[Array], q: Sequence[Array], max_cases: int) -> list[list[Array]]:
    """Entry `[j][k]` is the weight of k cases in the first j rows, where that is possible."""
    table = [[jnp.ones_like(p[0])]]
    for case, control in zip(p, q):
        e = table[-1]
        mixed = (control * now + case * fewer for now, fewer in zip(e[1:], e))
        table.append([control * e[0], *mixed, *([case * e[-1]] if len(e) <= max_cases else [])])
    return table


def total(p: Sequence[Array], q: Sequence[Array], m: Array, max_cases: int) -> Array:
    return pick(m, products(p, q, max_cases)[-1], 1)


def pick(count: Array, entries: Sequence[Array], beyond: float) -> Array:
    """`entries[count]`, place by place, or `beyond` where there is no such entry."""
    found = jnp.full_like(entries[0], beyond)
    for k, entry in enumerate(entries):
        found = lax.select(count == k, entry, found)
    return found
