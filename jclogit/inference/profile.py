"""Tests and intervals from the profile likelihood, penalized if the fit is.

Both compare one statistic with the estimates' reference distribution: the root of twice the fall
from the maximum. With several maxima, an interval spans every value that the test accepts, and a
value counts as accepted if one further out is.
"""

import math
from dataclasses import dataclass, field
from hashlib import blake2b

import numpy as np

from jclogit.errors import ConvergenceWarning, warn
from jclogit.estimation.covariance import invert
from jclogit.estimation.estimates import Estimates
from jclogit.estimation.fitted import FittedData, objective_of
from jclogit.inference.tracing import Goal, trace
from jclogit.likelihood.conditional import Likelihood
from jclogit.likelihood.objective import Restricted
from jclogit.solvers.newton import Solution, Status, Stopping
from jclogit.solvers.policy import Solver, maximize
from jclogit.solvers.restarts import maxima
from jclogit.streams import counting

_SECONDS = 10  # about the most that a whole table spends on searching for other maxima


@dataclass(frozen=True)
class Profile:
    estimates: Estimates
    _data: FittedData | None
    _answers: dict[bytes, float] = field(default_factory=dict)

    @property
    def data(self) -> FittedData:
        if self._data is None:
            raise ValueError(
                "A profile or a likelihood-ratio test needs the data, and this result was kept "
                "without them. method='wald' does not."
            )
        return self._data

    def without_data(self) -> "Profile":
        """It can repeat the answers that it has given."""
        return Profile(self.estimates, None, dict(self._answers))

    def limits(self, matrix: np.ndarray, critical: float, progress: bool | None) -> np.ndarray:
        """`[rows, 2]`: where the statistic reaches `critical`, on each side."""
        root = critical * math.sqrt(self.estimates.errors.dispersion)
        goals = [Goal(side * row, root, math.nan) for row in matrix for side in (-1, 1)]
        return np.reshape(self._solve(goals, "Limits", progress), (-1, 2)) * [-1, 1]

    def statistics(
        self, matrix: np.ndarray, values: np.ndarray, progress: bool | None
    ) -> np.ndarray:
        """The signed statistic for each `row @ params = value`."""
        estimates = self.estimates
        drift = np.nan_to_num(estimates.signs) @ matrix.T
        signs = np.where(drift, np.sign(drift), np.where(matrix @ estimates.finite < values, -1, 1))
        goals = [Goal(-s * row, math.nan, -s * x) for s, row, x in zip(signs, matrix, values)]
        roots = np.array(self._solve(goals, "Tests", progress))
        return signs * roots / math.sqrt(estimates.errors.dispersion)

    def deviance(self, matrix: np.ndarray) -> float:
        """Twice the fall when the independent rows of `matrix @ params` are held at zero."""
        data, full = self.data, self.data.full
        if data.firth and len(matrix) == 1:  # by the tables' rule for several maxima
            return float(self.statistics(matrix, np.zeros(1), False)[0] ** 2)
        basis = _plane(_slopes(full, matrix), full.reach)
        restricted = Restricted(objective_of(full, data.firth), np.zeros(len(basis)), basis)
        start = full.from_user(self.estimates.finite) * (data.likelihood is full)
        start = np.linalg.lstsq(basis * full.reach[:, None], start * full.reach)[0]
        best = _supremum(restricted, start, self._restarts or 0)
        return 2 * (data.solution.point.value - best.point.value)

    @property
    def _restarts(self) -> int | None:
        """How many further starts each search can afford; None if even one search is dear."""
        spare = self.data.evaluations_in(_SECONDS) / (3 * max(len(self.data.full.free), 1)) - 40
        return int(spare / 8) if spare >= 0 else None

    def _solve(self, goals: list[Goal], name: str, progress: bool | None) -> list[float]:
        # Multiples of one row, as a straight line's effects are, share their answer.
        sizes = [abs(goal.row).max(initial=0) or 1 for goal in goals]
        goals = [Goal(row / size, z, x / size) for (row, z, x), size in zip(goals, sizes)]
        numbers = (np.r_[row.round(12), np.isnan(z), np.fmin(z, x)] + 0.0 for row, z, x in goals)
        keys = [blake2b(x.tobytes(), digest_size=16).digest() for x in numbers]
        waiting = {key: goal for key, goal in zip(keys, goals) if key not in self._answers}
        plain = {key: goal for key, goal in waiting.items() if self._is_plain(goal.row)}
        with counting(progress, name, len(waiting)) as advance:
            if plain and self._restarts is None:
                for key, answer in zip(plain, trace(self.data, list(plain.values()))):
                    if answer is not None:
                        self._answers[key] = answer
                        advance()
            for key in (key for key in waiting if key not in self._answers):
                self._answers[key] = self._search(waiting[key], key in plain)
                advance()
        scales = (1 if math.isnan(goal.root) else size for goal, size in zip(goals, sizes))
        return [self._answers[key] * scale for key, scale in zip(keys, scales)]

    def _is_plain(self, row: np.ndarray) -> bool:
        converged = self.data.solution.status is Status.CONVERGED
        return converged and bool(row.any() and self.estimates.finite_rows(row[None])[0])

    def _search(self, goal: Goal, plain: bool) -> float:
        """The upper limit of `goal.row @ params`, or the root at `goal.value`."""
        data, (row, z, value), is_test = self.data, goal, math.isnan(goal.root)
        if not row.any():
            return math.inf if is_test and value else 0.0
        if plain:
            likelihood, tops = data.likelihood, [data.solution, *data.other_maxima]
            slope = _slopes(likelihood, row[None])[0]
            line = invert(data.solution.point.information) @ slope
            scale = math.sqrt(slope @ line)
        elif data.solution.status is Status.CONVERGED and self._diverges(row):
            if not row @ np.where(row, self.estimates.signs, 0) < 0:
                return 0.0 if is_test else math.inf
            likelihood, tops = data.full, []
            slope, line = _slopes(likelihood, row[None])[0], likelihood.from_user(row)
            scale = 1 / (abs(line) @ likelihood.reach)
        else:
            return math.nan
        walk = _Walk(data, likelihood, slope, line / (slope @ line), self._restarts or 0)
        heights = [(walk.root(top.point.value), slope @ top.theta, top.theta) for top in tops]
        if is_test:
            start = tops[0].theta if tops else 0 * line
            beyond = (root for root, place, _ in heights if place >= value)
            return min([walk.at(value, start, thorough=True)[0], *beyond])
        if not tops:
            return walk.limit(z, -math.inf, 0.0, 0 * line, scale)
        _, inside, theta = max((x for x in heights if x[0] < z), key=lambda x: x[1])
        return walk.limit(z, inside, inside + z * scale, theta, scale)

    def _diverges(self, row: np.ndarray) -> bool:
        """Whether it is one separated coefficient."""
        return np.count_nonzero(row) == 1 and bool(self.estimates.separated[row != 0][0])


