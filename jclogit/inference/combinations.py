"""Coefficients, contrasts and effects with their tests and intervals, which therefore agree."""

from typing import NamedTuple

import numpy as np

from jclogit.errors import AliasingWarning, DegenerateWarning, SeparationWarning, warn
from jclogit.estimation.estimates import Estimates
from jclogit.estimation.reference import critical_values, two_sided
from jclogit.inference.profile import Profile


class Combinations(NamedTuple):
    """Each row of `matrix @ params - value`, tested by the profile if there is one."""

    estimate: np.ndarray
    error: np.ndarray
    df: np.ndarray
    value: np.ndarray
    matrix: np.ndarray | None = None  # only a profile needs it
    profile: Profile | None = None
    progress: bool | None = None

    @classmethod
    def of(
        cls,
        estimates: Estimates,
        matrix: np.ndarray,
        value: np.ndarray,
        by_name: bool,
        quiet: bool = False,
    ) -> "Combinations":
        estimate, error = estimates.combine(matrix, by_name)
        drift = matrix @ np.nan_to_num(estimates.signs)
        diverges = np.isnan(estimate) & (np.count_nonzero(matrix, axis=1) == 1) & (abs(drift) > 0)
        diverges &= ~matrix[:, estimates.aliased].any(1)
        estimate = np.where(diverges, np.copysign(np.inf, drift), estimate)
        if not quiet:
            _explain(estimates, matrix, np.isnan(estimate), np.isnan(error) & ~diverges)
        df = estimates.degrees(matrix, ~np.isnan(error))
        matrix = np.where(np.isnan(estimate)[:, None], np.nan, matrix)
        return cls(estimate - value, error, df, value, matrix)

    def statistics(self) -> np.ndarray:
        if self.profile is None:
            with np.errstate(divide="ignore", invalid="ignore"):
                return self.estimate / self.error
        known, matrix = self._known()
        result = np.full(len(known), np.nan)
        result[known] = self.profile.statistics(matrix, self.value[known], self.progress)
        return result

    def pvalues(self) -> np.ndarray:
        return two_sided(self.statistics(), self.df)

    def limits(self, alpha: float) -> np.ndarray:
        critical = critical_values(self.df, alpha)
        if self.profile is None:
            return self.estimate[:, None] + (critical * self.error)[:, None] * [-1, 1]
        known, matrix = self._known()
        result = np.full((len(known), 2), np.nan)
        result[known] = self.profile.limits(matrix, critical.max(initial=0), self.progress)
        return result - self.value[:, None]

    def _known(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.matrix is not None
        known = ~np.isnan(self.matrix).any(1)
        return known, self.matrix[known]


def _explain(
    estimates: Estimates, matrix: np.ndarray, unknown: np.ndarray, unmeasured: np.ndarray
) -> None:
    aliased = unknown & (np.isnan(matrix).any(1) | ~estimates.sees(matrix, estimates.aliases))
    reasons = [
        (aliased, AliasingWarning, "no variation within strata identifies that comparison"),
        (unknown & ~aliased, SeparationWarning, "it has no finite estimate, under separation"),
        (
            unmeasured & ~unknown & bool(estimates.errors.invalid),
            DegenerateWarning,
            "its standard error is undefined, as one cluster or stratum has all its information",
        ),
    ]
    for rows, category, reason in reasons:
        if rows.any():
            warn(f"Row {rows.argmax()} of the table (counting from 0) has NaN: {reason}.", category)
