"""Weights, sandwich errors and event counts."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jclogit
from tests.oracles import ROOT, Enumerated, R, draw, reference, same, study

X, y, strata = study()
COPIES = np.random.default_rng(0).integers(0, 4, 60)


def duplicated():
    rows = np.concatenate([np.flatnonzero(strata == s) for s in np.repeat(np.arange(60), COPIES)])
    return rows, np.repeat(np.arange(COPIES.sum()), np.repeat(np.bincount(strata), COPIES))


@pytest.mark.parametrize(
    "options", [{}, {"cov_type": "robust"}, {"cluster": strata // 4}, {"firth": True}]
)
def test_frequency_weights_equal_duplicated_strata(options):
    rows, labels = duplicated()
    weighted = jclogit.fit(X, y, strata, freq_weights=COPIES[strata], **options)
    options = {name: value[rows] if name == "cluster" else value for name, value in options.items()}
    copied = jclogit.fit(X[rows], y[rows], labels, **options)
    same(weighted, copied, 1e-7)
    assert_allclose(weighted.df, copied.df)
    assert_allclose(weighted.concordance(), copied.concordance())
    assert_allclose(
        weighted.predict(which="probability"),
        Enumerated(X, y, strata).probabilities(weighted.params),
    )
    if "cluster" not in options:
        assert_allclose(weighted.bic, copied.bic)


@pytest.mark.parametrize(
    ("name", "term", "options", "units"),
    [
        ("robust", "", {}, 80),
        ("clustered", "", {"cluster": "site"}, 16),
        ("clustered", "+ cluster(site)", {}, 16),
        ("weighted", "", {"sampling_weights": "weight"}, 80),
    ],
)
def test_sandwich_errors_against_r(name, term, options, units):
    result = jclogit.clogit(
        f"y ~ x + z + strata(set) {term}", reference("one_to_m"), cov_type="CR1", **options
    )
    expected = R["one_case"][name]
    assert_allclose(result.params, expected["params"], rtol=1e-7)
    assert_allclose(result.bse, np.sqrt(units / (units - 1)) * np.array(expected["bse"]), rtol=1e-7)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_weighted_clusters_with_many_cases_against_enumeration(scale):
    w, cluster = 0.5 + COPIES, np.arange(60) % 11
    result = jclogit.fit(
        X,
        y,
        strata,
        sampling_weights=scale * w[strata],
        cluster=cluster[strata].astype(str),
        cov_type="CR1",
    )
    _, scores, information, _ = zip(*Enumerated(X, y, strata).strata(result.params))
    totals = np.eye(11)[cluster].T @ (w[:, None] * scores)
    bread = np.linalg.inv(np.tensordot(w, information, 1))
    assert_allclose(totals.sum(0), 0, atol=1e-9)
    assert_allclose(result.cov_params(), 1.1 * bread @ totals.T @ totals @ bread, rtol=1e-7)


def test_clustered_intervals_cover_where_model_based_ones_do_not():
    rng, n = np.random.default_rng(0), np.full(240, 3)
    labels, covered = np.repeat(np.arange(240), 3), []
    for _ in range(300):
        x = rng.standard_normal(720)
        cases = draw(rng, x * rng.normal(0, 1.5, 40)[labels // 6], n, np.ones(240, int))
        fits = jclogit.fit(x, cases, labels, cluster=labels // 6), jclogit.fit(x, cases, labels)
        covered.append([fit.pvalues[0] > 0.05 for fit in fits])
    clustered, naive = np.mean(covered, axis=0)
    assert 0.91 < clustered < 0.98 and naive < 0.85


@pytest.mark.parametrize("options", [{"cluster": strata // 2}, {"sampling_weights": 1.0 + strata}])
def test_likelihood_based_inference_is_refused_where_it_is_invalid(options):
    result = jclogit.fit(X, y, strata, **options)
    for ask in (
        result.lr_test,
        result.score_test,
        result.goodness_of_fit,
        lambda: result.lr_test(jclogit.fit(X[:, :1], y, strata, **options)),
        lambda: result.conf_int(method="profile"),
        lambda: result.term_tests(method="lr"),
        lambda: result.aic,
        lambda: result.bic,
    ):
        with pytest.raises(ValueError, match=r"not valid with (clusters|sampling weights)"):
            ask()
    text = str(result.summary())
    assert "Wald" in text and not any(word in text for word in ("Likelihood ratio", "Score", "AIC"))
    assert_allclose(result.term_tests().pvalue, result.pvalues)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freq_weights": 1 + y}, r"varies within stratum 0.*trials=n.*counts=True"),
        ({"sampling_weights": -1.0 * strata}, "negative in stratum"),
        ({"freq_weights": 0.5 + strata}, "whole numbers.*sampling_weights"),
        ({"freq_weights": np.ones(60)}, "freq_weights has 60"),
        ({"freq_weights": 0 * strata}, "no informative stratum"),
        ({"cluster": np.arange(len(y)) // 9}, "spans several clusters"),
        ({"cluster": 0 * strata}, "at least two clusters"),
        ({"cluster": strata, "cov_type": "nonrobust"}, "need sandwich errors"),
        ({"sampling_weights": 1 + strata, "firth": True}, "cannot be used with sandwich"),
    ],
)
def test_bad_weights(options, message):
    with pytest.raises(ValueError, match=message):
        jclogit.fit(X, y, strata, **options)


def test_event_counts_equal_one_matched_set_per_event():
    days = reference("days")
    result = jclogit.clogit("y ~ x + z + strata(set)", days, counts=True)
    events = np.repeat(days.index, days.y).to_numpy()
    rows = (events // 5 * 5)[:, None] + np.arange(5)
    sets = days.loc[rows.ravel()].assign(
        y=(rows == events[:, None]).ravel(), set=np.arange(rows.size) // 5
    )
    expanded = jclogit.clogit("y ~ x + z + strata(set)", sets)
    same(result, expanded)
    assert_allclose(result.concordance(), expanded.concordance())
    assert_allclose(
        result.predict(which="probability").groupby(days.set).sum(), days.groupby("set").y.sum()
    )
    assert_allclose(result.log_likelihood(days), result.llf)
    same(
        *(
            jclogit.clogit("y ~ x + z + strata(set)", d, firth=True, counts=d is days)
            for d in (days, sets)
        ),
        1e-7,
    )


def test_overdispersion_against_gnm():
    days, expected = reference("days"), json.loads((ROOT / "tests/reference/gnm.json").read_text())
    result, small = (
        jclogit.clogit(f"y ~ {right} + strata(set)", days, counts=True, overdispersion=True)
        for right in ("x + z", "x")
    )
    assert_allclose(result.params, R["counts"]["params"], rtol=1e-7)
    assert_allclose(
        [*result.bse, result.scale], [*R["counts"]["bse"], R["counts"]["dispersion"]], rtol=1e-7
    )
    assert_allclose(result.pvalues, expected["pvalues"], rtol=1e-6)
    assert_allclose(result.deviance, expected["deviance"])
    assert_allclose(result.residuals("deviance"), expected["residuals"], atol=1e-7)
    test = small.lr_test(result)
    assert_allclose([test.statistic, test.pvalue, test.df_denom], expected["anova"], rtol=1e-6)
    assert_allclose(result.term_tests(method="lr").pvalue["z"], test.pvalue, rtol=1e-6)
    assert_allclose(result.term_tests().pvalue, result.pvalues)
    for shown in (result.summary(), result.tidy(), result.odds_ratios(), result.effect("x")):
        assert "odds" not in str(shown)
    assert "rate_ratio" in result.contrast("x")
    with pytest.raises(ValueError, match="Give it to both"):
        result.lr_test(jclogit.clogit("y ~ x + strata(set)", days, counts=True))


def test_an_exposure_in_one_cluster_has_no_sandwich_error():
    with pytest.warns(jclogit.DegenerateWarning, match="x0"):
        result = jclogit.fit(X[:, 0] * (strata < 10), y, strata, cluster=strata // 10)
    assert np.isfinite(result.params[0])
    assert np.isnan([result.bse[0], result.pvalues[0], result.wald_test().pvalue]).all()
