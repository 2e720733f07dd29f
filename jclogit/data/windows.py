"""The level labels of a case series' risk windows, which identify them even in a saved file."""

import re
from collections.abc import Hashable, Sequence

UNEXPOSED = "unexposed"

_WINDOW_LABEL = re.compile(r"-?\d+(\+|-\d+| to -?\d+)?")
_PRE_EXPOSURE_LABEL = re.compile(r"-\d+( to -\d+)?")


def format_range(first: str, last: str, separator: str) -> str:
    """Return the label of an inclusive range, whose `last` may be `"inf"`."""
    if last == "inf":
        return f"{first}+"
    return first if first == last else first + separator + last


def format_window_labels(windows: Sequence[Sequence[float]]) -> list[str]:
    """Return the levels of an exposure with these `(first, last)` windows, the reference first."""
    separator = " to " if any(first < 0 for first, _ in windows) else "-"
    return [UNEXPOSED, *(format_range(f"{a:.0f}", f"{b:.0f}", separator) for a, b in windows)]


def is_window_factor(levels: Sequence[Hashable]) -> bool:
    """Return whether `levels`, in any order, are labels from `format_window_labels`."""
    others = [level for level in levels if not _WINDOW_LABEL.fullmatch(str(level))]
    return others == [UNEXPOSED]


def find_pre_exposure_levels(levels: Sequence[Hashable]) -> list[Hashable]:
    """Return the levels that `format_window_labels` gives to windows that end before day 0."""
    if UNEXPOSED not in levels:
        return []
    return [level for level in levels if _PRE_EXPOSURE_LABEL.fullmatch(str(level))]
