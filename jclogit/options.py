"""Check the options of a fit."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jclogit.aliases import Devices, Labels, Name, Optimizer
from jclogit.checks import one_of, positive, whole_number
from jclogit.data import columns
from jclogit.data.slopes import Request
from jclogit.data.strata import Strata
from jclogit.data.study import Study
from jclogit.errors import listing
from jclogit.estimation.driver import Estimator
from jclogit.likelihood.quadrature import MOST_POINTS
from jclogit.solvers.newton import Stopping
from jclogit.solvers.policy import Solver
from jclogit.tiles.hardware import Computation, choose_hardware

Start = ArrayLike | Mapping[Name, float]

_MAX_FLOAT32_DISTANCE = 20  # of a smooth's outlier, in ranges of the typical values


def read_estimator(
    strata: Strata,
    firth: bool,
    cov_type: str | None,
    overdispersion: bool,
    crossed: bool,
    points: int | None,
) -> Estimator:
    counts, implied = (
        strata.counts,
        not (strata.sampling_weights is None and strata.cluster is None),
    )
    one_of("cov_type", cov_type, None, "nonrobust", "robust", "CR1")
    for name, value in (
        ("firth", firth),
        ("overdispersion", overdispersion),
        ("crossed_clusters", crossed),
    ):
        if not isinstance(value, bool | np.bool_):
            raise ValueError(f"{name} must be True or False, not {type(value).__name__}.")
    if implied and cov_type == "nonrobust":
        raise ValueError(
            "sampling_weights and cluster need sandwich errors: remove cov_type='nonrobust'."
        )
    robust = implied or cov_type in ("robust", "CR1")
    if crossed and strata.cluster is None:
        raise ValueError("crossed_clusters=True needs the clusters, as cluster= or cluster().")
    if overdispersion and not counts:
        raise ValueError("overdispersion=True applies only to event counts, with counts=True.")
    if overdispersion and robust:
        raise ValueError("Sandwich errors already allow for overdispersion: choose one of them.")
    if firth and robust:
        raise ValueError(
            "firth=True cannot be used with sandwich errors, sampling_weights or cluster: its "
            "penalty assumes the model's own information, and where it matters a sandwich is "
            "far too small."
        )
    return Estimator(
        firth, ("CR1" if cov_type == "CR1" else "CR2") if robust else None, overdispersion, points
    )


def read_random(
    random: Name | Sequence[Name], groups: Labels | None, correlated: bool | None
) -> Request | None:
    if random is None and groups is None and correlated is None:
        return None
    if random is None or groups is None:
        raise ValueError(
            "Random slopes need both random= and groups=, and correlated= applies only to them. "
            "The matched sets go in strata."
        )
    if not isinstance(correlated, bool | np.bool_ | None):
        raise ValueError(f"correlated must be True or False, not {correlated!r}.")
    return Request(random, groups, correlated is None or bool(correlated))


def check_penalties(
    study: Study, estimator: Estimator, solver: Solver, computation: Computation
) -> None:
    """Refuse what random slopes and smooths do not go with."""
    if estimator.points is not None:
        if whole_number("points", estimator.points, 1) > MOST_POINTS:
            raise ValueError(f"points may be at most {MOST_POINTS}.")
        if study.random is None:
            raise ValueError("points applies only to random slopes.")
    either = {
        "firth=True": estimator.firth,
        "sandwich errors, sampling_weights or cluster": estimator.sandwich,
        "another optimizer": not solver.is_newton,
        "a distributed fit": computation.hardware.distributed,
    }
    slopes = {
        "overdispersion=True": estimator.overdispersion,
        "float32": computation.dtype != np.float64,
        "method='recursion'": computation.recursion,
    }
    for option in (name for name, used in (either | slopes).items() if used and study.random):
        raise ValueError(
            f"Random slopes cannot be used with {option}. Remove one or the other."
            + " They allow for the dependence within their groups." * bool(estimator.sandwich)
            + " On a TPU, pass devices='cpu'." * (option == "float32")
        )
    for option in (name for name, used in either.items() if used and study.coding.smooths):
        raise ValueError(f"Smooths cannot be used with {option}. Write ns(x, df=4) for s(x).")
    fences = study.coding.smooth_fences
    names = listing(name for name in fences if fences[name].max_distance > _MAX_FLOAT32_DISTANCE)
    if computation.dtype != np.float64 and names:
        raise ValueError(
            f"{names} has distant outliers, beside which float32 cannot resolve the curve. Use "
            "dtype='float64', which on a TPU needs devices='cpu'."
        )


def read_solver(optimizer: Optimizer, tol: float | None, max_iter: int | None) -> Solver:
    if not hasattr(optimizer, "update") and optimizer not in ("newton", "lbfgs"):
        raise ValueError(
            "optimizer must be 'newton', 'lbfgs' or an optax transformation such as "
            f"optax.adam(0.01), not {optimizer!r}."
        )
    if tol is not None:
        positive("tol", tol)
    if max_iter is None:
        max_iter = 200 if isinstance(optimizer, str) else 5000
    return Solver(optimizer, Stopping(tol, whole_number("max_iter", max_iter, 0)))


def read_start(start: Start | None, names: tuple[Name, ...]) -> np.ndarray | None:
    if start is None:
        return None
    if isinstance(start, Mapping) or columns.is_pandas_series(start):
        if set(start.keys()) != set(names):
            raise ValueError(f"start must have a value for each of {listing(names)}, and no other.")
        start = [start[name] for name in names]
    values = np.array(columns.numbers(start, "start"), float, ndmin=1)
    if values.shape != (len(names),) or not np.isfinite(values).all():
        raise ValueError(f"start must hold {len(names)} finite numbers, one for each column.")
    return values


def read_computation(
    method: str,
    batch_size: int | None,
    dtype: DTypeLike | None,
    devices: Devices | None,
    distributed: bool | None,
) -> Computation:
    one_of("method", method, "auto", "recursion")
    if batch_size is not None:
        batch_size = whole_number("batch_size", batch_size, 1)
    hardware = choose_hardware(devices, distributed)
    try:
        name = np.dtype(hardware.dtype if dtype is None else dtype).name
    except TypeError:
        name = str(dtype)
    one_of("dtype", name, "float64", "float32")
    if np.dtype(name).itemsize > hardware.dtype.itemsize:
        raise ValueError("A TPU has no float64. Use dtype='float32', or devices='cpu'.")
    return Computation(hardware, np.dtype(name), method == "recursion", batch_size)


def check_table(strata: Strata, computation: Computation) -> None:
    if computation.recursion:
        raise ValueError("The recursion takes no trials or cbind(): remove method='recursion'.")
    if computation.dtype != np.float64 and strata.people.max(initial=0) > 2**15:
        raise ValueError(
            "In float32, rounding would swamp the tests of a stratum of over 32,768 people. Use "
            "dtype='float64', which on a TPU needs devices='cpu'."
        )
