"""The corrected sandwich, against its definition written out in full, and by simulation."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.linalg import block_diag, fractional_matrix_power
from scipy.stats import f, t

import jclogit
from benchmarks.levels import KINDS, rates
from tests.oracles import ROOT, Enumerated, large_study, reference, study


def power(matrix, exponent):
    return fractional_matrix_power(matrix, exponent).real


class Definition:
    """The units' scores at the estimate are a linear map of independent ones."""

    def __init__(self, data, beta, unit, weight):
        _, scores, information, _ = zip(*Enumerated(*data).strata(beta))
        member = np.eye(unit.max() + 1)[unit].T * weight
        self.root = root = power(np.tensordot(weight, information, 1), -0.5)
        H, K = (root @ np.tensordot(w, information, 1) @ root for w in (member, member * weight))
        G, p = H.shape[:2]
        residual = np.eye(G * p) - np.tile(np.vstack(H), G)
        variance = residual @ block_diag(*K) @ residual.T
        own = [variance[g * p :, g * p :][:p, :p] for g in range(G)]
        A = [
            power(D, -0.5) @ power(power(D, 0.5) @ k @ power(D, 0.5), 0.5) @ power(D, -0.5)
            for D, k in zip(own, K)
        ]
        adjusted = np.einsum("gpq,gq->gp", A, member @ scores @ root) @ root
        self.covariance = adjusted.T @ adjusted
        self.variance = (block_diag(*A) @ variance @ block_diag(*A)).reshape(G, p, G, p)

    def df(self, matrix):
        a = np.atleast_2d(matrix) @ self.root
        a = power(np.einsum("sp,gpgq,tq", a, self.variance, a), -0.5) @ a
        blocks = np.einsum("sp,gphq,tq->ghst", a, self.variance, a)
        noise = np.einsum("ghss,ghtt", blocks, blocks) + np.einsum("ghst,ghts", blocks, blocks)
        return len(a) * (len(a) + 1) / noise


