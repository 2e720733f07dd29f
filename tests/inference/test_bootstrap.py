"""Bootstrap replicates with separation or aliasing, against the closed form for matched pairs."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import binom

import jclogit


def fit_pairs(differences):
    X = np.stack([differences, 0 * differences], axis=1).reshape(-1, differences.shape[1])
    return jclogit.fit(X, np.resize([1, 0], len(X)), np.arange(len(X)) // 2)


def test_separation_of_one_coefficient_leaves_the_others():
    # Each pair informs one coefficient, whose estimate is the log ratio of its two kinds of pair.
    result = fit_pairs(np.repeat([[1, 0], [-1, 0], [0, 1], [0, -1]], [60, 40, 19, 1], axis=0))
    with pytest.warns(jclogit.SeparationWarning, match="no finite estimate of x1\\."):
        boot = result.bootstrap(200)
    is_separated = boot.params[:, 1] == np.inf
    assert boot.n_failed == is_separated.sum()
    assert 0.001 < binom.cdf(boot.n_failed, 200, (119 / 120) ** 120) < 0.999
    assert_allclose(boot.params[is_separated, 0].mean(), np.log(1.5), atol=0.08)
    assert_allclose(boot.bse, [np.sqrt(1 / 60 + 1 / 40), np.inf], rtol=0.15)
    limits = boot.conf_int()
    assert_allclose(limits[0], np.quantile(boot.params[:, 0], [0.025, 0.975]))
    assert 1 < limits[1, 0] < np.log(19) and limits[1, 1] == np.inf


def test_undetermined_replicates_count_against_both_limits():
    result = fit_pairs(np.repeat([[1, 0], [-1, 0], [0, 1], [0, -1]], [60, 40, 1, 1], axis=0))
    with pytest.warns(jclogit.SeparationWarning):
        boot = result.bootstrap(60)
    assert np.isnan(boot.params[:, 1]).any() and np.isfinite(boot.params[:, 0]).all()
    assert boot.conf_int(0.5)[1].tolist() == [-np.inf, np.inf]
    assert np.isnan(boot.cov_params()[0, 1])


def test_copies_of_a_set_are_one_unit():
    rng = np.random.default_rng(0)
    days = pd.DataFrame({"date": pd.date_range("2020-01-01", periods=366)})
    days["x"] = rng.integers(0, 2, 366)
    events = days.loc[days.index.repeat(rng.poisson((1 + days.x) * rng.gamma(2, 4, 366))), ["date"]]
    events["ward"] = rng.integers(0, 4, len(events))
    whole, split = (
        jclogit.clogit(
            "events ~ x + strata(set)",
            jclogit.designs.case_crossover(events, days, date="date", keep=keep),
            counts=True,
        )
        for keep in ([], ["ward"])
    )
    assert_allclose(split.bootstrap(400).bse, whole.bootstrap(400).bse, rtol=0.15)
    assert_allclose(split.attributable("x"), whole.attributable("x"), rtol=1e-6)
