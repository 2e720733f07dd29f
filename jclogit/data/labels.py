"""The labels of strata, clusters and groups. None is converted to a float, which rounds."""

from typing import Any, NamedTuple

import numpy as np

from jclogit.aliases import Index, Labels, Series
from jclogit.data import columns


class _Coded(NamedTuple):
    codes: np.ndarray
    labels: Index

    def take(self, rows: np.ndarray) -> np.ndarray:
        found = self.labels.take(self.codes[rows])
        return found.to_numpy() if isinstance(found.dtype, np.dtype) else found.array


class Keys(NamedTuple):
    """Labels of any type, as integers that are equal where the labels are."""

    keys: np.ndarray
    missing: np.ndarray | None
    labels: tuple[np.ndarray | _Coded, ...]  # one for each column of them


def read_labels(x: Labels, name: str) -> Keys:
    """One column of labels, or several whose combination is the label."""
    parts = list(x.T) if isinstance(x, np.ndarray) and x.ndim == 2 else columns.frame_columns(x)
    if parts == []:
        raise ValueError(f"{name} has no columns.")
    result, *others = (_column(part, name) for part in parts or columns.column_list(x))
    for other in others:
        if len(other.keys) != len(result.keys):
            raise ValueError(f"The columns of {name} have different lengths.")
        first, second = (np.unique(part.keys, return_inverse=True)[1] for part in (result, other))
        result = Keys(
            first * (second.max(initial=0) + 1) + second,
            columns.either(result.missing, other.missing),
            result.labels + other.labels,
        )
    return result


def _column(x: Series, name: str) -> Keys:
    missing, x = None, (columns.frame_columns(x) or [x])[0]
    if isinstance(x, np.ma.MaskedArray):
        x, missing = x.data, np.ma.getmaskarray(x)
    elif isinstance(x, list | tuple):
        x = np.array(x) if set(map(type, x)) == {str} else np.fromiter(x, object, len(x))
    extension = hasattr(x, "isna") and not isinstance(x.dtype, np.dtype)
    values: Any = getattr(x, "array", x) if extension else np.asarray(x)
    if values.ndim != 1:
        raise ValueError(f"{name} must have one label per row, but has shape {values.shape}.")
    if not extension and values.dtype.kind in "biu":
        return Keys(values.astype(np.int64, copy=False), columns.either(missing), (values,))
    if extension and str(values.dtype).startswith(("dictionary", "extension")):
        from jclogit.data.arrow import series

        values = series(values.__arrow_array__()).array
    if values.dtype.kind == "f":
        if extension:
            dtype = getattr(values.dtype, "numpy_dtype", None) or values.dtype.subtype
            values = values.to_numpy(dtype, na_value=np.nan)
        missing = columns.either(missing, np.isnan(values))
        return Keys(_float_keys(values, missing, name), missing, (values,))
    from jclogit.data import text

    if missing is not None and values.dtype.kind in "OUS":
        values = np.where(missing, np.array(None), values)
    keys, labels = text.factorize(values, name)
    text.refuse_twins(labels, name, is_factor=False)
    if name in ("cluster", "groups"):  # Split strata are found by their lack of cases or controls.
        text.check_zero_padding(labels, name)
    return Keys(keys, columns.either(missing, keys < 0), (_Coded(keys, labels),))


def _float_keys(values: np.ndarray, missing: np.ndarray | None, name: str) -> np.ndarray:
    known = values if missing is None else np.where(missing, 0, values)
    check_float_precision(known, name)
    whole = known.astype(np.int64)
    return whole if (whole == known).all() else np.unique(known, return_inverse=True)[1]


def check_float_precision(labels: np.ndarray, name: str) -> None:
    """Raise if floating-point `labels` are infinite, or so large that distinct ones may merge."""
    largest = max(np.fmax.reduce(labels, initial=0), -np.fmin.reduce(labels, initial=0))
    if np.isinf(largest):
        raise ValueError(f"{name} has infinite labels.")
    if largest >= 2.0 ** (np.finfo(labels.dtype).nmant + 1):
        raise ValueError(
            f"{name} has {labels.dtype} labels as large as {largest:.6g}, where neighbouring "
            "identifiers round to the same number. Read them as 64-bit integers or as text."
        )
