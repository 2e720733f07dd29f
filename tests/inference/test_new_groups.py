"""Predictions for new groups, against enumeration on a dense grid of their slopes."""

import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats
from scipy.special import expit, logsumexp, softmax

import jclogit
from tests.estimation.test_slopes import FORMULA, ONE, Integrated, animals
from tests.oracles import subsets


@cache
def fit_animals(formula=FORMULA, cases=1, counts=False):
    data = animals(cases=cases)
    return jclogit.clogit(formula, data, counts=counts, points=3)


def make_new_rows(cases=1, groups=4):
    data = animals(groups, 5, cases=cases, seed=1)
    return data.assign(g=data.g + 100)


def get_root(result):
    sd = np.asarray(result.random_sd)
    values, vectors = np.linalg.eigh(np.nan_to_num(result.random_corr) * np.outer(sd, sd))
    return vectors * np.sqrt(np.maximum(values, 0))


def average_probabilities(data, beta, root, cases=1):
    """Return each row's probability of being among its stratum's `cases`, over the slopes."""
    grid = Integrated(data, len(root))
    X = data[["x", "z"]].to_numpy().reshape(-1, 4, 2)
    eta = (X @ np.asarray(beta))[..., None] + X[..., : len(root)] @ root @ grid.u.T
    sets = subsets(4, cases)
    return (sets.T @ softmax(sets @ eta, axis=1) @ np.exp(grid.prior)).ravel()


@pytest.mark.parametrize(("cases", "counts"), [(1, False), (2, False), (2, True)])
def test_probabilities_likelihood_and_concordance_are_averages(cases, counts):
    result = fit_animals(cases=cases, counts=counts)
    data = make_new_rows(cases)
    beta, root = result.params.to_numpy(), get_root(result)
    choice = average_probabilities(data, beta, root)
    probability = cases * choice if counts else average_probabilities(data, beta, root, cases)
    assert_allclose(result.predict(data, which="choice"), choice, atol=1e-5)
    assert_allclose(result.predict(data, which="probability"), probability, atol=1e-5)

    expected = logsumexp(Integrated(data, 2, counts=counts).posterior(beta, root), 1).sum()
    assert result.log_likelihood(data) == pytest.approx(expected, abs=2e-3)

    ranks, y = probability.reshape(-1, 4), data.y.to_numpy().reshape(-1, 4) > 0
    pairs = y[:, :, None] & (~np.eye(4, dtype=bool) if counts else ~y[:, None])
    expected = (ranks[:, :, None] > ranks[:, None])[pairs].mean()
    assert result.concordance(data) == pytest.approx(expected)


def test_fitted_and_new_groups_mix_in_any_row_order():
    result = fit_animals()
    fitted, new = animals().query("g < 3"), make_new_rows()
    new = new.assign(s=new.s + 1000).set_axis(new.index + 1000)
    mixed = pd.concat([fitted, new]).sample(frac=1, random_state=0)
    options = {"which": "choice", "se": True, "alpha": 0.05}
    expected = pd.concat([result.predict(part, **options) for part in (fitted, new)])
    assert_allclose(result.predict(mixed, **options).sort_index(), expected)
    expected = result.log_likelihood(fitted) + result.log_likelihood(new)
    assert result.log_likelihood(mixed) == pytest.approx(expected)
    with pytest.raises(ValueError, match="Stratum 1000 has rows of several groups"):
        result.predict(new.assign(g=new.index % 2), which="choice")


@pytest.mark.parametrize("weight", [1, 2])
def test_likelihood_of_fitted_groups_is_conditional_on_their_fitted_strata(weight):
    data = animals(steps=4)
    training, held_out = data[data.s % 4 < 2], data[data.s % 4 >= 2]
    result = jclogit.clogit(ONE, training.assign(n=weight), freq_weights="n")
    arguments = result.params.to_numpy(), get_root(result)
    oracle = Integrated(training, 1)
    posterior = weight * (oracle.posterior(*arguments) - oracle.prior) + oracle.prior
    later = Integrated(held_out.assign(s=held_out.s - 2), 1).posterior(*arguments) - oracle.prior
    expected = np.sum(logsumexp(posterior + later, 1) - logsumexp(posterior, 1))
    tolerance = 2 * 1e-3 * np.sqrt(30)  # that of two integrals over 30 groups
    assert result.log_likelihood(held_out) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("weight", [1, 2])
