"""The marginal likelihood, by a quadrature that is accurate when outliers truncate the integrand.

An outlying row z makes a group's likelihood fall almost to zero across a hyperplane `z'b = c`. No
Gauss-Hermite rule resolves that edge. So the integral is taken along lines that cross it. The log
of the integrand is concave, so any sharp edge lies next to an end of the interval in which the
integrand is not negligible. Each line gets Gauss-Legendre nodes on that interval, and those are
densest at the ends. What remains is smooth, and the lines are spaced by Gauss-Hermite's rule.

The gradient includes the motion of the ends, which carries the mass that crosses an edge. It omits
the motion of the lines, whose effect is of the order of the quadrature's error.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, reduce
from typing import NamedTuple

import numpy as np

from jclogit.likelihood.marginal import Marginal, Modes, Terms, invert_root
from jclogit.likelihood.quadrature import MAX_TERMS, Rule

MAX_BRACKETED_SLOPES = 3
_LEVELS = (5, 32), (7, 64), (9, 128), (13, 256), (17, 512)  # points across lines, and along each
_LOG_DROP = 16.0  # of the integrand, from a line's origin to its ends
_ROOT_TOLERANCE = 1e-5  # in the log of the integrand
_MAX_ROOT_STEPS = 60
_ENDS = np.array([[-1.0], [1.0]])


class _Segment(NamedTuple):
    """The points `centre + t * radius` for t from -1 to 1, in each group's standardized effects."""

    centre: np.ndarray  # [G, q]
    radius: np.ndarray  # [G, q]
    end_slopes: np.ndarray  # [G, 2]: the derivative in t of the log of the integrand, at each end
    terms: np.ndarray  # [G, nodes]: the logs of the rule's terms


