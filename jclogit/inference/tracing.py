"""Points on many profiles of a large model, in one or two evaluations each.

Each step moves along the profile and toward the best of the other coefficients at once. With many
columns, the first steps are taken in batches on a stand-in that needs no information. For Firth's
correction that is the likelihood with each stratum's leverage as extra weight, plus the linear term
that puts its maximum at the estimate.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jclogit.estimation.covariance import invert
from jclogit.estimation.fitted import FittedData, objective_of
from jclogit.estimation.leverage import of_strata
from jclogit.likelihood import tile_functions
from jclogit.tiles.tile import Tile

BATCH = 32
_MANY_COLUMNS = 30
_ROUGH_STEPS = 8
_SETTLED = 1e-2  # a step of this many standard errors leaves an error of about its square


class Goal(NamedTuple):
    """Where `row @ params`, on its way up, reaches a root or a value; the other is NaN."""

    row: np.ndarray
    root: float
    value: float


class _Step(NamedTuple):
    theta: np.ndarray
    answer: np.ndarray
    size: np.ndarray


def trace(data: FittedData, goals: list[Goal]) -> Iterator[float | None]:
    """The value or the root that each goal leaves open; None where the steps do not settle."""
    likelihood, top = data.likelihood, data.solution.point.value
    objective, p = objective_of(likelihood, data.firth), len(likelihood.free)
    covariance, columns = invert(data.solution.point.information), likelihood.to_user(np.eye(p))
    stand_in = _stand_in(data) if goals and p >= _MANY_COLUMNS else None
    # Little leverage to a stratum leaves the stand-in's gradient as good as its value.
    faithful = p < 0.07 * likelihood.tiles.total(data.strata.used.sum())

    def finish(
        goal: Goal, slope: np.ndarray, theta: np.ndarray, rough: tuple | None
    ) -> float | None:
        if rough is not None and data.firth and faithful:
            point = likelihood.evaluate(theta)
            fall = top - point.value - np.linalg.slogdet(point.information)[1] / 2
            step = _step(goal, slope, theta, fall, rough[1], covariance)
            if abs(fall - rough[0]) < 0.03 and step.size < 2 * _SETTLED:
                return float(step.answer)
        for _ in range(10):
            point = objective.evaluate(theta)
            step = _step(
                goal, slope, theta, top - point.value, point.gradient, invert(point.information)
            )
            if not step.size < 10:
                return None
            if step.size < (_SETTLED if stand_in else _SETTLED / 10):
                return float(step.answer)
            theta = step.theta
        return None

    for first in range(0, len(goals), BATCH):
        some = goals[first : first + BATCH]
        batch = Goal(*map(np.array, zip(*some)))  # type: ignore[arg-type]
        slopes = batch.row @ columns
        lines = slopes @ covariance
        variances = np.vecdot(slopes, lines)
        moves = batch.root * np.sqrt(variances)
        moves = np.where(np.isnan(moves), batch.value - slopes @ data.solution.theta, moves)
        theta = data.solution.theta + lines * (moves / variances)[:, None]
        roughs: list[tuple | None] = [None] * len(some)
        if stand_in is not None:
            for left in reversed(range(_ROUGH_STEPS)):
                falls, gradients = stand_in(theta)
                step = _step(batch, slopes, theta, falls, gradients, covariance)
                if not left or not (step.size > _SETTLED / 2).any():
                    break
                theta = np.where((step.size < 10)[:, None], step.theta, theta)
            roughs = list(zip(falls, gradients))
        yield from map(finish, some, slopes, theta, roughs)


def _step(
    goal: Goal,
    slope: np.ndarray,
    theta: np.ndarray,
    fall: np.ndarray | float,
    gradient: np.ndarray,
    covariance: np.ndarray,
) -> _Step:
    """From a point that is `fall` below the maximum. Leading axes are a batch."""
    with np.errstate(all="ignore"):
        line, newton = slope @ covariance, gradient @ covariance
        variance = np.vecdot(slope, line)
        rate = -np.vecdot(slope, newton) / variance  # of the profile's fall
        across = newton + rate[..., None] * line
        gain = np.vecdot(gradient, across)
        root, is_test = np.sqrt(np.maximum(2 * fall - gain, 0)), np.isnan(goal.root)
        change = np.where(rate > 0, (goal.root - root) * root / rate, math.nan)
        change = np.where(is_test, 0, np.clip(change, -2 * variance**0.5, 2 * variance**0.5))
        size = np.sqrt(abs(gain) + change**2 / variance)
        theta = theta + across + line * (change / variance)[..., None]
    return _Step(theta, np.where(is_test, root, np.vecdot(slope, theta)), size)


def batch_gradients(tile: Tile, betas: Array, factor: Array) -> tuple[Array, Array]:
    tile = replace(tile, weight=tile.weight * factor, max_cases=None)
    return jax.vmap(tile_functions.value_and_gradient, (None, 0))(tile, betas)


def _stand_in(data: FittedData) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Its falls from the maximum, and its gradients, at a batch of points."""
    likelihood, tiles, centre = data.likelihood, data.likelihood.tiles, data.solution.theta
    factor = np.ones(len(tiles.strata))
    if data.firth:
        leverage = of_strata(data, data.whitening())
        factor += leverage / np.maximum(2 * tiles.strata.cases * tiles.strata.weight(), 1)

    def sums(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        betas = likelihood.padded(np.resize(theta, (BATCH, len(centre))))
        values, gradients = tiles.sum(batch_gradients, betas, beside=[tiles.by_stratum(factor)])
        return values[: len(theta)], gradients[: len(theta), likelihood.free]

    (top,), (tilt,) = sums(centre[None])

    def evaluate(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = sums(theta)
        return top - values + (theta - centre) @ tilt, gradients - tilt

    return evaluate
