"""Fits to multiply imputed data, as one."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from jclogit import checks
from jclogit.aliases import DataFrame, Interval, Labelled
from jclogit.data.study import Tally
from jclogit.estimation import rubin
from jclogit.estimation.fitted import FittedData
from jclogit.estimation.row_digest import find_disjoint, find_unrelated
from jclogit.estimation.spreads import Slopes
from jclogit.inference import wald
from jclogit.report import tables
from jclogit.report.estimated import Sample, Terms
from jclogit.report.plugin import Plugin
from jclogit.report.summary import Shown, Summary, coefficients, format_spreads
from jclogit.result import Result


@dataclass(frozen=True, repr=False, eq=False)
class Pooled(Plugin):
    """Estimates by Rubin's rules. Tests are t and F, on degrees of freedom for small samples."""

    _fit_count: int
    _mean_sample: Sample
    _slopes: tuple[Slopes, ...]  # of each fit, if the model has random slopes

    @property
    def missing_information(self) -> Labelled:
        """The fraction of the information on each coefficient that the missing values cost."""
        estimates = self._estimates
        assert isinstance(estimates.reference, rubin.Rubin)
        share = estimates.reference.missing_share(np.eye(len(estimates.names)))
        fraction = share + (1 - share) * 2 / (estimates.df + 3)
        return self._by_name(np.where(estimates.estimated, fraction, np.nan))

    @property
    def tally(self) -> Tally:
        """The mean counts over the fits, rounded."""
        return self._mean_sample.tally

    def spreads(self, alpha: float = 0.05) -> DataFrame:
        """Pool the random slopes' standard deviations and correlations.

        Args:
            alpha: 0.05 for 95% intervals.

        Returns:
            A data frame with each one's estimate, standard error and limits.
        """
        if not self._slopes:
            raise AttributeError(
                "The model has no random slopes. They are written (0 + x | group)."
            )
        names, values = rubin.combine_spreads(self._slopes, alpha)
        table: DataFrame = tables.label(values, True, names, tables.LIMITS)
        return table.rename_axis("parameter")

    def term_tests(self, *, terms: Terms = None) -> DataFrame:
        """A data frame with the pooled Wald test of each term, or each of `terms`."""
        chosen = self._terms(terms).items()
        return tables.tests({name: wald.term_test(self._estimates, own) for name, own in chosen})

    def summary(self, alpha: float = 0.05, *, terms: Terms = None) -> Summary:
        """The estimates and their tests, to print or to show in a notebook."""
        rows, estimates = self._coefficients(terms), self._estimates
        shown = Shown(self._columns(terms), rows.statistics(), rows.limits(alpha), "wald")
        facts = [["Formula", estimates.coding.text]] * bool(estimates.coding.text)
        facts.append(["Standard errors", estimates.errors.description])
        blocks = [coefficients(estimates, shown, alpha)]
        if self._slopes:
            blocks.append(format_spreads(*rubin.combine_spreads(self._slopes, alpha), alpha))
        return Summary("Pooled estimates", facts, blocks, [])

    def __repr__(self) -> str:
        return f"<jclogit.Pooled: {self._fit_count} fits, {len(self.names)} coefficients>"

    def _sample(self) -> Sample:
        return self._mean_sample

    def _profile_for(self, method: Interval | None) -> None:
        checks.one_of("After pooling, method", method, None, "wald")


def pool(results: Iterable[Result], *, df: float | None = None, same_rows: bool = True) -> Pooled:
    """Combine fits of one model to several imputed data sets, by Rubin's rules.

    Args:
        results: Two or more. They must have the same columns, levels and knots.
        df: The degrees of freedom of complete data. By default the cases less the coefficients, as
            in R's mice; with counts, the rows less the strata and the coefficients.
        same_rows: Whether to refuse fits to different rows, such as other sites or the incomplete
            data. False is for imputations whose sets or outcomes differ, as when each was matched
            after it was imputed.

    Returns:
        The pooled estimates, which keep none of the fits' covariates.
    """
    if not isinstance(same_rows, bool | np.bool_):
        raise ValueError(f"same_rows must be True or False, not {same_rows!r}.")
    each = () if isinstance(results, Result) else tuple(results)
    if len(each) < 2 or not all(isinstance(result, Result) for result in each):
        raise ValueError("pool takes a list of two or more results of fit or clogit.")
    for k in (k for k, result in enumerate(each) if not result.converged):
        raise ValueError(f"Fit {k} did not converge, so it cannot be pooled.")
    if len({(result._record.firth, result._record.weighted) for result in each}) > 1:
        raise ValueError("Only some of the fits have firth=True, or weights. Fit them all alike.")
    if df is None:
        df = max(min(result._record.information_units - result.df_model for result in each), 1)
    df = df if df == math.inf else checks.positive("df", df)
    estimates = rubin.combine([result._estimates for result in each], df)
    if same_rows:
        _check_same_rows(each)
    slopes = tuple(x._estimates.slopes.without_groups() for x in each if x._estimates.slopes)
    return Pooled(estimates, len(each), _average_samples(each, same_rows), slopes)


def _check_same_rows(results: Sequence[Result]) -> None:
    first = results[0]
    remedy = (
        "pool takes fits to completed copies of one data set. Leave out a fit to the incomplete "
        "data. For several sites, fit their rows together, with strata(site, set). If these are "
        "imputations, as when each was matched afterwards, pass same_rows=False."
    )
    for index, result in enumerate(results):
        if result.nobs != first.nobs:
            raise ValueError(
                f"Fits 0 and {index} used different rows, {first.nobs:,} and {result.nobs:,}. "
                + remedy
            )
        if result._row_digest.checksum != first._row_digest.checksum:
            raise ValueError(
                f"Fits 0 and {index} used different rows: their strata differ in labels, sizes or "
                f"numbers of cases. {remedy}"
            )
    unrelated = find_unrelated([result._row_digest for result in results])
    fits = [result._data for result in results if isinstance(result._data, FittedData)]
    if unrelated is None and len(fits) == len(results):
        unrelated = find_disjoint(fits)
    if unrelated is not None:
        raise ValueError(
            f"Fit {unrelated} used different rows from the others: its covariates are nearly "
            f"unrelated to theirs in the same strata. {remedy}"
        )


def _average_samples(results: Sequence[Result], same_rows: bool) -> Sample:
    samples = [result._sample() for result in results]
    sums = [sample.sums for sample in samples if sample.sums is not None]
    totals = [sample.totals for sample in samples]
    return Sample(
        tally=Tally(*_round_means([sample.tally for sample in samples])),
        sums=np.mean(sums, axis=0) if len(sums) == len(samples) else None,
        totals=tuple(_round_means(totals)) if all(totals) else (),
        used=samples[0].used if same_rows else None,
        labels=samples[0].labels if same_rows else None,
    )


def _round_means(counts: Sequence[Sequence[int]]) -> list[int]:
    return [round(mean) for mean in np.mean(counts, axis=0)]
