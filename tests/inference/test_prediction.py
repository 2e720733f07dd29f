import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import jclogit
from tests.oracles import Enumerated, R, infert, reference, study

data = reference("m_to_n")
FORMULA = "y ~ x + group + ns(age, df=3) + offset(log(w)) + strata(set)"


@pytest.mark.parametrize("one_case", [True, False])
def test_fitted_and_new_rows_against_enumeration(one_case):
    X, y, strata = study(one_case=one_case)
    y[strata == 4] = 0
    result = jclogit.fit(X, y, strata, offset=X[:, 0] ** 2)
    order = np.random.default_rng(0).permutation(len(y))
    new = study(1, strata=200, one_case=one_case)
    for rows, given in (((X, y, strata), False), (tuple(part[order] for part in new), True)):
        offset = rows[0][:, 0] ** 2

        def predict(which, *parts, rows=rows, given=given, offset=offset, **options):
            arguments = {
                name: value
                for name, value in zip(("X", "y", "strata"), rows)
                if name in ("X", *parts)
            }
            return result.predict(
                which=which, **(arguments | {"offset": offset} if given else {}), **options
            )

        eta = rows[0] @ result.params + offset
        oracle = Enumerated(*rows, offset)
        error = np.sqrt(np.sum(rows[0] @ result.cov_params() * rows[0], axis=1))
        assert_allclose(predict("linear", se=True), np.c_[eta, error])
        assert_allclose(
            predict("odds", se=True), np.exp(eta)[:, None] * np.c_[np.ones(len(eta)), error]
        )
        assert_allclose(predict("probability", "y", "strata"), oracle.probabilities(result.params))
        assert_allclose(
            predict("choice", "strata"), np.exp(eta) / np.bincount(rows[2], np.exp(eta))[rows[2]]
        )
        assert_allclose(result.log_likelihood(*rows, offset=offset), oracle.at(result.params)[0])


def test_expected_cases_against_r():
    result = jclogit.clogit("y ~ x + z + strata(set)", reference("one_to_m"))
    assert_allclose(result.predict(which="probability"), R["one_case"]["expected"], rtol=1e-7)


def test_new_data_get_the_stored_coding():
    result = jclogit.clogit(FORMULA, data)
    some = data[(data.group == "c") & (data.age > 50)].drop(columns=["y", "set"])
    assert_allclose(result.predict(some), result.predict()[some.index])
    assert_allclose(result.predict(pl.from_pandas(some)), result.predict()[some.index])
    assert result.predict(some).index.equals(some.index)
    assert_allclose(result.predict(data, which="probability"), result.predict(which="probability"))
    assert list(result.predict(some[:2].assign(group=[None, "a"])).isna()) == [True, False]
    beyond = result.predict(some.iloc[[0, 0, 0]].assign(age=[80, 90, 100])).to_numpy()
    assert_allclose(np.diff(beyond, 2), 0, atol=1e-12)


def test_frames_are_matched_by_column_name():
    result = jclogit.fit(data[["x", "z"]], data.y, data.set)
    assert_allclose(result.predict(data[["z", "age", "x"]]), result.predict())


