"""What each term gives a paper's table: its levels, their comparisons and their counts."""

import re
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from jclogit.aliases import Name
from jclogit.data.coding import loosely
from jclogit.data.table import Table
from jclogit.estimation.estimates import Estimates
from jclogit.formula.design import Design, matrix_of
from jclogit.formula.expressions import Expression
from jclogit.formula.terms import Term
from jclogit.formula.values import Basis
from jclogit.formula.variables import Categorical, Variable


class Entry(NamedTuple):
    term: Name
    words: tuple[Name, ...]  # one for each of its variables
    levels: list[str]
    matrix: np.ndarray  # [levels, p]: the log ratios, with zeros for a reference
    counts: np.ndarray | None = None  # [2, levels]: cases, then controls
    values: tuple[Hashable, ...] | None = None  # a factor's levels, as the data have them
    ordered: bool = False
    curve: list[int] | None = None  # the columns of a term that is shown by its test alone
    by_name: bool = True  # whether its rows are coefficients, as opposed to comparisons
    totals: np.ndarray | None = None  # [2]: the cases and controls of its subgroup, with `by`

    @property
    def is_factor(self) -> bool:
        return self.values is not None

    def answers_to(self, name: Name) -> bool:
        return loosely(name) in (loosely(self.term), loosely(":".join(map(str, self.words))))

    def title(self, labels: Mapping[Name, str]) -> str:
        whole = (word for name, word in labels.items() if self.answers_to(name))
        return next(whole, " × ".join(str(labels.get(word, word)) for word in self.words))

    def is_like(self, other: "Entry") -> bool:
        """With the same levels and reference."""
        return self.levels == other.levels and np.array_equal(
            self.matrix.any(1), other.matrix.any(1)
        )


Entries = dict[Name, Entry]


def entries(estimates: Estimates, sums: np.ndarray | None, by: str | None) -> dict[Name, Entries]:
    """For each level of `by`; or all under None. `sums` are those of `Sample`."""
    coding, p = estimates.coding, len(estimates.names)
    if not isinstance(coding, Design):
        if by is not None:
            raise ValueError("by= needs a formula fit.")
        each = (
            Entry(x, (x,), [""], np.eye(1, p, j), _ones(sums, j))
            for j, x in enumerate(coding.names)
        )
        return {None: {entry.term: entry for entry in each}}
    if by is not None:
        return _subgroups(coding, sums, by)
    return {None: {term.name: _entry(coding, term, sums) for term in coding.terms}}


def _entry(design: Design, term: Term, sums: np.ndarray | None) -> Entry:
    (first, *rest), own, p = term.variables, design.term_columns[term.name], len(design.names)
    words, unit = tuple(map(_word, term.variables)), 1.0 * (np.array(own)[:, None] == np.arange(p))
    if any(map(_is_curve, term.variables)):
        return Entry(term.name, words, [""], unit, curve=own)
    if not rest and first.full and len(first.levels or ()) > 1:
        codes = _columns([term], {first.expression: _every_level(first)})
        counts, whole = None, np.vstack([codes.T, np.ones(len(codes))])
        if sums is not None and len(whole) == len(codes):
            counts = np.linalg.solve(whole, sums[:2, [*own, -1]].T).T
        return _levels(first, (codes - codes[first.reference]) @ unit)._replace(counts=counts)
    levels = [
        ", ".join(re.sub(r"^\[(T\.)?|\]$", "", x) for _, x in each if x) for each in term.suffixes
    ]
    counts = _ones(sums, own[0]) if len(own) == 1 and not rest else None
    return Entry(term.name, words, levels or [""], unit, counts)


def _levels(variable: Variable, matrix: np.ndarray) -> Entry:
    """A factor's levels against its reference, or one unit of a number."""
    name, word, levels = variable.expression.text, (_word(variable),), variable.levels
    if levels is None:
        return Entry(name, word, [""], matrix[1:], by_name=False)
    if not isinstance(variable, Categorical):
        return Entry(name, word, ["no", "yes"], matrix, values=levels, by_name=False)
    labels = list(map(str, levels))
    return Entry(name, word, labels, matrix, values=levels, ordered=variable.ordered, by_name=False)