def test_likelihood_counts_a_fitted_stratum_once(weight):
    data = animals(steps=4)
    result = jclogit.clogit(ONE, data.assign(n=weight), freq_weights="n")

    def sum_strata(rows):
        oracle = Integrated(rows, 1)
        return oracle.posterior(result.params.to_numpy(), get_root(result)) - oracle.prior

    def integrate_groups(log_likelihood):
        return logsumexp(log_likelihood + Integrated(data, 1).prior, 1).sum()

    fitted = weight * sum_strata(data)
    tolerance = 2 * 1e-3 * np.sqrt(30)  # that of two integrals over 30 groups
    for rows in (data, data[data.s % 4 < 2]):
        expected = integrate_groups(fitted) - integrate_groups(fitted - sum_strata(rows))
        shuffled = rows.sample(frac=1, random_state=0)
        assert result.log_likelihood(shuffled) == pytest.approx(expected, abs=tolerance)

    # A second wave has the same labels and covariates, and some outcomes that differ.
    wave = data.assign(y=np.where(data.s % 2, data.y, np.roll(data.y.to_numpy(), 4)))
    expected = integrate_groups(fitted + sum_strata(wave)) - integrate_groups(fitted)
    assert result.log_likelihood(wave) == pytest.approx(expected, abs=tolerance)


def test_table_equals_its_repeated_rows():
    table_formula = ONE.replace("y ~", "cbind(2 * y, 2 - 2 * y) ~")
    table = jclogit.clogit(table_formula, animals(), points=1)
    repeated = jclogit.clogit(ONE, pd.concat([animals()] * 2), points=1)
    data = make_new_rows()
    twice = pd.concat([data, data], ignore_index=True)
    assert table.log_likelihood(data) == pytest.approx(repeated.log_likelihood(twice), abs=1e-3)
    for which in ("choice", "probability"):
        expected = repeated.predict(twice, which=which)[: len(data)]
        assert_allclose(table.predict(data, which=which), expected, atol=1e-4)


@pytest.mark.parametrize("difference", [0.1, 3, 40, 9999])
def test_share_of_two_alternatives_is_accurate_at_any_scale(difference):
    result = fit_animals(ONE)
    slope = stats.norm(result.params["x"], result.random_sd["x"])
    edges = [-12, -20 / difference, 0, 20 / difference, 12]
    expected = integrate.quad(
        lambda b: expit(-difference * b) * slope.pdf(b), -12, 12, points=np.clip(edges, -12, 12)
    )[0]
    offer = pd.DataFrame({"x": [0, difference], "z": 0.0, "s": 0, "g": -1})
    tolerance = 1e-4 if difference > 1000 else 2e-6
    assert result.predict(offer, which="choice")[0] == pytest.approx(expected, abs=tolerance)


def test_many_slopes_against_simulation():
    rng = np.random.default_rng(0)
    stratum = np.arange(4800) // 4
    group = stratum // 40
    X = rng.normal(size=(len(stratum), 5))
    utility = np.vecdot(X, rng.normal(0.3, 0.8, (30, 5))[group]) + rng.gumbel(size=len(X))
    y = (utility.reshape(-1, 4) == utility.reshape(-1, 4).max(1, keepdims=True)).ravel()
    result = jclogit.fit(X, y, stratum, random=range(5), groups=group, correlated=False, points=1)
    slopes = stats.norm.ppf(stats.qmc.Halton(5, seed=1).random(100_000))
    eta = X[:8] @ (result.params + slopes * result.random_sd).T
    choice = result.predict(X[:8], strata=[0] * 8, groups=[-1] * 8, which="choice")
    assert_allclose(choice, softmax(eta, axis=0).mean(1), atol=5e-4)
    expected = np.log(softmax(eta.reshape(2, 4, -1), axis=1)[y[:8].reshape(2, 4)].prod(0).mean())
    value = result.log_likelihood(X[:8], y[:8], stratum[:8], groups=[-1] * 8)
    assert value == pytest.approx(expected, abs=0.01)


