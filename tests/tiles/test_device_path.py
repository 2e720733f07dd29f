"""An accelerator's data path beside the host's. Without one, a CPU device stands in."""

import pickle
import warnings
from contextlib import contextmanager
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jclogit
from jclogit import options
from jclogit.data import matrix
from jclogit.tiles import hardware, sending, tiles
from tests.oracles import Enumerated, large_study, same, study

DEVICE = jax.devices()[-1]
pytestmark = pytest.mark.usefixtures("on_cpu")


@contextmanager
def accelerator(memory=10**9, strict=True):
    """If `strict`, the host may neither gather rows nor look at a tile."""
    choose = hardware.choose_hardware

    def with_memory(devices=None, distributed=False):
        return replace(choose(devices or DEVICE, distributed), memory=memory)

    with pytest.MonkeyPatch.context() as patch:
        for module in (hardware, options):
            patch.setattr(module, "choose_hardware", with_memory)
        patch.setattr(sending, "_CHUNK_BYTES", 1_000)
        if strict:
            for owner, name in (
                (matrix, "_gather"),
                (matrix, "_not_finite"),
                (tiles.Tiles, "_sheet"),
            ):
                patch.setattr(owner, name, lambda *_: pytest.fail("the host did per-row work"))
        yield


def both(job):
    with warnings.catch_warnings(action="ignore", category=jclogit.JclogitWarning):
        with accelerator():
            there = job()
        return there, job()


def untidy(one_case=False):
    X, y, strata = study(strata=90, one_case=one_case)
    X[:, 1] += 1.7e9
    X[0, 0], y[strata == 5] = np.nan, 0
    order = np.r_[0, 1 + np.random.default_rng(0).permutation(len(y) - 1)]
    return X[order], y[order], strata[order]


@pytest.mark.parametrize("one_case", [True, False])
def test_against_enumeration(one_case):
    X, y, strata = study(one_case=one_case, sizes=(2, 5))
    offset = np.cos(np.arange(len(y)))
    with accelerator():
        result = jclogit.fit(X, y, strata, offset=offset, batch_size=16)
    for ours, theirs in zip((result.params, result.bse), Enumerated(X, y, strata, offset).fit()):
        assert_allclose(ours, theirs, rtol=1e-9)


@pytest.mark.parametrize(
    "settings",
    [
        lambda y, s: {"cluster": s % 9},
        lambda y, s: {"counts": True, "freq_weights": s % 3},
        lambda y, s: {"trials": y + s % 4, "firth": True},
    ],
)
def test_equals_the_hosts_path(settings):
    X, y, strata = untidy()
    there, here = both(lambda: jclogit.fit(X, y, strata, **settings(y, strata)))
    same(there, here)
    assert there.tally == here.tally
    for result in (there, pickle.loads(pickle.dumps(there))):
        assert_allclose(result.predict(), here.predict(), rtol=1e-7)


def test_short_strata_with_weights_and_a_wild_outlier():
    X, y, strata = study(one_case=True, sizes=(2, 5))
    X[np.flatnonzero(y == 0)[0], 0] = -1e9
    same(*both(lambda: jclogit.fit(X, y, strata, freq_weights=1 + strata % 3)))


def test_a_formula_with_columns_of_several_types():
    X, y, strata = untidy(one_case=True)
    frame = pd.DataFrame({"a": X[:, 0].astype("f4"), "b": X[:, 2] > 0, "y": y, "s": strata})
    frame["g"] = pd.Categorical(np.arange(len(y)) % 3)
    same(*both(lambda: jclogit.clogit("y ~ a + b + g + strata(s)", frame)))


@pytest.mark.parametrize("one_case", [True, False])
def test_aliasing_whitening_and_separation(one_case):
    X, y, strata = untidy(one_case)
    X = np.c_[
        X, X[:, 0] - X[:, 2], X[:, 0] + 1e-5 * X[:, 2] ** 2, (strata < 4) * y, (strata == 9) * -y
    ]
    there, here = both(lambda: jclogit.fit(X, y, strata))
    assert (there.aliased, there.separated) == (["x3"], ["x5", "x6"])
    same(there, here, 1e-6)


