"""A formula's terms are screened whole."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import binom, chi2

import jclogit
from tests.oracles import Enumerated, study


def frame(one_case=True):
    X, y, strata = study(strata=80, sizes=(2, 5), one_case=one_case)
    g = np.array(list("abc"))[np.digitize(X[:, 1], [-0.4, 0.4])]
    h = np.where(X[:, 2] > 0, "v", "u")
    return pd.DataFrame({"y": y, "s": strata, "x": X[:, 0], "w": X[:, 2], "g": g, "h": h})


def score_statistic(d, covariates, added):
    null = Enumerated(np.column_stack(covariates), d.y, d.s).fit()[0]
    whole = Enumerated(np.column_stack(covariates + added), d.y, d.s)
    _, score, information = whole.at(np.pad(null, (0, len(added))))
    return score @ np.linalg.solve(information, score)


@pytest.mark.parametrize("one_case", [True, False])
def test_each_term_gets_one_test(one_case):
    d = frame(one_case)
    b, c, v = d.g == "b", d.g == "c", d.h == "v"
    added = {
        "g": [b, c],
        "h[T.v]": [v],
        "poly(w, 3)": [d.w, d.w**2, d.w**3],
        "poly(x, 3)": [d.x**2, d.x**3],
        "x:g": [d.x * b, d.x * c],
        "x:h[T.v]": [d.x * v],
    }
    formula = "y ~ g + h + poly(w, 3) + poly(x, 3) + x:g + x:h + strata(s)"
    table = jclogit.screen(formula, d, covariates="x").tidy()
    assert list(table.index) == list(added) and table.qvalue.notna().all()
    for name, own in added.items():
        row = table.loc[name]
        assert row.df == len(own)
        assert_allclose(row.statistic, score_statistic(d, [d.x], own), rtol=1e-6)
        if len(own) == 1:
            oracle = Enumerated(np.column_stack([d.x, *own]), d.y, d.s)
            assert_allclose(row.odds_ratio, np.exp(oracle.fit()[0][1]), rtol=1e-6)
        else:
            assert row[["z", "estimate", "odds_ratio", "odds_ratio_lower"]].isna().all()
            assert_allclose(np.log(row.pvalue), chi2.logsf(row.statistic, row.df), 0.2, 0.1)


def test_awkward_terms():
    d = frame().assign(site=lambda d: d.s % 3, twin=lambda d: d.g, b=lambda d: 1.0 * (d.g == "b"))
    d["holed"] = d.g.where(d.index != 5)
    table = jclogit.screen("y ~ C(site) + holed + g + strata(s)", d, covariates="b").tidy()
    assert list(table.status) == ["constant", "missing", "ok"] and list(table.df) == [0, 0, 1]
    assert_allclose(table.statistic["g"], score_statistic(d, [d.b], [d.g == "c"]), rtol=1e-6)
    assert list(table.pvalue.notna()) == [False, False, True] and table.estimate.isna().all()
    assert list(jclogit.screen("y ~ twin + strata(s)", d, covariates="g").status) == ["aliased"]


@pytest.mark.parametrize("reference", ["common", "rare"])
def test_the_level_holds_with_rare_levels(reference):
    """Each level has one carrier in some sets of ten, so its exposed cases are binomial."""
    sets, counts = np.array([3, 5]), np.array(list(np.ndindex(4, 6)))
    stratum, place = np.divmod(np.arange(80), 10)
    level, rank = 1 * (stratum >= 3), stratum - 3 * (stratum >= 3)
    names = np.array(["b", "c"] if reference == "common" else ["B", "c"])
    terms = {
        f"g{j}": np.where(place == (rank >= k[level]), names[level], "a")
        for j, k in enumerate(counts)
    }
    d = pd.DataFrame(terms | {"y": place == 0, "s": stratum})
    table = jclogit.screen("y ~ . + strata(s)", d).tidy()
    chance = binom.pmf(counts, sets, 0.1).prod(1)
    assert_allclose(table.statistic, ((counts - sets / 10) ** 2 / (0.09 * sets)).sum(1))

    def excess(pvalues):
        return (chance @ (pvalues[:, None] <= pvalues)) / pvalues

    assert excess(table.pvalue.to_numpy()).max() < 1.1 and table.pvalue.min() < 1e-5
    assert excess(chi2.sf(table.statistic, 2)).max() > 100
