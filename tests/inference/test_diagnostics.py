"""Residuals, influence, concordance, goodness of fit and the bootstrap."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import binom, chisquare

import jclogit
from tests.oracles import Enumerated, R, draw, reference, study


@pytest.fixture(params=[True, False], ids=["one case", "many cases"])
def data(request):
    return study(one_case=request.param)


def test_against_enumeration(data):
    result, oracle = jclogit.fit(*data), Enumerated(*data)
    _, scores, information, _ = zip(*oracle.strata(result.params))
    chance = oracle.probabilities(result.params)
    assert_allclose(result.residuals(), data[1] - chance)
    assert_allclose(
        result.residuals("pearson"), (data[1] - chance) / np.sqrt(chance * (1 - chance))
    )
    assert_allclose(result.scores(), scores)
    assert_allclose(
        result.influence().leverage, np.einsum("spq,pq->s", information, result.cov_params())
    )
    assert_allclose(result.prsquared, 1 - result.llf / oracle.at(np.zeros(3))[0])
    assert_allclose(result.deviance, -2 * oracle.fit()[2])


def test_against_r():
    result = jclogit.clogit("y ~ x + z + strata(set)", reference("one_to_m"))
    assert_allclose(result.scores().loc[range(1, 81)], R["one_case"]["scores"], atol=1e-8)
    assert_allclose(result.concordance(), R["one_case"]["concordance"])


def test_influence_against_refits(data):
    strata, result = data[2], jclogit.fit(*data)
    changes = np.array(
        [result.params - jclogit.fit(*(a[strata != s] for a in data)).params for s in result.strata]
    )
    influence = result.influence()
    assert abs(influence.dfbeta - changes).max() < 0.06 * abs(changes).max()
    distances = np.sum(changes @ np.linalg.inv(result.cov_params()) * changes, axis=1) / 3
    assert_allclose(influence.cooks_distance, distances, rtol=0.15)


def test_concordance_with_ties(data):
    X, y, strata = np.sign(data[0]), *data[1:]
    result = jclogit.fit(X, y, strata)
    gap = np.subtract.outer(*[(X @ result.params).round(10)] * 2)[
        (strata[:, None] == strata) & (y[:, None] > y)
    ]
    assert_allclose(result.concordance(), np.mean((np.sign(gap) + 1) / 2))


@pytest.mark.parametrize(
    ("square", "runs", "low", "high"), [(0, 300, 0.02, 0.085), (0.5, 20, 0.85, 1)]
)
def test_goodness_of_fit_holds_its_level_and_sees_an_omitted_square(square, runs, low, high):
    rng = np.random.default_rng(0)
    n = np.full(120, 4)
    m = np.resize([1, 2], 120)
    pvalues = []
    for seed in range(runs):
        X = rng.standard_normal((480, 2))
        y = draw(rng, X @ [0.8, 0.2] + square * X[:, 0] ** 2, n, m)
        test = jclogit.fit(X, y, np.arange(480) // 4).goodness_of_fit(simulations=99, seed=seed)
        pvalues.append(test.pvalue)
    assert low <= np.mean(np.array(pvalues) <= 0.05) <= high
    assert test.table.rows.tolist() == [48] * 10
    assert_allclose(test.table[["observed", "expected"]].sum(), 180)


def test_the_statistic_is_the_score_test_for_the_groups(data):
    X, y, strata = data
    result, groups = jclogit.fit(*data), np.arange(len(y)) % 3
    _, score, information = Enumerated(np.c_[X, groups == 0, groups == 1], y, strata).at(
        np.r_[result.params, 0, 0]
    )
    test = result.goodness_of_fit(groups)
    assert_allclose([test.statistic, test.df], [score @ np.linalg.solve(information, score), 2])
    assert_array_equal(test.table.observed, np.bincount(groups, y))
    assert result.goodness_of_fit(groups).pvalue == test.pvalue


def test_goodness_of_fit_by_pattern_and_for_counts():
    frame = reference("one_to_m")
    assert jclogit.clogit("y ~ z + group + strata(set)", frame).goodness_of_fit("pattern").df == 2
    with pytest.raises(ValueError, match="already fits these groups"):
        jclogit.clogit("y ~ z + strata(set)", frame).goodness_of_fit()
    days = reference("days")
    days["y"] = np.random.default_rng(0).poisson(np.exp(2 + 0.3 * days.x + 0.2 * days.x**2))
    assert (
        jclogit.clogit("y ~ x + strata(set)", days, counts=True).goodness_of_fit("x").pvalue
        == 0.001
    )
    assert (
        jclogit.clogit("y ~ x + I(x**2) + strata(set)", days, counts=True)
        .goodness_of_fit("x")
        .pvalue
        > 0.01
    )


def test_replicates_are_refits_to_resampled_clusters_with_the_right_chances(data):
    X, y, strata = data
    result = jclogit.fit(*data, cluster=strata // 20)
    ways = Counter(tuple(np.bincount(drawn, minlength=3)) for drawn in product(range(3), repeat=3))
    refits = []
    for copies in ways:
        clusters = enumerate(np.repeat(range(3), copies))
        rows, labels = np.hstack(
            [(own := np.flatnonzero(strata // 20 == c), strata[own] + 60 * k) for k, c in clusters]
        )
        refits.append(Enumerated(X[rows], y[rows], labels).fit()[0])
    boot = result.bootstrap(540, seed=5)
    gaps = abs(boot.params[:, None] - refits).max(2)
    assert gaps.min(1).max() < 1e-6
    assert chisquare(np.bincount(gaps.argmin(1)), 20 * np.array([*ways.values()])).pvalue > 0.01
    assert_array_equal(result.bootstrap(540, seed=5).params, boot.params)
    assert not np.allclose(result.bootstrap(540, seed=6).params, boot.params)


def test_the_bootstrap_of_weighted_pairs_has_the_binomial_spread():
    result = jclogit.fit(
        [1, 0, 0, 1], [1, 0, 1, 0], [0, 0, 1, 1], freq_weights=[600, 600, 200, 200]
    )
    boot = result.bootstrap(1000)
    assert_allclose(boot.bse, np.sqrt(1 / 600 + 1 / 200), rtol=0.08)
    assert_allclose(boot.conf_int(), result.conf_int(), atol=0.03)


def test_replicates_with_no_finite_estimate_are_reported():
    result = jclogit.fit([1, 0] * 9 + [0, 1], [1, 0] * 10, np.arange(20) // 2)
    with pytest.warns(jclogit.SeparationWarning, match="no finite estimate"):
        boot = result.bootstrap(400)
    # A resample with k copies of the odd pair has the estimate log((10 - k) / k).
    copies = np.nan_to_num(10 / (1 + np.exp(boot.params[:, 0])))
    assert_allclose(copies, copies.round(), atol=1e-4)
    assert boot.n_failed == np.isinf(boot.params).sum() > 100
    expected = 400 * np.append(binom.pmf(range(3), 10, 0.1), binom.sf(2, 10, 0.1))
    assert chisquare(np.bincount(np.minimum(copies.round(), 3).astype(int)), expected).pvalue > 0.01


def test_tied_quantiles_make_no_group_of_the_least_value():
    X, y, strata = study(strata=200, p=1)
    X[abs(X) < 0.4] = 0
    sizes = jclogit.fit(X, y, strata).goodness_of_fit(simulations=1).table.rows
    assert sizes.iloc[0] == pytest.approx(len(y) / 10, abs=1)
