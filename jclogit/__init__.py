"""Exact conditional logistic regression on JAX."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jclogit import designs, exact
    from jclogit.caching import cache_compilations
    from jclogit.data.study import Tally
    from jclogit.errors import (
        AliasingWarning,
        ConvergenceWarning,
        DegenerateWarning,
        ExtrapolationWarning,
        JclogitWarning,
        MissingDataWarning,
        SeparationWarning,
    )
    from jclogit.exact import Distribution, ExactResult, PermutationTest
    from jclogit.fitting import clogit, fit
    from jclogit.functional.distribution import (
        entropy,
        inclusion_probabilities,
        kl_divergence,
        log_esp,
        log_prob,
        mode,
        sample,
    )
    from jclogit.functional.implicit import solve
    from jclogit.functional.sets import MatchedSets, Minibatch
    from jclogit.inference.calibration import GoodnessOfFit
    from jclogit.inference.diagnostics import Influence
    from jclogit.inference.wald import Test
    from jclogit.penalized import penalized_path
    from jclogit.pooling import Pooled, pool
    from jclogit.report import plots
    from jclogit.report.bootstrap import Bootstrap
    from jclogit.report.paper import table
    from jclogit.report.path import PenalizedPath
    from jclogit.report.summary import Summary
    from jclogit.research.estimator import ConditionalLogit
    from jclogit.research.predictor import PredictorFit
    from jclogit.research.reduction import Reduction, reduce_dimension
    from jclogit.research.training import fit_predictor
    from jclogit.result import Result
    from jclogit.screening import Screen, screen

__version__ = "0.2.0"

__all__ = [
    "AliasingWarning",
    "Bootstrap",
    "ConditionalLogit",
    "ConvergenceWarning",
    "DegenerateWarning",
    "Distribution",
    "ExactResult",
    "ExtrapolationWarning",
    "GoodnessOfFit",
    "Influence",
    "JclogitWarning",
    "MatchedSets",
    "Minibatch",
    "MissingDataWarning",
    "PenalizedPath",
    "PermutationTest",
    "Pooled",
    "PredictorFit",
    "Reduction",
    "Result",
    "Screen",
    "SeparationWarning",
    "Summary",
    "Tally",
    "Test",
    "cache_compilations",
    "clogit",
    "designs",
    "entropy",
    "exact",
    "fit",
    "fit_predictor",
    "inclusion_probabilities",
    "kl_divergence",
    "log_esp",
    "log_prob",
    "mode",
    "penalized_path",
    "plots",
    "pool",
    "reduce_dimension",
    "sample",
    "screen",
    "solve",
    "table",
]

# Each name is imported on first use, so the command can handle Ctrl-C and --help before JAX loads.
_LAZY = {
    "caching": ("cache_compilations",),
    "data.study": ("Tally",),
    "errors": (
        "AliasingWarning",
        "ConvergenceWarning",
        "DegenerateWarning",
        "ExtrapolationWarning",
        "JclogitWarning",
        "MissingDataWarning",
        "SeparationWarning",
    ),
    "fitting": ("clogit", "fit"),
    "functional.distribution": (
        "entropy",
        "inclusion_probabilities",
        "kl_divergence",
        "log_esp",
        "log_prob",
        "mode",
        "sample",
    ),
    "functional.implicit": ("solve",),
    "functional.sets": ("MatchedSets", "Minibatch"),
    "inference.calibration": ("GoodnessOfFit",),
    "inference.diagnostics": ("Influence",),
    "inference.wald": ("Test",),
    "pooling": ("Pooled", "pool"),
    "report.plots": ("plots",),
    "report.bootstrap": ("Bootstrap",),
    "report.paper": ("table",),
    "report.path": ("PenalizedPath",),
    "report.summary": ("Summary",),
    "result": ("Result",),
    "designs": ("designs",),
    "exact": ("exact", "Distribution", "ExactResult", "PermutationTest"),
    "penalized": ("penalized_path",),
    "research.estimator": ("ConditionalLogit",),
    "research.predictor": ("PredictorFit",),
    "research.reduction": ("Reduction", "reduce_dimension"),
    "research.training": ("fit_predictor",),
    "screening": ("Screen", "screen"),
}


def __getattr__(name: str) -> object:
    for module_name, names in _LAZY.items():
        if name in names:
            module = import_module(f"jclogit.{module_name}")
            globals()[name] = getattr(module, name, module)
            return globals()[name]
    if name.isidentifier() and find_spec(f"jclogit.{name}"):
        return import_module(f"jclogit.{name}")
    raise AttributeError(f"module 'jclogit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _install_fork_guard() -> None:
    """Before a fork, load the module that tells the child whether JAX had already started."""
    if "jax" in sys.modules:
        import_module("jclogit.settings")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_install_fork_guard)
