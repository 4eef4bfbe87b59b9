"""Preconditioned conjugate gradients on a problem's exact Hessian."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jlogit._arrays import record, replace_where
from jlogit._solvers.preconditioners import Preconditioner
from jlogit._solvers.problem import Problem, dot


@record
class Solve:
    """A solution of ``H step = rhs`` in progress.

    Attributes:
        change: ``Z @ step``, kept so that a line search needs no product.
        size: The squared residual in the preconditioner's norm.
        done: Whether the solve ended before its limit on products.
    """

    step: Array
    change: Array
    residual: Array
    direction: Array
    size: Array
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

    def precondition(residual: Array) -> Array:
        return problem.project(preconditioner.solve(residual))

    def iterate(s: Solve) -> Solve:
        change = problem.design.matvec(s.direction)
        response = problem.loss.hessian_product(curvature, change)
        bend = dot(change, response) + dot(s.direction, problem.l2 * s.direction)
        is_first = s.num_products == 0
        # Noise along a flat direction would be amplified without limit, and a loss that is not
        # convex can bend down. The preconditioned gradient still descends in both cases.
        is_flat = (bend <= preconditioner.least_curvature(s.direction)) | (
            (s.size <= noise) & (bend < s.size)
        )
        length = jnp.where(is_flat, is_first, s.size / bend)
        is_trusted = trust & is_first & (jnp.abs(length - 1) < 0.15)
        done = is_flat | is_trusted | jnp.isnan(length)

        def advance() -> tuple[Array, Array, Array]:
            residual = s.residual - length * problem.pull_back(response, s.direction)
            descent = precondition(residual)
            size = dot(residual, descent)
            return residual, descent + size / s.size * s.direction, size

        residual, direction, size = replace_where(~done, advance, (s.residual, s.direction, s.size))
        return Solve(
            s.step + length * s.direction,
            s.change + length * change,
            residual,
            direction,
            size,
            s.num_products + 1,
            done | (size <= target),
        )

    direction = precondition(rhs)
    size = dot(rhs, direction)
    target = jnp.maximum(reduction * size, noise)
    change = jnp.zeros((*rhs.shape[:-1], problem.design.shape[0]), rhs.dtype)
    start = Solve(jnp.zeros_like(rhs), change, rhs, direction, size, jnp.int32(0), jnp.bool_(False))
    end = lax.while_loop(lambda s: ~s.done & (s.num_products < max_products), iterate, start)
    return dataclasses.replace(end, step=problem.project(end.step))
