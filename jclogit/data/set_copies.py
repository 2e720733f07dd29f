"""Strata that are copies of one set of days, as `case_crossover(keep=)` makes them.

Whatever moves a day's counts moves them in every copy, so copies are not independent. Their labels
record this, because labels survive files, other frame libraries and the array interface.
"""

import re
from dataclasses import replace

import numpy as np

from jclogit.aliases import Series
from jclogit.data.strata import Strata

_SEPARATOR = " copy "
_LABEL = re.compile(rf"\d+{_SEPARATOR}\d+")


def format_copy_labels(originals: np.ndarray, copies: np.ndarray) -> Series:
    """Return labels such as `17 copy 3`, from the numbers of the original sets and the copies."""
    import pyarrow as pa
    import pyarrow.compute as pc

    parts = (pa.array(numbers).cast(pa.string()) for numbers in (originals, copies))
    return pc.binary_join_element_wise(*parts, _SEPARATOR).to_pandas()


def find_original_sets(strata: Strata) -> np.ndarray | None:
    """Return the label of each stratum's original set, or None if the strata are not copies."""
    for labels in strata.labels:
        if len(labels) and _LABEL.fullmatch(str(labels[0])):
            import pandas as pd

            return pd.Series(labels).astype(str).str.partition(_SEPARATOR)[0].to_numpy()
    return None


def cluster_copies(strata: Strata) -> Strata:
    """Return `strata` with each set's copies as one cluster, unless coarser clusters were given."""
    originals = find_original_sets(strata)
    if originals is None:
        return strata
    if strata.cluster is not None and strata.units()[1] < strata.used.sum():
        return strata
    cluster = np.unique(originals, return_inverse=True)[1]
    return replace(strata, cluster=cluster, cluster_labels=(originals,), row_cluster=None)
