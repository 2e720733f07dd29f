"""Look for the other maxima of an objective that is not concave."""

from collections.abc import Iterator
from itertools import islice, product

import numpy as np

from jclogit.likelihood.objective import Objective, Point
from jclogit.solvers.bfgs import climb
from jclogit.solvers.newton import Solution, Status
from jclogit.solvers.policy import Solver, maximize

# Other maxima need the information to change over a standard error. It cannot, much, unless that
# moves some row's linear predictor by more than this.
_LOOSE = 0.5
_DISTANCE = 3  # of a start from a maximum, in standard errors
_SCATTERED = 6  # starts for each very loose coefficient


def maxima(objective: Objective, solver: Solver, known: Solution, most: int) -> list[Solution]:
    """The distinct maxima from up to `most` further starts and `known`, the highest first."""
    found = [known]
    if objective.concave is objective or known.status is not Status.CONVERGED:
        return found

    def is_new(theta: np.ndarray, distance: float) -> bool:
        gaps = ((theta - other.theta, other.point.information) for other in found)
        return all(gap @ matrix @ gap > distance**2 for gap, matrix in gaps)

    # `found` grows on the way, so each new maximum is looked around too.
    starts = (start for top in found for start in _around(top.point, objective))
    for start in islice(starts, most):
        if not np.isfinite((point := objective.evaluate(start)).value):
            continue
        # Short first steps stay on the start's own hill, where its flat curvature would leap off.
        guide = point.information + known.point.information
        theta = climb(objective, point, guide, 30, None, 1e-5 * objective.unit).theta
        if is_new(theta, 0.05):
            solution = maximize(objective, solver, theta, near=True, spent=1)
            if solution.status is Status.CONVERGED and is_new(solution.theta, 1e-3):
                found.append(solution._replace(steps=known.steps + solution.steps))
    return sorted(found, key=lambda solution: -solution.point.value)


def _around(top: Point, objective: Objective) -> Iterator[np.ndarray]:
    """Toward separation and back; each side of each loose coefficient; and then at random."""
    covariance = np.linalg.pinv(top.information, hermitian=True)
    errors = np.sqrt(abs(np.diag(covariance)))
    moves = errors * objective.reach
    loose = np.argsort(-moves)[: np.count_nonzero(moves > _LOOSE)]
    if not len(loose):
        return
    yield from (scale * top.theta for scale in (4, 0, 1 / 4, 16))
    for j, side in product(loose, (1, -1)):
        yield top.theta + _DISTANCE * (step := side * covariance[j] / errors[j])
        yield from _slopes_up(top, step, objective)
    rng = np.random.default_rng(0)
    for k in range(_SCATTERED * np.count_nonzero(moves > 3 * _LOOSE)):
        start, spread = top.theta.copy(), errors + abs(top.theta) / 2
        start[loose] += rng.lognormal(0.3, 0.7) * spread[loose] * rng.standard_normal(len(loose))
        yield start * (rng.lognormal(0, 1.5, len(start)) if k % 2 else 1)


def _slopes_up(top: Point, step: np.ndarray, objective: Objective) -> Iterator[np.ndarray]:
    """Where a line from the maximum begins to rise again, until it has fallen too far to matter."""
    rising = False
    for distance in 1.4 ** np.arange(16):
        point = objective.evaluate(top.theta + distance * step, information=False)
        if not point.value > top.value - 12 * objective.unit:
            return
        if (now := point.gradient @ step > 0) and not rising:
            yield point.theta
        rising = now
