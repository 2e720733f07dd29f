"""Random slopes, against integrals over a fixed grid of a likelihood that is enumerated."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, stats
from scipy.special import logsumexp

import jclogit
from jclogit.cli import main
from tests.oracles import ROOT, draw, same, subsets

FORMULA = "y ~ x + z + (0 + x + z | g) + strata(s)"
ONE = "y ~ x + z + (0 + x | g) + strata(s)"


def animals(groups=30, steps=6, n=4, cases=1, spread=(1.0, 0.8), seed=0):
    rng, rows = np.random.default_rng(seed), np.arange(groups * steps * n)
    data = pd.DataFrame(rng.standard_normal((len(rows), 3)), columns=["x", "z", "w"])
    data = data.assign(s=rows // n, g=rows // (steps * n), w=data.w / 3)
    own = rng.multivariate_normal(
        [0.7, -0.4], [[1, 0.5], [0.5, 1]] * np.outer(*[spread] * 2), groups
    )
    eta = np.vecdot(data[["x", "z"]].to_numpy(), own[data.g]) + data.w.to_numpy()
    return data.assign(y=draw(rng, eta, *np.tile([[n], [cases]], groups * steps)))


class Integrated:
    """The trapezoid rule in standard normal effects, which adapts to nothing."""

    def __init__(self, data, q, offset=False, counts=False):
        axis = np.linspace(-6, 6, 61 if q > 1 else 241)
        self.u = np.stack(np.meshgrid(*[axis] * q), -1).reshape(-1, q)
        self.prior = stats.norm.logpdf(self.u).sum(1) + q * np.log(axis[1] - axis[0])
        shape = data.g.nunique(), -1, (data.s == 0).sum()
        self.X = data[["x", "z"]].to_numpy().reshape(*shape, 2)
        self.y, self.offset = (x.to_numpy().reshape(shape) for x in (data.y, data.w * offset))
        self.sets = subsets(shape[2], 1 if counts else self.y[0, 0].sum())
        self.events = self.y.sum(2)[..., None] if counts else 1

    def posterior(self, beta, L):
        eta = (self.X @ beta + self.offset)[..., None] + self.X[..., : len(L)] @ L @ self.u.T
        each = (self.y[..., None] * eta).sum(2) - self.events * logsumexp(self.sets @ eta, 2)
        return each.sum(1) + self.prior

    def at(self, theta):
        """The coefficients, the spreads and any correlation."""
        sd, r = theta[2:4], theta[4] if len(theta) > 4 else 0
        L = sd[:, None] * np.array([[1, 0], [r, np.sqrt(1 - r**2)]])[: len(sd), : len(sd)]
        return logsumexp(self.posterior(theta[:2], L), 1).sum()

    def check(self, result, tolerance):
        table = result.spreads()
        theta, errors = np.r_[result.params, table.estimate], np.r_[result.bse, table.std_error]
        steps = np.diag(errors / 100)
        slope = np.array([self.at(theta + h) - self.at(theta - h) for h in steps]) / 2
        bend = np.zeros_like(steps)
        for i, j in zip(*np.triu_indices(len(steps))):
            a, b = steps[i] + steps[j], steps[i] - steps[j]
            each = self.at(theta + b) + self.at(theta - b) - self.at(theta + a) - self.at(theta - a)
            bend[i, j] = bend[j, i] = each / 4
        covariance = np.linalg.inv(bend) / 100**2  # in our own errors
        assert result.converged and abs(result.llf - self.at(theta)) < 3 * tolerance
        assert abs(100 * covariance @ slope).max() < tolerance
        assert_allclose(np.sqrt(covariance.diagonal()), 1, atol=tolerance)


def test_bison_equal_glmmtmbs():
    formula = "used ~ forest + biomass + pmeadow + (0 + forest + biomass || dyad) + strata(step)"
    result = jclogit.clogit(formula, pd.read_csv(ROOT / "examples/bison.csv"), points=1)
    assert_allclose(result.params, [-1.5083, 1.4368, -6.6326], atol=5e-4)
    assert_allclose(result.bse, [0.3229, 0.6306, 0.7677], atol=2e-4)
    assert_allclose(result.random_sd, [0.3103, 0.9954], atol=2e-4)
    assert result.random_corr.loc["forest", "biomass"] == 0 and result.points == 1


def test_correlated_slopes_against_a_grid():
    data = animals(groups=16, steps=14)
    Integrated(data, 2).check(jclogit.clogit(FORMULA, data, points=21), 3e-3)


@pytest.mark.parametrize("kind", ["one case", "several cases", "counts"])
def test_the_default_refines_what_laplace_gets_wrong(kind):
    data, counts = animals(120, 3, cases=1 + (kind != "one case"), spread=(2, 0)), kind == "counts"
    data["y"] *= 1 + counts * (data.s % 2)
    result, rough = (
        jclogit.clogit(ONE, data, offset="w", counts=counts, points=k) for k in (None, 1)
    )
    Integrated(data, 1, offset=True, counts=counts).check(result, 0.05)
    assert abs(rough.llf - result.llf) > 1
    assert f"points={result.points} " in str(result.summary())


def test_four_slopes_whose_integral_is_a_product():
    """Each stratum varies in one column, so each slope could be fitted alone."""
    data = animals(40, 24, spread=(1.2, 0))
    parts = {f"x{k}": data.x * (data.s % 4 == k) for k in range(4)}
    X = pd.DataFrame(parts)
    result = jclogit.fit(X, data.y, data.s, random=list(parts), groups=data.g, correlated=False)
    assert "spherical-radial" in str(result.summary())
    for k, name in enumerate(parts):
        own = data[data.s % 4 == k]
        alone = jclogit.fit(own.x, own.y, own.s, random=0, groups=own.g, points=25)
        assert abs(result.params[name] - alone.params.iloc[0]) < 0.05 * alone.bse.iloc[0]
        assert result.random_sd[name] == pytest.approx(alone.random_sd.iloc[0], abs=0.02)
        assert result.bse[name] == pytest.approx(alone.bse.iloc[0], rel=0.02)


def test_arrays_tables_weights_and_shuffled_rows_agree():
    data = animals(cases=2)
    expected = jclogit.clogit(FORMULA, data)
    rows = data.sample(frac=1, random_state=0)
    options = {"random": [0, "x1"], "groups": [f"g{g:02}" for g in rows.g]}
    arrays = jclogit.fit(rows[["x", "z"]].to_numpy(), rows.y, rows.s, **options)
    same(arrays, expected, 1e-5)
    assert_allclose(arrays.random_effects, expected.random_effects, atol=1e-5)
    predicted = arrays.predict(rows[["x", "z"]].to_numpy(), groups=options["groups"])
    assert_allclose(predicted, expected.predict()[rows.index], atol=1e-4)
    twice = pd.concat([data, data.assign(s=data.s + 1000)])
    weighted = jclogit.clogit(ONE, data.assign(n=2), freq_weights="n", points=1)
    same(weighted, jclogit.clogit(ONE, twice, points=1), 1e-4)
    table = jclogit.clogit(ONE.replace("y ~", "cbind(2 * y, 2 - 2 * y) ~"), data, points=1)
    same(table, jclogit.clogit(ONE, pd.concat([data, data]), points=1), 1e-4)


def test_sparse_columns_and_several_devices():
    data = animals(60, 90)
    rare = sparse.random_array((len(data), 26), density=0.05, random_state=0)
    X, options = sparse.hstack([data[["x"]], rare], "csr"), {"random": 0, "groups": data.g}
    result = jclogit.fit(X, data.y, data.s, **options, points=1)
    assert result._data.full.tiles.sparse
    same(result, jclogit.fit(X.toarray(), data.y, data.s, **options, points=1, devices="all"), 1e-4)


def test_each_groups_slopes_and_predictions():
    data = animals(steps=40, spread=(1, 0))
    result, oracle = jclogit.clogit(ONE, data), Integrated(data, 1)
    sd, own = result.random_sd["x"], result.group_slopes().loc["x"]
    chance = np.exp(found := oracle.posterior(result.params.to_numpy(), np.array([[sd]])))
    chance, b = chance / chance.sum(1, keepdims=True), sd * oracle.u[:, 0]
    assert_allclose(result.random_effects.x, b[found.argmax(1)], atol=0.03)
    assert_allclose(own.std_error, np.sqrt(chance @ b**2 - (chance @ b) ** 2), rtol=0.1)

    eta = own.estimate.to_numpy()[data.g] * data.x + result.params.z * data.z
    chances = np.exp(eta) / np.exp(eta).groupby(data.s).transform("sum")
    assert_allclose(result.predict(), eta)
    assert_allclose(result.residuals(), data.y - chances, atol=1e-12)
    assert result.concordance() == pytest.approx(
        np.mean(eta.groupby(data.s).rank()[data.y == 1] - 1) / 3
    )
    new = pd.DataFrame({"x": 1.0, "z": 0.0, "g": [3, 999, None]})
    expected = [own.iloc[3, :2], [result.params.x, np.hypot(sd, result.bse.x)], [np.nan] * 2]
    assert_allclose(pickle.loads(pickle.dumps(result)).predict(new, se=True), expected)
    with pytest.raises(ValueError, match="another spelling"):
        result.predict(new.assign(g="3"))


def test_a_spread_of_zero_is_a_result():
    data = animals(1, 20)
    data = pd.concat([data.assign(g=k, s=data.s + 100 * k) for k in range(8)])
    result, plain = (jclogit.clogit(x, data) for x in (FORMULA, "y ~ x + z + strata(s)"))
    same(result, plain, 1e-4)
    assert not result.random_sd.any() and result.lr_test(plain).pvalue == 1
    assert (result.spreads().lower[:2] == 0).all() and (result.spreads().upper[:2] < 1).all()


def test_likelihood_ratios_respect_the_boundary():
    data = animals(spread=(0.5, 0.5))
    terms = "", "+ (0 + x | g)", "+ (0 + x | g) + (0 + z | g)", "+ (0 + x + z | g)", "+ (0 + z | g)"
    none, one, two, both, other = (
        jclogit.clogit(f"y ~ x + z {x} + strata(s)", data) for x in terms
    )
    for large, small, weights in [
        (one, none, [0.5, 0]),
        (two, none, [0.5, 0.25]),
        (both, one, [0.5, 0.5]),
    ]:
        statistic = 2 * (large.llf - small.llf)
        assert small.lr_test(large).pvalue == pytest.approx(
            weights @ stats.chi2.sf(statistic, [1, 2])
        )
    # Bartlett's factor for a correlation in 30 groups is 30 / 27.5.
    expected = stats.chi2.sf(2 * (both.llf - two.llf) * 27.5 / 30, 1)
    assert two.lr_test(both).pvalue == pytest.approx(expected, abs=0.005)
    assert both.aic == pytest.approx(10 - 2 * both.llf)
    with pytest.raises(ValueError, match="not nested"):
        one.lr_test(jclogit.clogit("y ~ x + z + w + (0 + z | g) + strata(s)", data))
    with pytest.raises(ValueError, match="not nested"):
        other.lr_test(jclogit.clogit(FORMULA, data.assign(g=data.g // 2)))


def test_aliasing_separation_and_missing_values():
    data = animals()
    data["a"], data["rare"] = data.s % 3, (data.s < 5) * data.y
    data.loc[data.s == 50, "g"] = np.nan
    with pytest.warns(jclogit.JclogitWarning) as caught:
        result = jclogit.clogit("y ~ x + z + a + rare + (0 + x + a | g) + strata(s)", data)
    assert len(caught) == 3 and (result.aliased, result.separated) == (["a"], ["rare"])
    expected = jclogit.clogit(ONE, data[data.s >= 5].dropna())
    assert_allclose(result.params[:2], expected.params, atol=1e-5)
    assert_allclose(result.random_sd, [expected.random_sd["x"], np.nan], atol=1e-5)


def test_a_covariate_that_decides_every_group_has_no_spread():
    data = animals()
    data["y"] = (data.x * (1 - data.g % 2 * 2)).groupby(data.s).rank() == 1
    with pytest.warns(jclogit.ConvergenceWarning, match="remove that random slope"):
        assert not jclogit.clogit(ONE, data).converged


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ("(1 | g)", {}, "random intercept cancels.*Leave it out"),
        ("(x || g)", {}, r"random intercept cancels.*write \(0 \+ x \|\| g\)"),
        ("(0 + x | y)", {}, "splits a stratum"),
        ("(0 + x | g) + (0 + z | s)", {}, "one grouping"),
        ("(0 + x | g/s)", {}, "one grouping"),
        ("z:(0 + x | g)", {}, "term of their own"),
        ("(0 + x | g) + (0 + x | g)", {}, "each given once"),
        ("(0 + g | g)", {}, "constant within strata"),
        ("(0 + x | g)", {"subset": "g == 0"}, "at least two groups"),
        ("(0 + x | g)", {"firth": True}, "Random slopes cannot be used with firth"),
        ("(0 + x | g)", {"cluster": "g"}, "Random slopes cannot be used with sandwich"),
        ("(0 + x | g)", {"dtype": "float32"}, "Random slopes cannot be used with float32"),
        ("(0 + x + z + w | g)", {"points": 99}, "limit is 32,768"),
        ("(0 + x + I(2 * x) || g)", {}, r"spread of I\(2 \* x\) cannot be told"),
        ("(0 + I(1e100 * x) | g)", {}, "limits are 1e-30 and 1e30"),
        ("(0 + x | g)", {"freq_weights": np.full(720, 10**10)}, r"at most 1e\+11 cases"),
        ("I(1 * y) + (0 + x | g)", {}, "Separation: the other terms"),
        ("z", {"points": 3}, "only to random slopes"),
    ],
)
def test_refusals(terms, options, message):
    with pytest.raises(ValueError, match=message):
        jclogit.clogit(f"y ~ x + {terms} + strata(s)", animals(), **options)


def test_what_does_not_apply_says_so():
    result = jclogit.clogit(ONE, data := animals())
    for job in ("bootstrap", "influence", "scores", "goodness_of_fit", "score_test"):
        with pytest.raises(ValueError, match="not available with random slopes"):
            getattr(result, job)()
    for job in (jclogit.penalized_path, jclogit.screen, jclogit.exact.infer):
        with pytest.raises(ValueError, match="only by clogit"):
            job(ONE, data)


def test_the_command_line_and_the_plot(tmp_path, capsys):
    (data := animals()).to_csv(tmp_path / "d.csv", index=False)
    result = jclogit.clogit(FORMULA, data, points=1)
    main(["fit", str(tmp_path / "d.csv"), FORMULA, "--points=1", "--format=json", "--no-cache"])
    found = [row["estimate"] for row in json.loads(capsys.readouterr().out)["spreads"]]
    assert_allclose(found, result.spreads().estimate, rtol=1e-5)
    drawn = jclogit.plots.random_slopes(result, "z").lines[0].get_xdata()
    assert_allclose(drawn, np.sort(result.params.z + result.random_effects.z))


def test_an_outlier_does_not_hold_the_spread_at_zero():
    data = animals(20, 12, spread=(1, 0))
    data.loc[data.index[data.y == 0][0], "x"] = 1_000
    result, oracle = jclogit.clogit(ONE, data), Integrated(data, 1)
    top = optimize.minimize(lambda x: -oracle.at(x), [0.7, -0.4, 1], method="Nelder-Mead")
    table = result.spreads()
    theta, errors = np.r_[result.params, table.estimate], np.r_[result.bse, table.std_error]
    assert (abs(theta - top.x) < 0.2 * errors).all()


def test_three_points_that_agree_with_one_prove_little():
    data = animals(60, 4, spread=(2.5, 0), seed=3)
    result = jclogit.clogit(ONE, data)
    assert result.llf == pytest.approx(
        Integrated(data, 1).at(np.r_[result.params, result.random_sd]), abs=0.15
    )


def test_slopes_by_a_property_of_the_groups():
    data = animals().assign(odd=lambda d: d.g % 2)
    formula = "y ~ x:C(odd) + (0 + x:C(odd) | g) + strata(s)"
    with pytest.raises(ValueError, match=r"correlation of x:C\(odd\)\[0\] and .* with \|\| for"):
        jclogit.clogit(formula, data)
    result = jclogit.clogit(formula.replace("|", "||"), data, points=1)
    for k, own in data.groupby("odd"):
        alone = jclogit.clogit("y ~ x + (0 + x | g) + strata(s)", own, points=1)
        assert result.random_sd.iloc[k] == pytest.approx(alone.random_sd["x"], abs=1e-4)


def test_a_slopes_mean_is_found_however_it_is_spelled():
    data = animals()
    result = jclogit.clogit("y ~ x:z + (0 + z:x + w | g) + strata(s)", data, points=1)
    slopes = result.group_slopes().estimate.unstack(0)[result.random_effects.columns]
    assert_allclose(
        (slopes - result.random_effects)[["z:x", "w"]], [[result.params["x:z"], 0]] * 30
    )
    with pytest.raises(ValueError, match="no one mean"):
        jclogit.clogit("y ~ ns(x, df=2) + (0 + x | g) + strata(s)", data, points=1).group_slopes()


def test_groups_are_not_mixed_up_by_references_or_pooling():
    result = jclogit.clogit(ONE, data := animals())
    with pytest.raises(ValueError, match="Drop g from reference"):
        result.predict(data, reference={"x": 0, "g": 5})
    with pytest.raises(ValueError, match="different models"):
        jclogit.pool([result, jclogit.clogit(ONE, data.assign(g=data.g // 2))])
    with pytest.raises(ValueError, match="different options"):
        jclogit.pool([result, jclogit.clogit(ONE, data, points=1)])
