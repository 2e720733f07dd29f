"""Gradient-only steps from a rough information, to hand Newton's method a start that is done."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jclogit.likelihood.objective import Objective, Point
from jclogit.solvers.inverse import rough_solver
from jclogit.solvers.line_search import line_search
from jclogit.solvers.newton import drifting, negligible
from jclogit.solvers.step import Precision, Step
from jclogit.streams import announce

_Update = tuple[np.ndarray, np.ndarray, float]  # a step, the gradient's fall, and their product


class Climb(NamedTuple):
    theta: np.ndarray
    steps: int
    last: Point  # the last that was evaluated, at most a small step before `theta`


def climb(
    objective: Objective,
    point: Point,
    information: np.ndarray,
    most_steps: int,
    tol: float | None,
    least_gain: float,
    watchful: bool = True,
) -> Climb:
    """BFGS from `information`, until the next point can be expected to pass the stopping rule.

    If `watchful`, it also stops at a sign of separation.
    """
    if (solve := rough_solver(information, Precision.of(objective.dtype).solvable)) is None:
        return Climb(point.theta, 0, point)
    previous, updates = 0.0, list[_Update]()
    for steps in range(most_steps):
        direction = _solved(point.gradient, solve, updates)
        gain = direction @ point.gradient
        if gain >= 0:
            shrink = min(2 * np.sqrt(gain / previous), 1) if previous else 1
            moves = abs(direction) * objective.reach
            following = Step(None, gain * shrink**2, moves * shrink, 1)
            if gain <= least_gain or negligible(objective, following, tol):
                return Climb(point.theta + direction, steps + 1, point)
            if watchful and drifting(objective, Step(direction, gain, moves, 1)):
                return Climb(point.theta, steps, point)
        announce(f"Step {steps + 1}")
        better = line_search(objective, point, direction, information=False)
        if better is None:
            return Climb(point.theta, steps, point)
        s, y = better.theta - point.theta, point.gradient - better.gradient
        if (curvature := s @ y) > 0:
            updates.append((s, y, curvature))
        point, previous = better, gain
    return Climb(point.theta, most_steps, point)


def _solved(
    gradient: np.ndarray, solve: Callable[[np.ndarray], np.ndarray], updates: list[_Update]
) -> np.ndarray:
    """By the updated inverse, which is never formed: that would cost as much as a sparse pass."""
    weights = []
    for s, y, curvature in reversed(updates):
        weights.append(s @ gradient / curvature)
        gradient = gradient - weights[-1] * y
    direction = solve(gradient)
    for s, y, curvature in updates:
        direction = direction + (weights.pop() - y @ direction / curvature) * s
    return direction
