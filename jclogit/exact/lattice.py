"""Covariates as whole numbers of grid steps above their stratum's least value."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jclogit.aliases import Column, Context, Covariates, Data, Labels, Name
from jclogit.data.matrix import noise_level
from jclogit.data.rows import PerRow
from jclogit.data.study import Study
from jclogit.exact.polynomials import TooLarge
from jclogit.fitting import read_study

_MOST_COLUMNS = 60
_MOST_STEPS = 10**6


class Lattice(NamedTuple):
    """The informative strata. T is `observed + step * (sum of the cases' points - total)`."""

    rows: np.ndarray  # the caller's row numbers, stratum after stratum
    points: np.ndarray  # [rows, p]
    people: np.ndarray  # [rows]
    start: np.ndarray  # [strata], like size and cases
    size: np.ndarray
    cases: np.ndarray
    total: np.ndarray  # [p], like step and observed
    step: np.ndarray
    observed: np.ndarray

    def stratum(self, number: int) -> slice:
        return slice(self.start[number], self.start[number] + self.size[number])


def read(
    X: Covariates | str,
    y: Column | Data,
    strata: Labels | None,
    trials: Column | str | None,
    subset: Column | str | None,
    context: Context | None,
) -> Study:
    study = read_study(X, y, strata, context, PerRow(trials=trials), _MOST_COLUMNS, subset)
    study.refuse_formula_terms("Exact inference")
    if not study.X.names:
        raise ValueError("Exact inference needs at least one covariate.")
    return study


def observed_total(study: Study) -> np.ndarray:
    rows = study.strata.rows(np.flatnonzero(study.strata.arrange(study.strata.y)))
    return (study.X.take(rows) * study.strata.y[rows].astype(np.float64)).sum(1)


def lattice_of(study: Study) -> Lattice:
    rows, stratum = study.strata.informative_rows()
    size, cases = (x[study.strata.used] for x in (study.strata.size, study.strata.cases))
    start = np.cumsum(size) - size
    X = study.X.take(rows).astype(np.float64)
    whole = (np.rint(X) == X).all(1)
    largest = np.maximum.reduceat(abs(X), start, axis=1)[:, stratum]
    noise = (noise_level(study.X.eps) * ~whole)[:, None] * largest
    X -= np.minimum.reduceat(X, start, axis=1)[:, stratum]
    step = np.array([_step(*column) for column in zip(X, noise, study.X.names)])
    points = np.rint(X.T / step).astype(np.int64)
    total, people = study.strata.y[rows] @ points, study.strata.people_on(rows)
    return Lattice(rows, points, people, start, size, cases, total, step, observed_total(study))


def _step(values: np.ndarray, noise: np.ndarray, name: Name) -> float:
    """The largest number of which every value is a multiple, to within its own rounding `noise`."""
    values, noise = values[values > noise], noise[values > noise]
    if not len(values):
        return 1.0
    top, worst = values.max(), noise.max()
    for scale in 10.0 ** np.arange(7):
        whole = np.rint(values * scale)
        if (
            worst * scale < 0.01
            and top * scale < 2**53
            and (abs(values - whole / scale) <= 2 * noise).all()
        ):
            step = np.gcd.reduce(whole.astype(np.int64)) / scale
            if top <= _MOST_STEPS * step:
                return float(step)
    # Any numbers lie within rounding of a grid that is fine enough, so others must be coarse.
    finest = int(min(_MOST_STEPS, np.sqrt(top / worst) / 4 + 1)) if worst else 0
    # A value's tolerance has its own noise, and its share of the noise of the grid's unit, `top`.
    tolerance = noise + worst * values / top
    steps = 1
    while steps <= finest:
        off_grid = abs(values - np.rint(values * steps / top) * top / steps) > tolerance
        if not off_grid.any():
            return top / steps
        fraction = Fraction(values[off_grid][0] / top).limit_denominator(finest)
        finer = math.lcm(steps, fraction.denominator)
        steps = finer if finer > steps else finest + 1
    raise TooLarge(
        f"column {name} is continuous, or its grid is too fine for its precision or range"
    )
