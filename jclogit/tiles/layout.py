"""Deal strata into tiles of a few fixed shapes.

Each shape costs a compilation, so shapes come from short ladders that do not depend on the number
of strata, and strata of different sizes share a shape until the padding would cost more.
"""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jclogit.data import vectors
from jclogit.data.strata import Strata
from jclogit.kernels.dispatch import ClosedForm
from jclogit.tiles.entries import CHUNKS, Order
from jclogit.tiles.hardware import Computation

SMALL_ROWS = 8192  # up to here compilation is the only cost that matters
_SMALL_TILE_ROWS = 1024
_CPU_TILE_ROWS = 16_384
_CPU_TILE_VALUES = 165_000  # 1.3 MB, which stays in cache between a pass's two readings
_MANY_ROWS = 500_000
_MOST_SHAPES = 12
_MOST_PADDED = 1.27  # which leaves a little for the tiles that are not full
FEWEST_ENTRIES = 16 * CHUNKS
_RECURSION_VALUES = 2**17, 2**22  # what autodiff stores for one tile: to stay in cache, and at most


class Shape(NamedTuple):
    """What a kernel is compiled for."""

    kernel: ClosedForm
    width: int  # rows per stratum; a one-case tile leaves out the case
    strata: int
    columns: int
    max_cases: int | None = None  # set when the recursion is to be used
    sparse: int = 0  # how many of the columns are
    entries: int = 0
    order: Order = "column"
    accelerated: bool = False
    table: bool = False

    @property
    def rows(self) -> int:
        """Per stratum, with any case that is left out."""
        return self.width + (self.kernel == "one_case")

    @property
    def values(self) -> int:
        """About how many numbers a tile holds."""
        return (self.columns - self.sparse) * self.width * self.strata + 3 * self.entries

    @property
    def load(self) -> int:
        """About how many a pass works on, for each problem of a batch."""
        scratch = self.scratch * self.width * self.strata * self.accelerated
        return max(self.values + scratch, self.columns**2)

    @property
    def scratch(self) -> int:
        """The numbers that the many-case kernel works on for each row, besides the covariates.

        However few a table's rows are, it needs every node for each of their dense columns.
        """
        nodes = 92 * (self.columns - self.sparse) // self.width
        return 48 * (self.kernel == "roots") + nodes * self.table


class Sparsity(NamedTuple):
    columns: int
    entries: np.ndarray  # in each stratum
    paired: bool  # whether the whole information will be wanted


class Slot(NamedTuple):
    """One tile's shape, and the strata in it. The last of a shape may have room to spare."""

    shape: Shape
    members: np.ndarray

    @property
    def key(self) -> int:
        return int(self.members[0])


