"""Compile every kernel for an H100, at the shapes that the planner picks. Nothing is run.

It needs the `cuda` extra, but no card. Bytes are the operands and results of every launch, on the
dearer side of a branch and once for a loop's body, as if the card had no cache.
"""

import argparse
import math
import os
import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import numpy as np
from jax.experimental import topologies

from benchmarks import kernels
from benchmarks.measure import once, print_table, seconds
from jclogit.data.strata import Strata
from jclogit.penalized.loss import BATCH
from jclogit.screening.scores import FEW
from jclogit.tiles.hardware import Computation, Hardware
from jclogit.tiles.layout import Sparsity, plan

_MEMORY = 84_929_347_584
_USABLE = int(0.75 * _MEMORY)  # what JAX takes by default
_H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": _MEMORY,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}

# Tiles may fill 60% of the usable memory, and two launches can be under way in the rest.
_MOST_TEMPORARIES = 0.2 * _USABLE
_MOST_SECONDS = 30
_MOST_PASS_BYTES = {"one case": 5, "many cases": 12}  # with the information, over the tile's X


class Design(NamedTuple):
    rows: int
    size: int
    cases: int
    p: int = 10
    nonzeros: int = 0  # in each row, if the columns are sparse
    table: bool = False
    recursion: bool = False


DESIGNS = {
    "one case": Design(100_000_000, 5, 1),
    "many cases": Design(100_000_000, 12, 3),
    "long strata": Design(100_000_000, 200, 50),
    "30 columns": Design(21_000_000, 5, 1, 30),
    "sparse": Design(10_000_000, 5, 1, 1_000, 5),
    "table": Design(10_000_000, 4, 100, table=True),
    "recursion": Design(10_000_000, 12, 3, recursion=True),
}


def calls(design: Design) -> Iterator[tuple[kernels.Call, int]]:
    """Each with the bytes of its tile's covariates."""
    count, hardware = design.rows // design.size, Hardware((jax.devices()[0],), _USABLE)

    def every(value: Any) -> np.ndarray:
        return np.broadcast_to(value, count)

    y = np.empty(0, int if design.table else bool)
    each = map(every, (0, design.size, design.cases, True))
    strata = Strata(y, None, *each, y if design.table else None)
    computation = Computation(hardware, np.dtype(float), design.recursion)
    features = (
        {"": 0} if design.table or design.recursion else {"": 0, "path": BATCH, "screen": FEW}
    )
    for only, room in features.items():
        entries = every(design.nonzeros * design.size)
        sparsity = Sparsity(design.p, entries, only != "path") if design.nonzeros else None
        shape = plan(strata, design.p, computation, sparsity, room)[0].shape
        found = kernels.calls(shape, float, hardware.batch(shape.load), only)
        if not (only or design.table or design.recursion):
            found = [*found, *kernels.preparing(shape)]
        yield from ((call, 8 * shape.values) for call in found)


def traffic(module: str) -> tuple[int, int]:
    """The bytes and the launches of a compiled module's text."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", module, re.S | re.M))

    def of(name: str) -> np.ndarray:
        total, sizes = np.zeros(2, int), {}
        for line in bodies[name].splitlines():
            own, types, kind, rest = re.search(r"%(\S+) = (.*?) ([a-z][\w-]*)\((.*)", line).groups()
            operands, called = (re.findall(r"%([\w.-]+)", x) for x in rest.split(")", 1))
            sizes[own] = sum(
                max(int(bits or 8) // 8, 1) * math.prod(map(int, filter(None, shape.split(","))))
                for bits, shape in re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", types)
            )
            if kind in ("fusion", "custom-call", "copy", "sort"):
                total += sum(sizes[x] for x in {own, *operands}), 1
            elif kind in ("while", "conditional", "call"):
                total += max((of(x) for x in called if x in bodies), key=tuple)
        return total

    moved, launches = of(re.search(r"^ENTRY %(\S+)", module, re.M)[1])
    return int(moved), int(launches)


def card() -> jax.NamedSharding:
    info = " ".join(f"{name}: {value}" for name, value in _H100.items())
    target = (
        f"gpu_device_info {{ {info} cuda_compute_capability {{ major: 9 }} }} "
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        "dnn_version_info { major: 9 minor: 7 } runtime_version { major: 13 }"
    )
    found = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    return jax.NamedSharding(jax.sharding.Mesh(found.devices, "card"), jax.P())


def compiled(function: Any, args: tuple[Any, ...], where: jax.NamedSharding) -> Any:
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), args)
    return jax.jit(function).lower(*args).compile()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", default=list(DESIGNS), help=", ".join(DESIGNS))
    parser.add_argument("--kernels", nargs="*", help="by name; all by default")
    args, rows, over = parser.parse_args(), [], []
    jax.config.update("jax_enable_x64", True)
    where = card()
    for design in args.designs:
        for (name, function, arguments), size in calls(DESIGNS[design]):
            if args.kernels and name not in args.kernels:
                continue
            time, program = once(partial(compiled, function, arguments, where))
            moved, launches = traffic(program.as_text())
            held = program.memory_analysis().temp_size_in_bytes
            figures = f"{size / 1e6:,.0f} MB", f"{moved / size:.1f}×", f"{held / 1e6:,.0f} MB"
            rows.append([design, name, *figures, launches, seconds(time)])
            print(*rows[-1], file=sys.stderr)
            most = _MOST_PASS_BYTES.get(design, np.inf) if name == "derivatives" else np.inf
            if held > _MOST_TEMPORARIES or time > _MOST_SECONDS or moved > most * size:
                over.append(f"{name} ({design})")
    print("Compiled for an H100, and not run.\n")
    print_table(["Design", "Kernel", "Tile", "Moved", "Temporaries", "Launches", "Compiling"], rows)
    if over:
        sys.exit(f"Over budget: {', '.join(over)}.")


if __name__ == "__main__":
    main()
