"""A paper's table, against cross-tabulations and refits."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.stats import chi2

import jclogit
from tests.oracles import infert

data = infert().assign(old=lambda d: d.age > 31, a=lambda d: 1 * (d.induced > 0))


def fit(terms, frame=data, **options):
    return jclogit.clogit(f"case ~ {terms} + strata(stratum)", frame, **options)


def spelled(result):
    return ["{:.2f} ({:.2f} to {:.2f})".format(*row) for row in np.asarray(result.odds_ratios())]


@pytest.mark.parametrize("coding", ["C(induced)", "C(induced, contr.sum)"])
@pytest.mark.parametrize("firth", [False, True])
def test_levels_counts_and_ratios(coding, firth):
    frame = data.assign(n=1 + data.stratum % 2, case=data.case * (data.stratum > 3))
    options = {"freq_weights": "n", "firth": firth}
    table = jclogit.table(fit(f"spontaneous + {coding}", frame, **options), terms="induced")
    used = frame[frame.stratum > 3]
    counts = pd.crosstab(used.induced, used.case, used.n, aggfunc="sum", margins=True)
    assert (
        table[["Cases", "Controls"]].astype(int).values.tolist() == counts[[1, 0]].values.tolist()
    )
    expected = spelled(fit("spontaneous + C(induced)", frame, **options))[1:]
    assert table.Ratio["induced"].tolist() == ["1 (reference)", *expected]


def format_pvalue(result, name):
    return f"{result.pvalues[name]:.3f}"


def get_trend(result, trend):
    return jclogit.table(result, trend=trend).Ratio["dose", "p for trend"]


doses = data.assign(
    dose=data.induced.map({0: "5 mg", 1: "10 mg", 2: "20 mg"}), mg=5 * 2**data.induced
)
MILLIGRAMS = {"5 mg": 5, "10 mg": 10, "20 mg": 20}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"firth": True},
        {"cov_type": "robust", "freq_weights": "parity"},
        {"counts": True, "overdispersion": True},
    ],
)
def test_trend_equals_the_refit_with_scores(options):
    frame = doses.assign(z=doses.index % 5, dose=doses.mg)
    expected = format_pvalue(fit("z + dose", frame, **options), "dose")
    assert 0.01 < float(expected) < 0.99
    for coding in ("C(dose)", "C(dose, contr.sum)"):
        assert get_trend(fit(f"z + {coding}", frame, **options), "dose") == expected


def test_trend_without_data_is_the_least_squares_slope():
    levels = fit("C(dose)", data.assign(dose=data.induced))
    weights = np.linalg.solve(levels.cov_params(), [1, 2])
    expected = chi2.sf((weights @ levels.params) ** 2 / (weights @ [1, 2]), 1)
    for result in (levels.without_data(), jclogit.pool([levels, levels], df=np.inf)):
        assert get_trend(result, "dose") == f"{expected:.3f}"


def test_text_levels_need_scores_by_name():
    result = fit("dose", doses)
    for trend in ("dose", {"dose": [5, 10, 20]}):
        with pytest.raises(ValueError, match="Give each level's score by name"):
            jclogit.table(result, trend=trend)
    with pytest.raises(ValueError, match="a score for '20mg'"):
        jclogit.table(result, trend={"dose": {"5 mg": 5, "10 mg": 10, "20mg": 20}})
    with pytest.raises(ValueError, match="at least two"):
        jclogit.table(result, trend={"dose": {"5 mg": 5}})
    assert get_trend(result, {"dose": MILLIGRAMS}) == format_pvalue(fit("mg", doses), "mg")


def test_missing_level_is_left_out_of_a_trend():
    frame = doses.assign(absent=doses.index % 4 == 0)
    labels = frame.dose.mask(frame.absent, "missing")
    frame["dose"] = pd.Categorical(labels, [*MILLIGRAMS, "missing"], ordered=True)
    result = fit("dose", frame)
    assert "p for trend" not in jclogit.table(result).loc["dose"].index
    with pytest.raises(ValueError, match="not numbers"):
        jclogit.table(result, trend="dose")
    line = fit("absent + mg", frame.assign(mg=frame.mg * ~frame.absent))
    for scores in (MILLIGRAMS, [5, 10, 20, None]):
        assert get_trend(result, {"dose": scores}) == format_pvalue(line, "mg")


def test_trend_over_intervals_survives_a_separated_level():
    frame = data.assign(dose=data.induced.mask((data.index > 245), 3))
    with pytest.warns(jclogit.SeparationWarning):
        result = fit("dose", frame.assign(dose=pd.cut(frame.dose, [-1, 0, 1, 2, 9])))
    assert get_trend(result, "dose") == format_pvalue(fit("dose", frame), "dose")


@pytest.mark.parametrize("terms", ["C(induced) + C(induced):old", "C(induced):old"])
def test_each_subgroup_has_its_own_counts_and_trend(terms):
    with pytest.warns(jclogit.AliasingWarning):
        table = jclogit.table(fit(terms), by="old", trend="induced")
    for old, group in data.groupby("old"):
        expected = pd.crosstab(group.induced, group.case, margins=True)[[1, 0]]
        actual = table[[f"{old}: Cases", f"{old}: Controls"]].drop("p for trend", level=1)
        assert actual.astype(int).values.tolist() == expected.values.tolist()
        line = fit("induced:old")
        assert table[str(old)].iloc[3] == f"{line.pvalues.iloc[int(old)]:.3f}"


def test_subgroup_counts_of_an_indicator_and_none_of_a_number():
    table = jclogit.table(fit("(a + spontaneous):old"), by="old")
    assert table["True: Cases"].tolist() == [str(data.query("old and a").case.sum()), "", ""]


def test_forest_draws_unrounded_ratios_of_any_selection():
    result = fit("C(spontaneous) + a")
    table = jclogit.table(result, digits=1)
    expected = result.odds_ratios().to_numpy()
    selections = [
        (table.iloc[[3, 2, 1]].rename(columns={"Ratio": "OR"}), expected[::-1]),
        (table.loc["spontaneous"].iloc[1:], expected[:2]),
        (table.Ratio.iloc[1:4].reset_index(drop=True), expected),
        (
            pd.concat([table.iloc[[3]], pickle.loads(pickle.dumps(table)).iloc[[1]]]),
            expected[[2, 0]],
        ),
    ]
    for selection, ratios in selections:
        ax = jclogit.plots.forest(selection, Figure().subplots())
        assert_allclose(ax.lines[0].get_xdata(), ratios[:, 0], rtol=1e-12)
        assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], ratios[:, 1:], 1e-12)
    edited = table.copy()
    edited.iloc[1, 2] = "2.0 (1.0 to 4.0)"
    for text in (edited, pd.read_csv(io.StringIO(table.to_csv()), index_col=[0, 1])):
        with pytest.raises(ValueError, match="unrounded ratios"):
            jclogit.plots.forest(text, Figure().subplots())


def test_subgroups_by_an_interaction_or_by_separate_fits():
    young, old = (fit("spontaneous + a", subset=x) for x in ("~old", "old"))
    p = chi2.sf((young.params - old.params) ** 2 / (young.bse**2 + old.bse**2), 1)
    for table in (
        jclogit.table({"False": young, "True": old}, subgroups=True),
        jclogit.table(fit("(spontaneous + a):old"), by="old"),
    ):
        assert table["False"].tolist()[:2] == spelled(young) and table["True"].tolist()[
            :2
        ] == spelled(old)
        assert_allclose(table["p for difference"].iloc[:2].astype(float), p, atol=5e-4)
    with pytest.raises(ValueError, match="share 113 rows"):
        jclogit.table({"All": fit("a"), "Old": old}, subgroups=True)


def test_different_rows_are_reported_and_the_advice_evens_them():
    frame = data.assign(spontaneous=data.spontaneous.mask(data.index % 9 == 0))
    with pytest.warns(jclogit.MissingDataWarning):
        a, b = fit("a", frame), fit("a + spontaneous", frame)
    with pytest.warns(jclogit.JclogitWarning, match=f"different rows, 248 and {b.used.sum()}"):
        assert "B: Cases" in jclogit.table({"A": a, "B": b})
    same = fit("a", frame, subset=a.used & b.used)
    assert list(jclogit.table({"A": same, "B": b})) == ["Cases", "Controls", "A", "B"]


def test_curves_separation_pools_and_arrays():
    with pytest.warns(jclogit.SeparationWarning):
        result = fit(
            "ns(spontaneous, knots=[1]) + rare", data.assign(rare=data.case * (data.stratum < 5))
        )
    assert jclogit.table(result).Ratio.tolist() == ["p < 0.001", "∞", ""]
    arrays = jclogit.fit(data[["a"]].to_numpy(), data.case, data.stratum)
    expected = [["36", "69", *spelled(arrays)], ["83", "165", ""]]
    assert jclogit.table(arrays).values.tolist() == expected
    pooled = jclogit.pool([arrays, arrays], df=np.inf)
    assert jclogit.table(pooled).values.tolist() == expected


def test_labels_stay_text_and_the_forest_draws_the_table():
    frame = data.assign(g=data.induced.map({0: "$a$", 1: "<b>", 2: "=1+1"}))
    results = {"=Crude": fit("g", frame), "Adjusted": fit("g + spontaneous", frame)}
    table = jclogit.table(results, labels={"g": "@home"})
    assert table.index[2] == (" @home", " =1+1") and "<b>" not in table.to_html()
    ax = jclogit.plots.forest(table, Figure().subplots())
    ax.figure.canvas.draw()
    assert_allclose(ax.lines[1].get_xdata(), [1, *np.exp(results["Adjusted"].params)], rtol=1e-12)
    assert {*table.Adjusted} <= {text.get_text() for text in ax.texts}


def test_no_level_is_compared_with_a_reference_that_is_not_identified():
    with pytest.warns(jclogit.AliasingWarning):
        table = jclogit.table(fit("C(induced, levels=[9, 0, 1, 2])"))
    assert table.Ratio["induced"].tolist() == ["1 (reference)", *["not estimable"] * 3]


def test_subgroups_keep_a_terms_units_and_levels_keep_their_names():
    frame = data.assign(e=data.age, g=data.induced.map({0: "none", 1: "one", 2: "on"}))
    table = jclogit.table(fit("I(spontaneous / 2) + I(spontaneous / 2):old"), by="old")
    assert table["True"].iloc[0] == spelled(fit("I(spontaneous / 2)", subset="old"))[0]
    assert list(
        jclogit.table(fit("g + g:I(e - 30)", frame.assign(e=frame.spontaneous)))
        .loc["g × e - 30"]
        .index
    ) == ["none", "on", "one"]
    cut = "relevel(cut(spontaneous, [-1, 0, 1, 2]), ref='(0, 1]')"
    assert jclogit.table(fit(cut)).Ratio.iloc[1] == "1 (reference)"


def test_counts_are_shared_only_where_they_agree():
    table = jclogit.table({"A": fit("a"), "B": fit("a", data.assign(a=1 - data.a))})
    assert table[["A: Cases", "B: Cases"]].iloc[0].tolist() == ["36", "47"]
    frame = data.set_axis([0] * len(data))
    halves = {x: fit("a", frame, subset=x) for x in ("old", "~old")}
    assert jclogit.table(halves, subgroups=True).iloc[0, -1]


def test_maketables_takes_results():
    import maketables

    result = fit("spontaneous + a")
    table = maketables.ETable(
        [result.for_maketables()], coef_fmt="ratio:.2f (ratio_lower:.2f, ratio_upper:.2f)"
    )
    text = table.make(type="tex").replace(", ", " to ")
    assert all(x in text for x in (*spelled(result), "Strata", "248"))


@pytest.mark.parametrize(
    ("term", "label"),
    [
        ("cut(induced, [-1, 0, 2])", "cut(induced, (-1, 0, 2))=(0, 2]"),
        ("C(cut(induced, [-1, 0, 2]))", "(cut(induced, (-1, 0, 2)))=(0, 2]"),
        ("C(a, levels=[1, 0])", "a=0"),
        ("ns(induced, knots=[1])", "ns(induced, knots=(1))=1"),
    ],
)
def test_maketables_splits_labels_at_the_level(term, label):
    import maketables

    assert maketables.ETable([fit(term).for_maketables()]).df.index[0][1] == label


def test_maketables_labels_are_escaped_for_latex():
    import maketables

    frame = data.assign(is_case=data.case, body_fat=data.a.map({0: "=low", 1: ">5% & $"}))
    result = jclogit.clogit("is_case ~ body_fat + strata(stratum)", frame)
    text = maketables.ETable([result.for_maketables(latex=True)]).make(type="tex")
    assert r"body\_fat=\textgreater{}5\% \& \$" in text and r"is\_case" in text
