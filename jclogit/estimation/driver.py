"""Fit a checked study, and say what went wrong with it."""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from jclogit.data import vectors
from jclogit.data.strata import Strata
from jclogit.data.study import Study
from jclogit.errors import ConvergenceWarning, listing, warn
from jclogit.estimation import covariance
from jclogit.estimation.estimates import Errors, Estimates, Record
from jclogit.estimation.fitted import FittedData
from jclogit.estimation.messages import collect_warnings
from jclogit.estimation.penalties import fit_penalized
from jclogit.estimation.reference import Reference
from jclogit.estimation.sandwich import sandwich
from jclogit.estimation.search import find_maximum
from jclogit.estimation.smoothing import Smooth
from jclogit.settings import own_settings
from jclogit.solvers.newton import Status
from jclogit.solvers.policy import Solver
from jclogit.tiles.hardware import Computation

_AMPLE_STEPS = 200  # of Newton's method, after which more would not help


class Estimator(NamedTuple):
    """The choices that change the estimates or their errors."""

    firth: bool = False
    sandwich: Literal["CR1", "CR2"] | None = None
    overdispersion: bool = False
    points: int | None = None


def estimate(
    study: Study,
    estimator: Estimator,
    solver: Solver,
    computation: Computation,
    start: np.ndarray | None = None,
) -> tuple[Estimates, Record, FittedData]:
    smooths, slopes = dict[str, Smooth](), None
    with own_settings(computation.hardware.devices[0]):
        if study.random or study.coding.smooths:
            options = estimator.points, estimator.overdispersion
            found = fit_penalized(study, computation, solver, start, *options)
            data, divergence, matrix, smooths, slopes, dispersion = found
            reference, errors = _dispersed(*dispersion)
            errors = errors._replace(description=f"{errors.description}, with estimated spreads")
            reference = reference if slopes is None else slopes.reference
        else:
            data, divergence = find_maximum(study, computation, solver, start, estimator.firth)
            matrix, reference, errors = _covariance(study, data, estimator)
    likelihood, solution, p = data.likelihood, data.solution, len(study.X.names)
    estimates = Estimates(
        coding=study.coding,
        finite=likelihood.to_user(solution.theta),
        covariance=likelihood.to_user(likelihood.to_user(matrix).T),
        reference=reference,
        errors=errors,
        dropped=np.bincount(data.full.free, minlength=p) == 0,
        signs=np.zeros(p) if divergence is None else divergence.signs,
        direction=None if divergence is None else divergence.direction,
        null=likelihood.null,
        aliases=data.full.null,
        computation=computation,
        smooths=smooths,
        slopes=slopes,
    )
    for category, message in collect_warnings(estimates).items():
        warn(message, category)
    if solution.status is not Status.CONVERGED:
        warn(_describe_failure(solution.status, solver, estimates), ConvergenceWarning)
    return estimates, _record(study, data), replace(data, random=study.random, lost=study.lost)


def _covariance(
    study: Study, data: FittedData, estimator: Estimator
) -> tuple[np.ndarray, Reference, Errors]:
    if estimator.sandwich:
        matrix, reference, name = sandwich(data, study.X, estimator.sandwich == "CR2")
        pseudo = ""
        if study.strata.cluster is not None:
            pseudo = "with clusters, whose strata are not independent"
        elif study.strata.sampling_weights is not None:
            pseudo = "with sampling weights, under which the objective is not a likelihood"
        invalid = pseudo or "with robust errors, which allow that the model's variance is wrong"
        return matrix, reference, Errors(name, invalid, pseudo)
    matrix = covariance.invert(data.solution.point.information, data.solution.inverse)
    rank = len(data.likelihood.free)
    dispersion, df = covariance.dispersion(data, rank) if estimator.overdispersion else (1, np.inf)
    return dispersion * matrix, *_dispersed(dispersion, df)


def _dispersed(dispersion: float, df: float) -> tuple[Reference, Errors]:
    if np.isinf(df):
        return Reference(), Errors()
    name = f"scaled by a Pearson dispersion of {dispersion:.4g}"
    return Reference(df), Errors(name, "", "with overdispersion", dispersion)


