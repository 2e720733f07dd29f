import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax
from scipy.stats import chisquare

from jclogit import MatchedSets, inclusion_probabilities, log_esp, log_prob, sample
from tests.oracles import subsets

ETA = np.array([0.3, -1.2, 2.0, 0.0, 0.7, -0.4])
PATHS = [{}, {"method": "recursion"}, {"max_cases": 4}, {"max_cases": 1}]


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    with (
        jax.enable_x64(request.param == "float64"),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        yield np.dtype(request.param)


@pytest.mark.parametrize("path", PATHS)
def test_three_derivatives_are_the_cumulants(dtype, path):
    m = min(path.get("max_cases", 3), 3)
    sets, where = subsets(6, m), np.arange(7) < 6
    chance = softmax(sets @ ETA)
    centred = np.pad(sets - chance @ sets, [(0, 0), (0, 1)])
    eta = np.append(ETA, np.nan).astype(dtype)
    y = np.append(sets[2], np.nan).astype(dtype)

    @jax.jit
    def everything(eta, m, y):
        def normalizer(eta):
            return log_esp(eta, m, where, **path)

        def likelihood(eta):
            return log_prob(eta, y, where, **path)

        along = jax.jvp(likelihood, (eta,), (eta,))[1]
        hessian = jax.jacrev(lambda eta: inclusion_probabilities(eta, m, where, **path))(eta)
        third = jax.jacfwd(jax.hessian(likelihood))(eta)
        return (
            *jax.value_and_grad(normalizer)(eta),
            along,
            jax.hessian(normalizer)(eta),
            hessian,
            third,
        )

    second = np.einsum("k,ki,kj", chance, centred, centred)
    third = np.einsum("k,ki,kj,kl", chance, centred, centred, centred)
    expected = (
        logsumexp(sets @ ETA),
        np.append(chance @ sets, 0),
        centred[2, :6] @ ETA,
        second,
        second,
        -third,
    )
    for found, value in zip(everything(eta, m, y), expected):
        assert found.dtype == dtype
        assert_allclose(found, value, atol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("path", PATHS[:3])
def test_edges(dtype, path):
    eta = np.array([0.5, -np.inf, 1.5, np.nan], dtype)
    where, m = np.arange(4) < 3, np.arange(-1, 5, dtype=np.int32)
    both = jax.jit(
        jax.vmap(jax.value_and_grad(lambda eta, m: log_esp(eta, m, where, **path)), (None, 0))
    )
    values, gradients = both(eta, m)
    assert_allclose(values, [-np.inf, 0, np.logaddexp(0.5, 1.5), 2, -np.inf, -np.inf], atol=1e-6)
    one = softmax([0.5, -np.inf, 1.5, -np.inf])
    assert_allclose(gradients, [[0] * 4, [0] * 4, one, [1, 0, 1, 0], [0] * 4, [0] * 4], atol=1e-6)
    y = np.array([[0, 0, 0, 1], [1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]], bool)
    where = np.array([where] * 3 + [[False] * 4])
    values, gradients = jax.jit(
        jax.vmap(jax.value_and_grad(lambda *a: log_prob(*a, **path)), (None, 0, 0))
    )(eta, y, where)
    assert_array_equal(values, [0, 0, -np.inf, 0])
    assert not np.asarray(gradients).any()


def test_one_case_edges_and_a_broken_bound(dtype):
    eta = np.array([[0.5, -np.inf, 1.5]] * 3 + [[-np.inf] * 3] * 2, dtype)
    m = np.array([0, 1, 2, 0, 1], np.int32)
    values, gradients = jax.vmap(jax.value_and_grad(lambda *a: log_esp(*a, max_cases=1)))(eta, m)
    assert_allclose(values, [0, np.logaddexp(0.5, 1.5), np.nan, 0, -np.inf], rtol=1e-6)
    assert not np.asarray(gradients)[[0, 3, 4]].any()
    assert np.isnan(log_prob(eta[0], jnp.array([1, 0, 1]), max_cases=1))
    assert_array_equal(log_esp(np.array([[np.nan, 0], [np.inf, 0]], dtype), 0), [np.nan, 0])
    assert jax.eval_shape(log_esp, np.zeros((0, 40), dtype), m[:0]).shape == (0,)


def test_the_bound_compiles_to_a_softmax():
    def text(**bound):
        return jax.jit(jax.grad(lambda *a: log_esp(*a, **bound))).lower(ETA, 1).as_text()

    assert "while" in text() and "while" not in text(max_cases=1)


def test_invalid_input():
    assert np.isnan(log_prob(ETA[:3], np.array([2, 0, 0]))) and np.isnan(
        log_esp(np.array([0, np.nan, 1]), 2)
    )
    assert log_esp(ETA, 2**40) == -np.inf and log_esp(np.zeros(0), 0) == 0
    with pytest.raises(ValueError, match=r"eta is \(2, 3\), m is \(3,\)"):
        log_esp(ETA.reshape(2, 3), np.ones(3, int))


def test_rows_never_broadcast():
    y, where, key = subsets(6, 2)[3], np.ones(6, bool), jax.random.key(0)
    calls = [
        lambda eta, where: log_prob(eta, y, where),
        lambda eta, where: log_esp(eta, 2, where),
        lambda eta, where: inclusion_probabilities(eta, 2, where),
        lambda eta, where: sample(key, eta, 2, where),
    ]
    for call in calls:
        for eta, mask in [(ETA[:, None], where), (ETA, where[:, None]), (ETA[:1], where)]:
            with pytest.raises(ValueError, match=r"one length: eta is .*x\[..., 0\]"):
                jax.jit(call)(eta, mask)
    for eta, cases in [(ETA[:, None], y), (ETA, y[:, None]), (ETA, 1), (ETA, np.array(1))]:
        with pytest.raises(ValueError, match="one length"):
            log_prob(eta, cases)
    with pytest.raises(ValueError, match=r"Pass eta\[..., 0\]"):
        MatchedSets(y, np.zeros(6)).log_likelihood(ETA[:, None])
    expected = y @ ETA - logsumexp(subsets(6, 2) @ ETA)
    assert_allclose(log_prob(np.tile(ETA, (2, 1)), y, True), [expected] * 2, rtol=1e-5)


def test_float32_at_ten_thousand_rows():
    rng, n = np.random.default_rng(0), 10_000
    eta, y = [], []
    for m in (1, 2, 30, 2_500, 5_000, 9_999):
        for scale, lead, shift in [(0, 0, 0), (1, 0, 1e3), (20, 0, 0), (1, 12, 0), (1, 25, -1e3)]:
            y.append(rng.permutation(n) < m)
            eta.append(scale * rng.standard_normal(n) + lead * y[-1] + shift)
    eta, y = np.array(eta, np.float32), np.array(y)
    found = np.asarray(log_prob(eta, y))
    with jax.enable_x64(True):
        exact = np.asarray(log_prob(eta.astype(float), y, method="recursion"))
    assert found.dtype == np.float32 and found.max() <= 0
    assert np.max(abs(found - exact) / np.maximum(1, abs(exact))) < 1e-5


def test_bfloat16_accumulates_in_float32():
    eta = jax.random.normal(jax.random.key(0), (3_000,), jnp.bfloat16)
    value, gradient = jax.value_and_grad(log_esp)(eta, 700)
    assert (value.dtype, gradient.dtype) == (jnp.float32, jnp.bfloat16)
    assert_allclose(value, log_esp(eta.astype(jnp.float32), 700), rtol=1e-6)


@pytest.mark.parametrize("padding", [0, 70])
@pytest.mark.parametrize("m", [1, 2, 4])
def test_samples_against_enumeration(dtype, m, padding):
    eta = np.pad(ETA, (0, padding), constant_values=np.nan).astype(dtype)
    totals, where = np.full(20_000, m, np.int32), np.arange(len(eta)) < 6
    cases = np.asarray(sample(jax.random.key(m), eta, totals, where, max_cases=4 if m > 1 else 1))
    sets, code = subsets(6, m), 2 ** np.arange(6)
    counts = np.bincount(cases[:, :6] @ code, minlength=64)[(sets @ code).astype(int)]
    assert counts.sum() == 20_000 and not cases[:, 6:].any()
    assert chisquare(counts, 20_000 * softmax(sets @ ETA)).pvalue > 1e-3


def test_samples_from_ten_thousand_rows():
    eta = 2 * np.random.default_rng(0).standard_normal(10_000)
    m = np.array([0, 10_000, 10_001, 3] + [2_500] * 60)
    cases = np.asarray(jax.jit(sample)(jax.random.key(0), eta, m))
    assert_array_equal(cases.sum(1), np.minimum(m, 10_000))  # an invalid draw is all True
    chance = np.asarray(inclusion_probabilities(eta, 2_500))
    assert abs((cases[4:].mean(0) - chance) @ eta) < 4 * np.sqrt(
        chance * (1 - chance) @ eta**2 / 60
    )


@pytest.mark.parametrize("n", [12, 300])
def test_samples_whose_rows_lie_far_apart(n):
    """Eight rows can be cases. They fall in different blocks, and on both sides of the table."""
    rows, own = np.linspace(0, n - 1, 8).astype(int), np.append(ETA, [1.0, -0.8])
    eta, m = np.full(n, -np.inf, np.float32), np.repeat([3, 6], 6_000)
    eta[rows] = own + 1_000
    cases = np.asarray(sample(jax.random.key(0), eta, m))
    assert_array_equal(cases.sum(1), m)
    for total in (3, 6):
        sets = subsets(8, total)
        counts = (cases[m == total][:, rows] @ sets.T == total).sum(0)
        assert chisquare(counts, 6_000 * softmax(sets @ own)).pvalue > 1e-3


def test_a_bound_or_a_raw_key_leaves_the_draws_alone():
    eta, key = np.tile(ETA, (50, 1)), jax.random.key(0)
    traced = sample(jax.random.key_data(key), eta, jnp.array(4))
    assert_array_equal(sample(key, eta, 4), traced)
    with pytest.raises(ValueError, match="one key"):
        sample(jax.random.split(key, 50), eta, 4)
    with pytest.raises(ValueError, match="static_argnames"):
        jax.jit(sample)(key, eta, 4, straight_through=True)
    static = jax.jit(sample, static_argnames="straight_through")
    assert static.eval_shape(key, eta, 1, straight_through=True).dtype == np.float32
