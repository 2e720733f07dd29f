"""Lags, against joins on the time and against dlnm's figures."""

import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jclogit
from jclogit.cli import main
from tests.oracles import ROOT, same

pytestmark = pytest.mark.filterwarnings("ignore::jclogit.MissingDataWarning")


def panel():
    """Shuffled, with gaps in the times and in the values; and lags made by joining."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"id": np.arange(900) // 15, "t": np.arange(900) % 15})
    data = data.assign(x=rng.standard_normal(900), y=rng.integers(2, size=900))
    data.loc[::37, "x"] = np.nan
    data = data.sample(frac=0.9, random_state=0)
    for k in (1, 2, -1):
        earlier = data[["id", "t", "x"]].assign(t=data.t + k).rename(columns={"x": f"x{k % 4}"})
        data = data.merge(earlier, how="left")
    return data.assign(date=pd.Timestamp("2020-03-20") + pd.to_timedelta(data.t, "D"))


def fit(terms, data=None, **options):
    return jclogit.clogit(f"y ~ {terms} + strata(id)", panel() if data is None else data, **options)


@pytest.mark.parametrize(
    ("terms", "joined"),
    [
        ("lag(x, 1, t, by=id) + lag(x, -1, t, id)", "x1 + x3"),
        ("lag(x > 0, 2, date, by=[id // 10, id % 10])", "I(x2 > 0)"),
        ("lag(lag(x, 1, t, by=id), k=1, time=t + 0.1, by=id)", "I(x2 + 0 * lag(t, 1, t, by=id))"),
        ("lag(cut(x, [-9, 0, 1, 9]), 1, t, by=C(id))", "cut(x1, [-9, 0, 1, 9])"),
        ("moving_average(x, [0, 1, 2], t, by=id)", "I((x + x1 + x2) / 3)"),
        ("moving_average(x > 0, range(1, 3), date, id)", "I(((x1 > 0) + (x2 > 0)) / 2)"),
        ("ns(moving_average(x, lags=c(-1, 1), time=t, by=id), df=2)", "ns((x3 + x1) / 2, df=2)"),
        ("I(x - lag(x, 1, t, by=id))", "I(x - x1)"),
        ("crossbasis(x, date, 2, by=id)", "x + x1 + x2"),
        ("crossbasis(x, t, 2, lag_df=3, by=id)", None),
    ],
)
def test_lags_follow_time(terms, joined):
    result, expected = fit(terms), fit(joined or "x + x1 + x2")
    assert result.tally == expected.tally
    assert_allclose(result.predict(panel()), expected.predict(), atol=1e-9)


@pytest.mark.parametrize(
    "spell",
    [
        str,
        lambda x: x.date(),
        lambda x: x.tz_localize("Europe/Oslo"),
        lambda x: int(f"{x:%Y%m%d}"),
        lambda x: float(f"{x:%Y%m%d}"),
        lambda x: f"{x:%Y%m%d}",
        lambda x: f"{x:%Y/%m/%d}",
        lambda x: x + pd.Timedelta(minutes=x.day * 617 % 1440),
    ],
)
def test_dates_count_in_days_however_they_are_held(spell):
    data = panel()
    same(fit("lag(x, 2, date, by=id)", data.assign(date=data.date.map(spell))), fit("x2"))


def test_lags_reach_outside_the_subset_and_through_repeated_rows(tmp_path, capsys):
    data = panel()
    twice = pd.concat([data, data.assign(id2=1, y=1 - data.y)], ignore_index=True)
    expected = fit("x1", subset="t > 4")
    same(fit("lag(x, 1, t, by=id)", twice, subset="(t > 4) & is.na(id2)"), expected)
    data.to_csv(path := tmp_path / "d.csv")
    main(
        [
            "fit",
            str(path),
            "y ~ lag(x, 1, date, by=id) + strata(id)",
            "--subset=t > 4",
            "--no-cache",
        ]
    )
    assert f"{expected.llf:.4f}" in capsys.readouterr().out


def test_effects_are_cumulative_or_at_single_lags():
    result = fit("x + lag(x, 1, t, by=id) + I(lag(x, 2, t, by=id) ** 2)")
    a, b, c = result.params
    assert_allclose(result.effect("x", 2, reference=1).estimate, a + b + 3 * c)
    assert_allclose(result.effect("x", 2, reference=1, lag=[0, 1, 2]).estimate, [a, b, 3 * c])
    ax = jclogit.plots.lag_response(result, "x", 2, Figure().subplots(), reference=1)
    assert_allclose(np.log(ax.lines[0].get_ydata()), [a, b, 3 * c])
    with pytest.raises(ValueError, match="lags 0 to 2"):
        result.effect("x", lag=3)


def test_a_lagged_factor_keeps_its_reference():
    data = panel().assign(g=lambda d: np.sign(d.x.round()), g1=lambda d: np.sign(d.x1.round()))
    lagged, joined = fit("relevel(lag(g, 1, t, by=id), 0)", data), fit("relevel(g1, 0)", data)
    assert_allclose(lagged.effect("g"), joined.effect("g1"))
    assert_allclose(lagged.attributable("g"), joined.attributable("g1"))


def test_chicago_equals_dlnm_and_gnm():
    days = pd.read_csv(ROOT / "examples/chicago.csv", parse_dates=["date"])
    result = jclogit.clogit(
        "death ~ crossbasis(temp, date, 21, knots=quantile(temp, [0.1, 0.75, 0.9]), "
        "lag_knots=[1.0111928, 2.7794727, 7.6399559]) + crossbasis(pm10, date, 1) + "
        "strata(date.dt.year, date.dt.month, date.dt.day_of_week)",
        days,
        counts=True,
        overdispersion=True,
    )
    cold = result.effect("temp", -20, reference=20).iloc[0]
    assert result.nobs + result.tally.rows_set_aside == 4_656
    assert_allclose([result.scale, cold.rate_ratio], [1.1836972, 1.3365977], atol=1e-7)
    assert cold.std_error == pytest.approx(0.04543, abs=1e-5)
    for data in (None, days):
        fraction = result.attributable("temp", reference=20, data=data).estimate["fraction"]
        assert fraction == pytest.approx(0.0652487, abs=1e-7)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("lag(x, 1, t)", "several values at the time.*by=id"),
        ("lag(x, 1, 7 * t, by=id)", "no two times are 1 apart"),
        ("lag(x, 100000, t, by=id)", "k is 100,000, and the limit is 10,000"),
        ("lag(x, 1, 20200320 + t, by=id)", "20200332|20200333|20200334"),
        ("lag(x, 1, pd.to_timedelta(t, 'h'), by=id)", "not whole days"),
        ("lag(x, 1, 2020010100 + t // 9 * 100 + t % 9, by=id)", "looks like YYYYMMDDHH"),
        ("moving_average(x, 3, t, by=id)", r"list each lag.*\[0, 1, 2\]"),
        ("moving_average(x, (0, 3), t, by=id)", "list each lag"),
        ("moving_average(x, [1, 1], t, by=id)", "distinct"),
        ("moving_average(x, range(10**9), t, by=id)", "up to 10,000"),
        ("moving_average(C(id), [0, 1], t, by=id)", "one column of numbers"),
        ("lag(x, 0.5, t, by=id)", "k must be a whole number"),
        ("lag(x, 1, t.astype(str) + 'h', by=id)", "numbers or dates"),
        ("crossbasis(x, t, 2, lag_df=5, by=id)", "more columns than the 3 lags"),
    ],
)
def test_refusals(terms, message):
    with pytest.raises(ValueError, match=message):
        fit(terms)


def smooth_over_rows(x):
    return x.rolling(3).mean()


@pytest.mark.parametrize(
    "term",
    [
        "x.rolling(3).mean()",
        "x.groupby(id).rolling(3).mean()",
        "x.groupby(id).shift(1)",
        "x.expanding().mean()",
        "x.ewm(span=3).mean()",
        "x.cumsum()",
        "x.groupby(id).cummax()",
        "x.ffill()",
        "x.bfill()",
        "x.interpolate()",
        "x.pct_change()",
        "np.roll(x, 1)",
        "np.diff(x, prepend=0)",
        "np.convolve(x, [0.5, 0.5], 'same')",
        "np.maximum.accumulate(t)",
        "x.groupby(id).transform('cumsum')",
        "x.groupby(id).transform(lambda group: group.shift(1))",
        "x - x.groupby(id).transform('first')",
        "x.to_numpy()[::-1]",
        "C(t.duplicated())",
        "smooth_over_rows(x)",
        "lag(smooth_over_rows(x), 1, t, by=id)",
    ],
)
def test_order_dependent_expressions_are_refused(term):
    context = {"smooth_over_rows": smooth_over_rows}
    with pytest.raises(ValueError, match="order of the rows"):
        fit(f"I({term})", context=context)


def test_order_dependent_offsets_and_subsets_are_refused():
    with pytest.raises(ValueError, match=r"cumsum\(\) follows.*as a column"):
        fit("x + offset(t.cumsum())")
    with pytest.raises(ValueError, match=r"diff\(\) follows.*lag\(x"):
        fit("x", subset="t.diff() == 1")


def test_scans_of_constants_and_along_matrix_rows_are_accepted():
    data = panel()
    columns = dict(data.items()) | {"M": data[["x", "t"]].to_numpy()}
    same(fit("I(np.cumsum(M, axis=1)[:, 1])", columns), fit("I(x + t)"))
    same(fit("I(x - numpy.nanmean(x))", context={"numpy": np}), fit("x"))
    same(fit("cut(t, np.cumsum([-1, 5, 20]))"), fit("I(t > 4)"))


def test_moving_average_ignores_days_repeated_by_case_crossover():
    rng = np.random.default_rng(7)
    series = pd.DataFrame({"date": pd.date_range("2018-01-01", periods=120)})
    series["x"] = rng.normal(15, 6, len(series))
    series["mean3"] = series.x.rolling(3).mean()
    events = series.loc[series.index.repeat(rng.poisson(9, len(series))), ["date"]]
    events["sex"] = rng.choice(["f", "m"], len(events))
    days = jclogit.designs.case_crossover(events, series, date="date", keep="sex")
    formula = "events ~ moving_average(x, [0, 1, 2], date) + strata(set)"
    expected = jclogit.clogit("events ~ mean3 + strata(set)", days, counts=True)
    same(jclogit.clogit(formula, days, counts=True), expected)


def test_effects_follow_a_moving_average():
    data = panel().assign(mean2=lambda frame: (frame.x1 + frame.x2) / 2)
    result = fit("moving_average(x, [1, 2], t, by=id)", data)
    expected = fit("mean2", data)
    slope = expected.params.iloc[0]
    per_lag = [0, 1.5 * slope, 1.5 * slope]
    assert_allclose(result.effect("x", 4, reference=1).estimate, 3 * slope)
    assert_allclose(result.effect("x", 4, reference=1, lag=[0, 1, 2]).estimate, per_lag)
    ax = jclogit.plots.lag_response(result, "x", 4, Figure().subplots(), reference=1)
    assert_allclose(np.log(ax.lines[0].get_ydata()), per_lag, atol=1e-12)
    for frame in (None, data):
        assert_allclose(
            result.attributable("x", reference=1, data=frame),
            expected.attributable("mean2", reference=1),
        )
    assert result.predict(data[:1]).isna().all()


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_hourly_times_are_refused_with_a_working_remedy(zone):
    data = panel()
    data["time"] = pd.Timestamp("2020-03-20", tz=zone) + pd.to_timedelta(data.t, "h")
    with pytest.raises(ValueError, match="calendar days") as error:
        fit("lag(x, 1, time, by=id)", data)
    hours = re.search(r"give time as (.*?\('1h'\))", str(error.value))[1]
    result = fit(f"lag(x, 1, {hours}, by=id)", data)
    assert_allclose(result.predict(data), fit("x1").predict())


def test_year_month_codes_are_refused_with_a_working_remedy():
    data = panel().assign(time=lambda frame: 202001 + frame.t // 12 * 100 + frame.t % 12)
    with pytest.raises(ValueError, match="looks like YYYYMM") as error:
        fit("lag(x, 1, time, by=id)", data)
    months = str(error.value).partition("Give time as ")[2]
    same(fit(f"lag(x, 1, {months}, by=id)", data), fit("x1"))


def test_absent_times_are_named_with_their_term():
    weekdays = panel().query("date.dt.day_of_week < 5")
    with pytest.raises(ValueError, match=r"crossbasis\(x, date, 5.*times 2020-03-21, 2020-03-22"):
        fit("crossbasis(x, date, 5, by=id)", weekdays)
    with pytest.warns(jclogit.MissingDataWarning, match=r"lag\(x, 1, date, by=id\).*2020-03-22"):
        fit("lag(x, 1, date, by=id)", weekdays)
    with pytest.raises(ValueError, match=r"lag\(x, 1, date, by=id\).*2020-03-22"):
        fit(" + ".join(f"lag(x, {k}, date, by=id)" for k in range(1, 6)), weekdays)


def test_ambiguous_date_text_is_refused_with_a_working_remedy():
    data = panel().assign(time=lambda frame: frame.date.dt.strftime("%d/%m/%Y"))
    with pytest.raises(ValueError, match="Give its layout") as error:
        fit("lag(x, 1, time, by=id)", data)
    dates = str(error.value).partition("as in ")[2]
    result = fit(f"lag(x, 1, {dates}, by=id)", data)
    assert_allclose(result.predict(data), fit("x1").predict())
    assert_allclose(result.effect("x").estimate, fit("x1").params)
