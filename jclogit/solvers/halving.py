"""Newton's method with step halving, as one branch-free update.

It suits a traced loop and a batch of problems alike: arrays are NumPy's or JAX's, and leading axes
are the batch.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jclogit.aliases import AnyArray
from jclogit.solvers.step import (
    Precision,
    at_maximum,
    compute_probe_step,
    is_information_stable,
    needs_probe,
    newton_step,
)

_MOST_PASSES = 60


class State(NamedTuple):
    theta: AnyArray  # the best point so far; the maximizer once `converged`
    value: AnyArray
    change: AnyArray  # the next point to evaluate is theta + change
    move: AnyArray
    active: AnyArray
    converged: AnyArray
    probing: AnyArray  # whether `change` is a whole step that tests the information's stability
    information: AnyArray  # at the point evaluated last

    @classmethod
    def at(cls, start: AnyArray) -> "State":
        xp = start.__array_namespace__()
        infinite = xp.full_like(start, xp.inf, shape=start.shape[:-1])
        zeros = xp.zeros_like(start)
        return cls(
            theta=start,
            value=-infinite,
            change=zeros,
            move=infinite,
            active=infinite > 0,
            converged=infinite < 0,
            probing=infinite < 0,
            information=zeros[..., None] * zeros[..., None, :],
        )

    @property
    def trial(self) -> AnyArray:
        return self.theta + self.change


def advance(
    state: State,
    derivatives: tuple[AnyArray, AnyArray, AnyArray],
    reach: AnyArray,
    unit: AnyArray,
    precision: Precision,
    tol: AnyArray,
    penalty: AnyArray | None = None,
) -> State:
    """The next state, given the value, gradient and information at `state.trial`.

    A coefficient whose entry of `penalty` is positive is bounded, however flat the objective is.
    """
    value, gradient, information = derivatives
    xp = value.__array_namespace__()
    step = newton_step(gradient, information, reach, precision.eps, precision.eps)
    better = state.active & (value >= state.value - 64 * precision.eps * (abs(value) + unit))
    sound = step.inflation < precision.solvable
    flat = needs_probe(step, precision, unit)
    stable = state.probing & is_information_stable(step, information, state.information)
    done = better & sound & (stable | at_maximum(step, tol, precision.gain * unit, state.move))
    # Where curvature has all but vanished, the full step could need hundreds of halvings.
    travelled = xp.max(abs(state.trial) * reach, axis=-1, initial=0)
    step_size = xp.minimum(1, (30 + 2 * travelled) / xp.maximum(step.move, 1))
    theta = xp.where(better[..., None], state.trial, state.theta)
    probing = better & sound & flat & (step_size == 1)
    change = xp.where(better[..., None], step.direction * step_size[..., None], state.change / 2)
    change = xp.where(
        (probing & ~done)[..., None], compute_probe_step(theta, step, precision), change
    )
    active = state.active & ~done & xp.all(xp.isfinite(change), axis=-1) & ~xp.isnan(value)
    # Long steps that gain nothing are a run to infinity.
    unbounded = step.moves if penalty is None else xp.where(penalty > 0, 0, step.moves)
    diverging = state.probing & (xp.max(unbounded, axis=-1, initial=0) > 0.5)
    hopeless = (abs(step.gain) < 1e-8 * unit) & (
        ~sound | (diverging & (abs(step.gain) < 1e-14 * unit))
    )
    return State(
        theta=xp.where(done[..., None], theta + change, theta),
        value=xp.where(better, value, state.value),
        change=xp.where(active[..., None], change, 0),
        move=xp.where(better, step.move, state.move),
        active=active & ~(better & hopeless),
        converged=state.converged | done,
        probing=probing,
        information=information,
    )


def maximize_each(
    derivatives: Callable[[np.ndarray], AnyArray],
    start: np.ndarray,
    reach: AnyArray,
    unit: float,
    precision: Precision,
    tol: float,
) -> np.ndarray:
    """Solve a batch of problems on the host. Those with no single finite maximum give NaN."""
    state = State.at(start)
    for _ in range(_MOST_PASSES):
        values = derivatives(state.trial)
        with np.errstate(all="ignore"):
            state = advance(state, values, reach, unit, precision, tol)
        if not state.active.any():
            break
    return np.where(state.converged[:, None], state.theta, np.nan)
