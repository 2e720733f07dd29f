"""A sandwich's degrees of freedom without its units, for results that are kept without data.

For whitened combinations `a`, the variance of the sandwich is a sum over units and pairs of units
of `trace(N A)**2 + trace(N A N A)`, where `A = a a'` and `N` is a p x p matrix of the unit or pair.
That is a quadratic form in `A`, whose p**4 coefficients are totals over all the units.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields

import numpy as np

from jclogit.estimation.leverage import Heavy
from jclogit.estimation.sandwich import _MOST_COUPLED, Corrected, _power

MAX_COLUMNS = 20


@dataclass(frozen=True, kw_only=True)
class AggregatedSandwich(Corrected):
    """Above `MAX_COLUMNS` it holds only the degrees of freedom of coefficients and whole terms."""

    quadratic_form: np.ndarray | None  # [p * p, p * p]
    heavy_variance: np.ndarray  # [p, p]: the total K of the units with leverage
    stored_degrees: Mapping[tuple[int, ...], float]  # by the indices of the coefficients tested
    stored_joint: Mapping[tuple[int, ...], tuple[float, float]]

    @classmethod
    def from_units(
        cls, sandwich: Corrected, degrees: np.ndarray, hypotheses: Iterable[np.ndarray]
    ) -> "AggregatedSandwich":
        """`degrees` are the coefficients', and `hypotheses` the joint tests to keep in any case."""
        heavy = sandwich.heavy
        is_small = heavy.axes.shape[2] <= MAX_COLUMNS
        weighted_axes = heavy.copies[:, None, None] * heavy.axes
        kept = {field.name: getattr(sandwich, field.name) for field in fields(Corrected)}
        kept["heavy"] = Heavy(*(np.zeros((0, *part.shape[1:])) for part in heavy))
        kept["adjustment"] = np.zeros((0, *sandwich.adjustment.shape[1:]))
        return cls(
            **kept,
            quadratic_form=_compute_quadratic_form(sandwich) if is_small else None,
            heavy_variance=np.tensordot(
                weighted_axes, heavy.variance @ heavy.axes, ((0, 1), (0, 1))
            ),
            stored_degrees={(index,): float(df) for index, df in enumerate(degrees)},
            stored_joint={
                _find_support(sandwich, matrix): sandwich.joint(matrix)
                for matrix in hypotheses
                if len(matrix) and not is_small
            },
        )

    def degrees(self, matrix: np.ndarray) -> np.ndarray:
        if self.quadratic_form is not None:
            return super().degrees(matrix)
        supports = [_find_support(self, matrix[[row]]) for row in range(matrix.shape[0])]
        if any(len(support) > 1 for support in supports):
            raise self._make_refusal()
        return np.array([self.stored_degrees.get(support, np.inf) for support in supports])

    def joint(self, matrix: np.ndarray) -> tuple[float, float]:
        if self.quadratic_form is not None:
            return super().joint(matrix)
        support = _find_support(self, matrix)
        if len(support) == 1:
            return 1.0, self.stored_degrees[support]
        if len(support) != len(matrix) or support not in self.stored_joint:
            raise self._make_refusal()
        return self.stored_joint[support]

    def _wishart(self, a: np.ndarray) -> np.ndarray:
        q = a.shape[2]
        a = a @ _power(a.mT @ self.variance @ a, -0.5)
        A = (a @ a.mT).reshape(len(a), -1)
        light_mass = np.maximum(q - A @ self.heavy_variance.ravel(), 0)
        light_bound = self.light_share * np.linalg.norm(a, 2, (1, 2)) ** 2
        total = np.vecdot(A @ self.quadratic_form, A) + 2 * light_bound * light_mass
        with np.errstate(divide="ignore"):
            return q * (q + 1) / (self.links * total)

    def _make_refusal(self) -> ValueError:
        return ValueError(
            f"With over {MAX_COLUMNS} coefficients, the degrees of freedom of a combination need "
            "each cluster's leverage, and this result was kept without its data. Ask for it before "
            "without_data(), or fit with cov_type='CR1'."
        )


def _find_support(sandwich: Corrected, matrix: np.ndarray) -> tuple[int, ...]:
    """Return the indices of the fitted coefficients that the rows of `matrix` read."""
    is_read = np.asarray(abs(matrix).sum(0)).ravel() > 0
    return tuple(np.flatnonzero(is_read & sandwich.root.any(1)).tolist())


def _compute_quadratic_form(sandwich: Corrected) -> np.ndarray:
    heavy = sandwich.heavy
    p = heavy.axes.shape[2]
    own = heavy.axes.mT @ heavy.variance @ heavy.axes
    flat = own.reshape(-1, p * p)
    moments = (flat.T * heavy.copies) @ flat

    coupled = np.argsort(-np.trace(own, axis1=1, axis2=2) * heavy.copies)[:_MOST_COUPLED]
    axes = heavy.axes[coupled]
    adjusted = sandwich.adjustment[coupled] @ axes
    X = axes.mT @ heavy.variance[coupled] @ adjusted
    B = axes.mT @ (heavy.shares[coupled, :, None] * adjusted)
    copies = heavy.copies[coupled]
    for g in range(len(coupled)):
        between = ((B[g].T @ sandwich.variance - X[g].T) @ B - B[g].T @ X).reshape(-1, p * p)
        pair_counts = copies[g] * (copies - (np.arange(len(coupled)) == g))
        moments += (between.T * pair_counts) @ between
    return moments + np.einsum("ijkl->jkli", moments.reshape((p,) * 4)).reshape(p * p, p * p)
