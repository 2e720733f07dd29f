"""Bring each stratum's rows near each other on disk, where reading them from all over would take
for ever. One pass deals the rows into stretches that each fit in the system's cache."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jclogit.data import scratch
from jclogit.data.arrays import is_sparse
from jclogit.data.study import Study
from jclogit.streams import announce


def grouped_on_disk(study: Study) -> Study:
    X, order = study.X, study.strata.order
    if order is None or not X.on_disk or _mostly_in_runs(order):
        return study
    announce("Grouping rows on disk")
    whole, X = X, X.select(np.flatnonzero(~X.sparse))
    length = max(scratch.IN_MEMORY_BYTES // (16 * 8 * len(X.names)), 1024)  # rows in a stretch
    free = np.arange(0, len(order), length)
    position = np.full(len(X), -1, np.min_scalar_type(-len(X)))
    position[order] = np.arange(len(order), dtype=position.dtype)

    def dealt() -> Iterator[tuple[int, np.ndarray]]:
        for first in range(0, len(X), 4 * length):
            own = position[first : first + 4 * length]
            rows = np.argsort(own)[np.count_nonzero(own < 0) :]
            values = X.take(first + rows).T
            stretches, starts = np.unique(own[rows] // length, return_index=True)
            for k, start, end in zip(stretches, starts, [*starts[1:], len(rows)]):
                yield int(free[k]), values[start:end]
                own[rows[start:end]] = free[k] + np.arange(end - start)
                free[k] += end - start

    values = scratch.Scratch().write(dealt(), np.float64, (len(order), len(X.names)))
    # The sparse columns are in memory, and follow.
    parts, first, source = [], 0, order[np.argsort(position[order])] if whole.sparse.any() else 0
    for part in whole.parts:
        last = first + part.shape[1] * (not is_sparse(part))
        parts.append(part[source] if is_sparse(part) else values[:, first:last])
        first = last
    joined = tuple(parts) if whole.sparse.any() else (values,)
    return replace(study, X=replace(whole, parts=joined, position=position))


def _mostly_in_runs(order: np.ndarray) -> bool:
    """Whether a tile's rows would come from a few pages, not one page each."""
    first = np.linspace(0, len(order) - 2, 10_000).astype(int)
    return bool(np.mean(abs(order[first + 1] - order[first]) > 1_000) < 0.01)
