"""Choosing a preconditioner and a starting point from the shape of a problem."""

import dataclasses
import math

import numpy as np
from jaxtyping import Array

from jlogit._core.backend import xp
from jlogit._core.control import select
from jlogit._matrix import Dense
from jlogit._solvers import merging, orthant, sampling
from jlogit._solvers.newton import minimise
from jlogit._solvers.preconditioners import placeholder, precondition
from jlogit._solvers.problem import Problem
from jlogit._solvers.progress import Solution, Start
from jlogit.likelihoods import Likelihood

_ALWAYS_FACTOR = 512
_MAX_FACTOR = 2048
_TALL = 8192
# Sparse products are so cheap that a wider sampled Hessian costs more than it saves.
_MAX_SAMPLED_FACTOR = 200


def can_factor(problem: Problem) -> bool:
    """Whether the whole Hessian is worth forming."""
    if problem.design.gram_rows < problem.design.shape[0]:
        return problem.l2.size <= _MAX_SAMPLED_FACTOR
    return _can_factor_dense(*problem.design.shape, problem.l2.size)


def _can_factor_dense(rows: int, columns: int, size: int) -> bool:
    return size <= _ALWAYS_FACTOR or (size <= _MAX_FACTOR and rows >= columns)


def host_seconds(
    rows: int, features: int, likelihood: Likelihood, has_l1: bool, firth: bool
) -> float:
    """About how long a dense fit takes in NumPy, within a factor of two of timings on one core."""
    classes, columns = math.prod(likelihood.coef_shape), features + 1
    size = classes * columns
    per_score = 1e-6 * (1 if likelihood.is_canonical else 2.5)
    seconds = 5e-3 + rows * (per_score * math.prod(likelihood.score_shape) + 3e-8 * size)
    if firth or _can_factor_dense(rows, columns, size):
        seconds += 1.5e-10 * size**2 * (rows + size / 3)
    return seconds * (2.5 if has_l1 or firth else 1)


def solve(
    problem: Problem,
    null: Array,
    null_scores: Array,
    init: Array | None,
    *,
    full: bool,
    tol: Array,
    max_steps: Array,
) -> Solution:
    """Minimise `problem`, starting from `init` or from a fit to a sample if either beats `null`.

    Args:
        null: A safe starting point, and `null_scores` its scores.
        full: Whether to precondition with the whole Hessian or with its diagonal.
    """
    if not full and (merged := merging.merged(problem)) is not None:
        starts = merged.reduced(null), null_scores, None if init is None else merged.reduced(init)
        solution = solve(merged.problem, *starts, full=False, tol=tol, max_steps=max_steps)
        return merged.expanded(solution)

    rows = sampling.sample_rows(problem) if full else None
    start = Start(null, null_scores, None, placeholder(problem, full=full), xp.bool_(False))
    warm = None
    if rows is not None:
        warm = sampling.head_start(problem, rows, null, init, tol)
        start = dataclasses.replace(start, gradient=warm.gradient)
    elif init is not None:
        scores = problem.scores(init)
        preconditioner = precondition(problem, problem.loss.curvature(scores), full=full)
        warm = Start(init, scores, None, preconditioner, xp.bool_(True))

    if warm is not None:
        is_better = problem.value(warm.params, warm.scores) <= problem.value(null, null_scores)
        if init is not None:
            # Far along a separating direction nothing is left to show that it separates.
            shared = problem.loss.likelihood.num_shared
            is_free = ~problem.is_penalised[..., shared:-1].all() | ~problem.is_penalised.any()
            may_hide = warm.preconditioner.is_weak if full else _saturates(problem, warm.scores)
            is_better = is_better & ~(is_free & may_hide)
        start = select(is_better, warm, start)

    if problem.l1 is not None:
        return orthant.minimise(problem, start, tol=tol, max_steps=max_steps)
    cost = _factor_cost(problem, full)
    return minimise(problem, start, tol=tol, max_steps=max_steps, factor_cost=cost)


def _saturates(problem: Problem, scores: Array) -> Array:
    """Whether some row's gradient is too small to show in a sum over the rows.

    A diagonal preconditioner cannot tell whether such rows alone determine some direction.
    """
    least = problem.eps ** (2 / 3) * problem.loss.weight
    is_tiny = (xp.abs(problem.loss.gradient(scores)) < least) & (scores > -xp.inf)
    return problem.loss.likelihood.lower(is_tiny).any()


def default_tol(problem: Problem) -> Array:
    if problem.eps == np.finfo(np.float64).eps:
        return xp.asarray(1e-9)
    # Float64 data is owed its probabilities to 1e-4, however tall it is.
    if 0 < problem.resolution < problem.eps:
        return xp.asarray(1e-4, problem.l2.dtype)
    # On tall data each further step is dear and moves the estimate by a small
    # fraction of a standard error.
    is_tall = problem.design.shape[0] >= _TALL and (problem.loss.weight > 0).sum() >= _TALL
    return xp.where(is_tall, 2e-2, 1e-4).astype(problem.l2.dtype)


def _factor_cost(problem: Problem, full: bool) -> float:
    """The cost of a preconditioner in Hessian-vector products, from timings on a CPU."""
    if not full:
        return 1
    rows, columns = problem.design.shape
    size = problem.l2.size
    if not isinstance(getattr(problem.design, "inner", problem.design), Dense):
        return 3 + size / 50
    return size / 20 + size**2 * columns / (100 * rows * (columns + 20))
