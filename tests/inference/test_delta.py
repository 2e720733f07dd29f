"""Functions of the coefficients, against gradients worked by hand or by differences."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.special import expit, logit

import jclogit
from tests.oracles import infert

data = infert().assign(a=lambda d: 1 * (d.induced > 0), b=lambda d: 1 * (d.spontaneous > 0))


def fit(terms, frame=data, **options):
    return jclogit.clogit(f"case ~ {terms} + strata(stratum)", frame, **options)


def delta(result, function):
    beta, V = np.asarray(result.params), np.asarray(result.cov_params())
    steps = 1e-6 * np.eye(len(beta))
    slopes = np.array([function(beta + h) - function(beta - h) for h in steps]) / 2e-6
    return np.column_stack([function(beta), np.sqrt(np.sum(slopes * (V @ slopes), axis=0))])


def test_nlcom_as_text_and_as_a_function():
    result = fit("a + C(spontaneous)", cov_type="robust")
    expected = delta(result, lambda x: np.array([-x[0] / x[2], np.exp(x[1]) ** 2]))
    one, two = "C(spontaneous)[T.1]", "C(spontaneous)[T.2]"
    for given in (
        [f"-a / {two}", f"exp({one})^2"],
        lambda b: jnp.stack([-b["a"] / b[two], jnp.exp(2 * b[one])]),
        lambda b: {"ratio": -b["a"] / b[two], "square": jnp.exp(2 * b[one])},
    ):
        assert_allclose(result.nlcom(given)[["estimate", "std_error"]], expected, rtol=1e-7)
    linear = result.nlcom(f"a - {one}")
    assert_allclose(linear, result.contrast(f"a - {one}")[linear.columns])
    with pytest.raises(ValueError, match="c is not one of them"):
        result.nlcom("a / c")
    with pytest.raises(TypeError, match=r"jax\.numpy"):
        result.nlcom(lambda b: np.exp(b["a"]))


def test_nlcom_is_nan_only_where_it_reads_an_aliased_coefficient():
    with pytest.warns(jclogit.AliasingWarning):
        table = fit("a + age").nlcom(["a**2", "a + age**2", "a / age"])
    assert_allclose(table.iloc[0], fit("a").nlcom("a**2").iloc[0])
    assert table.iloc[1:].isna().all(axis=None)


@pytest.mark.parametrize("options", [{}, {"cov_type": "robust"}])
def test_ratio_has_fiellers_interval(options):
    result = fit("a + spontaneous", **options)
    row = result.nlcom("spontaneous / a").iloc[0]
    critical = -stats.t.ppf(0.025, row.get("df", np.inf))
    Q = np.outer(result.params, result.params) - critical**2 * result.cov_params().to_numpy()
    expected = np.sort(np.roots([Q[0, 0], -2 * Q[0, 1], Q[1, 1]]))
    assert_allclose(row[["lower", "upper"]], expected, rtol=1e-7)
    assert row.iloc[2] == pytest.approx(result.tvalues.min(), rel=1e-5)
    unbounded = result.nlcom("spontaneous / a", row.pvalue / 2).iloc[0]
    assert (unbounded.lower, unbounded.upper) == (-np.inf, np.inf)
    symmetric = result.nlcom("spontaneous / a", method="delta").iloc[0]
    assert symmetric.upper == pytest.approx(row.estimate + critical * row.std_error)


def test_function_of_one_coefficient_has_its_transformed_interval():
    result = fit("induced")
    lower, upper = result.conf_int().iloc[0]
    assert lower < 0 < result.params.iloc[0]
    table = result.nlcom(["exp(50 * induced)", "induced^2", "log(induced)", "sqrt(induced)"])
    expected = [np.exp([50 * lower, 50 * upper]), [0, upper**2], [-np.inf, np.log(upper)]]
    assert_allclose(table[["lower", "upper"]].iloc[:3], expected, rtol=1e-7)
    assert_allclose(table[["lower", "upper"]].iloc[3], [0, np.sqrt(upper)], atol=1e-5)
    assert table.pvalue.iloc[1] == pytest.approx(result.pvalues.iloc[0], rel=1e-5)


def test_rows_against_a_reference():
    result, new = fit("induced * b + offset(b / 2)"), data.iloc[[0, 1, 100, 200]]

    def change(x, b):
        return np.array(
            x[0] * (new.induced - 1) + (x[1] + 0.5) * (new.b - b) + x[2] * (new.induced * new.b - b)
        )

    whole = result.predict(new, reference=data.iloc[[4]].assign(induced=1, b=0), se=True)
    assert_allclose(whole, delta(result, lambda x: change(x, 0)), atol=1e-7)
    partial = result.predict(new, reference={"induced": 1}, se=True)
    assert_allclose(partial, delta(result, lambda x: change(x, new.b)), atol=1e-7)
    X = sparse.csr_array(np.c_[data.induced, data.b])
    arrays = jclogit.fit(X, data.case, data.stratum)
    expected = delta(arrays, lambda x: (X.toarray() - [1, 0]) @ x)
    assert_allclose(arrays.predict(X, reference=[1, 0], se=True), expected, atol=1e-7)
    with pytest.raises(ValueError, match="Did you mean 'induced'"):
        result.predict(new, reference={"induce": 1})


def test_a_matching_variable_cannot_be_compared():
    with pytest.warns(jclogit.AliasingWarning):
        found = fit("a + age").predict(data, reference={"a": 0, "age": 26})
    assert found.notna().equals(data.age == 26)


def test_errors_of_choices_and_held_out_concordance():
    result = fit("induced + spontaneous", subset="stratum < 50")

    def chances(x):
        odds = np.exp(data[["induced", "spontaneous"]] @ x)
        return (odds / odds.groupby(data.stratum).transform("sum")).to_numpy()

    found, (p, error) = (
        result.predict(data, which="choice", se=True, alpha=0.05),
        delta(result, chances).T,
    )
    assert_allclose(
        found,
        np.c_[
            p, error, *(expit(logit(p) + z * error / p / (1 - p)) for z in (-1.959964, 1.959964))
        ],
        atol=1e-7,
    )
    fitted = result.predict(which="choice", se=True)
    assert_allclose(fitted[result.used], found.iloc[:, :2][data.stratum < 50], atol=1e-12)
    later = data.assign(p=p)[data.stratum >= 50]
    pairs = later[later.case == 1].merge(later[later.case == 0], on="stratum")
    assert result.concordance(later) == pytest.approx(
        np.mean(np.sign(pairs.p_x - pairs.p_y) + 1) / 2
    )


def test_held_out_concordance_follows_a_separating_column():
    with pytest.warns(jclogit.SeparationWarning):
        result = fit("a + rare", frame := data.assign(rare=data.case * (data.stratum < 9)))
    assert result.concordance(frame) == pytest.approx(result.concordance())
    assert result.concordance(frame[frame.stratum < 9].assign(rare=lambda d: 1 - d.rare)) == 0
