"""What a fit found of its random slopes, as plain arrays."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jclogit.aliases import Labels, Name
from jclogit.checks import significance
from jclogit.data.arrays import Either
from jclogit.data.slopes import Layout, read_groups
from jclogit.estimation.covariance import invert
from jclogit.estimation.reference import Reference, critical_values
from jclogit.estimation.satterthwaite import (
    CovarianceError,
    Satterthwaite,
    build_reference,
    fit_restricted,
)
from jclogit.estimation.smoothing import Smoothed
from jclogit.likelihood.conditional import Likelihood
from jclogit.likelihood.marginal import Marginal, precisions


class Integral(NamedTuple):
    """How the slopes were integrated out."""

    asked: int | None
    points: int
    name: str
    moved: float | None  # by the last refinement, in standard errors
    truncated: tuple[Name, ...]  # the slopes whose outliers no rule could resolve


class FittedGroups(NamedTuple):
    """All that has an entry for each group, except the labels."""

    informative: np.ndarray  # [G] bool: whether it has an informative stratum
    effects: np.ndarray  # [G, q]: its likeliest departure from the coefficients
    covariance: np.ndarray  # [G, q, q]: the mean squared error of that, for known coefficients
    errors: np.ndarray  # [G, q, sources]
    drift: np.ndarray  # [G, q, p]: the derivatives of the effects in the coefficients


class Variances(NamedTuple):
    """What intervals need of the variance of each slope. Each array is `[q]`."""

    bias: np.ndarray  # what must be added to make it unbiased
    residual_df: np.ndarray
    error_at_zero: np.ndarray  # its standard error by maximum likelihood, if it is zero
    error_ratio: np.ndarray  # its standard error by REML, over that by maximum likelihood


@dataclass(frozen=True)
class Slopes:
    """Each `errors` has a last axis of independent sources of error, which they all share."""

    layout: Layout
    known: np.ndarray  # [q] bool: the slopes that are not aliased. The others count as zero
    L: np.ndarray  # [q, q]: their covariance is L L'
    L_errors: np.ndarray  # [q, q, sources]
    coefficient_errors: np.ndarray  # [p, sources]
    variances: Variances
    reference: Reference  # of the coefficients
    integral: Integral
    gain: float  # twice the rise of the log-likelihood from the fit without them; NaN with smooths
    group_count: int
    groups: FittedGroups | None  # None after `without_groups`
    all_new: bool = False  # whether every label is taken for a new group's

    def without_groups(self) -> "Slopes":
        """Return a copy that has no label, and no array whose size grows with the groups."""
        import pandas as pd

        names = self.layout.labels.names
        labels = pd.MultiIndex.from_arrays([[]] * len(names), names=names)
        return replace(self, layout=self.layout._replace(labels=labels), groups=None)

    def get_groups(self, job: str) -> FittedGroups:
        if self.groups is None:
            raise ValueError(f"{job} needs the data, and this result was kept without them.")
        return self.groups

    def find_groups(self, labels: Labels, row_count: int) -> np.ndarray:
        """Return the index of each row's group. New groups have distinct negative ones."""
        keys = np.unique(read_groups(labels, row_count).keys, return_inverse=True)[1]
        if self.all_new:
            return -1 - keys
        if self.groups is None:
            raise ValueError(
                "This result was kept without its data, so it cannot tell a fitted group's label "
                "from a new one. Pass new_groups=True to treat every group as new, or use the "
                "result that has the data."
            )
        index = self.layout.find(labels, row_count)
        return np.where((index >= 0) & self.groups.informative[index], index, -1 - keys)

    def mark_new(self, index: np.ndarray) -> np.ndarray:
        """Return fitted rows' group indices, made negative if nothing is known of the group."""
        known = self.get_groups("Prediction").informative[index] & (not self.all_new)
        return np.where(known, index, -1 - index)

    @property
    def sd(self) -> np.ndarray:
        return np.where(self.known, np.linalg.norm(self.L, axis=1), np.nan)

    @property
    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The slopes whose correlations were estimated."""
        block = np.where(self.known, self.layout.blocks, np.nan)
        first, second = np.nonzero(np.triu(block[:, None] == block, 1))
        return first, second

    @property
    def parameters(self) -> int:
        return int(self.known.sum()) + len(self.pairs[0])

    def correlations(self) -> np.ndarray:
        """NaN where one was estimated, and a spread is zero."""
        unit = self.L / np.where(self.sd > 0, self.sd, np.nan)[:, None]
        result, (i, j) = np.eye(len(unit)), self.pairs
        result[i, j] = result[j, i] = np.clip(np.vecdot(unit[i], unit[j]), -1, 1)
        return np.where(self.known & self.known[:, None], result, np.nan)

    def table(self, alpha: float) -> tuple[list[str], np.ndarray]:
        """The names of the spreads and correlations; and their estimates, errors and limits."""
        own = self.layout.names
        names = [f"sd({x})" for x in own] + [
            f"corr({own[i]}, {own[j]})" for i, j in zip(*self.pairs)
        ]
        return names, np.vstack([self._sd_table(alpha), self._correlation_table(alpha)])

    def _sd_table(self, alpha: float) -> np.ndarray:
        """The groups' own estimates have the variance `sd**2 + c`, whose estimate is chi-squared.

        With large groups that is the usual interval for a variance. With small ones it reaches 0.
        """
        from scipy.special import chdtri

        significance(alpha)
        variances = self.variances
        variance = self.sd**2
        with np.errstate(divide="ignore", invalid="ignore"):
            error = np.linalg.norm(self._sd_errors(), axis=1)
            variance_error = np.where(variance > 0, 2 * self.sd * error, variances.error_at_zero)
            variance_error *= variances.error_ratio
            total = np.maximum(variance_error * np.sqrt(variances.residual_df / 2), variance)
            df = 2 * (total / variance_error) ** 2
            factors = df / chdtri(df, [[alpha / 2], [1 - alpha / 2]])
            lower, upper = variance - total + (total + np.maximum(variances.bias, 0)) * factors
        lower = np.clip(lower, 0, variance)
        return np.column_stack([self.sd, error, np.sqrt(lower), np.sqrt(upper)])

    def _correlation_table(self, alpha: float) -> np.ndarray:
        """By Fisher's z. On the boundary, or with too few groups, the limits are -1 and 1."""
        (i, j), sd, z = self.pairs, self.sd[:, None], critical_values(np.array(np.inf), alpha)
        r, half = self.correlations()[i, j], np.einsum("ik,jks->ijs", self.L, self.L_errors)
        df = np.minimum(self.variances.residual_df[i], self.variances.residual_df[j])
        ratio = np.maximum(self.variances.error_ratio[i], self.variances.error_ratio[j])
        with np.errstate(divide="ignore", invalid="ignore"):
            relative = self._sd_errors() / sd
            each = (half[i, j] + half[j, i]) / (sd[i] * sd[j])
            error = np.linalg.norm(each - r[:, None] * (relative[i] + relative[j]), axis=1)
            error = np.where(abs(r) < 1 - 1e-12, error, np.nan)
            # In G equal groups the information gives z the variance 1 / G, and it has 1 / (G - 3).
            margin = z * error / (1 - r**2) * ratio * np.sqrt(df / (df - 2))
            limits = np.tanh(np.arctanh(r)[:, None] + np.outer(margin, [-1, 1]))
        return np.column_stack([r, error, np.where(np.isnan(limits), [-1, 1], limits)])

    def moves(self, Z: np.ndarray, group: np.ndarray) -> np.ndarray:
        """What the slopes add to rows' linear predictors. A new group's index is negative."""
        if self.groups is None:
            return np.vecdot(Z, np.zeros(len(self.L)))
        return np.vecdot(Z, self.groups.effects[np.maximum(group, 0)] * (group >= 0)[:, None])

    def error(self, X: Either, Z: np.ndarray, group: np.ndarray) -> np.ndarray:
        """That of rows' linear predictors. In a new group it takes in the whole spread."""
        fitted = Z * (group >= 0)[:, None]
        shared = X @ self.coefficient_errors
        variance = np.sum(((Z - fitted) @ self.L) ** 2, axis=1)
        if self.groups is not None:
            index = np.maximum(group, 0)
            for j, z in enumerate(fitted.T):
                shared = shared + z[:, None] * self.groups.errors[index, j]
            variance += np.einsum("ri,rij,rj->r", fitted, self.groups.covariance[index], fitted)
        return np.sqrt(np.vecdot(shared, shared) + variance)

    def compute_df(
        self, X: Either, Z: np.ndarray, group: np.ndarray, error: np.ndarray
    ) -> np.ndarray:
        """Return the degrees of freedom of rows' linear predictors, which have this `error`.

        A fitted group's own error already allows for the estimation of the spreads. What it shares
        with the coefficients does not, and nor does a new group's.
        """
        if not isinstance(self.reference, Satterthwaite):
            return np.full(len(group), np.inf)
        fitted = Z * (group >= 0)[:, None]
        if self.groups is not None:
            for j, z in enumerate(fitted.T):
                X = X + z[:, None] * self.groups.drift[np.maximum(group, 0), j]
        return self.reference.compute_prediction_df(X, Z - fitted, error**2)

    def _sd_errors(self) -> np.ndarray:
        return np.einsum("ik,iks->is", self.L, self.L_errors) / self.sd[:, None]


