"""Case series, against a day-by-day listing and the published ITP analysis."""

import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import jclogit
from jclogit import JclogitWarning, MissingDataWarning
from jclogit.data import limits
from jclogit.designs import sccs
from tests.oracles import ROOT

ITP = {
    "id": "case",
    "start": "sta",
    "end": "end",
    "event": "itp",
    "exposure": "mmr",
    "windows": [(0, 14), (15, 28), (29, 42)],
    "age_breaks": [427, 488, 549, 610, 671],
}
COLUMNS = {"id": "id", "start": "start", "end": "end", "event": "event"}
DAYS = ["sta", "end", "itp", "mmr"]
TIED = pytest.mark.filterwarnings("ignore:Counted .* on the same day")


def itp():
    return pd.read_csv(ROOT / "examples/itp.csv")


def series(seed, n=40):
    """Recurrent and tied events; doses that overlap, are missing or lie outside observation."""
    rng = np.random.default_rng(seed)
    start = rng.integers(-20, 20, n)
    people = pd.DataFrame({"id": rng.permutation(n), "start": start})
    people["end"] = start + rng.choice([0, 3, 30, 60], n)
    for name in ("a1", "a2", "a3", "b"):
        people[name] = np.where(rng.random(n) < 0.3, np.nan, rng.integers(-30, 60, n))
    data = people.sample(2 * n, replace=True, random_state=seed)
    return data.assign(event=rng.integers(data.start, data.end + 1))


def level(day, doses, windows):
    lags = [day - dose for dose in doses if not math.isnan(dose)]
    for lag in sorted(lags, key=lambda lag: (lag < 0, abs(lag))):
        for number, (first, last) in enumerate(sorted(windows), 1):
            if first <= lag <= last:
                return number
    return 0


def test_the_itp_analysis():
    frame = sccs(itp(), **ITP)
    formula = "events ~ mmr + age + offset(log(duration)) + strata(case)"
    result = jclogit.clogit(formula, frame, counts=True)
    assert_allclose(np.exp(result.params[:3]), [1.308872, 5.953976, 2.600204], rtol=1e-6)
    assert list(frame.mmr.cat.categories) == ["unexposed", "0-14", "15-28", "29-42"]
    assert list(frame.age.cat.categories[[0, 1, -1]]) == ["<427", "427-487", "671+"]
    assert frame.case.nunique() == 35 and frame.events.sum() == 44


@pytest.mark.parametrize(
    ("windows", "labels"),
    [
        ([(0, 14)], ["0-14"]),
        ([(1, 9), (-7, -1), (0, 0)], ["-7 to -1", "0", "1 to 9"]),
        ([(0, 3), (12, 30)], ["0-3", "12-30"]),
        ([(-7, 3), (4, 27)], ["-7 to 3", "4 to 27"]),
        (
            [(-28, -15), (-14, -1), (0, 9), (10, 19)],
            ["-28 to -15", "-14 to -1", "0 to 9", "10 to 19"],
        ),
        ([(-900, -5), (2, 4), (9, math.inf)], ["-900 to -5", "2 to 4", "9+"]),
        ([(-900, -800), (800, 900)], ["-900 to -800", "800 to 900"]),
    ],
)
@TIED
def test_every_day_has_its_levels_and_events(windows, labels):
    data, breaks = series(windows[0][1] % 7), [-50, 0, 1, 25, 200]
    frame = sccs(
        data,
        **COLUMNS,
        exposure={"a": ["a1", "a2", "a3"], "b": "b"},
        windows={"a": windows, "b": [(0, 5)]},
        age_breaks=breaks,
    )
    assert list(frame.a.cat.categories) == ["unexposed", *labels]
    expected = []
    for x in data.drop_duplicates("id").itertuples():
        events = data.event[data.id == x.id].tolist()
        for day in range(x.start, x.end + 1):
            age = sum(day >= first for first in breaks)
            key = [x.id, age, level(day, [x.a1, x.a2, x.a3], windows), level(day, [x.b], [(0, 5)])]
            if not expected or expected[-1][:4] != key:
                expected.append([*key, day, day, 0, 0])
            row = expected[-1]
            row[5:] = day, row[6] + events.count(day), row[7] + 1
    codes = frame.assign(**{name: frame[name].cat.codes for name in ("age", "a", "b")})
    names = ["id", "age", "a", "b", "first_day", "last_day", "events", "duration"]
    assert codes[names].to_numpy().tolist() == expected


@TIED
def test_doses_in_columns_joined_rows_or_rows_of_their_own():
    data, options = series(0), COLUMNS | {"windows": [(0, 9)]}
    wide = sccs(data, **options, exposure={"a": ["a1", "a2"]})
    doses = data.drop_duplicates("id").melt(["id", "start", "end"], ["a1", "a2"], value_name="a")
    events, doses = data[list(COLUMNS)], doses.drop_duplicates(["id", "a"])
    assert data.duplicated().any() and wide.events.sum() == len(data)
    assert_frame_equal(sccs(events.merge(doses, "left"), **options, exposure="a"), wide)
    with pytest.warns(MissingDataWarning, match=f"only the exposures from {len(doses)} rows"):
        assert_frame_equal(sccs(pd.concat([events, doses]), **options, exposure="a"), wide)
    assert list(sccs(data, **options, exposure=["a1", "b"]))[-3:] == ["age", "a1", "b"]


