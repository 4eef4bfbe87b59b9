"""A head start on tall problems, where each pass over the data is what costs.

A sample of rows gives a rough optimum and a Hessian. Steps with that fixed Hessian then take one
pass each. Nothing here is trusted: Newton's method checks the result and carries on if need be.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlogit._core import control
from jlogit._core.control import select
from jlogit._matrix import Dense
from jlogit._solvers.line_search import backtrack
from jlogit._solvers.preconditioners import precondition
from jlogit._solvers.problem import Problem, dot
from jlogit._solvers.progress import Start

_ROWS_PER_PARAM = 200
_MAX_SAMPLE_STEPS = 12
_MAX_PASSES = 10


def sample_rows(problem: Problem) -> Array | None:
    """One row from each of many equal stretches of a shard, if the problem is tall enough."""
    rows = problem.design.shape[0]
    count = max(_ROWS_PER_PARAM * problem.l2.size, rows // 32, 8192)
    if rows < 4 * count or problem.l1 is not None or not isinstance(problem.design, Dense):
        return None
    rows, count = rows // problem.design.shards, -(-count // problem.design.shards)
    # A fixed stride could fall in step with the order of a sorted or interleaved file.
    edges = np.arange(count + 1) * rows // count
    return jnp.asarray(np.random.default_rng(0).integers(edges[:-1], edges[1:]), jnp.int32)


def head_start(problem: Problem, rows: Array, null: Array, init: Array | None, tol: Array) -> Start:
    sample = problem.take(rows)
    params, scores = _fit_sample(sample, null) if init is None else (init, sample.scores(init))
    preconditioner = precondition(sample, sample.loss.curvature(scores), full=True)
    target = tol * problem.loss.weight.mean()

    def advance(carry: tuple) -> tuple:
        count, _, step, best = carry
        params = best[0] + step
        scores, gradient = problem.scores_and_gradient(params)
        step = -problem.loss.identify(preconditioner.solve(gradient))
        gain, last_gain = -0.5 * dot(gradient, step), best[-1]
        # Slow progress means that the sample misjudges the Hessian.
        goes_on = (gain > target) & (gain < 0.3 * last_gain) & ~preconditioner.is_weak
        is_better = (gain < last_gain) | (count == 0)
        return count + 1, goes_on, step, select(is_better, (params, scores, gradient, gain), best)

    zeros = jnp.zeros_like(params)
    no_scores = jnp.zeros((*params.shape[:-1], problem.design.shape[0]), params.dtype)
    start = (
        0,
        jnp.bool_(True),
        zeros,
        (params, no_scores, zeros, jnp.full((), jnp.inf, zeros.dtype)),
    )
    *_, (params, scores, gradient, _) = control.while_loop(
        lambda carry: carry[1] & (carry[0] < _MAX_PASSES), advance, start
    )
    return Start(params, scores, gradient, preconditioner, ~preconditioner.is_weak)


def _fit_sample(sample: Problem, null: Array) -> tuple[Array, Array]:
    """Plain Newton steps, until they gain less than sampling error loses."""
    row_weight = sample.loss.weight.mean()
    # A light ridge keeps the fit finite where the sample, unlike the data, is separated.
    sample = dataclasses.replace(sample, l2=sample.l2 + 0.1 * row_weight)

    def advance(carry: tuple) -> tuple:
        count, _, params, scores, losses = carry
        gradient = sample.gradient(params, scores)
        preconditioner = precondition(sample, sample.loss.curvature(scores), full=True)
        step = -sample.loss.identify(preconditioner.solve(gradient))
        change, gain = sample.design.matvec(step), -0.5 * dot(gradient, step)
        reach = jnp.abs(change).max()
        length, losses = backtrack(sample, params, scores, losses, step, change, gain, reach)
        return count + 1, gain, params + length * step, scores + length * change, losses

    def goes_on(carry: tuple) -> Array:
        return (carry[0] < _MAX_SAMPLE_STEPS) & (carry[1] > 0.5 * null.size * row_weight)

    scores = sample.scores(null)
    start = 0, jnp.full((), jnp.inf, null.dtype), null, scores, sample.loss.values(scores)
    return control.while_loop(goes_on, advance, start)[2:4]
