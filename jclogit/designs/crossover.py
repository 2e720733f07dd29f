"""Case-crossover studies: each event's day, beside the same weekdays of its month."""

import numpy as np
import pandas as pd

from jclogit.aliases import Data
from jclogit.checks import suggesting
from jclogit.data.set_copies import format_copy_labels
from jclogit.data.table import Table, no_such_column
from jclogit.designs import reading, rows
from jclogit.designs.reading import Names
from jclogit.errors import JclogitWarning, MissingDataWarning, counted, listing, warn


@suggesting
def case_crossover(
    events: Data,
    series: Data,
    *,
    date: str,
    by: Names | None = None,
    keep: Names | None = None,
) -> pd.DataFrame:
    """Count events on the days of an exposure series, in time-stratified sets.

    A set holds the days of one place, year, month and weekday. Everyone in a place shares its
    exposures, so `clogit("events ~ x + strata(set)", frame, counts=True)` has the estimates and
    errors of a set for each event, at the cost of the daily counts.

    Every row of the series is in the result, so that lags can reach it. The fit sets aside the sets
    with no event. Events with a missing value, or on a day or in a place that the series lacks, are
    left out, with a warning that counts them.

    Args:
        events: A row per event.
        series: A row per place and day, with the exposures. Days may be absent, but not repeated.
        date: The column of dates in both: datetimes, `date` objects or ISO text. A time of day
            belongs to the day on its own clock.
        by: The column, or columns, that name the place in both.
        keep: Columns of `events` that may modify the effect, such as sex, as in `x + x:sex`. Each
            combination of them gets its own copy of the sets in which it has events, and an
            identifier gives each person theirs. Days that none needs appear once, in sets with no
            event, and with the other sets' values in these columns as filler. Sets then have labels
            such as `17 copy 3`, from which standard errors know that the copies share their days.

    Returns:
        The rows of `series` in their order, with all their columns, plus those of `keep`, `events`
        and `set`.

    Examples:
        >>> days = ["2024-03-01", "2024-03-02", "2024-03-08"]
        >>> deaths = {"day": ["2024-03-08 09:30", "2024-03-08 22:15"]}
        >>> case_crossover(deaths, {"day": days, "ozone": [31, 40, 58]}, date="day")
                  day  ozone  events  set
        0  2024-03-01     31       0    0
        1  2024-03-02     40       0    1
        2  2024-03-08     58       2    0
    """
    by, keep = reading.read_names("by", by), reading.read_names("keep", keep)
    cases, daily = reading.open_table(events, "events"), reading.open_table(series, "series")
    shared = [*reading.read_names("date", date), *by]
    for label, table, names in (("events", cases, shared + keep), ("series", daily, shared)):
        for name in (name for name in names if name not in table):
            raise ValueError(f"In {label}: {no_such_column(name, table.names)}")
    carried = rows.carried(daily, daily.names, ["events", "set", *keep])
    kept = rows.carried(cases, keep, ["events", "set"])

    event_day, day = _read_days({"events": cases, "series": daily}, date)
    event_place, place = _read_places(cases, daily, by)
    known = ~np.isnan(day) & (place >= 0)
    if not known.any():
        raise ValueError(f"Every row of series has a missing {' or '.join(shared)}.")
    if not known.all():
        warn(
            f"Put {counted((~known).sum(), 'row')} of series with a missing "
            f"{' or '.join(shared)} in a set with no event.",
            MissingDataWarning,
        )
    row = _find_rows(event_place, event_day, place, day, known, daily, shared)

    kind, missing = reading.read_groups(cases, keep)
    missing |= {name: cases[name].isna().to_numpy() for name in by} | {date: np.isnan(event_day)}
    usable = reading.complete(missing, "event")
    _report_outside(usable & (row < 0), usable, event_place, cases, date, by)
    used = np.flatnonzero(usable & (row >= 0))

    stratum = _strata(place, day, known)
    if not keep:
        added = {"events": np.bincount(row[used], minlength=daily.rows), "set": stratum}
        return pd.DataFrame(rows.take(carried, np.arange(daily.rows)) | added, copy=False)
    kind = _in_order(kind[used], used, [cases[name] for name in keep])
    day_row, example, added = _split(stratum, row[used], kind, carried | kept)
    taken = rows.take(carried, day_row) | rows.take(kept, used[example])
    return pd.DataFrame(taken | added, copy=False)


def _read_days(tables: dict[str, Table], date: str) -> list[np.ndarray]:
    times = {f"{date} in {k}": reading.read_times(x, date, local=True) for k, x in tables.items()}
    for name in (name for name, x in times.items() if x.dtype.kind != "M"):
        raise ValueError(
            f"{name} must hold dates, which have months and weekdays. Convert it with "
            'pd.to_datetime(x, unit="D", origin=...) or '
            'pd.to_datetime(x.astype(str), format="%Y%m%d").'
        )
    return list(reading.as_days(times).values())


