"""Preconditioned conjugate gradients on a problem's exact Hessian."""

import dataclasses
from collections.abc import Callable

from jaxtyping import Array

from jlogit._core import control
from jlogit._core.backend import xp
from jlogit._core.control import anywhere
from jlogit._core.records import record
from jlogit._solvers import packing
from jlogit._solvers.preconditioners import FLAT, Preconditioner
from jlogit._solvers.problem import Problem, dot
from jlogit.likelihoods import Curvature

# How far the preconditioner may misjudge the curvature of a direction that is trusted.
_TRUSTED_ERROR = 0.15
# A factor's direction is stretched this far only if it exceeds the noise by that margin.
_LONG_STEP, _MARGIN = 100, 4

# The fields of a `Solve` from the residual to the squared length.
_Direction = tuple[Array, Array, Array, Array | None]


@record
class Solve:
    """A solution of ``H step = rhs`` in progress.

    Attributes:
        change: ``Z @ step``, kept so that a line search needs no product.
        size: The squared residual in the preconditioner's norm.
        squared_length: That of `direction`, in the preconditioner's scaling. Its recurrence spares
            wide problems two passes, but holds only for a diagonal; else it is None.
        done: Whether the solve ended before its limit on products.
    """

    step: Array
    change: Array
    residual: Array
    direction: Array
    size: Array
    squared_length: Array | None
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
    is_enough: Callable[[Array], Array] | None = None,
) -> Solve:
    """Solve ``H step = rhs`` until the squared residual falls by `reduction` or to `noise`.

    With `trust`, a first direction whose curvature the preconditioner predicted well is
    accepted without the product that its residual would cost. A step that `is_enough` also ends
    the solve.
    """
    least_curvature = (FLAT * problem.eps) ** 2
    margin = 1 if preconditioner.factor is None else _MARGIN

    def next_direction(residual: Array, s: Solve | None) -> _Direction:
        direction = problem.project(preconditioner.solve(residual))
        size = dot(residual, direction)
        squared_length = size if preconditioner.factor is None else None
        if s is not None:
            direction = direction + size / s.size * s.direction
        if s is not None and s.squared_length is not None:
            squared_length = size + (size / s.size) ** 2 * s.squared_length
        return residual, direction, size, squared_length

    def iterate(s: Solve) -> Solve:
        change = problem.design.matvec(s.direction)
        response = problem.loss.hessian_product(curvature, change)
        curvature_along = dot(change, response) + dot(s.direction, problem.l2 * s.direction)
        is_first, squared_length = s.num_products == 0, s.squared_length
        if squared_length is None:
            squared_length = preconditioner.squared_length(problem, s.direction)
        # Noise along a flat direction would be amplified without limit, and a loss that is not
        # convex can curve down. The preconditioned gradient still descends in both cases.
        is_flat = (
            (curvature_along <= least_curvature * squared_length)
            | ((s.size <= noise) & (curvature_along < s.size))
            | ((s.size / margin <= noise) & (_LONG_STEP * curvature_along < s.size))
        )
        length = xp.where(is_flat, is_first, s.size / curvature_along)
        is_trusted = trust & is_first & (xp.abs(length - 1) < _TRUSTED_ERROR)
        done = is_flat | is_trusted | xp.isnan(length)

        def advance() -> _Direction:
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
        step = s.step + length * s.direction
        done = done if is_enough is None else done | is_enough(step)
        return Solve(
            step=step,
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
    end = packing.while_loop(lambda s: ~s.done & (s.num_products < max_products), iterate, start)
    return dataclasses.replace(end, step=problem.project(end.step))