def _saturated(strata: Strata) -> float:
    """With counts, each row then has its own share of its stratum's events."""

    def entropy(counts: np.ndarray, weights: np.ndarray) -> float:
        return float(weights @ (counts * np.log(np.maximum(counts, 1))))

    weight = strata.weight()
    return entropy(strata.y, strata.spread(weight)) - entropy(strata.cases, weight)


def _record(study: Study, data: FittedData) -> Record:
    likelihood, solution, strata = data.likelihood, data.solution, study.strata
    llf, penalized, rows = float(solution.point.value), None, study.tally.rows
    if data.firth:
        # The penalty is reported for the user's columns, whatever the solver's were.
        change = likelihood.to_user(np.eye(len(likelihood.free)))[likelihood.free]
        penalized = float(llf - np.linalg.slogdet(change)[1])
        llf -= float(np.linalg.slogdet(solution.point.information)[1] / 2)
    if strata.freq_weights is not None:
        rows = likelihood.tiles.total(float(strata.people @ (strata.freq_weights * strata.used)))
    saturated = likelihood.tiles.total(_saturated(strata)) if strata.counts else 0.0
    converged = solution.status is Status.CONVERGED
    each = (vectors.ends(strata.of_used(x)) for x in (strata.people, strata.cases))
    own = [end for least, most in each for end in (-least, most)]
    sizes = tuple(abs(likelihood.tiles.greatest(np.array(own))).tolist())
    held = strata.of_used(strata.size - 1 if strata.counts else strata.cases)
    copies = strata.freq_weights
    units = vectors.total(held) if copies is None else held @ strata.of_used(copies)
    return Record(
        study.tally,
        study.excluded,
        study.idle,
        sizes,
        strata.weighted,
        rows,
        llf,
        saturated,
        penalized,
        converged,
        solution.steps,
        f"{likelihood.tiles.computation.hardware.name}, in {likelihood.dtype}",
        likelihood.tiles.total(float(units)),
    )


def _describe_failure(status: Status, solver: Solver, estimates: Estimates) -> str:
    if estimates.slopes and estimates.slopes.integral.truncated:
        names = listing(estimates.slopes.integral.truncated)
        cause = f"because outliers in {names} truncate the integral over the random slopes"
        remedy = "Set missing-value codes to NaN, and clip any other outliers or take logs"
    elif estimates.slopes and status in (Status.UNSETTLED, Status.STALLED):
        cause = "as the integral was refined" if status is Status.UNSETTLED else "to a maximum"
        remedy = (
            "A spread has no finite estimate if its covariate decides the outcome in nearly every "
            "group: remove that random slope. Otherwise look for outliers, or take logs"
        )
    elif (
        status is Status.OUT_OF_STEPS
        and solver.is_newton
        and solver.stopping.max_iter >= _AMPLE_STEPS
    ):
        cause = f"within max_iter={solver.stopping.max_iter} steps"
        remedy = (
            "Look for extreme outliers: set missing-value codes to NaN, take logs, or give a "
            "spline boundary_knots="
        )
    elif status is Status.OUT_OF_STEPS:
        cause, remedy = f"within max_iter={solver.stopping.max_iter} steps", "Raise max_iter"
    elif estimates.penalties:
        cause = (
            "in the selection of the smoothing parameters"
            if status is Status.STALLED
            else "to a maximum"
        )
        remedy = "Look for extreme outliers, or take logs"
    elif status is Status.UNDIAGNOSED:
        cause = "and the linear program that looks for separation failed"
        remedy = "Look for extreme outliers, or use firth=True, which is finite in any case"
    elif solver.is_newton:
        cause = "because the likelihood is flat to within rounding"
        remedy = (
            "Look for extreme offsets or outliers, and use float64 and the default tol. If the "
            "coefficients are huge, the cases are all but separated: use firth=True"
        )
    else:
        cause, remedy = "because the optimizer stalled or diverged", "Lower its learning rate"
    other = "" if solver.is_newton else ", or use optimizer='newton'"
    return f"The fit did not converge {cause}, so these are not the estimates. {remedy}{other}."
