"""A score's *deviate*: the |z| that has the same two-sided tail as the score itself.

Let `r` be the most that one row moves z. Relative to the tail, the normal approximation is off by
up to `r (|z| + 0.8) / 2` for lying on a grid, and by up to `(r z^3 / 6)^2 / 2` for skewness. Each
correction is phased in as its bound nears 10% or 6%, so that no p-value jumps where one begins.
"""

import sys
from dataclasses import replace

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from jclogit.data.matrix import Matrix
from jclogit.estimation.aliasing import exact_tiles
from jclogit.screening import saddlepoint
from jclogit.screening.models import Models
from jclogit.screening.saddlepoint import Grain
from jclogit.screening.scores import Adjustment, Scores, batches
from jclogit.streams import counting
from jclogit.tiles.tile import Sheet

_MAX_STRAY_SHARE = 0.03  # of an exposure's sum of squares that may lie off its grid


def is_coarse(scores: Scores) -> np.ndarray:
    """Whether it would matter if the exposure lay on a grid."""
    return _grid_weight(scores) > 0


def grains(
    adjustment: Adjustment, exposures: Matrix, scores: Scores, wanted: np.ndarray
) -> np.ndarray:
    """`[exposures, 3]`: the `_grain` of each that is `wanted`, and zeros for the rest."""

    def sizes(magnitudes: np.ndarray) -> list[list[tuple[np.ndarray, np.ndarray]]]:
        return [[(x[x > 0], x.max(0)) for x in magnitudes]]

    found, tiles = np.outer(wanted & scores.units, [1.0, 0, 0]), adjustment.likelihood.tiles
    strata = replace(tiles.strata, offset=None)
    block = int(np.clip(2**25 // max(tiles.rows, 1), 1, 256))
    for some in batches(np.flatnonzero(wanted & ~scores.units), block):
        held = exact_tiles(exposures.select(some), strata, tiles.computation, sparse=False)
        kept = np.sqrt(scores.variance[some] / scores.raw_variance[some])
        for j, share, *own in zip(some, kept, *held.search(sizes, sys.maxsize, _magnitudes)):
            differences, largest = (np.concatenate(x, dtype=float) for x in zip(*own))
            found[j] = _grain(differences, largest, share)
    return found


def _magnitudes(sheet: Sheet) -> np.ndarray:
    return abs(sheet.X).reshape(-1, *sheet.mask.shape)


def null_deviates(
    adjustment: Adjustment,
    exposures: Matrix,
    scores: Scores,
    grain: np.ndarray,
    progress: bool | None,
) -> tuple[np.ndarray, np.ndarray]:
    """The deviates for no effect, and which of them took a saddlepoint."""
    found, weight = _normal_deviates(scores, grain)
    with counting(progress, "Tails", int(np.sum(weight > 0))) as advance:
        for some in batches(np.flatnonzero(weight > 0)):
            models = Models.of(adjustment, exposures.select(some))
            found[some] = deviates(models, models.null, scores.some(some), grain[some])
            advance(len(some))
    return found, weight > 0


def deviates(
    models: Models,
    theta: np.ndarray,
    scores: Scores,
    grain: np.ndarray,
    wanted: np.ndarray | bool = True,
) -> np.ndarray:
    """The deviates of the `wanted` scores, which were taken at `theta`."""
    normal, weight = _normal_deviates(scores, grain)
    if not (chosen := (weight > 0) & wanted).any():
        return normal
    logs = saddlepoint.log_two_sided(models, theta, scores, _weight_grain(grain, scores), chosen)
    return np.where(chosen, normal + weight * (_deviate(logs) - normal), normal)


def _normal_deviates(scores: Scores, grain: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With the corrections for grain alone; and the weight that the saddlepoint is to get."""
    weighted = _weight_grain(grain, scores)
    lumpiness = weighted.compute_lumpiness(scores.variance)
    z = np.maximum(abs(scores.score) - weighted.step / 2, 0) / np.sqrt(scores.variance)
    tail = (1 - lumpiness) * log_ndtr(-z) - lumpiness * z**2 / 2
    # The saddlepoint formula is 0 / 0 at the mean, where any p-value is near 1.
    return _deviate(tail + np.log(2)), _skew_weight(scores) * _ramp(z, 0.25, 0.5)


def _weight_grain(grain: np.ndarray, scores: Scores) -> Grain:
    return Grain(*grain.T * _grid_weight(scores))


def _deviate(log_pvalue: np.ndarray) -> np.ndarray:
    return -ndtri_exp(np.minimum(log_pvalue, 0) - np.log(2))


def _grid_weight(scores: Scores) -> np.ndarray:
    error = _stride(scores) * (abs(scores.z) + 0.8) / 2
    return np.maximum(_ramp(error, 0.08, 0.12), _skew_weight(scores))


def _skew_weight(scores: Scores) -> np.ndarray:
    return _ramp(_stride(scores) * abs(scores.z) ** 3, 1.5, 2)


def _stride(scores: Scores) -> np.ndarray:
    """`r`; or 0 where, by Bernstein's bound, no correction could lift the p-value from 0.0."""
    r, z = scores.reach / np.sqrt(scores.variance), abs(scores.z)
    return np.where(z**2 > 2_000 * (1 + r * z), 0, r)


def _ramp(x: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.clip((x - low) / (high - low), 0, 1)


def _grain(differences: np.ndarray, largest: np.ndarray, kept: float) -> tuple[float, ...]:
    """Return the fields of `Grain` for one exposure.

    It takes the sizes of the exposure's differences within strata, and the `largest` in each. A few
    strays may lie off a grid, as from imputing. With no grid, the gaps at the ends are the least
    difference, of which the covariates leave the share `kept`. If few strata count, the values also
    lie in lumps that no smooth curve follows, and only Chernoff's bound is safe.
    """
    sizes = np.sort(differences)
    mass = np.cumsum(sizes**2)
    step = sizes[np.searchsorted(mass, 0.1 * mass[-1])]
    smoothness = float(_ramp(largest.sum() ** 2 / (largest @ largest), 4, 8))
    # A few values can lie near a grid by chance, so they must lie nearer.
    strays = np.sum((sizes - step * np.rint(sizes / step)) ** 2) / mass[-1]
    if strays < max(_MAX_STRAY_SHARE * smoothness, 1e-4):
        return step, 0.0, step * kept * np.sqrt(strays / _MAX_STRAY_SHARE)
    return sizes[0] * kept * smoothness, 1 - smoothness, step * kept
