"""Fit random slopes: find a start, then refine the integral until the estimates stay put."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from jclogit.data.limits import check_memory
from jclogit.data.slopes import Random
from jclogit.estimation.covariance import invert
from jclogit.estimation.outliers import SHARP, Differences
from jclogit.estimation.smoothing import Columns, Smoothed, settle
from jclogit.estimation.spreads import Integral, Slopes, build_slopes
from jclogit.estimation.starting import arrangement, begin, identified
from jclogit.likelihood.bracketed import MAX_BRACKETED_SLOPES, Bracketed, list_bracketed
from jclogit.likelihood.conditional import Likelihood
from jclogit.likelihood.marginal import Marginal
from jclogit.likelihood.objective import Point, Ridge
from jclogit.likelihood.quadrature import MOST_NODES, Rule, count_nodes, list_refinements
from jclogit.solvers.bfgs import Climb
from jclogit.solvers.newton import Solution, Status, Stopping
from jclogit.solvers.summit import approach, summit
from jclogit.streams import announce

SETTLED = 0.05  # standard errors
_CLOSE = 1e-6  # a squared step in standard errors, which is then taken too
_FEW_NODES = 1_000  # up to which the points that were asked for give the information too
_DIVERGENT = 100.0  # a standard deviation, in log odds across each of 90% of the strata


@dataclass
class _Ascent:
    """One search through ever finer rules, each of which starts from the last."""

    marginal: Marginal
    guide: np.ndarray  # the latest information, which has the ridge `weights` in it
    weights: np.ndarray
    smooths: Mapping[str, Columns]
    floor: np.ndarray
    stopping: Stopping
    group_count: int
    steps: int = 0

    def use(self, marginal: Marginal) -> None:
        self.marginal = marginal
        announce(marginal.name)

    def build_marginal(self, points: int) -> Marginal:
        rule = Rule.of(points, len(self.marginal.pattern), self.group_count)
        return replace(self.marginal, rule=rule)

    def run_gauss_hermite(self, start: np.ndarray, points: int) -> Smoothed:
        start = self.approached(start).theta if points > 1 else start
        self.use(self.build_marginal(points))
        return self.settled(start)

    def run_bracketed(self, start: np.ndarray, normals: np.ndarray) -> tuple[Smoothed, float]:
        first, *finer = list_bracketed(self.marginal, normals)
        self.use(first)
        return self.refined(self.settled(start), finer)

    def is_confirmed(self, solution: Solution, marginal: Marginal) -> bool:
        """Return whether another rule has the same maximum as `solution`."""
        point = Ridge(marginal, self.weights).evaluate(solution.theta, False)
        step = np.sqrt(point.gradient @ np.linalg.solve(self.guide, point.gradient))
        return bool(max(step, self._scale_rise(solution.point, point)) < SETTLED)

    def approached(self, start: np.ndarray) -> Climb:
        climb = approach(
            Ridge(self.marginal, self.weights), start, self.guide, self.stopping, _CLOSE
        )
        self.steps += climb.steps
        return climb

    def settled(self, start: np.ndarray) -> Smoothed:
        """The maximum, with its own information and smoothness."""
        found = settle(self._fit, self.smooths, self.weights, start, self.floor)
        self.steps += found.solution.steps
        return found

    def refined(self, found: Smoothed, marginals: Iterable[Marginal]) -> tuple[Smoothed, float]:
        """And how far the last rule moved the estimates, in standard errors."""
        solution, moved = found.solution, 0.0
        groups = self.group_count
        for marginal in marginals:
            self.use(marginal)
            before, errors = solution, np.sqrt(invert(self.guide).diagonal())
            theta, _, last = self.approached(before.theta)
            solution = before._replace(point=last._replace(information=self.guide), theta=theta)
            # The information changes over about sqrt(groups) standard errors, so it mostly serves.
            gone = np.max(abs(theta - found.solution.theta) / errors) / max(groups / 25, 1) ** 0.5
            rest = last.gradient @ np.linalg.solve(self.guide, last.gradient)
            failed = before.status is not Status.CONVERGED
            if gone > SETTLED or not rest < SETTLED**2 or failed:
                solution = (found := self.settled(theta)).solution
            moved = float(np.max(abs(solution.theta - before.theta) / errors))
            rise = self._scale_rise(before.point, solution.point)
            # The errors of three points and of one are of the same order, and can be nearly equal.
            agreed = max(moved * (3 if marginal.points == 3 else 1), rise) < SETTLED
            if agreed or (failed and solution.status is not Status.CONVERGED):
                break
        return found._replace(solution=solution), moved

    def _scale_rise(self, before: Point, after: Point) -> float:
        """The log-likelihood's own sampling error grows with the root of the groups."""
        return 2.5 * abs(float(after.value) - float(before.value)) / math.sqrt(self.group_count)

    def _fit(self, weights: np.ndarray, start: np.ndarray, _: bool) -> Solution:
        guide = self.guide + np.diag(weights - self.weights)
        objective = Ridge(self.marginal, weights)
        solution = summit(objective, start, guide, self.stopping, self.marginal.min_gain)
        self.guide, self.weights = solution.point.information, weights
        return solution


