"""Strata, clusters, groups and levels share one normalization and one check."""

import unicodedata
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jclogit
from jclogit.designs import case_crossover, sccs
from tests.oracles import Enumerated, same, study

X, y, strata = study(strata=60, p=1, one_case=True)
FRAME = pd.DataFrame({"x": X[:, 0], "y": y, "set": strata, "site": strata % 12})
FRAME["level"] = np.random.default_rng(0).integers(9, 14, len(y))
IS_ODD = np.arange(len(y)) % 2 == 1


def mix_accent_forms(codes):
    forms = np.where(IS_ODD, "NFC", "NFD")
    return pa.array([unicodedata.normalize(f, f"é{k:02}") for f, k in zip(forms, codes)])


# Each keeps the order of the codes, so the reference level stays the same.
ENCODINGS = {
    "int8": lambda codes: pa.array(codes, pa.int8()),
    "int64": lambda codes: pa.array(codes + 2**62),
    "uint64": lambda codes: pa.array(codes.astype(np.uint64) + 2**63),
    "float32": lambda codes: pa.array((codes / 10).astype(np.float32)),
    "float64": lambda codes: pa.array(codes + 2.0**52),
    "decimal": lambda codes: pa.array([Decimal(10**17 + int(k)) for k in codes]),
    "decimal fraction": lambda codes: pa.array([Decimal(int(k)) / 100 for k in codes]),
    "binary": lambda codes: pa.array([int(k).to_bytes(8, "big") for k in codes], pa.binary(8)),
    "text": lambda codes: pa.array([f" s{k:02}" if k % 2 else f"s{k:02} " for k in codes]),
    "accents": mix_accent_forms,
    "dictionary": lambda codes: pa.DictionaryArray.from_arrays(
        pa.array(codes + 1), pa.array([None, *(f"s{k:02}" for k in range(60))])
    ),
    "date": lambda codes: pa.array(codes.astype("datetime64[D]")),
    "timestamp": lambda codes: pa.array(codes + 2**60, pa.timestamp("ns", "UTC")),
}


def convert_to_containers(table, path):
    from pyarrow import parquet

    yield table
    yield pl.from_arrow(table)
    yield table.to_pandas(types_mapper=pd.ArrowDtype)
    if pa.types.is_dictionary(table["set"].type):  # pandas and Parquet take no null category.
        return
    parquet.write_table(table, path)
    yield path
    frame = table.to_pandas()
    yield frame
    yield frame.astype({x: "Float32" for x in frame if frame[x].dtype == "float32"})
    yield frame.astype(dict.fromkeys(["set", "site", "level"], "category"))
    yield table.to_pydict() if "timestamp" not in str(table["set"].type) else dict(frame.items())


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_label_dtype_and_container_gives_one_fit(encoding, tmp_path):
    columns = np.column_stack([FRAME.x, *(FRAME.level == k for k in range(10, 14))])
    expected_params = Enumerated(columns, y, strata).fit()[0]
    formula = "y ~ x + C(level) + cluster(site) + strata(set)"
    expected_errors = jclogit.fit(columns, y, strata, cluster=FRAME.site).bse
    labels = {x: ENCODINGS[encoding](FRAME[x].to_numpy()) for x in ("set", "site", "level")}
    table = pa.table({"x": FRAME.x, "y": FRAME.y, **labels})
    for data in convert_to_containers(table, tmp_path / "study.parquet"):
        result = jclogit.clogit(formula, data)
        assert result.n_strata == 60
        assert_allclose(result.params, expected_params, rtol=1e-7)
        assert_allclose(result.bse, expected_errors, rtol=1e-7)
        if hasattr(data, "columns"):
            result = jclogit.fit(columns, y, data["set"], cluster=data["site"])
            assert_allclose(result.bse, expected_errors, rtol=1e-7)


def test_128_bit_integers_are_exact():
    frame = pl.from_pandas(FRAME).cast({"set": pl.Int128, "level": pl.Int128})
    frame = frame.with_columns(pl.col("set") * 2**62 * 2**20 + 1, pl.col("level") + 2**62)
    formula = "y ~ x + C(level) + strata(set)"
    same(jclogit.clogit(formula, frame), jclogit.clogit(formula, FRAME))


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float32[pyarrow]", "category", object])
@pytest.mark.parametrize("terms", ["strata(big)", "cluster(big)", "(0 + x | big)", "C(big)"])
def test_floats_that_could_merge_are_refused(dtype, terms):
    big = FRAME.site + 2.0**60 if dtype is object else (FRAME.site + 2.0**26).astype("float32")
    with pytest.raises(ValueError, match="round to the same number"):
        jclogit.clogit(f"y ~ x + {terms} + strata(set)", FRAME.assign(big=big.astype(dtype)))


