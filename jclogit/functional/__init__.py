"""The likelihood as a building block for JAX code, in the caller's own dtype."""
