"""An expression equals the same column made beforehand, on the fitted rows and on new ones."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jclogit
from jclogit.cli import main
from tests.oracles import infert, same, study

pytestmark = pytest.mark.filterwarnings("ignore::jclogit.MissingDataWarning")
X, y, strata = study(strata=80, sizes=(4, 4))
rng = np.random.default_rng(0)
ORDER = ["low", "mid", "high"]
data = pd.DataFrame({"y": y, "s": strata, "x": X[:, 0], "g": rng.choice(["a ", "b"], len(y))})
data["grade"] = pd.Categorical(rng.choice(ORDER, len(y)), ORDER, ordered=True)
data["gappy"] = data.x.where(rng.random(len(y)) < 0.8)
data["word"] = data.g.where(rng.random(len(y)) < 0.8, "")
data["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(99, size=len(y)), "D")
is_a = data.g == "a "


def clogit(term, frame=data, **options):
    return jclogit.clogit(f"y ~ {term} + strata(s)", frame, **options)


def clip(x):
    x[x > 0] = 0
    return x


CONTEXT = {"clip": clip, "other": data, "scale": np.cbrt, "wanted": data.g[is_a].unique()}


@pytest.mark.parametrize(
    ("term", "column"),
    [
        ("I(clip(x) + 2 * x)", data.x.clip(upper=0) + 2 * data.x),
        ("I(g == 'a ')", is_a),
        ("I(g.isin(wanted))", is_a),
        ("I(g.map({'a ': 1, 'b': 0}))", is_a),
        ("C(g, levels=['b', 'a '])", is_a),
        ("relevel(g, ref=' b')", is_a),
        ("I(np.where(g == 'a', 'B', 'A'))", is_a),
        ("I(word.fillna('blank') == 'blank')", data.word == ""),
        ("I(word.str.startswith('a', na=False))", data.word == "a "),
        ("I(other.x)", data.x),
        ("I(other['gappy'] > 0)", (data.x > 0).where(data.gappy.notna()).astype(float)),
        ("I(gappy.add(x, fill_value=0))", data.gappy.fillna(0) + data.x),
        ("I(grade.map({'low': 0, 'mid': 1, 'high': 2}))", data.grade.cat.codes),
        ("scale(x)", np.cbrt(data.x)),
    ],
)
def test_terms(term, column):
    frame = data.copy()
    same(clogit(term, frame, context=CONTEXT), jclogit.fit(column, y, strata))
    pd.testing.assert_frame_equal(frame, data)


@pytest.mark.parametrize(
    ("term", "advice"),
    [
        ("I(word == '')", r"x.isna\(\)"),
        ("as.numeric(day)", r"\.dt\.days"),
        ("I(x > 0 and x < 1)", "For columns, write &"),
    ],
)
def test_refusals(term, advice):
    with pytest.raises(ValueError, match=advice):
        clogit(term)


@pytest.mark.parametrize("term", ["I(grade >= 'mid')", "round(x)", "np.select([x > 1], [2], x)"])
def test_new_rows_of_plain_text(term):
    result = clogit(term)
    assert_allclose(result.predict(data.astype({"grade": str})), result.predict())


def test_an_effect_keeps_the_order_of_the_levels():
    result = clogit("I(grade >= 'mid')")
    assert_allclose(result.effect("grade").estimate, np.repeat(result.params, 2))


def test_files_that_each_have_some_of_the_levels(tmp_path):
    def save(*parts):
        for k, rows in enumerate(parts):
            part = data[rows].assign(grade=lambda x: x.grade.cat.remove_unused_categories())
            part.to_parquet(tmp_path / f"{k}.parquet")
        return tmp_path

    first = (data.grade == "low") | ((data.grade == "mid") & is_a)
    same(clogit("grade", save(first, ~first)), clogit("grade"))
    with pytest.raises(ValueError, match="the same categories"):
        clogit("grade", save(data.grade == "low", data.grade != "low"))


def test_labels_that_are_tuples_or_bytes():
    padded = [f"{s}{pad}" for s, pad in zip(strata, rng.choice(["", " "], len(y)))]
    for labels in (
        pd.MultiIndex.from_arrays([padded, strata]),
        pd.Series(list(zip(padded, strata))),
        pd.Series(padded).str.encode("ascii"),
    ):
        same(jclogit.fit(X, y, labels), jclogit.fit(X, y, strata))


def test_a_missing_code_in_a_column_of_decimals(tmp_path):
    data.fillna({"gappy": -99}).to_csv(path := tmp_path / "data.csv")
    options = ["--missing=-99", "--no-cache", "--output", str(out := tmp_path / "out.csv")]
    assert main(["fit", str(path), "y ~ gappy + strata(s)", *options]) == 0
    assert_allclose(pd.read_csv(out).estimate, clogit("gappy").params)


def test_exact_inference_takes_a_subset():
    formula = "y ~ g + strata(s)"
    chosen = jclogit.exact.infer(formula, data, subset="x > -1")
    assert str(chosen) == str(jclogit.exact.infer(formula, data[data.x > -1]))


def test_difference_contrasts_are_not_taken_for_a_lag():
    ours, plain = (
        jclogit.clogit(f"case ~ C(induced{coding}) + strata(stratum)", infert()).params
        for coding in (", contr.diff", "")
    )
    assert_allclose(np.cumsum(ours), plain)
