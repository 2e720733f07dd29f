"""What terms are products of: numbers, booleans and factors, with what was learnt of them."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from jclogit.aliases import sparray
from jclogit.data import columns, text
from jclogit.data.arrays import csr, sums_by
from jclogit.data.matrix import eps_of
from jclogit.data.table import Table, plain
from jclogit.errors import listing
from jclogit.formula import functions
from jclogit.formula.evaluation import evaluate
from jclogit.formula.expressions import Expression, Scope
from jclogit.formula.values import Basis, Factor, State, categorical, encode_factor, present


@dataclass(frozen=True)
class Variable:
    """Numbers. They have two codings only if they add up to a constant, as some splines do."""

    expression: Expression
    state: State
    eps: float
    reduced: tuple[str, ...]  # the suffixes of its columns' names, beside a constant
    full: tuple[str, ...] | None = None  # and in place of one
    levels: tuple[Hashable, ...] | None = None
    reference: int = 0
    smooths: tuple[str, ...] = field(default=(), kw_only=True)

    def values(self, found: Basis | Factor, left_out: np.ndarray | None = None) -> Basis:
        """What `read` found on some rows, ready for `columns`."""
        if isinstance(found, Factor):
            raise ValueError(
                f"{self.expression.text} was numeric in the fitted data, but is not here."
            )
        return found

    def columns(self, values: Basis, full: bool, rows: slice) -> np.ndarray:
        """`[rows, columns]`, with NaN where a value is missing."""
        x = values.expand(values.x[rows]) if values.expand else values.x[rows]
        return x if full or self.full is None else x[:, 1:]

    def density(self, full: bool) -> float:
        """The share of those values that are not known to be zero."""
        return 1.0

    def sparse_columns(self, values: Basis, full: bool, rows: slice) -> tuple[sparray, np.ndarray]:
        """The same values; and for each row 0, or one of them that is not finite."""
        x = self.columns(values, full, rows)
        return csr(x), np.where(np.isfinite(x), 0, x).sum(1)


class Boolean(Variable):
    """A factor, as in R, whose one column goes by its own name."""

    def columns(self, values: Basis, full: bool, rows: slice) -> np.ndarray:
        x = values.x[rows]
        return np.hstack([1.0 - x, x]) if full else x


@dataclass(frozen=True)
class Categorical(Variable):
    contrasts: np.ndarray | None = None  # [levels, columns], unless each is against the reference
    ordered: bool = False

    def values(self, found: Basis | Factor, left_out: np.ndarray | None = None) -> Basis:
        """Each row's level by its number, or -1."""
        if not isinstance(found, Factor):
            found = Factor(encode_factor(found.x[:, 0], self.expression.text))
        own = categorical(found.values)
        number = {level: k for k, level in enumerate(self.levels or ())}
        if unseen := [x for x in present(own, left_out) if x not in number]:
            raise ValueError(
                f"{self.expression.text} has the unseen level {listing(unseen)}. "
                f"The model knows only {listing(number)}."
            )
        codes = [*(number.get(level, -1) for level in own.categories), -1]
        return Basis(np.array(codes, np.min_scalar_type(-len(number) - 1))[own.codes], None)

    def columns(self, values: Basis, full: bool, rows: slice) -> np.ndarray:
        codes, every = values.x[rows], np.arange(len(self.levels or ()))
        if full or self.contrasts is None:
            shown = every if full else np.delete(every, self.reference)
            result = (codes[:, None] == shown).astype(np.float32)
        else:
            result = self.contrasts[codes]
        result[codes < 0] = np.nan
        return result

    def density(self, full: bool) -> float:
        if full or self.contrasts is None:
            return 1 / max(len(self.levels or ()), 1)
        return float(np.mean(self.contrasts != 0))

    def sparse_columns(self, values: Basis, full: bool, rows: slice) -> tuple[sparray, np.ndarray]:
        codes, every = values.x[rows], np.arange(len(self.levels or ()))
        if full or self.contrasts is None:
            shown = every if full else np.delete(every, self.reference)
            coding = sums_by(shown, len(every)).astype(np.float32)
        else:
            coding = csr(self.contrasts)
        return coding[codes], np.where(codes < 0, np.nan, 0)


