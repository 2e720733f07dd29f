"""Cases that a fit leaves out for a missing value, but that an attributable fraction counts."""

from typing import NamedTuple

import numpy as np

from jclogit.data.arrays import Either
from jclogit.data.matrix import Matrix
from jclogit.data.rows import Rows
from jclogit.data.strata import Strata


class Lost(NamedTuple):
    """One entry for each incomplete row that has a case."""

    rows: np.ndarray
    X: Either
    case_count: np.ndarray
    freq_weight: np.ndarray  # 0 where missing, as is the sampling weight
    sampling_weight: np.ndarray
    stratum: np.ndarray  # an index into the strata; past their end if no complete row remains
    cluster: np.ndarray | None  # keys, comparable with those of the strata

    @classmethod
    def of(cls, X: Matrix, rows: Rows, strata: Strata) -> "Lost":
        is_lost = ~strata.complete() & (rows.y > 0)
        if rows.excluded is not None:
            is_lost &= ~rows.excluded
        indices = np.flatnonzero(is_lost)

        def get_weight(name: str) -> np.ndarray:
            if name not in rows.numbers:
                return np.ones(len(indices))
            return np.nan_to_num(rows.numbers[name][indices])

        # Strata are in the order of their keys.
        fitted_keys = rows.strata.keys[strata.rows(strata.start)]
        keys = rows.strata.keys[indices]
        absent_index = len(strata) + np.unique(keys, return_inverse=True)[1]
        is_fitted = np.isin(keys, fitted_keys)
        return cls(
            rows=indices,
            X=X.rows(indices),
            case_count=rows.y[indices],
            freq_weight=get_weight("freq_weights"),
            sampling_weight=get_weight("sampling_weights"),
            stratum=np.where(is_fitted, np.searchsorted(fitted_keys, keys), absent_index),
            cluster=None if rows.cluster is None else rows.cluster.keys[indices],
        )

    @property
    def cases(self) -> np.ndarray:
        """The weighted number of cases."""
        return self.case_count * self.freq_weight * self.sampling_weight
