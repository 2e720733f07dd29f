"""Plots. Each draws on the axes it is given, or on new ones, and returns them."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jclogit.aliases import Axes, Column, DataFrame, Interval, Name
from jclogit.errors import listing
from jclogit.inference.calibration import GoodnessOfFit
from jclogit.report import paper
from jclogit.report.estimated import Estimated
from jclogit.report.path import PenalizedPath

if TYPE_CHECKING:
    from jclogit.result import Result
    from jclogit.screening import Screen

_GUIDE: dict[str, Any] = {"color": "0.55", "linewidth": 0.8, "zorder": 0}


def forest(
    result: Estimated | DataFrame,
    ax: Axes | None = None,
    *,
    alpha: float | None = None,
    method: Interval | None = None,
    terms: Name | list[Name] = None,
) -> Axes:
    """Odds ratios, or rate ratios, with their intervals and figures.

    It draws a result's coefficients, with 95% intervals by default; or what `jclogit.table` gave,
    or any of its rows and columns in any order.
    """
    if isinstance(result, Estimated):
        alpha = 0.05 if alpha is None else alpha
        table = result.tidy(alpha, method=method, terms=result._shown() if terms is None else terms)
        names, ratios = list(table.index), table.filter(like="_ratio").to_numpy()
        notes = dict.fromkeys(result.aliased, "aliased") | dict.fromkeys(
            result.separated, "no finite estimate"
        )
        texts = {"": [notes.get(x) or paper.spell(ratio, 2) for x, ratio in zip(names, ratios)]}
        series, title = {"": ratios}, f"{_ratio(table)}, with {100 * (1 - alpha):g}% interval"
    else:
        if not (alpha is None and method is None and terms is None):
            raise ValueError("A table is drawn as it is: give alpha and terms to jclogit.table.")
        frame = result if result.ndim == 2 else result.to_frame()
        if frame.columns.has_duplicates:
            raise ValueError("The table has several columns of one name. Rename them.")
        texts = {name: list(cells) for name, cells in frame.items()}
        series = _read_ratios(texts)
        names = [_join_labels(key) for key in frame.index]
        title = frame.columns.name or "Ratio"
    widths = [max(len(str(x)) for x in (name, *own)) + 2 for name, own in texts.items()]
    ax = _axes(ax, (5 + 0.085 * sum(widths), 1.2 + (0.2 + 0.12 * len(series)) * len(names)))
    for k, ratios in enumerate(series.values()):
        place = np.arange(len(names)) + 0.6 * (k + 0.5) / len(series) - 0.3
        drawn = (ratios > 0) & (ratios < np.inf)
        whole, marked = drawn.all(1), drawn[:, 0]
        ax.hlines(place[whole], *ratios[whole, 1:].T, color=f"C{k}")
        ax.plot(ratios[marked, 0], place[marked], "s", color=f"C{k}")
    for (name, own), start in zip(texts.items(), np.cumsum([2, *widths])):
        colour = f"C{list(series).index(name)}" if name in series and len(series) > 1 else None
        for y, text in enumerate([name, *own], -1):
            ax.annotate(
                *(_text(text), (1, y), (6 * start, 0), ax.get_yaxis_transform(), "offset points"),
                annotation_clip=False,
                va="center",
                color=colour if y < 0 else None,
                weight="bold" if y < 0 else None,
            )
    ax.axvline(1, **_GUIDE)
    ax.set_yticks(range(len(names)), list(map(_text, names)))
    ax.set(ylim=(len(names) - 0.5, -0.5), xlabel=_text(title))
    _ratio_scale(ax, "x")
    return ax


def dose_response(
    result: Estimated,
    variable: str,
    ax: Axes | None = None,
    *,
    values: Column | None = None,
    reference: float | None = None,
    at: Mapping[str, Column] | None = None,
    lag: int | None = None,
    alpha: float = 0.05,
) -> Axes:
    """A numeric variable's odds ratio against `reference`, with its pointwise band.

    By default `values` span the fitted data and `reference` is near their median. `at` fixes one
    value for each variable that it interacts with. The ratio is cumulative, unless `lag` names one.
    """
    low, middle, high = result.span(variable)
    points = 31 if result._profile_for(None) else 201  # each of which then needs two profiles
    values = np.linspace(low, high, points) if values is None else np.asarray(values)
    reference = middle if reference is None else reference
    curve = result.effect(variable, values, reference=reference, at=at, lag=lag, alpha=alpha)
    return _curve(ax, values, curve, variable, f"against {variable} = {reference:.4g}")


def lag_response(
    result: Estimated,
    variable: str,
    value: Name,
    ax: Axes | None = None,
    *,
    reference: Name = None,
    at: Mapping[str, Column] | None = None,
    alpha: float = 0.05,
) -> Axes:
    """The ratio of one value against `reference` at each lag alone, with its pointwise band."""
    from jclogit.inference.effects import Scenarios

    lags = list(Scenarios.of(result._estimates.coding, variable).lags)
    curve = result.effect(variable, [value], reference=reference, at=at, lag=lags, alpha=alpha)
    reference = curve["reference"].iloc[0] if "reference" in curve else reference
    against = "" if reference is None else f" against {reference}"
    return _curve(ax, np.array(lags), curve, "Lag", f"of {variable} = {value}{against}")


def random_slopes(
    result: "Result", slope: Name = None, ax: Axes | None = None, *, alpha: float = 0.05
) -> Axes:
    """Each group's own value of a random slope, by default the first, with its interval."""
    table = result.group_slopes(alpha)
    names = list(table.index.unique("slope"))
    if (slope := names[0] if slope is None else slope) not in names:
        raise ValueError(f"slope must be one of {listing(map(repr, names))}.")
    table = table.loc[slope].sort_values("estimate")
    place, few = np.arange(len(table)), len(table) <= 60
    ax = _axes(ax, (6.4, 1.2 + 0.18 * min(len(table), 60)))
    ax.hlines(place, table.lower, table.upper, linewidth=1 if few else 0.3, rasterized=not few)
    ax.plot(table.estimate, place, "o", markersize=4 if few else 1, rasterized=not few)
    ax.axvline(dict(zip(result.names, np.asarray(result.params))).get(slope, 0), **_GUIDE)
    ax.set_yticks(*(place, [*map(_text, table.index)]) if few else [[]])
    ax.set(xlabel=f"Slope of {_text(slope)}, with {100 * (1 - alpha):g}% interval", ylabel="Group")
    return ax


