"""Read the containers that users bring, of whichever library, as pandas and NumPy."""

from collections.abc import Mapping
from decimal import Decimal
from numbers import Real

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_into_dataframe, is_into_series, is_pandas_dataframe
from narwhals.dependencies import is_pandas_series as is_pandas_series

from jclogit.aliases import Column, DataFrame, Index, Series
from jclogit.errors import listing


class NotNumeric(ValueError):
    """A column holds something other than real numbers."""


def as_series(x: Series) -> Series:
    """Any library's column."""
    if not isinstance(x, nw.Series) and is_pandas_series(x):
        return x
    from jclogit.data.arrow import series

    column = nw.from_native(x, series_only=True)
    if column.dtype in (nw.Int128, nw.UInt128, nw.Object):  # Arrow has no such type.
        import pandas as pd

        return pd.Series(column.to_list(), dtype=object, name=column.name)
    return series(column.to_arrow(), column.dtype == nw.Enum).rename(column.name)


def is_labelled(x: object) -> bool:
    return is_into_dataframe(x) or is_into_series(x)


def frame_columns(x: DataFrame) -> list[Series] | None:
    """The columns of any library's frame or series; None for anything else."""
    if is_pandas_dataframe(x):
        return [column for _, column in x.items()]
    if is_into_dataframe(x):
        frame = nw.from_native(x, eager_only=True)
        return [as_series(column).rename(column.name) for column in frame.iter_columns()]
    return [as_series(x)] if is_into_series(x) else None


def numbers(x: Series, name: str) -> np.ndarray:
    """A boolean, integer or floating array with NaN for what is missing; a view where possible."""
    if isinstance(x, np.ma.MaskedArray):
        mask = np.ma.getmaskarray(x)
        data = np.where(mask, np.nan, x.data) if x.dtype == object else x.data
        return np.where(mask, np.nan, numbers(data, name))
    if is_pandas_series(x) and x.dtype.kind in "biuf" and not isinstance(x.dtype, np.dtype):
        dtype = getattr(x.dtype, "numpy_dtype", float) if x.dtype.kind == "f" else float
        return x.to_numpy(dtype, na_value=np.nan)
    try:
        values = np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if values.dtype.kind in "biuf":
        return values
    if values.dtype.type.__module__ == "ml_dtypes":
        return values.astype(np.float32)
    if values.dtype == object:
        import pandas as pd

        from jclogit.data.text import tidy_objects

        values = tidy_objects(values)
        values = np.where(pd.isna(values), np.nan, values)
        if all(issubclass(kind, Real | Decimal | np.bool_) for kind in set(map(type, values.flat))):
            return values.astype(np.float64)
    raise NotNumeric(f"{name} must hold real numbers, but has {distinct(values)}.")


def vector(x: Column, name: str) -> np.ndarray:
    """`numbers`, with one value per row."""
    parts = frame_columns(x) or ()
    values = numbers(parts[0] if len(parts) == 1 else x, name)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise ValueError(f"{name} must have one value per row, but has shape {values.shape}.")
    return values


def distinct(values: np.ndarray) -> str:
    """The values found, for a message."""
    import pandas as pd

    found = pd.Series(values.ravel()).dropna().unique()
    found = np.sort(found) if values.dtype.kind in "biuf" else found
    shown = [repr(str(v)) if isinstance(v, str) else _plain(v) for v in found[:8]]
    return listing(shown) + (f" and {len(found) - 8:,} more" if len(found) > 8 else "")


def _plain(value: object) -> str:
    return f"{value:.12g}" if isinstance(value, float | np.floating) else str(value)


def shared_index(arguments: Mapping[str, object]) -> Index | None:
    """The pandas index of the arguments that have one, which must all be the same."""
    indexes = [
        (name, x.index)
        for name, argument in arguments.items()
        for x in column_list(argument)
        if is_pandas_series(x) or is_pandas_dataframe(x)
    ]
    for name, index in indexes[1:]:
        if not index.equals(indexes[0][1]):
            raise ValueError(
                f"The pandas indexes of {indexes[0][0]} and {name} differ, so it is unclear which "
                "rows belong together. Align them with .loc or .reindex, or pass .to_numpy() to "
                "match rows by position."
            )
    return indexes[0][1] if indexes else None


def column_list(x: object) -> list[Series]:
    """`x` if it is a list of whole columns, as opposed to a list of values; otherwise `[x]`."""
    several = isinstance(x, list | tuple) and len(x) > 0 and getattr(x[0], "shape", ()) != ()
    return list(x) if several else [x]  # type: ignore[call-overload]


def either(*masks: np.ndarray | None) -> np.ndarray | None:
    """The union of row masks, where None stands for no row."""
    present = [mask for mask in masks if mask is not None and mask.any()]
    return np.logical_or.reduce(present) if present else None
