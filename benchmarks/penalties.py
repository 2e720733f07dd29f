"""Random slopes and smooths: their speed beside glmmTMB, xlogit and mgcv."""

import io
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import jclogit.fitting
from benchmarks import measure, peers
from benchmarks.measure import first_and_later, once, print_table, seconds
from benchmarks.workloads import Data

BETA, SPREADS = np.array([0.8, -0.5, 0.3, 0.4, -0.2]), np.array([0.5, 0.3, 0.4])
STEPS = "y ~ x0 + x1 + x2 + x3 + x4 + (0 + x0 + x1 + x2 || group) + strata(set)"
SMOOTH = "y ~ s(x0) + x1 + strata(set)"
CURVES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "flat": lambda x: 0 * x,
    "straight": lambda x: 1.5 * x,
    "slightly bent": lambda x: x + 1.5 * (x - 0.5) ** 2,
    "a wave": lambda x: np.sin(2 * np.pi * x),
    "a narrow peak": lambda x: 1.5 * np.exp(-100 * (x - 0.4) ** 2),
}
_ATTRIBUTES = ["pf", "cl", "loc", "wk", "tod", "seas"]


def chosen(X: np.ndarray, eta: np.ndarray, n: int, rng: np.random.Generator) -> pd.DataFrame:
    utility = (eta + rng.gumbel(size=len(eta))).reshape(-1, n)
    y = (utility == utility.max(1, keepdims=True)).ravel()
    return pd.DataFrame(X).add_prefix("x").assign(y=y, set=np.arange(len(y)) // n)


def animals(groups: int, steps: int, n: int, seed: int = 0, scale: float = 1) -> pd.DataFrame:
    rng, group = np.random.default_rng(seed), np.arange(groups * steps * n) // (steps * n)
    X, own = rng.standard_normal((len(group), 5)), rng.normal(0, scale * SPREADS, (groups, 3))
    return chosen(X, X @ BETA + np.vecdot(X[:, :3], own[group]), n, rng).assign(group=group)


def doses(sets: int, n: int, curve: str = "a wave", seed: int = 0) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    X = np.c_[rng.uniform(size=sets * n), rng.standard_normal(sets * n)]
    return chosen(X, CURVES[curve](X[:, 0]) + 0.5 * X[:, 1], n, rng)


def _data(frame: pd.DataFrame) -> Data:
    return Data(frame.filter(like="x").to_numpy(), frame.y.to_numpy(), frame.set.to_numpy())


def _child(calls: str, kind: str, *sizes: int) -> dict[str, Any]:
    frame, formula = (animals(*sizes), STEPS) if kind == "slopes" else (doses(*sizes), SMOOTH)
    with measure.peak_memory() as peak:
        first, result = once(job := partial(jclogit.clogit, formula, frame))
        memory = peak()
    assert result.converged
    later = measure.typical(job) if calls == "several" else None
    return {"first": first, "later": later, "memory": memory, "points": result.points}


def _beside(name: str, ours: dict[str, Any], theirs: float) -> None:
    times = ours["later"], ours["first"]
    print_table(
        ["Compiled", "First call", name, "Ratio", "Ratio, first call"],
        [[*map(seconds, (*times, theirs)), *(f"{theirs / x:.0f}×" for x in times)]],
    )


def slopes() -> None:
    frame = animals(40, 250, 21)
    r = peers.r_job("glmmTMB", _data(frame), "glmmTMB", 900, group=frame.group)
    if "answer" in r:
        result = jclogit.clogit(STEPS, frame, points=1)
        np.testing.assert_allclose([*result.params, *result.bse], r["answer"], atol=1e-3)
    _beside(
        "glmmTMB",
        measure.fresh("penalties", "--child", "several", "slopes", 40, 250, 21),
        r["seconds"],
    )


def smooths() -> None:
    frame, grid = doses(1_000, 21), np.r_[0.5, np.linspace(0.01, 0.99, 40)]
    if "answer" in (r := peers.r_job("mgcv", _data(frame), "mgcv", 300, grid=grid)):
        curve = jclogit.clogit(SMOOTH, frame).effect("x0", grid[1:], reference=grid[0])
        gap = np.max(abs(curve.estimate - r["answer"][1:]) / curve.std_error)
        print(f"The curves differ by at most {gap:.2f} standard errors.")
    _beside(
        "mgcv", measure.fresh("penalties", "--child", "several", "smooth", 1_000, 21), r["seconds"]
    )


def growth() -> None:
    jobs = {f"{g:,} groups of 10 sets of 4": ("slopes", g, 10, 4) for g in (1_000, 10_000, 100_000)}
    jobs["A smooth on a million rows"] = "smooth", 47_620, 21
    rows = []
    for name, job in jobs.items():
        x = measure.fresh("penalties", "--child", "one", *job)
        rows.append([name, seconds(x["first"]), f"{x['memory']:,.0f} MB", x["points"] or ""])
    print_table(["", "First call", "Peak memory", "Points"], rows)


def electricity() -> None:
    """The error is that of the maximized log-likelihood, against our own with 17 points."""
    from xlogit import MixedLogit

    script = 'data("Electricity", package = "mlogit"); write.csv(Electricity, row.names = FALSE)'
    text = subprocess.run(["Rscript", "-e", script], capture_output=True, check=True).stdout
    wide = pd.read_csv(io.BytesIO(text)).rename_axis("set").reset_index()
    data = pd.wide_to_long(wide, _ATTRIBUTES, "set", "alt").sort_index().reset_index()
    data["y"], terms = data.choice == data.alt, " + ".join(_ATTRIBUTES)
    fit = partial(jclogit.clogit, f"y ~ {terms} + (0 + {terms} || id) + strata(set)", data)
    first, later, result = first_and_later(fit)
    exact = fit(points=17).llf
    rows = [["jclogit", f"{seconds(later)}; first call {seconds(first)}", result.llf, ""]]
    for draws in (600, 2_000, 6_000):
        model, given = MixedLogit(), (data[_ATTRIBUTES], data.y, _ATTRIBUTES, data.alt, data.set)
        normal = dict.fromkeys(_ATTRIBUTES, "n")
        time = once(partial(model.fit, *given, normal, panels=data.id, n_draws=draws, verbose=0))[0]
        name = f"xlogit, {draws:,} draws"
        rows.append([name, seconds(time), model.loglikelihood, f"{time / later:.1f}×"])
    rows = [[name, time, f"{llf - exact:+.2f}", ratio] for name, time, llf, ratio in rows]
    print_table([f"Log-likelihood {exact:.2f}", "Time", "Error", "Ratio"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(_child(*sys.argv[2:4], *map(int, sys.argv[4:]))))
    else:
        sections = slopes, electricity, smooths, growth
        measure.run_sections(__doc__, {section.__name__: section for section in sections})
