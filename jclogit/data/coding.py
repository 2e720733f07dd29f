"""What a model remembers of its input, so that it can read new rows in the same way."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_into_dataframe

from jclogit.aliases import Column, Covariates, Data, Index, Labels, Name
from jclogit.data import columns
from jclogit.data.comparability import Comparability
from jclogit.data.matrix import Matrix, read_matrix
from jclogit.data.rows import PerRow, Rows, read_rows
from jclogit.data.slopes import read_groups
from jclogit.data.strata import Strata
from jclogit.errors import listing

NEW_GROUP = "For a new group, give a label that was not fitted, or predict with new_groups=True."


class Fences(NamedTuple):
    """The values of a smooth's line column beyond which its outliers lie."""

    low: float
    high: float
    max_distance: float  # of the furthest from the median, in ranges of the typical values


@dataclass(frozen=True)
class NewRows:
    X: Matrix
    offset: np.ndarray | None
    index: Index | None
    missing: np.ndarray | None  # the rows of `X` that have a NaN
    rows: Rows | None  # their strata and outcomes, if those were asked for
    slopes: tuple[np.ndarray, Labels] | None = None  # the random slopes' covariates, and the groups

    def grouped(self) -> Strata:
        assert self.rows is not None
        return self.rows.grouped(self.missing)


