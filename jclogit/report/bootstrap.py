"""What the bootstrap returns."""

from dataclasses import dataclass

import numpy as np

from jclogit.aliases import Labelled
from jclogit.data.coding import Coding
from jclogit.estimation.reference import critical_values, two_sided
from jclogit.report.tables import Names, label


@dataclass(frozen=True, repr=False, eq=False)
class Bootstrap:
    """In a replicate, a coefficient that diverges is infinite, and one not identified is NaN."""

    _coding: Coding
    _params: np.ndarray
    _failed: np.ndarray
    _df: np.ndarray  # each coefficient's, under a sandwich
    _is_reported: np.ndarray  # whether the fit itself has a standard error for each coefficient

    @property
    def params(self) -> Labelled:
        """One row per replicate."""
        return label(self._params.copy(), self._coding.labelled, None, self._coding.names)

    @property
    def n_failed(self) -> int:
        """The replicates with separation or with a column that they cannot identify."""
        return int(self._failed.sum())

    @property
    def bse(self) -> Labelled:
        """The standard deviations of the replicates: infinite unless all of them are finite."""
        return self._label(np.sqrt(np.diag(self._compute_covariance())))

    def cov_params(self) -> Labelled:
        """The covariance of the replicates."""
        return self._label(self._compute_covariance(), self._coding.names)

    def conf_int(self, alpha: float = 0.05) -> Labelled:
        """Percentile intervals, in columns 0 and 1.

        A replicate that does not determine a coefficient counts as beyond both of its limits.
        Under a sandwich they are widened as its t intervals are, and are NaN where so few units
        inform a coefficient that a limit would lie beyond every replicate.
        """
        critical = critical_values(self._df, alpha) * np.sqrt(1 + 1 / self._df)
        tails = two_sided(critical, np.array(np.inf)) / 2
        lower = list(map(_compute_lower_limit, self._params.T, tails))
        upper = np.negative(list(map(_compute_lower_limit, -self._params.T, tails)))
        limits = np.column_stack([lower, upper])
        limits[np.isfinite(self._df) & (tails * len(self._params) < 1)] = np.nan
        limits[~self._is_reported] = np.nan
        return self._label(limits)

    def __repr__(self) -> str:
        return f"<jclogit.Bootstrap: {len(self._params):,} replicates, {self.n_failed:,} failed>"

    def _compute_covariance(self) -> np.ndarray:
        is_finite = np.isfinite(self._params).all(0)
        covariance = np.atleast_2d(np.cov(np.where(is_finite, self._params, np.nan).T))
        unbounded = np.flatnonzero(self._is_reported & ~is_finite)
        covariance[unbounded, unbounded] = np.inf
        return covariance

    def _label(self, values: np.ndarray, columns: Names = None) -> Labelled:
        return label(values, self._coding.labelled, self._coding.names, columns)


def _compute_lower_limit(values: np.ndarray, probability: float) -> float:
    values = np.where(np.isnan(values), -np.inf, values)
    below = np.quantile(values, probability, method="lower")
    above = np.quantile(values, probability, method="higher")
    if np.isinf(below) or np.isinf(above):
        return float(below)
    return float(np.quantile(values.clip(below, above), probability))
