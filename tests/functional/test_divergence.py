"""`entropy`, `kl_divergence`, `mode` and straight-through draws, against enumeration."""

import runpy
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, softmax

from jclogit import entropy, kl_divergence, mode, sample
from tests.oracles import ROOT, subsets

NAN, OUT = np.nan, -np.inf
# The last row is padding.
PAIRS = [
    ([0.3, -1.2, 2.0, 0.0, NAN], [1.0, 0.5, -1.0, 0.2, NAN]),
    ([0.3, OUT, 2.0, 0.0, 9.0], [1.0, 0.5, -1.0, 0.2, OUT]),
    ([0.3, OUT, 2.0, OUT, NAN], [1.0, OUT, -1.0, OUT, 0.0]),
    ([0.3, -1.2, 2.0, 0.0, NAN], [1.0, OUT, -1.0, 0.2, NAN]),
    ([1e5, 1e5 + 1, 1e5 - 2, 1e5, NAN], [-1e4, -1e4, 1 - 1e4, 2 - 1e4, NAN]),
    ([1e6, 0.5, -0.5, -1e6, NAN], [3e4, 1.0, 2.0, -50.0, NAN]),
    ([OUT] * 5, [0.0] * 5),
]
WHERE = np.arange(5) < 4


def enumerated(eta, other, m):
    """The entropy and its gradient; the divergence and its two."""
    kept, zero = np.flatnonzero(np.isfinite(eta) & WHERE), np.zeros(5)
    if not 0 <= m <= len(kept):
        return -np.inf, zero, np.inf, zero, zero

    def distribution(eta):
        rows = np.flatnonzero(np.isfinite(eta) & WHERE)
        sets = subsets(4, m)
        sets = np.pad(sets[sets[:, rows].sum(1) == m], ((0, 0), (0, 1)))
        return sets, log_softmax(sets[:, rows] @ eta[rows])

    sets, own = distribution(eta)
    chance = np.exp(own)
    slopes = chance[:, None] * (sets - chance @ sets)
    if m and np.isneginf(other[kept]).any():
        return -chance @ own, -own @ slopes, np.inf, zero, zero
    wider, theirs = distribution(other)
    ratio = own - theirs[(wider @ sets.T == m).argmax(0)]
    change = np.exp(theirs) @ wider - chance @ sets
    return -chance @ own, -own @ slopes, chance @ ratio, ratio @ slopes, change


@pytest.mark.parametrize(
    ("path", "dtype"),
    [
        ({}, "f4"),
        ({"method": "recursion"}, "f8"),
        ({"max_cases": 2}, "f4"),
        ({"max_cases": 1}, "f4"),
    ],
)
def test_entropy_and_divergence(path, dtype):
    bound = path.get("max_cases", 5)
    cases = [(*np.array(pair, dtype), m) for pair in PAIRS for m in range(-1, bound + 1)]
    spoilt = [(np.array([NAN, 0, 0, 0, 0], dtype), np.zeros(5, dtype), 1)]

    def both(eta, other, m):
        h, slope = jax.value_and_grad(partial(entropy, **path))(eta, m, WHERE)
        kl, slopes = jax.value_and_grad(partial(kl_divergence, **path), (0, 1))(
            eta, other, m, WHERE
        )
        return h, slope, kl, *slopes

    with (
        jax.enable_x64(dtype == "f8"),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        found = jax.jit(jax.vmap(both))(*map(np.array, zip(*cases, *spoilt)))
    expected = zip(*(enumerated(a.astype(float), b.astype(float), m) for a, b, m in cases))
    tolerance = 1e-9 if dtype == "f8" else 3e-6
    for ours, theirs in zip(map(np.asarray, found), expected):
        assert ours.dtype == dtype
        assert_allclose(ours[:-1], theirs, rtol=tolerance, atol=tolerance)
    assert np.isnan(np.array([found[0], found[2]])[:, -1]).all()


def test_the_mode_is_the_first_of_the_likeliest_sets():
    eta = np.array([[1, 2, 1, OUT, NAN], [0, NAN, 1, 2, 0]])
    found = np.asarray(jax.jit(mode)(eta[:, None], np.arange(-1, 5), WHERE))
    sets = [subsets(3, m)[(subsets(3, m) @ eta[0, :3]).argmax()] for m in range(4)]
    assert_array_equal(found[0, 1:-1], np.pad(sets, ((0, 0), (0, 2))))
    assert found.dtype == bool and found[1].all() and found[0, [0, -1]].all()


def test_a_straight_through_draw_has_the_gradient_of_its_mean():
    eta, sets = np.array(PAIRS[1][0]), np.insert(subsets(3, 2), [1, 3], 0, axis=1)
    chance = softmax(sets @ np.maximum(eta, -99))
    centred = sets - chance @ sets

    @partial(jax.jacrev, has_aux=True)
    def draw(eta):
        y = sample(jax.random.key(0), eta, 2, WHERE, straight_through=True)
        return y, (y, sample(jax.random.key(0), eta, 2, WHERE))

    jacobian, (y, plain) = jax.jit(draw)(eta)
    assert y.dtype == np.float32 and y.sum() == 2
    assert_array_equal(y, plain)
    assert_allclose(jacobian, centred.T * chance @ centred, atol=1e-6)


def test_the_example_of_pairwise_inclusion():
    names = runpy.run_path(str(ROOT / "examples/pairwise_inclusion.py"))
    sets = subsets(len(names["eta"]), names["m"])
    chance = softmax(sets @ np.asarray(names["eta"]))
    assert_allclose(names["pairwise"], sets.T * chance @ sets, atol=1e-6)
    errors = sets @ np.asarray(names["expanded"]) - float(names["sales"].sum())
    assert_allclose(names["variance"], chance @ errors**2, rtol=1e-4)


def test_the_example_of_a_numpyro_distribution():
    names = runpy.run_path(str(ROOT / "examples/numpyro_distribution.py"))
    X, m, where, y = (np.asarray(names[name]) for name in ("X", "m", "where", "y"))
    beta, replicated = np.asarray(names["posterior"]["beta"]), np.asarray(names["replicated"])
    assert (abs(beta.mean(0) - names["true_beta"]) < 3.5 * beta.std(0)).all()
    assert ((replicated & where).sum(-1) == m).all() and not (replicated & ~where).any()
    for s, found in enumerate(np.asarray(names["pointwise"]).T[:10]):
        sets = subsets(where[s].sum(), m[s])
        values = log_softmax(sets @ X[s, where[s]] @ beta.T, 0)
        assert_allclose(found, values[(sets @ y[s, where[s]]).argmax()], atol=1e-5)