@dataclass(frozen=True)
class Coding:
    """That of arrays and frames, in which each column is a term. A formula's extends it."""

    names: tuple[Name, ...]
    labelled: bool  # whether results are pandas objects
    counts: bool
    needs_offset: bool  # whether an offset was given as values, which new data cannot supply
    table: bool  # whether the fitted rows stood for many people
    random: tuple[int, ...] = field(default=(), kw_only=True)  # the columns with random slopes
    comparability: Comparability = field(default_factory=Comparability, kw_only=True)

    @property
    def term_columns(self) -> dict[Name, list[int]]:
        return {name: [j] for j, name in enumerate(self.names)}

    @property
    def smooths(self) -> dict[str, list[int]]:
        """The columns of each: its straight line, and then its bends."""
        return {}

    @property
    def smooth_fences(self) -> dict[str, Fences]:
        """The fences of each smooth whose variable has outliers."""
        return {}

    @property
    def smooth_terms(self) -> list[list[str]]:
        """The names of the smooths of each term that has any."""
        by_term = (
            [name for name, columns in self.smooths.items() if columns[0] in term_columns]
            for term_columns in (self.term_columns.values() if self.smooths else ())
        )
        return [names for names in by_term if names]

    @property
    def factor_terms(self) -> list[list[int]]:
        """The columns of each term that contains a factor."""
        return []

    @property
    def reference_counts(self) -> np.ndarray:
        """For each column, the number of its factors that are at their reference level."""
        return np.zeros(len(self.names), int)

    def order_for_elimination(self, names: Sequence[Name]) -> np.ndarray:
        """Return the indices of the columns `names` in the order of the rank analysis.

        Of dependent columns the last is dropped, so a term's reference levels come last in it.
        """
        term_start = np.zeros(len(self.names), int)
        for term_columns in self.term_columns.values():
            term_start[term_columns] = term_columns[0]
        index_of = {name: index for index, name in enumerate(self.names)}
        indices = [index_of[name] for name in names]
        return np.lexsort((self.reference_counts[indices], term_start[indices]))

    @property
    def text(self) -> str:
        """The formula, if there is one."""
        return ""

    @property
    def learnt(self) -> str:
        """The same text for any two codings that make the same columns."""
        return repr(self.names)

    @property
    def setting(self) -> tuple[object, ...]:
        """All that makes the model but its columns."""
        return self.counts, self.needs_offset

    def combine_across_processes(self, gather: Callable[[Any], list[Any]]) -> "Coding":
        """Return the coding of all the processes' rows. `gather` lists a value from each."""
        return self

    def without_data(self, stratum_count: int) -> "Coding":
        """Return a coding that holds nothing about the rows of its `stratum_count` strata."""
        return self

    def count_rows(self, X: Covariates | Data) -> int:
        return int(np.shape(X)[0])  # type: ignore[arg-type]

    def find(self, name: Name) -> list[int] | None:
        """The columns of a coefficient or a whole term, however its spaces were typed."""
        exact, loose = self._known
        return exact.get(name) or loose.get(loosely(name) if isinstance(name, str) else None)

    def columns_of(self, names: Name | list[Name] | None) -> list[int]:
        """The columns of some coefficients or terms; all of them for None."""
        if names is None:
            return list(range(len(self.names)))
        found = []
        for name in (
            names if isinstance(names, Collection) and not isinstance(names, str) else [names]
        ):
            if (own := self.find(name)) is None:
                raise ValueError(
                    f"There is no coefficient {name!r}. The model has {listing(self.names)}."
                )
            found += own
        return found

    def mean_slope(self, slope: int) -> list[int]:
        """The column of a random slope's coefficient; none if its mean is zero."""
        return [self.random[slope]]

    def new_rows(
        self,
        X: Covariates | Data,
        offset: Column | str | None = None,
        *,
        needs: tuple[str, ...] = (),
        y: Column | None = None,
        strata: Labels | None = None,
        trials: Column | None = None,
        groups: Labels | None = None,
    ) -> NewRows:
        """`needs` lists which of `"y"` and `"strata"` the caller will use."""
        each = {"y": y, "strata": strata, "trials": trials}
        given = {name: x for name, x in each.items() if x is not None}
        needs += ("trials",) * bool(needs and (self.table or "trials" in given))
        if unused := [name for name in given if name not in needs]:
            raise ValueError(f"This prediction does not use {listing(unused)}; check which=.")
        if offset is None and self.needs_offset:
            raise ValueError("The model has an offset: pass offset= for the new rows, or offset=0.")
        index = columns.shared_index({"X": X, "offset": offset, "groups": groups} | given)
        matrix, offsets, found = self._read(
            X, offset, [name for name in needs if name not in given]
        )
        given |= found
        if absent := [name for name in needs if name not in given]:
            raise ValueError(
                f"This needs {' and '.join(absent)} for the new rows."
                + " If each is one person, pass trials=1." * ("trials" in absent)
            )
        total, count = summed_offsets(offsets, len(matrix)), len(matrix)
        missing, slopes = matrix.missing_rows(), None
        if (random := self._slopes(X, matrix, groups)) is not None:
            unplaced = read_groups(random[1], count).missing
            missing = columns.either(missing, random[0].missing_rows(), unplaced)
            slopes = np.asarray(random[0].dense().T, float), random[1]
        elif groups is not None:
            raise ValueError("groups applies only to a fit with random slopes.")
        if not needs:
            return NewRows(matrix, total, index, missing, None, slopes)
        rows = read_rows(
            given.get("y"),
            given["strata"],
            PerRow(total, trials=given.get("trials")),
            count=count,
            counts=self.counts,
        )
        return NewRows(matrix, total, index, missing, rows, slopes)

    def like(
        self,
        X: Covariates | Data,
        reference: Any,
        offset: Column | str | None,
        groups: Labels | None,
    ) -> NewRows:
        """The rows to compare those of `X` with: one, or one for each."""
        if isinstance(reference, Mapping) or columns.is_pandas_series(reference):
            if absent := [name for name in self.names if name not in reference]:
                raise ValueError(f"reference lacks {listing(absent)}.")
            reference = [reference[name] for name in self.names]
        if not (is_into_dataframe(reference) or hasattr(reference, "tocsr")):
            reference = np.atleast_2d(reference)
        matrix = self._read(reference, None, [])[0]
        if len(matrix) not in (1, np.shape(X)[0]):  # type: ignore[arg-type]
            raise ValueError("reference must be one row, or one for each row of X.")
        slopes = (matrix.select(np.array(self.random)).dense().T, 0) if self.random else None
        return NewRows(matrix, None, None, None, None, slopes)

    def _slopes(
        self, X: Covariates | Data, matrix: Matrix, groups: Labels | None
    ) -> tuple[Matrix, Labels] | None:
        if not self.random:
            return None
        if groups is None:
            raise ValueError(f"The model has random slopes, so pass groups=. {NEW_GROUP}")
        return matrix.select(np.array(self.random)), groups

    def _read(
        self, X: Covariates | Data, offset: Column | str | None, wanted: list[str]
    ) -> tuple[Matrix, list[Column], dict[str, Labels]]:
        """The covariates, the offsets, and any of the `wanted` arguments that `X` holds too."""
        if self.labelled and is_into_dataframe(X):
            frame = nw.from_native(X, eager_only=True)
            if absent := [name for name in self.names if name not in frame.columns]:
                raise ValueError(f"X lacks the column {listing(absent)}.")
            X = frame[:, [frame.columns.index(name) for name in self.names]].to_native()
        matrix = read_matrix(X)
        if len(matrix.names) != len(self.names):
            raise ValueError(
                f"X has {len(matrix.names)} columns, and the model has {len(self.names)}."
            )
        return matrix, [] if offset is None else [offset], {}

    @cached_property
    def _known(self) -> tuple[dict[Name, list[int]], dict[str | None, list[int]]]:
        exact = {name: [j] for j, name in enumerate(self.names)} | self.term_columns
        return exact, {loosely(name): own for name, own in exact.items() if "(" in str(name)}


def loosely(name: Name) -> str:
    return re.sub(r"\s", "", str(name)).replace('"', "'")


def summed_offsets(offsets: list[Column], count: int) -> np.ndarray | None:
    parts = [columns.vector(np.full(count, x) if np.ndim(x) == 0 else x, "offset") for x in offsets]
    for part in (part for part in parts if len(part) != count):
        raise ValueError(f"The data have {count:,} rows but offset has {len(part):,}.")
    return sum(parts, np.zeros(count)) if parts else None
