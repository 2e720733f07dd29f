"""Uniform draws of the assignments that share the data's totals and sufficient statistic."""

import numpy as np

from jclogit import checks
from jclogit.aliases import Column, Context, Covariates, Data, Labels
from jclogit.data.limits import check_memory
from jclogit.exact.chain import Chain
from jclogit.exact.lattice import lattice_of, read
from jclogit.exact.permutation import dealt
from jclogit.exact.polynomials import Polynomial, choices, windows


@checks.suggesting
def sample_assignments(
    X: Covariates | str,
    y: Column | Data,
    strata: Labels | None = None,
    *,
    draws: int = 1,
    seed: int | None = 0,
    trials: Column | str | None = None,
    subset: Column | str | None = None,
    context: Context | None = None,
) -> np.ndarray:
    """Booleans `[draws, rows]`: outcomes with the same stratum totals and the same T as `y`.

    Every such assignment to the labelled rows is equally likely, whatever the coefficients are. A
    row with a missing value keeps its outcome. In a table, the draws count each row's cases.
    """
    draws = checks.whole_number("draws", draws, 1)
    study = read(X, y, strata, trials, subset, context)
    check_memory(
        12 * draws * len(study.strata.y), f"Making {draws:,} draws", "Draw them in batches."
    )
    lattice = lattice_of(study)
    generator = np.random.default_rng(seed)
    polynomials, members, bounds, through = list[Polynomial](), [], [], 0
    for number, cases in enumerate(lattice.cases):
        own = lattice.stratum(number)
        patterns, which = np.unique(lattice.points[own], axis=0, return_inverse=True)
        members += [lattice.rows[own][which.ravel() == j] for j in range(len(patterns))]
        new = [
            choices(x, study.strata.people_on(rows).sum(), cases)
            for x, rows in zip(patterns, members[len(polynomials) :])
        ]
        # The running number of cases must come right at the end of every stratum.
        bounds.append(through + np.array(windows(new, np.array([cases])))[:, 1:, 0])
        polynomials += new
        through += cases
    low, high = windows(polynomials, np.append(through, lattice.total))
    low[1:, 0], high[1:, 0] = np.concatenate(bounds, axis=1)

    result = np.tile(study.strata.y, (draws, 1))
    for rows, taken in zip(members, Chain(polynomials, low, high).draw(generator, draws)):
        if study.strata.trials is None:
            result[:, rows] = generator.permuted(np.arange(len(rows)) < taken[:, None], axis=1)
        else:
            for row, count in zip(rows, dealt(generator, study.strata.trials[rows], taken)):
                result[:, row] = count
    return result
