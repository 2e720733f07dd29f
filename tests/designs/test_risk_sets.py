"""Risk sets, against a person-by-person listing and R's Cox fits."""

import doctest
import json
from collections import Counter
from itertools import combinations

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy.stats import chisquare

import jclogit
from jclogit import JclogitWarning, MissingDataWarning
from jclogit.data import limits
from jclogit.designs import case_series, crossover, nested, risk_sets
from tests.oracles import ROOT

TIMES = {"entry": "entry", "exit": "exit", "event": "died"}
pytestmark = pytest.mark.filterwarnings("ignore:Left out .* with no possible control")


def cohort(seed=0, n=150, span=40):
    rng = np.random.default_rng(seed)
    entry = rng.integers(0, span, n)
    return pd.DataFrame(
        {
            "id": np.arange(n),
            "entry": entry,
            "exit": entry + rng.integers(1, rng.choice([3, span], n)),
            "died": 1 * (rng.random(n) < 0.4),
            "sex": rng.choice(["f", "m"], n),
            "site": rng.integers(0, 2, n),
        }
    )


def listed(data, match):
    """From (time, group) to its cases and its possible controls."""
    people, found = data.to_dict("records"), {}
    for case in (x for x in people if x["died"]):
        t, group = case["exit"], [case[name] for name in match]
        present = [
            x for x in people if x["entry"] < t <= x["exit"] and [x[m] for m in match] == group
        ]
        cases = [x["id"] for x in present if x["died"] and x["exit"] == t]
        if others := [x["id"] for x in present if x["id"] not in cases]:
            found[t, *group] = cases, others
    return found


