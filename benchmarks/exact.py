"""Exact inference, beside R's `mantelhaen.test`."""

import numpy as np

from benchmarks import measure, peers
from benchmarks.measure import print_table, seconds
from benchmarks.workloads import Data
from jclogit import exact


def sets_of_five(sets: int, beta: list[float]) -> Data:
    rng = np.random.default_rng(0)
    X = 1.0 * (rng.random((5 * sets, len(beta))) < 0.3)
    case = (X @ beta + rng.gumbel(size=len(X))).reshape(sets, 5).argmax(1)
    return Data(X, (case[:, None] == np.arange(5)).ravel(), np.arange(len(X)) // 5)


def analyse(data: Data) -> list[float]:
    result = exact.infer(*data, term=0)
    return [result.pvalue, *np.exp([result.estimate, *result.conf_int()])]


def one_exposure() -> None:
    rows = []
    for ratio in (1.2, 2):
        data = sets_of_five(50_000, [np.log(ratio)])
        ours, (pvalue, *ratios) = measure.once(lambda data=data: analyse(data))
        r = peers.r_job("mantelhaen", data)
        if "answer" in r:
            np.testing.assert_allclose(pvalue, r["answer"][0], rtol=1e-6, atol=1e-300)
        peer = r.get("note") or f"{seconds(r['seconds'])}, {r['seconds'] / ours:.0f}×"
        rows.append([ratio, "{:.4f} ({:.4f} to {:.4f})".format(*ratios), seconds(ours), peer])
    print_table(["True odds ratio, 50,000 sets", "Estimate", "Time", "mantelhaen.test"], rows)


def nuisance() -> None:
    data = sets_of_five(200, [0.7, 0.3, -0.3, 0.5])
    with measure.peak_memory() as peak:
        row = [seconds(measure.once(lambda: analyse(data))[0]), f"{peak():,.0f} MB"]
    print_table(["200 sets, three binary nuisance terms", "Peak memory"], [row])


if __name__ == "__main__":
    measure.run_sections(__doc__, {"one_exposure": one_exposure, "nuisance": nuisance})
