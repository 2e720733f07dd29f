"""Which random slopes can be estimated, and where to start looking for their spreads."""

from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np

from jclogit.aliases import Name
from jclogit.data.limits import check_units
from jclogit.data.matrix import noise_level
from jclogit.data.slopes import Random
from jclogit.estimation.aliasing import exact_tiles, identify
from jclogit.likelihood.bracketed import list_bracketed
from jclogit.likelihood.conditional import Likelihood
from jclogit.likelihood.grouped import Grouped
from jclogit.likelihood.marginal import Marginal, Sums, expected_information, precisions, start_from
from jclogit.likelihood.objective import Ridge
from jclogit.likelihood.quadrature import Rule
from jclogit.solvers.inverse import rough_solver
from jclogit.solvers.newton import Solution, Stopping
from jclogit.solvers.summit import approach
from jclogit.tiles.sending import sent

_ROUGH = 1e-3  # a squared step in standard errors, at which maxima can be compared
_LOPSIDED = 10  # the most that a group tells of a slope, over what a typical group does


class Start(NamedTuple):
    theta: np.ndarray  # the coefficients, followed by the entries of L
    guide: np.ndarray  # a rough information there


def identified(
    likelihood: Likelihood, random: Random, beta: np.ndarray
) -> tuple[np.ndarray, Grouped, Sums]:
    """The slopes that vary within strata, in a way that earlier ones of their block do not."""
    tiles, layout = likelihood.tiles, random.layout

    def grouped(known: np.ndarray) -> tuple[np.ndarray, Grouped, Sums]:
        Z = sent(random.matrix(np.flatnonzero(known)), tiles.computation.hardware)
        q, count = len(Z.names), len(layout.labels)
        groups = Grouped(likelihood, tiles.beside(Z, q), random.group, count)
        check_units(groups.Z.extent[0], Z.names, 30)
        return known, groups, groups.sums(beta, np.zeros((count, q)))

    known, groups, sums = grouped(np.ones(len(layout.names), bool))
    reach, magnitude = groups.Z.extent
    clear = (reach > 1e4 * noise_level(random.eps) * magnitude).all()
    if clear and rough_solver(sums.information.sum(0), 1e6):
        return known, groups, sums
    for block in set(layout.blocks):
        Z = random.matrix(own := np.flatnonzero(np.equal(layout.blocks, block)))
        kept = identify(exact_tiles(Z, tiles.strata, tiles.computation), Z).kept
        known[np.delete(own, kept)] = False
    if not known.any():
        raise ValueError(
            "No random slope is left to estimate: like a random intercept, one on a covariate that "
            "is constant within strata cancels, as does one that separates the cases. Remove them."
        )
    return grouped(known)


def arrangement(random: Random, known: np.ndarray, H: np.ndarray) -> np.ndarray:
    """The `pattern` of L. Each of its entries must show in some group's spread."""
    blocks = np.array(random.layout.blocks)[known]
    entries = np.tril(blocks[:, None] == blocks)
    pattern = np.where(entries, np.cumsum(entries).reshape(entries.shape) - 1, -1)
    left = expected_information(H, np.diag(_typical(H.diagonal(0, 1, 2)) ** -0.5), pattern)
    own, names = left.diagonal().copy(), list(compress(random.layout.names, known))
    for i, j in sorted(zip(*np.nonzero(entries)), key=lambda pair: pair[0] != pair[1]):
        if not (pivot := left[pattern[i, j]])[pattern[i, j]] > 1e-11 * own[pattern[i, j]]:
            raise ValueError(_unidentified(names[j], names[i]))
        left = left - np.outer(pivot, pivot / pivot[pattern[i, j]])
    return pattern


def _unidentified(first: Name, second: Name) -> str:
    if first == second:
        return (
            f"The spread of {first} cannot be told from those of the other slopes, as it is nearly "
            "a multiple of one. Remove it, or centre the covariate of a power."
        )
    return (
        f"The correlation of {first} and {second} cannot be estimated, as no group tells their "
        "slopes apart. Make them independent, with || for | or with correlated=False."
    )


def begin(
    groups: Grouped,
    sums: Sums,
    pattern: np.ndarray,
    plain: Solution,
    ridge: np.ndarray,
    stopping: Stopping,
    typical_information: np.ndarray,
    normals: np.ndarray | None,
) -> tuple[Marginal, Start]:
    """Return the coarsest integral, and the start that leads to its highest maximum.

    That is Laplace's approximation; or the bracketed rule, given the `normals` of outlying rows.
    """
    reach = np.append(groups.likelihood.reach, groups.Z.extent[0, np.nonzero(pattern >= 0)[0]])

    def build_marginal(start: Start) -> Marginal:
        axes = np.linalg.inv(np.linalg.cholesky(start.guide)).T
        rule = Rule.of(1, len(pattern), groups.count)
        laplace = Marginal(groups, pattern, rule, reach, axes, start_from(sums))
        return laplace if normals is None else list_bracketed(laplace, normals)[0]

    best, *others = each = list(_starts(groups, sums, pattern, plain, typical_information))
    if others:
        climbs = [
            approach(Ridge(build_marginal(x), ridge), x.theta, x.guide, stopping, _ROUGH)
            for x in each
        ]
        k = np.argmax([climb.last.value for climb in climbs])
        best = each[k]._replace(theta=climbs[k].theta)
    return build_marginal(best), best


def _starts(
    groups: Grouped,
    sums: Sums,
    pattern: np.ndarray,
    plain: Solution,
    typical_information: np.ndarray,
) -> Iterator[Start]:
    """Independent slopes whose spreads match the scores'.

    A group with an outlier can hold a coefficient and its spread in a maximum near zero. So where
    one group tells far more than the others, or than the `typical_information` `[G, q]` that groups
    would have without outliers, spreads on that smaller scale are tried too.
    """
    H, beta, zeros = sums.information, plain.theta, np.zeros_like(sums.score)
    own, total = H.diagonal(0, 1, 2), H.sum(0)
    typical = np.minimum(_typical(own), _typical(typical_information))
    excess, squares = np.sum(sums.score**2 - own, axis=0), np.sum(own**2, axis=0)
    matched = np.sqrt(np.maximum(excess, own.sum(0) / 3) / squares)
    wide = np.where(own.max(0) > _LOPSIDED * typical, 2 / np.sqrt(typical), 0)
    # The coefficients that can stand in for a slope lose what its spread takes from the groups.
    cross = np.array([groups.cross(beta, zeros, zeros + step) for step in np.eye(len(total))])
    part = (scale := np.sqrt(total.diagonal())) * scale[:, None]
    along = np.linalg.pinv(total / part, 1e-10, hermitian=True) / part @ cross
    p, information = len(beta), plain.point.information
    for spreads in [matched] + [np.maximum(matched, wide)] * bool((wide > matched).any()):
        L = np.diag(spreads)
        left = information - along.T @ (total - precisions(H, L).sum(0)) @ along
        guide = np.zeros((p + pattern.max() + 1,) * 2)
        guide[:p, :p] = left + 1e-8 * information
        guide[p:, p:] = expected_information(H, L, pattern)
        guide[p:, p:] += np.diag(1e-3 * guide.diagonal()[p:])
        yield Start(np.append(beta, L[pattern >= 0]), guide)


def _typical(information: np.ndarray) -> np.ndarray:
    """The median information on each slope, among the groups that have any."""
    return np.array([np.median(x[x >= 1e-30 * x.max()]) for x in information.T])
