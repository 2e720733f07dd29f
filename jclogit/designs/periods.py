"""The risk windows and age groups of a case series, and their labels."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from jclogit.data.windows import format_range, format_window_labels
from jclogit.designs import reading
from jclogit.designs.reading import Names
from jclogit.errors import listing

Windows: TypeAlias = Sequence[tuple[float, float]]


class Exposure(NamedTuple):
    columns: list[str]  # the days of its doses
    windows: np.ndarray  # [windows, 2], in order: the first and last day, counted from a dose

    @property
    def labels(self) -> list[str]:
        return format_window_labels(self.windows.tolist())


def read_exposures(
    exposure: Names | Mapping[str, Names], windows: Windows | Mapping[str, Windows]
) -> dict[str, Exposure]:
    if not isinstance(exposure, Mapping):
        exposure = {name: name for name in reading.read_names("exposure", exposure)}
    columns = {name: reading.read_names("exposure", x) for name, x in exposure.items()}
    if not columns or not all(columns.values()):
        raise ValueError("exposure must name at least one column for each exposure.")
    if not isinstance(windows, Mapping):
        windows = dict.fromkeys(columns, windows)
    if windows.keys() != columns.keys():
        raise ValueError(
            f"windows must have an entry for each exposure ({listing(columns)}) and no other, but "
            f"it has {listing(windows) or 'none'}."
        )
    return {name: Exposure(x, _read_windows(windows[name])) for name, x in columns.items()}


def _read_windows(given: Windows) -> np.ndarray:
    try:
        pairs = np.array(given, float)
    except (TypeError, ValueError):
        pairs = np.empty(0)
    if not (
        pairs.shape[1:] == (2,)
        and len(pairs)
        and np.isfinite(pairs[:, 0]).all()
        and (pairs == np.floor(pairs)).all()
        and (pairs[:, 0] <= pairs[:, 1]).all()
    ):
        raise ValueError(
            "windows must list each window's first and last day, in whole days from the exposure, "
            f"as in [(0, 14), (15, 28)]; not {given!r}."
        )
    pairs = pairs[pairs[:, 0].argsort()] + 0.0
    for (a, b), (c, d) in (pair for pair in pairwise(pairs) if pair[1][0] <= pair[0][1]):
        raise ValueError(
            f"The windows ({a:.0f}, {b:.0f}) and ({c:.0f}, {d:.0f}) overlap. Each includes both "
            "its ends, so start one on the day after the other ends."
        )
    return pairs


def age_labels(breaks: np.ndarray, dated: bool) -> list[str]:
    if not len(breaks):
        return ["all"]
    firsts, lasts = ((x.astype("M8[D]") if dated else x).astype(str) for x in (breaks, breaks - 1))
    dash = " to " if dated or breaks[0] < 0 else "-"
    ranges = zip(firsts, [*lasts[1:], "inf"])
    return [f"<{firsts[0]}", *(format_range(first, last, dash) for first, last in ranges)]
