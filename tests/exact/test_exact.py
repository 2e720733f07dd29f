import re
from collections import Counter
from fractions import Fraction
from itertools import product
from math import comb

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq
from scipy.special import gammaln, logsumexp, softmax
from scipy.stats import beta as beta_distribution
from scipy.stats import binom, chisquare

import jclogit
from jclogit import exact
from jclogit.exact import box, line
from jclogit.exact.chain import Chain
from jclogit.exact.polynomials import Polynomial, windows
from tests.oracles import R, infert, study, subsets


def assignments(y, strata):
    sets = [subsets(np.sum(strata == s), int(y[strata == s].sum())) for s in np.unique(strata)]
    return np.array([np.concatenate(choice) for choice in product(*sets)])


def small(seed):
    X, y, strata = study(seed, strata=4, sizes=(2, 6))
    return np.c_[X[:, 0] > 0, np.round(X[:, 1]), X[:, 2] > 0.3], y, strata


def pairs(b, c):
    return [1, 0] * b + [0, 1] * c, [1, 0] * (b + c), np.arange(2 * (b + c)) // 2


def from_tables(tables):
    x, y = (
        np.repeat(cell * len(tables), np.ravel(tables)) for cell in ([1, 1, 0, 0], [1, 0, 1, 0])
    )
    return x, y, np.repeat(np.arange(len(tables)), np.sum(tables, axis=1))


def test_counts_by_hand():
    found = exact.distribution([0, 1, 1, 2], [1, 1, 0, 0], [0] * 4)
    assert (found.support.tolist(), found.counts.tolist(), found.observed) == (
        [1, 2, 3],
        [2, 2, 2],
        0,
    )
    assert_allclose(found.probabilities(np.log(2)), np.array([1, 2, 4]) / 7)


@pytest.mark.parametrize("seed", range(12))
def test_against_brute_force(seed):
    X, y, strata = small(seed)
    X = X * [1, 0.1, 2.5] + [0, 1000, -1 / 3]
    T = (assignments(y, strata) @ X).round(6)
    observed = (y @ X).round(6)
    assert_allclose(exact.sufficient_statistic(X, y, strata), y @ X)
    for term in (None, 0, "x1"):
        column = {None: slice(None), 0: 0, "x1": 1}[term]
        given = (
            np.ones(len(T), bool) if term is None else np.delete(observed == T, column, 1).all(1)
        )
        support, counts = np.unique(T[given][:, column], axis=0, return_counts=True)
        found = exact.distribution(X, y, strata, term=term)
        assert_allclose(found.support, support, atol=1e-6)
        assert_array_equal(found.counts, counts)
        assert_allclose(found.support[found.observed], observed[column], atol=1e-6)


@pytest.mark.parametrize("weight", [0, 40])
@pytest.mark.parametrize("given", [0, 1, 2])
def test_dense_tables_and_the_sparse_chain_against_integer_arithmetic(given, weight):
    rng = np.random.default_rng(given)
    terms = [np.unique(rng.integers(0, 3, (4, 3)), axis=0) for _ in range(36 if given == 2 else 18)]
    target = sum(points[1, :given] for points in terms)
    counts = Counter({(0, 0, 0): 1})
    for points in terms:
        grown = Counter()
        for total, count in counts.items():
            for k, point in enumerate(points.tolist()):
                grown[total[0] + point[0], total[1] + point[1], total[2] + point[2]] += count * (
                    k + 1
                )
        counts = Counter({t: c for t, c in grown.items() if all(a <= b for a, b in zip(t, target))})
    expected = sorted((t, c) for t, c in counts.items() if t[:given] == tuple(target))
    factors = [Polynomial(points, np.log(np.arange(len(points)) + 1) + weight) for points in terms]
    for found in (
        box.product(box.boxes(factors, target), target),
        Chain(factors, *windows(factors, target)).product(),
    ):
        assert found.points.tolist() == [list(t) for t, _ in expected]
        assert_allclose(
            found.log_counts - weight * len(terms),
            np.log([float(c) for _, c in expected]),
            atol=1e-10,
        )


@pytest.mark.parametrize("seed", range(6))
def test_convolution_of_rough_sequences_with_holes(seed):
    rng = np.random.default_rng(seed)
    a, b = (rng.standard_normal(n) * 4.0**seed - (np.arange(n) - 70) ** 2 / 3 for n in (300, 170))
    a[rng.random(300) < 0.5], b[rng.random(170) < 0.9] = -np.inf, -np.inf
    expected = np.full(469, -np.inf)
    np.logaddexp.at(expected, np.add.outer(np.arange(300), np.arange(170)), np.add.outer(a, b))
    assert_allclose(line.convolve(a, b), expected, atol=1e-10, rtol=1e-13)


