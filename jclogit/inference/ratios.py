"""Score and likelihood-ratio tests that coefficients are zero."""

from typing import NamedTuple

import numpy as np

from jclogit.estimation.covariance import invert
from jclogit.estimation.estimates import Estimates
from jclogit.estimation.fitted import FittedData
from jclogit.inference.wald import Test, tested

_MAX_ROUNDING_ERROR = 0.05  # of a chi-squared statistic


class AtZero(NamedTuple):
    """With every coefficient at zero, and any offset in place."""

    llf: float
    score: float
    ratio: float  # twice the rise from here to the maximum, penalized if the fit is


def at_zero(data: FittedData) -> AtZero:
    point = data.full.evaluate(np.zeros(len(data.full.free)))
    penalty = np.linalg.slogdet(point.information)[1] / 2 if data.firth else 0
    ratio = 2 * (data.solution.point.value - point.value - penalty)
    score = point.gradient @ invert(point.information) @ point.gradient
    return AtZero(point.value, float(score), float(ratio))


def ratio_test(estimates: Estimates, statistic: float, df: int) -> Test:
    """From a likelihood-ratio or score statistic: an F test if a dispersion was estimated."""
    return tested(statistic / estimates.errors.dispersion, df, estimates.reference.df)


def is_ratio_accurate(estimates: Estimates, llf: float, statistic: float = 0) -> bool:
    """Return whether rounding in `llf` is negligible, or under 0.1% of a known `statistic`."""
    if estimates.computation.dtype == np.float64:
        return True
    error = float(np.finfo(estimates.computation.dtype).eps) * abs(llf)
    return error <= max(_MAX_ROUNDING_ERROR * estimates.errors.dispersion, 1e-3 * statistic)


def check_ratio_accuracy(estimates: Estimates, llf: float, statistic: float = 0) -> None:
    if not is_ratio_accurate(estimates, llf, statistic):
        raise ValueError(
            f"In float32 a log-likelihood of {llf:.3g} is too coarse for likelihood-ratio tests "
            "and profiles. Fit with dtype='float64', or use method='wald' or wald_test()."
        )
