"""Refuse a module that keeps state, which training would take for weights or never update."""

import sys
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jclogit.aliases import PyTree
from jclogit.research.predictor import Predictor

_FIXED = {
    "flax.nnx": "call model.eval(), take graph, params, rest = nnx.split(model, nnx.Param, ...), "
    "pass params as start, and call nnx.merge(graph, params, rest) in the predictor",
    "flax.linen": "pass variables['params'] as start, and apply the model to {**variables, "
    "'params': params} with use_running_average=True in the predictor",
    "equinox": "take model, state = eqx.nn.make_with_state(...)(...), pass "
    "eqx.nn.inference_mode(model) as start, and let the predictor close over the state",
}


def refuse_statistics(start: PyTree) -> None:
    for path, node in jax.tree.leaves_with_path(start, is_leaf=lambda x: bool(_owner(x))):
        collection = jax.tree_util.DictKey("batch_stats") in path
        owner = "flax.linen" if collection else _owner(node)
        if owner and _has_floating_leaf(node):
            raise ValueError(
                f"start{jax.tree_util.keystr(path)} is state, not a parameter, and fit_predictor "
                "cannot update it. Use layers that keep none, such as LayerNorm for BatchNorm. Or, "
                f"to hold it at its present value, {_FIXED[owner]}."
            )
    _refuse_collections(start)


def _refuse_collections(start: PyTree) -> None:
    """Refuse a dict beside one named `params`, which by Flax's convention holds state."""

    def has_params(node: object) -> bool:
        return isinstance(node, Mapping) and "params" in node

    for path, node in jax.tree.leaves_with_path(start, is_leaf=has_params):
        if not has_params(node):
            continue
        for name, collection in node.items():
            if (
                name != "params"
                and isinstance(collection, Mapping)
                and _has_floating_leaf(collection)
            ):
                raise ValueError(
                    f"start{jax.tree_util.keystr(path)}[{name!r}] lies beside 'params', so it is "
                    "state, and fit_predictor cannot update it. To hold it at its present value, "
                    "remove it from start and let the predictor close over it. To train it, move "
                    "it into 'params'."
                )


def refuse_mutation(
    static: Predictor, trained: PyTree, frozen: list[PyTree], X: PyTree, key: Array | None
) -> None:
    """Refuse a predictor that assigns to its parameters: training would discard the new value."""

    def check_call(trained: PyTree, X: PyTree, key: Array | None) -> None:
        params = static.join(trained, frozen)
        before = dict(jax.tree.leaves_with_path(params))
        arguments = (X, key) if static.takes_key else (X,)
        static.function(params, *arguments)
        for path, leaf in jax.tree.leaves_with_path(params):
            if before.get(path, leaf) is not leaf and _has_floating_leaf(leaf):
                raise ValueError(
                    f"The predictor assigns to start{jax.tree_util.keystr(path)}, so that is "
                    "state, and fit_predictor cannot update it. To hold it at its present value, "
                    "remove it from start and let the predictor close over it, without assigning."
                )

    jax.eval_shape(check_call, trained, X, key)


def refuse_own_randomness(
    static: Predictor, trained: PyTree, frozen: list[PyTree], X: PyTree, key: Array | None
) -> None:
    """An NNX module's own stream would give the same draws at each step, unless it is reseeded."""
    if not _streams(static.join(trained, frozen)):
        return

    @jax.jit
    def after_a_call(trained: PyTree, X: PyTree, key: Array | None) -> list[Array]:
        params = static.join(trained, frozen)
        static.function(params, X, *([key] * static.takes_key))
        return _streams(params)

    keys = [None, None] if key is None else jax.random.split(key)
    each = _streams(static.join(trained, frozen)), *(after_a_call(trained, X, k) for k in keys)
    before, one, other = (np.concatenate([np.ravel(x) for x in found]) for found in each)
    if (one != before).any() and (one == other).all():
        raise ValueError(
            "The module draws from its own nnx.Rngs, which would give the same dropout mask at "
            "every step. Build nnx.Dropout(rate) with no rngs, pass key= to fit_predictor, and in "
            "predictor(model, X, key) call dropout(x, rngs=key, deterministic=key is None)."
        )


def _has_floating_leaf(node: PyTree) -> bool:
    arrays = (x for x in jax.tree.leaves(node) if hasattr(x, "dtype") or isinstance(x, float))
    return any(jnp.issubdtype(getattr(x, "dtype", float), jnp.floating) for x in arrays)


def _owner(node: object) -> str | None:
    """The library whose state `node` is. One that has not been imported has none."""
    nnx, equinox = sys.modules.get("flax.nnx"), sys.modules.get("equinox")
    if nnx and isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param):
        return "flax.nnx"
    if equinox and isinstance(node, equinox.nn.State | equinox.nn.StateIndex):
        return "equinox"
    return None


def _streams(params: PyTree) -> list[Array]:
    """The keys and counters of the NNX streams, as integers."""
    nodes = jax.tree.leaves(params, is_leaf=lambda x: bool(_owner(x)))
    leaves = jax.tree.leaves([x for x in nodes if _owner(x) == "flax.nnx"])
    return [
        jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        for x in leaves
        if hasattr(x, "dtype")
    ]
