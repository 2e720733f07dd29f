"""Generated studies. Half the columns are binary, and every column has a real effect."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Sizes = Callable[[np.random.Generator, int], np.ndarray]
Cases = Callable[[np.random.Generator, np.ndarray], np.ndarray]


class Data(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    strata: np.ndarray


class Between(NamedTuple):
    low: int
    high: int

    def __call__(self, rng: np.random.Generator, strata: int) -> np.ndarray:
        return rng.integers(self.low, self.high + 1, strata)


def one(rng: np.random.Generator, n: np.ndarray) -> np.ndarray:
    return np.ones_like(n)


def quarter(rng: np.random.Generator, n: np.ndarray) -> np.ndarray:
    return np.maximum(n // 4, 1)


def any_number(rng: np.random.Generator, n: np.ndarray) -> np.ndarray:
    return rng.integers(1, n)


class Workload(NamedTuple):
    strata: int
    p: int
    sizes: Sizes
    cases: Cases = one
    effect: float = 1.0  # about the standard deviation of the linear predictor

    def nearby(self, seed: int) -> "Workload":
        """With its number of strata, its columns and its sizes each moved by up to a quarter."""
        factors = np.random.default_rng([seed, self.strata, self.p]).uniform(0.75, 1.25, 4)
        strata, p, low, high = np.rint(factors * [self.strata, self.p, *self.sizes]).astype(int)
        sizes = Between(*sorted((low, high))) if len({*self.sizes}) > 1 else Between(low, low)
        return self._replace(strata=strata, p=p, sizes=sizes)

    def generate(self, scale: float = 1.0, seed: int = 0) -> Data:
        rng = np.random.default_rng(seed)
        n = self.sizes(rng, max(round(self.strata * scale), 1))
        strata = np.repeat(np.arange(len(n)), n)
        X = rng.standard_normal((len(strata), self.p))
        X[:, 1::2] = X[:, 1::2] > 0.5
        beta = np.resize([1.0, -1.5, -1.0, 1.5], self.p) * self.effect / np.sqrt(0.75 * self.p)
        # Gumbel noise makes the top row a draw from the model; logistic noise nearly so for many.
        noise = rng.gumbel if self.cases is one else rng.logistic
        utility = X @ beta + noise(size=len(strata))
        order = np.argsort(strata * (np.ptp(utility) + 1) - utility)
        y = np.zeros(len(strata), np.int64)
        y[order] = np.arange(len(y)) < np.repeat(np.cumsum(n) - n + self.cases(rng, n), n)
        return Data(X, y, strata)


WORKLOADS = {
    "pairs": Workload(500_000, 10, Between(2, 2)),
    "nested": Workload(210_000, 20, Between(3, 5)),
    "steps": Workload(20_000, 10, Between(51, 51)),
    "wide": Workload(20_000, 200, Between(5, 5)),
    "panel": Workload(80_000, 10, Between(4, 20), any_number),
    "frequency": Workload(500, 10, Between(100, 300), quarter),
    "giant": Workload(20, 5, Between(2_000, 6_000), quarter),
}
