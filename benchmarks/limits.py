"""What this device can do at best."""

from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.measure import once
from jclogit.settings import own_settings
from jclogit.tiles.hardware import choose_hardware


def device_limits() -> tuple[float, float]:
    """The bytes per second of a plain read, and the operations per second of a matrix product."""
    hardware = choose_hardware()
    with own_settings(hardware.devices[0]):
        side = 2_000 if hardware.shares_memory else 8_192
        tall = jnp.ones((16 * side, side), hardware.dtype)
        square = jnp.ones((side, side), hardware.dtype)
        reads = [jax.jit(jnp.sum), jax.jit(lambda x: x @ x[0])]
        product = jax.jit(lambda x: jnp.matmul(x, x, precision="highest"))

        def best(job: Any, x: Any) -> float:
            return min(once(lambda: job(x).block_until_ready())[0] for _ in range(6))

        return tall.nbytes / min(best(read, tall) for read in reads), 2 * side**3 / best(
            product, square
        )


def floor(rows: int, p: int, bandwidth: float, arithmetic: float) -> float:
    """Seconds to read X, write a copy and read that once, and to form one symmetric information."""
    return 3 * 8 * rows * p / bandwidth + rows * p * (p + 1) / arithmetic
