"""Make a study's tiles, on the host or on the device that holds its covariates."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np

from jclogit.aliases import AnyArray
from jclogit.data import scratch
from jclogit.data.arrays import aligned_zeros, namespace
from jclogit.data.limits import check_memory
from jclogit.data.matrix import Matrix
from jclogit.data.strata import Strata
from jclogit.settings import where_it_is
from jclogit.streams import map_in_streams
from jclogit.tiles import gathering
from jclogit.tiles.entries import Centres, Entries, Split
from jclogit.tiles.gathering import Outcomes, Sent, Sides, Spans, is_led, places
from jclogit.tiles.layout import FEWEST_ENTRIES, Shape, Slot, power_of_two
from jclogit.tiles.nonzeros import Nonzeros, centred, filled, less_first_rows
from jclogit.tiles.sending import in_chunks
from jclogit.tiles.tile import Tile

Room = tuple[np.ndarray, AnyArray]  # for a tile's dense columns and their centres


@dataclass(frozen=True)
class Stored:
    """Tiles that were made once, in memory, in a scratch file or on a device."""

    tiles: dict[int, Tile]
    extents: dict[int, np.ndarray]
    on_disk: bool

    def __reduce__(self) -> tuple[object, ...]:
        return Stored, (*jax.device_get((self.tiles, self.extents)), self.on_disk)

    def fetch(self, keys: tuple[int, ...]) -> None:
        """Take these tiles off their device, if that is where they were made."""
        self.tiles.update({key: jax.device_get(self.tiles[key]) for key in keys})

    def tile(self, slot: Slot) -> Tile:
        tile = self.tiles[slot.key]
        scratch.forget_pages(scratch.mappings([tile.X] * self.on_disk))
        return tile


@dataclass(frozen=True)
class Packer:
    """Makes tiles on demand, with the columns `(X - centre) @ transform`."""

    X: Matrix
    strata: Strata
    dtype: np.dtype
    transform: np.ndarray | None
    split: Split | None = None
    sent: Sent | None = None  # its columns, if they are on a device
    # Of each tile made so far, [2, p]: the largest centred magnitudes, and roughly the uncentred.
    extents: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def on_device(self) -> bool:
        return self.X.on_device or self.sent is not None

    def store(self, slots: list[Slot], streams: int | None) -> Stored:
        if self.X.on_disk:
            file = scratch.Scratch()
            made = map_in_streams(lambda slot: jax.tree.map(file.keep, self.tile(slot)), slots)
        else:
            shapes = Counter(slot.shape for slot in slots)
            values = sum(n * s.values * (1 + 1 / s.width) for s, n in shapes.items())
            check_memory(values * self.dtype.itemsize, "Packing the data")
            blocks = {shape: self._room(shape, count) for shape, count in shapes.items()}
            rooms = [(slot, next(blocks[slot.shape])) for slot in slots]
            made = map_in_streams(lambda job: self.tile(*job), rooms, streams)
        return Stored(
            {slot.key: tile for slot, tile in zip(slots, made)}, self.extents, self.X.on_disk
        )

    def tile(self, slot: Slot, room: Room | None = None) -> Tile:
        if self.on_device:
            return self._on_device(slot)
        shape, strata, used = slot.shape, self.strata, len(slot.members)
        (X, centre), entries = room or next(self._room(shape, 1)), None
        rows, mask = where = places(strata, slot)
        if self.split is None:
            # Stratum by stratum, so that grouped rows are read in the order in which they lie.
            values = self.X.take(rows.T).swapaxes(1, 2)
            out, sides = X[: len(values), :, :used], Sides.of(self._outcomes, rows, shape)
            own = centre[:, :used]
            extent = gathering.centred(values, mask, sides, out, self.transform, centre=own)[2]
        else:
            entries, centre, extent = self._mixed(self.split, shape, rows, mask, X[..., :used])
        self.extents[slot.key] = extent
        weight, pad = strata.weight(slot.members), partial(padded, shape=shape)
        tile = gathering.assembled(X, centre, self._outcomes, where, weight, shape, pad)
        return replace(tile, entries=entries)

    def _on_device(self, slot: Slot) -> Tile:
        shape, strata = slot.shape, self.strata
        # Spare strata have no rows, and point at real ones: others could hold NaN.
        spare = shape.strata - len(slot.members)
        members = np.pad(slot.members, (0, spare), "edge") if spare else slot.members
        spans = Spans.of(strata, members, is_led(strata, shape))
        spans.size[len(slot.members) :] = 0
        weight = padded(strata.weight(slot.members), shape)
        columns = self.sent or Sent(self.X.parts)
        with where_it_is(columns.dense[0]):
            tile, self.extents[slot.key] = gathering.on_device(
                columns,
                *self._sent,
                spans,
                weight,
                self.transform,
                shape=shape,
                dtype=self.dtype,
            )
        return tile

    @property
    def _outcomes(self) -> Outcomes:
        return Outcomes(self.strata.y, self.strata.trials, self.strata.offset)

    @cached_property
    def _sent(self) -> tuple[jax.Array | None, Outcomes]:
        (device,) = (self.sent or Sent(self.X.parts)).dense[0].devices()
        return jax.tree.map(partial(in_chunks, device=device), (self.strata.order, self._outcomes))

    def _mixed(
        self,
        split: Split,
        shape: Shape,
        rows: np.ndarray,
        mask: np.ndarray,
        X: np.ndarray,
    ) -> tuple[Entries, Centres, np.ndarray]:
        """Fill `X` with the dense columns; and give the entries, every centre and the extents."""
        values, first = split.X_sparse.rows(rows.T[mask.T]), self.strata.trials is not None
        count, transform, more = len(split.sparse), None, None
        found, own = (
            less_first_rows(values, mask)
            if first
            else centred(Nonzeros.of(values, mask), mask, count)
        )
        if self.transform is not None:
            transform = self.transform[np.ix_(split.dense, split.dense)]
            more = (
                found.matrix(mask.size, count) @ self.transform[np.ix_(split.sparse, split.dense)]
            )
            more = more.reshape(*mask.T.shape, len(split.dense)).T
            scale = self.transform.diagonal()[split.sparse]
            found = found._replace(value=found.value * scale[found.column])
        dense = split.X_dense.take(rows.T).swapaxes(1, 2)
        sides = Sides.of(self._outcomes, rows, shape)
        _, centre, extent = gathering.centred(dense, mask, sides, X, transform, more)
        return gathering.with_entries(found, own, centre, extent, split[:2], shape, self.dtype)

    def _room(self, shape: Shape, count: int) -> Iterator[Room]:
        X = aligned_zeros(count, (shape.columns - shape.sparse, *shape[1:3]), self.dtype)
        dense = (count, len(self.X.names) * (self.split is None), shape.strata)
        return zip(X, np.zeros(dense, self.dtype if self.dtype.kind == "i" else float))


def narrowed(tile: Tile, columns: np.ndarray, room: int) -> Tile:
    """With only some of its dense columns, followed by spare ones."""
    if isinstance(tile.X, jax.Array):
        with where_it_is(tile.X):
            spare = (0, room - len(columns)), (0, 0), (0, 0)
            return replace(tile, X=jnp.pad(tile.X[columns], spare), centre=None)
    (X,) = aligned_zeros(1, (room, *tile.mask.shape), tile.X.dtype)
    tile.X.take(columns, 0, X[: len(columns)], "clip")
    return replace(tile, X=X, centre=None)


def thinned(tiles: list[Tile], wanted: np.ndarray) -> list[Tile]:
    """With only the entries in the `wanted` columns, and room for at most twice the most."""

    def kept(tile: Tile) -> AnyArray:
        own = tile.entries
        assert own is not None
        with where_it_is(own.value):
            mask = namespace(own.value).asarray(wanted)[own.column] & (own.value != 0)
            return Nonzeros(own.value, own.column, own.place).where(mask), int(mask.sum())

    found, counts = zip(*map_in_streams(kept, tiles))
    most = max(power_of_two(max(counts)), FEWEST_ENTRIES)

    def thin(tile: Tile, found: Nonzeros) -> Tile:
        own = tile.entries
        assert own is not None
        room = min(most, len(own.value))
        with where_it_is(own.value):
            value, column, place = (x[:room] for x in found)
            own = replace(
                own,
                value=filled(value, None, room, dtype=value.dtype),
                column=filled(column, value != 0, room, own.columns),
                place=filled(place, value != 0, room, tile.mask.size),
            )
        return replace(tile, entries=own, centre=None)

    return map_in_streams(lambda job: thin(*job), list(zip(tiles, found)))


def padded(x: AnyArray, shape: Shape) -> AnyArray:
    """`[..., members] -> [..., S]`."""
    if isinstance(x, jax.Array):
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, shape.strata - x.shape[-1])])
    (result,) = aligned_zeros(1, (*x.shape[:-1], shape.strata), x.dtype)
    result[..., : x.shape[-1]] = x
    return result
