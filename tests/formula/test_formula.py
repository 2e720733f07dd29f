import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import jclogit
from tests.oracles import reference, same

data = reference("one_to_m")
DUMMIES = pd.get_dummies(data.group).to_numpy(float)


def by_arrays(*columns, rows=slice(None), **options):
    X = np.column_stack(columns)
    return jclogit.fit(X[rows], data.y.to_numpy()[rows], data.set.to_numpy()[rows], **options)


@pytest.mark.parametrize(
    ("right", "columns"),
    [
        ("group - 1", [DUMMIES[:, 1:]]),
        ("0 + as.factor(group)", [DUMMIES[:, 1:]]),
        ("relevel(factor(group), ref='c')", [DUMMIES[:, :2]]),
        ("factor(group, levels=['c', 'a', 'b'])", [DUMMIES[:, :2]]),
        ("x:group", [DUMMIES * data.x.to_numpy()[:, None]]),
        ("I(x**2) + sqrt(age) + I(w > 4)", [data.x**2, data.age**0.5, data.w > 4]),
        ("np.where(group == 'a', 'yes', 'no')", [DUMMIES[:, 0]]),
        ("I((x > 0) + (w > 4))", [1 * (data.x > 0) + (data.w > 4)]),
        (
            "I((w * 10**7)**3) + I((w > 4) & (x > 0))",
            [(1e7 * data.w) ** 3, (data.w > 4) & (data.x > 0)],
        ),
        ("I(z | (w > 7)) + I(~z * x)", [(data.z == 1) | (data.w > 7), (1 - data.z) * data.x]),
        ("I((w & 4) > 0)", [data.w.between(4, 7)]),
        ("cos(2 * pi * age / 50) + log(w, 2)", [np.cos(np.pi * data.age / 25), np.log2(data.w)]),
        (
            "pmin(x, z, 0.5) + ceiling(x)",
            [data[["x", "z"]].min(axis=1).clip(None, 0.5), -(-data.x // 1)],
        ),
        ("ifelse(x > mean(x, na.rm=TRUE), w, 0)", [data.w * (data.x > data.x.mean())]),
        ("cut(age, c(0, 40, Inf)) + exp10(x)", [data.age > 40, 10**data.x]),
        ("I(group.map({'a': 1, 'b': 2, 'c': 5}))", [DUMMIES @ [1, 2, 5]]),
        ("Q('x') + np.log(age)", [data.x, np.log(data.age)]),
    ],
)
def test_terms(right, columns):
    same(jclogit.clogit(f"y ~ {right} + strata(set)", data), by_arrays(*columns))


@pytest.mark.parametrize(
    "left", ["I(status == 'case')", "(status == 'case')", "{status == 'case'}"]
)
def test_an_outcome_by_comparison(left):
    frame = data.assign(status=np.where(data.y, "case", "control"))
    same(jclogit.clogit(f"{left} ~ x + strata(set)", frame), by_arrays(data.x))


def test_awkward_names_and_indexes():
    frame = data.rename(columns={"x": "dose (mg)", "age": "âge", "set": "set id", "y": "is case"})
    frame.index = np.arange(len(data))[::-1] // 2
    result = jclogit.clogit("`is case` ~ `dose (mg)` + log(âge) + strata(`set id`)", frame)
    same(result, by_arrays(data.x, np.log(data.age)))
    assert result.names == ["dose (mg)", "log(âge)"] and result.predict().index.equals(frame.index)


def test_a_dot_stands_for_the_columns_with_no_other_role():
    result = jclogit.clogit("y ~ . + strata(set)", data[["y", "x", "z", "set", "w"]], offset="w")
    same(result, by_arrays(data.x, data.z, offset=data.w.to_numpy()))


def test_offsets_add_up():
    result = jclogit.clogit(
        "y ~ x + offset(z) + offset(log(w)) + strata(set)", data, offset=data.age / 50
    )
    same(result, by_arrays(data.x, offset=(data.z + np.log(data.w) + data.age / 50).to_numpy()))


def test_the_null_model():
    result = jclogit.clogit("y ~ strata(set)", data)
    assert_allclose(result.llf, -np.log(data.set.value_counts()).sum())


@pytest.mark.parametrize(
    "dtype",
    ["string", "string[pyarrow]", object, pd.CategoricalDtype(["unused", "a", "b", "z", "c"])],
)
def test_kinds_of_factor(dtype):
    result = jclogit.clogit("y ~ group + strata(set)", data.astype({"group": dtype}))
    assert result.names == ["group[T.b]", "group[T.c]"]
    same(result, by_arrays(DUMMIES[:, 1:]))


def test_small_integers_do_not_overflow():
    frame = data.assign(a=(10 * data.w).astype(np.int8), b=10**10 * data.w)
    same(jclogit.clogit("y ~ I(a * a) + strata(set)", frame), by_arrays(100.0 * data.w**2))
    same(jclogit.clogit("y ~ I(b**2) + strata(set)", frame), by_arrays(1e20 * data.w**2))


def test_cr_does_not_span_the_constant():
    result = jclogit.clogit("y ~ cr(age, df=4) + strata(set)", data)
    centred = jclogit.clogit("y ~ cr(age, df=3, constraints='center') + strata(set)", data)
    assert result.df_model == len(result.names) == 3
    assert_allclose(result.llf, centred.llf)


def test_the_callers_functions_and_constants():
    import numpy

    knots = [35, 50]
    formula = "y ~ ns(age, knots=knots, Boundary.knots=(25, 65)) + numpy.tanh(x) + strata(set)"
    result = pickle.loads(pickle.dumps(jclogit.clogit(formula, data)))
    # The truncated-power form of the same natural spline.
    ends = [25, *knots, 65]
    d = [
        (np.maximum(data.age - k, 0) ** 3 - np.maximum(data.age - 65, 0) ** 3) / (65 - k)
        for k in ends[:3]
    ]
    assert_allclose(
        result.llf, by_arrays(data.age, d[0] - d[2], d[1] - d[2], numpy.tanh(data.x)).llf
    )
    assert_allclose(result.predict(data[:5]), result.predict()[:5])


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("column", ["y", "x", "z", "group", "age", "set", "w"])
def test_missing_values_equal_the_fit_to_the_complete_rows(library, column):
    spline = "ns(age, knots=[45], boundary_knots=[25, 65])"
    formula = f"I(y == 1) ~ x + C(z) + group + {spline} + offset(log(w)) + strata(set)"
    hole = np.arange(len(data)) % 40 == 0
    columns = {name: list(data[name]) for name in data} | {"unused": [None] * len(data)}
    columns[column] = [None if gone else value for value, gone in zip(data[column].tolist(), hole)]
    with pytest.warns(jclogit.MissingDataWarning, match=f"{hole.sum()} rows") as caught:
        result = jclogit.clogit(formula, library.DataFrame(columns))
    assert len(caught) == 1
    same(result, jclogit.clogit(formula, data[~hole]))
    assert list(result.predict().isna()) == list(hole)


def test_polars_nan_and_booleans_match_pandas():
    frame = data.assign(flag=data.z == 1, x=data.x.where(data.index != 3))
    with pytest.warns(jclogit.MissingDataWarning):
        first = jclogit.clogit("y ~ x * flag + strata(set)", frame)
        second = jclogit.clogit(
            "y ~ x * flag + strata(set)", pl.from_pandas(frame, nan_to_null=False)
        )
    same(first, second)
    assert first.names == second.names


@pytest.mark.parametrize(
    ("term", "kept"), [("log(x + 2)", data.x > -2), ("pd.cut(age, [25, 40, 70])", data.age > 25)]
)
def test_a_transform_that_gives_nan_leaves_the_row_out(term, kept):
    with pytest.warns(jclogit.MissingDataWarning):
        result = jclogit.clogit(f"y ~ {term} + strata(set)", data)
    same(result, jclogit.clogit(f"y ~ {term} + strata(set)", data[kept]))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x", "needs a strata"),
        ("~ x + strata(set)", "outcome on the left"),
        ("y ~ x | z + strata(set)", r"\| only in brackets"),
        ("y ~ aeg + strata(set)", "no column 'aeg'. Did you mean 'age'"),
        ("y ~ log(Age) + strata(set)", "Did you mean 'age'"),
        ("y ~ x + strata(sets)", "Did you mean 'set'"),
        ("y ~ x + strata()", "one or more columns"),
        ("y ~ x:strata(set) + strata(set)", "term of its own"),
        ("y ~ lag(x) + strata(set)", r"across strata.*lag\(x, 1, time, by=id\)"),
        ("y ~ x.shift(1) + strata(set)", "across strata"),
        ("y ~ I(w^2) + strata(set)", r"write \*\*"),
        ("y ~ x + x^2 + strata(set)", r"write I\(x\*\*2\)"),
        ("y ~ rcs(age, 4) + strata(set)", r"Write ns\("),
        ("y ~ log(w) + log(w)**2 + strata(set)", r"write I\(log\(w\)\*\*2\)"),
        ("y ~ z + (x)^3 + strata(set)", r"write I\(x\*\*3\)"),
        ("y ~ x * x + strata(set)", r"write I\(x\*\*2\)"),
        ("y ~ I(z | w > 2) + strata(set)", r"brackets: z \| \(w > 2\)"),
        ("I(w > 1 & z == 1) ~ x + strata(set)", r"brackets: \(w > 1\) & \(z == 1\)"),
        ("y ~ I(~z > 0) + strata(set)", r"brackets: ~\(z > 0\)"),
        ("y ~ x + strata(set:z)", r"write strata\(set, z\)"),
        ("y ~ x + strata(set + z)", r"write interaction\(set, z\)"),
        ("y ~ x + cluster(site) + cluster(w) + strata(set)", "one column of clusters"),
        ("y ~ x + cluster(site, w) + strata(set)", "one column of clusters"),
        ("y ~ I(w == '3') + strata(set)", "treats w as text"),
        ("y ~ log(z) + strata(set)", r"infinite value in column log\(z\)"),
        ("y ~ C(group, levels=['a', 'b']) + strata(set)", "unseen level c"),
        ("group ~ x + strata(set)", r"I\(group == VALUE"),
        ("y ~ x + + (z + strata(set)", "Cannot read the formula"),
        ("y ~ I(DUMMIES[:, 0] * stray) + strata(set)", "no column 'stray'"),
    ],
)
@pytest.mark.filterwarnings(
    "ignore::formulaic.errors.DataMismatchWarning", "ignore:Constructing a Cat"
)
def test_mistakes(formula, message):
    with pytest.raises(ValueError, match=message):
        jclogit.clogit(formula, data)


