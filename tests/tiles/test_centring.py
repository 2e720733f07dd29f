"""Rows whose outcome is certain change nothing, however wild they are and wherever they stand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jclogit
from tests.oracles import Enumerated, large_study, same, study


@pytest.mark.parametrize("table", [False, True])
@pytest.mark.parametrize("case", [0, 1])
def test_outliers_that_fill_most_of_a_stratum(table, case):
    X, y, strata = study(sizes=(4, 5))
    wild = np.tile([(2 * case - 1) * 999_999_999, 0, 0], (6, 1))
    more = np.r_[wild, X], np.r_[[case] * 6, y], np.r_[[0] * 6, strata]
    people = np.r_[[50] * 6, np.ones(len(y), int)]
    options = {"trials": people} if table else {}
    result = jclogit.fit(more[0], more[1] * (people if table else 1), more[2], **options)
    params, bse, _ = Enumerated(X, y, strata).fit()
    assert_allclose([result.params, result.bse], [params, bse], rtol=1e-6)


@pytest.mark.parametrize(("level", "wild"), [(0, -99_999_999), (1e8, 0)])
def test_a_sparse_column_with_an_outlier_or_a_zero_among_timestamps(level, wild):
    X, y, strata = large_study(strata=4_000, p=1, sizes=(4, 5))
    X = np.where(strata[:, None] < 300, X + level, 0)
    rare = sparse.random_array((len(y), 40), density=0.03, random_state=0, format="csr")
    clean = sparse.hstack([X, rare], "csr")
    first = sparse.csr_array(np.eye(1, 41) * wild)
    result = jclogit.fit(sparse.vstack([first, clean]), np.r_[False, y], np.r_[0, strata])
    assert result._data.full.tiles.sparse
    same(result, jclogit.fit(clean.toarray(), y, strata), 1e-6)
