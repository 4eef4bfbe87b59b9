"""Approximate inverses of the Hessian."""

import math

from jaxtyping import Array, Float

from jlogit._core import control
from jlogit._core.backend import cho_solve, cholesky, rsqrt, xp
from jlogit._core.records import record, static
from jlogit._matrix import WithDiagonal
from jlogit._solvers import packing
from jlogit._solvers.problem import Problem
from jlogit.likelihoods import Curvature

# A direction is flat if the columns cancel along it to within this many roundings.
FLAT = 64
# One column far from zero must not excuse a solver from fitting the others.
_MOST_BLUR_GAIN = 1e-4


@record
class Preconditioner:
    """The Hessian scaled to a unit diagonal and factored, or that scaling alone.

    Attributes:
        scale: One over the root of the diagonal; zero for a parameter that nothing depends on.
        factor: Lower Cholesky factor of the scaled and slightly damped Hessian.
        pivot: Its smallest squared pivot, a measure of how nearly singular the Hessian is. That
            of a column with more damping counts for less.
        diagonal: The Hessian's diagonal, with or without the penalty.
        eps: The precision of the problem.
    """

    scale: Float[Array, "*classes columns"]
    factor: Float[Array, "params params"] | None
    pivot: Float[Array, ""]
    diagonal: Float[Array, "*classes columns"]
    eps: float = static()

    def solve(self, values: Array) -> Array:
        values = self.scale * values
        if self.factor is not None:
            values = cho_solve(self.factor, values.ravel()).reshape(values.shape)
        return self.scale * values

    def squared_length(self, problem: Problem, direction: Array) -> Array:
        """In the scaling, plus a term by which a direction within the columns' blur is flat."""
        blurred = problem.offset_rounding(self.diagonal) * (direction / (FLAT * self.eps)) ** 2
        return (xp.where(self.scale > 0, direction / self.scale, 0) ** 2 + blurred).sum()

    def noise(self, problem: Problem, loss: Array) -> Array:
        """The gain that rounding, of the gradient or the columns, suggests where it is flattest."""
        blur = 0 if problem.blur is None else problem.blur.max()
        blur = xp.minimum(blur if self.factor is not None else (2 * blur) ** 2, _MOST_BLUR_GAIN)
        return (5 * self.eps) ** 2 * loss / self.pivot + blur * problem.loss.mean_weight

    @property
    def is_weak(self) -> Array:
        """Whether damping may have hidden a direction of low curvature."""
        return self.pivot < 100 * damping(self.scale.size, self.eps)


def damping(size: int, eps: float) -> float:
    """About the rounding of a unit-diagonal matrix's eigenvalues."""
    return eps * (8 + math.sqrt(size))


def placeholder(problem: Problem, *, full: bool) -> Preconditioner:
    params = problem.l2
    factor = packing.identity(params.size, params.dtype) if full else None
    ones = xp.ones_like(params)
    return Preconditioner(ones, factor, xp.ones((), params.dtype), ones, problem.eps)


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
        # Merging columns removes most of those.
        is_wide = design.shape[1] > design.shape[0] and not isinstance(design, WithDiagonal)
        factor = 100 if is_wide else 10
        scale = inverse_root(problem, diagonal + (factor if problem.l1 is None else 1) * l2)
        return Preconditioner(scale, None, xp.asarray(1e-2, l2.dtype), diagonal, problem.eps)

    hessian = problem.loss.hessian(curvature, design, l2, problem.is_tied)
    if is_estimate and diagonal is not None:
        # A sample misses rare columns.
        lack = (diagonal + l2).ravel() - xp.diag(hessian)
        hessian = hessian + xp.diag(xp.where(lack > xp.diag(hessian) / 2, lack, 0))
    diagonal = packing.diagonal(hessian).reshape(l2.shape)
    scale = inverse_root(problem, diagonal).ravel()
    identity = packing.identity(l2.size, l2.dtype)
    if problem.free is None:
        scaled = scale[:, None] * hessian * scale
    else:
        moves = (problem.free | problem.is_tied).ravel()
        scale = xp.where(moves, scale, 0)
        scaled = scale[:, None] * hessian * scale + identity * ~moves

    # Damping a column by its own rounding keeps steps short where columns cancel to within that.
    least = damping(l2.size, problem.eps)
    blur = xp.maximum(scale * xp.sqrt(problem.offset_rounding(diagonal)).ravel() - least, 0)
    factor, _ = damped_cholesky(scaled + identity * blur, problem.eps)
    pivot = (packing.diagonal(factor) ** 2 / (1 + blur / least)).min()
    return Preconditioner(scale.reshape(l2.shape), factor, pivot, diagonal, problem.eps)


def damped_cholesky(scaled: Array, eps: float) -> tuple[Array, Array]:
    """The factor of a unit-diagonal matrix under the least damping that works, and that."""
    identity = packing.identity(len(scaled), scaled.dtype)

    def failed(carry: tuple[Array, Array]) -> Array:
        factor, added = carry
        return xp.isnan(factor[-1, -1]) & (added < 0.1)

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        added = 10 * carry[1]
        return cholesky((scaled + added * identity).T), added

    start = xp.asarray(identity * xp.nan), xp.asarray(damping(len(scaled), eps) / 10, scaled.dtype)
    return control.while_loop(failed, attempt, start)


def inverse_root(problem: Problem, diagonal: Array) -> Array:
    """That of a Hessian's diagonal; zero for a column that is constant but for rounding."""
    is_constant = (diagonal == 0) | problem.is_blurred(diagonal)
    return xp.where(is_constant, 0, rsqrt(xp.where(is_constant, 1, diagonal)))
