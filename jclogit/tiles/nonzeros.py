"""Centre a tile's sparse columns, and list them as its entries.

As in `gathering`, NumPy runs this on the host and it is compiled on an accelerator. There the lists
have a fixed length, and end in zeros.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jclogit.aliases import AnyArray, sparray
from jclogit.data.arrays import aligned_zeros, csr, namespace
from jclogit.tiles.entries import Entries
from jclogit.tiles.layout import Shape


class Nonzeros(NamedTuple):
    """In the order of their strata, then of their rows, then of their columns."""

    value: AnyArray
    column: AnyArray
    row: AnyArray  # stratum * n + its place in the stratum

    @classmethod
    def of(cls, rows: sparray, mask: np.ndarray) -> "Nonzeros":
        """From the rows that are not padding."""
        rows.sort_indices()
        numbers = np.flatnonzero(mask.T).astype(np.int32)
        return cls(rows.data, rows.indices, np.repeat(numbers, np.diff(rows.indptr)))

    @classmethod
    def on_device(
        cls, matrix: tuple[jax.Array, ...], rows: jax.Array, mask: jax.Array, room: int
    ) -> "Nonzeros":
        """From the three arrays of the whole CSR matrix."""
        (data, indices, edges), rows = matrix, rows.T.ravel()
        ends = jnp.cumsum((edges[rows + 1] - edges[rows]) * mask.T.ravel())
        row = jnp.searchsorted(ends, number := jnp.arange(room), side="right")
        source = (edges[rows + 1] - ends)[row] + number
        return cls(jnp.where(row < len(rows), data[source], 0), indices[source], row)

    def where(self, wanted: AnyArray) -> "Nonzeros":
        if isinstance(wanted, np.ndarray):
            return self if wanted.all() else Nonzeros(*(x[wanted] for x in self))
        (kept,) = jnp.nonzero(wanted, size=len(wanted), fill_value=len(wanted))
        ends = 0, 0, np.iinfo(np.int32).max
        return Nonzeros(*(x.at[kept].get(mode="fill", fill_value=y) for x, y in zip(self, ends)))

    def matrix(self, rows: int, columns: int) -> sparray:
        return csr((self.value, (self.row, self.column)), (rows, columns))

    def largest(self, columns: int) -> AnyArray:
        """Each column's largest magnitude."""
        if isinstance(self.value, jax.Array):
            return jnp.zeros(columns).at[self.column].max(abs(self.value))
        with np.errstate(invalid="ignore"):
            np.maximum.at(result := np.zeros(columns), self.column, abs(self.value))
        return result


def centred(found: Nonzeros, mask: AnyArray, columns: int) -> tuple[Nonzeros, Nonzeros]:
    """Less each stratum's centre; and those centres, on the strata's first rows.

    Centring a column would destroy its zeros, so it is done only in strata where it has none. That
    is where it matters: a matching variable vanishes exactly, and a timestamp keeps its digits.
    """
    xp, n, size = namespace(mask), len(mask), mask.sum(0)
    value, column, row = found = found.where(found.value != 0)
    if not len(value):
        return found, found
    key, stratum = row.astype(np.int64) * columns + column, row // n

    def partners(some: AnyArray, place: AnyArray) -> tuple[AnyArray, AnyArray]:
        """The entries in the same columns at that place in their strata, if there are such."""
        wanted = key[some] + (stratum[some] * n + place - row[some]).astype(np.int64) * columns
        at = xp.minimum(xp.searchsorted(key, wanted), len(key) - 1)
        return at, (key[at] == wanted) & (value[some] != 0)

    some: AnyArray = slice(None)
    if xp is np:  # few strata have a column in both their first row and their last
        first = np.flatnonzero(row == stratum * n)
        first = first[partners(first, size[stratum[first]] - 1)[1]]
        some = np.flatnonzero(np.bincount(stratum[first], minlength=len(size))[stratum] > 0)
    at, shared = partners(some, 0)
    counts = (
        np.bincount(at, shared, len(key)) if xp is np else jnp.zeros(len(key)).at[at].add(shared)
    )
    centre = xp.where(shared & (counts[at] == size[stratum[some]]), value[at], 0)
    own = Nonzeros(centre, column[some], row[some])
    if xp is np:
        (value := value.copy())[some] -= centre
    else:
        value = value - centre
    return (
        Nonzeros(value, column, row).where(value != 0),
        own.where((centre != 0) & (own.row % n == 0)),
    )


def less_first_rows(rows: sparray, mask: np.ndarray) -> tuple[Nonzeros, Nonzeros]:
    """As `centred`, for a table, which needs every column centred. It is packed on the host."""
    size = mask.sum(0)
    start = np.cumsum(size) - size
    leading = mask & (np.arange(len(mask)) == 0)[:, None]
    return Nonzeros.of(rows - rows[np.repeat(start, size)], mask), Nonzeros.of(rows[start], leading)


def listed(found: Nonzeros, dense: AnyArray, shape: Shape, dtype: np.dtype) -> Entries:
    """`found` is numbered by the tile's own columns."""
    xp, n, room = namespace(found.value), shape.width, shape.entries
    lead = run = None
    if shape.order == "column":
        order = _ranked(xp.where(found.value != 0, found.column, shape.columns), shape.columns)
        found = Nonzeros(*(x[order] for x in found))
    else:
        rows = 1 if shape.order == "row" else n
        together, count = found.row // rows, n * shape.strata // rows
        edges = xp.searchsorted(together, xp.arange(1, count + 1, dtype=np.int32))
        run = (edges.take(together, mode="clip") - xp.arange(len(together))) * (found.value != 0)
        lead = _ranked((longest := run.max(initial=0)) - run, longest)
        lead, run = filled(lead, None, room), filled(run[lead], None, room)
    real, place = found.value != 0, found.row % n * shape.strata + found.row // n
    return Entries(
        filled(found.value, real, room, dtype=dtype),
        filled(found.column, real, room, shape.columns),
        filled(place, real, room, n * shape.strata),
        *(lead, run, dense, shape.columns, shape.order),
    )


def filled(
    x: AnyArray, real: AnyArray, room: int, limit: int = 1, dtype: np.dtype | type = np.int32
) -> AnyArray:
    """Followed by numbers below `limit`. Additions to one place would wait for each other.

    On a device it has its length already, and what is not `real` is replaced.
    """
    if isinstance(x, jax.Array):
        return (x if real is None else jnp.where(real, x, jnp.arange(room) % limit)).astype(dtype)
    (result,) = aligned_zeros(1, (room,), np.dtype(dtype))
    with np.errstate(over="ignore"):  # as for dense columns
        result[: len(x)] = x
    result[len(x) :] = np.resize(np.arange(min(limit, 64)), room - len(x))
    return result


def _ranked(keys: AnyArray, most: AnyArray) -> AnyArray:
    """A stable order. NumPy sorts small integers in linear time."""
    narrow = keys.astype(np.min_scalar_type(most)) if isinstance(keys, np.ndarray) else keys
    return namespace(keys).argsort(narrow, stable=True)
