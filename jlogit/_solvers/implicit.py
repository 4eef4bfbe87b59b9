"""Derivatives of an optimum from its optimality condition, whatever steps led to it."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jlogit._core import control
from jlogit._core.derivatives import custom_jvp_except
from jlogit._solvers.cg import conjugate_gradients
from jlogit._solvers.preconditioners import precondition
from jlogit._solvers.problem import Problem

P = TypeVar("P")
# (problem, params) -> the gradient that vanishes at the optimum, and the value that it optimises.
Conditions = Callable[[Any, Any], tuple[Any, Array]]
# (problem, params, rhs, is_optimum) -> rhs, divided by that gradient's derivative.
Solve = Callable[[Any, Any, Any, Array], Any]


def differentiable(
    full: bool, problem: Problem, params: Array, value: Array, is_optimum: Array
) -> tuple[Array, Array]:
    """`params` and `value`, as functions of `problem`. Off an optimum the derivatives are NaN."""

    def solve(problem: Problem, params: Array, rhs: Array, is_optimum: Array) -> Array:
        return solve_hessian(_at(problem, params), params, rhs, full=full, is_valid=is_optimum)

    return stationary(_conditions, solve, problem, params, value, is_optimum)


def _at(problem: Problem, params: Array) -> Problem:
    # Under L1 a small change leaves the zeros where they are.
    return dataclasses.replace(problem, free=None if problem.l1 is None else params != 0)


def _conditions(problem: Problem, params: Array) -> tuple[Array, Array]:
    problem = for_autodiff(_at(problem, params))
    scores = problem.scores(params)
    return problem.gradient(params, scores), problem.value(params, scores)


@custom_jvp_except(0, 1)
def stationary(
    conditions: Conditions, solve: Solve, problem: Any, params: P, value: Array, ok: Array
) -> tuple[P, Array]:
    """`differentiable`, for the optimum of any objective. Problem and parameters are pytrees."""
    return params, value


@custom_jvp_except(0, 1)
def _stationary_again(
    conditions: Conditions, solve: Solve, problem: Any, params: P, value: Array, ok: Array
) -> tuple[P, Array]:
    """`stationary`, for use in its own rule.

    Linearising a `scan` replaces a custom function by its body. This body, a Newton step of
    length zero, then still has the right first derivative, and so the fit the right second one.
    """
    gradient, total = jax.tree.map(
        lambda v: jnp.where(ok, v - lax.stop_gradient(v), 0), conditions(problem, params)
    )
    return jax.tree.map(jnp.subtract, params, solve(problem, params, gradient, ok)), value + total


@control.default_promotion
def _stationary_jvp(
    conditions: Conditions, solve: Solve, primals: tuple, tangents: tuple
) -> tuple[tuple, tuple]:
    problem, ok = primals[0], primals[-1]
    params, value = _stationary_again(conditions, solve, *primals)
    _, (d_gradient, d_value) = jax.jvp(lambda p: conditions(p, params), (problem,), tangents[:1])
    step = solve(problem, params, d_gradient, ok)
    return (params, value), (jax.tree.map(jnp.negative, step), d_value)


stationary.defjvp(_stationary_jvp)
_stationary_again.defjvp(_stationary_jvp)


def solve_hessian(
    problem: Problem, params: Array, rhs: Array, *, full: bool, is_valid: Array
) -> Array:
    """``H^-1 rhs`` at `params`, linear in `rhs` and differentiable in everything."""
    smooth = for_autodiff(problem)
    curvature = smooth.loss.curvature(smooth.scores(params))
    fixed, fixed_curvature = lax.stop_gradient((problem, curvature))
    preconditioner = precondition(fixed, fixed_curvature, full=full)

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
            reduction=(30 * problem.eps) ** 2 / jnp.maximum(preconditioner.pivot, 1e-3),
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
