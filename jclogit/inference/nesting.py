"""Compare two fits, after checking that one is a special case of the other."""

import numpy as np

from jclogit.data.arrays import dense
from jclogit.data.limits import check_memory
from jclogit.data.strata import Strata
from jclogit.estimation.aliasing import exact_tiles, identify
from jclogit.estimation.estimates import Estimates
from jclogit.estimation.fitted import FittedData
from jclogit.estimation.satterthwaite import Satterthwaite
from jclogit.estimation.spreads import Slopes

Fit = tuple[Estimates, FittedData]


def nested_deviance(*fits: Fit) -> tuple[float, int, int]:
    """Twice the difference of the log-likelihoods; and the parameters that one fit adds, first the
    free ones and then the spreads.

    If both fits have random slopes, the statistic has Bartlett's correction for few groups.
    """
    (fewer, small), (more, large) = sorted(fits, key=lambda fit: fit[0].parameters)
    if small.strata.counts != large.strata.counts:
        raise ValueError("One fit has counts=True and the other not, so their likelihoods differ.")
    if small.firth or large.firth:
        raise ValueError(
            "Two Firth fits have different penalties, so their likelihoods cannot be compared. "
            "Use term_tests(), which keeps the larger model's penalty."
        )
    rows = [_rows_used(data.strata) for _, data in fits]
    if not all(map(np.array_equal, *rows)):
        raise ValueError(
            f"The fits use different rows, outcomes, strata or weights ({len(rows[0][0]):,} and "
            f"{len(rows[1][0]):,} rows). Fit both to the same complete rows, in the same order."
        )
    df = int(more.parameters - fewer.parameters)
    matches = _match_slopes(fewer, small, more, large) if df and _is_nested(small, large) else None
    if matches is None:
        raise ValueError(
            "The models are not nested: one must have fewer columns, all within the other's span. "
            "Compare them by aic instead."
        )
    before, after = (int(x.slopes.known.sum()) if x.slopes else 0 for x in (fewer, more))
    deviance = 2 * (large.solution.point.value - small.solution.point.value)
    if fewer.slopes and more.slopes:
        excess = _compute_coefficient_excess(small, more, large)
        excess += _compute_correlation_excess(fewer.slopes, more.slopes, matches)
        deviance /= 1 + excess / df
    return deviance, df - (after - before), after - before


def _compute_coefficient_excess(small: FittedData, more: Estimates, large: FittedData) -> float:
    """Return the mean of the statistic for the added coefficients, less their number."""
    added = len(large.full.free) - len(small.full.free)
    if not added or not isinstance(more.reference, Satterthwaite):
        return 0.0
    # The dependencies between the two fits' columns write the small model in the large one's.
    used = [data.strata.spread(data.strata.used) for data in (small, large)]
    check_memory(8 * len(small.eps) * len(used[1]), "This test")
    columns = np.zeros((len(small.eps), len(used[1])))
    small_X = small.with_columns(np.empty((0, len(used[0]))))
    columns[:, used[1]] = dense(small_X.rows(np.flatnonzero(used[0]))).T
    X = large.with_columns(columns)
    null = identify(exact_tiles(X, large.strata, large.full.tiles.computation), X).null
    error = np.sqrt(more.covariance.diagonal())
    estimated = error > 0
    spanned = null[: len(error)][estimated] / error[estimated, None]
    spanned = spanned[:, spanned.any(0)]
    left, values, _ = np.linalg.svd(spanned / np.linalg.norm(spanned, axis=0))
    complement = left[:, np.count_nonzero(values > 1e-7) :]
    hypotheses = np.zeros((complement.shape[1], len(error)))
    hypotheses[:, estimated] = complement.T / error[estimated]
    return more.reference.compute_ratio_excess(hypotheses) if len(hypotheses) else 0.0


def _compute_correlation_excess(fewer: Slopes, more: Slopes, matches: np.ndarray) -> float:
    """Return the same for the correlations that `more` adds between the slopes of `fewer`.

    That is Bartlett's factor for a test of independence, with the residual df for G - 1.
    """
    shared = np.unique(matches[fewer.known])
    count = np.isin(more.pairs, shared).all(0).sum() - len(fewer.pairs[0])
    df = more.variances.residual_df[shared].min()
    groups = df * more.variances.error_ratio[shared].max() ** 2
    return float(count * (groups / max(df - (len(shared) + 1) / 2, df / 10) - 1))


def _match_slopes(
    fewer: Estimates, small: FittedData, more: Estimates, large: FittedData
) -> np.ndarray | None:
    """Return the index of each of the small model's random slopes among the large one's.

    Return None if the large model lacks one of them, or one of their correlations.
    """
    if not (fewer.slopes and small.random and more.slopes and large.random):
        return None if fewer.slopes else np.empty(0, int)
    if fewer.slopes.integral.asked != more.slopes.integral.asked:
        raise ValueError("The fits' integrals differ. Give both the same points=, or neither.")
    (Z, group), (other_Z, other_group) = (
        [x[data.strata.spread(data.strata.used)] for x in random.by_row(data.strata)]
        for data, random in ((small, small.random), (large, large.random))
    )
    pairs = len(np.unique(group * (other_group.max() + 1) + other_group))
    same = np.array([np.isclose(z, other_Z.T, rtol=1e-12, atol=0).all(1) for z in Z.T])
    same &= more.slopes.known
    block = np.array(more.slopes.layout.blocks)[same.argmax(1)]
    is_nested = (
        pairs == len(np.unique(group)) == len(np.unique(other_group))
        and bool(same[fewer.slopes.known].any(1).all())
        and np.array_equal(*(block[x] for x in fewer.slopes.pairs))
    )
    return same.argmax(1) if is_nested else None


def _rows_used(strata: Strata) -> list[np.ndarray]:
    """For the rows used: which share a stratum, their outcomes and their weights."""
    first = strata.spread(np.where(strata.used, strata.rows(strata.start), -1), -1)
    used = first >= 0
    return [
        np.cumsum(used)[first[used]],
        strata.y[used],
        strata.controls()[used],
        strata.spread(strata.weight())[used],
    ]


def _is_nested(small: FittedData, large: FittedData) -> bool:
    # If an arbitrary predictor of the small model is one of the large, they all are.
    reach = small.full.reach
    beta = small.full.to_user(np.random.default_rng(0).uniform(1, 2, len(reach)) / reach)
    eta = np.zeros(len(small.strata.y))
    for rows, block in small.blocks():
        eta[rows] = beta @ block
    used = [data.strata.spread(data.strata.used) for data in (small, large)]
    more = np.zeros((2, len(used[1])))
    more[0, used[1]] = eta[used[0]]
    for data, rows, sign in zip((small, large), used, (1, -1)):
        if data.strata.offset is not None:
            more[1, used[1]] += sign * data.strata.offset[rows]
    X = large.with_columns(more)
    space = identify(exact_tiles(X, large.strata, large.full.tiles.computation), X)
    return bool((space.kept < len(large.eps)).all())
