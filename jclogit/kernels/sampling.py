"""Exact draws of a stratum's cases, given their number.

Row j is a control or a case with weights `q_j` and `p_j`, so the coefficients of
`prod(q_j + p_j z)` over some rows weigh each number of cases among them. A draw shares out the
cases among short blocks of rows by those weights, and then places them within each block. Only the
blocks need a table as wide as `m`, and a random number.
"""

from functools import reduce
from itertools import accumulate
from operator import add

import jax
import jax.numpy as jnp
from jax import Array, lax

from jclogit.kernels import short
from jclogit.kernels.dispatch import Kernel, feasible
from jclogit.kernels.sharding import looping_by_shard
from jclogit.kernels.tilt import tilt

# One uniform number chooses among up to 64 rows, or among the 70 or fewer sets of a block. In
# float32 each one's chance is then off by about 1e-7, whatever its size.
_LONGEST_FLOAT32_SUM = 64
_BLOCK = 8
_ROWS_PER_DRAW = 6  # where their number of cases is open
_LONGEST_WALK = 12  # up to here, a stratum is a single block
_LONGEST_TABLE = 256  # its cost grows with the square of the rows


def sample(key: Array, eta: Array, m: Array, kernel: Kernel) -> Array:
    """Booleans `[n, S]`; all false where `m` is impossible.

    With a key for each stratum, its draw does not depend on which others are in the batch. Nor
    does it depend on the shift or the bound, so all kernels but the softmax draw the same cases.
    """
    eta, n = lax.stop_gradient(eta), len(eta)
    m = feasible(eta, m)[1]
    if kernel.name == "softmax":
        chosen = _one_row(key, eta - eta.max(0, keepdims=True))
        return (jnp.arange(n, dtype=chosen.dtype)[:, None] == chosen[None]) & (m > 0)[None]
    keys = key if key.ndim else jax.random.split(key, len(m))
    if kernel.name == "short":
        shifted = short.centre(eta, m, kernel.max_cases or 0)[0]
    else:
        shifted = jnp.where((m > 0)[None], tilt(eta, m).shifted, -jnp.inf)
    if n <= _LONGEST_WALK:
        noise = _uniform(keys, eta[::_ROWS_PER_DRAW])
        most = n if kernel.max_cases is None else kernel.max_cases
        return _place(noise, _signed_chances(shifted), m, most)
    # Where controls are fewer than cases, it is they that are drawn.
    present = ~jnp.isneginf(eta)
    controls = present.sum(0, dtype=m.dtype) - m
    swap = (controls < m)[None] & present
    signed = _signed_chances(jnp.where(swap, -shifted, shifted))
    return _by_blocks(keys, signed, jnp.minimum(m, controls), kernel.states(n)) != swap


def _signed_chances(shifted: Array) -> Array:
    """`p`, or `-q` if that is the smaller: both to full accuracy, in one array for XLA to store."""
    odds = jnp.exp(-abs(shifted))
    return odds / jnp.where(shifted > 0, -1 - odds, 1 + odds)


def _chances(signed: Array) -> tuple[Array, Array]:
    likely = jnp.signbit(signed)
    return jnp.where(likely, 1 + signed, signed), jnp.where(likely, -signed, 1 - signed)


def _one_row(key: Array, eta: Array) -> Array:
    """One draw for each stratum, or for each row where a float32 running sum would be coarse."""
    if eta.dtype != jnp.float64 and len(eta) > _LONGEST_FLOAT32_SUM:
        # The row with the shortest exponential wait.
        return jnp.argmax(eta - jnp.log(-jnp.log1p(-_uniform(key, eta))), axis=0)
    odds = jnp.exp(eta)
    running = jnp.where(odds > 0, odds.cumsum(0), 0)
    total = running.max(0, keepdims=True)
    return jnp.argmax(running >= _uniform(key, total) * total, axis=0)


def _by_blocks(keys: Array, signed: Array, m: Array, most: int) -> Array:
    # Of a long stratum the table takes evenly spaced rows, as padding tends to lie at one end.
    spaced = _dealt(signed, _LONGEST_TABLE)
    rows, spacing, _ = spaced.shape
    dealt = _dealt(spaced[:, 0], _BLOCK)
    p, q = _chances(dealt)
    blocks = _running_products(jnp.stack([q, p], 1), min(most, len(p)))[0].swapaxes(0, 1)
    whole, before = _running_products(blocks, min(most, rows))
    if spacing > 1:
        keys, own = jax.vmap(jax.random.split, out_axes=1)(keys)
        rest = _by_rejection(own, spaced[:, 1:], whole, m)
        m -= rest.sum((0, 1), dtype=m.dtype)
    noise = _uniform(keys, dealt[:2])
    counts = _share_out(noise[0, 1:], blocks, before, m)
    cases = lax.collapse(_place(noise[1:], dealt, counts, most), 0, 2)[:rows]
    if spacing > 1:
        cases = lax.collapse(jnp.concatenate([cases[:, None], rest], 1), 0, 2)
    return cases[: len(signed)]


