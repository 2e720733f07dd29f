import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse

import jclogit
from jclogit.data import limits
from tests.oracles import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
ROWS = np.arange(40_000)
LARGE = np.broadcast_to(np.int8(1), (40_000, 3_000)), ROWS % 2, ROWS // 2


def printed(code):
    command = [sys.executable, "-W", "ignore", "-c", code]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=100).stdout


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_containers_limit(monkeypatch, tmp_path, line, file):
    for name, content in {"proc/self/cgroup": line, f"sys/fs/cgroup/{file}": 8 * 10**8}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(limits, "SYSTEM", tmp_path)
    with pytest.raises(ValueError, match=r"container or job leaves 0.8 GB. Pass a memory-mapped"):
        jclogit.fit(*LARGE)
    with pytest.raises(ValueError, match=r"A path over 2,000,000 columns .* container"):
        jclogit.penalized_path(sparse.eye_array(40_000, 2_000_000), *LARGE[1:])


def test_ulimit():
    code = """
import resource, numpy, jclogit
resource.setrlimit(resource.RLIMIT_DATA, (3 * 10**9, resource.RLIM_INFINITY))
rows = numpy.arange(400_000)
try:
    jclogit.fit(numpy.broadcast_to(1, (400_000, 2_000)), rows % 2, rows // 2)
except ValueError as error:
    print(error)
"""
    assert "ulimit leaves" in printed(code)


def test_a_forked_child_is_told_to_spawn():
    code = """
import functools, multiprocessing, jclogit
job = functools.partial(jclogit.fit, [1, 0] * 3 + [0, 1], [1, 0] * 4, [0, 0, 1, 1, 2, 2, 3, 3])
job()
for way in ("fork", "spawn"):
    with multiprocessing.get_context(way).Pool(1) as pool:
        try:
            print(round(pool.apply(job).odds_ratios()[0, 0], 6))
        except RuntimeError as error:
            print(error)
with multiprocessing.get_context("fork").Pool(1) as pool:
    training = pool.apply_async(jclogit.fit_predictor, job.args, {"predictor": min, "start": 0.0})
    try:
        training.get(60)
    except RuntimeError as error:
        print(error)
"""
    first, second, third = printed(code).splitlines()
    assert "get_context('spawn')" in first and second == "3.0" and third == first
