"""Answers that share no code with the package: enumeration, high precision and stored R output."""

import json
from functools import cache
from itertools import combinations
from pathlib import Path

import mpmath
import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from scipy.optimize import linprog, minimize

ROOT = Path(__file__).parent.parent
R = json.loads((ROOT / "tests/reference/r.json").read_text())


def reference(name):
    return pd.read_csv(ROOT / f"tests/reference/{name}.csv")


def infert():
    return pd.read_csv(ROOT / "examples/infert.csv")


@cache
def subsets(n, m):
    """Every choice of m of n rows, as 0/1 rows."""
    return np.array([np.isin(np.arange(n), c) for c in combinations(range(n), m)], float)


def study(seed=0, strata=60, p=3, sizes=(2, 7), one_case=False, beta=None):
    """X, y and strata, drawn exactly from the model."""
    rng = np.random.default_rng(seed)
    n = rng.integers(sizes[0], sizes[1] + 1, strata)
    labels = np.repeat(np.arange(strata), n)
    X = rng.standard_normal((len(labels), p))
    eta = X @ (np.resize([0.6, -0.4, 0.2], p) if beta is None else beta)
    return X, draw(rng, eta, n, np.ones(strata, int) if one_case else rng.integers(1, n)), labels


def draw(rng, eta, n, m):
    """Cases for consecutive strata of sizes n, by enumeration."""
    y, start = np.zeros(len(eta), int), np.cumsum(n) - n
    for size, cases in sorted(set(zip(n, m))):
        rows = start[(n == size) & (m == cases)][:, None] + np.arange(size)
        sets = subsets(size, cases)
        y[rows] = sets[np.argmax(eta[rows] @ sets.T + rng.gumbel(size=(len(rows), len(sets))), 1)]
    return y


def large_study(seed=0, strata=12_000, p=4, sizes=(3, 5), cases=1):
    """Too large to enumerate one by one; the cases are the rows of greatest noisy utility."""
    rng = np.random.default_rng(seed)
    n = rng.integers(sizes[0], sizes[1] + 1, strata)
    labels = np.repeat(np.arange(strata), n)
    X = rng.standard_normal((len(labels), p))
    utility = pd.Series(X @ np.resize([0.5, -0.3], p) + rng.gumbel(size=len(labels)))
    return X, (utility.groupby(labels).rank(ascending=False) <= cases).to_numpy(), labels


class Enumerated:
    """The conditional likelihood, summed over every possible set of cases."""

    def __init__(self, X, y, strata, offset=None):
        self.X = np.asarray(X, float).reshape(len(y), -1)
        self.y = np.asarray(y, float)
        self.offset = np.zeros(len(y)) if offset is None else np.asarray(offset)
        self.rows = [np.flatnonzero(np.asarray(strata) == s) for s in np.unique(strata)]
        self.sets = [subsets(len(rows), int(self.y[rows].sum())) for rows in self.rows]

    def strata(self, beta):
        """Each stratum's log-likelihood, score, information and inclusion probabilities."""
        for rows, sets in zip(self.rows, self.sets):
            changes = sets - self.y[rows]
            T = changes @ self.X[rows]
            heights = T @ beta + changes @ self.offset[rows]
            total = np.logaddexp.reduce(heights)
            mean = (chance := np.exp(heights - total)) @ T
            yield -total, -mean, (T - mean).T * chance @ (T - mean), chance @ sets

    def at(self, beta):
        value, score, information, _ = zip(*self.strata(beta))
        return sum(value), sum(score), sum(information)

    def probabilities(self, beta):
        result = np.zeros(len(self.y))
        for rows, parts in zip(self.rows, self.strata(beta)):
            result[rows] = parts[3]
        return result

    def fit(self):
        """Coefficients, standard errors and the log-likelihood."""
        beta = np.zeros(self.X.shape[1])
        for _ in range(100):
            value, score, information = self.at(beta)
            step = np.linalg.solve(information, score)
            while self.at(beta + step)[0] < value - 1e-9:
                step /= 2
            beta = beta + step
            if abs(step).max(initial=0) < 1e-12:
                break
        return beta, np.sqrt(np.diag(np.linalg.inv(information))), value

    def penalized(self, beta):
        value, _, information = self.at(beta)
        return value + np.linalg.slogdet(information)[1] / 2


def maximize(function, start):
    found = minimize(lambda b: -function(b), start, method="BFGS", jac="3-point", tol=1e-9)
    return found.x, -found.fun


def precise_step(X, y, strata, beta, offset=None):
    """Newton's step from beta, and the standard errors there, in 60-digit arithmetic."""
    with mpmath.workdps(60):
        exact = np.vectorize(mpmath.mpf, otypes=[object])
        problem = Enumerated(X, y, strata, offset)
        X, score, information = exact(problem.X), 0, 0
        eta = X @ exact(np.asarray(beta, float)) + exact(problem.offset)
        for rows, sets in zip(problem.rows, problem.sets):
            changes = (sets - problem.y[rows]).astype(int).astype(object)
            weight = np.array([mpmath.exp(value) for value in changes @ eta[rows]])
            chance, T = weight / weight.sum(), changes @ X[rows]
            mean = chance @ T
            score, information = score - mean, information + ((T - mean).T * chance) @ (T - mean)
        inverse = np.array((mpmath.matrix(information.tolist()) ** -1).tolist())
        return (inverse @ score).astype(float), np.sqrt(np.diag(inverse).astype(float))


def separation(X, y, strata):
    """The rows that separation decides, and each coefficient's least and greatest direction.

    One linear program over every case-control pair, with a slack for each, finds all the pairs
    that can be strict.
    """
    pairs = np.argwhere((strata[:, None] == strata) & (y[:, None] > y))
    A = X[pairs[:, 0]] - X[pairs[:, 1]]
    k, p = A.shape
    bounds = [(None, None)] * p + [(0, 1)] * k
    found = linprog(
        np.r_[np.zeros(p), -np.ones(k)], np.c_[-A, np.eye(k)], np.zeros(k), bounds=bounds
    )
    undecided = np.zeros(len(y), bool)
    undecided[pairs[found.x[p:] < 0.5].ravel()] = True
    extent = np.zeros((p, 2))
    if found.x[p:].max() > 0.5:
        for j, side in np.ndindex(p, 2):
            goal = (1 - 2 * side) * np.eye(p)[j]
            extent[j, side] = linprog(goal, -A, np.zeros(k), bounds=(-1, 1)).x[j]
    return ~undecided, extent


def same(first, second, tolerance=1e-8):
    """Assert that two fits agree."""
    assert first.converged and second.converged
    assert_allclose(first.params, second.params, rtol=tolerance, atol=tolerance / 10)
    assert_allclose(first.bse, second.bse, rtol=tolerance)
    assert_allclose(first.llf, second.llf, rtol=tolerance)
