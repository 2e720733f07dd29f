"""Small-sample tests for fits with random slopes.

The covariance V of the coefficients depends on the covariance S of the slopes, whose maximum
likelihood estimate is too small on average, and noisy. Both errors are measured in the normal
model that has each group's curvature at its mode:

- One scoring step of the restricted likelihood (REML) estimates the bias of S.
- The inverse of its expected information estimates the covariance of the entries of S.

A statistic is then `sqrt(inflation) * t`, on Satterthwaite's degrees of freedom. That is the exact
t test if the groups are large and equal. Standard errors stay those of the observed information,
so the reported degrees of freedom are those of the t or F with the same 5% critical value.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from jclogit.data.arrays import Either, quadratic_forms
from jclogit.estimation.reference import Reference

_LEVEL = 0.95  # the quantile at which distributions are matched
_MAX_DF = 1e4  # beyond which the critical value is within 0.012% of the normal one
_MIN_DF = 0.1  # whose critical value is 1.7e12
_MIN_RESIDUAL_SHARE = 1e-3  # of the information on S; less is the error of finite differences
_CELL_COUNT = 4096  # of the grid on which distributions are convolved


class CovarianceError(NamedTuple):
    """The sampling error of a covariance matrix that is linear in S."""

    bias: np.ndarray  # [n, n]: what must be added to make it unbiased
    noise: np.ndarray  # [sources, n, n]: its change for each independent unit of error

    def project(self, rows: Either) -> tuple[np.ndarray, np.ndarray]:
        """Return the bias `[rows]` and the noise `[sources, rows]` of each row's variance."""
        noise = np.array([quadratic_forms(rows, source) for source in self.noise])
        return quadratic_forms(rows, self.bias), noise

    def transform(self, matrix: np.ndarray) -> "CovarianceError":
        """Return the error of `matrix @ covariance @ matrix.T`."""
        return CovarianceError(matrix @ self.bias @ matrix.T, matrix @ self.noise @ matrix.T)


class RestrictedFit(NamedTuple):
    """What the restricted likelihood says of the maximum likelihood estimate of S."""

    error: CovarianceError
    residual_df: np.ndarray  # [q]: of each variance. With equal groups, their number less 1
    variance_ratio: np.ndarray  # [q]: the sampling variance of each, by REML over by ML


@dataclass(frozen=True, kw_only=True)
class Satterthwaite(Reference):
    """The reference distribution of a fit with random slopes. No array has an axis of groups."""

    covariance: np.ndarray  # [p, p]: V
    error: CovarianceError  # of V
    slope_error: CovarianceError  # of S, from the same sources
    min_df: float  # the fewest degrees of freedom of a variance in S

    def degrees(self, matrix: np.ndarray) -> np.ndarray:
        variance = quadratic_forms(matrix, self.covariance)
        bias, noise = self.error.project(matrix)
        return self._compute_df(variance, bias, noise)

    def compute_prediction_df(
        self, matrix: Either, slope_matrix: np.ndarray, variance: np.ndarray
    ) -> np.ndarray:
        """Return the degrees of freedom of rows that add a new group's effects to the coefficients.

        Args:
            matrix: `[rows, p]`, the weights of the coefficients.
            slope_matrix: `[rows, q]`, the weights of the effects.
            variance: `[rows]`, that of the sum.
        """
        bias, noise = self.error.project(matrix)
        slope_bias, slope_noise = self.slope_error.project(slope_matrix)
        return self._compute_df(variance, bias + slope_bias, noise + slope_noise)

    def joint(self, matrix: np.ndarray) -> tuple[float, float]:
        """Treat the statistic as a sum of independent squared t statistics.

        They lie along the principal axes of the error of V. That is close both to Hotelling's test
        of several mean slopes and to the F test of a group-level factor.
        """
        if len(matrix) == 1:
            return 1.0, float(self.degrees(matrix)[0])
        (bias, noise), min_df = self._standardize(matrix)
        inflation, inverse_df = _limit_df(bias.diagonal(), _compute_inverse_df(noise), min_df)
        noisy = inverse_df + inflation - 1 > 1 / _MAX_DF
        if not noisy.any():
            return 1.0, math.inf
        df = 1 / np.maximum(inverse_df[noisy], 1 / _MAX_DF)
        quantile = _compute_sum_quantile(inflation[noisy], df, int(np.sum(~noisy)))
        return 1.0, float(_match_df(np.array(quantile / len(matrix)), len(matrix)))

    def compute_ratio_excess(self, matrix: np.ndarray) -> float:
        """Return the mean of the likelihood-ratio statistic for these rows, less their number."""
        error, min_df = self._standardize(matrix)
        # The statistic estimates S anew under the hypothesis, which removes any excess noise.
        excess = np.maximum(_compute_inverse_df(error.noise) * min_df, 1)
        bias, noise = error.transform(np.diag(excess**-0.25))
        traces = np.trace(noise, axis1=1, axis2=2)
        return max(float(np.trace(bias) + np.sum(noise**2) / 2 - traces @ traces / 4), 0.0)

    def _compute_df(self, variance: np.ndarray, bias: np.ndarray, noise: np.ndarray) -> np.ndarray:
        variance = np.where(variance > 0, variance, np.inf)
        inverse_df = np.sum((noise / variance) ** 2, axis=0) / 2
        inflation, inverse_df = _limit_df(bias / variance, inverse_df, self.min_df)
        quantile = np.exp(np.interp(inverse_df, *_tabulate_quantiles(1)))
        return _match_df(quantile * inflation, 1)

    def _standardize(self, matrix: np.ndarray) -> tuple[CovarianceError, float]:
        """Return the error of V along its whitened principal axes, and the least df of an axis."""
        whitening = _compute_whitening(matrix @ self.covariance @ matrix.T)
        error = self.error.transform(whitening @ matrix)
        axes = np.linalg.eigh(np.sum(error.noise @ error.noise, axis=0) + error.bias)[1].T
        # In a Wishart matrix of this dimension, each axis has 2 / (dimension + 1) of the df.
        dimension = min(len(matrix), len(self.slope_error.bias))
        return error.transform(axes), 2 * self.min_df / (dimension + 1)


