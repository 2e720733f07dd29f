"""Test each of many exposures, adjusted for shared covariates."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import ndtr
from scipy.stats import false_discovery_control

from jclogit import checks
from jclogit.aliases import Column, Context, Covariates, Data, Devices, Labelled, Labels
from jclogit.data import columns
from jclogit.data.matrix import Matrix
from jclogit.data.rows import PerRow
from jclogit.estimation.driver import Estimator, estimate
from jclogit.fitting import is_formula
from jclogit.report.tables import label
from jclogit.result import Result
from jclogit.screening import joint, reading, refits, tails
from jclogit.screening.scores import Adjustment, Scores, batches
from jclogit.solvers.policy import Solver
from jclogit.streams import counting
from jclogit.tiles.hardware import Computation
from jclogit.tiles.sending import sent

_ESTIMATES = ["estimate", "std_error", "odds_ratio", "odds_ratio_lower", "odds_ratio_upper"]
_COLUMNS = ["status", "z", "statistic", "df", "pvalue", "saddlepoint", "qvalue", *_ESTIMATES]


@dataclass(frozen=True, repr=False, eq=False)
class Screen:
    """What `screen` returns: one entry per exposure, in their own order."""

    null: Result
    """The fit of the covariates alone."""
    _table: pd.DataFrame
    _labelled: bool

    @property
    def pvalues(self) -> Labelled:
        """Two-sided score-test p-values, corrected where an exposure is sparse."""
        return self._column("pvalue")

    @property
    def qvalues(self) -> Labelled:
        """Benjamini-Hochberg false-discovery rates, among the exposures that have a p-value."""
        return self._column("qvalue")

    @property
    def statistics(self) -> Labelled:
        """The uncorrected score statistics, chi-squared on the `df` of `tidy`."""
        return self._column("statistic")

    @property
    def status(self) -> Labelled:
        """`"ok"` or `"separating"`; or, untested, `"constant"`, `"aliased"` or `"missing"`."""
        return self._column("status")

    def tidy(self) -> pd.DataFrame:
        """All of those, with odds ratios and the test's own 95% limits for those refitted."""
        return self._table.copy()

    def __repr__(self) -> str:
        shown = self._table.sort_values("pvalue")
        shown = shown[["status", "z", "df", "pvalue", "qvalue", "odds_ratio"]]
        return f"Screen of {len(shown):,} exposures; the strongest:\n{shown[:10].to_string()}"

    def _column(self, name: str) -> Labelled:
        return label(self._table[name].to_numpy(copy=True), self._labelled, self._table.index)


@checks.suggesting
def screen(
    exposures: Covariates | str,
    y: Column | Data,
    strata: Labels | None = None,
    *,
    covariates: Covariates | str | None = None,
    offset: Column | str | None = None,
    refit: int = 20,
    subset: Column | str | None = None,
    context: Context | None = None,
    devices: Devices | None = None,
    progress: bool | None = None,
) -> Screen:
    """Score-test each exposure against one fit of the covariates.

    Args:
        exposures: Rows by exposures: dense in any dtype, sparse or memory-mapped, and read in
            blocks. Or a formula whose terms are the exposures, with its data as `y`. A term of
            several columns gets one joint test.
        y: 1 or True for a case.
        strata: Each row's matched set.
        covariates: What to adjust for: rows by columns or, with a formula, further terms as text.
        offset: As for `fit`.
        refit: How many of the strongest one-column exposures to fit in full, for odds ratios and
            intervals.
        subset: As for `clogit`.
        context: As for `clogit`.
        devices: As for `fit`.
        progress: Whether to show a progress bar. By default long runs at a terminal do.
    """
    refit = checks.whole_number("refit", refit, 0)
    per_row, computation = PerRow(offset), Computation.on(devices)
    send = partial(sent, hardware=computation.hardware)
    if is_formula(exposures, strata, context, subset):
        given, study = reading.from_formula(
            str(exposures), y, covariates, per_row, context, subset, send
        )
    else:
        given, study = reading.from_arrays(exposures, y, strata, covariates, per_row, send)
    labelled = isinstance(exposures, str) or columns.is_labelled(exposures)
    if not given.names:
        raise ValueError("There are no exposures to screen.")
    estimates, record, data = estimate(study, Estimator(), Solver(), computation)
    if not data.likelihood.tiles.rows:
        raise ValueError("The covariates alone decide every case, so no exposure can be tested.")
    if not record.converged:
        raise ValueError("The fit of the covariates alone did not converge. Fit them to see why.")
    narrow, parts = Adjustment.of(data, study.X), []
    if given.single.names:
        places = np.delete(np.arange(len(given.names)), list(given.several))
        null = narrow.widened(study.X, given.single)
        parts.append(_one_column(null, narrow, given.single, refit, progress).set_axis(places))
    if given.several:
        with counting(progress, "Terms", len(given.several)) as advance:
            tests = []
            for term in given.several.values():
                tests.append(joint.test(narrow, term))
                advance()
        parts.append(pd.DataFrame(tests, list(given.several)))
    table = pd.concat(parts).sort_index().reindex(columns=_COLUMNS)
    tested = table.df > 0
    table.loc[tested, "qvalue"] = false_discovery_control(table.pvalue[tested])
    index = pd.Index(given.names, name="exposure")
    return Screen(Result(estimates, record, data), table.set_axis(index), labelled)


def _one_column(
    null: Adjustment, narrow: Adjustment, exposures: Matrix, refit: int, progress: bool | None
) -> pd.DataFrame:
    count = len(exposures.names)
    with counting(progress, "Exposures", count) as advance:
        scores = null.scores(exposures, advance)
    status = _status(scores, null.least_share)
    tested = np.isin(status, ("ok", "separating"))
    scores = scores._replace(variance=np.where(tested, scores.variance, np.nan))
    z, grain = scores.z, tails.grains(null, exposures, scores, tails.is_coarse(scores))
    deviates, saddlepoint = tails.null_deviates(narrow, exposures, scores, grain, progress)

    found = np.full((count, 4), np.nan)
    alone = tested & (scores.side != 0)
    found[alone, 0] = scores.side[alone] * np.inf
    strongest = np.argsort(-deviates, kind="stable")[: min(refit, tested.sum())]
    with counting(progress, "Refits", len(strongest)) as advance:
        for some in batches(strongest):
            found[some] = refits.refit(
                narrow, exposures.select(some), scores.some(some), deviates[some]
            )
            status[some[np.isnan(found[some, 0])]] = "separating"  # together with the covariates
            advance(len(some))
    with np.errstate(over="ignore"):
        ratios = np.exp(found[:, [0, 2, 3]])
    table = {
        "status": status,
        "z": z,
        "statistic": z**2,
        "df": tested.astype(int),
        "pvalue": 2 * ndtr(-deviates),
        "saddlepoint": saddlepoint,
    }
    return pd.DataFrame(table | dict(zip(_ESTIMATES, [*found.T[:2], *ratios.T])))


def _status(scores: Scores, least_share: float) -> np.ndarray:
    outcomes = {
        "missing": ~np.isfinite(scores.reach),
        "constant": scores.reach == 0,
        "aliased": ~(scores.variance > least_share * scores.raw_variance),
        "separating": scores.side != 0,
    }
    return np.select(list(outcomes.values()), list(outcomes), "ok").astype(object)
