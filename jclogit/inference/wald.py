"""Tests from the estimates, their covariance and their reference distribution alone."""

import math
from typing import NamedTuple

import numpy as np

from jclogit.errors import DegenerateWarning, warn
from jclogit.estimation.estimates import Estimates

# A smooth's first bend has most of the information on its spread. Alone, it would give a spread
# above zero when a chi-squared passed 1, which is 32% of the time.
_BENT = 0.36


class _Fields(NamedTuple):
    statistic: float
    df: int
    pvalue: float


class Test(_Fields):
    """`(statistic, df, pvalue)` of a chi-squared test, or of an F test if `df_denom` is finite."""

    df_denom: float = math.inf

    def __repr__(self) -> str:
        more = "" if math.isinf(self.df_denom) else f", df_denom={self.df_denom:.6g}"
        return f"Test(statistic={self.statistic}, df={self.df}{more}, pvalue={self.pvalue})"


def tested(statistic: float, df: int, denominator: float = math.inf) -> Test:
    """From a statistic on the scale of chi-squared."""
    from scipy.special import chdtrc, fdtrc

    statistic = float(np.maximum(statistic, 0))
    if math.isinf(denominator) or not df:
        test = Test(statistic, df, float(chdtrc(df, statistic)) if df else math.nan)
    else:
        test = Test(statistic / df, df, float(fdtrc(df, denominator, statistic / df)))
    test.df_denom = denominator
    return test


def on_boundary(
    statistic: float, free: int, spreads: int, chance: float = 0.5, denominator: float = math.inf
) -> Test:
    """A likelihood-ratio test of `free` parameters, and of `spreads` that cannot be negative.

    Under the hypothesis, each of those is estimated above zero with that `chance`, and otherwise
    adds nothing. A dispersion that was estimated on `denominator` degrees of freedom makes the
    components of that mixture F distributions.
    """
    if not statistic > 1e-7:
        return tested(statistic if math.isnan(statistic) else 0, free + spreads)
    chances = [
        math.comb(spreads, k) * chance**k * (1 - chance) ** (spreads - k)
        for k in range(spreads + 1)
    ]
    tails = [
        tested(statistic, df, denominator).pvalue if df else 0
        for df in range(free, free + spreads + 1)
    ]
    return Test(statistic, free + spreads, float(np.dot(chances, tails)))


def term_test(estimates: Estimates, columns: list[int]) -> Test:
    """That some whole terms are zero: Wald's test, or a smooth's own."""
    smooth_columns = estimates.coding.smooths
    names = [name for name, indices in smooth_columns.items() if not {*columns}.isdisjoint(indices)]
    if not names:
        return explained(estimates, wald_test(estimates, dropping(estimates, columns)))
    is_whole = {*columns} == {index for name in names for index in smooth_columns[name]}
    if not is_whole or (len(names) > 1 and names not in estimates.coding.smooth_terms):
        raise ValueError("A smooth term is tested whole and on its own: use term_tests().")
    smooths = [estimates.smooths[name] for name in names]
    statistic = smooths[0].term_statistic if len(smooths) > 1 else smooths[0].statistic
    if estimates.separated[columns].any():
        statistic = math.nan
    line_count = sum(smooth.lines for smooth in smooths)
    variance_count = sum(smooth.spreads for smooth in smooths)
    return on_boundary(statistic, line_count, variance_count, _BENT, estimates.reference.df)


def wald_test(estimates: Estimates, matrix: np.ndarray, value: np.ndarray | float = 0.0) -> Test:
    """Test `matrix @ params = value`. The statistic is NaN when a row has no estimate or error."""
    estimate, error = estimates.combine(matrix)
    if np.isnan(error).any() or not len(matrix):
        return tested(math.nan if len(matrix) else 0, len(matrix))
    error = np.where(error > 0, error, 1)
    z, matrix = (estimate - value) / error, matrix / error[:, None]
    covariance = estimates.reference.yardstick(estimates.covariance)
    spread, axes = np.linalg.eigh(matrix @ covariance @ matrix.T)
    df = int(np.linalg.matrix_rank(matrix * np.sqrt(np.diag(estimates.covariance))))
    spread, axes = spread[::-1], axes[:, ::-1]
    along = z @ axes
    if df < len(z) and np.linalg.norm(along[df:]) > 1e-6 * (1 + np.linalg.norm(z)):
        raise ValueError("The hypotheses contradict each other.")
    if (
        not df or spread[df - 1] < 1e-14 * spread[0]
    ):  # rounding limits how far a variance can shrink
        return tested(math.nan, df)
    factor, denominator = estimates.reference.joint(axes[:, :df].T @ matrix)
    return tested(factor * np.sum(along[:df] ** 2 / spread[:df]), df, denominator)


def between_fits(each: list[tuple[Estimates, np.ndarray]]) -> Test:
    """That `matrix @ params` is the same in independent fits. An F test takes their least df."""
    values, errors = np.stack([estimates.combine(matrix) for estimates, matrix in each], axis=1)
    if np.isnan(errors).any():
        return tested(math.nan, 0)
    weights = np.linalg.inv(
        [matrix @ estimates.covariance @ matrix.T for estimates, matrix in each]
    )
    gaps = values - np.linalg.solve(weights.sum(0), np.einsum("kij,kj->i", weights, values))
    df = min(estimates.reference.degrees(matrix).min() for estimates, matrix in each)
    return tested(np.einsum("ki,kij,kj", gaps, weights, gaps), gaps[1:].size, float(df))


def explained(estimates: Estimates, test: Test) -> Test:
    """Warn of a NaN, unless the fit has warned of its cause."""
    told = (estimates.separated | estimates.unmeasured).any()
    if math.isnan(test.statistic) and estimates.errors.invalid and not told:
        warn(
            "A test is NaN, as too few units inform its hypotheses. Test fewer at once.",
            DegenerateWarning,
        )
    return test


def dropping(estimates: Estimates, columns: list[int] | range) -> np.ndarray:
    """The combinations that are zero in the model without these columns.

    An aliased column that stays can take the place of some of them, which are then not lost.
    """
    every = np.arange(len(estimates.names))
    dropped = every[estimates.dropped]
    own = np.array([j for j in columns if not estimates.dropped[j]], int)
    rows = 1.0 * (own[:, None] == every)
    # Dropped coefficients are 0, so these weights change no value. They make each row estimable.
    is_tainted = estimates.aliased[own, None]
    rows[:, dropped] = -(is_tainted * estimates.aliases[own]) / np.diag(estimates.aliases[dropped])
    others = estimates.aliases[own][:, ~np.isin(dropped, columns)]
    others = others[:, others.any(0)]
    if not others.size:
        return rows
    others = others / abs(others).max(0)
    scale = np.where(others.any(1), abs(others).max(1), 1)[:, None]
    left, values, _ = np.linalg.svd(others / scale)
    lost = left[:, np.count_nonzero(values > 1e-7 * values[0]) :]
    return (np.where(abs(lost) > 1e-12, lost, 0) / scale).T @ rows
