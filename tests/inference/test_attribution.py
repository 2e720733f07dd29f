"""Attributable fractions, against closed forms, the jackknife and simulated populations."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jclogit
from tests.oracles import Enumerated, infert

data = infert().assign(a=lambda d: 1 * (d.induced > 0), b=lambda d: 1 * (d.spontaneous > 0))


def fit_model(terms, frame=data, **options):
    return jclogit.clogit(f"case ~ {terms} + strata(stratum)", frame, **options)


def sample_sets(rng, prevalence, odds_ratio, case_count=1):
    """Return sets of five whose controls have each stratum's `prevalence` of `x`."""
    is_case = np.arange(5) < case_count
    odds = (prevalence / (1 - prevalence))[:, None] * np.where(is_case, odds_ratio, 1)
    x = rng.random(odds.shape) < odds / (1 + odds)
    stratum = np.arange(x.size) // 5
    return pd.DataFrame(
        {"stratum": stratum, "case": np.resize(is_case, x.size), "x": 1 * x.ravel()}
    )


def test_fraction_is_miettinens_and_number_has_the_coefficients_error():
    beta, errors, _ = Enumerated(data[["a", "spontaneous"]], data.case, data.stratum).fit()
    exposed_count = data.a[data.case == 1].sum()
    table = fit_model("a + spontaneous").attributable("a")
    number = exposed_count * -np.expm1(-beta[0])
    assert_allclose(table.estimate, [number / 83, number], rtol=1e-6)
    expected = exposed_count * np.exp(-beta[0]) * errors[0]
    assert table.std_error["number"] == pytest.approx(expected, rel=1e-6)
    limits = exposed_count * -np.expm1(-beta[0] + 1.959964 * errors[0] * np.array([1, -1]))
    assert_allclose(table.loc["number", ["lower", "upper"]], limits, rtol=1e-6)


def test_interacting_variable_needs_the_fitted_frame():
    frame = data.assign(b=data.b.mask(data.index == 0, 10**6))
    result = fit_model("a * b")
    cases = data[data.case == 1]
    with pytest.raises(ValueError, match="depends on b, so pass the fitted frame"):
        result.attributable("a")
    beta = Enumerated(np.c_[data.a, data.b, data.a * data.b], data.case, data.stratum).fit()[0]
    expected = -np.expm1(-cases.a * (beta[0] + beta[2] * cases.b)).mean()
    assert result.attributable("a", data=data).estimate["fraction"] == pytest.approx(expected)
    with pytest.raises(ValueError, match="in that order"):
        result.attributable("a", data=data.sort_values("age"))
    with pytest.raises(ValueError, match="in that order"):
        other = frame.assign(b=frame.b.mask(frame.index == 1, 1))
        fit_model("b", frame).attributable("b", reference=0, data=other)


@pytest.mark.parametrize("cases", [(300, 200), (60, 440)])
def test_one_table_has_walters_variance(cases):
    frame = pd.DataFrame({"stratum": 0, "x": [1, 0], "a": cases, "b": [250, 750]})
    row = jclogit.clogit("cbind(a, b) ~ x + strata(stratum)", frame).attributable("x").iloc[0]
    remaining = (cases[1] / 500) / 0.75
    error = remaining * np.sqrt(cases[0] / cases[1] / 500 + 250 / 750 / 1000)
    assert_allclose(row[:2], [1 - remaining, error], rtol=5e-3)


def test_two_counts_have_the_binomial_variance():
    frame = pd.DataFrame({"stratum": 0, "x": [1, 0], "case": [300, 200], "time": [1, 3]})
    row = fit_model("x + offset(log(time))", frame, counts=True).attributable("x").iloc[0]
    assert_allclose(row[:2], [1 - 0.4 / 0.75, np.sqrt(0.4 * 0.6 / 500) / 0.75], rtol=2e-3)


@pytest.mark.parametrize("missing", [0, 0.3])
@pytest.mark.parametrize("options", [{}, {"sampling_weights": "w"}])
def test_clustered_error_is_the_jackknifes(options, missing):
    rng = np.random.default_rng(0)
    frame = sample_sets(rng, np.repeat(rng.beta(1, 3, 40), 5), 4, case_count=2)
    frame["site"] = frame.stratum // 5
    frame["w"] = 1.0 + frame.stratum % 3 if options else 1.0
    frame["z"] = np.where(rng.random(len(frame)) < missing, np.nan, 0)
    complete = frame.dropna()
    oracle = Enumerated(complete.x, complete.case, complete.stratum)
    strata = complete.groupby("stratum").first()
    grid = np.linspace(0.5, 2.5, 21)
    scores = np.array([[part[1][0] for part in oracle.strata([beta])] for beta in grid])
    replicates = []
    for site in range(40):
        beta = np.interp(0, -scores @ (strata.w * (strata.site != site)), grid)
        cases = frame[frame.case & (frame.site != site)]
        replicates.append(np.average(-np.expm1(-beta * cases.x), weights=cases.w))
    with pytest.warns(jclogit.MissingDataWarning) if missing else np.errstate():
        result = fit_model("x + offset(z)", frame, cluster="site", **options)
    row = result.attributable("x").loc["fraction"]
    assert row.estimate == pytest.approx(np.mean(replicates), abs=2e-3)
    assert row.std_error == pytest.approx(np.sqrt(39) * np.std(replicates), rel=0.04)


