"""Strata with many cases: the recursion's product, evaluated at roots of unity.

With odd `N`, `z_k = exp(2 pi i k / N)` and `f_jk = q_j + p_j z_k`,

    P(S = m) = (1 / N) sum_k z_k^-m prod_j f_jk.

Let `c_k` be the terms of that sum divided by their total, and `delta_jk = p_j z_k / f_jk - p_j`.
Differentiating under the sum gives, with `E` for `Re sum_k c_k`,

    P(y_j = 1 | m) = p_j + E[delta_j]
    Cov(y_i, y_j | m) = E[delta_i delta_j] - E[delta_i] E[delta_j]
                        + (i == j) (p_j q_j - (p_j - q_j) E[delta_j] - E[delta_j^2]).

Only nodes `k = 1..23` are needed, whatever `n` and `m` are; docs/method.md bounds the error. In
real arithmetic, with `v = p q` and `z = 1 - versine + i sine`,

    delta = v ((p - q) versine + i sine) / (1 - 2 v versine).

A row of a table counts once for each of its people: in the product, and in every sum over rows.
"""

import math
from functools import partial, reduce
from operator import add
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jclogit.kernels.algebra import Covariance, Cumulants, Product, dot, inner, sums
from jclogit.kernels.tilt import Tilted, tilt

FEW_ROWS = 24  # up to here, an accelerator takes their pairs one by one

_NODES = 23
_ORDER = 2 * _NODES + 1
_WIDEST_FIXED = 73  # Var[S] <= n / 4, so up to here sd(S) < 4.3 and _ORDER always suffices

_Complex = tuple[Array, Array]


class Spectrum(NamedTuple):
    """The nodes `k >= 1` and their terms `c_k`, doubled to stand for their conjugates too."""

    central: Array  # [S]: P(S = m)
    versine: Array  # [K, S] or [K, 1]
    sine: Array
    real: Array  # [K, S]
    imag: Array


def many_cases(eta: Array, y: Array, people: Array | None = None) -> Cumulants:
    """For boolean `y` with any number of cases; or for `y` cases among each row's `people`."""
    return _cumulants(y, *_expanded(eta, y, people))


def many_cases_by_pairs(
    eta: Array, y: Array, people: Array | None, X: Array, weight: Array, with_information: ArrayLike
) -> tuple[Array, Array, Array]:
    """The summed value, gradient and information of short strata, for an accelerator.

    The total is fixed, so each row of the covariance adds up to zero, and the information is
    `sum(x_i Cov(y_i, y_j) (x_j - x_i)')` over distinct rows. That needs no product batched over
    strata, for which XLA would store and transpose both operands.
    """
    expanded = _expanded(eta, y, people)
    value, residual = _cumulants(y, *expanded)[:2]
    residual, (p, n, _) = residual * weight[None], X.shape

    def summed(with_information: bool) -> tuple[Array, Array]:
        if not with_information:
            return (X * residual[None]).sum((1, 2)), jnp.zeros((p, p), X.dtype)
        i, j = np.triu_indices(n, 1)
        number = np.zeros((n, n), np.int32)
        number[i, j] = number[j, i] = np.arange(len(i))
        pairs = lax.optimization_barrier(_between(*expanded, i, j) * weight[None])
        (pulls,) = sums(pairs[number][None] * (X[:, None] - X[:, :, None]), axis=2)
        both = inner(X, jnp.concatenate([pulls, residual[None]]))
        return both[:, p], both[:, :p]

    branches = (partial(summed, wanted) for wanted in (True, False))
    gradient, information = lax.cond(with_information, *branches)
    return dot(value, weight), gradient, information


def _expanded(eta: Array, y: Array, people: Array | None) -> tuple[Tilted, Spectrum, Array]:
    m = y.sum(0, dtype=jnp.int32 if people is None else people.dtype)
    trials = tilt(eta, m, people)
    nodes = spectrum(trials, m)
    return trials, nodes, mean_delta(trials, nodes)


