"""Intervals for nonlinear functions: their range over the coefficients' confidence ellipsoid.

The ellipsoid holds the coefficients within one critical value of the estimate, in the metric of
their covariance. The range is the profile interval of the quadratic approximation to the
likelihood. It is Wald's interval for a linear function, the transformed interval for a monotone
function of one, and Fieller's for a ratio, and it does not depend on how the function is written.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from jclogit.estimation.reference import critical_values

# From the coefficients to the functions' values `[rows]` and their Jacobian `[rows, p]`.
Evaluator: TypeAlias = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_MAX_ITER = 2_000
_MIN_STEP = 1e-12  # in standard errors
_MAX_RADIUS = 40.0  # beyond it a normal p-value underflows


class _Point(NamedTuple):
    dual: np.ndarray  # the coefficients are `centre + covariance @ dual`
    value: float
    direction: np.ndarray  # of steepest ascent, in dual coordinates, with a length of 1
    slope: float  # the increase per standard error along it


@dataclass(frozen=True)
class Projection:
    """Rows of a table, as `Combinations` are. The standard errors are the delta method's."""

    estimate: np.ndarray
    error: np.ndarray
    df: np.ndarray
    evaluate: Evaluator
    centre: np.ndarray
    covariance: np.ndarray

    def limits(self, alpha: float) -> np.ndarray:
        """Return `[rows, 2]`. Both are infinite if the function changes sign at a pole."""
        radii = critical_values(self.df, alpha)
        limits = [self._find_range(row, radius) for row, radius in enumerate(radii)]
        return np.reshape(limits, (-1, 2))

    def statistics(self) -> np.ndarray:
        """Return the signed critical value at which each interval first includes zero."""
        return np.array([self._find_statistic(row) for row in range(len(self.estimate))])

    def _find_statistic(self, row: int) -> float:
        from scipy.optimize import brentq

        estimate = self.estimate[row]
        error = self.error[row]
        if not (error > 0 and estimate != 0):
            with np.errstate(divide="ignore", invalid="ignore"):
                return estimate / error

        def compute_gap(radius: float) -> float:
            """Positive while the interval excludes zero, and bounded for the root search."""
            nearest = np.min(np.sign(estimate) * self._find_range(row, radius))
            return math.atan(nearest / error) if nearest else -1.0

        inner = 0.0
        outer = 1.1 * abs(estimate) / error
        max_radius = max(_MAX_RADIUS, 4 * outer)
        while compute_gap(outer) > 0:
            if outer > max_radius:
                return math.copysign(math.inf, estimate)
            inner = outer
            outer *= 2
        return math.copysign(brentq(compute_gap, inner, outer, xtol=1e-9), estimate)

    def _find_range(self, row: int, radius: float) -> np.ndarray:
        if not (self.error[row] > 0 and radius > 0):
            return np.full(2, self.estimate[row] + 0 * self.error[row])
        upper = self._maximize(row, 1, radius)
        lower = -self._maximize(row, -1, radius)
        if math.isnan(lower) or math.isnan(upper):
            return np.array([-math.inf, math.inf])
        return np.array([lower, upper])

    def _maximize(self, row: int, sign: int, radius: float) -> float:
        """Maximize `sign * function` by projected gradient ascent; NaN at a two-sided pole."""
        point = self._evaluate_point(row, sign, np.zeros(len(self.centre)))
        step = 4 * radius
        for _ in range(_MAX_ITER):
            if self._compute_length(radius * point.direction - point.dual) < 1e-6 * radius:
                return point.value  # on the surface, with the gradient normal to it
            dual = point.dual + step * point.direction
            dual *= radius / max(self._compute_length(dual), radius)
            trial = self._evaluate_point(row, sign, dual)
            if trial.value > point.value and math.isfinite(trial.slope):
                point = trial
                step = min(1.5 * step, 4 * radius)
            else:
                step /= 4
            if step < _MIN_STEP or point.slope == 0:
                break
        # At a pole the function still rises noticeably within the shortest step. At a smooth
        # maximum it does not, nor at the end of a square root's domain.
        scale = self.error[row] + abs(self.estimate[row])
        on_surface = self._compute_length(radius * point.direction - point.dual) < 1e-3 * radius
        if on_surface or point.slope * _MIN_STEP < 1e-4 * scale:
            return 0.0 if abs(point.value) < 1e-14 * scale else point.value
        beyond = self._evaluate_point(row, sign, point.dual + 1e3 * _MIN_STEP * point.direction)
        return math.nan if beyond.value < sign * self.estimate[row] else math.inf

    def _evaluate_point(self, row: int, sign: int, dual: np.ndarray) -> _Point:
        values, jacobian = self.evaluate(self.centre + self.covariance @ dual)
        gradient = sign * jacobian[row]
        with np.errstate(all="ignore"):
            slope = self._compute_length(gradient)
            direction = gradient / slope if slope else gradient
        return _Point(dual=dual, value=sign * float(values[row]), direction=direction, slope=slope)

    def _compute_length(self, dual: np.ndarray) -> float:
        return float(np.sqrt(abs(dual @ self.covariance @ dual)))
