"""Memory-mapped arrays and Parquet, with the threshold lowered to suit small data."""

import gc
import os
import pickle
import tempfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jclogit
from jclogit.data import scratch
from jclogit.tiles import gathering
from tests.oracles import large_study, same

X, y, strata = large_study(strata=9_000, p=3)
SHUFFLED = np.random.default_rng(0).permutation(len(y))


@pytest.fixture(autouse=True)
def scratch_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(scratch, "IN_MEMORY_BYTES", 10_000)
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def on_disk(path, values, mode="r"):
    np.save(path / "X.npy", values)
    return np.load(path / "X.npy", mmap_mode=mode)


@pytest.mark.parametrize("rows", [slice(None), SHUFFLED], ids=["grouped", "shuffled"])
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray])
@pytest.mark.filterwarnings("ignore::jclogit.JclogitWarning")
def test_memory_mapped_arrays(tmp_path, rows, layout):
    columns = np.c_[X, X[:, 0] + X[:, 1], ~y & (strata % 999 == 0)]
    columns[::501, 1] = np.nan
    data = columns[rows], y[rows], strata[rows]
    result = jclogit.fit(on_disk(tmp_path, layout(data[0])), *data[1:])
    expected = jclogit.fit(*data)
    same(result, expected, 1e-9)
    assert (result.aliased, result.separated, result.tally) == (["x3"], ["x4"], expected.tally)
    assert all(
        scratch.mappings([t.X]) for t in result._data.full.tiles._launcher.source.tiles.values()
    )
    on_disk(tmp_path, 0 * columns)
    for found in (result, pickle.loads(pickle.dumps(result))):
        assert_allclose(found.predict(), expected.predict(), atol=1e-9)


def test_changes_to_a_copy_on_write_map_are_used_and_kept(tmp_path):
    mapped = on_disk(tmp_path, 0 * X, "c")
    mapped[:] = X
    same(jclogit.fit(mapped, y, strata, batch_size=100), jclogit.fit(X, y, strata), 1e-9)
    assert (mapped == X).all()


@pytest.mark.parametrize("threshold", [10_000, 10**9])
@pytest.mark.parametrize(
    "right", ["a + b", "ns(a, df=3) + bs(b, df=4) + scale(c) * site + C(grade)"]
)
def test_a_parquet_folder_whose_files_differ(monkeypatch, tmp_path, threshold, right):
    monkeypatch.setattr(scratch, "IN_MEMORY_BYTES", threshold)
    frame = pd.DataFrame(X, columns=list("abc")).assign(
        case=y, set=pd.array(2**60 + strata, "Int64")
    )
    frame = frame.sort_values("a", ignore_index=True)
    frame["site"] = np.where(
        frame.index % 3, "north", np.where(frame.index > 30_000, "east", "west")
    )
    frame["grade"] = pd.array(frame.index % 2 + 2 * (frame.index % 1_009 == 7), "Int64")
    frame.loc[5, ["set", "site"]] = None, "nowhere else"
    frame.loc[77, "grade"] = None
    (tmp_path / "data").mkdir()
    for part in range(4):
        frame[part * 10_000 :][:10_000].to_parquet(
            tmp_path / "data" / f"{part}.parquet", index=False
        )
    formula = f"case ~ {right} + strata(set)"
    with pytest.warns(jclogit.MissingDataWarning):
        result, expected = (jclogit.clogit(formula, data) for data in (tmp_path / "data", frame))
        same(jclogit.clogit(formula, pa.table(frame)), expected, 1e-9)
    same(result, expected, 1e-9)
    assert result.names == expected.names
    assert_allclose(result.predict(), expected.predict(), atol=1e-8)


@pytest.mark.parametrize(
    "term",
    ["(x - x.mean())**2", "x.groupby(g).rank()", "x - x.min()", "x.where(g != 1, x.median())"],
)
def test_a_term_that_reads_other_rows_gives_the_frames_answer(tmp_path, term):
    frame = pd.DataFrame({"x": X[:, 0], "g": np.arange(len(y)) % 5, "case": y, "set": strata})
    frame.to_parquet(tmp_path / "d.parquet", row_group_size=1_000)
    result = jclogit.clogit(f"case ~ I({term}) + strata(set)", str(tmp_path / "d.parquet"))
    same(result, jclogit.fit(eval(term, dict(frame.items())), y, strata), 1e-9)


def open_scratch_files(folder):
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return [link for link in links if link.startswith(str(folder))]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux")
def test_scratch_files_have_no_name_and_go_away(monkeypatch, tmp_path, scratch_folder):
    data = on_disk(tmp_path, X[SHUFFLED]), y[SHUFFLED], strata[SHUFFLED]
    result = jclogit.fit(*data)
    assert open_scratch_files(scratch_folder) and not os.listdir(scratch_folder)
    del result

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(gathering, "centred", interrupt)
    with pytest.raises(KeyboardInterrupt):
        jclogit.fit(*data)
    gc.collect()
    assert not open_scratch_files(scratch_folder) and not os.listdir(scratch_folder)
