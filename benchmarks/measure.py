"""Clocks, memory, compilations and tables.

`import jclogit` defers loading JAX, so benchmarks import `jclogit.fitting` before any clock starts.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).parent.parent
_STATUS = Path("/proc/self/status")


def once(job: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


def typical(job: Callable[[], Any], repeats: int = 5, budget: float = 4.0) -> float:
    """The median of up to `repeats` runs, fewer once they have taken `budget` seconds."""
    times = [once(job)[0]]
    while len(times) < repeats and sum(times) < budget:
        times.append(once(job)[0])
    return median(times)


def megabytes(field: str) -> float:
    """A figure from Linux's account of this process; NaN elsewhere."""
    found = re.search(rf"{field}:\s+(\d+)", _STATUS.read_text()) if _STATUS.exists() else None
    return int(found[1]) * 1024 / 1e6 if found else float("nan")


@contextmanager
def peak_memory() -> Iterator[Callable[[], float]]:
    """Yields a function that gives the peak so far, in MB above the memory on entry."""
    if _STATUS.exists():
        Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    yield lambda: megabytes("VmHWM") - before


def compilation_log() -> list[float]:
    """A list that from now on gains the duration of each of JAX's compilations."""
    import jax

    log: list[float] = []

    def listen(event: str, seconds: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration"):
            log.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    return log


def in_process(command: Sequence[Any], limit: float | None = None) -> dict[str, Any]:
    """Run a command whose last line of output is JSON. Gives `{"note": why}` if it fails."""
    try:
        done = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, timeout=limit, cwd=ROOT
        )
    except subprocess.TimeoutExpired:
        return {"note": "timed out"}
    if done.returncode:
        return {"note": "failed", "error": done.stderr[-2000:]}
    return json.loads(done.stdout.splitlines()[-1])


def fresh(module: str, *arguments: Any) -> dict[str, Any]:
    """Run one of our own measurements in a fresh process."""
    result = in_process([sys.executable, "-m", f"benchmarks.{module}", *arguments])
    if "error" in result:
        raise RuntimeError(result["error"])
    return result


def machine() -> dict[str, Any]:
    import jax

    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return {
        "cpu": name[1] if name else platform.processor(),
        "cores": os.cpu_count(),
        "device": jax.devices()[0].device_kind,
        "python": platform.python_version(),
        **{package: version(package) for package in ("jax", "numpy")},
    }


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """As Markdown."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    print("\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells) + "\n")


def seconds(value: float) -> str:
    return f"{value:.3g} s" if value >= 1 else f"{value * 1e3:.3g} ms"


def save(name: str, results: Any) -> Path:
    path = ROOT / "benchmarks" / "results" / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"machine": machine(), "results": results}, indent=1))
    return path


def run_sections(description: str | None, sections: dict[str, Callable[[], None]]) -> None:
    """Run the sections named on the command line, or all of them."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", default=list(sections), help=", ".join(sections))
    chosen = parser.parse_args().sections
    print(machine(), end="\n\n")
    for name in chosen:
        sections[name]()


def first_and_later(job: Callable[[], Any]) -> tuple[float, float, Any]:
    first, result = once(job)
    return first, typical(job), result