@dataclass(frozen=True)
class Bracketed(Marginal):
    """`rule` spaces the lines, in the q - 1 dimensions that are parallel to each group's edge."""

    normals: np.ndarray  # [G, q]: z
    line_points: int

    @property
    def name(self) -> str:
        count = self.line_points * len(self.rule.nodes)
        return f"bracketed Gauss-Legendre, points={self.line_points} ({count:,} nodes per group)"

    @property
    def points(self) -> int:
        return self.line_points

    @property
    def min_gain(self) -> float:
        return 1e-6

    @property
    def is_concave(self) -> bool:
        """With several lines, a line search must trust the slope, as it does if this is true.

        The value then differs from the gradient's integral by the quadrature's error, and comparing
        values would reject every step near the maximum.
        """
        return len(self.rule.nodes) > 1

    def list_terms(self, beta: np.ndarray, L: np.ndarray, modes: Modes) -> Iterator[Terms]:
        C = invert_root(modes.curvature)
        nodes = _compute_legendre_rule(self.line_points)[0]
        for line in range(len(self.rule.nodes)):
            segment = self._build_segment(beta, L, modes, C, line)
            yield Terms(segment.centre, segment.radius[..., None], nodes, segment.terms)

    def _compute_dispersion(self, beta: np.ndarray, L: np.ndarray, modes: Modes) -> np.ndarray:
        segments = self._build_segments(beta, L, modes, invert_root(modes.curvature))
        total = _sum_terms(segments)
        t = _compute_legendre_rule(self.line_points)[0]
        dispersion = np.zeros_like(modes.curvature)
        for segment in segments:
            shares = np.exp(segment.terms - total[:, None])
            offsets = (segment.centre - modes.u)[:, None] + t * segment.radius[:, None]
            dispersion += offsets.mT @ (shares[..., None] * offsets)
        return dispersion

    def _differentiate(
        self, beta: np.ndarray, L: np.ndarray, modes: Modes, C: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        segments = self._build_segments(beta, L, modes, C)
        total = _sum_terms(segments)
        t = _compute_legendre_rule(self.line_points)[0]
        d_beta = np.zeros(len(beta))
        d_L = np.zeros(L.shape)
        for centre, radius, end_slopes, terms in segments:
            line = beta, centre @ L.T, (radius @ L.T)[..., None]
            shares = np.exp(terms - total[:, None])
            gradient, score, tilted = self.groups.moments(*line, t, shares)
            mass, mean, square = (shares @ t ** np.arange(3)).T[..., None]

            # The derivatives of the log of the integral in the centre and in the log of the radius.
            d_centre = np.vecdot(score @ L - mass * centre - mean * radius, radius)
            d_radius = np.vecdot(tilted[..., 0] @ L - mean * centre - square * radius, radius)
            d_ends = (d_centre[:, None] + _ENDS.T * (d_radius[:, None] + mass)) / 2
            # An end moves so that the integrand keeps its value there.
            at_ends = self.groups.moments(*line, _ENDS, -d_ends / end_slopes)
            d_beta += gradient + at_ends[0]
            d_L += (score + at_ends[1]).T @ centre + (tilted + at_ends[2])[..., 0].T @ radius
        return total.sum(), d_beta, d_L

    def _build_segments(
        self, beta: np.ndarray, L: np.ndarray, modes: Modes, C: np.ndarray
    ) -> list[_Segment]:
        lines = range(len(self.rule.nodes))
        return [self._build_segment(beta, L, modes, C, line) for line in lines]

    def _build_segment(
        self, beta: np.ndarray, L: np.ndarray, modes: Modes, C: np.ndarray, line: int
    ) -> _Segment:
        # The first axis crosses the edge, and the others keep `z'b` at its value at the mode.
        axes = C @ np.linalg.qr(C.mT @ (self.normals @ L)[..., None], "complete")[0]
        node = self.rule.nodes[line]
        origin = modes.u + axes[..., 1:] @ node
        direction = axes[..., 0]
        height = self.groups.sums(beta, origin @ L.T).value - np.vecdot(origin, origin) / 2
        back, back_slope = self._find_end(beta, L, origin, -direction, height - _LOG_DROP)
        front, front_slope = self._find_end(beta, L, origin, direction, height - _LOG_DROP)
        half_length = (front + back)[:, None] / 2
        centre = origin + (front - back)[:, None] / 2 * direction
        radius = half_length * direction

        t, log_weights = _compute_legendre_rule(self.line_points)
        terms = self.groups.values(beta, centre @ L.T, (radius @ L.T)[..., None], t)
        terms -= np.sum((centre[:, None] + t * radius[:, None]) ** 2, axis=2) / 2
        terms += log_weights + self.rule.log_weights[line] + node @ node / 2
        terms += np.log(half_length) + np.log(C.diagonal(0, 1, 2)).sum(1, keepdims=True)
        end_slopes = half_length * np.column_stack([-back_slope, front_slope])
        return _Segment(centre, radius, end_slopes, terms)

    def _find_end(
        self,
        beta: np.ndarray,
        L: np.ndarray,
        origin: np.ndarray,
        direction: np.ndarray,
        level: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the distance at which the log of the integrand falls to `level`, and its slope.

        Each step solves the quadratic that has the prior's curvature. That is an upper bound, so
        after one step the distances fall monotonically to the root.
        """
        curvature = np.vecdot(direction, direction)
        distance = np.full(len(origin), np.sqrt(2 * _LOG_DROP))
        for _ in range(_MAX_ROOT_STEPS):
            u = origin + distance[:, None] * direction
            sums = self.groups.sums(beta, u @ L.T)
            excess = sums.value - np.vecdot(u, u) / 2 - level
            slope = np.vecdot(sums.score @ L - u, direction)
            if not (abs(excess) > _ROOT_TOLERANCE + 1e-13 * abs(level)).any():
                break
            root = np.sqrt(np.maximum(slope**2 + 2 * curvature * excess, 0))
            # Of the two forms of the larger solution, take the one that does not cancel.
            larger = root + abs(slope)
            distance = distance + np.where(slope < 0, 2 * excess / larger, larger / curvature)
        return distance, slope


def list_bracketed(marginal: Marginal, normals: np.ndarray) -> list[Bracketed]:
    """Return ever finer bracketed versions of `marginal`, which share its memory."""
    group_count, q = normals.shape
    return [
        Bracketed(
            groups=marginal.groups,
            pattern=marginal.pattern,
            rule=Rule.of(points if q > 1 else 1, q - 1, group_count),
            reaches=marginal.reaches,
            axes=marginal.axes,
            memory=marginal.memory,
            normals=normals,
            line_points=line_points,
        )
        for level, (points, line_points) in enumerate(_LEVELS)
        if level < 2 or points ** (q - 1) * line_points * group_count <= MAX_TERMS
    ]


@cache
def _compute_legendre_rule(points: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes `[points, 1]`, and the logs of the weights times the normal's constant."""
    nodes, weights = np.polynomial.legendre.leggauss(points)
    return nodes[:, None], np.log(weights / np.sqrt(2 * np.pi))


def _sum_terms(segments: Iterable[_Segment]) -> np.ndarray:
    """Return the log of each group's integral."""
    return reduce(np.logaddexp, (np.logaddexp.reduce(x.terms, axis=1) for x in segments))