def influence(result: "Result", ax: Axes | None = None, *, label: int = 3) -> Axes:
    """Each stratum's Cook's distance against its leverage, naming the `label` most influential."""
    leverage, distance, _ = map(np.asarray, result.influence())
    ax, strata = _axes(ax), result.strata
    ax.plot(leverage, distance, "o", alpha=0.6, markersize=4, rasterized=len(distance) > 5_000)
    for s in np.argsort(-distance)[:label]:
        ax.annotate(
            _text(strata[s]), (leverage[s], distance[s]), xytext=(4, 3), textcoords="offset points"
        )
    ax.margins(0.08)
    ax.set(xlabel="Leverage of the stratum", ylabel="Cook's distance")
    return ax


def calibration(source: "Result | GoodnessOfFit", ax: Axes | None = None) -> Axes:
    """Observed against expected cases per row in each group of a goodness-of-fit test."""
    test = source if isinstance(source, GoodnessOfFit) else source.goodness_of_fit()
    ax, table = _axes(ax, (4.8, 4.8)), test.table
    ax.plot(table.expected / table.rows, table.observed / table.rows, "o")
    ax.axline((0, 0), slope=1, **_GUIDE)
    top = max(ax.get_xlim()[1], ax.get_ylim()[1])
    ax.set(
        xlim=(0, top),
        ylim=(0, top),
        aspect="equal",
        title=f"Goodness of fit: p = {test.pvalue:.3g}",
    )
    ax.set(xlabel="Expected per row, given the totals", ylabel="Observed per row")
    return ax


def path(source: PenalizedPath, ax: Axes | None = None, *, label: int = 6) -> Axes:
    """Each coefficient along a penalized path, naming the `label` that enter first."""
    ax = _axes(ax)
    params = np.nan_to_num(np.asarray(source.params))
    entered = np.flatnonzero(params.any(0))
    order = entered[np.lexsort((-abs(params[-1, entered]), (params[:, entered] != 0).argmax(0)))]
    ax.plot(source.alphas, params[:, order[label:]], color="0.75", linewidth=0.6)
    for j in order[:label]:
        ax.plot(source.alphas, params[:, j], label=_text(source.names[j]))
    if len(order[:label]):
        ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    ax.axhline(0, **_GUIDE)
    return _penalty_axis(ax, source, "Coefficient")


