"""Preconditioned conjugate gradients on a problem's exact Hessian."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from jlogit._core import control
from jlogit._core.control import anywhere
from jlogit._core.records import record
from jlogit._solvers.preconditioners import Preconditioner
from jlogit._solvers.problem import Problem, dot


@record
class Solve:
    """A solution of ``H step = rhs`` in progress.

    Attributes:
        change: ``Z @ step``, kept so that a line search needs no product.
        size: The squared residual in the preconditioner's norm.
        spread: The squared length of `direction`, in the preconditioner's scaling.
        done: Whether the solve ended before its limit on products.
    """

    step: Array
    change: Array
    residual: Array
    direction: Array
    size: Array
    spread: Array
    num_products: Array
    done: Array


def conjugate_gradients(
    problem: Problem,
    curvature: Array,
    preconditioner: Preconditioner,
    rhs: Array,
    *,
    reduction: float | Array,
    noise: float | Array,
    trust: bool | Array,
    max_products: int,
) -> Solve:
    """Solve ``H step = rhs`` until the squared residual falls by `reduction` or to `noise`.

    With `trust`, a first direction whose curvature the preconditioner predicted well is
    accepted without the product that its residual would cost.
    """

    least_curvature = (64 * jnp.finfo(rhs.dtype).eps) ** 2

    def next_direction(residual: Array, s: Solve | None) -> tuple[Array, Array, Array, Array]:
        direction = problem.project(preconditioner.solve(residual))
        size = spread = dot(residual, direction)
        if s is not None:
            direction += size / s.size * s.direction
            spread += (size / s.size) ** 2 * s.spread
        # That recurrence spares wide problems two passes, but holds only for a diagonal.
        if preconditioner.factor is not None:
            spread = preconditioner.squared_length(direction)
        return residual, direction, size, spread

    def iterate(s: Solve) -> Solve:
        change = problem.design.matvec(s.direction)
        response = problem.loss.hessian_product(curvature, change)
        bend = dot(change, response) + dot(s.direction, problem.l2 * s.direction)
        is_first = s.num_products == 0
        # Noise along a flat direction would be amplified without limit, and a loss that is not
        # convex can bend down. The preconditioned gradient still descends in both cases.
        is_flat = (bend <= least_curvature * s.spread) | ((s.size <= noise) & (bend < s.size))
        length = jnp.where(is_flat, is_first, s.size / bend)
        is_trusted = trust & is_first & (jnp.abs(length - 1) < 0.15)
        done = is_flat | is_trusted | jnp.isnan(length)

        def advance() -> tuple[Array, Array, Array, Array]:
            return next_direction(s.residual - length * problem.pull_back(response, s.direction), s)

        # Once a solve is done nothing reads these, so they need not be kept.
        residual, direction, size, spread = (
            advance()
            if trust is False
            else control.cond(
                anywhere(~done), advance, lambda: (s.residual, s.direction, s.size, s.spread)
            )
        )
        return Solve(
            s.step + length * s.direction,
            s.change + length * change,
            residual,
            direction,
            size,
            spread,
            s.num_products + 1,
            done | (size <= target),
        )

    change = jnp.zeros((*rhs.shape[:-1], problem.design.shape[0]), rhs.dtype)
    first = next_direction(rhs, None)
    start = Solve(jnp.zeros_like(rhs), change, *first, jnp.int32(0), jnp.bool_(False))
    target = jnp.maximum(reduction * start.size, noise)
    end = control.while_loop(lambda s: ~s.done & (s.num_products < max_products), iterate, start)
    return dataclasses.replace(end, step=problem.project(end.step))
