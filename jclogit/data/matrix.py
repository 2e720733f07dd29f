"""The covariates, in whatever form they came, behind one way of reading rows."""

import mmap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add, matmul, or_

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jclogit.aliases import AnyArray, Covariates, Name, Series
from jclogit.data import columns, scratch
from jclogit.data.arrays import Either, csr, dense, is_sparse, side_by_side
from jclogit.data.limits import check_memory
from jclogit.errors import listing
from jclogit.settings import where_it_is
from jclogit.streams import map_in_streams

_SPAN_VALUES = 2**19

# Row numbers, and their float64 values `[p, rows]`.
Block = tuple[np.ndarray | slice, Either]


@dataclass(frozen=True)
class Matrix:
    """`rows x p` covariates. Nothing here writes to them, as they may be the caller's own."""

    parts: tuple[Either, ...]  # side by side, in any real dtype; the sparse ones are CSR
    # Or all are JAX's, on one device. Whatever is asked of them then comes to the host.
    names: tuple[Name, ...]
    eps: np.ndarray  # [p]: the relative rounding error that each column came with
    position: np.ndarray | None = None  # where each row lies in `parts`, if they were regrouped

    @classmethod
    def empty(cls, rows: int) -> "Matrix":
        return cls((np.empty((rows, 0)),), (), np.empty(0))

    def __len__(self) -> int:
        return self.parts[0].shape[0]

    @cached_property
    def sparse(self) -> np.ndarray:
        """Whether each column is held as a sparse one."""
        return np.repeat(np.array(list(map(is_sparse, self.parts)), bool), np.diff(self._edges))

    @property
    def on_disk(self) -> bool:
        """Whether the values are memory-mapped, and too many to copy into memory."""
        return bool(self._mappings) and 8 * len(self) * self._per_row > scratch.IN_MEMORY_BYTES

    @property
    def on_device(self) -> bool:
        return isinstance(self.parts[0], jax.Array)

    def on_host(self) -> "Matrix":
        return replace(self, parts=tuple(map(np.asarray, self.parts))) if self.on_device else self

    def __getstate__(self) -> dict[str, object]:
        return vars(self.on_host())

    def copied(self, rows: np.ndarray) -> "Matrix":
        """Some rows of those on a device, which stay there."""
        with where_it_is(self.parts[0]):
            return replace(self, parts=tuple(part[rows] for part in self.parts))

    @cached_property
    def nonzeros(self) -> np.ndarray:
        """How many values each column holds: one for every row, unless it is sparse."""
        each = [
            np.bincount(part.tocsr().indices, minlength=part.shape[1])
            if is_sparse(part)
            else np.full(part.shape[1], len(self))
            for part in self.parts
        ]
        return np.concatenate(each)

    def row_nonzeros(self) -> np.ndarray:
        """How many values each row holds in the sparse columns."""
        counts = reduce(add, (np.diff(part.indptr) for part in self.parts if is_sparse(part)))
        return counts if self.position is None else counts[self.position]

    def by_columns(self) -> "Matrix":
        """For `select` alone, which then costs no more than the columns that it takes."""
        return replace(self, parts=tuple(x.tocsc() if is_sparse(x) else x for x in self.parts))

    def select(self, chosen: slice | np.ndarray) -> "Matrix":
        """Some of the columns. Dense ones are not copied if they are neighbours, or on disk."""
        numbers = np.arange(len(self.names))[chosen]
        owner = np.searchsorted(self._edges, numbers, "right") - 1
        parts = []
        breaks = (np.diff(owner) != 0) | (self.on_disk & (np.diff(numbers) != 1))
        for run in np.split(numbers, np.flatnonzero(breaks) + 1) if len(numbers) else ():
            k = np.searchsorted(self._edges, run[0], "right") - 1
            part, own = self.parts[k], run - self._edges[k]
            with where_it_is(part):
                if (np.diff(own) == 1).all():
                    part = part if len(own) == part.shape[1] else part[:, own[0] : own[-1] + 1]
                else:
                    part = _gather(part.T, own) if isinstance(part, np.ndarray) else part[:, own]
            parts.append(part.tocsr() if is_sparse(part) else part)
        names = tuple(self.names[j] for j in numbers)
        parts = parts or [np.empty((len(self), 0))]
        return replace(self, parts=tuple(parts), names=names, eps=self.eps[chosen])

    def take(self, rows: np.ndarray) -> np.ndarray:
        """`[p, *rows.shape]`, dense, in any real dtype and any memory order."""
        check_memory(8 * rows.size * len(self.names), "A dense copy of these rows")
        if self.on_device:
            with where_it_is(self.parts[0]):
                return np.asarray(rows_on_device(self.parts, rows))
        flat = self._placed(rows.ravel())
        return self._joined([dense(_gather(part, flat)) for part in self.parts]).reshape(
            len(self.names), *rows.shape
        )

    def rows(self, rows: np.ndarray) -> Either:
        """`[rows, p]` in float64, as a copy that is sparse if any column is."""
        if not self.sparse.any():
            return np.asarray(self.take(rows).T, np.float64)
        return side_by_side([_gather(part, self._placed(rows)).T for part in self.parts])

    def dense(self, span: slice = slice(None)) -> np.ndarray:
        """`[p, rows]`, as from `take`."""
        return self._joined([dense(part[span]).T for part in self.on_host().parts])

    def blocks(self) -> Iterator[Block]:
        """Every row once."""
        for span in self._spans():
            if self.sparse.any():
                yield span, side_by_side([part[span] for part in self.parts]).T
            else:
                yield span, np.asarray(self.dense(span), np.float64)

    def times(self, coefficients: np.ndarray) -> np.ndarray:
        return reduce(
            add, map(matmul, self.on_host().parts, np.split(coefficients, self._edges[1:-1]))
        )

    def missing_rows(self, ignored: np.ndarray | None = None) -> np.ndarray | None:
        """The rows with a NaN, if there are any. An infinity is an error, unless it is ignored."""

        def search(span: slice) -> np.ndarray:
            found = [np.empty(0, int)]
            for part, first in zip(self.parts, self._edges):
                if part.dtype.kind == "f" and len((bad := _not_finite(part, span))[0]):
                    found.append(self._checked(bad[0], first + bad[1], bad[2], ignored))
            scratch.forget_pages(self._mappings)
            return np.concatenate(found)

        if self.on_device:
            return self._missing_on_device(ignored)
        found = map_in_streams(search, self._spans())
        if not any(map(len, found)):
            return None
        missing = np.zeros(len(self), bool)
        missing[np.concatenate(found)] = True
        return missing

    def _missing_on_device(self, ignored: np.ndarray | None) -> np.ndarray | None:
        # For integers, XLA would work out every row's answer while compiling.
        if not (floats := tuple(part for part in self.parts if part.dtype.kind == "f")):
            return None
        with where_it_is(floats[0]):
            any_gap, *marks = _gaps(floats)
            if not any_gap:
                return None
        missing, infinite = map(np.array, marks)
        for row in np.flatnonzero(infinite & (ignored is None or ~ignored))[:1]:
            every = np.arange(len(self.names))
            self._checked(np.full_like(every, row), every, self.take(row[None])[:, 0], ignored)
        return missing

    def _checked(
        self, row: np.ndarray, column: np.ndarray, value: np.ndarray, ignored: np.ndarray | None
    ) -> np.ndarray:
        if (infinite := np.isinf(value) & (ignored is None or ~ignored[row])).any():
            first = infinite.argmax()
            raise ValueError(
                f"X has an infinite value in column {self.names[column[first]]}, at row "
                f"{row[first]} (counting from 0). Correct it, or set it to NaN to leave the row "
                "out."
            )
        return row

    @cached_property
    def _edges(self) -> np.ndarray:
        """Each part's first column, and the end."""
        return np.cumsum([0, *(part.shape[1] for part in self.parts)])

    @cached_property
    def _per_row(self) -> int:
        """The values that a row holds, on average."""
        return -(-sum(part.size for part in self.parts) // max(len(self), 1))

    @cached_property
    def _mappings(self) -> list[mmap.mmap]:
        return scratch.mappings(self.parts)

    def _placed(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.position is None else self.position[rows]

    def _spans(self) -> list[slice]:
        step = max(_SPAN_VALUES // max(self._per_row, 1), 64, 16 * len(self.parts))
        return [slice(start, start + step) for start in range(0, len(self), step)]

    def _joined(self, parts: list[np.ndarray]) -> np.ndarray:
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=np.float64)
        scratch.forget_pages(self._mappings)
        return joined


Send = Callable[[Matrix], Matrix]


@jax.jit
def rows_on_device(parts: tuple[Array, ...], rows: Array) -> Array:
    """`[p, *rows.shape]`."""
    each = [jnp.moveaxis(part.at[rows].get(mode="promise_in_bounds"), -1, 0) for part in parts]
    return each[0] if len(each) == 1 else jnp.concatenate(each, dtype=jnp.float64)


@jax.jit
def _gaps(parts: tuple[Array, ...]) -> tuple[Array, Array, Array]:
    """Whether any value is not finite; the rows that have one; and those with an infinity."""
    missing = reduce(or_, (~jnp.isfinite(part).all(1) for part in parts))
    return missing.any(), missing, reduce(or_, (jnp.isinf(part).any(1) for part in parts))


def _not_finite(part: Either, span: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, the columns and the values themselves."""
    if isinstance(part, np.ndarray):
        finite = np.isfinite(part[span])
        row, column = np.empty((2, 0), int) if finite.all() else np.nonzero(~finite)
        return row + span.start, column, part[span][row, column]
    first, last = part.indptr[span.start], part.indptr[min(span.stop, part.shape[0])]
    bad = first + np.flatnonzero(~np.isfinite(part.data[first:last]))
    return np.searchsorted(part.indptr, bad, "right") - 1, part.indices[bad], part.data[bad]


def _gather(part: Either, rows: np.ndarray) -> Either:
    """`part[rows].T`."""
    if not isinstance(part, np.ndarray):
        return part[rows].T
    # ndarray.take is the fastest gather, but copies an array that is not contiguous, whole.
    if part.flags.aligned and part.flags.f_contiguous:
        return part.T.take(rows, axis=1, mode="clip")
    plain = part.flags.aligned and part.flags.c_contiguous
    return (part.take(rows, axis=0, mode="clip") if plain else part[rows]).T


def read_matrix(X: Covariates, name: str = "X", send: Send = Matrix.on_host) -> Matrix:
    """`send` decides where the values are kept. A JAX array stays on its device until then."""
    return send(_read_matrix(X, name))


def _read_matrix(X: Covariates, name: str) -> Matrix:
    if isinstance(X, Matrix):
        return X
    if (series := columns.frame_columns(X)) is not None:
        return _from_columns(series, name) if series else Matrix.empty(len(np.asarray(X)))
    values: AnyArray
    if hasattr(X, "tocsr"):
        values = csr(X if X.ndim == 2 else X.reshape(-1, 1))  # type: ignore[union-attr]
        columns.numbers(values.data, name)
        if not values.has_canonical_format:
            values = values.copy()
            values.sum_duplicates()
    else:
        plain = isinstance(X, jax.Array) and X.dtype.kind in "biuf"
        values = X if plain else columns.numbers(X, name)
        with where_it_is(values):
            values = values[:, None] if values.ndim == 1 else values
    if values.ndim != 2:
        raise ValueError(f"{name} must be rows by columns, but has shape {values.shape}.")
    p = values.shape[1]
    check_memory(100 * p, f"Naming {p:,} columns", "Leave out the empty ones.")
    return Matrix((values,), tuple(f"x{j}" for j in range(p)), np.full(p, eps_of(values.dtype)))


def eps_of(dtype: np.dtype) -> float:
    coarse = dtype.kind == "f" and dtype.itemsize < 8
    return float(np.finfo(f"f{dtype.itemsize}" if coarse else np.float64).eps)


def noise_level(eps: np.ndarray) -> np.ndarray:
    """The difference, relative to the values, that rounding alone can make."""
    return np.maximum(eps, 64 * np.finfo(float).eps)


def _from_columns(series: Sequence[Series], name: str) -> Matrix:
    names = tuple(f"x{j}" if s.name in (None, "") else s.name for j, s in enumerate(series))
    if repeated := [label for label, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{name} has several columns named {listing(repeated)}. Rename them.")
    remedy = (
        "To use it as a factor, fit with a formula, such as clogit('y ~ C(a) + strata(s)', data)."
    )
    parts = []
    for label, column in zip(names, series):
        if column.dtype == "category":
            raise ValueError(f"Column {label} of {name} is categorical. {remedy}")
        try:
            parts.append(columns.numbers(column, f"Column {label} of {name}")[:, None])
        except columns.NotNumeric as error:
            raise ValueError(f"{error} {remedy}") from None
    return Matrix(tuple(parts), names, np.array([eps_of(part.dtype) for part in parts]))
