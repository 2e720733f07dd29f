"""Additive interaction, against enumerated fits and a search of the confidence ellipsoid."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jclogit
from tests.oracles import Enumerated, draw

rng = np.random.default_rng(3)
data = pd.DataFrame({"set": np.arange(1200) // 4, "a": rng.integers(0, 2, 1200)})
data["b"] = rng.integers(0, 2, 1200)
eta = np.array(1.6 * data.a + 1.4 * data.b - 0.4 * data.a * data.b)
data["y"] = draw(rng, eta, np.full(300, 4), np.ones(300, int))
NUMBERS = ["estimate", "std_error", "z", "pvalue", "lower", "upper"]


def fit_model(terms, frame=data, **options):
    return jclogit.clogit(f"y ~ {terms} + strata(set)", frame, **options)


def compute_measures(beta):
    a, b, both = np.exp([beta[0], beta[1], beta.sum(0)])
    return np.array([both - a - b + 1, (both - a - b + 1) / both, (both - 1) / (a + b - 2)])


@pytest.fixture(scope="module")
def table():
    return fit_model("a * b").interaction("a", "b")


def test_measures_errors_and_limits(table):
    oracle = Enumerated(np.c_[data.a, data.b, data.a * data.b], data.y, data.set)
    beta = oracle.fit()[0]
    root = np.linalg.cholesky(np.linalg.inv(oracle.at(beta)[2]))
    steps = 1e-6 * root
    slopes = compute_measures(beta[:, None] + steps) - compute_measures(beta[:, None] - steps)
    errors = np.linalg.norm(slopes, axis=1) / 2e-6
    assert_allclose(table.estimate, compute_measures(beta), rtol=1e-6)
    assert_allclose(table.std_error, errors, rtol=1e-5)
    sphere = np.random.default_rng(0).normal(size=(3, 300_000))
    sphere *= 1.959964 / np.linalg.norm(sphere, axis=0)
    surface = compute_measures(beta[:, None] + root @ sphere)
    assert_allclose(table[["lower", "upper"]], np.c_[surface.min(1), surface.max(1)], rtol=1e-3)
    assert (table.reference == "a=0, b=0").all() and (table.exposed == "a=1, b=1").all()
    symmetric = fit_model("a * b").interaction("a", "b", method="delta")
    assert_allclose(symmetric.upper[:2], (table.estimate + 1.959964 * errors)[:2], rtol=1e-5)
    assert symmetric.lower["S"] * symmetric.upper["S"] == pytest.approx(table.estimate["S"] ** 2)


def test_one_pvalue_agrees_with_every_interval(table):
    assert_allclose(table.pvalue, table.pvalue["RERI"], rtol=1e-6)
    limits = fit_model("a * b").interaction("a", "b", alpha=table.pvalue["RERI"]).lower
    assert_allclose(limits, [0, 0, 1], atol=1e-6)


@pytest.mark.parametrize(("a", "b"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_lowest_risk_combination_is_the_reference(table, a, b):
    frame = data.assign(a=data.a ^ a, b=data.b ^ b)
    columns = frame[["a", "b"]].assign(**{"a:b": frame.a * frame.b})
    for result in (fit_model("a * b", frame), jclogit.fit(columns, frame.y, frame.set)):
        actual = result.interaction("a", "b")
        assert_allclose(actual[NUMBERS], table[NUMBERS], rtol=1e-5)
        assert actual.reference["S"] == f"a={a}, b={b}"


def test_factors_in_any_coding(table):
    frame = data.assign(b=data.b.map({0: "none", 1: "any"}), a=data.a > 0)
    for options in ({}, {"reference": {"b": "none"}}, {"values": {"b": "any"}}):
        actual = fit_model("a / b", frame).interaction("a", "b", **options)
        assert_allclose(actual[NUMBERS], table[NUMBERS], rtol=1e-5)
        assert actual.exposed["S"] == "a=True, b=any"
    with pytest.raises(ValueError, match="which value of c"):
        fit_model("C(c) * b", data.assign(c=data.index % 3)).interaction("c", "b")
    with pytest.raises(ValueError, match="at cannot set"):
        fit_model("a * b").interaction("a", "b", at={"a": 1})


@pytest.mark.parametrize("options", [{"reference": {"a": 1, "b": 1}}, {"values": {"a": 0, "b": 0}}])
def test_explicit_direction_is_kept(options):
    result = fit_model("a * b")
    with pytest.warns(jclogit.JclogitWarning, match="S is NaN.*a=1, b=1"):
        actual = result.interaction("a", "b", **options)
    beta = fit_model("a * b", data.assign(a=1 - data.a, b=1 - data.b)).params.to_numpy()
    assert_allclose(actual.estimate, [*compute_measures(beta)[:2], np.nan], rtol=1e-6)
    assert actual.reference["S"] == "a=1, b=1"


def test_only_the_unnamed_exposure_is_recoded(table):
    result = fit_model("a * b", data.assign(a=1 - data.a, b=1 - data.b))
    actual = result.interaction("a", "b", reference={"a": 1})
    assert_allclose(actual[NUMBERS], table[NUMBERS], rtol=1e-5)


def test_matching_variable_has_no_additive_interaction():
    result = fit_model("a + a:male", data.assign(male=data.set % 2))
    for names in (("a", "male"), ("male", "a")):
        with pytest.warns(jclogit.AliasingWarning, match="matching variable"):
            assert result.interaction(*names)[NUMBERS].isna().all(axis=None)


def test_separation_is_nan_and_firth_is_finite():
    frame = data.assign(b=data.b * np.maximum(1 - data.a, data.y))
    with pytest.warns(jclogit.SeparationWarning):
        assert fit_model("a * b", frame).interaction("a", "b").estimate.isna().all()
    assert np.isfinite(fit_model("a * b", frame, firth=True).interaction("a", "b").estimate).all()
