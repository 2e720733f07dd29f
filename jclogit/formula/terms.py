"""A term owns its name and its columns, and makes them for any rows."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from math import prod

import numpy as np

from jclogit.aliases import sparray
from jclogit.data.arrays import Either, csr, row_products
from jclogit.data.limits import check_memory
from jclogit.data.table import Table
from jclogit.formula.expressions import Expression
from jclogit.formula.values import Basis
from jclogit.formula.variables import Categorical, Variable

# Some of a term's variables by their places in it, and whether each has its full coding.
Piece = Mapping[int, bool]

_SPARSE = 0.15  # a term with at most this share of non-zeros is held as those alone,
_FEW_VALUES = 2**16  # unless it is too small for that to pay for importing SciPy


@dataclass(frozen=True)
class Term:
    variables: tuple[Variable, ...]
    pieces: tuple[Piece, ...]  # its columns are those of each piece's product

    @property
    def name(self) -> str:
        return ":".join(variable.expression.text for variable in self.variables)

    @property
    def width(self) -> int:
        """A factor with one level has no column. It gets zeros, to be reported as aliased."""
        return sum(prod(map(len, self._suffixes(piece))) for piece in self.pieces) or 1

    @cached_property
    def names(self) -> list[str]:
        each = (":".join(v.expression.text + x for v, x in own) for own in self.suffixes)
        return list(each) or [self.name]

    @property
    def suffixes(self) -> Iterator[list[tuple[Variable, str]]]:
        """For each column, the variables in it and which of their own columns."""
        for piece in self.pieces:
            for parts in itertools.product(*self._suffixes(piece)[::-1]):
                yield [(self.variables[k], x) for k, x in zip(piece, parts[::-1])]

    @property
    def has_factor(self) -> bool:
        return any(variable.levels for variable in self.variables)

    @property
    def reference_counts(self) -> list[int]:
        """For each column, the number of its factors that are at their reference level."""
        counts = [
            sum(_is_reference_column(variable, suffix) for variable, suffix in column)
            for column in self.suffixes
        ]
        return counts or [0]

    def columns(self, values: Mapping[Expression, Basis], table: Table) -> Either:
        """`[rows, width]`, given its variables' values on the table's rows."""
        own = [values[variable.expression] for variable in self.variables]

        def block(rows: slice) -> np.ndarray:
            products = [
                reduce(_product, (self.variables[k].columns(own[k], piece[k], rows) for k in piece))
                for piece in self.pieces
            ]
            joined = np.hstack([np.empty((len(own[0].x[rows]), 0), np.float32), *products])
            return joined if joined.shape[1] else np.zeros((len(joined), 1))

        if table.rows * self.width > _FEW_VALUES and self.nonzeros <= _SPARSE * self.width:
            return self._sparse_columns(own, table.rows)
        if len(own) == 1 and self.pieces and own[0].x.ndim == 2 and not own[0].expand:
            return self.variables[0].columns(own[0], False, slice(None))  # no copy
        indicators = all(isinstance(v, Categorical) and v.contrasts is None for v in self.variables)
        with np.errstate(invalid="ignore"):
            return table.build(block, self.width, np.float32 if indicators else np.float64)

    @property
    def nonzeros(self) -> float:
        """About how many a row has."""
        return (
            sum(
                prod(map(len, self._suffixes(piece)))
                * prod(self.variables[k].density(full) for k, full in piece.items())
                for piece in self.pieces
            )
            or 1
        )

    def _sparse_columns(self, own: list[Basis], rows: int) -> sparray:
        from scipy.sparse import hstack, vstack

        def block(span: slice) -> sparray:
            pieces = [
                [self.variables[k].sparse_columns(own[k], piece[k], span) for k in piece]
                for piece in self.pieces
            ]
            products = [reduce(row_products, (x for x, _ in piece)) for piece in pieces]
            joined = hstack(products, format="csr")
            # A missing value times an absent zero is still missing.
            gaps = sum(gap for piece in pieces for _, gap in piece)
            if len(at := np.flatnonzero(gaps)):
                joined = joined + csr((np.take(gaps, at), (at, 0 * at)), joined.shape)
            return joined

        check_memory(32 * rows * self.nonzeros, f"The term {self.name}")
        step = max(int(2**19 / self.nonzeros), 64)
        with np.errstate(invalid="ignore"):
            return vstack([block(slice(k, k + step)) for k in range(0, rows, step)], format="csr")

    def _suffixes(self, piece: Piece) -> list[tuple[str, ...]]:
        own = ((self.variables[k], full) for k, full in piece.items())
        return [(full and variable.full) or variable.reduced for variable, full in own]


def make_terms(products: Sequence[Sequence[Variable]]) -> list[Term]:
    """Give each term the columns that it adds to a constant and to the terms before it.

    A factor's indicators span a constant plus its reduced coding. So a term spans the products of
    the reduced codings of every subset of its factors, and needs those that nothing spans yet. Two
    of them that differ by one factor merge into one, with that factor's full coding.
    """
    spanned: set[frozenset[Expression]] = {frozenset()}
    terms = []
    for variables in products:
        choices = [([k],) if v.full is None else ([k], []) for k, v in enumerate(variables)]
        pieces: list[Piece] = []
        for subset in sorted(
            ([*itertools.chain(*x)] for x in itertools.product(*choices)), key=len
        ):
            if (key := frozenset(variables[k].expression for k in subset)) in spanned:
                continue
            spanned.add(key)
            piece = dict.fromkeys(subset, False)
            while partners := [
                (other, k)
                for other in pieces
                for k in piece
                if not piece[k] and other == {j: full for j, full in piece.items() if j != k}
            ]:
                pieces.remove(partners[0][0])
                piece[partners[0][1]] = True
            pieces.append(piece)
        terms.append(Term(tuple(variables), tuple(pieces)))
    return terms


def _is_reference_column(variable: Variable, suffix: str) -> bool:
    if variable.smooths:
        return suffix.startswith(variable.smooths[0] + "[")
    if variable.levels is None or len(variable.levels) < 2:
        return False
    return suffix == f"[{variable.levels[variable.reference]}]"


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Every column of `a` times every column of `b`, with those of `a` changing fastest."""
    return np.multiply(b[:, :, None], a[:, None], dtype=float).reshape(len(a), -1)
