"""What an expression can give, besides plain columns."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jclogit.data import text

State = dict[str, Any]  # what a transform learns from the fitted rows, for use on new ones


@dataclass(frozen=True)
class Factor:
    """Values that are to be coded by level."""

    values: pd.Series | np.ndarray
    contrasts: object = None  # formulaic's, or a matrix; by default each level against one
    levels: Sequence[Hashable] | None = None
    reference: Hashable = None
    spans_constant: bool = True


@dataclass(frozen=True)
class Basis:
    """Columns of numbers, which `expand` makes from `x` only as they are needed."""

    x: np.ndarray  # [rows, ...]
    fields: Sequence[Hashable] | None  # None for one column that goes by the expression's name
    expand: Callable[[np.ndarray], np.ndarray] | None = None
    spans_constant: bool = False
    smooths: tuple[str, ...] = ()  # the suffixes of the penalized smooths that share the columns

    def __array__(self, dtype: None = None, copy: None = None) -> np.ndarray:
        return self.expand(self.x) if self.expand else self.x


def categorical(values: pd.Series | np.ndarray) -> pd.Categorical:
    values = getattr(values, "array", values)
    return values if isinstance(values, pd.Categorical) else pd.Categorical(values)


def encode_factor(values: pd.Series | np.ndarray | Factor, name: str) -> pd.Categorical:
    """Convert `values` to a categorical whose levels are normalized and checked as labels are."""
    values = values.values if isinstance(values, Factor) else values
    factor = categorical(values)
    text.check_float_labels(factor.categories, name)
    return text.tidy_levels(factor)


def present(values: pd.Categorical, left_out: np.ndarray | None) -> list[Hashable]:
    seen = np.zeros(len(values.categories) + 1, bool)
    seen[values.codes if left_out is None else values.codes[~left_out]] = True
    return list_levels(values.categories[seen[:-1]], per_level=False)


def list_levels(levels: pd.Index, per_level: bool = True) -> list[Hashable]:
    """List `levels` with whole floats as integers: each one, or only if all of them are whole.

    One missing value makes a column of integers floating-point, which must not rename its levels.
    """
    if levels.dtype.kind != "f":
        return levels.tolist()
    is_whole = np.asarray((abs(levels) < 2**53) & (levels == np.floor(levels)))
    if not (per_level or is_whole.all()):
        return list(levels)
    return [int(level) if whole else level for level, whole in zip(levels, is_whole)]


def locate_missing(matrix: Any, missing: np.ndarray | None) -> np.ndarray:
    """Mark the unknown entries of `matrix`: its NaNs, and all of a `missing` row that has none."""
    entries = np.asarray(pd.isna(matrix))
    if missing is None:
        return entries
    return entries | (missing & ~entries.any(axis=1))[:, None]
