"""Rows that stand for many people: against enumeration, high precision and the repeated rows."""

import warnings

import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jclogit
from jclogit import cli, exact
from tests.oracles import Enumerated, same

TERMS = " ~ x + z + strata(s)"


def table(seed=0, strata=30, most=4):
    rng = np.random.default_rng(seed)
    s = np.repeat(np.arange(strata), rng.integers(1, 5, strata))
    frame = pd.DataFrame({"s": s, "x": rng.integers(3, size=len(s)), "z": rng.normal(size=len(s))})
    frame["n"] = rng.integers(most, size=len(s))
    frame["a"] = rng.binomial(frame.n, 1 / (1 + np.exp(0.5 - 0.5 * frame.x + frame.z)))
    return frame.assign(b=frame.n - frame.a).sample(frac=1, random_state=0)


def repeated(frame):
    people = frame.loc[frame.index.repeat(frame.n)]
    return people.assign(y=people.groupby(level=0).cumcount() < people.a).reset_index()


def both(frame, terms=TERMS, **options):
    return (
        jclogit.clogit("cbind(a, b)" + terms, frame, **options),
        jclogit.clogit("y" + terms, repeated(frame), **options),
    )


def test_against_enumeration():
    frame, people = table(), repeated(table())
    expected = Enumerated(people[["x", "z"]], people.y, people.s, people.z**2).fit()
    for result in (
        jclogit.fit(frame[["x", "z"]], frame.a, frame.s, trials=frame.n, offset=frame.z**2),
        jclogit.clogit("a" + TERMS + " + offset(z**2)", frame, trials="n"),
        jclogit.clogit(
            "cbind(a, n - a) ~ . + offset(w) + strata(s)", frame.drop(columns="b").eval("w = z**2")
        ),
    ):
        for ours, theirs in zip((result.params, result.bse, result.llf), expected):
            assert_allclose(ours, theirs, rtol=1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"firth": True},
        {"freq_weights": "w"},
        {"sampling_weights": "w", "cluster": "c"},
        {"cluster": "each", "crossed_clusters": True, "cov_type": "CR1"},
    ],
)
def test_equals_the_repeated_rows(options):
    frame = table(most=60).eval("w = s % 3").eval("c = s % 11").assign(each=lambda x: x.index % 40)
    ours, theirs = fits = both(frame, **options)
    same(*fits)
    assert str(ours.summary()).splitlines()[3:-1] == str(theirs.summary()).splitlines()[3:-1]
    assert ours.tally == theirs.tally
    for question in (
        lambda r: r.scores(),
        lambda r: r.influence().dfbeta,
        lambda r: r.concordance(),
    ):
        assert_allclose(*map(question, fits), atol=1e-8)
    rows = repeated(frame)["index"]
    assert_allclose(
        ours.residuals()[rows.unique()],
        theirs.residuals().groupby(rows, sort=False).sum(),
        atol=1e-8,
    )
    assert_allclose(ours.predict(which="probability")[rows], theirs.predict(which="probability"))


def test_tests_and_paths_equal_those_of_the_repeated_rows():
    frame = table(most=60)
    fits, smaller = both(frame), both(frame, " ~ x + strata(s)")
    assert_allclose(*(large.lr_test(small) for large, small in zip(fits, smaller)))
    assert_allclose(*(r.conf_int(method="profile") for r in fits), atol=1e-6)
    assert_allclose(*(r.bootstrap(3).params for r in fits), atol=1e-6)
    pairs = ("cbind(a, b)", frame), ("y", repeated(frame))
    paths = (jclogit.penalized_path(y + TERMS, data, alphas=4, tol=1e-9) for y, data in pairs)
    assert_allclose(*(path.params for path in paths), atol=1e-7)


@pytest.mark.parametrize("separated", [False, True])
def test_new_rows(separated):
    frame, new = (table(seed, most=9).assign(r=lambda x: 1 * (x.index % 9 == 0)) for seed in (0, 1))
    frame.loc[(frame.r == 1) & separated, "b"] = 0
    frame["n"] = frame.a + frame.b
    with warnings.catch_warnings(action="ignore", category=jclogit.SeparationWarning):
        ours, theirs = both(frame, TERMS + " + r")
    same(ours, theirs)
    assert ours.separated == ["r"] * separated
    for rows in (frame, new):
        people = repeated(rows)
        assert_allclose(ours.log_likelihood(rows), theirs.log_likelihood(people))
        for which in ("probability", "choice"):
            expected = theirs.predict(people, which=which)
            assert_allclose(ours.predict(rows, which=which)[people["index"]], expected, atol=1e-9)
    assert_allclose(ours.log_likelihood(people, people.y, trials=1), theirs.log_likelihood(people))
    assert_allclose(theirs.log_likelihood(new, new.a, trials=new.n), ours.log_likelihood(new))


@pytest.mark.parametrize(
    "cells", [(3, 4, 30_000_000, 70_000_000), (40, 10**9, 25, 10**9), (10**9, 7, 10**9, 2)]
)
@pytest.mark.parametrize("exposed", [0, 1])
def test_a_huge_table_with_a_small_margin(cells, exposed):
    a, b, c, d = cells
    result = jclogit.fit([exposed, 1 - exposed], [a, c], [0, 0], trials=[a + b, c + d])
    with mpmath.workdps(50):
        beta, shifts = (
            mpmath.mpf(result.params[0]) * (2 * exposed - 1),
            range(-min(a, d), min(b, c) + 1),
        )
        ways = [mpmath.binomial(a + b, a + k) * mpmath.binomial(c + d, c - k) for k in shifts]
        total, mean, square = (
            sum(w * mpmath.exp(beta * k) * k**power for w, k in zip(ways, shifts))
            for power in range(3)
        )
        assert abs(mean / total) < 1e-8
        assert_allclose(result.bse, float(mpmath.sqrt(total / square)), rtol=1e-8)
        assert_allclose(result.llf, -float(mpmath.log(total)), rtol=1e-12)


