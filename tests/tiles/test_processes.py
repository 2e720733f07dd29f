import json
import os
import socket
import subprocess
import sys

import numpy as np
from numpy.testing import assert_allclose

from tests.oracles import ROOT
from tests.tiles.worker import outcome, problems

# Gloo otherwise listens on the address of the host's name.
LOOPBACK = """
import functools, runpy
from jax._src.lib import xla_client
xla = xla_client._xla
make = xla.make_gloo_tcp_collectives
xla.make_gloo_tcp_collectives = functools.partial(make, hostname="127.0.0.1")
runpy.run_module("tests.tiles.worker", run_name="__main__")
"""


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    commands = [[sys.executable, "-c", LOOPBACK, str(port), str(process)] for process in range(2)]
    workers = [
        subprocess.Popen(c, stdout=subprocess.PIPE, text=True, cwd=ROOT, env=environment)
        for c in commands
    ]
    try:
        lines = [worker.communicate(timeout=240)[0].splitlines() for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (
        dict(json.loads(line) for line in own if line.startswith('["')) for own in lines
    )

    for name, arguments, _ in list(problems())[:3]:
        np.testing.assert_array_equal(first[name], second[name])
        assert_allclose(first[name], outcome(arguments), rtol=1e-9)
    assert first["effects"] == second["effects"] and np.isfinite(first["effects"]).all()
    assert_allclose(first["effects"], outcome(list(problems())[-1][1]), rtol=1e-9)
    assert np.isnan(first["degenerate"][3]) and first["degenerate"][5] == -np.inf
    assert np.isfinite(first["degenerate"]).sum() == 12
    for found in (first, second):
        assert "stratum is split between processes, such as" in found["split"]
        assert "infinite value" in found["bad input"]
        assert "different columns, factor levels or knots" in found["knots"]
    assert first["bad input"].startswith("Process 1 left the fit")
    # Either the exchange fails, or JAX's own heartbeat ends the process first.
    assert "Lost contact" in first["death"] if "death" in first else workers[0].returncode != 0
