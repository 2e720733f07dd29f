"""The marginal likelihood of one smooth's variance, for a quadratic log-likelihood.

In the eigenvectors of the information, coefficient k has the score s_k and the information l_k.
Under a normal prior of variance v its posterior is normal, with variance v / (1 + v l_k) and mean
s_k times that. It adds s_k^2 v / (1 + v l_k) - log(1 + v l_k) to twice the log marginal likelihood.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jclogit.estimation.covariance import invert
from jclogit.likelihood.marginal import Groups, Sums
from jclogit.likelihood.objective import Point

_GRID_SIZE = 300
_UNDERSMOOTHING = 4  # times the variance. In the calibration study, 1 leaves bands at 91% coverage


@dataclass(frozen=True)
class Quadratic(Groups):
    """The log-likelihood `score @ b - b @ information @ b / 2` of a single group."""

    score: np.ndarray
    information: np.ndarray

    @classmethod
    def from_point(
        cls, point: Point, weights: np.ndarray, extra_gradient: np.ndarray | float = 0.0
    ) -> "Quadratic":
        """Expand a log-likelihood around `point`, whose derivatives include the ridge `weights`."""
        score = point.gradient + point.information @ point.theta + extra_gradient
        return cls(score, point.information - np.diag(weights))

    def sums(self, beta: np.ndarray, b: np.ndarray) -> Sums:
        gradient_change = b @ self.information
        value = np.vecdot(b, self.score - gradient_change / 2)
        return Sums(value, self.score - gradient_change, self.information[None], beta)

    def restrict(self, kept: np.ndarray) -> "Quadratic":
        """Hold all coefficients but the indices `kept` at zero."""
        return Quadratic(self.score[kept], self.information[np.ix_(kept, kept)])

    def integrate_out_others(self, kept: np.ndarray) -> "Quadratic":
        """Integrate over all coefficients but the indices `kept`, under a flat prior."""
        H = self.information
        others = np.delete(np.arange(len(H)), kept)
        regression = np.zeros((len(H), len(kept)))
        regression[kept] = np.eye(len(kept))
        regression[others] = -invert(H[np.ix_(others, others)]) @ H[np.ix_(others, kept)]
        return Quadratic(self.score @ regression, regression.T @ H @ regression)

    def maximize(self, weights: np.ndarray) -> Point:
        """Return the maximum under the ridge `weights`."""
        information = self.information + np.diag(weights)
        theta = invert(information) @ self.score
        return Point(theta, self.score @ theta / 2, np.zeros(len(theta)), information)


@dataclass(frozen=True)
class VarianceScan:
    """A grid is used because the marginal likelihood can have several maxima."""

    eigenvalues: np.ndarray  # [k], decreasing: those above rounding error
    eigenvectors: np.ndarray  # [coefficients, k]
    scores: np.ndarray  # [k]

    @classmethod
    def from_quadratic(cls, quadratic: Quadratic, magnitudes: np.ndarray) -> "VarianceScan":
        """`magnitudes` are the diagonal that the information's rounding error is relative to."""
        if not np.isfinite(quadratic.information).all():
            return cls(np.empty(0), np.empty((len(magnitudes), 0)), np.empty(0))
        # Each column is judged on its own scale, as an outlier can make one dwarf the others.
        scale = np.sqrt(magnitudes)
        values, vectors = np.linalg.eigh(quadratic.information / scale / scale[:, None])
        is_positive = values > 1e-13
        root = scale[:, None] * vectors[:, is_positive] * np.sqrt(values[is_positive])
        eigenvectors, singular_values, _ = np.linalg.svd(root, full_matrices=False)
        return cls(singular_values**2, eigenvectors, quadratic.score @ eigenvectors)

    @property
    def is_informative(self) -> bool:
        return len(self.eigenvalues) > 0

    @property
    def best_variance(self) -> float:
        if not self.is_informative:
            return 0.0
        return float(self._grid[self._log_likelihoods.argmax()])

    def compute_posterior(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a grid of variances and their posterior probabilities.

        The prior on the standard deviation is half-Cauchy, with the standard error of the
        best-informed coefficient as its scale.
        """
        prior = np.gradient(np.sqrt(self._grid)) / (1 + self._grid * self.eigenvalues[0])
        posterior = prior * np.exp(self._log_likelihoods - self._log_likelihoods.max())
        return self._grid, posterior / posterior.sum()

    def compute_excess_error_factor(
        self, selected: float, variances: np.ndarray, posterior: np.ndarray
    ) -> np.ndarray:
        """Return F, where F F' is what the covariance at the `selected` variance leaves out.

        That is the estimate's mean squared error over the `posterior` of the `variances`, less that
        covariance. Unlike a first-order correction, it does not vanish at a variance of zero.

        The posterior allows only for the bias of a typical curve under the prior, and real curves
        bend locally. So the change of the estimate under less smoothing counts as a bias too.
        """
        changes = self._shrink(variances[:, None]) - self._shrink(np.array(selected))
        biases = changes * self.scores
        excess = (biases.T * posterior) @ biases + np.diag(np.maximum(posterior @ changes, 0))
        relaxed = np.array(_UNDERSMOOTHING * max(selected, posterior @ variances))
        local_bias = (self._shrink(relaxed) - self._shrink(np.array(selected))) * self.scores
        excess += np.outer(local_bias, local_bias)
        scale = np.sqrt(excess.diagonal()) + np.finfo(float).tiny ** 0.25
        values, vectors = np.linalg.eigh(excess / scale / scale[:, None])
        return self.eigenvectors @ (scale[:, None] * vectors * np.sqrt(np.maximum(values, 0)))

    def _shrink(self, variance: np.ndarray) -> np.ndarray:
        """Return each coefficient's posterior variance."""
        return variance / (1 + variance * self.eigenvalues)

    @cached_property
    def _grid(self) -> np.ndarray:
        largest = 10 * np.max((1 + self.scores**2 / self.eigenvalues) / self.eigenvalues)
        return np.append(0, np.geomspace(0.01 / self.eigenvalues[0], largest, _GRID_SIZE))

    @cached_property
    def _log_likelihoods(self) -> np.ndarray:
        grid = self._grid[:, None]
        terms = self.scores**2 * self._shrink(grid) - np.log1p(grid * self.eigenvalues)
        return terms.sum(1) / 2