def _cumulants(y: Array, trials: Tilted, nodes: Spectrum, excess: Array) -> Cumulants:
    dtype, people = excess.dtype, trials.people
    if people is None:
        misses = jnp.where(y, trials.q, -trials.p)
    else:
        misses = y.astype(dtype) * trials.q - (people - y).astype(dtype) * trials.p
    return Cumulants(
        trials.log_bernoulli(y) - jnp.log(nodes.central),
        misses - trials.summed(excess),
        partial(_information, trials, nodes, excess),
        partial(_trace_slope, trials, nodes, excess),
        partial(_covariance, trials, nodes, excess),
    )


def spectrum(trials: Tilted, m: Array) -> Spectrum:
    # Taking z out of each likely row's factor leaves 1 + chance (z^-1 - 1), close to 1.
    power = trials.summed(trials.likely.astype(m.dtype)).sum(0, dtype=m.dtype) - m
    order, versine, sine, phase = _nodes(trials, power)
    # XLA stores a quotient, where it would redo a selection for every node, and unvectorized.
    signed = trials.chance / jnp.where(trials.likely, -1, 1).astype(trials.chance.dtype)
    if trials.people is None:
        real, imag = _product_minus_one(signed, versine, sine)
        real = 1 + real
    else:
        real, imag = _product_of_powers(trials, signed, versine, sine)
    real, imag = real * phase[0] - imag * phase[1], real * phase[1] + imag * phase[0]
    total = 1 + 2 * real.sum(0)
    return Spectrum(total / order, versine, sine, 2 * real / total[None], 2 * imag / total[None])


def mean_delta(trials: Tilted, nodes: Spectrum) -> Array:
    """`P(y = 1 | m) - p`: a multiple of `p q`, so its error shrinks with a row's uncertainty."""
    v, lean = trials.chance * (1 - trials.chance), trials.p - trials.q
    # A sum that is written out is vectorized across rows; a reduction over 23 nodes is not.
    each = map(jnp.unstack, (x[:, None] for x in nodes[1:]))
    return v * reduce(
        add,
        (
            (lean * (real * versine) - imag * sine) / (1 - 2 * v * versine)
            for versine, sine, real, imag in zip(*each)
        ),
    )


def _diagonal(trials: Tilted, nodes: Spectrum, excess: Array) -> Array:
    v, lean = trials.chance * (1 - trials.chance), trials.p - trials.q
    versine, sine, real, imag = (x[:, None] for x in nodes[1:])
    scale = 1 / (1 - 2 * v[None] * versine) ** 2
    even, odd, cross = sums(
        real * versine**2 * scale, real * sine**2 * scale, imag * versine * sine * scale
    )
    square = v**2 * (lean**2 * even - odd - 2 * lean * cross)
    return trials.summed(v - lean * excess - square)


def _between(trials: Tilted, nodes: Spectrum, excess: Array, i: np.ndarray, j: np.ndarray) -> Array:
    """`Cov(y_i, y_j)` for pairs of distinct rows, `[pairs, S]`."""
    v, lean = (trials.chance * (1 - trials.chance))[None], (trials.p - trials.q)[None]
    versine, sine, real, imag = (x[:, None] for x in nodes[1:])
    a, b = lean[:, i] * versine, lean[:, j] * versine
    top = real * (a * b - sine**2) - imag * sine * (a + b)
    (mean,) = sums(top / ((1 - 2 * v[:, i] * versine) * (1 - 2 * v[:, j] * versine)))
    v, excess = trials.summed(v[0]), trials.summed(excess)
    return v[i] * v[j] * mean - excess[i] * excess[j]


def _covariance(trials: Tilted, nodes: Spectrum, excess: Array) -> Covariance:
    v, lean = (trials.chance * (1 - trials.chance))[None], (trials.p - trials.q)[None]
    versine, sine, c_real, c_imag = (x[:, None] for x in nodes[1:])
    scale = v / (1 - 2 * v * versine)
    real, imag, mean = map(trials.summed, (scale * lean * versine, scale * sine, excess[None]))
    left = [c_real * real - c_imag * imag, -c_real * imag - c_imag * real, -mean]
    right = jnp.concatenate([real, imag, mean])
    return Covariance(_diagonal(trials, nodes, excess), jnp.concatenate(left), right)