def build_slopes(
    likelihood: Likelihood,
    layout: Layout,
    known: np.ndarray,
    marginal: Marginal,
    found: Smoothed,
    integral: Integral,
    gain: float,
) -> Slopes:
    """Describe the maximum `found` of `marginal`, whose slopes are the `known` ones."""
    theta = found.solution.theta
    beta, L = marginal.split(theta)
    p = len(beta)
    modes = marginal.find_modes(theta)
    precision = precisions(modes.sums.information, L)
    root = np.linalg.cholesky(invert(found.solution.point.information) + found.doubt)
    coefficient_errors = likelihood.to_user(root[:p])
    expand = np.eye(len(known))[:, known]
    covariance = marginal.compute_covariance(theta)
    error_at_zero = np.sqrt(2 / np.sum(precision.diagonal(0, 1, 2) ** 2, axis=0))

    drift, score_drift = marginal.memory.drift, marginal.memory.score_drift
    if drift is None or score_drift is None or not np.isfinite(score_drift).all():
        # The fit did not converge, and has no derivatives to correct anything with.
        drift = np.full((*modes.b.shape, len(theta)), np.nan)
        variances = Variances(*np.full((4, len(known)), np.nan))
        reference = Reference()
    else:
        loading = -score_drift[..., :p].mT
        fixed_covariance = invert(found.solution.point.information[:p, :p])
        restricted = fit_restricted(precision, loading, fixed_covariance, marginal.pattern >= 0)
        variances = Variances(
            bias=expand @ restricted.error.bias.diagonal(),
            residual_df=expand @ restricted.residual_df,
            error_at_zero=expand @ error_at_zero,
            error_ratio=expand @ np.sqrt(restricted.variance_ratio),
        )
        reference = build_reference(
            restricted,
            between=np.sum((precision @ L) ** 2, axis=(0, 2)) / precision.sum(0).diagonal(),
            influence=likelihood.to_user(fixed_covariance) @ loading,
            covariance=coefficient_errors @ coefficient_errors.T,
        )
        reference = replace(reference, slope_error=reference.slope_error.transform(expand))
        covariance = covariance + _compute_excess_error(restricted.error, precision, L)

    return Slopes(
        layout=layout,
        known=known,
        L=expand @ L @ expand.T,
        L_errors=np.stack([expand @ marginal.split(x)[1] @ expand.T for x in root.T], axis=-1),
        coefficient_errors=coefficient_errors,
        variances=variances,
        reference=reference,
        integral=integral,
        gain=gain,
        group_count=len(modes.b),
        groups=FittedGroups(
            informative=np.trace(modes.sums.information, axis1=1, axis2=2) > 0,
            effects=modes.b @ expand.T,
            covariance=expand @ covariance @ expand.T,
            errors=expand @ drift @ root,
            drift=expand @ drift[..., :p] @ likelihood.from_user(np.eye(len(coefficient_errors))),
        ),
    )


def _compute_excess_error(
    error: CovarianceError, precision: np.ndarray, L: np.ndarray
) -> np.ndarray:
    """Return what the `error` of `L L'` adds to the mean squared error of each group's effects.

    To first order these are the terms of Prasad and Rao. They enter as a larger `L L'`, so that a
    group's error stays within that of its own estimate.
    """
    values, vectors = np.linalg.eigh(error.bias)
    increase = (vectors * np.maximum(values, 0)) @ vectors.T
    for source in error.noise:
        increase = increase + 2 * source @ precision @ source
    identity = np.eye(len(L))
    shrinkage = identity - L @ L.T @ precision
    return shrinkage @ np.linalg.solve(identity + increase @ precision, increase) @ shrinkage.mT
