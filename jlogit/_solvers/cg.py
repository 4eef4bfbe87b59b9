"""Preconditioned conjugate gradients on a problem's exact Hessian."""

import dataclasses

from jaxtyping import Array

from jlogit._core import control
from jlogit._core.backend import xp
from jlogit._core.control import anywhere
from jlogit._core.records import record
from jlogit._solvers.preconditioners import Preconditioner
from jlogit._solvers.problem import Problem, dot
from jlogit.likelihoods import Curvature

# How far the preconditioner may misjudge the curvature of a direction that is trusted.
_TRUSTED_ERROR = 0.15


@record
class Solve:
    """A solution of ``H step = rhs`` in progress.

    Attributes:
        change: ``Z @ step``, kept so that a line search needs no product.
        size: The squared residual in the preconditioner's norm.
        squared_length: That of `direction`, in the preconditioner's scaling.
        done: Whether the solve ended before its limit on products.
    """

    step: Array
    change: Array
    residual: Array
    direction: Array
    size: Array
    squared_length: Array
    num_products: Array
    done: Array


def conjugate_gradients(
    problem: Problem,
    curvature: Curvature,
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

    least_curvature = (64 * xp.finfo(rhs.dtype).eps) ** 2

    def next_direction(residual: Array, s: Solve | None) -> tuple[Array, Array, Array, Array]:
        direction = problem.project(preconditioner.solve(residual))
        size = squared_length = dot(residual, direction)
        if s is not None:
            direction = direction + size / s.size * s.direction
            squared_length = squared_length + (size / s.size) ** 2 * s.squared_length
        # That recurrence spares wide problems two passes, but holds only for a diagonal.
        if preconditioner.factor is not None:
            squared_length = preconditioner.squared_length(direction)
        return residual, direction, size, squared_length

    def iterate(s: Solve) -> Solve:
        change = problem.design.matvec(s.direction)
        response = problem.loss.hessian_product(curvature, change)
        curvature_along = dot(change, response) + dot(s.direction, problem.l2 * s.direction)
        is_first = s.num_products == 0
        # Noise along a flat direction would be amplified without limit, and a loss that is not
        # convex can curve down. The preconditioned gradient still descends in both cases.
        is_flat = (curvature_along <= least_curvature * s.squared_length) | (
            (s.size <= noise) & (curvature_along < s.size)
        )
        length = xp.where(is_flat, is_first, s.size / curvature_along)
        is_trusted = trust & is_first & (xp.abs(length - 1) < _TRUSTED_ERROR)
        done = is_flat | is_trusted | xp.isnan(length)

        def advance() -> tuple[Array, Array, Array, Array]:
            return next_direction(s.residual - length * problem.pull_back(response, s.direction), s)

        # Once a solve is done nothing reads these, so they need not be kept.
        residual, direction, size, squared_length = (
            advance()
            if trust is False
            else control.cond(
                anywhere(~done),
                advance,
                lambda: (s.residual, s.direction, s.size, s.squared_length),
            )
        )
        return Solve(
            step=s.step + length * s.direction,
            change=s.change + length * change,
            residual=residual,
            direction=direction,
            size=size,
            squared_length=squared_length,
            num_products=s.num_products + 1,
            done=done | (size <= target),
        )

    change = xp.zeros(problem.loss.score_shape, rhs.dtype)
    first = next_direction(rhs, None)
    start = Solve(xp.zeros_like(rhs), change, *first, xp.int32(0), xp.bool_(False))
    target = xp.maximum(reduction * start.size, noise)
    end = control.while_loop(lambda s: ~s.done & (s.num_products < max_products), iterate, start)
    return dataclasses.replace(end, step=problem.project(end.step))
