"""Matrices, keywords and quoted names in a formula's calls."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jclogit
from tests.oracles import same, study

pytestmark = pytest.mark.filterwarnings("ignore::jclogit.MissingDataWarning")
X, y, strata = study(strata=90)
HOLED = X.copy()
HOLED[::7, 1] = np.nan
DATA = {"y": y, "set": strata, "x": X[:, 0], "class": X[:, 1] > 0, "in": X[:, 2], "M": HOLED}


def fit_terms(terms, data=DATA, **options):
    return jclogit.clogit(f"y ~ {terms} + strata(set)", data, **options)


SCALED = (HOLED - np.nanmean(HOLED, 0)) / np.nanstd(HOLED, 0, ddof=1)


@pytest.mark.parametrize(
    ("term", "columns"),
    [
        ("scale(M)", SCALED),
        ("I(scale(M)[:, 0])", SCALED[:, 0]),
        ("scale(M, scale=[1, 2, 4])", HOLED / [1, 2, 4]),
        ("ifelse(M > 0, M, 0)", np.maximum(HOLED, 0)),
        ("ifelse(is.na(M), 0, M)", np.nan_to_num(HOLED)),
        ("ifelse(x > 0, M, -1)", np.where(X[:, :1] > 0, HOLED, -1)),
        ("scale(data=x)", SCALED[:, 0]),
        ("C(`class`) + I(2 * `in`)", np.column_stack([X[:, 1] > 0, 2 * X[:, 2]])),
        ("`class` + log(`in` + 9, `base`=2)", np.column_stack([X[:, 1] > 0, np.log2(X[:, 2] + 9)])),
    ],
)
def test_a_call_equals_its_precomputed_columns(term, columns):
    result = fit_terms(term)
    expected = jclogit.fit(columns, y, strata)
    same(result, expected)
    assert result.tally == expected.tally
    assert_allclose(result.predict(DATA), result.predict())


def test_quoted_keywords_work_in_every_role():
    data = DATA | {"for": strata, "if": y, "lambda": X[:, 0]}
    result = jclogit.clogit("`if` ~ I(`lambda`) + offset(2 * `in`) + strata(`for`)", data)
    assert result.names == ["I(`lambda`)"]
    same(result, jclogit.fit(X[:, 0], y, strata, offset=2 * X[:, 2]))


@pytest.mark.parametrize("function", ["bs", "ns", "cr"])
def test_a_spline_takes_its_column_by_keyword(function):
    result = fit_terms(f"{function}(x=x, df=4)")
    assert_allclose(result.predict(DATA), fit_terms(f"{function}(x, df=4)").predict())


@pytest.mark.parametrize("container", [sparse.csr_array, sparse.coo_matrix])
def test_a_sparse_matrix_is_a_term(container):
    expected = jclogit.fit(X, y, strata)
    same(fit_terms("S", DATA | {"S": container(X)}), expected)
    same(fit_terms("S", context={"S": container(X)}), expected)


def test_a_contrast_takes_exponents():
    result = fit_terms("x")
    contrast = result.contrast(["1e-2*x", "2.5E+1 * x", "x * -1e1"])
    assert_allclose(contrast.estimate, result.params["x"] * np.array([0.01, 25, -10]))


def test_a_power_of_the_dot_gives_every_pair():
    data = {"y": y, "set": strata, "a": X[:, 0], "b": X[:, 1]}
    same(fit_terms("(.)**2", data), fit_terms("a * b", data))
