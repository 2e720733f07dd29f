"""Checks of single options."""

from collections.abc import Callable
from difflib import get_close_matches
from functools import wraps
from inspect import signature
from typing import ParamSpec, TypeVar

import numpy as np

P = ParamSpec("P")
R = TypeVar("R")


def suggesting(function: Callable[P, R]) -> Callable[P, R]:
    """Answer an unknown option with the nearest that `function` has."""
    known = signature(function).parameters

    @wraps(function)
    def checked(*args: P.args, **options: P.kwargs) -> R:
        for name in options.keys() - known.keys():
            near = [other for other in known if len(name) > 3 and name in other]
            near = near or get_close_matches(name, known, 1)
            advice = f"Did you mean {' or '.join(near)}?" if near else f"It has {', '.join(known)}."
            raise TypeError(f"{function.__name__}() has no option {name!r}. {advice}")
        return function(*args, **options)

    return checked


def one_of(name: str, value: object, *allowed: str | None) -> None:
    if not (isinstance(value, str | None) and value in allowed):
        choices = " or ".join(repr(choice) for choice in allowed if choice is not None)
        raise ValueError(f"{name} must be {choices}, not {value!r}.")


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def positive(name: str, value: object) -> float:
    if not (isinstance(value, int | float | np.number) and 0 < value < np.inf):
        raise ValueError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def significance(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, as 0.05 does for 95%; it is {alpha}.")
