"""One fit over the processes of `jax.distributed`, each of which holds its own strata.

All of them run the same code on the same sums, so they take the same steps. `gather` is the only
communication.
"""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from jclogit.data.study import Study, Tally

T = TypeVar("T")
_FRAME = 2**14  # bytes; most messages fit, and go in one round


class ProcessError(RuntimeError):
    """Another process failed, so this one has no result either."""


class _Ending(NamedTuple):
    error: str | None


def gather(value: T) -> list[T]:
    values = _exchange(value)
    for process, other in enumerate(values):
        if isinstance(other, _Ending) and (other.error or not isinstance(value, _Ending)):
            cause = other.error or "it ended early, as can happen when processors round differently"
            raise ProcessError(f"Process {process} left the fit: {cause}")
    return values


def _exchange(value: T) -> list[T]:
    from jax.experimental.multihost_utils import process_allgather

    message = pickle.dumps(value)
    message, size = len(message).to_bytes(8) + message, _FRAME
    while True:
        try:
            frames = process_allgather(np.frombuffer(message[:size].ljust(size), np.uint8))
        except (RuntimeError, ValueError) as error:
            raise ProcessError(f"Lost contact with another process: {error}") from error
        longest = 8 + max(int.from_bytes(frame[:8].tobytes()) for frame in frames)
        if longest <= size:
            return [pickle.loads(frame[8:].tobytes()) for frame in frames]
        size = 1 << longest.bit_length()


@contextmanager
def together(distributed: bool) -> Iterator[None]:
    """Make an error in one process an error in all, where they would otherwise wait for it."""
    try:
        yield
    except Exception as error:
        if distributed and not isinstance(error, ProcessError):
            _exchange(_Ending(f"{type(error).__name__}: {error}"))
        raise
    if distributed:
        gather(_Ending(None))


def join(study: Study, settings: object) -> Study:
    """Check that the processes' studies are parts of one, and count them all."""
    strata = study.strata
    given = [
        x is None
        for x in (
            strata.trials,
            strata.offset,
            strata.freq_weights,
            strata.sampling_weights,
            strata.cluster,
        )
    ]
    codings, options, tallies, eps = zip(
        *gather((study.coding.learnt, (settings, given), study.tally, study.X.eps))
    )
    if any(coding != codings[0] for coding in codings):
        raise ValueError(
            "The processes have different columns, factor levels or knots. Fix them in the "
            "formula, as in C(site, levels=[...]) and ns(age, knots=[...], boundary_knots=[...])."
        )
    if any(option != options[0] for option in options):
        raise ValueError("The processes were given different options.")
    _require_disjoint(strata.labels, "stratum")
    if strata.cluster_labels:
        _require_disjoint(strata.cluster_labels, "cluster")
    tally = Tally(*map(sum, zip(*tallies)))
    excluded, idle = map(sum, zip(*gather((study.excluded, study.idle))))
    X = replace(study.X, eps=np.max(eps, axis=0))
    coding = study.coding.combine_across_processes(gather)
    return replace(study, X=X, coding=coding, tally=tally, excluded=excluded, idle=idle)


def _require_disjoint(labels: tuple[np.ndarray, ...], noun: str) -> None:
    import pandas as pd

    keys = np.zeros(len(labels[0]), np.uint64)
    for column in map(np.asarray, labels):
        whole = column.dtype.kind in "biu" or (column.dtype.kind == "f" and not (column % 1).any())
        keys = pd.util.hash_array(keys) ^ pd.util.hash_array(
            column.astype(np.int64) if whole else column.astype(str).astype(object)
        )
    found, counts = np.unique(np.concatenate(gather(np.unique(keys))), return_counts=True)
    if (counts > 1).any():
        here = np.flatnonzero(np.isin(keys, found[counts > 1]))
        example = (
            f", such as {', '.join(str(column[here[0]]) for column in labels)}" if len(here) else ""
        )
        raise ValueError(
            f"A {noun} is split between processes{example}. Give each {noun} to one process, and "
            "use labels that differ across all of them."
        )
