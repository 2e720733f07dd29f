"""Which columns vary within strata, in a way that earlier columns do not.

This works on a QR factor of the within-stratum differences. The information would square their
condition number, and could not tell a nearly collinear column from a collinear one.
"""

import zlib
from typing import NamedTuple

import numpy as np

from jclogit.aliases import sparray
from jclogit.data.arrays import Either, csr, dense, is_sparse, namespace
from jclogit.data.matrix import Matrix, noise_level
from jclogit.data.strata import Strata
from jclogit.tiles.hardware import Computation
from jclogit.tiles.tile import Sheet
from jclogit.tiles.tiles import Tiles

# Arithmetic on larger numbers, as in standardizing a calendar year, leaves this much behind.
_COLLINEAR = 1e-11
_BLOCK = 64
_SKETCHED = 8  # the sums that each sparse row goes into
_FLOAT32 = 2 * float(np.finfo(np.float32).eps)  # its own rounding, and that of its text


class Space(NamedTuple):
    """The identified columns, and the combinations that the likelihood cannot see."""

    kept: np.ndarray  # column numbers
    null: np.ndarray  # [p, dropped]
    whitening: np.ndarray  # [p, p]: makes the kept columns orthonormal, or if sparse roughly so
    inflation: float  # the largest variance inflation factor among them


class _Differences(NamedTuple):
    R: np.ndarray  # rows with the same cross-products as the differences
    noise: np.ndarray  # [p]: the length of each column, and so of its rounding error
    rows: int


def exact_tiles(
    X: Matrix,
    strata: Strata,
    computation: Computation,
    *,
    stored: bool = False,
    sparse: bool = True,
) -> Tiles:
    """In float64 and in the user's columns."""
    computation = computation._replace(dtype=np.dtype(float))
    return Tiles.pack(X, strata, computation, stored=stored, sparse="paired" if sparse else "never")


def identify(
    exact: Tiles, X: Matrix, tolerated: float = 0, order: np.ndarray | None = None
) -> Space:
    """Keep each column that the kept ones before it in `order` do not determine.

    Sparse columns are whitened only if their variance inflation is beyond `tolerated`.
    """
    level, p = noise_level(X.eps), exact.p
    nothing = _Differences(np.zeros((0, p)), np.zeros(p), 0)
    found = exact.reduce(_added if exact.sparse else _merge, differences, level)
    R, noise, rows = _merge(nothing, found or nothing)
    norm = _norm(R, axis=0)
    unit = np.where(norm > 0, norm, 1)
    R, (coarse, whole) = R / unit, exact.greatest(~_float32_like(X, exact.strata)) == 0
    rough = (
        noise * np.where(coarse & ~whole, np.maximum(level, _FLOAT32), level) / unit + _COLLINEAR
    )
    noise = noise * level / unit + _COLLINEAR

    # Gram-Schmidt in that order, keeping `inverse` such that R[:, kept] @ inverse = Q.
    Q, inverse = np.zeros((p, len(R))), np.zeros((p, p))
    kept: list[int] = []
    null = {}
    order = np.arange(p) if order is None else order

    def projected(rest: np.ndarray, combination: np.ndarray, first: int) -> None:
        """Take the basis from `first` on out of rows `rest`, which are those combinations."""
        basis = Q[first : len(kept)]
        along = rest @ basis.T
        along += (rest - along @ basis) @ basis.T
        rest -= along @ basis
        combination -= along @ inverse[first : len(kept)]

    for position, j in enumerate(order.tolist()):
        if position % _BLOCK == 0:  # matrix products do most of the work, for a block at once
            block = order[position : position + _BLOCK]
            rests = R[:, block].T.copy()
            combinations = 1.0 * (block[:, None] == np.arange(p))
            first = len(kept)
            projected(rests, combinations, 0)
        rest = rests[position % _BLOCK]
        combination = combinations[position % _BLOCK]
        before = np.linalg.norm(rest)
        projected(rest, combination, first)
        if np.linalg.norm(rest) < 1e-3 * before:  # what is left may be the earlier blocks' rounding
            projected(rest, combination, 0)
        size = float(np.linalg.norm(rest))
        part = abs(combination) > 1e-3
        error = abs(combination) @ (rough if (coarse | whole)[part].all() else noise)
        if size <= min(error, 0.5):
            needed = abs(combination) > min(100 * max(size, _COLLINEAR), 1e-3)
            null[j] = np.where(needed, combination, 0) / unit
        else:
            Q[len(kept)], inverse[len(kept)] = rest / size, combination / size
            kept.append(j)
    whitening = np.diag(np.sqrt(rows) / unit)
    # Whitening fills a sparse column in, so it is only scaled unless it needs more.
    pivots = inverse[np.arange(len(kept)), kept] ** 2
    mixed = np.flatnonzero(~(exact.sparse & X.sparse[kept] & (pivots < tolerated)))
    whitening[:, np.array(kept, int)[mixed]] = (inverse[mixed] * np.sqrt(rows) / unit).T
    inflation = float(np.sum(inverse**2, axis=0).max(initial=1))
    null_vectors = np.reshape([null[j] for j in sorted(null)], (len(null), p)).T
    return Space(np.sort(np.array(kept, int)), null_vectors, whitening, inflation)


