"""Penalized smooths, against mgcv, their own definition and simulation."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jclogit
from benchmarks.levels import smooth_rates
from tests.oracles import ROOT, Enumerated, draw, reference, same

FORMULA = "y ~ s(x) + z + strata(set)"


def test_curves_and_bands_agree_with_mgcvs():
    R = json.loads((ROOT / "tests/reference/mgcv.json").read_text())
    result = jclogit.clogit("y ~ s(x) + g + s(z, by=g) + strata(set)", reference("smooths"))
    curves = {"x": result.effect("x", [0.5, 1, 2.5, 3, 4], reference=1.8)}
    for g in "ab":
        curves[g] = result.effect("z", [0.05, 0.25, 0.75, 0.95], reference=0.5, at={"g": g})
    for name, curve in curves.items():
        assert (abs(curve.estimate - R[name]["estimate"]) < 0.03 * curve.std_error).all()
        assert (1.03 * curve.std_error > R[name]["known"]).all()
        # The band adds a term for smoothing bias, which mgcv's leaves out.
        assert (curve.std_error < 1.15 * np.array(R[name]["chosen"])).all()
    assert_allclose(result.edf, R["edf"], atol=0.03)
    assert list(result.edf.index) == ["s(x)", "s(z, by=g)[a]", "s(z, by=g)[b]"]
    assert result.df_model == pytest.approx(1 + result.edf.sum())
    assert "bend" not in str(result.summary()) and result.term_tests().pvalue["s(x)"] < 1e-10


def test_the_penalty_is_the_curvature_and_maximizes_the_marginal_likelihood():
    data = reference("smooths").head(800)
    data["set"] //= 2  # two cases in each
    result = jclogit.clogit("y ~ s(x, df=6) + strata(set)", data)

    def columns(x):
        return result._estimates.coding.new_rows({"x": x}).X.dense().T

    grid, step = np.linspace(data.x.min(), data.x.max(), 5_000, retstep=True)
    curvature = np.diff(columns(grid), 2, axis=0) / step**2
    penalty, oracle = curvature.T @ curvature * step, Enumerated(columns(data.x), data.y, data.set)
    beta = result.params.to_numpy()
    score = oracle.at(beta)[1]
    weight = score @ beta / (beta @ penalty @ beta)
    assert_allclose(score, weight * penalty @ beta, atol=2e-3)

    def marginal(weight, beta=beta):
        for _ in range(4):
            value, score, information = oracle.at(beta)
            information = information + weight * penalty
            beta = beta + np.linalg.solve(information, score - weight * penalty @ beta)
        spread = 5 * np.log(weight) - np.linalg.slogdet(information)[1]
        return value + (spread - weight * beta @ penalty @ beta) / 2

    assert marginal(weight) > max(marginal(weight * 1.05), marginal(weight / 1.05))


def test_bands_cover_the_test_holds_its_level_and_a_line_stays_straight():
    assert 0.92 < smooth_rates("a wave", 200, 60)[:, 0].mean() < 0.99
    _, rejected, edf = smooth_rates("flat", 200, 200).T
    assert 0.01 < rejected.mean() < 0.08 and np.median(edf) < 1.1


def test_units_weights_counts_and_float32_change_nothing():
    data = reference("smooths")
    expected = jclogit.clogit(FORMULA, data)
    for frame, options in [
        (data.assign(x=1.7e9 + 1e4 * data.x), {}),
        (data, {"counts": True}),
        (data, {"dtype": "float32"}),
    ]:
        result = pickle.loads(pickle.dumps(jclogit.clogit(FORMULA, frame, **options)))
        assert_allclose(
            result.predict(frame, which="choice"), expected.predict(which="choice"), atol=1e-3
        )
    twice = jclogit.clogit(FORMULA, pd.concat([data, data.assign(set=-data.set)]))
    weighted = jclogit.clogit(FORMULA, data.assign(n=2), freq_weights="n")
    assert_allclose([weighted.llf, *weighted.edf], [twice.llf, *twice.edf], rtol=1e-3)


def test_overdispersion_undoes_counting_each_event_four_times():
    data, options = reference("smooths"), {"counts": True, "overdispersion": True}
    once, four = (jclogit.clogit(FORMULA, data.assign(y=k * data.y), **options) for k in (1, 4))
    assert_allclose(
        [four.scale / 4, *four.edf, *four.bse], [once.scale, *once.edf, *once.bse], rtol=2e-3
    )
    chi2 = np.sum(once.residuals("pearson") ** 2)
    assert once.scale == pytest.approx(chi2 / (1600 - once.df_model), rel=1e-4)


def test_aliasing_and_separation():
    data = reference("smooths").assign(rare=lambda d: (d.set < 5) * d.y, age=lambda d: d.set % 20)
    with pytest.warns(jclogit.JclogitWarning) as caught:
        result = jclogit.clogit("y ~ x + s(x) + z + s(age) + rare + strata(set)", data)
    assert len(caught) == 2 and result.separated == ["rare"] and result.aliased[0] == "s(x)[line]"
    assert result.edf["s(age)"] == 0 and np.isnan(result.smooth_tests().pvalue["s(age)"])
    expected = jclogit.clogit(FORMULA + " + offset(40 * rare)", data)
    assert_allclose(
        *(x.effect("x", [1, 3], reference=2).iloc[:, :2] for x in (result, expected)), atol=1e-3
    )


def test_beside_random_slopes():
    data = reference("smooths").head(500)
    copies = pd.concat([data.assign(id=k, set=data.set + 1000 * k) for k in range(4)])
    mixed = FORMULA + " + (0 + z | id)"
    result, plain = (jclogit.clogit(x, copies) for x in (mixed, FORMULA))
    assert not result.random_sd.any()
    assert_allclose(*(x.effect("x").iloc[:, :2] for x in (result, plain)), atol=0.02)
    # With large groups, each group's own fixed slope is nearly its random one.
    copies["z"] += (copies.id - 1.5) * copies.y / 4
    result, own = (jclogit.clogit(x, copies) for x in (mixed, FORMULA.replace("z", "z:C(id)")))
    assert_allclose(*(x.effect("x").iloc[:, :2] for x in (result, own)), atol=0.03)


@pytest.mark.parametrize(
    ("term", "options", "message"),
    [
        ("s(x):g", {}, "term of its own"),
        ("I(2 * s(x))", {}, "Cannot evaluate"),
        ("(0 + s(x) | g)", {}, "term of its own"),
        ("s(x, by=z)", {}, r"by=C\(g\)"),
        ("s(x, z)", {}, "df must be a whole number"),
        ("s(y)", {}, "three distinct values"),
        ("s(x)", {"firth": True}, "Smooths cannot be used with firth"),
        ("s(x)", {"cov_type": "robust"}, "Smooths cannot be used with sandwich"),
    ],
)
def test_refusals(term, options, message):
    with pytest.raises(ValueError, match=message):
        jclogit.clogit(f"y ~ {term} + strata(set)", reference("smooths"), **options)


def test_other_features_refuse_smooths_and_a_callers_own_s_still_works():
    data = reference("smooths")
    for job in (jclogit.penalized_path, jclogit.screen):
        with pytest.raises(ValueError, match=r"only by clogit. Write ns"):
            job(FORMULA, data)
    with pytest.raises(ValueError, match="not available with smooths"):
        jclogit.clogit(FORMULA, data).lr_test()
    own = jclogit.clogit(FORMULA, data, context={"s": np.sin})
    same(own, jclogit.clogit("y ~ sin(x) + z + strata(set)", data))


@pytest.mark.parametrize("seed", range(12))
def test_bends_that_could_separate_a_small_study_stay_finite(seed):
    rng = np.random.default_rng(seed)
    x, strata = np.exp((seed % 3 + 0.2) * rng.normal(size=64)), np.arange(64) // 4
    y = draw(rng, 6 * np.sin(x.argsort().argsort() / 8), np.full(16, 4), np.ones(16, int))
    result = jclogit.clogit("y ~ s(x) + strata(set)", {"y": y, "x": x, "set": strata})
    assert result.converged and np.isfinite(result.bse).all() and result.llf < -0.5


def test_degenerate_outcomes_and_extreme_units():
    data = reference("smooths")
    with pytest.warns(jclogit.SeparationWarning):
        result = jclogit.clogit(FORMULA + " + told", data.assign(told=1 * data.y))
    assert result.separated == list(result.params.index)
    with pytest.raises(ValueError, match="fitted exactly"):
        jclogit.clogit(FORMULA, data.assign(y=2), counts=True, overdispersion=True)
    for unit in (1e-130, 1e130):
        each = (jclogit.clogit(FORMULA, data.assign(x=k * data.x)) for k in (1, unit))
        assert_allclose(*(result.predict(which="choice") for result in each), atol=1e-3)


def test_a_strong_straight_effect_in_a_small_study_gets_its_likelihood_ratio():
    gap = np.append(np.linspace(0.3, 3, 19), -0.1)
    x, y, strata = np.c_[gap, -gap].ravel() / 2, np.tile([1, 0], 20), np.arange(40) // 2
    test = jclogit.clogit("y ~ s(x) + strata(set)", {"x": x, "y": y, "set": strata}).smooth_tests()
    ratio = 2 * (Enumerated(x, y, strata).fit()[2] + 20 * np.log(2))
    assert_allclose(test.iloc[0, :2], [1, ratio], atol=1e-2)


def simulate_sets(eta, seed=99, set_size=4, **columns):
    set_count = len(eta) // set_size
    sizes = np.full(set_count, set_size)
    y = draw(np.random.default_rng(seed), np.asarray(eta), sizes, np.ones(set_count, int))
    return pd.DataFrame({"y": y, "set": np.arange(len(eta)) // set_size, **columns})


@pytest.mark.parametrize("code", [9_999_999, -9_999, 999_999_999])
@pytest.mark.parametrize("coded_rows", [1, 30])
def test_a_missing_value_code_leaves_the_curve_and_its_test_as_they_were(code, coded_rows):
    x = np.random.default_rng(1).normal(50, 10, 1_600)
    data = simulate_sets(np.exp(-(((x - 50) / 8) ** 2)), x=x)
    data.loc[data.index[7::50][:coded_rows], "x"] = code
    result = jclogit.clogit("y ~ s(x) + strata(set)", data)
    clean = jclogit.clogit("y ~ s(x) + strata(set)", data[data.x != code])
    curve, expected = (fit.effect("x", [35, 42, 58, 65], reference=50) for fit in (result, clean))
    assert (abs(curve.estimate - expected.estimate) < 0.4 * expected.std_error).all()
    assert_allclose(curve.std_error, expected.std_error, rtol=0.12)
    statistics = [fit.smooth_tests().statistic.iloc[0] for fit in (result, clean)]
    assert statistics[0] == pytest.approx(statistics[1], abs=4) and statistics[1] > 15


def test_outliers_beyond_the_precision_are_refused_with_a_remedy():
    data = reference("smooths")
    expected = jclogit.clogit(FORMULA, data.drop(index=3))
    data.loc[3, "x"] = 1e12
    with pytest.raises(ValueError, match=r"the value 1e\+12 .* replace it with NaN"):
        jclogit.clogit(FORMULA, data)
    with pytest.warns(jclogit.MissingDataWarning):
        same(jclogit.clogit(FORMULA, data.replace(1e12, np.nan)), expected)
    with pytest.raises(ValueError, match=r"s\(x\) has distant outliers.*float64"):
        jclogit.clogit(FORMULA, data.replace(1e12, 9_999), dtype="float32")


def test_an_effect_that_only_the_outliers_have_is_detected():
    rng = np.random.default_rng(0)
    x = np.where(rng.random(2_000) < 0.05, 1e5, rng.normal(size=2_000))
    result = jclogit.clogit("y ~ s(x) + strata(set)", simulate_sets(2.0 * (x > 10), x=x))
    effect = result.effect("x", 1e5, reference=0).iloc[0]
    assert effect.lower < 2 < effect.upper and result.smooth_tests().pvalue.iloc[0] < 1e-8


def test_knots_follow_skewed_data_whatever_the_range():
    x = np.exp(4 * np.random.default_rng(0).normal(size=40_000))
    data = simulate_sets(0.4 * np.log(np.minimum(x, 50) + 0.1), x=x)
    effect = jclogit.clogit("y ~ s(x) + strata(set)", data).effect("x", 0.5, reference=0.05)
    assert abs(effect.estimate - 0.4 * np.log(4)).item() < 3 * effect.std_error.item() < 0.2


def test_rounding_error_makes_no_distinct_values():
    data = reference("smooths")
    noise = (data.x + 0.1) - data.x - 0.1
    exact = jclogit.clogit(FORMULA, data.assign(x=data.x.round()))
    noisy = jclogit.clogit(FORMULA, data.assign(x=data.x.round() + noise))
    assert noise.any() and noisy.names == exact.names
    assert_allclose(noisy.params, exact.params, atol=1e-5)


def simulate_habitat_use(jitter=0.0):
    rng = np.random.default_rng(0)
    hour = np.repeat(rng.uniform(0, 24, 600), 4) + jitter * rng.normal(size=2_400)
    habitat = rng.choice(["forest", "open"], 2_400)
    eta = (habitat == "open") * 1.5 * np.cos(2 * np.pi * hour / 24)
    return simulate_sets(eta, hour=hour, habitat=habitat)


def compute_harmonic_deviance(data):
    """The likelihood-ratio statistic of the true curve, which has one parameter."""
    is_open = 1.0 * (data.habitat == "open")
    X = np.c_[is_open, is_open * np.cos(2 * np.pi * data.hour / 24)]
    full, reduced = (Enumerated(x, data.y, data.set).fit()[2] for x in (X, X[:, 0]))
    return 2 * (full - reduced)


@pytest.mark.parametrize(
    ("by", "base"), [("habitat", "forest"), ("relevel(factor(habitat), ref='open')", "open")]
)
def test_smooths_of_a_matching_variable_are_differences_from_the_reference(by, base):
    data = simulate_habitat_use()
    with pytest.warns(jclogit.AliasingWarning, match="differences from it"):
        result = jclogit.clogit(f"y ~ habitat + s(hour, by={by}) + strata(set)", data)
    assert len(result.aliased) == 10 and all(f"[{base}]" in name for name in result.aliased)
    statistic = result.term_tests().statistic.iloc[-1]
    assert 0.7 < statistic / compute_harmonic_deviance(data) < 1.05
    assert result.smooth_tests().statistic.max() == pytest.approx(statistic)
    effect = result.effect("habitat", at={"hour": [3, 6, 12, 20]})
    expected = 1.5 * np.cos(2 * np.pi * np.array([3, 6, 12, 20]) / 24)
    assert (abs(effect.estimate - expected) < 2.5 * effect.std_error).all()
    with pytest.warns(jclogit.AliasingWarning):
        assert result.effect("hour", at={"habitat": [base]}).estimate.isna().all()


def test_a_term_is_tested_whole_when_its_smooths_can_replace_each_other():
    data = simulate_habitat_use(jitter=0.01)
    result = jclogit.clogit("y ~ habitat + s(hour, by=habitat) + strata(set)", data)
    assert 0.7 < result.term_tests().statistic.iloc[-1] / compute_harmonic_deviance(data) < 1.05
    assert result.smooth_tests().statistic.max() < 20


def test_a_smooth_that_another_can_replace_is_not_significant():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=4_000)
    data = simulate_sets(np.sin(2 * np.pi * x), x=x, copy=x + 1e-3 * rng.normal(size=4_000))
    result = jclogit.clogit("y ~ s(x) + s(copy) + strata(set)", data)
    assert result.edf.max() > 4 and result.smooth_tests().pvalue.min() > 0.01
    with pytest.raises(ValueError, match=r"use term_tests\(\)"):
        result.wald_test()


def test_the_test_removes_the_line_from_an_ill_conditioned_model():
    data = reference("smooths").assign(u=lambda d: d.x + np.sin(d.index), v=lambda d: d.z**2)
    data["y"] = simulate_sets(0.3 * data.x + data.u, set_size=5).y
    data["near"] = data.u + 1e-5 * data.v
    terms = ("s(x) + z + u + v", "s(x) + z + u + near")
    plain, whitened = (jclogit.clogit(f"y ~ {x} + strata(set)", data) for x in terms)
    assert_allclose(whitened.smooth_tests().statistic, plain.smooth_tests().statistic, rtol=0.02)


def test_a_random_slope_without_variance_leaves_a_smooths_test_as_it_was():
    rng = np.random.default_rng(4)
    x = rng.normal(size=40)
    w = rng.uniform(0, 6, 40)
    group = simulate_sets(0.5 * x - 2 * (w - 3) ** 2, x=x, w=w)
    data = pd.concat([group.assign(id=k, set=group.set + 100 * k) for k in range(3)])
    plain = jclogit.clogit("y ~ x + s(w) + strata(set)", data)
    mixed = jclogit.clogit("y ~ x + s(w) + (0 + x | id) + strata(set)", data)
    assert not mixed.random_sd.any() and plain.smooth_tests().pvalue.item() < 1e-8
    assert_allclose(mixed.smooth_tests().statistic, plain.smooth_tests().statistic, rtol=0.05)


@pytest.mark.parametrize("curve", ["slightly bent", "a narrow peak"])
def test_bands_cover_features_that_the_data_barely_show(curve):
    assert smooth_rates(curve, 200, 60)[:, 0].mean() > 0.92


def test_knots_follow_the_rows_of_rounded_skewed_data():
    x = np.floor(np.random.default_rng(0).lognormal(1, 1.5, 12_000))
    result = jclogit.clogit("y ~ s(x) + strata(set)", simulate_sets(0.5 * np.log1p(x), x=x))
    values = np.array([1, 2, 3, 5, 10, 30])
    effect = result.effect("x", values, reference=0)
    assert (abs(effect.estimate - 0.5 * np.log1p(values)) < 2.5 * effect.std_error).all()


def test_knots_follow_only_the_rows_that_inform_the_smooth():
    rng = np.random.default_rng(0)
    is_low = np.arange(8_000) < 2_000
    dose = np.where(is_low, rng.uniform(0, 10, 8_000), rng.uniform(20, 200, 8_000))
    data = simulate_sets(is_low * np.sin(dose * np.pi / 5), dose=dose, low=is_low)
    formula = "y ~ s(dose) + strata(set)"

    def compute_curve(result, **options):
        return result.effect("dose", [2.5, 5, 7.5], reference=0.5, **options).iloc[:, :2]

    expected = compute_curve(jclogit.clogit(formula, data[is_low]))
    for result in (
        jclogit.clogit(formula, data, subset="low"),
        jclogit.clogit(formula, data.assign(y=data.y * is_low)),
        jclogit.clogit(formula, data.assign(n=1 * is_low), freq_weights="n"),
    ):
        assert_allclose(compute_curve(result), expected, rtol=1e-6)
    by_level = jclogit.clogit("y ~ s(dose, by=low) + strata(set)", data)
    assert_allclose(compute_curve(by_level, at={"low": [True]}), expected, rtol=0.01)


def test_a_level_with_two_values_gets_a_line():
    data = reference("smooths")
    data["z"] = data.z.where(data.g == "a", data.z.round())
    with pytest.warns(jclogit.AliasingWarning, match=r"\[b\]\[bend 1\]"):
        result = jclogit.clogit("y ~ g + s(z, by=g) + strata(set)", data)
    assert result.converged and result.edf.iloc[1] == pytest.approx(1)
    assert_allclose(result.predict(data), result.predict())


def test_smooths_by_level_need_the_levels_main_effect():
    data = simulate_habitat_use(jitter=5)
    with pytest.raises(ValueError, match=r"levels of habitat.*g \+ s\(x, by=g\)"):
        jclogit.clogit("y ~ s(hour, by=habitat) + strata(set)", data)
    assert jclogit.clogit("y ~ habitat + s(hour, by=habitat) + strata(set)", data).converged


def test_an_effect_of_codes_on_both_sides_is_detected():
    rng = np.random.default_rng(0)
    x = rng.choice([0, -9_999, 99_999], 1_200, p=[0.6, 0.2, 0.2]) + rng.poisson(3, 1_200) * 1.0
    x = np.where(abs(x) > 100, np.round(x, -3), x)
    is_code = abs(x) > 100
    data = simulate_sets(0.9 * is_code, x=x)
    deviance = 2 * (Enumerated(is_code, data.y, data.set).fit()[2] + 300 * np.log(4))
    statistic = jclogit.clogit("y ~ s(x) + strata(set)", data).smooth_tests().statistic.item()
    assert 0.3 * deviance < statistic < deviance + 5 and deviance > 35


def test_smooths_by_level_of_timestamps_with_a_code():
    rng = np.random.default_rng(0)
    seconds = rng.integers(0, 500, 1_600)
    data = simulate_sets(np.sin(seconds / 100), x=1.7e9 + seconds, g=rng.choice(list("ab"), 1_600))
    formula = "y ~ g + s(x, by=g) + strata(set)"
    is_coded = data.index % 23 == 0
    clean = jclogit.clogit(formula, data[~is_coded])
    result = jclogit.clogit(formula, data.assign(x=data.x.mask(is_coded, 99_999)))
    arguments = {"values": [1.7e9 + 450], "reference": 1.7e9 + 150, "at": {"g": list("ab")}}
    effect, expected = (fit.effect("x", **arguments) for fit in (result, clean))
    assert (abs(effect.estimate - expected.estimate) < 0.4 * expected.std_error).all()
