"""What a fit returns. It holds the record of the fit, labels it, and delegates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from jclogit import checks
from jclogit.aliases import (
    Column,
    Covariates,
    Data,
    DataFrame,
    Index,
    Interval,
    Labelled,
    Labels,
    Name,
)
from jclogit.data.coding import NewRows
from jclogit.data.study import Tally
from jclogit.estimation.estimates import Record
from jclogit.estimation.fitted import FittedData
from jclogit.estimation.row_digest import RowDigest, compute_row_digest
from jclogit.inference import diagnostics, nesting, prediction, ratios, wald
from jclogit.inference.bootstrap import resample
from jclogit.inference.calibration import GoodnessOfFit, goodness_of_fit
from jclogit.inference.diagnostics import Influence
from jclogit.inference.profile import Profile
from jclogit.inference.sharing import remove_data
from jclogit.inference.trend import Trend, compute_refit_pvalue
from jclogit.inference.wald import Test
from jclogit.report import tables
from jclogit.report.bootstrap import Bootstrap
from jclogit.report.estimated import Sample, Terms
from jclogit.report.penalties import WithPenalties
from jclogit.report.plugin import Plugin
from jclogit.report.summary import Shown, Summary, summarize
from jclogit.streams import counting


class _ForSummary(NamedTuple):
    """What the summary takes from the data, kept in their place."""

    at_zero: ratios.AtZero
    profile: Profile  # with its answers for the default table, and no way to find others
    row_digest: RowDigest  # for pool


@dataclass(frozen=True, repr=False, eq=False)
class Result(WithPenalties, Plugin):
    """A fitted model. It is immutable, owns its data, and can be pickled.

    Results are NumPy arrays after a fit to arrays, and pandas objects after a frame or a formula.
    """

    _record: Record
    _data: FittedData | _ForSummary

    def summary(
        self,
        alpha: float = 0.05,
        *,
        method: Interval | None = None,
        terms: Terms = None,
        progress: bool | None = None,
    ) -> Summary:
        """The estimates, the tests and the counts, to print or to show in a notebook."""
        terms = self._shown() if terms is None else terms
        rows, columns = self._coefficients(terms, method, progress), self._columns(terms)
        shown = Shown(columns, rows.statistics(), rows.limits(alpha), self._method(method))
        return summarize(self._estimates, self._record, self._at_zero, shown, alpha)

    # The fit

    @property
    def converged(self) -> bool:
        """Whether this is the maximum or, under separation, its limit."""
        return self._record.converged

    @property
    def n_iter(self) -> int:
        """The steps taken over all the data."""
        return self._record.n_iter

    @property
    def limit(self) -> tuple[Labelled, Labelled]:
        """`(finite, direction)`: the likelihood nears `llf` along `finite + t * direction`."""
        finite, direction = self._estimates.finite, self._estimates.direction
        direction = np.zeros(len(finite)) if direction is None else direction
        return self._by_name(finite.copy()), self._by_name(direction.copy())

    @property
    def nobs(self) -> int:
        """The complete rows in strata with a case and a control; in a table, their people."""
        return self._record.tally.rows

    @property
    def n_strata(self) -> int:
        """The strata used."""
        return self._record.tally.strata

    @property
    def tally(self) -> Tally:
        """Counts of what was used, set aside and missing."""
        return self._record.tally

    @property
    def used(self) -> Labelled:
        """Whether each of the caller's rows is one of those that `nobs` counts."""
        strata = self._fitted("Marking the rows").strata
        return tables.label(strata.spread(strata.used), self._labelled, strata.index)

    @property
    def df_model(self) -> float:
        """The coefficients that are not aliased, with a smooth's counted by its `edf`."""
        return self._estimates.effective_rank

    @property
    def llf(self) -> float:
        """The conditional log-likelihood at the estimate: unpenalized, over any slopes' spread."""
        return self._record.llf

    @property
    def penalized_llf(self) -> float | None:
        """With Firth's correction, `llf` plus half the log-determinant of the information."""
        return self._record.penalized_llf

    @property
    def llnull(self) -> float:
        """The log-likelihood with every coefficient at zero and any offset in place."""
        return self._at_zero.llf

    @property
    def aic(self) -> float:
        """`-2 llf + 2 k`, where k is `df_model` plus any spreads and correlations."""
        return self._criteria("AIC")[0]

    @property
    def bic(self) -> float:
        """`-2 llf + k log(n)`, where n is `nobs` with frequency weights applied."""
        return self._criteria("BIC")[1]

    @property
    def deviance(self) -> float:
        """With counts, the Poisson deviance. Otherwise `-2 llf`, which is not chi-squared."""
        return 2 * (self._record.saturated - self.llf)

    @property
    def prsquared(self) -> float:
        """McFadden's R², `1 - llf / llnull`."""
        return 1 - self.llf / self.llnull

    @property
    def scale(self) -> float:
        """Pearson's dispersion with `overdispersion=True`, otherwise 1."""
        return self._estimates.errors.dispersion

    # Tests and contrasts

    def lr_test(self, other: "Result | None" = None) -> Test:
        """The likelihood-ratio test against a nested fit to the same rows, or that all are zero.

        With overdispersion it is an F test, on the larger model's dispersion. A test of random
        slopes allows for their spreads being on the boundary.
        """
        self._require_maximum()
        larger, slopes = self._estimates, self._estimates.slopes
        spreads = int(slopes.known.sum()) if slopes else 0
        found = self._at_zero.ratio, int(larger.parameters) - spreads, spreads
        ratios.check_ratio_accuracy(larger, self.llf, self._at_zero.ratio if other is None else 0)
        if other is not None:
            other._require_maximum()
            ratios.check_ratio_accuracy(other._estimates, other.llf)
            job = "A likelihood-ratio test of two fits"
            found = nesting.nested_deviance(
                *((x._estimates, x._fitted(job)) for x in (self, other))
            )
            if larger.errors.pseudo != other._estimates.errors.pseudo:
                raise ValueError("Only one fit has overdispersion=True. Give it to both.")
            larger = max(larger, other._estimates, key=lambda x: x.parameters)
        return wald.on_boundary(*found) if found[2] else ratios.ratio_test(larger, *found[:2])

    def score_test(self) -> Test:
        """The score test that all coefficients are zero."""
        self._estimates.require_model_errors("The model-based score test")
        return ratios.ratio_test(self._estimates, self._at_zero.score, self._estimates.rank)

    def term_tests(
        self,
        *,
        method: Literal["lr", "wald"] | None = None,
        terms: Terms = None,
        progress: bool | None = None,
    ) -> DataFrame:
        """A data frame that tests what the model loses without each term, or each of `terms`.

        The tests are likelihood-ratio tests in ordinary fits; otherwise Wald's, or a smooth's own.
        """
        checks.one_of("method", method, None, "lr", "wald")
        estimates, chosen = self._estimates, self._terms(terms)
        by_wald = estimates.errors.invalid or estimates.errors.pseudo or estimates.penalties
        is_accurate = ratios.is_ratio_accurate(estimates, self.llf)
        method = method or ("wald" if by_wald or not is_accurate else "lr")
        if method == "lr":
            estimates.refuse_penalties("method='lr'", "Leave it out.")
            self._require_maximum()
            ratios.check_ratio_accuracy(estimates, self.llf)
        tests = {}
        with counting(progress, "Terms", len(chosen)) as advance:
            for term, columns in chosen.items():
                matrix = wald.dropping(estimates, columns)
                if method == "wald" or not len(matrix):
                    tests[term] = wald.term_test(estimates, columns)
                else:
                    tests[term] = ratios.ratio_test(
                        estimates, self._profile.deviance(matrix), len(matrix)
                    )
                advance()
        return tables.tests(tests)

    def attributable(
        self,
        variable: str,
        *,
        reference: Name = None,
        levels: Name | Sequence[Name] = None,
        data: Data | None = None,
        alpha: float = 0.05,
    ) -> DataFrame:
        """Estimate the fraction and the number of cases that are due to a formula's variable.

        They are of all the cases whose exposure is known, even those that the fit left out for
        another missing value.

        Args:
            variable: A column of the data. With lags, cases are attributed to its earlier values.
            reference: The value that everyone would have had: by default a factor's reference
                level, or 0 for a column of 0 and 1.
            levels: The levels of a factor that count as exposure; cases at the others are left as
                they are. By default all but the pre-exposure windows of `designs.sccs`.
            data: The fitted frame, which is needed if the variable interacts or is in an offset.
            alpha: 0.05 for 95% intervals.

        Returns:
            A data frame with two rows. `fraction` is that of the population that the cases are a
            sample of, so its interval includes their sampling variance. `number` is of this
            study's own cases, so its interval takes their exposures as known.
        """
        from jclogit.inference.attribution import estimate_attributable

        fitted = self._fitted("The attributable fraction")
        values = estimate_attributable(
            self._estimates, fitted, variable, reference, levels, data, alpha
        )
        return tables.label(values, True, ["fraction", "number"], tables.LIMITS)

    def bootstrap(
        self, replicates: int = 1000, *, seed: int | None = 0, progress: bool | None = None
    ) -> Bootstrap:
        """Refit to resamples of the informative strata, or of the clusters if there are any."""
        count = checks.whole_number("replicates", replicates, 2)
        fitted = self._fitted("The bootstrap")
        drawn = resample(self._estimates, fitted, self.tally, count, seed, progress)
        df = (
            self._estimates.df
            if self._estimates.errors.invalid
            else np.full(len(self.names), np.inf)
        )
        return Bootstrap(self._estimates.coding, *drawn, df, ~np.isnan(self._estimates.bse))

    # Predictions

    def predict(
        self,
        X: Covariates | Data | None = None,
        y: Column | None = None,
        strata: Labels | None = None,
        *,
        which: Literal["linear", "odds", "probability", "choice"] = "linear",
        trials: Column | None = None,
        offset: Column | str | None = None,
        groups: Labels | None = None,
        new_groups: bool = False,
        reference: Covariates | Data | None = None,
        se: bool = False,
        alpha: float | None = None,
    ) -> Labelled:
        """One prediction per row, NaN where a value is missing. None is an absolute risk.

        Args:
            X: New covariates, or a data frame for a formula fit. By default, the fitted rows.
            y: The new outcomes, which `"probability"` needs for each stratum's total.
            strata: The new strata. A formula fit finds these and `y` in the data frame.
            which: `"linear"`, the linear predictor; `"odds"`, its exponential; `"probability"`, of
                being a case given the stratum's total; `"choice"`, of being its only case.
            trials: The people on each new row, unless the formula has them. Chances are a person's.
            offset: The new offset, unless the formula names its column.
            groups: Those of random slopes, unless the formula has them. Probabilities are averaged
                over a group's slopes, given any of its strata that were fitted.
            new_groups: Whether to treat every group as new, even if its label was fitted. A result
                from `without_data()` has no labels, and requires it.
            reference: A row to compare each row of `X` with. For a formula, a column that it lacks
                is each row's own.
            se: Whether to add a column of standard errors, to all but `"probability"`.
            alpha: 0.05 to add to those the columns `lower` and `upper`, of 95% Wald intervals.
        """
        checks.one_of("which", which, *prediction.NEEDS)
        if new_groups and groups is None and X is not None and self._estimates.slopes:
            # No prediction for a row of a new group depends on that group's label.
            groups = np.zeros(self._estimates.coding.count_rows(X), int)
        rows = self._rows(
            "Prediction", prediction.NEEDS[which], X, y, strata, trials, offset, groups
        )
        coding, other = self._estimates.coding, None
        if reference is not None:
            if X is None or prediction.NEEDS[which]:
                raise ValueError("reference needs new rows, and which='linear' or which='odds'.")
            other = coding.like(X, reference, offset, groups)
        estimates = prediction.resolve_groups(self._estimates, new_groups)
        data = self._data if isinstance(self._data, FittedData) else None
        values = prediction.predict(estimates, rows, which, se, alpha, other, data)
        index = rows.strata.index if isinstance(rows, FittedData) else rows.index
        return tables.label(
            values,
            coding.labelled,
            index,
            [which, *["std_error"] * se, *["lower", "upper"] * (alpha is not None)],
        )

    def log_likelihood(
        self,
        X: Covariates | Data,
        y: Column | None = None,
        strata: Labels | None = None,
        *,
        trials: Column | None = None,
        offset: Column | str | None = None,
        groups: Labels | None = None,
        new_groups: bool = False,
    ) -> float:
        """The unweighted log-likelihood of held-out strata, given as for `predict`.

        Each group's random slopes are integrated out, given its other fitted strata.
        """
        new = self._estimates.coding.new_rows(
            X, offset, needs=("y", "strata"), y=y, strata=strata, trials=trials, groups=groups
        )
        estimates = prediction.resolve_groups(self._estimates, new_groups)
        data = self._data if isinstance(self._data, FittedData) else None
        return prediction.held_out(estimates, new, data)

    # Diagnostics

    def residuals(self, which: Literal["response", "pearson", "deviance"] = "response") -> Labelled:
        """`y` less its expectation given the total; `"pearson"` standardizes that.

        With counts, the squares of the `"deviance"` residuals, times any weights, add up to
        `deviance`.
        """
        checks.one_of("which", which, "response", "pearson", "deviance")
        data = self._fitted("Residuals")
        values = diagnostics.residuals(self._estimates, data, which)
        return tables.label(values, self._estimates.coding.labelled, data.strata.index)

    def scores(self) -> Labelled:
        """Each informative stratum's weighted contribution to the gradient."""
        self._estimates.refuse_penalties("scores()")
        return self._by_stratum(diagnostics.scores(self._estimates, self._fitted("Scores")))

    def influence(self) -> Influence:
        """Each informative stratum's `leverage`, `cooks_distance` and `dfbeta`."""
        self._estimates.refuse_penalties("influence()")
        parts = diagnostics.influence(self._estimates, self._fitted("Influence"))
        return Influence(*map(self._by_stratum, parts))

    @property
    def strata(self) -> Index:
        """The labels of the informative strata, in the order of `scores` and `influence`."""
        return tables.strata_index(self._fitted("Listing the strata").strata)

    def concordance(
        self,
        X: Covariates | Data | None = None,
        y: Column | None = None,
        strata: Labels | None = None,
        *,
        trials: Column | None = None,
        offset: Column | str | None = None,
        groups: Labels | None = None,
        new_groups: bool = False,
    ) -> float:
        """The share of case-control pairs within strata ranked rightly; ties count half.

        By default they are the fitted ones. Held-out rows are given as for `predict`.
        """
        rows = self._rows("Concordance", ("y", "strata"), X, y, strata, trials, offset, groups)
        return diagnostics.concordance(prediction.resolve_groups(self._estimates, new_groups), rows)

    def goodness_of_fit(
        self,
        by: Column | str | None = None,
        *,
        groups: int = 10,
        simulations: int = 999,
        seed: int | None = 0,
    ) -> GoodnessOfFit:
        """Test observed against expected cases by group, calibrated by simulating from the fit.

        Args:
            by: What to group rows by: the linear predictor by default, `"pattern"` for distinct
                covariate patterns, a coefficient's name for its column, or one value per row.
            groups: Numbers with more distinct values than this are cut at quantiles.
            simulations: The smallest possible p-value is `1 / (simulations + 1)`.
            seed: Of the simulations.
        """
        groups = checks.whole_number("groups", groups, 2)
        simulations = checks.whole_number("simulations", simulations, 1)
        data = self._fitted("The goodness-of-fit test")
        return goodness_of_fit(self._estimates, data, by, groups, simulations, seed)

    def without_data(self) -> "Result":
        """Copy the result without anything about a row, stratum or group, for sharing.

        Returns:
            A result with the same summary, tables, Wald tests, effects and predictions for new
            rows. Whatever needs the data raises a `ValueError` that says so.
        """
        if ratios.is_ratio_accurate(self._estimates, self.llf):
            # The profile stores its answers, which the summary of a Firth fit needs.
            rows = self._coefficients()
            rows.statistics()
            rows.limits(0.05)
        estimates = remove_data(self._estimates, self.n_strata)
        profile = replace(self._profile.without_data(), estimates=estimates)
        kept = _ForSummary(self._at_zero, profile, self._row_digest.truncate())
        return replace(self, _estimates=estimates, _data=kept)

    def __repr__(self) -> str:
        size = f"{self.nobs:,} rows in {self.n_strata:,} strata, {len(self.names)} coefficients"
        state = "" if self.converged else ", not converged"
        return f"<jclogit.Result: {size}, llf {self.llf:.4f}{state}; see .summary()>"

    @cached_property
    def _at_zero(self) -> ratios.AtZero:
        data = self._data
        return data.at_zero if isinstance(data, _ForSummary) else ratios.at_zero(data)

    @cached_property
    def _profile(self) -> Profile:
        data = self._data
        return data.profile if isinstance(data, _ForSummary) else Profile(self._estimates, data)

    @cached_property
    def _row_digest(self) -> RowDigest:
        data = self._data
        return data.row_digest if isinstance(data, _ForSummary) else compute_row_digest(data)

    def _test_trend(self, trend: Trend) -> float:
        if isinstance(self._data, _ForSummary) or self._estimates.penalties:
            return super()._test_trend(trend)
        return compute_refit_pvalue(self._estimates, self._data, self.tally, trend)

    def __maketables_stat__(self, key: str) -> float | None:
        errors, names = self._estimates.errors, {"ll": "llf", "pseudo_r2": "prsquared"}
        names |= {} if errors.pseudo else {"aic": "aic", "bic": "bic"}
        return getattr(self, names[key]) if key in names else super().__maketables_stat__(key)

    def _sample(self) -> Sample:
        tally = self.tally
        totals = (tally.cases, tally.rows - tally.cases) * (self._record.sample_size == tally.rows)
        if isinstance(self._data, _ForSummary):
            return Sample(tally, None, totals)
        strata, sums = self._data.strata, diagnostics.column_counts(self._data)
        return Sample(tally, sums, totals, strata.spread(strata.used), strata.index)

    def _rows(
        self,
        job: str,
        needs: tuple[str, ...],
        X: Covariates | Data | None,
        y: Column | None,
        strata: Labels | None,
        trials: Column | None,
        offset: Column | str | None,
        groups: Labels | None,
    ) -> FittedData | NewRows:
        if X is not None:
            return self._estimates.coding.new_rows(
                X, offset, needs=needs, y=y, strata=strata, trials=trials, groups=groups
            )
        if not all(x is None for x in (y, strata, trials, offset, groups)):
            raise ValueError(
                "y, strata, trials, offset and groups describe new rows, so they need X too."
            )
        return self._fitted(job)

    def _fitted(self, job: str) -> FittedData:
        if isinstance(self._data, _ForSummary):
            raise ValueError(f"{job} needs the data, and this result was kept without them.")
        return self._data

    def _require_maximum(self) -> None:
        if not self._estimates.slopes or self._estimates.smooths:
            self._estimates.require_model_errors("A likelihood-ratio test")
        if not self.converged:
            raise ValueError("A likelihood-ratio test needs a fit that converged.")

    def _criteria(self, name: str) -> tuple[float, float]:
        advice = "Compare models by Wald tests or held-out likelihood."
        self._estimates.require_likelihood(name, advice)
        return self._record.criteria(self._estimates.parameters)

    def _by_stratum(self, values: np.ndarray) -> Labelled:
        labelled = self._estimates.coding.labelled
        return tables.label(values, labelled, self.strata if labelled else None, self.names)

    def _profile_for(self, method: Interval | None) -> Profile | None:
        return self._profile if self._method(method) == "profile" else None

    def _method(self, method: Interval | None) -> Interval:
        checks.one_of("method", method, None, "wald", "profile")
        if method == "profile":
            self._estimates.require_model_errors("A profile interval")
        method = method or ("profile" if self._record.firth else "wald")
        if method == "profile":
            ratios.check_ratio_accuracy(self._estimates, self.llf)
        return method
