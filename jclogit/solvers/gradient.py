"""optax optimizers, on whitened coefficients, held to Newton's stopping rule."""

from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jclogit.aliases import AnyArray, Optimizer
from jclogit.likelihood.objective import Objective, Point
from jclogit.settings import own_settings
from jclogit.solvers.line_search import line_search
from jclogit.solvers.newton import Solution, Status, Stopping, judge, negligible, step_from
from jclogit.streams import announce

Update = Callable[..., tuple[AnyArray, optax.OptState]]  # of a gradient, state, point and value


class _WantsValues(Exception):
    """The optimizer calls the objective itself, so its update cannot be compiled."""


def maximize(
    objective: Objective, start: np.ndarray, optimizer: Optimizer, stopping: Stopping
) -> Solution:
    """The optimizer sees a loss with a unit Hessian at zero, so its usual learning rates apply.

    The information is used for that scaling and to check the answer, never for a step.
    """
    null = objective.evaluate(np.zeros_like(start))
    point = objective.evaluate(start) if start.any() else null
    if (status := judge(objective, null, stopping)[1]) is Status.SINGULAR:
        return Solution(point, start, status, 0)
    size = max(abs(null.value), objective.unit)
    basis = _whitening(null.information / size, objective.reach)
    lbfgs = isinstance(optimizer, str)
    transformation = optax.with_extra_args_support(_lbfgs() if lbfgs else optimizer)

    def loss(z: np.ndarray) -> tuple[np.float64, np.ndarray]:
        _, value, gradient, _ = objective.evaluate(basis @ z, information=False)
        return np.float64(-value / size), -gradient @ basis / size

    update = _updater(transformation, loss, _lbfgs_update() if lbfgs else None)
    information, steps, next_check = point.information, 0, 25
    with own_settings(jax.local_devices(backend="cpu")[0]):
        z = np.linalg.solve(basis, start)
        state = transformation.init(jnp.asarray(z))
        while steps < stopping.max_iter:
            step = step_from(objective, point.gradient, information)
            if negligible(objective, step, stopping.tol) or steps >= next_check:
                point = objective.evaluate(point.theta)
                information = point.information
                next_check = max(next_check, 2 * steps)
                if judge(objective, point, stopping)[1] is not None:
                    break
            announce(f"Step {steps + 1}")
            value = np.float64(-point.value / size)
            gradient = -point.gradient @ basis / size
            change, state = update(gradient, state, z, value)
            better: Point | None
            if lbfgs:
                better = line_search(objective, point, -basis @ change, information=False)
            else:
                better = objective.evaluate(basis @ (z + change), information=False)
            if better is None or not np.isfinite([better.value, *better.gradient]).all():
                break
            z = np.linalg.solve(basis, better.theta) if lbfgs else z + change
            point, steps = better, steps + 1
    point = point if point.information.size else objective.evaluate(point.theta)
    stopped = Status.OUT_OF_STEPS if steps == stopping.max_iter else Status.STALLED
    return Solution(point, point.theta, judge(objective, point, stopping)[1] or stopped, steps)


def _whitening(information: np.ndarray, reach: np.ndarray) -> np.ndarray:
    scale = np.maximum(np.sqrt(abs(np.diag(information))), 1e-12 * reach)
    values, vectors = np.linalg.eigh(information / np.outer(scale, scale))
    return (vectors / np.sqrt(np.maximum(values, 1e-12))) @ vectors.T / scale[:, None]


@cache
def _lbfgs() -> optax.GradientTransformation:
    return optax.scale_by_lbfgs(memory_size=20, scale_init_precond=False)


@cache
def _lbfgs_update() -> Update:
    return jax.jit(lambda gradient, state, z, value: _lbfgs().update(gradient, state, z))


def _updater(
    transformation: optax.GradientTransformationExtraArgs,
    loss: Callable[[np.ndarray], tuple[np.float64, np.ndarray]],
    compiled: Update | None,
) -> Update:
    def update(
        gradient: AnyArray,
        state: optax.OptState,
        z: AnyArray,
        value: AnyArray,
        *,
        value_fn: Callable[[jax.Array], jax.Array],
    ) -> tuple[jax.Array, optax.OptState]:
        return transformation.update(
            gradient, state, z, value=value, grad=gradient, value_fn=value_fn
        )

    def refuse(z: jax.Array) -> jax.Array:
        raise _WantsValues

    def on_host(z: jax.Array) -> tuple[jax.Array, jax.Array]:
        with jax.disable_jit(False):
            return jax.tree.map(jnp.asarray, loss(np.asarray(z)))

    value_fn = jax.custom_vjp(lambda z: on_host(z)[0])
    value_fn.defvjp(on_host, lambda gradient, cotangent: (gradient * cotangent,))
    program = compiled or jax.jit(partial(update, value_fn=refuse))

    def run(*args: AnyArray) -> tuple[np.ndarray, optax.OptState]:
        nonlocal program
        try:
            change, state = program(*args)
        except _WantsValues:
            program = jax.disable_jit()(
                lambda *a: update(*jax.tree.map(jnp.asarray, a), value_fn=value_fn)
            )
            change, state = program(*args)
        return np.asarray(change, np.float64), state

    return run
