"""Plots draw the values that they claim to."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.stats import beta, norm

import jclogit
from jclogit import plots
from tests.oracles import Enumerated, infert, study

data = infert()
PARAMS, BSE = np.array([1.98587552, 1.40901163]), np.array([0.35244354, 0.36071244])
ORACLE = Enumerated(data[["spontaneous", "induced"]], data.case, data.stratum)


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def result():
    return jclogit.clogit("case ~ spontaneous + induced + strata(stratum)", data)


def band(ax, x):
    corners = ax.collections[0].get_paths()[0].vertices
    return [(y.min(), y.max()) for y in (corners[corners[:, 0] == at, 1] for at in x)]


def test_forest(result, ax):
    plots.forest(result, ax, alpha=0.1)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["spontaneous", "induced"]
    assert_allclose(ax.lines[0].get_xydata(), np.c_[np.exp(PARAMS), [0, 1]], rtol=1e-7)
    limits = PARAMS[:, None] + np.outer(BSE, norm.ppf([0.05, 0.95]))
    assert_allclose(np.array(ax.collections[0].get_segments())[:, :, 0], np.exp(limits), rtol=1e-7)


def test_dose_response(result, ax):
    plots.dose_response(result, "induced", ax, reference=1)
    x, y = ax.lines[0].get_data()
    assert (x[0], x[-1]) == (0, 2)
    assert_allclose(np.log(y), PARAMS[1] * (x - 1), atol=1e-7)
    margins = np.outer(abs(x - 1) * BSE[1], norm.ppf([0.025, 0.975]))
    assert_allclose(np.log(band(ax, x)), np.log(y)[:, None] + margins, atol=1e-7)


def test_influence(result, ax):
    plots.influence(result, ax, label=1)
    information = np.array([parts[2] for parts in ORACLE.strata(PARAMS)])
    x, y = ax.lines[0].get_data()
    assert_allclose(
        x, np.einsum("spq,pq", information, np.linalg.inv(information.sum(0))), atol=1e-8
    )
    assert_allclose(y, result.influence().cooks_distance)
    assert [text.get_text() for text in ax.texts] == [str(y.argmax() + 1)]


def test_calibration(result, ax):
    plots.calibration(result.goodness_of_fit(data.induced * data.spontaneous), ax)
    rates = data.assign(p=ORACLE.probabilities(PARAMS)).groupby(data.induced * data.spontaneous)
    assert_allclose(ax.lines[0].get_xydata(), rates[["p", "case"]].mean(), atol=1e-7)


def test_paths(ax):
    path = jclogit.penalized_path(*study(one_case=True, beta=[0, -2, 1]), alphas=8, cv=3)
    plots.path(path, ax, label=2)
    drawn = {line.get_label(): line.get_xydata() for line in ax.lines}
    for j in (1, 2):
        assert_allclose(drawn[f"x{j}"], np.c_[path.alphas, path.params[:, j]])
    assert [line.get_xdata()[0] for line in ax.lines[-2:]] == [path.best_alpha, path.one_se_alpha]
    ax = plots.cross_validation(path, Figure().subplots())
    assert_allclose(ax.lines[0].get_xydata(), np.c_[path.alphas, path.cv_loss])
    assert_allclose(band(ax, path.alphas), path.cv_loss[:, None] + np.outer(path.cv_error, [-1, 1]))


def test_qq(ax):
    found = jclogit.screen(*study(p=4, one_case=True))
    x, y = plots.qq(found, ax).lines[1].get_data()
    assert_allclose(10.0 ** -np.c_[x, y], np.c_[[0.2, 0.4, 0.6, 0.8], np.sort(found.pvalues)])
    assert_allclose(10.0 ** -np.array(band(ax, x)[0]), beta.ppf([0.975, 0.025], 1, 4))


def test_counts_have_rate_ratios(ax):
    result = jclogit.clogit("case ~ induced + strata(stratum)", data, counts=True)
    assert plots.forest(result, ax).get_xlabel().startswith("Rate ratio")
    assert (
        plots.dose_response(result, "induced", Figure().subplots()).get_ylabel().startswith("Rate")
    )
