"""Find the rows whose covariates make a group's likelihood fall sharply as its slopes change.

A row's sharpness is the change of its linear predictor, within its stratum, for one standard
deviation of the group's slopes. Gauss-Hermite quadrature cannot resolve a sharp row.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jclogit.data.arrays import sums_by
from jclogit.data.strata import Strata
from jclogit.likelihood.bracketed import MAX_BRACKETED_SLOPES
from jclogit.likelihood.marginal import Marginal

SHARP = 6.0  # by the fitted distribution of a group's slopes
_EXTREME = 50.0  # by what the group's typical strata could tell of them
_CAP = 5.0  # times the typical range, beyond which a stratum adds no more typical information
_PROBE_DISTANCE = 4.0  # standard deviations
_DOMINANT = 200.0  # times the typical information. An extreme row gives _EXTREME**2


class Sharpest(NamedTuple):
    """Each group's sharpest row."""

    normals: np.ndarray  # [G, q]: its covariates, less those of its stratum's first row
    sharpness: np.ndarray  # [G]
    residual_sharpness: np.ndarray  # [G]: the most that any row has in another direction

    def find_unresolved(self) -> np.ndarray:
        """Mark the groups with an extreme row that the bracketed rule cannot resolve."""
        can_bracket = self.normals.shape[1] <= MAX_BRACKETED_SLOPES
        return (self.residual_sharpness if can_bracket else self.sharpness) >= _EXTREME


@dataclass(frozen=True)
class Differences:
    """The covariates of the random slopes within the informative strata."""

    values: np.ndarray  # [rows, q]: each row less its stratum's first, stratum after stratum
    sizes: np.ndarray  # [strata]
    cases: np.ndarray  # [strata]: times the weights
    group: np.ndarray  # [strata]
    group_count: int

    @classmethod
    def from_strata(
        cls, Z: np.ndarray, strata: Strata, group: np.ndarray, group_count: int
    ) -> "Differences":
        sizes = strata.size[strata.used]
        values = Z[strata.rows_of(strata.used)]
        values -= np.repeat(values[np.cumsum(sizes) - sizes], sizes, axis=0)
        cases = (strata.weight() * strata.cases)[strata.used]
        return cls(values, sizes, cases, group[strata.used], group_count)

    @classmethod
    def concatenate(cls, parts: list["Differences"]) -> "Differences":
        """Join different strata of the same groups."""
        return cls(
            values=np.concatenate([part.values for part in parts]),
            sizes=np.concatenate([part.sizes for part in parts]),
            cases=np.concatenate([part.cases for part in parts]),
            group=np.concatenate([part.group for part in parts]),
            group_count=parts[0].group_count,
        )

    @cached_property
    def ranges(self) -> np.ndarray:
        """`[strata, q]`: the largest absolute difference in each stratum."""
        return np.maximum.reduceat(abs(self.values), np.cumsum(self.sizes) - self.sizes)

    def compute_range_quantile(self, level: float) -> np.ndarray:
        """Return `[q]` quantiles of `ranges`, among the strata in which each covariate varies."""
        return np.array([np.quantile(x[x > 0], level) if x.any() else 0.0 for x in self.ranges.T])

    @cached_property
    def typical_information(self) -> np.ndarray:
        """`[G, q]`: roughly each group's information on each slope, had it no outliers."""
        by_group = sums_by(self.group, self.group_count)
        varies = self.ranges > 0
        log_sums = by_group @ np.log(np.where(varies, self.ranges, 1))
        geometric_mean = np.exp(log_sums / np.maximum(by_group @ varies, 1))
        cap = _CAP * np.maximum(geometric_mean, self.compute_range_quantile(0.5))[self.group]
        return by_group @ (self.cases[:, None] * np.minimum(self.ranges, cap) ** 2 / 8)

    def find_sharpest(self, covariance: np.ndarray, threshold: float) -> Sharpest | None:
        """Return each group's sharpest row, or None if no row's sharpness reaches `threshold`.

        Of the `covariance` of the groups' slopes, `[G, q, q]`, only the diagonal is used.
        """
        sd = np.sqrt(covariance.diagonal(0, 1, 2))
        if not (np.linalg.norm(self.ranges * sd[self.group], axis=1) >= threshold).any():
            return None
        group = np.repeat(self.group, self.sizes)
        scaled = self.values * sd[group]
        lengths = np.linalg.norm(scaled, axis=1)
        sharpness = self._maximize_by_group(lengths, group)
        if sharpness.max() < threshold:
            return None
        is_sharpest = lengths == sharpness[group]
        normals = np.zeros(sd.shape)
        normals[group[is_sharpest]] = self.values[is_sharpest]
        unit = (normals * sd / np.where(sharpness > 0, sharpness, 1)[:, None])[group]
        residuals = np.linalg.norm(scaled - np.vecdot(scaled, unit)[:, None] * unit, axis=1)
        return Sharpest(normals, sharpness, self._maximize_by_group(residuals, group))

    def find_extreme(self) -> Sharpest | None:
        """Return each group's most outlying row, whatever the fit; None if no row is extreme."""
        information = self.typical_information
        variance = 1 / np.where(information > 0, information, np.inf)
        return self.find_sharpest(variance[..., None] * np.eye(variance.shape[1]), _EXTREME)

    def find_truncated(
        self, marginal: Marginal, theta: np.ndarray, suspect: np.ndarray
    ) -> np.ndarray:
        """Mark the slopes whose plausible values an extreme row truncates in a `suspect` group.

        At such values the row dominates the group's score or its information.
        """
        truncated = np.zeros(self.values.shape[1], bool)
        if not suspect.any():
            return truncated
        beta = marginal.split(theta)[0]
        effects = marginal.find_modes(theta).b
        for j, column in enumerate(marginal.compute_covariance(theta).transpose(1, 0, 2)):
            step = column / np.sqrt(np.maximum(column[:, [j]], np.finfo(float).tiny))
            for distance in (-_PROBE_DISTANCE, _PROBE_DISTANCE):
                sums = marginal.groups.sums(beta, effects + distance * step)
                size = sums.score**2 + sums.information.diagonal(0, 1, 2)
                truncated |= (size > _DOMINANT * self.typical_information)[suspect].any(0)
        return truncated

    def _maximize_by_group(self, values: np.ndarray, group: np.ndarray) -> np.ndarray:
        result = np.zeros(self.group_count)
        np.maximum.at(result, group, values)
        return result