def read(
    expression: Expression, table: Table, scope: Scope, state: State
) -> tuple[Basis | Factor, np.ndarray | None]:
    """A variable's values on every row, and the rows where they are missing."""
    value, missing = evaluate(expression, table, scope, state)
    if not isinstance(value, Basis | Factor):
        value = _basis_or_factor(value, expression)
    if isinstance(value, Factor):
        levels = encode_factor(value, expression.text)
        if missing is not None:
            levels = pd.Categorical.from_codes(
                np.where(missing, -1, levels.codes), dtype=levels.dtype
            )
        return replace(value, values=levels), missing
    x = value.x
    if missing is not None and not (expression.is_name and x.dtype.kind == "f"):
        x = np.where(missing.reshape(-1, *[1] * (x.ndim - 1)), np.nan, x)
    return replace(value, x=table.keep(x)), missing


def learn(
    expression: Expression,
    found: Basis | Factor,
    state: State,
    eps: float,
    left_out: np.ndarray | None,
) -> tuple[Variable, Basis]:
    """Fix the coding, with the levels of the rows that are not `left_out`; and those values."""
    if isinstance(found, Basis):
        if found.fields == (False, True):
            names = ("",), ("[False]", "[True]")
            return Boolean(expression, state, eps, *names, (False, True)), found
        suffixes = ("",) if found.fields is None else tuple(f"[{x}]" for x in found.fields)
        both = (suffixes[1:], suffixes) if found.spans_constant else (suffixes, None)
        return Variable(expression, state, eps, *both, smooths=found.smooths), found
    given = found.levels
    levels = present(found.values, left_out) if given is None else list(given)
    if given is None:
        text.refuse_twins(levels, expression.text)
    spelled: dict[Hashable, int] = {
        str(x): k for k, x in enumerate(levels) if isinstance(x, pd.Interval)
    }
    number = {None: 0, **{x: k for k, x in enumerate(levels)}, **spelled}
    if (reference := number.get(found.reference)) is None:
        known = map(repr, spelled or levels)
        raise ValueError(f"In {expression.text}, ref must be one of {listing(known)}.")
    contrasts, full = None, tuple(f"[{level}]" for level in levels)
    reduced = [f"[T.{level}]" for k, level in enumerate(levels) if k != reference]
    if not found.spans_constant:
        contrasts, reduced = np.eye(len(levels)), list(full)
    elif found.contrasts is not None and len(levels) > 1:
        contrasts, reduced = functions.contrast_columns(found.contrasts, levels)
        reference = int(np.argmax(~contrasts.any(1)))
    variable = Categorical(
        *(expression, state, eps, tuple(reduced), full if found.spans_constant else None),
        *(tuple(levels), reference, contrasts, categorical(found.values).ordered),
    )
    return variable, variable.values(found, left_out)


def rounding(expression: Expression, table: Table, scope: Scope, found: Basis | Factor) -> float:
    """The relative error that the variable's numbers came with."""
    if isinstance(found, Factor):
        return eps_of(np.dtype(float))
    read = [table[name].dtype for name in scope.columns_of([expression]) if table[name].ndim == 1]
    return max(map(eps_of, [found.x.dtype, *read]))


def _basis_or_factor(value: pd.Series, expression: Expression) -> Basis | Factor:
    if np.ndim(value) == 2:
        names = getattr(value, "columns", range(np.shape(value)[1]))
        return Basis(columns.numbers(value, f"Term {expression.text}"), list(names))
    values = plain(pd.Series(value, copy=False).array, expression.text)
    if values.dtype.kind in "Mm":
        raise ValueError(
            f"{expression.text} holds dates or times. Convert it to a number, or write "
            f"C({expression.text})."
        )
    if isinstance(values, pd.Categorical):
        return Factor(values)
    x = values if isinstance(values, np.ndarray) else values.to_numpy(float, na_value=np.nan)
    return Basis(x[:, None], (False, True) if values.dtype.kind == "b" else None)
