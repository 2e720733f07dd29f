"""The host's linear algebra between passes over the data."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock

import numpy as np
from threadpoolctl import ThreadpoolController

_LARGE = 256  # columns, from which Cholesky's method pays for importing SciPy's
_THREADED = range(32, 2000)  # columns for which BLAS would start threads that gain little

_limit_lock = Lock()


def positive_inverse(matrix: np.ndarray) -> np.ndarray:
    """Of a symmetric matrix. It may raise `LinAlgError` if that is not positive definite."""
    if len(matrix) < _LARGE:
        with serial_blas(len(matrix)):
            return np.linalg.inv(matrix)
    from scipy.linalg import lapack

    with serial_blas(len(matrix)):
        root, failed = lapack.dpotrf(matrix.T)
        if failed or not np.isfinite(root.diagonal()).all():
            raise np.linalg.LinAlgError("not positive definite")
        half = lapack.dpotri(root, overwrite_c=True)[0]
    half.flat[:: len(half) + 1] /= 2
    return half + half.T


def rough_solver(
    information: np.ndarray, inflation: float
) -> Callable[[np.ndarray], np.ndarray] | None:
    """Multiplies by its inverse; None if the earlier columns inflate one's variance that much."""
    with np.errstate(all="ignore"):
        try:
            root = np.linalg.cholesky(information)
        except np.linalg.LinAlgError:
            return None
        if not (information.diagonal() / root.diagonal() ** 2 < inflation).all():
            return None
    if len(root) < _LARGE:
        scale = np.sqrt(information.diagonal())
        inverse = np.linalg.inv(root / scale[:, None]) / scale
        return lambda gradient: inverse @ gradient @ inverse
    from scipy.linalg.blas import dtrsv

    return lambda gradient: dtrsv(root.T, dtrsv(root.T, gradient, trans=1))


@contextmanager
def serial_blas(p: int) -> Iterator[None]:
    """BLAS's threads spin for a while after each call, on the cores that the next pass needs.

    The limit applies to the whole process, and only the thread that set it can release it. So one
    thread holds it at a time, and the others run under that limit or none, without waiting.
    """
    if p not in _THREADED or not _limit_lock.acquire(blocking=False):
        yield
        return
    try:
        with _pools("scipy.linalg" in sys.modules).limit(limits=1):
            yield
    finally:
        _limit_lock.release()


@cache
def _pools(with_scipy: bool) -> ThreadpoolController:
    """SciPy brings its own BLAS, which can be found only once it is loaded."""
    return ThreadpoolController().select(user_api="blas")
