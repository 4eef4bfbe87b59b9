"""Firth's estimate for a binary model: the mode under Jeffreys' prior, finite under separation.

It minimises the objective less half the log-determinant of the Fisher information (Firth, 1993).
That term is not a sum over rows and not convex, so the other solvers' line search, which needs
only the change of the scores, and their Hessian products do not apply.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jlogit._core import control
from jlogit._core.arrays import matmul
from jlogit._core.backend import HostArray, cholesky, is_host, solve_lower, stop_gradient, xp
from jlogit._core.status import Status
from jlogit._matrix import Dense, Design
from jlogit._solvers.implicit import for_autodiff, stationary
from jlogit._solvers.preconditioners import damped_cholesky, inverse_root, precondition
from jlogit._solvers.problem import Problem
from jlogit._solvers.progress import Solution, first_of, movement

MAX_PARAMS = 1000
_CHUNK = 32
# The step size's growth, and the most that a step may move a score, relative to one plus its size.
_GROWTH, _MAX_MOVE = 1.5, 0.9
# Rounding can keep an ill-conditioned fit above its target, which so eases after many steps.
_PATIENCE, _EASING, _EASED_MOVE = 60, 30, 1e-5
_FINEST_MOVE = 1e-10


class _State(NamedTuple):
    params: Array
    last_step: Array
    step_size: Array
    move: Array
    num_steps: Array


def solve(
    problem: Problem, start: Array, tol: Array | None, max_steps: Array, *, full: bool
) -> Solution:
    """Fisher scoring, with derivatives from the optimality condition. `value` omits the prior."""
    problem = for_autodiff(problem)
    fixed = stop_gradient(problem)
    least = max(100 * problem.eps, _FINEST_MOVE)
    target = least if tol is None else xp.maximum(tol / 10, 100 * problem.eps)
    params, _, _, move, count = descend(fixed, start, target, max_steps)
    status = first_of(
        (xp.isnan(move), Status.INVALID_INPUT),
        (move <= _eased(target, count), Status.CONVERGED),
        otherwise=Status.MAX_STEPS.value,
    )

    # The value without the prior is not stationary, so its derivatives pass through `params`.
    params, _ = stationary(
        lambda problem, params: (_gradient(problem, params)[0], xp.zeros_like(params[0])),
        _solve_hessian,
        problem,
        params,
        xp.zeros_like(params[0]),
        status == Status.CONVERGED,
    )
    scores = problem.scores(params)
    losses, value = problem.loss.values(scores), problem.value(params, scores)
    last = precondition(fixed, fixed.loss.curvature(stop_gradient(scores)), full=full)
    return Solution(params, scores, losses, value, status, count, xp.zeros_like(params), last)


def descend(
    problem: Problem,
    start: Array,
    target: Array | float,
    max_steps: Array | int,
    basis: HostArray | None = None,
) -> _State:
    """Step until no score moves by `target`; with a `basis`, only along its columns."""

    def iterate(s: _State) -> _State:
        gradient, scores, row_weights = _gradient(problem, s.params)
        gram = _gram(problem.design, row_weights) + xp.diag(problem.l2)
        if basis is None:
            whitener = _whitener(problem, gram)
        else:
            whitener = _whitener(problem, basis.T @ gram @ basis) @ basis.T
        step = -matmul(matmul(whitener, gradient), whitener)
        move = movement(problem, scores, problem.design.matvec(step))[1]
        move = xp.where(xp.isnan(step.sum()), xp.nan, move)
        # Scoring has no line search: shorten steps that turn back or that move scores far.
        turns_back = (gradient * s.last_step).sum() > -0.5 * (gradient * step).sum()
        size = xp.where(turns_back, s.step_size / 2, xp.minimum(_GROWTH * s.step_size, 1))
        step = step * size * xp.minimum(1, _MAX_MOVE / move)
        return _State(s.params + step, step, size, move, s.num_steps + 1)

    def goes_on(s: _State) -> Array:
        return (s.move > _eased(target, s.num_steps)) & (s.num_steps < max_steps)

    one = xp.ones((), start.dtype)
    first = _State(start, xp.zeros_like(start), one, one * xp.inf, xp.int32(0))
    return control.while_loop(goes_on, iterate, first)


def log_prior(problem: Problem, scores: Array) -> Array:
    """Half the log-determinant of the information, for columns none of which is redundant."""
    weights = problem.loss.weight * _unit_information(problem, scores)[0]
    return xp.linalg.slogdet(_gram(problem.design, weights))[1] / 2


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
    return xp.where(count < _PATIENCE, target, xp.maximum(_EASING * target, _EASED_MOVE))


def _gradient(problem: Problem, params: Array) -> tuple[Array, Array, Array]:
    """The gradient, the scores, and row weights whose Gram matrix approximates the Hessian."""
    scores = problem.scores(params)
    gradient, weights = _row_terms(problem, scores)
    return problem.pull_back(gradient, params), scores, weights


def row_gradient(problem: Problem, scores: Array) -> Array:
    """The derivatives in the scores, Firth's term included."""
    return _row_terms(for_autodiff(problem), scores)[0]


def _unit_information(problem: Problem, scores: Array) -> tuple[Array, ...]:
    """The information of a row of unit weight, and its derivative in the score."""
    (up, down), (d_up, d_down) = (
        problem.loss.likelihood.link.derivatives(order, scores) for order in (1, 2)
    )
    return tuple(
        xp.where(xp.isfinite(up * down), -value, 0)
        for value in (up * down, d_up * down + up * d_down)
    )


def _row_terms(problem: Problem, scores: Array) -> tuple[Array, Array]:
    design, weight = problem.design, problem.loss.weight
    unit, slope = _unit_information(problem, scores)
    variances = _squared_norms(design, _whitener(problem, _gram(design, weight * unit)))
    gradient = problem.loss.gradient(scores) - weight * variances * slope / 2
    return gradient, weight * unit * (1 + variances * unit)


def _squared_norms(design: Design, whitener: Array) -> Array:
    """Those of the whitened rows, from a few of their columns at a time."""
    size = len(whitener)
    if is_host() or size <= _CHUNK:
        return (design.matvec(whitener) ** 2).sum(0)
    return control.scan(
        lambda total, chunk: (total + (design.matvec(chunk) ** 2).sum(0), None),
        jnp.zeros(design.shape[0], whitener.dtype),
        jnp.pad(whitener, ((0, -size % _CHUNK), (0, 0))).reshape(-1, _CHUNK, size),
    )[0]


def _gram(design: Design, weights: Array) -> Array:
    """Exact for sparse designs too, a few columns at a time."""
    if isinstance(design, Dense):
        return design.gram(weights[None], lambda w: w)[0]
    return control.map_over(
        lambda e: design.rmatvec(weights * design.matvec(e)),
        jnp.eye(design.shape[1], dtype=weights.dtype),
        batch_size=_CHUNK,
    )


def _whitener(problem: Problem, gram: Array) -> Array:
    """``W`` such that ``W.T @ W`` inverts `gram`, but for damping at the level of rounding."""
    scale, identity = inverse_root(problem, xp.diag(gram)), xp.eye(len(gram), dtype=gram.dtype)
    scaled = scale[:, None] * gram * scale
    lower = cholesky(scaled + damped_cholesky(stop_gradient(scaled), problem.eps)[1] * identity)
    return solve_lower(lower, identity) * scale
