"""The two ways in: arrays, and a formula."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from numpy.typing import DTypeLike

from jclogit import options
from jclogit.aliases import (
    Column,
    Context,
    Covariates,
    Data,
    Devices,
    Labels,
    Method,
    Name,
    Optimizer,
)
from jclogit.checks import suggesting
from jclogit.data.limits import MOST_COLUMNS
from jclogit.data.matrix import Matrix, Send
from jclogit.data.rows import PerRow
from jclogit.data.set_copies import cluster_copies
from jclogit.data.study import Study, read_arrays
from jclogit.estimation.driver import estimate
from jclogit.result import Result
from jclogit.solvers.policy import Solver
from jclogit.streams import showing_passes
from jclogit.tiles import processes
from jclogit.tiles.hardware import Computation
from jclogit.tiles.regrouping import grouped_on_disk
from jclogit.tiles.sending import sent

CovType = Literal["nonrobust", "robust", "CR1"]


@suggesting
def fit(
    X: Covariates,
    y: Column,
    strata: Labels | None = None,
    *,
    trials: Column | None = None,
    offset: Column | None = None,
    freq_weights: Column | None = None,
    sampling_weights: Column | None = None,
    counts: bool = False,
    firth: bool = False,
    cov_type: CovType | None = None,
    cluster: Labels | None = None,
    crossed_clusters: bool = False,
    overdispersion: bool = False,
    random: Name | Sequence[Name] = None,
    groups: Labels | None = None,
    correlated: bool | None = None,
    points: int | None = None,
    optimizer: Optimizer = "newton",
    start: options.Start | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    method: Method = "auto",
    batch_size: int | None = None,
    dtype: DTypeLike | None = None,
    devices: Devices | None = None,
    distributed: bool | None = None,
    progress: bool | None = None,
) -> Result:
    """Fit a conditional logistic regression by its exact likelihood.

    Rows may come in any order, and strata may have any size and any number of cases. There is no
    intercept. Rows with missing values are left out, with a warning.

    Args:
        X: Covariates, rows by columns: an array, a sparse matrix or a data frame.
        y: 1 or True for a case, 0 or False for a control.
        strata: Each row's matched set: labels of any type, or several columns of them.
        trials: The people that each row of a table stands for. `y` then counts their cases.
        offset: A term of each row's linear predictor whose coefficient is 1.
        freq_weights: The number of times that each row's stratum occurs.
        sampling_weights: The inverse probability that each row's stratum was selected.
            Implies sandwich errors.
        counts: Whether `y` counts events, as in a case-crossover series with several a day.
        firth: Whether to apply Firth's correction, which is finite under separation.
        cov_type: `"robust"` for sandwich errors, corrected for leverage and with t tests; `"CR1"`
            for Stata's, with normal tests.
        cluster: Labels of the independent units, each of whole strata. Implies sandwich errors.
        crossed_clusters: Whether clusters may cut across strata, as reused controls do.
        overdispersion: With `counts`, whether to scale the covariance by Pearson's dispersion.
        random: The columns of `X`, by name or number, whose slopes vary normally between groups.
        groups: Labels of those groups, each of whole strata.
        correlated: False for independent random slopes.
        points: Of the quadrature along each random slope; 1 is Laplace's approximation. By default
            they are raised until the estimates move by under 0.05 standard errors.
        optimizer: `"newton"`, `"lbfgs"` or an optax transformation.
        start: Starting coefficients.
        tol: Stop when no coefficient's Newton step would move any row's linear predictor by more
            than this: 1e-8 by default, or 3e-5 in float32.
        max_iter: The most steps to take: 200 by default, or 5,000 for an optax transformation.
        method: `"recursion"` uses the recursion and autodiff alone, which is slower.
        batch_size: Strata per batch; automatic by default.
        dtype: `"float64"`, or `"float32"`, which is the default on a TPU.
        devices: JAX devices to spread the batches over: a list, a platform's name or `"all"`.
        distributed: Whether every process of `jax.distributed` brings strata to one joint fit.
            By default they do, if there are several.
        progress: Whether to show a progress bar. By default long fits at a terminal do.

    Example:
        >>> exposed = [1, 0, 1, 0, 1, 0, 0, 1]
        >>> result = fit(exposed, [1, 0] * 4, ["a", "a", "b", "b", "c", "c", "d", "d"])
        >>> result.odds_ratios()[0].round(2).tolist()
        [3.0, 0.31, 28.84]
    """
    if isinstance(X, str):
        raise TypeError("fit takes arrays. For a formula, call clogit(formula, data).")
    per_row = PerRow(offset, freq_weights, sampling_weights, cluster, trials, crossed_clusters)
    slopes = options.read_random(random, groups, correlated)
    read = partial(read_arrays, X, y, strata, per_row, random=slopes)
    return _fit(
        partial(read, counts=counts, most_columns=MOST_COLUMNS),
        (firth, cov_type, overdispersion, crossed_clusters, points),
        options.read_solver(optimizer, tol, max_iter),
        options.read_computation(method, batch_size, dtype, devices, distributed),
        start,
        progress,
    )


@suggesting
def clogit(
    formula: str,
    data: Data,
    *,
    subset: Column | str | None = None,
    context: Context | None = None,
    trials: Column | str | None = None,
    offset: Column | str | None = None,
    freq_weights: Column | str | None = None,
    sampling_weights: Column | str | None = None,
    counts: bool = False,
    firth: bool = False,
    cov_type: CovType | None = None,
    cluster: Labels | str | None = None,
    crossed_clusters: bool = False,
    overdispersion: bool = False,
    points: int | None = None,
    optimizer: Optimizer = "newton",
    start: options.Start | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    method: Method = "auto",
    batch_size: int | None = None,
    dtype: DTypeLike | None = None,
    devices: Devices | None = None,
    distributed: bool | None = None,
    progress: bool | None = None,
) -> Result:
    """Fit a conditional logistic regression from a formula. A formula is code: trust its author.

    The other options are those of `fit`. One that has a value per row may name a column.

    Args:
        formula: As in `"case ~ dose + C(smoking) + ns(age, df=3) + strata(matched_set)"`. For a
            table, the outcome is `cbind(cases, controls)`. `s(x)` is a penalized smooth, and
            `(0 + x + z | animal)` gives random slopes, which `||` makes independent.
        data: A pandas or polars data frame, a dict of columns, or the path of a Parquet file or
            folder.
        subset: The rows to fit, as in `"age > 40"` or one boolean per row. They are chosen after
            the terms have been computed on all rows.
        context: The formula's own functions and constants, by name. By default, the caller's.
    """
    from jclogit.formula.reading import read_formula

    if not isinstance(formula, str):
        raise TypeError(
            "The order is clogit(formula, data), with the formula as text. For arrays, use fit."
        )
    per_row = PerRow(offset, freq_weights, sampling_weights, cluster, trials, crossed_clusters)
    read = partial(
        read_formula, formula, data, per_row, context=context, subset=subset, penalties=True
    )
    return _fit(
        partial(read, counts=counts, most_columns=MOST_COLUMNS),
        (firth, cov_type, overdispersion, crossed_clusters, points),
        options.read_solver(optimizer, tol, max_iter),
        options.read_computation(method, batch_size, dtype, devices, distributed),
        start,
        progress,
    )


def _fit(
    read: Callable[..., Study],
    model: tuple[bool, CovType | None, bool, bool, int | None],
    solver: Solver,
    computation: Computation,
    start: options.Start | None,
    progress: bool | None,
) -> Result:
    distributed = computation.hardware.distributed
    with showing_passes(progress), processes.together(distributed):
        study = read(send=partial(sent, hardware=computation.hardware))
        estimator = options.read_estimator(study.strata, *model)
        if estimator.sandwich:
            study = replace(study, strata=cluster_copies(study.strata))
        options.check_penalties(study, estimator, solver, computation)
        if distributed and study.strata.row_cluster is not None:
            raise ValueError("crossed_clusters=True cannot be used in a distributed fit.")
        if distributed:
            settings = estimator, study.strata.counts, solver.stopping, computation[1:3]
            study = processes.join(study, settings)
        if study.strata.counts and computation.recursion:
            raise ValueError("Event counts need no recursion: remove method='recursion'.")
        if study.strata.trials is not None:
            options.check_table(study.strata, computation)
        first = options.read_start(start, study.X.names)
        study = grouped_on_disk(study.checked())
        result = Result(*estimate(study, estimator, solver, computation, first))
        # Later requests could otherwise need every process to make them at once.
        return result.without_data() if distributed else result


def read_study(
    X: Covariates | str,
    y: Column | Data,
    strata: Labels | None,
    context: Context | None,
    per_row: PerRow = PerRow(),  # noqa: B008
    most_columns: int | None = None,
    subset: Column | str | None = None,
    send: Send = Matrix.on_host,
) -> Study:
    """For the features that take either `(X, y, strata)` or `(formula, data)`."""
    if not is_formula(X, strata, context, subset):
        return read_arrays(X, y, strata, per_row, most_columns=most_columns, send=send).checked()
    from jclogit.formula.reading import read_formula

    return read_formula(
        str(X), y, per_row, context=context, subset=subset, most_columns=most_columns, send=send
    ).checked()


def is_formula(
    X: object, strata: Labels | None, context: Context | None, subset: Column | str | None
) -> bool:
    if isinstance(X, str) and strata is not None:
        raise ValueError("With a formula, name the strata in it, as in 'y ~ x + strata(set)'.")
    if not isinstance(X, str) and not (context is None and subset is None):
        raise ValueError("context and subset apply only to a formula.")
    return isinstance(X, str)
