"""The cases as a NumPyro distribution, for predictive checks and each stratum's log-likelihood."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive, log_likelihood

import jclogit


class Subset(dist.Distribution):
    """`m` cases among the rows marked in `where`. An event is a whole stratum."""

    support = dist.constraints.independent(dist.constraints.boolean, 1)
    pytree_data_fields = ("eta", "m", "where")
    pytree_aux_fields = ("max_cases",)

    def __init__(self, eta, m, where=True, *, max_cases=None, validate_args=None):
        self.eta, self.m, self.where, self.max_cases = eta, m, where, max_cases
        *batch, n = jnp.broadcast_shapes(jnp.shape(eta), (*jnp.shape(m), 1), jnp.shape(where))
        super().__init__(tuple(batch), (n,), validate_args=validate_args)

    def sample(self, key, sample_shape=()):
        eta = jnp.broadcast_to(self.eta, self.shape(sample_shape))
        return jclogit.sample(key, eta, self.m, self.where, max_cases=self.max_cases)

    def log_prob(self, value):
        given_total = jclogit.log_prob(self.eta, value, self.where, max_cases=self.max_cases)
        return jnp.where(jnp.where(self.where, value, 0).sum(-1) == self.m, given_total, -jnp.inf)

    @property
    def mean(self):
        return jclogit.inclusion_probabilities(
            self.eta, self.m, self.where, max_cases=self.max_cases
        )

    def entropy(self):
        return jclogit.entropy(self.eta, self.m, self.where, max_cases=self.max_cases)


def model(X, m, where, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 2).expand([X.shape[-1]]).to_event(1))
    with numpyro.plate("strata", len(X)):
        numpyro.sample("y", Subset(X @ beta, m, where, max_cases=2), obs=y)


# 200 strata of three to five rows, with one or two cases.
rng = np.random.default_rng(0)
X, true_beta = rng.standard_normal((200, 5, 2)), np.array([1.0, -0.5])
m, where = rng.integers(1, 3, 200), np.arange(5) < rng.integers(3, 6, (200, 1))
y = Subset(X @ true_beta, m, where).sample(jax.random.key(0))

chain = MCMC(NUTS(model), num_warmup=200, num_samples=300, progress_bar=False)
chain.run(jax.random.key(1), X, m, where, y)
posterior = chain.get_samples()
replicated = Predictive(model, posterior)(jax.random.key(2), X, m, where)["y"]  # [draws, strata, n]
pointwise = log_likelihood(model, posterior, X, m, where, y)["y"]  # [draws, strata]

print("Posterior mean:", posterior["beta"].mean(0), "True:", true_beta)
print("The stratum that fits worst:", pointwise.mean(0).argmin())
