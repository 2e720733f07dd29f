"""Maximize an objective that is not concave, and whose information costs many gradients."""

import numpy as np

from jclogit.likelihood.objective import Objective
from jclogit.solvers.bfgs import Climb, climb
from jclogit.solvers.newton import Solution, Status, Stopping, negligible, step_from

_SETTLED = 1e-9  # a squared step in standard errors, which is then taken too
_SADDLE = -1e-4  # a curvature, beside the guide's
_ROUNDS = 10


def approach(
    objective: Objective,
    start: np.ndarray,
    guide: np.ndarray,
    stopping: Stopping,
    gain: float = _SETTLED,
) -> Climb:
    """By gradients alone, from a rough information."""
    point, least = objective.evaluate(start, False), gain * (stopping.tol is None)
    return climb(objective, point, guide, stopping.max_iter, stopping.tol, least, watchful=False)


def summit(
    objective: Objective,
    start: np.ndarray,
    guide: np.ndarray,
    stopping: Stopping,
    min_gain: float = 0.0,
) -> Solution:
    """The solution's information is made positive, where that is needed.

    `min_gain` is the squared step, in standard errors, below which the gradient is unreliable.
    """
    gain = max(min_gain, _SETTLED)
    theta, steps, status = start, 0, Status.STALLED
    for _ in range(_ROUNDS):
        left = stopping._replace(max_iter=stopping.max_iter - steps)
        theta, more, _ = approach(objective, theta, guide, left, gain)
        point, steps = objective.evaluate(theta), steps + more
        if not (point.information.size and np.isfinite(point.information).all()):
            return Solution(point._replace(information=guide), theta, status, steps)
        root = np.linalg.cholesky(guide)
        axes = np.linalg.inv(root).T
        curvature, vectors = np.linalg.eigh(axes.T @ point.information @ axes)
        root = root @ vectors * np.sqrt(np.maximum(abs(curvature), 1e-9))
        point = point._replace(information=root @ root.T)
        step = step_from(objective, point.gradient, point.information)
        if curvature[0] < _SADDLE:  # as at a spread of zero that should be more
            theta = theta + axes @ vectors[:, 0]
        elif negligible(objective, step, stopping.tol) or step.gain < 100 * gain:
            return Solution(point, theta + step.direction, Status.CONVERGED, steps)
        else:
            guide = point.information + 1e-6 * guide
        if steps >= stopping.max_iter:
            status = Status.OUT_OF_STEPS
            break
    return Solution(point, point.theta, status, steps)
