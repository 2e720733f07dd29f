"""The likelihood of held-out strata, with each group's random slopes integrated out.

For a new group it is the mean, over the fitted distribution of the slopes, of the product over its
strata. For a fitted group it is that of its held-out and fitted strata together, divided by that of
the fitted ones. A stratum that was itself fitted counts once, as a held-out one. The integrals take
the fit's adaptive quadrature.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from jclogit.data.matrix import Matrix
from jclogit.data.strata import Strata
from jclogit.estimation.outliers import SHARP, Differences
from jclogit.estimation.spreads import Slopes
from jclogit.inference.expectations import LinearPredictor, find_decided
from jclogit.likelihood.bracketed import MAX_BRACKETED_SLOPES, list_bracketed
from jclogit.likelihood.conditional import Likelihood
from jclogit.likelihood.grouped import Grouped
from jclogit.likelihood.marginal import Groups, Marginal, Modes, Sums, start_from
from jclogit.likelihood.quadrature import Rule, list_refinements
from jclogit.settings import own_settings
from jclogit.tiles.tiles import Tiles

_TOLERANCE = 1e-3  # of a group's log-likelihood, at which refinement stops
_MAX_ERROR = 0.02  # the same, beyond which the finest rule is refused. The fit has this limit too
_ROUNDING = 1e-9  # relative, between two computations of a stratum's linear predictors
_NOT_CONVERGED = (
    "The integral over the held-out groups' random slopes did not converge. In their covariates, "
    "set missing-value codes to NaN, and clip any other outliers or take logs."
)


class GroupedStrata(NamedTuple):
    """Strata with all that their likelihood needs but the groups' effects."""

    predictor: LinearPredictor  # at the mean slopes
    strata: Strata
    Z: np.ndarray  # [rows, q]
    group: np.ndarray  # [strata]

    def select(self, chosen: np.ndarray) -> "GroupedStrata":
        """Return a copy that uses the `chosen` strata, less the rows that separation decides."""
        strata = replace(self.strata, used=self.strata.used & chosen, offset=self.predictor.finite)
        return self._replace(strata=strata.without(find_decided(self.predictor, self.strata) != 0))


@dataclass(frozen=True)
class _Joined(Groups):
    """The sum of several log-likelihoods of the same groups."""

    parts: list[Grouped]
    count: int

    def sums(self, beta: np.ndarray, b: np.ndarray) -> Sums:
        return Sums(*(np.sum(x, axis=0) for x in zip(*(part.sums(beta, b) for part in self.parts))))

    def values(
        self, beta: np.ndarray, b: np.ndarray, axes: np.ndarray, nodes: np.ndarray
    ) -> np.ndarray:
        return np.sum([part.values(beta, b, axes, nodes) for part in self.parts], axis=0)


class Posterior(NamedTuple):
    """The distribution of some groups' standardized effects u, given their strata."""

    labels: np.ndarray  # [G]: the groups' sorted indices
    laplace: Marginal  # has no coefficients
    L: np.ndarray  # of the slopes that are not aliased
    modes: Modes
    differences: Differences

    def list_rule_families(self) -> Iterator[Iterable[Marginal]]:
        """Yield each sequence of ever finer rules that applies, the cheaper first."""
        q = len(self.L)
        covariance = self.laplace.compute_covariance(self.L.ravel())
        can_bracket = q <= MAX_BRACKETED_SLOPES
        if not (can_bracket and self.differences.find_sharpest(covariance, SHARP)):
            rules = (Rule.of(points, q, len(self.labels)) for points in list_refinements(q, 1))
            yield (replace(self.laplace, rule=rule) for rule in rules)
        if can_bracket:
            sharpest = self.differences.find_sharpest(covariance, 0)
            assert sharpest is not None
            yield list_bracketed(self.laplace, sharpest.normals)


def integrate_held_out(
    slopes: Slopes, held_out: GroupedStrata, fitted: GroupedStrata | None
) -> float:
    """Return the log-likelihood of `held_out`, given any other `fitted` strata of its groups."""
    if fitted is not None:
        fitted = _remove_overlap(fitted, held_out)
    held_out = held_out.select(held_out.strata.used)
    if not held_out.strata.used.any():
        return 0.0
    if fitted is not None:
        fitted = fitted.select(np.isin(fitted.group, held_out.group[held_out.strata.used]))
    if fitted is None or not fitted.strata.used.any():
        return _integrate_strata(slopes, [held_out])
    return _integrate_strata(slopes, [held_out, fitted]) - _integrate_strata(slopes, [fitted])


