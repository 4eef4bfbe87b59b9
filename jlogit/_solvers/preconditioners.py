"""Approximate inverses of the Hessian."""

import math

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float

from jlogit._arrays import record
from jlogit._solvers.problem import Problem


@record
class Preconditioner:
    """The Hessian scaled to a unit diagonal and factored, or that scaling alone.

    Attributes:
        scale: One over the root of the diagonal; zero for a parameter that nothing depends on.
        factor: Lower Cholesky factor of the scaled and slightly damped Hessian.
        pivot: Its smallest squared pivot, a measure of how nearly singular the Hessian is.
    """

    scale: Float[Array, "*classes columns"]
    factor: Float[Array, "params params"] | None
    pivot: Float[Array, ""]

    def solve(self, values: Array) -> Array:
        values = self.scale * values
        if self.factor is not None:
            values = cho_solve((self.factor, True), values.ravel()).reshape(values.shape)
        return self.scale * values

    @property
    def is_weak(self) -> Array:
        """Whether damping may have hidden a direction of low curvature."""
        return self.pivot < 100 * _damping(self.scale)


def _damping(params: Array) -> float:
    return float(jnp.finfo(params.dtype).eps) * (8 + math.sqrt(params.size))


def placeholder(params: Array, *, full: bool) -> Preconditioner:
    factor = jnp.eye(params.size, dtype=params.dtype) if full else None
    return Preconditioner(jnp.ones_like(params), factor, jnp.ones((), params.dtype))


def precondition(problem: Problem, curvature: Array, *, full: bool) -> Preconditioner:
    """Factor the Hessian, or with ``full=False`` only its diagonal.

    Damping changes how fast conjugate gradients converge and never what they converge to.
    """
    l2 = problem.l2
    if not full:
        diagonal = problem.loss.hessian_diagonal(curvature, problem.design) + l2
        return Preconditioner(_inverse_root(diagonal), None, jnp.asarray(1e-2, l2.dtype))

    hessian = problem.loss.hessian(curvature, problem.design, l2)
    scale = _inverse_root(jnp.diag(hessian))
    scaled = scale[:, None] * hessian * scale
    identity = jnp.eye(l2.size, dtype=l2.dtype)

    def failed(carry: tuple[Array, Array]) -> Array:
        factor, damping = carry
        return jnp.isnan(factor[-1, -1]) & (damping < 1)

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        damping = carry[1]
        factor = lax.linalg.cholesky(scaled + damping * identity, symmetrize_input=False)
        return factor, 10 * damping

    start = jnp.full_like(scaled, jnp.nan), jnp.asarray(_damping(l2), l2.dtype)
    factor, _ = lax.while_loop(failed, attempt, start)
    return Preconditioner(scale.reshape(l2.shape), factor, jnp.diag(factor).min() ** 2)


def _inverse_root(diagonal: Array) -> Array:
    return jnp.where(diagonal == 0, 0, lax.rsqrt(diagonal))
