"""Firth's penalized likelihood is not concave, and may have many coefficients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.stats import chi2

import jclogit
from jclogit.estimation.fitted import FittedData
from tests.oracles import large_study

CUTOFF = chi2.ppf(0.95, 1)


def strong_effects(seed):
    rng = np.random.default_rng(seed)
    count, size, p = rng.integers(10, 41), rng.integers(2, 4), rng.integers(2, 5)
    X = rng.normal(size=(count * size, p)).round(1)
    X[:, 0] = rng.random(len(X)) < 0.2
    if rng.random() < 0.5:
        X[:, 1] = np.exp(X[:, 1]).round(1)
    utility = X @ np.r_[2, rng.normal(size=p - 1) * 1.5] + rng.gumbel(size=len(X))
    utility = utility.reshape(-1, size)
    return X, (utility == utility.max(1, keepdims=True)).ravel(), np.arange(len(X)) // size


def highest(X, y, strata, starts, column=None, value=0.0):
    """The best of many climbs, for sets of one size with one case, with a coefficient held."""
    sets, free = X.reshape(strata[-1] + 1, -1, X.shape[1]), np.arange(X.shape[1]) != column

    def loss(rest):
        beta = np.full(len(free), value)
        beta[free] = rest
        normalizer = np.logaddexp.reduce(sets @ beta, axis=1, keepdims=True)
        chance = np.exp(sets @ beta - normalizer)
        centred = (sets - (chance[:, None] @ sets)).reshape(X.shape)
        information = centred.T * chance.ravel() @ centred + 1e-200 * np.eye(len(beta))
        leverage = chance.ravel() * np.sum(centred @ np.linalg.pinv(information) * centred, 1)
        total = y @ X @ beta - normalizer.sum() + np.linalg.slogdet(information)[1] / 2
        return -total, -((y + leverage / 2) @ centred)[free]

    with np.errstate(all="ignore"):
        climbs = (minimize(loss, x[free], jac=True, options={"maxiter": 150}) for x in starts)
        return -np.nanmin([climb.fun for climb in climbs])


@pytest.mark.parametrize("seed", [68, 121, 230, 295, 316, 425, 630, 681])
def test_the_highest_maximum_and_the_outermost_limits(seed):
    data, rng = strong_effects(seed), np.random.default_rng(0)
    result = jclogit.fit(*data, firth=True)
    starts = result.params * rng.lognormal(0.3, 0.7, (12, 1)) + rng.normal(
        0, 2, (12, len(result.names))
    )
    starts = [result.params, *starts]
    assert_allclose(highest(*data, starts), result.penalized_llf, atol=1e-6)
    for column, limits in enumerate(found := result.conf_int(terms=["x0", "x1"])):
        for limit in limits:
            further = limit + np.array([0, 0.3]) * (limit - result.params[column])
            at, beyond = (
                2 * (result.penalized_llf - highest(*data, starts, column, x)) for x in further
            )
            assert at > CUTOFF - 1e-4 and beyond > CUTOFF
    assert seed != 68 or 38.9 < found[0, 1] < 39.1


@pytest.mark.parametrize(("strata", "cases"), [(250, 1), (900, 1), (300, 2)])
def test_a_large_model_is_profiled_in_few_steps(monkeypatch, capsys, strata, cases):
    X, y, labels = large_study(strata=strata, p=4, sizes=(4, 4), cases=cases)
    level = np.random.default_rng(0).integers(36, size=len(y))
    level[(level == 1) & y] = 0
    data = np.c_[X, level[:, None] == np.arange(1, 36)], y, labels
    result, terms = jclogit.fit(*data, firth=True), ["x0", "x4", "x9"]
    monkeypatch.setattr(FittedData, "evaluations_in", lambda *_: 0)
    monkeypatch.delattr("jclogit.inference.profile._Walk")
    table = result.tidy(terms=terms, progress=True)
    assert list(table.index) == terms and "Limits" in capsys.readouterr().err
    for name, row in table.iterrows() if cases == 1 else ():
        values = row.lower, row.upper, 0.0
        found = [highest(*data, [result.params], int(name[1:]), x) for x in values]
        expected = [CUTOFF, CUTOFF, chi2.isf(row.pvalue, 1)]
        assert_allclose(2 * (result.penalized_llf - np.array(found)), expected, atol=3e-3)
    assert_allclose(table.pvalue, result.term_tests(terms=terms).pvalue, rtol=3e-3)


def test_effects_and_tests_follow_the_profile():
    frame = {"x": [1, 0] * 7 + [1, 1] * 5, "y": [1, 0] * 12, "pair": np.arange(24) // 2}
    result = jclogit.clogit("y ~ x + strata(pair)", frame, firth=True)
    fall = 7.5 * np.log(15) - 8 * np.log(16) + 8 * np.log(2)
    assert_allclose(result.pvalues, chi2.sf(2 * fall, 1))
    assert_allclose(result.effect("x"), result.tidy())
    assert_allclose(result.effect("x", -2)[["upper", "lower"]], -2 * result.conf_int())
    small = result.without_data()
    assert str(small.summary()) == str(result.summary()) and "0.083" not in str(small.summary())
    with pytest.raises(ValueError, match="method='wald'"):
        small.contrast("x = 1")
    assert_allclose(small.contrast("x", method="wald").z, np.log(15) / result.bse)


def pairs(differences, shift=0.0):
    """With the second coefficient less `shift`."""
    X = np.stack([differences, 0 * np.array(differences)], 1).reshape(-1, 2)
    rows = np.arange(len(X))
    return jclogit.fit(X, 1 - rows % 2, rows // 2, firth=True, offset=shift * X[:, 1])


@pytest.mark.parametrize(
    ("first", "second", "side", "limit"),
    [
        ([3.3, 62.2, 1.8, -0.4, 0.2, 2, 1.2], [-1.5, -0.3, -0.3, 0.4, -3.1, 0.5, -3.7], 1, 0.2224),
        ([13.6, 0.4, -1.7, 0.6, 12.1, 5.1, 1], [-0.5, 0.2, -6, -0.1, -1.2, -0.1, -0.4], 0, -2.783),
    ],
)
def test_an_outlier_makes_a_narrow_maximum(first, second, side, limit):
    """The limits come from a fine grid."""
    assert_allclose(pairs(np.c_[first, second]).conf_int()[1, side], limit, rtol=1e-3)
    assert_allclose(pairs(np.c_[first, second], limit).pvalues[1], 0.05, rtol=2e-3)


def test_a_term_between_two_maxima_has_its_coefficients_pvalue():
    x = np.array([-0.2, -0.1, 1.7, 6.4, 1.5, -1, -0.4])
    result = pairs(np.c_[x, [-4.4, -3, -0.6, -1.3, -1.7, -31.6, -5.1] - x])
    assert_allclose(result.term_tests().pvalue, result.pvalues)
