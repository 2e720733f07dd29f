"""Newton's step and the stopping rule, for NumPy and JAX arrays alike."""

from typing import NamedTuple

import numpy as np

from jclogit.aliases import AnyArray
from jclogit.solvers.inverse import positive_inverse


class Step(NamedTuple):
    direction: AnyArray
    gain: AnyArray  # the squared Newton decrement: the step's length in standard errors, squared
    moves: AnyArray  # [p]: the most that each coefficient's change moves any linear predictor
    inflation: AnyArray  # the largest variance inflation factor; huge or infinite when singular
    inverse: AnyArray = None  # of the information, scaled to a diagonal of ones

    @property
    def move(self) -> AnyArray:
        return self.moves.max(axis=-1, initial=0)


class Precision(NamedTuple):
    """What can be asked of a dtype."""

    eps: float
    tol: float
    inflation: float  # up to here, a covariance from the information keeps enough digits
    solvable: float  # and up to here, a step does
    gain: float  # below this, a step is lost in the estimate's own rounding

    @classmethod
    def of(cls, dtype: np.dtype) -> "Precision":
        if np.dtype(dtype) == np.float64:
            return cls(2.0**-52, 1e-8, 1e6, 1e11, 1e-18)
        return cls(2.0**-23, 3e-5, 100.0, 1e5, 1e-8)


def newton_step(
    gradient: AnyArray, information: AnyArray, reach: AnyArray, eps: float, damping: float
) -> Step:
    """Solve `information @ direction = gradient`, whatever the units. Leading axes are a batch."""
    xp = gradient.__array_namespace__()
    # The floors turn a flat direction into a long step, for the line search to shorten.
    variance = information.diagonal(0, -2, -1)
    scale = 1 / xp.maximum(xp.sqrt(abs(variance)), reach * eps**2)
    correlation = information * scale[..., :, None] * scale[..., None, :]
    on_diagonal = xp.eye(gradient.shape[-1], dtype=bool)[(None,) * (gradient.ndim - 1)]
    invert = positive_inverse if xp is np and gradient.ndim == 1 else xp.linalg.inv
    inverse = invert(xp.where(on_diagonal, 1 + 16 * damping, correlation))
    scaled = (scale * gradient)[..., None, :]
    direction = scale * (np.vecdot(inverse, scaled) if xp is np else (inverse * scaled).sum(-1))
    factors = inverse.diagonal(0, -2, -1)
    sound = (factors > 0) & (variance * scale * scale > 0.5)
    inflation = xp.where(sound, factors, xp.inf).max(-1, initial=1)
    gain = (direction * gradient).sum(-1)
    return Step(direction, gain, xp.abs(direction) * reach, inflation, inverse)


def at_maximum(
    step: Step, tol: AnyArray, least_gain: AnyArray, previous_move: AnyArray = 0.0
) -> AnyArray:
    """Whether the step is negligible, and proves that a maximum exists.

    A small gain proves nothing: it also shrinks as coefficients run off to infinity, or while one
    wild row dominates. Then each step still moves some row's linear predictor by about 1. So the
    moves must fall below `tol`, or be small and have stopped shrinking, which is rounding.
    """
    move = step.move
    rounding = (abs(step.gain) <= least_gain) & (move >= previous_move / 4)
    return (move <= 0.01) & ((move <= tol) | rounding)


def needs_probe(step: Step, precision: Precision, unit: AnyArray) -> AnyArray:
    """Return whether the step gains nothing, and yet its moves prove no maximum.

    In float32, a coefficient's last digit moves an outlier of 1e6 by 0.1. That is harmless if the
    outlier's outcome is certain, and then the step leaves the information as it is. On a run to
    infinity, or while an outlier dominates, the step divides some direction's information by e.
    """
    return (abs(step.gain) <= max(precision.gain, 1e-14) * unit) & (step.move > 0.01)


def compute_probe_step(theta: AnyArray, step: Step, precision: Precision) -> AnyArray:
    """Return the step, lengthened wherever the rounding of `theta` would absorb it."""
    xp = theta.__array_namespace__()
    length = xp.maximum(abs(step.direction), 4 * precision.eps * abs(theta))
    return xp.copysign(length, step.direction)


def is_information_stable(step: Step, information: AnyArray, other: AnyArray) -> AnyArray:
    """Return whether `other` is within 1% of `information`, that of `step`, in every direction."""
    scale = information.diagonal(0, -2, -1) ** -0.5
    change = step.inverse @ ((other - information) * scale[..., :, None] * scale[..., None, :])
    return abs((change * change.mT).sum((-2, -1))) < 0.01**2
