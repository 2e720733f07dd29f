"""Scratch files for data beyond memory.

They have no name in the file system, so nobody else can open them, and they vanish with their last
array however the process ends.
"""

import math
import mmap
import tempfile
import threading
import weakref
from collections.abc import Iterable
from itertools import count

import numpy as np
from numpy.typing import DTypeLike

IN_MEMORY_BYTES = 2**28  # files that come to less than this are simply read
_reads = count()


class Scratch(threading.local):
    """Read-only arrays in one file for each thread, so that none waits for another's writing.

    A mapping holds a file open, so each serves many arrays. All are added to `mappings`.
    """

    def __init__(self, mappings: list[mmap.mmap] | None = None) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._owner = set[None]()  # goes when its thread or the whole does
        weakref.finalize(self._owner, self._file.close)
        self.mappings = [] if mappings is None else mappings
        self._start = self._free = self._end = 0  # of the last mapping, in the file

    def keep(self, array: np.ndarray) -> np.ndarray:
        return self.write([(0, array)], array.dtype, array.shape)

    def write(
        self, blocks: Iterable[tuple[int, np.ndarray]], dtype: DTypeLike, shape: tuple[int, ...]
    ) -> np.ndarray:
        """An array, from blocks of its rows with the number of the first of each."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if self._free + size >= self._end:
            pages = max(size, self._end, IN_MEMORY_BYTES // 4) // mmap.ALLOCATIONGRANULARITY + 1
            length = pages * mmap.ALLOCATIONGRANULARITY
            self._start, self._free, self._end = self._end, self._end, self._end + length
            self._file.truncate(self._end)
            self._last = mmap.mmap(
                self._file.fileno(), length, access=mmap.ACCESS_READ, offset=self._start
            )
            self.mappings.append(self._last)
        for first, block in blocks:
            self._file.seek(self._free + first * (size // max(shape[0], 1)))
            self._file.write(np.ascontiguousarray(block, dtype).data)
        self._file.flush()
        array = np.ndarray(shape, dtype, self._last, self._free - self._start)
        self._free += -(-size // 64) * 64
        return array


def mappings(arrays: Iterable[object]) -> list[mmap.mmap]:
    """The mapped files that these arrays lie in."""
    found = {}
    for base in arrays:
        while isinstance(base, np.ndarray):
            base = base.base
        if isinstance(base, mmap.mmap):
            found[id(base)] = base
    return list(found.values())


def forget_pages(mapped: list[mmap.mmap], every: int = 16) -> None:
    """Now and then, take the pages read from read-only mappings off this process's account."""
    if mapped and hasattr(mmap, "MADV_DONTNEED") and next(_reads) % every == 0:
        for mapping in mapped:
            if memoryview(mapping).readonly:
                mapping.madvise(mmap.MADV_DONTNEED)
