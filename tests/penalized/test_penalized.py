import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jclogit
from jclogit import penalized_path
from tests.oracles import Enumerated, R, large_study, reference, study


def within_sd(X, strata, weight):
    means = np.array([X[strata == s].mean(0) for s in range(strata.max() + 1)])
    return np.sqrt(np.average((X - means[strata]) ** 2, 0, weight[strata]))


def assert_optimal(
    path, X, y, strata, l1_ratio=1, factor=1, weight=None, offset=None, standardize=True
):
    weight = np.ones(strata.max() + 1) if weight is None else weight
    scale = within_sd(X, strata, weight) if standardize else 1
    oracle = Enumerated(X[:, :0], y, strata)
    for alpha, beta in zip(path.alphas, np.asarray(path.params)):
        oracle.offset = X @ beta + (0 if offset is None else offset)
        residual = (y - oracle.probabilities(np.empty(0))) * weight[strata] / weight.sum()
        pull = residual @ X / scale - alpha * factor * (1 - l1_ratio) * beta * scale
        l1 = alpha * factor * l1_ratio
        assert (
            np.where(beta != 0, abs(pull - l1 * np.sign(beta)), abs(pull) - l1).max() <= 1.000001e-6
        )
    assert_allclose(path.llf[-1], weight @ [parts[0] for parts in oracle.strata(np.empty(0))])
    assert path.converged.all()


@pytest.mark.parametrize("one_case", [True, False])
@pytest.mark.parametrize("l1_ratio", [1, 0.5, 0])
def test_optimality_with_everything_at_once(one_case, l1_ratio):
    X, y, strata = study(p=12, sizes=(2, 5), one_case=one_case)
    X = (X + 3 * X[:, :1]) * np.logspace(-3, 3, 12) + strata[:, None]
    rng = np.random.default_rng(1)
    factor = np.r_[0, 0, rng.uniform(0.5, 2, 10)]
    weight = rng.uniform(0.2, 3, 60)
    offset = rng.standard_normal(len(y))
    path = penalized_path(
        X,
        y,
        strata,
        l1_ratio=l1_ratio,
        alphas=40,
        penalty_factor=factor,
        sampling_weights=weight[strata],
        offset=offset,
    )
    assert_optimal(path, X, y, strata, l1_ratio, factor, weight, offset)
    assert path.n_nonzero[0] == (2 if l1_ratio else 12) < path.n_nonzero[1] + (not l1_ratio)
    assert_allclose(path.predict(X, path.alphas[5], offset=offset), X @ path.params[5] + offset)


@pytest.mark.parametrize("standardize", [True, False])
def test_more_columns_than_rows_dense_and_sparse(standardize):
    _, y, strata = study(strata=40, one_case=True)
    X = sparse.random_array((len(y), 16_000), density=0.05, format="csc", random_state=0) * 3
    for form in (X, X.toarray()):
        path = penalized_path(form, y, strata, alphas=20, standardize=standardize)
        varies = X.toarray().any(0)
        assert not path.params[:, ~varies].any()
        kept = type("Kept", (), {**vars(path), "params": path.params[:, varies]})
        assert_optimal(kept, X.toarray()[:, varies], y, strata, standardize=standardize)


def test_sparse_input_is_not_made_dense():
    _, y, strata = large_study(strata=2_000, p=1)
    X = sparse.random_array((len(y), 60_000), density=1e-3, format="csr", random_state=0)
    tracemalloc.start()
    penalized_path(X, y, strata, alphas=8, min_ratio=0.7)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.05 * 8 * np.prod(X.shape)


@pytest.mark.parametrize("l1_ratio", [1, 0.5])
def test_against_glmnet(l1_ratio):
    """glmnet divides the log-likelihood by the rows, and we by the strata."""
    alphas = 4 * np.array(R["glmnet"]["lambda"])
    path = penalized_path(
        "y ~ . + strata(set)",
        reference("wide"),
        l1_ratio=l1_ratio,
        alphas=alphas,
        standardize=False,
    )
    expected = np.array(R["glmnet"][str(l1_ratio)])
    assert_allclose(path.params, expected, atol=2e-5)
    assert ((path.params == 0).to_numpy() == (expected == 0)).all()


def test_cross_validation_by_cluster_against_refits():
    X, y, strata = study(p=6, one_case=True, beta=[1, -1, 0, 0, 0, 0])
    options = {"alphas": np.geomspace(0.5, 0.005, 10), "standardize": False}
    path = penalized_path(X, y, strata, cv=3, cluster=strata // 20, **options)
    losses = []
    for held in (strata // 20 == k for k in range(3)):
        fold = penalized_path(X[~held], y[~held], strata[~held], **options)
        losses.append(
            [-Enumerated(X[held], y[held], strata[held]).at(beta)[0] / 20 for beta in fold.params]
        )
    loss = np.mean(losses, 0)
    error = np.std(losses, 0, ddof=1) / np.sqrt(3)
    assert_allclose([path.cv_loss, path.cv_error], [loss, error], atol=1e-5)
    assert path.best_alpha == path.alphas[loss.argmin()]
    assert (
        path.one_se_alpha
        == path.alphas[loss <= loss.min() + error[loss.argmin()]].max()
        > path.best_alpha
    )


def test_constant_and_noise_columns_stay_at_zero():
    X, y, strata = study(one_case=True)
    path = penalized_path(
        np.c_[X, strata, (0.1 * strata + 1 + X[:, 0]) - X[:, 0]], y, strata, alphas=10, l1_ratio=0.1
    )
    assert not path.params[:, 3:].any()
    assert_allclose(
        path.params[:, :3], penalized_path(X, y, strata, alphas=10, l1_ratio=0.1).params, atol=1e-5
    )


def test_failures():
    X, y, strata = study(one_case=True)
    with pytest.warns(jclogit.ConvergenceWarning, match="Raise max_iter"):
        assert not penalized_path(X, y, strata, max_iter=1).converged.all()
    for options, message in [
        ({"X": np.c_[X, y], "penalty_factor": {"x3": 0}}, "x3 separate"),
        ({"penalty_factor": [1, 1]}, "3 finite numbers"),
        ({"l1_ratio": 2}, "l1_ratio"),
        ({"alphas": [0.1, 0]}, "positive"),
        ({"cluster": strata}, "needs cv"),
        ({"y": y + 1}, "must be binary"),
    ]:
        with pytest.raises(ValueError, match=message):
            penalized_path(**({"X": X, "y": y, "strata": strata} | options))