@pytest.mark.parametrize("module", [nested, crossover, case_series])
def test_docstrings(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


@pytest.mark.parametrize("controls", [None, 1, 3, 10**30])
@pytest.mark.parametrize(("match", "span"), [([], 400), (["sex"], 8), (["sex", "site"], 40)])
def test_sets_hold_their_cases_and_enough_of_those_at_risk(match, span, controls):
    data = cohort(span, span=span)
    frame, expected = risk_sets(data, **TIMES, match=match, controls=controls), listed(data, match)
    assert_frame_equal(frame[list(data)], data.loc[frame.id].reset_index(drop=True))
    assert frame.set.is_monotonic_increasing and frame.set.max() + 1 == len(expected)
    for _, rows in frame.groupby("set"):
        cases, others = expected.pop(tuple(rows[["set_time", *match]].iloc[0]))
        wanted = min(len(others), (controls or len(data)) * len(cases))
        assert rows.case.tolist() == [1] * len(cases) + [0] * wanted
        assert rows.id.tolist() == cases + sorted(set(rows.id) & set(others))


@pytest.mark.parametrize("controls", [1, 2, 3, 4])
def test_every_subset_is_equally_likely_and_sets_are_independent(controls):
    one = pd.DataFrame(
        {
            "id": range(9),
            "entry": [0, 0, 0, 1, 2, 0, 3, 4, 1],
            "exit": [1, 3, 5, 3, 9, 4, 9, 6, 7],
            "died": [1, 1, 1, 0, 0, 0, 0, 1, 0],
        }
    )
    data = one.loc[np.tile(one.index, 3000)].assign(copy=np.repeat(range(3000), 9))
    frame = risk_sets(data, **TIMES, match="copy", controls=controls).query("case == 0")
    drawn = (2**frame.id).groupby([frame["copy"], frame.set_time]).sum().unstack()
    pools = listed(one, [])
    subsets = [
        [sum(2**x for x in chosen) for chosen in combinations(pools[t,][1], controls)]
        for t in (3, 5)
    ]
    seen = Counter(zip(drawn[3], drawn[5]))
    counts = [seen[a, b] for a in subsets[0] for b in subsets[1]]
    assert sum(counts) == 3000 and chisquare(counts).pvalue > 0.001


def test_every_control_gives_the_cox_fit_with_exact_ties():
    stored = json.loads((ROOT / "tests/reference/designs.json").read_text())
    data = pd.read_csv(ROOT / "examples/flchain.csv")[::16].rename(columns={"lambda": "lam"})
    data["exit"] = data.age + data.futime // 365 + 1
    for name, options in [
        ("late_entry", {"entry": "age", "exit": "exit", "match": "sex"}),
        ("from_the_outset", {"exit": "futime"}),
    ]:
        frame = risk_sets(data, event="death", controls=None, **options)
        result = jclogit.clogit("case ~ kappa + lam + strata(set)", frame)
        for figure, expected in stored[name].items():
            assert_allclose(getattr(result, figure), expected, rtol=1e-6)


def test_the_seed_fixes_the_draws():
    first, again, other = (risk_sets(cohort(), **TIMES, **x) for x in ({}, {}, {"seed": 1}))
    assert first.equals(again) and not first.equals(other)


def dates(days):
    return pd.Timestamp("2021-03-01") + pd.to_timedelta(days, "D")


@pytest.mark.parametrize(
    "convert",
    [
        dates,
        lambda x: dates(x).dt.date,
        lambda x: dates(x).astype(str),
        lambda x: dates(x).astype("category"),
        lambda x: dates(x).dt.tz_localize("Europe/London"),
        lambda x: dates(x).dt.tz_localize("Europe/London").astype(str),
        lambda x: dates(x).dt.as_unit("s" if x.name == "exit" else "ns"),
        lambda x: pd.to_timedelta(x, "h"),
        lambda x: x.astype("Int16"),
        lambda x: x + 2**60,
        lambda x: (x / 10 + 2005.3) - 2005 if x.name == "exit" else x / 10 + 0.3,
    ],
)
def test_times_of_any_kind(convert):
    data = cohort()
    other = data.assign(entry=convert(data.entry), exit=convert(data.exit))
    names = ["id", "set", "case"]
    assert_frame_equal(risk_sets(other, **TIMES)[names], risk_sets(data, **TIMES)[names])


def test_tables_of_any_kind(tmp_path):
    data = cohort()
    data.to_parquet(path := tmp_path / "cohort.parquet")
    expected = risk_sets(data, **TIMES, match="sex")
    plain = data.to_dict("list")
    for other in (pl.DataFrame(plain), pa.table(plain), plain, path, data.set_index("id")):
        assert_frame_equal(risk_sets(other, **TIMES, match="sex"), expected, check_like=True)


def test_those_left_out_are_counted():
    data = pd.DataFrame(
        {
            "entry": [0, 0, 0, 0, 0, 2, 0],
            "exit": [1, 5, np.nan, 5, 5, 2, 9],
            "died": [1, 0, 1, None, 0, 1, 1],
            "site": [0, 0, 0, 0, np.nan, 0, 0],
        }
    )
    with pytest.warns(JclogitWarning) as caught:
        frame = risk_sets(data, **TIMES, match="site", controls=None)
    assert frame.exit.tolist() == [1, 5, 9] and caught[0].category is MissingDataWarning
    assert caught[0].filename == __file__
    assert [str(x.message).split(".")[0] for x in caught] == [
        "Left out 3 rows with a missing site or exit or died",
        "Left out 1 row, with 1 event, where exit equals entry",
        "Left out 1 case with no possible control",
    ]
    kept = risk_sets(data.dropna().assign(entry=lambda x: x.entry - 0.5), **TIMES)
    assert kept.set_time.unique().tolist() == [1, 2]


UTC = pd.to_datetime(["2020-02-01"] * 3, utc=True)
ZONES = [UTC[0], UTC[0].tz_convert("Asia/Tokyo"), UTC[0]]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"entry": [0, 9, 9]}, {}, "exit is before entry. See row 1 .* exit = 2, and 1 other row"),
        ({"exit": [1, np.inf, 3]}, {}, "exit has an infinite time. See row 1"),
        ({"exit": [True] * 3}, {}, "exit must hold times"),
        ({"exit": UTC}, {}, "exit holds dates, and entry does not"),
        ({"exit": UTC, "entry": "2020-01-01"}, {}, "a time zone to both or neither"),
        ({"exit": pd.to_timedelta([1, 2, 3], "D")}, {}, "the same units"),
        ({"exit": ZONES}, {}, "exit mixes time zones"),
        ({"exit": ["2020-01-01 10:00Z", "2020-01-01", None]}, {}, "with and without a time zone"),
        ({"exit": ["2020-01-01", "2020-02-30", None]}, {}, "not a date .* exit = 2020-02-30"),
        ({"exit": ["01/02/2020"] * 3}, {}, "not a date .* row 0"),
        ({"exit": ["2001", "2002", "2003"]}, {}, "pd.to_numeric"),
        ({"exit": np.nan}, {}, "Every row has a missing exit"),
        ({"died": [1, 2, 1]}, {}, "has 1, 2. Replace it with died == VALUE"),
        ({"died": ["y", "n", "n"]}, {}, "has 'y', 'n'"),
        ({"died": 0}, {}, "died marks no event"),
        ({"set": 1}, {}, "two columns named set. Rename"),
        ({"case": 1}, {}, "two columns named case"),
        ({"set_time": 1}, {}, "two columns named set_time"),
        ({}, {"match": "exit"}, "fewer or coarser"),
        ({}, {"match": "exits"}, "Did you mean 'exit'"),
        ({}, {"match": np.arange(3)}, "match takes names of columns"),
        ({}, {"controls": 0}, "controls must be a whole number"),
        ({}, {"control": 2}, "Did you mean controls"),
    ],
)
def test_errors(changes, options, message):
    data = pd.DataFrame({"entry": 0, "exit": [1, 2, 3], "died": [1, 0, 0]} | changes)
    with pytest.raises((ValueError, TypeError), match=message):
        risk_sets(data, **TIMES, **options)


def test_a_design_too_large_is_refused_and_sampling_fits(monkeypatch):
    monkeypatch.setattr(limits, "_rooms", lambda: [(10**8, "this machine")])
    data = {"exit": np.arange(100_000), "died": np.arange(100_000) % 2 == 0}
    with pytest.raises(ValueError, match=r"2,500,050,000 rows needs .* with controls="):
        risk_sets(data, exit="exit", event="died", controls=None)
    assert len(risk_sets(data, exit="exit", event="died", controls=1)) == 100_000
