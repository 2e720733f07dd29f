"""A neural risk score, judged against the linear model on strata that neither has seen."""

import equinox as eqx
import jax
import numpy as np

import jclogit

# 3,000 sets of one case and three controls. Risk is U-shaped in x0, and x1 and x2 interact.
X = np.random.default_rng(0).standard_normal((12_000, 5))
risk = 0.8 * X[:, 0] ** 2 + X[:, 1] * X[:, 2] + 0.5 * X[:, 3]
y = np.asarray(jclogit.sample(jax.random.key(0), risk.reshape(-1, 4), 1)).ravel()
strata = np.arange(len(y)) // 4
train, test = strata < 2_400, strata >= 2_400

linear = jclogit.fit(X[train], y[train], strata[train])
neural = jclogit.fit_predictor(
    X[train],
    y[train],
    strata[train],
    predictor=lambda network, X: jax.vmap(network)(X),
    start=eqx.nn.MLP(5, "scalar", width_size=32, depth=2, key=jax.random.key(1)),
    batch_size=128,
    validation=0.2,
    patience=5,
)

held_out = jclogit.MatchedSets(y[test], strata[test])
linear_score = float(held_out.log_likelihood(linear.predict(X[test])))
neural_score = float(held_out.log_likelihood(neural.predict(X[test])))
print(f"Held-out log-likelihood: linear {linear_score:.1f}, neural {neural_score:.1f}")
