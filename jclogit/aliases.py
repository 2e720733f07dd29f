"""Names for the kinds of value that cross the package's edge."""

from collections.abc import Hashable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import jax
import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from narwhals.typing import IntoFrame
    from optax import GradientTransformation
    from pandas import DataFrame, Index, Series
    from scipy.sparse import sparray, spmatrix
else:  # a fit to arrays imports none of these
    Axes = IntoFrame = GradientTransformation = Any
    DataFrame = Index = Series = sparray = spmatrix = Any

# What users bring.
Column: TypeAlias = ArrayLike | Series  # one value per row, in any library's array or series
Labels: TypeAlias = Column | IntoFrame | Sequence[Column]  # one column of labels, or several
Covariates: TypeAlias = Column | IntoFrame | sparray | spmatrix
Data: TypeAlias = DataFrame | IntoFrame | Mapping[str, Column] | str | PathLike[str]
Context: TypeAlias = Mapping[str, object]  # a formula's own functions and constants
Name: TypeAlias = Hashable  # of a coefficient or a term: a frame's columns can have any
Devices: TypeAlias = str | jax.Device | Sequence[jax.Device]
Optimizer: TypeAlias = Literal["newton", "lbfgs"] | GradientTransformation
Method: TypeAlias = Literal["auto", "recursion"]
Interval: TypeAlias = Literal["wald", "profile"]
PyTree: TypeAlias = Any

# What they get: an array after arrays, and a pandas object after a frame or a formula.
Labelled: TypeAlias = np.ndarray | Series | DataFrame

AnyArray: TypeAlias = Any  # NumPy's or JAX's, in code that serves both
