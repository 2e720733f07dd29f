"""Sufficient dimension reduction: case status depends on x only through B'x, given the stratum."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jclogit import checks
from jclogit.aliases import Column, Context, Covariates, Data, DataFrame, Devices, Labelled, Labels
from jclogit.data.coding import Coding
from jclogit.data.limits import MOST_COLUMNS
from jclogit.data.study import Study
from jclogit.errors import AliasingWarning, listing, warn
from jclogit.estimation.aliasing import exact_tiles, identify
from jclogit.fitting import read_study
from jclogit.functional.sets import MatchedSets
from jclogit.kernels.algebra import dot
from jclogit.report.tables import label
from jclogit.research.predictor import PredictorFit
from jclogit.research.steps import default_optimizer
from jclogit.research.training import fit_predictor
from jclogit.settings import own_settings
from jclogit.streams import counting
from jclogit.tiles.hardware import Computation, one_device

_HELD_OUT = 0.25
_HIDDEN_UNITS = 8


@dataclass(frozen=True, repr=False, eq=False)
class Reduction:
    """What `reduce_dimension` returns. Only the span of `basis` is identified."""

    _coding: Coding
    _basis: np.ndarray
    llf: float
    """The log-likelihood of the fitted link."""
    held_out: DataFrame | None
    """With several `dim`, their held-out log-likelihoods and errors as a frame; else None."""

    @property
    def dim(self) -> int:
        """The number of directions."""
        return self._basis.shape[1]

    @property
    def basis(self) -> Labelled:
        """`[p, dim]`, with orthonormal columns."""
        return label(self._basis.copy(), self._coding.labelled, self._coding.names)

    @property
    def projector(self) -> Labelled:
        """`basis @ basis.T`, which is the same for every basis of the subspace."""
        names = self._coding.names
        return label(self._basis @ self._basis.T, self._coding.labelled, names, names)

    def transform(self, X: Covariates | Data) -> Labelled:
        """`X @ basis`, for covariates or, after a formula, a data frame."""
        new = self._coding.new_rows(X)
        return label(new.X.times(self._basis), self._coding.labelled, new.index)

    def __repr__(self) -> str:
        return f"<jclogit.Reduction: {len(self._basis)} covariates to {self.dim}>"


@checks.suggesting
def reduce_dimension(
    X: Covariates | str,
    y: Column | Data,
    strata: Labels | None = None,
    *,
    dim: int | Sequence[int],
    starts: int = 2,
    epochs: int = 150,
    seed: int = 0,
    context: Context | None = None,
    devices: Devices | None = None,
    progress: bool | None = None,
) -> Reduction:
    """Find the directions through which the covariates bear on being a case.

    The log odds are `g(B'x)`, where `g` is a quadratic plus a small neural network. `B` and `g` are
    fitted together by the conditional likelihood.

    Args:
        X: Covariates, or a formula with its data as `y`.
        y: 1 or True for a case.
        strata: Each row's matched set.
        dim: The number of directions, or several to choose from by holding out a quarter of the
            strata: the least whose held-out log-likelihood is within two errors of the best.
        starts: The first start comes from moments and the rest are random; the best fit is kept.
        epochs: The most L-BFGS steps from each start.
        seed: For the random starts and the held-out strata.
        context: As for `clogit`.
        devices: As for `fit_predictor`.
        progress: Whether to show a progress bar. By default long fits at a terminal do.
    """
    dims = sorted({checks.whole_number("dim", d, 1) for d in np.atleast_1d(dim).tolist()})
    starts = checks.whole_number("starts", starts, 1)
    study = read_study(X, y, strata, context, most_columns=MOST_COLUMNS)
    study.refuse_formula_terms("reduce_dimension")
    study.refuse_table("reduce_dimension")
    hardware = one_device(devices, "reduce_dimension")
    Z, cases, labels, whitening = _whitened(study, Computation(hardware, hardware.dtype))
    if not dims or dims[-1] > Z.shape[1]:
        raise ValueError(f"dim must be from 1 to {Z.shape[1]}, the number of independent columns.")
    generator = np.random.default_rng(seed)
    Z, table = Z.astype(hardware.dtype), None
    fits = starts * (1 + (len(dims) if len(dims) > 1 else 0))
    with own_settings(hardware.devices[0]), counting(progress, "Fits", fits) as advance:

        def best_fit(dim: int, rows: np.ndarray | slice) -> PredictorFit:
            data, found = (Z[rows], cases[rows], labels[rows]), []
            for number in range(starts):
                start = _start(*data, dim, generator, from_moments=number == 0)
                found.append(
                    fit_predictor(
                        *data,
                        predictor=_link,
                        start=start,
                        penalty=_penalty,
                        optimizer=default_optimizer(False),
                        epochs=epochs,
                        progress=False,
                    )
                )
                advance()
            return min(found, key=lambda fit: fit.history["loss"][-1])

        if len(dims) > 1:
            count = labels.max() + 1
            held = generator.permutation(count)[labels] < _HELD_OUT * count
            if len(np.unique(labels[held])) < 10:
                raise ValueError("Choosing dim needs at least 40 informative strata.")
            sets = MatchedSets(cases[held], labels[held])
            table = _comparison(
                dims, np.array([sets.log_prob(best_fit(d, ~held).predict(Z[held])) for d in dims])
            )
            dims = list(table.index[table.llf >= table.llf.max() - 2 * table.std_error])
        fit = best_fit(dims[0], slice(None))
        basis = np.linalg.qr(whitening @ np.asarray(fit.params["B"], float))[0]
        llf = fit.llf
    basis *= np.sign(basis[abs(basis).argmax(0), np.arange(dims[0])])
    return Reduction(study.coding, basis, llf, table)


def _whitened(
    study: Study, computation: Computation
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The informative rows with unit covariance, their outcomes and strata, and the map from X."""
    rows, labels = study.strata.informative_rows()
    X = np.asarray(study.X.take(rows).T, float)
    X = X - X[0]
    X -= X.mean(0)
    # A link that is nearly linear would leave the loading of a matching variable arbitrary.
    space = identify(exact_tiles(study.X, study.strata, computation, sparse=False), study.X)
    varies = np.isin(np.arange(X.shape[1]), space.kept)
    if not varies.all():
        names = listing(study.X.names[j] for j in np.flatnonzero(~varies))
        warn(
            f"Constant or collinear within strata, and so given no weight: {names}.",
            AliasingWarning,
        )
    scale = np.where(varies, X.std(0), np.inf)
    variance, axes = np.linalg.eigh((X / scale).T @ (X / scale) / len(X))
    kept = variance > 1e-10 * variance.max(initial=0)
    whitening = axes[:, kept] / np.sqrt(variance[kept]) / scale[:, None]
    return X @ whitening, study.strata.y[rows], labels, whitening


