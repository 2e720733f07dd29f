"""Self-controlled case series: each person's time, cut where age group or exposure changes."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from jclogit.aliases import Column, Data
from jclogit.checks import suggesting
from jclogit.data.table import Table
from jclogit.designs import reading, rows
from jclogit.designs.periods import Windows, age_labels, read_exposures
from jclogit.designs.reading import Names
from jclogit.errors import JclogitWarning, MissingDataWarning, counted, warn

_ADDED = ["first_day", "last_day", "events", "duration", "age"]


@suggesting
def sccs(
    data: Data,
    *,
    id: str,
    start: str,
    end: str,
    event: str,
    exposure: Names | Mapping[str, Names],
    windows: Windows | Mapping[str, Windows],
    age_breaks: Column | Sequence[object] | None = None,
) -> pd.DataFrame:
    """Cut each case's observation into intervals of one age group and one level of exposure.

    Times are whole days, durations or dates, and every range of days includes both its ends. Fit
    `events ~ EXPOSURE + age + offset(log(duration)) + strata(ID)` with `counts=True`.

    Where the windows of several doses of one exposure overlap, a day belongs to the latest dose
    that has it in a window from day 0 on; only otherwise is it a pre-exposure day, of the nearest
    dose that has it in a window. Different exposures are different factors, and both apply. People
    who were never exposed stay, as they inform the effect of age. People with no event or a missing
    `start` or `end` are left out, with a warning that counts them.

    Args:
        data: A row per event. A person's doses are those in any of their rows, and an event that
            is repeated with different doses, as by a join, counts once. Rows with the same person,
            day and doses count as several events, with a warning.
        id: The column that identifies the person.
        start: The column with the first day of observation, the same in all of a person's rows.
        end: The same for the last day.
        event: The column with the day of the event.
        exposure: The column with the day of exposure, which is missing if there was none; a list
            of columns, for different exposures; or a dict from each exposure's name to the columns
            of its doses.
        windows: Pairs `(first, last)` of days from the exposure, which is day 0. They may be
            negative, and `last` may be `math.inf`. A dict gives each exposure its own.
        age_breaks: The first day of each age group after the first, on the scale of the times.

    Returns:
        A row per interval: the id, `first_day`, `last_day`, `events`, `duration` in days, the
        factor `age`, and a factor for each exposure, whose first level is `unexposed`.

    Examples:
        >>> child = {"id": [7], "from": [1], "to": [100], "fever": [33], "jab": [30]}
        >>> sccs(child, id="id", start="from", end="to", event="fever", exposure="jab",
        ...      windows=[(0, 6)], age_breaks=[51])
           id  first_day  last_day  events  duration  age        jab
        0   7          1        29       0        29  <51  unexposed
        1   7         30        36       1         7  <51        0-6
        2   7         37        50       0        14  <51  unexposed
        3   7         51       100       0        50  51+  unexposed
    """
    exposures = read_exposures(exposure, windows)
    for name in (name for name in exposures if name in _ADDED):
        raise ValueError(
            f"The result would have two columns named {name}. Give the exposure another name, as "
            f"in exposure={{'drug': {exposures[name].columns}}}."
        )
    table = reading.open_table(data, "data")
    doses = list(dict.fromkeys(x for each in exposures.values() for x in each.columns))
    days, breaks, dated = _read_days(table, [start, end, event, *doses], age_breaks)
    person, used, examples = _read_people(table, days, id, start, end, event)
    carried = rows.carried(table, [id], [*_ADDED, *exposures])

    # People lie end to end on one line of days, so far apart that no window reaches a neighbour.
    origin = int(np.nanmin(list(days.values())))
    reach = int(np.nanmax(list(days.values()))) - origin + 1
    stride = 3 * reach

    def on_line(name: str, among: np.ndarray) -> np.ndarray:
        among = among[~np.isnan(days[name][among])]
        return person[among] * stride + (days[name][among].astype(np.int64) - origin)

    opens, closes = on_line(start, examples), on_line(end, examples) + 1
    given = {
        name: (
            rows.distinct(np.concatenate([on_line(x, used) for x in each.columns])),
            each.windows.clip(-reach, reach).astype(np.int64),
        )
        for name, each in exposures.items()
    }
    low, high = np.searchsorted(breaks, [days[start][examples], days[end][examples]], "right")
    most = sum(len(at) * len(_edges(spans)) for at, spans in given.values())
    most += len(opens) + int((high - low).sum())
    rows.check_size(most, carried, "Use fewer age groups or windows.")
    birthdays = np.repeat(np.arange(len(opens)) * stride, high - low)
    birthdays += breaks[rows.runs(low, high - low)] - origin
    changes = {name: _changes(*x, opens, closes, stride) for name, x in given.items()}
    cuts = rows.distinct(np.concatenate([opens, birthdays, *(at for at, _ in changes.values())]))

    owner, day = np.divmod(cuts, stride)
    day += origin
    duration = np.minimum(np.append(cuts[1:], closes[-1]), closes[owner]) - cuts
    events = on_line(event, _once_each(used, person, days[event], [days[x] for x in doses]))
    added = {
        "first_day": day.astype("M8[D]") if dated else day,
        "last_day": (day + duration - 1).astype("M8[D]" if dated else np.int64),
        "events": np.bincount(np.searchsorted(cuts, events, "right") - 1, minlength=len(cuts)),
        "duration": duration,
        "age": pd.Categorical.from_codes(
            np.searchsorted(breaks, day, "right"), age_labels(breaks, dated)
        ),
    }
    for name, (at, level) in changes.items():
        codes = np.repeat(level, np.diff(np.searchsorted(cuts, at), append=len(cuts)))
        added[name] = pd.Categorical.from_codes(codes, exposures[name].labels)
    return pd.DataFrame(rows.take(carried, examples[owner]) | added, copy=False)


def _read_days(
    table: Table, names: list[str], age_breaks: Column | Sequence[object] | None
) -> tuple[dict[str, np.ndarray], np.ndarray, bool]:
    """The columns and the breaks as whole days, and whether they were dates."""
    times = {name: reading.read_times(table, name, local=True) for name in names}
    if age_breaks is not None and not pd.api.types.is_list_like(age_breaks):
        raise ValueError(f"age_breaks must be a list of days, not {age_breaks!r}.")
    listed = Table({"age_breaks": pd.Series(age_breaks)})
    label = "the option age_breaks"
    times[label] = reading.read_times(listed, "age_breaks", local=True)
    dated, days = reading.common_scale(times), reading.as_days(times)
    breaks = days.pop(label)
    if (_not_days(breaks) | np.isnan(breaks)).any() or (np.diff(breaks) <= 0).any():
        raise ValueError(f"age_breaks must be whole days in increasing order, not {age_breaks!r}.")
    for name, values in days.items():
        advice = f"Column {name} must hold whole days, up to 1e9. Convert it, and round it down."
        reading.refuse_rows(_not_days(values), table, [name], advice)
    return days, breaks.astype(np.int64), dated


def _not_days(values: np.ndarray) -> np.ndarray:
    return (values > np.floor(values)) | (abs(values) > reading.MOST_DAYS)


def _read_people(
    table: Table, days: dict[str, np.ndarray], id: str, start: str, end: str, event: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's person, the rows of the people who stay, and the first row of each of them."""
    person, missing = reading.read_groups(table, [id])
    used = reading.complete(missing, "row")
    first = np.unique(person, return_index=True)[1]

    def anywhere(mask: np.ndarray) -> np.ndarray:
        return np.bincount(person[mask & used], minlength=len(first)) > 0

    stay = anywhere(used)
    gaps = {name: anywhere(np.isnan(days[name])) for name in (start, end)}
    gaps[event] = ~anywhere(~np.isnan(days[event]))
    stay[stay] = reading.complete({x: gap[stay] for x, gap in gaps.items()}, "person", "people")
    used &= stay[person]
    if blank := np.isnan(days[event][used]).sum():
        warn(
            f"Took only the exposures from {counted(blank, 'row')} with a missing {event}.",
            MissingDataWarning,
        )
    for name in (start, end):
        reading.refuse_rows(
            used & (days[name] != days[name][first[person]]),
            table,
            [id, name],
            f"{name} differs between the rows of one {id}. Correct it, or give each period of "
            f"observation its own {id}.",
        )
    backwards = used & (days[end] < days[start])
    reading.refuse_rows(backwards, table, [id, start, end], f"{end} is before {start}.")
    reading.refuse_rows(
        used & ((days[event] < days[start]) | (days[event] > days[end])),
        table,
        [id, start, end, event],
        f"{event} is outside the observation from {start} to {end}. Correct or drop such rows.",
    )
    return (stay.cumsum() - 1)[person], np.flatnonzero(used), first[stay]


