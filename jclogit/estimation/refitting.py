"""Fit a result's data again, with other columns or weights and the same options."""

import math
import warnings

from jclogit.data.coding import Coding
from jclogit.data.matrix import Matrix
from jclogit.data.strata import Strata
from jclogit.data.study import Study, Tally
from jclogit.errors import JclogitWarning
from jclogit.estimation.driver import Estimator, estimate
from jclogit.estimation.estimates import Estimates, Record
from jclogit.estimation.fitted import FittedData
from jclogit.estimation.sandwich import Corrected, Sandwich
from jclogit.solvers.policy import Solver


def get_estimator(estimates: Estimates, data: FittedData) -> Estimator:
    """Return the options of a fit that has no smooth or random slope."""
    reference = estimates.reference
    if isinstance(reference, Sandwich):
        return Estimator(sandwich="CR2" if isinstance(reference, Corrected) else "CR1")
    return Estimator(firth=data.firth, overdispersion=math.isfinite(reference.df))


def refit(
    original: Estimates, X: Matrix, strata: Strata, tally: Tally, estimator: Estimator
) -> tuple[Estimates, Record, FittedData]:
    """Fit the columns `X`, without warnings: the caller reads failures from what it returns."""
    coding = Coding(
        names=X.names,
        labelled=False,
        counts=strata.counts,
        needs_offset=False,
        table=original.coding.table,
    )
    study = Study(X=X, strata=strata, coding=coding, tally=tally, excluded=0, idle=0)
    with warnings.catch_warnings(action="ignore", category=JclogitWarning):
        return estimate(study, estimator, Solver(), original.computation)
