"""Newton's method on the host, with a line search."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from jclogit.likelihood.objective import Objective, Point
from jclogit.solvers.line_search import line_search
from jclogit.solvers.step import (
    Precision,
    Step,
    at_maximum,
    compute_probe_step,
    is_information_stable,
    needs_probe,
    newton_step,
)
from jclogit.streams import announce

_EXACT = 1e4  # up to this inflation, a step's damping leaves the inverse ten good digits


class Status(Enum):
    CONVERGED = auto()
    SINGULAR = auto()  # the information is too ill-conditioned to go on with
    DRIFTING = auto()  # long steps gain almost nothing: the maximum may not exist
    STALLED = auto()
    UNDIAGNOSED = auto()  # no way was found to tell whether the maximum exists
    OUT_OF_STEPS = auto()
    UNSETTLED = auto()  # the finest integral that can be afforded still moved the estimates


class Solution(NamedTuple):
    point: Point  # where the information was last evaluated
    theta: np.ndarray
    status: Status
    steps: int
    inverse: np.ndarray | None = None  # of that information, as a `Step` has it, if it is known


class Stopping(NamedTuple):
    tol: float | None = None
    max_iter: int = 200
    watchful: bool = False  # stop at the first sign of aliasing or separation
    least_gain: float | None = None  # stop here even without a maximum, when only the value matters


def maximize(objective: Objective, start: np.ndarray, stopping: Stopping) -> Solution:
    point = objective.evaluate(start)
    steps = 0
    previous_move = np.inf
    while True:
        step, status = judge(objective, point, stopping, previous_move)
        if status is Status.CONVERGED:
            inverse = (
                step.inverse if step.inflation < _EXACT and objective.dtype == np.float64 else None
            )
            return Solution(point, point.theta + step.direction, status, steps, inverse)
        if status is not None or steps >= stopping.max_iter:
            flat = steps > 50 and _is_lost_in_rounding(objective, step)  # more would not help
            status = status or (Status.STALLED if flat else Status.OUT_OF_STEPS)
            return Solution(point, point.theta, status, steps)
        announce(f"Newton step {steps + 1}")
        better = line_search(objective, point, step.direction, information=True)
        if better is None:
            return Solution(
                point, point.theta, judge(objective, point, stopping)[1] or Status.STALLED, steps
            )
        point, steps, previous_move = better, steps + 1, step.move


def _is_lost_in_rounding(objective: Objective, step: Step) -> bool:
    precision = Precision.of(objective.dtype)
    least_gain = max(1e-10, 1e6 * precision.gain) * objective.unit
    return bool(abs(step.gain) < least_gain or not step.inflation <= precision.solvable)


def judge(
    objective: Objective, point: Point, stopping: Stopping, previous_move: float = 0.0
) -> tuple[Step, Status | None]:
    """Newton's step from `point`, and the reason not to take it, if there is one."""
    precision = Precision.of(objective.dtype)
    step = step_from(objective, point.gradient, point.information)
    if stopping.least_gain is not None and step.gain <= stopping.least_gain:
        return step._replace(direction=step.direction * (step.move < 1)), Status.CONVERGED
    if not step.inflation <= (precision.inflation if stopping.watchful else precision.solvable):
        return step, Status.SINGULAR if stopping.watchful else None
    if negligible(objective, step, stopping.tol, previous_move):
        return step, Status.CONVERGED
    if needs_probe(step, precision, objective.unit):
        probe = objective.evaluate(point.theta + compute_probe_step(point.theta, step, precision))
        if is_information_stable(step, point.information, probe.information):
            return step, Status.CONVERGED
    return step, Status.DRIFTING if stopping.watchful and drifting(objective, step) else None


def drifting(objective: Objective, step: Step) -> bool:
    return bool(step.move > 0.5 and np.sqrt(step.gain / objective.unit) < 0.1 * step.move)


def step_from(objective: Objective, gradient: np.ndarray, information: np.ndarray) -> Step:
    eps = Precision.of(objective.dtype).eps
    with np.errstate(all="ignore"):
        # Rounding can leave a singular information slightly indefinite: damp it until it is not.
        for damping in (eps, 1e3 * eps, 1e6 * eps):
            try:
                step = newton_step(gradient, information, objective.reach, eps, damping)
            except np.linalg.LinAlgError:
                continue
            if step.gain >= 0:
                return step if damping == eps else step._replace(inflation=np.inf)
        return Step(gradient / objective.reach**2, np.inf, np.full(len(gradient), np.inf), np.inf)


def negligible(
    objective: Objective, step: Step, tol: float | None, previous_move: float = 0.0
) -> bool:
    precision = Precision.of(objective.dtype)
    return bool(
        at_maximum(step, tol or precision.tol, precision.gain * objective.unit, previous_move)
    )
