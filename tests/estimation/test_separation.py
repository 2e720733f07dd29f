import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import orth
from scipy.optimize import OptimizeResult, linprog

import jclogit
from tests.oracles import Enumerated, large_study, separation, study


def separated(*data, **options):
    advice = "firth=True, or merge" if "counts" in options else "firth=True, jclogit.exact"
    with pytest.warns(jclogit.SeparationWarning, match=advice) as caught:
        result = jclogit.fit(*data, **options)
    assert len(caught) == 1 and result.converged
    return result


def random_design(seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(2, 6, rng.integers(1, 7))
    strata = np.repeat(np.arange(len(n)), n)
    m = np.ones_like(n) if seed % 2 else rng.integers(1, n)
    y = np.concatenate([rng.permutation(size) < cases for size, cases in zip(n, m)])
    shape = len(y), rng.integers(1, 5)
    X = [rng.random(shape) < 0.25, rng.integers(-1, 3, shape), rng.standard_normal(shape)][seed % 3]
    return 1.0 * X, 1 * y, strata


def within(X, strata):
    return X - X[np.searchsorted(strata, strata)]


def check_against_linear_programs(X, y, strata, scale):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jclogit.AliasingWarning)
        warnings.simplefilter("ignore", jclogit.SeparationWarning)
        result = jclogit.fit(X * scale, y, strata)
    ranks = [0] + [np.linalg.matrix_rank(within(X, strata)[:, : j + 1]) for j in range(X.shape[1])]
    kept = np.diff(ranks) > 0
    assert result.converged and result.aliased == [f"x{j}" for j in np.flatnonzero(~kept)]
    if not kept.any():
        return False
    params, bse, X = (result.params * scale)[kept], (result.bse * scale)[kept], X[:, kept]
    decided, extent = separation(X, y, strata)
    falls, rises = extent[:, 0] < -1e-7, extent[:, 1] > 1e-7
    diverging = falls | rises
    assert result.separated == [f"x{j}" for j in np.flatnonzero(kept)[diverging]]
    signs = np.where(falls & rises, np.nan, np.where(rises, np.inf, -np.inf))
    assert_array_equal(params[diverging], signs[diverging])
    assert np.isnan(bse[diverging]).all()

    rest, chances, llf = ~decided, 1.0 * y, 0
    if rest.any():
        basis = orth(within(X[rest], strata[rest]).T)
        limit = Enumerated(X[rest] @ basis, y[rest], strata[rest])
        theta, _, llf = limit.fit()
        covariance = basis @ np.linalg.inv(limit.at(theta)[2]) @ basis.T
        assert_allclose(params[~diverging], (basis @ theta)[~diverging], rtol=1e-6, atol=1e-7)
        assert_allclose(bse[~diverging], np.sqrt(np.diag(covariance))[~diverging], rtol=1e-6)
        chances[rest] = limit.probabilities(theta)
    assert_allclose(result.llf, llf, atol=1e-8)
    assert_allclose(result.predict(which="probability"), chances, atol=1e-7)
    return diverging.any()


@pytest.mark.parametrize("block", range(2))
def test_random_designs_against_a_linear_programming_oracle(block):
    flagged = 0
    for seed in range(500 * block, 500 * (block + 1)):
        X, y, strata = random_design(seed)
        scale = (
            10.0 ** np.random.default_rng(seed).integers(-9, 10, X.shape[1]) if seed % 5 == 0 else 1
        )
        try:
            flagged += check_against_linear_programs(X, y, strata, scale)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    assert 100 < flagged < 400


def test_complete_separation():
    result = separated([1, 0, 2, 0], [1, 0, 1, 0], [0, 0, 1, 1])
    assert (result.params[0], result.llf, result.separated) == (np.inf, 0, ["x0"])
    assert np.isnan([result.bse[0], result.pvalues[0], *result.conf_int()[0]]).all()
    assert_allclose(result.lr_test().statistic, 4 * np.log(2))
    assert "Separation" in str(result.summary())


