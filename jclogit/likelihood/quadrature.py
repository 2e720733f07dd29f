"""Rules that integrate against the standard normal density in q dimensions."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

MOST_POINTS = 200
MOST_NODES = 2**15
MAX_TERMS = 2**28  # groups times nodes, beyond which a rule is not refined
_REFINEMENTS = 3, 5, 7, 10, 13, 17, 25, 41, 65, 101
_MOST_GRIDDED = 3  # dimensions; a grid of five points in six would have 15,625 nodes
_MAX_PRODUCT_NODES = 2**15  # before those of negligible weight are dropped
_SOBOL_NODES = 2**14
_NEGLIGIBLE_MASS = 1e-7  # of the nodes that a product rule drops
_TRAPEZOID_LIMIT = 6.0  # standard deviations


class Rule(NamedTuple):
    points: int
    nodes: np.ndarray  # [K, q]
    log_weights: np.ndarray  # [K]
    turns: np.ndarray | None  # [G, q, q]: each group's own rotation of the nodes

    @classmethod
    def of(cls, points: int, q: int, groups: int) -> "Rule":
        if points == 1:
            return cls(1, np.zeros((1, q)), np.zeros(1), None)
        return _grid(points, q) if q <= _MOST_GRIDDED else _spheres(points, q, groups)

    @property
    def name(self) -> str:
        if self.points == 1:
            return "Laplace's approximation"
        kind = "Gauss-Hermite" if self.turns is None else "spherical-radial"
        return f"adaptive {kind}, points={self.points} ({len(self.nodes):,} nodes per group)"


def count_nodes(points: int, q: int) -> int:
    if points == 1 or q <= _MOST_GRIDDED:
        return points**q
    radii, frames = _sphere_sizes(points, q)
    return radii * frames * 2 * q


def list_refinements(q: int, groups: int) -> list[int]:
    """Return the `points` of the ever finer rules whose terms fit in memory, for q slopes."""
    return [
        points
        for points in _REFINEMENTS
        if (nodes := count_nodes(points, q)) <= MOST_NODES
        and (points == 3 or nodes * groups <= MAX_TERMS)
    ]


def round_scales(scales: np.ndarray) -> np.ndarray:
    """Round `[..., q]` scales up to few values, so that integrands can share a `build_fixed_rule`.

    They are infinite where no product rule is small enough, and zero along negligible axes.
    """
    # With three axes or more, nodes are so costly that a larger error is accepted.
    scales = scales * np.where(np.sum(scales > 0.25, axis=-1, keepdims=True) > 2, 0.55, 1)
    rounded = 2 ** (np.ceil(2 * np.log2(np.maximum(scales, 0.25))) / 2)
    rounded[scales < 1e-6] = 0
    node_count = np.prod(np.minimum(*_count_axis_nodes(rounded)), axis=-1, keepdims=True)
    return np.where((node_count > _MAX_PRODUCT_NODES) & (rounded > 0), np.inf, rounded)


@lru_cache(maxsize=16)
def build_fixed_rule(scales: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return nodes `[K, q]` and weights for logistic functions of `scales * u`, at any location.

    For scales from `round_scales`, a product rule's absolute error is under 1e-6 with two axes, and
    1e-4 with more. Infinite scales get a seeded Sobol sequence, whose error is 1e-4 to 1e-3.
    """
    if math.inf in scales:
        from scipy.special import ndtri
        from scipy.stats.qmc import Sobol

        active = np.flatnonzero(scales)
        nodes = np.zeros((_SOBOL_NODES, len(scales)))
        nodes[:, active] = ndtri(Sobol(len(active), bits=52, seed=0).random(_SOBOL_NODES))
        return nodes, np.full(_SOBOL_NODES, 1 / _SOBOL_NODES)
    axes, log_weights = zip(*map(_build_axis, scales))
    nodes = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(scales))
    log_weight = np.sum(np.meshgrid(*log_weights), axis=0).ravel()
    ascending = np.sort(log_weight)
    smallest = ascending[np.searchsorted(np.cumsum(np.exp(ascending)), _NEGLIGIBLE_MASS)]
    kept = log_weight > smallest - 1e-9  # with its ties, so that the rule stays symmetric
    weights = np.exp(log_weight[kept])
    return nodes[kept], weights / weights.sum()


def _count_axis_nodes(scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes that Gauss-Hermite's rule needs, and those that the trapezoid rule needs.

    The logistic function has poles `pi / scale` from the real line. So the first rule's error is
    about `exp(-2 pi sqrt(nodes) / scale)`, and the second's `exp(-2 pi**2 / (scale * spacing))`.
    """
    gauss = np.where(scale > 0, np.ceil(2 + 3 * scale + 3 * scale**2), 1)
    return gauss, np.ceil(2 * _TRAPEZOID_LIMIT * np.hypot(1, scale / 1.4)) + 1


def _build_axis(scale: float) -> tuple[np.ndarray, np.ndarray]:
    gauss_count, trapezoid_count = map(int, _count_axis_nodes(np.array(scale)))
    if gauss_count <= trapezoid_count:
        nodes, weights = np.polynomial.hermite_e.hermegauss(gauss_count)
    else:
        nodes = np.linspace(-_TRAPEZOID_LIMIT, _TRAPEZOID_LIMIT, trapezoid_count)
        weights = np.exp(-(nodes**2) / 2)
    return nodes, np.log(weights / weights.sum())


def _grid(points: int, q: int) -> Rule:
    nodes, weights = np.polynomial.hermite_e.hermegauss(points)
    each = np.indices([points] * q).reshape(q, -1).T
    return Rule(points, nodes[each], np.log(weights / weights.sum())[each].sum(1), None)


def _spheres(points: int, q: int, groups: int) -> Rule:
    """Gauss's rule for the radius, and both ends of seeded orthogonal axes for the direction.

    That is exact up to cubics, and reaches as far into the tails as a grid. Each group turns the
    nodes its own way, so that the groups' errors cancel where they would add up.
    """
    from scipy.special import roots_genlaguerre

    radii, frames = _sphere_sizes(points, q)
    half_squares, weights = roots_genlaguerre(radii, q / 2 - 1)
    generator = np.random.default_rng(points)
    axes, turns = (
        np.linalg.qr(generator.standard_normal((*count, q, q)))[0]
        for count in ((radii, frames), (groups,))
    )
    nodes = np.concatenate([axes, -axes], axis=1) * np.sqrt(2 * half_squares)[:, None, None, None]
    each = 2 * frames * q
    log_weights = np.repeat(np.log(weights / weights.sum() / each), each)
    return Rule(points, nodes.reshape(-1, q), log_weights, turns)


def _sphere_sizes(points: int, q: int) -> tuple[int, int]:
    return points // 2 + 1, -(-4 * points**2 // q)
