"""The distribution of the sufficient statistic: the normalizer's recursion, tracking T as well."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax

from jclogit import checks
from jclogit.aliases import Column, Context, Covariates, Data, Labelled, Labels, Name
from jclogit.data.study import Study
from jclogit.errors import listing
from jclogit.exact import box, line
from jclogit.exact.chain import Chain
from jclogit.exact.lattice import Lattice, lattice_of, observed_total, read
from jclogit.exact.polynomials import (
    MEMORY_LIMIT,
    WORK_LIMIT,
    Polynomial,
    TooLarge,
    choices,
    windows,
)
from jclogit.report.tables import label


@dataclass(frozen=True, repr=False, eq=False)
class Distribution:
    """The possible values of T given the totals, in increasing order, and their counts."""

    names: list[Name]
    """The covariates in T."""
    support: np.ndarray
    """`[values]` for one covariate, `[values, covariates]` for several."""
    log_counts: np.ndarray
    """`log N(t)`."""
    observed: int
    """The position of the data's own T in `support`."""
    _offsets: np.ndarray  # [values, covariates]: the support less the observed value

    @property
    def counts(self) -> np.ndarray:
        """`N(t)`: exact up to 1e12. Beyond 1e308 it overflows, and `log_counts` does not."""
        with np.errstate(over="ignore"):
            return np.rint(np.exp(self.log_counts))

    def log_probabilities(self, beta: ArrayLike = 0.0) -> np.ndarray:
        """`log P(T = t)` at the coefficients `beta`."""
        beta = np.asarray(beta, float)
        if beta.shape not in ((), (len(self.names),)) or not np.isfinite(beta).all():
            raise ValueError(
                f"beta must be finite, with one value for each of {listing(self.names)}."
            )
        centred = self.log_counts - self.log_counts[self.observed]
        return log_softmax(centred + self._offsets @ np.broadcast_to(beta, len(self.names)))

    def probabilities(self, beta: ArrayLike = 0.0) -> np.ndarray:
        """`P(T = t)` at the coefficients `beta`."""
        return np.exp(self.log_probabilities(beta))

    def __repr__(self) -> str:
        return (
            f"<jclogit.exact.Distribution of {listing(self.names)}: {len(self.support):,} values>"
        )


@checks.suggesting
def sufficient_statistic(
    X: Covariates | str,
    y: Column | Data,
    strata: Labels | None = None,
    *,
    trials: Column | str | None = None,
    subset: Column | str | None = None,
    context: Context | None = None,
) -> Labelled:
    """The observed T: the sum of each covariate over all the cases with complete rows."""
    study = read(X, y, strata, trials, subset, context)
    return label(observed_total(study), study.coding.labelled, study.X.names)


@checks.suggesting
def distribution(
    X: Covariates | str,
    y: Column | Data,
    strata: Labels | None = None,
    *,
    term: Name = None,
    trials: Column | str | None = None,
    subset: Column | str | None = None,
    context: Context | None = None,
) -> Distribution:
    """The distribution of T, for covariates that are whole numbers or lie on a grid.

    With `term`, a name or a column number, it is that of one covariate's T, given the others'.
    """
    study = read(X, y, strata, trials, subset, context)
    return distribution_of(study, None if term is None else column_of(study, term))


def column_of(study: Study, term: Name) -> int:
    names = study.X.names
    if term is None and len(names) == 1:
        return 0
    if len(found := study.coding.find(term) or []) == 1:
        return found[0]
    if isinstance(term, int | np.integer) and 0 <= term < len(names):
        return int(term)
    raise ValueError(f"term must name or number one of the columns {listing(names)}, not {term!r}.")


def distribution_of(study: Study, column: int | None) -> Distribution:
    lattice = lattice_of(study)
    everything = np.arange(len(study.X.names))
    free = everything if column is None else everything[[column]]
    given = np.setdiff1d(np.flatnonzero(lattice.points.any(0)), free)
    strata = _distinct_strata(lattice, lattice.points[:, np.append(given, free)])
    points, log_counts = _count(strata, lattice.total[given], len(free))
    steps = points - lattice.total[free]
    offsets = steps * lattice.step[free]
    support = lattice.observed[free] + offsets
    names = [study.X.names[j] for j in free]
    observed = int((~steps.any(1)).argmax())
    return Distribution(
        names, support[:, 0] if len(free) == 1 else support, log_counts, observed, offsets
    )


