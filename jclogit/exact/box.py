"""Multiply polynomials in dense tables, which beats sorting when most partial sums occur."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jclogit.exact import line
from jclogit.exact.polynomials import Polynomial, windows
from jclogit.streams import in_streams, interleave

_LARGEST_LOG = 650  # counts up to exp of this are added as they are, and larger ones as logs
_LOG_COST = 25
_SLAB = 2**16  # entries that stay in cache while every term is added to them


class Box(NamedTuple):
    """One half of the polynomials, and the bounds on their partial sums."""

    polynomials: Sequence[Polynomial]
    low: np.ndarray
    high: np.ndarray

    @property
    def in_logs(self) -> bool:
        return sum(np.logaddexp.reduce(f.log_counts) for f in self.polynomials) > _LARGEST_LOG

    def cost(self) -> tuple[float, float]:
        """Bytes and additions."""
        cells = np.prod(self.high - self.low + 1.0, axis=1)
        work = (cells[1:] + 5_000) @ [len(f.points) for f in self.polynomials]
        return 16 * cells.max(), work * (_LOG_COST if self.in_logs else 1)

    def product(self) -> np.ndarray:
        """The last table, as logs."""
        in_logs, shapes = self.in_logs, self.high - self.low + 1
        rooms = np.empty((2, np.prod(shapes, axis=1).max()))
        table = np.full(shapes[0], 0.0 if in_logs else 1.0)
        for layer, polynomial in enumerate(self.polynomials, 1):
            new = rooms[layer % 2, : np.prod(shapes[layer])].reshape(shapes[layer])
            corners = self.low[layer - 1] + polynomial.points - self.low[layer]
            thickness = max(_SLAB * len(new) // new.size, 1)
            for first in range(0, len(new), thickness):
                slab = new[first : first + thickness]
                slab.fill(-np.inf if in_logs else 0)
                for corner, log_count in zip(corners.tolist(), polynomial.log_counts):
                    corner[0] -= first
                    _add(slab, table, corner, log_count, in_logs)
            table = new
        with np.errstate(divide="ignore"):
            return table if in_logs else np.log(table, out=table)


def _add(
    into: np.ndarray, table: np.ndarray, corner: list[int], log_count: float, in_logs: bool
) -> None:
    """Add a multiple of `table`, with its origin at `corner`, where it overlaps `into`."""
    spans = [(max(c, 0), min(c + n, m)) for c, n, m in zip(corner, table.shape, into.shape)]
    if any(a >= b for a, b in spans):
        return
    part = into[tuple(slice(a, b) for a, b in spans)]
    source = table[tuple(slice(a - c, b - c) for (a, b), c in zip(spans, corner))]
    if in_logs:
        np.logaddexp(part, source + log_count, out=part)
    else:
        part += source if log_count == 0 else source * np.exp(log_count)


def boxes(polynomials: Sequence[Polynomial], target: np.ndarray) -> list[Box]:
    """One box; or, when a single axis is left free, two halves that meet in the middle."""
    if (
        len(polynomials) < 2
        or len(target) == 0
        or polynomials[0].points.shape[1] != len(target) + 1
    ):
        return [Box(polynomials, *windows(polynomials, target))]
    halves = list(polynomials[::2]), list(polynomials[1::2])
    return [
        Box(own, *(bound[: len(own) + 1] for bound in windows(own + other, target)))
        for own, other in (halves, halves[::-1])
    ]


def product(parts: list[Box], target: np.ndarray) -> Polynomial:
    tables = interleave(in_streams(lambda share: [box.product() for box in share], parts))
    if len(parts) == 1:
        found = np.isfinite(tables[0])
        return Polynomial(np.argwhere(found) + parts[0].low[-1], tables[0][found])
    # The halves' bounds mirror each other about the target.
    mirrored = np.flip(tables[1], tuple(range(len(target))))
    logs = _join(tables[0], mirrored)
    found = np.flatnonzero(np.isfinite(logs))
    free = found + parts[0].low[-1, -1] + parts[1].low[-1, -1]
    return Polynomial(np.column_stack([np.tile(target, (len(free), 1)), free]), logs[found])


def _join(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The sum, over the leading axes, of the convolutions along the last; all as logs."""
    result = np.full(first.shape[-1] + second.shape[-1] - 1, -np.inf)
    tops = [table.max() for table in (first, second)]
    if sum(tops) > _LARGEST_LOG or first.shape[-1] * second.shape[-1] > 2**22:
        for index in np.ndindex(first.shape[:-1]):
            np.logaddexp(result, line.convolve(first[index], second[index]), out=result)
        return result
    pairs = sum(
        np.exp(a).reshape(-1, a.shape[-1]).T @ np.exp(b).reshape(-1, b.shape[-1])
        for a, b in zip(first, second)
    )
    with np.errstate(divide="ignore"):
        return np.log(np.bincount(np.indices(np.shape(pairs)).sum(0).ravel(), np.ravel(pairs)))