def _information(
    trials: Tilted, nodes: Spectrum, excess: Array, X: Array, weight: Array, product: Product
) -> Array:
    v, lean = trials.chance * (1 - trials.chance), trials.p - trials.q
    diagonal = _diagonal(trials, nodes, excess) * weight[None]

    # X' delta, as products batched over strata: [S, p, n] x [S, n, K].
    scale = v.T[..., None] / (1 - 2 * v.T[..., None] * nodes.versine.T[:, None])
    rows = trials.summed(X).transpose(2, 0, 1)
    u_real = dot(rows * lean.T[:, None], scale).transpose(1, 2, 0) * nodes.versine[None]
    u_imag = dot(rows, scale).transpose(1, 2, 0) * nodes.sine[None]
    c_real, c_imag = nodes.real[None], nodes.imag[None]
    cu_real, cu_imag = c_real * u_real - c_imag * u_imag, c_real * u_imag + c_imag * u_real
    mean = cu_real.sum(1, keepdims=True)
    # Scaling the flattened rows keeps XLA from computing the diagonal again for every column.
    scaled = (X.reshape(len(X), -1) * diagonal.ravel()[None]).reshape(X.shape)
    weight = weight[None, None]
    return (
        product(scaled, X)
        + product(cu_real * weight, u_real)
        - product(cu_imag * weight, u_imag)
        - product(mean * weight, mean)
    )


def _trace_slope(trials: Tilted, nodes: Spectrum, excess: Array, X: Array, Y: Array) -> Array:
    """`Cov(y_j, |X'y - mean|^2)`, with `Y` for `X` in one factor of each square.

    Under each node the rows are independent with complex chances `r = p + delta`. With
    `a = r (1 - r)` and `u = X'(delta - E[delta])`, the covariance is the `E` of

        (delta_j - E[delta_j]) (u'u + sum_i a_i |x_i|^2) + a_j (2 x_j'u + (1 - 2 r_j) |x_j|^2).
    """

    def with_node_zero(x: Array) -> Array:
        return jnp.pad(x, ((1, 0), (0, 0))).T[:, None]

    def product(real: Array, z: Array) -> Array:
        return lax.complex(dot(real, z.real), dot(real, z.imag))

    # Everything is [S, n, K] here, for the products over strata.
    versine = with_node_zero(nodes.versine)
    sine = with_node_zero(nodes.sine)
    c_real = jnp.concatenate([1 - nodes.real.sum(0, keepdims=True), nodes.real])
    c = lax.complex(c_real.T[:, None], with_node_zero(nodes.imag))
    v = (trials.chance * (1 - trials.chance)).T[..., None]
    lean = (trials.p - trials.q).T[..., None]
    length = (squares := (X * Y).sum(0)).T[..., None]
    scale = v / (1 - 2 * v * versine)
    delta = lax.complex(scale * lean * versine, scale * sine)
    a, centred = v - delta * (lean + delta), delta - excess.T[..., None]
    u, w = (product(trials.summed(x).transpose(2, 0, 1), centred) for x in (X, Y))
    spread = (u * w).sum(1, keepdims=True) + product(trials.summed(squares).T[:, None], a)
    each = centred * spread + a * (product(X.T, w) + product(Y.T, u) - (lean + 2 * delta) * length)
    return trials.summed((c * each).real.sum(2).T)


