"""Covariates whose slopes differ between groups of whole strata."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jclogit.aliases import Index, Labels, Name
from jclogit.data.labels import Keys, read_labels
from jclogit.data.limits import check_memory
from jclogit.data.matrix import Matrix
from jclogit.data.strata import Strata
from jclogit.errors import listing

MOST_SLOPES = 20


class Request(NamedTuple):
    """Random slopes on some of an array's columns."""

    columns: Name | Sequence[Name]
    groups: Labels
    correlated: bool

    def numbers(self, names: tuple[Name, ...]) -> tuple[int, ...]:
        given = np.array(self.columns, object, ndmin=1)
        known = dict[Name, int](enumerate(range(len(names)))) | {
            name: j for j, name in enumerate(names)
        }
        each = given.tolist()
        if given.ndim > 1 or any(isinstance(x, bool) or x not in known for x in each):
            raise ValueError(f"random must list columns of X, by number or among {listing(names)}.")
        return tuple(known[x] for x in each)


class Layout(NamedTuple):
    names: tuple[Name, ...]
    blocks: tuple[int, ...]  # slopes with the same number may be correlated
    labels: Index  # the groups', sorted

    def find(self, groups: Labels, count: int) -> np.ndarray:
        """The numbers of new rows' groups, with -1 for a new one."""
        keys = read_groups(groups, count)
        if len(keys.labels) != self.labels.nlevels:
            raise ValueError(
                f"The groups were fitted with {self.labels.nlevels} columns of labels."
            )
        _, first, each = np.unique(keys.keys, return_index=True, return_inverse=True)
        number = self.labels.get_indexer(labels := _index(keys, first))
        if (number < 0).any():
            is_variant = _fold_spelling(labels).isin(_fold_spelling(self.labels)) & (number < 0)
            if is_variant.any():
                raise ValueError(
                    f"The group {labels[is_variant].tolist()[0]!r} was fitted in another spelling "
                    f"or type, as are {listing(map(repr, self.labels.tolist()), 3)}. Write it the "
                    "same way."
                )
        return number[each]


@dataclass(frozen=True)
class Random:
    Z: np.ndarray  # [rows, q], a copy
    eps: np.ndarray
    layout: Layout
    group: np.ndarray  # [strata]

    @classmethod
    def of(
        cls, strata: Strata, Z: Matrix, blocks: Sequence[int], groups: Keys, name: str
    ) -> "Random":
        if not 0 < len(Z.names) <= MOST_SLOPES or len(set(Z.names)) < len(Z.names):
            raise ValueError(
                f"There must be 1 to {MOST_SLOPES} random slopes, each given once, and these are "
                f"{listing(Z.names) or 'none'}."
            )
        keys, split = strata.constant(groups.keys)
        if split is not None:
            raise ValueError(
                f"Stratum {strata.label(split)} has rows of several groups ({name}), and a group "
                "that splits a stratum cannot be fitted. If the strata's labels start again in "
                "each group, give both as the strata, as in strata(animal, step)."
            )
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        labels = _index(groups, strata.rows(strata.start[first]))
        rank = labels.factorize(sort=True)[0]
        labels = labels[np.argsort(rank)]
        check_memory(8 * len(Z) * len(Z.names), "Keeping the random slopes' covariates")
        layout = Layout(
            Z.names, tuple(blocks), labels.rename(name) if labels.nlevels == 1 else labels
        )
        return cls(np.array(Z.dense().T, float, order="C"), Z.eps, layout, rank[group])

    def by_row(self, strata: Strata) -> tuple[np.ndarray, np.ndarray]:
        """The covariates, and the groups."""
        return self.Z, strata.spread(self.group)

    def matrix(self, chosen: np.ndarray) -> Matrix:
        return Matrix((self.Z,), self.layout.names, self.eps).select(chosen)


def read_groups(groups: Labels, count: int) -> Keys:
    if len((keys := read_labels(groups, "groups")).keys) != count:
        raise ValueError(f"X has {count:,} rows but groups has {len(keys.keys):,}.")
    return keys


def _index(keys: Keys, rows: np.ndarray) -> Index:
    import pandas as pd

    from jclogit.data.text import widen_floats

    parts = [column.take(rows) for column in keys.labels]
    parts = [widen_floats(part) if part.dtype == np.float32 else part for part in parts]
    return pd.Index(parts[0]) if len(parts) == 1 else pd.MultiIndex.from_arrays(parts)


def _fold_spelling(labels: Index) -> Index:
    import pandas as pd

    from jclogit.data.text import fold_spelling

    parts = []
    for level in range(labels.nlevels):
        texts = [str(x).removesuffix(" 00:00:00") for x in labels.get_level_values(level)]
        parts.append(fold_spelling(texts).to_pylist())
    return pd.MultiIndex.from_arrays(parts)
