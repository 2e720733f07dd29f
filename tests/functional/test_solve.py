"""`solve` on failed problems, infinite offsets and extreme ridges."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag, null_space
from scipy.optimize import brentq
from scipy.special import expit

from jclogit import MatchedSets, solve
from tests.oracles import Enumerated, study

PAIRS = MatchedSets([1, 0] * 3, [0, 0, 1, 1, 2, 2])
REGULAR = [1.0, 0, 1, 0, 0, 1]  # the estimate is log(2)
SEPARATED = [1.0, 0, 1, 0, 1, 0]
CONSTANT = [1.0] * 6


def test_failed_solves_add_nothing_to_the_derivatives_of_a_masked_batch():
    def compute_loss(scale, squared, masked):
        studies = scale * jnp.array([REGULAR, SEPARATED, CONSTANT])
        beta = jax.vmap(solve, (0, None))(studies, PAIRS)
        terms = beta * jnp.where(squared, beta, 1)
        return jnp.where(masked, jnp.nanmean(terms), terms.sum())

    forward = jax.jacfwd(compute_loss)
    reverse = jax.grad(compute_loss)

    @jax.jit
    @jax.vmap
    def differentiate(squared, masked):
        derivatives = forward, reverse, jax.jacfwd(reverse), jax.grad(reverse)
        return [derivative(1.0, squared, masked) for derivative in derivatives]

    actual = differentiate(np.array([False, True, False]), np.array([True, True, False]))
    # The losses are log(2) / scale, its square, and a sum that does not mask the failures.
    first = [-np.log(2), -2 * np.log(2) ** 2, np.nan]
    second = [2 * np.log(2), 6 * np.log(2) ** 2, np.nan]
    assert_allclose(actual, [first, first, second, second], rtol=1e-5)


@pytest.mark.parametrize("shape", [(), (1, 1)])
def test_nan_input_adds_nothing_to_the_gradient_in_a_shared_ridge(shape):
    X = jnp.array([REGULAR, [np.nan, *REGULAR[1:]], REGULAR])
    offset = jnp.zeros_like(X).at[2, 0].set(np.nan)

    def compute_mean(ridge):
        return jnp.nanmean(jax.vmap(lambda x, o: solve(x, PAIRS, offset=o, ridge=ridge))(X, offset))

    beta = brentq(lambda beta: 2 - 3 * expit(beta) - beta, 0, 1)
    expected = -beta / (1 + 3 * expit(beta) * expit(-beta))
    assert_allclose(jax.jit(jax.grad(compute_mean))(jnp.ones(shape)), expected, rtol=1e-5)


def test_infinite_offsets_give_the_limit():
    X, y, strata = study(strata=20, sizes=(3, 5))
    first_row = np.r_[True, strata[1:] != strata[:-1]]
    offset = np.where(first_row & (strata < 10), np.where(y, np.inf, -np.inf), 0)
    sets = MatchedSets(y, strata)
    kept = offset == 0
    expected = Enumerated(X[kept], y[kept], strata[kept]).fit()[0]
    assert_allclose(solve(X, sets, offset=offset), expected, atol=1e-5)
    assert np.isnan(solve(X, sets, offset=-offset)).all()


def test_large_singular_ridge_constrains_the_estimate_to_its_null_space():
    X, y, strata = study(strata=60, sizes=(3, 5), one_case=True)
    X = np.c_[X, np.random.default_rng(0).standard_normal((len(y), 3))]
    differences = np.diff(np.eye(5), 2, axis=0)
    penalty = block_diag(differences.T @ differences, 0)
    null = null_space(penalty)
    beta = null @ Enumerated(X @ null, y, strata).fit()[0]
    sets = MatchedSets(y, strata)

    @jax.jit
    def solve_with_derivative(X, log_scale):
        return jax.jvp(lambda x: solve(X, sets, ridge=jnp.exp(x) * penalty), (log_scale,), (1.0,))

    for scale in (1e8, 1e20):
        actual, derivative = solve_with_derivative(X, np.log(scale))
        assert_allclose(actual, beta, atol=1e-5)
        assert_allclose(derivative, 0, atol=1e-5)
    # The five columns now sum to 0, so neither the data nor the ridge identify their common level.
    X[:, :5] -= X[:, :5].mean(1, keepdims=True)
    assert np.isnan(solve_with_derivative(X, np.log(1e8))[0]).all()


def test_ridge_whose_rank_float32_cannot_resolve_is_nan_and_float64_solves_it():
    X, y, strata = study(strata=60, sizes=(3, 5), one_case=True)
    X = np.c_[X, np.random.default_rng(0).standard_normal((len(y), 37))]
    differences = np.diff(np.eye(40), 3, axis=0)
    ridge = 1.1e16 * differences.T @ differences
    sets = MatchedSets(y, strata)
    assert np.isnan(solve(X, sets, ridge=ridge)).all()
    null = null_space(differences)
    with jax.enable_x64(True):
        actual = np.asarray(solve(X, sets, ridge=ridge))
    assert_allclose(actual, null @ Enumerated(X @ null, y, strata).fit()[0], atol=1e-7)


@pytest.mark.parametrize(("one_case", "ridge"), [(True, 1e-20), (False, 1e-9)])
def test_tiny_ridge_bounds_a_separating_combination_in_float32(one_case, ridge):
    X, y, strata = study(strata=30, sizes=(3, 5), one_case=one_case)
    X = np.round(8 * X) / 8
    separated = strata < 5
    X[:, 0] = y * separated
    mixed = X + np.outer(X[:, 1], [1, 0, 0])  # the first column less the second separates
    rest = Enumerated(X[~separated, 1:], y[~separated], strata[~separated]).fit()[0]

    # With beta = (t, rest[0] - t, rest[1]), each exchange of a case and a control costs exp(-t).
    odds = np.exp(X[:, 1:] @ rest)
    exchanges = np.bincount(strata, y / odds)[:5] @ np.bincount(strata, (1 - y) * odds)[:5]
    t = brentq(lambda t: np.log(exchanges) - t - np.log(ridge * (2 * t - rest[0])), 5, 100)
    actual = solve(mixed.astype(np.float32), MatchedSets(y, strata), ridge=ridge)
    assert_allclose(actual, [t, rest[0] - t, rest[1]], rtol=1e-4)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_solve_with_a_matrix_ridge_lowers_for_accelerators(platform):
    gradient = jax.grad(lambda ridge: solve(np.eye(6, 2), PAIRS, ridge=ridge).sum())
    assert (
        jax.export.export(jax.jit(gradient), platforms=[platform])(np.eye(2)).out_avals[0].ndim == 2
    )
