"""Whole fits against R, enumeration and hand algebra, and their invariances."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq
from scipy.special import gammaln, softmax

import jclogit
from tests.oracles import ROOT, Enumerated, R, infert, large_study, reference, same, study, subsets

INFERT = "case ~ spontaneous + induced + strata(stratum)"


@pytest.mark.parametrize("method", ["auto", "recursion"])
def test_infert(method):
    result = jclogit.clogit(INFERT, infert(), method=method)
    assert list(result.params.index) == ["spontaneous", "induced"]
    assert_allclose(result.params, [1.98587552, 1.40901163], atol=1e-8)
    assert_allclose(result.bse, [0.35244354, 0.36071244], atol=1e-8)
    assert_allclose([result.llnull, result.llf], [-90.7793549, -64.2022369], atol=1e-7)
    assert (result.nobs, result.n_strata, result.converged) == (248, 83, True)
    assert_allclose([result.aic, result.bic], 128.4044738 + 2 * np.array([2, np.log(248)]))


@pytest.mark.parametrize("design", R["fits"])
@pytest.mark.parametrize("formula", R["fits"]["pairs"])
def test_against_r(design, formula):
    expected, data = R["fits"][design][formula], reference(design)
    for frame in (data, pl.from_pandas(data)):
        result = jclogit.clogit(formula, frame)
        found = {name: getattr(result, name) for name in ("params", "bse", "llnull", "llf")}
        found |= {"wald": result.wald_test().statistic, "score": result.score_test().statistic}
        for name, value in found.items():
            assert_allclose(value, expected[name], rtol=1e-7, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("design", ["m_to_n", "large"])
def test_the_recursion_alone_against_r(design):
    formula = "y ~ x + z + age + strata(set)"
    result = jclogit.clogit(formula, reference(design), method="recursion")
    assert_allclose(result.params, R["fits"][design][formula]["params"], rtol=1e-7)
    assert_allclose(result.bse, R["fits"][design][formula]["bse"], rtol=1e-7)


def test_strata_of_50_000_rows_match_the_noncentral_hypergeometric():
    tables = [(9_000, 11_000, 11_500, 18_500), (700, 4_300, 4_500, 40_500)]

    def moments(beta, a, b, c, d):
        k = np.arange(max(0, a - d), a + min(b, c) + 1)
        cells = np.array([k, a + b - k, a + c - k, d - a + k])
        chance = softmax(beta * k - gammaln(cells + 1).sum(0))
        return chance @ k - a, chance @ (k - chance @ k) ** 2

    beta = brentq(lambda beta: sum(moments(beta, *t)[0] for t in tables), 0, 1, xtol=1e-14)
    x, y = (np.repeat(cell * 2, np.ravel(tables)) for cell in ([1, 1, 0, 0], [1, 0, 1, 0]))
    result = jclogit.fit(x, y, np.repeat([0, 1], 50_000))
    assert_allclose(result.params, beta, rtol=1e-9)
    assert_allclose(result.bse**-2, sum(moments(beta, *t)[1] for t in tables), rtol=1e-8)


@pytest.mark.parametrize("cases", [1, 2])
def test_a_large_fit_is_at_the_maximum_with_the_exact_information(cases):
    """Enumeration of all strata at once, at the estimate that the warm start led to."""
    X, y, strata = large_study(strata=20_000, sizes=(5, 5), cases=cases)
    result = jclogit.fit(X, y, strata)
    T = (subsets(5, cases) - y.reshape(-1, 1, 5)) @ X.reshape(-1, 5, 4)
    chance = softmax(T @ result.params, axis=1)
    mean = np.einsum("sk,skp->sp", chance, T)
    covariance = np.linalg.inv(np.einsum("sk,skp,skq->pq", chance, T, T) - mean.T @ mean)
    assert abs(covariance @ mean.sum(0)).max() < 1e-12
    assert_allclose(result.bse, np.sqrt(np.diag(covariance)), rtol=2e-9)


@pytest.mark.parametrize("seed", range(8))
def test_invariances(seed):
    X, y, strata = study(seed, one_case=seed % 2)
    rng = np.random.default_rng(seed)
    result = jclogit.fit(X, y, strata)
    for found, expected in zip(
        (result.params, result.bse, result.llf), Enumerated(X, y, strata).fit()
    ):
        assert_allclose(found, expected, rtol=1e-8)
    order = rng.permutation(len(y))
    same(jclogit.fit(X[order], y[order], strata[order]), result)
    same(jclogit.fit(X, y, np.array([f"set {k}" for k in rng.permutation(60)])[strata]), result)
    same(jclogit.fit(X + 100 * rng.standard_normal((60, 3))[strata], y, strata), result)
    scale = 10.0 ** rng.integers(-12, 13, 3)
    rescaled = jclogit.fit(X * scale, y, strata)
    assert_allclose(rescaled.params * scale, result.params, rtol=1e-8)
    assert_allclose(rescaled.bse * scale, result.bse, rtol=1e-8)
    assert_allclose(jclogit.fit(X, 1 - y, strata).params, -result.params, rtol=1e-8)


def test_batch_size_changes_only_rounding():
    X, y, strata = study(one_case=True)
    for size in (1, 7, 10**9):
        same(jclogit.fit(X, y, strata, batch_size=size), jclogit.fit(X, y, strata), 1e-11)


def test_uninformative_strata_are_set_aside_and_counted():
    X, y, strata = study()
    result = jclogit.fit(
        np.r_[X, np.ones((6, 3))], np.r_[y, 1, 1, 0, 0, 0, 1], np.r_[strata, 70, 70, 71, 71, 71, 72]
    )
    same(result, jclogit.fit(X, y, strata))
    assert result.tally == (len(y), y.sum(), 60, 6, 3, 0, 0)
    assert "6 rows, in 3 strata with no case or no control" in str(result.summary())


def test_other_data_of_the_same_kind_compile_nothing(compilations):
    jclogit.fit(*large_study(strata=9_000))
    jclogit.fit(*study(strata=40))
    compilations.clear()
    jclogit.fit(*large_study(1, strata=31_000))
    for strata, p in [(25, 1), (90, 2), (700, 7)]:
        jclogit.fit(*study(strata=strata, p=p))
    assert not compilations


def test_the_callers_arrays_are_neither_changed_nor_kept():
    X, y, strata = study()
    offset = np.linspace(0, 1, len(y))
    arrays = X, y, strata, offset
    copies = [array.copy() for array in arrays]
    result = jclogit.fit(X, y, strata, offset=offset)
    for array, copy in zip(arrays, copies):
        assert_array_equal(array, copy)
        array[...] = 0
    result.params[:] = 0
    fresh = jclogit.fit(*copies[:3], offset=copies[3])
    assert str(result.summary()) == str(fresh.summary())
    assert_allclose(result.predict(), copies[0] @ fresh.params + copies[3])
    with pytest.raises(AttributeError):
        result.llf = 0


def test_jax_settings_are_neither_changed_nor_in_the_way():
    X, y, strata = study()
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.debug_nans():
        result = jclogit.fit(X, y, strata)
    assert_allclose(result.params, Enumerated(X, y, strata).fit()[0], rtol=1e-10)
    assert type(result.params) is np.ndarray
    assert jax.numpy.ones(1).dtype == np.float32


def test_fits_from_several_threads():
    studies = [large_study(seed, 9_000) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda data: jclogit.fit(*data), studies))
    for data, result in zip(studies, results):
        assert_array_equal(result.params, jclogit.fit(*data).params)


def test_a_result_goes_to_another_process():
    result = jclogit.clogit(
        "case ~ ns(age + induced, df=2) + C(spontaneous) + strata(stratum)", infert()
    )
    code = "import pickle, sys; r = pickle.load(sys.stdin.buffer);"
    code += "print(r.summary(), r.predict().sum())"
    run = subprocess.run(
        [sys.executable, "-c", code], input=pickle.dumps(result), capture_output=True, cwd=ROOT
    )
    assert run.stdout.decode().strip() == f"{result.summary()} {result.predict().sum()}"


def test_a_result_can_be_kept_without_its_data():
    X, y, strata = large_study()
    result = jclogit.fit(X, y, strata)
    stored = pickle.dumps(result.without_data())
    assert len(stored) < 5_000 and len(pickle.dumps(result)) < 2 * X.nbytes
    small = pickle.loads(stored)
    assert str(small.summary()) == str(result.summary())
    assert_allclose(small.predict(X), X @ result.params)
    with pytest.raises(ValueError, match="kept without them"):
        small.residuals()


def test_an_array_fit_imports_nothing_it_does_not_need():
    code = (
        "import sys, numpy, jclogit;"
        "jclogit.fit([1, 0, 1, 0, 0, 1], [1, 0] * 3, numpy.arange(6) // 2);"
        "print([m for m in ('pandas', 'formulaic', 'optax', 'scipy', 'tqdm') if m in sys.modules])"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert run.stdout.strip() == "[]"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "breslow"}, "method must be 'auto' or 'recursion'"),
        ({"optimizer": "bfgs"}, "optimizer must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"tol": -1}, "tol must be"),
        ({"max_iter": 1.5}, "max_iter must be"),
        ({"start": [0, 0]}, "start must hold 3"),
        ({"dtype": "float16"}, "dtype must be"),
        ({"cov_type": "HC3"}, "cov_type must be"),
        ({"overdispersion": True}, "only to event counts"),
        ({"offset": "w"}, "only with a formula"),
        ({"counts": True, "method": "recursion"}, "need no recursion"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        jclogit.fit(*study(), **options)


def test_a_plain_formula_does_not_import_formulaic():
    code = f"import sys, pandas, jclogit; jclogit.clogit({INFERT!r}, pandas.read_csv(sys.argv[1]));"
    command = [
        sys.executable,
        "-c",
        code + "print('formulaic' in sys.modules)",
        "examples/infert.csv",
    ]
    assert subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout == "False\n"