def fit_slopes(
    likelihood: Likelihood,
    random: Random,
    plain: Smoothed,
    smooths: Mapping[str, Columns],
    floor: np.ndarray,
    points: int | None,
    stopping: Stopping,
) -> tuple[Smoothed, Slopes]:
    """From the `plain` fit without them, one of the coefficients followed by the entries of L."""
    beta, count = plain.solution.theta, len(random.layout.labels)
    if len(np.unique(random.group[likelihood.tiles.strata.used])) < 2:
        raise ValueError("Random slopes need informative strata in at least two groups.")
    known, groups, sums = identified(likelihood, random, beta)
    pattern, q = arrangement(random, known, sums.information), int(known.sum())
    weights, floor = (np.pad(x, (0, pattern.max() + 1)) for x in (plain.weights, floor))
    first, finer = _plan(points, q, count)
    differences = Differences.from_strata(
        random.Z[:, known], likelihood.tiles.strata, random.group, count
    )
    extreme = differences.find_extreme() if points is None else None
    suspect = extreme.find_unresolved() if extreme else np.zeros(count, bool)
    normals = extreme.normals if extreme and not suspect.any() else None
    marginal, (start, guide) = begin(
        groups,
        sums,
        pattern,
        plain.solution,
        weights,
        stopping,
        differences.typical_information,
        normals,
    )

    ascent = _Ascent(marginal, guide, weights, smooths, floor, stopping, count)
    moved = 0.0
    if normals is None:
        found = ascent.run_gauss_hermite(start, first)
        if not differences.find_truncated(ascent.marginal, found.solution.theta, suspect).any():
            found, moved = ascent.refined(found, map(ascent.build_marginal, finer))
            if points is None and q <= MAX_BRACKETED_SLOPES:
                normals = _check_gauss_hermite(ascent, found, moved, differences)
        start = found.solution.theta
    if normals is not None:
        found, moved = ascent.run_bracketed(start, normals)

    marginal = ascent.marginal
    solution = found.solution._replace(steps=ascent.steps)
    truncated = differences.find_truncated(marginal, solution.theta, suspect)
    if truncated.any() or (points is None and not moved < SETTLED):
        solution = solution._replace(status=Status.UNSETTLED)
    elif isinstance(marginal, Bracketed) and _is_divergent(marginal, solution, differences):
        solution = solution._replace(status=Status.STALLED)
    found = found._replace(solution=_with_zeros(solution, marginal, len(beta)))
    integral = Integral(
        asked=points,
        points=marginal.points,
        name=marginal.name,
        moved=None if points else moved,
        truncated=tuple(random.layout.names[j] for j in np.flatnonzero(known)[truncated]),
    )
    gain = np.nan if smooths else 2 * (solution.point.value - plain.solution.point.value)
    return found, build_slopes(likelihood, random.layout, known, marginal, found, integral, gain)


def _check_gauss_hermite(
    ascent: _Ascent, found: Smoothed, moved: float, differences: Differences
) -> np.ndarray | None:
    """Return the normals for the bracketed rule, if that is needed; otherwise None.

    Successive Gauss-Hermite rules can agree although a sharp row makes them all wrong.
    """
    solution = found.solution
    is_divergent = _is_divergent(ascent.marginal, solution, differences)
    if is_divergent or solution.status is Status.OUT_OF_STEPS:
        return None
    is_settled = solution.status is Status.CONVERGED and moved < SETTLED
    covariance = ascent.marginal.compute_covariance(solution.theta)
    threshold = max(SHARP, 2 * ascent.marginal.points)  # finer rules resolve sharper rows
    sharpest = differences.find_sharpest(covariance, threshold if is_settled else 0)
    if sharpest is None:
        return None
    check = list_bracketed(ascent.marginal, sharpest.normals)[0]
    return None if is_settled and ascent.is_confirmed(solution, check) else sharpest.normals


def _is_divergent(marginal: Marginal, solution: Solution, differences: Differences) -> bool:
    """Return whether a spread is so large that the likelihood is only nearing its supremum."""
    sd = np.linalg.norm(marginal.split(solution.theta)[1], axis=1)
    return bool(np.any(sd * differences.compute_range_quantile(0.1) > _DIVERGENT))


def _plan(points: int | None, q: int, groups: int) -> tuple[int, list[int]]:
    """The points of the first rule that gives an information, and of the finer ones to try."""
    if points is None:
        return 1, list_refinements(q, groups)
    if (nodes := count_nodes(points, q)) > MOST_NODES:
        raise ValueError(
            f"points={points} makes {nodes:,} nodes for {q} slopes, and the limit is "
            f"{MOST_NODES:,}. Leave it out, and the fit takes as many as it needs."
        )
    check_memory(24 * groups * nodes, f"points={points}", "Ask for fewer.")
    first = max(k for k in range(1, points + 1) if k < 4 or count_nodes(k, q) <= _FEW_NODES)
    return first, [points] * (nodes > count_nodes(first, q))


def _with_zeros(solution: Solution, marginal: Marginal, p: int) -> Solution:
    """Entries of L that only the stopping rule, or the noise of a random rule, keeps from zero."""
    if solution.status is not Status.CONVERGED:
        return solution
    theta, least = solution.theta.copy(), 1e-4 if marginal.rule.turns is None else SETTLED
    least = max(least, np.sqrt(marginal.min_gain))
    size = abs(theta) * np.sqrt(solution.point.information.diagonal())
    small = abs(theta) < 0.3 * np.linalg.norm(marginal.axes, axis=1)
    theta[p:][((size < least) & small)[p:]] = 0
    return solution._replace(theta=theta)
