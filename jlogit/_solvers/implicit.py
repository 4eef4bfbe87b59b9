"""Derivatives of an optimum from its optimality condition, whatever steps led to it."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jlogit._solvers.cg import conjugate_gradients
from jlogit._solvers.preconditioners import precondition
from jlogit._solvers.problem import Problem


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def differentiable(
    full: bool, problem: Problem, params: Array, value: Array, is_optimum: Array
) -> tuple[Array, Array]:
    """`params` and `value`, as functions of `problem`. Off an optimum the derivatives are NaN."""
    return params, value


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable_again(
    full: bool, problem: Problem, params: Array, value: Array, is_optimum: Array
) -> tuple[Array, Array]:
    """`differentiable`, for use in its own rule.

    Linearising a `scan` replaces a custom function by its body. This body, a Newton step of
    length zero, then still has the right first derivative, and so the fit the right second one.
    """
    free = None if problem.l1 is None else params != 0
    problem = dataclasses.replace(problem, free=free)
    gradient, total = _conditions(problem, params)
    gradient, total = (
        jnp.where(is_optimum, v - lax.stop_gradient(v), 0) for v in (gradient, total)
    )
    step = solve_hessian(problem, params, gradient, full=full, is_valid=is_optimum)
    return params - step, value + total


def _conditions(problem: Problem, params: Array) -> tuple[Array, Array]:
    problem = for_autodiff(problem)
    scores = problem.scores(params)
    return problem.gradient(params, scores), problem.value(params, scores)


def _differentiable_jvp(full: bool, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    problem, is_optimum = primals[0], primals[-1]
    params, value = _differentiable_again(full, *primals)
    # Under L1 a small change leaves the zeros where they are.
    free = None if problem.l1 is None else params != 0

    def conditions(problem: Problem) -> tuple[Array, Array]:
        return _conditions(dataclasses.replace(problem, free=free), params)

    _, (d_gradient, d_value) = jax.jvp(conditions, (problem,), (tangents[0],))
    problem = dataclasses.replace(problem, free=free)
    d_params = -solve_hessian(problem, params, d_gradient, full=full, is_valid=is_optimum)
    return (params, value), (d_params, d_value)


differentiable.defjvp(_differentiable_jvp)
_differentiable_again.defjvp(_differentiable_jvp)


def solve_hessian(
    problem: Problem, params: Array, rhs: Array, *, full: bool, is_valid: Array
) -> Array:
    """``H^-1 rhs`` at `params`, linear in `rhs` and differentiable in everything."""
    smooth = for_autodiff(problem)
    curvature = smooth.loss.curvature(smooth.scores(params))
    fixed, fixed_curvature = lax.stop_gradient((problem, curvature))
    preconditioner = precondition(fixed, fixed_curvature, full=full)
    eps = float(jnp.finfo(params.dtype).eps)

    def multiply(direction: Array) -> Array:
        direction = smooth.project(direction)
        response = smooth.loss.hessian_product(curvature, smooth.design.matvec(direction))
        return smooth.pull_back(response, direction)

    def solve(_: object, b: Array) -> Array:
        size = jnp.abs(b).sum()
        result = conjugate_gradients(
            fixed,
            fixed_curvature,
            preconditioner,
            fixed.project(b / jnp.where(size > 0, size, 1)),
            reduction=(30 * eps) ** 2 / jnp.maximum(preconditioner.pivot, 1e-3),
            noise=0.0,
            trust=False,
            max_products=2000,
        )
        # A zero right side belongs to a fit that the caller masked out; it must stay harmless.
        return jnp.where(
            size == 0, 0, jnp.where(is_valid & result.done, size * result.step, jnp.nan)
        )

    return lax.custom_linear_solve(multiply, rhs, solve, symmetric=True)


def for_autodiff(problem: Problem) -> Problem:
    return dataclasses.replace(problem, design=problem.design.for_autodiff())