def test_far_tails_keep_their_relative_accuracy():
    result = exact.infer(*pairs(2_290, 560))
    tail = float(Fraction(sum(comb(2_850, k) for k in range(561)), 2**2_850))
    assert 1e-300 < tail < 1e-240
    assert_allclose([result.test("greater"), result.pvalue], [tail, 2 * tail], rtol=1e-9)
    k = np.arange(2_851)
    assert_allclose(
        result.distribution.log_counts,
        gammaln(2_851) - gammaln(k + 1) - gammaln(2_851 - k),
        atol=1e-9,
    )


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("mantelhaen", from_tables(R["exact"]["tables"])),
        ("fisher", from_tables([[12, 5, 7, 19]])),
        ("binom", pairs(14, 5)),
    ],
)
def test_pvalues_against_r(name, data):
    result = exact.infer(*data)
    for side, expected in R["exact"][name].items():
        assert_allclose(result.test(side.replace(".", "-")), expected, rtol=1e-10)
    assert_allclose(result.estimate, jclogit.fit(*data).params, rtol=1e-9)


def test_pairs_have_clopper_pearson_limits():
    result = exact.infer(*pairs(14, 5))
    limits = beta_distribution.ppf([0.05, 0.95], [14, 15], [6, 5])
    assert_allclose(result.conf_int(0.1), np.log(limits / (1 - limits)), rtol=1e-10)
    assert_allclose(
        result.test("greater", mid_p=True), binom.sf(14, 19, 0.5) + binom.pmf(14, 19, 0.5) / 2
    )
    assert_allclose(result.test(mid_p=True), 2 * result.test("greater", mid_p=True))
    assert_allclose(result.test("greater", mid_p=True, null=result.conf_int(mid_p=True)[0]), 0.025)


@pytest.mark.parametrize("side", [1, -1])
def test_at_the_edge_the_estimate_is_median_unbiased(side):
    result = exact.infer(*pairs(*(7, 0)[::side]))
    chances = np.array([0.5, 0.025]) ** (1 / 7)
    estimate, limit = side * np.log(chances / (1 - chances))
    assert result.median_unbiased and "median-unbiased" in repr(result)
    assert_allclose([result.estimate, *result.conf_int()[::side]], [estimate, limit, side * np.inf])


