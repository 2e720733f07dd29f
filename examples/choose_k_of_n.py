"""Learn what shoppers value from the baskets they fill, with a training loop of one's own."""

import jax
import numpy as np
import optax

import jclogit

# 2,000 shoppers each see 5 to 12 items with four features, and take 1 to 4 of them.
rng = np.random.default_rng(0)
taste = np.array([1.5, -1.0, 0.5, 0.0])
items = rng.standard_normal((2_000, 12, 4))
shown = np.arange(12) < rng.integers(5, 13, (2_000, 1))
taken = jclogit.sample(jax.random.key(0), items @ taste, rng.integers(1, 5, 2_000), where=shown)

# One row per item shown, as such data usually come.
X = jax.numpy.asarray(items[shown])
sets = jclogit.MatchedSets(np.asarray(taken)[shown], np.nonzero(shown)[0])
optimizer = optax.adam(optax.cosine_decay_schedule(0.1, 200))


@jax.jit
def step(weights, state, rows, y, mask):
    gradient = jax.grad(lambda w: -jclogit.log_prob(X[rows] @ w, y, where=mask).sum())(weights)
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(weights, updates), state


weights = jax.numpy.zeros(4)
state = optimizer.init(weights)
for epoch in range(20):
    for batch in sets.minibatches(200, seed=epoch):
        weights, state = step(weights, state, *batch)

print("Learnt:", np.round(weights, 2), "True:", taste)
print("Chance of being among three taken:", jclogit.inclusion_probabilities(items[0] @ weights, 3))
