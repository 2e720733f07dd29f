"""Read the scores of a factor's levels for a trend test."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from jclogit.errors import listing
from jclogit.inference.trend import Trend

if TYPE_CHECKING:
    from jclogit.report.lines import Entry

Scores: TypeAlias = Mapping[Hashable, float | None] | Sequence[float | None] | None


def read_trend(entry: "Entry", scores: Scores) -> Trend:
    """Return the trend over the levels of `entry` that have a score."""
    values = _list_scores(entry, scores)
    is_scored = ~np.isnan(values)
    if len(np.unique(values[is_scored])) < 2 or np.isinf(values).any():
        raise ValueError(
            f"The trend of {entry.term} needs finite, different scores for at least two of "
            f"{listing(entry.levels)}."
        )
    matrix = entry.matrix[is_scored]
    values = values[is_scored]
    return Trend(matrix=matrix[1:] - matrix[0], scores=values[1:] - values[0])


def check_score_keys(entries: "Sequence[Entry]", scores: Scores) -> None:
    """Refuse a score for a level that none of a term's `entries` has."""
    known = [level for entry in entries for level in (*(entry.values or ()), *entry.levels)]
    if isinstance(scores, Mapping) and (unknown := [key for key in scores if key not in known]):
        raise ValueError(
            f"trend has a score for {listing(map(repr, unknown))}, but the levels of "
            f"{entries[0].term} are {listing(map(repr, entries[0].levels))}."
        )


def _list_scores(entry: "Entry", scores: Scores) -> np.ndarray:
    """Return a score for each level, with NaN for one that is left out."""
    import pandas as pd

    levels = entry.values or ()
    if isinstance(scores, Mapping):
        pairs = zip(levels, entry.levels)
        return np.array([scores.get(level, scores.get(label)) for level, label in pairs], float)
    remedy = (
        f"Give each level's score by name, as in trend={{{entry.words[0]!r}: "
        f"{{{entry.levels[0]!r}: ..., {entry.levels[1]!r}: ...}}}}, for "
        f"{listing(map(repr, entry.levels))}. Leave out a level that has none, such as 'missing'."
    )
    is_numeric = all(isinstance(level, Real | np.bool_) for level in levels)
    if scores is None:
        if is_numeric:
            return np.array(levels, float)
        if all(isinstance(level, pd.Interval) for level in levels):
            return np.argsort(np.argsort([level.left for level in levels])).astype(float)  # type: ignore[attr-defined]
        raise ValueError(f"The levels of {entry.term} are not numbers. {remedy}")
    if not (is_numeric or entry.ordered) and entry.levels == sorted(entry.levels):
        raise ValueError(f"The levels of {entry.term} are in alphabetical order. {remedy}")
    if np.shape(scores) != (len(levels),):  # type: ignore[arg-type]
        raise ValueError(f"The trend of {entry.term} needs {len(levels)} scores. {remedy}")
    return np.array(scores, float)