@pytest.mark.parametrize("mid_p", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_the_doubled_tail_is_the_test_of_the_interval(seed, mid_p):
    X, y, strata = small(seed)
    result, T = exact.infer(X[:, 1], y, strata), (assignments(y, strata) - y) @ X[:, 1]
    for null in (-2, -0.5, 0, 1, 3):
        tails = softmax(null * T) @ (np.c_[T < 0, T > 0] + (T == 0)[:, None] / (1 + mid_p))
        pvalue = result.test("doubled", mid_p=mid_p, null=null)
        assert_allclose(pvalue, min(2 * tails.min(), 1))
        for alpha in (0.05, pvalue * 0.999, min(pvalue * 1.001, 0.999)):
            low, high = result.conf_int(alpha, mid_p=mid_p)
            assert (pvalue < alpha) == (not low <= null <= high)


def test_each_printed_interval_has_its_own_pvalue():
    """Sets of 1:9 with one exposed row, the case in 4 of 12."""
    result = exact.infer(*from_tables([[1, 0, 0, 9]] * 4 + [[0, 1, 1, 8]] * 8))
    tail, own = binom.sf(3, 12, 0.1), binom.pmf(4, 12, 0.1)
    (low, pvalue), (mid_low, mid) = np.array(
        re.findall(r"(\S+) to .* = (\S+)", repr(result)), float
    )
    assert_allclose([result.pvalue, pvalue, mid], [tail, 2 * tail, 2 * tail - own], rtol=1e-3)
    assert result.pvalue < 0.05 < pvalue and low < 1 < mid_low


def test_nuisance_terms_from_a_formula():
    data = infert().query("stratum % 12 == 1")
    result = exact.infer("case ~ spontaneous + induced + strata(stratum)", data, term="spontaneous")
    data = data.sort_values("stratum")
    every = assignments(data.case.to_numpy(), data.stratum.to_numpy())
    T = (every @ data.spontaneous)[
        every @ data.induced == data.case @ data.induced
    ] - data.case @ data.spontaneous
    lower = brentq(lambda b: softmax(b * T) @ (T >= 0) - 0.025, -20, 20, xtol=1e-13)
    assert_allclose([result.test("greater"), result.conf_int()[0]], [np.mean(T >= 0), lower])


def test_a_strong_effect_in_many_sets():
    """Sets of 1:4 with one or two exposed rows: T is the sum of two binomials."""
    tables = (
        [[1, 0, 0, 4]] * 2_000
        + [[0, 1, 1, 3]] * 4_000
        + [[1, 1, 0, 3]] * 2_300
        + [[0, 2, 1, 2]] * 1_700
    )
    result = exact.infer(*from_tables(tables))
    k = np.arange(6_001)

    def log_tail(b):
        one = np.exp(b) / (np.exp(b) + 4)
        two = 2 * np.exp(b) / (2 * np.exp(b) + 3)
        return logsumexp(binom.logpmf(k, 6_000, one) + binom.logsf(4_299 - k, 4_000, two))

    assert_allclose(
        result.conf_int()[0],
        brentq(lambda b: log_tail(b) - np.log(0.025), 0.5, 1, xtol=1e-13),
        rtol=1e-9,
    )
    assert_allclose(np.log(result.test("greater")), log_tail(0), rtol=1e-9)


def test_a_degenerate_distribution():
    x, y, strata = pairs(3, 1)
    with pytest.warns(jclogit.DegenerateWarning):
        result = exact.infer(np.c_[x, x], y, strata, term=0)
    assert result.degenerate and result.pvalue == 1 and np.isnan(result.estimate)
    assert result.conf_int().tolist() == [-np.inf, np.inf] and "degenerate" in repr(result)


def test_draws_are_uniform_over_labelled_rows():
    drawn = exact.sample_assignments([0, 1, 1, 2], [1, 1, 0, 0], [0] * 4, draws=4_000)
    assert_allclose(drawn.mean(0), [1, 0.5, 0.5, 0], atol=0.03)
    drawn = exact.sample_assignments([0, 1, 1, 1, 2], [1, 0, 0, 0, 1], [0] * 5, draws=4_000)
    assert_allclose(np.mean(drawn[:, 1:4].sum(1) == 2), 3 / 4, atol=0.025)


@pytest.mark.parametrize("seed", range(3))
def test_draws_against_brute_force(seed):
    X, y, strata = small(seed)
    every, code = assignments(y, strata), 2 ** np.arange(len(y))
    allowed = every[(every @ X[:, :2] == y @ X[:, :2]).all(1)] @ code
    order = np.random.default_rng(0).permutation(len(y))
    drawn = exact.sample_assignments(X[order, :2], y[order], strata[order], draws=30 * len(allowed))
    found, counts = np.unique(drawn @ code[order], return_counts=True)
    assert_array_equal(found, np.sort(allowed))
    assert chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("alternative", ["two-sided", "less", "greater"])
def test_the_permutation_test_against_brute_force(alternative):
    X, y, strata = study(3, strata=5, sizes=(2, 5))
    T = (assignments(y, strata) - y) @ X[:, 0]
    extreme = {
        "less": T <= 1e-12,
        "greater": T >= -1e-12,
        "two-sided": abs(T - T.mean()) >= abs(T.mean()) - 1e-12,
    }
    test = exact.permutation_test(X[:, 0], y, strata, alternative=alternative)
    assert abs(test.pvalue - extreme[alternative].mean()) < 4 * test.std_error < 0.021


def test_refusals():
    X, y, strata = study(strata=400, p=8, one_case=True)
    with pytest.raises(
        exact.TooLarge, match=r"column x0 is continuous.*permutation_test.*firth=True"
    ):
        exact.infer(X[:, 0], y, strata)
    with pytest.raises(exact.TooLarge, match=r"limit is 1\.5 GB"):
        exact.infer(X > 0, y, strata, term=0)
    with pytest.raises(ValueError, match="term must name"):
        exact.infer(X > 0, y, strata)
    with pytest.raises(ValueError, match="one covariate"):
        exact.permutation_test(X, y, strata)
    with pytest.raises(ValueError, match="no offset"):
        exact.infer("case ~ induced + offset(age) + strata(stratum)", infert())


@pytest.mark.parametrize(
    "x",
    [
        np.float32([1, 0, 5, 0, 1e7, 1e7]),
        [1, 0, 5, 0, 10**14, 10**14],
        np.float32([120.1, 135.4, 98.7, 160.2, 9, 9]),
        [1 / 3, 0, 5 / 3, 0, 7, 7],
    ],
)
def test_grids_are_found_without_merging_values(x):
    assert exact.distribution(x, [1, 0] * 3, np.arange(6) // 2).counts.tolist() == [2, 2, 2, 2]


def test_a_support_that_is_mostly_gaps():
    x = np.zeros(3_000)
    x[::2] = 1, 3, *[300] * 1_498
    found = exact.distribution(x, np.arange(3_000) % 2 == 0, np.arange(3_000) // 2)
    assert_allclose(
        found.probabilities(),
        np.repeat(binom.pmf(np.arange(1_499), 1_498, 0.5), 4) / 4,
        rtol=1e-8,
        atol=1e-290,
    )


def test_an_outlier_in_float32_does_not_round_other_strata_to_its_grid():
    x = np.float32([0.3, 1.7, 2.2, 0.1, 0.9, 0.4, 9_999_999, 0.5])
    with pytest.raises(jclogit.exact.TooLarge, match="grid is too fine"):
        jclogit.exact.distribution(x, [1, 0] * 4, np.arange(8) // 2)
