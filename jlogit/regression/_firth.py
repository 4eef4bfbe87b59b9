"""Firth's estimate for a binary model: the mode under Jeffreys' prior, finite under separation.

It minimises the objective less half the log-determinant of the Fisher information (Firth, 1993).
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array

from jlogit._core import control
from jlogit._core.arrays import matmul
from jlogit._core.status import Status
from jlogit._matrix import Design
from jlogit._solvers.implicit import for_autodiff, stationary
from jlogit._solvers.preconditioners import damped_cholesky
from jlogit._solvers.problem import Problem
from jlogit._solvers.progress import Solution, movement

MAX_PARAMS = 1000
_CHUNK = 32
# The step size's growth, and the most that a step may move a score, relative to one plus its size.
_GROWTH, _MAX_MOVE = 1.5, 0.9
# Rounding can keep an ill-conditioned fit above its target, which so eases after many steps.
_PATIENCE, _EASING = 60, 30


class _State(NamedTuple):
    params: Array
    last_step: Array
    step_size: Array
    move: Array
    num_steps: Array


def solve(problem: Problem, start: Array, tol: Array | None, max_steps: Array) -> Solution:
    """Fisher scoring, with derivatives from the optimality condition. `value` omits the prior."""
    problem = for_autodiff(problem)
    fixed = lax.stop_gradient(problem)
    eps = float(jnp.finfo(start.dtype).eps)
    target = 100 * eps if tol is None else jnp.maximum(tol / 10, 100 * eps)

    def iterate(s: _State) -> _State:
        gradient, scores, row_weights = _gradient(fixed, s.params)
        whitener = _whitener(_gram(fixed.design, row_weights) + jnp.diag(fixed.l2))
        step = -matmul(matmul(whitener, gradient), whitener)
        move = movement(fixed, scores, fixed.design.matvec(step))[1]
        move = jnp.where(jnp.isnan(step.sum()), jnp.nan, move)
        # Scoring has no line search: shorten steps that turn back or that move scores far.
        turns_back = (gradient * s.last_step).sum() > -0.5 * (gradient * step).sum()
        size = jnp.where(turns_back, s.step_size / 2, jnp.minimum(_GROWTH * s.step_size, 1))
        step *= size * jnp.minimum(1, _MAX_MOVE / move)
        return _State(s.params + step, step, size, move, s.num_steps + 1)

    def goes_on(s: _State) -> Array:
        return (s.move > _eased(target, s.num_steps)) & (s.num_steps < max_steps)

    one = jnp.ones((), start.dtype)
    first = _State(start, jnp.zeros_like(start), one, one * jnp.inf, jnp.int32(0))
    params, _, _, move, count = control.while_loop(goes_on, iterate, first)
    status = jnp.select(
        [jnp.isnan(move), move <= _eased(target, count)],
        [Status.INVALID_INPUT, Status.CONVERGED],
        Status.MAX_STEPS,
    )

    # The value without the prior is not stationary, so its derivatives pass through `params`.
    params, _ = stationary(
        lambda problem, params: (_gradient(problem, params)[0], jnp.zeros_like(params[0])),
        _solve_hessian,
        problem,
        params,
        jnp.zeros_like(params[0]),
        status == Status.CONVERGED,
    )
    value = problem.value(params, problem.scores(params))
    zeros = jnp.zeros_like(params)
    return Solution(params, value, status, count, zeros, zeros)


def _solve_hessian(problem: Problem, params: Array, rhs: Array, ok: Array) -> Array:
    """NaN off an optimum. Redundant columns share the result, as they share the estimate."""
    # Inside `shard_map` a tangent must vary as its primal does, which `ones_like` keeps.
    identity = jnp.diag(jnp.ones_like(params))
    hessian = lax.map(
        lambda e: jax.jvp(lambda p: _gradient(problem, p)[0], (params,), (e,))[1], identity
    )
    fixed = lax.stop_gradient(hessian)
    scale = jnp.where(jnp.diag(fixed) == 0, 0, lax.rsqrt(jnp.abs(jnp.diag(fixed))))
    cutoff = 100 * jnp.finfo(params.dtype).eps
    inverse = jnp.linalg.pinv(scale[:, None] * fixed * scale, cutoff, hermitian=True)

    def solve(_: object, b: Array) -> Array:
        return jnp.where(b.any(), jnp.where(ok, scale * matmul(inverse, scale * b), jnp.nan), 0)

    return lax.custom_linear_solve(partial(matmul, hessian), rhs, solve, symmetric=True)


def _eased(target: Array | float, count: Array) -> Array:
    return target * jnp.where(count < _PATIENCE, 1, _EASING)


def _gradient(problem: Problem, params: Array) -> tuple[Array, Array, Array]:
    """The gradient, the scores, and row weights whose Gram matrix approximates the Hessian."""
    scores, design = problem.scores(params), problem.design

    def information(s: Array) -> Array:
        value = -jnp.multiply(*problem.loss.likelihood.link.derivatives(1, s))
        return jnp.where(jnp.isfinite(value), value, 0)

    unit, slope = jax.jvp(information, (scores,), (jnp.ones_like(scores),))
    weight = problem.loss.weight
    whitener = _whitener(_gram(design, weight * unit))
    chunks = jnp.pad(whitener, ((0, -len(params) % _CHUNK), (0, 0))).reshape(
        -1, _CHUNK, len(params)
    )
    variances, _ = control.scan(
        lambda total, chunk: (total + (design.matvec(chunk) ** 2).sum(0), None),
        jnp.zeros_like(scores),
        chunks,
    )
    row_terms = problem.loss.gradient(scores) - weight * variances * slope / 2
    return problem.pull_back(row_terms, params), scores, weight * unit * (1 + variances * unit)


def _gram(design: Design, weights: Array) -> Array:
    """Exact for sparse designs too, a few columns at a time."""
    identity = jnp.eye(design.shape[1], dtype=weights.dtype)
    return lax.map(
        lambda e: design.rmatvec(weights * design.matvec(e)), identity, batch_size=_CHUNK
    )


def _whitener(gram: Array) -> Array:
    """``W`` such that ``W.T @ W`` inverts `gram`, but for damping at the level of rounding."""
    diagonal, identity = jnp.diag(gram), jnp.eye(len(gram), dtype=gram.dtype)
    scale = jnp.where(diagonal == 0, 0, lax.rsqrt(jnp.where(diagonal == 0, 1, diagonal)))
    scaled = scale[:, None] * gram * scale
    lower = jnp.linalg.cholesky(scaled + damped_cholesky(lax.stop_gradient(scaled))[1] * identity)
    return solve_triangular(lower, identity, lower=True) * scale