def _start(
    Z: np.ndarray,
    y: np.ndarray,
    labels: np.ndarray,
    dim: int,
    generator: np.random.Generator,
    from_moments: bool,
) -> dict[str, np.ndarray]:
    B = np.linalg.qr(generator.standard_normal((Z.shape[1], dim)))[0]
    if from_moments:
        # The null scores of all linear and quadratic terms: the directions in which cases differ
        # from their controls, in mean or in spread.
        stratum = np.unique(labels, return_inverse=True)[1]
        residual = y - (np.bincount(stratum, y) / np.bincount(stratum))[stratum]
        mean, spread = residual @ Z, (Z.T * residual) @ Z
        B = np.linalg.eigh(np.outer(mean, mean) + spread @ spread / 2)[1][:, -dim:]
    start = {
        "B": B,
        "linear": np.zeros(dim),
        "quadratic": np.zeros((dim, dim)),
        "inner": generator.standard_normal((_HIDDEN_UNITS, dim)),
        "bias": generator.standard_normal(_HIDDEN_UNITS),
        "outer": 0.1 * generator.standard_normal(_HIDDEN_UNITS),
    }
    return {name: value.astype(Z.dtype) for name, value in start.items()}


def _link(params: dict[str, Array], Z: Array) -> Array:
    U = dot(params["B"].T, Z.T)
    hidden = dot(params["inner"], U) + params["bias"][:, None]
    squashed = hidden / jnp.sqrt(1 + hidden**2)
    quadratic = jnp.sum(U * dot(params["quadratic"], U), axis=0)
    return dot(params["linear"], U) + quadratic + dot(params["outer"], squashed)


def _penalty(params: dict[str, Array]) -> Array:
    """Keeps the network smooth, and `B` near orthonormal, which costs the fit nothing."""
    B = params["B"]
    shape = jnp.sum((dot(B.T, B) - jnp.eye(B.shape[1], dtype=B.dtype)) ** 2)
    return 0.1 * shape + 1e-4 * sum(jnp.sum(params[name] ** 2) for name in ("inner", "outer"))


def _comparison(dims: list[int], values: np.ndarray) -> DataFrame:
    """Held-out log-likelihoods, and the error of each one's paired difference from the best."""
    import pandas as pd

    gaps = values - values[values.sum(1).argmax()]
    errors = gaps.std(1, ddof=1) * np.sqrt(values.shape[1])
    return pd.DataFrame({"llf": values.sum(1), "std_error": errors}, pd.Index(dims, name="dim"))
