"""What awkward data and each kind of inference cost, beside a plain fit."""

import json
import sys
import warnings
from functools import partial

import numpy as np

import jclogit.fitting
from benchmarks import measure, peers
from benchmarks.measure import first_and_later, print_table, seconds, typical
from benchmarks.workloads import WORKLOADS, Between, Data, Workload, quarter


def inference() -> None:
    rows = {}
    for name in ("pairs", "steps", "panel"):
        for job, share in _inference_costs(WORKLOADS[name].generate()).items():
            rows.setdefault(job, []).append(share)
    print_table(
        ["As a multiple of the fit", "pairs", "steps", "panel"],
        [[job, *row] for job, row in rows.items()],
    )


def _inference_costs(data: Data) -> dict[str, str]:
    X, y, strata = data
    result = jclogit.fit(*data)
    levels = iter(np.linspace(0.04, 0.06, 50))
    rare = X.copy()
    shuffled = np.random.default_rng(0).permutation(len(y))
    rare[:, -1] = 0
    rare[np.flatnonzero(y)[:: y.sum() // 20], -1] = 1
    mixed = Data(*(part[shuffled] for part in data))
    collinear = np.c_[X[:, :-1], X[:, 0] + X[:, 1]]
    jobs = {
        "Fit to shuffled rows": lambda: jclogit.fit(*mixed),
        "Fit with a rare separating exposure": lambda: jclogit.fit(rare, y, strata),
        "Fit with a collinear column": lambda: jclogit.fit(collinear, y, strata),
        "Fit with robust errors": lambda: jclogit.fit(*data, cov_type="robust"),
        "Fit with clusters": lambda: jclogit.fit(*data, cluster=strata // 10),
        "Fit with Firth's correction": lambda: jclogit.fit(*data, firth=True),
        "Fit by L-BFGS": lambda: jclogit.fit(*data, optimizer="lbfgs"),
        "One profile interval": lambda: result.conf_int(next(levels), method="profile", terms="x0"),
        "Linear predictor": result.predict,
        "Linear predictor with errors": lambda: result.predict(se=True),
        "Probabilities": lambda: result.predict(which="probability"),
        "Probabilities for new rows": lambda: result.predict(*data, which="probability"),
        "Residuals": result.residuals,
        "Scores": result.scores,
        "Influence": result.influence,
        "Concordance": result.concordance,
    }
    costs = {}
    for name, job in jobs.items():
        job()
        # Measured in turn with the fit, so that a drifting machine affects both.
        pairs = [
            (measure.once(job)[0], measure.once(lambda: jclogit.fit(*data))[0]) for _ in range(3)
        ]
        costs[name] = f"{np.median([ours / fit for ours, fit in pairs]):.1f}"
    return costs


def bootstrap() -> None:
    data = Workload(2_000, 5, Between(5, 5)).generate()
    first, later, _ = first_and_later(lambda: jclogit.fit(*data).bootstrap(1000))
    loop = 50 * peers.r_job("bootstrap", data)["seconds"]
    row = [
        seconds(later),
        seconds(first),
        seconds(loop),
        f"{loop / later:.0f}×",
        f"{loop / first:.0f}×",
    ]
    print_table(
        ["1,000 replicates, compiled", "First call", "R's loop", "Ratio", "Ratio, first call"],
        [row],
    )


def firth() -> None:
    """Five numbers and a factor of 241 levels: 245 tests and 490 limits."""
    rows = []
    for strata in (4_000, 20_000):
        X, y, labels = Workload(strata, 5, Between(5, 5)).generate()
        site = np.random.default_rng(0).integers(241, size=len(y))
        X = np.c_[X, site[:, None] == np.arange(1, 241)]
        fitting, result = measure.once(partial(jclogit.fit, X, y, labels, firth=True))
        one, whole = (measure.once(partial(result.summary, terms=x))[0] for x in ("x0", None))
        rows.append([f"{len(y):,}", *map(seconds, (fitting, one, whole))])
    print_table(["Rows", "Firth's fit", "Summary of one term", "Of all 245"], rows)


def float32() -> None:
    studies = {name: (workload, 1) for name, workload in WORKLOADS.items()}
    rows = [["Coefficients, in standard errors"], ["Standard errors, relative"]]
    for workload, scale in (studies := studies | {"pairs × 10": GROWTH["pairs × 10"]}).values():
        data = workload.generate(scale)
        single, double = (jclogit.fit(*data, dtype=dtype) for dtype in ("float32", "float64"))
        assert single.converged
        rows[0].append(f"{np.max(abs(single.params - double.params) / double.bse):.0e}")
        rows[1].append(f"{np.max(abs(single.bse / double.bse - 1)):.0e}")
    print_table(["Worst error of float32", *studies], rows)


def _one_giant(rng: np.random.Generator, strata: int) -> np.ndarray:
    return np.append(np.full(strata, 2), 10 * strata)


def _spread(rng: np.random.Generator, strata: int) -> np.ndarray:
    return np.exp(rng.uniform(np.log(2), np.log(10_000), strata)).astype(int)


GROWTH = {
    "pairs": (WORKLOADS["pairs"], 1),
    "pairs × 10": (WORKLOADS["pairs"], 10),
    "panel": (WORKLOADS["panel"], 1),
    "panel × 10": (WORKLOADS["panel"], 10),
    "a million rows among 100,000 pairs": (Workload(100_000, 10, _one_giant, quarter), 1),
    "sizes from 2 to 10,000": (Workload(850, 10, _spread, quarter), 1),
}


def growth() -> None:
    rows = [[name, *measure.fresh("features", "--child", name)["row"]] for name in GROWTH]
    print_table(["Workload", "Rows", "Compiled", "First call", "Compilations", "Peak memory"], rows)


def _growth_row(name: str) -> list[str]:
    workload, scale = GROWTH[name]
    data = workload.generate(scale)
    log = measure.compilation_log()
    with measure.peak_memory() as peak:
        first = measure.once(lambda: jclogit.fit(*data))[0]
        memory = peak()
    later = typical(lambda: jclogit.fit(*data))
    return [f"{len(data.y):,}", seconds(later), seconds(first), str(len(log)), f"{memory:,.0f} MB"]


if __name__ == "__main__":
    warnings.simplefilter("ignore", jclogit.JclogitWarning)
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps({"row": _growth_row(sys.argv[2])}))
    else:
        sections = (inference, bootstrap, firth, growth, float32)
        measure.run_sections(__doc__, {section.__name__: section for section in sections})
