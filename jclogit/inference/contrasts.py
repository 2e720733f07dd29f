"""Read linear hypotheses and contrasts, by name or as a matrix."""

import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jclogit.aliases import DataFrame, Name, Series
from jclogit.data.coding import Coding
from jclogit.errors import listing

_One: TypeAlias = str | Mapping[Name, float] | Series | ArrayLike
Contrasts: TypeAlias = _One | Sequence[_One] | DataFrame


class Linear(NamedTuple):
    """`matrix @ params - value`, one row each."""

    matrix: np.ndarray
    value: np.ndarray
    labels: Sequence[Name]


def read_linear(coding: Coding, given: Any) -> Linear:
    """A name, an equation, a dict of weights or a row of numbers; or a list of any of those."""
    if hasattr(given, "columns"):
        given = given.to_dict("records")
    elif hasattr(given, "to_dict"):
        given = given.to_dict()
    if not isinstance(given, str | Mapping) and not len(given):
        raise ValueError("There must be at least one contrast or hypothesis.")
    single = isinstance(given, str | Mapping) or isinstance(given[0], Real)
    parts = [_one(coding, item) for item in ([given] if single else given)]
    labels = [label for part in parts for label in part.labels]
    matrix = np.concatenate([x.matrix for x in parts])
    value = np.concatenate([x.value for x in parts])
    return Linear(matrix, value, labels)


def _one(coding: Coding, given: Any) -> Linear:
    p = len(coding.names)
    if isinstance(given, str):
        if (chosen := coding.find(given)) is not None:
            rows = 1.0 * (np.array(chosen)[:, None] == np.arange(p))
            return Linear(rows, np.zeros(len(chosen)), [coding.names[j] for j in chosen])
        return _equations(coding, given)
    if isinstance(given, Mapping):
        weights, given = given, np.zeros(p)
        for name, weight in weights.items():
            given[coding.columns_of(name)] = weight
    row = np.asarray(given, float)
    if row.shape != (p,) or not np.isfinite(row).all():
        raise ValueError(
            f"A contrast needs {p} finite weights, one for each of {listing(coding.names)}."
        )
    return Linear(row[None], np.zeros(1), [_spell(coding, row)])


def _equations(coding: Coding, text: str) -> Linear:
    from jclogit.formula.syntax import linear_equations

    if (found := linear_equations(text, list(map(str, coding.names)))) is None:
        raise ValueError(
            f"Cannot read {text!r} as a linear combination, such as 'a - 2 * b = 0', of the "
            f"coefficients {listing(coding.names)}."
        )
    matrix, value = (np.asarray(x, float) for x in found)
    labels = [text] if len(value) == 1 else [_spell(coding, row) for row in matrix]
    return Linear(matrix, value, labels)


def _spell(coding: Coding, row: np.ndarray) -> str:
    parts = [f"{w:+g}*{name}" for w, name in zip(row, coding.names) if w]
    return re.sub(r"(^| )([+-])(1\*)?", r" \2 ", " ".join(parts)).removeprefix(" + ").strip() or "0"
