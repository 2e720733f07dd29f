"""Tests, estimates and intervals for one coefficient, from its exact conditional distribution."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy.optimize import brentq
from scipy.special import logsumexp

from jclogit import checks
from jclogit.aliases import Column, Context, Covariates, Data, Labels, Name
from jclogit.errors import DegenerateWarning, warn
from jclogit.exact.counting import Distribution, column_of, distribution_of
from jclogit.exact.lattice import read

Alternative = Literal["two-sided", "less", "greater"]
_ONE_SIDED: tuple[Alternative, ...] = ("less", "greater")
ALTERNATIVES = ("two-sided", *_ONE_SIDED)
_EQUAL = 1e-7  # outcomes whose log-probabilities are this close are equally probable, as in R
_DEGENERATE = "Given the totals and the other terms, only one value of its statistic is possible."


@checks.suggesting
def infer(
    X: Covariates | str,
    y: Column | Data,
    strata: Labels | None = None,
    *,
    term: Name = None,
    trials: Column | str | None = None,
    subset: Column | str | None = None,
    context: Context | None = None,
) -> "ExactResult":
    """Exact inference on one coefficient, with the others conditioned out.

    Args:
        X: Covariates that are whole numbers or lie on a grid; or a formula, with its data as `y`.
        y: 1 or True for a case.
        strata: Each row's matched set.
        term: The column's name or number. It can be left out when there is only one.
        trials: As for `fit`.
        subset: As for `clogit`.
        context: As for `clogit`.

    Raises:
        TooLarge: If the distribution is too large to enumerate.
    """
    study = read(X, y, strata, trials, subset, context)
    result = ExactResult(distribution_of(study, column_of(study, term)))
    if result.degenerate:
        warn(f"The distribution for {result.term} is degenerate. {_DEGENERATE}", DegenerateWarning)
    return result


@dataclass(frozen=True, repr=False, eq=False)
class ExactResult:
    """What `infer` returns. Estimates and limits are log odds ratios."""

    distribution: Distribution
    """That of the term's statistic, given the totals and the other terms' statistics."""

    @property
    def term(self) -> Name:
        """The column's name."""
        return self.distribution.names[0]

    @property
    def degenerate(self) -> bool:
        """Whether the statistic has one possible value. Then p is 1 and there is no estimate."""
        return len(self._sides) == 1

    @property
    def median_unbiased(self) -> bool:
        """Whether the statistic is at the edge of its support, so that no maximum exists."""
        return not self.degenerate and 0 in (self._sides[0], self._sides[-1])

    @property
    def pvalue(self) -> float:
        """R's two-sided test of an odds ratio of 1. `test("doubled")` goes with `conf_int`."""
        return self.test()

    def test(
        self,
        alternative: Alternative | Literal["doubled"] = "two-sided",
        *,
        mid_p: bool = False,
        null: float = 0.0,
    ) -> float:
        """The p-value for the log odds ratio `null`.

        `"two-sided"` sums the outcomes that are no more probable than the observed one, as R does.
        `"doubled"` is twice the smaller tail: it is below `alpha` just when `conf_int(alpha)`
        excludes `null`. `mid_p` counts only half of the outcomes as extreme as the observed one.
        """
        checks.one_of("alternative", alternative, *ALTERNATIVES, "doubled")
        if alternative == "doubled":
            less, greater = (self.test(side, mid_p=mid_p, null=null) for side in _ONE_SIDED)
            return min(2 * less, 2 * greater, 1.0)
        logs = self.distribution.log_probabilities(null)
        if self.degenerate:
            return 1.0
        beyond = self._sides * (-1 if alternative == "less" else 1)
        if alternative == "two-sided":
            gap = logs[self.distribution.observed] - logs
            beyond = np.sign(gap) * (abs(gap) > _EQUAL)
        return min(math.exp(_log_tail(logs, beyond, mid_p)), 1.0)

    @cached_property
    def estimate(self) -> float:
        """The conditional maximum-likelihood estimate, or else the median-unbiased one."""
        if self.degenerate:
            return math.nan
        if self.median_unbiased:
            return self._limit(1 if self._sides[0] else -1, 0.5, mid_p=False)
        offsets = self.distribution._offsets[:, 0]

        def balance(beta: float) -> float:
            logs = self.distribution.log_probabilities(beta)
            above = offsets > 0
            below = offsets < 0
            return logsumexp(logs[above], b=offsets[above]) - logsumexp(
                logs[below], b=-offsets[below]
            )

        return self._root(balance)

    @property
    def odds_ratio(self) -> float:
        """`exp(estimate)`."""
        return float(np.exp(self.estimate))

    def conf_int(self, alpha: float = 0.05, *, mid_p: bool = False) -> np.ndarray:
        """The limits that leave each tail `alpha / 2`. At an edge, one is infinite."""
        checks.significance(alpha)
        return np.array([self._limit(tail, alpha / 2, mid_p) for tail in (1, -1)])

    def __repr__(self) -> str:
        if self.degenerate:
            return f"Exact inference for {self.term}: degenerate. {_DEGENERATE}"
        kind = "median-unbiased" if self.median_unbiased else "conditional maximum likelihood"
        lines = [
            f"Exact inference for {self.term}",
            f"Odds ratio     {self.odds_ratio:.4g} ({kind})",
        ]
        for name, mid_p in (("95% interval", False), ("With mid-p", True)):
            low, high = np.exp(self.conf_int(mid_p=mid_p))
            pvalue = self.test("doubled", mid_p=mid_p)
            lines.append(f"{name:15}{low:.4g} to {high:.4g}, p = {pvalue:.4g} (doubled tail)")
        return "\n".join(lines)

    @cached_property
    def _sides(self) -> np.ndarray:
        return np.sign(np.arange(len(self.distribution.support)) - self.distribution.observed)

    def _limit(self, tail: int, chance: float, mid_p: bool) -> float:
        """The beta at which the upper (1) or lower (-1) tail has this chance."""
        beyond = tail * self._sides
        if beyond.min() == 0:
            return -tail * math.inf
        logs = self.distribution.log_probabilities
        return self._root(
            lambda beta: tail * (_log_tail(logs(beta), beyond, mid_p) - math.log(chance))
        )

    def _root(self, rising: Callable[[float], float]) -> float:
        unit = 1 / np.diff(self.distribution._offsets[:, 0]).min()
        low, high = -unit, unit
        while rising(low) > 0:
            low, high = 4 * low, low
        while rising(high) < 0:
            low, high = high, 4 * abs(high)
        return float(brentq(rising, low, high, xtol=1e-14 * unit, rtol=1e-14))


def _log_tail(logs: np.ndarray, beyond: np.ndarray, mid_p: bool) -> float:
    """`beyond` is 1 on more extreme outcomes, 0 on those as extreme, and -1 on the rest."""
    tail = beyond >= 0
    return float(logsumexp(logs[tail], b=np.where(mid_p & (beyond[tail] == 0), 0.5, 1.0)))