@pytest.mark.parametrize("options", [{}, {"cov_type": "robust"}, {"cluster": "education"}])
def test_frequency_weights_equal_repeated_strata(options):
    frame = data.assign(n=1 + data.stratum % 2)
    repeated = pd.concat([frame, frame[frame.n == 2].assign(stratum=lambda d: -d.stratum)])
    weighted = fit_model("b", frame, freq_weights="n", **options).attributable("b")
    assert_allclose(weighted, fit_model("b", repeated, **options).attributable("b"), rtol=1e-6)


def test_table_equals_its_people():
    table = data.groupby(["education", "b"]).case.agg(case="sum", n="size").reset_index()
    grouped = jclogit.clogit("case ~ b + strata(education)", table, trials="n")
    people = jclogit.clogit("case ~ b + strata(education)", data)
    assert_allclose(grouped.attributable("b"), people.attributable("b"), rtol=1e-6)


def test_interval_covers_the_populations_fraction():
    rng = np.random.default_rng(0)
    expected = 0.5 / 1.4 * 0.8
    covered = 0
    for _ in range(150):
        row = fit_model("x", sample_sets(rng, np.full(300, 0.1), 5)).attributable("x").iloc[0]
        covered += row.lower < expected < row.upper
    assert 136 <= covered <= 148


@pytest.mark.parametrize("coding", ["C(induced)", "C(induced, contr.sum)"])
@pytest.mark.parametrize("frame", [None, data])
def test_levels_choose_the_exposed_cases(coding, frame):
    X = np.c_[data.induced == 1, data.induced == 2, data.b]
    beta = Enumerated(X, data.case, data.stratum).fit()[0]
    expected = data.case @ X[:, :2] * -np.expm1(-beta[:2])
    result = fit_model(f"{coding} + b")
    for levels, number in ((1, expected[0]), ([2], expected[1]), ([1, 2], expected.sum())):
        table = result.attributable("induced", levels=levels, data=frame)
        assert_allclose(table.estimate, [number / 83, number], rtol=1e-6)
    for levels in ([3], [0], []):
        with pytest.raises(ValueError, match="levels must list some of 1, 2"):
            result.attributable("induced", levels=levels)
    with pytest.raises(ValueError, match=r"Fit C\(induced\)"):
        fit_model("induced").attributable("induced", reference=0, levels=[1])


def test_levels_apply_at_every_lag():
    rng = np.random.default_rng(0)
    days = pd.DataFrame({"t": range(400), "g": rng.choice(list("abc"), 400)})
    days = days.assign(stratum=days.t // 8, case=rng.poisson(3 + 2 * (days.g == "c")))
    with pytest.warns(jclogit.MissingDataWarning):
        result = fit_model("g + lag(g, 1, t)", days, counts=True)
    with pytest.raises(ValueError, match="pass the fitted frame"):
        result.attributable("g", levels="c")
    log_ratio = result.params.iloc[1] * (days.g == "c")
    log_ratio += result.params.iloc[3] * (days.g.shift() == "c")
    expected = (days.case * -np.expm1(-log_ratio))[1:].sum()
    table = result.attributable("g", levels="c", data=days)
    assert table.estimate["number"] == pytest.approx(expected)


def test_pre_exposure_windows_are_not_exposure():
    rng = np.random.default_rng(0)
    people = pd.DataFrame({"id": range(300), "start": 1, "end": 90, "dose": 40})
    people["day"] = np.where(rng.random(300) < 0.1, 42, rng.integers(1, 91, 300))
    intervals = jclogit.designs.sccs(
        people,
        **{"id": "id", "start": "start", "end": "end", "event": "day", "exposure": "dose"},
        windows=[(-28, -2), (-1, -1), (0, 6)],
    )
    # Everyone has the same intervals, so the ratios are those of the crude rates.
    totals = intervals.groupby("dose")[["events", "duration"]].sum()
    excess = totals.events - totals.duration * totals.events.iloc[0] / totals.duration.iloc[0]
    formula = "events ~ dose + offset(log(duration)) + strata(id)"
    for frame in (intervals, pd.read_csv(io.StringIO(intervals.to_csv(index=False)))):
        result = jclogit.clogit(formula, frame, counts=True)
        assert result.attributable("dose").estimate["number"] == pytest.approx(excess["0 to 6"])
        number = result.attributable("dose", levels=["-1", "0 to 6"]).estimate["number"]
        assert number == pytest.approx(excess["-1"] + excess["0 to 6"])


def test_matching_variable_has_no_attributable_fraction():
    frame = data.assign(old=1 * (data.age > 31))
    result = fit_model("b + b:old", frame)
    with pytest.warns(jclogit.AliasingWarning, match="matching variable"):
        assert result.attributable("old", data=frame).isna().all(axis=None)
    assert np.isfinite(result.attributable("b", data=frame)).all(axis=None)


def test_cases_with_a_missing_modifier_are_refused_with_a_remedy():
    frame = data.assign(exposed=1 * (data.spontaneous > 0), z=data.induced.mask(data.age == 25))
    with pytest.warns(jclogit.MissingDataWarning):
        result = fit_model("exposed * z", frame)
    with pytest.raises(ValueError, match=r"z is missing for 5 cases.*subset='z.notna\(\)'"):
        result.attributable("exposed", data=frame)
    complete = frame.dropna()
    expected = fit_model("exposed * z", complete).attributable("exposed", data=complete)
    restricted = fit_model("exposed * z", frame, subset="z.notna()")
    assert_allclose(restricted.attributable("exposed", data=frame), expected, rtol=1e-6)
