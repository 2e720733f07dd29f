"""The calibration study's finer grids: few informative clusters, few groups, and curves."""

import warnings

import numpy as np

import jclogit
from benchmarks import measure
from benchmarks.penalties import CURVES, SMOOTH, chosen, doses

KINDS = ["one case", "several cases", "counts", "weights", "random slopes"]
INFORMATIVE = [2, 3, 5, 10, 40]


def rejects(kind: str, informative: int, rng: np.random.Generator) -> list[bool]:
    """40 clusters of 6 to 18 sets of 4. Two exposures with no effect vary in only some of them."""
    cluster = np.repeat(np.arange(40), rng.integers(6, 19, 40))
    shape = len(cluster), 4
    x, noise = rng.standard_normal(shape), rng.logistic if kind == "several cases" else rng.gumbel
    exposures = rng.standard_normal((2, *shape)) * (cluster < informative)[:, None]
    eta = 0.5 * x + (kind == "random slopes") * rng.normal(0, 0.5, 40)[cluster, None] * exposures[0]
    if kind == "counts":
        y = rng.negative_binomial(2, 2 / (2 + 3 * np.exp(eta)))
    else:
        y = (-eta - noise(size=shape)).argsort().argsort() < 1 + (kind == "several cases")
    weights = rng.lognormal(0, 0.7, 40)[cluster] * rng.lognormal(0, 0.5, len(cluster))
    result = jclogit.fit(
        np.vstack([exposures, x[None]]).reshape(3, -1).T,
        y.ravel(),
        np.arange(y.size) // 4,
        cluster=np.repeat(cluster, 4),
        counts=kind == "counts",
        sampling_weights=np.repeat(weights, 4) if kind == "weights" else None,
    )
    return [result.pvalues[0] < 0.05, result.wald_test(["x0", "x1"]).pvalue < 0.05]


def rates(kind: str, informative: int, runs: int) -> np.ndarray:
    """Of the test of one exposure, and of both."""
    rng = np.random.default_rng([KINDS.index(kind), informative])
    with warnings.catch_warnings(action="ignore", category=jclogit.SeparationWarning):
        return np.mean([rejects(kind, informative, rng) for _ in range(runs)], axis=0)


def print_cluster_grid(runs: int) -> None:
    rows = [
        [kind, *("{:.1%} / {:.1%}".format(*rates(kind, count, runs)) for count in INFORMATIVE)]
        for kind in KINDS
    ]
    measure.print_table(["Informative clusters", *map(str, INFORMATIVE)], rows)


def estimate_mean_slope_size(group_count: int, slope_sd: float, study_count: int) -> float:
    """Return how often a 5% test rejects a mean slope of zero, with 100 sets of 5 in each group."""
    rng = np.random.default_rng([group_count, round(100 * slope_sd)])
    sets = np.arange(500 * group_count) // 5
    groups = sets // 100
    rejections = 0
    for _ in range(study_count):
        x = rng.normal(size=len(sets))
        eta = rng.normal(0, slope_sd, group_count)[groups] * x
        y = chosen(x[:, None], eta, 5, rng).y.to_numpy()
        rejections += jclogit.fit(x, y, sets, random=[0], groups=groups).pvalues[0] < 0.05
    return rejections / study_count


def print_group_grid(study_count: int) -> None:
    group_counts = [5, 9, 20]
    rows = [
        [sd, *(f"{estimate_mean_slope_size(n, sd, study_count):.1%}" for n in group_counts)]
        for sd in (0, 0.2, 0.5)
    ]
    measure.print_table(
        ["Slopes' standard deviation", *(f"{n} groups" for n in group_counts)], rows
    )


def smooth_rates(curve: str, sets: int, runs: int) -> np.ndarray:
    """For each run: the band's coverage across the curve, whether the test rejects, and the edf."""
    found, grid = [], np.linspace(0.02, 0.98, 30)
    truth = CURVES[curve](grid) - CURVES[curve](np.array(0.5))
    for seed in range(runs):
        result = jclogit.clogit(SMOOTH, doses(sets, 5, curve, seed))
        with warnings.catch_warnings(action="ignore", category=jclogit.ExtrapolationWarning):
            band, test = result.effect("x0", grid, reference=0.5), result.smooth_tests().iloc[0]
        covered = np.mean((band.lower <= truth) & (truth <= band.upper))
        found.append([covered, test.pvalue < 0.05, test.edf])
    return np.array(found)


def print_curve_grid(runs: int) -> None:
    rows = []
    for curve in CURVES:
        studies = [smooth_rates(curve, set_count, runs) for set_count in (200, 1_000)]
        coverage = " / ".join(f"{x[:, 0].mean():.1%}" for x in studies)
        rejections = " / ".join(f"{x[:, 1].mean():.1%}" for x in studies)
        edf = " / ".join(f"{np.median(x[:, 2]):.1f}" for x in studies)
        rows.append([curve, coverage, rejections, edf])
    measure.print_table(
        ["200 / 1,000 sets of 1:4", "Band covers", "Test rejects", "Median edf"], rows
    )
