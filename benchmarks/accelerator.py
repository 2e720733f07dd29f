"""Whole fits and single passes on JAX's default device, beside this machine's CPU.

It prints a table to send us, and writes benchmarks/results/accelerator.json and accelerator.png. It
needs no R.
"""

import argparse
from typing import Any

import jax
import numpy as np

import jclogit.fitting
from benchmarks import measure
from benchmarks.limits import device_limits
from benchmarks.measure import once, print_table, seconds, typical
from benchmarks.workloads import WORKLOADS, Between, Data, Workload, one, quarter
from jclogit.settings import own_settings
from jclogit.tiles.hardware import choose_hardware


def sweep(rows: int) -> dict[str, Workload]:
    def shape(n: int, p: int = 10, cases: Any = one, share: float = 1) -> Workload:
        return Workload(max(int(share * rows) // n, 1), p, Between(n, n), cases)

    return {
        "n 5, m 1, p 10, 1/100 of the rows": shape(5, share=0.01),
        "n 5, m 1, p 10, 1/10 of the rows": shape(5, share=0.1),
        "n 5, m 1, p 10": shape(5),
        "n 2, m 1, p 10": shape(2),
        "n 50, m 1, p 10": shape(50),
        "n 5, m 1, p 2": shape(5, 2),
        "n 5, m 1, p 100": shape(5, 100, share=0.1),
        "n 12, m 3, p 10": shape(12, cases=quarter, share=0.1),
        "n 100 to 300, m n/4, p 10": WORKLOADS["frequency"]._replace(strata=max(rows // 2_000, 1)),
        "n 4,000, m 1,000, p 10": shape(4_000, cases=quarter, share=0.1),
    }


def generate(workload: Workload) -> tuple[Data, Data, int]:
    """At most about a million distinct rows, and those repeated up to the workload's size."""
    size = workload.sizes(np.random.default_rng(0), 100).mean()
    copies = int(np.ceil(workload.strata * size / 10**6))
    X, y, strata = part = workload.generate(1 / copies)
    labels = strata + (strata[-1] + 1) * np.arange(copies)[:, None]
    return part, Data(np.tile(X, (copies, 1)), np.tile(y == 1, copies), labels.ravel()), copies


def timed(
    data: Data, dtype: str, expected: jclogit.Result, copies: int, bandwidth: float
) -> dict[str, Any]:
    """Every fit is checked: the data are copies of a part, whose maximum is theirs too."""
    hardware, errors = choose_hardware(), []

    def fit(X: Any, devices: str | None = None) -> jclogit.Result:
        result = jclogit.fit(X, data.y, data.strata, dtype=dtype, devices=devices)
        errors.append(abs((result.params - expected.params) / expected.bse).max())
        errors.append(abs(result.bse * copies**0.5 / expected.bse - 1).max())
        return result

    jax.clear_caches()  # the reference fit may have compiled this shape
    first, result = once(lambda: fit(data.X))
    likelihood, theta = result._data.full, result._data.solution.theta
    times = {"first": first, "pass": typical(lambda: likelihood.evaluate(theta), 9, 2)}
    del result
    with own_settings(hardware.devices[0]):
        read = likelihood.tiles.rows * likelihood.tiles.columns * likelihood.dtype.itemsize
        likelihood, there = None, jax.device_put(data.X).block_until_ready()
    times["device"] = typical(lambda: fit(there))
    there = None
    times["host"] = times["cpu"] = typical(lambda: fit(data.X))
    if not hardware.shares_memory:
        fit(data.X, "cpu")
        times["cpu"] = typical(lambda: fit(data.X, "cpu"))
    assert max(errors) < (1e-7 if dtype == "float64" else 0.01), max(errors)
    return {
        "dtype": dtype,
        "rows": len(data.y),
        **times,
        "rows_per_second": len(data.y) / times["pass"],
        "bandwidth_share": read / times["pass"] / bandwidth,
        "error": float(max(errors)),
    }


def plot(results: list[dict[str, Any]], title: str, path: Any) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 5), layout="constrained")
    ax = figure.subplots()
    for dtype in sorted({result["dtype"] for result in results}):
        own = [result for result in results if result["dtype"] == dtype]
        ax.plot([r["rows_per_second"] for r in own], [r["shape"] for r in own], "o", label=dtype)
    ax.set(xscale="log", xlabel="Rows per second: value, gradient and information", title=title)
    ax.invert_yaxis()
    ax.grid(color="0.9")
    ax.legend()
    figure.savefig(path, dpi=130)


def main() -> None:
    hardware = choose_hardware()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows",
        type=int,
        default=2 * 10**6 if hardware.shares_memory else 10**8,
        help="of the largest shapes; a tenth as many with several cases",
    )
    args, results = parser.parse_args(), []
    bandwidth, arithmetic = device_limits()
    for name, workload in sweep(args.rows).items():
        part, data, copies = generate(workload)
        expected = jclogit.fit(*part, devices="cpu")
        for dtype in sorted({hardware.dtype.name, "float32"}, reverse=True):
            results.append({"shape": name, **timed(data, dtype, expected, copies, bandwidth)})
            # Saved after every shape, so that an interrupted run keeps its completed results.
            path = measure.save(
                "accelerator", {"bandwidth": bandwidth, "arithmetic": arithmetic, "passes": results}
            )
    machine = measure.machine()
    print(machine, f"\nMeasured: {bandwidth / 1e9:,.0f} GB/s, {arithmetic / 1e9:,.0f} GFLOP/s\n")
    titles = {
        "first": "First fit",
        "host": "Fit, host X",
        "device": "Fit, device X",
        "cpu": "Fit on the CPU",
        "pass": "Pass",
    }
    rows = [
        [
            *(r["shape"], r["dtype"], f"{r['rows']:,}"),
            *(seconds(r[key]) for key in titles),
            f"{r['bandwidth_share']:.0%}",
        ]
        for r in results
    ]
    print_table(["Shape", "dtype", "Rows", *titles.values(), "Of bandwidth"], rows)
    plot(results, f"{machine['device']}, JAX {machine['jax']}", path.with_suffix(".png"))


if __name__ == "__main__":
    main()
