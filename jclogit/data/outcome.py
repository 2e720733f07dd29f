"""Read the outcome. Which value means a case is never guessed."""

import numpy as np

from jclogit.aliases import Column, Series
from jclogit.data import columns, vectors

_MOST_PEOPLE = 1e12  # beyond which the kernel's phases would lose their digits


class OutcomeError(ValueError):
    """The outcome is not one that can be fitted."""


def read_outcome(
    y: Series,
    counts: bool,
    name: str = "y",
    excluded: np.ndarray | None = None,
    strata: np.ndarray | None = None,
    table: bool = False,
) -> tuple[np.ndarray, np.ndarray | None]:
    """A new array of booleans, or of integers if it counts, and the rows where it is missing."""
    if not isinstance(counts, bool | np.bool_):
        raise ValueError(f"counts must be True or False, not {counts!r}. The counts go in y.")
    if len(shape := np.shape(y)) > 1 and shape[1:] != (1,):
        raise OutcomeError(f"{name} must have one value per row, but has shape {shape}.")
    try:
        values = columns.vector(y, name)
    except columns.NotNumeric:
        raise OutcomeError(_not_binary(np.asarray(y).ravel(), name)) from None
    missing = columns.either(np.isnan(values) if values.dtype.kind == "f" else None, excluded)
    known = values if missing is None else np.where(missing, 0, values)
    if counts or table:
        if not _is_count(known).all():
            raise OutcomeError(
                f"With {'trials' if table else 'counts=True'}, {name} must hold whole numbers of "
                f"at least 0, but it has {columns.distinct(values)}."
            )
        return known.astype(np.int64), missing
    cases = vectors.filled(lambda span: known[span], len(known), bool)
    if values.dtype != bool and any(
        vectors.each(lambda x: (cases[x] != known[x]).any(), len(known))
    ):
        raise OutcomeError(_not_binary(values, name) + _other_kinds(known, missing, strata))
    return cases, missing


def read_trials(
    values: np.ndarray, cases: np.ndarray, left_out: np.ndarray | None, name: str
) -> np.ndarray:
    """How many people each row stands for: any number that fits, where it is left out."""
    known = np.where(
        left_out is not None and left_out & ~(_is_count(values) & (values >= cases)),
        np.maximum(cases, 1),
        values,
    )
    if (wrong := ~_is_count(known) | (known < cases)).any():
        row = int(wrong.argmax())
        raise ValueError(
            f"Row {row} (counting from 0) has {cases[row]:d} cases ({name}) among {known[row]:g} "
            "people. trials counts the cases and the controls together, in whole numbers."
        )
    if known.sum() > _MOST_PEOPLE:
        raise ValueError(f"The table has {known.sum():.3g} people, and the limit is 1e12.")
    return known.astype(np.int64)


def _is_count(values: np.ndarray) -> np.ndarray:
    return (values >= 0) & (values < np.float64(2**53)) & (values == np.floor(values))


def looks_binary(x: Column) -> bool:
    try:
        return bool(read_outcome(x, counts=False)[0].any())
    except (ValueError, TypeError):
        return False


def _not_binary(values: np.ndarray, name: str) -> str:
    return (
        f"The outcome {name} must be binary (0 and 1, or False and True), but it has "
        f"{columns.distinct(values)}. Say which value marks a case, as in {name} == VALUE; in a "
        f"formula, write I({name} == VALUE) ~ ..."
    )


def _other_kinds(values: np.ndarray, missing: np.ndarray | None, strata: np.ndarray | None) -> str:
    """What else these numbers could be."""
    if strata is None or len(strata) != len(values) or not _is_count(values).all():
        return ""
    values, strata = (x if missing is None else x[~missing] for x in (values, strata))
    order = np.lexsort((values, strata))
    steps = np.diff(values[order])[strata[order][1:] == strata[order][:-1]]
    if np.sum(steps == 1) > 0.9 * len(steps):
        return (
            " If it ranks each stratum's rows, make each successive choice a stratum of its own, "
            "with the rows that were still left."
        )
    return (
        " If it is each row's number of events, pass counts=True to fit or clogit. If it counts "
        "the cases among a row's n people, pass trials=n there."
    )
