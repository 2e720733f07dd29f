import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import brentq
from scipy.stats import beta, binom, chi2, hypergeom

import jclogit
from jclogit.screening import saddlepoint
from tests.oracles import Enumerated, R, large_study, reference, study


@pytest.mark.parametrize("one_case", [True, False])
def test_statistics_and_refits_against_enumeration(one_case):
    X, y, strata = study(p=7, sizes=(2, 5), one_case=one_case)
    covariates, offset = X[:, :2], X[:, 0] ** 2 / 3
    exposures = X[:, 2:] + X[:, :1]
    table = jclogit.screen(
        exposures, y, strata, covariates=covariates, offset=offset, refit=3
    ).tidy()
    null = Enumerated(covariates, y, strata, offset).fit()[0]
    for exposure, (_, row) in zip(exposures.T, table.iterrows()):
        oracle = Enumerated(np.c_[covariates, exposure], y, strata, offset)
        _, score, information = oracle.at(np.append(null, 0))
        assert_allclose(row.statistic, score @ np.linalg.solve(information, score), rtol=1e-7)
        if row.pvalue <= np.sort(table.pvalue)[2]:
            assert_allclose(
                [row.estimate, row.std_error], [x[-1] for x in oracle.fit()[:2]], rtol=1e-6
            )
    assert table.estimate.notna().sum() == 3
    assert_allclose(
        table.pvalue[~table.saddlepoint], chi2.sf(table.statistic[~table.saddlepoint], 1), rtol=0.02
    )
    ranked = table.sort_values("pvalue")
    assert_allclose(
        ranked.qvalue, np.minimum.accumulate((ranked.pvalue * 5 / np.arange(1, 6))[::-1])[::-1]
    )


@pytest.mark.parametrize("design", ["one_to_m", "m_to_n"])
def test_against_rs_score_test(design):
    result = jclogit.screen(
        "y ~ . + strata(set)",
        reference(design)[["y", "set", "x", "z", "age"]],
        covariates="x + age",
    )
    assert list(result.statistics.index) == ["z"]
    assert_allclose(result.statistics, R["screen"][design], rtol=1e-7)


def test_every_storage_gives_the_same_table(tmp_path):
    X, y, strata = study(one_case=True)
    G = np.random.default_rng(0).binomial(2, 0.2, (len(y), 300)).astype(np.int8)
    np.save(tmp_path / "g.npy", G)
    expected = jclogit.screen(G.astype(float), y, strata, covariates=X).tidy()
    for form in (
        G,
        np.asfortranarray(G),
        sparse.csr_array(G),
        np.load(tmp_path / "g.npy", mmap_mode="r"),
    ):
        pd.testing.assert_frame_equal(
            jclogit.screen(form, y, strata, covariates=X).tidy(), expected
        )


@pytest.mark.parametrize("one_case", [True, False])
def test_awkward_columns_get_an_outcome_each(one_case):
    X, y, strata = study(p=3, sizes=(2, 5), one_case=one_case)
    hole = np.arange(len(y)) == 5
    protective = (y == 0) & (strata < 9)
    exposures = pd.DataFrame(
        {
            "ok": X[:, 2],
            "constant": strata,
            "aliased": X[:, 0] - X[:, 1],
            "missing": np.where(hole, np.nan, X[:, 2]),
            "missing as infinite": np.where(hole, np.inf, X[:, 2]),
            "separating": protective,
            "separating with covariates": X[:, 0] + 5 * protective,
        }
    )
    result = jclogit.screen(exposures, y, strata, covariates=X[:, :2])
    assert list(result.status) == [name.split()[0] for name in exposures]
    assert list(result.pvalues.notna()) == [True, False, False, False, False, True, True]
    assert result.tidy().estimate["separating"] == -np.inf
    assert_allclose(
        result.pvalues["ok"], jclogit.screen(X[:, 2], y, strata, covariates=X[:, :2]).pvalues
    )


