"""In every table of a fit, p is below alpha exactly when the interval excludes the null."""

import warnings
from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jclogit
from tests.oracles import study

ERRORS = [
    {},
    {"firth": True},
    {"cov_type": "robust"},
    {"cluster": "site"},
    {"cluster": "site", "cov_type": "CR1"},
    {"cluster": "person", "crossed_clusters": True},
    {"sampling_weights": "w"},
    {"overdispersion": True},
]
CASES = [
    (errors, counts, trouble)
    for errors, counts, trouble in product(ERRORS, [False, True], ["", "+ sure", "+ I(x + z)"])
    if counts or "overdispersion" not in errors
]


@pytest.mark.parametrize("seed", range(len(CASES)))
def test_tests_and_intervals_agree(seed):
    (errors, counts, trouble), rng = CASES[seed], np.random.default_rng(seed)
    X, y, strata = study(seed, strata=36, p=2, sizes=(3, 4), one_case=True, beta=[0.6, 0])
    data = pd.DataFrame({"x": X[:, 0], "z": X[:, 1], "set": strata, "site": strata % 9})
    data["y"] = y * rng.integers(1, 4, len(y)) + (rng.random(len(y)) < 0.3) if counts else y
    data["sure"], data["person"] = (data.y == 0) & (strata < 4), rng.integers(150, size=len(y))
    data["w"], data["n"] = rng.lognormal(size=36)[strata], rng.integers(1, 3, 36)[strata]
    options = errors | {"counts": counts} | ({"freq_weights": "n"} if rng.random() < 0.5 else {})
    with warnings.catch_warnings(action="ignore", category=jclogit.JclogitWarning):
        result = jclogit.clogit(f"y ~ x * z {trouble} + strata(set)", data, **options)
    by_likelihood = not errors.keys() - {"firth", "overdispersion"}
    for method in [None, *["wald" if "firth" in errors else "profile"] * by_likelihood]:
        tables = [
            lambda alpha, m=method: result.tidy(alpha, method=m),
            lambda alpha, m=method: result.contrast("x - 2 * z = 0.3", alpha, method=m),
            lambda alpha, m=method: result.effect(
                "x", 2, reference=1, at={"z": 0.5}, alpha=alpha, method=m
            ),
        ]
        for table in tables:
            pvalues = table(0.05).pvalue
            row = np.nanargmin(abs(np.log(pvalues.to_numpy() + 1e-300) - np.log(0.05)))
            for alpha in np.clip(
                [0.99 * pvalues.iloc[row], 1.01 * pvalues.iloc[row]], 1e-12, 0.999
            ):
                found = table(alpha)
                assert ((found.pvalue < alpha) == ((found.lower > 0) | (found.upper < 0))).all()
                assert found.pvalue.isna().equals(found.lower.isna())
    tidy = result.tidy()
    assert_allclose(tidy[["pvalue", "lower", "upper"]], np.c_[result.pvalues, result.conf_int()])
    assert_allclose(result.contrast("x:z").iloc[0], tidy.loc["x:z"], rtol=1e-6)
    assert_allclose(
        result.term_tests(method="wald", terms="x:z").pvalue,
        result.tidy(method="wald").pvalue["x:z"],
    )
    if by_likelihood:
        assert_allclose(
            result.term_tests(method="lr").pvalue["x:z"],
            result.tidy(method="profile").pvalue["x:z"],
            rtol=1e-5,
        )
    printed = {row[0]: row[-3] for row in result.summary().tables[0]}
    assert float(printed["x:z"]) == pytest.approx(tidy.pvalue["x:z"], rel=0.05, abs=1e-4)


@pytest.mark.parametrize(
    ("text", "plain"),
    [("x0 = -1", "x0 + 1"), ("x0 = -0.5*x1", "x0 + 0.5 * x1"), ("x0 - -1 * -x1", "x0 - x1")],
)
def test_negative_numbers_in_a_hypothesis(text, plain):
    result = jclogit.fit(*study())
    assert_allclose(result.contrast(text), result.contrast(plain))


def test_a_contrast_of_a_separated_coefficient_is_its_row():
    X, y, strata = study()
    with pytest.warns(jclogit.SeparationWarning):
        result = jclogit.fit(np.c_[y * (strata < 3), X], y, strata)
    row = result.tidy(method="profile", terms="x0")
    assert_allclose(result.contrast("x0", method="profile"), row)
    assert_allclose(result.contrast("-2 * x0", method="profile").upper, -2 * row.lower)


def test_a_joint_test_of_too_few_clusters_says_so():
    X, y, strata = study()
    result = jclogit.fit(X, y, strata, cluster=strata % 2)
    with pytest.warns(jclogit.DegenerateWarning, match="fewer at once"):
        assert np.isnan(result.wald_test().pvalue)
    assert result.wald_test("x0").pvalue > 0
