"""The model as a scikit-learn estimator."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jclogit.aliases import Column, Covariates, Labels, Name
from jclogit.data import columns
from jclogit.data.coding import summed_offsets
from jclogit.data.outcome import looks_binary
from jclogit.data.rows import PerRow, read_rows
from jclogit.data.study import read_arrays
from jclogit.errors import counted
from jclogit.estimation.fitted import FittedData
from jclogit.fitting import fit
from jclogit.inference.prediction import LinearPredictor, linear_predictor, log_likelihoods
from jclogit.penalized import penalized_path
from jclogit.report.path import PenalizedPath
from jclogit.result import Result
from jclogit.tiles.hardware import Computation

_LIKELIHOOD_TOLERANCE = 1e-4  # in each stratum
_MAX_DOUBLINGS = 60  # more than the bits of a linear predictor

if TYPE_CHECKING:
    from sklearn.utils import Tags

try:
    from sklearn.base import BaseEstimator
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError:

    class BaseEstimator:  # type: ignore[no-redef]
        """Lets `from jclogit import *` work without scikit-learn."""

        def __new__(cls, *args: object, **options: object) -> Self:
            raise ImportError("ConditionalLogit needs scikit-learn: pip install scikit-learn.")


class ConditionalLogit(BaseEstimator):
    """Conditional logistic regression for scikit-learn's pipelines and searches.

    Give the strata as further columns of `y`, after the cases; or, with metadata routing, as
    `strata=`. Either way no transformer can touch them. Split with `GroupKFold` or the like.

    Args:
        alpha: The penalty, as for `penalized_path`. At 0 the model is that of `fit`.
        l1_ratio: 1 for the lasso, 0 for ridge.
        penalty_factor: As for `penalized_path`.
        standardize: As for `penalized_path`.
        firth: As for `fit`, with no other penalty.
        tol: As for whichever of those two does the fitting.
        max_iter: Likewise.

    Attributes:
        coef_: One finite coefficient for each column, as feature selectors need. It is 0 for an
            aliased column. Under separation it is large enough that `X @ coef_` gives the fit's
            limiting likelihood; `result_.params` has the infinite estimates.
        result_: The `Result`, or with a penalty the `PenalizedPath`.
    """

    # Under metadata routing, these are wanted without a call of `set_fit_request`.
    __metadata_request__fit: ClassVar = {"strata": True, "offset": True}
    __metadata_request__score: ClassVar = {"strata": True, "offset": True}
    __metadata_request__predict: ClassVar = {"offset": True}

    def __init__(
        self,
        alpha: float = 0.0,
        *,
        l1_ratio: float = 1.0,
        penalty_factor: ArrayLike | Mapping[Name, float] | None = None,
        standardize: bool = True,
        firth: bool = False,
        tol: float | None = None,
        max_iter: int | None = None,
    ) -> None:
        self.alpha, self.l1_ratio, self.penalty_factor = alpha, l1_ratio, penalty_factor
        self.standardize, self.firth, self.tol, self.max_iter = standardize, firth, tol, max_iter

    def fit(
        self,
        X: Covariates,
        y: Column | Labels,
        strata: Labels | None = None,
        *,
        offset: Column | None = None,
        sample_weight: Column | None = None,
    ) -> Self:
        """`sample_weight` is `fit`'s `sampling_weights`: the same throughout each stratum."""
        if not (isinstance(self.alpha, int | float | np.number) and 0 <= self.alpha < np.inf):
            raise ValueError(f"alpha must be one number of at least 0, not {self.alpha!r}.")
        if self.firth and self.alpha:
            raise ValueError("firth=True is a penalty of its own, so it needs alpha=0.")
        cases, strata = _cases_and_strata(y, strata)
        validate_data(self, X, skip_check_array=True)
        given = {"tol": self.tol, "max_iter": self.max_iter}
        options: dict = {name: value for name, value in given.items() if value is not None}
        options |= {"offset": offset, "sampling_weights": sample_weight}
        self.result_: Result | PenalizedPath
        if self.alpha:
            self.result_ = penalized_path(
                X,
                cases,
                strata,
                alphas=[self.alpha],
                l1_ratio=self.l1_ratio,
                penalty_factor=self.penalty_factor,
                standardize=self.standardize,
                **options,
            )
        else:
            self.result_ = fit(X, cases, strata, firth=self.firth, **options)
        if isinstance(self.result_, Result):
            self.coef_ = _compute_finite_coefficients(self.result_)
        else:
            self.coef_ = np.array(self.result_.params).ravel()
        self._fitted_strata = _census(cases, strata)
        return self

    def predict(self, X: Covariates, *, offset: Column | None = None) -> np.ndarray:
        """The linear predictor, which ranks the rows of a stratum."""
        return self._predictor(X, offset).limit

    def score(
        self,
        X: Covariates,
        y: Column | Labels,
        strata: Labels | None = None,
        *,
        offset: Column | None = None,
        sample_weight: Column | None = None,
    ) -> float:
        """The mean conditional log-likelihood of the informative strata.

        Raises:
            ValueError: If a stratum had other rows in the fit, as when a splitter ignores groups.
        """
        cases, strata = _cases_and_strata(y, strata)
        predictor = self._predictor(X, offset)
        offset = summed_offsets([] if offset is None else [offset], len(predictor.finite))
        per_row = PerRow(offset, sampling_weights=sample_weight)
        study = read_arrays(X, cases, strata, per_row)
        _check_whole_strata(self._fitted_strata, _census(cases, strata))
        held_out = study.checked().strata
        values = log_likelihoods(predictor, held_out)[held_out.used]
        return float(np.average(values, weights=held_out.weight()[held_out.used]))

    def _predictor(self, X: Covariates, offset: Column | None) -> LinearPredictor:
        check_is_fitted(self, "result_")
        validate_data(self, X, skip_check_array=True, reset=False)
        if isinstance(self.result_, Result):
            estimates = self.result_._estimates
            return linear_predictor(estimates, estimates.coding.new_rows(X, offset))
        eta = self.result_.predict(X, self.result_.alphas[0], offset=offset)
        return LinearPredictor(np.array(eta), None, None, Computation.on(None))

    def __sklearn_tags__(self) -> "Tags":
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.target_tags.required = True
        return tags


