"""Sandwich errors, corrected for leverage, with Satterthwaite's degrees of freedom.

In the whitened coordinates of `leverage`, a unit's score at the truth is `e`, of variance `K`. At
the estimate it is `e - H sum(e)`, so that between units g and h the covariance of the scores is

    (g == h) K_g - K_g H_h - H_g K_h + H_g sum(K) H_h.

Each score is multiplied by the symmetric `A` that restores its variance to `K_g`, which without
weights is Bell and McCaffrey's `(I - H)^(-1/2)`. The sum of their squares is then unbiased, and
is treated as the Wishart matrix that has the same total variance (Pustejovsky and Tipton).
"""

import math
from dataclasses import dataclass

import numpy as np

from jclogit.data.matrix import Matrix
from jclogit.estimation import crossed
from jclogit.estimation.fitted import FittedData
from jclogit.estimation.leverage import Heavy, measure
from jclogit.estimation.reference import Reference

_MOST_COUPLED = 128  # units; among more, covariances change the degrees of freedom by under 1%


@dataclass(frozen=True, kw_only=True)
class Sandwich(Reference):
    """Stata's, with normal tests."""

    units: float
    root: np.ndarray  # [p, free]: takes the user's combinations to whitened coordinates
    meat: np.ndarray
    lone: np.ndarray  # [directions, free]: those that one unit alone informs

    def measured(self, matrix: np.ndarray) -> np.ndarray:
        a = matrix @ self.root
        length, alone = np.vecdot(a, a), np.sum((a @ self.lone.T) ** 2, axis=1)
        typical = np.trace(self.meat) / max(len(self.meat), 1)
        return (alone <= 1e-7 * length) & (np.vecdot(a @ self.meat, a) >= 1e-12 * typical * length)

    def joint(self, matrix: np.ndarray) -> tuple[float, float]:
        return (1.0 if len(matrix) < self.units else math.nan), self.df


