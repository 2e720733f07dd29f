"""Penalized paths beside glmnet, and screening beside a loop over R's `clogit`."""

import jax
import numpy as np
from scipy import sparse
from scipy.special import softmax

import jclogit.fitting
from benchmarks import measure, peers
from benchmarks.measure import first_and_later, once, print_table, seconds
from benchmarks.workloads import Data

_LIMIT = 50


def with_cases(X: np.ndarray, rng: np.random.Generator) -> Data:
    """Sets of 1:4, with effects on the first twenty columns."""
    eta = X[:, :20] @ np.resize([0.4, -0.4, -0.3, 0.3], 20)
    case = (eta + rng.gumbel(size=len(eta))).reshape(-1, 5).argmax(1)
    return Data(X, (case[:, None] == np.arange(5)).ravel(), np.arange(len(eta)) // 5)


def violation(data: Data, alphas: np.ndarray, params: np.ndarray) -> float:
    """The worst of the lasso's optimality conditions along a path."""
    chance = softmax((params @ data.X.T).reshape(len(alphas), -1, 5), axis=2).reshape(
        len(alphas), -1
    )
    pull = (data.y - chance) @ data.X / data.y.sum()
    l1 = alphas[:, None]
    return float(np.where(params != 0, abs(pull - l1 * np.sign(params)), abs(pull) - l1).max())


def paths() -> None:
    rows = []
    for sets, p in ((1_000, 200), (10_000, 2_000)):
        rng = np.random.default_rng(0)
        X = rng.standard_normal((5 * sets, p))
        X[:, 1::2] = X[:, 1::2] > 0.5
        data = with_cases(X, rng)
        jax.clear_caches()
        first, later, path = first_and_later(
            lambda data=data: jclogit.penalized_path(*data, standardize=False)
        )
        ours = violation(data, path.alphas, path.params)
        rows.append(
            [
                f"{sets:,}, {p:,}",
                "jclogit",
                f"{ours:.0e}",
                f"{seconds(later)}; first call {seconds(first)}",
                "",
            ]
        )
        for name, thresh in (("glmnet by default", 1e-7), ("glmnet, thresh 1e-12", 1e-12)):
            # glmnet divides the log-likelihood by the rows.
            r = peers.r_job(
                "glmnet", data, "glmnet", _LIMIT, thresh=thresh, **{"lambda": path.alphas / 5}
            )
            if "answer" in r:
                worst = violation(data, path.alphas, np.reshape(r["answer"], (-1, p)))
                ratios = f"{r['seconds'] / later:.1f}×; first call {r['seconds'] / first:.1f}×"
                rows.append(["", name, f"{worst:.0e}", seconds(r["seconds"]), ratios])
            elif "note" in r:
                rows.append(["", name, "", f"{r['note']} at {_LIMIT} s", ""])
    print_table(["Sets, p", "", "Worst condition", "Time", "Ratio"], rows)


def sparse_path() -> None:
    rng = np.random.default_rng(0)
    X = sparse.random_array((500_000, 10_000), density=0.002, format="csr", random_state=rng)
    X.data[:] = 1
    data = with_cases(X, rng)
    with measure.peak_memory() as peak:
        time, path = once(lambda: jclogit.penalized_path(*data))
        row = [seconds(time), f"{peak():,.0f} MB", f"{path.n_nonzero[-1]:,}", path.converged.all()]
    print_table(
        ["100,000 sets, 10,000 sparse columns", "Peak memory", "Last support", "Converged"], [row]
    )


def screening() -> None:
    rng = np.random.default_rng(0)
    covariates, y, strata = with_cases(rng.standard_normal((50_000, 20)), rng)
    covariates = covariates[:, :3]
    frequency = np.geomspace(0.001, 0.4, 10_000).astype(np.float32)
    G = np.concatenate(
        [rng.random((1_000, 10_000), np.float32) < frequency for _ in range(50)]
    ).view(np.int8)
    first, later, result = first_and_later(
        lambda: jclogit.screen(G, y, strata, covariates=covariates)
    )
    some = result.tidy().reset_index().dropna(subset="std_error")[:5]
    r = peers.r_job("screen", Data(np.c_[covariates, G[:, some.index]], y, strata))
    if "answer" in r:
        np.testing.assert_allclose(some.estimate, r["answer"], atol=1e-6)
    loop = r["seconds"] / 5 * 10_000
    row = [
        seconds(later),
        seconds(first),
        f"{loop:,.0f} s",
        f"{loop / later:,.0f}×",
        f"{loop / first:,.0f}×",
    ]
    print_table(
        ["10,000 exposures, compiled", "First call", "R's loop", "Ratio", "Ratio, first call"],
        [row],
    )


if __name__ == "__main__":
    measure.run_sections(__doc__, {"paths": paths, "sparse": sparse_path, "screening": screening})