@pytest.mark.parametrize("devices", [None, "all"])
def test_a_jax_array_stays_on_the_devices_in_float64(devices, monkeypatch):
    X, y, strata = untidy()
    X, y, strata = (x[: len(y) // 3 * 3] for x in (X, y, strata))
    mesh = jax.make_mesh((3,), ("rows",), devices=jax.devices("cpu"))
    with jax.enable_x64(True):
        sharded = jax.device_put(X, jax.NamedSharding(mesh, jax.P("rows")))
    with pytest.warns(jclogit.MissingDataWarning):
        here = jclogit.fit(X, y, strata)
        same(jclogit.fit(sharded, y, strata), here)
        monkeypatch.setattr(matrix.Matrix, "on_host", lambda _: pytest.fail("it was fetched"))
        with accelerator():
            same(jclogit.fit(sharded, y, strata, devices=devices, batch_size=32), here)


def test_an_infinity_is_named():
    X, y, strata = study()
    X[17, 2] = np.inf
    with accelerator(), pytest.raises(ValueError, match="infinite value in column x2, at row 17"):
        jclogit.fit(X, y, strata)


def test_paths_screens_and_the_bootstrap():
    X, y, strata = study(strata=120, one_case=True)
    wide = np.c_[X, np.random.default_rng(0).standard_normal((len(y), 600))]
    G = (wide[:, 3:20] > 1.5).astype(np.int8)
    for job in (
        lambda: jclogit.penalized_path(wide, y, strata, alphas=3, min_ratio=0.5, tol=1e-9).params,
        lambda: jclogit.screen(G, y, strata, covariates=X, refit=2).tidy()[["pvalue", "estimate"]],
        lambda: jclogit.fit(X, y, strata, cluster=strata // 2).bootstrap(3).params,
    ):
        assert_allclose(*both(job), atol=1e-7)


def test_tiles_that_were_made_on_the_device_give_way_too():
    X, y, strata = large_study(strata=24_000, sizes=(5, 5))
    with jax.enable_x64(True):
        there = jax.device_put(X, DEVICE)
    with accelerator(10**7):
        results = [jclogit.fit(there, y, strata) for _ in range(3)]
    stored = [jax.tree.leaves(x._data.full.tiles._launcher.source.tiles) for x in results]
    held = [sum(x.nbytes for x in own if isinstance(x, jax.Array)) for own in stored]
    assert sum(held) <= 6e6 and held[0] == 0 and held[2] > 3e6
    assert_allclose(results[0].residuals(), jclogit.fit(X, y, strata).residuals(), atol=1e-9)


def sparse_study(sizes, cases):
    """Rare indicators, a dense column, a stored zero, and a timestamp that fills a few strata."""
    rng = np.random.default_rng(0)
    X, y, strata = large_study(strata=16_000 // sizes[0], p=1, sizes=sizes, cases=cases)
    rare = sparse.random_array((len(y), 40), density=0.03, random_state=rng, format="csr")
    rare.data[0] = 0
    stamp = np.where(strata % 9 == 0, 1.7e9 + rng.integers(5, size=len(y)), 0)
    order = rng.permutation(len(y))
    return sparse.hstack([rare, X, stamp[:, None]], "csr")[order], y[order], strata[order]


@pytest.mark.parametrize(("sizes", "cases"), [((3, 5), 2), ((60, 70), 1)])
def test_sparse_tiles_are_packed_on_the_device(sizes, cases, monkeypatch):
    X, y, strata = sparse_study(sizes, cases)
    with accelerator(strict=False), monkeypatch.context() as patch:
        patch.setattr(matrix, "_gather", lambda *_: pytest.fail("the host gathered rows"))
        patch.setattr(tiles.Tiles, "_lossy", lambda *_: ())  # SciPy's look for outliers
        there = jclogit.fit(X, y, strata)
    assert there._data.full.tiles.sparse
    same(there, here := jclogit.fit(X.toarray(), y, strata))
    assert_allclose(there.predict(), here.predict(), rtol=1e-6, atol=1e-9)


def test_sparse_paths_and_screens():
    X, y, strata = sparse_study((3, 5), 1)
    X = sparse.hstack([X, sparse.random_array((len(y), 600), density=0.002, random_state=1)], "csr")
    for job in (
        lambda: jclogit.penalized_path(X, y, strata, alphas=3, min_ratio=0.3, tol=1e-9).params,
        lambda: jclogit.screen(X[:, :40], y, strata, refit=0).statistics,
    ):
        with accelerator(strict=False):
            there = job()
        assert_allclose(there, job(), atol=1e-7)


def test_integers_are_not_searched_for_gaps(monkeypatch):
    X, y, strata = study()
    monkeypatch.setattr(matrix, "_gaps", lambda *_: pytest.fail("which compiles for seconds"))
    there, here = both(lambda: jclogit.fit((3 * X).astype(np.int8), y, strata))
    assert_allclose(there.params, here.params, rtol=1e-9)
