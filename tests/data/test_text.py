"""Labels and levels as people type them. The odds ratio of these pairs is 3."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import jclogit

PAIRS = pd.DataFrame(
    {"set": np.repeat(list("1234"), 2), "case": [0, 1] * 4, "x": [0, 1] * 3 + [1, 0]}
)
FORMULA = "case ~ x + strata(set)"
FORMS = {
    "pandas": lambda frame: frame,
    "objects": lambda frame: frame.astype(object),
    "categorical": lambda frame: frame.astype(
        {x: "category" for x in frame if frame[x].dtype.kind == "O"}
    ),
    "arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
}


@pytest.fixture(params=FORMS)
def form(request):
    return FORMS[request.param]


def is_three(result):
    assert_allclose(np.exp(result.params), 3)


def relabelled(first, second):
    return PAIRS.assign(set=[first, second, *PAIRS.set[2:]])


@pytest.mark.parametrize("other", ["A 1 ", "\tA 1", "A\u00a01", "A 1\u00a0", "\ufeffA 1"])
def test_spaces_never_matter(form, other):
    frame = form(relabelled("A 1", other))
    is_three(result := jclogit.clogit(FORMULA, frame))
    assert "A 1" in result.strata
    is_three(jclogit.fit(PAIRS.x, PAIRS.case, frame["set"].to_list()))
    levels = PAIRS.assign(x=["A", other, "A ", "A 1", "A", "A 1", other, "A"])
    is_three(jclogit.clogit(FORMULA, form(levels)))


@pytest.mark.parametrize("blank", ["", "  ", ".", ".a", ".z"])
def test_blank_text_is_missing(form, blank):
    more = pd.DataFrame({"set": [blank, blank, "1"], "case": [0, 1, 0], "x": ["yes", "no", blank]})
    frame = pd.concat([PAIRS.assign(x=np.where(PAIRS.x, "yes", "no")), more])
    with pytest.warns(jclogit.MissingDataWarning, match="3 rows"):
        is_three(jclogit.clogit(FORMULA, form(frame)))


@pytest.mark.parametrize("blank", ["", ".b", pd.io.stata.StataMissingValue(102)])
def test_a_blank_among_numbers_is_missing(blank):
    frame = pd.concat([PAIRS, pd.DataFrame({"set": ["1"], "case": [0], "x": [blank]})])
    with pytest.warns(jclogit.MissingDataWarning):
        is_three(jclogit.clogit(FORMULA, frame))
        is_three(jclogit.fit(frame.x, frame.case, frame.set))


@pytest.mark.parametrize(
    ("first", "second"),
    [("A1", "a1"), ("1", "1.0"), ("01", "1"), ("St", "St."), ("B", '"B"'), ("A", "Ａ")],
)
def test_a_label_typed_in_two_ways_is_named(form, first, second):
    frame = form(relabelled(first, second))
    for ask in (
        lambda: jclogit.clogit(FORMULA, frame),
        lambda: jclogit.fit(PAIRS.x, PAIRS.case, [frame["set"], np.ones(8)]),
    ):
        with pytest.raises(ValueError, match=rf"'{first}.*' and '{second}.*str.encode"):
            ask()
    for labels in ("set.str.encode('utf-8')", "pd.factorize(set)[0]"):
        assert_allclose(np.exp(jclogit.clogit(f"case ~ x + strata({labels})", frame).params), 2)


def test_numeric_codes_stay_distinct_if_each_stratum_is_informative_or_incomplete():
    frame = PAIRS.assign(set=np.repeat(["1.1", "1.10", "7", "07"], 2))
    is_three(jclogit.clogit(FORMULA, frame))
    with pytest.warns(jclogit.MissingDataWarning):
        assert jclogit.clogit(FORMULA, frame.assign(x=frame.x.drop(0))).n_strata == 3


def test_levels_and_outcomes_typed_in_two_ways_are_named(form):
    typed = PAIRS.assign(x=["no", "yes", "no", "Yes", "no", "Yes", "Yes", "no"])
    frame = form(typed.assign(status=["No", "yes"] + ["No", "Yes"] * 3))
    for formula in (FORMULA, "case ~ C(x) + strata(set)", "I(status == 'Yes') ~ set + strata(x)"):
        with pytest.raises(ValueError, match=r"'Yes'.*'yes'"):
            jclogit.clogit(formula.replace("~ set", "~ 1"), frame)
    is_three(
        jclogit.clogit("I(status.str.lower() == 'yes') ~ I(x.str.lower()) + strata(set)", frame)
    )
    apart = jclogit.clogit("case ~ I((x == 'Yes') & (x != 'yes')) + strata(set)", frame)
    assert_allclose(np.exp(apart.params), 2)
    listed = jclogit.clogit(
        "case ~ C(x, levels=['no', 'Yes', 'yes']) + strata(set)", frame, firth=True
    )
    assert len(listed.names) == 2


def test_whole_numbers_stored_as_text_are_not_taken_for_a_factor():
    frame = PAIRS.astype({"x": str})
    for term in ("x", "I(x == 1)"):
        with pytest.raises(ValueError, match=r"stored as text.*as\.numeric\(x\).*C\(x\)"):
            jclogit.clogit(f"case ~ {term} + strata(set)", frame)
    for term in ("as.numeric(x)", "C(x)", "I(x == '1')"):
        is_three(jclogit.clogit(f"case ~ {term} + strata(set)", frame))


def test_the_summary_shows_a_set_of_leftovers():
    rest = pd.DataFrame({"set": "none", "case": [1] * 5 + [0] * 35, "x": 0})
    summary = jclogit.clogit(FORMULA, pd.concat([PAIRS, rest])).summary()
    assert ["Per stratum", "2 to 40 rows, 1 to 5 cases"] in summary.facts
