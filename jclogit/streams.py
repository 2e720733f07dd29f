"""Work shared between the cores, and the progress bar that follows it."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from threading import Event
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from tqdm import tqdm

T = TypeVar("T")
R = TypeVar("R")

# Beyond this many, threads mostly wait for the interpreter lock.
_MOST_STREAMS = 8
_bar: ContextVar["tqdm | None"] = ContextVar("bar", default=None)


def cores() -> int:
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    return min(len(usable) if usable else os.cpu_count() or 1, _MOST_STREAMS)


def in_streams(
    consume: Callable[[Iterator[T]], R], items: Sequence[T], streams: int | None = None
) -> list[R]:
    """Deal `items` to one thread per core, and return what each thread makes of its share.

    The deal is fixed, so sums are reproducible. An error or Ctrl-C in one stream stops the others
    at their next item.
    """
    streams = max(1, min(streams or cores(), len(items)))
    stop, bar = Event(), _bar.get()
    if bar is not None:
        bar.n, bar.total = 0, len(items)

    def share(first: int) -> Iterator[T]:
        for item in items[first::streams]:
            if stop.is_set():
                return
            yield item
            if bar is not None:
                bar.update()

    def run(first: int) -> R:
        try:
            return consume(share(first))
        except BaseException:
            stop.set()
            raise

    if streams == 1:
        return [run(0)]
    others: list[Future[R]] = []
    try:
        others += (_pool(os.getpid()).submit(run, first) for first in range(1, streams))
        return [run(0)] + [other.result() for other in others]
    finally:
        stop.set()
        wait(others)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Starting a thread costs as much as a small pass. One starts whenever none is idle, so
    streams within streams never wait for each other. A forked process has lost its parent's."""
    return ThreadPoolExecutor(2**15, "jclogit")


def map_in_streams(
    function: Callable[[T], R], items: Sequence[T], streams: int | None = None
) -> list[R]:
    return interleave(in_streams(lambda share: [function(item) for item in share], items, streams))


def interleave(shares: list[list[R]]) -> list[R]:
    """Undo the deal of `in_streams`."""
    count = sum(map(len, shares))
    return [shares[i % len(shares)][i // len(shares)] for i in range(count)]


def progress_bar(progress: bool | None, description: str, **options: object) -> "tqdm | None":
    """A tqdm bar on standard error, or None. By default: at a terminal, after a second."""
    if not (progress or (progress is None and sys.stderr is not None and sys.stderr.isatty())):
        return None
    from tqdm import tqdm

    return tqdm(desc=description, delay=0 if progress else 1, leave=False, **options)


@contextmanager
def showing_passes(progress: bool | None) -> Iterator[None]:
    """Show how far each pass over the data has come; `announce` names the passes."""
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}"
    bar = progress_bar(progress, "Preparing", total=1, bar_format=layout, miniters=0)
    token = _bar.set(bar)
    try:
        yield
    finally:
        _bar.reset(token)
        if bar is not None:
            bar.close()


def announce(stage: str) -> None:
    if (bar := _bar.get()) is not None:
        bar.set_description_str(stage, refresh=False)


@contextmanager
def counting(
    progress: bool | None, description: str, total: int
) -> Iterator[Callable[..., object]]:
    """Show progress through `total` steps; call what this yields after each."""
    bar = progress_bar(progress, description, total=total)
    try:
        yield (lambda steps=1: None) if bar is None else bar.update
    finally:
        if bar is not None:
            bar.close()
