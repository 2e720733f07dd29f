"""Turn the normalizer into a probability that neither overflows nor underflows.

For any shift `a`, let row j be a case independently with chance `p_j = sigmoid(eta_j + a)`, and let
`S` count the cases. Then

    log P(y | m) = sum(log Bernoulli(y_j | p_j)) - log P(S = m).

Choosing `a` so that `E[S]` is near `m` makes `P(S = m)` of order `1 / (1 + sd(S))`. The identity
holds for every `a`, so holding `a` constant leaves derivatives of every order exact.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jclogit.kernels.algebra import sums
from jclogit.kernels.sharding import looping_by_shard


class Tilted(NamedTuple):
    """Independent trials, each described by its likelier outcome and the chance of the other."""

    likely: Array  # [n, S] bool: p >= 1/2
    log_odds: Array  # [n, S]: of the unlikely outcome, so at most 0
    chance: Array  # [n, S]: min(p, 1 - p), which keeps its relative accuracy however small
    shift: Array  # [S]: a
    people: Array | None = None  # [n, S] integers: how many trials each row is, unless one

    @property
    def p(self) -> Array:
        return jnp.where(self.likely, 1 - self.chance, self.chance)

    @property
    def q(self) -> Array:
        return jnp.where(self.likely, self.chance, 1 - self.chance)

    @property
    def shifted(self) -> Array:
        """`eta + a`, but infinite where the outcome is certain."""
        return jnp.where(self.likely, -self.log_odds, self.log_odds)

    def swapped(self, where: Array) -> tuple[Array, Array]:
        """`p` and `q`, with cases and controls exchanged on the rows marked in `where`."""
        return jnp.where(where, self.q, self.p), jnp.where(where, self.p, self.q)

    def log_bernoulli(self, y: Array) -> Array:
        """The log-probability of the outcomes `y`, before conditioning on their sum."""
        if self.people is None:
            misses = jnp.where(y == self.likely, 0, self.log_odds)
        else:
            count = jnp.where(self.likely, self.people - y, y).astype(self.chance.dtype)
            misses = count * jnp.where(count == 0, 0, self.log_odds)
        return (self.summed(jnp.log1p(-self.chance)) + misses).sum(0)

    def summed(self, x: Array) -> Array:
        """`[..., n, S]`: a person's value, added up over each row's people."""
        return _summed(x, self.people)


def tilt(eta: Array, m: Array, people: Array | None = None) -> Tilted:
    """Trials whose expected count is within 1/2 of `m`, an integer array."""
    present = ~jnp.isneginf(eta)
    n = (present if people is None else people).sum(0, dtype=m.dtype)
    finite = jnp.where(present, eta, 0)
    fixed = lax.stop_gradient(finite)
    tilted, shift = _search(lax.stop_gradient(eta), m, n, people)
    # With no case or no control, every outcome is certain.
    tilted = jnp.where((m >= n)[None], jnp.inf, tilted)
    tilted = jnp.where(present & (m > 0)[None], tilted, -jnp.inf) + (finite - fixed)
    likely = tilted >= 0
    log_odds = jnp.where(likely, -tilted, tilted)
    return Tilted(likely, log_odds, jax.nn.sigmoid(log_odds), shift, people)


def _summed(x: Array, people: Array | None) -> Array:
    return x if people is None else x * jnp.broadcast_to(people.astype(x.dtype), x.shape)


class _Search(NamedTuple):
    eta: Array  # [n, S]: the input plus `base`
    base: Array  # [S], like all that follow
    shift: Array
    low: Array
    high: Array
    last_step: Array  # kept apart, as it may be below the rounding of `shift`
    searching: Array


@looping_by_shard
def _search(eta: Array, m: Array, n: Array, people: Array | None) -> tuple[Array, Array]:
    """`eta + a` and `a`, by Newton's method inside a shrinking bracket."""
    dtype = eta.dtype
    free = (m > 0) & (m < n)
    cases, rows = m.astype(dtype), n.astype(dtype)
    level = jnp.where(free, jnp.log(jnp.maximum(cases, 1) / jnp.maximum(rows - cases, 1)), 0)
    present = ~jnp.isneginf(eta) & free[None]
    huge = float(jnp.finfo(dtype).max)
    top, bottom, total = lax.reduce(
        (
            jnp.where(present, eta, -huge),
            jnp.where(present, eta, huge),
            _summed(jnp.where(present, eta, 0), people),
        ),
        tuple(jnp.array(start, dtype) for start in (-huge, huge, 0)),
        lambda a, b: (jnp.maximum(a[0], b[0]), jnp.minimum(a[1], b[1]), a[2] + b[2]),
        (0,),
    )
    # The mean is a good start unless a few very low rows drag it down.
    start = jnp.where(free, level - jnp.clip(total / jnp.maximum(rows, 1), top - 8, top), 0)

    def improve(state: _Search) -> _Search:
        over, under, variance = _imbalance(state.eta + state.shift[None], cases, people)
        # A plain Newton step of length t <= 1 leaves an error of at most 0.72 variance t^2. That
        # must be small beside the terms too, so that when all rows are nearly certain their tiny
        # chances are not the difference of two large ones.
        step = (under - over) / jnp.maximum(variance, jnp.finfo(dtype).tiny)
        far = (abs(step) > 1) | (0.72 * variance * step**2 > jnp.minimum(over + under, 1) / 2)
        searching = state.searching & far
        low = jnp.where(over < under, state.shift, state.low)
        high = jnp.where(over < under, state.high, state.shift)
        # Newton's step, taken on log(over / under), which is linear in the tails.
        newton = state.shift - jnp.log(over / under) * (over + under) / (2 * variance)
        middle = low / 2 + high / 2
        inside = (low < newton) & (newton < high) & (abs(newton - state.shift) < (high - low) * 0.7)
        shift = jnp.where(searching, jnp.where(inside, newton, middle), state.shift)
        # When eta is so large that the bracket runs out of digits, fold the shift into it.
        spent = searching & ((middle <= low) | (middle >= high))
        fold = jnp.where(spent, shift, 0)
        room = 4 * float(jnp.finfo(dtype).eps) * abs(fold) + abs(level) + 1
        return _Search(
            state.eta + fold[None],
            state.base + fold,
            shift - fold,
            jnp.where(spent, -room, low),
            jnp.where(spent, room, high),
            jnp.where(state.searching, step, state.last_step),
            searching,
        )

    zero = jnp.zeros_like(start)
    first = _Search(eta, zero, start, level - top, level - bottom, zero, free)
    last = lax.while_loop(lambda state: state.searching.any(), improve, first)
    tilted = last.eta + last.shift[None] + last.last_step[None]
    return tilted, last.base + last.shift + last.last_step


def _imbalance(tilted: Array, cases: Array, people: Array | None) -> tuple[Array, Array, Array]:
    """`E[S] - m` as the difference of two sums of positive terms, and `Var[S]`."""
    likely = tilted >= 0
    chance = jax.nn.sigmoid(-abs(tilted))
    each = (
        jnp.where(likely, 0, chance),
        jnp.where(likely, chance, 0),
        likely.astype(tilted.dtype),
        chance * (1 - chance),
    )
    gained, lost, count, variance = sums(*(_summed(x, people) for x in each))
    return gained + jnp.maximum(count - cases, 0), lost + jnp.maximum(cases - count, 0), variance
