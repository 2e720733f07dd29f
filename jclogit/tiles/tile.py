"""A batch of strata of one shape, centred and padded, as the kernels take it."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import numpy as np

from jclogit.aliases import AnyArray
from jclogit.data.arrays import Either, is_sparse, namespace
from jclogit.kernels.dispatch import ClosedForm
from jclogit.tiles.entries import Entries, as_matrix


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tile:
    """NumPy arrays on the host, JAX arrays on a device. Padding is zero throughout.

    A one-case tile holds each control minus its case and leaves the case out, so it has no `y`.
    That would multiply a sparse case's entries, so a tile with entries is never of that kind.
    """

    X: AnyArray  # [p, n, S]
    y: AnyArray  # [n, S]
    mask: AnyArray  # [n, S]: false on padding
    offset: AnyArray  # [n, S], or None
    weight: AnyArray  # [S]
    kernel: ClosedForm = field(metadata={"static": True})
    max_cases: int | None = field(default=None, metadata={"static": True})  # to use the recursion
    centre: AnyArray = None  # [p, S], or `Centres`: what was subtracted. Kernels do not get it
    entries: Entries | None = None  # the sparse columns; `X` then holds only the others
    people: AnyArray = None  # [n, S], in a table; `y` then counts the cases among them
    accelerated: bool = field(default=False, metadata={"static": True})  # not for a CPU

    def unfolded(self) -> "Tile":
        """The same strata with every row written out: a lone case comes first, as zeros."""
        if self.kernel != "one_case":
            return self
        xp = self.mask.__array_namespace__()
        real = self.mask[:1]

        def with_case(x: AnyArray) -> AnyArray:
            return xp.concat([xp.zeros_like(x[..., :1, :]), x], axis=-2)

        return replace(
            self,
            X=with_case(self.X),
            y=xp.concat([real, xp.zeros_like(self.mask)]),
            mask=xp.concat([real, self.mask]),
            offset=None if self.offset is None else with_case(self.offset),
            kernel="softmax",
        )

    def outcome(self) -> tuple[AnyArray, AnyArray]:
        """`y` and the mask, unfolded."""
        bare = replace(self, X=self.X[:0], offset=None).unfolded()
        return bare.y, bare.mask

    def controls(self) -> AnyArray:
        """Unfolded. A row with events is one too, as it could have had another row's."""
        y, mask = self.outcome()
        return (
            self.people - y if self.people is not None else mask & ~y if y.dtype == bool else mask
        )

    def sheet(self, p: int, used: int) -> "Sheet":
        """With no spare columns, and only the first `used` strata."""
        y, mask, controls = (x[:, :used] for x in (*self.outcome(), self.controls()))
        sides = y > 0, controls > 0, mask
        if self.entries is not None:
            centre = self.centre.matrix(self.entries, used)
            return Sheet(as_matrix(self.entries, self.X, used), centre, *sides)
        X = replace(self, X=self.X[:p], offset=None).unfolded().X[..., :used]
        return Sheet(X.reshape(p, mask.size), self.centre[:, :used], *sides)


class Sheet(NamedTuple):
    """An unfolded tile as a matrix of its rows. Its matrices are sparse if the tile has entries."""

    X: Either  # [p, n * S]
    centre: Either  # [p, S]
    case: np.ndarray  # [n, S]: whether the row has one
    control: np.ndarray
    mask: np.ndarray

    def spread(self, per_stratum: Either) -> Either:
        """`[k, S] -> [k, n * S]`."""
        if not is_sparse(per_stratum):
            return namespace(per_stratum).tile(per_stratum, len(self.mask))
        return per_stratum[:, np.tile(np.arange(self.mask.shape[1]), len(self.mask))]
