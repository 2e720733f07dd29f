"""Estimates that hold nothing about any row, stratum or group."""

from dataclasses import replace

import numpy as np

from jclogit.estimation.aggregated_sandwich import AggregatedSandwich
from jclogit.estimation.estimates import Estimates
from jclogit.estimation.sandwich import Corrected
from jclogit.inference.wald import dropping


def remove_data(estimates: Estimates, stratum_count: int) -> Estimates:
    """Return `estimates` without anything whose size grows with the rows, strata or groups."""
    reference = estimates.reference
    if type(reference) is Corrected:
        terms = [*estimates.coding.term_columns.values(), [*range(len(estimates.names))]]
        hypotheses = (
            dropping(estimates, columns)
            for columns in terms
            if len(columns) > 1 and not (estimates.separated | estimates.unmeasured)[columns].any()
        )
        degrees = np.where(estimates.aliased, np.nan, estimates.df)
        reference = AggregatedSandwich.from_units(reference, degrees, hypotheses)
    return replace(
        estimates,
        coding=estimates.coding.without_data(stratum_count),
        reference=reference,
        slopes=estimates.slopes and estimates.slopes.without_groups(),
    )
