"""From the caller's `[..., n]`, broadcast and perhaps sharded, to the kernels' `[n, S]`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jclogit.aliases import PyTree
from jclogit.kernels.sharding import by_shard, varying


def over_strata(function: Callable[..., PyTree], **given: Array | None) -> PyTree:
    """Call `function` on each device's strata, with the arrays that are given, less `where`.

    `eta` and `other` come in at least float32 and with `-inf` on padding, and `y` with 0 there.
    `m` comes as `[S]`, and `key` as one for each stratum. Each result is `[S]` or `[n, S]`.
    """
    key = given.pop("key", None)
    arrays = {name: jnp.asarray(x) for name, x in given.items() if x is not None}
    *batch, n = shape = _common_shape(arrays)
    arrays = {name: x[..., None] if name == "m" else x for name, x in arrays.items()}
    if key is not None:
        arrays |= {"key": key, "place": _places(key, shape, arrays)}
    aligned = (jnp.expand_dims(x, range(len(shape) - x.ndim)) for x in arrays.values())

    def on_one_device(*values: Array) -> PyTree:
        own = np.broadcast_shapes(*(x.shape[:-1] for x in values))
        results = function(**_for_kernels(dict(zip(arrays, values)), (*own, n)))
        return jax.tree.map(
            lambda x: x.reshape(own) if x.ndim == 1 else x[:n].T.reshape(*own, n), results
        )

    return by_shard(on_one_device, len(batch), *aligned)


def working_dtype(x: Array) -> np.dtype:
    """The dtype of results: that of `x`, but floating and at least 32 bits."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.result_type(float)
    return x.dtype if x.dtype.itemsize >= 4 else np.dtype(np.float32)


def _common_shape(arrays: dict[str, Array]) -> tuple[int, ...]:
    """The shape `[..., n]` to which all the arguments broadcast, in all but their rows."""
    if arrays["eta"].ndim == 0:
        raise ValueError("eta needs at least one axis: its last one holds a stratum's rows.")
    given = {name: x.shape for name, x in arrays.items()}
    shapes = ", ".join(f"{name} is {shape}" for name, shape in given.items())
    # A scalar `where` can only mean every row or none.
    per_row = [s for name, s in given.items() if name != "m" and (s or name != "where")]
    if len({shape[-1:] for shape in per_row}) > 1:
        raise ValueError(
            f"The last axis holds a stratum's rows, and must have one length: {shapes}. Drop a "
            "last axis of length 1, such as Dense(1) gives, with x[..., 0]."
        )
    try:
        return np.broadcast_shapes(*((*s, 1) if name == "m" else s for name, s in given.items()))
    except ValueError:
        raise ValueError(
            f"The shapes do not fit together: {shapes}. Rows lie along the last axis, "
            "and m has one value per stratum."
        ) from None


def _places(key: Array, shape: tuple[int, ...], arrays: dict[str, Array]) -> Array:
    """Each stratum's number, `[..., 1]`. Shards of `shard_map` that share the key count on."""
    count = int(np.prod(shape[:-1]))
    places = jnp.arange(count, dtype=jnp.uint32).reshape(*shape[:-1], 1)
    if sharing := tuple(name for name in varying(arrays) if name not in varying(key)):
        places += lax.axis_index(sharing).astype(jnp.uint32) * np.uint32(count)
    return places


def _for_kernels(arrays: dict[str, Array], shape: tuple[int, ...]) -> dict[str, Array]:
    def per_stratum(x: Array) -> Array:
        return jnp.broadcast_to(x[..., 0], shape[:-1]).ravel()

    def per_row(x: Array, fill: float) -> Array:
        x, padding = jnp.broadcast_to(x, shape), jnp.array(fill, x.dtype)
        if "where" in arrays:
            x = jnp.where(arrays["where"].astype(bool), x, padding)
        if shape[-1] == 0:
            x = jnp.full_like(x, fill, shape=(*shape[:-1], 1))
        return x.reshape(-1, x.shape[-1]).T

    odds: list[str] = [name for name in ("eta", "other") if name in arrays]
    dtype = np.result_type(*(working_dtype(arrays[name]) for name in odds))
    ready = {name: per_row(lax.convert_element_type(arrays[name], dtype), -np.inf) for name in odds}
    if "y" in arrays:
        ready["y"] = per_row(arrays["y"], 0)
    if "m" in arrays:
        ready["m"] = per_stratum(lax.stop_gradient(arrays["m"]))
    if "key" in arrays:
        fold = jax.vmap(jax.random.fold_in, (None, 0))
        ready["key"] = fold(arrays["key"].reshape(()), per_stratum(arrays["place"]))
    return ready
