import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jclogit
from tests.oracles import Enumerated, precise_step, same, study


@pytest.mark.parametrize(
    "optimizer", ["lbfgs", optax.lbfgs(), optax.adam(0.05), optax.sgd(0.5, momentum=0.5)]
)
def test_other_optimizers_reach_the_estimate_on_badly_scaled_columns(optimizer):
    X, y, strata = study(one_case=True)
    X = X * [1e-6, 1, 1e6]
    same(jclogit.fit(X, y, strata, optimizer=optimizer), jclogit.fit(X, y, strata), 1e-6)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"max_iter": 1}, "Raise max_iter"),
        ({"optimizer": "lbfgs", "max_iter": 2}, "optimizer='newton'"),
        ({"optimizer": optax.sgd(1e-9), "max_iter": 60}, "Raise max_iter"),
        ({"optimizer": optax.sgd(1e3), "max_iter": 60}, "optimizer='newton'"),
        ({"optimizer": optax.scale(np.nan)}, "stalled or diverged"),
    ],
)
def test_failure_is_reported(options, advice):
    with pytest.warns(jclogit.ConvergenceWarning, match=advice):
        result = jclogit.fit(*study(one_case=True), **options)
    assert not result.converged and not result.separated
    assert "did not converge" in str(result.summary())


def test_no_steps_evaluates_at_the_start():
    X, y, strata = study()
    with pytest.warns(jclogit.ConvergenceWarning):
        result = jclogit.fit(X, y, strata, start=[3, 2, 1], max_iter=0)
    assert_allclose(result.params, [3, 2, 1])
    assert_allclose(result.llf, Enumerated(X, y, strata).at(np.array([3, 2, 1]))[0])


@pytest.mark.parametrize("one_case", [True, False])
@pytest.mark.parametrize("start", [[50, -80, 30], [1e6, 1e6, -1e6], [1e300, 0, 0]])
def test_a_far_off_start(one_case, start):
    data = study(one_case=one_case)
    same(jclogit.fit(*data, start=start), jclogit.fit(*data))


@pytest.mark.parametrize("one_case", [True, False])
def test_timestamps_and_shifted_strata(one_case):
    X, y, strata = study(one_case=one_case)
    X[:, 0] = np.round(3 * X[:, 0])
    moved = X + np.outer(1.7e9 + 86_400 * strata, [1, 0, 0])
    same(
        jclogit.fit(moved, y, strata, offset=1000.0 * (-1) ** strata),
        jclogit.fit(X, y, strata),
        1e-12,
    )


@pytest.mark.parametrize("scale", [1e-130, 1e130])
def test_extreme_units(scale):
    X, y, strata = study()
    result = jclogit.fit(X * [scale, 1, 1], y, strata)
    plain = jclogit.fit(X, y, strata)
    assert_allclose(result.params * [scale, 1, 1], plain.params, rtol=1e-8)
    assert_allclose(result.bse * [scale, 1, 1], plain.bse, rtol=1e-8)


def at_the_maximum(X, y, strata, offset=None):
    result = jclogit.fit(X, y, strata, offset=offset)
    step, errors = precise_step(X, y, strata, result.params, offset)
    assert result.converged
    assert np.all(abs(step) <= 1e-7 * errors)
    assert np.all(abs(step) * np.ptp(X, axis=0) < 0.01)  # or the outlier still holds the fit back
    assert_allclose(result.bse, errors, rtol=1e-6)


@pytest.mark.parametrize("one_case", [True, False])
@pytest.mark.parametrize("outlier", [1e12, -1e12])
@pytest.mark.parametrize("row", range(6))
def test_one_wild_outlier(one_case, outlier, row):
    X, y, strata = study(strata=25, sizes=(4, 6), one_case=one_case)
    X[row, 0] = outlier
    at_the_maximum(X, y, strata)


@pytest.mark.parametrize("one_case", [True, False])
@pytest.mark.parametrize("size", [30, 1e3, 1e5])
@pytest.mark.parametrize("seed", range(3))
def test_huge_offsets_within_strata(one_case, size, seed):
    X, y, strata = study(seed, strata=25, one_case=one_case)
    at_the_maximum(X, y, strata, size * np.random.default_rng(seed + 9).standard_normal(len(y)))
