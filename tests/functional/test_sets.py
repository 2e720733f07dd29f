"""`MatchedSets` and `solve`."""

import jax
import numpy as np
import optax
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

import jclogit
from jclogit import MatchedSets, solve
from tests.oracles import Enumerated, draw, study

pytestmark = pytest.mark.usefixtures("x64")
rng = np.random.default_rng(0)


@pytest.fixture(params=[True, False], ids=["one case", "many cases"])
def data(request):
    X, y, strata = study(strata=20, sizes=(2, 5), one_case=request.param)
    y[strata == 3], y[strata == 8] = 0, 1
    order = np.random.default_rng(0).permutation(len(y))
    return X[order], y[order], np.array([f"set {s}" for s in strata[order]], object)


def test_against_enumeration(data):
    X, y, strata = data
    sets = MatchedSets(y, strata)
    oracle = Enumerated(*data)
    beta = np.array([1, -1, 0.5])
    weights = rng.random(20)
    values, scores, information, _ = zip(*oracle.strata(beta))
    assert list(sets.labels) == sorted(set(strata))
    assert_allclose(sets.log_prob(np.stack([X @ beta] * 2)), [values] * 2, atol=1e-12)
    assert_allclose(sets.inclusion_probabilities(X @ beta), oracle.probabilities(beta))

    def value(beta, sets):
        return sets.log_likelihood(X @ beta, weights)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = jax.jit(lambda *a: (*jax.value_and_grad(value)(*a), jax.hessian(value)(*a)))(
            beta, sets
        )
    for ours, theirs in zip(found, (values, scores, -np.array(information))):
        assert_allclose(ours, np.tensordot(weights, theirs, 1))
    draws = np.asarray(sets.sample(jax.random.key(0), np.tile(X @ beta, (4_000, 1))))
    member = strata[:, None] == sets.labels
    assert_array_equal(1 * draws @ member, np.tile(y @ member, (4_000, 1)))
    assert_allclose(draws.mean(0), oracle.probabilities(beta), atol=0.035)


def test_minibatches_cover_each_stratum_once_in_a_few_shapes():
    sizes = np.r_[rng.integers(2, 5, 3_000), rng.integers(200, 300, 10)]
    strata = np.repeat(np.arange(len(sizes)), sizes)
    y = np.r_[True, strata[1:] != strata[:-1]]
    eta = rng.standard_normal(len(strata))
    sets, shapes, firsts = MatchedSets(y, strata), set(), []
    for seed in (0, jax.random.key(1), 0):
        epoch = list(sets.minibatches(128, seed))
        assert sorted(np.concatenate([rows[mask] for rows, _, mask in epoch])) == list(
            range(len(y))
        )
        total = sum(jclogit.log_prob(eta[rows], cases, mask).sum() for rows, cases, mask in epoch)
        assert_allclose(total, eta[y].sum() - np.log(np.bincount(strata, np.exp(eta))).sum())
        shapes |= {batch.rows.shape for batch in epoch}
        firsts.append(epoch[0].rows.tolist())
    assert len(shapes) == 2 and firsts[0] == firsts[2] != firsts[1]
    assert_allclose(sets.log_likelihood(eta), total)


@pytest.fixture(scope="module")
def ragged():
    """Many copies of a few small strata, and of a few larger ones with several cases."""
    rng = np.random.default_rng(1)
    n, m = np.repeat([2, 3, 14], [8, 8, 4]), np.repeat([1, 1, 3], [8, 8, 4])
    few = np.repeat(np.arange(20), n)
    X = rng.standard_normal((len(few), 2))
    y = draw(rng, X @ [0.5, -0.5], n, m)
    order = rng.permutation(1_500 * len(y))
    strata = (few + 20 * np.arange(1_500)[:, None]).ravel()[order]
    own = order % len(y)
    return X[own], y[own], strata, own, Enumerated(X, y, few)


def test_several_buckets(ragged):
    X, y, strata, own, oracle = ragged
    sets, beta = MatchedSets(y, strata), np.array([0.3, 1.0])
    values = np.tile([parts[0] for parts in oracle.strata(beta)], 1_500)
    weights = np.random.default_rng(0).random(30_000)
    assert_allclose(sets.log_prob(X @ beta), values)
    assert_allclose(sets.log_likelihood(X @ beta, weights), weights @ values)
    assert_allclose(sets.inclusion_probabilities(X @ beta), oracle.probabilities(beta)[own])
    drawn = np.asarray(sets.sample(jax.random.key(0), X @ beta))
    assert_array_equal(np.bincount(strata, drawn), np.bincount(strata, y))
    assert_allclose(np.bincount(own, drawn) / 1_500, oracle.probabilities(beta), atol=0.05)
    assert_allclose(solve(X, sets), oracle.fit()[0], rtol=1e-9)
    epoch = list(sets.minibatches(4_000, 0))
    assert len({batch.rows.shape for batch in epoch}) > 1
    each = [jclogit.log_prob(X[rows] @ beta, cases, mask).sum() for rows, cases, mask in epoch]
    assert_allclose(sum(each), values.sum())


def test_minibatch_training_weighs_every_bucket_alike(ragged):
    """With a tiny step, an epoch's change is the sum of its batches' gradients at the start."""
    X, y, strata, _, oracle = ragged
    steps = len(list(MatchedSets(y, strata).minibatches(5_000)))
    options = {"optimizer": optax.sgd(1e-9), "epochs": 1, "batch_size": 5_000}
    fit = jclogit.fit_predictor(
        X, y, strata, predictor=lambda beta, X: X @ beta, start=np.zeros(2), **options
    )
    assert_allclose(fit.params / steps / 1e-9, oracle.at(np.zeros(2))[1] / 20, rtol=1e-6)


