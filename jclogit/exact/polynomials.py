"""Polynomials in several variables, whose product counts assignments, and the limits on them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import betaln

MEMORY_LIMIT = 1.5e9  # bytes of tables
WORK_LIMIT = 1e11  # additions, which take about a minute


class TooLarge(ValueError):
    """The exact distribution is too large to enumerate."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"Too large to enumerate exactly: {cause}. For the same model, use "
            "jclogit.exact.permutation_test (one covariate), or jclogit.fit with firth=True or "
            "with profile intervals. Dropping or coarsening a covariate would change the model."
        )
        self.cause = cause

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return TooLarge, (self.cause,)

    @classmethod
    def check(cls, memory: float, work: float) -> None:
        if memory > MEMORY_LIMIT:
            raise cls(
                f"it needs over {memory / 1e9:.3g} GB, and the limit is {MEMORY_LIMIT / 1e9:g} GB"
            )
        if work > WORK_LIMIT:
            raise cls(f"it needs over {work:.0e} additions, and the limit is {WORK_LIMIT:.0e}")


class Polynomial(NamedTuple):
    """`sum_k exp(log_counts[k]) z^points[k]`."""

    points: np.ndarray  # [terms, d] integers
    log_counts: np.ndarray


def choices(pattern: np.ndarray, rows: int, most: int, least: int = 0) -> Polynomial:
    """Choosing j of `rows` identical rows adds j to the number of cases, and j `pattern` to T."""
    TooLarge.check(8 * (len(pattern) + 5) * (min(rows, most) - least), 0)
    j = np.arange(least, min(rows, most) + 1)
    # By ratios: among millions of rows, a difference of log factorials would lose its digits.
    steps = np.log((rows - j[:-1]) / j[1:])
    first = -np.log(rows + 1) - betaln(least + 1, rows - least + 1) if least else 0
    return Polynomial(np.outer(j, np.append(1, pattern)), first + np.append(0, np.cumsum(steps)))


def windows(polynomials: Sequence[Polynomial], target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bounds `[polynomials + 1, d]` on each partial sum, if the leading axes end at `target`."""
    extremes = [[f.points.min(0) for f in polynomials], [f.points.max(0) for f in polynomials]]
    least, most = np.cumsum(np.pad(extremes, [(0, 0), (1, 0), (0, 0)]), axis=1)
    low, high, k = least.copy(), most.copy(), len(target)
    low[:, :k] = np.maximum(least[:, :k], target - (most[-1] - most)[:, :k])
    high[:, :k] = np.minimum(most[:, :k], target - (least[-1] - least)[:, :k])
    return low, high
