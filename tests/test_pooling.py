"""Rubin's rules, against R's mice."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jclogit
from tests.oracles import ROOT, Enumerated, reference

R = json.loads((ROOT / "tests/reference/mice.json").read_text())
FORMULA = "case ~ spontaneous + C(induced) + strata(stratum)"


def fits(formula=FORMULA, **options):
    return [jclogit.clogit(formula, x, **options) for _, x in reference("imputed").groupby(".imp")]


def test_tables_and_tests_equal_mices():
    pooled = jclogit.pool(each := fits())
    found = pooled.tidy()[["estimate", "std_error", "df", "pvalue", "lower"]]
    assert_allclose(found, R["table"], rtol=1e-5)
    assert_allclose(pooled.missing_information, R["fmi"], rtol=1e-5)
    for test, expected in [
        (pooled.wald_test("C(induced)"), R["joint"]),
        (jclogit.pool(each, df=np.inf).wald_test("C(induced)"), R["large"]),
    ]:
        assert_allclose(
            [test.statistic, test.df, test.df_denom, test.pvalue], expected[:4], rtol=1e-5
        )
    assert pooled.term_tests().pvalue["spontaneous"] == pytest.approx(pooled.pvalues["spontaneous"])
    assert "over 5 imputations" in str(pooled.summary())


def test_an_effect_is_the_coefficient_of_a_recoded_model():
    recoded = jclogit.pool(fits(FORMULA.replace("C(induced)", "relevel(induced, 1)"))).tidy()
    effect = jclogit.pool(fits()).effect("induced", 2, reference=1)
    assert_allclose(effect.iloc[0], recoded.iloc[2], rtol=1e-6)


@pytest.mark.parametrize("options", [{"cov_type": "robust"}, {"firth": True}])
def test_other_errors_are_pooled_as_they_are(options):
    each = fits(**options)
    params, variances = np.array([[x.params, x.bse**2] for x in each]).swapaxes(0, 1)
    pooled = jclogit.pool(each)
    assert_allclose(pooled.bse**2, variances.mean(0) + 1.2 * params.var(0, ddof=1))
    assert (pooled.df < np.minimum(np.mean([x.df for x in each], axis=0), 80)).all()
    assert 0 < pooled.wald_test().pvalue < 0.05


def test_refusals_and_their_advice():
    with pytest.raises(ValueError, match="different columns, levels, knots or scaling"):
        jclogit.pool(fits("case ~ scale(induced) + strata(stratum)"))
    jclogit.pool(fits("case ~ I((induced - 1) / 2) + strata(stratum)"))
    with pytest.raises(ValueError, match="different options"):
        jclogit.pool([fits()[0], fits(cov_type="robust")[1]])
    with pytest.raises(ValueError, match="two or more"):
        jclogit.pool(fits()[:1])
    with pytest.raises(ValueError, match="method must be 'wald'"):
        jclogit.pool(fits()).conf_int(method="profile")


def simulate_site(seed, set_count=400):
    """Return 1:3 sets with the case first, so that only `x` differs between sites."""
    rows = np.arange(4 * set_count)
    x = np.random.default_rng(seed).random(len(rows)) < np.where(rows % 4 == 0, 0.7, 0.3)
    return pd.DataFrame({"set": rows // 4, "case": rows % 4 == 0, "x": 1.0 * x})


def fit_site(frame):
    return jclogit.clogit("case ~ x + strata(set)", frame)


def impute(frame, seed):
    return frame.assign(x=frame.x.mask(frame.index % 3 == 0, simulate_site(seed).x))


@pytest.mark.parametrize("keep", [lambda result: result, jclogit.Result.without_data])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (simulate_site(1, 300), "different rows, 1,600 and 1,200"),
        (simulate_site(0).eval("set = set + 400"), "strata differ in labels"),
        (simulate_site(0).eval("case = case | (index == 1)"), "numbers of cases"),
        (simulate_site(1), "Fit 2 used different rows .* nearly unrelated"),
    ],
)
def test_other_rows_are_refused(other, message, keep):
    results = [keep(fit_site(impute(simulate_site(0), seed))) for seed in (5, 6)]
    jclogit.pool(results)
    with pytest.raises(ValueError, match=message):
        jclogit.pool([*results, keep(fit_site(other))])


def test_fit_to_incomplete_data_is_refused():
    frame = simulate_site(0)
    with pytest.warns(jclogit.MissingDataWarning):
        incomplete = fit_site(frame.assign(x=frame.x.mask(frame.index % 3 == 0)))
    with pytest.raises(ValueError, match="Leave out a fit to the incomplete data"):
        jclogit.pool([incomplete, fit_site(impute(frame, 5))])


def test_order_index_and_label_dtype_do_not_matter():
    frames = [impute(simulate_site(0), seed) for seed in (5, 6)]
    expected = jclogit.pool(map(fit_site, frames))
    shuffled = frames[1].sample(frac=1, random_state=0, ignore_index=True).astype({"set": float})
    actual = jclogit.pool([fit_site(frames[0]).without_data(), fit_site(shuffled)])
    assert_allclose(actual.tidy(), expected.tidy())


def test_same_rows_false_pools_imputations_that_were_matched_afterwards():
    frames = [simulate_site(0, 100), simulate_site(1, 120)]
    beta, errors, _ = zip(*(Enumerated(x.x, x.case, x.set).fit() for x in frames))
    pooled = jclogit.pool(map(fit_site, frames), same_rows=False)
    assert_allclose(pooled.bse**2, np.mean(np.square(errors)) + 1.5 * np.var(beta, ddof=1))
    assert pooled.tally[:3] == (440, 110, 110)
    assert jclogit.table(pooled).iloc[-1, :2].tolist() == ["110", "330"]


def test_pool_keeps_no_covariates():
    results = [fit_site(simulate_site(0, 4000))] * 3
    assert len(pickle.dumps(jclogit.pool(results))) < 16_000 + 8_000  # one mask of the rows


def test_spreads_are_pooled():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"set": np.arange(1600) // 4, "x": rng.normal(size=1600)})
    frame["g"] = frame.set // 20
    utility = frame.x * rng.normal(1, 0.8, 20)[frame.g] + rng.gumbel(size=1600)
    frame["case"] = utility == utility.groupby(frame.set).transform("max")
    frames = [frame.assign(x=frame.x + rng.normal(0, 0.3, 1600)) for _ in range(3)]
    formula = "case ~ x + (0 + x | g) + strata(set)"
    results = [jclogit.clogit(formula, x, points=1) for x in frames]
    estimate, error, lower, upper = np.array([x.spreads().iloc[0] for x in results]).T
    pooled = jclogit.pool([result.without_data() for result in results])
    row = pooled.spreads().loc["sd(x)"]
    expected = [estimate.mean(), np.sqrt(np.mean(error**2) + 4 / 3 * estimate.var(ddof=1))]
    assert_allclose(row[:2], expected)
    assert row.lower < lower.mean() and row.upper > upper.mean()
    assert_allclose(jclogit.pool([results[0]] * 2).spreads(), results[0].spreads())
    assert "sd(x)" in str(pooled.summary())
    # Beside random slopes the coefficients have t and F tests, and the spreads a chi-squared one.
    labels = [row[0] for row in results[0].summary().tables[-1][1:]]
    assert labels == ["Spreads, by likelihood ratio (chi2)", "Coefficients, by Wald (F)"]


def test_small_sites_are_told_from_imputations_by_their_values():
    rng = np.random.default_rng(0)
    for _ in range(20):
        first, second = (simulate_site(0, 15).assign(x=rng.normal(size=60)) for _ in range(2))
        with pytest.raises(ValueError, match="different rows"):
            jclogit.pool([fit_site(first), fit_site(second)])
    imputed = first.assign(x=first.x.mask(first.index % 3 == 0, second.x))
    fits = fit_site(first), fit_site(imputed)
    assert jclogit.pool(fits).params.item() == pytest.approx(np.mean([x.params for x in fits]))
