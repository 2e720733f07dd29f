"""The functions that formulas can call."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache, reduce
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd

from jclogit.checks import whole_number
from jclogit.data.limits import MOST_COLUMNS
from jclogit.data.text import as_levels
from jclogit.formula import limits
from jclogit.formula.lags import crossbasis, lag, moving_average
from jclogit.formula.smooths import s
from jclogit.formula.splines import ns
from jclogit.formula.values import Basis, Factor, State, encode_factor, list_levels, locate_missing


def C(
    x: pd.Series,
    contrasts: object = None,
    *,
    levels: Sequence[Hashable] | None = None,
    spans_intercept: bool = True,
) -> Factor:
    if isinstance(x, Factor):
        x, levels = x.values, x.levels if levels is None else levels
    if levels is not None:
        limits.check_level_count(len(levels))
    return Factor(x, contrasts, as_levels(levels), spans_constant=spans_intercept)


def factor(x: pd.Series, levels: Sequence[Hashable] | None = None) -> Factor:
    return C(x, levels=levels)


def relevel(x: pd.Series | Factor, ref: Hashable) -> Factor:
    return replace(C(x), reference=as_levels(ref))


def hashed(x: pd.Series, levels: int, spans_intercept: bool = False) -> Factor:
    """Hash each value's normalized text into one of `levels` buckets, whatever its dtype."""
    from formulaic.transforms.hashed import md5_to_int

    limits.check_level_count(whole_number("levels", levels, 1))
    values = encode_factor(x, "x")
    buckets = [md5_to_int(str(level)) % levels for level in list_levels(values.categories)]
    codes = np.array([*buckets, -1])[values.codes]
    hashes = pd.Categorical.from_codes(codes, pd.RangeIndex(levels))
    return C(hashes, levels=range(levels), spans_intercept=spans_intercept)


def interaction(*parts: pd.Series) -> Factor:
    """Return a factor with a level for each combination of the values of `parts`."""
    factors = [encode_factor(part, "an argument") for part in parts]
    part_codes = np.column_stack([part.codes for part in factors])
    is_complete = (part_codes >= 0).all(axis=1)
    codes = np.full(len(part_codes), -1)
    combinations = pd.MultiIndex.from_arrays(part_codes[is_complete].T)
    codes[is_complete], combinations = combinations.factorize(sort=True)
    levels = [list_levels(part.categories) for part in factors]
    names = [str(tuple(x[code] for x, code in zip(levels, each))) for each in combinations]
    return Factor(pd.Categorical.from_codes(codes, names))


def log(x: pd.Series, base: float | None = None) -> pd.Series:
    return np.log(x) if base is None else np.log(x) / np.log(base)


def cut(x: pd.Series, breaks: int | Sequence[float], **options: object) -> pd.Series:
    limits.check_level_count(breaks if isinstance(breaks, int) else np.size(breaks))
    return pd.cut(x, breaks, **options)


def as_numeric(x: pd.Series) -> pd.Series:
    if isinstance(x, Factor) or x.dtype == "category":
        raise ValueError("R would give a factor's level numbers. Write x.map({level: number}).")
    if x.dtype.kind in "Mm":
        raise ValueError("dates have no one unit. Write (end - start).dt.days, for example.")
    return pd.to_numeric(x).astype(float)


def _summary(name: str) -> Callable[..., float]:
    def summary(x: pd.Series, *args: object, na_rm: bool = True) -> float:
        x = pd.Series(x)
        return getattr(x, name)(*args) if na_rm or x.notna().all() else np.nan

    return summary


def _is_ours(function: object) -> bool:
    return any(function is own for own in (ns, s)) or follows_time(function)


def follows_time(function: object) -> bool:
    return function is lag or function is crossbasis or function is moving_average


def learns(function: object) -> bool:
    return _is_ours(function) or getattr(function, "__is_stateful_transform__", False)


def call_learning(
    function: Callable[..., Any],
    args: list[Any],
    options: dict[str, Any],
    missing: np.ndarray | None,
    state: State,
) -> np.ndarray | Basis:
    """Call a stateful transform. formulaic's would learn NaN, so they never see a missing value."""
    if not args:  # The column was passed by keyword, as in bs(x=x).
        options = dict(options)
        first_name = "data" if "data" in options else "x"
        if first_name not in options:
            raise ValueError("the first argument must be a column")
        args = [options.pop(first_name)]
    arguments = dict(zip(_get_parameter_names(function), args)) | options
    if _is_ours(function):
        limits.check_basis_size(arguments, row_count=0)  # These build their columns in blocks.
        return function(*args, **options, _state=state)
    x = np.asarray(args[0], float)
    limits.check_basis_size(arguments, len(x))
    if x.ndim == 2 and is_standardizer(function):
        return _standardize_columns(function, x, args[1:], options, missing, state)
    rows = slice(None) if missing is None else ~missing
    if function is reserved()["poly"] and not state and not arguments.get("raw"):
        _check_poly_degree(x[rows], arguments.get("degree", 1))
    result = function(x[rows], *args[1:], **options, _state=state)
    about = getattr(result, "__formulaic_metadata__", None)
    result, fields = getattr(result, "__wrapped__", result), about and about.column_names
    if isinstance(result, dict):
        result, fields = np.column_stack(list(result.values())), list(result)
    values = np.full((len(x), *np.shape(result)[1:]), np.nan)
    values[rows] = result
    # Unconstrained cubic regression splines sum to 1, as a factor's indicators do.
    cubic = function in (known()["cr"], known()["cc"]) and options.get("constraints") is None
    spans = cubic or bool(about and about.spans_intercept)
    return Basis(values, fields, spans_constant=spans) if fields else values


