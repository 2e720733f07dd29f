"""Minimize `f(x) + sum(l1 * abs(x))` for a batch of smooth convex `f`, with true zeros.

Within one orthant the objective is smooth, so L-BFGS applies. Each step holds at zero the
coefficients that the optimality conditions keep there, takes a quasi-Newton step in the others, and
stops any that would change sign at zero. It needs gradients alone, so no p x p matrix.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

MEMORY = 8

# Values and gradients at some of the batch's points, given those points and their numbers.
Smooth = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class Minimum(NamedTuple):
    x: np.ndarray
    converged: np.ndarray
    memory: np.ndarray  # [2, pairs, p]: the last problem's steps, and its gradient's changes


def steepest(x: np.ndarray, gradient: np.ndarray, l1: np.ndarray) -> np.ndarray:
    """The subgradient of least size. The optimality conditions say that it is zero."""
    return np.where(x != 0, gradient + l1 * np.sign(x), gradient - np.clip(gradient, -l1, l1))


def minimize(
    smooth: Smooth,
    start: np.ndarray,
    l1: np.ndarray,
    curvature: np.ndarray,
    tol: np.ndarray,
    max_iter: int,
    memory: np.ndarray,
) -> Minimum:
    """`start`, `l1` and `curvature`, a guess at the Hessian's diagonal, are `[batch, p]`.

    `memory` is that of a similar problem, or zeros.
    """
    result = start.copy()
    converged = np.zeros(len(start), bool)
    live = np.arange(len(start))
    x = start.copy()
    value, gradient = smooth(start, live)
    steps, changes = np.repeat(memory[:, None], len(x), axis=1)
    length = np.ones(len(x))
    for iteration in range(max_iter + 1):
        slope = steepest(x, gradient, l1)
        result[live], converged[live] = x, (abs(slope) <= tol).all(1)
        memory = np.stack([steps[-1], changes[-1]])
        going = ~converged[live] & (length > 1e-15)
        if not going.any() or iteration == max_iter:
            break
        if not going.all():
            live, l1, curvature, length = live[going], l1[going], curvature[going], length[going]
            x, value, gradient, slope = (a[going] for a in (x, value, gradient, slope))
            steps, changes = steps[going], changes[going]

        side = np.where(x != 0, np.sign(x), -np.sign(slope))
        trial = x - length[:, None] * _direction(
            slope, (side != 0) | (l1 == 0), steps, changes, curvature
        )
        trial[(trial * side <= 0) & (l1 > 0)] = 0
        new_value, new_gradient = smooth(trial, live)

        step, change = trial - x, new_gradient - gradient
        rise = new_value - value + np.sum(l1 * (abs(trial) - abs(x)), axis=1)
        promised = np.sum(slope * step, axis=1)
        bend = np.sum(step * change, axis=1)
        # Once the value has stopped changing in its last digits, the gradients still show a fall.
        rise = np.where(abs(rise) < 1e-13 * abs(value), promised + bend / 2, rise)
        better = (promised < 0) & (rise <= 1e-4 * promised)
        for past, newest in ((steps, step), (changes, change)):
            past[better] = np.concatenate([newest[better, None], past[better, :-1]], axis=1)
        x[better] = trial[better]
        value[better] = new_value[better]
        gradient[better] = new_gradient[better]
        length = np.where(better, 1, length / 3)
        # Coefficients stopped at zero can spoil a quasi-Newton step, but not a steepest one.
        steps[length < 1e-3] = 0
    return Minimum(result, converged, memory)


def _direction(
    slope: np.ndarray,
    free: np.ndarray,
    steps: np.ndarray,
    changes: np.ndarray,
    curvature: np.ndarray,
) -> np.ndarray:
    """L-BFGS's two loops, on the free coefficients. The newest pair comes first."""
    steps, changes = steps * free[:, None], changes * free[:, None]
    bend = np.vecdot(steps, changes)
    usable = bend > 1e-6 * np.sqrt(np.vecdot(steps, steps) * np.vecdot(changes, changes))
    rho = usable / np.where(usable, bend, 1)
    direction, weights = slope.copy(), []
    for k in range(MEMORY):
        weights.append(rho[:, k] * np.vecdot(steps[:, k], direction))
        direction -= weights[k][:, None] * changes[:, k]
    stretch = np.vecdot(changes[:, 0], changes[:, 0] / curvature) * rho[:, 0]
    direction /= curvature * np.where(usable[:, 0], stretch, 1)[:, None]
    for k in reversed(range(MEMORY)):
        share = weights[k] - rho[:, k] * np.vecdot(changes[:, k], direction)
        direction += share[:, None] * steps[:, k]
    return direction
