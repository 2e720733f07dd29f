"""The exposures and the study of the covariates, from arrays or a formula."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jclogit.aliases import Column, Context, Covariates, Data, Labels, Name
from jclogit.data import columns
from jclogit.data.limits import MOST_COLUMNS
from jclogit.data.matrix import Matrix, Send, read_matrix
from jclogit.data.rows import PerRow
from jclogit.data.study import Study
from jclogit.fitting import read_study


class Exposures(NamedTuple):
    names: Sequence[Name]
    single: Matrix  # those of one column
    several: dict[int, Matrix]  # the others, by their places in `names`


def from_arrays(
    exposures: Covariates,
    y: Column,
    strata: Labels | None,
    covariates: Covariates | None,
    per_row: PerRow,
    send: Send,
) -> tuple[Exposures, Study]:
    matrix, rows = read_matrix(exposures, "exposures", send), len(np.asarray(y))
    X = (
        Matrix.empty(rows)
        if covariates is None
        else read_matrix(covariates, "covariates", lambda X: X)
    )
    columns.shared_index(
        {"exposures": exposures, "y": y, "strata": strata, "covariates": covariates}
    )
    for name, own in (("exposures", matrix), ("covariates", X)):
        if len(own) != rows:
            raise ValueError(f"{name} has {len(own):,} rows but y has {rows:,}.")
    study = read_study(
        X if covariates is None else covariates, y, strata, None, per_row, MOST_COLUMNS, send=send
    )
    return Exposures(matrix.names, matrix.by_columns(), {}), study


def from_formula(
    formula: str,
    data: Data,
    covariates: object,
    per_row: PerRow,
    context: Context | None,
    subset: Column | str | None,
    send: Send,
) -> tuple[Exposures, Study]:
    from jclogit.formula.design import matrix_of
    from jclogit.formula.expressions import Scope
    from jclogit.formula.reading import Reader

    if not isinstance(covariates, str | None):
        raise ValueError("With a formula, give covariates as terms, as in 'age + C(smoking)'.")
    reader = Reader(formula, data, per_row, context, subset)
    if reader.formula.cluster:
        raise ValueError(
            "screen takes no cluster() term: its tests assume independent strata. Fit each "
            "exposure with clogit, which does."
        )
    shared = reader.with_terms(covariates or "1")
    study = reader.study(shared, False, MOST_COLUMNS, send).checked()
    study.refuse_table("screen")
    left_out = ~study.strata.complete()
    products = [x for x in reader.formula.products if x not in shared.products]
    matrix, terms = reader.each_alone(products, left_out)

    names, each, end = [], [], 0
    for product, term in zip(products, terms):
        own, end = matrix.select(slice(end, end + term.width)), end + term.width
        # As in a fit, x:g beside x has only the columns that it adds, and one has an odds ratio.
        if term.width > 1 and (related := [x for x in shared.products if set(x) & set(product)]):
            variables = [part for x in (*related, product) for part in x]
            scope = Scope.of(variables, reader.table, reader.context)
            ((*_, added),), values, _ = reader.terms([[*related, product]], scope, left_out)
            own = matrix_of([added], values, reader.table) if added.pieces else own
        names.append(own.names[0] if len(own.names) == 1 else term.name)
        each.append(own)
    single = [x for x in each if len(x.names) == 1]
    joined = Matrix(
        tuple(x.parts[0] for x in single),
        tuple(x.names[0] for x in single),
        np.array([x.eps[0] for x in single]),
    )
    return Exposures(
        names,
        send(joined) if single else joined,
        {k: x for k, x in enumerate(each) if len(x.names) > 1},
    ), study
