"""Run a peer on a data set, in a process of its own."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.measure import in_process, once, peak_memory
from benchmarks.workloads import Data

R_PEERS = {"coxph.fit": "survival", "clogit": "survival", "Epi": "Epi"}
PEERS = [*R_PEERS, "statsmodels", "xlogit"]
ONE_CASE_ONLY = {"coxph.fit", "xlogit"}


@cache
def r_has(package: str) -> bool:
    command = ["Rscript", "-e", f"library({package})"]
    return (
        bool(shutil.which("Rscript"))
        and not subprocess.run(command, capture_output=True).returncode
    )


def installed(peer: str) -> bool:
    return r_has(R_PEERS[peer]) if peer in R_PEERS else find_spec(peer) is not None


def write(data: Data, folder: Path) -> None:
    for name, values in data._asdict().items():
        np.ascontiguousarray(values.T, np.float64).tofile(folder / f"{name}.bin")


def read(folder: Path) -> Data:
    X, y, strata = (np.fromfile(folder / f"{name}.bin") for name in Data._fields)
    return Data(X.reshape(-1, len(y)).T.copy(), y.astype(int), strata.astype(int))


def run_r(job: str, folder: Path, limit: float | None = None) -> dict[str, Any]:
    return in_process(["Rscript", Path(__file__).with_suffix(".R"), job, folder], limit)


def r_job(
    job: str, data: Data, needs: str = "survival", limit: float = 120, **numbers: Any
) -> dict[str, Any]:
    """One of the further jobs in peers.R. Without R, or past the limit, its `seconds` are NaN."""
    with tempfile.TemporaryDirectory() as folder:
        write(data, Path(folder))
        for name, values in numbers.items():
            np.asarray(values, float).tofile(Path(folder, f"{name}.bin"))
        return {"seconds": np.nan} | (run_r(job, Path(folder), limit) if r_has(needs) else {})


def run(peer: str, folder: Path, limit: float) -> dict[str, Any]:
    """`seconds`, `memory` and `answer`: coefficients, then standard errors. Or a `note`."""
    if peer in R_PEERS:
        return run_r(peer, folder, limit)
    return in_process([sys.executable, "-m", "benchmarks.peers", peer, folder], limit)


def _statsmodels(data: Data) -> Callable[[], np.ndarray]:
    from statsmodels.discrete.conditional_models import ConditionalLogit

    def job() -> np.ndarray:
        result = ConditionalLogit(data.y, data.X, groups=data.strata).fit(method="newton", disp=0)
        return np.r_[result.params, result.bse]

    return job


def _xlogit(data: Data) -> Callable[[], np.ndarray]:
    from xlogit import MultinomialLogit

    # It needs choice sets of one size, with the extra rows marked unavailable.
    size = np.bincount(data.strata)
    available = (np.arange(size.max()) < size[:, None]).ravel()
    X = np.zeros((len(available), data.X.shape[1]))
    y = np.zeros(len(available), int)
    X[available], y[available] = data.X, data.y
    ids, alts = np.divmod(np.arange(len(available)), size.max())
    names = [f"x{j}" for j in range(X.shape[1])]

    def job() -> np.ndarray:
        model = MultinomialLogit()
        model.fit(
            X, y, names, alts, ids, avail=None if available.all() else 1 * available, verbose=0
        )
        return np.r_[model.coeff_, model.stderr]

    return job


if __name__ == "__main__":
    job = {"statsmodels": _statsmodels, "xlogit": _xlogit}[sys.argv[1]](read(Path(sys.argv[2])))
    with peak_memory() as peak:
        first, answer = once(job)
        times, memory = [first], peak()
    while len(times) < 5 and sum(times) < 4:
        times.append(once(job)[0])
    print(json.dumps({"seconds": median(times), "memory": memory, "answer": answer.tolist()}))