@cache
def _get_parameter_names(function: Callable[..., Any]) -> list[str]:
    return list(signature(function).parameters)


def _check_poly_degree(x: np.ndarray, degree: int) -> None:
    if len(pd.unique(x[:10_000].ravel())) <= degree:
        distinct_count = len(pd.unique(x.ravel()))
        if distinct_count <= degree:
            raise ValueError(
                f"degree is {degree}, and must be less than the {distinct_count} distinct values"
            )


def is_standardizer(function: object) -> bool:
    """Whether `function` transforms each column of a matrix separately."""
    return any(function is reserved()[name] for name in ("scale", "center", "standardize"))


def _standardize_columns(
    function: Callable[..., Any],
    matrix: np.ndarray,
    args: list[Any],
    options: dict[str, Any],
    missing: np.ndarray | None,
    state: State,
) -> np.ndarray:
    """Standardize each column over its own known values, as R's `scale` does."""
    known = ~locate_missing(matrix, missing)
    result = np.full(matrix.shape, np.nan)
    for index, rows in enumerate(known.T):
        column_args = [x[index] if np.ndim(x) else x for x in args]
        column_options = {key: x[index] if np.ndim(x) else x for key, x in options.items()}
        column_state = state.setdefault(f"column {index}", {})
        result[rows, index] = function(
            matrix[rows, index], *column_args, **column_options, _state=column_state
        )
    return result


def contrast_columns(contrasts: Any, levels: list[Hashable]) -> tuple[np.ndarray, list[str]]:
    """The matrix `[levels, columns]` of formulaic's contrasts, and the columns' suffixes."""
    from formulaic.transforms.contrasts import Contrasts, CustomContrasts

    if len(levels) > MOST_COLUMNS + 1:
        raise ValueError(
            f"Contrasts of {len(levels):,} levels exceed the limit of {MOST_COLUMNS:,} columns."
        )
    contrasts = contrasts() if isinstance(contrasts, type) else contrasts
    contrasts = contrasts if isinstance(contrasts, Contrasts) else CustomContrasts(contrasts)
    matrix, form = contrasts.get_coding_matrix(levels), contrasts.get_factor_format(levels)
    return matrix.to_numpy(float), [form.format(name="", field=field) for field in matrix]


@cache
def reserved() -> dict[str, Any]:
    """The names that mean the same whatever the calling code has defined."""
    from formulaic.transforms import TRANSFORMS

    ours = {f.__name__: f for f in (C, factor, relevel, hashed, ns, log, lag)}
    numeric = {"sqrt": np.sqrt, "log1p": np.log1p, "exp10": lambda x: 10.0**x}
    return TRANSFORMS | ours | numeric | {"pd": pd}


@cache
def known() -> dict[str, Any]:
    """Those, and R's other common names, which the caller's own definitions override."""
    from scipy import special

    same = "sin cos tan asin acos atan atan2 sinh cosh tanh expm1 floor trunc sign pi"
    summaries = {"mean": "mean", "median": "median", "sd": "std", "quantile": "quantile"}
    return {
        **{name: getattr(np, name) for name in same.split()},
        **{name: _summary(method) for name, method in summaries.items()},
        **{f.__name__: f for f in (cut, interaction, as_numeric, s, crossbasis, moving_average)},
        **{"ceiling": np.ceil, "ifelse": np.where, "is_na": pd.isna},
        **{"plogis": special.expit, "qlogis": special.logit, "pnorm": special.ndtr},
        **{"TRUE": True, "FALSE": False, "Inf": np.inf, "NA": np.nan},
        "c": lambda *parts: np.hstack(parts),
        "pmin": lambda *parts: reduce(np.minimum, parts),
        "pmax": lambda *parts: reduce(np.maximum, parts),
        **reserved(),
    }


# For functions of R's that are not here.
ADVICE = {
    "ordered": "Write C(x, contr.poly).",
    "rcs": "Write ns(x, df=k - 1) for a spline with k knots, or give ns() the knots themselves.",
    "pspline": "For a penalized smooth, write s(x).",
    "te": "There are no smooths of two numbers. Write ns(x, df=3) * ns(z, df=3), or s(x, by=g).",
    **dict.fromkeys(
        ("rollmean", "runMean", "frollmean"), "Write moving_average(x, [0, 1, 2], time, by=id)."
    ),
    **dict.fromkeys(("diff", "shift", "lead"), "Write it with lag(x, k, time, by=id)."),
    "Surv": "This model has no follow-up time. For a stratified Cox model, fit the sets that "
    "jclogit.designs.risk_sets(data, exit=, event=, match=, controls=None) makes.",
}
