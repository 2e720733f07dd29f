"""What a solver sees: a value and its derivatives. Penalties and restrictions wrap another."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np


class Point(NamedTuple):
    theta: np.ndarray
    value: float
    gradient: np.ndarray
    information: np.ndarray  # minus the Hessian; empty when it was not asked for


class Objective(ABC):
    """A function to maximize."""

    @property
    @abstractmethod
    def reach(self) -> np.ndarray:
        """The most that a unit of each coefficient moves any row's linear predictor."""

    @property
    @abstractmethod
    def unit(self) -> float:
        """The weight of a typical stratum."""

    @property
    @abstractmethod
    def dtype(self) -> np.dtype: ...

    @abstractmethod
    def evaluate(self, theta: np.ndarray, information: bool = True) -> Point: ...

    @property
    def is_concave(self) -> bool:
        return True

    @property
    def concave(self) -> "Objective":
        """Itself; or else a concave function near it, whose information it gives as its own."""
        return self

    def sample(self, rows: int = 0) -> "tuple[Objective, float] | None":
        """The same function of about so many rows, and their share.

        It is itself if no part would do, and None if even the information is cheap.
        """
        return None


@dataclass(frozen=True)
class Wrapper(Objective):
    inner: Objective

    @property
    def reach(self) -> np.ndarray:
        return self.inner.reach

    @property
    def unit(self) -> float:
        return self.inner.unit

    @property
    def dtype(self) -> np.dtype:
        return self.inner.dtype

    @property
    def is_concave(self) -> bool:
        return self.inner.is_concave

    @property
    def concave(self) -> Objective:
        return self if self.inner.concave is self.inner else replace(self, inner=self.inner.concave)


@dataclass(frozen=True)
class Ridge(Wrapper):
    """Less `sum(weights * theta**2) / 2`."""

    weights: np.ndarray

    def evaluate(self, theta: np.ndarray, information: bool = True) -> Point:
        _, value, gradient, matrix = self.inner.evaluate(theta, information)
        matrix = matrix + np.diag(self.weights) if matrix.size else matrix
        pull = self.weights * theta
        return Point(theta, value - pull @ theta / 2, gradient - pull, matrix)


@dataclass(frozen=True)
class Dispersed(Wrapper):
    """Over a dispersion: a quasi-likelihood."""

    dispersion: float

    def evaluate(self, theta: np.ndarray, information: bool = True) -> Point:
        _, value, gradient, matrix = self.inner.evaluate(theta, information)
        return Point(
            theta, value / self.dispersion, gradient / self.dispersion, matrix / self.dispersion
        )


@dataclass(frozen=True)
class Restricted(Wrapper):
    """On the plane `origin + basis @ theta`."""

    origin: np.ndarray
    basis: np.ndarray

    @property
    def reach(self) -> np.ndarray:
        return self.inner.reach @ abs(self.basis)

    def evaluate(self, theta: np.ndarray, information: bool = True) -> Point:
        _, value, gradient, matrix = self.inner.evaluate(
            self.origin + self.basis @ theta, information
        )
        matrix = self.basis.T @ matrix @ self.basis if matrix.size else matrix
        return Point(theta, value, gradient @ self.basis, matrix)
