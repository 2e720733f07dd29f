"""A study: checked data, as every entry point takes them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jclogit.aliases import Column, Covariates, Labels
from jclogit.data import columns, vectors
from jclogit.data.coding import Coding
from jclogit.data.labels import Keys
from jclogit.data.limits import check_width
from jclogit.data.lost import Lost
from jclogit.data.matrix import Matrix, Send, read_matrix
from jclogit.data.outcome import OutcomeError, looks_binary
from jclogit.data.rows import PerRow, Rows, read_rows
from jclogit.data.slopes import Random, Request, read_groups
from jclogit.data.strata import Strata, informative
from jclogit.errors import MissingDataWarning, counted, warn

REPEAT = "Give each person a row, with an outcome of 0 or 1."


class Tally(NamedTuple):
    """What went into the likelihood, and what did not. A table counts as its repeated rows."""

    rows: int
    cases: int
    strata: int
    rows_set_aside: int  # in strata with no case, no control or no weight, or with no time at risk
    strata_set_aside: int
    rows_missing: int
    strata_lost: int  # set aside, or gone altogether, because of those rows


@dataclass(frozen=True)
class Study:
    X: Matrix
    strata: Strata
    coding: Coding
    tally: Tally
    excluded: int  # rows outside the subset
    idle: int  # rows with no time at risk, which are among those set aside
    random: Random | None = None
    lost: Lost | None = None
    missing_cause: str = ""  # for the warning, if values are missing because a lag has no time

    @classmethod
    def of(
        cls,
        X: Matrix,
        rows: Rows,
        coding: Coding,
        slopes: tuple[Matrix, list[int], Keys, str] | None = None,
    ) -> "Study":
        """`slopes` are random ones: their covariates, their blocks, the groups and their name."""
        missing = (x.missing_rows(rows.left_out) for x in (X, *(slopes or ())[:1]))
        strata = rows.grouped(columns.either(*missing))
        excluded = 0 if rows.excluded is None else int(rows.excluded.sum()) - rows.idle
        counts = tally_of(rows, strata), excluded, rows.idle * strata.counts
        lost = Lost.of(X, rows, strata) if counts[0].rows_missing and coding.text else None
        return cls(
            X,
            strata,
            coding,
            *counts,
            slopes and Random.of(strata, *slopes),
            lost,
            rows.missing_cause,
        )

    def checked(self) -> "Study":
        """Refuse a study with nothing to estimate from, and warn of rows that were left out."""
        tally = self.tally
        if tally.strata:
            warn_of_missing(tally, self.missing_cause)
            return self
        if tally.rows_set_aside + tally.rows_missing == 0:
            raise ValueError("The data have no rows.")
        needs = "an event and at least two rows" if self.strata.counts else "a case and a control"
        missing = f" {describe_missing(tally)} {self.missing_cause}" if tally.rows_missing else ""
        raise ValueError(
            f"There is no informative stratum: none of the {tally.strata_set_aside:,} has {needs}, "
            f"and a weight above 0. Check that strata names the matched sets and y the cases."
            + missing.rstrip()
        )

    def refuse_table(self, job: str) -> None:
        if self.strata.trials is not None:
            raise ValueError(f"{job} takes no cbind(). {REPEAT}")

    def refuse_formula_terms(self, job: str) -> None:
        if self.strata.offset is not None or self.strata.cluster is not None:
            raise ValueError(f"{job} takes no offset() or cluster() term.")


def read_arrays(
    X: Covariates,
    y: Column,
    strata: Labels | None,
    per_row: PerRow,
    *,
    counts: bool = False,
    most_columns: int | None = None,
    send: Send = Matrix.on_host,
    random: Request | None = None,
) -> Study:
    if strata is None:
        raise ValueError("strata is required: one label per row, naming its matched set.")
    matrix = read_matrix(X, send=send)
    if len(matrix.names) > 1 and len(matrix) != len(matrix.names) == np.size(y):
        raise ValueError(f"X has {len(matrix):,} rows but y has {np.size(y):,}. Is X transposed?")
    index = columns.shared_index(
        {"X": X, "y": y, "strata": strata, "groups": random and random.groups} | per_row.given()
    )
    try:
        rows = read_rows(y, strata, per_row, count=len(matrix), counts=counts, index=index)
    except OutcomeError as error:
        for name in (name for name, x in (("X", X), ("strata", strata)) if looks_binary(x)):
            order = f"Are {name} and y swapped? The order is (X, y, strata)."
            raise ValueError(f"{error} {order}") from None
        raise
    check_width(len(matrix.names), most_columns)
    rows.query_marks()
    kind = counts, "offset" in rows.numbers, rows.trials is not None
    coding = Coding(matrix.names, columns.is_labelled(X), *kind)
    if random is None:
        return Study.of(matrix, rows, coding)
    chosen, groups = random.numbers(matrix.names), read_groups(random.groups, len(matrix))
    blocks = [0 if random.correlated else k for k in range(len(chosen))]
    rows = replace(rows, left_out=columns.either(rows.left_out, groups.missing))
    slopes = matrix.select(np.array(chosen, int)), blocks, groups, "group"
    return Study.of(matrix, rows, replace(coding, random=chosen), slopes)


def tally_of(rows: Rows, strata: Strata) -> Tally:
    unused, complete = np.flatnonzero(~strata.used), vectors.total(strata.size)
    aside = int(strata.people[unused].sum())
    cases = vectors.total(strata.cases) - int(strata.cases[unused].sum())
    missing = len(rows.y) - complete - (0 if rows.excluded is None else int(rows.excluded.sum()))
    lost = (
        rows.could_inform() - int(informative(strata.cases, strata.people, strata.counts).sum())
        if missing
        else 0
    )
    used = vectors.total(strata.people) - aside, cases, len(strata) - len(unused)
    return Tally(*used, aside + rows.idle * strata.counts, len(unused), missing, lost)


def warn_of_missing(tally: Tally, cause: str = "") -> None:
    if tally.rows_missing:
        warn(f"{describe_missing(tally)} {cause}".rstrip(), MissingDataWarning)


def describe_missing(tally: Tally) -> str:
    return (
        f"Missing values: {counted(tally.rows_missing, 'row')} left out, and with them "
        f"{counted(tally.strata_lost, 'stratum', 'strata')} that lost the last case or control."
    )
