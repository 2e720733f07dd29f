"""A result from `without_data()` holds nothing about a row, stratum or group, and still answers."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jclogit
from tests.oracles import draw


def simulate_patients(set_count, seed=0):
    rng = np.random.default_rng(seed)
    row_count = 4 * set_count
    sets = np.arange(row_count) // 4
    data = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["x", "z"])
    data["set"] = [f"SECRET set {k}" for k in sets]
    data["id"] = [f"SECRET group {k}" for k in sets // 10]
    data["name"] = [f"SECRET name {k}" for k in range(row_count)]
    data["g"] = rng.choice(list("abc"), row_count)
    data["weight"] = rng.integers(1, 4, set_count)[sets]
    data["wave"] = np.arange(row_count) % 40
    data["y"] = draw(rng, 0.5 * data.x.to_numpy(), np.full(set_count, 4), np.ones(set_count, int))
    return data.set_index(data.name.rename("row"))


def fit_patients(terms, data, **options):
    context = {
        "data": data,
        "z_by_name": dict(zip(data.name, data.z)),
        "M": data[["x", "z"]].to_numpy(),
    }
    return jclogit.clogit(f"y ~ {terms} + strata(set)", data, context=context, **options)


@pytest.mark.parametrize(
    ("terms", "options"),
    [
        ("ns(x, knots=data.x.quantile([0.3, 0.6]).tolist())", {}),
        ("I(x - data.x.mean()) + I(z > data['z'].median())", {}),
        ("x + I(name.str.endswith('1'))", {}),
        ("x + I(name.map(z_by_name))", {}),
        ("M", {}),
        ("x + hashed(name, levels=4, spans_intercept=True)", {}),
        ("x + I(z * id.str.endswith('1'))", {}),
        ("x + lag(z, 0, wave, by=id)", {}),
        ("x + z", {"cov_type": "robust"}),
        ("x + g", {"cluster": "id", "sampling_weights": "weight"}),
        ("x + z", {"firth": True}),
        ("s(x) + (0 + z | id)", {}),
    ],
    ids=str,
)
def test_size_does_not_grow_and_no_label_remains(terms, options):
    payloads = []
    for set_count in (100, 400):
        result = fit_patients(terms, simulate_patients(set_count), **options)
        kept = result.without_data()
        payloads.append(pickle.dumps(kept))
        assert str(pickle.loads(payloads[-1]).summary()) == str(result.summary())
    assert not any(b"SECRET" in payload for payload in payloads)
    assert len(payloads[1]) < len(payloads[0]) + 100


def test_predictions_use_constants_as_they_were_in_the_fit():
    data = simulate_patients(100)
    terms = "ns(x, knots=data.x.quantile([0.3, 0.6]).tolist()) + I((z - data.z.mean())**2)"
    result = fit_patients(terms, data)
    new_rows = data.head(8).copy()
    expected = result.predict().head(8)
    data["z"] += 5
    for model in (result, pickle.loads(pickle.dumps(result.without_data()))):
        assert_allclose(model.predict(new_rows), expected)


def test_a_removed_lookup_is_refused_with_a_remedy():
    data = simulate_patients(100)
    result = fit_patients("x + I(name.map(z_by_name))", data)
    with pytest.raises(ValueError, match=r"needs z_by_name.*Make the term a column"):
        result.without_data().predict(data)
    with pytest.raises(ValueError, match=r"values of name could identify"):
        result.without_data().effect("name")
    assert_allclose(fit_patients("x + z", data).without_data().predict(data), result.predict())


@pytest.mark.parametrize(
    "options",
    [
        {"cluster": "id"},
        {"cluster": "id", "sampling_weights": "weight"},
        {"cov_type": "robust", "freq_weights": "weight"},
    ],
    ids=str,
)
def test_sandwich_degrees_of_freedom_of_any_contrast_are_kept(options):
    data = simulate_patients(100)
    result = fit_patients("x * g + z", data, **options)
    kept = pickle.loads(pickle.dumps(result.without_data()))
    contrasts = np.random.default_rng(0).normal(size=(3, 6))
    assert_allclose(kept.contrast(contrasts), result.contrast(contrasts))
    assert_allclose(kept.term_tests(), result.term_tests())
    assert_allclose(kept.predict(data, alpha=0.05), result.predict(data, alpha=0.05))
    assert kept.wald_test(contrasts).df_denom == pytest.approx(result.wald_test(contrasts).df_denom)


def test_a_wide_sandwich_keeps_its_tables_and_refuses_other_contrasts():
    data = simulate_patients(400).assign(level=lambda frame: (7 * frame.wave + frame.y) % 23)
    data["level"] = np.random.default_rng(1).permutation(data.level)
    result = fit_patients("x + z + C(level)", data, cluster="id")
    kept = result.without_data()
    assert str(kept.summary()) == str(result.summary())
    assert_allclose(kept.term_tests(), result.term_tests())
    assert_allclose(kept.effect("level"), result.effect("level"))
    with pytest.raises(ValueError, match=r"over 20 coefficients.*cov_type='CR1'"):
        kept.contrast("x - z")
    simple = fit_patients("x + z + C(level)", data, cluster="id", cov_type="CR1")
    assert_allclose(simple.without_data().contrast("x - z"), simple.contrast("x - z"))


def test_effects_through_lags_need_no_series_labels():
    result = fit_patients("x + lag(z, 0, wave, by=id)", simulate_patients(100))
    assert_allclose(result.without_data().effect("z"), result.effect("z"))


def test_the_order_of_levels_is_kept_or_predictions_are_refused():
    data = simulate_patients(100)
    grades = pd.Categorical.from_codes(data.wave % 6, list("fedcba"), ordered=True)
    data["grade"] = grades
    result = fit_patients("x + I(grade > 'd')", data)
    as_text = data.assign(grade=data.grade.astype(str))
    assert_allclose(result.without_data().predict(as_text), result.predict())
    data["name"] = pd.Categorical(data.name, data.name.to_numpy(), ordered=True)
    kept = fit_patients("x + I(name > 'SECRET name 9') : z", data).without_data()
    with pytest.raises(ValueError, match="needs name"):
        kept.predict(data)
