"""A line search for objectives that are concave, or nearly."""

import numpy as np

from jclogit.likelihood.objective import Objective, Point

_TRIALS = 120


def line_search(
    objective: Objective, start: Point, direction: np.ndarray, information: bool
) -> Point | None:
    """A better point along `direction`, or None if there is none within rounding.

    The full step is tried first and nearly always taken. Otherwise the slope's sign brackets the
    best step, which stays reliable after the value has stopped changing in its last digit.
    """
    first_slope = start.gradient @ direction
    if not first_slope > 0:
        return None
    size, length = abs(start.value) + objective.unit, 1.0
    noise = 64 * np.finfo(objective.dtype).eps * size
    if first_slope > 1e3 * size:  # the curvature has vanished, and the step can be astronomical
        travelled = np.max(abs(start.theta) * objective.reach)
        length = min(1.0, (1e3 + 4 * travelled) / np.max(abs(direction) * objective.reach))
    low, high, best = 0.0, np.inf, None
    for trial in range(_TRIALS):
        theta = start.theta + length * direction
        point = objective.evaluate(theta, information and trial == 0)
        slope = point.gradient @ direction / first_slope if np.isfinite(point.value) else -np.inf
        rise = point.value - start.value
        if not objective.is_concave and rise < -1e6 * noise:
            slope = -np.inf  # past a valley, whichever way the ground slopes there
        if 0 <= slope <= 0.9 or (-0.9 <= slope < 0 and rise >= 1e-4 * length * first_slope - noise):
            best = point
            break
        if slope > 0:
            low, best = length, point
        else:
            high = length
        if high - low <= 1e-13 * low or np.array_equal(theta, start.theta):
            break
        if np.isinf(high):
            length *= 4
        elif low == 0:
            length = high / 2 ** min(trial + 1, 16)
        else:
            length = np.sqrt(low * high)
    if best is None or (best.theta == start.theta).all():
        return None
    return objective.evaluate(best.theta) if information and not best.information.size else best
