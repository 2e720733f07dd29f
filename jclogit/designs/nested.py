"""Nested case-control studies: each case, with controls from those at risk at its time."""

import numpy as np
import pandas as pd

from jclogit.aliases import Data
from jclogit.checks import suggesting, whole_number
from jclogit.data import columns
from jclogit.data.outcome import OutcomeError, read_outcome
from jclogit.data.table import Table
from jclogit.designs import reading, rows, sampling
from jclogit.designs.reading import Names
from jclogit.errors import JclogitWarning, counted, warn

# Times often come from a subtraction, such as 2005.3 - 2005.2, which is off by 1e-12 of itself.
_ROUNDING = 1e-11


@suggesting
def risk_sets(
    data: Data,
    *,
    exit: str,
    event: str,
    entry: str | None = None,
    match: Names | None = None,
    controls: int | None = 1,
    seed: int | None = 0,
) -> pd.DataFrame:
    """Sample a nested case-control study from a cohort.

    A row is at risk at time t if `entry < t <= exit`. Cases with the same time and the same
    `match` share a set. Their controls are drawn uniformly and without replacement from the others
    then at risk, later cases included, and independently of the other sets.

    Rows with a missing time, event or match, rows with no follow-up, and cases with no possible
    control are left out, with a warning that counts them.

    Args:
        data: A row per person, or per spell of a person's follow-up.
        exit: The column of times at which follow-up ends: numbers, durations or dates.
        event: The column that is 1 or True if it ends in an event, and otherwise 0 or False.
        entry: The column of times at which it starts. By default all are at risk from the outset.
        match: A column, or several, on which controls must equal their case.
        controls: How many to draw for each case; a set with too few takes them all. `None` takes
            everyone at risk, which gives the stratified Cox model with exact ties.
        seed: Fixes the draws. With `None` they differ from call to call.

    Returns:
        The sampled rows with all their columns, plus `set`, `case` (1 or 0) and `set_time`. Rows
        are in the order of their sets, cases first. Fit `case ~ x + strata(set)`.

    Examples:
        >>> cohort = {"years": [2, 5, 3, 1], "died": [1, 0, 1, 0]}
        >>> risk_sets(cohort, exit="years", event="died", controls=None)
           years  died  set  case  set_time
        0      2     1    0     1         2
        1      5     0    0     0         2
        2      3     1    0     0         2
        3      3     1    1     1         3
        4      5     0    1     0         3
    """
    controls = None if controls is None else whole_number("controls", controls, 1)
    random = np.random.default_rng(seed)
    table = reading.open_table(data, "data")
    carried = rows.carried(table, table.names, ["set", "case", "set_time"])
    times = {x: reading.read_times(table, x, local=False) for x in (exit, entry) if x is not None}
    used, failed, since, until = _follow_up(table, times, exit, event, entry, match)

    # A case is a possible control only in the sets before its own.
    keys, case_set, cases = np.unique(until[failed], return_inverse=True, return_counts=True)
    first = np.searchsorted(keys, since, "right")
    last = np.searchsorted(keys, until, "right") - 1 - failed
    pool = np.flatnonzero(first <= last)
    first, last = first[pool], last[pool]
    sizes = sampling.set_sizes(first, last, len(keys))
    _report_lone_cases(cases, sizes)

    wanted = sizes if controls is None else np.minimum(sizes, min(controls, table.rows) * cases)
    rows.check_size(int(wanted.sum() + cases.sum()), carried, "Ask for fewer, with controls=.")
    places = sampling.draw_places(sizes, wanted, random)
    drawn = used[pool[sampling.find_people(first, last, sizes, places)]]

    # One sort of (set, is a control, row) puts the rows in order.
    own = (2 * case_set * table.rows + used[failed])[sizes[case_set] > 0]
    others = np.repeat(2 * np.arange(len(keys)) + 1, wanted) * table.rows + drawn
    role, row = np.divmod(np.sort(np.append(own, others)), table.rows)
    lengths = (cases + wanted)[sizes > 0]
    added = {
        "set": np.repeat(np.arange(len(lengths)), lengths),
        "case": 1 - role % 2,
        "set_time": times[exit].take(row[lengths.cumsum() - lengths]).repeat(lengths).array,
    }
    return pd.DataFrame(rows.take(carried, row) | added, copy=False)


def _follow_up(
    table: Table,
    times: dict[str, pd.Index],
    exit: str,
    event: str,
    entry: str | None,
    match: Names | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The usable rows, their events, and their entries and exits as keys of (group, time)."""
    outcome = reading.column(table, event)
    try:
        failed = read_outcome(outcome, counts=False)[0]
    except OutcomeError:
        raise ValueError(
            f"Column {event} must be 1 or True for an event, and otherwise 0 or False, but it has "
            f"{columns.distinct(np.asarray(outcome))}. Replace it with {event} == VALUE."
        ) from None
    group, missing = reading.read_groups(table, reading.read_names("match", match))
    missing |= {name: np.asarray(x.isna()) for name, x in (times | {event: outcome}).items()}
    used = reading.complete(missing, "row")
    ranks = _ranks(times, used)
    until, since = ranks[exit], np.zeros_like(group) if entry is None else ranks[entry]
    if entry is not None:
        reading.refuse_rows(until < since, table, [entry, exit], f"{exit} is before {entry}.")
        if (empty := used & (until == since)).any():
            warn(
                f"Left out {counted(empty.sum(), 'row')}, with "
                f"{counted(failed[empty].sum(), 'event')}, where {exit} equals {entry}. To keep "
                f"them, make {entry} a little earlier.",
                JclogitWarning,
            )
            used &= ~empty
    if not failed[used].any():
        raise ValueError(f"Column {event} marks no event in the rows that can be used.")
    base = group[used] * (until.max() + 1)
    return np.flatnonzero(used), failed[used], base + since[used], base + until[used]


def _ranks(times: dict[str, pd.Index], used: np.ndarray) -> dict[str, np.ndarray]:
    """Each time's rank among them all, from 1; 0 in rows that are not used."""
    reading.common_scale(times)
    kinds = {(x.dtype.kind == "m", getattr(x, "tz", None) is None) for x in times.values()}
    if len(kinds) > 1:
        found = ", and ".join(f"{name} is {x.dtype}" for name, x in times.items())
        raise ValueError(f"{found}. Give them the same units, and a time zone to both or neither.")
    parts = [x[used] for x in times.values()]
    values = [x.as_unit("us").asi8 if x.dtype.kind in "Mm" else x.to_numpy() for x in parts]
    found_times, inverse = np.unique(np.concatenate(values), return_inverse=True)
    slack = _ROUNDING * abs(found_times[1:]) if found_times.dtype.kind == "f" else 0
    ranks = np.zeros((len(times), len(used)), np.int64)
    rank = np.append(True, np.diff(found_times) > slack).cumsum()
    ranks[:, used] = rank[inverse].reshape(len(times), -1)
    return dict(zip(times, ranks))


def _report_lone_cases(cases: np.ndarray, sizes: np.ndarray) -> None:
    if not sizes.any():
        raise ValueError(
            "No case has anyone else at risk at its time. If you match, do so on fewer or coarser "
            "columns."
        )
    if lone := cases[sizes == 0].sum():
        warn(f"Left out {counted(lone, 'case')} with no possible control.", JclogitWarning)