def test_decimal_levels_beyond_64_bits_are_refused_until_they_are_text():
    frame = FRAME.assign(level=[Decimal(10**25 + k) for k in FRAME.level.tolist()])
    formula = "y ~ x + C(level) + strata(set)"
    with pytest.raises(ValueError, match="as text"):
        jclogit.clogit(formula, frame)
    same(jclogit.clogit(formula, frame.astype({"level": str})), jclogit.clogit(formula, FRAME))


@pytest.mark.parametrize("is_dictionary", [False, True])
def test_nan_in_an_arrow_column_is_a_missing_label(is_dictionary):
    labels = pa.array(np.where(strata < 3, np.nan, strata))
    labels = labels.dictionary_encode() if is_dictionary else labels
    frame = FRAME.assign(set=pd.arrays.ArrowExtensionArray(labels))
    with pytest.warns(jclogit.MissingDataWarning):
        result = jclogit.clogit("y ~ x + strata(set)", frame)
    same(result, jclogit.clogit("y ~ x + strata(set)", FRAME[strata >= 3]))


@pytest.mark.parametrize("terms", ["strata(name)", "cluster(name)", "(0 + x | name)", "name"])
def test_case_variants_are_refused_in_every_role(terms):
    names = "site" + FRAME.site.astype(str)
    frame = FRAME.assign(name=names.where(strata < 30, names.str.title()))
    with pytest.raises(ValueError, match=r"both '[sS]ite0' and '[sS]ite0'.*str.lower"):
        jclogit.clogit(f"y ~ x + {terms} + strata(set)", frame)


@pytest.mark.parametrize(
    ("remedy", "expected"),
    [("I(name.str.lower())", "site"), ("name.str.encode('utf-8')", "I(site + 12 * (set // 30))")],
)
def test_remedies_for_case_variants_work(remedy, expected):
    names = "site" + FRAME.site.astype(str)
    frame = FRAME.assign(name=names.where(strata < 30, names.str.title()))
    formula = "y ~ x + cluster({}) + strata(set)"
    same(*(jclogit.clogit(formula.format(term), frame) for term in (remedy, expected)))


def test_variants_in_type_are_refused_with_a_working_remedy():
    labels = pd.Series([k // 2 if k % 2 else str(k // 2) for k in strata.tolist()])
    with pytest.raises(ValueError, match=r"x.map\(repr"):
        jclogit.fit(X, y, labels)
    same(jclogit.fit(X, y, labels.map(repr, na_action="ignore")), jclogit.fit(X, y, strata))


@pytest.mark.filterwarnings("ignore::jclogit.AliasingWarning")
@pytest.mark.parametrize("term", ["hashed(level, 7)", "interaction(level, x > 0)", "C(level)"])
@pytest.mark.parametrize("dtype", ["float64", "float32", "Int64", "category"])
def test_new_rows_get_the_same_levels_in_any_dtype(term, dtype):
    result = jclogit.clogit(f"y ~ {term} + strata(set)", FRAME, firth=True)
    rows = FRAME.assign(level=FRAME.level.mask(FRAME.index == 0).astype(dtype))
    predictions = result.predict(rows)
    assert np.isnan(predictions[0])
    assert_allclose(predictions[1:], result.predict()[1:])


def test_float32_levels_have_their_short_names():
    frame = FRAME.assign(level=(FRAME.level / 10).astype("float32"))
    result = jclogit.clogit("y ~ relevel(level, 1.1) + strata(set)", frame)
    assert [name.partition("[T.")[2] for name in result.names] == ["0.9]", "1.0]", "1.2]", "1.3]"]
    assert_allclose(result.predict(FRAME.assign(level=FRAME.level / 10)), result.predict())


def test_aliases_of_one_time_zone_are_accepted():
    days = pd.date_range("2024-03-01", periods=10, tz="UTC")
    sets = case_crossover({"day": days[:1]}, {"day": days.tz_convert("Etc/UTC")}, date="day")
    assert sets.events.tolist() == [1] + [0] * 9


def test_case_series_refuses_yyyymmdd_numbers():
    people = pd.DataFrame({"start": [20200101], "end": [20201231], "event": [20200301]})
    people["dose"] = 20200225
    options = {"id": "id", "start": "start", "end": "end", "event": "event", "exposure": "dose"}
    with pytest.raises(ValueError, match=r'YYYYMMDD.*format="%Y%m%d"'):
        sccs(people.assign(id=1), **options, windows=[(0, 9)])
    people = people.astype("Int64").astype("string").apply(pd.to_datetime, format="%Y%m%d")
    intervals = sccs(people.assign(id=1), **options, windows=[(0, 9)])
    assert intervals.duration.tolist() == [55, 10, 301]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("St Mary {}".format, "St  Mary {}".format),
        ("Mary's {}".format, "Mary\u2019s {}".format),
        ("1-{}".format, "1\u2013{}".format),
        ("{}".format, "{:02}".format),
        ("s{}".format, lambda k: f"s{k}".encode()),
        (lambda k: pd.Timestamp(k, unit="D"), lambda k: pd.Timestamp(k, unit="D").date()),
    ],
)
def test_clusters_in_two_spellings_are_refused(first, second):
    labels = [first(k % 12) if k < 30 else second(k % 12) for k in strata.tolist()]
    with pytest.raises(ValueError, match="cluster has both"):
        jclogit.fit(X, y, strata, cluster=labels)