def _nodes(trials: Tilted, power: Array) -> tuple[Array | int, Array, Array, _Complex]:
    """`N`, the versine and sine of each node, and `z_k^power`, reduced modulo `N` in integers."""
    n, dtype = len(trials.chance), trials.chance.dtype
    if n <= _WIDEST_FIXED and trials.people is None:
        # The sum is an identity once N > max(m, n - m), which is at most n - 1 here.
        fixed = min(max(n | 1, 3), _ORDER)
        k = np.arange(1, fixed // 2 + 1, dtype=np.int32)[:, None]
        z = np.exp(2j * np.pi * np.arange(fixed) / fixed)
        # Under vmap over a sharded axis, JAX can look up only in a table that is mapped too.
        mapped = (0 * power[:1].sum()).astype(dtype)
        cosine = jnp.asarray(z.real, dtype) + mapped
        sine = jnp.asarray(z.imag, dtype) + mapped
        turn = k * power.astype(jnp.int32)[None] % fixed
        versine = jnp.asarray(2 * np.sin(np.pi * k / fixed) ** 2, dtype)
        return fixed, versine, jnp.asarray(z.imag[k], dtype), (cosine[turn], sine[turn])
    chance = lax.stop_gradient(trials.chance)
    sd = jnp.sqrt(trials.summed(chance * (1 - chance)).sum(0))
    order = jnp.where(sd < 4.3, _ORDER, jnp.ceil(9 * sd + 12).astype(power.dtype) | 1)
    k = np.arange(1, _NODES + 1, dtype=power.dtype)[:, None]
    half = np.pi / order.astype(dtype)[None]
    versine, sine = _versine_and_sine(half * k.astype(dtype))
    phase = _versine_and_sine(half * (k * power[None] % order[None]).astype(dtype))
    return order.astype(dtype), versine, sine, (1 - phase[0], phase[1])


def _versine_and_sine(half_angle: Array) -> tuple[Array, Array]:
    """As quotients, which XLA stores; a sine it would recompute for every row."""
    t = jnp.tan(half_angle)
    return 2 * t**2 / (1 + t**2), 2 * t / (1 + t**2)


def _product_of_powers(trials: Tilted, signed: Array, versine: Array, sine: Array) -> _Complex:
    """`prod_j (1 - |signed_j| versine + i signed_j sine)^people_j`, `[K, S]`."""
    chance, versine, sine = trials.chance[None], versine[:, None], sine[:, None]
    size = jnp.log1p(-2 * chance * (1 - chance) * versine) / 2
    angle = _angle(signed[None] * sine, 1 - chance * versine)
    size, angle = sums(trials.summed(size), trials.summed(angle), axis=1)
    return jnp.exp(size) * jnp.cos(angle), jnp.exp(size) * jnp.sin(angle)


def _angle(imag: Array, real: Array) -> Array:
    """`arctan2` for a positive real part, in arithmetic that XLA vectorizes.

    After three halvings the tangent is under 0.2, where twelve terms of its series are exact.
    """
    tangent = imag / (real + jnp.sqrt(real**2 + imag**2))
    for _ in range(2):
        tangent /= 1 + jnp.sqrt(1 + tangent**2)
    series = jnp.zeros_like(tangent)
    for k in range(23, 0, -2):
        series = 1 / k - tangent**2 * series
    return 8 * tangent * series


def _product_minus_one(signed: Array, versine: Array, sine: Array) -> _Complex:
    """`prod_j (1 - |signed_j| versine + i signed_j sine) - 1`, `[K, S]`.

    Factors are carried as their distance from 1 and multiplied in a tree. Thousands of factors
    within rounding of 1 then still count, which float32 needs.
    """

    def times(a: _Complex, b: _Complex) -> _Complex:
        return (
            a[0] + b[0] + (a[0] * b[0] - a[1] * b[1]),
            a[1] + b[1] + (a[0] * b[1] + a[1] * b[0]),
        )

    def branches(x: Array, count: int) -> Array:
        """Split the first axis into `[length, count]`, filling up with factors of 1."""
        x = jnp.pad(x, [(0, -len(x) % count)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(len(x) // count, count, *x.shape[1:])

    # The compiler vectorizes products of up to 16 factors; what remains is a sixteenth of the work.
    zero = (jnp.zeros((), signed.dtype),) * 2
    signed = branches(signed, -(-len(signed) // 16))[:, None]
    parts = -abs(signed) * versine[None, :, None], signed * sine[None, :, None]
    real, imag = (x.swapaxes(0, 1) for x in lax.reduce(parts, zero, times, (0,)))
    if len(real) > 512:
        count = math.isqrt(len(real))
        real, imag = lax.reduce((branches(real, count), branches(imag, count)), zero, times, (0,))
    return lax.reduce((real, imag), zero, times, (0,))
