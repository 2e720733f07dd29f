"""Every example in the README, the docs, the docstrings and examples/ runs."""

import doctest
import re
import runpy
import sys

import matplotlib
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jclogit import fitting
from jclogit.functional import distribution, sets
from tests.oracles import ROOT, infert

matplotlib.use("Agg")
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore::jclogit.SeparationWarning")
@pytest.mark.filterwarnings("ignore::jclogit.MissingDataWarning")
def test_pages_run_and_print_what_they_show(page, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    printed = " ".join(capsys.readouterr().out.split())  # pandas's versions align differently
    assert all(" ".join(shown.split()) in printed for shown in blocks(page, "text"))
    if "figure" in names:
        names["figure"].canvas.draw()
        assert all(ax.lines and ax.get_xlabel() for ax in names["figure"].axes)
    if page.name == "exact.md":
        plain, firth, exact = (names[name] for name in ("plain", "firth", "exact"))
        found = [
            [*plain.odds_ratios(method="profile").iloc[0], plain.lr_test().pvalue],
            [*firth.odds_ratios().iloc[0], firth.lr_test().pvalue],
            [exact.odds_ratio, *np.exp(exact.conf_int()), exact.test("doubled")],
        ]
        rows = re.findall(
            r"\| (\S+) \| (\S+) to (\S+) \| (\S+) \|", page.read_text().replace("∞", "inf")
        )
        assert_allclose(found, np.array(rows, float), rtol=0.025)


@pytest.mark.parametrize("module", [fitting, distribution, sets])
def test_docstrings(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


def run(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_the_neural_score_beats_the_linear_one():
    names = run("neural_risk_score")
    assert names["neural_score"] > names["linear_score"] + 150


def test_step_selection():
    assert_allclose(run("step_selection")["result"].random_sd, [0.3103, 0.9954], atol=0.01)


def test_choosing_k_of_n():
    names = run("choose_k_of_n")
    assert_allclose(names["weights"], names["taste"], atol=0.1)


def test_the_first_example_and_the_cluster_script_agree(monkeypatch, tmp_path):
    infert().to_parquet(tmp_path / "part.parquet")
    monkeypatch.delenv("SLURM_STEP_ID", raising=False)
    monkeypatch.setattr(
        sys,
        "argv",
        ["", "case ~ spontaneous + induced + strata(stratum)", str(tmp_path / "part.parquet")],
    )
    for name in ("infert", "cluster"):
        assert_allclose(run(name)["result"].params, [1.98587552, 1.40901163])
