"""One study gives one answer, however it is stored."""

import gzip
import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jclogit
from jclogit.cli import main
from jclogit.data import scratch
from tests.oracles import Enumerated, same, study

pytestmark = pytest.mark.filterwarnings("ignore::jclogit.MissingDataWarning")


def save_parts(frames, folder):
    folder.mkdir()
    for number, frame in enumerate(frames):
        frame.to_parquet(folder / f"{number}.parquet", index=False)
    return folder


@pytest.mark.parametrize("seed", range(4))
def test_every_source_gives_the_enumerated_answer(seed, tmp_path, monkeypatch, capsys):
    rng = np.random.default_rng(seed)
    X, y, strata = study(seed, strata=90, sizes=(3, 5), one_case=seed % 2)
    frame = pd.DataFrame({"x": X[:, 0], "k": rng.choice([2, 10, 11], len(y)), "y": y})
    frame["g"], frame["site"] = (
        rng.choice(list("bca"), len(y)),
        np.array(["01", "1", "x"])[strata % 3],
    )
    frame["set"] = strata // 3
    frame = frame.sample(frac=1, random_state=seed).sort_values(
        "site", kind="stable", ignore_index=True
    )
    for name in rng.choice(["x", "k", "g"], 2, replace=False):
        frame[name] = frame[name].mask(rng.random(len(y)) < 0.03)
    formula = "y ~ I(x.groupby(g).rank()) + x:I(k > 5) + C(k) + g + strata(site, set)"

    running, whole = frame.x.groupby(frame.g).rank(), frame.notna().all(axis=1)
    columns = [running, frame.k == 10, frame.k == 11, frame.g == "b", frame.g == "c"]
    columns = np.column_stack([*columns, frame.x * (frame.k < 5), frame.x * (frame.k > 5)])
    labels = frame.site + "/" + frame.set.astype(str)
    expected = Enumerated(columns[whole], frame.y[whole], labels[whole].to_numpy(str)).fit()[0]

    frame.to_parquet(tmp_path / "one.parquet", row_group_size=50)
    frame.to_parquet(tmp_path / "hive", partition_cols=["site"], index=False)
    polars = pl.from_pandas(frame).with_columns(pl.col("g").cast(pl.Categorical))
    polars.write_parquet(tmp_path / "polars", partition_by="site")
    save_parts([frame[:7], frame[7:200], frame[200:]], tmp_path / "parts")
    frames = [frame, frame.convert_dtypes(dtype_backend="pyarrow"), polars, polars.lazy()]
    frames += [polars.to_arrow(), pa.table(frame), dict(frame.items())]
    paths = [tmp_path / name for name in ("one.parquet", "hive", "polars", "parts")]
    names = jclogit.clogit(formula, frame).names
    for threshold, sources in ((scratch.IN_MEMORY_BYTES, frames + paths), (1_000, paths)):
        monkeypatch.setattr(scratch, "IN_MEMORY_BYTES", threshold)
        for source in sources:
            result = jclogit.clogit(formula, source)
            assert result.names == names
            assert_allclose(result.params, expected, rtol=1e-8)

    import pyreadstat
    import rdata

    frame.to_csv(tmp_path / "d.csv")
    frame.to_csv(tmp_path / "d.txt.zip", sep=" ", na_rep="NA", index_label=False)
    (tmp_path / "d.tsv.gz").write_bytes(gzip.compress(frame.to_csv(sep="\t", index=False).encode()))
    frame.to_stata(tmp_path / "d.dta")
    frame.to_excel(tmp_path / "d.xlsx", startrow=2)
    pyreadstat.write_sav(frame, str(tmp_path / "d.sav"))
    rdata.write_rds(tmp_path / "d.rds", frame.astype({"g": "category", "site": "category"}))
    for path in tmp_path.glob("d.*"):
        assert main(["fit", str(path), formula, "--no-cache", "--format", "csv"]) == 0, path
        table = pd.read_csv(io.StringIO(capsys.readouterr().out))
        assert list(table.term) == names
        assert_allclose(table.estimate, expected, rtol=1e-8)
    same(jclogit.clogit(formula, pd.read_stata(tmp_path / "d.dta")), jclogit.clogit(formula, frame))


X, y, strata = study(one_case=True)
FRAME = pd.DataFrame({"x": X[:, 0], "y": y, "set": strata, "k": np.arange(len(y)) % 3})
FIRST = strata < 30


def equal_fits(formula, path, frame):
    found, expected = jclogit.clogit(formula, path), jclogit.clogit(formula, frame)
    same(found, expected)
    assert found.names == expected.names


def test_files_of_different_types_are_promoted(tmp_path):
    frame = FRAME.assign(k=np.where(FIRST, FRAME.k % 2, FRAME.k))
    frame["day"] = pd.to_datetime(np.where(FIRST, 24, 1) * strata + 999 * ~FIRST, unit="h")
    first = frame[FIRST].astype({"k": bool}).assign(day=frame.day.dt.date)
    equal_fits("y ~ k + strata(day)", save_parts([first, frame[~FIRST]], tmp_path / "d"), frame)
    mixed = save_parts([first, frame[~FIRST].astype({"k": str})], tmp_path / "e")
    with pytest.raises(ValueError, match=r"Column k is bool in .*0.parquet, and .*string in"):
        jclogit.clogit("y ~ k + strata(set)", mixed)