def test_a_stray_text_cell_is_named():
    frame = data.astype({"x": object})
    frame.loc[4, "x"] = "n/a"
    with pytest.raises(ValueError, match="Column x mixes numbers with text such as 'n/a'"):
        jclogit.clogit("y ~ x + strata(set)", frame)


@pytest.mark.parametrize("term", ["C(id)", "name", "C(a):C(b)"])
def test_an_identifier_as_a_factor_is_refused_before_it_is_expanded(term):
    row = np.arange(100_000)
    frame = pd.DataFrame(
        {"y": row % 2, "set": row // 2, "id": row, "name": np.char.add("p", row.astype(str))}
    )
    with pytest.raises(ValueError, match=r"limit is 10,000\. The factor .* has [\d,]+ levels"):
        jclogit.clogit(f"y ~ {term} + strata(set)", frame.assign(a=row % 300, b=row // 300))


def test_a_factor_with_one_level_is_reported_as_aliased():
    with pytest.warns(jclogit.AliasingWarning):
        result = jclogit.clogit("y ~ group + x + strata(set)", data.assign(group="a"))
    assert result.aliased == ["group"]
    assert_allclose(result.params["x"], by_arrays(data.x).params)


@pytest.mark.parametrize(
    ("term", "message"),
    [("day", "holds dates"), ("I(text)", "looks numeric"), ("log(a.b)", "`a.b` in backticks")],
)
def test_columns_that_would_be_misread(term, message):
    frame = data.assign(
        day=pd.to_datetime(data.w, unit="D").dt.date, text=data.w.astype(str).replace("3", "?")
    )
    with pytest.raises(ValueError, match=message):
        jclogit.clogit(f"y ~ {term} + strata(set)", frame.assign(**{"a.b": data.w}))


def test_a_saved_index_is_not_a_covariate(tmp_path):
    data[["y", "x", "set"]].sample(frac=1, random_state=0).to_parquet(tmp_path / "d.parquet")
    assert jclogit.clogit("y ~ . + strata(set)", tmp_path / "d.parquet").names == ["x"]


def test_integer_names_and_index_levels_are_columns():
    frame = data.set_index(["set", "age"])[["y", "x", "z"]].rename(columns={"x": 0, "z": 1})
    same(jclogit.clogit("y ~ . + strata(set)", frame), by_arrays(data.x, data.z))
    same(jclogit.clogit("y ~ `1` + age + strata(set)", frame), by_arrays(data.z, data.age))


def test_a_term_is_found_as_it_was_typed():
    result = jclogit.clogit('y ~ I(age**2) + I(group=="a") + ns(x,df=2) + strata(set)', data)
    assert_allclose(result.contrast("2*I(age**2)").estimate, 2 * result.params.iloc[0])
    assert_allclose(result.conf_int(terms=['I(group=="a")', "ns(x,df=2)"]), result.conf_int()[1:])
    assert result.wald_test('I(group=="a") = ns(x,df=2)[1]').df == 1


def test_an_integer_factor_with_missing_values_has_integer_levels():
    with pytest.warns(jclogit.MissingDataWarning):
        result = jclogit.clogit("y ~ C(z) + strata(set)", data.assign(z=data.z.drop(5)))
    assert result.names == ["C(z)[T.1]"]


def test_thresholds_on_float32_agree_with_pandas():
    frame = data.assign(v=(data.w / 10).astype(np.float32))
    for test in ("v <= 0.2", "3 * v > 0.9", "v.between(0.3, 0.6)"):
        same(
            jclogit.clogit(f"y ~ I({test}) + strata(set)", frame),
            by_arrays(eval(test, {"v": frame.v})),
        )


@pytest.mark.parametrize("place", ["dict", "cells", "polars", "levels", "context"])
def test_a_matrix_is_a_term(place):
    M, rest = data[["x", "age"]].to_numpy(), data[["y", "set"]]
    frame = {
        "dict": lambda: dict(rest.items()) | {"M": M},
        "cells": lambda: rest.assign(M=list(M)),
        "polars": lambda: pl.from_pandas(rest).with_columns(M=pl.Series(M)),
        "levels": lambda: pd.concat(
            {"y": rest.y.rename(""), "set": rest.set.rename(""), "M": pd.DataFrame(M)}, axis=1
        ),
        "context": lambda: rest,
    }[place]()
    result = jclogit.clogit(
        "y ~ M + strata(set)", frame, context={"M": M} if place == "context" else {}
    )
    same(result, by_arrays(M))
    assert result.names == ["M[0]", "M[1]"] and list(result.term_tests().df) == [2]
    if place == "context":
        with pytest.raises(ValueError, match="from outside the data"):
            result.predict(frame[::-1])
    else:
        assert_allclose(result.predict(frame), M @ result.params)