def fit_restricted(
    precision: np.ndarray, loading: np.ndarray, covariance: np.ndarray, estimated: np.ndarray
) -> RestrictedFit:
    """Estimate the bias and the noise of the maximum likelihood estimate of S.

    Args:
        precision: `[G, q, q]`, M: the information of each group on the mean of its slopes.
        loading: `[G, p, q]`, B: the fall of each group's score for a unit of each coefficient.
        covariance: `[p, p]`, V, with S held fixed.
        estimated: `[q, q]`, which marks the estimated entries in the lower triangle of S.
    """
    first, second = np.nonzero(estimated)
    is_variance = first == second
    basis = np.zeros((len(first), *estimated.shape))
    basis[np.arange(len(first)), first, second] = 1
    basis[np.arange(len(first)), second, first] = 1

    def sum_traces(left: np.ndarray) -> np.ndarray:
        """Return the sum over groups of `trace(left E_k M E_l)`, for the matrices E of `basis`."""
        products = np.tensordot(left, precision, (0, 0))
        return np.einsum("abcd,kbc,lda->kl", products, basis, basis, optimize=True)

    leverage = loading.mT @ covariance @ loading
    changes = covariance @ _propagate(loading, basis)
    full = sum_traces(precision) / 2
    restricted = (
        full - sum_traces(leverage) + np.tensordot(changes, changes.mT, ((1, 2), (1, 2))) / 2
    )
    whitening = _compute_whitening(full)
    shares, axes = np.linalg.eigh(whitening @ (restricted + restricted.T) @ whitening.T / 2)
    root = whitening.T @ axes / np.sqrt(np.clip(shares, _MIN_RESIDUAL_SHARE, 1))
    step = root @ (root.T @ np.trace(changes, axis1=1, axis2=2)) / 2

    # With P the matrix of REML's quadratic form, the df are trace(P)**2 / trace(P P).
    traces = np.maximum((precision - leverage).sum(0).diagonal(), 0)
    squares = 2 * np.maximum(restricted, _MIN_RESIDUAL_SHARE * full).diagonal()[is_variance]
    variance_ratio = np.sum(root**2, axis=1) / np.sum(whitening**2, axis=0)
    return RestrictedFit(
        error=CovarianceError(np.tensordot(step, basis, 1), np.tensordot(root.T, basis, 1)),
        residual_df=np.maximum(traces**2 / squares, _MIN_DF),
        variance_ratio=variance_ratio[is_variance],
    )


