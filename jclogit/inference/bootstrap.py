"""A bootstrap over strata or clusters. A replicate is a set of weights on the same tiles."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jclogit.aliases import AnyArray
from jclogit.data.matrix import Matrix
from jclogit.data.set_copies import cluster_copies
from jclogit.data.strata import Strata
from jclogit.data.study import Tally
from jclogit.errors import SeparationWarning, listing, warn
from jclogit.estimation.driver import Estimator
from jclogit.estimation.estimates import Estimates
from jclogit.estimation.fitted import FittedData
from jclogit.estimation.refitting import refit
from jclogit.likelihood import tile_functions
from jclogit.likelihood.conditional import Likelihood
from jclogit.settings import own_settings
from jclogit.solvers.halving import maximize_each
from jclogit.solvers.step import Precision
from jclogit.streams import counting, map_in_streams
from jclogit.tiles.tile import Tile
from jclogit.tiles.tiles import Tiles

_BATCH_VALUES = 2**21  # of X, times the replicates that run together


def resample(
    estimates: Estimates,
    data: FittedData,
    tally: Tally,
    count: int,
    seed: int | None,
    progress: bool | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each replicate's coefficients, and whether any of them is not finite.

    A coefficient is infinite where it diverges, and NaN where the replicate does not determine it.
    """
    estimates.refuse_penalties("The bootstrap", "Use conf_int().")
    if data.firth:
        raise ValueError("The bootstrap refits without Firth's correction. Use conf_int().")
    data.require_finite("The bootstrap")
    if data.strata.row_cluster is not None:
        raise ValueError("The bootstrap resamples whole strata, so it takes no crossed_clusters.")
    room, together = data.likelihood.tiles.batch_room(_BATCH_VALUES)
    room = max(min(room, 2**24 // len(data.strata), max(count // 4, 8)), 1)
    batch = 1 << room.bit_length() - 1
    likelihood = replace(data.likelihood, tiles=data.likelihood.tiles.trimmed())
    draw = _drawing(likelihood.tiles, np.random.default_rng(seed))
    free = likelihood.free

    @cache
    def get_covariates() -> Matrix:
        return data.with_columns(np.empty((0, len(data.strata.y)))).select(free)

    replicates: list[np.ndarray] = []
    with counting(progress, "Bootstrap", count) as advance:
        for done in range(0, count, together * batch):
            factors = [draw(batch) for _ in range(done, count, batch)[:together]]
            theta = map_in_streams(partial(_refit, likelihood, data.solution.theta), factors)
            values = likelihood.to_user(np.concatenate(theta)[: count - done].T).T
            for index in np.flatnonzero(np.isnan(values).any(1)):
                factor = np.asarray(factors[index // batch][index % batch])
                values[index, free] = _find_limit(
                    estimates, get_covariates(), data.strata, tally, factor
                )
            replicates.append(values)
            advance(len(values))
    params = np.concatenate(replicates)
    is_reported = ~(estimates.aliased | estimates.unmeasured)
    params[:, ~is_reported] = np.nan
    is_failed = ~np.isfinite(params) & is_reported
    if is_failed.any():
        warn(
            f"{is_failed.any(1).sum():,} of {count:,} replicates have no finite estimate of "
            f"{listing(estimates.named(is_failed.any(0)))}. Each of those has an infinite standard "
            "error, and may have an infinite limit. For finite ones, use "
            + ("conf_int()." if estimates.errors.invalid else "conf_int(method='profile')."),
            SeparationWarning,
        )
    return params, is_failed.any(1)


def _find_limit(
    estimates: Estimates, X: Matrix, strata: Strata, tally: Tally, factor: np.ndarray
) -> np.ndarray:
    """Return the coefficients of a replicate that has separation or aliasing."""
    weights = factor if strata.freq_weights is None else factor * strata.freq_weights
    resampled = replace(strata, freq_weights=1.0 * weights, used=strata.used & (factor > 0))
    limit, record, _ = refit(estimates, X, resampled, tally, Estimator())
    return np.where(limit.aliases.any(1) | (not record.converged), np.nan, limit.params)


def _drawing(tiles: Tiles, generator: np.random.Generator) -> Callable[[int], AnyArray]:
    """Draws factors for the weights of the strata, `[replicates, strata]`, on their device."""
    strata = cluster_copies(tiles.strata)
    hardware = tiles.computation.hardware
    (unit, units), copies = strata.units(), strata.copies()
    with own_settings(hardware.devices[0]):
        unit = jax.device_put(np.maximum(unit, 0))

    def draw(count: int) -> AnyArray:
        if copies is not None:  # there could be billions to draw one by one
            factors = generator.multinomial(int(copies.sum()), copies / copies.sum(), count)
            return (factors / copies)[:, np.asarray(unit)]
        with own_settings(hardware.devices[0]):
            factors = _times_drawn(
                generator.integers(2**32, size=(count, 2), dtype=np.uint32), unit, units
            )
        return np.asarray(factors) if hardware.shares_memory else factors

    return draw


@jax.jit
def _times_drawn(seeds: Array, unit: Array, units: Array) -> Array:
    def one(seed: Array) -> Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        drawn = jax.random.bits(key, unit.shape, jnp.uint64) % units.astype(jnp.uint64)
        counts = jnp.zeros(len(unit), jnp.int32).at[drawn].add(jnp.arange(len(unit)) < units)
        return counts[unit]

    return jax.vmap(one)(seeds)


def replicate_derivatives(tile: Tile, beta: Array, factor: Array) -> tuple[Array, Array, Array]:
    def one(beta: Array, factor: Array) -> tuple[Array, Array, Array]:
        return tile_functions.derivatives(
            replace(tile, weight=tile.weight * factor.astype(beta.dtype)), beta, True
        )

    return jax.vmap(one)(beta, factor)


def _refit(likelihood: Likelihood, start: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Newton's method with step halving on all replicates; NaN where there is no maximum."""

    beside = [likelihood.tiles.by_stratum(factors)]

    def derivatives(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        free, beta = likelihood.free, likelihood.padded(theta)
        sums = likelihood.tiles.sum(replicate_derivatives, beta, beside=beside)
        return sums[0], sums[1][:, free], sums[2][:, free][:, :, free]

    start = np.tile(start, (len(factors), 1))
    precision = Precision.of(likelihood.dtype)
    # The last step is taken too, which squares this tolerance.
    return maximize_each(derivatives, start, likelihood.reach, likelihood.unit, precision, 1e-3)
