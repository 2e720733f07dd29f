"""Label results: arrays in give arrays out, and frames give pandas objects."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from jclogit.aliases import DataFrame, Index, Labelled, Name
from jclogit.data.strata import Strata
from jclogit.estimation.reference import two_sided
from jclogit.inference.combinations import Combinations
from jclogit.inference.projection import Projection
from jclogit.inference.wald import Test

Names: TypeAlias = Sequence[Name] | Index | None

LIMITS = ["estimate", "std_error", "lower", "upper"]


def label(values: np.ndarray, labelled: bool, index: Names, columns: Names = None) -> Labelled:
    if not labelled:
        return values
    import pandas as pd

    index = list(index) if isinstance(index, tuple) else index
    if values.ndim == 1:
        return pd.Series(values, index, copy=False)
    return pd.DataFrame(values, index, None if columns is None else list(columns), copy=False)


def strata_index(strata: Strata) -> Index:
    import pandas as pd

    parts = [column[strata.used] for column in strata.labels]
    return (
        pd.Index(parts[0], name="stratum") if len(parts) == 1 else pd.MultiIndex.from_arrays(parts)
    )


def ratio_name(counts: bool) -> str:
    return "rate_ratio" if counts else "odds_ratio"


def estimates(
    rows: Combinations | Projection, alpha: float, index: Names, counts: bool | None
) -> DataFrame:
    """The table of coefficients or contrasts; with their ratios, unless `counts` is None.

    The statistic is named `z`, or `t` beside a column `df` if any degrees of freedom are finite.
    """
    limits, ratio = rows.limits(alpha), ratio_name(bool(counts))
    with np.errstate(over="ignore"):
        ratios = np.exp(np.column_stack([rows.estimate, limits]))
    statistics = rows.statistics()
    values = [rows.estimate, rows.error, statistics, two_sided(statistics, rows.df), limits, ratios]
    names = f"estimate std_error z pvalue lower upper {ratio} {ratio}_lower {ratio}_upper".split()
    table: DataFrame = label(np.column_stack(values), True, index, names)
    table = table.iloc[:, :6].copy() if counts is None else table
    if np.isinf(rows.df).all():
        return table
    table = table.rename(columns={"z": "t"})
    return table.assign(df=np.where(np.isnan(rows.error), np.nan, rows.df))


def tests(results: dict[Name, Test]) -> DataFrame:
    import pandas as pd

    table = pd.DataFrame(list(results.values()), pd.Index(list(results), name="term"), Test._fields)
    denominators = [test.df_denom for test in results.values()]
    return table if np.isinf(denominators).all() else table.assign(df_denom=denominators)