def _compute_finite_coefficients(result: Result) -> np.ndarray:
    """Return a point on `result.limit` whose log-likelihood is within tolerance of the limit's."""
    finite, direction = map(np.array, result.limit)
    if not direction.any():
        return finite
    data = result._data
    assert isinstance(data, FittedData)
    strata = data.strata
    predictor = linear_predictor(result._estimates, data)
    assert predictor.drift is not None
    limit = log_likelihoods(predictor, strata)[strata.used]
    distance = 1 / np.nanmax(abs(predictor.drift))
    for _ in range(_MAX_DOUBLINGS):
        eta = predictor.finite + distance * predictor.drift
        values = log_likelihoods(predictor._replace(finite=eta, drift=None, slack=None), strata)
        if np.max(limit - values[strata.used]) < _LIKELIHOOD_TOLERANCE:
            break
        distance *= 2
    return finite + distance * direction


def _cases_and_strata(y: Column | Labels, strata: Labels | None) -> tuple[Column, Labels]:
    parts = columns.frame_columns(y)
    if parts is None:
        parts = list(values.T) if (values := np.asarray(y)).ndim == 2 else [y]
    cases, *labels = parts
    if labels and strata is not None:
        raise ValueError("The strata are given twice: as columns of y, and as strata=. Drop one.")
    if strata is not None:
        return cases, strata
    if not labels:
        raise ValueError(
            "fit and score both need the strata. Give y two columns, the cases and then the "
            "strata, as in data[['case', 'set']]. Or pass strata=, which a search hands on to "
            "score only after sklearn.set_config(enable_metadata_routing=True)."
        )
    if len(labels) == 1 and looks_binary(labels[0]):
        raise ValueError(
            "The second column of y should hold the strata, but has only 0 and 1. The cases come "
            "first. If those are the strata, label them otherwise, or pass them as strata=."
        )
    return cases, labels


def _census(cases: Column, strata: Labels) -> pd.DataFrame:
    """Each stratum's rows and cases, by its label."""
    rows = read_rows(cases, strata, PerRow(), count=len(np.asarray(cases)))
    found = rows.grouped(None)
    index = pd.MultiIndex.from_arrays([np.asarray(column) for column in found.labels])
    return pd.DataFrame({"rows": found.size, "cases": found.cases}, index)


def _check_whole_strata(fitted: pd.DataFrame, scored: pd.DataFrame) -> None:
    """A stratum may be scored as it was fitted, or be new. Anything else is part of one."""
    if fitted.index.nlevels != scored.index.nlevels:
        return
    place = fitted.index.get_indexer(scored.index)
    split = (place >= 0) & (fitted.to_numpy()[place] != scored.to_numpy()).any(1)
    if split.any():
        first = ", ".join(map(str, scored.index[split.argmax()]))
        raise ValueError(
            f"{counted(int(split.sum()), 'stratum', 'strata')}, such as {first}, had other rows in "
            "the fit, so this would score parts of strata. Keep them whole with cv=GroupKFold() "
            "and groups=strata. If they are new strata, give them labels of their own."
        )
