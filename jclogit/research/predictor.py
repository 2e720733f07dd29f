"""A user's predictor and its parameters, before and after training."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from narwhals.dependencies import is_into_dataframe

from jclogit.aliases import PyTree
from jclogit.data import columns
from jclogit.data.coding import Coding
from jclogit.data.matrix import Matrix, read_matrix
from jclogit.estimation.covariance import invert
from jclogit.functional.sets import MatchedSets

_MOST_PARAMETERS = 1_000  # for the exact Hessian


class Predictor(NamedTuple):
    """What `jit` must treat as static: the predictor, and the parameters that are not arrays."""

    function: Callable[..., Array]
    structure: PyTree
    others: tuple[PyTree, ...]
    takes_key: bool

    def join(self, trained: PyTree, frozen: list[PyTree]) -> PyTree:
        """`trained` has the parameters' own structure, with None for the leaves that stay fixed."""
        leaves = zip(self.structure.flatten_up_to(trained), frozen, self.others)
        return self.structure.unflatten(next(x for x in found if x is not None) for found in leaves)

    def predict(
        self, trained: PyTree, frozen: list[PyTree], X: PyTree, key: Array | None = None
    ) -> Array:
        rows = len(jax.tree.leaves(X)[0])
        eta = jnp.asarray(self.function(self.join(trained, frozen), X, *([key] * self.takes_key)))
        if eta.shape not in ((rows,), (rows, 1)):
            raise ValueError(
                f"predictor must give one value for each of {rows:,} rows, not shape {eta.shape}."
            )
        return eta.reshape(rows)


def split(
    predictor: Callable[..., Array], params: PyTree, takes_key: bool
) -> tuple[Predictor, PyTree, list[PyTree]]:
    """The static part, the arrays to train and the other arrays."""
    # A float in a plain container is a parameter. In a module it is a setting, like a dropout rate.
    params = jax.tree.map(
        lambda x: np.float64(x) if isinstance(x, float) else x,
        params,
        is_leaf=lambda x: not isinstance(x, dict | list | tuple),
    )
    structure: PyTree
    leaves, structure = jax.tree.flatten(params)
    arrays = [x if isinstance(x, jax.Array | np.ndarray | np.generic) else None for x in leaves]
    floating = [x is not None and jnp.issubdtype(x.dtype, jnp.floating) for x in arrays]
    if not any(floating):
        raise ValueError("start has no floating-point arrays to train. Write 0.0, not 0.")
    trained = [jnp.asarray(np.asarray(x)) if train else None for x, train in zip(arrays, floating)]
    frozen = [None if train else x for x, train in zip(arrays, floating)]
    others = tuple(x if array is None else None for x, array in zip(leaves, arrays))
    # A Flax or Equinox callable may not be hashable.
    if not _hashable(predictor):
        predictor = jax.tree_util.Partial(predictor)
    return Predictor(predictor, structure, others, takes_key), structure.unflatten(trained), frozen


def _hashable(x: object) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return True


def as_rows(X: PyTree) -> tuple[PyTree, int]:
    """`X` with JAX arrays for leaves, and their common length."""

    def array(x: PyTree) -> Array:
        if isinstance(x, Matrix) or is_into_dataframe(x):
            return jnp.asarray(read_matrix(x).dense().T.astype(float))
        return jnp.asarray(columns.vector(x, "X") if columns.is_labelled(x) else x)

    X = jax.tree.map(array, X)
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(X)}
    if len(lengths) != 1 or lengths == {()}:
        raise ValueError(
            "Every leaf of X must be an array with one entry per row along its first axis."
        )
    return X, lengths.pop()[0]


