"""The recursion against enumeration, and the closed forms against autodiff of the recursion."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import gammaln, logsumexp, softmax

import jclogit
from jclogit.kernels import recursion, roots
from jclogit.kernels import softmax as softmax_kernels
from jclogit.kernels.algebra import inner, traces
from tests.oracles import subsets

pytestmark = pytest.mark.usefixtures("x64")


def close(found, expected, tolerance=1e-10):
    assert np.isfinite(expected).all()
    assert np.max(abs(found - expected) / np.maximum(1, abs(expected))) <= tolerance


def extreme(rng, n, strata):
    """Linear predictors from flat to absurd, with shifts, ties, outliers and padding."""
    eta = rng.standard_normal((n, strata)) * rng.choice([0, 0.01, 1, 3, 10, 50, 500], strata)
    eta = np.where(rng.random(strata) < 0.2, eta.round(), eta)
    eta[0] += rng.choice([0, 0, 0, 1e4, -1e4], strata)
    size = rng.integers(2, n + 1, strata)
    return np.where(
        np.arange(n)[:, None] < size, eta + rng.choice([0, 1e3, -1e3], strata), -np.inf
    ), size


def choose(rng, size, cases, n):
    rank = np.argsort(
        np.argsort(rng.random((n, len(size))) + (np.arange(n)[:, None] >= size), 0), 0
    )
    return rank < cases


@pytest.mark.parametrize("method", ["recursion", "auto"])
def test_against_enumeration(method):
    rng = np.random.default_rng(0)
    eta, size = extreme(rng, 9, 300)
    m = rng.integers(0, size + 1)
    check_against_enumeration(eta, size, m, choose(rng, size, m, 9), method=method)


def check_against_enumeration(eta, size, m, y, **path):
    found = (
        jclogit.log_esp(eta.T, m, **path),
        jclogit.inclusion_probabilities(eta.T, m, **path),
        jclogit.log_prob(eta.T, y.T, **path),
    )
    for s, (value, chances, log_prob) in enumerate(zip(*map(np.asarray, found))):
        sets, own = subsets(size[s], m[s]), eta[: size[s], s]
        close(value, logsumexp(sets @ own))
        close(chances, np.pad(softmax(sets @ own) @ sets, (0, 9 - size[s])))
        close(log_prob, -logsumexp((sets - y[: size[s], s]) @ own))


@partial(jax.jit, static_argnums=3)
def by_autodiff(eta, y, X, max_cases):
    """Each stratum's value, gradient and Hessian in two coefficients."""

    def values(beta):
        return recursion.log_prob(eta + jnp.einsum("p,pns->ns", beta, X), y, max_cases)

    zero = jnp.zeros(2)
    return values(zero), jax.jacfwd(values)(zero), jax.jacfwd(jax.jacfwd(values))(zero)


def in_closed_form(terms, X):
    def information(weight):
        return terms.information(X, weight, inner)

    count = X.shape[-1]
    gradient = jnp.einsum("pns,ns->sp", X, terms.residual)
    trace = terms.information(X, jnp.ones(count), traces)
    return terms.value, gradient, jax.lax.map(information, jnp.eye(count)), trace


def compare(found, expected):
    value, gradient, hessian = map(np.asarray, expected)
    for ours, theirs in zip(
        found, (value, gradient, -hessian, -np.trace(hessian, axis1=1, axis2=2))
    ):
        close(np.asarray(ours), theirs)


