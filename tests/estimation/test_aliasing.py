import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jclogit
from tests.oracles import Enumerated, draw, infert, large_study, precise_step, study


def aliased(X, y, strata, expected, **options):
    with pytest.warns(jclogit.AliasingWarning, match=f"x{expected[0]}") as caught:
        result = jclogit.fit(X, y, strata, **options)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert result.aliased == [f"x{j}" for j in expected] and result.converged
    assert np.isnan(result.params[expected]).all() and np.isnan(result.bse[expected]).all()
    without = jclogit.fit(np.delete(X, expected, 1), y, strata)
    assert_allclose(np.delete(result.params, expected), without.params, rtol=1e-6)
    assert_allclose(np.delete(result.bse, expected), without.bse, rtol=1e-6)
    assert_allclose([result.llf, result.aic], [without.llf, without.aic])
    assert "aliased" in str(result.summary())


@pytest.fixture(params=[True, False], ids=["one case", "many cases"])
def data(request):
    return study(one_case=request.param)


@pytest.mark.parametrize("optimizer", ["newton", "lbfgs"])
def test_constants_and_the_later_of_collinear_columns(data, optimizer):
    X, y, strata = data
    dummies = np.eye(3)[np.random.default_rng(0).integers(3, size=len(y))]
    columns = np.c_[
        np.ones(len(y)), X[:, :2], 0.1 * strata, X[:, :2] @ [0.3, 1e5], dummies, X[:, 2]
    ]
    aliased(columns, y, strata, [0, 3, 4, 7], optimizer=optimizer)


def test_age_and_calendar_year(data):
    X, y, strata = data
    year = 2000 + X[:, 0]
    age = year - np.random.default_rng(0).uniform(1930, 1990, 60)[strata]
    aliased(np.c_[age, X[:, 1], year], y, strata, [2])
    aliased(np.c_[(age - 40) / 7, X[:, 1], (year - 2000) / 3], y, strata, [2])


def test_rounding_noise_is_not_variation(data):
    X, y, strata = data
    noisy = (0.1 * strata + 1 + X[:, 0]) - X[:, 0]
    assert len(np.unique(noisy)) > 70
    aliased(np.c_[X, noisy], y, strata, [3])


def test_collinearity_in_float32_input(data):
    X, y, strata = data
    X = X.astype(np.float32)
    aliased(np.c_[X, X[:, 0] + X[:, 1]], y, strata, [3])


@pytest.mark.parametrize("gap", [1e-3, 1e-6, 1e-9])
def test_nearly_collinear_columns_are_estimated(data, gap):
    X, y, strata = data
    X[:, 1] = X[:, 0] + gap * X[:, 1]
    result = jclogit.fit(X, y, strata)
    step, errors = precise_step(X, y, strata, result.params)
    assert result.converged and np.all(abs(step) < 1e-5 * errors)
    assert_allclose(result.bse, errors, rtol=1e-5)
    assert_allclose(result.predict(), X @ result.params, atol=1e-5)


def test_a_large_column_that_varies_in_one_stratum_is_kept():
    X, y, strata = study(sizes=(3, 3), one_case=True)
    rare = np.zeros(len(y))
    rare[np.flatnonzero(y == 0)[:2]] = 1, -2
    result = jclogit.fit(np.c_[X, 1e12 + rare], y, strata)
    assert_allclose(result.params, Enumerated(np.c_[X, rare], y, strata).fit()[0], rtol=1e-8)


def test_on_data_large_enough_for_a_warm_start():
    X, y, strata = large_study(strata=20_000, p=3)
    aliased(np.c_[X, X[:, 0] - X[:, 2]], y, strata, [3])


def test_a_matching_variables_interaction_is_estimated():
    data = infert()
    with pytest.warns(jclogit.AliasingWarning, match="NaN: age"):
        result = jclogit.clogit("case ~ induced * age + strata(stratum)", data)
    expected = Enumerated(
        np.c_[data.induced, data.induced * data.age], data.case, data.stratum
    ).fit()
    assert_allclose(result.params[["induced", "induced:age"]], expected[0], rtol=1e-8)


