"""`fit_predictor` and `reduce_dimension`."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import subspace_angles

import jclogit
from jclogit import fit_predictor
from tests.oracles import Enumerated, draw, infert, maximize, study

X, y, strata = study(one_case=True)


def linear(beta, X):
    return X @ beta


def test_a_linear_predictor_gives_the_linear_fit(x64):
    data = study(sizes=(2, 5))
    fit = fit_predictor(*data, predictor=linear, start=np.zeros(3))
    for found, expected in zip((fit.params, fit.bse, fit.llf), Enumerated(*data).fit()):
        assert_allclose(found, expected, rtol=1e-6)
    assert len(fit.history["loss"]) < 60


def test_a_formula():
    fit = fit_predictor(
        "case ~ spontaneous + induced + strata(stratum)",
        infert(),
        predictor=linear,
        start=np.zeros(2),
    )
    assert_allclose(fit.params, [1.98587552, 1.40901163], rtol=1e-3)
    assert_allclose(fit.predict(infert()[:4]), fit.predict()[:4])


def test_excess_relative_risk(x64):
    rng, labels = np.random.default_rng(0), np.arange(1200) // 4
    dose = rng.exponential(2, 1200)
    cases = draw(rng, np.log1p(0.8 * dose), np.full(300, 4), np.ones(300, int))

    def llf(b):
        return (
            np.log(1 + b * dose[cases == 1]).sum() - np.log(np.bincount(labels, 1 + b * dose)).sum()
        )

    fit = fit_predictor(
        {"dose": dose},
        cases,
        labels,
        predictor=lambda p, X: jnp.log1p(p["b"] * X["dose"]),
        start={"b": 0.1},
    )
    (b,), _ = maximize(llf, [1.0])
    curvature = (2 * llf(b) - llf(b + 1e-3) - llf(b - 1e-3)) / 1e-6
    assert_allclose([fit.params["b"], fit.bse["b"]], [b, curvature**-0.5], rtol=1e-5)


def test_minibatch_gradients_are_unbiased_on_ragged_strata(x64):
    """With a tiny step, an epoch's change is the sum of its batches' gradients at the start."""
    fit = fit_predictor(
        X,
        y,
        strata,
        predictor=linear,
        start=np.zeros(3),
        optimizer=optax.sgd(1e-9),
        epochs=1,
        batch_size=25,
    )
    assert_allclose(fit.params / 3e-9, Enumerated(X, y, strata).at(np.zeros(3))[1] / 60, rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"batch_size": 16, "validation": 0.3}])
@pytest.mark.filterwarnings("ignore::jclogit.ConvergenceWarning")
def test_epochs_do_not_recompile(options):
    counts = []
    for epochs in (1, 8):
        traces = []

        def predictor(beta, X, traces=traces):
            traces.append(1)
            return X @ beta

        fit_predictor(
            X, y, strata, predictor=predictor, start=jnp.zeros(3), epochs=epochs, **options
        )
        counts.append(len(traces))
    assert counts[0] == counts[1]


def test_equinox_with_dropout_stops_early_at_the_best_epoch():
    keys = jax.random.split(jax.random.key(0), 3)
    model = eqx.nn.MLP(3, "scalar", 64, 2, key=keys[0]), eqx.nn.Dropout(0.1)

    def predictor(model, X, key):
        return jax.vmap(model[0])(model[1](X, key=key, inference=key is None))

    held = strata >= 40
    fit = fit_predictor(
        X, y, strata, predictor=predictor, start=model, key=keys[1], validation=held, patience=5
    )
    losses = fit.history["validation_loss"]
    assert len(losses) == fit.best_epoch + 6 < 200 and fit.params[1].p == 0.1
    assert_allclose(
        losses.min(),
        -Enumerated(fit.predict(X[held]), y[held], strata[held]).at([1])[0] / 20,
        rtol=1e-5,
    )


def test_flax():
    model = nn.Dense(1, use_bias=False)
    start = model.init(jax.random.key(0), X)
    fit = fit_predictor(
        X,
        y,
        strata,
        predictor=model.apply,
        start=start,
        optimizer=optax.adam(optax.cosine_decay_schedule(0.05, 400)),
        epochs=400,
    )
    assert_allclose(
        fit.params["params"]["kernel"][:, 0], Enumerated(X, y, strata).fit()[0], atol=2e-3
    )


def test_failures():
    def run(predictor=linear, start=(0.0, 0.0, 0.0), **options):
        return fit_predictor(
            X,
            y,
            strata,
            predictor=predictor,
            start=np.array(start),
            **{"optimizer": optax.sgd(0.5)} | options,
        )

    with pytest.raises(FloatingPointError, match="loss is nan in epoch 1"):
        run(lambda beta, X: jnp.log(X @ beta - 1))
    for ask, message in [
        (lambda: run(lambda beta, X: X * beta), "one value for each"),
        (lambda: run(start=[0, 0, 0]), "no floating-point arrays"),
        (lambda: run(validation=np.arange(len(y)) % 2 == 0), "whole strata"),
        (lambda: run(patience=3), "patience needs validation"),
        (lambda: run(epochs=1).bse, "standard errors from the maximum"),
        (lambda: run(lambda b, X: X[:, 0] * (b[0] + b[1]) + b[2]).bse, "not identified"),
    ]:
        with pytest.raises(ValueError, match=message):
            ask()


@pytest.mark.parametrize("double", [False, True])
def test_separation_has_no_standard_errors(double):
    separating = np.c_[X[:, 0], y * (strata < 9)]
    with jax.enable_x64(double):
        fit = fit_predictor(separating, y, strata, predictor=linear, start=np.zeros(2))
        with pytest.raises(ValueError, match="as under separation"):
            fit.cov_params()


LINKS = {
    "linear": (lambda Z: 2 * Z[:, 0] - Z[:, 1], [[2], [-1]]),
    "square": (lambda Z: (Z[:, 0] + Z[:, 1]) ** 2, [[1], [1]]),
    "bowl": (lambda Z: Z[:, 0] ** 2 + Z[:, 1] ** 2, [[1, 0], [0, 1]]),
    "wave": (lambda Z: 2 * np.sin(2 * Z[:, 0]), [[1], [0]]),
}


def linked(name, seed):
    rng, (link, span) = np.random.default_rng(seed), LINKS[name]
    Z = rng.standard_normal((15_000, 10))
    cases = draw(rng, link(Z), np.full(5_000, 3), np.ones(5_000, int))
    return Z, cases, np.arange(15_000) // 3, np.pad(span, [(0, 8), (0, 0)])


@pytest.mark.parametrize("name", LINKS)
def test_the_subspace_is_recovered(name):
    for seed in range(2):
        *data, span = linked(name, seed)
        basis = jclogit.reduce_dimension(*data, dim=span.shape[1]).basis
        assert_allclose(basis.T @ basis, np.eye(span.shape[1]), atol=1e-12)
        assert np.degrees(subspace_angles(basis, span)).max() < 10


def test_the_dimension_is_chosen_on_correlated_and_scaled_covariates():
    Z, cases, labels, span = linked("bowl", 0)
    mixing = (np.eye(10) + 0.6) * np.logspace(-3, 3, 10)
    found = jclogit.reduce_dimension(Z @ mixing + 50, cases, labels, dim=[1, 2, 3])
    assert found.dim == 2 and list(found.held_out.index) == [1, 2, 3]
    assert np.degrees(subspace_angles(mixing @ found.basis, span)).max() < 10
    assert_allclose(found.transform(Z) @ found.basis.T, Z @ found.projector, atol=1e-12)


def test_columns_in_very_different_units():
    units = np.array([1e5, 1, 1e-3])
    fit = fit_predictor(X * units, y, strata, predictor=linear, start=np.zeros(3))
    assert_allclose(fit.params * units, Enumerated(X, y, strata).fit()[0], atol=2e-3)
    with pytest.warns(jclogit.ConvergenceWarning):
        fit_predictor(X * units, y, strata, predictor=linear, start=np.zeros(3), epochs=1)


def test_frames_with_missing_values():
    data = infert()
    frame = data[["spontaneous", "induced"]].astype("Int64").drop(200).reindex(data.index)
    with pytest.warns(jclogit.MissingDataWarning):
        fit = fit_predictor(frame, data.case, data.stratum, predictor=linear, start=np.zeros(2))
    assert np.flatnonzero(np.isnan(fit.predict())).tolist() == [200]
    assert_allclose(fit.predict(frame.iloc[:, ::-1]), fit.predict())


def test_a_matching_variable_gets_no_weight():
    Z, cases, labels, _ = linked("linear", 0)
    with pytest.warns(jclogit.AliasingWarning, match="x10"):
        found = jclogit.reduce_dimension(np.c_[Z, np.sin(labels)], cases, labels, dim=1, starts=1)
    assert found.basis[-1, 0] == 0
