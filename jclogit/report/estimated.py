"""All that is asked of estimates alone, whether they come from one fit or from several."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jclogit import checks
from jclogit.aliases import Column, DataFrame, Index, Interval, Labelled, Name
from jclogit.data.study import Tally
from jclogit.estimation.estimates import Estimates
from jclogit.inference import nonlinear, wald
from jclogit.inference.combinations import Combinations
from jclogit.inference.contrasts import Contrasts, read_linear
from jclogit.inference.nonlinear import Functions, Method
from jclogit.inference.profile import Profile
from jclogit.inference.trend import Trend, compute_wald_pvalue
from jclogit.inference.wald import Test
from jclogit.report import tables

Terms = Name | list[Name]


class Sample(NamedTuple):
    """What was fitted."""

    tally: Tally
    sums: np.ndarray | None  # those of `column_counts`, unless the data were not kept
    totals: tuple[int, ...]  # the cases and controls, unless frequency weights count them again
    used: np.ndarray | None = None  # for each of the caller's rows
    labels: Index | None = None  # and their index

    def shared_rows(self, other: "Sample") -> int | None:
        """By position in the same frame, and otherwise by label. None if that cannot be told."""
        if self.used is None or other.used is None:
            return None
        if (
            self.labels is not None
            and other.labels is not None
            and not self.labels.equals(other.labels)
        ):
            return int(self.labels[self.used].isin(other.labels[other.used]).sum())
        return int(np.sum(self.used & other.used)) if len(self.used) == len(other.used) else None


@dataclass(frozen=True, repr=False, eq=False)
class Estimated(ABC):
    _estimates: Estimates

    @property
    def params(self) -> Labelled:
        """Log odds ratios: NaN where aliased; infinite, or NaN if unsigned, where separated."""
        return self._by_name(self._estimates.params)

    @property
    def bse(self) -> Labelled:
        """Standard errors."""
        return self._by_name(self._estimates.bse)

    @property
    def tvalues(self) -> Labelled:
        """The statistics behind `pvalues`: Wald's, or with Firth's correction signed roots."""
        return self._by_name(self._coefficients().statistics())

    @property
    def pvalues(self) -> Labelled:
        """Two-sided p-values, below `alpha` exactly when `conf_int(alpha)` excludes zero."""
        return self._by_name(self._coefficients().pvalues())

    @property
    def df(self) -> Labelled:
        """Each coefficient's degrees of freedom: infinite where the tests are normal."""
        return self._by_name(self._estimates.df.copy())

    def cov_params(self) -> Labelled:
        """The covariance of the estimates."""
        known = ~np.isnan(np.outer(self._estimates.bse, self._estimates.bse))
        return self._by_name(
            np.where(known, self._estimates.covariance, np.nan), self._estimates.names
        )

    def conf_int(
        self,
        alpha: float = 0.05,
        *,
        method: Interval | None = None,
        terms: Terms = None,
        progress: bool | None = None,
    ) -> Labelled:
        """Lower and upper limits, in columns 0 and 1.

        Args:
            alpha: 0.05 for 95% intervals.
            method: `"wald"`, or `"profile"`, which is the default with Firth's correction and gives
                a separated coefficient its one finite limit. Tests follow the same method.
            terms: The names of the coefficients or terms wanted; all by default.
            progress: Whether profiles show a progress bar. By default long ones at a terminal do.
        """
        limits = self._coefficients(terms, method, progress).limits(alpha)
        return tables.label(limits, self._estimates.coding.labelled, self._names(terms))

    def odds_ratios(
        self,
        alpha: float = 0.05,
        *,
        method: Interval | None = None,
        terms: Terms = None,
        progress: bool | None = None,
    ) -> Labelled:
        """Columns `odds_ratio` (with counts, `rate_ratio`), `lower` and `upper`."""
        rows, coding = self._coefficients(terms, method, progress), self._estimates.coding
        with np.errstate(over="ignore"):
            values = np.exp(np.column_stack([rows.estimate, rows.limits(alpha)]))
        names = [tables.ratio_name(coding.counts), "lower", "upper"]
        return tables.label(values, coding.labelled, self._names(terms), names)

    def tidy(
        self,
        alpha: float = 0.05,
        *,
        method: Interval | None = None,
        terms: Terms = None,
        progress: bool | None = None,
    ) -> DataFrame:
        """A data frame with one row per coefficient. For t tests, `t` and `df` replace `z`."""
        rows, counts = self._coefficients(terms, method, progress), self._estimates.coding.counts
        return tables.estimates(rows, alpha, self._names(terms), counts).rename_axis("term")

    @property
    def names(self) -> list[Name]:
        """The coefficients' names: `x0`, `x1` and so on for an array."""
        return list(self._estimates.names)

    @property
    def aliased(self) -> list[Name]:
        """The columns that variation within strata cannot identify."""
        return self._estimates.named(self._estimates.aliased)

    @property
    def separated(self) -> list[Name]:
        """The columns whose coefficients have no finite estimate."""
        return self._estimates.named(self._estimates.separated)

    def wald_test(self, hypothesis: Contrasts | None = None) -> Test:
        """The joint Wald test of hypotheses written as for `contrast`, or that all are zero."""
        estimates = self._estimates
        columns = estimates.coding.find(hypothesis) if isinstance(hypothesis, str) else None
        if hypothesis is None or (columns is not None and len(columns) > 1):
            return wald.term_test(estimates, columns or self._columns(None))
        matrix, value, _ = read_linear(estimates.coding, hypothesis)
        return wald.explained(estimates, wald.wald_test(estimates, matrix, value))

    def contrast(
        self, weights: Contrasts, alpha: float = 0.05, *, method: Interval | None = None
    ) -> DataFrame:
        """Linear combinations of the coefficients and their ratios, as a data frame.

        Args:
            weights: Text such as `"dose + 40 * dose:age"`, a term's name, a dict from names to
                weights, one weight per coefficient, or a list or matrix of those.
            alpha: 0.05 for 95% intervals.
            method: As for `conf_int`.
        """
        matrix, value, labels = read_linear(self._estimates.coding, weights)
        return self._table(
            Combinations.of(self._estimates, matrix, value, True), alpha, method, labels
        )

    def effect(
        self,
        variable: str,
        values: Column | None = None,
        *,
        reference: Name = None,
        at: Mapping[str, Column] | None = None,
        lag: int | Sequence[int] | None = None,
        alpha: float = 0.05,
        method: Interval | None = None,
    ) -> DataFrame:
        """The ratios of a formula's variable, through all its terms and offsets, as a data frame.

        If they are not linear in it, the frame has the columns `reference` and `extrapolated`.

        Args:
            variable: A column of the data.
            values: What to compare with `reference`: by default one unit more, or each other level.
                If that is the median by default, the 5th, 25th, 75th and 95th percentiles.
            reference: By default the reference level; 0 if the terms are linear; or the median.
            at: Values for the variables that it interacts with, as in `{"age": [40, 60]}`.
            lag: One lag, or a list with a row for each, at which alone it has those values. By
                default it has them at every lag, and the ratios are cumulative.
            alpha: 0.05 for 95% intervals.
            method: As for `conf_int`.
        """
        from jclogit.inference.effects import effect

        found = effect(self._estimates.coding, variable, values, reference, at or {}, lag)
        rows = Combinations.of(self._estimates, found.matrix, -found.offset, False)
        return self._table(rows, alpha, method, found.index).assign(**found.notes)

    def nlcom(
        self, function: Functions, alpha: float = 0.05, *, method: Method = "projection"
    ) -> DataFrame:
        """Estimate functions of the coefficients, with standard errors by the delta method.

        Args:
            function: Text such as `"-time / cost"`, which is Python code; or a JAX function of a
                dict of the coefficients; or a list or a dict of those.
            alpha: 0.05 for 95% intervals.
            method: `"projection"` gives a function's range over the coefficients' confidence
                ellipsoid, which for a ratio is Fieller's interval. `"delta"` gives the symmetric
                interval. Tests follow the same method.

        Returns:
            A data frame with a row for each value of each function.
        """
        checks.one_of("method", method, "projection", "delta")
        rows, labels = nonlinear.nlcom(self._estimates, function, method)
        return tables.estimates(rows, alpha, labels, None)

    def interaction(
        self,
        first: str,
        second: str,
        *,
        values: Mapping[str, Name] | None = None,
        reference: Mapping[str, Name] | None = None,
        at: Mapping[str, Name] | None = None,
        alpha: float = 0.05,
        method: Method = "projection",
    ) -> DataFrame:
        """Estimate interaction on the additive scale, against the lowest-risk combination.

        Args:
            first: A column of the data; or with arrays, one whose product is named `first:second`.
            second: Another.
            values: Their exposed values by name, if those are not the defaults of `effect`. An
                exposure that is named here or in `reference` keeps that direction, even if it
                lowers the risk.
            reference: Likewise their unexposed values.
            at: A value for each further variable that they interact with.
            alpha: 0.05 for 95% intervals.
            method: As for `nlcom`. With `"delta"`, `S` is tested and bounded on the log scale.

        Returns:
            A data frame with the rows `RERI`, `AP` and `S`, which without interaction are 0, 0 and
            1. Its columns `reference` and `exposed` name the combinations with neither exposure
            and with both.
        """
        from jclogit.inference.interaction import estimate_interaction

        checks.one_of("method", method, "projection", "delta")
        result = estimate_interaction(
            self._estimates, (first, second), values or {}, reference or {}, at or {}, method
        )
        table = tables.estimates(result.rows, alpha, ["RERI", "AP", "S"], None)
        logged = ["estimate", "lower", "upper"]
        table.loc["S", logged] = np.exp(table.loc["S", logged])
        table.loc["S", "std_error"] *= table.loc["S", "estimate"]
        return table.assign(reference=result.reference, exposed=result.exposed)

    def span(self, variable: str) -> tuple[float, float, float]:
        """The least, a middling and the greatest fitted value of a formula's numeric variable."""
        from jclogit.inference.effects import span

        return span(self._estimates.coding, variable)

    @property
    @abstractmethod
    def tally(self) -> Tally: ...

    @abstractmethod
    def _sample(self) -> Sample: ...

    @abstractmethod
    def _profile_for(self, method: Interval | None) -> Profile | None:
        """None for Wald's tests and intervals."""

    def _test_trend(self, trend: Trend) -> float:
        """Return the p-value of a trend."""
        return compute_wald_pvalue(self._estimates, trend)

    def _columns(self, terms: Terms) -> list[int]:
        return self._estimates.coding.columns_of(terms)

    def _terms(self, terms: Terms) -> dict[Name, list[int]]:
        """The columns of each term that has one of those."""
        wanted, each = set(self._columns(terms)), self._estimates.coding.term_columns
        return {name: own for name, own in each.items() if wanted.intersection(own)}

    def _shown(self) -> list[Name] | None:
        """A smooth's coefficients mean nothing one by one."""
        estimates = self._estimates
        return estimates.named(~estimates.in_smooths) if estimates.smooths else None

    def _names(self, terms: Terms) -> list[Name]:
        return [self._estimates.names[j] for j in self._columns(terms)]

    def _coefficients(
        self, terms: Terms = None, method: Interval | None = None, progress: bool | None = None
    ) -> Combinations:
        estimates, chosen = self._estimates, np.array(self._columns(terms), int)
        found = estimates.params, estimates.bse, estimates.df, np.zeros(len(estimates.names))
        rows = Combinations(*(x[chosen] for x in found))
        if (profile := self._profile_for(method)) is None:
            return rows
        matrix = np.where(
            estimates.aliased[chosen, None],
            np.nan,
            chosen[:, None] == np.arange(len(estimates.names)),
        )
        return rows._replace(matrix=matrix, profile=profile, progress=progress)

    def _table(
        self, rows: Combinations, alpha: float, method: Interval | None, index: tables.Names
    ) -> DataFrame:
        rows = rows._replace(profile=self._profile_for(method))
        return tables.estimates(rows, alpha, index, self._estimates.coding.counts)

    def _by_name(self, values: np.ndarray, columns: tables.Names = None) -> Labelled:
        return tables.label(values, self._estimates.coding.labelled, self._estimates.names, columns)
