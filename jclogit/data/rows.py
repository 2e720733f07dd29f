"""The one check of what comes per row, other than the covariates."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jclogit.aliases import Column, Index, Labels
from jclogit.data import columns, vectors
from jclogit.data.labels import Keys, read_labels
from jclogit.data.outcome import read_outcome, read_trials
from jclogit.data.strata import Strata, group, informative
from jclogit.errors import JclogitWarning, counted, warn

SEVERAL_CLUSTERS = (
    "Give one column of clusters: errors that allow for two groupings at once are not available. "
    "If one grouping lies within the other, give the outer one. If the combination is the label, "
    "make it one column, as cluster(interaction(a, b)) does."
)


class PerRow(NamedTuple):
    """The options that have a value for each row or, with a formula, name a column."""

    offset: Column | str | None = None
    freq_weights: Column | str | None = None
    sampling_weights: Column | str | None = None
    cluster: Labels | str | None = None
    trials: Column | str | None = None
    crossed: bool = False  # whether the clusters may cut across strata

    def given(self) -> dict[str, Labels | str]:
        return {name: x for name, x in zip(self._fields, self[:-1]) if x is not None}


@dataclass(frozen=True)
class Rows:
    y: np.ndarray
    trials: np.ndarray | None
    observed: bool  # whether there is a `y` at all
    unknown: np.ndarray | None  # where `y` is missing
    strata: Keys
    cluster: Keys | None
    numbers: dict[str, np.ndarray]  # the offset and the weights
    index: Index | None
    excluded: np.ndarray | None  # by the caller's own choice, or as they are `idle`
    idle: int  # rows with no time at risk, or with no people
    left_out: np.ndarray | None  # those, and the rows where any of this is missing
    crossed: bool  # whether clusters may cut across strata
    missing_cause: str = ""  # why rows were left out although none of their cells is missing

    def grouped(self, missing: np.ndarray | None) -> Strata:
        """The strata, less the rows whose covariates are `missing`."""
        left_out = columns.either(self.left_out, missing)
        strata = group(self.strata.keys, self.y, left_out, self.trials)
        for name, values in self.numbers.items():
            if (infinite := np.isinf(values) & (left_out is None or ~left_out)).any():
                raise ValueError(
                    f"{name} has an infinite value at row {infinite.argmax()} (counting from 0)."
                    + (" A row with events needs time at risk." if strata.counts else "")
                )
        first = strata.rows(strata.start)
        labels = tuple(vectors.taken(column, first) for column in self.strata.labels)
        strata = replace(strata, offset=self.numbers.get("offset"), index=self.index, labels=labels)
        if left_out is not None:
            known = columns.either(self.excluded, self.strata.missing)
            gone = self.strata.keys[left_out if known is None else left_out & ~known]
            strata = replace(strata, incomplete=np.isin(self.strata.keys[first], gone))
        if self.observed and not strata.used.all():
            self._refuse_split_strata(strata, left_out)
        if self.cluster is not None and self.crossed:
            keys = self.cluster.keys.copy()
            strata = replace(strata, cluster=_sets_of_clusters(keys, strata), row_cluster=keys)
        elif self.cluster is not None:
            labels = tuple(vectors.taken(column, first) for column in self.cluster.labels)
            strata = replace(strata, cluster=_clusters(self.cluster, strata), cluster_labels=labels)
        freq, sampling = (
            _weights(name, self.numbers[name], strata) if name in self.numbers else None
            for name in ("freq_weights", "sampling_weights")
        )
        strata = replace(strata, freq_weights=freq, sampling_weights=sampling)
        return replace(strata, used=strata.weight() > 0) if strata.weighted else strata

    def _refuse_split_strata(self, strata: Strata, left_out: np.ndarray | None) -> None:
        """Codes such as 01 and 1 may differ, but not if one alone has no case or no control."""
        texts = [column.dtype.kind in "OU" for column in strata.labels]
        if not any(texts):
            return
        from jclogit.data.text import encode_numeric_text

        loose = [encode_numeric_text(x) if flag else x for x, flag in zip(strata.labels, texts)]
        merged = np.unique(read_labels(loose, "strata").keys, return_inverse=True)[1]
        cases, size, parts = (np.bincount(merged, x) for x in (strata.cases, strata.people, None))
        suspect = ~strata.used & ((parts > 1) & informative(cases, size, strata.counts))[merged]
        if left_out is not None and suspect.any():  # then there is another reason
            keys = self.strata.keys
            suspect &= ~np.isin(keys[strata.rows(strata.start)], keys[left_out])
        for first in np.flatnonzero(suspect)[:1]:
            other = next(s for s in np.flatnonzero(merged == merged[first]) if s != first)
            raise ValueError(
                f"The strata {strata.label(int(first))!r} and {strata.label(int(other))!r} are "
                "spelled nearly alike, and the first has nothing to compare. If they are one, "
                "correct the label. If not, use x.str.encode('utf-8'), in a formula too."
            )

    def query_marks(self) -> None:
        """Warn if `y` seems to say which rows are cases, when `trials` makes it their number."""
        y, trials = self.y, self.trials
        if trials is None or y.max(initial=0) != 1 or not 0.35 < y.mean() < 0.65:
            return
        if trials[y > 0].mean() > 2 and len(y) >= 3 * len(np.unique(self.strata.keys)):
            warn(
                "With trials, the outcome counts each row's cases, and here it is only 0 or 1. If "
                "1 means that all of a row's people are cases, multiply it by trials. If it does "
                "count them, cbind(cases, controls) in a formula says so.",
                JclogitWarning,
            )

    def could_inform(self) -> int:
        """How many strata could have been informative, had no value been missing."""
        unplaced = columns.either(self.strata.missing, self.excluded)
        full = group(self.strata.keys, self.y, unplaced, self.trials)
        if self.unknown is None:
            return int(full.used.sum())
        unknown = group(self.strata.keys, self.unknown, unplaced).cases > 0
        return int(np.sum(full.used | (unknown & (full.people > 1))))


def read_rows(
    y: Column | None,
    strata: Labels,
    per_row: PerRow,
    *,
    count: int,
    counts: bool = False,
    index: Index | None = None,
    outcome: str = "y",
    excluded: np.ndarray | None = None,
) -> Rows:
    """Convert `count` rows of each. New rows may have no `y`."""
    given = per_row.given()
    if counts and "trials" in given:
        raise ValueError(
            "counts=True takes no trials or cbind(). Remove it to count cases among people; for "
            "events among people, pass offset=log(people) in their place."
        )
    for name in (name for name, value in given.items() if isinstance(value, str)):
        raise ValueError(f"{name} can name a column only with a formula; pass the values.")
    events, unknown, keys = np.zeros(count, bool), None, read_labels(strata, "strata")
    if y is not None:
        events, unknown = read_outcome(y, counts, outcome, excluded, keys.keys, "trials" in given)
    cluster = read_labels(given.pop("cluster"), "cluster") if "cluster" in given else None
    if cluster and len(cluster.labels) > 1:
        raise ValueError(SEVERAL_CLUSTERS)
    if np.isscalar(given.get("trials")):
        given["trials"] = np.full(count, given["trials"])
    numbers = {name: np.array(columns.vector(x, name), np.float64) for name, x in given.items()}
    lengths = {"y": events, "strata": keys.keys, **numbers, "cluster": (cluster or keys).keys}
    for name, values in lengths.items():
        if len(values) != count:
            raise ValueError(
                f"X has {counted(count, 'row')} but {name} has {len(values):,}: "
                "they must have the same length."
            )
    gaps = [unknown, keys.missing, cluster and cluster.missing, *map(np.isnan, numbers.values())]
    left_out, idle = columns.either(excluded, *gaps), 0
    trials = empty = None
    if "trials" in numbers:
        trials = read_trials(numbers.pop("trials"), events, left_out, outcome)
        events, empty = events.astype(np.int64), trials == 0
    elif counts and "offset" in numbers:
        empty = np.isneginf(numbers["offset"]) & (events == 0)
    if empty is not None:
        empty &= left_out is None or ~left_out
        idle, excluded = int(empty.sum()), columns.either(excluded, empty)
        left_out = columns.either(left_out, empty)
    observed = y is not None
    return Rows(
        events,
        trials,
        observed,
        unknown,
        keys,
        cluster,
        numbers,
        index,
        excluded,
        idle,
        left_out,
        per_row.crossed,
    )


def _clusters(cluster: Keys, strata: Strata) -> np.ndarray:
    keys, split = strata.constant(cluster.keys)
    if split is not None:
        raise ValueError(
            f"Stratum {strata.label(split)} spans several clusters. If the labels start again in "
            "each cluster, give both as the strata, as in strata(site, set). If the stratum "
            "really has rows of several clusters, fit and clogit take crossed_clusters=True."
        )
    return keys


def _sets_of_clusters(keys: np.ndarray, strata: Strata) -> np.ndarray:
    """Integers that are equal where strata have the same clusters: sums of a random tag of each."""
    found, cluster = np.unique(strata.arrange(keys), return_inverse=True)
    pairs = np.unique(np.repeat(np.arange(len(strata)), strata.size) * len(found) + cluster)
    tags = np.random.default_rng(0).integers(2**63, size=len(found))[pairs % len(found)]
    return np.add.reduceat(tags, np.searchsorted(pairs, np.arange(len(strata)) * len(found)))


def _weights(name: str, values: np.ndarray, strata: Strata) -> np.ndarray:
    weights, varies = strata.constant(values)
    if varies is not None:
        raise ValueError(
            f"{name} varies within stratum {strata.label(varies)}, but weights apply to whole "
            "strata. If a row stands for n people with its outcome y, as in a table, pass "
            "y * n as the outcome with trials=n. If it has n events, pass n as the "
            "outcome with counts=True."
            + (" For counter-matching, pass offset=log(w)." if name == "sampling_weights" else "")
        )
    if (weights < 0).any():
        raise ValueError(f"{name} is negative in stratum {strata.label(int(weights.argmin()))}.")
    if name == "freq_weights" and (fraction := weights != np.floor(weights)).any():
        raise ValueError(
            f"freq_weights counts identical strata, so it must hold whole numbers, but stratum "
            f"{strata.label(int(fraction.argmax()))} has {weights[fraction][0]:g}. For inverse "
            "probabilities of selection, use sampling_weights."
        )
    return weights