def build_reference(
    restricted: RestrictedFit, between: np.ndarray, influence: np.ndarray, covariance: np.ndarray
) -> Satterthwaite:
    """Propagate the error of S to the coefficients.

    An estimate that is truncated at zero has less bias and less noise, so both get a weight. That
    falls from 1 to 1/2, the chance of a positive estimate when a variance is zero. The cubic, and
    the smaller discount under 4 residual df, were chosen to keep the size of a 5% test near or
    under 6% in the normal model, at every variance.

    Args:
        restricted: The error of S.
        between: `[q]`, the share of the variance of a group's own estimate that is due to S.
        influence: `[G, p, q]`, V B: the change of the coefficients with each group's slopes.
        covariance: `[p, p]`, the reported covariance of the coefficients.
    """
    discount = np.minimum(restricted.residual_df / 8, 1 / 2)
    weight = 1 - discount * (1 - np.minimum(between, 1)) ** 3
    weights = np.sqrt(np.outer(weight, weight))
    bias = restricted.error.bias * weights
    noise = restricted.error.noise * np.sqrt(weights)
    return Satterthwaite(
        covariance=covariance,
        error=CovarianceError(_propagate(influence, bias[None])[0], _propagate(influence, noise)),
        slope_error=CovarianceError(bias, noise),
        min_df=float(np.min(restricted.residual_df / weight)),
    )


def _compute_inverse_df(noise: np.ndarray) -> np.ndarray:
    """Return 1 / df for each axis of a covariance matrix whose mean is the identity."""
    return np.sum(noise**2, axis=(0, 2)) / 2


def _limit_df(
    bias: np.ndarray, inverse_df: np.ndarray, min_df: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the inflation of a variance and its 1 / df, given its relative `bias`.

    Where one group dominates and S is near zero, a variance is so sensitive to S that
    Satterthwaite's df approach zero. Its tail is still no heavier than that of S, so the excess
    noise scales the variance instead.
    """
    limit = 1 / max(min_df, _MIN_DF)
    inflation = np.sqrt(np.maximum(inverse_df / limit, 1)) + np.maximum(bias, 0)
    return inflation, np.minimum(inverse_df, limit)


def _propagate(factors: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Return the sum over groups of `F X F'`, for each X of `matrices`."""
    return np.array([np.tensordot(factors @ x, factors, ((0, 2), (0, 2))) for x in matrices])


def _compute_whitening(matrix: np.ndarray) -> np.ndarray:
    """Return W with `W matrix W' = I`, omitting directions that are zero to within rounding."""
    scale = np.sqrt(matrix.diagonal())
    values, vectors = np.linalg.eigh(matrix / np.outer(scale, scale))
    kept = values > 1e-14 * values[-1]
    return (vectors[:, kept] / np.sqrt(values[kept])).T / scale


@cache
def _tabulate_quantiles(numerator_df: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid of 1 / df, and the log of the F quantile, which is nearly linear in that."""
    from scipy.special import chdtri, fdtri

    inverse_df = np.geomspace(1 / _MAX_DF, 1 / _MIN_DF, 1000)
    limit = chdtri(numerator_df, 1 - _LEVEL) / numerator_df
    quantiles = np.append(limit, fdtri(numerator_df, 1 / inverse_df, _LEVEL))
    return np.append(0, inverse_df), np.log(quantiles)


def _match_df(quantile: np.ndarray, numerator_df: int) -> np.ndarray:
    """Return the denominator degrees of freedom of the F distribution that has this quantile."""
    inverse_grid, log_quantiles = _tabulate_quantiles(numerator_df)
    inverse_df = np.interp(np.log(quantile), log_quantiles, inverse_grid)
    return np.where(inverse_df < 1 / _MAX_DF, np.inf, 1 / np.maximum(inverse_df, 1 / _MAX_DF))


def _compute_sum_quantile(scales: np.ndarray, df: np.ndarray, normal_count: int) -> float:
    """Return the quantile of `sum(scales * t(df)**2)` plus chi-squared on `normal_count`."""
    from scipy.special import chdtr, chdtri, stdtr, stdtrit

    largest = np.max(scales * stdtrit(df, (1 + _LEVEL) / 2) ** 2)
    upper = largest + chdtri(len(df) + normal_count, 1 - _LEVEL)
    cumulative = np.zeros(1)
    while cumulative[-1] < _LEVEL:
        upper *= 2
        edges = (np.arange(_CELL_COUNT) + 0.5) * upper / _CELL_COUNT
        terms = list(2 * stdtr(df[:, None], np.sqrt(edges / scales[:, None])) - 1)
        if normal_count:
            terms.append(chdtr(normal_count, edges))
        cumulative = terms[0]
        for term in terms[1:]:
            cumulative = np.convolve(cumulative, np.diff(term, prepend=0))[:_CELL_COUNT]
    return float(np.interp(_LEVEL, cumulative, edges))
