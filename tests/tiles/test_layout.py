import numpy as np
import pytest

import jclogit
from jclogit.data.strata import group
from jclogit.tiles.hardware import Computation
from jclogit.tiles.layout import plan
from tests.oracles import same

rng = np.random.default_rng(0)
SIZES = {
    "a million rows among pairs": np.r_[np.full(100_000, 2), 1_000_000],
    "sizes from 2 to 10,000": np.exp(rng.uniform(np.log(2), np.log(10_000), 1_500)).astype(int),
    "a heavy tail": np.minimum(2 + 3 * rng.pareto(1.1, 60_000), 50_000).astype(int),
}


def outcome(sizes, share):
    strata = np.repeat(np.arange(len(sizes)), sizes)
    first = np.cumsum(sizes) - sizes + np.maximum(share * sizes, 1).astype(int)
    return np.arange(len(strata)) < first[strata], strata


@pytest.mark.parametrize("share", [0, 0.3])
@pytest.mark.parametrize("name", SIZES)
def test_uneven_strata_take_few_shapes_and_little_padding(name, share):
    y, strata = outcome(SIZES[name], share)
    slots = plan(group(strata, y), 10, Computation.on(None))
    assert sorted(np.concatenate([slot.members for slot in slots])) == list(range(len(SIZES[name])))
    assert len({slot.shape for slot in slots}) <= 12
    most = 1.55 if name == "a heavy tail" else 1.3  # that one would need 22 shapes
    assert sum(slot.shape.width * slot.shape.strata for slot in slots) < most * len(y)


def test_several_shapes_add_up_to_the_same_likelihood():
    y, strata = outcome(np.r_[np.full(30_000, 2), 3_000], 0.3)
    x = 1.0 * (rng.random(len(y)) < 0.4 + 0.1 * y)
    result = jclogit.fit(x, y, strata)
    # Identical pairs can be merged by weight, and a fit of so few rows has one shape.
    rows = np.r_[[0, 1, 0, 1], np.arange(60_000, len(y))]
    b = np.sum(x[:60_000:2] > x[1:60_000:2])
    c = np.sum(x[:60_000:2] < x[1:60_000:2])
    tied = jclogit.fit(
        np.r_[1, 0, 0, 1, 0, 0, x[60_000:]],
        np.r_[1, 0, y[rows]],
        np.r_[0, 0, 1, 1, 2, 2, strata[60_000:]],
        freq_weights=np.r_[b, b, c, c, [30_000 - b - c] * 2, np.ones(3_000)],
    )
    same(result, tied)
