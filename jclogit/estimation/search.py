"""Maximize the likelihood, or find out why it has no single maximum.

An ordinary fit pays for neither diagnosis: Newton's stopping rule proves that a well-conditioned
maximum exists. The rank analysis and the linear programs run only when it cannot.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jclogit.data.limits import check_memory, check_units
from jclogit.data.matrix import Matrix, noise_level
from jclogit.data.strata import Strata
from jclogit.data.study import Study
from jclogit.estimation.aliasing import exact_tiles, identify
from jclogit.estimation.fitted import FittedData, objective_of, set_aside
from jclogit.likelihood.conditional import Likelihood
from jclogit.solvers.newton import Solution, Status, step_from
from jclogit.solvers.policy import Solver, maximize
from jclogit.solvers.restarts import maxima
from jclogit.solvers.step import Precision
from jclogit.tiles.hardware import Computation
from jclogit.tiles.tiles import Tiles

_SECONDS = 3  # about the most that is spent on looking for a higher maximum


class Divergence(NamedTuple):
    direction: np.ndarray  # [p]: along which the likelihood keeps rising
    signs: np.ndarray  # [p]: +1, -1 or NaN where a coefficient diverges, else 0


def find_maximum(
    study: Study,
    computation: Computation,
    solver: Solver,
    start: np.ndarray | None = None,
    firth: bool = False,
) -> tuple[FittedData, Divergence | None]:
    X = study.X

    def drop_aliased(likelihood: Likelihood) -> Likelihood:
        return examine(likelihood, X, study.coding.order_for_elimination(X.names))

    def attempt(
        likelihood: Likelihood, suspect: bool, start: np.ndarray | None, near: bool
    ) -> tuple[Likelihood, Solution]:
        """Solve until convergence or a sign of trouble, dropping aliased columns on the way."""

        def solve(start: np.ndarray | None, near: bool) -> Solution:
            theta = None if start is None else likelihood.from_user(start)
            return maximize(objective_of(likelihood, firth), solver.watching(), theta, near=near)

        likelihood = drop_aliased(likelihood) if suspect else likelihood
        solution = solve(start, near)
        if solution.status is Status.SINGULAR and not suspect:
            beta = likelihood.to_user(solution.theta)
            likelihood = drop_aliased(likelihood)
            if solution.steps:
                # Hand each dropped column's effect to the columns that it is a combination of.
                dropped = np.delete(np.arange(len(beta)), likelihood.free)
                start = beta - likelihood.null @ (beta[dropped] / np.diag(likelihood.null[dropped]))
            solution = solve(start, near or solution.steps > 0)
        return likelihood, solution

    def finish(limit: Likelihood, solution: Solution, spent: int = 0) -> FittedData:
        """Go on, now that a maximum is known to exist."""
        if solution.status in (Status.SINGULAR, Status.DRIFTING):
            objective = objective_of(limit, firth)
            solution = maximize(objective, solver, solution.theta, near=True, spent=solution.steps)
        solution = solution._replace(steps=spent + solution.steps)
        data = FittedData(full, limit, solution, [], firth, X.eps, set_aside(study))
        if not firth:
            return data
        starts = max(int(data.evaluations_in(_SECONDS) / 8), 3)
        newton = Solver(stopping=solver.stopping)
        best, *others = maxima(objective_of(limit, firth), newton, solution, starts)
        return replace(data, solution=best, other_maxima=others)

    full, solution = attempt(*prepare(X, study.strata, computation), start, False)
    if firth or solution.status is Status.CONVERGED or solver.stopping.max_iter == 0:
        return finish(full, solution), None

    from jclogit.estimation.separation import Cone, Unsolved

    exact = _exact(full.tiles, X)
    # The columns that Newton's step still moves are nearly always all that diverge. They are, if
    # the rows that they leave undecided have a maximum.
    moves = step_from(full, solution.point.gradient, solution.point.information).moves
    suspects = full.free[~(moves < 0.01)]
    for columns in [suspects] * (0 < len(suspects) < len(full.free)) + [full.free]:
        cone = Cone(exact, X, columns)
        try:
            direction = cone.widest_direction()
        except Unsolved:
            if columns is suspects:
                continue
            return finish(full, solution._replace(status=Status.UNDIAGNOSED)), None
        if direction is not None:
            undecided = study.strata.without(cone.decided_rows(direction))
            limit, suspect = prepare(X, undecided, computation)
            # When whole columns diverge, the other coefficients are already close to their limits.
            start = None if direction[limit.free].any() else full.to_user(solution.theta)
            limit, rest = attempt(limit, suspect, start, True)
            if rest.status is Status.CONVERGED:
                break
    if direction is None:
        return finish(full, solution), None
    # A column diverges if it takes part in a combination that only the decided rows identified.
    new = limit.null[:, np.isin(np.delete(np.arange(len(direction)), limit.free), full.free)]
    diverging = new.any(1) | (direction != 0)
    signs = np.sign(direction)
    if new.shape[1] != 1:
        signs = Cone(exact, X, np.intersect1d(np.flatnonzero(diverging), full.free)).signs(
            direction
        )
    return finish(limit, rest, solution.steps), Divergence(direction, np.where(diverging, signs, 0))


def prepare(X: Matrix, strata: Strata, computation: Computation) -> tuple[Likelihood, bool]:
    """The likelihood of the columns that vary, and whether it must be examined before any use."""
    remedy = "For so many columns, use jclogit.penalized_path or jclogit.screen."
    check_memory(10 * 8 * len(X.names) ** 2, "The information matrix, with its copies,", remedy)
    tiles = Tiles.pack(X, strata, computation)
    reach, magnitude = tiles.extent
    check_units(reach, X.names)
    null = 1.0 * (np.arange(len(reach))[:, None] == np.flatnonzero(reach == 0))
    # The information cannot reveal a column that is only rounding noise, or that overflows.
    faint = (reach > 0) & (reach <= 1e4 * noise_level(X.eps) * magnitude)
    return Likelihood(tiles, np.flatnonzero(reach), null), bool(faint.any()) or _extreme(tiles)


def examine(likelihood: Likelihood, X: Matrix, order: np.ndarray | None = None) -> Likelihood:
    """Drop aliased columns, and whiten the rest if they are too ill-conditioned."""
    tiles = likelihood.tiles
    most = Precision.of(tiles.dtype).inflation
    space = identify(_exact(tiles, X), X, most**0.5, order)
    if space.inflation > most / 10 or _extreme(tiles):
        tiles = Tiles.pack(X, tiles.strata, tiles.computation, transform=space.whitening)
    return Likelihood(tiles, space.kept, space.null)


def _exact(tiles: Tiles, X: Matrix) -> Tiles:
    already = tiles.dtype == np.float64 and tiles.transform is None
    return tiles if already else exact_tiles(X, tiles.strata, tiles.computation)


def _extreme(tiles: Tiles) -> bool:
    """Whether sums of squares of the columns could overflow or underflow."""
    reach, limit = tiles.extent[0], float(np.finfo(tiles.dtype).max) ** 0.25
    return bool(((reach > limit) | ((reach > 0) & (reach < 1 / limit))).any())