@pytest.mark.parametrize(("n", "strata"), [(2, 40), (12, 150), (47, 100), (73, 100), (600, 60)])
def test_roots_of_unity_match_the_recursion(n, strata):
    rng = np.random.default_rng(n)
    eta, size = extreme(rng, n, strata)
    few = np.minimum(rng.integers(1, 25, strata), size - 1)  # Poisson-like strata are the hardest
    y = choose(rng, size, np.where(rng.random(strata) < 0.5, few, rng.integers(0, size + 1)), n)
    X = rng.standard_normal((2, n, strata)) * np.isfinite(eta)
    found = jax.jit(lambda eta, y, X: in_closed_form(roots.many_cases(eta, y), X))(eta, y, X)
    compare(found, by_autodiff(eta, y, X, n // 2))


def test_one_case_forms_match_the_recursion():
    rng = np.random.default_rng(1)
    eta, _ = extreme(rng, 12, 150)
    y = np.broadcast_to(np.arange(12)[:, None] == 0, eta.shape)
    X = rng.standard_normal((2, 12, 150)) * np.isfinite(eta)
    expected = by_autodiff(eta, y, X, 6)
    controls = jax.jit(lambda eta, X: in_closed_form(softmax_kernels.one_case(eta), X))
    compare(controls(eta[1:] - eta[0], (X[:, 1:] - X[:, :1]) * np.isfinite(eta[1:])), expected)
    counts = jax.jit(lambda eta, y, X: in_closed_form(softmax_kernels.event_counts(eta, y), X))
    compare(counts(eta, 1.0 * y, X), expected)


def test_a_huge_flat_stratum_gives_the_binomial_coefficient():
    n, m = 50_000, np.array([1, 2, 19, 5_000, 25_000, 49_999])
    expected = gammaln(n + 1) - gammaln(m + 1) - gammaln(n - m + 1) + 0.25 * m
    assert_allclose(jclogit.log_esp(np.full(n, 0.25), m), expected, rtol=1e-10)


@pytest.mark.parametrize("level", [1e17, -1e30, 1e300])
def test_ties_at_magnitudes_where_a_shift_rounds_away(level):
    eta = np.array([level] * 5 + [level - abs(level) / 2] * 2 + [level + abs(level) / 2] * 2)
    assert_allclose(jclogit.inclusion_probabilities(eta, 3), [0.2] * 5 + [0, 0, 1, 1], atol=1e-12)


def test_tiny_chances_keep_their_relative_accuracy():
    eta = np.array([45.0, 15.0, 0.0, -30.0, -200.0])
    sets = subsets(5, 2)
    assert_allclose(jclogit.inclusion_probabilities(eta, 2), softmax(sets @ eta) @ sets, rtol=1e-11)


def test_inclusion_probabilities_lie_in_the_unit_interval_and_sum_to_m():
    rng = np.random.default_rng(2)
    eta, size = extreme(rng, 300, 200)
    m = rng.integers(0, size + 1)
    chances = np.asarray(jclogit.inclusion_probabilities(eta.T, m))
    assert chances.min() >= 0 and chances.max() <= 1
    close(chances.sum(1), m)


def test_by_hand():
    assert_allclose(jclogit.inclusion_probabilities(np.log(3) * np.array([0, 2.0]), 1), [0.1, 0.9])
    eta = np.array([[[0, 0], [1, 0]], [[0, 0], [0, 1]]]) @ np.log([2, 3])
    assert_allclose(np.exp(jclogit.log_prob(eta, np.array([0, 1])).sum()), 0.5)


@pytest.mark.parametrize(("n", "cases"), [(6, 1), (12, None), (90, None)])
def test_the_slope_of_the_trace_is_the_recursions_third_derivative(n, cases):
    rng = np.random.default_rng(n)
    eta, size = extreme(rng, n, 30)
    y = choose(rng, size, cases or rng.integers(1, size), n)
    X = rng.standard_normal((2, n, 30)) * np.isfinite(eta)
    expected = jax.jit(jax.grad(lambda eta: -jnp.trace(by_autodiff(eta, y, X, n // 2)[2].sum(0))))(
        eta
    )
    kernel = roots.many_cases if cases is None else softmax_kernels.event_counts
    close(
        jax.jit(lambda eta, y: kernel(eta, y).trace_slope(X, X))(
            eta, y if cases is None else 1.0 * y
        ),
        expected,
        1e-9,
    )


def test_the_short_recursion_against_enumeration():
    rng = np.random.default_rng(3)
    eta, size = extreme(rng, 9, 300)
    m = rng.integers(0, np.minimum(size, 4) + 1)
    check_against_enumeration(eta, size, m, choose(rng, size, m, 9), max_cases=4)
