"""The sparse columns of a tile, as a list of their non-zeros."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax
import numpy as np

from jclogit.aliases import AnyArray, sparray
from jclogit.data.arrays import csr, is_sparse
from jclogit.data.matrix import Matrix
from jclogit.data.strata import Strata
from jclogit.tiles.hardware import Computation

# Which entries lie together. The information needs every pair of a stratum's, or of a row's beside
# a dense product; work that needs only its diagonal takes each column's.
Order = Literal["stratum", "row", "column"]

CHUNKS = 256  # equal parts of a tile's entries, each paired as far as its longest run
_DENSEST = 0.2  # a column with more non-zeros than this share of the rows is packed as a dense one
_FEWEST_COLUMNS = 24  # up to here, dense products are faster
_FEW_VALUES = 2**19  # and up to here, compilation is the only cost that matters


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Entries:
    """Followed by entries of value zero, up to the length that the kernels were compiled for."""

    value: AnyArray  # [E]
    column: AnyArray  # [E]
    place: AnyArray  # [E]: in the flattened [n, S] of an unfolded tile
    # Entry `lead[k]` pairs with the `run[k]` entries from itself on. The longest runs come first.
    lead: AnyArray
    run: AnyArray
    dense: AnyArray  # the numbers of the columns that the tile holds in `X`
    columns: int = field(metadata={"static": True})  # of both kinds
    order: Order = field(metadata={"static": True})


class Centres(NamedTuple):
    """What was subtracted from each stratum of a tile with entries."""

    dense: AnyArray  # [columns in X, S]
    value: AnyArray  # the rest, as a list that may end in zeros
    column: AnyArray
    stratum: AnyArray

    def matrix(self, entries: Entries, used: int) -> sparray:
        """`[p, used]`."""
        return _joined(self.dense[:, :used], *self[1:], entries)


class Split(NamedTuple):
    """The columns of a matrix, by how they are packed."""

    dense: np.ndarray
    sparse: np.ndarray
    X_dense: Matrix
    X_sparse: Matrix
    rarest: int  # the fewest non-zeros in a column that has any

    @classmethod
    def of(
        cls,
        X: Matrix,
        computation: Computation,
        transform: np.ndarray | None = None,
        lossy: Sequence[int] | np.ndarray = (),
    ) -> "Split | None":
        """None if all are best dense. Processes that add up their tiles decide together."""
        each = computation.hardware.gather((len(X), X.nonzeros if X.sparse.any() else None))
        if computation.recursion or any(counts is None for _, counts in each):
            return None
        rows, counts = (np.sum(x, axis=0) for x in zip(*each))
        sparse = counts <= _DENSEST * rows
        if transform is not None:
            sparse &= np.count_nonzero(transform, axis=0) == 1
        sparse[list(lossy)] = False
        count = np.count_nonzero(sparse)
        if count < _FEWEST_COLUMNS or rows * count <= _FEW_VALUES:
            return None
        numbers = np.flatnonzero(~sparse), np.flatnonzero(sparse)
        rarest = int(counts.min(where=counts > 0, initial=rows))
        return cls(*numbers, X.select(numbers[0]), X.select(numbers[1]), rarest)


def log_steps(X: Matrix, strata: Strata) -> np.ndarray:
    """`[2, p]`: how often a sparse column changes between rows of a stratum, and the summed logs of
    those changes. Indicators, which can lose no digits, count as never changing."""
    result = np.zeros((2, len(X.names)))
    if all(not x.nnz or x.data.min() == x.data.max() for x in X.parts if is_sparse(x)):
        return result
    rows, stratum = strata.informative_rows()
    pairs = np.flatnonzero(stratum[1:] == stratum[:-1])
    for some in np.array_split(pairs, 1 + int(X.nonzeros.sum()) // 2**20):
        steps = csr(X.rows(rows[some + 1]) - X.rows(rows[some]))
        for total, x in zip(result, (None, np.log(abs(steps.data)))):
            total += np.bincount(steps.indices, x, len(total))
    return result


def as_matrix(entries: Entries, X: np.ndarray, used: int) -> sparray:
    """Both kinds of column of the first `used` strata, `[p, n * used]`."""
    (d, n, _), (row, stratum) = X.shape, np.divmod(entries.place, X.shape[2])
    dense = X[..., :used].reshape(d, n * used)
    return _joined(dense, entries.value, entries.column, row * used + stratum, entries)


def _joined(
    dense: np.ndarray, value: np.ndarray, column: np.ndarray, place: np.ndarray, entries: Entries
) -> sparray:
    (d, count), real = dense.shape, np.flatnonzero(value)
    columns = np.append(column[real], np.repeat(entries.dense, count))
    places = np.append(place[real], np.tile(np.arange(count), d))
    shape = entries.columns, count
    matrix = csr((np.append(value[real], dense), (columns, places)), shape, dtype=np.float64)
    matrix.eliminate_zeros()
    return matrix