def cross_validation(source: PenalizedPath, ax: Axes | None = None) -> Axes:
    """The held-out loss along a cross-validated path, with one standard error on each side."""
    ax, loss, error = _axes(ax), source.cv_loss, source.cv_error
    ax.plot(source.alphas, loss)
    ax.fill_between(source.alphas, loss - error, loss + error, alpha=0.2, linewidth=0)
    return _penalty_axis(ax, source, "Held-out negative log-likelihood per stratum")


def qq(source: "Screen", ax: Axes | None = None) -> Axes:
    """A screen's p-values against those expected if no exposure had an effect."""
    from scipy.stats import beta

    pvalues = np.asarray(source.pvalues)
    pvalues = np.sort(pvalues[~np.isnan(pvalues)])
    ax, count = _axes(ax, (4.8, 4.8)), len(pvalues)
    rank = np.arange(1, count + 1)
    expected = -np.log10(rank / (count + 1))
    band = (-np.log10(beta.ppf(q, rank, count + 1 - rank)) for q in (0.025, 0.975))
    ax.fill_between(expected, *band, color="0.88", linewidth=0)
    ax.plot(expected, expected, color="0.55", linewidth=0.8)
    ax.plot(expected, -np.log10(np.maximum(pvalues, 1e-300)), "o", markersize=3, rasterized=True)
    ax.set(xlabel="Expected $-\\log_{10} p$", ylabel="Observed $-\\log_{10} p$")
    return ax


def _read_ratios(texts: Mapping[str, list[str]]) -> dict[str, np.ndarray]:
    """Return the unrounded ratios and limits, `[rows, 3]`, of each column that has any."""
    cells = [cell for column in texts.values() for cell in column]
    plain = [str(cell) for cell in cells if not isinstance(cell, paper.RatioCell)]
    if len(plain) == len(cells) or any(re.fullmatch(r"\S+ \(\S+ to \S+\)", x) for x in plain):
        raise ValueError(
            "forest needs the unrounded ratios in the cells that jclogit.table returns, which are "
            "lost when a cell is edited, converted or saved as text. Pass that table itself, or "
            "some of its rows and columns with at least one ratio."
        )
    missing = np.full(3, np.nan)
    return {
        name: np.array([getattr(cell, "ratio", missing) for cell in column])
        for name, column in texts.items()
        if any(isinstance(cell, paper.RatioCell) for cell in column)
    }


def _join_labels(key: Name) -> str:
    labels = map(str, key if isinstance(key, tuple) else [key])
    return ": ".join(filter(None, labels))


def _curve(ax: Axes | None, x: np.ndarray, curve: DataFrame, xlabel: str, compared: str) -> Axes:
    if len(curve) != len(x):
        raise ValueError("at must give one value per variable. Call again for each further curve.")
    ax = _axes(ax)
    ratio, *band = curve.filter(like="_ratio").to_numpy().T
    (line,) = ax.plot(x, ratio)
    ax.fill_between(x, *band, color=line.get_color(), alpha=0.2, linewidth=0)
    ax.axhline(1, **_GUIDE)
    ax.set(xlabel=_text(xlabel), ylabel=_text(f"{_ratio(curve)} {compared}"))
    _ratio_scale(ax, "y")
    return ax


def _axes(ax: Axes | None, size: tuple[float, float] = (6.4, 4.2)) -> Axes:
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError(
            "Plots need matplotlib: install jclogit with its 'plot' extra."
        ) from error
    return plt.subplots(figsize=size, layout="constrained")[1]


def _ratio(table: DataFrame) -> str:
    return "Rate ratio" if "rate_ratio" in table else "Odds ratio"


def _text(name: object) -> str:
    """A user's label, kept from being read as mathematics."""
    return str(name).replace("$", r"\$")


def _ratio_scale(ax: Axes, which: str) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    ax.set(**{f"{which}scale": "log"})
    axis = getattr(ax, f"{which}axis")
    decades = np.ptp(np.log10(axis.get_view_interval()))
    axis.set_major_locator(LogLocator(subs=(1,) if decades > 3 else (1, 2, 5)))
    axis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axis.set_minor_formatter(NullFormatter())


def _penalty_axis(ax: Axes, source: PenalizedPath, ylabel: str) -> Axes:
    if source.cross_validated:
        ax.axvline(source.best_alpha, **_GUIDE)
        ax.axvline(source.one_se_alpha, linestyle="--", **_GUIDE)
    ax.set(xscale="log", xlabel="Penalty, alpha", ylabel=ylabel)
    ax.xaxis.set_inverted(True)
    return ax
