"""Modules that keep state are refused, and each remedy leads to the right fit."""

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jclogit import fit_predictor
from tests.oracles import Enumerated, study

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind the newest JAX

X, y, strata = study(one_case=True)
BETA, _, LLF = Enumerated(X, y, strata).fit()


def call(model, X):
    return model(X)


def train(predictor, start, **options):
    return fit_predictor(X, y, strata, predictor=predictor, start=start, **options)


def dense():
    return nnx.Linear(3, 1, use_bias=False, rngs=nnx.Rngs(0))


def test_an_nnx_module_that_changes_nothing():
    model = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), dense())
    model.eval()
    assert_allclose(train(call, model).params.layers[1].kernel[:, 0], BETA, atol=2e-3)


def test_nnx_statistics():
    norm = nnx.BatchNorm(3, use_bias=False, use_scale=False, rngs=nnx.Rngs(0))
    norm.var[...] = 4 * norm.var[...]
    model = nnx.Sequential(norm, dense())
    for start in (model, nnx.state(model)):
        with pytest.raises(ValueError, match=r"mean.* is state.*LayerNorm.*nnx.split"):
            train(call, start)
    model.eval()
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    fit = train(lambda params, X: nnx.merge(graph, params, rest)(X), params)
    assert_allclose(jax.tree.leaves(fit.params)[0][:, 0], 2 * BETA, atol=4e-3)


def test_linen_statistics():
    norm = nn.BatchNorm(use_running_average=True, use_bias=False, use_scale=False)
    model = nn.Sequential([norm, nn.Dense(1, use_bias=False)])
    variables = model.init(jax.random.key(0), X)
    with pytest.raises(ValueError, match=r"batch_stats.* is state.*variables\['params'\]"):
        train(model.apply, variables)
    fit = train(lambda p, X: model.apply({**variables, "params": p}, X), variables["params"])
    assert_allclose(jax.tree.leaves(fit.params)[0][:, 0], BETA, atol=2e-3)


def test_state_in_a_plain_dict():
    state = {"scale": np.full(3, 2, np.float32)}
    weights = np.zeros(3, np.float32)

    def predict(weights, state, X):
        return X / state["scale"] @ weights

    def update_and_predict(start, X):
        start["scale"] = 0.9 * start["scale"] + 0.1 * X.std(0)
        return predict(start["weights"], start, X)

    with pytest.raises(ValueError, match=r"start\['running'\] lies beside 'params'.*close over"):
        train(
            lambda v, X: predict(v["params"], v["running"], X),
            {"params": weights, "running": state},
        )
    with pytest.raises(ValueError, match=r"assigns to start\['scale'\].*close over"):
        train(update_and_predict, {"weights": weights, **state})
    fit = train(lambda weights, X: predict(weights, state, X), weights)
    assert_allclose(fit.params, 2 * BETA, atol=4e-3)


def test_equinox_state():
    def make():
        return eqx.nn.BatchNorm(3, "rows", mode="ema")

    def predictor(model, X):
        return jax.vmap(lambda x: model(x, state)[0].sum())(X)

    model, state = eqx.nn.make_with_state(make)()
    state = state.set(model.ema_state_index, (np.zeros(3, "f4"), np.ones(3, "f4")))
    for start in ((model, state), make()):
        with pytest.raises(ValueError, match=r"is state.*inference_mode"):
            train(predictor, start)
    fit = train(predictor, eqx.nn.inference_mode(model))
    assert_allclose(fit.params.weight, BETA, atol=2e-3)


def with_key(model, X, key):
    return model.layers[1](model.layers[0](X, rngs=key, deterministic=key is None))


def reseeded(model, X, key):
    if key is not None:
        nnx.reseed(model, default=key)
    return model.layers[1](model.layers[0](X, deterministic=key is None))


@pytest.mark.parametrize(("predictor", "own"), [(with_key, False), (reseeded, True)])
def test_nnx_dropout(predictor, own):
    model, key = nnx.Sequential(nnx.Dropout(0.1, rngs=nnx.Rngs(0)), dense()), jax.random.key(0)
    with pytest.raises(ValueError, match=r"same dropout mask.*rngs=key"):
        train(call, model)
    with pytest.raises(ValueError, match="same dropout mask"):
        train(lambda model, X, key: model(X), model, key=key)
    model = model if own else nnx.Sequential(nnx.Dropout(0.1), dense())
    rate = optax.linear_schedule(0.5, 0, 180)
    fit = train(predictor, model, key=key, optimizer=optax.sgd(rate))
    # The last steps have length zero, so only the mask can change the loss.
    assert len(set(fit.history["loss"][-10:])) == 10 and LLF - 0.5 < fit.llf < LLF + 1e-3
