"""Sparse exposures, big factors and tables, beside an earlier release if one is given.

With `--beside FOLDER`, the `jclogit` in that folder fits the same data in the same run.
"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from benchmarks import measure
from benchmarks.measure import print_table, seconds


class Cohort(NamedTuple):
    """Sets of 1:4. Each row has five exposures, or else five numbers and a factor's level."""

    sets: int
    columns: int
    factor: bool = False
    formula: bool = False
    both: bool = True  # whether a dense fit could hold it

    def job(self) -> Callable[[], Any]:
        import pandas as pd

        import jclogit.fitting

        rng, rows, each = np.random.default_rng(0), 5 * self.sets, 1 if self.factor else 5
        width = self.columns // each  # each of a row's ones falls in its own range of columns
        codes = rng.integers(width, size=(rows, each), dtype=np.int32)
        places = (codes + width * np.arange(each, dtype=np.int32)).ravel()
        edges = np.arange(rows + 1, dtype=np.int32) * each
        X = sparse.csr_array((np.ones(len(places)), places, edges))
        numbers = rng.standard_normal((rows, 5 * self.factor))
        eta = X @ rng.normal(0, 0.3, self.columns) + 0.3 * numbers.sum(1)
        case = (eta + rng.gumbel(size=rows)).reshape(-1, 5).argmax(1)
        y, strata = (case[:, None] == np.arange(5)).ravel(), np.arange(rows) // 5
        if self.formula:
            terms = {f"x{j}": x for j, x in enumerate(numbers.T)}
            terms |= {f"g{j}": pd.Categorical(x) for j, x in enumerate(codes.T)}
            frame = pd.DataFrame(terms | {"y": y, "set": strata})
            return lambda: jclogit.clogit(f"y ~ {' + '.join(terms)} + strata(set)", frame)
        X = sparse.hstack([numbers, X[:, np.arange(self.columns) % width > 0]], format="csr")
        return lambda: jclogit.fit(X, y, strata)


COHORTS = {
    "1,000 sparse columns": Cohort(100_000, 1_000),
    "the same from a formula": Cohort(100_000, 1_000, formula=True),
    "5 numbers and 500 levels": Cohort(100_000, 500, factor=True),
    "those from a formula": Cohort(100_000, 500, factor=True, formula=True),
    "5 numbers and 5,000 levels": Cohort(100_000, 5_000, factor=True, formula=True, both=False),
    "10 million rows, 5,000 columns": Cohort(2_000_000, 5_000, both=False),
}


def _timed(name: str) -> dict[str, Any]:
    job = COHORTS[name].job()
    with measure.peak_memory() as peak:
        first, result = measure.once(job)
        answer, memory = [np.asarray(x).tolist() for x in (result.params, result.bse)], peak()
    del result
    return {"first": first, "later": measure.typical(job), "memory": memory, "answer": answer}


def cohorts(beside: str | None, names: list[str]) -> None:
    rows = []
    for name in names:
        now = measure.fresh("sparse", "--child", name)
        row = [name, seconds(now["later"]), seconds(now["first"]), f"{now['memory']:,.0f} MB"]
        row += ["", ""]
        if beside and COHORTS[name].both:
            old = measure.fresh("sparse", "--child", name, "--beside", beside)
            np.testing.assert_allclose(now["answer"], old["answer"], atol=1e-7)
            row[4] = f"{seconds(old['later'])}, {old['memory']:,.0f} MB"
            row[5] = f"{old['later'] / now['later']:.0f}×"
        rows.append(row)
    print_table(["", "Compiled", "First call", "Peak memory", "Beside", "Ratio"], rows)


def tables() -> None:
    import jclogit.fitting

    rng, rows = np.random.default_rng(0), []
    X, trials = rng.standard_normal((10_000, 5)), np.full(10_000, 10_000)
    y = rng.binomial(trials, 1 / (1 + np.exp(2 - 0.2 * X.sum(1))))
    for size in (2, 100, 10_000):
        job = partial(jclogit.fit, X, y, np.arange(10_000) // size, trials=trials)
        first, later, _ = measure.first_and_later(job)
        rows.append([f"{10_000 // size:,}", seconds(later), seconds(first)])
    print_table(["Strata", "Compiled", "First call"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohorts", nargs="*", default=list(COHORTS))
    parser.add_argument("--beside", metavar="FOLDER")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        sys.path[:0] = [args.beside] if args.beside else []
        print(json.dumps(_timed(args.child)))
        return
    print(measure.machine(), end="\n\n")
    cohorts(args.beside, args.cohorts)
    tables()


if __name__ == "__main__":
    main()
