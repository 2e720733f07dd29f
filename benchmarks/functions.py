"""The JAX functions, beside the log-space scan that one would otherwise write."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jclogit.fitting
from benchmarks import measure
from benchmarks.measure import print_table, seconds

SHAPES = [(100_000, 10, 3), (1_000, 200, 50), (10, 5_000, 1_000)]
_NEVER = -1e30  # -inf would make the gradient NaN


def scan_table(eta: jax.Array, m: int) -> tuple[jax.Array, jax.Array]:
    """log e_k of all the rows, and of the rows before each."""

    def add_row(e: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.logaddexp(e, jnp.append(_NEVER, e[:-1]) + x), e

    return jax.lax.scan(add_row, jnp.full(m + 1, _NEVER, eta.dtype).at[0].set(0), eta)


def scan_sample(key: jax.Array, eta: jax.Array, m: int) -> jax.Array:
    def choose(left: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        x, before, noise = row
        case = (left > 0) & (noise < x + before[left - 1] - before[left])
        return left - case, case

    rows = eta, scan_table(eta, m)[1], jax.random.logistic(key, eta.shape, eta.dtype)
    return jax.lax.scan(choose, m, rows, reverse=True)[1]


def compare(strata: int, n: int, m: int, dtype: str) -> list[str]:
    key = jax.random.key(0)
    eta = jax.random.normal(key, (strata, n), dtype)
    jobs = [
        jax.value_and_grad(lambda eta: jclogit.log_esp(eta, m).sum()),
        jax.value_and_grad(lambda eta: jax.vmap(partial(scan_table, m=m))(eta)[0][:, m].sum()),
        lambda eta: jclogit.sample(key, eta, m),
        lambda eta: jax.vmap(partial(scan_sample, m=m))(jax.random.split(key, strata), eta),
    ]
    programs = [jax.jit(job).lower(eta).compile() for job in jobs]
    ours, theirs, *draws = (program(eta) for program in programs)
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-9 if dtype == "float64" else 0.02)
    assert all((cases.sum(1) == m).all() for cases in draws)
    times = [
        measure.typical(lambda run=run: jax.block_until_ready(run(eta)), 9, 2) for run in programs
    ]
    memory = " / ".join(
        f"{run.memory_analysis().temp_size_in_bytes / 1e6:.0f}" for run in programs[:2]
    )
    gradient, sampling = ([seconds(a), f"{b / a:.1f}×"] for a, b in (times[:2], times[2:]))
    return [f"{strata:,}, {n:,}, {m:,}", dtype, *gradient, f"{memory} MB", *sampling]


def functions() -> None:
    rows = []
    for dtype in ("float32", "float64"):
        with jax.enable_x64(dtype == "float64"):
            rows += [compare(*shape, dtype) for shape in SHAPES]
    header = ["Strata, n, m", "dtype", "Value and gradient", "Ratio", "Memory, ours / scan"]
    print_table([*header, "Sample", "Ratio"], rows)


if __name__ == "__main__":
    measure.run_sections(__doc__, {"functions": functions})
