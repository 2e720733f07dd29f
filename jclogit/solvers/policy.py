"""The one way to maximize an objective: get close cheaply, then check and finish.

A gradient costs a half to a tenth of the information. A pilot fit to a sample gives a start and a
rough information, which BFGS updates improve along gradient-only steps over all the data. None of
that decides the answer: Newton's stopping rule does.
"""

from typing import NamedTuple

import numpy as np

from jclogit.aliases import Optimizer
from jclogit.likelihood.objective import Objective, Ridge
from jclogit.solvers import newton
from jclogit.solvers.bfgs import climb
from jclogit.solvers.inverse import serial_blas
from jclogit.solvers.newton import Solution, Status, Stopping, judge, step_from
from jclogit.streams import announce

_ROWS_PER_COLUMN = 150  # behind the rough information, for each step to gain a digit


class Solver(NamedTuple):
    optimizer: Optimizer = "newton"
    stopping: Stopping = Stopping()

    @property
    def is_newton(self) -> bool:
        return isinstance(self.optimizer, str) and self.optimizer == "newton"

    def watching(self) -> "Solver":
        return self._replace(stopping=self.stopping._replace(watchful=True))


def maximize(
    objective: Objective,
    solver: Solver,
    start: np.ndarray | None = None,
    *,
    near: bool = False,
    spent: int = 0,
) -> Solution:
    """`near` says that `start` is not just a guess. `spent` steps count as taken already."""
    with serial_blas(len(objective.reach)):
        return _maximize(objective, solver, start, near, spent)


def _maximize(
    objective: Objective, solver: Solver, start: np.ndarray | None, near: bool, spent: int
) -> Solution:
    stopping, theta = solver.stopping, np.zeros(len(objective.reach)) if start is None else start
    if start is not None and stopping.max_iter and not near:
        theta = _drawn_in(objective, start)
    if solver.is_newton and len(theta) and stopping.max_iter > spent + 1:
        if not spent:
            theta, spent = _warm_start(objective.concave, theta, start is not None, stopping)
        if objective.concave is not objective:
            point = objective.evaluate(theta)
            if judge(objective, point, stopping)[1] is Status.SINGULAR:
                return Solution(point, theta, Status.SINGULAR, 0)
            step = step_from(objective, point.gradient, point.information)
            if step.move < 1e-2:  # in a large sample the information is nearly the Hessian
                theta, more = theta + step.direction, 1
            else:  # in a small one BFGS learns the rest, without which convergence is slow
                most, gain = (stopping.max_iter - spent) // 2, stopping.least_gain or 0
                theta, more, _ = climb(
                    objective, point, point.information, most, stopping.tol, gain
                )
            spent += more
    stopping = stopping._replace(max_iter=stopping.max_iter - spent)
    if solver.is_newton or not len(theta):
        solution = newton.maximize(objective, theta, stopping)
    else:
        from jclogit.solvers import gradient

        solution = gradient.maximize(objective, theta, solver.optimizer, stopping)
    return solution._replace(steps=spent + solution.steps)


def _warm_start(
    objective: Objective, theta: np.ndarray, given: bool, stopping: Stopping
) -> tuple[np.ndarray, int]:
    """A start for Newton's method, and the number of steps over all the data that it took."""
    if (sample := objective.sample()) is None:
        return theta, 0
    most = min(stopping.max_iter // 2, 10 + min(len(theta) // 8, 24))
    if sample[0] is objective:
        point = objective.evaluate(theta)
        return climb(objective, point, point.information, most, stopping.tol, 0)[:2]
    announce("Pilot fit")
    prior = 0.05 * objective.unit * objective.reach**2  # so that any sample has a maximum
    point = (pilot := Ridge(sample[0], prior)).evaluate(theta)
    if not given:
        # Within a fraction of its own standard error, the pilot has nothing more to tell.
        theta = climb(pilot, point, point.information, 12, None, 0.3 * objective.unit).theta
        sample = objective.sample(_ROWS_PER_COLUMN * len(theta)) or sample
        point = Ridge(sample[0], prior).evaluate(theta)
    point, information = objective.evaluate(theta, False), point.information / sample[1]
    return climb(objective, point, information, most, stopping.tol, 0)[:2]


def _drawn_in(objective: Objective, start: np.ndarray) -> np.ndarray:
    """Shrink a far-off start toward zero while that helps: out there, curvature vanishes."""
    with np.errstate(over="ignore"):
        start = np.clip(start, -1e12 / objective.reach, 1e12 / objective.reach)
    value = objective.evaluate(start, information=False).value
    while np.max(abs(start) * objective.reach, initial=0) > 1:
        nearer = objective.evaluate(start / 4, information=False).value
        if nearer <= value:
            break
        start, value = start / 4, nearer
    return start
