import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import jclogit
from tests.oracles import infert, study

result = jclogit.clogit("case ~ spontaneous + induced + strata(stratum)", infert())


def test_the_figures_of_rs_summary():
    lines = [" ".join(line.split()) for line in str(result.summary()).splitlines()]
    assert "Used 248 rows, 83 cases, in 83 strata" in lines
    assert "spontaneous 1.9859 0.3524 5.63 1.8e-08 7.285 3.651 to 14.536" in lines
    assert "induced 1.4090 0.3607 3.91 9.4e-05 4.092 2.018 to 8.298" in lines
    assert {
        "Likelihood ratio 53.15 2 2.9e-12",
        "Wald 31.84 2 1.2e-07",
        "Score 48.44 2 3.0e-11",
    } <= set(lines)


def test_tables():
    table = result.tidy(alpha=0.1)
    assert_allclose(table.pvalue, 2 * norm.sf(abs(result.params / result.bse)))
    assert_allclose(table.odds_ratio_lower, np.exp(result.params + norm.ppf(0.05) * result.bse))
    assert_allclose(result.odds_ratios(0.1), table.iloc[:, -3:])
    assert "90% interval" in str(result.summary(0.1))


def test_names_stay_text_in_html_and_tiny_coefficients_stay_visible():
    X, y, strata = study(one_case=True)
    frame = pd.DataFrame(
        X * [1e9, 1, 1], columns=["<script>alert(1)</script>", "a & b", "c"]
    ).assign(**{"<i>": 1})
    with pytest.warns(jclogit.AliasingWarning):
        html = jclogit.fit(frame, y, strata).summary()._repr_html_()
    assert "<script>" not in html and "<i>" not in html and "a &amp; b" in html and "e-10" in html


@pytest.mark.parametrize(
    ("options", "name"),
    [({}, "z"), ({"cov_type": "robust"}, "t"), ({"counts": True, "overdispersion": True}, "t")],
)
def test_statistic_is_named_for_its_distribution(options, name):
    fitted = jclogit.clogit("case ~ induced + strata(stratum)", infert(), **options)
    tables = [fitted.tidy(), fitted.contrast("induced"), fitted.effect("induced")]
    for table in [*tables, fitted.nlcom("induced")]:
        assert table.columns[2] == name
        assert ("df" in table) == (name == "t")
        assert_allclose(table[name], fitted.params / fitted.bse)
    assert fitted.summary().tables[0][0][3] == name
    assert_allclose(fitted.__maketables_coef_table__.t, fitted.params / fitted.bse)
