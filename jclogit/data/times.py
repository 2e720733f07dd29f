"""Convert dates and times from text, digits and time zones to numbers of days."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jclogit.data.table import plain

_ISO_DAY = r"\d{4}[-/]\d\d[-/]\d\d"
_ISO_OFFSET = r"(:\d\d(?:\.\d+)?) ?(?:Z|[-+]\d\d(?::?\d\d)?)$"
_FIRST_YEAR = 1850
_LAST_YEAR = 2150
# Integers that start with a year: the layout, the digits after the year, their maximum, a remedy.
_PERIOD_CODES = (
    ("YYYYQ", 1, 4, "4 * (time // 10) + time % 10"),
    ("YYYYMM", 2, 12, "12 * (time // 100) + time % 100"),
    ("YYYYWW", 2, 53, "a count of weeks"),
    ("YYYYDDD", 3, 366, "dates, from pd.to_datetime(time.astype(str), format='%Y%j')"),
    ("YYYYMMDDHH", 6, 123124, "a count of hours"),
)
# Dates as other integers: the format, the digits, and the last digits that count in steps of 1.
_DATE_CODES = (("%y%m%d", 6, 2), ("%d%m%Y", 8, 4), ("%m%d%Y", 8, 4))
_MIN_DATE_CODES = 20


def parse_dates(texts: pd.Index, name: str, local: bool) -> pd.DatetimeIndex:
    """NaT for all but ISO dates, as 01/02/2020 could be in either month."""
    clocks = pd.Index(pc.replace_substring_regex(pa.array(texts), _ISO_OFFSET, r"\1").to_pandas())
    iso = np.asarray(texts.str.match(_ISO_DAY) | texts.str.fullmatch(r"\d{8}"))
    zoned = np.asarray(clocks != texts)[iso]
    if not local and zoned.any() and not zoned.all():
        raise ValueError(f"Column {name} has times with and without a time zone. Give all one.")
    return pd.to_datetime(
        (clocks if local else texts).where(iso),
        format="ISO8601",
        errors="coerce",
        utc=not local and bool(zoned.any()),
    )


def parse_compact_dates(times: pd.Index, name: str) -> pd.Index:
    """Convert numbers of the form YYYYMMDD to dates, and return any other `times` unchanged.

    Under 4% of consecutive integers are valid dates, so a counter is not mistaken for them.
    """
    if times.dtype.kind not in "iuf":
        return times
    numbers = times.to_numpy(float, na_value=np.nan)
    in_range = (numbers >= _FIRST_YEAR * 10**4) & (numbers < _LAST_YEAR * 10**4)
    if not in_range.any():
        return times
    codes, distinct = pd.factorize(numbers)
    texts = pd.Index(distinct).astype(str).str.removesuffix(".0")
    dates = pd.to_datetime(texts.where(texts.str.len() == 8), format="%Y%m%d", errors="coerce")
    if dates.notna().mean() <= 0.5:
        return times
    if dates.hasnans:
        raise ValueError(
            f"{name} holds dates as YYYYMMDD, but {texts[dates.isna()][0]} is not a date. Correct "
            "it, or make it missing."
        )
    return dates.take(codes, fill_value=pd.NaT)


def read_lag_times(times: pd.Series) -> pd.Index:
    """Return the times of a lag as floats or as local datetimes without a time zone."""
    values = plain(times.array, "time")
    if isinstance(values, pd.Categorical):
        levels = pd.Index(plain(values.categories.array, "time"))
        if levels.dtype.kind == "O":
            texts = values.categories.astype(str)
            levels = parse_dates(texts, "time", local=True)
            if levels.hasnans:
                raise ValueError(
                    "time must be numbers or dates such as 2020-12-31, not "
                    f"{texts[levels.isna()][0]!r}. Give months as 12 * year + month. "
                    "Give its layout if it holds dates, as in "
                    "pd.to_datetime(time, format='%d/%m/%Y')"
                )
        return read_lag_times(pd.Series(levels)).take(values.codes, fill_value=np.nan)
    index = parse_compact_dates(pd.Index(values), "time")
    if index.dtype.kind == "M":
        return index.tz_localize(None)
    if index.dtype.kind == "m":
        index = index / pd.Timedelta(days=1)
        if (index.dropna() % 1 != 0).any():
            raise ValueError(
                "time holds durations that are not whole days. For lags in days, write "
                "time.dt.days; for lags in hours, time // pd.Timedelta('1h')"
            )
    numbers = index.to_numpy(float, na_value=np.nan)
    _check_date_codes(numbers[np.isfinite(numbers)])
    _check_period_codes(numbers[np.isfinite(numbers)])
    return pd.Index(numbers)


def _check_date_codes(numbers: np.ndarray) -> None:
    """Raise for dates such as 201231 or 31122020, whose format cannot be told with certainty."""
    if not len(numbers) or numbers.min() < 10**4 or numbers.max() >= 10**8:
        return
    distinct = pd.unique(numbers)[:1000]
    if len(distinct) < _MIN_DATE_CODES or (distinct % 100 <= 12).all():  # The latter is YYYYMM.
        return
    texts = pd.Index(distinct).astype(str).str.removesuffix(".0")
    for layout, width, digit_count in _DATE_CODES:
        padded = texts.str.zfill(width)
        years = pd.to_datetime(padded, format=layout, errors="coerce").year
        is_date = (years >= _FIRST_YEAR) & (years < _LAST_YEAR) & (padded.str.len() == width)
        if is_date.all() and np.ptp(distinct // 10**digit_count):
            raise ValueError(
                f"time looks like dates such as {padded[0]}, in which adjacent days do not always "
                "differ by 1. Give their format, as in pd.to_datetime(time.map('{:0"
                f"{width}.0f}}'.format, na_action='ignore'), format='{layout}')"
            )


def _check_period_codes(numbers: np.ndarray) -> None:
    """Raise for codes such as 202012 and 202101, which are adjacent but do not differ by 1."""
    if not len(numbers):
        return
    for layout, digit_count, maximum, remedy in _PERIOD_CODES:
        first_year = numbers.min() // 10**digit_count
        last_year = numbers.max() // 10**digit_count
        if not _FIRST_YEAR <= first_year <= last_year < _LAST_YEAR:
            continue
        period = numbers % 10**digit_count
        is_code = (period % 1 == 0) & (period >= 1) & (period <= maximum)
        spans_boundary = first_year < last_year
        if layout == "YYYYMMDDHH":
            is_code &= period % 100 <= 24
            spans_boundary = numbers.min() // 100 < numbers.max() // 100
        if is_code.all() and spans_boundary:
            raise ValueError(
                f"time looks like {layout}, from {numbers.min():.0f} to {numbers.max():.0f}, in "
                f"which adjacent periods do not always differ by 1. Give time as {remedy}"
            )
