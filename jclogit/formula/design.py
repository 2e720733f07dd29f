"""A formula's terms as they were fitted, ready to be evaluated on new rows."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from narwhals.dependencies import is_into_dataframe

from jclogit.aliases import Column, Covariates, Data, Labels, Name
from jclogit.data.coding import NEW_GROUP, Coding, Fences, NewRows
from jclogit.data.comparability import Comparability
from jclogit.data.matrix import Matrix
from jclogit.data.table import Table, no_such_column
from jclogit.errors import AliasingWarning, counted, listing, warn
from jclogit.formula import constants, variables
from jclogit.formula.evaluation import column
from jclogit.formula.expressions import Expression, Scope
from jclogit.formula.syntax import Formula
from jclogit.formula.terms import Term
from jclogit.formula.values import Basis

_MIN_KEPT_SIZE = 32  # a constant of this size is part of the model
_MAX_KEPT_LEVELS = 4  # of a text column that is not a factor, as in I(sex == "m")


class Example(NamedTuple):
    """What the fitted rows held in one column of the data."""

    least: Hashable
    typical: Hashable
    greatest: Hashable
    levels: tuple[Hashable, ...] | None = None
    spread: tuple[Hashable, ...] = ()  # near the 5th, 25th, 75th and 95th percentiles
    order: pd.CategoricalDtype | None = None  # of an ordered categorical
    is_binary: bool = False  # whether its values are 0 and 1

    @classmethod
    def from_parts(cls, parts: Sequence["Example"]) -> "Example":
        """Summarize a column from its parts. Each quantile is the median of theirs."""
        parts = [part for part in parts if part.typical is not None] or parts
        if parts[0].levels is not None:
            levels = tuple(dict.fromkeys(level for part in parts for level in part.levels or ()))
            return parts[0]._replace(levels=levels)
        if not parts[0].is_number:
            return parts[0]
        values = np.sort([[x.least, x.greatest, x.typical, *x.spread] for x in parts], axis=0)
        least = values[0, 0]
        greatest = values[-1, 1]
        median, *quantiles = values[len(parts) // 2, 2:]
        is_binary = (least, greatest) == (0, 1) and all(
            part.is_binary or part.least == part.greatest in (0, 1) for part in parts
        )
        return cls(least, median, greatest, spread=tuple(quantiles), is_binary=is_binary)

    @property
    def is_number(self) -> bool:
        return self.levels is None and isinstance(self.typical, np.number | np.bool_)


@dataclass(frozen=True)
class Design(Coding):
    formula: Formula
    scope: Scope
    terms: tuple[Term, ...]
    examples: Mapping[str, Example]  # for each column that a term reads
    random_terms: tuple[Term, ...]
    label_columns: frozenset[str]  # those that identify strata, clusters or groups
    removed_constants: frozenset[str] = frozenset()  # by `without_data`; terms that read them fail
    removed_columns: frozenset[str] = frozenset()  # those whose examples it removed

    @cached_property
    def term_columns(self) -> dict[Name, list[int]]:
        ends = accumulate(term.width for term in self.terms)
        return {t.name: list(range(end - t.width, end)) for t, end in zip(self.terms, ends)}

    @cached_property
    def smooths(self) -> dict[str, list[int]]:
        return {
            term.name + label: own.tolist()
            for term in self.terms
            if (labels := term.variables[0].smooths)
            for label, own in zip(
                labels, np.split(np.array(self.term_columns[term.name]), len(labels))
            )
        }

    @property
    def smooth_fences(self) -> dict[str, Fences]:
        return {
            term.name + label: basis.fences
            for term in self.terms
            for state in term.variables[0].state.values()
            for label, basis in zip(term.variables[0].smooths, state.get("bases", ()))
            if basis.fences is not None
        }

    @property
    def factor_terms(self) -> list[list[int]]:
        return [self.term_columns[term.name] for term in self.terms if term.has_factor]

    @cached_property
    def reference_counts(self) -> np.ndarray:
        return np.array([count for term in self.terms for count in term.reference_counts], int)

    @property
    def text(self) -> str:
        return self.formula.text

    @property
    def learnt(self) -> str:
        return repr([self.names, *((v.state, v.levels) for t in self.terms for v in t.variables)])

    @property
    def setting(self) -> tuple[object, ...]:
        return *super().setting, self.formula.outcome, self.formula.offsets

    def combine_across_processes(self, gather: Callable[[Any], list[Any]]) -> "Design":
        examples, comparabilities = zip(*gather((self.examples, self.comparability)))
        return replace(
            self,
            examples={x: Example.from_parts([part[x] for part in examples]) for x in self.examples},
            comparability=Comparability.from_parts(comparabilities),
        )

    def without_data(self, stratum_count: int) -> "Design":
        max_size = int(np.clip(stratum_count // 2, _MIN_KEPT_SIZE, constants.MAX_CONSTANT_SIZE))
        scope, removed = constants.remove_large_constants(
            self.scope, self.formula.expressions, self.label_columns, max_size
        )
        variables = [variable for term in self.terms for variable in term.variables]
        factors = {
            name
            for variable in variables
            if (name := variable.expression.factor_of or "") in self.examples
            and {*(variable.levels or ())} >= {*(self.examples[name].levels or ())}
        }
        factors |= {name for x in variables if x.smooths for name in x.expression.values}
        exposures = {name for part in self.formula.expressions for name in part.exposures}
        examples = dict(self.examples)
        for name, example in self.examples.items():
            # A factor's levels are in the coefficients' names. Others can be identifiers.
            is_label = name in self.label_columns or name not in exposures
            max_levels = _MAX_KEPT_LEVELS if example.order is None else max_size
            if len(example.levels or ()) > (0 if is_label else max_levels) and name not in factors:
                del examples[name]
                if example.order is not None and name in exposures:  # Comparisons need the order.
                    removed |= {name}
            elif example.order is not None and len(example.order.categories) > max_size:
                examples[name] = example._replace(order=pd.CategoricalDtype(example.levels, True))
        components = {
            name: linked if name in examples else ()
            for name, linked in self.comparability.components.items()
        }
        return replace(
            self,
            scope=scope,
            examples=examples,
            comparability=Comparability(components),
            removed_constants=self.removed_constants | removed,
            removed_columns=self.removed_columns | (self.examples.keys() - examples),
        )

    def count_rows(self, X: Covariates | Data) -> int:
        return Table(X).rows

    def levels(self, name: str) -> list[Hashable] | None:
        """A column's levels, reference first, if it is a factor by its type or as in `C(x)`."""
        for variable in (v for term in self.terms for v in term.variables):
            if variable.levels and variable.expression.factor_of == name:
                levels = list(variable.levels)
                return [levels.pop(variable.reference), *levels]
        return list(self.examples[name].levels or ()) or None

    def mean_slope(self, slope: int) -> list[int]:
        def spelled(terms: Sequence[Term]) -> list[set[str]]:
            each = (own for term in terms for own in [*term.suffixes] or [[]])
            return [{v.expression.text + suffix for v, suffix in own} for own in each]

        def read(term: Term) -> set[str]:
            return set(self.scope.columns_of(v.expression for v in term.variables))

        wanted = spelled(self.random_terms)[slope]
        found = [j for j, own in enumerate(spelled(self.terms)) if own == wanted]
        own = [term for term in self.random_terms for _ in range(term.width)][slope]
        for other in (x for x in self.terms if not found and read(x) & read(own)):
            raise ValueError(
                f"The slopes of {own.name} have no one mean, as no coefficient is named like them "
                f"and {other.name} also moves with them. Use random_effects, or predict."
            )
        return found

    def matrix(
        self, table: Table, terms: Sequence[Term], left_out: np.ndarray | None = None
    ) -> Matrix:
        """Any rows in the learnt coding, with NaN where a value is missing.

        Those that are `left_out` may have unseen levels.
        """
        values = {}
        for variable in (v for term in terms for v in term.variables):
            if (expression := variable.expression) not in values:
                self._prepare(expression, table, learnt=True)
                found, _ = variables.read(expression, table, self.scope, variable.state)
                values[expression] = variable.values(found, left_out)
        return matrix_of(terms, values, table)

    def offsets(self, table: Table, offsets: Sequence[Expression]) -> list[Column]:
        for expression in offsets:
            self._prepare(expression, table, learnt=False)
        return [column(expression, table, self.scope) for expression in offsets]

    def _read(
        self, X: Covariates | Data, offset: Column | str | None, wanted: list[str]
    ) -> tuple[Matrix, list[Column], dict[str, Labels]]:
        table, formula = Table(X), self.formula
        matrix, offsets = self.matrix(table, self.terms), self.offsets(table, formula.offsets)
        if offset is not None:
            offsets.append(table.original(offset) if isinstance(offset, str) else offset)
        found = {}
        if "y" in wanted:
            found["y"] = column(formula.outcome, table, self.scope)
        if "strata" in wanted:
            found["strata"] = [column(part, table, self.scope) for part in formula.strata]
        if (
            "trials" in wanted
            and formula.trials
            and all(x in table for x in self.scope.columns_of([formula.trials]))
        ):
            found["trials"] = column(formula.trials, table, self.scope)
        return matrix, offsets, found

    def like(
        self,
        X: Covariates | Data,
        reference: Any,
        offset: Column | str | None,
        groups: Labels | None,
    ) -> NewRows:
        """A column that the reference lacks is each row's own, as are its group and its times."""
        table = Table(X)
        if not is_into_dataframe(reference):
            if not hasattr(reference, "items"):
                raise ValueError("With a formula, reference is a dict or a row of a data frame.")
            reference = {
                key: np.atleast_1d(x) if np.ndim(x) else [x] for key, x in reference.items()
            }
        if (given := Table(reference)).rows not in (1, table.rows):
            raise ValueError(f"reference must be one row, or one for each of {table.rows:,}.")
        for name in (x for x in given.names if x not in table):
            raise ValueError("In reference: " + no_such_column(name, table.names))
        parts = [*self.formula.variables, *self.formula.offsets]
        moved = {name for part in parts for name in part.exposures if name in given}
        for name in (x for part in parts for x in part.timing & moved):
            raise ValueError(f"{name} places the rows of a lag, so reference cannot change it.")
        for name in (x for x in self.scope.columns_of(self.formula.groups) if x in given):
            if np.any(np.asarray(given[name], object) != np.asarray(table[name], object)):
                raise ValueError(
                    f"Rows are compared within their group. Drop {name} from reference."
                )
        rows = {
            name: pd.Series(given.original(name) if name in moved else table.original(name)).array
            for name in self.scope.columns
            if name in table
        }
        rows = {name: x.take(np.arange(table.rows) % len(x)) for name, x in rows.items()}
        offset = table.original(offset) if isinstance(offset, str) else offset
        references = self.new_rows(pd.DataFrame(rows, table.index), offset, groups=groups)
        is_identified = np.ones(table.rows, bool)
        restricted = sorted(moved & self.comparability.components.keys())
        for name in restricted:
            is_identified &= self.comparability.is_comparable(name, table[name], Table(rows)[name])
        if is_identified.all():
            return references
        warn(
            f"{counted((~is_identified).sum(), 'row')}: NaN, as no stratum compares their value of "
            f"{listing(restricted)} with the reference's.",
            AliasingWarning,
        )
        masked = np.where(is_identified[:, None], references.X.dense().T, np.nan)
        return replace(references, X=replace(references.X, parts=(masked,)))

    def _slopes(
        self, X: Covariates | Data, matrix: Matrix, groups: Labels | None
    ) -> tuple[Matrix, Labels] | None:
        if not self.random_terms:
            return None
        table = Table(X)
        if groups is None:
            if absent := [x for x in self.scope.columns_of(self.formula.groups) if x not in table]:
                raise ValueError(f"The new rows need the column {absent[0]}. {NEW_GROUP}")
            groups = [column(part, table, self.scope) for part in self.formula.groups]
        return self.matrix(table, self.random_terms), groups

    def _prepare(self, expression: Expression, table: Table, learnt: bool) -> None:
        """See that it means on these rows what it meant on the fitted ones."""
        from jclogit.formula.rowwise import is_rowwise

        needed = constants.find_names(self.scope.get_tree(expression))
        if names := listing(self.removed_constants & needed):
            raise ValueError(
                f"{expression.text} needs {names}, which could describe the fitted rows, and this "
                "result was kept without its data. Make the term a column of the data, and refit."
            )
        if not is_rowwise(expression, self.scope, learnt):
            raise ValueError(
                f"{expression.text} may depend on a whole column, as x - x.mean() does, or on rows "
                "from outside the data, so it has no one value on other rows. Make it a column of "
                "the data, or use center(x) or scale(x); if f takes one value, write x.map(f)."
            )
        for name in expression.values if not expression.factor_of else ():
            if name in self.examples and (order := self.examples[name].order):
                table.order(name, order)


def matrix_of(terms: Sequence[Term], values: Mapping[Expression, Basis], table: Table) -> Matrix:
    if not terms:
        return Matrix.empty(table.rows)
    eps = [max(variable.eps for variable in term.variables) for term in terms]
    return Matrix(
        tuple(term.columns(values, table) for term in terms),
        tuple(name for term in terms for name in term.names),
        np.repeat(eps, [term.width for term in terms]),
    )