def test_a_large_table_against_its_distribution():
    a, n = np.array([310_000, 190_000]), np.array([1_000_000, 800_000])
    result = jclogit.fit([1, 0], a, [0, 0], trials=n)
    k = np.arange(300_000, 320_000)
    chance = np.exp(
        np.cumsum(
            np.log((n[0] - k + 1) * (a.sum() - k + 1) / k / (n[1] - a.sum() + k)) + result.params[0]
        )
        - 400
    )
    assert_allclose(np.average(k, weights=chance), a[0], rtol=1e-11)
    assert_allclose(np.average((k - a[0]) ** 2, weights=chance) ** -0.5, result.bse, rtol=1e-8)


def test_exact_inference():
    frame = table(most=5).assign(z=lambda x: x.z > 0)
    ours = exact.infer("cbind(a, b)" + TERMS, frame, term="x")
    theirs = exact.infer("y" + TERMS, repeated(frame), term="x")
    assert_array_equal(ours.distribution.support, theirs.distribution.support)
    assert_allclose(ours.distribution.log_counts, theirs.distribution.log_counts)
    registry = exact.infer([1, 0], [40, 22], [0, 0], trials=[30_000_000, 40_000_000])
    tail = stats.hypergeom.sf(39, 70_000_000, 62, 30_000_000)
    assert_allclose(registry.test("greater"), tail, rtol=1e-7)


def test_random_draws():
    frame = table(strata=8, most=20)
    arrays = frame.x, frame.a, frame.s
    drawn = exact.permutation_test(*arrays, trials=frame.n, alternative="greater")
    expected = exact.infer(*arrays, trials=frame.n).test("greater")
    assert abs(drawn.pvalue - expected) < 4 * drawn.std_error + 1e-4
    draws = exact.sample_assignments([1, 1, 0], [4, 1, 2], [0] * 3, trials=[6, 9, 5], draws=4_000)
    assert (draws[:, 2] == 2).all() and (draws.sum(1) == 7).all()
    counts = np.bincount(draws[:, 0], minlength=6)
    assert_allclose(counts / 4_000, stats.hypergeom.pmf(range(6), 15, 6, 5), atol=0.03)


def test_missing_counts_and_the_command_line(tmp_path, capsys):
    frame = table().astype({"b": float})
    frame.loc[frame.n.idxmax(), ["b", "n"]] = np.nan
    frame.to_csv(tmp_path / "table.csv", index=False)
    expected = both(frame.dropna().astype({"n": int}))[1]
    for arguments in (["cbind(a, b)" + TERMS], ["a" + TERMS, "--trials", "n"]):
        assert cli.main(["fit", str(tmp_path / "table.csv"), *arguments, "--no-cache"]) == 0
        out, err = capsys.readouterr()
        assert f"{expected.llf:.4f}" in out and "1 row left out" in err


def test_an_outcome_that_marks_the_cases_is_queried():
    cells = pd.DataFrame({"y": [1, 1, 0, 0], "x": [1, 0, 1, 0], "n": [20, 5, 10, 20], "s": 0})
    with pytest.warns(jclogit.JclogitWarning, match="multiply it by trials"):
        jclogit.fit(cells.x, cells.y, cells.s, trials=cells.n)
    result = jclogit.fit(cells.x, cells.y * cells.n, cells.s, trials=cells.n)
    expected = stats.contingency.odds_ratio([[20, 10], [5, 20]]).statistic
    assert_allclose(np.exp(result.params), expected)


@pytest.mark.parametrize(
    ("left", "options", "message"),
    [
        ("a", {"trials": "b"}, r"cases \(a\) among .* cases and the controls together"),
        ("cbind(a, -b)", {}, "cases and the controls together"),
        ("cbind(a, b / 2)", {}, "in whole numbers"),
        ("a / n", {"trials": "n"}, "With trials, a / n must hold whole numbers"),
        ("cbind(a, b, n)", {}, r"must be cbind\(cases, controls\)"),
        ("cbind(a, b)", {"trials": "n"}, "Give the people once"),
        ("cbind(a, b)", {"counts": True}, "counts=True takes no trials"),
        ("cbind(a, b)", {"method": "recursion"}, "recursion takes no trials"),
        ("cbind(a, b * 10**5)", {"dtype": "float32"}, "over 32,768 people"),
        ("cbind(a, b * 10**12)", {}, "the limit is 1e12"),
        ("a", {}, "pass trials=n"),
    ],
)
def test_refusals(left, options, message):
    with pytest.raises(ValueError, match=message):
        jclogit.clogit(left + TERMS, table(), **options)


def test_features_that_need_a_row_for_each_person():
    formula, frame = "cbind(a, b)" + TERMS, table()
    for job in (
        lambda: jclogit.screen(formula, frame),
        lambda: jclogit.reduce_dimension(formula, frame, dim=1),
        lambda: jclogit.fit_predictor(formula, frame, predictor=np.dot, start=np.zeros(2)),
        lambda: jclogit.clogit(formula, frame).goodness_of_fit(),
    ):
        with pytest.raises(ValueError, match=r"cbind\(\). Give each person a row"):
            job()


def test_new_rows_without_counts_are_told_to_pass_trials():
    ours, theirs = both(table())
    new = table(1)[["x", "z", "s"]]
    with pytest.raises(ValueError, match="pass trials=1"):
        ours.predict(new, which="choice")
    assert_allclose(
        ours.predict(new, which="choice", trials=1), theirs.predict(new, which="choice")
    )
