"""Each independent unit's score, and the share of the information of those that matter.

Everything is in whitened coordinates, where the information is the identity. A unit's share `H` is
then a matrix with eigenvalues from 0 to 1. `K` is the variance of its score under the model, which
differs from `H` only under sampling weights.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from threading import Lock
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jclogit.data.arrays import Either, csr, gram
from jclogit.data.limits import check_memory
from jclogit.data.matrix import Matrix
from jclogit.estimation.fitted import FittedData
from jclogit.kernels.algebra import dot
from jclogit.likelihood import products, tile_functions
from jclogit.likelihood.tile_functions import cumulants
from jclogit.tiles.tile import Tile
from jclogit.tiles.tiles import Tiles


class Heavy(NamedTuple):
    """The units whose leverage is not negligible, each in the eigenvectors of its own `H`."""

    unit: np.ndarray  # [G]: their numbers
    copies: np.ndarray  # [G]: how many times each occurs
    score: np.ndarray  # [G, p]
    axes: np.ndarray  # [G, r, p], padded with zeros
    shares: np.ndarray  # [G, r]
    variance: np.ndarray  # [G, r, r]: K


class Units(NamedTuple):
    heavy: Heavy
    light_meat: np.ndarray  # [p, p]: the other units' summed squared scores
    light_share: float  # the most that any of those has of any direction's variance
    variance: np.ndarray  # [p, p]: the sum of every unit's K


@dataclass(frozen=True)
class _Pairs:
    """A sum of products `left @ right.T`, kept as its factors."""

    left: Array
    right: Array

    def __add__(self, other: "_Pairs") -> "_Pairs":
        return _Pairs(
            *(jnp.hstack(x) for x in ((self.left, other.left), (self.right, other.right)))
        )

    def __sub__(self, other: "_Pairs") -> "_Pairs":
        return self + _Pairs(-other.left, other.right)


def leverages_and_scores(tile: Tile, beta: Array, whitening: Array, relative: Array) -> Array:
    """The traces of each stratum's H and K, then its score: `[2 + p, S]`. For dense tiles."""
    trace = tile_functions.leverages(tile, beta, whitening)
    score = dot(whitening, tile_functions.scores(tile, beta))
    return jnp.concatenate([jnp.stack([trace, trace * relative]), score])


def information_factors(tile: Tile, beta: Array, whitening: Array) -> tuple[Array, Array]:
    at = cumulants(tile, beta)
    pairs: _Pairs = at.information(products.times(tile, whitening), tile.weight, _Pairs)  # type: ignore[arg-type,assignment]
    return pairs.left, pairs.right


def weighted_information(tile: Tile, beta: Array, relative: Array) -> Array:
    return products.information(tile, cumulants(tile, beta), tile.weight * relative)


def of_strata(data: FittedData, whitening: np.ndarray) -> np.ndarray:
    """Each stratum's leverage."""
    tiles, metric = data.likelihood.tiles, data.likelihood.metric(whitening)
    return tiles.per_stratum(tile_functions.leverages, data.beta, metric, width=1)[:, 0]


def measure(data: FittedData, X: Matrix, whitening: np.ndarray, negligible: float) -> Units:
    """A unit is light if neither of its traces is above `negligible`."""
    likelihood, tiles, p = data.likelihood, data.likelihood.tiles, len(whitening)
    strata, weight = tiles.strata, tiles.strata.weight()
    relative = np.broadcast_to(1.0, len(strata))
    if (sampling := strata.sampling_weights) is not None:  # scaled so that K is near the identity
        top, bottom = tiles.total(np.array([weight @ sampling, weight.sum()]))
        relative = sampling * bottom / top
    copies = strata.copies()
    found: list[tuple[np.ndarray, np.ndarray]] = []
    largest = [0.0]

    def sort_out(traces: np.ndarray, scores: Either, units: np.ndarray) -> np.ndarray:
        """Set the heavy units aside, and give the meat of the rest. `scores` is `[units, p]`."""
        if copies is not None:
            traces, scores = traces / copies[units], scores * (1 / copies[units, None])
        is_heavy = (traces > negligible).any(0)
        largest.append(traces[1].max(where=~is_heavy, initial=0))
        if is_heavy.any():
            scores = csr(scores) if tiles.sparse else scores
            found.append((units[is_heavy], scores[is_heavy]))
            scores, units = scores[~is_heavy], units[~is_heavy]
        return gram(scores if copies is None else scores * np.sqrt(copies[units, None]))

    beside = [tiles.by_stratum(relative)]
    if tiles.sparse:  # whitening would fill the scores in, so it comes last
        by_unit, trace = strata.unit_sums(), of_strata(data, whitening)
        traces = (by_unit @ np.c_[trace, trace * relative]).T
        totals = by_unit @ likelihood.scores(data.solution.theta)[:, likelihood.free]
        meat = (
            whitening
            @ tiles.total(sort_out(traces, totals, np.arange(traces.shape[1])))
            @ whitening.T
        )
        found = [(units, own @ whitening.T) for units, own in found]
    else:
        meat = tiles.sum_by_unit(
            lambda totals, units: sort_out(totals[:2], totals[2 : 2 + p].T, units),
            *(leverages_and_scores, data.beta, likelihood.metric(whitening)),
            beside=beside,
            width=tiles.columns + 2,
        )
    variance = np.eye(p)
    if sampling is not None and tiles.total(len(found)):
        total = tiles.sum(weighted_information, data.beta, beside=beside)
        variance = whitening @ total[np.ix_(likelihood.free, likelihood.free)] @ whitening.T
    scores = dict(sorted(pair for units, own in found for pair in zip(units.tolist(), own)))
    factors = _factors(data, X, whitening, list(scores), relative)
    parts = _decomposed(factors, scores, copies, max(negligible / 10 * (p > 64), 1e-12))
    heavy = _stacked(tiles.joined(parts), p)
    return Units(heavy, meat, float(tiles.greatest(np.max(largest))), variance)


