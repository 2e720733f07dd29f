"""The compiled parts of training."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jclogit.aliases import PyTree
from jclogit.functional.distribution import log_prob
from jclogit.functional.sets import MatchedSets, Minibatch
from jclogit.research.predictor import Predictor


@dataclass(frozen=True)
class TrainingLoss:
    """Minus the weighted log-likelihood of all strata or of a minibatch, plus a penalty.

    `frozen` holds the arrays that are not trained, and any scales by which `trained` is divided.
    """

    static: Predictor
    penalty: Callable[[PyTree], Array] | None
    max_cases: int | None

    def __call__(
        self,
        trained: PyTree,
        frozen: PyTree,
        X: PyTree,
        strata: MatchedSets | Minibatch,
        weights: Array,
        key: Array | None,
    ) -> Array:
        frozen, scales = frozen
        trained = trained if scales is None else jax.tree.map(jnp.divide, trained, scales)
        if isinstance(strata, Minibatch):
            X = jax.tree.map(lambda leaf: leaf[strata.rows.ravel()], X)
            eta = self.static.predict(trained, frozen, X, key).reshape(strata.rows.shape)
            values = log_prob(eta, strata.y, strata.mask, max_cases=self.max_cases)
            loss = -jnp.sum(values * weights.astype(values.dtype))
        else:
            loss = -strata.log_likelihood(self.static.predict(trained, frozen, X, key), weights)
        return (
            loss if self.penalty is None else loss + self.penalty(self.static.join(trained, frozen))
        )


@cache
def default_optimizer(noisy: bool) -> optax.GradientTransformation:
    return optax.adam(0.01) if noisy else optax.lbfgs()


def searches(state: PyTree) -> bool:
    """Whether the optimizer's last act is a line search that keeps its value and gradient."""
    return (
        type(state) is tuple
        and len(state) > 0
        and isinstance(state[-1], optax.ScaleByZoomLinesearchState)
    )


def first_state(optimizer: optax.GradientTransformation, trained: PyTree) -> PyTree:
    """With no weak types, which the first step would change and so compile twice."""
    return jax.tree.map(
        lambda x: np.asarray(x) if getattr(x, "weak_type", False) else x,
        jax.jit(optimizer.init)(trained),
    )


@partial(jax.jit, static_argnums=(0, 1))
def step(
    loss: TrainingLoss,
    optimizer: optax.GradientTransformation,
    trained: PyTree,
    state: PyTree,
    frozen: PyTree,
    X: PyTree,
    strata: MatchedSets | Minibatch,
    weights: Array,
    key: Array | None,
    count: int,
) -> tuple[PyTree, PyTree, Array]:
    key = None if key is None else jax.random.fold_in(key, count)
    value_fn = partial(loss, frozen=frozen, X=X, strata=strata, weights=weights, key=key)
    # A line search has already evaluated this point, unless the batch or the key has changed.
    known = isinstance(strata, MatchedSets) and key is None and searches(state)
    evaluate = partial(optax.value_and_grad_from_state(value_fn), state=state)
    value, gradient = (evaluate if known else jax.value_and_grad(value_fn))(trained)
    updates, new_state = optax.with_extra_args_support(optimizer).update(
        gradient, state, trained, value=value, grad=gradient, value_fn=value_fn
    )
    new_state = jax.tree.map(
        lambda new, old: jax.lax.convert_element_type(new, old.dtype) if new.weak_type else new,
        new_state,
        state,
    )
    return optax.apply_updates(trained, updates), new_state, value


@partial(jax.jit, static_argnums=0)
def evaluate_loss(
    loss: TrainingLoss,
    trained: PyTree,
    frozen: PyTree,
    X: PyTree,
    strata: MatchedSets | Minibatch,
    weights: Array,
) -> Array:
    return loss(trained, frozen, X, strata, weights, None)


def sensitivities(static: Predictor, trained: PyTree, frozen: PyTree, X: PyTree) -> PyTree:
    """A power of two near how much each parameter moves the predictor, or 1 if it does not."""
    flat, unravel = ravel_pytree(trained)
    spread = np.asarray(_spreads(static, trained, frozen, X), float)
    spread = np.where(np.isfinite(spread) & (spread > 0), spread, 1)
    return unravel(jnp.asarray(2.0 ** np.round(np.log2(spread)), flat.dtype))


@partial(jax.jit, static_argnums=0)
def _spreads(static: Predictor, trained: PyTree, frozen: PyTree, X: PyTree) -> Array:
    flat, unravel = ravel_pytree(trained)
    along = jax.linearize(lambda x: static.predict(unravel(x), frozen, X), flat)[1]

    def spread(direction: Array) -> Array:
        change = along(direction)
        return (change - change[0]).std()

    return jax.lax.map(spread, jnp.eye(flat.size, dtype=flat.dtype))
