"""Oversized formulas are refused before anything is built."""

import time
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import jclogit
from jclogit.formula import syntax
from tests.oracles import same

DATA = pd.DataFrame(np.random.default_rng(0).normal(size=(2_000, 25))).add_prefix("v")
DATA = DATA.assign(y=[1, 0, 0, 0] * 500, set=np.arange(2_000) // 4, t=np.arange(2_000))
NAMES = list(DATA.columns[:25])


def fit_terms(terms):
    return jclogit.clogit(f"y ~ {terms} + strata(set)", DATA)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("*".join(NAMES), "more than 10 variables"),
        (":".join(f"I({name} > 0)" for name in NAMES), "more than 10 variables"),
        (f"({'+'.join(NAMES)})**9", "limit is 1,000,000"),
        ("(.)**9", "limit is 1,000,000"),
        ("(v0 + v1)**99999999999", "limit is 1,000,000"),
        (f"I({'+'.join(['v0'] * 2_000)})", "limit of 200 chained"),
        (f"I({'+'.join(['v0'] * 300)})", "limit of 200 chained"),
        (f"{'abs(' * 150}v0{')' * 150}", "limit of 200 chained"),
        ("bs(v0, df=100000)", "df is 100,000, and the limit is 1,000"),
        ("ns(v0, 100000)", "limit is 1,000"),
        ("cr(v0, df=100000)", "limit is 1,000"),
        ("bs(v0, knots=np.linspace(0, 1, 5000))", "number of knots is 5,000"),
        ("poly(v0, 3000)", "degree is 3,000, and the limit is 20"),
        ("poly(t % 3, 3)", "less than the 3 distinct values"),
        ("crossbasis(v0, t, 999, df=100)", "100,000 columns"),
        ("hashed(t, 10**10)", "limit is 1,000,000"),
        ("cut(v0, 10**10)", "limit is 1,000,000"),
        ("C(t, contr.sum, levels=range(50000))", "limit of 10,000 columns"),
    ],
    ids=lambda value: value[:24],
)
def test_oversized_formulas_are_refused_promptly(terms, message):
    fit_terms("bs(v0, df=4)")  # The imports are not what is measured.
    tracemalloc.start()
    start = time.thread_time()
    try:
        with pytest.raises(ValueError, match=message):
            fit_terms(terms)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    assert time.thread_time() - start < 1


def test_terms_are_counted_before_expansion():
    formula = f"y ~ ({'+'.join(NAMES)})**4 + strata(set)"
    with pytest.raises(ValueError, match=r"15,275 terms.*10,000 columns"):
        syntax.parse(formula, (), max_terms=10_000)


def test_sums_at_the_depth_limit_and_bracketed_sums_are_accepted():
    longest = "+".join(["v0"] * 200)
    result = fit_terms(f"I({longest})")
    same(result, fit_terms("I(200 * v0)"))
    np.testing.assert_allclose(result.predict(DATA), result.predict())
    bracketed = "+".join([f"({'+'.join(['v0'] * 30)})"] * 10)
    same(fit_terms(f"I({bracketed})"), fit_terms("I(300 * v0)"))
