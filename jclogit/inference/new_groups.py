"""Probabilities for groups whose random slopes are unknown, as averages over their distribution.

A probability involves one stratum, so a rule that does not adapt to the outcomes serves.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jclogit.data.arrays import Either, csr, dense
from jclogit.data.strata import Strata
from jclogit.estimation.spreads import Slopes
from jclogit.inference.expectations import LinearPredictor, choice_probability
from jclogit.likelihood.quadrature import build_fixed_rule, round_scales

BLOCK_SIZE = 2**21  # rows times nodes times columns, at once

Expectation = Callable[[LinearPredictor, Strata], np.ndarray]


class Choices(NamedTuple):
    """The average probabilities that some rows are chosen."""

    rows: np.ndarray
    probability: np.ndarray
    gradient: np.ndarray  # [rows, p]: of its log, in the coefficients
    error: np.ndarray  # of its log, from the coefficients and the spreads


class _Block(NamedTuple):
    """Strata that share a rule. At the node t, a stratum's effects are `L @ axes @ t`."""

    indices: np.ndarray  # [S]: of the strata
    rows: np.ndarray  # [R], stratum after stratum
    axes: np.ndarray  # [S, q, q]
    nodes: np.ndarray  # [K, q]
    weights: np.ndarray  # [K]


class _Piece(NamedTuple):
    """A block at a span of its nodes."""

    block: _Block
    span: slice
    finite: np.ndarray  # [nodes, R]: the linear predictor


