"""What a fit found, as plain arrays in the user's columns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jclogit.aliases import Name
from jclogit.data.arrays import Either, quadratic_forms
from jclogit.data.coding import Coding
from jclogit.data.study import Tally
from jclogit.estimation.reference import Reference
from jclogit.estimation.smoothing import Smooth
from jclogit.estimation.spreads import Slopes
from jclogit.tiles.hardware import Computation


class Errors(NamedTuple):
    """Where the covariance comes from."""

    description: str = "model-based"
    invalid: str = ""  # why tests from the likelihood do not hold, if they do not
    pseudo: str = ""  # why the objective is not even the data's likelihood, if it is not
    dispersion: float = 1.0


@dataclass(frozen=True)
class Estimates:
    """All that a table, contrast, effect or plot needs."""

    coding: Coding
    finite: np.ndarray  # [p]: the estimate, less any infinite part; 0 where a column was dropped
    covariance: np.ndarray  # [p, p]: of `finite`
    reference: Reference
    errors: Errors
    dropped: np.ndarray  # [p] bool: the columns removed to make the model full rank
    signs: np.ndarray  # [p]: +1, -1 or NaN where a coefficient diverges, else 0
    direction: np.ndarray | None  # [p]: the estimate is `finite + t * direction` as t grows
    null: np.ndarray  # [p, k]: the combinations that the limiting likelihood cannot see
    aliases: np.ndarray  # [p, dropped]: those that not even the whole likelihood can
    computation: Computation  # for predictions
    smooths: Mapping[str, Smooth] = field(default_factory=dict)
    slopes: Slopes | None = None

    @property
    def names(self) -> tuple[Name, ...]:
        return self.coding.names

    @cached_property
    def aliased(self) -> np.ndarray:
        """The coefficients that are reported as NaN: the dropped ones, and those that they taint.

        Dropping a whole term, or the reference level's column, leaves the others their meaning.
        Dropping another level of a factor would make that level a second reference, so every
        coefficient that depends on the choice has no estimate.
        """
        is_arbitrary = np.zeros(len(self.names), bool)
        if not self.dropped.any():
            return is_arbitrary
        for term_columns in self.coding.factor_terms:
            is_arbitrary[term_columns] = not self.dropped[term_columns].all()
        is_arbitrary &= self.coding.reference_counts == 0
        return self.dropped | self.aliases[:, is_arbitrary[self.dropped]].any(1)

    @property
    def separated(self) -> np.ndarray:
        return self.signs != 0

    @property
    def estimated(self) -> np.ndarray:
        return ~(self.aliased | self.separated)

    @property
    def rank(self) -> int:
        return int(np.sum(~self.dropped))

    @property
    def in_smooths(self) -> np.ndarray:
        columns = [j for own in self.coding.smooths.values() for j in own]
        return np.isin(np.arange(len(self.names)), columns)

    @property
    def effective_rank(self) -> float:
        """With each smooth at its effective degrees of freedom."""
        plain = int(np.sum(~self.dropped & ~(self.in_smooths & ~self.separated)))
        return plain + sum(smooth.edf for smooth in self.smooths.values())

    @property
    def parameters(self) -> float:
        """What AIC counts."""
        return self.effective_rank + (self.slopes.parameters if self.slopes else 0)

    @property
    def penalties(self) -> str:
        return " and ".join(
            ["random slopes"] * bool(self.slopes) + ["smooths"] * bool(self.smooths)
        )

    @property
    def params(self) -> np.ndarray:
        params = self.finite.copy()
        params[self.separated] = self.signs[self.separated] * np.inf
        params[self.aliased] = np.nan
        return params

    @property
    def bse(self) -> np.ndarray:
        known = self.estimated & ~self.unmeasured
        return np.sqrt(np.where(known, np.diag(self.covariance), np.nan))

    @cached_property
    def unmeasured(self) -> np.ndarray:
        """The coefficients that have an estimate but no standard error."""
        if not self.errors.invalid:
            return np.zeros(len(self.names), bool)
        return self.estimated & ~self.reference.measured(np.eye(len(self.names)))

    @cached_property
    def df(self) -> np.ndarray:
        """Each coefficient's degrees of freedom."""
        if type(self.reference) is Reference:
            return np.full(len(self.names), self.reference.df)
        return self.degrees(np.eye(len(self.names)), ~np.isnan(self.bse))

    def degrees(self, matrix: Either, measured: np.ndarray) -> np.ndarray:
        df = np.full(len(measured), self.reference.df)
        df[measured] = self.reference.degrees(matrix[measured])
        return df

    def sees(self, matrix: np.ndarray, null: np.ndarray) -> np.ndarray:
        return np.asarray((abs(matrix @ null) <= 1e-8 * abs(matrix) @ abs(null)).all(1))

    def finite_rows(self, matrix: np.ndarray, by_name: bool = True) -> np.ndarray:
        """A row of `matrix @ params` has a value if every maximizer agrees on it.

        If it was asked for `by_name`, it is enough that the coefficients in it are reported: they
        are those of the fit without the aliased columns.
        """
        return self.sees(matrix, self.null) | (by_name & ~matrix[:, ~self.estimated].any(1))

    def combine(self, matrix: np.ndarray, by_name: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Estimates and standard errors of `matrix @ params`; NaN where there is none."""
        known = self.finite_rows(matrix, by_name)
        return np.where(known, matrix @ self.finite, np.nan), np.where(
            known, self.error(matrix), np.nan
        )

    def error(self, matrix: Either) -> np.ndarray:
        variance = np.maximum(quadratic_forms(matrix, self.covariance), 0)
        return np.sqrt(np.where(self.reference.measured(matrix), variance, np.nan))

    def named(self, mask: np.ndarray) -> list[Name]:
        return [self.names[j] for j in np.flatnonzero(mask)]

    def require_likelihood(self, what: str, instead: str) -> None:
        if self.errors.pseudo:
            raise ValueError(f"{what} is not valid {self.errors.pseudo}. {instead}")

    def refuse_penalties(self, what: str, instead: str = "") -> None:
        if self.penalties:
            raise ValueError(f"{what} is not available with {self.penalties}. {instead}".strip())

    def require_model_errors(self, what: str) -> None:
        self.refuse_penalties(what, "Use term_tests() and the default intervals.")
        if self.errors.invalid:
            raise ValueError(
                f"{what} is not valid {self.errors.invalid}. Use Wald tests and intervals, as "
                "wald_test and term_tests give."
            )


class Record(NamedTuple):
    """How the fit went."""

    tally: Tally
    excluded: int  # rows outside the subset
    idle: int  # rows with no time at risk
    sizes: tuple[int, ...]  # the fewest and the most rows in a stratum, then the same of cases
    weighted: bool
    sample_size: float  # the n of BIC
    llf: float
    saturated: float  # the log-likelihood of a model that fits every outcome
    penalized_llf: float | None  # with Firth's correction
    converged: bool
    n_iter: int
    device: str
    information_units: float  # the cases; with counts, the rows less the strata

    @property
    def firth(self) -> bool:
        return self.penalized_llf is not None

    def criteria(self, rank: float) -> tuple[float, float]:
        """AIC and BIC."""
        return -2 * self.llf + 2 * rank, -2 * self.llf + float(np.log(self.sample_size)) * rank