@dataclass(frozen=True, repr=False, eq=False)
class PredictorFit:
    """What `fit_predictor` returns."""

    _static: Predictor
    _trained: PyTree
    _frozen: list[PyTree]
    history: dict[str, np.ndarray]
    """`loss` during each epoch and `validation_loss` after it, as means per stratum."""
    best_epoch: int
    """The epoch, counted from 0, at whose end the parameters were `params`."""
    _X: PyTree
    _sets: MatchedSets
    _coding: Coding
    _complete: np.ndarray
    _not_a_likelihood: bool

    @property
    def params(self) -> PyTree:
        """The fitted parameters, in the structure of `start`."""
        return self._static.join(self._trained, self._frozen)

    def predict(self, X: PyTree = None) -> Array:
        """The predictor's log odds, for the fitted rows by default."""
        if X is None:
            eta = self._static.predict(self._trained, self._frozen, self._X)
            return jnp.where(self._complete, eta, jnp.nan)
        if self._coding.labelled:
            X = self._coding.new_rows(X).X
        return self._static.predict(self._trained, self._frozen, as_rows(X)[0])

    @property
    def llf(self) -> float:
        """The unweighted log-likelihood of all the strata, held out or not."""
        return float(self._sets.log_likelihood(self.predict()))

    def cov_params(self) -> np.ndarray:
        """The inverse of the exact observed information, in the order of `ravel_pytree`."""
        return self._covariance.copy()

    @property
    def bse(self) -> PyTree:
        """Standard errors, in the structure of the parameters."""
        flat, unravel = ravel_pytree(self._trained)
        return unravel(jnp.asarray(np.sqrt(np.diag(self._covariance)), flat.dtype))

    @cached_property
    def _covariance(self) -> np.ndarray:
        flat, unravel = ravel_pytree(self._trained)
        if self._not_a_likelihood:
            raise ValueError(
                "Standard errors need a plain fit, with no validation, penalty or weights."
            )
        if flat.size > _MOST_PARAMETERS:
            raise ValueError(
                f"Standard errors are for up to {_MOST_PARAMETERS:,} parameters, not {flat.size:,}."
            )

        @jax.jit
        def derivatives(flat: Array, X: PyTree, sets: MatchedSets) -> tuple[Array, Array]:
            score = jax.grad(
                lambda x: sets.log_likelihood(self._static.predict(unravel(x), self._frozen, X))
            )
            # By default, recent GPUs and TPUs keep only three digits of float32 in a product.
            with jax.default_matmul_precision("highest"):
                gradient, along = jax.linearize(score, flat)
                return gradient, -jax.lax.map(along, jnp.eye(flat.size, dtype=flat.dtype))

        gradient, information = (
            np.asarray(x, float) for x in derivatives(flat, self._X, self._sets)
        )
        covariance = invert(information)
        inflation = np.max(np.diag(covariance) * np.diag(information))
        if not (
            inflation < 1e-2 / np.finfo(flat.dtype).eps and np.linalg.eigvalsh(covariance)[0] > 0
        ):
            raise ValueError(
                "The information is not positive definite, so there are no standard errors: this "
                "is not a maximum, or a parameter, such as an intercept, is not identified."
            )
        if (distance := np.sqrt(gradient @ covariance @ gradient)) > 0.05:
            raise ValueError(
                f"The parameters are {distance:.2g} standard errors from the maximum. Raise "
                "epochs, or leave out optimizer, batch_size and key to get L-BFGS."
            )
        # On a run to infinity the gradient vanishes too, but each step divides the curvature by e.
        ahead = derivatives((flat + covariance @ gradient).astype(flat.dtype), self._X, self._sets)
        if not (np.diag(invert(np.asarray(ahead[1], float))) < 1.5 * np.diag(covariance)).all():
            raise ValueError(
                "The likelihood flattens out with no maximum, as under separation, so there are "
                "no standard errors, and some parameters are only where training stopped."
            )
        return covariance

    def __repr__(self) -> str:
        losses = ", ".join(
            f"{name} {values[self.best_epoch]:.5g}" for name, values in self.history.items()
        )
        return f"<jclogit.PredictorFit: {len(self.history['loss'])} epochs, {losses}>"
