"""Tests, contrasts, profile intervals and Firth's correction."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import chi2

import jclogit
from tests.oracles import Enumerated, maximize, reference, study

X, y, strata = study(strata=20, sizes=(2, 5))
ORACLE = Enumerated(X, y, strata)
data = reference("m_to_n")
CUTOFF = chi2.ppf(0.95, 1)


def clogit(right, frame=data, **options):
    return jclogit.clogit(f"y ~ {right} + strata(set)", frame, **options)


def profile(function, column, value, p):
    return maximize(lambda rest: function(np.insert(rest, column, value)), np.zeros(p - 1))[1]


def test_nested_fits():
    small = jclogit.fit(X[:, 0] - X[:, 2], y, strata)
    large = jclogit.fit(X, y, strata)
    statistic = 2 * (ORACLE.fit()[2] - Enumerated(X[:, 0] - X[:, 2], y, strata).fit()[2])
    assert_allclose(large.lr_test(small), (statistic, 2, chi2.sf(statistic, 2)))
    assert small.lr_test(large) == large.lr_test(small)
    assert clogit("ns(age, df=3)").lr_test(clogit("age")).df == 2
    assert clogit("x + z").lr_test(clogit("x + offset(z)")).df == 1


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: clogit("x", data[1:]), "different rows"),
        (lambda: clogit("x", data.assign(y=1 - data.y)), "different rows"),
        (lambda: clogit("x", data.assign(set=data.set // 2)), "different rows"),
        (lambda: clogit("x").without_data(), "kept without them"),
        (lambda: clogit("x", counts=True), "counts=True and the other not"),
        (lambda: clogit("x", cov_type="robust"), "not valid with robust errors"),
        (lambda: clogit("age"), "not nested"),
        (lambda: clogit("x + offset(log(w))"), "not nested"),
        (lambda: clogit("x", firth=True), "different penalties"),
    ],
)
def test_fits_that_cannot_be_compared(other, message):
    with pytest.raises(ValueError, match=message):
        clogit("x + z").lr_test(other())


def test_term_tests():
    full = clogit("x + group + ns(age, df=2)")
    table = full.term_tests()
    wald = full.term_tests(method="wald")
    assert list(table.index) == ["x", "group", "ns(age, df=2)"] and list(table.df) == [1, 2, 2]
    assert_allclose(table.statistic["group"], 2 * (full.llf - clogit("x + ns(age, df=2)").llf))
    beta = full.params.to_numpy()[1:3]
    covariance = full.cov_params().to_numpy()[1:3, 1:3]
    assert_allclose(wald.statistic["group"], beta @ np.linalg.solve(covariance, beta))


def test_hypotheses_by_name_and_by_matrix():
    result = clogit("x * group")
    row = np.array([1, 0, 0, 0, -2.0])
    error = np.sqrt(row @ result.cov_params() @ row)
    for way in ("x - 2 * x:group[T.c]", {"x": 1, "x:group[T.c]": -2}, row, [row], row[None]):
        table = result.contrast(way)
        assert_allclose(table.odds_ratio, np.exp(row @ result.params))
        assert_allclose(table.odds_ratio_upper, np.exp(row @ result.params + CUTOFF**0.5 * error))
    assert_allclose(
        result.wald_test("x = 2 * x:group[T.c] + 1").statistic,
        ((row @ result.params - 1) / error) ** 2,
    )
    joint = result.wald_test("x:group")
    assert_allclose(result.wald_test("x:group[T.b] = 0, x:group[T.c] = 0"), joint)
    assert_allclose(result.wald_test(["x:group", "x:group[T.b] - x:group[T.c]"]), joint)
    for bad, message in [
        ("x * x", "linear"),
        ("dose", "Cannot read"),
        ([1, 2], "5 finite"),
        ("x = 0, x = 1", "contradict"),
    ]:
        with pytest.raises(ValueError, match=message):
            result.wald_test(bad)


def test_the_odds_ratio_of_an_exposure_at_chosen_modifiers():
    result = clogit("z * age + z * group + x")
    table = result.effect("z", at={"age": [30, 60], "group": "c"})
    by_hand = result.contrast([f"z + {age} * z:age + z:group[T.c]" for age in (30, 60)])
    assert_allclose(table, by_hand)
    assert list(table.index) == [(1, 30, "c"), (1, 60, "c")]
    assert_allclose(
        result.effect("group", at={"z": 0}).estimate, result.params[["group[T.b]", "group[T.c]"]]
    )
    assert_allclose(clogit("x").effect("x", 3, reference=1).estimate, 2 * clogit("x").params)
    with pytest.raises(ValueError, match="depends on age, group"):
        result.effect("z")


@pytest.mark.parametrize("mix", [0, 1e5])
def test_profile_intervals(mix):
    """The mixed columns are nearly collinear, but have the same last coefficient."""
    result = jclogit.fit(X + np.outer(X[:, 0], [0, mix, 0]), y, strata)
    for limit in result.conf_int(method="profile", terms="x2")[0]:
        assert_allclose(
            2 * (result.llf - profile(lambda b: ORACLE.at(b)[0], 2, limit, 3)), CUTOFF, rtol=1e-6
        )


def test_a_separated_coefficient_has_one_finite_profile_limit():
    columns = np.c_[X[:, 0], 1.0 * np.isin(np.arange(len(y)), np.flatnonzero(y == 0)[::9])]
    with pytest.warns(jclogit.SeparationWarning):
        result = jclogit.fit(columns, y, strata)
    low, high = result.conf_int(method="profile")[1]
    oracle = Enumerated(columns, y, strata)
    assert low == -np.inf
    assert_allclose(
        2 * (result.llf - profile(lambda b: oracle.at(b)[0], 1, high, 2)), CUTOFF, rtol=1e-6
    )
    dropped = [profile(lambda b: oracle.at(b)[0], j, 0, 2) for j in range(2)]
    assert_allclose(result.term_tests().statistic, 2 * (result.llf - np.array(dropped)), rtol=1e-5)


@pytest.mark.parametrize(("b", "c"), [(30, 10), (7, 0), (1, 0), (0, 3)])
def test_firth_for_pairs(b, c):
    x = [1, 0] * b + [0, 1] * c + [1, 1]
    result = jclogit.fit(x, [1, 0] * (b + c + 1), np.arange(len(x)) // 2, firth=True)
    assert result.converged
    assert_allclose(np.exp(result.params), (b + 0.5) / (c + 0.5), rtol=1e-7)
    for limit in result.conf_int()[0]:
        value = (
            (b + 0.5) * limit - (b + c + 1) * np.logaddexp(0, limit) + np.log(b + c) / 2 - np.log(2)
        )
        assert_allclose(2 * (result.penalized_llf - value), CUTOFF, rtol=1e-6)


@pytest.mark.parametrize("optimizer", ["newton", "lbfgs"])
def test_firth_with_many_cases_and_separation(optimizer):
    columns = np.c_[X[:, 0], y * (strata < 3)]
    oracle = Enumerated(columns, y, strata)
    result = jclogit.fit(columns, y, strata, firth=True, optimizer=optimizer)
    beta, value = maximize(oracle.penalized, np.zeros(2))
    assert_allclose(result.params, beta, atol=1e-6)
    assert_allclose([result.penalized_llf, result.llf], [value, oracle.at(result.params)[0]])
    assert_allclose(result.cov_params(), np.linalg.inv(oracle.at(result.params)[2]), rtol=1e-6)
    assert_allclose(
        2 * (value - profile(oracle.penalized, 1, result.conf_int()[1, 1], 2)), CUTOFF, rtol=1e-5
    )
    assert_allclose(
        result.term_tests().statistic.iloc[1],
        2 * (value - profile(oracle.penalized, 1, 0, 2)),
        rtol=1e-6,
    )


def test_firth_leaves_out_aliased_columns():
    with pytest.warns(jclogit.AliasingWarning):
        result = jclogit.fit(np.c_[X, X[:, 0] + X[:, 1]], y, strata, firth=True)
    assert_allclose(result.params[:3], maximize(ORACLE.penalized, np.zeros(3))[0], atol=1e-6)


@pytest.mark.parametrize("seed", range(14, 22))
def test_firth_profiles_that_backtrack(seed):
    small = np.random.default_rng(seed).integers(-2, 3, (16, 3)), [1, 0] * 8, np.arange(16) // 2
    result = jclogit.fit(*small, firth=True)
    oracle = Enumerated(*small)
    value = profile(oracle.penalized, 0, result.conf_int()[0, 1], 3)
    assert_allclose(2 * (result.penalized_llf - value), CUTOFF, rtol=1e-4)


def test_effects_follow_the_coding():
    result = clogit("C(k) + C(flag) + log(w)", data.assign(k=1 + data.w % 3, flag=data.x > 0))
    assert_allclose(result.effect("k").estimate, result.params[:2])
    assert_allclose(result.effect("flag").estimate, result.params.iloc[2])
    with pytest.raises(ValueError, match="not defined at these values"):
        result.effect("w", reference=0)


def test_an_effect_that_is_not_identified_is_nan():
    with pytest.warns(jclogit.AliasingWarning):
        result = clogit("group", data.assign(group=data.group.where(data.set > 5, "0")))
    with pytest.warns(jclogit.AliasingWarning, match="identifies that comparison"):
        assert result.effect("group").estimate.isna().all()
    assert_allclose(
        result.effect("group", "b", reference="a").estimate,
        clogit("group", data[data.set > 5]).params.iloc[0],
    )


def test_no_likelihood_ratio_without_the_maximum():
    with pytest.warns(jclogit.ConvergenceWarning):
        result = clogit("x", max_iter=0, start=[3])
    for ask in (result.lr_test, result.term_tests):
        with pytest.raises(ValueError, match="converged"):
            ask()


@pytest.mark.parametrize("method", ["lr", "wald"])
@pytest.mark.filterwarnings("ignore::jclogit.AliasingWarning")
def test_a_term_is_tested_by_what_dropping_it_loses(method):
    frame = data.assign(k=1e3 * (data.w % 4))
    tables = [clogit(x, frame).term_tests(method=method) for x in ("k + C(k) + x", "C(k) + k + x")]
    assert_allclose(tables[0], tables[1].loc[tables[0].index], rtol=1e-6)
    assert list(tables[0].df) == [0, 2, 1] and np.isnan(tables[0].pvalue["k"])
    full = clogit("k + I(k == 1e3) + I(k == 2e3) + x", frame)
    expected = (
        full.wald_test(full.names[1:3])
        if method == "wald"
        else full.lr_test(clogit("k + x", frame))
    )
    assert_allclose(tables[0].loc["C(k)"], expected, rtol=1e-6)


def test_a_curve_is_compared_with_a_value_inside_the_data():
    result = clogit("ns(age, df=3) + log(w) + scale(x)")
    table, (low, middle, high) = result.effect("age"), result.span("age")
    assert (table.reference == middle).all() and abs(middle - data.age.median()) < 1
    assert low < table.index.min() < middle < table.index.max() < high
    rows = data.iloc[[0] * 5].assign(age=[middle, *table.index])
    assert_allclose(table.estimate, (result.predict(rows) - result.predict(rows).iloc[0])[1:])
    with pytest.warns(jclogit.ExtrapolationWarning, match=rf"age \({low:g} to {high:g}\)"):
        assert list(result.effect("age", [30, 90]).extrapolated) == [False, True]
    assert_allclose(result.effect("x").estimate, result.params.iloc[-1] / data.x.std())
    step = clogit("I(age > 30)")
    assert_allclose(step.effect("age").estimate.iloc[0], -step.params)


def test_effects_honour_relevel_and_offsets():
    result = clogit("relevel(factor(group), ref='b')")
    assert list(result.effect("group").index) == ["a", "c"]
    assert_allclose(result.effect("group").estimate, result.params)
    assert_allclose(clogit("x + offset(2 * x)").effect("x"), clogit("x").effect("x"))
    both = clogit("log(w) + offset(log(w))").effect("w", 6, reference=3)
    assert_allclose(both.estimate, np.log(2) * clogit("log(w)").params)


def test_likelihood_ratios_are_refused_where_float32_is_too_coarse():
    def fit_pairs(case_exposed, **options):
        weights = np.repeat([case_exposed, 10**7], 2)
        return jclogit.fit([1, 0, 0, 1], [1, 0] * 2, [0, 0, 1, 1], freq_weights=weights, **options)

    count = 10**7 + 9_000
    expected = 9_000**2 / (count + 10**7)  # McNemar's statistic
    result = fit_pairs(count, dtype="float32")
    firth = fit_pairs(count, dtype="float32", firth=True).without_data()
    for call in (
        result.lr_test,
        lambda: result.term_tests(method="lr"),
        lambda: result.conf_int(method="profile"),
        firth.summary,
    ):
        with pytest.raises(ValueError, match="Fit with dtype='float64', or use method='wald'"):
            call()
    assert "Likelihood ratio" not in str(result.summary())
    assert result.term_tests().statistic.iloc[0] == pytest.approx(expected, rel=0.01)
    assert firth.tidy(method="wald").z.iloc[0] ** 2 == pytest.approx(expected, rel=0.01)
    assert fit_pairs(count).lr_test().statistic == pytest.approx(expected, rel=1e-5)
    large = 2 * 10**7 * (3 * np.log(1.5) + np.log(0.5))
    assert fit_pairs(3 * 10**7, dtype="float32").lr_test().statistic == pytest.approx(large, 1e-4)
