"""Approximate inverses of the Hessian."""

import math

from jaxtyping import Array, Float

from jlogit._core import control
from jlogit._core.backend import cho_solve, cholesky, rsqrt, xp
from jlogit._core.records import record
from jlogit._solvers.problem import Problem
from jlogit.likelihoods import Curvature


@record
class Preconditioner:
    """The Hessian scaled to a unit diagonal and factored, or that scaling alone.

    Attributes:
        scale: One over the root of the diagonal; zero for a parameter that nothing depends on.
        factor: Lower Cholesky factor of the scaled and slightly damped Hessian.
        pivot: Its smallest squared pivot, a measure of how nearly singular the Hessian is.
        diagonal: The Hessian's diagonal, with or without the penalty.
    """

    scale: Float[Array, "*classes columns"]
    factor: Float[Array, "params params"] | None
    pivot: Float[Array, ""]
    diagonal: Float[Array, "*classes columns"]

    def solve(self, values: Array) -> Array:
        values = self.scale * values
        if self.factor is not None:
            values = cho_solve(self.factor, values.ravel()).reshape(values.shape)
        return self.scale * values

    def squared_length(self, direction: Array) -> Array:
        return xp.sum(xp.where(self.scale > 0, direction / self.scale, 0) ** 2)

    def noise(self, loss: Array) -> Array:
        """The gain that rounding in the gradient suggests along the flattest direction."""
        return (5 * xp.finfo(loss.dtype).eps) ** 2 * loss / self.pivot

    @property
    def is_weak(self) -> Array:
        """Whether damping may have hidden a direction of low curvature."""
        return self.pivot < 100 * _damping(self.scale)


def _damping(params: Array) -> float:
    return float(xp.finfo(params.dtype).eps) * (8 + math.sqrt(params.size))


def placeholder(params: Array, *, full: bool) -> Preconditioner:
    factor = xp.eye(params.size, dtype=params.dtype) if full else None
    ones = xp.ones_like(params)
    return Preconditioner(ones, factor, xp.ones((), params.dtype), ones)


def precondition(
    problem: Problem, curvature: Curvature, *, full: bool, diagonal: Array | None = None
) -> Preconditioner:
    """Factor the Hessian, or with ``full=False`` only the loss's `diagonal` and the penalty.

    Damping changes how fast conjugate gradients converge and never what they converge to.
    """
    l2, design = problem.l2, problem.design
    is_estimate = design.gram_rows < design.shape[0]
    if diagonal is None and (is_estimate or not full):
        diagonal = problem.loss.hessian_diagonal(curvature, design)
    if not full:
        assert diagonal is not None
        # On wide data most eigenvalues sit at the penalty; the plain diagonal would spread them.
        factor = 100 if design.shape[1] > design.shape[0] else 10
        scale = _inverse_root(diagonal + (factor if problem.l1 is None else 1) * l2)
        return Preconditioner(scale, None, xp.asarray(1e-2, l2.dtype), diagonal)

    hessian = problem.loss.hessian(curvature, design, l2, problem.is_tied)
    if is_estimate and diagonal is not None:
        # A sample misses rare columns.
        lack = (diagonal + l2).ravel() - xp.diag(hessian)
        hessian = hessian + xp.diag(xp.where(lack > xp.diag(hessian) / 2, lack, 0))
    scale = _inverse_root(xp.diag(hessian))
    identity = xp.eye(l2.size, dtype=l2.dtype)
    if problem.free is None:
        scaled = scale[:, None] * hessian * scale
    else:
        moves = (problem.free | problem.is_tied).ravel()
        scale = xp.where(moves, scale, 0)
        scaled = scale[:, None] * hessian * scale + identity * ~moves

    factor, _ = damped_cholesky(scaled)
    pivot = xp.diag(factor).min() ** 2
    return Preconditioner(
        scale.reshape(l2.shape), factor, pivot, xp.diag(hessian).reshape(l2.shape)
    )


def damped_cholesky(scaled: Array) -> tuple[Array, Array]:
    """The factor of a unit-diagonal matrix under the least damping that works, and that."""
    identity = xp.eye(len(scaled), dtype=scaled.dtype)

    def failed(carry: tuple[Array, Array]) -> Array:
        factor, damping = carry
        return xp.isnan(factor[-1, -1]) & (damping < 0.1)

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        damping = 10 * carry[1]
        return cholesky(scaled + damping * identity), damping

    start = xp.full_like(scaled, xp.nan), xp.asarray(_damping(scaled[0]) / 10, scaled.dtype)
    return control.while_loop(failed, attempt, start)


def _inverse_root(diagonal: Array) -> Array:
    return xp.where(diagonal == 0, 0, rsqrt(diagonal))
