"""Run a compiled function on tiles: in threads on a CPU, and on the devices that hold them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from itertools import islice
from typing import TypeVar

import jax
import numpy as np

from jclogit.aliases import AnyArray, PyTree
from jclogit.settings import own_settings
from jclogit.streams import in_streams, map_in_streams
from jclogit.tiles.hardware import Computation
from jclogit.tiles.layout import Shape, Slot
from jclogit.tiles.packing import Packer, Stored
from jclogit.tiles.residence import Shelf, make_room
from jclogit.tiles.tile import Tile

R = TypeVar("R")
TileFunction = Callable[..., PyTree]  # of a tile, then arguments for all tiles, then its own
Beside = Callable[[Slot], PyTree]  # an argument that differs from tile to tile
Launch = tuple[Slot, ...]  # tiles that run at once, one on each device
Options = tuple[tuple[str, object], ...]  # for the compiler
Results = Iterator[tuple[Launch, PyTree]]

# XLA would split each loop between threads, which only trade cache lines when no core is idle.
_ONE_THREAD = "xla_disable_hlo_passes", "cpu-parallel-task-assigner"
_WIDE_VECTORS = "xla_cpu_prefer_vector_width", 512  # where there are any; the default is 256
_SMALL_VALUES = 2**16
_RUN_BYTES = 2**22
_compiled = cache(jax.jit)


@dataclass(frozen=True)
class Launcher:
    source: Packer | Stored
    slots: list[Slot]
    computation: Computation
    whole: "Launcher | None" = None  # if these slots are a sample of its own

    @classmethod
    def of(
        cls, packer: Packer, slots: list[Slot], computation: Computation, stored: bool
    ) -> "Launcher":
        """Unless `stored`, tiles are made anew on each pass."""
        if not (stored and packer.on_device):
            source = packer.store(slots, streams_for(slots)) if stored else packer
            return cls(source, slots, computation)
        launcher = cls(made := Stored({}, packer.extents, False), slots, computation)

        def make(launch: Launch) -> None:
            with own_settings(computation.hardware.devices[0]):
                made.tiles.update({slot.key: packer.tile(slot) for slot in launch})
                launcher._placed(launch)

        # The first sends what they all need. The rest go one by one, if not all may fit.
        roomy = make_room(computation.hardware, 16 * sum(slot.shape.values for slot in slots))
        map_in_streams(make, launcher._launches[:1])
        map_in_streams(make, launcher._launches[1:], None if roomy else 1)
        return launcher

    def __reduce__(self) -> tuple[object, ...]:
        return Launcher, (self.source, self.slots, self.computation)

    def sum(self, function: TileFunction, args: tuple, beside: Sequence[Beside]) -> PyTree:
        hardware = self.computation.hardware

        def total(results: Results) -> PyTree:
            parts = (part for _, part in results)
            # A device adds up large results best, but only the host is sure to have float64.
            if hardware.shares_memory or self.computation.dtype != np.float64:
                found = _sum_on_host(parts)
            else:
                found = to_host(fold(_compiled(add), parts))
            return found if hardware.mesh is None else jax.tree.map(lambda x: x.sum(0), found)

        return fold(add, iter(self._run(total, function, args, beside)))

    def fold(
        self,
        combine: Callable[[PyTree, PyTree], PyTree],
        function: TileFunction,
        args: tuple,
        beside: Sequence[Beside],
    ) -> PyTree:
        """The tiles' results, combined in NumPy as they come."""
        shares = self._run(
            lambda results: fold(combine, (part for _, part in self._by_slot(results))),
            *(function, args, beside),
        )
        return fold(combine, iter(shares))

    def each(
        self,
        then: Callable[[Slot, PyTree], R],
        function: TileFunction,
        args: tuple,
        beside: Sequence[Beside] = (),
    ) -> list[R]:
        """What `then` makes of each tile's result, in NumPy."""

        def consume(results: Results) -> list[R]:
            return [then(slot, part) for slot, part in self._by_slot(results)]

        return [part for share in self._run(consume, function, args, beside) for part in share]

    def _by_slot(self, results: Results) -> Iterator[tuple[Slot, PyTree]]:
        for launch, parts in results:
            yield from zip(launch, self.computation.hardware.unstack(to_host(parts)))

    def _run(
        self,
        consume: Callable[[Results], R],
        function: TileFunction,
        args: tuple,
        beside: Sequence[Beside],
    ) -> list[R]:
        hardware = self.computation.hardware
        cast = partial(jax.tree.map, partial(_cast, dtype=self.computation.dtype))
        args = cast(args)

        def stream(launches: Iterator[Launch]) -> R:
            def start(launch: Launch) -> tuple[Launch, PyTree]:
                own = beside and hardware.place([cast([x(s) for x in beside]) for s in launch])
                compiled = _program(function, hardware.mesh, self._options[launch[0].shape])
                return launch, compiled(self._placed(launch), shared, own)

            with own_settings(hardware.devices[0]):
                shared = hardware.replicate(args)
                return consume(self._paced(map(start, launches)))

        return in_streams(stream, self._launches, self._streams)

    @cached_property
    def _streams(self) -> int:
        return streams_for(self.slots) or self.computation.hardware.streams

    @cached_property
    def _options(self) -> dict[Shape, Options]:
        """A sample's tiles get those that they have in the whole, and so the same programs."""
        if self.whole:
            return self.whole._options
        shapes = {slot.shape for slot in self.slots}
        most = max(sum(slot.shape.values for slot in self.slots) / 2, _SMALL_VALUES)
        if not self.computation.hardware.shares_memory:
            return dict.fromkeys(shapes, ())
        return {s: (_WIDE_VECTORS, *[_ONE_THREAD] * (s.values <= most)) for s in shapes}

    @cached_property
    def _launches(self) -> list[Launch]:
        """The first of every shape comes first, so that the streams compile them side by side."""
        by_shape, size = defaultdict(list), len(self.computation.hardware.devices)
        for slot in self.slots:
            by_shape[slot.shape].append(slot)
        launches = [
            (k > 0, tuple(same[k : k + size]))
            for same in by_shape.values()
            for k in range(0, len(same), size)
        ]
        return [launch for _, launch in sorted(launches, key=lambda pair: pair[0])]

    @cached_property
    def resident(self) -> Shelf:
        rescue = self.source.fetch if isinstance(self.source, Stored) else lambda _: None
        return self.whole.resident if self.whole else Shelf(self.computation.hardware, rescue)

    def _placed(self, launch: Launch) -> Tile:
        if (found := self.resident.get(_key(launch))) is not None:
            return found
        tiles = [self.source.tile(slot) for slot in launch]
        in_memory = isinstance(self.source, Stored) and not self.source.on_disk
        wanted = in_memory or not self.computation.hardware.shares_memory
        return self.resident.place(_key(launch), tiles, wanted)

    def _paced(self, results: Results) -> Results:
        """Launch tiles in runs and wait once for each run: a wait costs as much as a small tile."""
        if len(self._launches) == 1:
            yield from results
        for first in results:
            size = sum(x.nbytes for x in jax.tree.leaves(first[1]))
            # Tiles that are sent for this pass alone must not pile up on their device.
            held = self.computation.hardware.shares_memory or all(
                _key(launch) in self.resident.tiles for launch in self._launches
            )
            run = [first, *islice(results, min(_RUN_BYTES // max(size, 1), 63) if held else 1)]
            jax.block_until_ready(run[-1][1])
            yield from run


def _key(launch: Launch) -> tuple[int, ...]:
    return tuple(slot.key for slot in launch)


def streams_for(slots: list[Slot]) -> int | None:
    """1 if threads would cost more than they save."""
    return 1 if sum(slot.shape.values for slot in slots) <= _SMALL_VALUES else None


def add(a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: x + y, a, b)


@cache
def _program(
    function: TileFunction, mesh: jax.sharding.Mesh | None, options: Options
) -> TileFunction:
    def on_tile(tile: Tile, shared: tuple, own: tuple) -> PyTree:
        return function(tile, *shared, *own)

    def on_shard(tile: Tile, shared: tuple, own: tuple) -> PyTree:
        tile, own = jax.tree.map(lambda x: x[0], (tile, own))
        return jax.tree.map(lambda x: x[None], on_tile(tile, shared, own))

    if mesh is None:
        return jax.jit(on_tile, compiler_options=dict(options))
    each, every = jax.P(*mesh.axis_names), jax.P()
    return jax.jit(
        jax.shard_map(
            on_shard, mesh=mesh, in_specs=(each, every, each), out_specs=each, check_vma=False
        )
    )


def _cast(x: AnyArray, dtype: np.dtype) -> np.ndarray:
    x = x if isinstance(x, jax.Array) else np.asarray(x)
    return x.astype(dtype, copy=False) if x.dtype.kind == "f" else x


def to_host(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: _cast(np.asarray(x), np.dtype(np.float64)), tree)


def fold(combine: Callable[[PyTree, PyTree], PyTree], parts: Iterator[PyTree]) -> PyTree:
    parts = (part for part in parts if part is not None)
    first = next(parts, None)
    return None if first is None else reduce(combine, parts, first)


def _sum_on_host(parts: Iterator[PyTree]) -> PyTree:
    """In float64, and in place: the streams take turns at the interpreter lock for this."""
    leaves, structure = jax.tree.flatten(to_host(next(parts, None)))
    totals = [np.array(leaf) for leaf in leaves]
    for part in parts:
        for total, leaf in zip(totals, jax.tree.leaves(part)):
            total += np.asarray(leaf)
    return jax.tree.unflatten(structure, totals)