def test_every_column_aliased():
    _, y, strata = study(one_case=True)
    with pytest.warns(jclogit.AliasingWarning):
        result = jclogit.fit(pd.DataFrame({"a": strata}), y, strata)
    assert result.converged and result.df_model == 0
    assert_allclose(result.llf, -np.log(np.bincount(strata)).sum())
    assert "aliased" in str(result.summary())


def simulate_matched_sets(seed=0, set_count=300):
    """Sets of 4 with one case. `male`, `age` and `site` are matching variables."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"set": np.arange(4 * set_count) // 4})
    data["x"] = rng.integers(0, 2, len(data))
    data["level"] = rng.integers(1, 4, len(data))
    data["alt"] = np.tile(list("abcd"), set_count)
    data["male"] = np.repeat(rng.integers(0, 2, set_count), 4)
    data["age"] = np.repeat(rng.normal(size=set_count), 4)
    data["site"] = np.repeat(rng.choice(list("pqr"), set_count), 4)
    eta = 0.7 * data.x + 0.4 * data.level + data.age * (data.alt == "c")
    data["y"] = draw(rng, eta.to_numpy(), np.full(set_count, 4), np.ones(set_count, int))
    return data


def fit_with_aliasing(terms, data, **options):
    with pytest.warns(jclogit.AliasingWarning):
        return jclogit.clogit(f"y ~ {terms} + strata(set)", data, **options)


@pytest.mark.parametrize(("factor", "base"), [("alt", "a"), ("relevel(factor(alt), ref='c')", "c")])
def test_constants_and_slopes_share_the_reference_level(factor, base):
    data = simulate_matched_sets()
    result = fit_with_aliasing(f"{factor} + age:{factor}", data)
    dummies = pd.get_dummies(data.alt).drop(columns=base).to_numpy(float)
    oracle = Enumerated(np.c_[dummies, dummies * data[["age"]].to_numpy()], data.y, data.set).fit()
    assert result.aliased == [f"age:{factor}[{base}]"]
    assert_allclose([result.params.dropna(), result.bse.dropna()], oracle[:2], rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"cov_type": "robust"}, {"firth": True}], ids=str)
def test_levels_have_no_estimate_against_an_uninformative_reference(options):
    data = simulate_matched_sets()
    data.loc[data.set < 20, "level"] = 0
    result = fit_with_aliasing("C(level) + x", data, **options)
    assert result.odds_ratios().iloc[:3].isna().all(axis=None) and result.df_model == 3
    assert result.aliased == result.names[:3]

    # The warning's remedy, and every identified figure, equal a fit with level 1 as the reference.
    X = pd.DataFrame({"two": data.level == 2, "three": data.level == 3, "x": data.x})
    expected = jclogit.fit(X, data.y, data.set, **options)
    releveled = fit_with_aliasing("relevel(factor(level), ref=1) + x", data, **options)
    assert_allclose(releveled.params.dropna(), expected.params, rtol=1e-6)
    effect = result.effect("level", [2, 3], reference=1)
    assert_allclose(effect.iloc[:, :6], expected.tidy().iloc[:2, :6], rtol=1e-4)
    assert_allclose(result.tidy().loc["x"], expected.tidy().loc["x"], rtol=1e-4)
    assert_allclose(result.term_tests(method="wald").iloc[0, :3], expected.wald_test(np.eye(2, 3)))
    assert_allclose(result.term_tests().iloc[0], releveled.term_tests().iloc[0], rtol=1e-5)


def test_only_levels_linked_to_the_reference_have_estimates():
    data = simulate_matched_sets()
    data["level"] += 3 * data.male
    result = fit_with_aliasing("C(level)", data)
    assert result.aliased == [f"C(level)[T.{level}]" for level in (4, 5, 6)]
    women = data[data.male == 0]
    oracle = Enumerated(np.c_[women.level == 2, women.level == 3], women.y, women.set).fit()
    assert_allclose(result.params.dropna(), oracle[0], rtol=1e-6)


def test_slopes_have_no_estimate_against_a_level_without_information():
    data = simulate_matched_sets()
    data.loc[data.site == "p", "x"] = 0
    result = fit_with_aliasing("x + x:site", data)
    assert result.params.isna().all()
    at_q = data[data.site == "q"]
    effect = result.effect("x", at={"site": ["q"]})
    assert_allclose(effect.estimate, Enumerated(at_q.x, at_q.y, at_q.set).fit()[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("terms", "variable", "value", "reference"),
    [
        ("x + x:male", "male", 1, 0),
        ("x + I(x * age)", "age", 1, 0),
        ("x + x:site", "site", "q", "p"),
        ("x + x:ns(age, df=2)", "age", 1, 0),
        ("x + offset(x * age)", "age", 1, 0),
    ],
)
def test_a_matching_variable_has_no_effect_without_its_main_term(terms, variable, value, reference):
    data = simulate_matched_sets()
    result = jclogit.clogit(f"y ~ {terms} + strata(set)", data)
    with pytest.warns(jclogit.AliasingWarning):
        effect = result.effect(variable, [value], reference=reference, at={"x": [0, 1]})
    assert effect.estimate.isna().all() and effect.std_error.isna().all()
    assert np.isfinite(result.effect("x", at={variable: [value]}).estimate).all()
    rows = pd.DataFrame({"x": 1, variable: [value, reference]})
    with pytest.warns(jclogit.AliasingWarning, match=f"1 row.*{variable}"):
        predicted = result.predict(rows, reference={variable: reference}, se=True)
    assert predicted.iloc[0].isna().all() and predicted.iloc[1, 0] == 0


def test_comparability_follows_chains_of_strata_and_late_variation():
    data = simulate_matched_sets(set_count=700)
    data["level"] += 2 * data.male
    data.loc[data.set < 50, "level"] = 9
    data.loc[len(data) - 1, "age"] += 1
    result = jclogit.clogit("y ~ x + I(x * age) + x:C(level) + strata(set)", data)
    at = {"x": [1]}
    with pytest.warns(jclogit.AliasingWarning, match="Row 1"):
        effect = result.effect("level", [5, 9], at=at | {"age": [0]})
    assert effect.estimate.iloc[0] == pytest.approx(result.params["x:C(level)[T.5]"])
    assert np.isnan(effect.estimate.iloc[1])
    assert np.isfinite(result.effect("age", at=at | {"level": [1]}).estimate).all()


def test_column_summaries_follow_weights_and_not_the_position_in_a_stratum():
    data = simulate_matched_sets(set_count=1_900)  # a stride of 8 would see only first rows
    data["dose"] = np.where(data.alt == "a", 100.0, np.linspace(0, 3, len(data)))
    median = jclogit.clogit("y ~ dose + strata(set)", data).span("dose")[1]
    assert median == pytest.approx(data.dose.median(), abs=0.05)
    small = data.head(400).assign(n=lambda frame: 1 + 4 * (frame.set > 70))
    weighted = jclogit.clogit("y ~ dose + strata(set)", small, freq_weights="n")
    repeated = small.dose.repeat(small.n)
    assert weighted.span("dose")[1] == repeated.quantile(0.5, interpolation="higher")


def test_a_lagged_outcome_is_refused_only_within_its_own_stratum():
    data = simulate_matched_sets().assign(wave=lambda frame: frame.index % 4)
    with pytest.raises(ValueError, match="earlier outcome of the same stratum"):
        jclogit.clogit("y ~ x + lag(y, 1, wave, by=set) + strata(set)", data)
    formula = "y ~ x + lag(y, 1, set, by=alt) + strata(set)"
    result = jclogit.clogit(formula, data, subset="set > 0")
    later = data.assign(previous=data.y.shift(4))[4:]
    oracle = Enumerated(later[["x", "previous"]], later.y, later.set).fit()
    assert_allclose(result.params, oracle[0], rtol=1e-6)
