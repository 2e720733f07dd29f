"""The JAX functions under transformations and sharding. JAX checks most of that while tracing."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jclogit
from jclogit import MatchedSets, log_prob, sample, solve

MESH, KEY = jax.make_mesh((3,), ("strata",), devices=jax.devices("cpu")), jax.random.key(0)
ETA = np.random.default_rng(0).standard_normal((2, 6, 3), np.float32)
PATHS = [{}, {"method": "recursion"}, {"max_cases": 2}, {"max_cases": 1}]


def sharded(x, *spec):
    return jax.device_put(x, NamedSharding(MESH, P(*spec)))


def by_hand(function, *spec):
    return jax.shard_map(function, mesh=MESH, in_specs=P(*spec), out_specs=P(*spec))


def in_both_modes(function):
    def derivatives(x):
        value, backward = jax.vjp(jax.checkpoint(function), x)
        return value, backward(value), jax.jvp(function, (x,), (x,))[1]

    return derivatives


def run_apart(function, *arguments):
    program = jax.jit(function).lower(*arguments).compile()
    assert not re.search("all-(reduce|gather|to-all)|collective-|reduce-scatter", program.as_text())
    return program(*arguments)


@pytest.mark.parametrize("path", PATHS)
def test_every_function_keeps_its_sharding(path):
    """Only `eta` is sharded, so the rest must be spread to match it."""
    m, y, where = jnp.array(1), jnp.arange(3) == 1, np.arange(3) < 2

    @in_both_modes
    def everything(eta):
        bound = path.get("max_cases")
        return (
            jclogit.log_esp(eta, m, where, **path),
            jclogit.log_prob(eta, y, where, **path),
            jclogit.entropy(eta, m, where, **path),
            jclogit.kl_divergence(ETA[0, 0], eta, m, where, **path),
            sample(KEY, eta, m, where, max_cases=bound, straight_through=True),
            jclogit.inclusion_probabilities(eta, m, where, **path) * jclogit.mode(eta, m, where),
        )

    # The first axis is hidden by vmap. The second is explicit, and so goes through shard_map.
    grid = jax.sharding.AbstractMesh((2, 3), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2)
    eta = jax.ShapeDtypeStruct(ETA.shape, ETA.dtype, sharding=NamedSharding(grid, P("a", "b")))
    manual = jax.shard_map(everything, mesh=grid, in_specs=P("a", "b"), out_specs=P("a", "b"))
    for function in (jax.vmap(everything), manual):
        results = jax.jit(function).trace(eta).out_info
        assert {x.sharding.spec[:2] for x in jax.tree.leaves(results)} == {("a", "b")}


def test_sharded_strata_need_no_communication():
    """Long enough for both loops: the search for a tilt, and rejection."""
    eta = np.random.default_rng(1).standard_normal((6, 300), np.float32)

    def draw_and_score(eta):
        y = sample(KEY, eta, 2, max_cases=2)
        return y, jax.grad(lambda eta: log_prob(eta, y).sum())(eta)

    cases, gradient = run_apart(draw_and_score, sharded(eta, "strata"))
    assert_array_equal(np.asarray(cases).sum(1), 2)
    odds = np.exp(eta.astype(float))
    pairs = odds * (odds.sum(1, keepdims=True) - odds)
    assert_allclose(gradient, np.asarray(cases) - 2 * pairs / pairs.sum(1)[:, None], atol=1e-6)


def test_nor_do_they_under_vmap_or_shard_map():
    def each(eta):
        return jclogit.log_esp(eta, 2, method="recursion")

    def every_way(eta):
        return jax.vmap(jax.vmap(each), 1, 1)(eta), by_hand(each, None, "strata")(eta)

    with jax.set_mesh(MESH):
        for found in run_apart(every_way, sharded(ETA, None, "strata")):
            assert_allclose(found, ETA.sum(-1) + np.log(np.exp(-ETA).sum(-1)), atol=1e-5)


def test_nor_does_the_mode_under_vmap():
    found = run_apart(jax.vmap(partial(jclogit.mode, m=1)), sharded(ETA[0], "strata"))
    assert_array_equal(found, ETA[0] == ETA[0].max(-1, keepdims=True))


def test_shards_that_share_a_key_draw_as_one_array():
    draw, eta = partial(sample, KEY, m=1), np.zeros((60, 3), np.float32)
    cases = np.asarray(run_apart(by_hand(draw, "strata"), sharded(eta, "strata")))
    assert_array_equal(cases, draw(eta))
    assert_array_equal(cases, draw(sharded(eta, "strata")))
    assert (cases[:20] != cases[20:40]).any()


@pytest.mark.parametrize("strata", [[0, 0, 1, 1, 2, 2], [2, 0, 1, 1, 2, 0]])
def test_matched_sets_with_a_batch_or_their_rows_sharded(strata):
    sets, weights, eta = MatchedSets([1, 0, 0, 1, 0, 1], strata), np.arange(3.0), ETA[0].T

    def everything(eta):
        chances = sets.inclusion_probabilities(eta) * sets.sample(KEY, eta)
        return sets.log_prob(eta), chances, sets.log_likelihood(eta, weights)

    for function in (everything, by_hand(everything, "strata"), jax.vmap(everything)):
        results = jax.jit(in_both_modes(function)).trace(sharded(eta, "strata")).out_info
        assert {x.sharding.spec[0] for x in jax.tree.leaves(results)} == {"strata"}
    run = run_apart if strata == sorted(strata) else lambda f, x: jax.jit(f)(x)
    values, _ = run(lambda eta: everything(eta)[:2], sharded(eta, None, "strata"))
    pairs = eta[:, np.lexsort(([0, 1, 1, 0, 1, 0], strata))].reshape(3, 3, 2)
    assert_allclose(values, pairs[..., 0] - np.logaddexp.reduce(pairs, -1), atol=1e-6)


def test_solve_with_a_batch_or_its_rows_sharded():
    sets = MatchedSets([1, 0, 0, 1, 0, 1], [2, 0, 1, 1, 2, 0])
    fit = in_both_modes(partial(solve, sets=sets, ridge=0.5))
    for function in (jax.vmap(fit), by_hand(jax.vmap(fit), "strata")):
        results = jax.jit(function).trace(sharded(ETA[0].T, "strata")).out_info
        assert {x.sharding.spec[0] for x in jax.tree.leaves(results)} == {"strata"}
    assert jax.eval_shape(fit, sharded(ETA[0], "strata"))[0].shape == (3,)
