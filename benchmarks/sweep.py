"""Every feature through every interface, at three sizes: first call / later calls.

The rows are shuffled, the labels are text, the strata's sizes are heavy-tailed and the effects are
strong. Each size runs in a fresh process, in the order shown.
"""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import measure, peers
from benchmarks.measure import once, print_table, seconds, typical
from benchmarks.workloads import Between, Data, Workload, quarter

_COLUMNS = [f"x{j}" for j in range(6)]
_FORMULA = f"y ~ {' + '.join(_COLUMNS)} + strata(set)"


def untidy(workload: Workload) -> tuple[Data, Any]:
    import pandas as pd

    rng, data = np.random.default_rng(1), workload.generate()
    order = rng.permutation(len(data.y))
    X, y, strata = data = Data(*(part[order] for part in data))
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y, set=[f"set {s}" for s in strata])
    return data, frame.assign(
        site=[f"site {k}" for k in rng.integers(min(len(y) // 60, 50), size=len(y))]
    )


def _heavy_tail(rng: np.random.Generator, strata: int) -> np.ndarray:
    return np.minimum(2 + 4 * rng.pareto(2, strata), 500).astype(int)


def jobs(rows: int, folder: Path) -> dict[str, Callable[[], Any]]:
    import jax
    import jax.numpy as jnp
    import polars as pl
    from scipy import sparse

    import jclogit.fitting

    workload = Workload(int(rows / 5.6), 6, _heavy_tail, effect=2)
    data, frame = untidy(workload)
    many = untidy(workload._replace(cases=quarter))[0]
    polars, binary = pl.from_pandas(frame), data.X[:, 1]
    frame.to_parquet(folder / "d.parquet")
    polars.write_csv(folder / "d.csv")
    command = [sys.executable, "-m", "jclogit", "fit", folder / "d.csv", _FORMULA]
    X = jnp.asarray(data.X)
    sets = jclogit.MatchedSets(*data[1:])
    kept = {}
    gradient = jax.jit(jax.grad(lambda beta, X, sets: sets.log_likelihood(X @ beta)))

    def linear(beta: Any, X: Any) -> Any:
        return X @ beta

    group = data.strata % max(int(rows**0.5 / 2), 4)
    mixed, people = frame.assign(group=group), np.random.default_rng(2).integers(1, 50, len(group))
    thin = sparse.hstack(
        [data.X, sparse.random_array((len(X), rows // 20_000 + 2), density=0.02, random_state=0)],
        "csr",
    )
    padded, cases = jnp.asarray(data.X[: len(X) // 25 * 25, 0].reshape(-1, 25)), 7

    def ready(function: Callable[..., Any], *args: Any) -> Callable[[], Any]:
        return lambda: function(*args).block_until_ready()

    return {
        "fit, arrays": lambda: jclogit.fit(*data),
        "fit, arrays, many cases": lambda: jclogit.fit(*many),
        "fit, sparse": lambda: jclogit.fit(thin, *data[1:]),
        "fit, a table": lambda: jclogit.fit(
            data.X, (people + 9 * data.y) // 10, data.strata, trials=people
        ),
        "fit, a random slope": lambda: jclogit.fit(*data, random=0, groups=group),
        "clogit, pandas": lambda: kept.update(result=jclogit.clogit(_FORMULA, frame)),
        "clogit, polars": lambda: jclogit.clogit(_FORMULA, polars),
        "clogit, Parquet": lambda: jclogit.clogit(_FORMULA, folder / "d.parquet"),
        "clogit, a factor of up to 50 levels": lambda: jclogit.clogit(f"{_FORMULA} + site", frame),
        "clogit, a spline and an interaction": lambda: jclogit.clogit(
            "y ~ ns(x0, df=4) + x1 * x2 + strata(set)", frame
        ),
        "clogit, two smooths": lambda: jclogit.clogit(
            "y ~ s(x0) + s(x2) + x1 + strata(set)", frame
        ),
        "clogit, two correlated slopes": lambda: kept.update(
            mixed=jclogit.clogit(f"{_FORMULA} + (0 + x0 + x1 | group)", mixed)
        ),
        "group_slopes": lambda: kept["mixed"].group_slopes(),
        "command line, CSV": lambda: subprocess.run(
            command,
            check=True,
            capture_output=True,
            env=os.environ | {"XDG_CACHE_HOME": str(folder)},
        ),
        "clogit, Firth": lambda: jclogit.clogit(_FORMULA, frame, firth=True),
        "clogit, robust": lambda: jclogit.clogit(_FORMULA, frame, cov_type="robust"),
        "summary": lambda: str(kept["result"].summary()),
        "predict, new rows": lambda: kept["result"].predict(frame, which="probability"),
        "predict, against a reference": lambda: kept["result"].predict(
            frame, reference={"x0": 0}, se=True
        ),
        "predict, choices with errors": lambda: kept["result"].predict(
            frame, which="choice", se=True
        ),
        "nlcom": lambda: kept["result"].nlcom("-x0 / x2"),
        "attributable": lambda: kept["result"].attributable("x1"),
        "table": lambda: jclogit.table({"Model": kept["result"]}),
        "pool of 20, with a summary": lambda: str(jclogit.pool([kept["result"]] * 20).summary()),
        "term_tests": lambda: kept["result"].term_tests(),
        "influence": lambda: kept["result"].influence(),
        "goodness_of_fit, 99 draws": lambda: kept["result"].goodness_of_fit(simulations=99),
        "bootstrap, 20 replicates": lambda: kept["result"].bootstrap(20),
        "penalized_path": lambda: jclogit.penalized_path(*data),
        "screen": lambda: jclogit.screen(*data),
        "exact.infer": lambda: jclogit.exact.infer(binary, *data[1:]).conf_int(),
        "exact.permutation_test, 99 draws": lambda: jclogit.exact.permutation_test(
            data.X[:, 0], *data[1:], draws=99
        ),
        "MatchedSets": lambda: jclogit.MatchedSets(frame.y, frame.set),
        "MatchedSets, gradient": lambda: gradient(X[0], X, sets).block_until_ready(),
        "MatchedSets, sample": lambda: sets.sample(jax.random.key(0), X[:, 0]).block_until_ready(),
        "entropy": ready(jclogit.entropy, padded, cases),
        "kl_divergence": ready(jclogit.kl_divergence, padded, -padded, cases),
        "mode": ready(jclogit.mode, padded, cases),
        "ConditionalLogit, with a score": lambda: (
            jclogit.ConditionalLogit().fit(data.X, y := np.c_[data[1:]]).score(data.X, y)
        ),
        "solve": lambda: jclogit.solve(X, sets).block_until_ready(),
        "fit_predictor": lambda: jclogit.fit_predictor(*data, predictor=linear, start=np.zeros(6)),
        "reduce_dimension, 20 epochs": lambda: jclogit.reduce_dimension(
            *data, dim=1, starts=1, epochs=20
        ),
    }


def design_jobs(rows: int) -> dict[str, Callable[[], Any]]:
    """Of so many people, events or days, in random order."""
    import pandas as pd

    import jclogit.fitting
    from benchmarks.designs import cohort
    from jclogit import designs

    rng, people = np.random.default_rng(3), cohort(rows, rows // 10)
    days = pd.date_range("2001-03-01", periods=min(rows, 4_000))
    places = [f"place {k}" for k in range(rows // len(days))]
    series = pd.MultiIndex.from_product([places, days], names=["place", "date"]).to_frame(False)
    series = series.sample(frac=1, random_state=0).assign(x=rng.standard_normal(rows))
    events = series[["place", "date"]].sample(rows, replace=True, random_state=1)
    cases = pd.DataFrame(rng.integers(0, 900, (rows, 2)), columns=["event", "dose"])
    cases = cases.assign(id=np.arange(rows), start=0, end=900)
    own = {name: name for name in ("id", "start", "end", "event")}
    sets = partial(designs.case_crossover, events, series, date="date", by="place")
    lags = "events ~ crossbasis(x, date, 14, df=3, lag_df=4, by=place) + strata(set)"
    return {
        "risk_sets": partial(
            designs.risk_sets, people, entry="entry", exit="exit", event="died", controls=4
        ),
        "sccs": partial(designs.sccs, cases, **own, exposure="dose", windows=[(1, 7), (8, 30)]),
        "case_crossover": sets,
        "clogit, a cross-basis": partial(jclogit.clogit, lags, sets(), counts=True),
    }


def _time_all(rows: int) -> dict[str, str]:
    times = {}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for name, job in (jobs(rows, Path(folder)) | design_jobs(rows)).items():
            first = once(job)[0]
            times[name] = f"{seconds(first)} / {seconds(typical(job, budget=0.5))}"
            print(name, times[name], file=sys.stderr)
    return times


def features() -> None:
    sizes = [200, 20_000, 2_000_000]
    found = [measure.fresh("sweep", "--child", rows) for rows in sizes]
    print_table(
        ["", *(f"{rows:,} rows" for rows in sizes)],
        [[name, *(each[name] for each in found)] for name in found[0]],
    )


def formula() -> None:
    import polars as pl

    import jclogit.fitting

    data, frame = untidy(Workload(200_000, 10, Between(5, 5)))
    text = f"y ~ {' + '.join(frame.columns[:10])} + strata(set)"
    r = peers.r_job("formula", data)
    rows = []
    for name, table in (("pandas", frame), ("polars", pl.from_pandas(frame))):
        _, later, result = measure.first_and_later(lambda table=table: jclogit.clogit(text, table))
        if "answer" in r:
            np.testing.assert_allclose([*result.params, *result.bse], r["answer"], rtol=1e-6)
        rows.append([name, seconds(later), seconds(r["seconds"]), f"{r['seconds'] / later:.0f}×"])
    print_table(["A million shuffled rows, text labels", "Compiled", "R's clogit", "Ratio"], rows)


def _small_data() -> dict[str, float]:
    importing = once(lambda: __import__("jax"))[0]
    import pandas as pd

    import jclogit.fitting

    infert = pd.read_csv(measure.ROOT / "examples/infert.csv")
    clogit = jclogit.clogit
    text = "case ~ spontaneous + induced + strata(stratum)"
    times = {"import jax": importing, "First fit of infert": once(lambda: clogit(text, infert))[0]}
    times["Later fits"] = typical(lambda: clogit(text, infert), 200)
    studies = iter([Workload(sets, 2, Between(3, 3)).generate() for sets in range(50, 250)])
    log = measure.compilation_log()
    times["Array fits of 50 to 250 sets"] = typical(lambda: jclogit.fit(*next(studies)), 200)
    clogit(f"{text} + induced:age + I(induced**2)", infert)
    assert not log, "a new size or term compiled"
    return times


def small() -> None:
    runs = [measure.fresh("sweep", "--child", 0) for _ in range(5)]
    times = {name: np.median([run[name] for run in runs]) for name in runs[0]}
    times["R's clogit on infert"] = (
        peers.r_job("infert", Workload(2, 1, Between(2, 2)).generate())["seconds"] / 100
    )
    print_table(list(times), [map(seconds, times.values())])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(_time_all(int(sys.argv[2])) if int(sys.argv[2]) else _small_data()))
    else:
        measure.run_sections(__doc__, {"small": small, "formula": formula, "features": features})