def _distinct_strata(lattice: Lattice, points: np.ndarray) -> list[tuple[Polynomial, int]]:
    """The polynomial of each kind of stratum, and how many strata are of that kind."""
    order = np.lexsort((*points.T, np.repeat(np.arange(len(lattice.size)), lattice.size)))
    points = np.column_stack([points, lattice.people])[order]
    kinds = dict[tuple[int, bytes], list[int]]()
    raw, width = points.tobytes(), points.strides[0]
    for number, (start, size, cases) in enumerate(
        zip(*(x.tolist() for x in (lattice.start, lattice.size, lattice.cases)))
    ):
        kinds.setdefault((cases, raw[start * width : (start + size) * width]), []).append(number)
    return [
        (_stratum(points[lattice.stratum(same[0])], cases), len(same))
        for (cases, _), same in kinds.items()
    ]


def _stratum(rows: np.ndarray, cases: int) -> Polynomial:
    """From its sorted points, each followed by its people."""
    points = rows[:, :-1]
    first = np.flatnonzero(np.append(True, (points[1:] != points[:-1]).any(1)))
    patterns = points[first]
    repeats = np.add.reduceat(rows[:, -1], first)
    if cases == 1:
        return Polynomial(patterns, np.log(repeats))
    # Only so many of a pattern's people can be cases, and the other patterns hold only so many.
    controls = repeats.sum() - cases
    parts = [choices(x, n, cases, max(n - controls, 0)) for x, n in zip(patterns, repeats)]
    if len(parts) == 2:  # as in a 2 x 2 table, where the one number settles the other
        whole = Polynomial(*(a + b[::-1] for a, b in zip(*parts)))
    else:
        whole = _product(parts, np.array([cases]))
    return whole._replace(points=whole.points[:, 1:])


def _count(strata: list[tuple[Polynomial, int]], target: np.ndarray, free: int) -> Polynomial:
    """The product of all the strata, on the `free` last axes, with the others at `target`."""
    if free > 1:
        return _product([polynomial for polynomial, count in strata for _ in range(count)], target)
    # Strata in which only the free axis varies can be convolved along it, far faster.
    tied = [f for f, count in strata if f.points[:, :-1].any() for _ in range(count)]
    loose = [(f, count) for f, count in strata if not f.points[:, :-1].any()]
    loose += [(_product(tied, target), 1)] if tied else []
    lengths = np.array([np.ptp(f.points[:, -1]) for f, _ in loose], float)
    repeats = np.array([count for _, count in loose])
    length = lengths @ repeats
    memory = 150 * length
    work = length * min(length / 4, 40 * np.sqrt(lengths**2 @ repeats))
    if work > WORK_LIMIT / 10 or memory > MEMORY_LIMIT:  # perhaps few of the values occur
        polynomials = [
            Polynomial(f.points[:, -1:], f.log_counts) for f, count in loose for _ in range(count)
        ]
        with suppress(TooLarge):
            return Chain(polynomials, *windows(polynomials, target[:0])).product(
                budget=WORK_LIMIT / 50
            )
    TooLarge.check(memory, work)
    logs = line.product((_sequence(polynomial), count) for polynomial, count in loose)
    found = np.flatnonzero(logs > -np.inf)
    least = sum(count * int(polynomial.points[:, -1].min()) for polynomial, count in loose)
    return Polynomial((least + found)[:, None], logs[found])


def _sequence(polynomial: Polynomial) -> np.ndarray:
    at = polynomial.points[:, -1] - polynomial.points[:, -1].min()
    logs = np.full(at.max() + 1, -np.inf)
    logs[at] = polynomial.log_counts
    return logs


def _product(polynomials: Sequence[Polynomial], target: np.ndarray) -> Polynomial:
    """By dense tables or a sparse chain, whichever proves cheaper."""
    parts = box.boxes(polynomials, target)
    chain = Chain(polynomials, *windows(polynomials, target))
    memory, work = np.sum([part.cost() for part in parts], axis=0)
    if memory > MEMORY_LIMIT or work > WORK_LIMIT:
        try:
            return chain.product(budget=WORK_LIMIT / 50)
        except TooLarge:
            TooLarge.check(memory, work)
    with suppress(TooLarge):
        return chain.product(budget=work / 30)
    return box.product(parts, target)