def _factors(
    data: FittedData, X: Matrix, whitening: np.ndarray, heavy: list[int], relative: np.ndarray
) -> dict[int, np.ndarray]:
    """Each unit's `[3, p, n]`, n <= p: its H and K are the first and second times the third."""
    tiles, p = data.likelihood.tiles, len(whitening)
    strata, found, lock = tiles.strata, dict[int, np.ndarray](), Lock()
    if not tiles.total(len(heavy)):
        return found
    unit = strata.units()[0]
    wanted = strata.used & np.isin(unit, heavy)
    if tiles.sparse or tiles.total(strata.size @ wanted) < tiles.rows / 8:
        some = replace(strata, used=wanted)
        tiles = Tiles.pack(
            X, some, tiles.computation, transform=tiles.transform, stored=False, sparse="never"
        )

    def short(h: np.ndarray, k: np.ndarray, right: np.ndarray) -> np.ndarray:
        if right.shape[1] <= p:
            return np.stack([h, k, right])
        return np.stack([product := h @ right.T, product if k is h else k @ right.T, np.eye(p)])

    def gather(part: tuple[np.ndarray, np.ndarray], members: np.ndarray) -> None:
        order = np.flatnonzero(wanted[members])
        order = order[np.argsort(unit[members[order]], kind="stable")]
        h, right = (x[:p].take(order, axis=2) for x in part)
        k = h if strata.sampling_weights is None else h * relative[members[order]]
        units, starts = np.unique(unit[members[order]], return_index=True)
        for own, start, end in zip(units.tolist(), starts, [*starts[1:], len(order)]):
            left = h[..., start:end].reshape(p, -1)
            weighted = left if k is h else k[..., start:end].reshape(p, -1)
            new = short(left, weighted, right[..., start:end].reshape(p, -1))
            with lock:
                found[own] = short(*np.dstack([found[own], new])) if own in found else new

    likelihood = replace(data.likelihood, tiles=tiles)
    beta, padded = likelihood.padded(data.solution.theta), likelihood.padded(whitening, rows=True)
    tiles.sum_then(gather, information_factors, beta, padded)
    return found


def _decomposed(
    factors: dict[int, np.ndarray],
    scores: dict[int, np.ndarray],
    copies: np.ndarray | None,
    least: float,
) -> list[Heavy]:
    """In batches of one shape. Directions with a share below `least` are left out."""
    by_shape, parts = defaultdict(list), []
    for unit in scores:
        by_shape[factors[unit].shape].append(unit)
    for (_, p, n), same in by_shape.items():
        for units in np.array_split(same, min(1 + len(same) * p * n // 2**21, len(same))):
            count = np.ones(len(units)) if copies is None else copies[units]
            h, k, right = np.stack([factors.pop(unit) for unit in units], axis=1)
            basis = np.linalg.qr(right)[0]
            right = right.mT @ basis / count[:, None, None]
            shares, vectors = np.linalg.eigh(basis.mT @ h @ right)
            kept = shares > least
            rank = max(int(kept.sum(1).max()), 1)
            vectors, shares = (vectors * kept[:, None])[..., -rank:], (shares * kept)[:, -rank:]
            variance = vectors.mT @ (basis.mT @ k @ right) @ vectors
            own = np.array([scores[unit] for unit in units])
            parts.append(Heavy(units, count, own, (basis @ vectors).mT, shares, variance))
    return parts


def _stacked(parts: list[Heavy], p: int) -> Heavy:
    count = sum(len(part.unit) for part in parts)
    r = max((part.shares.shape[1] for part in parts), default=1)
    remedy = "cov_type='CR1' needs none, and serves when many units inform every coefficient."
    check_memory(16 * count * r * (p + 4 * r), "The correction for leverage", remedy)
    shapes = (), (), (p,), (r, p), (r,), (r, r)
    heavy, first = Heavy(*(np.zeros((count, *shape)) for shape in shapes)), 0
    for part in parts:
        for into, x in zip(heavy, part):
            into[(slice(first, first + len(x)), *map(slice, x.shape[1:]))] = x
        first += len(part.unit)
    return heavy._replace(unit=heavy.unit.astype(int))
