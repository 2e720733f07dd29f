"""NumPy's work on long vectors, a span at a time in every stream.

With an accelerator, the host's sweeps over outcomes and labels would be most of a fit.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import TypeVar

import numpy as np
from jax.typing import DTypeLike

from jclogit.aliases import Series
from jclogit.streams import map_in_streams

R = TypeVar("R")

_SPAN = 2**19


def each(function: Callable[[slice], R], count: int, cost: float = 1) -> list[R]:
    """The results for one or more spans that cover `count` items, of `cost` values each."""
    if count <= (step := max(int(_SPAN / max(cost, 1)), 1)):
        return [function(slice(0, count))]
    return map_in_streams(function, [slice(k, min(k + step, count)) for k in range(0, count, step)])


def filled(
    function: Callable[[slice], np.ndarray], count: int, dtype: DTypeLike, cost: float = 1
) -> np.ndarray:
    out = np.empty(count, dtype)
    each(lambda span: np.copyto(out[span], function(span), "unsafe"), count, cost)
    return out


def where(marked: np.ndarray, dtype: DTypeLike = int) -> np.ndarray:
    """`np.flatnonzero`."""
    count = len(marked)
    counts = dict(each(lambda span: (span.start, np.count_nonzero(marked[span])), count))
    lasts = dict(zip(counts, accumulate(counts.values())))
    out = np.empty(sum(counts.values()), dtype)

    def write(span: slice) -> None:
        found, end = np.flatnonzero(marked[span]), lasts[span.start]
        np.add(found, span.start, out=out[end - len(found) : end], casting="unsafe")

    each(write, count)
    return out


def taken(values: Series, numbers: np.ndarray) -> np.ndarray:
    if not isinstance(values, np.ndarray):
        return values.take(numbers)
    return filled(lambda span: values[numbers[span]], len(numbers), values.dtype)


def total(values: np.ndarray) -> int:
    return sum(each(lambda span: int(values[span].sum()), len(values)))


def ends(values: np.ndarray) -> tuple[int, int]:
    """The least and the greatest of some whole numbers, which are at least 0."""
    top = np.iinfo(values.dtype).max
    found = each(lambda x: (values[x].min(initial=top), values[x].max(initial=0)), len(values))
    return int(min(low for low, _ in found)), int(max(high for _, high in found))
