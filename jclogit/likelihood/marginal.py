"""The likelihood with normal effects integrated out, which estimates their spreads.

Group g has the effects `b = L u`, with `u` standard normal. Its penalized log-likelihood
`P(u) = l(beta, L u) - u'u / 2` has a mode, and there the curvature `A = I + L' H L`. With
`C' A C = I`, and a rule's nodes `t` and weights `w`, the group contributes

    log sum(w exp(P(mode + C t) + t't / 2)) + log det C.

One node at zero is Laplace's approximation. The gradient is that of this very sum, in which the
mode and `C` move too. A spread of zero is an ordinary point, as no entry of `L` has a bound.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jclogit.likelihood.objective import Objective, Point
from jclogit.likelihood.quadrature import Rule

_AT_MODE = 1e-8  # a squared step in standard errors; what it leaves is corrected to first order
_MOST_PASSES = 200
_REGROWTH = 1.25  # of a group's longest step in the search for its mode, after each success
_DIFFERENCE = 1e-4  # in standard errors
_NODE_BLOCK = 64  # nodes whose terms are held at once, when no gradient is needed


class Sums(NamedTuple):
    value: np.ndarray  # [G]
    score: np.ndarray  # [G, q]: the gradient in each group's effects
    information: np.ndarray  # [G, q, q]: H
    gradient: np.ndarray  # [p]: in beta, over all groups


class Groups(ABC):
    """Log-likelihoods that share `beta`, and have their own effects `b`, `[G, q]`."""

    @abstractmethod
    def sums(self, beta: np.ndarray, b: np.ndarray) -> Sums: ...

    def bend(
        self, beta: np.ndarray, b: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradients of `sum(weights * H)`, in beta and in b."""
        return 0 * beta, 0 * b

    def cross(self, beta: np.ndarray, b: np.ndarray, step: np.ndarray) -> np.ndarray:
        """How the gradient in beta falls as the effects take that step."""
        return 0 * beta

    def values(
        self, beta: np.ndarray, b: np.ndarray, axes: np.ndarray, nodes: np.ndarray
    ) -> np.ndarray:
        """`[G, K]`: at the effects `b + axes @ node`."""
        raise NotImplementedError

    def moments(
        self,
        beta: np.ndarray,
        b: np.ndarray,
        axes: np.ndarray,
        nodes: np.ndarray,
        shares: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Averages there of the gradient, the scores, and the scores times the nodes."""
        raise NotImplementedError


class Modes(NamedTuple):
    u: np.ndarray  # [G, q]
    b: np.ndarray
    sums: Sums
    curvature: np.ndarray  # [G, q, q]: A
    step: np.ndarray  # Newton's next, in u

    def extrapolate(self, L: np.ndarray) -> np.ndarray:
        """Return the effects and the scores after Newton's next step, as `[2, G, q]`."""
        step = self.step @ L.T
        return np.stack([self.b + step, self.sums.score - _times(self.sums.information, step)])


class Terms(NamedTuple):
    """Terms of a quadrature, at each group's standardized effects `centre + axes @ node`."""

    centre: np.ndarray  # [G, q]
    axes: np.ndarray  # [G, q, d]
    nodes: np.ndarray  # [K, d]
    terms: np.ndarray  # [G, K]: their logs


@dataclass
class Memory:
    """What the last evaluations leave behind."""

    modes: Modes | None = None  # to start from
    drift: np.ndarray | None = None  # [G, q, parameters]: the derivatives of the modes `b`
    score_drift: np.ndarray | None = None  # the same of the scores at the modes


@dataclass(frozen=True)
class Marginal(Objective):
    """A function of `beta` followed by the entries of `L`."""

    groups: Groups
    pattern: np.ndarray  # [q, q]: which of those each entry of L is, counted from 0; -1 for zero
    rule: Rule
    reaches: np.ndarray
    axes: np.ndarray  # columns of about a standard error each, along which to take differences
    memory: Memory

    @property
    def is_concave(self) -> bool:
        return False

    @property
    def name(self) -> str:
        return self.rule.name

    @property
    def points(self) -> int:
        return self.rule.points

    @property
    def min_gain(self) -> float:
        """The squared step, in standard errors, down to which the gradient is reliable."""
        return 0.0

    @property
    def reach(self) -> np.ndarray:
        return self.reaches

    @property
    def unit(self) -> float:
        return 1.0

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(float)

    def split(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`beta` and `L`."""
        p = len(theta) - self.pattern.max() - 1
        return theta[:p], np.append(theta[p:], 0)[self.pattern]

    def evaluate(self, theta: np.ndarray, information: bool = True) -> Point:
        point, modes = self._at(theta)
        if not information or modes is None:
            return point
        steps = _DIFFERENCE * self.axes
        gradients = np.empty_like(steps)
        before = modes.extrapolate(self.split(theta)[1])
        changes = np.full((*before.shape, len(theta)), np.nan)
        for k, step in enumerate(steps.T):
            self.memory.modes = modes
            near, moved = self._at(theta + step)
            gradients[:, k] = point.gradient - near.gradient
            if moved is not None:
                changes[..., k] = moved.extrapolate(self.split(theta + step)[1]) - before
        inverse = np.linalg.inv(steps)
        self.memory.modes = modes
        self.memory.drift, self.memory.score_drift = changes @ inverse
        matrix = gradients @ inverse
        return point._replace(information=(matrix + matrix.T) / 2)

    def integrate_groups(self, beta: np.ndarray, L: np.ndarray, modes: Modes) -> np.ndarray:
        """Return the log of each group's integral, in memory that does not grow with the nodes."""
        total = np.full(len(modes.u), -np.inf)
        for block in self.list_terms(beta, L, modes):
            total = np.logaddexp(total, np.logaddexp.reduce(block.terms, axis=1))
        return total

    def list_terms(self, beta: np.ndarray, L: np.ndarray, modes: Modes) -> Iterator[Terms]:
        """Yield the terms of each group's integral, a block of nodes at a time."""
        C = invert_root(modes.curvature)
        K = C if self.rule.turns is None else C @ self.rule.turns
        constant = np.log(C.diagonal(0, 1, 2)).sum(1) - np.vecdot(modes.u, modes.u) / 2
        for first in range(0, len(self.rule.nodes), _NODE_BLOCK):
            block = slice(first, first + _NODE_BLOCK)
            terms = self._compute_terms(beta, L, modes, K, block) + constant[:, None]
            yield Terms(modes.u, K, self.rule.nodes[block], terms)

    def find_modes(self, theta: np.ndarray) -> Modes:
        """Return the modes at `theta`; or the last that were found, if the search fails there."""
        modes = self.modes(*self.split(theta)) or self.memory.modes
        assert modes is not None
        return modes

    def compute_covariance(self, theta: np.ndarray) -> np.ndarray:
        """Return each group's mean square of its effects about their mode, `[G, q, q]`."""
        beta, L = self.split(theta)
        return L @ self._compute_dispersion(beta, L, self.find_modes(theta)) @ L.T

    def _compute_dispersion(self, beta: np.ndarray, L: np.ndarray, modes: Modes) -> np.ndarray:
        """Return the same of the standardized effects `u`."""
        return np.linalg.inv(modes.curvature)

    def modes(self, beta: np.ndarray, L: np.ndarray) -> Modes | None:
        """By Newton's method in a trust region, in all groups at once; None if it fails."""
        identity, last = np.eye(len(L)), self.memory.modes
        assert last is not None
        target = last.sums.score + _times(last.sums.information, last.b)
        u = _solved(identity + L.T @ last.sums.information @ L, target @ L)
        step, best = np.zeros_like(u), np.full(len(u), -np.inf)
        radius = np.full(len(u), np.inf)
        for count in range(_MOST_PASSES):
            sums = self.groups.sums(beta, (trial := u + step) @ L.T)
            height = sums.value - np.vecdot(trial, trial) / 2
            if not np.isfinite(height).all():
                return None
            better = height >= best - 1e-12 * (1 + abs(height))
            slope, curvature = sums.score @ L - trial, identity + L.T @ sums.information @ L
            newton = _solved(curvature, slope)
            gain = np.vecdot(slope, newton).max()
            if better.all() and gain < (_AT_MODE if count else _AT_MODE**2):
                self.memory.modes = Modes(trial, trial @ L.T, sums, curvature, newton)
                return self.memory.modes
            u, best = np.where(better[:, None], trial, u), np.where(better, height, best)
            # Beside an outlier every full step overshoots, so a group remembers its failures.
            radius = np.where(better, _REGROWTH * radius, np.linalg.norm(step, axis=1) / 2)
            step = np.where(better[:, None], newton, step)
            length = np.maximum(np.linalg.norm(step, axis=1), np.finfo(float).tiny)
            step *= (np.minimum(radius, length) / length)[:, None]
        return None

    def _at(self, theta: np.ndarray) -> tuple[Point, Modes | None]:
        (beta, L), nothing = self.split(theta), np.empty((0, 0))
        try:
            modes = self.modes(beta, L)
            C = None if modes is None else invert_root(modes.curvature)
        except np.linalg.LinAlgError:  # so far out that rounding is all there is
            modes = None
        if modes is None or C is None:
            return Point(theta, -np.inf, np.zeros(len(theta)), nothing), None
        value, d_beta, d_L = self._differentiate(beta, L, modes, C)
        d_entries = np.bincount(self.pattern.ravel() + 1, d_L.ravel())[1:]
        return Point(theta, value, np.append(d_beta, d_entries), nothing), modes

    def _differentiate(
        self, beta: np.ndarray, L: np.ndarray, modes: Modes, C: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the log-likelihood, and its gradients in `beta` and in `L`."""
        u, b, (_, score, H, _), _, step = modes

        # Each `d_x` is the derivative of the value in x.
        value, d_beta, d_L, d_u, d_C = self._integral(beta, L, modes, C)
        lower = np.tril(d_C.mT @ C)  # through Cholesky's factor, and then through log det C
        lower = lower + lower.mT - np.eye(len(L)) * (lower - 1)
        d_A = -C @ lower @ C.mT / 2
        bent, d_b = self.groups.bend(beta, b, L @ d_A @ L.T)
        # The mode keeps `L' score - u` at zero.
        v = _times(C, _times(C.mT, d_u := d_u + d_b @ L))
        d_beta = d_beta + bent - self.groups.cross(beta, b, v @ L.T)
        d_L = d_L + 2 * (H @ L @ d_A).sum(0) + (d_b - _times(H, v @ L.T)).T @ u + score.T @ v
        value += np.log(C.diagonal(0, 1, 2)).sum() + np.sum(d_u * step)
        return value, d_beta, d_L

    def _compute_terms(
        self, beta: np.ndarray, L: np.ndarray, modes: Modes, K: np.ndarray, block: slice
    ) -> np.ndarray:
        """Return the log of each term at the nodes `mode + K t`, without the prior at the mode."""
        t = self.rule.nodes[block]
        terms = self.groups.values(beta, modes.b, L @ K, t)
        terms += self.rule.log_weights[block] + np.vecdot(t, t) / 2
        terms -= _times(K.mT, modes.u) @ t.T + (K.mT @ K).reshape(len(K), -1) @ _square(t).T / 2
        return terms

    def _integral(
        self, beta: np.ndarray, L: np.ndarray, modes: Modes, C: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The summed logs of the rule's sums; and their gradients in beta, L, the modes and C."""
        (u, b, sums, *_), (points, t, _, turns) = modes, self.rule
        if points == 1:
            value = sums.value.sum() - np.sum(u**2) / 2
            return value, sums.gradient, sums.score.T @ u, sums.score @ L - u, 0 * C
        K = C if turns is None else C @ turns
        shares = self._compute_terms(beta, L, modes, K, slice(None))
        top = shares.max(1, keepdims=True)
        np.exp(np.subtract(shares, top, out=shares), out=shares)
        shares /= (total := shares.sum(1, keepdims=True))
        value = np.sum(top + np.log(total)) - np.sum(u**2) / 2

        gradient, score, leaning = self.groups.moments(beta, b, L @ K, t, shares)
        mean, square = shares @ t, (shares @ _square(t)).reshape(K.shape)
        d_K = L.T @ leaning - u[:, :, None] * mean[:, None] - K @ square
        d_L, d_u = score.T @ u + (leaning @ K.mT).sum(0), score @ L - u - _times(K, mean)
        return value, gradient, d_L, d_u, d_K if turns is None else d_K @ turns.mT


def start_from(sums: Sums) -> Memory:
    """Given the sums with every effect at zero."""
    zeros = np.zeros_like(sums.score)
    return Memory(Modes(zeros, zeros, sums, sums.information, zeros))


def precisions(H: np.ndarray, L: np.ndarray) -> np.ndarray:
    """`inverse(inverse(H) + L L')`: what each group tells of the mean of the effects."""
    return H - H @ L @ np.linalg.solve(np.eye(len(L)) + L.T @ H @ L, L.T @ H)


def expected_information(H: np.ndarray, L: np.ndarray, pattern: np.ndarray) -> np.ndarray:
    """On the entries of `L`, were each group's log-likelihood quadratic."""
    M, (i, j) = precisions(H, L), np.nonzero(pattern >= 0)
    ML, flat = M @ L, (len(M), -1)
    alike = M.reshape(flat)[:, i[:, None] * len(L) + i] * (L.T @ ML)[:, j[:, None], j]
    crossed = ML[:, i[:, None], j]
    owner = pattern[i, j][:, None] == np.arange(pattern.max() + 1)
    return owner.T @ (alike + crossed * crossed.mT).sum(0) @ owner


def invert_root(curvature: np.ndarray) -> np.ndarray:
    """Return the triangular C with `C' A C = I`, for each matrix A of `curvature`."""
    return np.linalg.inv(np.linalg.cholesky(curvature)).mT


def _square(nodes: np.ndarray) -> np.ndarray:
    """Return each node's outer product with itself, flattened."""
    return (nodes[:, :, None] * nodes[:, None]).reshape(len(nodes), -1)


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("gij,gj->gi", matrices, vectors)


def _solved(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.linalg.solve(matrices, vectors[..., None])[..., 0]
