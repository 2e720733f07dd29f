"""Which rows make up each stratum, and all else that is known of them but the covariates."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jax.typing import DTypeLike

from jclogit.aliases import Index, sparray
from jclogit.data import vectors
from jclogit.data.arrays import csr


@dataclass(frozen=True)
class Strata:
    """Stratum `s` is the rows `order[start[s] : start[s] + size[s]]`. All of it is a copy."""

    y: np.ndarray  # [rows]: booleans, or integers for event counts and tables
    order: np.ndarray | None  # None when the rows already lie in that order
    start: np.ndarray
    size: np.ndarray
    cases: np.ndarray  # or events, when the outcome is a count
    used: np.ndarray  # whether the stratum is informative, and so enters the likelihood
    trials: np.ndarray | None = None  # [rows]: the people that each stands for, in a table
    offset: np.ndarray | None = None  # [rows]
    index: Index | None = None  # the caller's, of the rows
    labels: tuple[np.ndarray, ...] = ()  # an array for each column of labels
    freq_weights: np.ndarray | None = None
    sampling_weights: np.ndarray | None = None
    cluster: np.ndarray | None = None
    cluster_labels: tuple[np.ndarray, ...] = ()
    row_cluster: np.ndarray | None = None  # if they cross; `cluster` then numbers each set of them
    incomplete: np.ndarray | None = None  # whether a stratum lost a row to a missing value

    def __len__(self) -> int:
        return len(self.start)

    @property
    def counts(self) -> bool:
        return self.y.dtype != bool and self.trials is None

    @property
    def weighted(self) -> bool:
        return self.freq_weights is not None or self.sampling_weights is not None

    def weight(self, members: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The weights of some strata, or of all, in the likelihood."""
        weight = self.used[members].astype(float)
        for factor in (self.freq_weights, self.sampling_weights):
            weight = weight if factor is None else weight * factor[members]
        return weight

    def units(self) -> tuple[np.ndarray, int]:
        """Each informative stratum's independent unit, counted from 0, and the number of those."""
        if self.cluster is None:
            return np.cumsum(self.used) - 1, int(self.used.sum())
        number = np.zeros(len(self), int)
        found, number[self.used] = np.unique(self.cluster[self.used], return_inverse=True)
        return number, len(found)

    def unit_sums(self) -> sparray:
        """The matrix `[units, strata]` that adds up each unit's informative strata."""
        (unit, count), used = self.units(), np.flatnonzero(self.used)
        return csr((np.ones(len(used)), (unit[used], used)), (count, len(self)))

    def copies(self) -> np.ndarray | None:
        """How many times each unit occurs, unless all occur once."""
        if self.freq_weights is None or self.cluster is not None:
            return None
        return self.freq_weights[self.used]

    @cached_property
    def people(self) -> np.ndarray:
        """In each stratum: its rows, unless they are a table's."""
        return self.size if self.trials is None else self.sums(self.trials)

    def people_on(self, rows: np.ndarray) -> np.ndarray:
        return np.ones(len(rows), int) if self.trials is None else self.trials[rows]

    def controls(self) -> np.ndarray:
        """On each row. One with events counts too, as it could have had another row's."""
        if self.counts:
            return np.broadcast_to(True, len(self.y))
        return ~self.y if self.trials is None else self.trials - self.y

    @cached_property
    def leader(self) -> np.ndarray:
        """The position of the row that each stratum is best centred on: its first case.

        In a table it is the row whose outcome varies most. Had that row any values left, a million
        people's variance would have to cancel to give the information on a few.
        """
        if self.trials is None:
            y = self.arrange(self.y)

            def first_cases(span: slice, rows: slice) -> np.ndarray:
                found, cases = np.append(np.flatnonzero(y[rows]), 0), self.cases[span]
                return rows.start + found.take(np.cumsum(cases) - cases, mode="clip")

            return _by_runs(first_cases, self.start, len(y), self.start.dtype)
        y, trials = self.arrange(self.y), self.arrange(self.trials)
        variance = y * ((trials - y) / trials)
        order = np.lexsort((-trials, -variance, np.repeat(np.arange(len(self)), self.size)))
        return order.take(self.start, mode="clip")

    def of_used(self, values: np.ndarray) -> np.ndarray:
        """Per-stratum `values`, of the informative strata alone."""
        return values if self.used.all() else values[self.used]

    def label(self, stratum: int) -> str:
        return ", ".join(str(column[stratum]) for column in self.labels)

    def rows(self, positions: np.ndarray) -> np.ndarray:
        return positions if self.order is None else self.order.take(positions, mode="clip")

    def rows_of(self, chosen: np.ndarray) -> np.ndarray:
        """The rows of the strata that are marked in `chosen`, stratum after stratum."""
        return self.rows(np.flatnonzero(np.repeat(chosen, self.size)))

    def informative_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the informative strata, and their strata from 0 up."""
        return self.rows_of(self.used), np.repeat(np.arange(self.used.sum()), self.size[self.used])

    def arrange(self, values: np.ndarray) -> np.ndarray:
        """Per-row `values`, stratum after stratum."""
        return values if self.order is None else values[self.order]

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Each stratum's total of per-row whole numbers."""
        return _run_sums(self.arrange(values), self.start)

    def spread(self, values: np.ndarray, fill: object = 0) -> np.ndarray:
        """Per-stratum `values` on the caller's rows, with `fill` on rows in no stratum."""
        result = np.full(len(self.y), fill, values.dtype)
        result[slice(None) if self.order is None else self.order] = np.repeat(values, self.size)
        return result

    def complete(self) -> np.ndarray:
        """Which of the caller's rows are in a stratum."""
        return self.spread(np.ones(len(self), bool))

    def constant(self, values: np.ndarray) -> tuple[np.ndarray, int | None]:
        """Each stratum's first of per-row `values`, and the first stratum in which they vary."""
        arranged = self.arrange(values)
        first = arranged[self.start]
        if not (differs := arranged != np.repeat(first, self.size)).any():
            return first, None
        return first, int(np.searchsorted(self.start, differs.argmax(), side="right")) - 1

    def without(self, dropped: np.ndarray) -> "Strata":
        """The same strata, under the same numbers, less the rows marked in `dropped`."""
        kept = ~self.arrange(dropped)
        order, size = self.rows(np.flatnonzero(kept)), _run_sums(kept, self.start)
        start = np.cumsum(size) - size
        cases, used = _count_cases(self.y, self.trials, order, start, size)
        return replace(
            self, order=order, start=start, size=size, cases=cases, used=used & self.used
        )