@dataclass(frozen=True, kw_only=True)
class Corrected(Sandwich):
    heavy: Heavy
    adjustment: np.ndarray  # [G, r, r]: A
    variance: np.ndarray  # the sum of K
    light_share: float
    links: float  # how many times as noisy the meat is for its products between linked units

    def degrees(self, matrix: np.ndarray) -> np.ndarray:
        a, (G, _, p) = matrix @ self.root, self.heavy.axes.shape
        step = max(2**21 // (G * p + _MOST_COUPLED**2), 1)
        each = [self._wishart(a[k : k + step, :, None]) for k in range(0, len(a), step)]
        return np.concatenate([np.empty(0), *each])

    def joint(self, matrix: np.ndarray) -> tuple[float, float]:
        """Hotelling's T-squared."""
        q, df = len(matrix), float(self._wishart((matrix @ self.root).T[None])[0])
        enough = df - q + 1 > 0 and q < self.units
        return ((df - q + 1) / df, df - q + 1) if enough else (math.nan, math.nan)

    def _wishart(self, a: np.ndarray) -> np.ndarray:
        """The degrees of freedom of the sandwich in each set of q combinations, `[sets, p, q]`."""
        (sets, _, q), (_, copies, _, axes, shares, K) = a.shape, self.heavy
        a = a @ _power(a.mT @ self.variance @ a, -0.5)  # so that its mean is the identity

        def noise(block: np.ndarray) -> np.ndarray:
            return np.trace(block, axis1=-2, axis2=-1) ** 2 + np.sum(block * block.mT, (-2, -1))

        def each(matrix: np.ndarray, x: np.ndarray) -> np.ndarray:
            """`[G, i, j] x [G, j, sets, q]`, with one product for each unit."""
            return (matrix @ x.reshape(*x.shape[:2], sets * q)).reshape(*matrix.shape[:2], sets, q)

        own = np.tensordot(axes, a, (2, 1))
        blocks = own.transpose(2, 0, 3, 1) @ each(K, own).transpose(2, 0, 1, 3)
        mass = np.trace(blocks, axis1=-2, axis2=-1) * copies
        # Light units count as if each had the largest share among them.
        bound = self.light_share * np.linalg.norm(a, 2, (1, 2)) ** 2
        total = noise(blocks) @ copies + 2 * bound * np.maximum(q - mass.sum(1), 0)

        k = min(len(copies), _MOST_COUPLED, max(2048 // q, 2))
        top, adjusted = np.argsort(-mass, axis=1)[:, :k], each(self.adjustment, own)
        x, b = (
            each(axes.mT, part)[top, :, np.arange(sets)[:, None]].mT.reshape(sets, k * q, len(a[0]))
            for part in (each(K, adjusted), shares[..., None, None] * adjusted)
        )
        half = (b @ self.variance / 2 - x) @ b.mT
        between = (half + half.mT).reshape(sets, k, q, k, q).swapaxes(2, 3)
        pairs = copies[top][:, :, None] * (copies[top][:, None] - np.eye(k))
        total += np.sum(pairs * noise(between), axis=(1, 2))
        with np.errstate(divide="ignore"):
            return q * (q + 1) / (self.links * total)


def sandwich(data: FittedData, X: Matrix, corrected: bool) -> tuple[np.ndarray, Sandwich, str]:
    """The covariance in the solver's coordinates, its reference distribution, and its name."""
    likelihood, strata, p = data.likelihood, data.strata, len(data.likelihood.free)
    copies, noun = strata.copies(), "strata" if strata.cluster is None else "clusters"
    count = likelihood.tiles.total(strata.units()[1] if copies is None else copies.sum())
    count = count if strata.row_cluster is None else crossed.count(strata)
    if count < 2:
        raise ValueError(f"Sandwich errors need at least two {noun}, and there is one.")
    name = f"sandwich ({'CR2' if corrected else 'CR1'}), over {count:,.0f} {noun}"
    try:
        whitening = data.whitening()
    except np.linalg.LinAlgError:  # of a fit that did not converge
        whitening = np.empty((0, 0))
    if not len(whitening):
        root, nothing = np.zeros((likelihood.tiles.p, 0)), np.empty((0, 0))
        return (
            np.full((p, p), np.nan),
            Sandwich(units=count, root=root, meat=nothing, lone=nothing),
            name,
        )

    # With many columns each unit's matrix costs more, and only larger shares are worth it.
    negligible = 0.0 if count * p**2 <= 2**17 else float(np.clip(p**2 / 2**20, 0.005, 0.05))
    units = measure(data, X, whitening, negligible if corrected else 0.5)
    heavy, scores = units.heavy, units.heavy.score
    tolerance = 1e-9 if likelihood.dtype == np.float64 else 1e-4
    lone = heavy.shares > 1 - tolerance
    if corrected:
        adjustment = _adjustment(heavy, ~lone & (heavy.shares > 0), units.variance)
        along = heavy.axes @ scores[..., None]
        scores = scores + (heavy.axes.mT @ (adjustment @ along - along))[..., 0]
    meat = units.light_meat + scores.T * heavy.copies @ scores
    noise_ratio = 1.0
    lone_directions = heavy.axes[lone]
    if strata.row_cluster is not None:
        if corrected or not crossed.has_large_strata(strata):
            linked_meat, noise_ratio, confined = crossed.measure_links(data, whitening, tolerance)
            meat = meat + linked_meat
        else:
            meat, confined = crossed.sum_by_rows(data, X, whitening)
        lone_directions = np.concatenate([lone_directions, confined])
    if not corrected:
        meat = meat * count / (count - 1)
    root = likelihood.to_user(whitening.T)
    shared = {"units": count, "root": root, "meat": meat, "lone": lone_directions}
    covariance = whitening.T @ meat @ whitening
    if not corrected:
        return covariance, Sandwich(**shared), name
    reference = Corrected(
        **shared,
        heavy=heavy,
        adjustment=adjustment,
        variance=units.variance,
        light_share=units.light_share,
        links=noise_ratio,
    )
    return covariance, reference, name


def _adjustment(heavy: Heavy, live: np.ndarray, total: np.ndarray) -> np.ndarray:
    """`A` with `A D A = K`, where `D` is the variance of the score at the estimate."""
    shares, identity = heavy.shares, np.eye(live.shape[1])
    if np.array_equal(total, np.eye(len(total))):
        return (live / np.sqrt(np.where(live, 1 - shares, 1)))[..., None] * identity
    K, both = heavy.variance, live[:, :, None] & live[:, None]
    others = heavy.axes @ total @ heavy.axes.mT - K
    D = _scaled(K, 1 - shares) + _scaled(others, shares)
    size = np.trace(K, axis1=1, axis2=2)[:, None, None] + np.finfo(float).tiny
    K, D = (np.where(both, x / size, identity) for x in (K, D))
    half, inverse_half = _power(D, 0.5), _power(D, -0.5)
    return both * (inverse_half @ _power(half @ K @ half, 0.5) @ inverse_half)


def _scaled(matrices: np.ndarray, by: np.ndarray) -> np.ndarray:
    return by[:, :, None] * matrices * by[:, None]


def _power(matrices: np.ndarray, exponent: float) -> np.ndarray:
    """Of symmetric matrices, leaving out directions that are zero to within rounding."""
    values, vectors = np.linalg.eigh(matrices)
    kept = values > 1e-14 * values[..., -1:]
    return vectors * (kept * np.where(kept, values, 1) ** exponent)[..., None, :] @ vectors.mT
