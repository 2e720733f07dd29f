"""The traced search for the maximizer of a penalized likelihood, and its implicit derivatives."""

from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jclogit.functional.conditioning import Basis, apply_basis, find_basis
from jclogit.kernels.algebra import dot
from jclogit.kernels.sharding import looping_by_shard
from jclogit.likelihood import products, tile_functions
from jclogit.solvers.halving import State, advance
from jclogit.solvers.step import Precision
from jclogit.tiles.tile import Tile

# A combination that separates rows is too ill-conditioned to go on with when their residuals are
# near `1 / Precision.solvable`. Rows count as decided below this multiple of that.
_DECIDED_RESIDUAL = 100
# Each pass divides those residuals by e, so this many reach that size in float64 too.
_FIRST_ATTEMPT_PASSES = 30


class Problem(NamedTuple):
    tiles: list[Tile]
    ridge: Array  # [p, p]


class _Solution(NamedTuple):
    theta: Array  # the maximizer, or else the best point found
    failed: Array
    pass_count: Array


def maximize(problem: Problem, tol: float, max_iter: int) -> tuple[Array, Array]:
    """Return the differentiable maximizer, or constant zeros, and whether the search failed."""

    def search(problem: Problem) -> _Solution:
        return _run_newton(problem, _initialize_solution(problem), tol, max_iter)

    solution = looping_by_shard(search)(lax.stop_gradient(problem))
    return _make_differentiable(problem, solution), solution.failed


def maximize_with_ridge(
    problem: Problem, uniform: bool, tol: float, max_iter: int
) -> tuple[Array, Array]:
    """As `maximize`, in a basis that resolves a tiny ridge. `uniform` means one number."""
    search = partial(_search_in_basis, uniform=uniform, tol=tol, max_iter=max_iter)
    basis, solution = looping_by_shard(search)(lax.stop_gradient(problem))
    theta = _make_differentiable(Problem(*apply_basis(*problem, basis, uniform)), solution)
    return dot(basis.matrix, theta), solution.failed


def _search_in_basis(
    problem: Problem, uniform: bool, tol: float, max_iter: int
) -> tuple[Basis, _Solution]:
    """Search in the basis of all rows, and after a failure in that of the undecided rows."""
    threshold = _DECIDED_RESIDUAL / Precision.of(problem.ridge.dtype).solvable

    def attempt(carry: tuple[Basis, _Solution, int]) -> tuple[Basis, _Solution, int]:
        basis, solution, attempt_count = carry
        beta = dot(basis.matrix, solution.theta)
        residuals = (tile_functions.cumulants(tile, beta).residual for tile in problem.tiles)
        undecided = [
            tile.mask & ((abs(residual) > threshold) | (attempt_count == 0))
            for tile, residual in zip(problem.tiles, residuals)
        ]
        basis = find_basis(*problem, undecided)
        start = solution._replace(theta=jnp.linalg.solve(basis.matrix, beta))
        transformed = Problem(*apply_basis(*problem, basis, uniform))
        pass_limit = jnp.where(attempt_count == 0, min(_FIRST_ATTEMPT_PASSES, max_iter), max_iter)
        return basis, _run_newton(transformed, start, tol, pass_limit), attempt_count + 1

    ones = jnp.ones_like(problem.ridge[0])
    identity = Basis(jnp.diag(ones), ones < 0, [tile.mask for tile in problem.tiles])
    first = identity, _initialize_solution(problem), 0
    return lax.while_loop(lambda carry: carry[1].failed & (carry[2] < 2), attempt, first)[:2]


def _initialize_solution(problem: Problem) -> _Solution:
    theta = jnp.zeros_like(problem.ridge[0])
    return _Solution(
        theta=theta,
        failed=jnp.ones_like(theta[0], bool),
        pass_count=jnp.zeros_like(theta[0], jnp.int32),
    )


def _run_newton(problem: Problem, start: _Solution, tol: float, max_iter: int | Array) -> _Solution:
    zeros = jnp.zeros_like(start.theta)
    precision = Precision.of(problem.ridge.dtype)
    reach = reduce(jnp.maximum, (abs(tile.X).max((1, 2)) for tile in problem.tiles), zeros)
    unit = reduce(jnp.maximum, (tile.weight.mean() for tile in problem.tiles), zeros.sum())

    def step(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, _, pass_count = carry
        found = _compute_derivatives(problem, state.trial)
        state = advance(state, found, reach, unit, precision, tol, penalty=jnp.diag(problem.ridge))
        return state, found[2], pass_count + 1

    first = State.at(start.theta), problem.ridge, start.pass_count
    last, information, pass_count = lax.while_loop(
        lambda carry: carry[0].active & (carry[2] < max_iter), step, first
    )
    # A ridge with a negative eigenvalue can make the stationary point a saddle.
    definite = jnp.isfinite(jnp.linalg.cholesky(information)).all()
    return _Solution(theta=last.theta, failed=~(last.converged & definite), pass_count=pass_count)


def _compute_derivatives(problem: Problem, beta: Array) -> tuple[Array, Array, Array]:
    penalty_gradient = dot(problem.ridge, beta)
    value = -dot(penalty_gradient, beta) / 2
    gradient = -penalty_gradient
    information = problem.ridge
    for tile in problem.tiles:
        at = tile_functions.cumulants(tile, beta)
        value += dot(at.value, tile.weight)
        gradient += products.transposed(tile, at.residual * tile.weight[None])
        information += products.information(tile, at, tile.weight)
    return value, gradient, information


def _make_differentiable(problem: Problem, solution: _Solution) -> Array:
    """A failed problem is replaced by one with no data and a ridge of 1, where all is finite."""
    theta, failed, _ = solution
    tiles = jax.tree.map(lambda x: jnp.where(failed, jnp.zeros_like(x), x), problem.tiles)
    ridge = jnp.where(failed, jnp.diag(jnp.ones_like(theta)), problem.ridge)
    return _attach_derivatives(Problem(tiles, ridge), jnp.where(failed, 0, theta))


@jax.custom_jvp
def _attach_derivatives(problem: Problem, beta: Array) -> Array:
    """Return `beta`, the maximizer of `problem`, with its implicit derivatives."""
    return beta


@_attach_derivatives.defjvp
def _differentiate_maximizer(
    primals: tuple[Problem, Array], tangents: tuple[Problem, Array]
) -> tuple[Array, Array]:
    # The gradient stays zero, so information @ d(beta) = d(gradient) at fixed beta.
    beta = _attach_derivatives(*primals)
    change = jax.jvp(lambda x: _compute_derivatives(x, beta)[1], primals[:1], tangents[:1])[1]
    information = _compute_derivatives(primals[0], beta)[2]
    scale = lax.stop_gradient(lax.rsqrt(jnp.diag(information)))
    return beta, scale * jnp.linalg.solve(information * jnp.outer(scale, scale), scale * change)