@dataclass(frozen=True)
class NewGroups:
    """Rows of which some strata belong to new groups."""

    slopes: Slopes
    predictor: LinearPredictor  # at the mean slopes, in those strata
    strata: Strata
    Z: np.ndarray  # [rows, q]
    is_new: np.ndarray  # [strata]

    def average(self, compute: Expectation, out: np.ndarray) -> None:
        """Write the average of `compute` over the slopes to the new groups' rows of `out`."""
        out[self.strata.rows_of(self.is_new)] = 0
        pieces = (x for block in self._list_blocks(1) for x in self._list_pieces(block, 1))
        # Each call may compile a kernel for its own shape, so small pieces share one.
        for batch in _join(pieces):
            for piece, values in zip(batch, self._evaluate(compute, batch)):
                out[piece.block.rows] += piece.block.weights[piece.span] @ values

    def differentiate_choices(self, X: Either) -> Iterator[Choices]:
        """Yield the choice probabilities of the new groups' rows, with delta-method errors."""
        p, q = X.shape[1], self.Z.shape[1]
        for block in self._list_blocks(p + q):
            sizes = self.strata.size[block.indices]
            stratum = np.repeat(np.arange(len(sizes)), sizes)
            covariates = np.hstack([dense(X[block.rows]), self.Z[block.rows]], dtype=float)
            covariates -= covariates[np.cumsum(sizes) - sizes][stratum]
            probability = np.zeros(len(block.rows))
            d_beta = np.zeros((len(block.rows), p))
            d_axes = np.zeros((len(block.rows), q, q))
            for piece in self._list_pieces(block, p + q):
                (values,) = self._evaluate(choice_probability, [piece])
                # At each node, the gradient of a probability is itself times `x - E[x]`.
                pairs = np.arange(len(values))[:, None] * len(sizes) + stratum
                columns = np.tile(np.arange(len(stratum)), len(values))
                matrix = csr((values.ravel(), (pairs.ravel(), columns)))
                centred = covariates - (matrix @ covariates)[pairs]
                weighted = block.weights[piece.span, None] * values
                probability += weighted.sum(0)
                d_beta += np.einsum("kr,krp->rp", weighted, centred[..., :p])
                d_slopes = weighted[..., None] * centred[..., p:]
                d_axes += np.tensordot(d_slopes, block.nodes[piece.span], (0, 0))
            d_L = d_axes @ block.axes[stratum].mT
            errors = d_beta @ self.slopes.coefficient_errors
            errors += np.tensordot(d_L, self.slopes.L_errors, 2)
            error = np.linalg.norm(errors, axis=1) / probability
            yield Choices(block.rows, probability, d_beta / probability[:, None], error)

    def _list_blocks(self, column_count: int) -> Iterator[_Block]:
        """Turn each stratum's effects to its principal axes, and collect those of equal scales.

        A stratum of n rows has at most n - 1 axes that matter, however many slopes there are.
        """
        q = self.Z.shape[1]
        indices = np.flatnonzero(self.is_new)
        for chunk in _split(self.strata.size[indices], BLOCK_SIZE // q**2):
            own = indices[chunk]
            sizes = self.strata.size[own]
            starts = np.cumsum(sizes) - sizes
            loadings = self._compute_loadings(own)
            gram = np.add.reduceat(loadings[:, :, None] * loadings[:, None], starts)
            axes = np.linalg.eigh(gram)[1][..., ::-1]
            along = np.einsum("ri,rij->rj", loadings, np.repeat(axes, sizes, axis=0))
            ranges = np.maximum.reduceat(along, starts) - np.minimum.reduceat(along, starts)
            distinct, bucket = np.unique(round_scales(ranges), axis=0, return_inverse=True)
            for index, scales in enumerate(distinct):
                nodes, weights = build_fixed_rule(tuple(scales))
                chosen = np.flatnonzero(bucket.ravel() == index)
                for part in _split(sizes[chosen], BLOCK_SIZE // (len(nodes) * column_count)):
                    some = own[chosen[part]]
                    yield _Block(some, self._list_rows(some), axes[chosen[part]], nodes, weights)

    def _list_pieces(self, block: _Block, column_count: int) -> Iterator[_Piece]:
        axes = np.repeat(block.axes, self.strata.size[block.indices], axis=0)
        along = np.einsum("ri,rij->jr", self._compute_loadings(block.indices), axes)
        step = max(BLOCK_SIZE // (len(block.rows) * column_count), 1)
        for first in range(0, len(block.nodes), step):
            span = slice(first, first + step)
            yield _Piece(block, span, self.predictor.finite[block.rows] + block.nodes[span] @ along)

    def _evaluate(self, compute: Expectation, pieces: list[_Piece]) -> list[np.ndarray]:
        """Return `compute` for each piece, `[nodes, rows]`, from a copy of its strata per node."""
        values = evaluate_copies(
            compute,
            self.predictor,
            self.strata,
            indices=np.concatenate([np.tile(x.block.indices, len(x.finite)) for x in pieces]),
            rows=np.concatenate([np.tile(x.block.rows, len(x.finite)) for x in pieces]),
            finite=np.concatenate([x.finite.ravel() for x in pieces]),
        )
        parts = np.split(values, np.cumsum([x.finite.size for x in pieces]))
        return [part.reshape(x.finite.shape) for x, part in zip(pieces, parts)]

    def _compute_loadings(self, indices: np.ndarray) -> np.ndarray:
        """Return `Z L` on the rows of some strata, less its mean in each."""
        sizes = self.strata.size[indices]
        loadings = self.Z[self._list_rows(indices)] @ self.slopes.L
        means = np.add.reduceat(loadings, np.cumsum(sizes) - sizes) / sizes[:, None]
        return loadings - np.repeat(means, sizes, axis=0)

    def _list_rows(self, indices: np.ndarray) -> np.ndarray:
        sizes = self.strata.size[indices]
        shifts = self.strata.start[indices] - (np.cumsum(sizes) - sizes)
        return self.strata.rows(np.arange(sizes.sum()) + np.repeat(shifts, sizes))


def evaluate_copies(
    compute: Expectation,
    predictor: LinearPredictor,
    strata: Strata,
    indices: np.ndarray,
    rows: np.ndarray,
    finite: np.ndarray,
) -> np.ndarray:
    """Return `compute` on the `rows` of the strata `indices`, which may repeat, at `finite`."""
    size = strata.size[indices]
    copies = Strata(
        y=strata.y[rows],
        order=None,
        start=np.cumsum(size) - size,
        size=size,
        cases=strata.cases[indices],
        used=strata.used[indices],
        trials=_take(strata.trials, rows),
    )
    predictor = predictor._replace(
        finite=finite, drift=_take(predictor.drift, rows), slack=_take(predictor.slack, rows)
    )
    return compute(predictor, copies)


def _split(sizes: np.ndarray, limit: int) -> list[np.ndarray]:
    """Return runs of indices whose `sizes` add up to about `limit`, or to one larger size."""
    run = (np.cumsum(sizes) - sizes) // max(limit, 1)
    return np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(run)) + 1)


def _join(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    """Yield consecutive pieces in batches of at least `BLOCK_SIZE` values, except the last."""
    batch: list[_Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += piece.finite.size
        if size >= BLOCK_SIZE:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _take(values: np.ndarray | None, rows: np.ndarray) -> np.ndarray | None:
    return None if values is None else values[rows]