@pytest.mark.parametrize(
    ("remedy", "expected"),
    [("as.numeric(name)", "site"), ("name.str.encode('utf-8')", "I(site + 12 * (set // 30))")],
)
def test_remedies_for_zero_padding_work(remedy, expected):
    frame = FRAME.assign(name=np.where(strata < 30, "0", "") + FRAME.site.astype(str))
    formula = "y ~ x + cluster({}) + strata(set)"
    same(*(jclogit.clogit(formula.format(term), frame) for term in (remedy, expected)))


def test_uuids_are_labels_in_polars_and_arrow():
    expected = Enumerated(X, y, strata).fit()[0]
    uuids = [UUID(int=k) for k in strata.tolist()]
    columns = [pl.Series(uuids, dtype=pl.Object)]
    if hasattr(pa, "uuid"):  # from pyarrow 18
        stored = pa.array([label.bytes for label in uuids], pa.uuid())
        columns.append(pd.Series(pd.arrays.ArrowExtensionArray(stored)))
    for labels in columns:
        assert_allclose(jclogit.fit(X, y, labels).params, expected, rtol=1e-7)


def test_struct_labels_are_refused():
    frame = pl.from_pandas(FRAME).with_columns(both=pl.struct("site", "set"))
    with pytest.raises(ValueError, match=r"as in strata\(site, set\)"):
        jclogit.clogit("y ~ x + strata(both)", frame)


DAYS = pd.Timestamp("2019-12-01") + pd.to_timedelta(strata, "D")


@pytest.mark.parametrize("layout", ["%d/%m/%Y", "%m/%d/%y", "%Y/%m/%d", "%Y%m%d", "%d%b%Y"])
def test_text_dates_are_not_compared_alphabetically(layout):
    frame = FRAME.assign(day=DAYS.strftime(layout))
    formula = "y ~ x + strata(set)"
    for subset in ("day >= '2019-12-21'", "day.between('2019-12-21', '2021-01-01')"):
        with pytest.raises(ValueError, match=r"alphabetically.*pd.to_datetime\(day, format="):
            jclogit.clogit(formula, frame, subset=subset)
    subset = f"pd.to_datetime(day, format='{layout}') >= '2019-12-21'"
    assert jclogit.clogit(formula, frame, subset=subset).n_strata == 40


def test_text_is_compared_where_its_order_is_right():
    frame = FRAME.assign(day=DAYS.strftime("%Y-%m-%d"), code=FRAME.set.astype(str))
    formula = "y ~ x + strata(set)"
    with pytest.raises(ValueError, match=r"alphabetically.*as.numeric\(code\)"):
        jclogit.clogit(formula, frame, subset="code >= '20'")
    expected_counts = {
        "as.numeric(code) >= 20": 40,
        "code.str.encode('utf-8') >= b'20'": 47,
        "day >= '2019-12-21'": 40,
        "day > '2020'": 29,
    }
    for subset, count in expected_counts.items():
        assert jclogit.clogit(formula, frame, subset=subset).n_strata == count


@pytest.mark.parametrize("layout", ["%y%m%d", "%d%m%Y", "%m%d%Y"])
def test_a_lag_refuses_other_integer_dates(layout):
    days = pd.date_range("2023-01-01", periods=len(y))
    frame = FRAME.assign(time=days.strftime(layout).astype(int))
    formula = "y ~ lag(x, 1, {}) + strata(set)"
    with pytest.raises(ValueError, match="looks like dates") as error:
        jclogit.clogit(formula.format("time"), frame)
    remedy = str(error.value).partition("as in ")[2]
    with pytest.warns(jclogit.MissingDataWarning):
        result = jclogit.clogit(formula.format(remedy), frame)
    assert_allclose(result.params, Enumerated(X[:-1], y[1:], strata[1:]).fit()[0], rtol=1e-7)


@pytest.mark.parametrize("name", ["BMI (kg/m\u00b2)", "NO\u2082", "PM \u00b5g", "\u00b5g"])
def test_quoted_names_may_hold_symbols_inside_a_call(name):
    frame = FRAME.assign(**{name: np.exp(FRAME.x)})
    result = jclogit.clogit(f"y ~ log(`{name}`) + offset(0 * `{name}`) + strata(set)", frame)
    assert result.names == [f"log(`{name}`)"]
    assert_allclose(result.params, Enumerated(X, y, strata).fit()[0], rtol=1e-7)