def _once_each(
    used: np.ndarray, person: np.ndarray, event: np.ndarray, doses: list[np.ndarray]
) -> np.ndarray:
    """The rows that are events. A join repeats each with every dose, so one dose's rows count."""
    frame = pd.DataFrame(dict(enumerate(x[used] for x in (person, event, *doses))))
    copy = frame.groupby(list(frame), dropna=False, sort=False).cumcount()
    once = (~frame[[0, 1]].assign(copy=copy).duplicated() & frame[1].notna()).to_numpy()
    if repeats := (copy[once] > 0).sum():
        warn(
            f"Counted {counted(repeats, 'event')} on the same day as another of the same person's. "
            "If those rows are copies, drop them first.",
            JclogitWarning,
        )
    return used[once]


def _edges(windows: np.ndarray) -> np.ndarray:
    """Return the days from a dose on which the level can change. Precedence changes on day 0."""
    return np.union1d(windows[:, 0], np.append(windows[:, 1] + 1, 0))


def _changes(
    doses: np.ndarray, windows: np.ndarray, opens: np.ndarray, closes: np.ndarray, stride: int
) -> tuple[np.ndarray, np.ndarray]:
    """The days on which a person's observation starts or their level changes, and the new level."""
    edges, owner = doses[:, None] + _edges(windows), doses[:, None] // stride
    days = rows.distinct(np.append(opens, edges[(edges > opens[owner]) & (edges < closes[owner])]))
    doses = np.append(-2 * stride, doses)
    # Ranges are assigned in increasing precedence: those before day 0 and then the others, each
    # from the farthest from the dose to the nearest. A window that spans day 0 has both parts.
    numbered = list(enumerate(windows, 1))
    before = [(number, first, min(last, -1)) for number, (first, last) in numbered if first < 0]
    after = [(number, max(first, 0), last) for number, (first, last) in numbered if last >= 0]
    level = np.zeros(len(days), np.int64)
    for number, first, last in [*before, *reversed(after)]:
        latest = doses[np.searchsorted(doses, days - first, "right") - 1]
        level[days - latest <= last] = number
    new = (np.diff(level, prepend=-1) != 0) | (days == opens[days // stride])
    return days[new], level[new]
