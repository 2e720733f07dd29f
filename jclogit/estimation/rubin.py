"""Rubin's rules: one set of estimates from those of several imputed data sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jclogit.data.arrays import quadratic_forms
from jclogit.errors import listing
from jclogit.estimation.estimates import Errors, Estimates
from jclogit.estimation.reference import Reference, critical_values
from jclogit.estimation.spreads import Slopes


@dataclass(frozen=True, kw_only=True)
class Rubin(Reference):
    """`df` is that of complete data."""

    within: np.ndarray
    between: np.ndarray  # times 1 + 1 / m
    each: tuple[Reference, ...]

    def measured(self, matrix: np.ndarray) -> np.ndarray:
        return np.all([own.measured(matrix) for own in self.each], axis=0)

    def missing_share(self, matrix: np.ndarray) -> np.ndarray:
        """Of each row's variance, what lies between the imputations."""
        within, between = (quadratic_forms(matrix, x) for x in (self.within, self.between))
        return between / np.maximum(within + between, np.finfo(float).tiny)

    def degrees(self, matrix: np.ndarray) -> np.ndarray:
        complete = np.minimum(np.mean([own.degrees(matrix) for own in self.each], axis=0), self.df)
        return _barnard_rubin(self.missing_share(matrix), len(self.each) - 1, complete)

    def yardstick(self, covariance: np.ndarray) -> np.ndarray:
        """Few imputations cannot estimate the whole of `between`, so joint tests take its trace."""
        return self.within

    def joint(self, matrix: np.ndarray) -> tuple[float, float]:
        """The test of Li, Raghunathan and Rubin, on Reiter's degrees of freedom."""
        within, between = (matrix @ x @ matrix.T for x in (self.within, self.between))
        q, r = len(matrix), np.trace(np.linalg.solve(within, between)) / len(matrix)
        factors, df = np.transpose([own.joint(matrix) for own in self.each])
        t, complete = q * (len(self.each) - 1), np.minimum(df.mean(), self.df)
        a = r * t / max(t - 2, 1)
        c1, c2 = (_shrunk(complete) - k * (1 + a) for k in (2, 4))
        if q == 1 or t <= 4 or c2 <= 0:
            df = _barnard_rubin(r / (1 + r), t * (1 + 1 / q) / 2, complete)
        else:
            ratio = 1 - 2 * (1 + a) / c1  # c2 / c1, which is 1 in a large sample
            each = 1 / (1 + a) ** 2 + (8 / c2 + 4 / c1) / (1 + a) + 16 / c2**2
            df = 4 + 1 / (1 / c2 + a**2 / (t - 4) * (each / ratio + 4 / (c1 * c2) + 8 / c2**2))
        return float(factors.mean() / (1 + r)), float(df)


def _shrunk(complete: np.ndarray) -> np.ndarray:
    return (complete + 1) / (1 + 3 / complete)


def _barnard_rubin(share: np.ndarray, imputed: float, complete: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return 1 / (share**2 / imputed + 1 / ((1 - share) * _shrunk(complete)))


def combine(each: Sequence[Estimates], df: float) -> Estimates:
    first = each[0]
    for k, own in enumerate(each):
        if own.smooths:
            raise ValueError(
                "Smooths cannot be pooled. Write ns(x, knots=, boundary_knots=) for s(x)."
            )
        if own.names != first.names or own.coding.learnt != first.coding.learnt:
            raise ValueError(
                f"Fits 0 and {k} have different columns, levels, knots or scaling. Fix them in the "
                "formula, as in C(g, levels=[...]), ns(x, knots=[...], boundary_knots=[...]) and "
                "I((x - 50) / 10)."
            )
        if _kind(own) != _kind(first):
            raise ValueError(f"Fits 0 and {k} are of different models, or have different options.")
        if own.separated.any():
            raise ValueError(
                f"Fit {k} has no finite estimate of {listing(own.named(own.separated))}. Fit them "
                "all with firth=True, or merge rare levels."
            )
        if names := listing(own.named(own.aliased != first.aliased)):
            raise ValueError(f"Only some of the fits can identify {names}. Remove or merge it.")
    params = np.array([own.finite for own in each])
    within = np.mean([own.covariance for own in each], axis=0)
    between = np.atleast_2d(np.cov(params.T)) * (1 + 1 / len(each))
    why = "after pooling"
    return replace(
        first,
        finite=params.mean(0),
        covariance=within + between,
        reference=Rubin(df, within=within, between=between, each=tuple(x.reference for x in each)),
        errors=Errors(f"by Rubin's rules, over {len(each)} imputations", why, why),
        slopes=None,
    )


def combine_spreads(each: Sequence[Slopes], alpha: float) -> tuple[list[str], np.ndarray]:
    """Return the names and rows of `Slopes.table`, pooled.

    The fits' intervals are asymmetric, and a spread of zero has no standard error. So each side's
    squared margin stands for the variance within imputations, and that between them is added to it.
    """
    names, tables = zip(*(slopes.table(alpha) for slopes in each))
    if len(set(map(tuple, names))) > 1:
        raise ValueError("Only some of the fits can identify a random slope. Remove it.")
    values, errors, lower, upper = np.transpose(tables, (2, 0, 1))
    estimate = values.mean(0)
    between = values.var(0, ddof=1) * (1 + 1 / len(each))
    margin = critical_values(np.array(len(each) - 1.0), alpha) ** 2 * between
    is_sd = np.arange(len(estimate)) < len(each[0].layout.names)
    # A correlation beside a spread of zero is NaN, and could be anything.
    lowest = estimate - np.sqrt(np.mean((values - lower) ** 2, axis=0) + margin)
    highest = estimate + np.sqrt(np.mean((upper - values) ** 2, axis=0) + margin)
    lowest = np.where(is_sd, np.maximum(lowest, 0), np.fmax(lowest, -1))
    highest = np.where(is_sd, highest, np.fmin(highest, 1))
    error = np.sqrt(np.mean(errors**2, axis=0) + between)
    return names[0], np.column_stack([estimate, error, lowest, highest])


def _kind(estimates: Estimates) -> tuple[object, ...]:
    slopes = None
    if estimates.slopes:
        names, blocks, groups = estimates.slopes.layout
        slopes = (
            names,
            blocks,
            groups.names,
            estimates.slopes.group_count,
            estimates.slopes.integral.asked,
        )
    return estimates.coding.setting, estimates.errors[1:3], type(estimates.reference), slopes
