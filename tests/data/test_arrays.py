"""What `fit` accepts, what it leaves out, and what it refuses."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jclogit
from tests.oracles import Enumerated, same, study

X, y, strata = study(one_case=True)
X = np.round(2 * X)
NAMES = ["dose (mg)", "âge", "c"]


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


@pytest.fixture(scope="module")
def clean():
    return jclogit.fit(X, y, strata)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        read_only,
        jnp.asarray,
        sparse.csc_matrix,
        sparse.coo_array,
        lambda X: X.astype(np.int8),
        lambda X: (X + 200).astype(np.uint8),
        lambda X: X.astype(np.float32),
        lambda X: X.astype(">f8"),
        lambda X: X.astype(object),
        lambda X: np.repeat(X, 2, axis=1)[:, ::2],
        lambda X: pd.DataFrame(X, columns=NAMES).astype("Int64"),
        lambda X: pd.DataFrame(X).astype("float32[pyarrow]"),
        lambda X: pl.DataFrame(X, schema=NAMES),
    ],
)
def test_kinds_of_X(clean, convert):
    same(jclogit.fit(convert(X), y, strata), clean)


@pytest.mark.parametrize(
    "outcome",
    [
        y == 1,
        y.astype(np.float16),
        y.astype(np.uint8)[:, None],
        y.astype(object),
        list(y == 1),
        jnp.asarray(y),
        pd.Series(y, dtype="boolean"),
        pd.Series(y, dtype="category"),
        pd.DataFrame({"y": y}),
        pl.Series(y == 1),
    ],
)
def test_kinds_of_outcome(clean, outcome):
    same(jclogit.fit(X, outcome, strata), clean)


@pytest.mark.parametrize(
    "labels",
    [
        2**62 - strata,
        np.uint64(2**64 - 1) - strata.astype(np.uint64),
        (-1) ** strata * (2**62 + strata),
        [2**70 + int(s) for s in strata],
        [s if s % 2 else str(s) for s in strata.tolist()],
        [(s % 7, str(s // 7)) for s in strata.tolist()],
        -0.1 * strata,
        strata.astype("S3"),
        np.datetime64("2020-01-01") + strata.astype("timedelta64[D]"),
        np.c_[strata % 7, strata // 7],
        [strata % 7, (strata // 7).astype(str)],
        pd.DataFrame({"a": strata % 7, "b": strata // 7}),
        pd.Series(2**62 + strata, dtype="Int64"),
        pd.Categorical(strata, categories=range(99)),
        pd.Index(strata),
        pl.Series(strata.astype(str)),
        pl.Series(2**62 + strata),
        jnp.asarray(strata),
    ],
)
def test_kinds_of_label(clean, labels):
    same(jclogit.fit(X, y, labels), clean)


def test_frames_give_labelled_results_on_the_callers_index(clean):
    index = np.random.default_rng(0).integers(50, size=len(y))
    result = jclogit.fit(
        pd.DataFrame(X, index, NAMES), pd.Series(y, index), pd.Series(strata, index)
    )
    assert list(result.params.index) == list(result.cov_params().columns) == NAMES
    assert list(result.predict().index) == list(index)
    assert_allclose(result.conf_int()[0], clean.params - 1.959963984540054 * clean.bse)


def test_one_column_one_stratum_and_no_columns():
    x = np.array([0.3, 1, -1, 2, 0.5, 0.7])
    cases = [1, 0, 0, 1, 1, 0]
    assert_allclose(jclogit.fit(x, cases, [0] * 6).params, Enumerated(x, cases, [0] * 6).fit()[0])
    null = jclogit.fit(np.empty((6, 0)), cases, [0] * 6)
    assert_allclose([null.llf, null.llnull], -np.log(20))
    assert null.params.shape == (0,) and null.converged and "6 rows" in str(null.summary())
    assert len(null.tidy()) == 0 and not null.predict().any()


HOLE = np.isin(
    np.arange(len(y)),
    [np.flatnonzero(y)[3], np.flatnonzero((y == 0) & (np.bincount(strata) > 2)[strata])[-1]],
)


def holed(values, blank=None):
    return [blank if hole else value for value, hole in zip(values.tolist(), HOLE)]


@pytest.mark.parametrize(
    "given",
    [
        {"X": np.where(HOLE[:, None], [0, np.nan, 0], X)},
        {"X": np.ma.array(np.where(HOLE[:, None], np.inf, X), mask=np.outer(HOLE, [1, 1, 1]))},
        {"X": sparse.csr_array(np.where(HOLE[:, None], np.nan, X))},
        {"X": pd.DataFrame(X).assign(c=pd.array(holed(X[:, 2]), "Int64")).drop(columns=2)},
        {"X": pl.DataFrame({"a": X[:, 0], "b": X[:, 1], "c": holed(X[:, 2])})},
        {"y": holed(y)},
        {"y": holed(y, pd.NA)},
        {"y": pd.Series(holed(y == 1), dtype="boolean")},
        {"y": pl.Series(holed(y == 1))},
        {"y": np.ma.array(y + 5 * HOLE, mask=HOLE)},
        {"offset": holed(0.0 * y, np.nan)},
        {"strata": holed(strata)},
        {"strata": np.array(holed(strata, np.nan))},
        {"strata": pd.Series(holed(strata.astype(str)))},
        {"strata": pd.Series(holed(2**62 + strata), dtype="Int64")},
        {"strata": pl.Series(holed(2**62 + strata))},
        {"strata": np.ma.array(strata, mask=HOLE)},
    ],
)
def test_missing_values(given):
    lost = 0 if "strata" in given else 1  # a row with no label belongs to no known stratum
    with pytest.warns(jclogit.MissingDataWarning, match="2 rows left out") as caught:
        result = jclogit.fit(**({"X": X, "y": y, "strata": strata} | given))
    assert len(caught) == 1
    same(result, jclogit.fit(X[~HOLE], y[~HOLE], strata[~HOLE]))
    assert (result.tally.rows_missing, result.tally.strata_lost, result.n_strata) == (2, lost, 59)
    assert "2 rows left out" in str(result.summary())
    assert_allclose(
        result.predict(), np.where(HOLE, np.nan, X @ np.asarray(result.params)), atol=1e-12
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, y[1:], strata), rf"X has {len(y)} rows but y has {len(y) - 1}"),
        ((X, y, strata[1:]), "but strata has"),
        ((X.T, y, strata), "Is X transposed"),
        ((y, X, strata), "Are X and y swapped"),
        ((y, X[:, 0], strata), "Are X and y swapped"),
        ((X, strata, y), "Are strata and y swapped"),
        ((X, y + 1, strata), r"has 1, 2\. .* y == VALUE.*counts=True"),
        ((X, 2 * y - 1, strata), "has -1, 1"),
        ((X, np.where(y, "case", "control"), strata), "has '.*'case'.* y == VALUE"),
        ((X, y.astype(str).astype(object), strata), "must be binary"),
        ((np.where(HOLE[:, None], [0, -np.inf, 0], X), y, strata), "infinite value in column x1"),
        ((X, y, np.arange(len(y))), "no informative stratum"),
        ((X, 0 * y, strata), "no informative stratum"),
        ((X * [1, 1e200, 1], y, strata), "Column x1 varies by up to"),
        ((X[:0], y[:0], strata[:0]), "no rows"),
        ((X, y), "strata is required"),
        ((X[:, :, None], y, strata), "X must be rows by columns"),
        ((1j * X, y, strata), "X must hold real numbers"),
        ((pd.DataFrame({"sex": np.where(y, "f", "m")}), y, strata), "Column sex of X.*formula"),
        ((pd.DataFrame({"g": pd.Categorical(y)}), y, strata), "Column g of X is categorical"),
        ((pd.DataFrame(X, columns=list("aab")), y, strata), "several columns named a"),
        ((pd.DataFrame(X), pd.Series(y)[::-1], strata), "indexes of X and y differ"),
        ((X, y, 2.0**60 + strata), "round to the same number"),
        ((sparse.eye(len(y), 100_000), y, strata), "100,000 columns, and the limit is 10,000"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        jclogit.fit(*arguments)
