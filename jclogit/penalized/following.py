"""Follow an elastic-net path, a batch of penalties at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jclogit.penalized.loss import BATCH, MeanLoss
from jclogit.penalized.orthant import MEMORY, minimize, steepest


class Penalty(NamedTuple):
    """`alpha * sum(l1 * abs(theta) + l2 * theta**2 / 2)`, on the scaled columns."""

    l1: np.ndarray
    l2: np.ndarray
    tol: np.ndarray  # on each column's optimality condition


class Solutions(NamedTuple):
    theta: np.ndarray  # [alphas, p]
    violation: np.ndarray  # [alphas]: the worst optimality condition, as a multiple of its `tol`
    scores: np.ndarray  # [alphas]: the loss's own


def follow(
    loss: MeanLoss,
    penalty: Penalty,
    alphas: np.ndarray,
    start: np.ndarray,
    max_iter: int,
    advance: Callable[[int], object],
) -> Solutions:
    """Solve at each of the decreasing `alphas`, from the solution `start` for an infinite one."""
    theta = start
    gradient = loss.evaluate(start[None])[1][0]
    slope = 0 * start
    previous = alphas[0]
    parts, memory = [], np.zeros((2, MEMORY, len(start)))
    for batch in np.array_split(alphas, -(-len(alphas) // BATCH)):
        # A lasso path is nearly linear in alpha between the points where its support changes.
        guess = theta + np.outer(batch - previous, slope)
        guess[(guess * theta < 0) & (penalty.l1 > 0)] = 0
        # Start from the columns that are already past the last penalty, strongest first.
        pressure = abs(gradient) - batch[-1] * penalty.l1
        working = (theta != 0) | (penalty.l1 == 0)
        working |= _strongest(pressure * ~working, 2 * working.sum() + 200)
        part, gradients = _solve(loss, penalty, batch, guess, working, max_iter, memory)
        theta, gradient, previous = part.theta[-1], gradients[-1], batch[-1]
        if len(batch) > 1 and batch[-2] > batch[-1]:
            slope = (part.theta[-2] - theta) / (batch[-2] - batch[-1])
        parts.append(part)
        advance(len(batch))
    return Solutions(*map(np.concatenate, zip(*parts)))


def _solve(
    loss: MeanLoss,
    penalty: Penalty,
    alphas: np.ndarray,
    theta: np.ndarray,
    working: np.ndarray,
    max_iter: int,
    memory: np.ndarray,
) -> tuple[Solutions, np.ndarray]:
    """Minimize over the `working` columns, adding any others that violate their conditions."""
    l1 = np.outer(alphas, penalty.l1)
    l2 = np.outer(alphas, penalty.l2)
    while True:
        every = working.mean() > 0.4 or len(working) <= 256  # copying the columns would cost more
        columns = np.flatnonzero(working | every)
        part = loss if every else loss.on(columns)
        smooth = _Smooth(part, l2[:, columns])
        found = minimize(
            smooth,
            theta[:, columns],
            l1[:, columns],
            loss.curvature + smooth.l2,
            penalty.tol[columns],
            max_iter,
            memory[..., columns],
        )
        memory[..., columns] = found.memory
        theta[:, columns] = found.x
        gradient, scores = smooth.gradients, smooth.scores
        if not (every and found.converged.all()):
            _, gradient, scores = loss.evaluate(theta)
        violation = abs(steepest(theta, gradient + l2 * theta, l1)) / penalty.tol
        outside = (violation.max(0) - 1) * ~(working | every)
        if not (outside > 0).any():
            return Solutions(theta, violation.max(1, initial=0), scores), gradient
        near = (abs(gradient) - 0.8 * l1).max(0) * ~working
        working = working | _strongest(near, working.sum() + 200) | _strongest(outside, 200)


class _Smooth:
    """The loss plus the ridge part of the penalty. It keeps what it last found for each alpha."""

    def __init__(self, loss: MeanLoss, l2: np.ndarray) -> None:
        self.loss, self.l2 = loss, l2
        self.gradients, self.scores = np.zeros(l2.shape), np.zeros(len(l2))

    def __call__(self, theta: np.ndarray, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, self.gradients[which], self.scores[which] = self.loss.evaluate(theta)
        ridge = self.l2[which] * theta
        return value + np.vecdot(ridge, theta) / 2, self.gradients[which] + ridge


def _strongest(pressure: np.ndarray, most: int) -> np.ndarray:
    """Marks up to `most` of the largest positive entries."""
    marked = np.zeros(len(pressure), bool)
    marked[np.argsort(-pressure)[:most]] = True
    return marked & (pressure > 0)
