"""A digest of fixed size that tells imputations of one data set from different data sets.

Imputations have the same strata and totals, which a checksum compares, and most of their covariate
values in common, which a similarity hash compares. The hash has the signs of random projections of
the strata's case-control differences, so two data sets whose differences have the correlation `r`
agree in a fraction `1 - arccos(r) / pi` of the bits. Neither depends on the order of the rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jclogit.data.arrays import dense, sums_by
from jclogit.data.strata import Strata
from jclogit.estimation.fitted import FittedData

_BIT_COUNT = 1024
# Independent data sets have a correlation of 0, and imputations at least their observed fraction.
_MIN_CORRELATION = 0.25
_HALF_OBSERVED_AGREEMENT = 2 / 3
_MAX_COMPARED_ROWS = 5_000
_MIN_SHARED_FRACTION = 0.2  # of the distinct values


class RowDigest(NamedTuple):
    checksum: int
    bits: bytes
    bit_count: int  # how many of the bits are in use
    stratum_count: int

    def truncate(self) -> "RowDigest":
        """Keep at most one bit per two strata, which is too few to encode their values."""
        bit_count = min(self.bit_count, (self.stratum_count + 1) // 2)
        bits = _unpack_bits(self) * (np.arange(_BIT_COUNT) < bit_count)
        return self._replace(bits=np.packbits(bits).tobytes(), bit_count=bit_count)


def compute_row_digest(data: FittedData) -> RowDigest:
    """Return the digest of the informative strata, summed over any other processes."""
    from scipy.fft import dct

    strata = data.strata
    tiles = data.full.tiles
    label_hash = _hash_columns(strata.labels)
    stratum_hash = _hash_columns([label_hash, strata.people, strata.cases])
    # Sums of 24-bit parts are exact, whichever way the processes add them.
    checksum = tiles.total(np.sum(stratum_hash[strata.used] >> 40, dtype=np.int64))

    # A count sketch: each stratum adds its signed difference to one bucket.
    bucket = (label_hash % _BIT_COUNT).astype(np.int32)
    sign = _to_sign(label_hash) * strata.used
    row_bucket = strata.spread(bucket)
    row_weight = strata.spread(sign) * _centre_outcome(strata)
    sketch = np.zeros((_BIT_COUNT, len(data.eps)))
    total = np.zeros(len(data.eps))
    row_sign = strata.spread(sign)
    for rows, block in tiles.blocks():
        sketch += dense(sums_by(row_bucket[rows], _BIT_COUNT, row_weight[rows]) @ block.T)
        total += block @ (row_weight[rows] * row_sign[rows])
    sketch, total, bucket_signs, stratum_count = tiles.total(
        (sketch, total, np.bincount(bucket, sign, _BIT_COUNT), np.sum(strata.used))
    )
    # The mean difference is the exposure's effect, which different sites have in common.
    sketch = (sketch - np.outer(bucket_signs, total / stratum_count))[:, data.full.free]
    sketch /= np.maximum(np.linalg.norm(sketch, axis=0), np.finfo(float).tiny)
    cell_hash = _hash_columns([np.arange(sketch.size)]).reshape(sketch.T.shape).T
    projections = dct(np.sum(sketch * _to_sign(cell_hash), axis=1))
    # Neighbouring frequencies are correlated, so that a prefix must take scattered ones.
    order = np.argsort(_hash_columns([np.arange(_BIT_COUNT)]))
    return RowDigest(
        checksum=int(checksum),
        bits=np.packbits(projections[order] > 0).tobytes(),
        bit_count=_BIT_COUNT,
        stratum_count=int(stratum_count),
    )


def find_unrelated(digests: Sequence[RowDigest]) -> int | None:
    """Return the index of a digest whose covariates are unrelated to the others', if any is."""
    bit_count = min(digest.bit_count for digest in digests)
    signs = np.array([2.0 * _unpack_bits(digest)[:bit_count] - 1 for digest in digests])
    products = np.vecdot(signs, signs.sum(0) - signs) / (bit_count * (len(digests) - 1))
    agreement = (1 + products) / 2
    # With few strata or bits, the agreement must also be too low for a half-observed data set.
    error = np.sqrt(0.22 / bit_count + 0.75 / np.pi**2 / digests[0].stratum_count)
    threshold = min(1 - np.arccos(_MIN_CORRELATION) / np.pi, _HALF_OBSERVED_AGREEMENT - 2 * error)
    return int(agreement.argmin()) if agreement.min() < threshold else None


def find_disjoint(fits: Sequence[FittedData]) -> int | None:
    """Return the index of a fit that has almost none of the first one's covariate values, if any.

    The hash cannot tell a few strata from chance, but imputations repeat their observed values
    exactly. Larger studies are left to the hash.
    """
    if fits[0].strata.size.sum() > _MAX_COMPARED_ROWS or fits[0].full.tiles.sparse:
        return None
    first, *others = (np.hstack([dense(x) for _, x in fit.full.tiles.blocks()]) for fit in fits)
    rounding = 16 * np.finfo(fits[0].full.dtype).eps
    for index, other in enumerate(others, 1):
        is_shared = []
        for column in fits[0].full.free:
            tolerance = rounding * abs(first[column]).max()
            known = np.append(np.sort(first[column]), np.inf)
            values = np.unique(other[column])
            is_shared.extend(
                known[np.searchsorted(known, values - tolerance)] <= values + tolerance
            )
        if is_shared and np.mean(is_shared) < _MIN_SHARED_FRACTION:
            return index
    return None


def _centre_outcome(strata: Strata) -> np.ndarray:
    expected = strata.spread(strata.cases / np.maximum(strata.people, 1))
    return strata.y - (expected if strata.trials is None else expected * strata.trials)


def _hash_columns(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return a 64-bit hash of each row, which is the same for 1 and 1.0."""
    import pandas as pd

    frame = pd.DataFrame(dict(enumerate(columns)))
    numeric = dict.fromkeys(frame.select_dtypes(["number", "bool"]).columns, float)
    return np.asarray(pd.util.hash_pandas_object(frame.astype(numeric), index=False))


def _to_sign(hashes: np.ndarray) -> np.ndarray:
    return 2.0 * (hashes >> 63) - 1


def _unpack_bits(digest: RowDigest) -> np.ndarray:
    return np.unpackbits(np.frombuffer(digest.bits, np.uint8))
