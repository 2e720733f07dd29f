"""Warnings, and the wording that messages share."""

import sys
import warnings
from collections.abc import Iterable
from types import FrameType


class JclogitWarning(UserWarning):
    """The base of every warning in the package."""


class ConvergenceWarning(JclogitWarning):
    """The optimizer stopped before it reached the maximum."""


class AliasingWarning(JclogitWarning):
    """Some columns cannot be estimated from variation within strata."""


class SeparationWarning(JclogitWarning):
    """The likelihood has no maximum: some coefficients are infinite."""


class DegenerateWarning(JclogitWarning):
    """A statistic has no variation, so an exact test or a sandwich error does not exist."""


class ExtrapolationWarning(JclogitWarning):
    """An effect was asked for at values beyond those that were fitted."""


class MissingDataWarning(JclogitWarning):
    """Rows with missing values were left out."""


def caller() -> tuple[FrameType, int]:
    """The nearest frame outside the package, and how far it is above the function that asks."""
    frame, depth = sys._getframe(1), 0
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "jclogit":
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def warn(message: str, category: type[JclogitWarning]) -> None:
    """Warn at the user's own line."""
    warnings.warn(message, category, stacklevel=caller()[1] + 1)


def listing(items: Iterable[object], most: int = 10) -> str:
    """`a, b, c`, cut short when there are many."""
    words = [str(item) for item in items]
    more = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more


def counted(count: int, one: str, many: str | None = None) -> str:
    """`1 row`, `2,500 rows`."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"
