"""The conditional log-likelihood of a study, summed over its tiles."""

from dataclasses import dataclass, replace

import numpy as np

from jclogit.data.arrays import Either
from jclogit.likelihood import tile_functions
from jclogit.likelihood.objective import Objective, Point
from jclogit.tiles.tiles import Tiles

# Past this many columns, returning an unused p x p matrix costs more than a second compilation.
# Sparse tiles are longer, and bear three times as many.
_MANY_COLUMNS = 48


@dataclass(frozen=True)
class Likelihood(Objective):
    """A function of the coefficients of the tile columns `free`. The others stay at zero."""

    tiles: Tiles
    free: np.ndarray
    null: np.ndarray  # [p, dropped]: the combinations of the user's columns that it cannot see

    @property
    def reach(self) -> np.ndarray:
        return self.tiles.extent[0, self.free]

    @property
    def unit(self) -> float:
        return self.tiles.unit

    @property
    def dtype(self) -> np.dtype:
        return self.tiles.dtype

    def sample(self, rows: int = 0) -> tuple["Likelihood", float] | None:
        if (some := self.tiles.sample(rows)) is self.tiles:
            return self, 1.0
        return None if some is None else (replace(self, tiles=some), some.rows / self.tiles.rows)

    def to_user(self, theta: np.ndarray) -> np.ndarray:
        """Coefficients of the user's columns, along the first axis."""
        beta = np.zeros((self.tiles.p, *theta.shape[1:]))
        beta[self.free] = theta
        return beta if self.tiles.transform is None else self.tiles.transform @ beta

    def from_user(self, beta: np.ndarray) -> np.ndarray:
        if self.tiles.transform is None:
            return beta[self.free]
        return np.linalg.solve(self.tiles.transform[np.ix_(self.free, self.free)], beta[self.free])

    def padded(self, theta: np.ndarray, rows: bool = False) -> np.ndarray:
        """One coefficient for each tile column, along the last axis; with `rows`, a square."""
        columns = self.tiles.columns
        beta = np.zeros((columns, columns) if rows else (*theta.shape[:-1], columns))
        (beta[: len(theta)] if rows else beta)[..., self.free] = theta
        return beta

    def metric(self, whitening: np.ndarray) -> np.ndarray:
        """The inverse information `W' W`, in the form that tiles take it.

        Dense columns are whitened by `W`. That would fill sparse ones in, so they get the product.
        """
        if not self.tiles.sparse:
            return self.padded(whitening, rows=True)
        return self.padded(self.padded(whitening.T @ whitening).T, rows=True)

    def scores(self, theta: np.ndarray) -> Either:
        """Each stratum's weighted gradient in all the tiles' columns, `[strata, p]`."""
        tiles, beta = self.tiles, self.padded(theta)
        if tiles.sparse:
            return tiles.sparse_sums(tile_functions.residuals, beta)
        return tiles.per_stratum(tile_functions.scores, beta, width=tiles.columns)[:, : tiles.p]

    def evaluate(self, theta: np.ndarray, information: bool = True) -> Point:
        beta, matrix = self.padded(theta), np.empty((0, 0))
        if information or len(beta) <= _MANY_COLUMNS * (1 + 2 * self.tiles.sparse):
            sums = self.tiles.sum(tile_functions.derivatives, beta, information)
        else:
            sums = self.tiles.sum(tile_functions.value_and_gradient, beta)
        if sums is None:
            return Point(theta, 0.0, theta, matrix)
        if information:
            matrix = sums[2] if len(theta) == len(beta) else sums[2][self.free][:, self.free]
            matrix = matrix if self.tiles.sparse else (matrix + matrix.T) / 2
        return Point(theta, float(sums[0]), sums[1][self.free], matrix)
