"""Building designs from raw tables, beside R's `Epi::ccwc`."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import measure, peers
from benchmarks.measure import print_table, seconds
from jclogit import designs

HEADER = ["Rows out", "Time", "Peak memory"]
CONTROLS = 5


def cohort(people: int, events: int, longest: float = 20) -> pd.DataFrame:
    """Late entry over 30 years, with up to `longest` of follow-up."""
    rng = np.random.default_rng(0)
    entry = rng.uniform(40, 70, people)
    return pd.DataFrame(
        {
            "entry": entry,
            "exit": entry + longest * rng.uniform(0.01, 1, people),
            "died": 1 * (rng.permutation(people) < events),
            "sex": rng.integers(0, 2, people),
            "x": rng.standard_normal(people),
        }
    )


def figures(job: Callable[[], pd.DataFrame]) -> tuple[float, list[str]]:
    with measure.peak_memory() as peak:
        rows, memory = len(job()), peak()
    time = measure.typical(job)
    return time, [f"{rows:,}", seconds(time), f"{memory:,.0f} MB"]


def ccwc(data: pd.DataFrame, ours: float) -> str:
    if not peers.r_has("Epi"):
        return "not installed"
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(path := Path(folder, "cohort.csv"), index=False)
        r = measure.in_process(["Rscript", Path(__file__).with_suffix(".R"), path, CONTROLS], 300)
    return r.get("note") or f"{seconds(r['seconds'])}, {r['seconds'] / ours:.0f}×"


def risk_sets() -> None:
    rows = []
    options = {"entry": "entry", "exit": "exit", "event": "died", "match": "sex"}
    for label, data, peer in [
        ("100,000 people, 5,000 events", cohort(10**5, 5_000), True),
        ("A million people, 50,000 events", cohort(10**6, 50_000), False),
        ("The same, with 1 in 1,000 at risk at a time", cohort(10**6, 50_000, 0.06), False),
    ]:
        time, row = figures(partial(designs.risk_sets, data, controls=CONTROLS, **options))
        rows.append([label, *row, ccwc(data, time) if peer else ""])
    print_table([f"risk_sets, {CONTROLS} controls", *HEADER, "Epi::ccwc"], rows)


def case_crossover() -> None:
    rng, days = np.random.default_rng(0), pd.date_range("2000-01-01", "2019-12-31")
    series = pd.MultiIndex.from_product([range(100), days], names=["city", "date"]).to_frame(False)
    events = series.take(rng.integers(0, len(series), 10**7)).reset_index(drop=True)
    events["sex"] = rng.integers(0, 2, len(events))
    series["x"] = rng.standard_normal(len(series))
    job = partial(designs.case_crossover, events, series, date="date", by="city")
    rows = [[f"keep={keep!r}", *figures(partial(job, keep=keep))[1]] for keep in (None, "sex")]
    print_table(["case_crossover, 10 million events, 100 cities, 20 years", *HEADER], rows)


def sccs() -> None:
    rng, people = np.random.default_rng(0), 10**6
    data = pd.DataFrame({"id": np.arange(people), "start": 366, "end": 730})
    data[["event", "first", "second"]] = rng.integers(366, 731, (people, 3))
    job = partial(
        designs.sccs,
        data,
        **{name: name for name in ("id", "start", "end", "event")},
        windows=[(0, 14), (15, 28), (29, 42)],
        age_breaks=[427, 488, 549, 610, 671],
    )
    exposures = {"One dose": "first", "Two doses": {"vaccine": ["first", "second"]}}
    rows = [[label, *figures(partial(job, exposure=x))[1]] for label, x in exposures.items()]
    print_table(["sccs, a million people, 3 windows, 6 age groups", *HEADER], rows)


if __name__ == "__main__":
    measure.run_sections(__doc__, {x.__name__: x for x in (risk_sets, case_crossover, sccs)})
