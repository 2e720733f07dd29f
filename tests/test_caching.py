"""Compiled code outlives its process."""

import os
import subprocess
import sys

import pytest

import jclogit
from tests.oracles import ROOT

PROGRAM = """
import sys, jax, jclogit
jax.numpy.ones(3) + 1  # JAX has compiled before it is told
jclogit.cache_compilations(sys.argv[1])
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
result = jclogit.fit([1, 0] * 3 + [0, 1], [1, 0] * 4, [0, 0, 1, 1, 2, 2, 3, 3])
print(round(result.odds_ratios()[0, 0], 6), *(x.split("/")[-1] for x in events))
"""


def test_a_second_process_compiles_only_truncated_entries(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    command = [sys.executable, "-c", PROGRAM, tmp_path / "new"]
    first, second = (subprocess.check_output(command, cwd=ROOT, text=True).split() for _ in "12")
    assert first[0] == second[0] == "3.0"
    assert "cache_misses" in first and "cache_hits" in second and "cache_misses" not in second

    entries = list((tmp_path / "new").glob("*-cache"))
    for path in entries:
        os.truncate(path, 100)
    third = subprocess.run(command, cwd=ROOT, text=True, capture_output=True)
    assert third.stdout.startswith("3.0") and "Error reading" not in third.stderr
    assert entries and all(path.stat().st_size > 100 for path in entries)


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_a_shared_directory_is_refused(tmp_path):
    tmp_path.chmod(0o777)
    with pytest.raises(PermissionError, match="Name a new directory"):
        jclogit.cache_compilations(tmp_path)