def _remove_overlap(fitted: GroupedStrata, held_out: GroupedStrata) -> GroupedStrata:
    """Return `fitted` less one copy of each stratum that is in `held_out` too.

    Such a stratum has the same label, group and rows. If any has the first two but other rows, the
    labels are reused, as in a second wave of a panel, and equal rows are then a coincidence.
    """
    import pandas as pd

    strata = fitted.strata
    if len(strata.labels) != len(held_out.strata.labels):
        return fitted
    fitted_keys, keys = (
        pd.MultiIndex.from_arrays([x.group, *x.strata.labels]) for x in (fitted, held_out)
    )
    index = fitted_keys.get_indexer(keys)
    is_shared = (index >= 0) & held_out.strata.used
    index = index[is_shared]
    if not index.size:
        return fitted
    sums, magnitudes = _sum_rows(held_out)
    difference = abs(_sum_rows(fitted)[0][index] - sums[is_shared])
    if (difference > _ROUNDING * magnitudes[is_shared]).any():
        return fitted
    weights = strata.weight()
    weights[index] = np.maximum(weights[index] - 1, 0)
    return fitted._replace(strata=replace(strata, used=weights > 0, freq_weights=weights))


def _sum_rows(sample: GroupedStrata) -> tuple[np.ndarray, np.ndarray]:
    """Return sums over each stratum's cases and controls, and the same sums of absolute values."""
    strata = sample.strata
    columns = np.column_stack([np.ones(len(sample.Z)), sample.predictor.finite, sample.Z])
    values = np.hstack([strata.y[:, None] * columns, strata.controls()[:, None] * columns])
    values = strata.arrange(values)
    return np.add.reduceat(values, strata.start), np.add.reduceat(abs(values), strata.start)


@contextmanager
def open_posterior(slopes: Slopes, samples: list[GroupedStrata]) -> Iterator[Posterior]:
    """Yield the posterior given `samples`, the first of which has every group, on their device."""
    L = slopes.L[np.ix_(slopes.known, slopes.known)]
    q = len(L)
    names = tuple(compress(slopes.layout.names, slopes.known))
    labels = np.unique(samples[0].group[samples[0].strata.used])
    computation = samples[0].predictor.computation.for_prediction()
    parts, differences = [], []
    with own_settings(computation.hardware.devices[0]):
        for sample in samples:
            Z = sample.Z[:, slopes.known]
            group = np.searchsorted(labels, sample.group) * sample.strata.used
            tiles = Tiles.pack(Matrix.empty(len(Z)), sample.strata, computation)
            covariates = Matrix((Z,), names, np.full(q, np.finfo(float).eps))
            likelihood = Likelihood(tiles, np.empty(0, int), np.empty((0, 0)))
            parts.append(Grouped(likelihood, tiles.beside(covariates, q), group, len(labels)))
            differences.append(Differences.from_strata(Z, sample.strata, group, len(labels)))
        groups = _Joined(parts, len(labels))
        empty = np.empty(0)
        memory = start_from(groups.sums(empty, np.zeros((groups.count, q))))
        pattern = np.arange(q * q).reshape(q, q)
        laplace = Marginal(groups, pattern, Rule.of(1, q, groups.count), empty, empty, memory)
        modes = laplace.modes(empty, L)
        if modes is None:
            raise ValueError(_NOT_CONVERGED)
        yield Posterior(labels, laplace, L, modes, Differences.concatenate(differences))


def _integrate_strata(slopes: Slopes, samples: list[GroupedStrata]) -> float:
    """Return the marginal log-likelihood of `samples`, the first of which has every group."""
    with open_posterior(slopes, samples) as posterior:
        L = posterior.L
        if extreme := posterior.differences.find_extreme():
            unresolved = extreme.find_unresolved()
            if posterior.differences.find_truncated(posterior.laplace, L.ravel(), unresolved).any():
                raise ValueError(_NOT_CONVERGED)
        for marginals in posterior.list_rule_families():
            value, error = _refine(marginals, L, posterior.modes)
            if error < _TOLERANCE:
                break
    if not error < _MAX_ERROR:
        raise ValueError(_NOT_CONVERGED)
    return value


def _refine(marginals: Iterable[Marginal], L: np.ndarray, modes: Modes) -> tuple[float, float]:
    """Return the total by the first rule that agrees with the one before, and their difference."""
    values = np.full(len(modes.u), np.inf)
    error = np.inf
    for marginal in marginals:
        before = values
        values = marginal.integrate_groups(np.empty(0), L, modes)
        change = values - before
        error = max(abs(change.sum()), np.linalg.norm(change)) / np.sqrt(len(change))
        if error < _TOLERANCE:
            break
    return float(values.sum()), float(error)
