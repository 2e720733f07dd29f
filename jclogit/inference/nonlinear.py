"""Functions of the coefficients, with errors by the delta method."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special

from jclogit.aliases import Name, PyTree
from jclogit.errors import SeparationWarning, listing, warn
from jclogit.estimation.estimates import Estimates
from jclogit.inference.combinations import Combinations
from jclogit.inference.projection import Evaluator, Projection
from jclogit.settings import own_settings

Function: TypeAlias = Callable[[dict[Name, Array]], PyTree]
Functions: TypeAlias = str | Function | Sequence[str | Function] | Mapping[Name, str | Function]
Method: TypeAlias = Literal["projection", "delta"]

_SAME = "exp expm1 log1p log2 log10 sqrt abs sin cos tan tanh arctan arctan2 minimum maximum pi"
_KNOWN = {name: getattr(jnp, name) for name in _SAME.split()}
_KNOWN |= {"plogis": special.expit, "qlogis": special.logit, "pnorm": special.ndtr}
_KNOWN["log"] = lambda x, base=np.e: jnp.log(x) / jnp.log(base)
_KNOWN |= {"np": jnp, "jnp": jnp}


class Labelled(NamedTuple):
    rows: Combinations | Projection
    labels: list[Name]


def nlcom(estimates: Estimates, given: Functions, method: Method) -> Labelled:
    each = [given] if isinstance(given, str) or callable(given) else given
    if not len(each):
        raise ValueError("There must be at least one function of the coefficients.")
    named = each.items() if isinstance(each, Mapping) else [(_name(x), x) for x in each]
    functions = [(name, _read(estimates, x) if isinstance(x, str) else x) for name, x in named]
    labels: list[Name] = []

    def every(theta: Array) -> Array:
        params, parts = dict(zip(estimates.names, theta)), list[Array]()
        labels.clear()
        for name, function in functions:
            found = function(params)
            for key, x in found.items() if isinstance(found, Mapping) else [(name, found)]:
                parts.append(values := jnp.ravel(jnp.asarray(x, float)))
                labels.extend([f"{key}[{k}]" for k in range(len(values))] if np.ndim(x) else [key])
        return jnp.concatenate(parts)

    try:
        rows = delta(estimates, every)
        if method == "delta":
            return Labelled(rows, labels)
        evaluate = build_evaluator(jax.jit(lambda theta: (every(theta), jax.jacfwd(every)(theta))))
        evaluate(estimates.finite)  # so that tracing errors arise here
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            "The function must compute with jax.numpy, not NumPy or math, and branch with "
            "jnp.where, not if."
        ) from error
    except KeyError as error:
        raise ValueError(
            f"There is no coefficient {error}. The model has {listing(estimates.names)}."
        ) from None
    projection = Projection(
        estimate=rows.estimate,
        error=rows.error,
        df=rows.df,
        evaluate=evaluate,
        centre=estimates.finite,
        covariance=estimates.covariance,
    )
    return Labelled(projection, list(labels))


def build_evaluator(differentiate: Callable[[Array], tuple[Array, Array]]) -> Evaluator:
    """Wrap a compiled function that returns values and their Jacobian, to run in float64."""
    device = jax.local_devices(backend="cpu")[0]

    def evaluate(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with own_settings(device):
            values, jacobian = differentiate(theta)  # type: ignore[arg-type]
        return np.asarray(values), np.asarray(jacobian)

    return evaluate


def delta(estimates: Estimates, function: Callable[[Array], Array]) -> Combinations:
    """NaN where the function reads a coefficient that has no finite estimate."""
    with own_settings(jax.local_devices(backend="cpu")[0]):
        value = np.asarray(
            function(jnp.asarray(np.where(estimates.estimated, estimates.finite, np.nan)))
        )
        slopes = np.asarray(jax.jacrev(function)(jnp.asarray(estimates.finite)))
        if np.isnan(slopes).any():  # in reverse, one row's NaN reaches all the others
            slopes = np.asarray(jax.jacfwd(function)(jnp.asarray(estimates.finite)))
    lost = np.isnan(value)[:, None] & ~estimates.estimated
    return linearized(estimates, value, np.where(lost, 1, slopes))


def linearized(
    estimates: Estimates, value: np.ndarray, slopes: np.ndarray, by_name: bool = True
) -> Combinations:
    """A function's values, with the errors of its gradients."""
    smooth = np.isfinite(slopes).all(1)
    rows = Combinations.of(estimates, np.where(smooth[:, None], slopes, 0), 0 * value, by_name)
    if np.isinf(rows.estimate).any():
        warn("A row has NaN: it reads a coefficient with no finite estimate.", SeparationWarning)
    value = np.where(np.isfinite(rows.estimate) | np.isinf(value), value, np.nan)
    return rows._replace(
        estimate=value, error=np.where(smooth & np.isfinite(value), rows.error, np.nan)
    )


def _name(function: str | Function) -> str:
    return function if isinstance(function, str) else getattr(function, "__name__", "").strip("<>")


def _read(estimates: Estimates, text: str) -> Function:
    from jclogit.formula.syntax import with_aliases

    source, aliases = with_aliases(text, list(map(str, estimates.names)))
    cannot = f"Cannot read {text!r} as a function, such as '-a / b', of {listing(estimates.names)}"
    try:
        code = compile(source.replace("^", "**").strip(), "<nlcom>", "eval")
    except SyntaxError:
        raise ValueError(f"{cannot}.") from None

    def function(params: dict[Name, Array]) -> Array:
        try:
            return eval(code, {"__builtins__": {}} | _KNOWN | dict(zip(aliases, params.values())))
        except NameError as error:
            raise ValueError(f"{cannot}: {error.name} is not one of them.") from None

    return function
