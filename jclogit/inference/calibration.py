"""Goodness of fit: observed against expected cases by group, calibrated by simulation.

The statistic is the score test for adding an indicator of each group to the model, so it allows for
the coefficients having been estimated. Its null distribution comes from drawing each stratum's
cases anew from the fit.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jclogit.aliases import Column, DataFrame, Index, Series
from jclogit.data import columns
from jclogit.data.study import REPEAT
from jclogit.estimation.estimates import Estimates
from jclogit.estimation.fitted import FittedData
from jclogit.estimation.search import examine, prepare
from jclogit.inference.prediction import fitted_expectation, linear_predictor
from jclogit.likelihood import products, tile_functions
from jclogit.tiles.tile import Tile

_MOST_GROUPS = 200
_DRAWS_PER_PASS = 100


class GoodnessOfFit(NamedTuple):
    statistic: float
    df: int  # the independent departures that the groups can show
    pvalue: float
    simulations: int
    table: DataFrame  # rows, observed and expected cases, by group


def goodness_of_fit(
    estimates: Estimates,
    data: FittedData,
    by: Column | str | None,
    groups: int,
    simulations: int,
    seed: int | None,
) -> GoodnessOfFit:
    import pandas as pd

    estimates.refuse_penalties("The goodness-of-fit test", "Compare models by aic.")
    estimates.require_likelihood(
        "The goodness-of-fit test", "It simulates independent strata from the model."
    )
    data.require_finite("The goodness-of-fit test")
    strata = data.strata
    if strata.freq_weights is not None:
        raise ValueError(
            "The goodness-of-fit test takes no freq_weights: repeat the strata instead."
        )
    if strata.trials is not None:
        raise ValueError(f"The goodness-of-fit test takes no trials or cbind(). {REPEAT}")
    used = strata.spread(strata.used)
    code, names = _grouping(estimates, data, by, groups, used)
    counts = {
        "rows": None,
        "observed": strata.y[used],
        "expected": fitted_expectation(estimates, data)[used],
    }
    table = pd.DataFrame({k: np.bincount(code, w, len(names)) for k, w in counts.items()}, names)

    indicators = np.zeros((len(names), len(used)), bool)
    indicators[code, np.flatnonzero(used)] = True
    X = data.with_columns(indicators)
    likelihood = examine(prepare(X, strata, data.full.tiles.computation)[0], X)
    added = likelihood.free >= len(estimates.names)
    if not added.any():
        raise ValueError("The model already fits these groups exactly. Choose others with by=.")
    theta = likelihood.from_user(np.append(estimates.finite, np.zeros(len(names))))
    point = likelihood.evaluate(theta)
    # The last rows of the inverse Cholesky factor give what the model's own columns leave over.
    efficient = np.linalg.inv(np.linalg.cholesky(point.information))[added]
    statistic = float(np.sum((efficient @ point.gradient) ** 2))

    generator, drawn = np.random.default_rng(seed), []
    tiles, beta = likelihood.tiles, likelihood.padded(theta)
    numbers = tiles.by_stratum(np.arange(len(strata), dtype=np.uint32))
    for _ in range(0, simulations, _DRAWS_PER_PASS):
        base = np.uint32(generator.integers(2**32))
        scores = tiles.sum(simulated_scores, beta, base, beside=[numbers])
        drawn.append(np.sum((scores[:, likelihood.free] @ efficient.T) ** 2, axis=1))
    extreme = np.sum(np.concatenate(drawn)[:simulations] >= statistic * (1 - 1e-6))
    return GoodnessOfFit(
        statistic, int(added.sum()), float((extreme + 1) / (simulations + 1)), simulations, table
    )


def simulated_scores(tile: Tile, beta: Array, seed: Array, numbers: Array) -> Array:
    """The gradient for outcomes drawn from the model, `[draws, p]`."""
    unfolded, mean = tile.unfolded(), tile_functions.expected(tile, beta)

    def score(key: Array) -> Array:
        residual = jnp.where(unfolded.mask, tile_functions.drawn(tile, beta, key) - mean, 0)
        return products.transposed(unfolded, residual)

    key = jax.random.wrap_key_data(jnp.stack([seed, numbers[0]]), impl="threefry2x32")
    return lax.map(score, jax.random.split(key, _DRAWS_PER_PASS))


def _grouping(
    estimates: Estimates, data: FittedData, by: Column | str | None, groups: int, used: np.ndarray
) -> tuple[np.ndarray, Index]:
    """Each used row's group, and the groups' names."""
    import pandas as pd

    if by is None:
        values = pd.Series(linear_predictor(estimates, data).finite[used], name="linear predictor")
        values = _remove_rounding_noise(values)
    elif isinstance(by, str):
        found = estimates.coding.find(by) or []
        if by != "pattern" and len(found) != 1:
            raise ValueError("by must be 'pattern', a coefficient's name, or one value per row.")
        covariates = data.with_columns(np.empty((0, len(used))))
        covariates = covariates if by == "pattern" else covariates.select(np.array(found))
        X = pd.DataFrame(covariates.take(np.flatnonzero(used)).T).apply(_remove_rounding_noise)
        if by == "pattern":
            return _levels(pd.Series(pd.MultiIndex.from_frame(X).to_flat_index(), name=by))
        values = X[0].rename(by)
    else:
        if np.asarray(by).shape != used.shape:
            raise ValueError(f"by must have one value for each of the {len(used):,} rows.")
        if data.strata.index is not None:
            columns.shared_index({"the data": pd.Series(used, data.strata.index), "by": by})
        values = pd.Series(by if isinstance(by, pd.Series) else np.asarray(by))[used]
        if values.isna().any():
            raise ValueError("by has missing values on rows that the fit used.")
    if values.dtype.kind in "iuf" and values.nunique() > groups:
        edges = np.quantile(values, np.linspace(0, 1, groups + 1)[1:], method="lower")
        values = pd.cut(values, np.append(-np.inf, np.unique(edges)))
    return _levels(values)


def _remove_rounding_noise(values: Series) -> Series:
    """Round to 11 digits of the mean magnitude, so that equal values share a group in any units."""
    magnitude = values.abs().mean()
    return values.round(10 - int(np.floor(np.log10(magnitude)))) if magnitude else values


def _levels(values: Series) -> tuple[np.ndarray, Index]:
    code, names = values.factorize(sort=True)
    if len(names) > _MOST_GROUPS:
        raise ValueError(f"There are {len(names):,} groups, and the limit is {_MOST_GROUPS}.")
    return code, names.rename(values.name)