def test_refills_equal_one_continuous_exposure():
    people = pd.DataFrame({"id": [1, 2], "start": 1, "end": 400, "event": 9, "drug": [60, 333]})
    fills = pd.concat([people.assign(drug=people.drug + 28 * k) for k in range(6)])
    frame = sccs(fills, **COLUMNS, exposure="drug", windows=[(-14, -1), (0, 27), (28, 41)])
    assert frame[frame.id == 1][["first_day", "last_day", "drug"]].to_numpy().tolist() == [
        [1, 45, "unexposed"],
        [46, 59, "-14 to -1"],
        [60, 227, "0 to 27"],
        [228, 241, "28 to 41"],
        [242, 400, "unexposed"],
    ]
    assert frame[frame.id == 2].last_day.tolist() == [318, 332, 400]


def test_copied_rows_are_events_with_a_warning():
    data = itp().loc[[0, 0, 1, 1, 2]]
    with pytest.warns(JclogitWarning, match="Counted 2 events on the same day .* drop them"):
        assert sccs(data, **ITP).events.sum() == 5
    assert sccs(data.drop_duplicates(), **ITP).events.sum() == 3


def test_dates_and_ages_from_dates():
    data, birth = itp(), pd.Timestamp("1968-10-01")
    expected = sccs(data, **ITP)
    dated = data.assign(**{x: birth + pd.to_timedelta(data[x], "D") for x in DAYS})
    dated["itp"] += pd.Timedelta(hours=23)
    breaks = [str((birth + pd.Timedelta(days=x)).date()) for x in ITP["age_breaks"]]
    mixed = dated.assign(sta=dated.sta.dt.date, end=dated.end.astype(str))
    frame = sccs(pl.from_pandas(mixed), **ITP | {"age_breaks": breaks})
    names = ["case", "events", "duration", "mmr"]
    assert_frame_equal(frame[names], expected[names])
    assert (frame.last_day - birth).dt.days.equals(expected.last_day)
    assert frame.age.cat.categories[1] == "1969-12-02 to 1970-01-31"

    with pytest.raises(ValueError, match=r"age_breaks does not.*subtract the date of birth"):
        sccs(dated, **ITP)
    assert_frame_equal(sccs(dated.assign(**{x: dated[x] - birth for x in DAYS}), **ITP), expected)
    never = sccs(dated.assign(mmr=None), **ITP | {"age_breaks": None})
    assert len(never) == 35 and set(never.mmr) == {"unexposed"} and set(never.age) == {"all"}


def test_those_left_out_are_counted():
    data = itp().astype(float).assign(case=lambda x: x.case - 2)
    data.loc[0, "case"] = data.loc[2, "itp"] = data.loc[4, "sta"] = np.nan
    with pytest.warns(MissingDataWarning) as caught:
        frame = sccs(data, **ITP)
    assert [str(x.message) for x in caught] == [
        "Left out 1 row with a missing case.",
        "Left out 2 people with a missing sta or itp.",
    ]
    assert_frame_equal(frame, sccs(data.drop([0, 2, 4, 5]), **ITP))


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        ((1, "end", 300), {}, "end is before sta. See row 1 .* case = 2"),
        ((1, "itp", 731), {}, "itp is outside the observation .* row 1 .* itp = 731"),
        ((1, "itp", 365), {}, "itp is outside the observation"),
        ((5, "sta", 400), {}, "sta differs between the rows of one case.* row 5"),
        ((3, "mmr", 400.5), {}, "mmr must hold whole days.* row 3"),
        ((3, "mmr", 2e9), {}, "mmr must hold whole days"),
        (None, {"windows": [(0, 14), (14, 28)]}, r"\(0, 14\) and \(14, 28\) overlap"),
        *(
            (None, {"windows": x}, "windows must list each window's first and last day")
            for x in ([0, 14], [(5, 1)], [(0, 1.5)], [], [(0, 1), (2,)], [(0, None)], "0-14")
        ),
        (None, {"windows": {"dtp": [(0, 1)]}}, r"each exposure \(mmr\) .* has dtp"),
        (None, {"exposure": []}, "at least one column"),
        (None, {"exposure": {"age": "mmr"}}, "two columns named age. Give the exposure another"),
        (None, {"exposure": {"case": "mmr"}}, "two columns named case"),
        *(
            (None, {"age_breaks": x}, "age_breaks must be")
            for x in ([500, 400], [400, 400], [400.5], [np.nan], 5)
        ),
    ],
)
def test_errors(cell, options, message):
    data = itp().astype(float)
    if cell:
        data.loc[cell[:2]] = cell[2]
    with pytest.raises(ValueError, match=message):
        sccs(data, **ITP | options)


def test_a_design_too_large_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "_rooms", lambda: [(10**7, "this machine")])
    data = pd.DataFrame({"case": range(2000), "sta": 366, "end": 730, "itp": 400, "mmr": 390})
    with pytest.raises(ValueError, match="fewer age groups"):
        sccs(data, **ITP | {"age_breaks": range(367, 730)})
    assert len(sccs(data, **ITP)) == 20_000
