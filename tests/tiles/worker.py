"""One of the two processes that test_processes.py starts. It prints a line of JSON per fit."""

import json
import os
import sys
import warnings

import jax
import numpy as np
import pandas as pd

import jclogit
from jclogit.likelihood.conditional import Likelihood
from tests.oracles import large_study


def problems():
    """Each as the arguments of `fit`, and the rows that the first process holds."""
    X, y, strata = large_study(strata=24_000, p=3)
    first = strata < 23_700  # the other process has so few rows that it counts as small
    yield "ordinary", {"X": X, "y": y, "strata": strata, "cluster": strata // 10}, first
    X, y, strata, first = X[-2_000:], y[-2_000:], strata[-2_000:], first[-2_000:]
    control = ~y & (strata % 50 == 0)
    columns = [
        X[:, 0] * first,  # constant in one process
        np.where(first, X[:, 1], X[:, 2]),  # with the next, collinear in each but not in both
        np.where(first, X[:, 1], -X[:, 2]),
        X[:, 0] * first + np.where(first, X[:, 1], X[:, 2]),  # aliased
        np.where(first, control, y & (strata % 50 == 0)),  # separates in each, but not in both
        1e9 * (~y & (strata % 70 == 1) & ~first),  # separates
    ]
    yield "degenerate", {"X": np.column_stack(columns), "y": y, "strata": strata}, first
    yield "one has nothing", {"X": X, "y": y & first, "strata": strata}, first
    yield "split", {"X": X, "y": y, "strata": strata}, np.arange(len(y)) % 2 == 0
    yield "bad input", {"X": np.where(first[:, None], X, np.inf), "y": y, "strata": strata}, first
    frame = pd.DataFrame({"x": X[:, 0], "case": y, "set": strata})
    yield "knots", {"formula": "case ~ ns(x, df=2) + strata(set)", "data": frame}, first
    frame = frame.assign(z=np.where(first, strata % 7, 10 + X[:, 1]))  # matched in one process only
    yield "effects", {"formula": "case ~ x + x:z + strata(set)", "data": frame}, first


def outcome(arguments):
    try:
        with warnings.catch_warnings(action="ignore"):
            result = (jclogit.clogit if "formula" in arguments else jclogit.fit)(**arguments)
    except (ValueError, RuntimeError) as error:
        return str(error)
    if "formula" in arguments:
        return [*result.effect("z", at={"x": [1]}).estimate, *result.span("z")[::2]]
    return [*result.params, *result.bse, result.llf, result.llnull, result.nobs, result.converged]


if __name__ == "__main__":
    address = f"127.0.0.1:{sys.argv[1]}"
    process = int(sys.argv[2])
    jax.distributed.initialize(
        address,
        2,
        process,
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=10,
        initialization_timeout=120,
    )
    for name, arguments, first in problems():
        own = {
            key: x if isinstance(x, str) else x[first == (process == 0)]
            for key, x in arguments.items()
        }
        print(json.dumps([name, outcome(own)]), flush=True)
    if process == 1:
        Likelihood.evaluate = lambda *_, **__: os._exit(1)
    X, y, strata = large_study(strata=50)
    print(
        json.dumps(["death", outcome({"X": X, "y": y, "strata": strata + 50 * process})]),
        flush=True,
    )
    os._exit(0)
