"""The devices that a fit runs on, and how arrays reach them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from jclogit.aliases import Devices, PyTree
from jclogit.settings import refuse_forked
from jclogit.streams import cores
from jclogit.tiles import processes

T = TypeVar("T")

_TILE_VALUES = 2**27  # on an accelerator: 1 GB in float64, so that a launch costs little beside it


@dataclass(frozen=True)
class Hardware:
    devices: tuple[jax.Device, ...]
    memory: int | None  # the bytes that each device can use; None if it uses the host's
    distributed: bool = False

    def __reduce__(self) -> tuple[object, ...]:
        return choose_hardware, ()  # another process has other devices

    @property
    def shares_memory(self) -> bool:
        return self.memory is None

    @property
    def name(self) -> str:
        kind = "CPU" if self.devices[0].platform == "cpu" else self.devices[0].device_kind
        each = kind if len(self.devices) == 1 else f"{len(self.devices)} x {kind}"
        return f"{each} in each of {jax.process_count()} processes" if self.distributed else each

    def batch(self, load: int, on_cpu: int = 0) -> int:
        """How many problems of so many values fit in one pass, of `on_cpu` values there."""
        return int(
            np.clip((self.tile_values or on_cpu) // load, 1, 64 if self.shares_memory else 1024)
        )

    def in_use(self, device: jax.Device) -> int:
        """The bytes that anything in this process holds there."""
        return (device.memory_stats() or {}).get("bytes_in_use", 0)

    @property
    def tile_values(self) -> int | None:
        return None if self.memory is None else min(_TILE_VALUES, self.memory // (8 * 32))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.devices[0].platform == "tpu" else np.float64)

    @property
    def streams(self) -> int:
        return cores() if self.shares_memory and self.mesh is None else 1

    @cached_property
    def mesh(self) -> jax.sharding.Mesh | None:
        return jax.sharding.Mesh(np.array(self.devices), "tiles") if len(self.devices) > 1 else None

    def place(self, trees: list[PyTree]) -> PyTree:
        """Put each tree on its own device. With several, they are shards of a new first axis."""
        if self.mesh is None:
            return trees[0] if self.shares_memory else jax.device_put(trees[0], self.devices[0])
        sharding = jax.NamedSharding(self.mesh, jax.P("tiles"))

        def shard(*leaves: np.ndarray) -> jax.Array:
            spare = [np.zeros(leaves[0].shape, leaves[0].dtype)] * (len(self.devices) - len(leaves))
            filled = [*leaves, *spare]
            shards = jax.device_put([leaf[None] for leaf in filled], list(self.devices))
            return jax.make_array_from_single_device_arrays(
                (len(filled), *leaves[0].shape), sharding, shards
            )

        return jax.tree.map(shard, *trees)

    def replicate(self, tree: PyTree) -> PyTree:
        if self.mesh is None:
            return self.place([tree])
        return jax.device_put(tree, jax.NamedSharding(self.mesh, jax.P()))

    def unstack(self, tree: PyTree) -> list[PyTree]:
        """Each device's part of a result."""
        if self.mesh is None:
            return [tree]
        return [jax.tree.map(lambda x, k=k: x[k], tree) for k in range(len(self.devices))]

    def gather(self, value: T) -> list[T]:
        """`value` from every process that takes part."""
        return processes.gather(value) if self.distributed else [value]


class Computation(NamedTuple):
    """The choices that change only rounding."""

    hardware: Hardware
    dtype: np.dtype
    recursion: bool = False
    batch_size: int | None = None

    @classmethod
    def on(cls, devices: Devices | None) -> "Computation":
        hardware = choose_hardware(devices)
        return cls(hardware, hardware.dtype)

    def for_prediction(self) -> "Computation":
        """In float64, on the same devices of this process; or on its CPU, if they have none."""
        hardware = replace(self.hardware, distributed=False)
        hardware = (
            hardware
            if hardware.dtype == np.float64
            else choose_hardware(jax.local_devices(backend="cpu")[0])
        )
        return Computation(hardware, hardware.dtype)


def choose_hardware(devices: Devices | None = None, distributed: bool | None = False) -> Hardware:
    refuse_forked()
    if distributed and jax.process_count() == 1:
        raise ValueError(
            "distributed=True needs several processes: call jax.distributed.initialize."
        )
    chosen = _devices(devices)
    memory = None
    if chosen[0].platform != "cpu":
        memory = min((device.memory_stats() or {}).get("bytes_limit", 2**33) for device in chosen)
    return Hardware(chosen, memory, jax.process_count() > 1 if distributed is None else distributed)


def one_device(devices: Devices | None, job: str) -> Hardware:
    if len((hardware := choose_hardware(devices)).devices) > 1:
        raise ValueError(f"{job} runs on one device. Name it, as in devices=jax.devices()[0].")
    return hardware


def _devices(given: Devices | None) -> tuple[jax.Device, ...]:
    if given is None:
        default = jax.default_device.value
        return (
            default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0],
        )
    if isinstance(given, str):
        try:
            given = jax.local_devices(backend=None if given == "all" else given)
        except RuntimeError as error:
            raise ValueError(f"devices={given!r} is not available: {error}") from None
    chosen = tuple(given) if isinstance(given, list | tuple) else (given,)
    local = all(
        isinstance(d, jax.Device) and d.process_index == jax.process_index() for d in chosen
    )
    if not (
        chosen
        and local
        and len(set(chosen)) == len(chosen)
        and len({d.platform for d in chosen}) == 1
    ):
        raise ValueError(
            "devices must be 'all', a platform such as 'gpu', or distinct devices of one platform "
            "from jax.local_devices()."
        )
    return chosen
