"""What a model records about the data columns that its formula reads, for use by effects."""

import numpy as np
import pandas as pd

from jclogit.data.comparability import Comparability, find_components, varies_within_strata
from jclogit.data.strata import Strata
from jclogit.data.table import Table
from jclogit.formula.design import Design, Example

_MAX_QUANTILE_ROWS = 4_096
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def summarize_column(
    column: pd.Series, left_out: np.ndarray | None, freq_weights: np.ndarray | None
) -> Example:
    """Return the levels, or the range and quantiles, of `column` on the rows not `left_out`."""
    if left_out is not None or column.dtype.kind not in "biuf":
        column = (column if left_out is None else column[~left_out]).dropna()
    if column.dtype == "category":
        levels = tuple(column.cat.remove_unused_categories().cat.categories)
        first, last = (levels[0], levels[-1]) if levels else (None, None)
        order = column.dtype if column.cat.ordered else None
        return Example(first, first, last, levels or None, order=order, is_binary=levels == (0, 1))
    values = column.to_numpy()
    indices = _sample_indices(len(values))
    indices = indices[~pd.isna(values[indices])]
    if not len(indices):
        return Example(None, None, None)
    indices = indices[np.argsort(values[indices])]
    weights = np.ones(len(indices)) if freq_weights is None else freq_weights[column.index[indices]]
    cumulative = np.cumsum(weights)
    ranks = np.searchsorted(
        100 * cumulative, cumulative[-1] * np.array([50, 5, 25, 75, 95]), "right"
    )
    median, *quantiles = values[indices.take(ranks, mode="clip")]
    least = np.fmin.reduce(values)
    greatest = np.fmax.reduce(values)
    is_binary = (least, greatest) == (0, 1) and not ((values > 0) & (values < 1)).any()
    return Example(least, median, greatest, spread=tuple(quantiles), is_binary=is_binary)


def _sample_indices(row_count: int) -> np.ndarray:
    """A low-discrepancy sample. A fixed stride could select the same row of every stratum."""
    if row_count <= _MAX_QUANTILE_ROWS:
        return np.arange(row_count)
    return (np.arange(_MAX_QUANTILE_ROWS) * _GOLDEN_RATIO % 1 * row_count).astype(int)


def find_comparability(design: Design, table: Table, strata: Strata) -> Comparability:
    """Examine the columns that have no main effect, which the rank analysis therefore misses."""
    main_effects = {
        term.variables[0].expression.factor_of for term in design.terms if len(term.variables) == 1
    }
    parts = [*design.formula.variables, *design.formula.offsets]
    lagged = {name for part in parts if part.timing for name in part.values}
    components = {}
    for name in design.examples.keys() - main_effects - lagged:
        levels = design.levels(name)
        if levels is not None and len(levels) > 2:
            codes = pd.Index(levels).get_indexer(table[name])
            linked = find_components(codes, levels, strata)
            if not linked or len(linked[0]) < len(levels):
                components[name] = linked
        else:
            values = table[name].cat.codes if table[name].dtype == "category" else table[name]
            if values.dtype.kind in "biuf" and not varies_within_strata(_as_array(values), strata):
                components[name] = ()
    return Comparability(components)


def _as_array(values: pd.Series) -> np.ndarray:
    if isinstance(values.dtype, np.dtype):
        return values.to_numpy()
    return values.to_numpy(float, na_value=np.nan)
