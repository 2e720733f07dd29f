"""The seam: map a function over a study's tiles, then sum it, sum it by cluster, or collect it.

Where the tiles live is hidden here: in memory or on disk, on the host or on devices, in one process
or in many. A compiled function takes `(tile, *args, *beside)`, and must be defined at module level
so that its compilation is found again.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import groupby
from typing import Literal, TypeVar

import jax
import numpy as np

from jclogit.aliases import PyTree, sparray
from jclogit.data.arrays import csr, sums_by
from jclogit.data.matrix import Block, Matrix
from jclogit.data.strata import Strata
from jclogit.settings import where_it_is
from jclogit.streams import in_streams, map_in_streams
from jclogit.tiles.entries import Entries, Split, log_steps
from jclogit.tiles.gathering import places
from jclogit.tiles.hardware import Computation
from jclogit.tiles.launching import Beside, Launcher, TileFunction, add, fold, streams_for
from jclogit.tiles.layout import SMALL_ROWS, Slot, Sparsity, plan, power_of_two, rung, with_entries
from jclogit.tiles.packing import Packer, Stored, narrowed, padded, thinned
from jclogit.tiles.sending import sent_split
from jclogit.tiles.tile import Sheet

R = TypeVar("R")
SheetFunction = Callable[..., PyTree]  # of a sheet, and then arguments for all of them

_PILOT_ENTRIES = 500  # of each sparse column


@dataclass(frozen=True)
class Tiles:
    """The informative strata, with the columns `(X - centre) @ transform` and some spare."""

    strata: Strata
    p: int
    transform: np.ndarray | None
    _rarest: int | None  # the fewest entries of a column, if there are sparse ones
    _launcher: Launcher

    @classmethod
    def pack(
        cls,
        X: Matrix,
        strata: Strata,
        computation: Computation,
        *,
        transform: np.ndarray | None = None,
        room: int = 0,
        stored: bool = True,
        sparse: Literal["paired", "unpaired", "never"] = "paired",
        folded: bool = True,
    ) -> "Tiles":
        """Unless `stored`, tiles are made anew on each pass. Each fits `room` columns beside it.

        Sparse columns that are `"unpaired"` give the information's diagonal in place of the whole.
        """

        def packed(split: Split | None) -> Tiles:
            sparsity = there = None
            if split:
                entries = strata.sums(each := split.X_sparse.row_nonzeros())
                if strata.trials is not None:
                    entries += each[strata.rows(strata.leader)] * (strata.size - 2)
                elif transform is None:
                    there = sent_split(split, computation.hardware)
                sparsity = Sparsity(len(split.sparse), entries, sparse == "paired")
            slots = plan(strata, len(X.names), computation, sparsity, room, folded)
            packer = Packer(X, strata, computation.dtype, transform, split, there)
            launcher = Launcher.of(packer, slots, computation, stored)
            return cls(strata, len(X.names), transform, split and split.rarest, launcher)

        tiles = packed(split := None if sparse == "never" else Split.of(X, computation, transform))
        if split and stored and len(lossy := tiles._lossy(split)):
            del tiles
            return packed(Split.of(X, computation, transform, lossy))
        return tiles

    def _lossy(self, split: Split) -> np.ndarray:
        """The sparse columns that an outlier, or a zero among timestamps, leaves so far from their
        centres that their information could cancel. Dense ones are centred better."""
        count, total = self.total(log_steps(split.X_sparse, self.strata))
        typical = np.exp(total / np.maximum(count, 1))
        if self.transform is not None:
            typical *= abs(self.transform.diagonal()[split.sparse])
        most = 1e4 if self.dtype == np.float64 else 100
        return split.sparse[(count > 0) & (self.extent[0, split.sparse] > most * typical)]

    def beside(self, X: Matrix, columns: int, stored: bool = True, sparse: bool = False) -> "Tiles":
        """Other covariates in the same places, whose `covariates` can go beside these tiles.

        They may stay `sparse`, and unpaired, if these tiles are not folded.
        """
        split = Split.of(X, self.computation) if sparse else None
        # Genotypes and indicators travel as small integers, which packs them four times as fast.
        narrow = all(part.dtype.itemsize == 1 for part in X.parts) and not (stored or split)
        dtype = np.dtype(np.int16) if narrow else self.dtype
        shape = {"columns": columns, "sparse": 0, "entries": 0, "order": "column"}
        if split:
            shape |= {"columns": len(X.names), "sparse": len(split.sparse)}
        slots = [Slot(own._replace(**shape), members) for own, members in self._slots]  # type: ignore[arg-type]
        if split:
            entries = self.strata.sums(split.X_sparse.row_nonzeros())
            alike = groupby(slots, lambda slot: slot.shape)
            slots = [x for _, same in alike for x in with_entries(list(same), entries, alike=True)]
        there = sent_split(split, self.computation.hardware)
        packer = Packer(X, replace(self.strata, offset=None), dtype, None, split, there)
        launcher = Launcher.of(packer, slots, self.computation, stored)
        return Tiles(self.strata, len(X.names), None, split and split.rarest, launcher)

    # What they are

    @property
    def computation(self) -> Computation:
        return self._launcher.computation

    @property
    def sparse(self) -> bool:
        return self._rarest is not None

    @property
    def dtype(self) -> np.dtype:
        return self.computation.dtype

    @property
    def columns(self) -> int:
        return self._slots[0].shape.columns if self._slots else self.p

    @cached_property
    def rows(self) -> int:
        """The rows in these tiles, padding included."""
        return int(self.total(sum(len(s.members) * s.shape.width for s in self._slots)))

    @cached_property
    def extent(self) -> np.ndarray:
        """Each column's largest centred magnitude, and roughly its largest uncentred one."""
        source = self._launcher.source
        map_in_streams(source.tile, [s for s in self._slots if s.key not in source.extents])
        return self.greatest(np.max([np.zeros((2, self.p)), *source.extents.values()], axis=0))

    @cached_property
    def unit(self) -> float:
        """The weight of a typical stratum."""
        weight = self.strata.weight()[self.strata.used] if self.strata.weighted else np.ones(1)
        return max(self._gather(float(np.median(weight)) if len(weight) else 0.0)) or 1.0

    def batch_room(self, values: int) -> tuple[int, int]:
        """How many problems fit in a pass, at `values` of X on a CPU; and how many such passes
        it takes at once to keep the cores busy."""
        hardware = self.computation.hardware
        most = hardware.batch(max(slot.shape.load for slot in self._slots), values)
        idle = len(self._slots) == 1 or streams_for(self._slots)
        return most, hardware.streams if idle else 1

    # Fewer of them

    def sample(self, rows: int = 0) -> "Tiles | None":
        """Evenly spaced tiles, with about `rows` or what a pilot fit needs; None if all are few.

        It is all of them if a part would know too little of a sparse column, or of a huge stratum.
        """
        total = len(self._slots)
        if self._rarest is not None:
            if self._rarest < 4 * _PILOT_ENTRIES or max(self._gather(total)) < 4:
                return self
            rows = self.rows * _PILOT_ENTRIES // self._rarest
        if max(self._gather(total)) < 4 or self.rows <= 4 * SMALL_ROWS:
            return None
        if 4 * max(self._gather(max((s.width for s, _ in self._slots), default=0))) > self.rows:
            return self
        count = 1 if total < 6 else 2 * min(max(total // 24, 1), 8)
        count = min(total, max(count, total * rows // self.rows))
        chosen = [self._slots[int((i + 0.5) * total / count)] for i in range(count)]
        return replace(self, _launcher=replace(self._launcher, slots=chosen, whole=self._launcher))

    def trimmed(self) -> "Tiles":
        """A lone tile can be mostly padding. For many passes, losing it is worth a compilation."""
        if len(self._slots) != 1 or self.sparse or not self.computation.hardware.shares_memory:
            return self
        (slot,), source = self._slots, self._launcher.source
        count = min(rung(len(slot.members)), slot.shape.strata)
        tile = jax.tree.map(lambda x: np.ascontiguousarray(x[..., :count]), source.tile(slot))
        slots = [Slot(slot.shape._replace(strata=count), slot.members)]
        source = Stored({slot.key: tile}, source.extents, False)
        return replace(self, _launcher=Launcher(source, slots, self.computation))

    def select(self, columns: np.ndarray) -> tuple["Tiles", np.ndarray]:
        """A copy for passes in which only these columns count, and their numbers in it.

        It has spare room, so that few shapes occur. Sparse tiles must be unpaired.
        """
        tiles = [self._launcher.source.tile(slot) for slot in self._slots]
        if self.sparse:
            wanted = np.bincount(columns, minlength=self.p) > 0
            copies, p = thinned(tiles, wanted), self.p
            shapes = [{"entries": len(tile.entries.value)} for tile in copies if tile.entries]
        else:
            room, p = max(power_of_two(len(columns)), 64), len(columns)
            copies = map_in_streams(lambda tile: narrowed(tile, columns, room), tiles)
            shapes, columns = [{"columns": room}] * len(tiles), np.arange(p)
        slots = [Slot(s._replace(**new), own) for (s, own), new in zip(self._slots, shapes)]  # type: ignore[arg-type]
        source = Stored(dict(zip(self._by_key, copies)), {}, False)
        return replace(self, p=p, _launcher=Launcher(source, slots, self.computation)), columns

    # Arguments that differ from tile to tile

    def by_stratum(self, values: np.ndarray, owner: np.ndarray | None = None) -> Beside:
        """`[..., strata] -> [..., S]`; or from the values of each stratum's `owner`."""

        def own(slot: Slot) -> np.ndarray:
            numbers = slot.members if owner is None else owner[slot.members]
            return padded(values[..., numbers], slot.shape)

        return own

    def covariates(self, slot: Slot) -> tuple[np.ndarray, Entries | None]:
        with np.errstate(invalid="ignore"):
            tile = self._launcher.source.tile(self._by_key[slot.key])
        return tile.X, tile.entries

    # Compiled functions

    def sum(self, function: TileFunction, *args: PyTree, beside: Sequence[Beside] = ()) -> PyTree:
        """The sum of a pytree of arrays over all tiles, in NumPy; None if there are no tiles."""
        return self.total(self._launcher.sum(function, args, beside))

    def sum_and_max(
        self, function: TileFunction, *args: PyTree, beside: Sequence[Beside] = ()
    ) -> tuple[PyTree, np.ndarray]:
        """Of results that are pairs: the sum of the first parts, and the greatest of the second."""
        sums, most = self._launcher.fold(
            lambda a, b: (add(a[0], b[0]), np.maximum(a[1], b[1])), function, args, beside
        )
        return self.total(sums), self.greatest(most)

    def sum_then(
        self,
        then: Callable[[PyTree, np.ndarray], PyTree],
        function: TileFunction,
        *args: PyTree,
        beside: Sequence[Beside] = (),
    ) -> PyTree:
        """The sum of `then(result, strata)`, run on the host on each tile's own strata."""

        def own(slot: Slot, part: PyTree) -> PyTree:
            return then(jax.tree.map(lambda x: x[..., : len(slot.members)], part), slot.members)

        return self.total(fold(add, iter(self._launcher.each(own, function, args, beside))))

    def sum_by_unit(
        self,
        then: Callable[[np.ndarray, np.ndarray], PyTree],
        function: TileFunction,
        *args: PyTree,
        width: int,
        beside: Sequence[Beside] = (),
    ) -> PyTree:
        """Sum results `[width, S]` by cluster, if there are any; then sum `then(totals, units)`."""
        unit, count = self.strata.units()
        if self.strata.cluster is None:
            return self.sum_then(lambda x, own: then(x, unit[own]), function, *args, beside=beside)
        each = self.per_stratum(function, *args, width=width, beside=beside)
        totals = np.array([np.bincount(unit, x, count)[:count] for x in each.T])
        return self.total(then(totals, np.arange(count)))

    def per_stratum(
        self, function: TileFunction, *args: PyTree, width: int, beside: Sequence[Beside] = ()
    ) -> np.ndarray:
        """Results `[width, S]` as `[strata, width]`, with zeros for the strata in no tile."""
        out = np.zeros((width, len(self.strata)))

        def write(slot: Slot, part: np.ndarray) -> None:
            out[:, slot.members] = part[..., : len(slot.members)]

        self._launcher.each(write, function, args, beside)
        return out.T

    def sum_and_collect(
        self, function: TileFunction, *args: PyTree, beside: Sequence[Beside] = ()
    ) -> tuple[PyTree, PyTree]:
        """Of results that are pairs: the sum of the first parts, and the second, `[..., S]`, with
        their axes reversed and a row for every stratum."""
        slots, results = zip(*self._launcher.each(lambda *x: x, function, args, beside))

        def collected(*parts: np.ndarray) -> np.ndarray:
            out = np.zeros((len(self.strata), *parts[0].T.shape[1:]))
            for slot, part in zip(slots, parts):
                out[slot.members] = part.T[: len(slot.members)]
            return out

        firsts, seconds = zip(*results)
        return self.total(fold(add, iter(firsts))), jax.tree.map(collected, *seconds)

    def per_row(self, function: TileFunction, *args: PyTree, out: np.ndarray) -> np.ndarray:
        """Write results `[n, S]`, laid out as in an unfolded tile, to the caller's rows."""

        def write(slot: Slot, part: np.ndarray) -> None:
            rows, mask = places(self.strata, slot)
            out[rows[mask]] = part[:, : rows.shape[1]][mask]

        self._launcher.each(write, function, args)
        return out

    def sparse_sums(self, function: TileFunction, *args: PyTree) -> sparray:
        """`[strata, p]`: the sum of each stratum's rows, weighted by the results `[n, S]`."""
        from scipy.sparse import vstack

        def sums(slot: Slot, part: np.ndarray) -> tuple[np.ndarray, sparray]:
            n, used = len(part), len(slot.members)
            each = sums_by(np.tile(np.arange(used), n), used, part[:, :used].ravel())
            return slot.members, each @ self._sheet(slot).X.T

        nothing = np.empty(0, int), csr((0, self.p))
        members, parts = zip(nothing, *self._launcher.each(sums, function, args))
        return sums_by(np.concatenate(members), len(self.strata)) @ vstack(parts, format="csr")

    def total(self, own: PyTree) -> PyTree:
        """A sum over all the strata, from the same sum over `self.strata`."""
        return fold(add, iter(self._gather(own)))

    def greatest(self, own: np.ndarray) -> np.ndarray:
        """Likewise for a maximum."""
        return np.max(self._gather(own), axis=0)

    def joined(self, own: list[R]) -> list[R]:
        """Likewise for a list."""
        return [item for part in self._gather(own) for item in part]

    # Functions of sheets. NumPy runs them, or they are compiled if the tile was made on a device

    def reduce(self, combine: Callable[[R, R], R], function: SheetFunction, *args: PyTree) -> R:
        def stream(slots: Iterator[Slot]) -> R:
            return fold(combine, (self._apply(function, args, slot) for slot in slots))

        own = fold(combine, iter(in_streams(stream, self._slots)))
        return fold(combine, iter(self._gather(own)))

    def search(
        self,
        then: Callable[[PyTree], Sequence[R]],
        enough: int,
        function: SheetFunction,
        *args: PyTree,
    ) -> list[R]:
        """What `then` finds in the results, tile after tile, until there is `enough`."""
        found: list[R] = []
        for slot in self._slots:
            found.extend(then(self._apply(function, args, slot)))
            if len(found) >= enough:
                break
        return self.joined(found)

    def mark(self, function: SheetFunction, *args: PyTree) -> np.ndarray:
        """The caller's rows that `function` marks, `[n, S]`."""
        marked = np.zeros(len(self.strata.y), bool)

        def write(slot: Slot) -> None:
            mask = self._apply(function, args, slot)[:, : len(slot.members)]
            some = np.flatnonzero(mask.any(0))
            rows, real = places(self.strata, Slot(slot.shape, slot.members[some]))
            marked[rows[mask[:, some] & real]] = True

        map_in_streams(write, self._slots)
        return marked

    def blocks(self) -> Iterator[Block]:
        """The rows as the caller had them."""
        inverse = None if self.transform is None else np.linalg.inv(self.transform.T)
        inverse = csr(inverse) if self.sparse and inverse is not None else inverse
        for slot in self._slots:
            sheet, (rows, mask) = self._sheet(slot), places(self.strata, slot)
            values = (sheet.X if inverse is None else inverse @ sheet.X) + sheet.spread(
                sheet.centre
            )
            yield (rows.ravel(), values) if mask.all() else (rows[mask], values[:, mask.ravel()])

    def blur(self) -> np.ndarray:
        """How far each column of `blocks` may be from a zero of the caller's, after whitening."""
        if self.transform is None:
            return np.zeros(self.p)
        reach = self.extent[0] @ abs(np.linalg.inv(self.transform))
        return np.finfo(self.dtype).eps ** 0.5 * reach

    @property
    def _slots(self) -> list[Slot]:
        return self._launcher.slots

    @cached_property
    def _by_key(self) -> dict[int, Slot]:
        return {slot.key: slot for slot in self._slots}

    def _gather(self, value: R) -> list[R]:
        return self.computation.hardware.gather(value)

    def _sheet(self, slot: Slot) -> Sheet:
        """On the host."""
        tile = self._launcher.source.tile(slot)
        tile = jax.device_get(tile) if isinstance(tile.X, jax.Array) else tile
        return tile.sheet(self.p, len(slot.members))

    def _apply(self, function: SheetFunction, args: tuple, slot: Slot) -> PyTree:
        if self.sparse:  # SciPy's arrays stay on the host
            return function(self._sheet(slot), *args)
        if not isinstance((tile := self._launcher.source.tile(slot)).X, jax.Array):
            return function(tile.sheet(self.p, len(slot.members)), *args)
        with where_it_is(tile.X):
            return jax.device_get(_on_sheets(function, self.p)(tile, *args))


@cache
def _on_sheets(function: SheetFunction, p: int) -> TileFunction:
    return jax.jit(lambda tile, *args: function(tile.sheet(p, tile.mask.shape[1]), *args))