def plan(
    strata: Strata,
    p: int,
    computation: Computation,
    sparsity: Sparsity | None = None,
    room: int = 0,
    folded: bool = True,
) -> list[Slot]:
    """Tiles have `room` for further dense columns. Unless `folded`, none leaves out its cases."""
    small = vectors.total(strata.of_used(strata.size)) <= SMALL_ROWS
    # Spare columns let small models gain or lose a term without compiling.
    # Processes that add up their tiles must all have the same.
    spare = small and p <= 64 and not sparsity and not computation.hardware.distributed
    columns = max(8, power_of_two(p)) if spare else max(p, 1)
    accelerated, table = not computation.hardware.shares_memory, strata.trials is not None
    slots, tight = [], not sparsity and _is_tight(strata)
    for kernel, bucket in buckets(strata, tight):
        kernel = "softmax" if kernel == "one_case" and (sparsity or not folded) else kernel
        size = _of(strata.size, bucket)
        smallest, largest = vectors.ends(size)
        width = largest - (kernel == "one_case")
        if small:
            width = max(4, power_of_two(width))
        elif tight:
            width = _fine_rung(largest) - (kernel == "one_case")
        elif len(size) < 100 or smallest < largest:  # or else the design fixes the size
            width = rung(width)
        bound = None
        if computation.recursion:
            cases = _of(strata.cases, bucket)
            bound = min(rung(int(np.minimum(cases, size - cases).max())), (width + 1) // 2)
        shape = Shape(kernel, width, 0, columns, bound, accelerated=accelerated, table=table)
        if sparsity is None:
            roomy = shape._replace(columns=columns + room)
            count = _strata_per_tile(roomy, len(bucket), small, computation)
            if tight and not computation.batch_size and len(bucket) < 16 * count:
                count = -(-len(bucket) // -(-len(bucket) // count))  # no tile is left half empty
                count = count if count < 64 else -(-count // 8) * 8
            slots += _dealt(shape._replace(strata=count), bucket)
        else:
            slots += _sparse_slots(shape, bucket, sparsity, room, computation)
    return slots


def with_entries(slots: list[Slot], entries: np.ndarray, alike: bool = False) -> list[Slot]:
    """Give slots of one shape room for their strata's entries: all the same, unless most would
    then be nearly empty and they need not be `alike`."""
    needed = np.array([max(entries[slot.members].sum(), FEWEST_ENTRIES) for slot in slots])
    room = np.full(len(slots), _fine_rung(int(needed.max())))
    if not alike and 3 * needed.sum() < room.sum():
        room = -(-room // 4 ** np.floor(np.log2(room / needed) / 2).astype(int) // CHUNKS) * CHUNKS
    return [Slot(s._replace(entries=int(e)), members) for (s, members), e in zip(slots, room)]


def buckets(strata: Strata, tight: bool = False) -> Iterator[tuple[ClosedForm, np.ndarray]]:
    """The informative strata, in sets that share a kernel and a padded size."""
    for family in _families(strata, vectors.where(strata.used)):
        for bucket in _by_size(strata.size, family, tight):
            single = vectors.ends(_of(strata.cases, bucket))[1] == 1 and strata.trials is None
            yield "softmax" if strata.counts else "one_case" if single else "roots", bucket


def rung(size: int, per_doubling: int | None = None) -> int:
    """`size` rounded up to a ladder, by default of four rungs per doubling and two above 1,024."""
    step = max(power_of_two(size) // (2 * (per_doubling or (4 if size <= 1024 else 2))), 1)
    return -(-size // step) * step


def _fine_rung(size: int) -> int:
    return rung(size, 8)


def power_of_two(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()


def _dealt(shape: Shape, bucket: np.ndarray) -> list[Slot]:
    starts = range(0, len(bucket), shape.strata)
    return [Slot(shape, bucket[first : first + shape.strata]) for first in starts]


def _sparse_slots(
    shape: Shape, bucket: np.ndarray, sparsity: Sparsity, room: int, computation: Computation
) -> list[Slot]:
    n, p, entries = shape.width, shape.columns, sparsity.entries[bucket].astype(float)
    rank = min(n, 47) if shape.kernel == "roots" else 1
    held = n * (p - sparsity.columns + room + 2 * rank) + 3 * entries.mean()  # for each stratum
    order: Order = "column"
    values = max(2**19, computation.hardware.tile_values or 0, 64 * p)
    if sparsity.paired:
        order, cost = _cheaper_order(n, p, rank, entries)
        held += n**2 if order == "stratum" else rank * p
        # Each tile returns a whole matrix, and must have work enough to pay for that.
        values = max(values, min(12 * p**2 / cost * held, max(p**2, 2**22)))
    count = computation.batch_size or rung(max(int(min(values, 2**29) / held), 1))
    # Equal tiles, and as many for each stream, so that none waits for another.
    streams = computation.hardware.streams
    if (tiles := max(round(len(bucket) / count / streams), 1) * streams) < 16:
        count = min(computation.batch_size or len(bucket), _fine_rung(-(-len(bucket) // tiles)))
    shape = shape._replace(strata=count, sparse=sparsity.columns, order=order)
    return with_entries(_dealt(shape, bucket), sparsity.entries)


def _cheaper_order(n: int, p: int, rank: int, entries: np.ndarray) -> tuple[Order, float]:
    """And about the nanoseconds that a stratum's information then takes on a CPU."""
    pairs = 1.8 * np.mean(entries**2)
    by_stratum = pairs + n**2 * (1 + rank / 20)
    by_row = pairs / n + rank * (p * (3 + p / 30) + entries.mean())
    return ("stratum", by_stratum) if by_stratum < by_row else ("row", by_row)


def _of(values: np.ndarray, members: np.ndarray) -> np.ndarray:
    return values if len(members) == len(values) else vectors.taken(values, members)


def _families(strata: Strata, members: np.ndarray) -> list[np.ndarray]:
    """Split off the one-case strata, if there are enough to pay for their own, cheaper kernel."""
    if not len(members):
        return []
    if strata.y.dtype != bool or vectors.ends(cases := _of(strata.cases, members)) == (1, 1):
        return [members]
    single = cases == 1
    if strata.size[members[single]].sum() < 0.3 * strata.size[members].sum() + 20_000:
        return [members]
    return [members[single], members[~single]]


def _by_size(size: np.ndarray, members: np.ndarray, tight: bool) -> list[np.ndarray]:
    """Split `members` by size, where the padding saved outweighs a compilation."""
    size = _of(size, members)
    smallest, largest = vectors.ends(size)
    widths = [rung(largest)]
    if tight:
        widths = sorted({_fine_rung(x) for x in np.flatnonzero(np.bincount(size)).tolist()})[::-1]
    while not tight and smallest <= (half := rung((widths[-1] + 1) // 2)) < widths[-1]:
        widths.append(half)
    if len(widths) == 1:
        return [members]
    rows = vectors.total(size)
    fitting = [*np.cumsum(np.bincount(size, minlength=widths[0] + 1))[widths].tolist(), 0]

    @cache
    def cheapest(first: int, compilation: float) -> tuple[float, tuple[int, ...]]:
        """The cost and the widths that hold every stratum of at most `widths[first]` rows."""
        if fitting[first] == 0:
            return 0.0, ()
        rests = ((k, *cheapest(k, compilation)) for k in range(first + 1, len(fitting)))
        return min(
            (
                compilation + widths[first] * (fitting[first] - fitting[k]) + cost,
                (widths[first], *own),
            )
            for k, cost, own in rests
        )

    # Mostly a share of the work, so that more strata of the same kind get the same buckets.
    # The share grows with the range of sizes, which keeps the buckets few.
    compilation = min(0.05 * max(len(widths), 3), 0.22) * rows + 50_000
    cost, edges = cheapest(0, compilation)
    while tight and cost - compilation * len(edges) > _MOST_PADDED * rows:
        cost, more = cheapest(0, compilation := compilation / 1.2)
        if len(more) > max(_MOST_SHAPES, rows // _MANY_ROWS):
            break
        edges = more
    return [members[(size <= top) & (size > bottom)] for top, bottom in pairwise((*edges, 0))]


def _is_tight(strata: Strata) -> bool:
    """Whether to fit shapes closely to a long tail. That takes many, which only many rows repay."""
    smallest, largest = vectors.ends(size := strata.of_used(strata.size))
    return largest > 16 * smallest and vectors.total(size) >= _MANY_ROWS


def _strata_per_tile(shape: Shape, members: int, small: bool, computation: Computation) -> int:
    if computation.batch_size is not None:
        return min(computation.batch_size, power_of_two(members))
    values_per_row = shape.columns + shape.scratch
    rows = max(
        _SMALL_TILE_ROWS // (2 if shape.kernel == "roots" else 1), min(32 * shape.width, 2048)
    )
    if not small:
        rows = int(np.clip(_CPU_TILE_VALUES // shape.columns, 1024, _CPU_TILE_ROWS))
        most = (computation.hardware.tile_values or 0) // values_per_row
        while 4 * rows <= min(most, members * shape.width):
            rows *= 4
    if shape.max_cases is not None:
        stored = (shape.max_cases + 1) * (min(shape.columns, shape.width) + 1)
        cached, most = (values // stored for values in _RECURSION_VALUES)
        rows = min(
            rows, most, rows if computation.hardware.memory else max(cached, 24 * shape.width)
        )
    # Vector registers run across strata, and hold four.
    least = 4 if not small and shape.max_cases is None and 4 * shape.width <= 2 * rows else 1
    count = max(rows // shape.width, least)
    if shape.accelerated and count >= 8 * 1024:  # or XLA would pad a copy for each matrix product
        return count // 1024 * 1024
    # An odd multiple of 8 fills vector registers, and keeps columns out of each other's cache sets.
    return count if count < 16 else (count // 8 | 1) * 8
