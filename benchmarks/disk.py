"""Fits to data on disk. The default size needs about 25 GB of scratch space."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jclogit.fitting
from benchmarks import measure
from benchmarks.measure import print_table, seconds
from benchmarks.workloads import Between, Data, Workload

_PART = Workload(200_000, 10, Between(5, 5))
_NAMES = [f"x{j}" for j in range(10)]
_SOURCES = ["in memory", "memory-mapped", "Parquet", "memory-mapped, shuffled"]


def write(folder: Path, millions: int) -> None:
    rows = millions * 10**6
    kinds = {"X": (float, (rows, 10)), "y": (bool, (rows,)), "strata": (np.int32, (rows,))}
    files = [
        np.lib.format.open_memmap(folder / f"{name}.npy", "w+", *kind)
        for name, kind in kinds.items()
    ]
    (folder / "parquet").mkdir()
    for part in range(millions):
        X, y, strata = _PART.generate(seed=part)
        data = Data(X, y == 1, (strata + part * _PART.strata).astype(np.int32))
        for file, values in zip(files, data):
            file[part * 10**6 :][: 10**6] = values
        table = pa.table([*X.T, data.y, data.strata], [*_NAMES, "y", "set"])
        pq.write_table(
            table, folder / "parquet" / f"{part:04}.parquet", use_dictionary=_NAMES[1::2]
        )


def shuffle(folder: Path) -> None:
    for name in Data._fields:
        values = np.load(folder / f"{name}.npy")
        np.save(folder / f"{name}.npy", values[np.random.default_rng(0).permutation(len(values))])


def run(source: str, folder: Path) -> dict[str, Any]:
    jclogit.fit(*_PART.generate(0.1))  # to leave compilation out
    mode = None if source == "in memory" else "r"
    arguments: list[Any] = [
        np.load(folder / f"{name}.npy", mmap_mode=mode) for name in Data._fields
    ]
    if source == "Parquet":
        arguments = [f"y ~ {' + '.join(_NAMES)} + strata(set)", folder / "parquet"]
    with measure.peak_memory() as peak:
        fit = jclogit.clogit if isinstance(arguments[0], str) else jclogit.fit
        time, result = measure.once(lambda: fit(*arguments))
        return {"seconds": time, "memory": peak(), "answer": [*result.params, *result.bse]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--millions", type=int, default=50, help="of rows, in sets of 1:4 with p = 10"
    )
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(run(args.child[0], Path(args.child[1]))))
        return
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), args.millions)
        for source in _SOURCES:
            if "shuffled" in source:
                shuffle(Path(folder))
            results[source] = measure.fresh("disk", "--child", source, folder)
            np.testing.assert_allclose(
                results[source]["answer"], results["in memory"]["answer"], rtol=1e-9
            )
    base = results["in memory"]["seconds"]
    rows = [
        [name, seconds(r["seconds"]), f"{r['seconds'] / base:.1f}×", f"{r['memory']:,.0f} MB"]
        for name, r in results.items()
    ]
    print(measure.machine(), end="\n\n")
    print_table(
        [f"{args.millions} million rows", "Time", "Of the in-memory time", "Peak memory"], rows
    )


if __name__ == "__main__":
    main()
