"""The chance that two units are both in a sample of fixed size, and a total's variance from it."""

import jax
import jax.numpy as jnp

import jclogit

# Three of eight firms are drawn, the larger ones more often.
staff = jnp.array([5.0, 8.0, 12.0, 20.0, 25.0, 40.0, 60.0, 90.0])
sales = jnp.array([4.0, 9.0, 10.0, 26.0, 22.0, 47.0, 51.0, 99.0])
eta, m = jnp.log(staff), 3

# The derivative of E[y] in eta is the covariance of y.
single = jclogit.inclusion_probabilities(eta, m)
covariance = jax.jacfwd(jclogit.inclusion_probabilities)(eta, m)
pairwise = covariance + jnp.outer(single, single)

# Horvitz and Thompson's estimate of the total is the sum of sales / single over the sample.
expanded = sales / single
variance = expanded @ covariance @ expanded
print("Both of the two largest:", pairwise[-1, -2])
print("Standard error of the total:", jnp.sqrt(variance))