def _ones(sums: np.ndarray | None, j: int) -> np.ndarray | None:
    """A column of 0 and 1 has the counts of its ones."""
    return None if sums is None or sums[2, j] else sums[:2, [j]]


def _subgroups(design: Design, sums: np.ndarray | None, by: str) -> dict[Name, Entries]:
    each = {v.expression: v for term in design.terms for v in term.variables}
    group = next(
        (v for x, v in each.items() if loosely(by) in map(loosely, (x.text, _word(v)))), None
    )
    binary = by in design.examples and design.examples[by].is_binary
    crossed = [t for t in design.terms if any(v is group for v in t.variables)]
    modified = {v.expression: v for t in crossed for v in t.variables if v is not group}
    if group is None or not (group.levels or binary) or not modified:
        raise ValueError(f"by must name a factor that some term interacts with, as in x:{by}.")
    result: dict[Name, Entries] = {level: {} for level in group.levels or (0, 1)}
    for expression, variable in modified.items():
        terms = [t for t in design.terms if any(v is variable for v in t.variables)]
        others = {v.expression for t in terms for v in t.variables} - {expression, group.expression}
        if others or (variable.levels is None and len(variable.reduced) > 1):
            raise ValueError(
                f"{expression.text} has no one ratio in each level of {by}, as it is a curve or "
                "interacts with more. Use effect(), with at=."
            )
        own = _every_level(variable)
        counts = _count_cells(design, sums, variable, group)
        for index, (level, code) in enumerate(zip(result, _every_level(group))):
            values = {expression: own, group.expression: np.stack([code] * len(own))}
            matrix = np.zeros((len(own), len(design.names)))
            matrix[:, [j for t in terms for j in design.term_columns[t.name]]] = _columns(
                terms, values
            )
            entry = _levels(variable, matrix - matrix[variable.reference])
            result[level][entry.term] = entry._replace(
                counts=counts[:, index, -len(entry.levels) :], totals=counts[:, index].sum(1)
            )
    return result


def _count_cells(
    design: Design, sums: np.ndarray | None, variable: Variable, group: Variable
) -> np.ndarray:
    """Return `[2, group's levels, variable's levels]`: the cases and then the controls.

    They are solved from the sums of the columns of those two variables, and are NaN where the model
    has too few such columns, or where a number is not 0 or 1.
    """
    levels = _every_level(variable)
    groups = _every_level(group)
    counts = np.full((2, len(groups) * len(levels)), np.nan)
    terms = [t for t in design.terms if all(v is variable or v is group for v in t.variables)]
    columns = [j for term in terms for j in design.term_columns[term.name]]
    if sums is not None and (variable.levels or not sums[2, columns].any()):
        cells = np.indices((len(groups), len(levels))).reshape(2, -1)
        values = {group.expression: groups[cells[0]], variable.expression: levels[cells[1]]}
        codes = np.vstack([_columns(terms, values).T, np.ones(cells.shape[1])])
        inverse = np.linalg.pinv(codes)
        is_determined = np.vecdot(inverse, codes.T) > 1 - 1e-6
        counts[:, is_determined] = sums[:2, [*columns, -1]] @ inverse[is_determined].T
    return counts.reshape(2, len(groups), len(levels))


def _every_level(variable: Variable) -> np.ndarray:
    """As `Variable.columns` takes them; for a number, 0 and 1."""
    is_factor = isinstance(variable, Categorical)
    return np.arange(len(variable.levels or ())) if is_factor else np.array([[0.0], [1.0]])


def _columns(terms: list[Term], values: Mapping[Expression, np.ndarray]) -> np.ndarray:
    table = Table({"row": range(len(next(iter(values.values()))))})
    return matrix_of(terms, {key: Basis(x, None) for key, x in values.items()}, table).dense().T


def _is_curve(variable: Variable) -> bool:
    return variable.levels is None and len(variable.reduced) > 1 and bool(variable.state)


def _word(variable: Variable) -> str:
    expression = variable.expression
    text = (not expression.timing and expression.factor_of) or expression.text
    return text[2:-1] if text.startswith("I(") else text
