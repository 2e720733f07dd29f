"""The mathematics of a stratum, in JAX alone.

Arrays hold a batch of `S` strata along their last axis, so that every operation runs across
strata in vector registers: `eta` is `[n, S]`, `X` is `[p, n, S]` and `m` is `[S]`. A row that is
padding has `eta = -inf`. `limits` removes `+inf` before a kernel runs.
"""
