"""The headline benchmark: whole fits, from NumPy arrays to standard errors, beside every peer."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import measure, peers
from benchmarks.measure import seconds
from benchmarks.workloads import WORKLOADS, Workload

# The peers stop sooner than we do, and xlogit's errors come from a numerical Hessian.
_AGREEMENT = 0.02  # in standard errors


def ours(workload: Workload, method: str, folder: Path) -> dict[str, Any]:
    """Runs in a fresh process, so that the first call compiles and starts the device."""
    import jclogit.fitting

    data = peers.read(folder)
    if method == "cached":
        jclogit.cache_compilations(folder / "cache")
        return {"first": measure.once(lambda: jclogit.fit(*data).bse)[0]}

    def job(data: Any = data) -> np.ndarray:
        result = jclogit.fit(*data, method=method)
        return np.r_[result.params, result.bse]

    compilations = measure.compilation_log()
    with measure.peak_memory() as peak:
        first, answer = measure.once(job)
        memory = peak()
    result = {"first": first, "memory": memory, "answer": answer.tolist()}
    result["seconds"] = measure.typical(job, repeats=9)
    if method == "auto":
        compilations.clear()
        job(workload.generate(0.7, seed=1))
        result |= {"recompiled": len(compilations), "X": data.X.nbytes / 1e6, "shape": data.X.shape}
    return result


def chosen(name: str, args: argparse.Namespace) -> Workload:
    workload = WORKLOADS[name].nearby(args.nearby) if args.nearby else WORKLOADS[name]
    return workload._replace(strata=round(workload.strata * args.scale))


def compare(name: str, contenders: list[str], args: argparse.Namespace) -> dict[str, Any]:
    data, limit = chosen(name, args).generate(), args.limit
    one_case = np.bincount(data.strata, data.y).max() == 1
    with tempfile.TemporaryDirectory() as folder:
        peers.write(data, Path(folder))
        child = [name, "--scale", args.scale, "--nearby", args.nearby, "--child"]
        results = {"jclogit": measure.fresh("fits", *child, "auto", folder)}
        measure.fresh("fits", *child, "cached", folder)  # which fills the cache
        results["jclogit"]["cached"] = measure.fresh("fits", *child, "cached", folder)["first"]
        for other in contenders:
            if other == "recursion":
                command = [sys.executable, "-m", "benchmarks.fits", *child, other, folder]
                results[other] = measure.in_process(command, 1.5 * limit)
            elif one_case or other not in peers.ONE_CASE_ONLY:
                results[other] = peers.run(other, Path(folder), limit)
    answer = np.array(results["jclogit"]["answer"])
    for result in results.values():
        if "answer" in result:
            gap = abs(np.array(result.pop("answer")) - answer) / np.tile(
                answer[len(answer) // 2 :], 2
            )
            result["gap"] = float(gap.max())
            if not result["gap"] <= _AGREEMENT:
                result["note"] = "no answer" if np.isnan(result["gap"]) else "disagrees"
    return results


def fastest_peer(row: dict[str, Any]) -> str | None:
    answered = [peer for peer in peers.PEERS if peer in row and "note" not in row[peer]]
    return min(answered, key=lambda peer: row[peer]["seconds"], default=None)


def report(results: dict[str, Any], contenders: list[str]) -> None:
    def cell(result: dict[str, Any] | None) -> str:
        if result is None:
            return "n/a"
        return result.get("note") or f"{seconds(result['seconds'])}, {result['memory']:.0f} MB"

    rows = []
    for name, row in results.items():
        us, peer = row["jclogit"], fastest_peer(row)
        best = row[peer]["seconds"] if peer else None
        ratios = [f"{best / us[key]:.1f}×" if best else "" for key in ("seconds", "first")]
        times = (seconds(us[key]) for key in ("seconds", "first", "cached"))
        memory = f"{us['memory']:.0f} MB (X: {us['X']:.0f})"
        rows.append(
            [
                name,
                *times,
                f"{peer} {seconds(best)}" if best else "none",
                *ratios,
                memory,
                us["recompiled"],
            ]
        )
    header = ["Workload", "Compiled", "First call", "With the cache", "Fastest peer", "Ratio"]
    measure.print_table([*header, "Ratio, first call", "Peak memory", "Recompiled"], rows)
    others = [
        [name, *(cell(row.get(other)) for other in contenders)] for name, row in results.items()
    ]
    measure.print_table(["Workload", *contenders], others)


def report_floors(results: dict[str, Any]) -> None:
    from benchmarks.limits import device_limits, floor

    limits = device_limits()
    floors = [floor(*row["jclogit"]["shape"], *limits) for row in results.values()]
    above = [
        f"{row['jclogit']['seconds'] / least:.0f}×" for row, least in zip(results.values(), floors)
    ]
    label = f"At {limits[0] / 1e9:.0f} GB/s and {limits[1] / 1e9:.0f} GFLOP/s"
    measure.print_table([label, *results], [["Floor", *map(seconds, floors)], ["Above it", *above]])


def chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7.5, 3.4), layout="constrained")
    ax = figure.subplots()
    series = {
        "jclogit, compiled": lambda row: row["jclogit"]["seconds"],
        "jclogit, first call": lambda row: row["jclogit"]["first"],
        "fastest peer": lambda row: row[peer]["seconds"] if (peer := fastest_peer(row)) else np.nan,
    }
    for (label, time), style in zip(
        series.items(), ({"c": "C0"}, {"c": "C0", "mfc": "w"}, {"c": "C3"})
    ):
        ax.plot([time(row) for row in results.values()], list(results), "o", label=label, **style)
    ax.set(xscale="log", xlabel="Seconds, from arrays to standard errors")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.invert_yaxis()
    ax.grid(color="0.92")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    everyone = ["recursion", *peers.PEERS]
    parser.add_argument("--against", nargs="*", default=everyone, choices=everyone)
    parser.add_argument("--limit", type=float, default=45, help="seconds for each peer's process")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of strata")
    parser.add_argument("--nearby", type=int, default=0, metavar="SEED", help="to draw the shapes")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(ours(chosen(args.workloads[0], args), args.child[0], Path(args.child[1]))))
        return
    contenders = [name for name in args.against if name == "recursion" or peers.installed(name)]
    results = {}
    for name in args.workloads:
        print(f"{name}...", file=sys.stderr)
        results[name] = compare(name, contenders, args)
    print(measure.machine(), end="\n\n")
    report(results, contenders)
    report_floors(results)
    if not args.nearby:
        chart(results, measure.save("fits", results).with_suffix(".png"))
    if any(r.get("note") == "disagrees" for row in results.values() for r in row.values()):
        sys.exit("Some answers disagree.")


if __name__ == "__main__":
    main()