def test_mistakes():
    result = jclogit.clogit(FORMULA, data)
    arrays = jclogit.fit(data.x, data.y, data.set, offset=data.z)
    for ask, message in [
        (lambda: result.predict(data.assign(group="d")), "unseen level d"),
        (lambda: result.predict(data.drop(columns="age")), "no column 'age'"),
        (lambda: result.predict(data.assign(x="high")), "x was numeric"),
        (lambda: result.predict(data.assign(group=1)), "unseen level 1"),
        (lambda: result.predict(which="risk"), "which must be"),
        (lambda: result.predict(which="probability", se=True), "se=True applies"),
        (lambda: arrays.predict(data.x), "has an offset"),
        (lambda: arrays.predict(np.ones((4, 2)), offset=0), "2 columns"),
        (lambda: arrays.predict(data.x, which="probability", offset=0), "needs y and strata"),
        (
            lambda: jclogit.clogit("y ~ I(x / x.std()) + strata(set)", data).predict(data),
            "whole column",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            ask()


@pytest.mark.parametrize(("fitted", "new"), [(bool, int), (int, bool), (bool, float)])
@pytest.mark.parametrize("term", ["z", "C(z)", "z:x"])
def test_booleans_and_zeros_and_ones_are_the_same(term, fitted, new):
    result = jclogit.clogit(f"y ~ {term} + strata(set)", data.astype({"z": fitted}))
    assert_allclose(result.predict(data.astype({"z": new})), result.predict(), atol=1e-12)


@pytest.mark.parametrize(
    "term", ["I(w > w.mean())", "I(z / z.max())", "pd.cut(age, 3)", "x + offset(scale(w))"]
)
def test_terms_that_depend_on_other_rows_are_refused_for_new_ones(term):
    result = jclogit.clogit(f"y ~ {term} + strata(set)", data)
    with pytest.raises(ValueError, match="whole column"):
        result.predict(data[:9])


def test_choices_are_unknown_when_an_alternative_is():
    gappy = data.assign(x=data.x.drop(0))
    with pytest.warns(jclogit.MissingDataWarning):
        result = jclogit.clogit(FORMULA, gappy)
    for rows in (None, gappy):
        with pytest.warns(jclogit.MissingDataWarning, match="NaN in 1 stratum"):
            assert result.predict(rows, which="choice").isna().equals(data.set == data.set[0])
    offered = result.predict(gappy.dropna(), which="choice")
    assert_allclose(offered.groupby(data.set).sum(), 1)


@pytest.mark.parametrize("origin", [20_000, 1.7e9])
def test_only_decided_rows_are_infinite_when_columns_are_whitened(origin):
    rng, rows = np.random.default_rng(1), np.arange(2_000)
    frame = pd.DataFrame({"y": rows % 4 == 0, "s": rows // 4, "g": rng.choice(list("abc"), 2_000)})
    frame["x"] = origin + rng.integers(-7, 8, 2_000) * (86_400 if origin > 1e6 else 1)
    frame.loc[[1, 5, 9, 13, 17], "g"] = "rare"
    with pytest.warns(jclogit.SeparationWarning):
        predicted = jclogit.clogit("y ~ g * x + strata(s)", frame).predict()
    rest = jclogit.clogit("y ~ g * x + strata(s)", frame[frame.g != "rare"]).predict()
    assert_allclose(predicted, rest.reindex(rows, fill_value=-np.inf), rtol=1e-6)


def test_strata_that_vary_in_an_aliased_direction_have_no_probabilities():
    data = infert()
    with pytest.warns(jclogit.AliasingWarning):
        result = jclogit.clogit("case ~ induced + age + strata(stratum)", data)
    expected = jclogit.clogit("case ~ induced + strata(stratum)", data)
    changed = data.stratum == 1
    new = data.assign(age=data.age + changed * data.case)
    for which in ("choice", "probability"):
        with pytest.warns(jclogit.AliasingWarning, match="NaN in 1 stratum"):
            predicted = result.predict(new, which=which)
        assert_allclose(predicted, expected.predict(which=which).mask(changed))
    for score in ("log_likelihood", "concordance"):
        with pytest.raises(ValueError, match="Drop the strata in which predict"):
            getattr(result, score)(new)
        kept = new[predicted.notna()]
        assert getattr(result, score)(kept) == pytest.approx(getattr(expected, score)(kept))


def test_choice_where_only_the_outcome_is_missing_has_a_remedy():
    data = infert()
    data["case"] = data.case.mask(data.index == data.index[data.case == 0][0])
    with pytest.warns(jclogit.MissingDataWarning):
        result = jclogit.clogit("case ~ induced + strata(stratum)", data)
    with pytest.warns(jclogit.MissingDataWarning, match="pass the data to predict"):
        result.predict(which="choice")
    odds = np.exp(result.params["induced"] * data.induced)
    expected = odds / odds.groupby(data.stratum).transform("sum")
    assert_allclose(result.predict(data, which="choice"), expected)


def test_errors_of_choices_are_nan_when_every_row_is_incomplete():
    result = jclogit.clogit("case ~ induced + strata(stratum)", infert())
    new = infert().head(3).assign(induced=np.nan)
    assert result.predict(new, which="choice", se=True).isna().all(axis=None)
