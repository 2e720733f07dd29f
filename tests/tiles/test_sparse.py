"""Sparse columns against enumeration, and every feature of a sparse fit against the dense one."""

import pickle
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jclogit
from jclogit.formula import terms
from jclogit.tiles import entries, layout
from tests.oracles import Enumerated, draw, same, separation


@pytest.fixture(autouse=True)
def small_data_stay_sparse(monkeypatch):
    monkeypatch.setattr(entries, "_FEW_VALUES", 0)
    monkeypatch.setattr(entries, "_FEWEST_COLUMNS", 1)
    monkeypatch.setattr(terms, "_FEW_VALUES", 0)


@pytest.fixture(params=["stratum", "row"])
def order(request, monkeypatch):
    monkeypatch.setattr(layout, "_cheaper_order", lambda *_: (request.param, 100))
    return request.param


def cohort(kind="one case", seed=0, strata=400, p=9):
    """Two dense columns among signed sparse ones, one of which fills some strata; shuffled."""
    rng = np.random.default_rng(seed)
    n = rng.integers(2, 7, strata)
    labels = np.repeat(np.arange(strata), n)
    X = rng.choice([1, 1, 2, -0.5], (len(labels), p)) * (rng.random((len(labels), p)) < 0.12)
    X[:, [1, 5]] = rng.standard_normal((len(labels), 2))
    X[:, 3] = (labels % 7 == 0) * (1e6 + rng.standard_normal(len(labels)))
    eta = X @ np.resize([0.5, -0.4, 0.3], p)
    y = draw(rng, eta, n, rng.integers(1, n) if kind == "many" else np.ones(strata, int))
    y = y * rng.integers(1, 4, len(y)) + (rng.random(len(y)) < 0.3) if kind == "counts" else y
    y[labels == 3] = 0
    shuffled = rng.permutation(len(y))
    return X[shuffled], y[shuffled], labels[shuffled]


def both(X, *rest, **options):
    with warnings.catch_warnings(action="ignore", category=jclogit.JclogitWarning):
        ours, dense = (jclogit.fit(x, *rest, **options) for x in (sparse.csr_array(X), X))
    assert ours._data.full.tiles.sparse and not dense._data.full.tiles.sparse
    return ours, dense


