"""Infinite log odds, invalid input, and the derivative of `log_prob` in `y`."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, logsumexp, softmax
from scipy.stats import chisquare

import jclogit
from jclogit import MatchedSets, inclusion_probabilities, log_esp, log_prob, mode, sample
from tests.oracles import subsets

INF = np.inf
LARGE = 1e6  # replaces +inf in the enumeration, where a result beyond 100 stands for infinity
KEY = jax.random.key(0)
LOG_ODDS = np.array(
    [
        [0.3, -1.2, 2.0, 0.0],
        [INF, -1.2, 0.5, 0.1],
        [INF, 0.4, INF, -0.7],
        [INF, INF, INF, 1.0],
        [INF, INF, INF, INF],
        [0.2, INF, -INF, 0.9],
    ]
)


def enumerate_distribution(eta, m):
    """Return every set of `m` cases, its log-probability, and the log normalizer."""
    sets = subsets(4, m)
    log_weights = sets @ np.clip(eta, -LARGE, LARGE)
    log_weights[sets[:, eta == -INF].any(1)] = -1e3 * LARGE
    return sets, log_softmax(log_weights), logsumexp(log_weights)


def convert_to_limit(value):
    return value if abs(value) < 100 else np.sign(value) * INF


def enumerate_results(eta, other, y):
    """Return what `evaluate_results` should. The gradient of an infinite loss is 0."""
    m = int(y.sum())
    sets, log_p, log_normalizer = enumerate_distribution(eta, m)
    log_q = enumerate_distribution(other, m)[1]
    p = np.exp(log_p)
    mean = p @ sets
    jacobian = p[:, None] * (sets - mean)
    observed = convert_to_limit(log_p[(sets @ y).argmax()])
    divergence = convert_to_limit(p @ (log_p - log_q))
    divergence = divergence if m <= (other > -INF).sum() else INF
    finite = np.isfinite(divergence)
    return {
        "log_esp": (convert_to_limit(log_normalizer), mean),
        "log_prob": (observed, (y - mean) * np.isfinite(observed)),
        "probabilities": (mean, jacobian.T @ sets),
        "entropy": (-p @ log_p, -log_p @ jacobian),
        "divergence": (divergence, (log_p - log_q) @ jacobian * finite),
        "divergence_in_other": (np.exp(log_q) @ sets - mean) * finite,
    }


def evaluate_results(options, eta, other, y):
    m = y.sum()
    probabilities = partial(inclusion_probabilities, m=m, **options)
    divergence, gradients = jax.value_and_grad(partial(jclogit.kl_divergence, **options), (0, 1))(
        eta, other, m
    )
    return {
        "log_esp": jax.value_and_grad(partial(log_esp, **options))(eta, m),
        "log_prob": jax.value_and_grad(partial(log_prob, **options))(eta, y),
        "probabilities": (probabilities(eta), jax.jacfwd(probabilities)(eta)),
        "entropy": jax.value_and_grad(partial(jclogit.entropy, **options))(eta, m),
        "divergence": (divergence, gradients[0]),
        "divergence_in_other": gradients[1],
    }


@pytest.mark.parametrize(
    "options", [{}, {"method": "recursion"}, {"max_cases": 3}, {"max_cases": 1}], ids=str
)
def test_infinite_log_odds_give_the_limits_of_values_and_derivatives(options):
    outcomes = np.concatenate([subsets(4, m) for m in range(options.get("max_cases", 4) + 1)])
    inputs = [
        (eta, other, y.astype(bool))
        for eta, other, y in itertools.product(LOG_ODDS, 0.5 * LOG_ODDS, outcomes)
        if y.sum() <= (eta > -INF).sum()
    ]
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        actual = jax.jit(jax.vmap(partial(evaluate_results, options)))(*map(np.array, zip(*inputs)))
    expected = jax.tree.map(lambda *x: np.array(x), *itertools.starmap(enumerate_results, inputs))
    for name, leaves in expected.items():
        jax.tree.map(partial(assert_allclose, atol=5e-6, err_msg=name), actual[name], leaves)


@pytest.mark.parametrize(("m", "padding"), [(1, 0), (2, 0), (2, 70)])
def test_samples_and_modes_with_infinite_log_odds(m, padding):
    eta = np.pad(LOG_ODDS, ((0, 0), (0, padding)), constant_values=INF)
    where = np.arange(4 + padding) < 4
    draws = np.asarray(sample(KEY, np.tile(eta, (3_000, 1, 1)), m, where))
    modes = np.asarray(mode(eta, m, where))
    assert not draws[..., 4:].any()
    for index, log_odds in enumerate(LOG_ODDS):
        sets, log_p, _ = enumerate_distribution(log_odds, m)
        support = log_p > -100
        counts = (draws[:, index, None, :4] == sets[support]).all(-1).sum(0)
        assert counts.sum() == 3_000
        if support.sum() > 1:
            assert chisquare(counts, 3_000 * softmax(log_p[support])).pvalue > 1e-3
        assert_array_equal(modes[index, :4], sets[log_p.argmax()])


def test_matched_sets_with_infinite_log_odds():
    sets = MatchedSets([1, 1, 0, 0, 1, 0], [0, 0, 0, 1, 1, 1])
    eta = np.array([INF, np.log(3), 0, 0, INF, INF])
    assert_allclose(sets.log_prob(eta), np.log([0.75, 0.5]), rtol=1e-6)
    assert_allclose(sets.inclusion_probabilities(eta), [1, 0.75, 0.25, 0, 0.5, 0.5], rtol=1e-6)
    assert_allclose(jax.grad(sets.log_likelihood)(eta), [0, 0.25, -0.25, 0, 0.5, -0.5], atol=1e-6)
    cases = np.asarray(sets.sample(KEY, eta))
    assert cases[0] and not cases[3] and cases.sum() == 3
    with pytest.raises(ValueError, match="exists in 1 stratum: eta has NaN"):
        sets.sample(KEY, np.where(eta == np.log(3), np.nan, eta))


@pytest.mark.parametrize("first", [0.5, INF])
def test_straight_through_log_prob_has_the_gradient_of_its_expectation(first):
    logits = np.array([first, -1.0, 2.0, 0.0])
    prior = np.array([first, 0.0, -1.0, 2.0])

    def compute_loss(logits):
        return log_prob(prior, sample(KEY, logits, 2, straight_through=True))

    sets, log_p, _ = enumerate_distribution(logits, 2)
    p = np.exp(log_p)
    expected = (p * enumerate_distribution(prior, 2)[1]) @ (sets - p @ sets)
    assert_allclose(jax.jit(jax.grad(compute_loss))(logits), expected, atol=1e-6)


def test_log_prob_is_bilinear_in_y_and_eta():
    eta = np.array([0.3, -INF, 2.0, np.nan])
    evaluate = partial(log_prob, where=~np.isnan(eta))
    y = np.array([1.0, 0, 0, np.nan])
    assert_allclose(jax.jacfwd(evaluate, 1)(eta, y), [0.3, 0, 2, 0])
    assert_allclose(jax.jacfwd(jax.grad(evaluate), 1)(eta, y), np.diag([1, 0, 1, 0]))


FUNCTIONS_OF_COUNT = [
    log_esp,
    inclusion_probabilities,
    jclogit.entropy,
    lambda eta, m: jclogit.kl_divergence(eta, eta, m),
    mode,
    partial(sample, KEY),
    partial(sample, KEY, straight_through=True),
]


@pytest.mark.parametrize("function", FUNCTIONS_OF_COUNT)
def test_fractional_count_raises_if_concrete_and_is_nan_if_traced(function):
    eta = LOG_ODDS[0, :2]
    almost_one = np.nextafter(np.float32(1), np.float32(0))
    for m in (almost_one, jnp.asarray(almost_one), 1 + 1e-12, [1, 0.5], np.nan, INF):
        with pytest.raises(ValueError, match=r"whole number.*jnp.round\(m\)"):
            function(eta, m)
        with pytest.raises(ValueError, match="whole number"):
            jax.eval_shape(partial(lambda m, eta: function(eta, m), m), eta)
    traced = np.asarray(jax.jit(function)(eta, np.array([almost_one, np.nan, INF, 1], "f4")))
    assert np.isnan(traced[:3]).all() and np.isfinite(traced[3]).all()


def test_rounding_the_count_gives_a_boolean_draw():
    m = np.nextafter(np.float32(2), np.float32(0))
    cases = jax.jit(lambda m: mode(LOG_ODDS[0], jnp.round(m).astype(int)))(m)
    assert cases.dtype == bool and cases.tolist() == [True, False, True, False]
    assert mode(LOG_ODDS[0], jnp.array(2.0)).dtype == bool


@pytest.mark.parametrize("choose", [mode, partial(sample, KEY)], ids=["mode", "sample"])
def test_invalid_draws_raise_if_concrete_and_are_marked_if_traced(choose):
    eta = np.array([[0, np.nan, 1, 0], [0, -INF, -INF, 0], [0, 1, 2, 0], [0, 1, 2, 0]])
    where = np.arange(4) < 3
    m = jnp.array([1, 2, -1, 2])
    with pytest.raises(ValueError, match=r"exists in 3 strata.*where=.*m=0"):
        choose(eta, m, where)
    with pytest.raises(ValueError, match="m must be from 0 to 4"):
        jax.eval_shape(lambda eta: choose(eta, 5), eta)
    marked = np.asarray(jax.jit(choose)(eta, m, where))
    assert marked[:3].all() and marked[3].sum() == 2
    repaired = choose(eta, jnp.array([1, 0, 0, 2]), where & ~np.isnan(eta))
    assert_array_equal(repaired.sum(1), [1, 0, 0, 2])


def test_straight_through_draws_are_nan_for_invalid_input():
    eta = np.array([[np.nan, 0, 0], [0, -INF, -INF], [0, 0, 0], [0, 0, 0]])
    draws = sample(KEY, eta, np.array([0, 2, 3, 2]), max_cases=2, straight_through=True)
    assert np.isnan(draws[:3]).all() and draws[3].sum() == 2
    with pytest.raises(ValueError, match="above max_cases=2"):
        sample(KEY, eta[2], 3, max_cases=2)
    with pytest.raises(ValueError, match="above max_cases"):
        sample(KEY, eta[2], jnp.array(3), max_cases=2)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_every_kernel_lowers_for_accelerators(platform):
    def evaluate(eta, y):
        kernels = [{}, {"method": "recursion"}, {"max_cases": 2}, {"max_cases": 1}]
        values = [jax.grad(partial(log_prob, **options))(eta, y) for options in kernels]
        return values, sample(KEY, eta, y.sum()), mode(eta, y.sum())

    traced = jax.jit(evaluate).trace(LOG_ODDS[1], np.eye(4)[0])
    assert "callback" not in traced.lower(lowering_platforms=(platform,)).as_text()