@pytest.mark.parametrize("one_case", [True, False])
@pytest.mark.parametrize("clustered", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
def test_against_the_definition(one_case, clustered, weighted):
    X, _, strata = data = study(strata=40, sizes=(4, 6), one_case=one_case)
    rng = np.random.default_rng(0)
    unit = rng.permutation(np.arange(40) % 9) if clustered else np.arange(40)
    weight = rng.lognormal(3, 0.8, 40) if weighted else np.ones(40)
    options = {"cluster": unit[strata]} if clustered else {}
    options |= {"sampling_weights": weight[strata]} if weighted else {"cov_type": "robust"}
    result = jclogit.fit(*data, **options).without_data()
    oracle = Definition(data, result.params, unit, weight)
    assert_allclose(result.cov_params(), oracle.covariance, rtol=1e-5)
    assert_allclose(result.df, [oracle.df(row) for row in np.eye(3)], rtol=1e-5)
    assert_allclose(result.pvalues, 2 * t.sf(abs(result.params / result.bse), result.df))

    margin = t.ppf(0.95, oracle.df(X[0])) * np.sqrt(X[0] @ oracle.covariance @ X[0])
    limits = X[0] @ result.params + margin * np.array([[-1, 1]])
    assert_allclose(result.contrast(X[0], 0.1)[["lower", "upper"]], limits, rtol=1e-5)
    assert_allclose(result.predict(X[:1], alpha=0.1)[:, 1:], limits, rtol=1e-5)
    df, change = oracle.df(X[:2]), X[:2] @ result.params
    F = change @ np.linalg.solve(X[:2] @ oracle.covariance @ X[:2].T, change) * (df - 1) / df / 2
    assert_allclose(result.wald_test(X[:2]), (F, 2, f.sf(F, 2, df - 1)), rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_few_heavy_units_among_many_light_ones(dtype):
    X, y, strata = large_study(strata=15_000, p=2, sizes=(3, 3))
    X[:, 1] *= strata < 6
    result = jclogit.fit(X, y, strata, cov_type="robust", dtype=dtype)
    few = X[strata < 6, 1], y[strata < 6], strata[strata < 6], result.params[0] * X[strata < 6, 0]
    oracle = Definition(few, result.params[1:], np.arange(6), np.ones(6))
    assert_allclose(
        [result.bse[1] ** 2, result.df[1]], [oracle.covariance[0, 0], oracle.df([1])], 2e-3
    )
    assert result.df[0] > 200
    assert_allclose(result.bse[0], jclogit.fit(X, y, strata).bse[0], rtol=0.03)


@pytest.mark.parametrize(("kind", "informative"), list(zip(KINDS, [2, 5, 2, 5, 2])))
def test_the_level_holds_with_few_informative_clusters(kind, informative):
    assert rates(kind, informative, 300).max() <= 0.07


@pytest.mark.parametrize("cov_type", ["robust", "CR1"])
def test_what_one_cluster_alone_informs_has_no_error_anywhere(cov_type):
    frame = reference("one_to_m")
    frame["e"] = frame.age * (frame.site == 3) / 20
    with pytest.warns(jclogit.DegenerateWarning, match="for e: .* one cluster"):
        result = jclogit.clogit("y ~ x + e + strata(set)", frame, cluster="site", cov_type=cov_type)
    assert list(result.tidy().pvalue.isna()) == list(result.term_tests().pvalue.isna()) == [0, 1]
    assert np.isnan(result.wald_test().pvalue) and "one cluster" in str(result.summary())
    assert result.predict(se=True).std_error.isna().equals(frame.site == 3)
    for ask in (lambda: result.contrast("x + e"), lambda: result.effect("e")):
        with pytest.warns(jclogit.DegenerateWarning, match="one cluster or stratum has all"):
            assert ask()[["std_error", "pvalue", "lower"]].isna().all(axis=None)
    # Mixing the columns hides it from neither.
    with pytest.warns(jclogit.DegenerateWarning):
        mixed = jclogit.clogit(
            "y ~ x + I(e + x) + strata(set)", frame, cluster="site", cov_type=cov_type
        )
    assert mixed.bse.isna().all()
    assert_allclose(mixed.contrast([1, 1]), result.contrast("x"))


def test_robust_errors_reach_every_test():
    result = jclogit.clogit(
        "y ~ x + strata(set)", reference("days"), counts=True, cov_type="robust"
    )
    assert_allclose(
        [result.term_tests().pvalue["x"], result.wald_test().pvalue], result.pvalues["x"]
    )
    assert [row[0] for row in result.summary().tables[1][1:]] == ["Wald"]
    for ask in (result.lr_test, result.score_test, lambda: result.tidy(method="profile")):
        with pytest.raises(ValueError, match="not valid with robust errors"):
            ask()


def compute_row_sandwich_errors(X, y, strata, cluster, beta):
    """Return R's errors for strata with one case, which treat a stratum's rows as independent."""
    odds = np.exp(X @ beta)
    probability = odds / np.bincount(strata, odds)[strata]
    means = np.column_stack([np.bincount(strata, probability * x) for x in X.T])
    centred = X - means[strata]
    totals = np.column_stack([np.bincount(cluster, (y - probability) * x) for x in centred.T])
    return np.linalg.norm(totals @ np.linalg.inv(centred.T * probability @ centred), axis=0)


def test_crossed_cr1_is_rs_sandwich_in_large_strata():
    frame = reference("one_to_m")
    codes = (np.unique(frame[name], return_inverse=True)[1] for name in ("set", "age"))
    data = frame[["x", "z"]].to_numpy(), frame.y.to_numpy(), *codes
    stored = json.loads((ROOT / "tests/reference/gnm.json").read_text())["crossed"]
    beta = Enumerated(*data[:3]).fit()[0]
    assert_allclose(compute_row_sandwich_errors(*data, beta), stored, rtol=1e-7)

    X, y, strata = study(strata=40, sizes=(10, 14), one_case=True)
    cluster = np.arange(len(y)) % 30
    with pytest.raises(ValueError, match=r"Most pairs of strata share.*cov_type='CR1'"):
        jclogit.fit(X, y, strata, cluster=cluster, crossed_clusters=True)
    result = jclogit.fit(X, y, strata, cluster=cluster, crossed_clusters=True, cov_type="CR1")
    expected = compute_row_sandwich_errors(X, y, strata, cluster, Enumerated(X, y, strata).fit()[0])
    assert_allclose(result.bse, np.sqrt(30 / 29) * expected, rtol=1e-7)


def test_crossed_cr1_in_pairs_of_distinct_people_is_the_sandwich_over_pairs():
    X, y, strata = study(sizes=(2, 2))
    result = jclogit.fit(
        X, y, strata, cluster=np.arange(120), crossed_clusters=True, cov_type="CR1"
    )
    oracle = Enumerated(X, y, strata)
    _, scores, information, _ = map(np.array, zip(*oracle.strata(oracle.fit()[0])))
    expected = np.linalg.norm(scores @ np.linalg.inv(information.sum(0)), axis=0)
    assert_allclose(result.bse, np.sqrt(120 / 119) * expected, rtol=1e-7)


@pytest.mark.parametrize(("size", "cov_type"), [(3, "robust"), (3, "CR1"), (12, "CR1")])
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_covariate_confined_to_one_crossed_cluster_has_no_error(size, cov_type, storage):
    X, y, strata = study(strata=80, p=2, sizes=(size, size), one_case=True)
    # Person 0 is the case of two strata, and a control in four more.
    cluster = 1 + np.arange(len(y))
    cluster[np.flatnonzero(y)[:2]] = 0
    cluster[np.flatnonzero(y == 0)[:: size - 1][2:6]] = 0
    X = storage(np.c_[X, cluster == 0])
    with pytest.warns(jclogit.DegenerateWarning, match="No sandwich error exists for x2:"):
        result = jclogit.fit(
            X, y, strata, cluster=cluster, crossed_clusters=True, cov_type=cov_type
        )
    assert np.isnan(result.bse).tolist() == [False, False, True]


def test_crossed_clusters_that_are_nested_or_link_most_strata():
    frame, formula = reference("one_to_m"), "y ~ x + z + strata(set)"
    nested = (
        jclogit.clogit(formula, frame, cluster="site", crossed_clusters=x) for x in (True, False)
    )
    assert_allclose(*(result.tidy() for result in nested))
    with pytest.raises(ValueError, match="Most pairs of strata share"):
        jclogit.clogit(formula, frame, cluster="group", crossed_clusters=True)


def test_reused_controls_keep_the_level():
    rng, rejected = np.random.default_rng(0), []
    for _ in range(300):
        person = np.c_[np.arange(200), 200 + rng.integers(40, size=200)].ravel()
        data = rng.standard_normal(240)[person], [1, 0] * 200, np.arange(400) // 2
        options = {"cluster": person, "crossed_clusters": True}
        fits = [jclogit.fit(*data, **x) for x in (options, options | {"cov_type": "CR1"}, {})]
        rejected.append([fit.pvalues[0] < 0.05 for fit in fits])
    crossed, uncorrected, naive = np.mean(rejected, axis=0)
    assert 0.015 < crossed <= 0.07 and uncorrected <= 0.09 and naive > 0.2


def test_the_bootstrap_gives_no_interval_that_two_clusters_cannot_support():
    X, y, strata = study(one_case=True)
    X[:, 0] *= strata < 12
    with pytest.warns(jclogit.SeparationWarning):
        limits = jclogit.fit(X, y, strata, cluster=strata // 6).bootstrap(1_000).conf_int(0.2)
    assert np.isnan(limits).any(1).tolist() == [True, False, False]
