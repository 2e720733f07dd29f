"""The one rule for testing: what a combination of the estimates, over its error, is compared with.

Matrices hold one combination of the user's coefficients in each row.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from jclogit.checks import significance


@dataclass(frozen=True)
class Reference:
    """Normal and chi-squared; or t and F, when a dispersion was estimated on `df`."""

    df: float = math.inf

    def measured(self, matrix: np.ndarray) -> np.ndarray:
        """Whether each row has a standard error at all."""
        return np.ones(matrix.shape[0], bool)

    def degrees(self, matrix: np.ndarray) -> np.ndarray:
        """Each row's degrees of freedom."""
        return np.full(matrix.shape[0], self.df)

    def yardstick(self, covariance: np.ndarray) -> np.ndarray:
        """The covariance in a joint test's statistic."""
        return covariance

    def joint(self, matrix: np.ndarray) -> tuple[float, float]:
        """For q independent rows, `factor * wald / q` is F on q and `df`: the factor and `df`."""
        return 1.0, self.df


def critical_values(df: np.ndarray, alpha: float) -> np.ndarray:
    significance(alpha)
    if np.isinf(df).all():  # which spares the import
        return np.full(np.shape(df), -NormalDist().inv_cdf(alpha / 2))
    from scipy.special import stdtrit

    return -stdtrit(df, alpha / 2)


def two_sided(statistic: np.ndarray, df: np.ndarray) -> np.ndarray:
    if np.isinf(df).all():
        return np.array([math.erfc(abs(value) / math.sqrt(2)) for value in statistic])
    from scipy.special import stdtr

    return 2 * stdtr(df, -abs(statistic))
