"""Model-based and overdispersed covariances, in the solver's coordinates."""

import numpy as np

from jclogit.data.set_copies import find_original_sets
from jclogit.data.strata import Strata
from jclogit.estimation.fitted import FittedData
from jclogit.likelihood import tile_functions
from jclogit.solvers.inverse import positive_inverse

_SHARED_DAYS = (
    "overdispersion=True needs each day's total count. These sets are copies from "
    "case_crossover(keep=), which share their days, and"
)
_REMEDY = (
    "Use cov_type='robust' instead, which treats a set's copies as one cluster; or fit each value "
    "of the kept column with subset=."
)


def invert(information: np.ndarray, scaled: np.ndarray | None = None) -> np.ndarray:
    """The inverse, whatever the units of the columns; NaN unless it is positive definite.

    `scaled` is the inverse of its correlation matrix, if that is at hand.
    """
    with np.errstate(all="ignore"):
        scale = np.sqrt(np.diag(information))
        try:
            if scaled is None:
                scaled = positive_inverse(information / scale / scale[:, None])
            inverse = scaled / scale / scale[:, None]
        except np.linalg.LinAlgError:
            return np.full_like(information, np.nan)
    return (inverse + inverse.T) / 2 if (np.diag(inverse) > 0).all() else inverse * np.nan


def dispersion(data: FittedData, rank: float) -> tuple[float, float]:
    """Pearson's chi-squared over its degrees of freedom, and those, in the informative strata."""
    tiles = data.likelihood.tiles
    strata, weight = tiles.strata, tiles.strata.weight()
    mean = tiles.per_row(tile_functions.expected, data.beta, out=strata.y.astype(float))
    originals = find_original_sets(strata)
    if originals is not None and tiles.computation.hardware.distributed:
        raise ValueError(f"{_SHARED_DAYS} a distributed fit cannot add them up. {_REMEDY}")
    if originals is not None and len(set(originals[strata.used])) < strata.used.sum():
        chi2, cells = _pool_copies(strata, mean, originals, 1e3 * np.finfo(tiles.dtype).eps)
    else:
        squares = (strata.y - mean) ** 2 / np.where(mean > 0, mean, 1)
        chi2, cells = tiles.total((strata.spread(weight) @ squares, (strata.size - 1) @ weight))
    if (df := float(cells - rank)) <= 0:
        raise ValueError("overdispersion=True needs more rows than strata and columns together.")
    return float(chi2 / df), df


def _pool_copies(
    strata: Strata, mean: np.ndarray, originals: np.ndarray, tolerance: float
) -> tuple[float, float]:
    """Return Pearson's chi-squared and its free cells, with each day summed over its set's copies.

    A day is recognized in the copies by its fitted probability, whatever the order of the rows.
    Days whose probabilities agree within the relative `tolerance` form one cell.
    """
    rows, stratum = strata.informative_rows()
    _, first_copy, original = np.unique(
        originals[strata.used], return_index=True, return_inverse=True
    )
    probability = mean[rows] / strata.cases[strata.used][stratum]
    order = np.lexsort((probability, stratum))
    rows = rows[order]
    probability = probability[order]

    sizes = strata.size[strata.used]
    starts = np.cumsum(sizes) - sizes
    template = first_copy[original]
    same_day = np.arange(len(rows)) + (starts[template] - starts)[stratum]
    if strata.weighted or not (
        np.array_equal(sizes, sizes[template])
        and np.allclose(probability, probability[same_day], rtol=tolerance, atol=0)
    ):
        raise ValueError(
            f"{_SHARED_DAYS} no one dispersion holds where their terms, weights or rows differ. "
            + _REMEDY
        )
    starts_cell = np.diff(probability, prepend=0) > tolerance * probability
    starts_cell[starts] = True
    cell = np.unique(np.cumsum(starts_cell)[same_day], return_inverse=True)[1]
    observed = np.bincount(cell, strata.y[rows])
    expected = np.bincount(cell, mean[rows])
    chi2 = np.sum((observed - expected) ** 2 / np.where(expected > 0, expected, 1))
    return float(chi2), len(expected) - len(first_copy)
