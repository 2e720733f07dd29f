"""Find the directions along which the likelihood rises for ever.

They form a cone: the `d` with `(x_case - x_control) @ d >= 0` for every case and control that share
a stratum. A row is *decided* by `d` when it is strictly on its own side of all the opposite rows:
in the limit its outcome is certain, and it leaves the likelihood.

There are too many pairs to write down, so linear programs run on a few, and a pass over the data
adds those that the solution violates.
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import OptimizeResult, linprog
from scipy.sparse import vstack

from jclogit.aliases import sparray
from jclogit.data.arrays import Either, csr
from jclogit.data.matrix import Matrix, noise_level
from jclogit.estimation import sides
from jclogit.estimation.aliasing import exact_tiles
from jclogit.estimation.sides import TIE
from jclogit.streams import announce
from jclogit.tiles.tiles import Tiles

_EXACT = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


class Unsolved(RuntimeError):
    """A linear program failed. Zero is always feasible and the box is bounded, so that shows
    nothing about the cone."""


def _solved(goal: np.ndarray, pairs: sparray) -> OptimizeResult:
    problem = {"A_ub": -pairs, "b_ub": np.zeros(pairs.shape[0]), "bounds": (-1, 1)}
    for method, options in (("highs-ds", _EXACT), ("highs-ipm", _EXACT | {"presolve": False})):
        if (program := linprog(-goal, **problem, method=method, options=options)).status == 0:
            return program
    raise Unsolved(program.message)


class Cone:
    """The part of the cone that lies within some identified `columns` of float64 tiles of `X`."""

    def __init__(self, exact: Tiles, X: Matrix, columns: np.ndarray):
        self._p, self._columns, self._kept = len(X.names), columns, columns
        if 2 * len(columns) <= self._p:  # as rare levels are, they may be zero in most strata
            X, strata, self._kept = X.select(columns), exact.strata, np.arange(len(columns))
            moved = strata.sums(exact.mark(sides.moved, columns)) > 0
            exact = exact_tiles(X, replace(strata, used=moved), exact.computation, stored=True)
        self._tiles, self._level = exact, noise_level(X.eps)
        self._pairs, self._known = csr((0, len(columns))), set[bytes]()
        reach = exact.extent[0, self._kept]
        self._scale = self._typical_sizes(reach)
        self._wild = bool((reach > 1e3 * self._scale).any())

    def widest_direction(self) -> np.ndarray | None:
        """A direction that decides every row that any does, or None if the maximum exists."""
        announce("Checking for separation")
        total, decided = np.zeros(len(self._kept)), 0
        goal = self._survey(total)[0]
        # One linear program finds a vertex, which can leave rows tied that another would decide.
        while (vertex := self._best(goal)) is not None:
            candidate = total + vertex
            candidate[abs(candidate) < TIE] = 0
            goal, now_decided = self._survey(candidate)
            if now_decided <= decided:
                break
            total, decided = candidate, now_decided
        direction = np.zeros(self._p)
        direction[self._columns] = total / self._scale
        return direction if decided else None

    def decided_rows(self, direction: np.ndarray) -> np.ndarray:
        scaled = direction[self._columns] * self._scale
        return self._tiles.mark(sides.decided, self._direction(scaled))

    def signs(self, direction: np.ndarray) -> np.ndarray:
        """Each coefficient's sign throughout the cone, or NaN if it takes both."""
        signs = np.sign(direction[self._columns])
        # One pass usually finds, for most columns, a pair that differs in no other.
        left, before = signs, len(signs) + 1
        while 0 < np.count_nonzero(left) < before:
            self._learn(self._violations(-left))
            left, before = left * ~self._forbidden(-left), int(np.count_nonzero(left))
        for j in np.flatnonzero(left):
            if signs[j] != 0:
                try:
                    if (other := self._best(-signs[j] * (np.arange(len(signs)) == j))) is not None:
                        signs[other * signs < -1e-9] = 0
                except Unsolved:
                    signs[j] = 0
        result = np.full(len(direction), np.nan)
        result[self._columns] = np.where(signs == 0, np.nan, signs)
        return result

    def _best(self, goal: np.ndarray) -> np.ndarray | None:
        """The direction in the cone and the unit box that maximizes `goal`, if that is positive."""
        while goal[~self._forbidden(goal)].any():
            program = _solved(goal, self._pairs)
            if -program.fun <= 1e-9:
                return None
            vertex = np.where(abs(program.x) < TIE, 0, program.x)
            if not (violated := self._violations(vertex)):
                return vertex
            if not self._learn(violated):
                return None  # it overlaps, by less than the program can resolve
        return None

    def _learn(self, pairs: list[np.ndarray]) -> bool:
        """Whether any of them is new."""
        by_key = {pair.tobytes(): pair for pair in pairs}
        if new := [pair for key, pair in by_key.items() if key not in self._known]:
            self._known.update(by_key)
            (columns, values), edges = np.hstack(new), np.cumsum([0, *(x.shape[1] for x in new)])
            more = csr((values, columns.astype(int), edges), (len(new), len(self._kept)))
            self._pairs = vstack([self._pairs, more], format="csr")
        return bool(new)

    def _forbidden(self, signs: np.ndarray) -> np.ndarray:
        """The columns that a known pair, which differs in no other, keeps from having that sign."""
        alone = self._pairs.indptr[:-1][np.diff(self._pairs.indptr) == 1]
        columns = self._pairs.indices[alone]
        opposed = columns[self._pairs.data[alone] * signs[columns] < 0]
        return np.bincount(opposed, minlength=len(signs)) > 0

    def _violations(self, vertex: np.ndarray) -> list[np.ndarray]:
        """Some pairs on the wrong side, until there are enough. Each is its columns above its
        values, which are scaled to a largest of 1."""

        def listed(columns: Either) -> list[np.ndarray]:
            pairs = csr(csr(columns)[self._kept].T)
            pairs.eliminate_zeros()
            each = np.split(np.stack([pairs.indices, pairs.data]), pairs.indptr[1:-1], axis=1)
            return [x / [[1], [abs(x[1]).max()]] for x in each if x.size]

        enough = sides.wanted(len(vertex))
        return self._tiles.search(listed, enough, sides.worst_pairs, self._direction(vertex))

    def _survey(self, total: np.ndarray) -> tuple[np.ndarray, int]:
        """A positive combination of the undecided pairs, and the number of decided rows."""
        sums = self._tiles.reduce(np.add, sides.survey, self._direction(total), self._wild or None)
        return sums[self._kept], int(sums[-1])

    def _direction(self, scaled: np.ndarray) -> sides.Direction:
        coefficients, weights = np.zeros((2, len(self._level)))
        coefficients[self._kept], weights[self._kept] = scaled / self._scale, 1 / self._scale
        return sides.Direction(coefficients, self._level, weights)

    def _typical_sizes(self, reach: np.ndarray) -> np.ndarray:
        """The median nonzero magnitude of each column in a sample; failing that, the largest."""

        def medians(sample: Either) -> list[list[float]]:
            X = csr(abs(sample[self._kept]))
            each = np.split(X.data, X.indptr[1:-1])
            return [[np.sort(x)[(len(x) - 1) // 2] if len(x) else np.inf for x in each]]

        found = self._tiles.search(medians, 1, sides.first_strata)
        return np.maximum(np.vstack([reach, *found]).min(0), 1e-14 * reach)
