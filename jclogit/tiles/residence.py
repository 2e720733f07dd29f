"""Which tiles stay on a device between passes. All the fits in a process share one budget."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from threading import RLock
from weakref import WeakValueDictionary

import jax

from jclogit.tiles.hardware import Hardware
from jclogit.tiles.tile import Tile

_SHARE = 0.6  # of a device's memory, which leaves the rest for a kernel's own arrays

_lock, _clock = RLock(), count()
_shelves = WeakValueDictionary[int, "Shelf"]()


Key = tuple[int, ...]


class Shelf:
    """One study's tiles on their devices. Any can be dropped, and sent again when it is needed."""

    def __init__(self, hardware: Hardware, rescue: Callable[[Key], None]) -> None:
        """`rescue` is called for tiles that cannot stay, as the host may have no copy."""
        self.tiles: dict[Key, Tile] = {}
        self.sizes: dict[Key, int] = {}  # bytes on each device
        self.hardware, self.rescue, self.used = hardware, rescue, next(_clock)
        if not hardware.shares_memory:
            with _lock:
                _shelves[self.used] = self

    def get(self, key: Key) -> Tile | None:
        self.used = next(_clock)
        return self.tiles.get(key)

    def place(self, key: Key, tiles: list[Tile], wanted: bool) -> Tile:
        """Send one tile to each device, and keep them there if they are `wanted` and fit."""
        bare = [replace(tile, centre=None) for tile in tiles]
        if self.hardware.shares_memory:
            placed = self.hardware.place(bare)
            return self.tiles.setdefault(key, placed) if wanted else placed
        born_there = isinstance(tiles[0].X, jax.Array)
        size = sum(x.nbytes for x in jax.tree.leaves((tiles if born_there else bare)[0]))
        with _lock:
            fits, placed = make_room(self.hardware, size, self), self.hardware.place(bare)
            if fits:
                self.tiles[key], self.sizes[key] = placed, size
            else:
                self.rescue(key)
        return placed


def make_room(hardware: Hardware, size: int, asking: Shelf | None = None) -> bool:
    """For so many bytes on each device, at the cost of the studies that have been idle longest.

    The one that is `asking` loses nothing: its passes go round in a circle, so each tile would be
    dropped just before its turn.
    """
    with _lock:
        shelves = sorted(_shelves.values(), key=lambda shelf: shelf.used)
        for device in hardware.devices:
            here = [shelf for shelf in shelves if device in shelf.hardware.devices]
            used = max(hardware.in_use(device), sum(sum(x.sizes.values()) for x in here))
            excess = used + size - _SHARE * (hardware.memory or 0)
            others = [shelf for shelf in here if shelf is not asking]
            if excess > sum(sum(shelf.sizes.values()) for shelf in others):
                return False
            for shelf in others:
                while excess > 0 and shelf.tiles:
                    shelf.rescue(key := shelf.tiles.popitem()[0])
                    excess -= shelf.sizes.pop(key)
    return True