def _read_places(cases: Table, daily: Table, by: list[str]) -> list[np.ndarray]:
    """The places of both, in the series' numbering; -1 if missing or not in the series."""
    place, missing = reading.read_groups(daily, by)
    event_place = reading.read_groups(cases, by)[0]
    if not by:
        return [event_place, place]
    labels = []
    for table, codes in ((daily, place), (cases, event_place)):
        examples = np.empty(codes.max() + 1, np.int64)
        examples[codes] = np.arange(len(codes))
        labels.append(zip(*(table[name].take(examples).tolist() for name in by)))
    numbers = {label: number for number, label in enumerate(labels[0])}
    found = np.array([numbers.get(label, -1) for label in labels[1]])
    return [found[event_place], np.where(np.any(list(missing.values()), axis=0), -1, place)]


def _find_rows(
    event_place: np.ndarray,
    event_day: np.ndarray,
    place: np.ndarray,
    day: np.ndarray,
    known: np.ndarray,
    daily: Table,
    names: list[str],
) -> np.ndarray:
    """Each event's row of the series, or -1."""
    width = place.max() + 2
    keys = pd.Index((day * width + place)[known])
    if not keys.is_unique:
        repeated = np.zeros_like(known)
        repeated[known] = keys.duplicated()
        reading.refuse_rows(
            repeated,
            daily,
            names,
            "series has several rows for one place and day. Name the place in by=, or reduce the "
            "series to one row a day.",
        )
    return np.append(np.flatnonzero(known), -1)[keys.get_indexer(event_day * width + event_place)]


def _report_outside(
    outside: np.ndarray,
    usable: np.ndarray,
    place: np.ndarray,
    cases: Table,
    date: str,
    by: list[str],
) -> None:
    if outside.sum() == usable.sum():
        reading.refuse_rows(
            outside,
            cases,
            [*by, date],
            "No event is on a day and in a place of the series. Check that the two cover the same "
            "dates, and that places are not text in one and numbers in the other.",
        )
    if outside.any():
        message = f"Left out {counted(outside.sum(), 'event')} outside the series"
        if (lost := outside & (place < 0)).any():
            places = pd.DataFrame({name: cases[name][lost] for name in by}).drop_duplicates()
            names = listing(("/".join(map(str, x)) for x in places.itertuples(index=False)), 5)
            message += f", {lost.sum():,} of them in places that it lacks: {names}"
        warn(message + ".", JclogitWarning)


def _strata(place: np.ndarray, day: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Numbered as they appear. Rows that are not `known` share one."""
    whole = np.where(known, day, 0).astype(np.int64)
    month = whole.view("M8[D]").astype("M8[M]").view(np.int64)
    keys = ((month - month.min()) * 7 + whole % 7) * (place.max() + 1) + place
    return pd.factorize(np.where(known, keys, -1))[0]


def _in_order(kind: np.ndarray, row: np.ndarray, columns: list[pd.Series]) -> np.ndarray:
    """The kinds, numbered by their values and not by the order of the events."""
    kind, found = pd.factorize(kind)
    (example := np.empty(len(found), np.int64))[kind] = row
    ranks = [pd.factorize(column.take(example), sort=True)[0] for column in columns]
    return np.argsort(np.lexsort(ranks[::-1]))[kind]


def _split(
    stratum: np.ndarray, row: np.ndarray, kind: np.ndarray, columns: dict[str, pd.Series]
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """A set for each stratum and kind of event in it, and one for each stratum with none.

    Gives each new row's place in the series, an event of its kind, and its `events` and `set`.
    """
    days, kinds = np.bincount(stratum), kind.max() + 1
    event_keys = stratum[row] * kinds + kind
    idle = np.flatnonzero(np.bincount(stratum[row], minlength=len(days)) == 0)
    # Idle sets take even steps through the others' kinds, which leaves means and knots as they
    # were.
    needed = np.sort(rows.distinct(event_keys) % kinds)
    filler = needed[(2 * np.arange(len(idle)) + 1) * len(needed) // (2 * max(len(idle), 1))]
    keys = rows.distinct(np.append(event_keys, idle * kinds + filler))
    copies = np.bincount(keys // kinds)
    rows.check_size(int(copies @ days), columns, "Name fewer or coarser columns in keep=.")

    # Each row of the series is repeated once for each set of its stratum.
    first_set, repeats = (copies.cumsum() - copies)[stratum], copies[stratum]
    sets = rows.runs(first_set, repeats)
    position = (repeats.cumsum() - repeats - first_set)[row] + pd.Index(keys).get_indexer(
        event_keys
    )
    examples = np.empty(kinds, np.int64)
    examples[kind] = np.arange(len(kind))
    labels = pd.Categorical.from_codes(sets, format_copy_labels(*np.divmod(keys, kinds)))
    return (
        np.repeat(np.arange(len(stratum)), repeats),
        examples[keys % kinds][sets],
        {"events": np.bincount(position, minlength=len(sets)), "set": labels},
    )
