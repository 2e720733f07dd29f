"""Multiply polynomials one at a time, keeping only the partial sums that occur."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jclogit.exact.polynomials import Polynomial, TooLarge

COST = 100  # of one term here, with its share of a sort, in additions to a dense table


class Chain(NamedTuple):
    """Polynomials, and bounds `[polynomials + 1, d]` on the partial sums that are of use."""

    polynomials: Sequence[Polynomial]
    low: np.ndarray
    high: np.ndarray

    def keys(self, points: np.ndarray, layer: int) -> np.ndarray:
        """Integers in the lexicographic order of points that are within the layer's bounds."""
        extent = self.high[layer] - self.low[layer] + 1
        if np.log2(extent).sum() > 62:
            raise TooLarge("the covariates' totals have more than 2^62 combinations")
        return np.ravel_multi_index(tuple((points - self.low[layer]).T), tuple(extent), mode="clip")

    def within(self, points: np.ndarray, layer: int) -> np.ndarray:
        return ((points >= self.low[layer]) & (points <= self.high[layer])).all(-1)

    def layers(self, budget: float = np.inf) -> Iterator[Polynomial]:
        """The product of none, of the first, of the first two, and so on; points sorted."""
        d, spent = self.low.shape[1], 0.0
        state = Polynomial(np.zeros((1, d), np.int64), np.zeros(1))
        yield state
        for layer, polynomial in enumerate(self.polynomials, 1):
            # The first axis is sorted, so each term meets only the states that it keeps in bounds.
            leading = np.ascontiguousarray(state.points[:, 0])
            shift = polynomial.points[:, 0]
            first = np.searchsorted(leading, self.low[layer, 0] - shift)
            counts = np.searchsorted(leading, self.high[layer, 0] - shift, side="right") - first
            pairs = int(counts.sum())
            spent += COST * pairs
            ahead = COST * len(leading) * (len(self.polynomials) - layer) / 2
            if spent + ahead > budget:
                raise TooLarge("it is over its budget")
            TooLarge.check(8.0 * pairs * (3 * d + 6), spent + ahead)
            term = np.repeat(np.arange(len(counts)), counts)
            source = np.arange(pairs) + (first - np.cumsum(counts) + counts)[term]
            points = state.points[source] + polynomial.points[term]
            kept = self.within(points, layer)
            logs = (state.log_counts[source] + polynomial.log_counts[term])[kept]
            state = _merged(points[kept], logs, self.keys(points[kept], layer))
            yield state

    def product(self, budget: float = np.inf) -> Polynomial:
        for state in self.layers(budget):
            last = state
        return last

    def draw(self, generator: np.random.Generator, draws: int) -> np.ndarray:
        """The monomial taken from each, `[polynomials, draws]`, on ways to the one end point."""
        tables, held = [], 0.0
        for layer, state in enumerate(self.layers()):
            tables.append((self.keys(state.points, layer), state.log_counts))
            held += 16 * len(state.points)
            TooLarge.check(held + 4 * len(state.points) * (len(self.polynomials) - layer), 0)
        here, taken = np.tile(self.low[-1], (draws, 1)), []
        for layer, polynomial in reversed(list(enumerate(self.polynomials))):
            keys, log_counts = tables[layer]
            choice = np.empty(draws, np.int32)
            for some in np.array_split(
                np.arange(draws), 1 + draws * len(polynomial.points) // 2**20
            ):
                before = (here[some, None] - polynomial.points).reshape(-1, here.shape[1])
                wanted = self.keys(before, layer)
                found = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
                logs = np.where(
                    self.within(before, layer) & (keys[found] == wanted), log_counts[found], -np.inf
                )
                logs = logs.reshape(len(some), len(polynomial.points)) + polynomial.log_counts
                choice[some] = np.argmax(logs + generator.gumbel(size=logs.shape), axis=1)
            here -= polynomial.points[choice]
            taken.append(choice)
        return np.array(taken[::-1])


def _merged(points: np.ndarray, logs: np.ndarray, keys: np.ndarray) -> Polynomial:
    order = np.argsort(keys, kind="stable")
    first = np.flatnonzero(np.diff(keys[order], prepend=-1))
    return Polynomial(points[order[first]], np.logaddexp.reduceat(logs[order], first))
