"""Tests and intervals with few groups, against the exact ones for normal samples.

Each group has a million events, so its slopes are known, and inference on them is classical.
"""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax

import jclogit

ONE_SLOPE = "y ~ x + z + (0 + x | g) + strata(g)"


def fit_counts(formula, x_slopes, z_slopes=0.3, events=1e6, **options):
    """Fit one stratum of three rows for each group, whose counts are their expectations."""
    slopes = np.column_stack(np.broadcast_arrays(0, x_slopes, z_slopes))
    counts = np.round(softmax(slopes, axis=1) * np.reshape(events, (-1, 1))).astype(int)
    group = np.repeat(np.arange(len(slopes)), 3)
    x, z = np.tile([[0.0, 1, 0], [0, 0, 1]], len(slopes))
    data = pd.DataFrame({"y": counts.ravel(), "x": x, "z": z, "g": group})
    data = data.assign(sex=group % 2, site=np.array(["a", "b", "c"])[group % 3])
    return jclogit.clogit(formula, data, counts=True, **options)


def draw_slopes(count, seed=0):
    return np.random.default_rng(seed).normal(0, 0.5, count)


def shift_to_critical_value(slopes):
    """Return the slopes with the mean at which the one-sample t test has p = 0.05."""
    return slopes - stats.ttest_1samp(slopes, 0).confidence_interval().low


@pytest.mark.parametrize("group_count", [3, 5, 9, 40])
def test_mean_slope_has_the_t_interval(group_count):
    slopes = draw_slopes(group_count)
    result = fit_counts(ONE_SLOPE, slopes)
    expected = stats.ttest_1samp(slopes, 0).confidence_interval()
    assert_allclose(result.conf_int().loc["x"], expected, atol=1e-3)
    assert result.df["z"] == np.inf


def test_every_test_of_a_mean_slope_has_its_level():
    slopes = shift_to_critical_value(draw_slopes(5))
    result = fit_counts(ONE_SLOPE, slopes)
    pvalues = [
        result.pvalues["x"],
        result.wald_test("x").pvalue,
        result.term_tests().pvalue["x"],
        result.contrast("2 * x").pvalue.iloc[0],
        result.without_data().pvalues["x"],
    ]
    assert_allclose(pvalues, 0.05, atol=2e-4)
    assert result.effect("x").lower.iloc[0] == pytest.approx(0, abs=1e-3)
    restricted = fit_counts("y ~ I(2 * z) + (0 + x | g) + strata(g)", slopes)
    assert result.lr_test(restricted).pvalue == pytest.approx(0.05, abs=0.004)
    assert jclogit.pool([result, result]).pvalues["x"] >= 0.0498


def test_group_level_interaction_has_the_two_sample_interval():
    slopes = draw_slopes(6)
    result = fit_counts("y ~ x + x:sex + z + (0 + x | g) + strata(g)", slopes)
    expected = stats.ttest_ind(slopes[1::2], slopes[::2]).confidence_interval()
    assert_allclose(result.conf_int().loc["x:sex"], expected, atol=2e-3)


def test_group_level_factor_has_the_level_of_the_f_test():
    site = np.arange(9) % 3
    noise = draw_slopes(9)
    noise -= (np.bincount(site, noise) / 3)[site]
    effect = np.sqrt(stats.f.isf(0.05, 2, 6) * noise @ noise / 18)
    slopes = noise + effect * (site - 1)
    assert stats.f_oneway(*slopes.reshape(3, 3).T).pvalue == pytest.approx(0.05)
    result = fit_counts("y ~ x + x:site + z + (0 + x | g) + strata(g)", slopes)
    assert result.term_tests().pvalue["x:site"] == pytest.approx(0.05, abs=0.005)
    assert result.lr_test(fit_counts(ONE_SLOPE, slopes)).pvalue == pytest.approx(0.05, abs=0.005)


def test_two_slopes_have_hotellings_level_and_fishers_interval():
    slopes = np.column_stack([draw_slopes(8), draw_slopes(8, seed=1)])
    slopes -= slopes.mean(0)
    critical = stats.f.isf(0.05, 2, 6) * 2 * 7 / 6
    slopes += np.sqrt(critical / 8 / np.linalg.inv(np.cov(slopes.T)).sum())
    result = fit_counts("y ~ x + z + (0 + x + z | g) + strata(g)", *slopes.T)
    assert result.wald_test(["x", "z"]).pvalue == pytest.approx(0.05, abs=0.005)
    expected = stats.pearsonr(*slopes.T).confidence_interval()
    assert_allclose(result.spreads().iloc[2, 2:], expected, atol=2e-3)


def test_spread_and_new_slope_have_their_exact_intervals():
    slopes = draw_slopes(5)
    result = fit_counts(ONE_SLOPE, slopes)
    expected = np.sqrt(4 * slopes.var(ddof=1) / stats.chi2.ppf([0.975, 0.025], 4))
    assert_allclose(result.spreads().iloc[0, 2:], expected, rtol=2e-3)
    new = pd.DataFrame({"x": [1.0], "z": 0.0, "g": -1})
    expected = stats.t.interval(0.95, 4, slopes.mean(), slopes.std(ddof=1) * np.sqrt(1.2))
    assert_allclose(result.predict(new, alpha=0.05).iloc[0, 1:], expected, atol=2e-3)


def test_dominant_group_at_zero_spread_keeps_a_useful_interval():
    """Satterthwaite's degrees of freedom are near 0 here. The unweighted t interval is valid."""
    events = np.array([1e3] * 4 + [3e4])
    result = fit_counts(ONE_SLOPE, np.zeros(5), 0, events)
    assert result.random_sd["x"] == 0
    unweighted = stats.t.ppf(0.975, 4) * np.sqrt(np.sum(6 / events)) / 5
    assert 0.8 * unweighted < result.conf_int().loc["x"].iloc[1] < 3 * unweighted


def test_group_intervals_at_zero_spread_allow_for_a_positive_one():
    result = fit_counts(ONE_SLOPE, np.zeros(5), 0, 1e3)
    own_error = np.sqrt(6 / 1e3)
    assert_allclose(result.group_slopes().std_error, own_error, rtol=0.3)
    assert result.bse["x"] < own_error / 2