@pytest.mark.parametrize("cases", [1, 2])
def test_rare_exposures_have_their_exact_tails(cases):
    """With one carrier in each of 40 sets of 32, the exposed cases are binomial."""
    row = np.arange(60 * 32)
    exposed = np.arange(3 + 2 * cases, 15)
    G = np.column_stack(
        [(row < 40 * 32) & (row % 32 == np.where(row // 32 < k, 0, 31)) for k in exposed]
    )
    table = jclogit.screen(G, row % 32 < cases, row // 32).tidy()
    tail = binom.sf(exposed - 1, 40, cases / 32)
    assert table.saddlepoint.all() and (chi2.sf(table.statistic, 1) / tail)[-1] < 1e-4
    assert_allclose(table.pvalue, tail, rtol=0.06)


def test_the_level_holds_at_one_in_ten_thousand():
    """Importance sampling: exposures are drawn with excess exposed cases, and weighted back."""
    rng, n, sets, carriers = np.random.default_rng(0), 32, 100, 40
    age = rng.standard_normal((sets, n))
    chance = np.exp(0.5 * age) / np.exp(0.5 * age).sum(1, keepdims=True)
    y = (np.log(chance) + rng.gumbel(size=age.shape)).argmax(1)[:, None] == np.arange(n)
    exposed = rng.integers(0, 11, 1_500)
    G = np.zeros((sets * n, len(exposed)), np.int8)
    for column, k in zip(G.T, exposed):
        column[rng.choice(np.flatnonzero(y), k, replace=False)] = 1
        column[rng.choice(np.flatnonzero(~y), carriers - k, replace=False)] = 1
    weight = hypergeom.pmf(exposed, sets * n, sets, carriers) / np.bincount(exposed)[exposed]
    table = jclogit.screen(
        G, y.ravel(), np.arange(sets * n) // n, covariates=age.ravel(), refit=0
    ).tidy()
    assert 1e-5 < weight @ (table.pvalue < 1e-4) <= 1e-4
    assert weight @ (chi2.sf(table.statistic, 1) < 1e-4) > 1e-3


def test_an_imputed_value_leaves_the_continuity_correction_in_place():
    row = np.arange(60 * 32)
    g = 1.0 * ((row < 40 * 32) & (row % 32 == np.where(row // 32 < 8, 0, 31)))
    g[-1] = g.mean()
    assert_allclose(
        jclogit.screen(g, row % 32 == 0, row // 32).pvalues, binom.sf(7, 40, 1 / 32), rtol=0.06
    )


def carriers(size, sets, exposed, values=1.0):
    """One carrier in each of the first `sets`, who is the case in the first `exposed`."""
    stratum, place = np.divmod(np.arange(size * 200), size)
    return (stratum < sets) * (place == (stratum >= exposed)) * np.resize(values, 200)[stratum]


def screen_carriers(size, columns, **options):
    row = np.arange(size * 200)
    return jclogit.screen(np.column_stack(columns), row % size == 0, row // size, **options).tidy()


@pytest.mark.parametrize("size", [2, 5, 32])
def test_sparse_exposures_are_valid_at_every_z(size):
    outcomes = [(n, k) for n in (1, 2, 3, 4, 6, 10, 25, 60, 200) for k in range(min(n, 130) + 1)]
    table = screen_carriers(size, [carriers(size, n, k) for n, k in outcomes], refit=0)
    exact = []
    for n, k in outcomes:
        distance = abs(np.arange(n + 1) - n / size)
        exact.append(binom.pmf(np.arange(n + 1), n, 1 / size) @ (distance >= distance[k] - 1e-9))
    ratio = table.pvalue / exact
    assert ratio.min() > 0.9
    assert ratio.max() < 1.2 if size == 2 else ratio.median() < 1.1
    for _, own in table.groupby([np.array(outcomes)[:, 0], table.z > 0]):
        assert own.sort_values("statistic").pvalue.is_monotonic_decreasing


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("seed", range(3))
def test_a_few_doses_on_no_grid_against_enumeration(size, seed):
    doses = np.random.default_rng(seed).exponential(size=6)
    exposed = np.array(list(np.ndindex((2,) * 6)))
    stratum, place = np.divmod(np.arange(6 * size), size)
    G = doses[stratum] * (place == 1 - exposed[:, stratum])
    pvalues = jclogit.screen(G.T, place == 0, stratum, refit=0).pvalues
    T, chance = abs((exposed - 1 / size) @ doses), binom.pmf(exposed, 1, 1 / size).prod(1)
    ratio = pvalues / ((T[:, None] - 1e-9 <= T) @ chance)
    assert ratio.min() > 0.85 and np.median(ratio) < 4 and ratio[-1] < 1.2


@pytest.mark.parametrize("size", [2, 5, 32])
def test_many_doses_on_no_grid_against_convolution(size):
    """The doses are whole numbers near 500, so their grid is too fine to matter to `screen`."""
    rng = np.random.default_rng(size)
    columns, expected = [], []
    for count in (10, 17, 40):
        clustered = np.r_[10, 200, rng.normal(500, 50, count - 2)]
        for doses in (rng.normal(500, 75, count), rng.exponential(500, count), clustered):
            doses = rng.permutation(np.ceil(doses).astype(int))
            mass = np.ones(1)
            for dose in doses:
                mass = np.pad(mass, (0, dose)) * (1 - 1 / size) + np.pad(mass, (dose, 0)) / size
            distance = abs(np.arange(len(mass)) - doses.sum() / size)
            for exposed in (0, 1, 3, count // 2, count - 1, count):
                columns.append(carriers(size, count, exposed, doses))
                expected.append(mass @ (distance >= distance[doses[:exposed].sum()]))
    ratio = screen_carriers(size, columns, refit=0).pvalue / expected
    assert ratio.min() > 0.85 and ratio.median() < 2.5


def test_one_huge_code_keeps_the_pvalue_valid():
    """The code is on a case, which has probability 1 / 5 whatever the other 40 doses do."""
    column = carriers(5, 41, 9, np.r_[9_999_999, np.ones(40)])
    exact = binom.sf(7, 40, 1 / 5) / 5
    assert exact <= screen_carriers(5, [column], refit=0).pvalue.iloc[0] <= 0.25


def test_qvalues_are_benjamini_hochberg_rates_among_the_tested_exposures():
    X, y, strata = study(p=5, one_case=True)
    exposures = pd.DataFrame(np.c_[X, strata], columns=[*"abcde", "constant"])
    result = jclogit.screen(exposures, y, strata, refit=0)
    pvalues = result.pvalues[:5]
    rates = 5 * pvalues / pvalues.rank()
    expected = [rates[pvalues >= pvalue].min() for pvalue in pvalues]
    assert list(result.qvalues.index) == list(exposures)
    assert_allclose(result.qvalues, [*expected, np.nan])


def test_no_pvalue_jumps_where_a_correction_begins():
    """An offset slides z through every threshold, with the data fixed."""
    row, g = np.arange(400), carriers(2, 150, 75)
    tables = [
        jclogit.screen(g, row % 2 == 0, row // 2, offset=shift * g, refit=0).tidy()
        for shift in np.linspace(0.02, 0.5, 60)
    ]
    table = pd.concat(tables)
    falls = -np.diff(np.log(table.pvalue))[5:]
    assert table.saddlepoint.any() and not table.saddlepoint.all()
    assert falls.min() > 0 and abs(np.diff(falls)).max() < 0.02


def test_common_exposures_take_no_more_passes(monkeypatch):
    _, y, strata = large_study(strata=10_000, sizes=(2, 2))
    G = np.random.default_rng(0).random((len(y), 200)) < 0.3
    monkeypatch.delattr(saddlepoint, "log_two_sided")
    table = jclogit.screen(G, y, strata, refit=0).tidy()
    assert np.isclose(table.pvalue, chi2.sf(table.statistic, 1), rtol=1e-9).mean() > 0.98


def test_limits_in_pairs_are_near_the_exact_ones():
    n, k = np.array([(4, 4), (7, 7), (9, 0), (12, 10), (20, 15), (30, 15), (60, 38)]).T
    table = screen_carriers(2, [carriers(2, *outcome) for outcome in zip(n, k)])
    assert table.pvalue.iloc[0] == pytest.approx(0.125, rel=0.1)
    assert table.odds_ratio_upper.iloc[0] == np.inf and table.odds_ratio_lower.iloc[2] == 0
    found = 1 - 1 / (1 + table[["odds_ratio_lower", "odds_ratio_upper"]].to_numpy().T)
    exact = np.nan_to_num([beta.ppf(0.025, k, n - k + 1), 1 - beta.ppf(0.025, n - k, k + 1)])
    exact[1, k == n] = 1
    assert_allclose(found, exact, atol=0.08)


def test_limits_invert_the_score_test_given_the_covariates():
    X, y, strata = study(strata=250, sizes=(2, 3))
    X[:, 0] = np.sign(X[:, 0]) + X[:, 1] / 4
    row = jclogit.screen(X[:, 0], y, strata, covariates=X[:, 1]).tidy().iloc[0]
    whole = Enumerated(X[:, :2], y, strata)
    for limit in np.log([row.odds_ratio_lower, row.odds_ratio_upper]):
        other = brentq(lambda b, a=limit: whole.at([a, b])[1][1], -2, 1, xtol=1e-6)
        _, score, information = whole.at([limit, other])
        assert chi2.sf(score @ np.linalg.solve(information, score), 1) == pytest.approx(0.05, 0.03)


@pytest.mark.parametrize("one_case", [True, False])
def test_no_row_contradicts_itself(one_case):
    X, y, strata = study(p=2, sizes=(2, 5), one_case=one_case)
    rng = np.random.default_rng(1)
    G = rng.random((len(y), 48)) < np.geomspace(0.02, 0.3, 48) * (1 + y[:, None])
    G = G * np.where(np.arange(48) % 3, 1, rng.exponential(size=G.shape))
    table = jclogit.screen(G, y, strata, covariates=X, refit=48).tidy().dropna(subset="estimate")
    low, high = table.odds_ratio_lower, table.odds_ratio_upper
    assert ((low <= table.odds_ratio) & (table.odds_ratio <= high)).all()
    assert ((table.pvalue < 0.05) == ((low > 1) | (high < 1))).all()
    wald = abs(table.estimate) > 1.96 * table.std_error
    assert len(table) > 40 and (wald != (table.pvalue < 0.05)).any()