def test_wrong_shapes(data):
    sets = MatchedSets(*data[1:])
    with pytest.raises(ValueError, match="eta must have one value for each"):
        sets.log_likelihood(data[0][:, :1])
    with pytest.raises(ValueError, match="each of the 20 strata"):
        sets.log_likelihood(data[0][:, 0], weights=data[1])


def test_solve_finds_the_maximizer(data):
    X, y, strata = data
    sets = MatchedSets(y, strata)
    beta = Enumerated(*data).fit()[0]
    assert_allclose(
        jax.vmap(solve, (0, None))(np.stack([X, -2 * X]), sets), [beta, -beta / 2], rtol=1e-9
    )
    ridged = np.asarray(solve(X, sets, ridge=np.array([0, 1, 5.0]), offset=X[:, 0] ** 2))
    assert_allclose(Enumerated(*data, X[:, 0] ** 2).at(ridged)[1], [0, 1, 5] * ridged, atol=1e-10)
    with (
        jax.enable_x64(False),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        assert_allclose(solve(X.astype(np.float32), sets), beta, atol=1e-5)


def test_solve_against_finite_differences(data):
    X, y, strata = data
    sets = MatchedSets(y, strata)
    fit = jax.jit(
        lambda X, offset, weights, ridge: solve(
            X, sets, offset=offset, weights=weights, ridge=ridge
        )
    )
    arguments = X, rng.standard_normal(len(y)), 1 + rng.random(20), 0.7
    check_grads(fit, arguments, order=1, modes=("fwd", "rev"), rtol=1e-6, eps=1e-5)
    if sets.max_cases == 1:
        check_grads(
            lambda ridge: fit(*arguments[:3], ridge), (0.7,), order=2, modes=("fwd",), rtol=1e-6
        )


def test_solve_gives_nan_without_a_maximum():
    sets = MatchedSets([1, 0, 1, 0], [0, 0, 1, 1])
    x = np.array([1, 0, 2, 0.0])
    assert np.isnan(solve(x, sets)).all() and np.isnan(solve(0 * x, sets)).all()
    assert np.isfinite(solve(x, sets, ridge=1e-3)).all()


def test_solve_in_float32_with_masking_offsets_and_dates():
    X, y, strata = study(one_case=True)
    X = np.round(2 * X)
    masked = (y == 0) & np.r_[True, strata[1:] != strata[:-1]]
    with jax.enable_x64(False):
        found = solve(X.astype(int) + 20_240_101, MatchedSets(y, strata), offset=-1e9 * masked)
    assert_allclose(found, Enumerated(X[~masked], y[~masked], strata[~masked]).fit()[0], atol=1e-5)


def test_max_cases_is_the_most_in_an_informative_stratum():
    y, strata = [1, 1, 0, 1, 0, 1, 1, 1], [0, 0, 0, 1, 1, 2, 2, 2]
    assert MatchedSets(y, strata).max_cases == 2 and MatchedSets(y[3:], strata[3:]).max_cases == 1


def test_traced_cases_are_refused_with_advice():
    y, strata, eta = np.array([1, 0, 0, 1]), np.array([0, 0, 1, 1]), np.zeros(4)
    for build in (lambda x: MatchedSets(x, strata), lambda x: MatchedSets(y, x)):
        with pytest.raises(TypeError, match="Build it outside jit"):
            jax.jit(build)(y)
    assert jax.eval_shape(MatchedSets.log_prob, MatchedSets(y, strata), eta).shape == (2,)
    assert jax.eval_shape(jclogit.log_prob, eta.reshape(2, 2), y.reshape(2, 2)).shape == (2,)


def test_a_matrix_for_a_ridge_and_tiny_ones_in_float32():
    X, y, strata = study(strata=20, sizes=(2, 5), one_case=True)
    sets, X = MatchedSets(y, strata), X.astype(np.float32)

    def fit(X, ridge):
        with jax.enable_x64(False):
            return np.asarray(solve(X, sets, ridge=ridge), float)

    smooth = np.diff(np.eye(3), axis=0).T @ np.diff(np.eye(3), axis=0)
    beta = fit(X, 2 * np.triu(smooth) - np.diag(np.diag(smooth)))  # the same quadratic form
    assert_allclose(Enumerated(X, y, strata).at(beta)[1], smooth @ beta, atol=1e-4)
    assert np.isnan(fit(X, -100 * (1 - np.eye(3)))).all()
    # The ridge alone shares an effect between a column and its double, as 1 to 2.
    single = Enumerated(X[:, :2], y, strata).fit()[0]
    found = fit(X[:, [0, 0, 1]] * [1, 2, 1], 1e-9 * np.eye(3))
    assert_allclose(found, [single[0] / 5, 2 * single[0] / 5, single[1]], atol=1e-5)
    # Its derivative is that of the model with one column for the two, sqrt(5) times as long.
    joined, doubled = X[:, :2] * np.array([5**0.5, 1]), X[:, [0, 0, 1]] * np.float32([1, 2, 1])
    beta = single / [5**0.5, 1]
    slope = -np.linalg.solve(Enumerated(joined, y, strata).at(beta)[2], beta)
    with jax.enable_x64(False):
        found = jax.grad(lambda ridge: solve(doubled, sets, ridge=ridge)[0])(1e-9)
    assert_allclose(found, slope[0] / 5**0.5, rtol=1e-3)
    # And it alone keeps a column that separates from running off.
    X[:, 0] = y * (strata < 5)
    beta = fit(X, 1e-10 * np.eye(3))
    assert_allclose(Enumerated(X, y, strata).at(beta)[1][0], 1e-10 * beta[0], rtol=1e-3)
    with pytest.raises(ValueError, match="one number, 3 or a 3 by 3 matrix"):
        fit(X, np.eye(2))
