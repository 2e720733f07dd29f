"""Exact inference from the sufficient statistic T, the sum of the cases' covariates.

Given the stratum totals, `P(T = t)` is proportional to `N(t) exp(beta @ t)`, where `N(t)` counts
the assignments of cases to rows that give `t`. Every function takes `(X, y, strata)` or
`(formula, data)`.
"""

from jclogit.exact.assignments import sample_assignments
from jclogit.exact.counting import Distribution, distribution, sufficient_statistic
from jclogit.exact.inference import ExactResult, infer
from jclogit.exact.permutation import PermutationTest, permutation_test
from jclogit.exact.polynomials import TooLarge

__all__ = [
    "Distribution",
    "ExactResult",
    "PermutationTest",
    "TooLarge",
    "distribution",
    "infer",
    "permutation_test",
    "sample_assignments",
    "sufficient_statistic",
]
