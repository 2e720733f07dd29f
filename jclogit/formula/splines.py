"""Natural cubic splines of a fixed size."""

from collections.abc import Callable, Sequence

import numpy as np

from jclogit.formula.values import Basis, State

Points = Sequence[float] | None
Spline = Callable[..., np.ndarray]  # of values, and perhaps the order of a derivative


def ns(
    x: np.ndarray,
    df: int | None = None,
    knots: Points = None,
    boundary_knots: Points = None,
    *,
    _state: State,
) -> Basis:
    """The natural cubic spline basis of R's `splines::ns`, linear beyond the boundary knots."""
    x = np.asarray(x, float)
    if "knots" not in _state:
        _state["knots"] = choose_knots(x[np.isfinite(x)], df, knots, boundary_knots)
    return Basis(x, range(1, len(_state["knots"])), natural(_state["knots"]))


def natural(knots: Sequence[float], intercept: bool = False) -> Spline:
    from scipy.interpolate import BSpline

    low, *inner, high = knots
    each = np.eye(len(inner) + 4)[:, not intercept :]
    splines = BSpline([low] * 4 + inner + [high] * 4, each, 3)
    # The combinations of B-splines that have no curvature at either boundary.
    straight = np.linalg.qr(splines([low, high], nu=2).T, mode="complete")[0][:, 2:]
    basis = BSpline(splines.t, splines.c @ straight, 3)

    def expand(x: np.ndarray, order: int = 0) -> np.ndarray:
        inside = np.clip(x, low, high)
        values, beyond = basis(inside, nu=order), np.flatnonzero(x != inside)
        values[beyond] += (x - inside)[beyond, None] * basis(inside[beyond], nu=1)
        return values

    return expand


def choose_knots(x: np.ndarray, df: int | None, knots: Points, boundary: Points) -> list[float]:
    low, high = (x.min(), x.max()) if boundary is None else sorted(boundary)
    if knots is None:
        knots = np.quantile(x[(low <= x) & (x <= high)], np.linspace(0, 1, (df or 1) + 1)[1:-1])
    elif df is not None and df != np.size(knots) + 1:
        raise ValueError("give df or knots, not both")
    result = [float(knot) for knot in (low, *np.sort(np.atleast_1d(knots)), high)]
    if not (result[0] < result[1] and result[-2] < result[-1]):
        raise ValueError(
            f"the knots {result} must lie inside their boundary: lower df, or set knots"
        )
    return result
