"""Probabilities and log-likelihoods at a linear predictor, in the limit under separation."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jclogit.data.matrix import Matrix
from jclogit.data.strata import Strata
from jclogit.likelihood import tile_functions
from jclogit.tiles.hardware import Computation
from jclogit.tiles.tiles import Tiles


class LinearPredictor(NamedTuple):
    """The linear predictor is `finite + t * drift` as `t` grows. NaN marks rows left out."""

    finite: np.ndarray
    drift: np.ndarray | None
    slack: np.ndarray | None  # the rounding error of `drift`
    computation: Computation  # the fit's

    @property
    def limit(self) -> np.ndarray:
        if self.drift is None or self.slack is None:
            return self.finite
        runs_off = (abs(self.drift) > self.slack) & ~np.isnan(self.finite)
        return np.where(runs_off, np.copysign(np.inf, self.drift), self.finite)

    def ranking(self) -> "LinearPredictor":
        """A finite one that puts the rows in the same order."""
        if self.drift is None or self.slack is None:
            return self
        order, level = np.argsort(self.drift), np.zeros(len(self.drift))
        steps = np.diff(self.drift[order]) > self.slack[order][1:] + self.slack[order][:-1]
        level[order[1:]] = np.cumsum(steps) * (np.nanmax(self.finite) - np.nanmin(self.finite) + 1)
        return LinearPredictor(self.finite + level, None, None, self.computation)


def choice_probability(predictor: LinearPredictor, strata: Strata) -> np.ndarray:
    """The softmax within each stratum."""
    eta = predictor.finite
    if strata.trials is not None:
        eta = eta + np.log(np.maximum(strata.trials, 1))
    if predictor.drift is not None:
        eta = np.where(_side(predictor, strata, np.ones(len(strata), int)) < 0, -np.inf, eta)
    result, eta = np.full(len(eta), np.nan), strata.arrange(eta)
    odds = np.exp(eta - np.repeat(np.maximum.reduceat(eta, strata.start), strata.size))
    result[strata.rows(np.arange(len(eta)))] = odds / np.repeat(
        np.add.reduceat(odds, strata.start), strata.size
    )
    return result


def expectation(predictor: LinearPredictor, strata: Strata) -> np.ndarray:
    """`E[y]` given each stratum's total."""
    size = len(strata.y)
    if strata.counts or strata.cases.max(initial=0) <= 1:
        return choice_probability(predictor, strata) * strata.spread(strata.cases)
    side = _side(predictor, strata, strata.cases)
    # Only the totals matter, so any cases that agree with the decided rows will do.
    order, y = _descending(side, strata), np.zeros_like(strata.y)
    y[order] = _filling(order, strata, strata.cases)
    out = np.full(size, np.nan)
    out[order] = y[order]
    tiles = undecided_tiles(predictor, replace(strata, y=y), side)
    return tiles.per_row(tile_functions.expected, np.zeros(tiles.columns), out=out)


def log_likelihoods(predictor: LinearPredictor, strata: Strata) -> np.ndarray:
    """Each stratum's unweighted log-likelihood."""
    side = find_decided(predictor, strata)
    tiles = undecided_tiles(predictor, strata, side)
    values = tiles.per_stratum(tile_functions.values, np.zeros(tiles.columns), width=1)[:, 0]
    if side.any():
        wrong = ((strata.y > 0) & (side < 0)) | ((strata.controls() > 0) & (side > 0))
        values[np.logical_or.reduceat(strata.arrange(wrong), strata.start)] = -np.inf
    return values


def find_decided(predictor: LinearPredictor, strata: Strata) -> np.ndarray:
    """Return +1 on rows that separation makes cases, -1 on such controls, and 0 on the rest."""
    return _side(predictor, strata, np.minimum(strata.cases, 1) if strata.counts else strata.cases)


def undecided_tiles(predictor: LinearPredictor, strata: Strata, side: np.ndarray) -> Tiles:
    """Tiles of the undecided rows, with no columns and the predictor as their offset."""
    every = replace(strata, used=np.ones(len(strata), bool), offset=predictor.finite)
    X = Matrix.empty(len(side))
    return Tiles.pack(
        X, every.without(side != 0), predictor.computation.for_prediction(), stored=False
    )


def _side(predictor: LinearPredictor, strata: Strata, cases: np.ndarray) -> np.ndarray:
    """+1 on rows that the drift makes sure cases, -1 on sure controls, 0 on the rest."""
    side = np.zeros(len(predictor.finite), np.int8)
    if predictor.drift is not None and predictor.slack is not None:
        order = _descending(predictor.drift, strata)
        taken = np.add.reduceat(_filling(order, strata, cases) > 0, strata.start, dtype=int)
        last_case = np.repeat(order[strata.start + np.maximum(taken, 1) - 1], strata.size)
        gap = predictor.drift[order] - predictor.drift[last_case]
        side[order] = np.sign(gap) * (
            abs(gap) > predictor.slack[order] + predictor.slack[last_case]
        )
    return side


def _filling(order: np.ndarray, strata: Strata, cases: np.ndarray) -> np.ndarray:
    """The cases on each of the rows `order`, if they go to each stratum's first people."""
    people = strata.people_on(order)
    last = np.repeat(np.cumsum(strata.people) - strata.people + cases, strata.size)
    return np.clip(last - np.cumsum(people) + people, 0, people)


def _descending(values: np.ndarray, strata: Strata) -> np.ndarray:
    """Row numbers, stratum after stratum, each from its largest value down."""
    stratum = np.repeat(np.arange(len(strata)), strata.size)
    return strata.rows(np.lexsort((-strata.arrange(values), stratum)))
