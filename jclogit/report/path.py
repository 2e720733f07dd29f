"""What `penalized_path` returns."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jclogit.aliases import Column, Covariates, Data, Labelled, Name
from jclogit.data.coding import Coding
from jclogit.report.tables import label


class CrossValidation(NamedTuple):
    loss: np.ndarray
    error: np.ndarray

    @classmethod
    def of(cls, totals: np.ndarray, sizes: np.ndarray) -> "CrossValidation":
        """From each fold's summed loss `[folds, alphas]` and its weight."""
        means = totals / sizes[:, None]
        loss = np.average(means, 0, sizes)
        return cls(loss, np.sqrt(np.average((means - loss) ** 2, 0, sizes) / (len(sizes) - 1)))


@dataclass(frozen=True, repr=False, eq=False)
class PenalizedPath:
    """Penalized estimates, which have no standard errors."""

    _coding: Coding
    alphas: np.ndarray
    """The penalties, from the largest down."""
    _params: np.ndarray
    llf: np.ndarray
    """The weighted log-likelihood at each."""
    converged: np.ndarray
    """Whether the optimality conditions hold at each, in every fold too."""
    _validation: CrossValidation | None

    @property
    def names(self) -> list[Name]:
        """The coefficients' names."""
        return list(self._coding.names)

    @property
    def params(self) -> Labelled:
        """One row per alpha, on the columns' own scale."""
        return label(self._params.copy(), self._coding.labelled, self.alphas, self._coding.names)

    @property
    def n_nonzero(self) -> np.ndarray:
        """The number of coefficients that are not zero, at each alpha."""
        return np.count_nonzero(self._params, axis=1)

    @property
    def cross_validated(self) -> bool:
        """Whether `cv` was given, which the figures below need."""
        return self._validation is not None

    @property
    def cv_loss(self) -> np.ndarray:
        """The held-out negative log-likelihood per stratum, at each alpha."""
        return self._cv.loss

    @property
    def cv_error(self) -> np.ndarray:
        """Its standard error across folds."""
        return self._cv.error

    @property
    def best_alpha(self) -> float:
        """The alpha with the least held-out loss."""
        return float(self.alphas[self.cv_loss.argmin()])

    @property
    def one_se_alpha(self) -> float:
        """The largest alpha whose held-out loss is within one standard error of the least."""
        best = self.cv_loss.argmin()
        return float(self.alphas[self.cv_loss <= self.cv_loss[best] + self.cv_error[best]][0])

    def params_at(self, alpha: float) -> Labelled:
        """The coefficients at one of `alphas`."""
        found = np.flatnonzero(np.isclose(self.alphas, alpha, rtol=1e-9, atol=0))
        if not len(found):
            raise ValueError(
                f"alpha={alpha!r} is not on the path. Take one of .alphas, or refit with it."
            )
        return label(self._params[found[0]].copy(), self._coding.labelled, self._coding.names)

    def predict(
        self, X: Covariates | Data, alpha: float, *, offset: Column | None = None
    ) -> Labelled:
        """The linear predictor of new rows, at one of `alphas`."""
        new = self._coding.new_rows(X, offset)
        eta = new.X.times(np.asarray(self.params_at(alpha)))
        return label(
            eta + (0 if new.offset is None else new.offset), self._coding.labelled, new.index
        )

    def __repr__(self) -> str:
        return f"<jclogit.PenalizedPath: {len(self.alphas)} penalties, {len(self.names):,} columns>"

    @property
    def _cv(self) -> CrossValidation:
        if self._validation is None:
            raise ValueError("This needs cross-validation: pass cv=5, say, to penalized_path.")
        return self._validation
