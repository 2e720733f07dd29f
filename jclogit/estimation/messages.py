"""Warnings about estimates that do not exist, shared by the fit and its summary."""

import numpy as np

from jclogit.errors import (
    AliasingWarning,
    DegenerateWarning,
    JclogitWarning,
    SeparationWarning,
    listing,
)
from jclogit.estimation.estimates import Estimates


def collect_warnings(estimates: Estimates) -> dict[type[JclogitWarning], str]:
    """Return the message for each warning category that applies to `estimates`."""
    found: dict[type[JclogitWarning], str] = {}
    aliased = estimates.named(estimates.dropped)
    slopes = estimates.slopes
    if slopes is not None:
        aliased += [
            f"the spread of {x}" for x, ok in zip(slopes.layout.names, slopes.known) if not ok
        ]
    if names := listing(aliased):
        found[AliasingWarning] = (
            f"Not identified, so reported as NaN: {names}. Within strata, each is constant, like a "
            "matching variable, or a combination of earlier columns."
        ) + _describe_factor_aliasing(estimates)
    if names := listing(estimates.named(estimates.separated)):
        remedies = "use firth=True, jclogit.exact.infer or a penalty (jclogit.penalized_path), or "
        if estimates.errors.invalid or estimates.coding.counts:  # which the others do not take
            remedies = "" if estimates.errors.invalid else "use firth=True, or "
        remedies = "" if estimates.penalties else remedies
        found[SeparationWarning] = (
            f"Separation: no finite estimate exists for {names}, which some cases and controls are "
            "told apart by without error. The other figures are their limits. For finite estimates "
            f"{remedies}merge rare levels."
        )
    if names := listing(estimates.named(estimates.unmeasured)):
        found[DegenerateWarning] = (
            f"No sandwich error exists for {names}: all the information on it comes from one "
            "cluster or stratum, or from ones that agree exactly."
        )
    return found


def _describe_factor_aliasing(estimates: Estimates) -> str:
    """Say what dropping some of a factor's columns does to its other coefficients."""
    message = ""
    is_reference = estimates.coding.reference_counts > 0
    has_dependents = np.count_nonzero(estimates.aliases, axis=0) > 1
    if (is_reference[estimates.dropped] & has_dependents).any():
        message += " Where that is a reference level, the other levels are differences from it."
    if names := listing(estimates.named(estimates.aliased & ~estimates.dropped)):
        message += (
            f" These depend on an arbitrary choice among those levels, so they are NaN too: "
            f"{names}. Remove a term that the factor determines, or choose a reference that shares "
            "strata with the other levels, as in relevel(factor(g), ref=...). effect() gives every "
            "comparison that is identified."
        )
    return message
