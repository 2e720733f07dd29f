"""Probabilities for fitted groups, against enumeration on a dense grid of their slopes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

import jclogit
from tests.estimation.test_slopes import FORMULA, ONE, Integrated, animals
from tests.inference.test_new_groups import fit_animals, get_root
from tests.oracles import subsets


def average_over_posterior(result, data, log_posterior, nodes, cases=1):
    """Return each row's probability of being among its stratum's `cases`, given its group."""
    root = get_root(result)
    X = data[["x", "z"]].to_numpy().reshape(-1, 4, 2)
    eta = (X @ result.params[["x", "z"]].to_numpy())[..., None]
    eta = eta + X[..., : len(root)] @ root @ nodes.T
    sets = subsets(4, cases)
    weights = softmax(log_posterior, axis=1)[data.g[::4]]
    return np.vecdot(sets.T @ softmax(sets @ eta, axis=1), weights[:, None]).ravel()


@pytest.mark.parametrize(("cases", "counts"), [(1, False), (2, False), (2, True)])
def test_probabilities_are_posterior_averages(cases, counts):
    result = fit_animals(FORMULA, cases, counts)
    data = animals(cases=cases)
    oracle = Integrated(data, 2, counts=counts)
    posterior = oracle.posterior(result.params.to_numpy(), get_root(result))
    choice = average_over_posterior(result, data, posterior, oracle.u)
    probability = average_over_posterior(result, data, posterior, oracle.u, cases)
    shuffled = data.sample(frac=1, random_state=0)
    assert_allclose(result.predict(shuffled, which="choice").sort_index(), choice, atol=5e-4)
    expected = cases * choice if counts else probability
    assert_allclose(result.predict(which="probability"), expected, atol=1e-3)


@pytest.mark.parametrize(("difference", "code"), [(3, None), (9999, None), (3, 9999)])
def test_share_is_accurate_in_small_groups_and_beside_outliers(difference, code):
    data = animals(60, 3, spread=(2, 0))
    if code:
        data.loc[data.index[data.y == 0][:90:9], "x"] = code
    result = jclogit.clogit(ONE, data)
    oracle = Integrated(data, 1)
    oracle.u = np.linspace(-6, 6, 12_001)[:, None]
    oracle.prior = -(oracle.u[:, 0] ** 2) / 2
    root = get_root(result)
    weights = softmax(oracle.posterior(result.params.to_numpy(), root), axis=1)
    expected = weights @ expit(difference * (result.params["x"] + oracle.u @ root[0]))

    group = np.repeat(np.arange(60), 2)
    offers = pd.DataFrame({"x": np.tile([difference, 0], 60), "z": 0, "s": group, "g": group})
    table = result.predict(offers, which="choice", alpha=0.05)
    assert_allclose(table.choice[::2], expected, atol=1e-2 if difference > 1000 else 1e-3)
    at_modes = expit(result.predict(offers)[::2])
    assert abs(at_modes - expected).max() > 0.1
    if difference < 1000:
        assert ((table.lower <= table.choice) & (table.choice <= table.upper)).all()
        limits = result.predict(offers, alpha=0.05)[["lower", "upper"]][::2]
        assert_allclose(table[["lower", "upper"]][::2], expit(limits), atol=1e-9)


def test_posterior_counts_frequency_weights_and_excludes_separated_strata():
    data = animals().assign(rare=lambda x: (x.s < 3) * x.y, n=2)
    with pytest.warns(jclogit.SeparationWarning):
        result = jclogit.clogit(ONE + " + rare", data, freq_weights="n")
    # Covariates of zero give a likelihood that is constant in the slope, as separation does.
    oracle = Integrated(data.assign(x=data.x * (data.s >= 3)), 1)
    posterior = 2 * oracle.posterior(result.params[:2].to_numpy(), get_root(result)) - oracle.prior
    expected = average_over_posterior(result, data, posterior, oracle.u)
    expected[:12] = data.y[:12]
    assert_allclose(result.predict(data, which="choice"), expected, atol=5e-4)


def test_laplace_fit_predicts_at_the_modes():
    result = jclogit.clogit(ONE, animals(), points=1)
    expected = softmax(result.predict().to_numpy().reshape(-1, 4), axis=1).ravel()
    assert_allclose(result.predict(which="choice"), expected)
