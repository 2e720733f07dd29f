"""The conditional likelihood as pure JAX functions.

Each works over the last axis, with any batch axes, and composes with `jit`, `vmap`, sharding and
derivatives of any order. Results have the dtype of `eta`, except that 16-bit input gives float32.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jclogit.aliases import AnyArray, Method
from jclogit.checks import one_of
from jclogit.functional import evaluation
from jclogit.functional.batching import working_dtype
from jclogit.functional.evaluation import Draw
from jclogit.functional.validation import check_draw_size, check_draws, read_case_count
from jclogit.kernels import short
from jclogit.kernels.dispatch import Kernel


def log_esp(
    eta: ArrayLike,
    m: ArrayLike,
    where: ArrayLike | None = None,
    *,
    max_cases: int | None = None,
    method: Method = "auto",
) -> Array:
    """The log of the `m`-th elementary symmetric polynomial of `exp(eta)`.

    Args:
        eta: Log odds, `[..., n]`. A row at `-inf` is never a case. `+inf` gives the limit in
            which all such rows grow together: they are certain cases, or, if there are more of
            them than `m`, they share the cases equally.
        m: The number of cases, `[...]`; it may be traced. An impossible one gives `-inf`. One
            that is not a whole number raises ValueError, or gives NaN if it is traced.
        where: False on padding, whose values are never read.
        max_cases: A static bound on `m`. With 1, a traced `m` costs what a softmax does.
            A stratum that exceeds the bound gives NaN.
        method: `"recursion"` uses the recursion and autodiff alone.

    Returns:
        One value per stratum, `[...]`.

    Example:
        >>> round(float(jnp.exp(log_esp(jnp.log(jnp.array([1.0, 2.0, 3.0])), 2))))
        11
    """
    return _evaluate(evaluation.compute_log_esp, eta, m, where, max_cases, method)


def log_prob(
    eta: ArrayLike,
    y: ArrayLike,
    where: ArrayLike | None = None,
    *,
    max_cases: int | None = None,
    method: Method = "auto",
) -> Array:
    """The log-probability of the cases `y`, given their number: one value per stratum.

    `y` is boolean or 0/1, `[..., n]`; any other value gives NaN. The derivative in a floating `y`
    is `eta`, with the number of cases held fixed, so a straight-through sample gets the exact
    gradient of the expected log-probability. See `log_esp` for the rest.

    Example:
        >>> eta = jnp.array([0.0, 2.0]) * jnp.log(3.0)
        >>> round(float(jnp.exp(log_prob(eta, jnp.array([0, 1])))), 6)
        0.9
    """
    cases = (
        np.count_nonzero(np.atleast_1d(y), -1) if isinstance(y, np.ndarray | list | tuple) else y
    )
    kernel = _choose_kernel(eta, cases, max_cases, method)
    return evaluation.evaluate_log_prob(_array(eta), _array(y), _array(where), kernel, max_cases)


def inclusion_probabilities(
    eta: ArrayLike,
    m: ArrayLike,
    where: ArrayLike | None = None,
    *,
    max_cases: int | None = None,
    method: Method = "auto",
) -> Array:
    """Each row's probability of being a case, given that its stratum has `m`.

    They sum to `m`, and are the gradient of `log_esp`, which describes the arguments. Padding
    gets 0, as does every row when `m` is impossible.
    """
    return _evaluate(evaluation.compute_inclusion_probabilities, eta, m, where, max_cases, method)


def entropy(
    eta: ArrayLike,
    m: ArrayLike,
    where: ArrayLike | None = None,
    *,
    max_cases: int | None = None,
    method: Method = "auto",
) -> Array:
    """The entropy of each stratum's set of `m` cases, in nats.

    An impossible `m` gives `-inf`, the log of its number of sets. See `log_esp` for the rest.

    Example:
        >>> round(float(jnp.exp(entropy(jnp.zeros(4), 2))))
        6
    """
    return _evaluate(evaluation.compute_entropy, eta, m, where, max_cases, method)


def kl_divergence(
    eta: ArrayLike,
    other: ArrayLike,
    m: ArrayLike,
    where: ArrayLike | None = None,
    *,
    max_cases: int | None = None,
    method: Method = "auto",
) -> Array:
    """The mean of `log_prob(eta, y) - log_prob(other, y)` over sets of `m` cases drawn from `eta`.

    It is `inf`, with a gradient of 0, if `other` rules out a set that `eta` could draw or if `m` is
    impossible. See `log_esp` for the rest.
    """
    return _evaluate(evaluation.compute_kl_divergence, eta, m, where, max_cases, method, other)


def mode(eta: ArrayLike, m: ArrayLike, where: ArrayLike | None = None) -> Array:
    """The likeliest set of `m` cases, as booleans `[..., n]`. Of equal rows, the first are taken.

    The arguments, the result and invalid input are as for `sample`.

    Example:
        >>> mode(jnp.array([0.0, 2.0, 0.0, -1.0]), 2).tolist()
        [True, True, False, False]
    """
    count = read_case_count(m)
    draw = evaluation.find_mode(_array(eta), count, _array(where), _rounded_up(_known_bound(m)))
    return _finalize_draw(draw, eta, count, None)


def sample(
    key: Array,
    eta: ArrayLike,
    m: ArrayLike,
    where: ArrayLike | None = None,
    *,
    max_cases: int | None = None,
    straight_through: bool = False,
) -> Array:
    """Draw exactly `m` cases per stratum, each set with the probability that `log_prob` gives it.

    Args:
        key: One JAX random key. For many draws, broadcast `eta` or `m`.
        eta: Log odds, as for `log_esp`.
        m: The number of cases, as for `log_esp`.
        where: False on padding.
        max_cases: A static bound on `m`.
        straight_through: Give the draw the derivatives of `inclusion_probabilities`.

    Returns:
        Booleans `[..., n]`. With `straight_through`, or a traced `m` of a floating dtype, the same
        draw as 0.0 and 1.0, and NaN in a stratum whose input is invalid.

    Raises:
        ValueError: If a boolean draw has invalid input: `eta` has NaN, or `m` is impossible or
            above `max_cases`. Traced values cannot raise, so then every row of that stratum is
            True, padding included.
    """
    if not isinstance(straight_through, bool | np.bool_):
        raise ValueError(
            "straight_through must be True or False. Under jit, name it in static_argnames."
        )
    count = read_case_count(m)
    kernel = _choose_kernel(eta, m, max_cases, "auto")
    if kernel.name == "roots":
        kernel = Kernel("roots", _rounded_up(_known_bound(m)) if max_cases is None else max_cases)
    draw = evaluation.draw_sample(key, _array(eta), count, _array(where), kernel, max_cases)
    if not straight_through:
        return _finalize_draw(draw, eta, count, max_cases)
    probabilities = inclusion_probabilities(eta, m, where, max_cases=max_cases)
    return evaluation.convert_to_float(draw, probabilities.dtype, probabilities)


def _evaluate(
    function: Callable[..., Array],
    eta: ArrayLike,
    m: ArrayLike,
    where: ArrayLike | None,
    max_cases: int | None,
    method: Method,
    other: ArrayLike | None = None,
) -> Array:
    count = read_case_count(m)
    kernel = _choose_kernel(eta, m, max_cases, method)
    return evaluation.evaluate_given_count(
        function, _array(eta), count, _array(where), kernel, max_cases, _array(other)
    )


def _finalize_draw(draw: Draw, eta: ArrayLike, m: AnyArray, max_cases: int | None) -> Array:
    """Return the cases, and report invalid input by an error or NaN where that is possible."""
    if jnp.issubdtype(m.dtype, jnp.floating):
        return evaluation.convert_to_float(draw, working_dtype(jnp.asarray(eta)))
    check_draw_size(m, draw.cases.shape[-1], max_cases)
    check_draws(draw.invalid)
    return draw.cases


def _choose_kernel(eta: AnyArray, m: AnyArray, max_cases: int | None, method: str) -> Kernel:
    """The cheapest kernel for what is known of `m` without reading a device."""
    one_of("method", method, "auto", "recursion")
    if max_cases is not None and not (isinstance(max_cases, int | np.integer) and max_cases >= 0):
        raise ValueError(f"max_cases must be a static integer of at least 0, not {max_cases!r}.")
    max_cases = _known_bound(m) if max_cases is None else max_cases
    if method == "recursion":
        return Kernel("recursion", max_cases)
    if max_cases is not None and max_cases <= 1:
        return Kernel("softmax")
    rows = (np.shape(eta) or (1,))[-1]
    fits = max_cases is not None and rows > 1 and rows * max_cases <= short.MOST_TERMS
    return Kernel("short", max_cases) if fits else Kernel("roots")


def _known_bound(m: AnyArray) -> int | None:
    on_host = isinstance(m, int | np.integer | np.ndarray)
    return int(np.nan_to_num(np.max(m, initial=0))) if on_host else None


def _rounded_up(bound: int | None) -> int | None:
    """To a power of two, so that not every `m` compiles anew."""
    return None if bound is None else 1 << max(bound - 1, 0).bit_length()


def _array(x: AnyArray) -> AnyArray:
    return jnp.asarray(x) if isinstance(x, list | tuple) else x