def test_errors_of_shares_include_those_of_the_spreads():
    training = animals(16, 8)
    result = jclogit.clogit(FORMULA.replace("|", "||"), training, points=13)
    data = make_new_rows(groups=1)
    theta = np.r_[result.params, result.random_sd]
    steps = 1e-3 * np.eye(4)

    def differentiate(function, at):
        return np.array([function(at + h) - function(at - h) for h in steps]) / 2e-3

    oracle = Integrated(training, 2)
    coarse = (np.round(oracle.u / 0.2) % 2 == 0).all(1) & (np.linalg.norm(oracle.u, axis=1) < 5)
    oracle.u, oracle.prior = oracle.u[coarse], oracle.prior[coarse]
    information = -differentiate(lambda at: differentiate(oracle.at, at), theta)
    jacobian = differentiate(lambda x: average_probabilities(data, x[:2], np.diag(x[2:])), theta)
    expected = np.sqrt(np.sum(jacobian * np.linalg.solve(information, jacobian), axis=0))
    table = result.predict(data, which="choice", se=True, alpha=0.05)
    assert_allclose(table.std_error, expected, rtol=0.01)
    assert ((table.lower < table.choice) & (table.choice < table.upper)).all()


def test_separated_rows_stay_certain():
    data = animals().assign(rare=lambda x: (x.s < 5) * x.y)
    with pytest.warns(jclogit.SeparationWarning):
        result = jclogit.clogit("y ~ x + z + rare + (0 + x | g) + strata(s)", data)
    new = make_new_rows().assign(rare=lambda x: (x.s == 0) * x.y)
    expected = average_probabilities(new, result.params[:2], get_root(result))
    expected[:4] = new.y[:4]
    assert_allclose(result.predict(new, which="choice"), expected, atol=1e-5)
    assert result.log_likelihood(new) == pytest.approx(result.log_likelihood(new[4:]))
    assert result.log_likelihood(new.assign(rare=(new.s == 0) * (1 - new.y))) == -np.inf


def test_group_without_informative_strata_is_new():
    data = animals()
    data.loc[data.g == 0, "y"] = 0
    result = jclogit.clogit(ONE, data, points=1)
    own = data.query("g == 0")
    expected = average_probabilities(own, result.params, get_root(result))
    assert_allclose(result.predict(which="choice")[own.index], expected, atol=1e-5)
    assert_allclose(result.predict(own, which="choice"), expected, atol=1e-5)


def test_new_groups_option_ignores_fitted_labels():
    data = animals()
    result = jclogit.clogit(ONE, data, points=17)
    assert result.log_likelihood(data, new_groups=True) == pytest.approx(result.llf, abs=5e-3)
    renamed = data.assign(g=data.g + 100)
    expected = result.predict(renamed, which="probability")
    assert_allclose(result.predict(which="probability", new_groups=True), expected)
    assert result.concordance(data, new_groups=True) == result.concordance(renamed)
    with pytest.raises(ValueError, match="only to a fit with random slopes"):
        jclogit.clogit("y ~ x + strata(s)", data).predict(data, new_groups=True)


def test_slopes_without_groups_hold_nothing_of_them():
    sizes = []
    for group_count in (10, 40):
        data = animals(group_count).assign(g=lambda x: pd.Categorical("ANIMAL" + x.g.astype(str)))
        result = jclogit.clogit(ONE, data, points=1)
        slopes = result._estimates.slopes.without_groups()
        assert b"ANIMAL" not in pickle.dumps(slopes)
        sizes.append(len(pickle.dumps(slopes)))
    assert sizes[0] == sizes[1]

    small = replace(result, _estimates=replace(result._estimates, slopes=slopes))
    assert str(small.summary()) == str(result.summary())
    with pytest.raises(ValueError, match="Pass new_groups=True"):
        small.predict(data)
    options = {"which": "choice", "alpha": 0.05, "new_groups": True}
    assert_allclose(small.predict(data, **options), result.predict(data, **options))
    for request in (small.group_slopes, lambda: small.random_effects):
        with pytest.raises(ValueError, match="needs the data"):
            request()


def test_predictions_for_new_groups_need_no_labels():
    result = fit_animals()
    new = make_new_rows()
    unlabelled = new.drop(columns="g")
    expected = average_probabilities(new, result.params, get_root(result))
    shares = result.without_data().predict(unlabelled, which="choice", new_groups=True)
    assert_allclose(shares, expected, atol=1e-4)
    options = {"reference": {"x": 0}, "alpha": 0.05}
    assert_allclose(
        result.predict(unlabelled, new_groups=True, **options), result.predict(new, **options)
    )
