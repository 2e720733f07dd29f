"""How often each kind of 95% interval misses the truth, and each 5% test rejects a true null.

Every figure should be at most 5%, apart from simulation error. Each study is seeded by its model,
its condition and its number, so any cell can be repeated alone.
"""

import argparse
import warnings
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import jclogit
from benchmarks import levels, measure

SET_SIZE = 4
SLOPE = 0.5
LOG_RATIOS = {"a": np.log(2.0), "b": np.log(1.5), "a:b": np.log(1.4)}
PREVALENCE = 0.4
MISSING_CODE = 9_999_999
BASE_FORMULA = "y ~ x + z + a * b + C(g) + strata(set)"

# For each interval or test, whether it missed or rejected; for a band, the fraction that missed.
Errors = dict[str, float]


class Condition(NamedTuple):
    set_count: int
    group_count: int
    draw_covariate: Callable[[np.random.Generator, int], np.ndarray]
    has_codes: bool = False  # whether a smooth's variable has a code for missing values


def draw_normal(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.normal(size=count)


def draw_lognormal(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.lognormal(size=count) - 1


def draw_contaminated(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.normal(size=count) * np.where(rng.random(count) < 0.02, 30, 1)


CONDITIONS = {
    "Small": Condition(set_count=80, group_count=5, draw_covariate=draw_normal),
    "Large": Condition(set_count=2_000, group_count=50, draw_covariate=draw_normal),
    "Skewed": Condition(set_count=300, group_count=10, draw_covariate=draw_lognormal),
    "Contaminated": Condition(300, 10, draw_covariate=draw_contaminated, has_codes=True),
}


def draw_covariates(condition: Condition, rng: np.random.Generator) -> pd.DataFrame:
    """`z` and `g` never have an effect. `a` and `b` are binary exposures."""
    row_count = condition.set_count * SET_SIZE
    sets = np.arange(row_count) // SET_SIZE
    return pd.DataFrame(
        {
            "set": sets,
            "group": sets % condition.group_count,
            "x": condition.draw_covariate(rng, row_count),
            "z": condition.draw_covariate(rng, row_count),
            "a": 1 * (rng.random(row_count) < PREVALENCE),
            "b": 1 * (rng.random(row_count) < PREVALENCE),
            "g": rng.integers(3, size=row_count),
        }
    )


def draw_cases(eta: pd.Series, rng: np.random.Generator) -> np.ndarray:
    utility = (np.asarray(eta) + rng.gumbel(size=len(eta))).reshape(-1, SET_SIZE)
    return 1 * (utility == utility.max(1, keepdims=True)).ravel()


def draw_base_study(condition: Condition, rng: np.random.Generator) -> pd.DataFrame:
    data = draw_covariates(condition, rng)
    eta = SLOPE * data.x + np.c_[data.a, data.b, data.a * data.b] @ list(LOG_RATIOS.values())
    return data.assign(y=draw_cases(eta, rng))


def compute_miss_rate(limits: object, truth: object) -> float:
    """Return the fraction of the intervals, as rows of `limits`, that exclude `truth`."""
    if isinstance(limits, pd.DataFrame | pd.Series) and "lower" in limits:
        limits = limits[["lower", "upper"]]
    lower, upper = np.asarray(limits, float).reshape(-1, 2).T
    return float(np.mean((truth < lower) | (truth > upper)))


def simulate_ordinary(condition: Condition, rng: np.random.Generator) -> Errors:
    data = draw_base_study(condition, rng)
    result = jclogit.clogit(BASE_FORMULA, data)
    ratio_a, ratio_b, product = np.exp(list(LOG_RATIOS.values()))
    both = ratio_a * ratio_b * product
    reri = both - ratio_a - ratio_b + 1
    additive = result.interaction("a", "b", reference={"a": 0, "b": 0})
    offer = pd.DataFrame({"x": [0, 1], "z": 0, "a": [0, 1], "b": 0, "g": 0, "set": 0})
    choice = result.predict(offer, which="choice", alpha=0.05).iloc[1]
    trend = jclogit.table(result, trend="g").loc[("g", "p for trend")].iloc[-1]
    return {
        "Wald interval": compute_miss_rate(result.conf_int(terms="x"), SLOPE),
        "Profile interval": compute_miss_rate(result.conf_int(method="profile", terms="x"), SLOPE),
        "Effect": compute_miss_rate(result.effect("a", at={"b": [1]}), np.log(ratio_a * product)),
        "Choice probability": compute_miss_rate(choice, expit(SLOPE + LOG_RATIOS["a"])),
        "Ratio, by `nlcom`": compute_miss_rate(result.nlcom("a / x"), LOG_RATIOS["a"] / SLOPE),
        "RERI": compute_miss_rate(additive.loc["RERI"], reri),
        "AP": compute_miss_rate(additive.loc["AP"], reri / both),
        "S": compute_miss_rate(additive.loc["S"], (both - 1) / (ratio_a + ratio_b - 2)),
        "Likelihood-ratio test of a term": result.term_tests(terms="C(g)").pvalue.item() < 0.05,
        "Joint Wald test": result.wald_test("C(g)").pvalue < 0.05,
        "Trend test": float(trend.lstrip("<")) < 0.05,
        "Goodness-of-fit test": result.goodness_of_fit(simulations=99).pvalue <= 0.05,
    }


def simulate_null(condition: Condition, rng: np.random.Generator) -> Errors:
    data = draw_covariates(condition, rng)
    data["y"] = draw_cases(0 * data.x, rng)
    data["rare"] = 1 * (rng.random(len(data)) < 0.03)
    formula = "y ~ x + z + strata(set)"
    result = jclogit.clogit(formula, data)
    halves = {str(k): jclogit.clogit(formula, data, subset=data.set % 2 == k) for k in (0, 1)}
    difference = jclogit.table(halves, subgroups=True).iloc[0, -1]
    screened = jclogit.screen(data[["z", "rare"]], data.y, data.set, covariates=data.x).pvalues
    return {
        "Global likelihood-ratio test": result.lr_test().pvalue < 0.05,
        "Global score test": result.score_test().pvalue < 0.05,
        "Test between subgroups": float(difference.lstrip("<")) < 0.05,
        "`screen`, continuous exposure": screened["z"] < 0.05,
        "`screen`, rare exposure": screened["rare"] < 0.05,
    }


def simulate_single_exposure(condition: Condition, rng: np.random.Generator) -> Errors:
    """Cases are drawn from a population in which `a` has the ratio 2."""
    data = draw_covariates(condition, rng)
    data["y"] = 1 * (data.index % SET_SIZE == 0)
    case_prevalence = 2 * PREVALENCE / (1 + PREVALENCE)
    data["a"] = 1 * (rng.random(len(data)) < np.where(data.y, case_prevalence, PREVALENCE))
    result = jclogit.clogit("y ~ a + z + strata(set)", data)
    attributable = result.attributable("a")
    exact = jclogit.exact.infer(data.a, data.y, data.set)
    return {
        "Attributable fraction": compute_miss_rate(
            attributable.loc["fraction"], case_prevalence / 2
        ),
        "Attributable number": compute_miss_rate(attributable.loc["number"], data.y @ data.a / 2),
        "Exact interval": compute_miss_rate(exact.conf_int(), np.log(2)),
    }


def simulate_refitting(condition: Condition, rng: np.random.Generator) -> Errors:
    data = draw_covariates(condition, rng)
    data["y"] = draw_cases(SLOPE * data.x, rng)
    formula = "y ~ x + z + strata(set)"
    firth = jclogit.clogit(formula, data, firth=True)
    bootstrap = jclogit.clogit(formula, data).bootstrap(400, seed=int(rng.integers(2**31)))
    return {
        "Firth interval": compute_miss_rate(firth.conf_int(terms="x"), SLOPE),
        "Bootstrap interval": compute_miss_rate(bootstrap.conf_int().loc["x"], SLOPE),
    }


def simulate_sandwich(condition: Condition, rng: np.random.Generator) -> Errors:
    data = draw_covariates(condition, rng)
    data["y"] = draw_cases(SLOPE * data.x, rng)
    data["weight"] = rng.lognormal(0, 0.7, condition.set_count)[data.set]
    formula = "y ~ x + z + a + strata(set)"
    robust = jclogit.clogit(formula, data, cov_type="robust")
    weighted = jclogit.clogit(formula, data, sampling_weights="weight")
    slopes = rng.normal(0, 0.5, condition.group_count)[data.group]
    dependent = data.assign(y=draw_cases(slopes * data.z, rng))
    clustered = jclogit.clogit(formula, dependent, cluster="group")
    return {
        "Sandwich interval": compute_miss_rate(robust.conf_int(terms="x"), SLOPE),
        "Sandwich interval, with weights": compute_miss_rate(weighted.conf_int(terms="x"), SLOPE),
        "Cluster t test": clustered.pvalues["z"] < 0.05,
        "Cluster F test": clustered.wald_test(["z", "a"]).pvalue < 0.05,
    }


def simulate_counts(condition: Condition, rng: np.random.Generator) -> Errors:
    """The counts are negative binomial, with a variance of three times their mean."""
    data = draw_covariates(condition, rng)
    mean = 20 * np.exp(0.3 * data.a)
    data["y"] = rng.negative_binomial(mean / 2, 1 / 3)
    formula = "y ~ a + z + C(g) + strata(set)"
    result = jclogit.clogit(formula, data, counts=True, overdispersion=True)
    return {
        "Overdispersed interval": compute_miss_rate(result.conf_int(terms=["a", "z"]), [0.3, 0]),
        "Overdispersed F test": result.wald_test("C(g)").pvalue < 0.05,
    }


def simulate_imputation(condition: Condition, rng: np.random.Generator) -> Errors:
    """`g` has no effect and is missing at random, so resampling it is a proper imputation."""
    data = draw_covariates(condition, rng)
    data["y"] = draw_cases(SLOPE * data.x, rng)
    is_missing = rng.random(len(data)) < 0.3
    fits = []
    for _ in range(5):
        donors = rng.choice(data.g[~is_missing], len(data))
        completed = data.assign(g=np.where(is_missing, rng.choice(donors, len(data)), data.g))
        fits.append(jclogit.clogit("y ~ x + C(g) + strata(set)", completed))
    pooled = jclogit.pool(fits)
    return {
        "Pooled interval": compute_miss_rate(pooled.conf_int(terms="x"), SLOPE),
        "Pooled F test": pooled.wald_test("C(g)").pvalue < 0.05,
    }


def simulate_random_slopes(condition: Condition, rng: np.random.Generator) -> Errors:
    data = draw_covariates(condition, rng)
    slopes = rng.normal(SLOPE, 0.5, condition.group_count)
    formula = "y ~ x + z + (0 + x | group) + strata(set)"
    result = jclogit.clogit(formula, data.assign(y=draw_cases(slopes[data.group] * data.x, rng)))
    uniform = data.assign(y=draw_cases(SLOPE * data.x, rng))
    mixed = jclogit.clogit(formula, uniform)
    fixed = jclogit.clogit("y ~ x + z + strata(set)", uniform)
    return {
        "Mean slope": compute_miss_rate(result.conf_int(terms="x"), SLOPE),
        "Standard deviation of a slope": compute_miss_rate(result.spreads(), 0.5),
        "Groups' own slopes": compute_miss_rate(result.group_slopes(), slopes),
        "Test of a variance": mixed.converged and mixed.lr_test(fixed).pvalue < 0.05,
    }


def simulate_smooths(condition: Condition, rng: np.random.Generator) -> Errors:
    data = draw_covariates(condition, rng)
    data["y"] = draw_cases(np.tanh(data.x), rng)
    grid = np.quantile(data.x, np.linspace(0.05, 0.95, 10))
    reference = np.median(data.x)
    if condition.has_codes:
        data.loc[rng.random(len(data)) < 0.01, ["x", "z"]] = MISSING_CODE, -MISSING_CODE
        data["z"] = rng.permutation(data.z)
    result = jclogit.clogit("y ~ s(x) + s(z) + strata(set)", data)
    band = result.effect("x", grid, reference=reference)
    return {
        "Band of a smooth": compute_miss_rate(band, np.tanh(grid) - np.tanh(reference)),
        "Test of a smooth": result.smooth_tests().pvalue["s(z)"] < 0.05,
    }


MODELS: dict[str, Callable[[Condition, np.random.Generator], Errors]] = {
    "ordinary": simulate_ordinary,
    "null": simulate_null,
    "exposure": simulate_single_exposure,
    "refitting": simulate_refitting,
    "sandwich": simulate_sandwich,
    "counts": simulate_counts,
    "imputation": simulate_imputation,
    "slopes": simulate_random_slopes,
    "smooths": simulate_smooths,
}
DEFAULT_STUDY_COUNT = 300
STUDY_COUNTS = {
    "ordinary": 1_000,
    "exposure": 2_000,
    "counts": 2_000,
    "cluster-grid": 2_000,
    "group-grid": 500,
}
_UNCONVERGED = "did not converge"


def estimate_error_rates(model: str, condition: str, study_count: int) -> pd.Series:
    """Return the error rate of each of the model's intervals and tests.

    A study whose fit does not converge has no estimates. It is counted in a row of its own.
    """
    studies = []
    for number in range(study_count):
        rng = np.random.default_rng([zlib.crc32(f"{model} {condition}".encode()), number])
        with warnings.catch_warnings(action="ignore", category=jclogit.JclogitWarning):
            warnings.simplefilter("error", jclogit.ConvergenceWarning)
            try:
                studies.append(MODELS[model](CONDITIONS[condition], rng) | {_UNCONVERGED: False})
            except jclogit.ConvergenceWarning:
                studies.append({_UNCONVERGED: True})
    rates = pd.DataFrame(studies).astype(float).mean()
    return rates.rename({_UNCONVERGED: f"({model}: {_UNCONVERGED})"})


def print_overview(study_counts: dict[str, int]) -> None:
    with ProcessPoolExecutor(2, get_context("spawn")) as executor:
        jobs = {
            model: {
                condition: executor.submit(estimate_error_rates, model, condition, study_count)
                for condition in CONDITIONS
            }
            for model, study_count in study_counts.items()
        }
    rows = []
    for model, by_condition in jobs.items():
        table = pd.DataFrame({condition: job.result() for condition, job in by_condition.items()})
        for name, rates in table.iterrows():
            if rates.any() or _UNCONVERGED not in name:
                rows.append([name, f"{study_counts[model]:,}", *map("{:.1%}".format, rates)])
    measure.print_table(["", "Studies", *CONDITIONS], rows)


def main() -> None:
    grids = {
        "cluster-grid": levels.print_cluster_grid,
        "group-grid": levels.print_group_grid,
        "curve-grid": levels.print_curve_grid,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join([*MODELS, *grids]))
    parser.add_argument("--studies", type=int, help="for each cell, in place of the defaults")
    arguments = parser.parse_args()
    parts = arguments.parts or [*MODELS, *grids]
    if unknown := set(parts) - {*MODELS, *grids}:
        parser.error(f"unknown parts: {', '.join(unknown)}")
    counts = {x: arguments.studies or STUDY_COUNTS.get(x, DEFAULT_STUDY_COUNT) for x in parts}
    if model_counts := {part: count for part, count in counts.items() if part in MODELS}:
        print_overview(model_counts)
    for part in parts:
        if part in grids:
            grids[part](counts[part])


if __name__ == "__main__":
    main()
