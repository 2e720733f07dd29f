import importlib
import pickle
import runpy
import sys

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jclogit import ConditionalLogit
from tests.oracles import ROOT, Enumerated, study

X, y, strata = study(strata=30, sizes=(4, 4), one_case=True)
BOTH = pd.DataFrame({"case": y, "set": [f"set {s}" for s in strata]})


def held_out(alpha):
    """The mean over folds, with the ridge found by Newton's method on the enumeration."""
    scores = []
    for train, test in GroupKFold(2).split(X, y, strata):
        Z, beta = X / X[train].std(0), np.zeros(3)
        fitted = Enumerated(Z[train], y[train], strata[train])
        for _ in range(8):
            _, gradient, information = fitted.at(beta)[:3]
            ridge = 15 * alpha * np.eye(3)
            beta += np.linalg.solve(information + ridge, gradient - ridge @ beta)
        scores.append(Enumerated(Z[test], y[test], strata[test]).at(beta)[0] / 15)
    return np.mean(scores)


@pytest.mark.parametrize("routing", [False, True])
def test_a_search_over_a_pipeline_scores_held_out_strata(routing):
    model = make_pipeline(StandardScaler(), ConditionalLogit(l1_ratio=0, standardize=False))
    grid = {"conditionallogit__alpha": [0, 0.3]}
    search = GridSearchCV(model, grid, cv=GroupKFold(2), error_score="raise", refit=False)
    with sklearn.config_context(enable_metadata_routing=routing):
        if routing:
            search.fit(X, y, groups=strata, strata=strata)
        else:
            search.fit(X, BOTH, groups=strata)
    assert_allclose(search.cv_results_["mean_test_score"], [held_out(0), held_out(0.3)], atol=1e-5)


def test_offsets_weights_and_names():
    offset, weight, frame = X[:, 0] ** 2, 1.0 + strata % 3, pd.DataFrame(X, columns=list("abc"))
    options = {"offset": offset, "sample_weight": weight}
    with pytest.raises(NotFittedError):
        ConditionalLogit().predict(X)
    model = pickle.loads(pickle.dumps(ConditionalLogit(1e-9).fit(frame, y, strata, **options)))
    values, scores, *_ = zip(*Enumerated(X, y, strata, offset).strata(model.coef_))
    assert_allclose(weight[::4] @ np.array(scores), 0, atol=1e-3)
    assert_allclose(model.score(frame, y, strata, **options), np.average(values, None, weight[::4]))
    assert_allclose(model.predict(frame, offset=offset), X @ model.coef_ + offset)
    with pytest.raises(ValueError, match="pass offset="):
        model.score(frame, y, strata)
    assert model.score(frame, y, strata, offset=0) == model.score(frame, y, strata, offset=0 * y)
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[list("cab")], offset=0)


def test_strata_are_never_guessed():
    model = ConditionalLogit()
    with pytest.raises(ValueError, match=r"both need the strata.*enable_metadata_routing"):
        cross_val_score(
            model,
            X,
            y,
            groups=strata,
            cv=GroupKFold(2),
            params={"strata": strata},
            error_score="raise",
        )
    with pytest.raises(ValueError, match="given twice"):
        model.fit(X, BOTH, strata)
    for wrong in ([strata, y], [y, 1 - y]):
        with pytest.raises(ValueError, match="The cases come first"):
            model.fit(X, np.column_stack(wrong))


def test_score_refuses_strata_that_a_splitter_cut():
    with pytest.raises(ValueError, match=r"parts of strata.*GroupKFold"):
        cross_val_score(ConditionalLogit(), X[:-2], BOTH[:-2], cv=KFold(2), error_score="raise")
    scores = cross_val_score(ConditionalLogit(), X, BOTH, cv=GroupKFold(2), groups=strata)
    assert_allclose(scores.mean(), held_out(0), atol=1e-5)


@pytest.mark.filterwarnings("ignore::jclogit.AliasingWarning")
@pytest.mark.parametrize("alpha", [0, 1e-9])
def test_selectors_drop_an_aliased_column(alpha):
    columns = np.c_[strata, X]
    expected = np.r_[0, Enumerated(X, y, strata).fit()[0]]
    selector = SelectFromModel(ConditionalLogit(alpha)).fit(columns, BOTH)
    assert_allclose(selector.estimator_.coef_, expected, atol=1e-4)
    if not alpha:  # with a lasso penalty, the selector keeps every nonzero coefficient
        assert_array_equal(selector.get_support(), abs(expected) >= abs(expected).mean())
    assert RFE(ConditionalLogit(alpha), n_features_to_select=3).fit(columns, BOTH).ranking_[0] == 2


@pytest.mark.filterwarnings("ignore::jclogit.SeparationWarning")
def test_selectors_keep_a_separating_column():
    columns = np.c_[X, -y * (strata < 5)]
    model = ConditionalLogit().fit(columns, BOTH)
    rest = strata >= 5
    beta, _, llf = Enumerated(X[rest], y[rest], strata[rest]).fit()
    assert model.result_.params[3] == -np.inf and -100 < model.coef_[3] < -5
    assert_allclose(model.coef_[:3], beta, atol=1e-6)
    assert_allclose(Enumerated(columns, y, strata).at(model.coef_)[0], llf, atol=1e-3)
    for selector in (SelectFromModel(model), RFE(model, n_features_to_select=1)):
        assert selector.fit(columns, BOTH).get_support(indices=True).tolist() == [3]


@pytest.mark.parametrize("options", [{"alpha": -1}, {"alpha": [1]}, {"alpha": 1, "firth": True}])
def test_invalid_penalties(options):
    with pytest.raises(ValueError, match="alpha"):
        ConditionalLogit(**options).fit(X, BOTH)


def test_without_scikit_learn(monkeypatch):
    monkeypatch.delattr("jclogit.ConditionalLogit")  # The package caches each lazy name.
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    monkeypatch.delitem(sys.modules, "jclogit.research.estimator")
    monkeypatch.delattr(importlib.import_module("jclogit.research"), "estimator")
    names = {}
    exec("from jclogit import *", names)
    with pytest.raises(ImportError, match="pip install scikit-learn"):
        names["ConditionalLogit"](alpha=1)


def test_the_example_finds_its_two_covariates():
    search = runpy.run_path(str(ROOT / "examples/grid_search.py"))["search"]
    coefficients = search.best_estimator_[-1].coef_
    assert search.best_index_ == 1 and abs(coefficients[2:]).max() < abs(coefficients[:2]).min() / 3
