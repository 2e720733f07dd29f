"""Which values of a data column are compared within strata.

Conditioning removes whatever is constant within a stratum. So the effect of changing a column from
one value to another is identified only if a chain of informative strata links the two values,
whichever terms the model has.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from jclogit.data.matrix import eps_of, noise_level
from jclogit.data.strata import Strata

Components = tuple[frozenset[Hashable], ...]

_FIRST_CHUNK_STRATA = 256


@dataclass(frozen=True)
class Comparability:
    """The columns that have values which no stratum compares. Other columns are not listed.

    Each column maps to its sets of mutually comparable values. A number that is constant within
    every stratum has no such set.
    """

    components: Mapping[str, Components] = field(default_factory=dict)

    def is_comparable(self, name: str, values: Iterable, references: Iterable) -> np.ndarray:
        """Return whether strata link each of `values` of column `name` to its reference."""
        pairs = list(zip(values, references))
        if name not in self.components:
            return np.ones(len(pairs), bool)
        component_of = {
            value: index for index, values in enumerate(self.components[name]) for value in values
        }
        is_linked = [
            value == reference or component_of.get(value, -1) == component_of.get(reference, -2)
            for value, reference in pairs
        ]
        return np.array(is_linked, bool)

    @classmethod
    def from_parts(cls, parts: Sequence["Comparability"]) -> "Comparability":
        """Return the comparability of a study from those of its disjoint sets of strata."""
        names = set.intersection(*(set(part.components) for part in parts))
        return cls(
            {
                name: _merge_overlapping(x for part in parts for x in part.components[name])
                for name in names
            }
        )


def varies_within_strata(values: np.ndarray, strata: Strata) -> bool:
    """Return whether per-row `values` differ, beyond rounding, within any informative stratum."""
    for rows, first_rows in _iterate_row_pairs(strata):
        row_values = values[rows]
        first_values = values[first_rows]
        if values.dtype.kind == "f":
            tolerance = noise_level(np.array(eps_of(values.dtype))) * abs(first_values)
            differs = abs(row_values - first_values) > tolerance
        else:
            differs = row_values != first_values
        if differs.any():
            return True
    return False


def find_components(codes: np.ndarray, levels: Sequence[Hashable], strata: Strata) -> Components:
    """Return the sets of `levels` that informative strata link. Negative `codes` are missing."""
    components: Components = ()
    for rows, first_rows in _iterate_row_pairs(strata):
        is_link = (codes[rows] != codes[first_rows]) & (codes[rows] >= 0) & (codes[first_rows] >= 0)
        keys = codes[rows[is_link]].astype(np.int64) * len(levels) + codes[first_rows[is_link]]
        pairs = zip(*np.divmod(np.unique(keys), len(levels)))
        links = (frozenset((levels[first], levels[second])) for first, second in pairs)
        components = _merge_overlapping([*components, *links])
        if components and len(components[0]) == len(levels):
            break
    return components


def _iterate_row_pairs(strata: Strata) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows of informative strata with their strata's first rows, in growing chunks.

    The first chunk usually settles the question, so that a large study pays nothing for it.
    """
    begin = 0
    while begin < len(strata):
        end = begin + int(np.clip(begin, _FIRST_CHUNK_STRATA, 2**18))
        chosen = begin + np.flatnonzero(strata.used[begin:end])
        sizes = strata.size[chosen]
        first_positions = np.repeat(strata.start[chosen], sizes)
        offsets = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        yield strata.rows(first_positions + offsets), strata.rows(first_positions)
        begin = end


def _merge_overlapping(sets: Iterable[frozenset[Hashable]]) -> Components:
    from scipy.cluster.hierarchy import DisjointSet

    partition = DisjointSet()
    for members in sets:
        representative = next(iter(members))
        partition.add(representative)
        for member in members:
            partition.add(member)
            partition.merge(representative, member)
    return tuple(map(frozenset, partition.subsets()))
