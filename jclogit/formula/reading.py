"""From a formula and its data to a study. As in R, terms are computed before any row is dropped."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from jclogit.aliases import Column, Context, Data
from jclogit.data import columns
from jclogit.data.coding import summed_offsets
from jclogit.data.labels import read_labels
from jclogit.data.limits import check_width
from jclogit.data.matrix import Matrix, Send
from jclogit.data.rows import PerRow, Rows, read_rows
from jclogit.data.study import Study
from jclogit.data.table import Table
from jclogit.errors import caller
from jclogit.formula import expressions, syntax, variables
from jclogit.formula.column_summaries import find_comparability, summarize_column
from jclogit.formula.constants import fold_constants
from jclogit.formula.design import Design, matrix_of
from jclogit.formula.evaluation import column
from jclogit.formula.expressions import Expression, Scope
from jclogit.formula.misreading import refuse_misread
from jclogit.formula.special_terms import (
    CLOGIT_ONLY,
    check_no_lagged_outcome,
    check_smooths,
    complete_smooth,
)
from jclogit.formula.syntax import Formula, Product
from jclogit.formula.terms import Term, make_terms
from jclogit.formula.values import Basis, State


class Reader:
    def __init__(
        self,
        text: str,
        data: Data,
        per_row: PerRow,
        context: Context | None,
        subset: Column | str | None = None,
        max_terms: int | None = None,
    ) -> None:
        self.table = table = Table(data)
        named = {key: x for key, x in per_row.given().items() if isinstance(x, str)}
        formula = syntax.parse(
            text, tuple(table.names), (*named.values(), *table.index_names), max_terms
        )
        if formula.cluster and per_row.cluster is not None:
            raise ValueError("Give the clusters once: as cluster= or as cluster() in the formula.")
        if formula.trials and per_row.trials is not None:
            raise ValueError("Give the people once: as trials= or by cbind() in the formula.")
        self._bare_trials = per_row.trials is not None
        self._cluster_columns = {named["cluster"]} if "cluster" in named else set()
        if "offset" in named:
            offsets = (*formula.offsets, expressions.name(named.pop("offset")))
            formula, per_row = formula._replace(offsets=offsets), per_row._replace(offset=None)
        if "trials" in named:
            formula = formula._replace(trials=expressions.name(named.pop("trials")))
            per_row = per_row._replace(trials=None)
        self.formula = formula
        columns.shared_index({"data": data, "subset": subset} | per_row.given())
        self.per_row = per_row._replace(**{key: table.original(x) for key, x in named.items()})
        if context is None:
            frame = caller()[0]
            context = expressions.CallersNames(frame.f_locals, frame.f_globals)
        self.context = context
        self.excluded = None if subset is None else self._outside(subset)

    def _outside(self, subset: Column | str) -> np.ndarray:
        """As in R, a row is left out if it is unknown whether it belongs."""
        if isinstance(subset, str):
            expression = syntax.read_expression(subset, self.table.names)
            scope = Scope.of([expression], self.table, self.context)
            refuse_misread(expression, self.table, scope)
            subset = column(expression, self.table, scope)
        chosen = np.nan_to_num(columns.vector(subset, "subset"))
        if len(chosen) != self.table.rows or ((chosen != 0) & (chosen != 1)).any():
            raise ValueError(f"subset must be True or False for each of {self.table.rows:,} rows.")
        if not chosen.any():
            raise ValueError("No row is in the subset.")
        return chosen == 0

    def study(
        self,
        formula: Formula,
        counts: bool,
        most_columns: int | None,
        send: Send = Matrix.on_host,
        penalties: bool = False,
    ) -> Study:
        table, per_row = self.table, self.per_row
        scope = Scope.of(formula.expressions, table, self.context)
        scope = fold_constants(scope, formula.expressions, table.rows)
        if formula.blocks and not penalties:
            raise ValueError(CLOGIT_ONLY.format("Random slopes", "Leave them out"))
        check_no_lagged_outcome(formula)
        if not table.rows:
            raise ValueError("The data have no rows.")

        def values(parts: Sequence[Expression]) -> list[Column]:
            return [column(part, table, scope) for part in parts]

        for part in (formula.outcome, formula.trials, *formula.offsets):
            if part and not part.is_name:
                refuse_misread(part, table, scope)
        offsets = values(formula.offsets) + ([] if per_row.offset is None else [per_row.offset])
        per_row = per_row._replace(
            offset=summed_offsets(offsets, table.rows),
            cluster=values(formula.cluster) or per_row.cluster,
            trials=values([formula.trials])[0] if formula.trials else per_row.trials,
        )
        rows = read_rows(
            values([formula.outcome])[0],
            values(formula.strata),
            per_row,
            count=table.rows,
            counts=counts,
            index=table.index,
            outcome=formula.outcome.text,
            excluded=self.excluded,
        )
        if self._bare_trials:
            rows.query_marks()
        groups = read_labels(values(formula.groups), "groups") if formula.groups else None
        left_out = columns.either(rows.left_out, groups and groups.missing)
        (terms, random), found, left_out = self.terms(
            [formula.products, formula.random], scope, left_out, rows if penalties else None
        )
        if left_out is not None and left_out.all():
            empty = [x for x in scope.columns_of(formula.expressions) if np.all(pd.isna(table[x]))]
            cause = f": {empty[0]} is missing throughout" if empty else ""
            message = f"{table.describe_absent_times()} Every row has a missing value{cause}."
            raise ValueError(message.strip())
        _check_size(terms, most_columns)
        table.expect(sum(math.ceil(term.nonzeros) for term in terms))
        X = send(matrix_of(terms, found, table))
        read = scope.columns_of([*formula.variables, *formula.offsets])
        weights = rows.numbers.get("freq_weights")
        examples = {
            name: summarize_column(table[name], left_out, weights)
            for name in read
            if table[name].ndim == 1
        }
        kind = counts, self.per_row.offset is not None, rows.trials is not None
        # Several columns of strata are matching variables, such as age and sex.
        set_labels = formula.strata if len(formula.strata) == 1 else ()
        labels = scope.columns_of([*set_labels, *formula.cluster, *formula.groups])
        design = Design(
            X.names,
            True,
            *kind,
            formula=formula,
            scope=scope,
            terms=tuple(terms),
            examples=examples,
            random_terms=tuple(random),
            label_columns=frozenset(labels) | self._cluster_columns,
        )
        rows = replace(rows, left_out=left_out, missing_cause=table.describe_absent_times())
        slopes = None
        if groups is not None:
            name = ":".join(part.text for part in formula.groups)
            slopes = matrix_of(random, found, table), _blocks(formula, random), groups, name
        study = Study.of(X, rows, design, slopes)
        comparability = find_comparability(design, table, study.strata)
        return replace(study, coding=replace(design, comparability=comparability))

    def with_terms(self, right: str) -> Formula:
        """The same outcome, strata and offsets, with other terms and any offsets among them."""
        other = syntax.parse(f"y ~ {right} + strata(y)", tuple(self.table.names))
        if other.blocks:
            raise ValueError(CLOGIT_ONLY.format("Random slopes", "Leave them out"))
        if other.cluster or len(other.strata) > 1 or "." in right.split():
            raise ValueError(f"{right!r} must be a sum of terms, with no strata or clusters.")
        text = f"{self.formula.outcome.text} ~ {right}"
        text += f" + strata({', '.join(part.text for part in self.formula.strata)})"
        offsets = self.formula.offsets + other.offsets
        return self.formula._replace(text=text, products=other.products, offsets=offsets)

    def each_alone(
        self, products: Sequence[Product], left_out: np.ndarray
    ) -> tuple[Matrix, list[Term]]:
        """The columns of each term, as if it were the only one, so none loses rows to another."""
        scope = Scope.of((part for x in products for part in x), self.table, self.context)
        self.table.expect(len(scope.columns))
        found = [self.terms([[product]], scope, left_out) for product in products]
        values = {part: x for _, own, _ in found for part, x in own.items()}
        terms = [own[0][0] for own, _, _ in found]
        return matrix_of(terms, values, self.table), terms

    def terms(
        self,
        sums: Sequence[Sequence[Product]],
        scope: Scope,
        left_out: np.ndarray | None,
        rows: Rows | None = None,
    ) -> tuple[list[list[Term]], dict[Expression, Basis], np.ndarray | None]:
        """Each sum's terms, their variables' values, and `left_out` with the rows that they lack.

        The first sum alone can have smooths, and only if the `rows` to be fitted are given.
        """
        table, products = self.table, [product for own in sums for product in own]
        states: dict[Expression, State] = {part: {} for product in products for part in product}
        table.expect(len(read := scope.columns_of(states)))
        table.load(read)
        found = {}
        for part, state in states.items():
            refuse_misread(part, table, scope)
            found[part], missing = variables.read(part, table, scope, state)
            left_out = columns.either(left_out, missing)
        if smooths := check_smooths(sums, scope, found, rows is not None):
            assert rows is not None
            strata = rows.grouped(left_out)
            for part in smooths:
                found[part] = complete_smooth(part, smooths[part], states[part], strata, sums[0])
        learnt, values = {}, {}
        for part, own in found.items():
            eps = variables.rounding(part, table, scope, own)
            learnt[part], values[part] = variables.learn(part, own, states[part], eps, left_out)
        terms = [make_terms([[learnt[part] for part in x] for x in own]) for own in sums]
        return terms, values, left_out


def read_formula(
    formula: str,
    data: Data,
    per_row: PerRow,
    *,
    context: Context | None = None,
    subset: Column | str | None = None,
    counts: bool = False,
    most_columns: int | None = None,
    send: Send = Matrix.on_host,
    penalties: bool = False,
) -> Study:
    reader = Reader(formula, data, per_row, context, subset, most_columns)
    return reader.study(reader.formula, counts, most_columns, send, penalties)


def _blocks(formula: Formula, terms: list[Term]) -> list[int]:
    """For each random slope, the number of the first one that it may be correlated with."""
    numbers, widths = list[int](), (term.width for term in terms)
    for products, correlated in formula.blocks:
        first, width = len(numbers), sum(next(widths) for _ in products)
        numbers += [first] * width if correlated else range(first, first + width)
    return numbers


def _check_size(terms: list[Term], most_columns: int | None) -> None:
    factors = [variable for term in terms for variable in term.variables if variable.levels]
    cause = ""
    if factors and len((largest := max(factors, key=lambda x: len(x.reduced))).reduced) > 9:
        cause = (
            f"The factor {largest.expression.text} has {len(largest.levels or ()):,} levels. If it "
            "is an identifier, put it in strata() or leave it out; if it is a number, convert the "
            "column."
        )
    check_width(sum(term.width for term in terms), most_columns, cause)
