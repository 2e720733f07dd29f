"""Probabilities for fitted groups, as averages over the posterior of their random slopes.

The probability at the posterior's mode is too extreme in a group of few strata. The nodes and the
weights are those of each group's marginal likelihood, refined until the probabilities agree.
"""

import numpy as np

from jclogit.estimation.spreads import Slopes
from jclogit.inference.held_out import GroupedStrata, Posterior, open_posterior
from jclogit.inference.new_groups import BLOCK_SIZE, Expectation, evaluate_copies
from jclogit.likelihood.marginal import Marginal

_TOLERANCE = 3e-4  # of the change in a probability between two rules
_PREVIOUS_TOLERANCE = 2e-3  # of the change before that, since two coarse rules can agree by chance


def average_fitted_groups(
    compute: Expectation,
    slopes: Slopes,
    target: GroupedStrata,
    fitted: GroupedStrata,
    out: np.ndarray,
) -> None:
    """Replace `out`, which is `compute` at the modes, by its average in `target`'s fitted groups.

    A stratum's entries stay as they are if they are NaN, or no `fitted` stratum informs its group.
    """
    strata = target.strata
    is_active = (target.group >= 0) & ~np.isnan(out[strata.rows(strata.start)])
    fitted = fitted.select(np.isin(fitted.group, target.group[is_active]))
    if not fitted.strata.used.any() or not slopes.L.any():
        return
    target = target._replace(Z=target.Z[:, slopes.known])
    # With counts and tables, an expectation is a probability times a count.
    scale = np.maximum(np.maximum.reduceat(strata.arrange(out), strata.start), 1)
    previous_change = np.full(len(strata), np.inf)
    with open_posterior(slopes, [fitted]) as posterior:
        is_active &= np.isin(target.group, posterior.labels)
        for family in posterior.list_rule_families():
            for marginal in family:
                rows = strata.rows_of(is_active)
                values = _average(compute, target, is_active, posterior, marginal)
                sizes = strata.size[is_active]
                change = np.maximum.reduceat(abs(values - out[rows]), np.cumsum(sizes) - sizes)
                change /= scale[is_active]
                out[rows] = values
                is_unsettled = (change > _TOLERANCE) | (
                    previous_change[is_active] > _PREVIOUS_TOLERANCE
                )
                previous_change[is_active] = change
                is_active[np.flatnonzero(is_active)] = is_unsettled
                if not is_active.any():
                    return


def _average(
    compute: Expectation,
    target: GroupedStrata,
    chosen: np.ndarray,
    posterior: Posterior,
    marginal: Marginal,
) -> np.ndarray:
    """Return the average of `compute` by one rule, on the rows of the `chosen` strata."""
    strata = target.strata
    indices = np.flatnonzero(chosen)
    rows = strata.rows_of(chosen)
    group = np.searchsorted(posterior.labels, np.repeat(target.group[chosen], strata.size[chosen]))
    loadings = target.Z[rows] @ posterior.L
    step = max(BLOCK_SIZE // len(rows), 1)
    log_total = np.full(len(posterior.labels), -np.inf)
    average = np.zeros(len(rows))
    for block in marginal.list_terms(np.empty(0), posterior.L, posterior.modes):
        before = log_total
        log_total = np.logaddexp(before, np.logaddexp.reduce(block.terms, axis=1))
        average *= np.exp(before - log_total)[group]
        weights = np.exp(block.terms - log_total[:, None])
        centre = target.predictor.finite[rows] + np.vecdot(loadings, block.centre[group])
        along = np.einsum("ri,rij->jr", loadings, block.axes[group])
        for first in range(0, len(block.nodes), step):
            span = slice(first, first + step)
            finite = centre + block.nodes[span] @ along
            values = evaluate_copies(
                compute,
                target.predictor,
                strata,
                indices=np.tile(indices, len(finite)),
                rows=np.tile(rows, len(finite)),
                finite=finite.ravel(),
            )
            average += np.vecdot(weights[group, span], values.reshape(finite.shape).T)
    return average
