"""From a study's raw tables to matched sets, as pandas frames that `clogit` fits."""

from jclogit.designs.case_series import sccs
from jclogit.designs.crossover import case_crossover
from jclogit.designs.nested import risk_sets

__all__ = ["case_crossover", "risk_sets", "sccs"]
