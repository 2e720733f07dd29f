"""The knots and the penalized basis of one smooth."""

from typing import NamedTuple

import numpy as np

from jclogit.data.arrays import csr
from jclogit.data.coding import Fences
from jclogit.data.matrix import eps_of, noise_level

_SAMPLE_SIZE = 2_000
# A value is an outlier this many ranges from the median, were all knots at their median spacing.
_FENCE_RANGES = 2
_MAX_RANGES = 1e8  # the basis is singular to float64 precision from about 1e10


class SmoothBasis(NamedTuple):
    """A line, then splines whose squared coefficients sum to a multiple of the penalty.

    On the fitted values, the splines are orthogonal to each other, the line and a constant,
    except that all are centred on the values that are not outliers.
    """

    centre: float
    knots: np.ndarray
    values: np.ndarray  # [knots, splines]
    curvatures: np.ndarray  # [knots, splines], in units of the knots' range
    fences: Fences | None = None

    @property
    def spline_count(self) -> int:
        return self.values.shape[1]

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        """Return the line and the splines at `x`, as columns."""
        if not self.spline_count:
            return (x - self.centre)[:, None]
        splines = _evaluate_spline(x, self.knots, self.values, self.curvatures)
        return np.column_stack([x - self.centre, splines])


def build_smooth_basis(x: np.ndarray, weights: np.ndarray, df: int) -> SmoothBasis:
    """Return the basis for values `x` that occur `weights` times. Two values give a line alone."""
    distinct, masses = _count_distinct_values(x, weights)
    if len(distinct) < 3:
        centre = distinct.sum() / max(len(distinct), 1)
        return SmoothBasis(float(centre), distinct, np.empty((0, 0)), np.empty((0, 0)))
    knot_count = min(df + 1, len(distinct))
    knots = _place_quantile_knots(distinct, masses, knot_count)
    fences = _find_fences(knots)
    if fences is not None:
        knots = _place_knots_beside_outliers(distinct, masses, knot_count, fences)
    gaps = np.diff(knots) / (knots[-1] - knots[0])

    # The curvature c is linear between knots and 0 at both ends. With the tridiagonal R of Green
    # and Silverman, its squared integral is c' R c, and R c is the change of the chords' slopes.
    R = np.diag(gaps[:-1] + gaps[1:]) / 3 + np.diag(gaps[1:-1], -1) / 6 + np.diag(gaps[1:-1], 1) / 6
    root = np.linalg.cholesky(R)
    curvatures = np.pad(np.linalg.inv(root).T, ((1, 1), (0, 0)))
    # Integrating outward from the middle keeps a distant outlier's size out of the other values.
    middle = len(gaps) // 2
    values = _integrate_outward(gaps[:, None] * _integrate_outward(root, middle), middle)

    ranks = (np.arange(_SAMPLE_SIZE) + 0.5) / _SAMPLE_SIZE * masses.sum()
    sample = np.append(distinct[np.searchsorted(np.cumsum(masses), ranks)], knots)
    centre = sample.mean()
    line = sample - centre
    basis = _evaluate_spline(sample, knots, values, curvatures)
    intercepts = basis.mean(0)
    slopes = line @ basis / (line @ line)
    basis -= intercepts + np.outer(line, slopes)
    values -= intercepts + np.outer(knots - centre, slopes)
    _, singular_values, right_vectors = np.linalg.svd(basis, full_matrices=False)
    scale = np.sqrt(len(sample)) / singular_values[0]
    rotation = right_vectors.T * np.copysign(scale, right_vectors @ basis[-1])
    if fences is not None:
        # A mean that outliers set would make a level's columns nearly multiples of its indicator.
        is_inside = (sample >= fences.low) & (sample <= fences.high)
        centre = sample[is_inside].mean()
        values -= basis[is_inside].mean(0)
        fences = fences._replace(low=fences.low - centre, high=fences.high - centre)
    return SmoothBasis(float(centre), knots, values @ rotation, curvatures @ rotation, fences)


