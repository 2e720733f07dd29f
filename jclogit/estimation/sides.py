"""Where a direction puts each row of a sheet: the passes over the data that look for separation.

Their shapes are fixed, so that they run where the tiles are.
"""

from typing import NamedTuple

import numpy as np

from jclogit.aliases import AnyArray
from jclogit.data.arrays import Either, dense, namespace, weighted_sum
from jclogit.tiles.tile import Sheet

TIE = 1e-11  # relative differences this small are within a linear program's own rounding


class Direction(NamedTuple):
    """Each has one number for every column of the sheets."""

    coefficients: AnyArray
    noise: AnyArray  # the relative difference that rounding alone can make
    weights: AnyArray  # one over the typical size; 0 on columns that take no part


class _Sides(NamedTuple):
    """The bounds `[n, S]` on each row's score, within rounding error."""

    case_low: AnyArray  # +inf on rows that are not cases
    case_high: AnyArray
    control_low: AnyArray  # -inf on rows that are not controls
    control_high: AnyArray

    @classmethod
    def of(cls, sheet: Sheet, direction: Direction) -> "_Sides":
        xp, d, shape = namespace(sheet.mask), direction.coefficients, sheet.mask.shape
        score = weighted_sum(d, sheet.X).reshape(shape)
        slack = weighted_sum(TIE * abs(d), abs(sheet.X)).reshape(shape)
        slack += weighted_sum(abs(d) * direction.noise / 2, abs(sheet.centre))
        case, control = xp.where(sheet.case, score, np.inf), xp.where(sheet.control, score, -np.inf)
        return cls(case - slack, case + slack, control - slack, control + slack)


def decided(sheet: Sheet, direction: Direction) -> AnyArray:
    sides = _Sides.of(sheet, direction)
    above = sheet.case & (sides.case_low > sides.control_high.max(0))
    return above | (sheet.control & (sides.control_high < sides.case_low.min(0)))


def survey(sheet: Sheet, direction: Direction, wild: AnyArray) -> AnyArray:
    """A positive combination of the undecided pairs, and then the number of decided rows.

    Unless `wild` is None, each stratum is scaled so that an outlier cannot drown the rest.
    """
    xp, closed = namespace(sheet.mask), decided(sheet, direction)
    case, control = sheet.case & ~closed, sheet.control & ~closed
    cases, controls = case.sum(0), control.sum(0)
    pull = (case * controls - control * cases) / xp.maximum(cases + controls, 1)
    if wild is not None:
        size = dense((abs(sheet.X) * direction.weights[:, None]).max(0)).reshape(pull.shape)
        pull /= xp.maximum(size.max(0), 1)
    return xp.append(weighted_sum(pull.ravel(), sheet.X.T) * direction.weights, closed.sum())


def worst_pairs(sheet: Sheet, direction: Direction) -> Either:
    """A case less a control that lies above it, from the strata where they overlap most.

    The pairs are scaled columns, and zero once there are no more.
    """
    xp, sides, count = namespace(sheet.mask), _Sides.of(sheet, direction), sheet.mask.shape[1]
    overlap = sides.control_low.max(0) - sides.case_high.min(0)
    strata = xp.argsort(-overlap)[: wanted(len(direction.weights))]
    case = sides.case_high[:, strata].argmin(0) * count + strata
    control = sides.control_low[:, strata].argmax(0) * count + strata
    pairs = sheet.X[:, case] - sheet.X[:, control]
    pairs = pairs * (abs(pairs) > direction.noise[:, None] * abs(sheet.centre[:, strata]))
    return pairs * direction.weights[:, None] * (overlap[strata] > 0)


def wanted(columns: int) -> int:
    """The pairs that are enough for one more round of a linear program."""
    return 4 * columns + 20


def moved(sheet: Sheet, columns: AnyArray) -> AnyArray:
    return ((sheet.X[columns] != 0).sum(0) > 0).reshape(sheet.mask.shape)


def first_strata(sheet: Sheet) -> Either:
    """Their rows, as a sample."""
    n, count = sheet.mask.shape
    return sheet.X[:, (np.arange(n)[:, None] * count + np.arange(min(count, 512))).ravel()]
