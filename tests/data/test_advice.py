"""Each error's advice is followed here, and leads to the right model."""

import warnings
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import logsumexp
from scipy.stats import nchypergeom_fisher

import jclogit
from jclogit import clogit
from tests.oracles import Enumerated, maximize, reference, same

data = reference("one_to_m")


def refusal(formula, frame, **options):
    with pytest.raises(ValueError) as caught:
        clogit(formula, frame, **options)
    return str(caught.value)


def test_no_value_is_guessed_to_be_the_case():
    frame = data.assign(y=np.where(data.y, "Yes", "No"))
    message = refusal("y ~ x + strata(set)", frame)
    assert "I(y == VALUE)" in message and "== '" not in message
    same(clogit("I(y == 'Yes') ~ x + strata(set)", frame), clogit("y ~ x + strata(set)", data))


def test_ranks_become_successive_choices():
    rng = np.random.default_rng(0)
    x, orders = rng.standard_normal((40, 3)), np.array([*permutations([1, 2, 3])])
    rank = orders[rng.integers(6, size=40)]
    frame = pd.DataFrame({"x": x.ravel(), "rank": rank.ravel(), "set": np.arange(120) // 3})
    message = refusal("rank ~ x + strata(set)", frame)
    assert "each successive choice a stratum" in message and "counts" not in message
    choices = pd.concat(frame[frame["rank"] >= k].assign(step=k) for k in (1, 2))
    ranked = np.take_along_axis(x, rank.argsort(1), 1)
    best, _ = maximize(
        lambda b: sum((b * ranked[:, k] - logsumexp(b * ranked[:, k:], 1)).sum() for k in (0, 1)),
        [0.0],
    )
    assert_allclose(
        clogit("I(rank == step) ~ x + strata(set, step)", choices).params, best, atol=1e-6
    )
    assert "counts=True" in refusal("y ~ x + strata(set)", reference("days"))


def test_follow_up_becomes_risk_sets():
    frame = data.assign(time=data.age, status=data.z)
    assert "designs.risk_sets(" in refusal("Surv(time, status) ~ x + strata(set)", frame)
    frame["time"] += 1e-6 * frame.index
    events = frame[frame.status == 1][["set", "time"]].rename(columns={"time": "at"})
    cohort = frame.rename(columns={"set": "pair"})
    with warnings.catch_warnings(action="ignore"):  # of the last at risk, who have no control
        risk = jclogit.designs.risk_sets(
            cohort, exit="time", event="status", match="pair", controls=None
        )

    at_risk = [(frame.set == row.set) & (frame.time >= row.at) for row in events.itertuples()]
    at_risk, x = np.array(at_risk), frame.x.to_numpy()

    def cox(b):
        return b[0] * x[frame.status == 1].sum() - np.log(at_risk @ np.exp(b[0] * x)).sum()

    found = clogit("case ~ x + strata(set)", risk)
    assert_allclose(found.params, maximize(cox, [0.0])[0], atol=1e-6)


@pytest.mark.parametrize("option", ["freq_weights", "sampling_weights"])
def test_a_table_takes_trials(option):
    table = pd.DataFrame({"y": [1, 1, 0, 0], "x": [1, 0, 1, 0], "n": [20, 5, 10, 20], "s": 0})
    message = refusal("y ~ x + strata(s)", table, **{option: "n"})
    assert "y * n as the outcome with trials=n" in message
    assert ("offset" in message) == (option == "sampling_weights")
    ratio = brentq(lambda r: nchypergeom_fisher.mean(55, 30, 25, r) - 20, 1, 50)
    found = clogit("y * n ~ x + strata(s)", table, trials="n")
    assert_allclose(np.exp(found.params), ratio)


def test_labels_that_start_again_in_each_cluster():
    frame = data.assign(step=data.set % 5)
    assert "strata(site, set)" in refusal("y ~ x + strata(step)", frame, cluster="site")
    expected = clogit("y ~ x + strata(set)", data, cluster="site")
    same(clogit("y ~ x + strata(site, step)", frame, cluster="site"), expected)
    frame = frame.assign(a=data.site % 4, b=data.site // 4)
    assert "interaction(a, b)" in refusal("y ~ x + strata(set)", frame, cluster=frame[["a", "b"]])
    same(clogit("y ~ x + cluster(interaction(a, b)) + strata(set)", frame), expected)


def test_an_interval_of_no_length_and_no_event_is_left_out():
    frame = pd.DataFrame({"n": [3, 1, 0], "x": [1, 0, 1], "days": [10, 10, 0], "s": 0})
    formula = "n ~ x + offset(log(days)) + strata(s)"
    result = clogit(formula, frame, counts=True)
    assert_allclose(np.exp(result.params), 3)
    assert result.tally == (2, 4, 1, 1, 0, 0, 0) and "No time at risk" in str(result.summary())
    assert "needs time at risk" in refusal(formula, frame.assign(n=1), counts=True)


@pytest.mark.parametrize("form", ["{}", "{:.8g}", "{:.9g}", "{:.15g}"])
def test_a_float32_total_that_came_as_text_is_aliased(form):
    a, b = np.random.default_rng(0).normal(25, 5, (2, len(data))).astype(np.float32)
    X = np.array(
        [[float(str(v) if form == "{}" else form.format(v)) for v in x] for x in (a, b, a + b)]
    ).T
    with pytest.warns(jclogit.AliasingWarning, match="x2"):
        result = jclogit.fit(X, data.y, data.set)
    assert_allclose(result.params[:2], Enumerated(X[:, :2], data.y, data.set).fit()[0], rtol=1e-6)
