"""Get the covariates to where their tiles will be packed: an accelerator, if they fit on it."""

from dataclasses import replace
from functools import partial
from threading import Lock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jclogit.data import arrays
from jclogit.data.arrays import side_by_side
from jclogit.data.matrix import Matrix
from jclogit.settings import own_settings
from jclogit.streams import map_in_streams
from jclogit.tiles.entries import Split
from jclogit.tiles.gathering import Sent
from jclogit.tiles.hardware import Hardware
from jclogit.tiles.residence import make_room

_CHUNK_BYTES = 2**25


def sent(X: Matrix, hardware: Hardware) -> Matrix:
    """In their own dtype, and unchecked. Centring needs float64, which a TPU leaves to the host."""
    if hardware.shares_memory or hardware.dtype != np.float64 or X.sparse.any():
        return X.on_host()
    device, raw = hardware.devices[0], sum(part.nbytes for part in X.parts)
    with own_settings(device):
        if X.on_device:
            # Its one shard has shed the type of any explicit mesh.
            moved = (jax.device_put(part, device).addressable_data(0) for part in X.parts)
            return replace(X, parts=tuple(moved))
        tiles = 12 * len(X) * len(X.names)  # with their centres and some padding
        if hardware.mesh is not None or not make_room(hardware, raw + tiles):
            return X
        return replace(X, parts=tuple(in_chunks(part, device) for part in X.parts))


def sent_split(split: Split | None, hardware: Hardware) -> Sent | None:
    """The same for columns of which some are sparse; None if they are to be packed on the host."""
    if split is None or hardware.shares_memory or hardware.dtype != np.float64:
        return None
    if hardware.mesh is not None or split.X_sparse.position is not None:
        return None
    needed = 80 * split.X_sparse.nonzeros.sum() + 20 * len(split.X_dense) * len(split.dense)
    if not make_room(hardware, needed):
        return None
    (matrix := side_by_side(split.X_sparse.parts)).sort_indices()
    dense = tuple(map(arrays.dense, split.X_dense.parts))
    with own_settings(device := hardware.devices[0]):
        whole = Sent(dense, (matrix.data, matrix.indices, matrix.indptr), split[:2])
        return jax.tree.map(partial(in_chunks, device=device), whole) if matrix.nnz else None


def in_chunks(part: np.ndarray, device: jax.Device) -> Array:
    """A single transfer would need a copy of it all in the host's pinned memory."""
    dtype = part.dtype.newbyteorder("=") if part.dtype.itemsize <= 8 else np.dtype(float)
    if part.nbytes <= _CHUNK_BYTES:
        return jax.device_put(np.array(part, dtype), device)
    step, lock = _CHUNK_BYTES // part[0].nbytes + 1, Lock()
    whole = jnp.empty(part.shape, dtype, device=device)

    def send(first: int) -> None:
        nonlocal whole
        first = min(first, len(part) - step)  # the last overlaps, to have the same shape
        with own_settings(device):
            chunk = jax.device_put(np.asarray(part[first : first + step], dtype), device)
            chunk.block_until_ready()
            with lock:
                whole = _written(whole, chunk, first)

    map_in_streams(send, range(0, len(part), step))  # one alone fills a fifth of the link
    return whole


@partial(jax.jit, donate_argnums=0)
def _written(whole: Array, chunk: Array, first: int) -> Array:
    return lax.dynamic_update_slice_in_dim(whole, chunk, first, 0)
