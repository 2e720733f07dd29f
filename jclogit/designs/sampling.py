"""Draw from risk sets without listing them.

Sets are numbered, and each person is in those from `first` to `last`. Lay the members of all the
sets end to end: a place on that line is one member of one set. Places are drawn, then looked up.
"""

import numpy as np

from jclogit.designs.rows import distinct, runs


def set_sizes(first: np.ndarray, last: np.ndarray, sets: int) -> np.ndarray:
    changes = np.bincount(first, minlength=sets + 1) - np.bincount(last + 1, minlength=sets + 1)
    return changes.cumsum()[:-1]


def draw_places(sizes: np.ndarray, wanted: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """In order, a uniform subset of `wanted` places in each set.

    The first k distinct values of a uniform stream are a uniform subset. Where over half of a set
    is wanted, the places to omit are drawn instead, so a draw is new at least half of the time.
    """
    starts = sizes.cumsum() - sizes
    omitting = 2 * wanted > sizes
    needed = np.where(omitting, sizes - wanted, wanted)
    sets, short = np.arange(len(sizes)), needed
    held, done = np.empty(0, np.int64), []
    while len(sets):
        new = np.repeat(starts[sets], short) + random.integers(np.repeat(sizes[sets], short))
        held = distinct(np.append(held, new))
        counts = np.diff(np.searchsorted(held, starts[sets] + sizes[sets]), prepend=0)
        short = needed[sets] - counts
        finished = np.repeat(short == 0, counts)
        done.append(held[finished])
        sets, short, held = sets[short > 0], short[short > 0], held[~finished]
    return np.setxor1d(np.concatenate(done), runs(starts, sizes * omitting), assume_unique=True)


def find_people(
    first: np.ndarray, last: np.ndarray, sizes: np.ndarray, places: np.ndarray
) -> np.ndarray:
    """Who stands at each of these sorted places.

    This is a centred interval tree, built a level at a time. A person's level k is that of the
    smallest aligned block of 2^k sets that holds all of theirs, so they span its middle. At that
    level, a set in the lower half of a block has those of the block who start no later than it,
    and one in the upper half those who end no earlier. Either is a run in a sorted order, and a
    set's members are its runs, level after level.
    """
    sets, people = np.arange(len(sizes)), np.empty(len(places), np.int64)
    levels = np.frexp(first ^ last)[1]
    passed = sizes.cumsum() - sizes
    for level in np.flatnonzero(np.bincount(levels)):
        members, width = np.flatnonzero(levels == level), 1 << level
        # By first set, then by last: the second half of `keys` is raised above the first.
        keys = np.append(first[members], last[members] + len(sets))
        order = np.argsort(keys, kind="stable")
        before = np.append(0, np.bincount(keys, minlength=2 * len(sets)).cumsum())
        block = sets & -width
        lower = 2 * (sets - block) < width
        start = before[np.where(lower, block, sets + len(sets))]
        stop = before[np.where(lower, sets + 1, np.minimum(block + width, len(sets)) + len(sets))]
        low, high = np.searchsorted(places, [passed, passed + stop - start])
        found = runs(low, high - low)
        position = places[found] + np.repeat(start - passed, high - low)
        people[found] = members[order[position] % len(members)]
        passed += stop - start
    return people
