"""What a formula spans, and on which rows its terms are computed."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import jclogit
from tests.oracles import ROOT, reference, same

R = json.loads((ROOT / "tests/reference/spaces.json").read_text())
data = reference("spaces").astype({"g": pd.CategoricalDtype(["low", "high"])})
pytestmark = pytest.mark.filterwarnings("ignore::jclogit.MissingDataWarning")


def clogit(right, frame=data, **options):
    return jclogit.clogit(f"y ~ {right} + strata(set)", frame, **options)


@pytest.mark.filterwarnings("ignore::jclogit.AliasingWarning")
def test_the_model_space_is_rs():
    """In a few, such as x:z + x:g, R's own rule fixes the first level's slope at zero."""
    differs = 0
    for case in R["family"]:
        result = clogit(case["right"])
        short = case["own"][0] < case["full"][0]
        expected = case["full" if short else "own"]
        assert_allclose([result.df_model, result.llf], expected, rtol=1e-9, err_msg=case["right"])
        differs += short
    assert len(R["family"]) > 120 and differs == 1


@pytest.mark.parametrize("subset", ["set > 60", data.set > 60, (data.set > 60).to_numpy()])
def test_the_subset_is_taken_after_the_terms_as_in_r(subset):
    result = clogit("ns(z, df=3) + scale(x) + gappy", subset=subset)
    assert_allclose(result.params, R["subset"], rtol=1e-6)
    assert result.tally.rows_missing == data.gappy[data.set > 60].isna().sum()
    assert "Not in subset     180 rows" in str(result.summary())
    assert result.predict().isna().equals((data.set <= 60) | data.gappy.isna())


def test_rows_outside_the_subset_may_hold_anything():
    odd = data.set <= 5
    frame = data.assign(
        y=data.y + 8 * odd, z=data.z.mask(odd, 0) + ~odd, text=data.text.mask(odd, "a")
    )
    same(clogit("log(z) + text", frame, subset="y < 2"), clogit("log(z) + text", frame[~odd]))
    with pytest.raises(ValueError, match="True or False for each"):
        clogit("x", subset=np.arange(900))


@pytest.mark.parametrize(
    "term",
    [
        "x - x.groupby(set).transform('mean')",
        "gappy.groupby(text).rank()",
        "x.sort_values() - x.median()",
        "gappy.fillna(0.5)",
        "gappy.isna() * 1.0",
        "gappy.where(b, 0)",
        "pd.Series(np.where(b, gappy, x))",
    ],
)
def test_an_expression_equals_its_precomputed_column(term):
    frame = data.assign(z=data.z.where(data.index % 7 > 0))
    made = frame.assign(v=eval(term, {"np": np, "pd": pd} | dict(frame.items())))
    same(clogit(f"I({term}) + z", frame), clogit("v + z", made))


def test_a_grouped_apply_is_aligned_with_its_rows():
    made = data.assign(v=data.groupby("text").x.rank())
    same(clogit("I(x.groupby(text).apply(lambda group: group.rank()))"), clogit("v", made))


@pytest.mark.parametrize(
    ("term", "known"),
    [
        ("gappy > 0.5", data.gappy.notna()),
        ("gappy.between(0.2, 0.5)", data.gappy.notna()),
        ("np.where(gappy > 0.5, 1, 0)", data.gappy.notna()),
        ("gappy > gappy.median()", data.gappy.notna()),
        ("b & (gappy > 0.5)", data.gappy.notna() | ~data.b),
        ("b | (gappy > 0.5)", data.gappy.notna() | data.b),
    ],
)
def test_a_test_of_a_missing_value_is_missing_as_in_r(term, known):
    made = data.assign(v=1.0 * eval(term, {"np": np} | dict(data.items())))
    same(clogit(f"I({term})"), clogit("v", made[known]))


def test_a_summary_that_is_nan_is_not_compared_with():
    with pytest.raises(ValueError, match=r"np.median\(gappy\) is NaN"):
        clogit("I(x > np.median(gappy))")


def soft(x, width=2):
    return np.where(x > 0, np.tanh(x / width), 0)


CONTEXT = {"soft": soft, "norm": norm, "centred": lambda x: x - np.mean(x), "v": data.z.tolist()}


@pytest.mark.parametrize(
    "term",
    [
        "soft(x, width=3)",
        "I(x.clip(-1, 1).abs() * text.isin(['p']))",
        "I(text.str.upper().str.startswith('P'))",
        "cut(z, [-1, 1, 99])",
        "I(x.map(norm.cdf))",
        "interaction(text, b)",
        "scale(log(z + 1))",
        "hashed(text, levels=2)",
    ],
)
@pytest.mark.filterwarnings("ignore::jclogit.AliasingWarning")
def test_row_wise_terms_are_evaluated_on_new_rows(term):
    result = clogit(term, context=CONTEXT)
    assert_allclose(result.predict(data[7:2:-1]), result.predict()[7:2:-1])


@pytest.mark.parametrize(
    "term",
    [
        "I(x - x.min())",
        "I(x.where(set != 17, x.median()))",
        "centred(x)",
        "I(x * v)",
        "I(x * len(x))",
        "I(x.groupby(set).rank())",
        "I(g.cat.codes)",
        "cut(x, 2)",
        "I(x / np.add.reduce(x))",
    ],
)
def test_terms_that_read_other_rows_are_refused_for_new_ones(term):
    result = clogit(f"{term} + z", context=CONTEXT)
    for ask in (lambda: result.predict(data), lambda: result.effect("g" if "cat" in term else "x")):
        with pytest.raises(ValueError, match=r"whole column|depends on set"):
            ask()
    assert_allclose(result.effect("z").estimate, result.params["z"])


def test_paths_and_screens_take_a_subset():
    formula, some = "y ~ x + text + strata(set)", data[data.set > 60]
    for ask in (
        lambda *a, **k: jclogit.penalized_path(*a, alphas=3, **k).params,
        lambda *a, **k: jclogit.screen(*a, **k).pvalues,
    ):
        assert_allclose(ask(formula, data, subset="set > 60"), ask(formula, some), atol=1e-6)