def agree(fits, question, tolerance=1e-7):
    assert_allclose(*map(question, fits), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("kind", ["one case", "many"])
def test_against_enumeration(kind, order):
    X, y, strata = cohort(kind)
    offset = np.sin(np.arange(len(y)))
    result = both(X, y, strata, offset=offset)[0]
    assert {slot.shape.order for slot in result._data.full.tiles._slots} == {order}
    for ours, theirs in zip(
        (result.params, result.bse, result.llf), Enumerated(X, y, strata, offset).fit()
    ):
        assert_allclose(ours, theirs, rtol=1e-8)


@pytest.mark.parametrize(
    ("kind", "order"),
    [("one case", "stratum"), ("many", "stratum"), ("many", "row"), ("counts", "row")],
    indirect=["order"],
)
def test_firth_and_diagnostics(kind, order):
    X, y, strata = cohort(kind)
    fits = both(X, y, strata, counts=kind == "counts", freq_weights=strata % 3, firth=True)
    same(*fits, 1e-7)
    agree(fits, lambda r: r.conf_int(terms="x0"), 1e-4)
    agree(fits, lambda r: r.scores())
    agree(fits, lambda r: np.column_stack(r.influence()))


@pytest.mark.parametrize("kind", ["one case", "many"])
def test_predictions_and_tests(kind):
    X, y, strata = cohort(kind)
    X[7, 2] = np.nan
    fits = both(X, y, strata)
    agree(fits, lambda r: r.predict(se=True, alpha=0.05), 1e-6)
    agree(fits, lambda r: r.predict(which="probability"))
    agree(fits, lambda r: r.residuals("pearson"))
    agree(fits, lambda r: [r.concordance(), r.llnull, r.score_test().statistic])
    agree(fits, lambda r: r.bootstrap(3).params, 1e-5)
    agree(fits, lambda r: r.goodness_of_fit("x0", simulations=1).table)
    agree(fits, lambda r: r.goodness_of_fit(strata % 2 * X[:, 1] > 0, simulations=1).statistic)
    new = sparse.coo_matrix(X)
    assert_allclose(fits[0].predict(new, se=True), fits[1].predict(X, se=True), rtol=1e-6)
    smaller = both(X[:, :6], y, strata)
    assert_allclose(fits[0].lr_test(smaller[0]), fits[1].lr_test(smaller[1]), rtol=1e-7)
    assert_array_equal(pickle.loads(pickle.dumps(fits[0])).residuals(), fits[0].residuals())


@pytest.mark.parametrize(
    "options",
    [
        lambda s: {"cov_type": "robust", "freq_weights": 1 + s % 2},
        lambda s: {"cluster": s % 30, "sampling_weights": 1 + s % 4},
        lambda s: {"cluster": s // 2, "cov_type": "CR1"},
        lambda s: {"cluster": s + np.arange(len(s)) % 2, "crossed_clusters": True},
        lambda s: {"cluster": np.arange(len(s)) % 300, "crossed_clusters": True, "cov_type": "CR1"},
    ],
)
def test_sandwiches(options):
    X, y, strata = cohort(strata=2_000)
    X[:, 0] *= strata < 60  # a few heavy units
    fits = both(X, y, strata, **options(strata))
    same(*fits, 1e-7)
    agree(fits, lambda r: r.df)
    agree(fits, lambda r: r.predict(X[:200], alpha=0.05)[:, 2] - r.predict()[:200], 1e-6)


@pytest.mark.parametrize(
    "options",
    [{"devices": "all"}, {"batch_size": 50}, {"dtype": "float32"}, {"optimizer": "lbfgs"}],
)
def test_ways_of_computing(options):
    X, y, strata = cohort("many")
    same(both(X, y, strata, **options)[0], jclogit.fit(X, y, strata), 1e-4)


def test_aliased_and_nearly_aliased_columns():
    X, y, strata = cohort()
    stamp = X[:, 0] * (1e4 + X[:, 1] ** 2)
    more = [X[:, 0] - 3 * X[:, 2], 0 * y, strata % 9 == 0, stamp, 1e30 * np.roll(X[:, 4], 1)]
    fits = both(np.column_stack([X, *more]), y, strata)
    assert (
        fits[0].aliased == ["x9", "x10", "x11"] and fits[0]._data.full.tiles.transform is not None
    )
    same(*fits, 1e-6)
    agree(fits, lambda r: r.predict(se=True), 1e-5)
    agree(fits, lambda r: r.influence().dfbeta / r.bse, 1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_one_sided_levels_against_one_linear_program(seed):
    rng = np.random.default_rng(seed)
    _, y, strata = cohort("many" if seed % 2 else "one case", seed, strata=70)
    level = np.minimum(rng.zipf(1.3, len(y)), 40)
    X = np.c_[
        level[:, None] == np.unique(level)[: -1 if seed < 2 else None][seed > 1 :],
        np.sin(strata + y),
    ]
    fits = both(X, y, strata)
    kept = ~np.isin(fits[0].names, fits[0].aliased)
    least, most = separation(X[:, kept], y, strata)[1].T
    expected = np.select([(least < -1e-9) & (most > 1e-9), least < -1e-9, most > 1e-9], [2, -1, 1])
    params = fits[0].params[kept]
    assert_array_equal(np.where(np.isnan(params), 2, np.sign(params) * np.isinf(params)), expected)
    assert expected.any()
    same(*fits, 1e-6)
    agree(fits, lambda r: r.predict(which="probability"), 1e-6)


@pytest.mark.parametrize(
    "right", ["g + x", "x * g", "g:h", "C(g, Sum) + h", "ns(x, df=2):g", "g * I(x > 0) + h"]
)
def test_a_formulas_factors(right, monkeypatch):
    X, y, strata = cohort(strata=1_500)
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"y": y, "s": strata, "x": X[:, 1]})
    frame["g"], frame["h"] = (pd.Categorical(rng.integers(k, size=len(y))) for k in (16, 2))
    frame.loc[frame.index[frame.g == 0][:3], "x"] = frame.loc[:2, "g"] = np.nan
    with pytest.warns(jclogit.MissingDataWarning):
        ours = jclogit.clogit(f"y ~ {right} + strata(s)", frame)
        predicted = ours.predict(frame, se=True)
        monkeypatch.setattr(terms, "_FEW_VALUES", np.inf)
        dense = jclogit.clogit(f"y ~ {right} + strata(s)", frame)
    assert ours._data.full.tiles.sparse and not dense._data.full.tiles.sparse
    same(ours, dense)
    assert_allclose(predicted, dense.predict(frame, se=True), atol=1e-8)


@pytest.mark.parametrize("kind", ["one case", "many"])
def test_paths_and_screens(kind):
    X, y, strata = cohort(kind, p=30)
    X[:, 8], X[:, 9], X[:, 10] = 0, (strata < 9) * y, strata % 11 == 0
    X[:, 11] *= np.random.default_rng(0).random(len(y))
    paths = [
        jclogit.penalized_path(x, y, strata, alphas=5, cv=2, tol=1e-9)
        for x in (sparse.csc_array(X), X)
    ]
    agree(paths, lambda path: path.params, 1e-6)
    agree(paths, lambda path: path.llf)
    X[4, 12] = np.nan
    dense = jclogit.screen(X[:, 4:], y, strata, covariates=X[:, :4], refit=2).tidy()
    assert {"ok", "constant", "separating", "missing"} == set(dense.status)
    for G, Z in ((sparse.csr_array(X[:, 4:]), X[:, :4]), (X[:, 4:], sparse.csr_array(X[:, :4]))):
        ours = jclogit.screen(G, y, strata, covariates=Z, refit=2).tidy()
        limits = ["odds_ratio_lower", "odds_ratio_upper"]  # found to 1e-3 standard errors
        pd.testing.assert_frame_equal(*(x.drop(columns=limits) for x in (ours, dense)), rtol=1e-5)
        assert_allclose(ours[limits], dense[limits], rtol=1e-3 * dense.std_error.max())


def test_a_table():
    X, y, strata = cohort("many")
    trials = 10 ** (np.arange(len(y)) % 7)
    same(*both(X, y * (1 + trials // 3), strata, trials=trials + 1, firth=True), 1e-7)


def test_duplicates_and_stored_zeros_count_as_in_scipy_and_are_left_alone():
    X, y, strata = cohort()
    whole = sparse.csr_array(X)
    parts = np.repeat(whole.data, 3) * np.tile([0.25, 0, 0.75], whole.nnz)
    split = sparse.csr_array((parts, np.repeat(whole.indices, 3), 3 * whole.indptr))
    same(jclogit.fit(split, y, strata), jclogit.fit(X, y, strata))
    assert split.nnz == 3 * whole.nnz


@pytest.mark.parametrize("size", [5, 500])
def test_memory_follows_the_nonzeros(size):
    rng, rows = np.random.default_rng(0), 100_000
    frame = pd.DataFrame({"g": pd.Categorical(rng.zipf(1.5, rows) % 400), "x": rng.random(rows)})
    frame = frame.assign(y=np.arange(rows) % 5 == 0, s=np.arange(rows) // size)
    tracemalloc.start()
    with pytest.warns(jclogit.SeparationWarning):
        result = jclogit.clogit("y ~ x + g + strata(s)", frame)
    result.predict(frame, se=True), result.residuals()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.converged and peak < rows * 400 * 8 / 4


def test_separation_beside_a_dense_column_that_is_mostly_zeros():
    rng, rows = np.random.default_rng(1), np.arange(3_000)
    level, x = rng.integers(60, size=3_000), rng.standard_normal(3_000)
    G = level[:, None] == np.arange(1, 60)
    fits = both(np.c_[level < 25, G, x, G * x[:, None]], rows % 20 == 0, rows // 20)
    assert fits[0].separated
    same(*fits, 1e-6)