def test_categoricals_keep_their_kind_and_order(tmp_path):
    levels = np.array(["low", "mid", "high"])
    frame = FRAME.assign(
        k=FRAME.k.astype("category"), g=pd.Categorical(levels[strata % 2 * FRAME.k], levels)
    )
    folder = save_parts([frame[FIRST], frame[~FIRST]], tmp_path / "d")
    for term in ("k", "g"):
        equal_fits(f"y ~ {term} + strata(set)", folder, frame)
    pl.from_pandas(frame.drop(columns="k")).cast({"g": pl.Enum(levels)}).write_parquet(
        tmp_path / "e.pq"
    )
    equal_fits("y ~ g + strata(set)", tmp_path / "e.pq", frame)


def test_parquet_data_under_a_leading_underscore_are_refused(tmp_path):
    directory = save_parts([FRAME[FIRST]], tmp_path / "d")
    save_parts([FRAME[~FIRST]], directory / "_late")
    save_parts([FRAME], directory / ".hidden")
    (directory / "_SUCCESS").touch()
    with pytest.raises(ValueError, match=r"Parquet data in _late.*remove the underscore"):
        jclogit.clogit("y ~ x + strata(set)", directory)
    (directory / "_late").rename(directory / "late")
    equal_fits("y ~ x + strata(set)", directory, FRAME)
    save_parts([FRAME[~FIRST]], directory / "_temporary")
    with pytest.raises(ValueError, match="unfinished Spark job"):
        jclogit.clogit("y ~ x + strata(set)", directory)


def test_a_copy_beside_the_partitions_is_refused(tmp_path):
    FRAME.to_parquet(tmp_path / "d", partition_cols=["k"])
    FRAME.to_parquet(tmp_path / "d/all.parquet")
    with pytest.raises(ValueError, match=r"all.parquet and .* different partition keys"):
        jclogit.clogit("y ~ x + strata(set)", tmp_path / "d")
    (tmp_path / "d/all.parquet").rename(tmp_path / "all.parquet")
    equal_fits("y ~ x + strata(set)", tmp_path / "d", FRAME)


def test_an_ordered_partition_key_needs_its_levels(tmp_path):
    frame = FRAME.assign(g=pd.Categorical.from_codes(FRAME.k, ["c", "a", "b"], ordered=True))
    frame.to_parquet(tmp_path / "d", partition_cols=["g"])
    with pytest.raises(ValueError, match=r"Column g is ordered.*C\(g, levels="):
        jclogit.clogit("y ~ g + strata(set)", tmp_path / "d")
    result = jclogit.clogit("y ~ C(g, levels=['c', 'a', 'b']) + strata(set)", tmp_path / "d")
    same(result, jclogit.clogit("y ~ g + strata(set)", frame))


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_partition_keys_keep_their_types(tmp_path, zone):
    frame = FRAME.assign(t=pd.Timestamp("2020-01-01", tz=zone) + pd.to_timedelta(FRAME.k, "D"))
    frame = frame.assign(_code=(strata % 2).astype(str))
    frame.to_parquet(tmp_path / "d", partition_cols=["t", "_code"])
    formula = "y ~ I(t.dt.day**2) + I(x * (_code == '1')) + strata(set)"
    equal_fits(formula, tmp_path / "d", frame)


def test_a_named_range_index_is_a_column(tmp_path):
    frame = FRAME.rename_axis("row")
    (tmp_path / "d").mkdir()
    frame[:100].to_parquet(tmp_path / "d/0.parquet")
    frame[100:].to_parquet(tmp_path / "d/1.parquet")
    equal_fits("y ~ . + I(row % 4) + strata(set)", tmp_path / "d", frame)
    frame.to_parquet(tmp_path / "split", partition_cols=["k"])
    with pytest.raises(ValueError, match="index=True"):
        jclogit.clogit("y ~ I(row % 4) + strata(set)", tmp_path / "split")
    frame.to_parquet(tmp_path / "whole", partition_cols=["k"], index=True)
    equal_fits("y ~ I(row % 4) + strata(set)", tmp_path / "whole", frame)


def test_a_named_index_is_a_column_but_not_part_of_the_dot(tmp_path):
    frame = FRAME.set_index(["set", "k"])
    frame.to_parquet(tmp_path / "d.parquet")
    equal_fits("y ~ . + strata(set)", tmp_path / "d.parquet", frame)


def test_many_columns_and_many_tiles_hold_few_files_open(tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    rng = np.random.default_rng(0)
    rows = rng.permutation(6_000)
    frame = pd.DataFrame(rng.standard_normal((6_000, 500))).add_prefix("x")
    frame = pd.concat([frame, pd.DataFrame({"y": rows % 2, "set": rows // 2})], axis=1)
    frame.to_parquet(tmp_path / "d.parquet")
    expected = jclogit.clogit("y ~ . + strata(set)", frame)
    monkeypatch.setattr(scratch, "IN_MEMORY_BYTES", 10_000)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        same(jclogit.clogit("y ~ . + strata(set)", tmp_path / "d.parquet"), expected)
        result = jclogit.clogit("y ~ x0 + x1 + strata(set)", tmp_path / "d.parquet", batch_size=8)
        copy = pickle.loads(pickle.dumps(result))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_allclose(copy.predict(), frame[["x0", "x1"]] @ result.params, atol=1e-12)