def _count_distinct_values(x: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values in order, and their total weights.

    Values that differ by rounding error are merged. Bins do not chain, as small gaps would.
    """
    order = np.argsort(x)
    x = x[order]
    magnitudes = abs(x[x != 0])
    if not len(magnitudes):
        return x[:1], weights[:1]
    bin_width = noise_level(np.array(eps_of(x.dtype))) * np.quantile(magnitudes, 0.9)
    starts = np.flatnonzero(np.diff(np.rint(x / bin_width), prepend=-np.inf))
    return x[starts], np.add.reduceat(weights[order], starts)


def _place_quantile_knots(distinct: np.ndarray, masses: np.ndarray, knot_count: int) -> np.ndarray:
    """Return quantiles of the rows, with at most one interval between two neighbouring values.

    A value that many rows share would otherwise take several knots.
    """
    gap_masses = masses[:-1] + masses[1:]
    # The cap c solves sum(min(gap_masses, c)) = c * (knot_count - 1).
    smaller_totals = np.cumsum(np.sort(gap_masses))[::-1][: knot_count - 1]
    cap = np.min(smaller_totals / np.arange(knot_count - 1, 0, -1))
    positions = np.append(0, np.cumsum(np.minimum(gap_masses, cap)))
    targets = np.linspace(0, positions[-1], knot_count)
    # Rounding must not move a knot off its value and into the gap before a distant outlier.
    nearest = np.searchsorted(positions, targets - 1e-9 * cap)
    targets = np.where(positions[nearest] <= targets + 1e-9 * cap, positions[nearest], targets)
    return np.interp(targets, positions, distinct)


def _find_fences(knots: np.ndarray) -> Fences | None:
    """Return the values beyond which outliers lie, if any do."""
    median = np.quantile(knots, 0.5, method="lower")
    typical_range = (len(knots) - 1) * np.quantile(np.diff(knots), 0.5, method="lower")
    extreme = knots[np.argmax(abs(knots - median))]
    distance = float(abs(extreme - median) / typical_range)
    if distance > _MAX_RANGES:
        raise ValueError(
            f"the value {extreme:g} is over {_MAX_RANGES:g} times as far out as the typical values "
            f"around {median:g} are spread, so a smooth would be lost to rounding. If it is a code "
            "for a missing value, replace it with NaN; otherwise smooth the logarithm"
        )
    if distance <= _FENCE_RANGES:
        return None
    half_width = _FENCE_RANGES * typical_range
    return Fences(median - half_width, median + half_width, distance)


def _place_knots_beside_outliers(
    distinct: np.ndarray, masses: np.ndarray, knot_count: int, fences: Fences
) -> np.ndarray:
    """Return knots of which one ends the values inside each of the `fences`.

    A very wide interval is almost straight, so outliers must not share one with other values.
    """
    first = int(np.searchsorted(distinct, fences.low))
    last = int(np.searchsorted(distinct, fences.high, side="right")) - 1
    parts = [slice(0, first + 1), slice(first, last + 1), slice(last, len(distinct))]
    shares = np.array([masses[:first].sum(), masses[last + 1 :].sum()]) / masses.sum()
    tail_counts = np.maximum(np.rint(shares * (knot_count - 1)).astype(int), 1)
    below, above = np.minimum(tail_counts, [first, len(distinct) - 1 - last])
    interval_counts = [below, min(knot_count - 1 - below - above, last - first), above]
    if interval_counts[1] < 1:
        return _place_quantile_knots(distinct, masses, knot_count)
    knots = [
        _place_quantile_knots(distinct[part], masses[part], count + 1)
        for part, count in zip(parts, interval_counts)
        if count
    ]
    return np.unique(np.concatenate(knots))


def _integrate_outward(increments: np.ndarray, origin: int) -> np.ndarray:
    """Return cumulative sums of `increments` along the first axis that are 0 at index `origin`."""
    before = -np.cumsum(increments[:origin][::-1], axis=0)[::-1]
    after = np.cumsum(increments[origin:], axis=0)
    return np.concatenate([before, np.zeros((1, increments.shape[1])), after])


def _evaluate_spline(
    x: np.ndarray, knots: np.ndarray, values: np.ndarray, curvatures: np.ndarray
) -> np.ndarray:
    """Evaluate natural splines from their `values` and `curvatures`, both `[knots, splines]`.

    Curvatures are in units of the knots' range. The splines are linear beyond that range.
    """
    left = np.clip(np.searchsorted(knots, x) - 1, 0, len(knots) - 2)
    gap = np.diff(knots)[left]
    left_weight = (knots[left + 1] - x) / gap
    right_weight = (x - knots[left]) / gap
    left_inside = np.clip(left_weight, 0, 1)
    right_inside = np.clip(right_weight, 0, 1)
    factor = -((gap / (knots[-1] - knots[0])) ** 2) / 6
    weights = np.column_stack(
        [
            left_weight,
            right_weight,
            factor * left_weight * right_inside * (1 + left_inside),
            factor * right_weight * left_inside * (1 + right_inside),
        ]
    )
    indices = left[:, None] + [0, 1, len(knots), len(knots) + 1]
    row_starts = 4 * np.arange(len(x) + 1)
    interpolation = csr((weights.ravel(), indices.ravel(), row_starts), (len(x), 2 * len(knots)))
    return interpolation @ np.vstack([values, curvatures])
