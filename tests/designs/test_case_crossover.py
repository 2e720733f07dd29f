"""Time-stratified sets, against referent days listed for each event."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import jclogit
from jclogit import JclogitWarning, MissingDataWarning
from jclogit.data import limits
from jclogit.designs import case_crossover


def study(count=120):
    """Two cities with shuffled rows and gaps, over two Decembers and across 1970."""
    rng = np.random.default_rng(0)
    days = pd.date_range("1969-12-10", "1970-04-30").append(pd.date_range("1970-12-01", periods=31))
    series = pd.MultiIndex.from_product([["a", "b"], days], names=["city", "date"]).to_frame(False)
    series = series.sample(frac=0.9, random_state=1, ignore_index=True)
    series["x"] = rng.standard_normal(len(series))
    events = series.sample(count, replace=True, weights=np.exp(series.x / 2), random_state=2)
    events = events[["city", "date"]].reset_index(drop=True)
    return events.assign(sex=rng.choice(["f", "m"], count), id=np.arange(count)), series


def one_set_each(events, series):
    days = series.to_dict("records")
    return pd.DataFrame(
        day | {"id": event.id, "sex": event.sex, "case": day["date"] == event.date}
        for event in events.itertuples()
        for day in days
        if day["city"] == event.city
        and (day["date"].year, day["date"].month) == (event.date.year, event.date.month)
        and day["date"].weekday() == event.date.weekday()
    )


@pytest.mark.parametrize(("keep", "terms"), [(None, "x"), ("sex", "x + x:sex")])
def test_the_fit_is_that_of_a_set_for_each_event(keep, terms):
    events, series = study()
    frame = case_crossover(events, series, date="date", by="city", keep=keep)
    result = jclogit.clogit(f"events ~ {terms} + strata(set)", frame, counts=True)
    expected = jclogit.clogit(f"case ~ {terms} + strata(id)", one_set_each(events, series))
    assert_allclose([result.params, result.bse], [expected.params, expected.bse], rtol=1e-7)
    if keep is None:
        assert_frame_equal(frame.drop(columns=["events", "set"]), series)


def test_an_identifier_gives_each_event_its_set_and_the_other_days_appear_once():
    events, series = study()
    frame = case_crossover(events, series, date="date", by="city", keep=["id", "sex"])
    expected, live = one_set_each(events, series), frame.groupby("set").events.transform("sum") > 0
    found = frame[live].sort_values("id", kind="stable", ignore_index=True)
    assert found.set.nunique() == len(found.groupby(["set", "id"])) == len(events)
    assert_frame_equal(found.assign(case=found.events == 1)[list(expected)], expected)
    assert frame.x[~live].tolist() == series.x[~series.x.isin(expected.x)].tolist() != []
    assert frame.notna().all(axis=None)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.dt.date,
        lambda x: x.astype(str),
        lambda x: x.dt.to_period("D"),
        lambda x: x + pd.Timedelta("23:59:59"),
        lambda x: (x + pd.Timedelta("23:30:00")).dt.tz_localize("America/Chicago"),
        lambda x: (x + pd.Timedelta("23:30:00.5")).dt.tz_localize("America/Chicago").astype(str),
    ],
)
def test_a_date_belongs_to_the_day_on_its_clock(convert):
    events, series = study()
    expected = case_crossover(events, series, date="date", by="city")
    events["date"] = convert(events.date)
    assert_frame_equal(case_crossover(events, series, date="date", by="city"), expected)


def test_places_match_across_types_and_columns():
    events, series = study()
    expected = case_crossover(events, series, date="date", by="city")[["events", "set"]]
    events = pl.from_pandas(events.assign(city=events.city + " ", zone=1.0 * (events.city == "a")))
    series = series.assign(zone=1 * (series.city == "a"), city=pd.Categorical(series.city))
    for by in ("zone", ["zone", "city"]):
        found = case_crossover(events, series, date="date", by=by)
        assert_frame_equal(found[["events", "set"]], expected)


def test_those_left_out_are_counted():
    days = ["2020-01-01", "2020-01-08", "2020-01-15", None]
    series = {"date": days, "city": [0, 0, np.nan, 0]}
    events = {
        "date": [days[0], days[0], days[2], days[0], None, days[0], days[0]],
        "city": [0, 0, 0, 7, 0, 0, np.nan],
        "sex": ["f", "f", "f", "f", "f", None, "f"],
    }
    with pytest.warns(JclogitWarning) as caught:
        frame = case_crossover(events, series, date="date", by="city", keep="sex")
    assert frame.events.tolist() == [2, 0, 0, 0]
    assert frame.set.tolist() == ["0 copy 0", "0 copy 0", "1 copy 0", "1 copy 0"]
    assert [x.category for x in caught[:2]] == [MissingDataWarning] * 2
    assert [str(x.message) for x in caught] == [
        "Put 2 rows of series with a missing date or city in a set with no event.",
        "Left out 3 events with a missing sex or city or date.",
        "Left out 2 events outside the series, 1 of them in places that it lacks: 7.0.",
    ]


def test_errors_and_their_advice():
    events, series = study()

    def refused(message, events=events, series=series, **options):
        with pytest.raises(ValueError, match=message):
            case_crossover(events, series, **{"date": "date", "by": "city"} | options)

    refused(r"several rows for one place and day. Name the place in by=.* row \d+", by=None)
    refused("In series: The data have no column 'sex'", by="sex")
    refused("In events: The data have no column 'x'", keep="x")
    refused("two columns named events", series=series.assign(events=1))
    refused("two columns named set", events.assign(set=1), keep="set")
    refused("two columns named x", events.assign(x=1), keep="x")
    refused("No event .* text in one and numbers in the other", events.assign(city=1))
    refused("Every row of series has a missing", series=series.assign(city=None))
    refused("events has no rows", events[:0])

    expected = case_crossover(events, series, date="date", by="city").events
    coded = events.assign(date=events.date.dt.strftime("%Y%m%d").astype(int))
    refused("date in events must hold dates.*%Y%m%d", coded)
    coded["date"] = pd.to_datetime(coded.date.astype(str), format="%Y%m%d")
    assert case_crossover(coded, series, date="date", by="city").events.equals(expected)

    events, series = (x.assign(date=x.date.dt.tz_localize("Asia/Tokyo")) for x in (events, series))
    utc = events.assign(date=events.date.dt.tz_convert("UTC"))
    refused("in UTC, and date in series is in Asia/Tokyo.*tz_convert", utc, series)
    assert case_crossover(events, series, date="date", by="city").events.equals(expected)


def test_a_design_too_large_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "_rooms", lambda: [(10**7, "this machine")])
    events, series = study(100_000)
    with pytest.raises(ValueError, match="coarser columns in keep="):
        case_crossover(events, series, date="date", by="city", keep="id")
    assert case_crossover(events, series, date="date", by="city", keep="sex").events.sum() == 10**5


def test_the_filler_of_idle_sets_follows_the_events_in_any_order():
    rng, days = np.random.default_rng(0), pd.date_range("2010-01-01", periods=3650)
    events = pd.DataFrame({"day": rng.choice(days, 200), "age": rng.integers(20, 90, 200)})
    up, down = (
        case_crossover(
            events.sort_values("age", ascending=x), {"day": days}, date="day", keep="age"
        )
        for x in (True, False)
    )
    assert up.equals(down) and abs(up.age.mean() - events.age.mean()) < 0.5


def simulate_overdispersed_days():
    rng = np.random.default_rng(0)
    series = pd.DataFrame({"date": pd.date_range("2020-01-01", periods=365)})
    series["x"] = rng.normal(size=365)
    series["hot"] = 1 * (series.x > 0.5)
    counts = rng.poisson(40 * rng.gamma(20, 1 / 20, 365))
    events = series.loc[series.index.repeat(counts), ["date"]].reset_index(drop=True)
    events["age"] = rng.integers(40, 60, len(events))
    events["sex"] = rng.choice(["f", "m"], len(events))
    return events, series


@pytest.mark.parametrize(
    "options",
    [{"overdispersion": True}, {"cov_type": "robust"}, {"cov_type": "CR1"}, {"cluster": "set"}],
    ids=str,
)
def test_an_irrelevant_kept_column_changes_no_standard_error(options, tmp_path):
    events, series = simulate_overdispersed_days()
    whole = jclogit.designs.case_crossover(events, series, date="date")
    split = jclogit.designs.case_crossover(events, series, date="date", keep=["age", "sex"])
    split.sample(frac=1, random_state=0).to_csv(tmp_path / "days.csv")
    formula = "events ~ x + strata(set)"
    expected = jclogit.clogit(formula, whole, counts=True, **options)
    assert expected.bse.item() > 1.25 * jclogit.clogit(formula, whole, counts=True).bse.item()
    for days in (split, pd.read_csv(tmp_path / "days.csv")):
        result = jclogit.clogit(formula, days, counts=True, **options)
        np.testing.assert_allclose(result.tidy(), expected.tidy(), rtol=1e-6)


def test_dispersion_over_copies_with_tied_exposures_and_with_a_modifier():
    events, series = simulate_overdispersed_days()
    days = jclogit.designs.case_crossover(events, series, date="date", keep="sex")
    tied = jclogit.fit(days.hot, days.events, days.set, counts=True, overdispersion=True)
    assert 2.2 < tied.scale < 3.8  # the variance is 40 + 40**2 / 20

    formula = "events ~ x + x:sex + strata(set)"
    with pytest.raises(ValueError, match=r"share their days.*cov_type='robust'.*subset="):
        jclogit.clogit(formula, days, counts=True, overdispersion=True)
    robust = jclogit.clogit(formula, days, counts=True, cov_type="robust")
    days["weekday_of_month"] = days.date.dt.strftime("%Y %m %a")
    by_hand = "events ~ x + x:sex + strata(weekday_of_month, sex)"
    expected = jclogit.clogit(by_hand, days, counts=True, cluster="weekday_of_month")
    np.testing.assert_allclose(robust.tidy(), expected.tidy(), rtol=1e-6)
    options = {"counts": True, "overdispersion": True, "subset": "sex == 'f'"}
    women = jclogit.clogit("events ~ x + strata(set)", days, **options)
    assert 1.6 < women.scale < 2.4
