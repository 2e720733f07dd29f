"""The stopping rule where rounding hides the maximum."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jclogit
from tests.oracles import Enumerated, study


@pytest.mark.parametrize(("one_case", "seed", "outlier"), [(True, 6, 1e6), (False, 7, -1e6)])
def test_float32_converges_beside_an_outlier_whose_outcome_is_certain(one_case, seed, outlier):
    X, y, strata = study(seed, sizes=(4, 4), one_case=one_case)
    row = np.random.default_rng(seed).choice(len(y), 1, replace=False)
    X[row, 0] = outlier
    kept = np.arange(len(y)) != row
    beta, errors, _ = Enumerated(X[kept], y[kept], strata[kept]).fit()
    result = jclogit.fit(X, y, strata, dtype="float32")
    assert result.converged
    assert_allclose([result.params, result.bse], [beta, errors], atol=1e-5)
    with jax.enable_x64(False):
        assert_allclose(jclogit.solve(X, jclogit.MatchedSets(y, strata)), beta, atol=1e-5)


def test_float32_advises_float64_for_a_row_with_two_outliers():
    X, y, strata = study(9, sizes=(4, 4), one_case=True)
    X[185, :2] = 1e6, -1e6
    X[153, 2] = 1e6
    with pytest.warns(jclogit.ConvergenceWarning, match="use float64"):
        jclogit.fit(X, y, strata, dtype="float32")
    result = jclogit.fit(X, y, strata)
    _, gradient, information = Enumerated(X, y, strata).at(result.params)
    assert result.converged and gradient @ np.linalg.solve(information, gradient) < 1e-12


def test_overlap_within_rounding_advises_firth_which_converges():
    rng = np.random.default_rng(0)
    direction = np.array([1.0, -0.8])
    differences = rng.standard_normal((24, 2))
    differences *= np.sign(differences @ direction)[:, None]
    differences[:8, 0] -= differences[:8] @ direction + 1e-8 * np.resize([-1, -1, 1], 8)
    X = np.stack([differences, 0 * differences], 1).reshape(-1, 2)
    data = X, np.tile([1, 0], 24), np.arange(48) // 2
    with pytest.warns(jclogit.ConvergenceWarning, match="all but separated: use firth=True"):
        assert not jclogit.fit(*data).converged

    # In pairs, Firth's estimate solves the logistic score equations with h / 2 added to each cell.
    result = jclogit.fit(*data, firth=True)
    probability = 1 / (1 + np.exp(-differences @ result.params))
    weighted = differences * np.sqrt(probability * (1 - probability))[:, None]
    leverage = np.diag(weighted @ np.linalg.pinv(weighted))
    assert result.converged
    assert_allclose((1 - probability + leverage * (0.5 - probability)) @ differences, 0, atol=1e-7)
