"""Limits, checked before anything large is allocated."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

MOST_COLUMNS = 10_000  # of an unpenalized fit, which keeps several p x p matrices of 800 MB
SYSTEM = Path("/")
_NEGLIGIBLE = 2**25  # bytes; looking up the limits would cost more than such a job


def check_width(p: int, most_columns: int | None, cause: str = "") -> None:
    if most_columns is not None and p > most_columns:
        raise ValueError(
            f"The model has {p:,} columns, and the limit is {most_columns:,}. "
            + (cause or "For more, use jclogit.penalized_path or jclogit.screen.")
        )


def check_memory(needed: float, job: str, remedy: str = "") -> None:
    if needed < _NEGLIGIBLE:
        return
    room, cause = min(_rooms(), default=(np.inf, ""))
    if needed > room:
        remedy = remedy or "Pass a memory-mapped array or a Parquet file, which are read in parts."
        raise ValueError(
            f"{job} needs {needed / 1e9:,.1f} GB of memory, and {cause} leaves "
            f"{max(room, 0) / 1e9:,.1f} GB. {remedy}"
        )


def _rooms() -> Iterator[tuple[int, str]]:
    """The bytes that each limit still allows this process."""
    if not hasattr(os, "sysconf"):
        return
    import resource

    page = os.sysconf("SC_PAGE_SIZE")
    pages = [int(x) for x in _text(SYSTEM / "proc/self/statm").split()] or [0] * 6
    mapped, own, data = page * pages[0], page * (pages[1] - pages[2]), page * pages[5]
    yield os.sysconf("SC_PHYS_PAGES") * page - own, "this machine"
    for kind, used in ((resource.RLIMIT_AS, mapped), (resource.RLIMIT_DATA, data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - used, "ulimit"
    for line in _text(SYSTEM / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        for folder in (Path(group[1:]), *Path(group[1:]).parents):
            if (found := _text(SYSTEM / "sys/fs/cgroup" / mount / folder / name)).isdigit():
                yield int(found) - own, "the limit of this container or job"


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def check_units(reach: np.ndarray, names: Sequence[object], digits: int = 140) -> None:
    """Refuse a column whose coefficient's variance would not fit in a float."""
    for j in np.flatnonzero((reach > 10.0**digits) | ((reach > 0) & (reach < 0.1**digits)))[:1]:
        raise ValueError(
            f"Column {names[j]} varies by up to {reach[j]:.3g} within strata, and the limits are "
            f"1e-{digits} and 1e{digits}. Rescale it, or correct the value."
        )