def group(
    keys: np.ndarray,
    y: np.ndarray,
    left_out: np.ndarray | None = None,
    trials: np.ndarray | None = None,
) -> Strata:
    """Group the rows that are not `left_out`, in the order of their `keys`."""
    order = None if left_out is None else np.flatnonzero(~left_out)
    keys = keys if order is None else keys[order]
    if not _is_sorted(keys):
        order, keys = _sort(keys, order)
    edges = _edges(keys, _index_type(len(y)))
    del keys  # on data beyond memory, a sorted copy sets the peak
    start = edges[:-1]
    size = vectors.filled(lambda span: edges[1:][span] - start[span], len(start), start.dtype)
    return Strata(y, order, start, size, *_count_cases(y, trials, order, start, size), trials)


def _is_sorted(keys: np.ndarray) -> bool:
    return not any(vectors.each(lambda span: (keys[1:][span] < keys[:-1][span]).any(), len(keys)))


def _edges(keys: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Where each run of equal keys starts, and where the last one ends."""
    changes = np.ones(len(keys) + 1, bool)
    vectors.each(lambda x: np.not_equal(keys[1:][x], keys[:-1][x], out=changes[1:-1][x]), len(keys))
    return vectors.where(changes, dtype)


def _index_type(count: int) -> type[np.signedinteger]:
    return np.int32 if count < 2**31 else np.int64


def _sort(keys: np.ndarray, rows: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers and keys, in a stable order. The keys may come back shifted."""
    bits, lowest = len(keys).bit_length(), int(keys.min())
    if (int(keys.max()) - lowest).bit_length() + bits < 64:
        # Sorting key and position as one integer is several times as fast as argsort.
        keys = keys - lowest
        keys <<= bits
        order = np.arange(len(keys), dtype=_index_type(len(keys)))
        keys |= order
        keys.sort()
        np.bitwise_and(keys, (1 << bits) - 1, out=order, casting="unsafe")
        keys >>= bits
    else:
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
    return (order if rows is None else rows[order]), keys


def _count_cases(
    y: np.ndarray,
    trials: np.ndarray | None,
    order: np.ndarray | None,
    start: np.ndarray,
    size: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    cases = _run_sums(y if order is None else y[order], start)
    if trials is not None:
        size = _run_sums(trials if order is None else trials[order], start)
    counts = y.dtype != bool and trials is None
    return cases, vectors.filled(lambda x: informative(cases[x], size[x], counts), len(size), bool)


def informative(cases: np.ndarray, people: np.ndarray, counts: bool) -> np.ndarray:
    """Whether each stratum's outcome could have been another."""
    return (cases > 0) & (people > 1 if counts else cases < people)


def _run_sums(values: np.ndarray, start: np.ndarray) -> np.ndarray:
    """The sums of consecutive runs of whole numbers. A run may be empty."""
    dtype = _index_type(len(values)) if values.dtype == bool else np.int64

    def sums(span: slice, rows: slice) -> np.ndarray:
        running = np.zeros(rows.stop - rows.start + 1, dtype)
        np.cumsum(values[rows], dtype=dtype, out=running[1:])
        return np.diff(running.take(start[span] - rows.start), append=running[-1:])

    return _by_runs(sums, start, len(values), dtype)


def _by_runs(
    function: Callable[[slice, slice], np.ndarray], start: np.ndarray, rows: int, dtype: DTypeLike
) -> np.ndarray:
    """A number for each run, from a function of a span of runs and the span of their rows."""

    def own(span: slice) -> np.ndarray:
        edges = (int(start[k]) if k < len(start) else rows for k in (span.start, span.stop))
        return function(span, slice(*edges))

    return vectors.filled(own, len(start), dtype, rows / max(len(start), 1))
