"""Tail probabilities of a score statistic that is far from normal, as a rare exposure's is.

With `g` the exposure less its regression on the covariates, and `L(t)` the log-likelihood at
`eta + t g`, the score's cumulant generating function is `K(t) = t U - L(t) + L(0)`. So the kernels
give it exactly, for any number of cases, and Barndorff-Nielsen's formula turns it into a tail.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr

from jclogit.screening.models import Models
from jclogit.screening.scores import Scores
from jclogit.solvers.halving import State, advance

_MOST_PASSES = 40


class Grain(NamedTuple):
    """How discrete each score's distribution is."""

    step: np.ndarray  # the gap between its values; off a grid, the gap at the ends of the support
    lumpiness: np.ndarray  # from 0 to 1: the least weight of Chernoff's bound in a log tail
    jump: np.ndarray  # the typical change from one stratum's outcome; 0 on an exact grid

    def compute_lumpiness(self, variance: np.ndarray) -> np.ndarray:
        """Return the weight of Chernoff's bound for a tail whose tilted score has this `variance`.

        About `variance / jump**2` strata are still random under the tilt. Near the end of the
        support, or if exposed cases are rare, they are too few to smooth the distribution.
        The form of the weight is empirical: the tests compare it with exact convolutions.
        """
        with np.errstate(all="ignore"):
            random_count = abs(variance) / self.jump**2
            weight = np.nan_to_num(np.exp(-random_count / 12) / (1 + 2 * random_count))
        return np.maximum(self.lumpiness, weight)


def log_two_sided(
    models: Models,
    theta: np.ndarray,
    scores: Scores,
    grain: Grain,
    wanted: np.ndarray,
) -> np.ndarray:
    """`log P(|score| >= |observed|)` at `theta`, for those `wanted`."""
    step = grain.step
    # On a lattice, half a step of continuity correction gives P(>=) and not its mid-p.
    size, reach = abs(scores.score) - step / 2, scores.reach[:, None]
    zero = np.zeros_like(reach)
    first = models.along(theta, scores.slopes, zero)
    near = np.zeros(len(size))
    tails: list[np.ndarray] = []
    for target in np.sign(scores.score) * size * [[1], [-1]]:
        # The saddlepoint maximizes t * target - K(t).
        pull = (target - scores.score)[:, None]
        state = State.at(zero)._replace(active=wanted)
        value, gradient, information = first
        unit = 1 + abs(first[0]) * 1e-3
        for _ in range(_MOST_PASSES):
            objective = value - first[0] + (pull * state.trial)[:, 0], gradient + pull, information
            with np.errstate(all="ignore"):
                state = advance(state, objective, reach, unit, models.precision, 1e-3)
            # The far tail can lie beyond the support. It is then soon too small to matter.
            state = state._replace(active=state.active & ~(bool(tails) & (state.value > near + 20)))
            if not state.active.any():
                break
            value, gradient, new = models.along(theta, scores.slopes, state.trial)
            # A finished search must not depend on how long the others in its batch go on.
            information = np.where(state.active[:, None, None], new, information)
        near = np.maximum(state.value, 0)
        with np.errstate(all="ignore"):
            t = abs(state.theta[:, 0])
            t = np.where(step > 0, 2 * np.sinh(t * step / 2) / step, t)
            w, v = np.sqrt(2 * near), t * np.sqrt(information[:, 0, 0])
            saddle = np.where(state.converged, log_ndtr(-(w + np.log(v / w) / w)), 0)
        # Chernoff's bound always holds, and is the answer itself at the edge of the support.
        lumpiness = grain.compute_lumpiness(information[:, 0, 0])
        tails.append(np.fmin(saddle, -near) * (1 - lumpiness) - near * lumpiness)
    return np.logaddexp(*tails)