@pytest.mark.parametrize("optimizer", ["newton", "lbfgs"])
def test_a_combination_that_is_still_identified_stays_in_the_model(optimizer):
    X, y, strata = study()
    extra = np.zeros(len(y))
    extra[np.flatnonzero(y)[:9:2]] = 1
    columns = np.c_[X[:, 0] + extra, X[:, 0], X[:, 1]]
    result = separated(columns, y, strata, optimizer=optimizer)
    rest = extra == 0
    beta, errors, llf = Enumerated(X[rest, :2], y[rest], strata[rest]).fit()
    assert_allclose(result.params, [np.inf, -np.inf, beta[1]], rtol=1e-6)
    assert_allclose([result.bse[2], result.llf], [errors[1], llf], rtol=1e-6)
    assert_allclose(result.contrast("x0 + x1").iloc[0, :2], [beta[0], errors[0]], rtol=1e-6)
    assert_allclose(result.predict(columns), np.where(rest, X[:, :2] @ beta, np.inf), atol=1e-6)
    chances = result.predict(columns, y, strata, which="probability")
    assert_allclose(chances, result.predict(which="probability"), atol=1e-12)
    assert_allclose(result.log_likelihood(columns, y, strata), llf)
    assert result.log_likelihood(columns, 1 - y, strata) == -np.inf
    finite, direction = result.limit
    assert_allclose(
        Enumerated(columns, y, strata).at(finite + 60 * direction / direction[0])[0], llf
    )


@pytest.mark.parametrize("overlap", [1e-3, 1e-8, 1e-13])
def test_a_large_but_finite_effect_is_not_flagged(overlap):
    result = jclogit.fit([1, 0] * 20 + [0, overlap], [1, 0] * 21, np.arange(42) // 2)
    assert result.converged and not result.separated
    assert_allclose(
        20 / (1 + np.exp(result.params)), overlap / (1 + np.exp(-overlap * result.params))
    )


@pytest.mark.parametrize("cases", [1, 2])
def test_a_rare_exposure_in_large_data(cases):
    X, y, strata = large_study(strata=20_000, p=3, sizes=(5, 5), cases=cases)
    rare = np.zeros(len(y))
    rare[np.flatnonzero(~y)[[11, 30_000, 50_000]]] = 1
    result = separated(np.c_[X, rare], y, strata)
    limit = jclogit.fit(X[rare == 0], y[rare == 0], strata[rare == 0])
    assert_allclose(result.params, [*limit.params, -np.inf], rtol=1e-8)
    assert_allclose([*result.bse[:3], result.llf], [*limit.bse, limit.llf], rtol=1e-8)


def test_beside_an_outlier_and_a_timestamp():
    X, y, strata = study()
    X[np.flatnonzero(y)[20], 0] = 1e12
    X[:, 1] += 1.7e9
    rare = 1.0 * (np.arange(len(y)) == np.flatnonzero(y)[3])
    result = separated(np.c_[X, rare], y, strata)
    limit = jclogit.fit(X[rare == 0], y[rare == 0], strata[rare == 0])
    assert_allclose(result.params, [*limit.params, np.inf], rtol=1e-7)


def test_more_columns_than_informative_rows():
    X, y, strata = study(strata=4, p=40, sizes=(3, 3))
    with pytest.warns(jclogit.AliasingWarning), pytest.warns(jclogit.SeparationWarning):
        result = jclogit.fit(X, y, strata)
    assert (len(result.aliased), len(result.separated), result.llf) == (32, 8, 0)


def test_event_counts():
    x = np.array([1, 1, 0, 0, 0, 0, 0.0])
    z = np.array([1, 0, 5, 1, 0, 0, 1.0])
    result = separated(np.c_[x, z], [6, 2, 0, 3, 1, 1, 3], [0, 0, 0, 1, 1, 2, 2], counts=True)
    assert_allclose(result.params, [np.inf, np.log(3)])


@pytest.mark.parametrize("failing", [["highs-ds"], ["highs-ds", "highs-ipm"]])
def test_a_failed_linear_program_is_not_read_as_no_separation(monkeypatch, failing):
    def program(*args, method, **options):
        failure = OptimizeResult(status=4, message="numerical difficulties")
        return failure if method in failing else linprog(*args, method=method, **options)

    monkeypatch.setattr("jclogit.estimation.separation.linprog", program)
    data = [1, 0, 2, 0], [1, 0, 1, 0], [0, 0, 1, 1]
    if len(failing) == 1:
        assert separated(*data).params[0] == np.inf
    else:
        with pytest.warns(jclogit.ConvergenceWarning, match="linear program .* failed"):
            assert not jclogit.fit(*data).converged
