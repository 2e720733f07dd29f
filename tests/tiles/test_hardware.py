"""Several devices, a device with little memory, float32, and lowering for accelerators."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jclogit
from benchmarks import kernels
from jclogit import options
from jclogit.tiles.entries import CHUNKS
from jclogit.tiles.hardware import Hardware
from jclogit.tiles.layout import Shape
from jclogit.tiles.tile import Tile
from tests.oracles import Enumerated, large_study, same, study

CPUS = jax.devices("cpu")
pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.mark.parametrize("cases", [1, 2])
def test_three_devices_give_the_same_answer(cases):
    X, y, strata = large_study(strata=17_000, sizes=(5, 5), cases=cases)
    settings = {"cluster": strata // 7} if cases == 1 else {}
    spread, plain = (
        jclogit.fit(X, y, strata, devices=devices, **settings) for devices in ("cpu", None)
    )
    same(spread, plain, 1e-9)
    for tile in spread._data.full.tiles._launcher.resident.tiles.values():
        assert [shard.device for shard in tile.X.addressable_shards] == CPUS
    if cases == 1:
        assert_allclose(spread.residuals(), plain.residuals(), atol=1e-9)
        assert_allclose(spread.bootstrap(2).params, plain.bootstrap(2).params, atol=1e-7)


@pytest.mark.parametrize("devices", ["tpu", [], 2, CPUS[:1] * 2])
def test_bad_devices(devices):
    with pytest.raises(ValueError, match="devices"):
        jclogit.fit(*study(), devices=devices)


@pytest.mark.parametrize(("memory", "resident"), [(10**7, 6), (2 * 10**6, 2)])
def test_a_device_with_its_own_memory_keeps_what_fits(monkeypatch, memory, resident):
    data = large_study(strata=24_000, sizes=(5, 5))
    plain, sent, place = jclogit.fit(*data), [], Hardware.place
    monkeypatch.setattr(options, "choose_hardware", lambda *_: Hardware((CPUS[1],), memory))
    monkeypatch.setattr(
        Hardware, "place", lambda self, trees: sent.append(trees[0]) or place(self, trees)
    )
    result = jclogit.fit(*data)
    same(result, plain, 1e-9)
    assert len(result._data.full.tiles._launcher.resident.tiles) == resident
    assert (sum(isinstance(tree, Tile) for tree in sent) == 6) == (resident == 6)


def test_results_share_one_budget_which_sees_other_arrays(monkeypatch):
    data, hardware = large_study(strata=24_000, sizes=(5, 5)), Hardware((CPUS[2],), 10**7)
    monkeypatch.setattr(options, "choose_hardware", lambda *_: hardware)

    def held():
        each = (x._data.full.tiles._launcher.resident.tiles for x in results)
        return [sum(x.nbytes for x in jax.tree.leaves(tiles)) for tiles in each]

    results = [jclogit.fit(*data) for _ in range(3)]
    assert sum(held()) <= 6e6 and held()[0] == 0 and held()[2] > 3e6
    assert_allclose(results[0].residuals(), jclogit.fit(*data, dtype="float64").residuals())
    results[0].residuals()
    assert sum(held()) <= 6e6 and held()[0] > 3e6
    monkeypatch.setattr(Hardware, "in_use", lambda *_: sum(held()) + 59 * 10**5)
    same(crowded := jclogit.fit(*data), results[0])
    assert not crowded._data.full.tiles._launcher.resident.tiles


@pytest.mark.parametrize("devices", [None, "all"])
def test_a_callers_mesh_is_ignored(devices):
    data = study()
    with jax.set_mesh(mesh := jax.make_mesh((3,), ("model",), devices=CPUS)):
        result = jclogit.fit(*data, devices=devices)
        chances = result.predict(*data, which="probability")
        assert jax.sharding.get_mesh() == mesh
    assert_allclose(chances, Enumerated(*data).probabilities(Enumerated(*data).fit()[0]))


@pytest.fixture
def devices_used(monkeypatch):
    used, place = set(), Hardware.place
    monkeypatch.setattr(Hardware, "place", lambda self, x: used.add(self.devices) or place(self, x))
    return used


@pytest.mark.parametrize("devices", [CPUS[1:2], CPUS])
def test_paths_screens_and_predictions_use_the_devices(devices, devices_used):
    data = study()

    def answers(devices):
        path = jclogit.penalized_path(*data, alphas=3, penalty_factor=[0, 1, 1], devices=devices)
        found = jclogit.screen(*data, devices=devices).tidy()[["pvalue", "odds_ratio_lower"]]
        held_out = jclogit.fit(*data, devices=devices).log_likelihood(*data)
        return np.r_[path.params.ravel(), found.to_numpy().ravel(), held_out]

    there = answers(devices)
    assert devices_used == {tuple(devices)}
    assert_allclose(there, answers(None), atol=1e-6)


def test_a_device_without_float64_predicts_on_the_cpu(monkeypatch, devices_used):
    data, tpu = study(), CPUS[1]
    single = property(lambda self: np.dtype("f4" if self.devices == (tpu,) else "f8"))
    monkeypatch.setattr(Hardware, "dtype", single)
    result = jclogit.fit(*data, devices=tpu)
    assert "CPU, in float32" in str(result.summary())
    assert_allclose(
        result.log_likelihood(*data), Enumerated(*data).at(result.params)[0], rtol=1e-13
    )


def test_a_predictor_trains_on_its_device_and_gets_errors_in_full_precision():
    precisions, device = [], CPUS[2]

    def linear(beta, X):
        precisions.append(jax.config.jax_default_matmul_precision)
        return X @ beta

    options = {"predictor": linear, "start": np.zeros(3)}
    fit = jclogit.fit_predictor(*study(), **options, devices=device)
    assert fit.params.devices() == {device}
    precisions.clear()
    assert_allclose(fit.bse, Enumerated(*study()).fit()[1], rtol=1e-3)
    assert set(precisions) == {"highest"}
    with pytest.raises(ValueError, match="fit_predictor runs on one device"):
        jclogit.fit_predictor(*study(), **options, devices="cpu")


@pytest.mark.parametrize(
    ("sizes", "cases", "strata"), [((2, 2), 1, 200_000), ((100, 300), 50, 300)]
)
def test_float32(sizes, cases, strata):
    X, y, labels = large_study(strata=strata, sizes=sizes, cases=cases)
    for columns in (X, (X + 300 * X[:, :1]) * [1e-20, 1, 1, 1e20] + [0, 1.7e9, 0, 0]):
        single, double = (
            jclogit.fit(columns, y, labels, dtype=dtype) for dtype in ("float32", None)
        )
        assert (
            single.converged
            and single._data.full.tiles._launcher.source.tiles[0].X.dtype == np.float32
        )
        assert np.all(abs(single.params - double.params) < 0.01 * double.bse)
        assert_allclose(single.bse, double.bse, rtol=1e-4)


@pytest.mark.parametrize(("platform", "dtype"), [("cuda", "float64"), ("tpu", "float32")])
def test_every_kernel_lowers_in_full_precision(x64, platform, dtype):
    def public(eta, m):
        gradient = jax.grad(
            lambda eta: jclogit.log_esp(eta, m).sum() + jclogit.log_prob(eta, eta > 0).sum()
        )
        return gradient(eta), jclogit.sample(jax.random.key(0), eta, m)

    dense = [
        Shape("one_case", 4, 8, 3, accelerated=True),
        Shape("softmax", 4, 8, 3),
        Shape("roots", 6, 8, 3),
    ]
    listed = {"columns": 7, "sparse": 4, "entries": CHUNKS}
    paired = [
        dense[1]._replace(**listed, order="stratum"),
        dense[2]._replace(**listed, order="row"),
    ]
    unpaired, long = dense[2]._replace(**listed), Shape("roots", 200, 8, 3)
    calls = [
        *(x for shape in dense + paired for x in kernels.calls(shape, dtype)),
        *kernels.calls(dense[2]._replace(table=True), dtype),
        *(
            x
            for shape in (dense[0], dense[2], unpaired)
            for only in ("path", "screen")
            for x in kernels.calls(shape, dtype, only=only)
        ),
        *(next(kernels.calls(long._replace(max_cases=bound), dtype)) for bound in (None, 50)),
        *(kernels.preparing(dense[0]) if dtype == "float64" else ()),
        ("public", public, (np.zeros((2, 100), dtype), np.int32(3))),
    ]
    for name, function, args in calls:
        exported = jax.export.export(jax.jit(function), platforms=[platform])(*args)
        assert {a.dtype.name for a in exported.out_avals} <= {dtype, "bool", "int64"}, name
        products = [
            line for line in exported.mlir_module().splitlines() if "stablehlo.dot_general" in line
        ]
        assert all("HIGHEST" in line for line in products if "f32" in line), name
