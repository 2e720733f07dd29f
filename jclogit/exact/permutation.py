"""A Monte Carlo test for a covariate that is on no grid. Its p-value is an estimate."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jclogit import checks
from jclogit.aliases import Column, Context, Covariates, Data, Labels
from jclogit.exact.inference import ALTERNATIVES, Alternative
from jclogit.exact.lattice import observed_total, read
from jclogit.streams import counting

_BLOCK = 2**21


class PermutationTest(NamedTuple):
    """The result of a Monte Carlo permutation test."""

    statistic: float  # the observed T
    pvalue: float  # (1 + the draws at least as extreme) / (1 + draws)
    std_error: float  # the simulation error of `pvalue`
    draws: int


@checks.suggesting
def permutation_test(
    X: Covariates | str,
    y: Column | Data,
    strata: Labels | None = None,
    *,
    alternative: Alternative = "two-sided",
    draws: int = 9_999,
    seed: int | None = 0,
    progress: bool | None = None,
    trials: Column | str | None = None,
    subset: Column | str | None = None,
    context: Context | None = None,
) -> PermutationTest:
    """Test one covariate by shuffling the cases within each stratum.

    The two-sided test counts the draws whose T is at least as far from its null mean.
    """
    checks.one_of("alternative", alternative, *ALTERNATIVES)
    draws = checks.whole_number("draws", draws, 1)
    study = read(X, y, strata, trials, subset, context)
    if len(study.X.names) != 1:
        raise ValueError(
            f"permutation_test takes one covariate, not {len(study.X.names)}: shuffling cannot "
            "adjust for others. Add discrete ones to the strata, or use jclogit.fit."
        )
    rows, stratum = study.strata.informative_rows()
    size, cases = (x[study.strata.used] for x in (study.strata.size, study.strata.cases))
    start = np.cumsum(size) - size
    x = study.X.take(rows)[0].astype(np.float64)
    x -= x[start][stratum]
    people = study.strata.people_on(rows)
    x -= (np.bincount(stratum, x * people) / np.bincount(stratum, people))[stratum]
    # Strata of one shape are drawn together. A table's shape does not include its cases.
    drawn = cases * (study.strata.trials is None)
    order = np.argsort(key := size.astype(np.int64) * (drawn.max() + 1) + drawn, kind="stable")
    kinds = np.split(order, np.flatnonzero(np.diff(key[order])) + 1)
    places = [start[same, None] + np.arange(size[same[0]]) for same in kinds]
    tables = [x[own] for own in places]

    generator = np.random.default_rng(seed)
    totals = np.zeros(draws)
    step = max(_BLOCK // len(x), 1)
    with counting(progress, "Draws", draws) as advance:
        for first in range(0, draws, step):
            block = totals[first : first + step]
            for same, own, table in zip(kinds, places, tables):
                n, m = size[same[0]], drawn[same[0]]
                if m == 0:
                    counts = dealt(generator, people[own].T, np.tile(cases[same], (len(block), 1)))
                    block += sum(map(np.matmul, counts, table.T))
                elif m == 1:
                    chosen = generator.integers(n, size=(len(block), len(table)), dtype=np.int32)
                    block += table.take(chosen + n * np.arange(len(table))).sum(1)
                else:
                    shuffled = generator.permuted(np.tile(table, (len(block), 1, 1)), axis=2)
                    block += shuffled[..., :m].sum((1, 2))
            advance(len(block))
    extremity = {"two-sided": np.abs, "less": np.negative, "greater": np.positive}[alternative]
    least = extremity(x @ study.strata.y[rows]) - 1e-13 * abs(x) @ np.minimum(
        people, cases[stratum]
    )
    pvalue = (1 + np.count_nonzero(extremity(totals) >= least)) / (1 + draws)
    error = float(np.sqrt(pvalue * (1 - pvalue) / draws))
    return PermutationTest(float(observed_total(study)[0]), float(pvalue), error, draws)


def dealt(
    generator: np.random.Generator, people: np.ndarray, cases: np.ndarray
) -> Iterator[np.ndarray]:
    """Each row's cases in turn, when so many fall at random among the `people` of all the rows."""
    if (rest := people.sum(0)).max() >= 10**9:  # NumPy's limit
        raise ValueError("Random draws take strata of fewer than a billion people.")
    for own in people:
        rest = rest - own
        yield (taken := generator.hypergeometric(own, rest, cases))
        cases = cases - taken
