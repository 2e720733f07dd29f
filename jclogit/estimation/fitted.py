"""The data behind a fit, which owe nothing to the caller's arrays."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jclogit.data import scratch
from jclogit.data.arrays import Either, dense, side_by_side, sums_by
from jclogit.data.limits import check_memory
from jclogit.data.lost import Lost
from jclogit.data.matrix import Block, Matrix
from jclogit.data.slopes import Random
from jclogit.data.strata import Strata
from jclogit.data.study import Study
from jclogit.likelihood.conditional import Likelihood
from jclogit.likelihood.firth import Firth
from jclogit.likelihood.objective import Objective
from jclogit.solvers.newton import Solution, Status


@dataclass(frozen=True)
class FittedData:
    full: Likelihood  # of all the informative rows
    likelihood: Likelihood  # of the undecided ones: the same, unless there is separation
    solution: Solution  # its maximum, with any penalty
    other_maxima: list[Solution]  # lower ones, which Firth's penalty can make
    firth: bool
    eps: np.ndarray
    aside: list[Block]  # the complete rows that no tile holds; a Matrix if they are on a device
    random: Random | None = None
    lost: Lost | None = None

    @property
    def strata(self) -> Strata:
        return self.full.tiles.strata

    @property
    def beta(self) -> np.ndarray:
        """The estimate, as tile functions take it."""
        return self.likelihood.padded(self.solution.theta)

    def whitening(self) -> np.ndarray:
        """`W`, with `W' W` the inverse of the information, which must be positive definite."""
        return np.linalg.inv(np.linalg.cholesky(self.solution.point.information))

    def evaluations_in(self, seconds: float) -> float:
        """Roughly how many of the objective take so long, by a count that no clock disturbs."""
        p = len(self.full.free)
        return 3e10 * seconds / (1.5e7 + self.full.tiles.rows * p * (p + 30))

    def require_finite(self, what: str) -> None:
        if self.likelihood is not self.full or self.solution.status is not Status.CONVERGED:
            raise ValueError(f"{what} needs a fit that converged to finite estimates.")

    def blocks(self) -> Iterator[Block]:
        """Every complete row once."""
        for rows, values in self.aside:
            yield rows, values.dense().astype(float) if isinstance(values, Matrix) else values
        yield from self.full.tiles.blocks()

    def with_columns(self, more: np.ndarray) -> Matrix:
        """The covariates, followed by the columns `more`, `[k, rows]`."""
        p, rows = len(self.eps), len(self.strata.y)
        eps = np.maximum(self.eps, np.finfo(self.full.dtype).eps)
        eps = np.append(eps, np.full(len(more), eps.max(initial=0)))
        parts: tuple[Either, ...]
        if self.full.tiles.sparse:
            own, blocks = zip(*self.blocks())
            parts = sums_by(np.concatenate(own), rows) @ side_by_side(blocks).T, more.T
        else:
            check_memory(16 * (p + len(more)) * rows, "This test")
            values = np.zeros((p + len(more), rows))
            for own, block in self.blocks():
                values[:p, own] = dense(block)
            values[p:] = more
            parts = (values.T,)
        return Matrix(parts, tuple(range(len(eps))), eps)


def objective_of(likelihood: Likelihood, firth: bool) -> Objective:
    return Firth(likelihood) if firth else likelihood


def set_aside(study: Study) -> list[Block]:
    X, strata = study.X, study.strata
    if strata.used.all():
        return []
    unused = strata.rows_of(~strata.used)
    if X.on_device:
        return [(unused, X.copied(unused))]
    if X.sparse.any() and not X.on_disk:
        return [(unused, X.rows(unused).T)]
    check_memory(8 * len(unused) * len(X.names) * (not X.on_disk), "Keeping the rows set aside")
    keep = scratch.Scratch().keep if X.on_disk else np.asarray
    parts = np.array_split(unused, 1 + len(unused) * len(X.names) // 2**20)
    return [(rows, keep(np.asarray(X.take(rows), np.float64))) for rows in parts]