@dataclass(frozen=True)
class _Walk:
    """Along the profile of `slope @ theta`, which `line` raises by 1."""

    data: FittedData
    likelihood: Likelihood
    slope: np.ndarray
    line: np.ndarray
    restarts: int

    def root(self, value: float) -> float:
        return math.sqrt(max(2 * (self.data.solution.point.value - value), 0))

    def at(self, place: float, near: np.ndarray, thorough: bool) -> tuple[float, float, np.ndarray]:
        """The root there, the profile's rate of fall, and the best point."""
        objective, reach = objective_of(self.likelihood, self.data.firth), self.likelihood.reach
        basis, line = _plane(self.slope[None], reach), self.line
        if self.data.firth:  # the ridge that `near` is on may run another way
            line = np.linalg.lstsq(objective.evaluate(near).information, self.slope)[0]
        start = near + (place - self.slope @ near) * line / (self.slope @ line)
        origin = place * self.slope / reach**2 / np.sum((self.slope / reach) ** 2)
        others = basis.T @ (start * reach**2)
        best = _supremum(Restricted(objective, origin, basis), others, self.restarts * thorough)
        theta = origin + basis @ best.theta
        point = objective.evaluate(theta, information=False)
        return self.root(best.point.value), -point.gradient @ self.line, theta

    def limit(
        self, z: float, inside: float, place: float, theta: np.ndarray, scale: float
    ) -> float:
        """Newton's method on the root, which is nearly linear, within a bracket."""
        outside, first, firth = math.inf, place, self.data.firth
        thorough, separated = (
            not (firth and self.restarts),
            self.likelihood is not self.data.likelihood,
        )
        for _ in range(200):
            root, fall, best = self.at(place, theta * (not separated), thorough)
            change = (z - root) * root / fall if fall > 0 and root > 0 else math.inf
            if abs(change) < 1e-5 * scale:
                if thorough:
                    return place + change
                # Before a limit is accepted, other starts get their chance to pass it.
                thorough, outside = True, math.inf
                continue
            inside, outside = (place, outside) if root < z else (inside, place)
            theta = theta if firth and root >= z else best
            if outside - inside < 1e-5 * scale:
                if not firth:
                    return place
                thorough, outside = True, math.inf  # that bound was a lower ridge's
            stride = 2 * scale + abs(place - first)
            if not (inside < place + change < outside and abs(change) < stride):
                change = float(np.clip((inside + outside) / 2 - place, -stride, stride))
            place += change
        warn("A profile did not converge, so a limit is NaN.", ConvergenceWarning)
        return math.nan


def _slopes(likelihood: Likelihood, matrix: np.ndarray) -> np.ndarray:
    return matrix @ likelihood.to_user(np.eye(len(likelihood.free)))


def _plane(slopes: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """The steps that change no row of `slopes @ theta`, orthonormal in units of `reach`."""
    moved, basis = slopes.any(0), np.eye(len(reach))
    across = np.linalg.qr((slopes / reach)[:, moved].T, mode="complete")[0][:, len(slopes) :]
    return np.hstack([basis[:, ~moved], basis[:, moved] @ across]) / reach[:, None]


def _supremum(objective: Restricted, start: np.ndarray, restarts: int) -> Solution:
    """The least upper bound, which under separation it approaches without reaching."""
    least_gain = (1e-10 if objective.dtype == np.float64 else 1e-4) * objective.unit
    solver = Solver(stopping=Stopping(least_gain=least_gain))
    solution = maximize(objective, solver, start, near=objective.concave is objective)
    if solution.status is Status.OUT_OF_STEPS:
        warn(
            "A restricted fit did not converge, so its test or limit is rough.", ConvergenceWarning
        )
    return maxima(objective, solver, solution, restarts)[0] if restarts else solution
