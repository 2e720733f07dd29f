"""Sweeps over long vectors, with spans so short that every stratum can straddle one."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jclogit
from jclogit.data import vectors
from jclogit.data.strata import group
from tests.oracles import Enumerated, study


@pytest.fixture(autouse=True, params=[1, 7, 64])
def short_spans(request, monkeypatch):
    monkeypatch.setattr(vectors, "_SPAN", request.param)


@pytest.mark.parametrize("falls", [False, True])
def test_strata_are_those_of_pandas(falls):
    rng = np.random.default_rng(0)
    keys, y, dropped = np.sort(rng.integers(60, size=200)), *(rng.random((2, 200)) < 0.4)
    keys = np.roll(keys, 64 * falls)  # its only fall is then between two spans
    frame = pd.DataFrame({"key": keys, "y": y, "kept": ~dropped, "both": y & ~dropped})
    by, strata = frame.groupby("key"), group(keys, y)
    assert_array_equal(strata.size, by.size())
    assert_array_equal(strata.cases, by.y.sum())
    assert_array_equal(strata.used, by.y.any() & ~by.y.all())
    assert_array_equal(strata.rows(strata.leader)[strata.used], by.y.idxmax()[strata.used])
    fewer = strata.without(dropped)
    assert (fewer.size == 0).any()
    assert_array_equal(fewer.size, by.kept.sum())
    assert_array_equal(fewer.cases, by.both.sum())


@pytest.mark.parametrize("one_case", [True, False])
def test_a_fit_is_that_of_enumeration(one_case):
    X, y, strata = study(one_case=one_case, sizes=(2, 5))
    result = jclogit.fit(X, y, strata)
    assert_allclose((result.params, result.bse), Enumerated(X, y, strata).fit()[:2], rtol=1e-9)
    assert result.nobs == len(y)


@pytest.mark.parametrize("wrong", [0.5, np.inf])
def test_the_last_outcome_is_checked(wrong):
    X, y, strata = study()
    with pytest.raises(ValueError, match="must be binary"):
        jclogit.fit(X, np.append(y[:-1], wrong), strata)
