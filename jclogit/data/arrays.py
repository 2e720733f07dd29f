"""Functions that take NumPy's, JAX's and SciPy's arrays alike, and what sparse ones lack.

SciPy is imported only once there is a sparse array, which spares other fits its import.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jclogit.aliases import AnyArray, sparray

Either: TypeAlias = np.ndarray | sparray


def is_sparse(x: Either) -> TypeGuard[sparray]:
    return hasattr(x, "tocsr")


def namespace(x: AnyArray) -> AnyArray:
    return jnp if isinstance(x, jax.Array) else np


def dense(x: Either) -> np.ndarray:
    return x.toarray() if is_sparse(x) else x


def csr(*args: object, **options: object) -> sparray:
    from scipy.sparse import csr_array

    return csr_array(*args, **options)


def side_by_side(parts: Sequence[Either]) -> sparray:
    from scipy.sparse import hstack

    parts = [csr(part, dtype=np.float64) for part in parts]
    return parts[0] if len(parts) == 1 else hstack(parts, format="csr")


def sums_by(group: np.ndarray, count: int, weight: np.ndarray | float = 1.0) -> sparray:
    """The matrix `[count, rows]` that adds up the weighted rows of each group."""
    weight = np.array(np.broadcast_to(weight, group.shape), float)
    return csr((weight, group, np.arange(len(group) + 1)), (len(group), count)).T.tocsr()


def row_products(a: sparray, b: sparray) -> sparray:
    """Every column of `a` times every column of `b`, with those of `a` changing fastest."""
    partners = np.repeat(np.diff(b.indptr), np.diff(a.indptr))  # for each entry of `a`
    edges = np.append(0, np.cumsum(partners))
    first = np.repeat(b.indptr[:-1], np.diff(a.indptr)) - edges[:-1]
    of_b = np.arange(edges[-1]) + np.repeat(first, partners)
    values = np.repeat(a.data, partners) * b.data[of_b].astype(float)
    columns = np.repeat(a.indices, partners) + b.indices[of_b].astype(np.int64) * a.shape[1]
    return csr((values, columns, edges[a.indptr]), (a.shape[0], a.shape[1] * b.shape[1]))


def quadratic_forms(rows: Either, matrix: np.ndarray) -> np.ndarray:
    """`x @ matrix @ x` for each of `rows`."""
    if isinstance(rows, np.ndarray):
        return np.einsum("pr,pr->r", matrix @ rows.T, rows.T)
    return row_products(rows := csr(rows), rows) @ matrix.ravel()


def gram(rows: Either) -> np.ndarray:
    """`rows.T @ rows`. A dense product is some hundred times as fast for each term."""
    if is_sparse(rows) and rows.nnz > 0.1 * np.prod(rows.shape):
        rows = dense(rows)
    return dense(rows.T @ rows)


def weighted_sum(weights: np.ndarray, rows: Either) -> np.ndarray:
    """`weights @ rows`, without the threads of BLAS, which would contend with our own."""
    return np.einsum("p,pr", weights, rows) if isinstance(rows, np.ndarray) else weights @ rows


def aligned_zeros(count: int, shape: tuple[int, ...], dtype: np.dtype) -> Iterator[np.ndarray]:
    """Arrays that JAX can use on the CPU without a copy, cut from one block for huge pages."""
    size = math.prod(shape) * dtype.itemsize
    stride = -(-size // 64) * 64
    block = np.zeros(count * stride + 64, np.uint8)
    first = -block.ctypes.data % 64
    for start in range(first, first + count * max(stride, 1), max(stride, 1)):
        yield block[start : start + size].view(dtype).reshape(shape)
