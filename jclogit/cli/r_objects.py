"""Read the data frames of R's .rds and .RData files with rdata, which runs no R code."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import rdata
from dateutil.tz import tzlocal
from rdata.parser import RObjectType

_Attributes = Mapping[str, Any]


def load_frames(path: Path, encoding: str | None) -> dict[str, dict[str, Any]]:
    """Return the columns of each data frame in the file. Other objects are not converted."""
    constructors: dict[str | bytes, Any] = {
        "data.frame": _convert_frame,
        "factor": _convert_factor,
        "Date": lambda days, _: _convert_epoch_times(days, 86_400),
        "POSIXct": _convert_times,
        "integer64": _convert_integer64,
        "haven_labelled_spss": _mask_user_missing,
    }
    parsed = rdata.parser.parse_file(path, extension=path.suffix.lower())
    convert = rdata.conversion.SimpleConverter(
        constructors, default_encoding=encoding or parsed.extra.encoding or "utf-8"
    ).convert
    node = parsed.object
    objects = {path.stem: node}
    # An .RData file is a linked list of named objects.
    while node.info.type is RObjectType.LIST and node.tag is not None:
        objects[convert(node.tag)] = node.value[0]
        node = node.value[1]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Missing constructor")  # Its parent class is used.
        warnings.filterwarnings("error", "Exception while decoding")
        return {
            name: convert(value)
            for name, value in objects.items()
            if value.info.type is RObjectType.VEC
            and value.attributes is not None
            and "data.frame" in convert(value.attributes).get("class", ())
        }


def _convert_frame(columns: dict[str, Any], attributes: _Attributes) -> dict[str, Any]:
    frame = {}
    names = list(attributes.get("names", ()))
    for name in names:
        values = columns[name]
        if hasattr(values, "dims"):  # rdata makes an xarray of a matrix with names.
            values = values.to_numpy()
        if isinstance(values, np.ndarray) and values.shape[1:] == (1,):  # as scale() returns
            values = values[:, 0]
        if np.ma.isMaskedArray(values) and values.ndim == 1:
            values = pd.Series(pd.array(values.data)).mask(np.ma.getmaskarray(values))
        # A column that is a list or has an ambiguous name is absent, if a formula asks for it.
        if not isinstance(values, list | dict) and names.count(name) == 1:
            frame[str(name)] = values
    return frame


def _convert_epoch_times(values: Any, unit_seconds: int) -> pd.DatetimeIndex:
    seconds = np.ma.filled(np.ma.masked_invalid(np.ma.asarray(values).astype(float)), np.nan)
    with np.errstate(invalid="ignore"):  # R's NA is a signalling NaN, and becomes NaT.
        return pd.DatetimeIndex(np.round(seconds * unit_seconds * 1e6).astype("datetime64[us]"))


def _convert_factor(codes: Any, attributes: _Attributes) -> pd.Categorical:
    levels = ["NA" if level is None else str(level) for level in attributes["levels"]]
    is_ordered = "ordered" in attributes["class"]
    return pd.Categorical.from_codes(np.ma.filled(codes, 0) - 1, levels, is_ordered)


def _convert_times(seconds: Any, attributes: _Attributes) -> pd.DatetimeIndex:
    """As in R, a time with no zone of its own is on the local clock."""
    zone = str(attributes.get("tzone", [""])[0]) or tzlocal()
    return _convert_epoch_times(seconds, 1).tz_localize("UTC").tz_convert(zone)


def _convert_integer64(values: Any, _: _Attributes) -> np.ndarray:
    """bit64 stores each integer in the bits of a double, with the least as NA."""
    return np.ma.masked_equal(np.asarray(values, float).view(np.int64), np.iinfo(np.int64).min)


def _mask_user_missing(values: Any, attributes: _Attributes) -> np.ndarray:
    is_missing = np.isin(values, attributes.get("na_values", []))
    if "na_range" in attributes:
        low, high = attributes["na_range"]
        is_missing |= (low <= values) & (values <= high)
    return np.ma.masked_where(is_missing, values)
