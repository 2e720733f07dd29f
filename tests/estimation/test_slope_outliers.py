"""Random slopes whose covariates have outliers, against a dense grid of each group's slopes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

import jclogit

GROUP_COUNT = 12


def simulate_sets(seed=2):
    rng = np.random.default_rng(seed)
    stratum = np.arange(GROUP_COUNT * 15 * 4) // 4
    X = rng.normal(size=(len(stratum), 2))
    slopes = rng.normal(0.5, 0.7, (GROUP_COUNT, 2))[stratum % GROUP_COUNT]
    utility = (np.vecdot(X, slopes) + rng.gumbel(size=len(stratum))).reshape(-1, 4)
    y = (utility == utility.max(1, keepdims=True)).ravel()
    return pd.DataFrame(X, columns=["x", "z"]).assign(y=y, s=stratum, g=stratum % GROUP_COUNT)


def insert_code(data, column, code, rows="~y", seed=0):
    data = data.copy()
    data.loc[data.query(rows).sample(14, random_state=seed).index, column] = code
    return data


def compute_loss(differences, slopes):
    """Return minus the log-likelihood at each of `slopes`, without the rows that have a NaN."""
    eta = np.nan_to_num(differences @ slopes.T, nan=-np.inf)
    return logsumexp(eta, 1).sum(0)


class DenseGrid:
    """The midpoint rule for independent slopes. That of x is finest at 0, where outliers act."""

    def __init__(self, data, columns):
        step, unit = (0.01, 1e-6) if len(columns) == 1 else (0.1, 1e-4)
        t = np.arange(step / 2, np.arcsinh(7 / unit), step)
        t = np.append(-t, t)
        axes = [unit * np.sinh(t), np.arange(-5, 6, 0.25)][: len(columns)]
        self.slopes = np.stack(np.meshgrid(*axes), -1).reshape(-1, len(columns))
        widths = step * np.hypot(unit, self.slopes[:, 0]) * 0.25 ** (len(columns) - 1)
        X = data[columns].to_numpy().reshape(-1, 4, len(columns))
        X = X - X[data.y.to_numpy().reshape(-1, 4)][:, None]
        groups = (X[k::GROUP_COUNT] for k in range(GROUP_COUNT))
        self.terms = np.log(widths) - [compute_loss(x, self.slopes) for x in groups]

    def evaluate(self, theta):
        prior = stats.norm.logpdf(self.slopes, *np.split(theta, 2)).sum(1)
        return logsumexp(self.terms + prior, 1).sum()

    def check_maximum(self, result):
        theta = np.r_[result.params, result.random_sd]
        steps = np.diag(np.r_[result.bse, result.spreads().std_error]) / 50

        def differentiate(at):
            return np.array([self.evaluate(at + h) - self.evaluate(at - h) for h in steps]) * 25

        information = [differentiate(theta - h) - differentiate(theta + h) for h in steps]
        covariance = np.linalg.inv(information) / 25  # in the fit's standard errors
        assert result.converged
        assert result.llf == pytest.approx(self.evaluate(theta), abs=0.03)
        assert_allclose(covariance @ differentiate(theta), 0, atol=0.03)
        assert_allclose(np.sqrt(covariance.diagonal()), 1, atol=0.02)


@pytest.mark.parametrize(
    ("code", "rows"), [(-40, "~y"), (-9999, "~y"), (-99_999_999, "~y"), (-9999, "x < 0.5")]
)
def test_missing_value_codes_leave_the_integral_exact(code, rows):
    data = insert_code(simulate_sets(), "x", code, rows)
    result = jclogit.clogit("y ~ x + (0 + x | g) + strata(s)", data)
    oracle = DenseGrid(data, ["x"])
    oracle.check_maximum(result)
    assert result.llf > oracle.evaluate(np.array([0.4, 0.6]))
    assert result.log_likelihood(data.assign(g=-1 - data.g)) == pytest.approx(result.llf, abs=0.02)


def test_groups_on_very_different_scales_converge():
    data = simulate_sets()
    data["x"] *= np.where(data.g < 4, 0.01, 1)
    decided = data.g >= 9
    data.loc[decided, "x"] *= 1000
    data.loc[decided, "y"] = (
        data.x.groupby(data.s).rank()[decided] == np.where(data.g == 9, 1, 4)[decided]
    )
    DenseGrid(data, ["x"]).check_maximum(jclogit.clogit("y ~ x + (0 + x | g) + strata(s)", data))


def test_outliers_in_one_of_two_slopes():
    data = insert_code(simulate_sets(), "x", -9999)
    result = jclogit.clogit("y ~ x + z + (0 + x + z || g) + strata(s)", data)
    DenseGrid(data, ["x", "z"]).check_maximum(result)


def test_outliers_in_two_slopes_of_a_group_do_not_converge_until_recoded():
    formula = "y ~ x + z + (0 + x + z || g) + strata(s)"
    data = insert_code(insert_code(simulate_sets(), "x", -9999), "z", -9999, seed=1)
    with pytest.warns(jclogit.ConvergenceWarning, match="outliers in x.*z truncate.*codes to NaN"):
        assert not jclogit.clogit(formula, data).converged
    with pytest.warns(jclogit.MissingDataWarning):
        result = jclogit.clogit(formula, data.replace(-9999, np.nan))
    theta = np.r_[result.params, result.random_sd]
    oracle = DenseGrid(data.replace(-9999, np.nan), ["x", "z"])
    assert result.converged
    assert result.llf == pytest.approx(oracle.evaluate(theta), abs=0.1)
