"""The formula function `s`: a penalized smooth, or one for each level of a factor.

Its knots follow the rows that inform the fit, which are known only after every variable has been
read. So the first evaluation gives just its values, and `learn_smooth` then completes its state.
"""

import numpy as np
import pandas as pd

from jclogit.checks import whole_number
from jclogit.data import text
from jclogit.data.comparability import varies_within_strata
from jclogit.data.strata import Strata
from jclogit.errors import listing
from jclogit.formula.smooth_basis import build_smooth_basis
from jclogit.formula.values import Basis, Factor, State, encode_factor, present

_MAX_DF = 200


def s(x: np.ndarray, df: int = 10, by: object = None, *, _state: State) -> Basis:
    """A penalized smooth of at most `df` degrees of freedom, or one for each level of `by`."""
    if getattr(x, "dtype", np.dtype("O")).kind not in "biuf" or np.ndim(x) != 1:
        raise ValueError("s() takes one column of numbers")
    _state["smooth_df"] = whole_number("df", df, 2)
    if df > _MAX_DF:
        raise ValueError(f"df may be at most {_MAX_DF}, and a second variable goes in by=")
    x = np.asarray(pd.Series(x).to_numpy(float, na_value=np.nan))
    codes = np.zeros(len(x))
    labels: tuple[str, ...] = ("",)
    if by is not None:
        codes, levels = _encode_levels(by, _state)
        labels = tuple(f"[{level}]" for level in levels)
    return _build_columns(np.column_stack([x, codes]), labels, _state)


def learn_smooth(values: Basis, states: State, strata: Strata) -> Basis:
    """Place the knots of the smooth whose first evaluation gave `values` and left `states`.

    Each level gets knots from its own rows in informative strata. If the variable is constant
    within strata, only differences between levels are identified, so they share their knots.
    """
    state = next(state for state in states.values() if "smooth_df" in state)
    x, codes = values.x.T
    weights = strata.spread(strata.weight()) * (1 if strata.trials is None else strata.trials)
    is_used = (weights > 0) & np.isfinite(x)
    df = state["smooth_df"]
    if len(values.smooths) > 1 and varies_within_strata(x, strata):
        level_rows = (np.flatnonzero(is_used & (codes == k)) for k in range(len(values.smooths)))
        bases = [build_smooth_basis(x[rows], weights[rows], df) for rows in level_rows]
    else:
        bases = [build_smooth_basis(x[is_used], weights[is_used], df)] * len(values.smooths)
    if is_used.any() and not any(basis.spline_count for basis in bases):
        raise ValueError("a smooth needs three distinct values, so use the column as it is")
    state["bases"] = bases
    return _build_columns(values.x, values.smooths, state)


def has_varying_levels(values: Basis, strata: Strata) -> bool:
    """Return whether the `by` factor of the smooth with these `values` varies within strata."""
    return varies_within_strata(values.x[:, 1], strata)


def _build_columns(pairs: np.ndarray, labels: tuple[str, ...], state: State) -> Basis:
    """`pairs` has each row's value and level code. Levels with fewer knots get zero columns."""
    if "bases" not in state:
        return Basis(pairs, ("value", "level"), smooths=labels)
    bases = state["bases"]
    spline_count = max(basis.spline_count for basis in bases)
    fields = ["line", *(f"bend {k + 1}" for k in range(spline_count))]

    def expand(pairs: np.ndarray) -> np.ndarray:
        x, codes = pairs.T
        if len(bases) == 1:
            return bases[0].evaluate(x + codes)  # the code is 0, or NaN if missing
        columns = np.zeros((len(pairs), len(bases), len(fields)))
        for code, basis in enumerate(bases):
            rows = np.flatnonzero(codes == code)
            columns[rows, code, : 1 + basis.spline_count] = basis.evaluate(x[rows])
        columns[np.isnan(x + codes)] = np.nan
        return columns.reshape(len(pairs), -1)

    names = [f"{label[1:]}[{field}" if label else field for label in labels for field in fields]
    return Basis(pairs, names, expand, smooths=labels)


def _encode_levels(by: object, state: State) -> tuple[np.ndarray, list]:
    is_factor = isinstance(by, Factor) or getattr(by, "dtype", np.dtype(int)).kind in "bOU"
    if "levels" not in state and not is_factor:
        raise ValueError("by must be a factor, as in by=C(g)")
    values = encode_factor(by, "by")
    found = present(values, None)
    if "levels" not in state:
        text.refuse_twins(found, "by")
        levels = list(getattr(by, "levels", None) or found)
        reference = getattr(by, "reference", None)
        state["levels"] = sorted(levels, key=lambda level: level != reference)
    number = {level: k for k, level in enumerate(state["levels"])}
    if unseen := [level for level in found if level not in number]:
        raise ValueError(f"by has the unseen level {listing(unseen)}, not {listing(number)}")
    codes = np.array([*(number.get(level, np.nan) for level in values.categories), np.nan])
    return codes[values.codes], state["levels"]
