"""A head start on tall problems, where each pass over the data is what costs.

A sample of rows gives a rough optimum and a Hessian. Steps with that Hessian, corrected by the
last step as in BFGS, then take one pass each. Nothing here is trusted: Newton's method checks the
result and carries on if need be.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from jlogit._core import control
from jlogit._core.backend import xp
from jlogit._core.control import replace_where, select
from jlogit._matrix import Dense
from jlogit._solvers.line_search import Step, backtrack, sizes_of
from jlogit._solvers.preconditioners import Preconditioner, placeholder, precondition
from jlogit._solvers.problem import Problem, dot
from jlogit._solvers.progress import Start

_ROWS_PER_PARAM = 200
_MAX_SAMPLE_STEPS = 12
_MAX_PASSES = 10
# If a pass leaves more than this share of the gain, the sample misjudges the Hessian.
_SLOW = 0.3


def sample_rows(problem: Problem) -> Array | None:
    """One row from each of many equal stretches of a shard, if the problem is tall enough."""
    rows = problem.design.shape[0]
    count = max(_ROWS_PER_PARAM * problem.l2.size, rows // 32, 8192)
    if rows < 4 * count or problem.l1 is not None or not isinstance(problem.design, Dense):
        return None
    rows, count = rows // problem.design.shards, -(-count // problem.design.shards)
    # A fixed stride could fall in step with the order of a sorted or interleaved file.
    edges = np.arange(count + 1) * rows // count
    return xp.asarray(np.random.default_rng(0).integers(edges[:-1], edges[1:]), xp.int32)


class _Visited(NamedTuple):
    """A point, where `solved` is the gradient divided by the sample's Hessian."""

    params: Array
    scores: Array
    gradient: Array
    solved: Array
    gain: Array


class _HeadStart(NamedTuple):
    best: _Visited
    step: Array
    goes_on: Array
    num_steps: Array


def head_start(problem: Problem, rows: Array, null: Array, init: Array | None, tol: Array) -> Start:
    sample = problem.take(rows)
    params, scores = _fit_sample(sample, null) if init is None else (init, sample.scores(init))
    preconditioner = precondition(sample, sample.loss.curvature(scores), full=True)
    target = tol * problem.loss.mean_weight

    def advance(s: _HeadStart) -> _HeadStart:
        params = s.best.params + s.step
        scores, gradient = problem.scores_and_gradient(params)
        solved = problem.loss.identify(preconditioner.solve(gradient))
        gain = 0.5 * dot(gradient, solved)
        here = _Visited(params, scores, gradient, solved, gain)
        goes_on = (gain > target) & (gain < _SLOW * s.best.gain) & ~preconditioner.is_weak
        is_better = (gain < s.best.gain) | (s.num_steps == 0)
        step = _secant_step(s.best, s.step, here)
        return _HeadStart(select(is_better, here, s.best), step, goes_on, s.num_steps + 1)

    zeros, no_scores = xp.zeros_like(params), xp.zeros(problem.loss.score_shape, params.dtype)
    first = _Visited(params, no_scores, zeros, zeros, xp.full((), xp.inf, zeros.dtype))
    start = _HeadStart(first, zeros, xp.bool_(True), xp.int32(0))
    best = control.while_loop(
        lambda s: s.goes_on & (s.num_steps < _MAX_PASSES), advance, start
    ).best
    return Start(best.params, best.scores, best.gradient, preconditioner, ~preconditioner.is_weak)


def _secant_step(last: _Visited, moved: Array, here: _Visited) -> Array:
    """The step of L-BFGS with a memory of one. A move that showed no curvature is left out."""
    change = here.gradient - last.gradient
    curvature = dot(moved, change)
    inverse = xp.where(curvature > 0, 1 / curvature, 0)
    along = inverse * dot(moved, here.gradient)
    solved = here.solved - along * (here.solved - last.solved)
    return (inverse * dot(change, solved) - along) * moved - solved


class _SampleFit(NamedTuple):
    params: Array
    scores: Array
    losses: Array
    preconditioner: Preconditioner
    goes_on: Array
    num_steps: Array


def _fit_sample(sample: Problem, null: Array) -> tuple[Array, Array]:
    """Newton steps, until one gains less than sampling error loses. That one reuses a factor."""
    least_gain = 0.5 * null.size * sample.loss.mean_weight
    sample = sample.lightly_penalised()

    def advance(s: _SampleFit) -> _SampleFit:
        gradient = sample.gradient(s.params, s.scores)
        is_far = (s.num_steps == 0) | (
            0.5 * dot(gradient, s.preconditioner.solve(gradient)) > least_gain
        )
        preconditioner = replace_where(
            is_far,
            lambda: precondition(sample, sample.loss.curvature(s.scores), full=True),
            s.preconditioner,
        )
        step = -sample.loss.identify(preconditioner.solve(gradient))
        change, gain = sample.design.matvec(step), -0.5 * dot(gradient, step)
        planned = Step(step, change, gain, xp.abs(change).max())
        rounding = sizes_of(sample, s.scores, s.losses)[1]
        length, losses = backtrack(sample, s.params, s.scores, s.losses, planned, rounding)
        params, scores = s.params + length * step, s.scores + length * change
        return _SampleFit(params, scores, losses, preconditioner, is_far, s.num_steps + 1)

    scores, unknown = sample.scores(null), placeholder(sample, full=True)
    losses = sample.loss.values(scores)
    start = _SampleFit(null, scores, losses, unknown, xp.bool_(True), xp.int32(0))
    end = control.while_loop(
        lambda s: s.goes_on & (s.num_steps < _MAX_SAMPLE_STEPS), advance, start
    )
    return end.params, end.scores
