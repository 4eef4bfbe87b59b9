"""Choosing a preconditioner and a starting point from the shape of a problem."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlogit._arrays import select
from jlogit._solvers.newton import Solution, Start, minimise
from jlogit._solvers.preconditioners import placeholder, precondition
from jlogit._solvers.problem import Problem

_ALWAYS_FACTOR = 512
_MAX_FACTOR = 2048
_SAMPLE_ROWS_PER_PARAM = 160


def can_factor(problem: Problem) -> bool:
    """Whether the whole Hessian is worth forming."""
    rows, columns = problem.design.shape
    size = problem.l2.size
    return size <= _ALWAYS_FACTOR or (size <= _MAX_FACTOR and rows >= columns)


def solve(
    problem: Problem,
    null: Array,
    null_scores: Array,
    init: Array | None,
    *,
    full: bool,
    tol: Array | None,
    max_steps: Array,
) -> Solution:
    """Minimise `problem`, starting from `init` or from a fit to a sample if either beats `null`.

    Args:
        null: A safe starting point, and `null_scores` its scores.
        full: Whether to precondition with the whole Hessian or with its diagonal.
    """
    rows = _sample_rows(problem) if full else None
    if tol is None:
        tol = jnp.asarray(_default_tol(null.dtype, is_tall=rows is not None), null.dtype)
    start = Start(null, null_scores, placeholder(null, full=full), jnp.bool_(False))
    sample = None if rows is None else problem.take(rows)
    guess = _fit_sample(sample, null) if init is None and sample is not None else init

    if guess is not None:
        scores = problem.scores(guess)
        if sample is None:
            preconditioner = precondition(problem, problem.loss.curvature(scores), full=full)
        else:
            preconditioner = precondition(sample, sample.loss.curvature(scores[rows]), full=full)
        is_better = problem.value(guess, scores) <= problem.value(null, null_scores)
        if init is not None:
            # Far along a separating direction nothing is left to show that it separates.
            is_free = (problem.l2[:-1] == 0).any() | (len(problem.l2) == 1)
            is_better &= ~(is_free & preconditioner.is_weak)
        start = select(
            is_better, Start(guess, scores, preconditioner, ~preconditioner.is_weak), start
        )

    cost = _factor_cost(problem, full)
    return minimise(problem, start, tol=tol, max_steps=max_steps, factor_cost=cost)


def _default_tol(dtype: np.dtype, *, is_tall: bool) -> float:
    if dtype == np.float64:
        return 1e-9
    # On tall data each further step costs two passes and moves the estimate by a small
    # fraction of a standard error.
    return 2e-3 if is_tall else 1e-4


def _factor_cost(problem: Problem, full: bool) -> float:
    """The cost of a preconditioner in Hessian-vector products, from timings on a CPU."""
    if not full:
        return 1
    rows, columns = problem.design.shape
    size = problem.l2.size
    return size / 20 + size**2 * columns / (100 * rows * (columns + 20))


def _sample_rows(problem: Problem) -> Array | None:
    """One row from each of many equal stretches, if the problem is tall enough to gain by it."""
    rows = problem.design.shape[0]
    count = max(_SAMPLE_ROWS_PER_PARAM * problem.l2.size, rows // 32, 8192)
    if rows < 4 * count:
        return None
    # A fixed stride could fall in step with the order of a sorted or interleaved file.
    edges = np.arange(count + 1) * rows // count
    return jnp.asarray(np.random.default_rng(0).integers(edges[:-1], edges[1:]), jnp.int32)


def _fit_sample(sample: Problem, null: Array) -> Array:
    # A light ridge keeps the fit finite where the sample, unlike the data, is separated.
    ridged = dataclasses.replace(sample, l2=sample.l2 + 0.1 * sample.loss.weight.mean())
    start = Start(null, sample.scores(null), placeholder(null, full=True), jnp.bool_(False))
    cost = _factor_cost(sample, True)
    return minimise(ridged, start, tol=jnp.asarray(1.0), max_steps=12, factor_cost=cost).params