def _dealt(signed: Array, longest: int) -> Array:
    """`[n, S] -> [rows, hands, S]`, in as few hands as will do, filled up with certain controls."""
    n, strata = signed.shape
    hands = -(-n // longest)
    return jnp.pad(signed, ((0, -n % hands), (0, 0))).reshape(-(-n // hands), hands, strata)


def _running_products(factors: Array, most: int) -> tuple[Array, Array]:
    """The product `[most + 1, ...]` of polynomials, and that of those before each but the first."""
    factors = factors[:, : most + 1]
    width, unpadded = factors.shape[1], [(0, 0)] * (factors.ndim - 2)

    def multiply(e: Array, factor: Array) -> tuple[Array, Array]:
        padded = jnp.pad(e, [(width, 0), *unpadded])
        terms = (factor[i][None] * padded[width - i :][: len(e)] for i in range(width))
        return reduce(add, terms), e

    return lax.scan(multiply, jnp.pad(factors[0], [(0, most + 1 - width), *unpadded]), factors[1:])


def _weight_of(weights: Array, counts: Array) -> Array:
    """`weights[counts]` in each stratum, and 0 beyond either end."""
    found = jnp.take_along_axis(weights, jnp.maximum(counts, 0), 0, mode="clip")
    return jnp.where((counts >= 0) & (counts < len(weights)), found, 0)


def _share_out(noise: Array, blocks: Array, before: Array, m: Array) -> Array:
    """The cases in each block, from the last back. The first has those that are left."""

    def choose(left: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        u, block, earlier = step
        own = jnp.arange(len(block), dtype=m.dtype)[:, None]
        weights = jnp.unstack(block * _weight_of(earlier, left[None] - own))
        *below, total = accumulate(weights)
        count = jnp.zeros_like(left)
        for k, (weight, start) in enumerate(zip(weights[1:], below), 1):
            count = jnp.where((weight > 0) & (start <= u * total), k, count)
        return left - count, count

    first, counts = lax.scan(choose, m, (noise, blocks[1:], before), reverse=True)
    return jnp.concatenate([first[None], counts])


def _place(noise: Array, signed: Array, left: Array, most: int) -> Array:
    """Walk back through each block, to the set of cases in whose share of the weight a draw falls.

    The set is gathered in the bits of one integer, so that XLA keeps the table in registers.
    """
    case, control = zip(*map(_chances, jnp.unstack(signed)))
    table = short.products(case, control, most)

    def weight(rows: int, count: Array) -> Array:
        return short.pick(count, table[rows], 0)

    chosen, span = jnp.zeros_like(left), -(-len(case) // len(noise))
    for step, j in enumerate(reversed(range(len(case)))):
        if step % span == 0:
            point, path = noise[step // span] * weight(j + 1, left), jnp.ones_like(case[0])
        share = path * case[j] * weight(j, left - 1)
        taken = (point < share) | (control[j] * weight(j, left) == 0)
        point = jnp.where(taken, point, point - share)
        path *= jnp.where(taken, case[j], control[j])
        left, chosen = left - taken.astype(left.dtype), 2 * chosen + taken.astype(left.dtype)
    # `left` is now 0. XLA stores a quotient, where it would repeat the walk for every row.
    chosen = lax.div(chosen, left + 1)
    row = lax.broadcasted_iota(chosen.dtype, signed.shape, 0)
    return (chosen[None] >> row) & 1 == 1


@looping_by_shard
def _by_rejection(keys: Array, signed: Array, table: Array, m: Array) -> Array:
    """The rows outside the table, as independent trials.

    A draw is kept in proportion to the table's chance of making up the total, which leaves it with
    its conditional distribution. That takes about `sqrt(n / _LONGEST_TABLE)` attempts, and never
    more on average than the `1 / P(S = m)` of a wait for the exact total.
    """
    reachable = jnp.arange(len(table), dtype=m.dtype)[:, None] <= m[None]
    best = jnp.where(reachable, table, 0).max(0, keepdims=True)
    likely, chance = jnp.signbit(signed), abs(signed)

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        keys, cases, waiting = state
        keys, own, verdict = jax.vmap(lambda key: jax.random.split(key, 3), out_axes=1)(keys)
        drawn = likely != (_uniform(own, chance) < chance)
        weight = _weight_of(table, (m - drawn.sum((0, 1), dtype=m.dtype))[None])
        refused = (_uniform(verdict, best) * best >= weight)[0]
        return keys, jnp.where(waiting[None, None], drawn, cases), waiting & refused

    start = keys, jnp.zeros_like(likely), m > 0
    return lax.while_loop(lambda state: state[2].any(), attempt, start)[1]


def _uniform(key: Array, like: Array) -> Array:
    """Uniform on (0, 1). In float32 the usual draw is 0 once in 2^23, which would pick any row."""
    if key.ndim:
        return jax.vmap(_uniform, (0, -1), -1)(key, like)
    if like.dtype == jnp.float64:
        return jax.random.uniform(key, like.shape, like.dtype, minval=2.0**-54)
    bits = jax.random.bits(key, like.shape, jnp.uint32).astype(like.dtype)
    return jnp.minimum((bits + 0.5) * 2.0**-32, 1 - 2.0**-24)