def _float32_like(X: Matrix, strata: Strata) -> np.ndarray:
    """`[2, p]`: whether each column could have been float32, since widened or written as text of
    up to nine digits; and whether it holds whole numbers, which rounding would have left alone."""
    count = int(strata.size.sum())
    values = X.take(strata.rows(np.linspace(0, count - 1, min(count, 400)).astype(int)))
    with np.errstate(all="ignore"):
        values = values.astype(float)
        rounded = values.astype(np.float32).astype(float)
        like = np.isclose(rounded, values, rtol=1e-14, atol=0)
        for digits in range(6, 10):
            scale = 10.0 ** (digits - 1 - np.floor(np.log10(abs(values))))
            like |= np.isclose(np.rint(rounded * scale) / scale, values, rtol=1e-14, atol=0)
    return np.stack([like.all(1), (values == np.rint(values)).all(1)])


def differences(sheet: Sheet, level: np.ndarray) -> _Differences:
    """Rows less their stratum's first, with mere rounding set to zero."""
    xp, strata, mask = namespace(sheet.mask), sheet.mask.shape[1], sheet.mask[1:].ravel()
    later = sheet._replace(mask=sheet.mask[1:])
    X, centre = sheet.X[:, strata:] - later.spread(sheet.X[:, :strata]), later.spread(sheet.centre)
    X = X * (abs(X) > level[:, None] * abs(centre)) * mask
    noise = xp.hypot(_norm(centre * mask, axis=1), _norm(X, axis=1))
    return _Differences(
        _sketch(X) if is_sparse(X) else xp.linalg.qr(X.T, mode="r"), noise, mask.sum()
    )


def _sketch(X: sparray) -> np.ndarray:
    """Random signed sums of the rows `X.T`, about twice as many as there are columns.

    Factoring sparse rows would fill them in. These sums keep every exact dependence, and every
    other combination's length to within a small factor, which is all that the thresholds need.
    """
    (p, rows), X = X.shape, X.tocsr()
    # Tiles' sketches are added up, so tiles that mirror each other must get different signs.
    generator = np.random.default_rng([zlib.crc32(x) for x in (X.data, X.indices, X.indptr)])
    height = p // 4 + 32
    drawn = generator.integers(2 * height, size=(rows, _SKETCHED), dtype=np.int32)
    signs, into = (drawn % 2 * 2 - 1) / _SKETCHED**0.5, drawn // 2 + height * np.arange(_SKETCHED)
    edges = np.arange(rows + 1) * _SKETCHED
    return dense(X @ csr((signs.ravel(), into.ravel(), edges), (rows, height * _SKETCHED))).T


def _added(a: _Differences, b: _Differences) -> _Differences:
    return _Differences(a.R + b.R, np.hypot(a.noise, b.noise), a.rows + b.rows)


def _merge(a: _Differences, b: _Differences) -> _Differences:
    R = np.asarray(np.linalg.qr(np.concatenate([a.R.T, b.R.T], axis=1).T, mode="r"))
    return _Differences(R, np.hypot(a.noise, b.noise), a.rows + b.rows)


def _norm(x: Either, axis: int) -> np.ndarray:
    """Euclidean norms that neither overflow nor underflow."""
    if not x.shape[axis]:
        return np.zeros(x.shape[1 - axis])
    xp = namespace(x)
    top = xp.maximum(dense(abs(x).max(axis)).ravel(), np.finfo(float).tiny)
    return xp.sqrt(((x * xp.expand_dims(1 / top, axis)) ** 2).sum(axis)) * top
