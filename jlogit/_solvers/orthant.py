"""Newton's method under an L1 penalty.

Within an orthant the penalty is linear. Each step is a damped Newton step in the parameters that
are non-zero or whose gradient most exceeds the penalty, and one that would change sign
stops at exactly zero, as in OWL-QN (Andrew and Gao, 2007).
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jaxtyping import Array

from jlogit._core.backend import xp
from jlogit._core.control import select
from jlogit._core.records import record
from jlogit._solvers import packing, progress, separation, working_set
from jlogit._solvers.cg import conjugate_gradients
from jlogit._solvers.line_search import sizes_of
from jlogit._solvers.preconditioners import Preconditioner, precondition
from jlogit._solvers.problem import Problem, dot
from jlogit._solvers.progress import MAX_MOVE, RUNNING, Solution, Start

_MAX_PRODUCTS = 100
# Refining a step is futile once clipping it to the orthant would cost this share of its gain.
_OVERSHOOT = 0.2
# A zero is released if moving it alone would gain at least this share of the most that any would.
_RELEASE = 0.1
# Levenberg's damping, as a multiple of the Hessian's diagonal: its limits and its factor per step.
_NO_DAMPING, _MAX_DAMPING, _DAMPING_FACTOR = 1e-3, 10, 4
_STALLS_AT_LIMIT, _MAX_STALLS = 8, 20
# A step must realise this share of the gain that the gradient promises.
_ARMIJO = 0.01
_SHORTEST = 1e-12


@record
class _State:
    params: Array
    scores: Array
    losses: Array
    preconditioner: Preconditioner
    damping: Array
    was_cut: Array
    num_stalls: Array
    signs: separation.Signs
    status: Array
    num_steps: Array

    def over_columns(self, function: Callable[[Array], Array]) -> "_State":
        """With `function` applied to each array that has the parameters' shape."""
        last, signs = self.preconditioner, self.signs
        scale, diagonal = function(last.scale), function(last.diagonal)
        return dataclasses.replace(
            self,
            params=function(self.params),
            preconditioner=dataclasses.replace(last, scale=scale, diagonal=diagonal),
            signs=dataclasses.replace(signs, direction=function(signs.direction)),
        )


def minimise(problem: Problem, start: Start, *, tol: Array, max_steps: Array) -> Solution:
    """Minimise until the step that the optimality conditions call for is below `tol`."""
    loss, dtype = problem.loss, start.params.dtype
    eps, mean_weight = problem.eps, loss.mean_weight
    full = start.preconditioner.factor is not None
    # Shifting all classes of a feature can leave both loss and penalty flat.
    least_damping = eps**0.75 if loss.likelihood.ignores_shift else eps

    def iterate(problem: Problem, s: _State) -> _State:
        l1 = problem.l1
        assert l1 is not None
        curvature = loss.curvature(s.scores)
        diagonal = loss.hessian_diagonal(curvature, problem.design)
        smooth = problem.pull_back(loss.gradient(s.scores), s.params)
        # The smallest subgradient: it is zero exactly where the optimality conditions hold.
        orthant = xp.where(s.params == 0, -xp.sign(smooth), xp.sign(s.params))
        is_held = (s.params == 0) & (xp.abs(smooth) <= l1 * (1 + 8 * eps)) & (l1 > 0)
        is_held = is_held | problem.is_blurred(diagonal + problem.l2)
        gradient = xp.where(is_held, 0, smooth + l1 * orthant)

        # Releasing every violator at once overshoots, since most explain the same rows.
        own_gain = gradient**2 / (diagonal + problem.l2 + eps * l1)
        is_waiting = (s.params == 0) & (l1 > 0) & ~is_held
        threshold = _RELEASE * xp.where(is_waiting, own_gain, 0).max()
        # After a step was cut short, settle the present set first, or it would keep changing.
        is_waiting = is_waiting & ((own_gain < threshold) | s.was_cut)
        # Rows that are predicted perfectly give no curvature, yet the penalty has a slope.
        floor = xp.maximum(l1 / (4 + 4 * xp.abs(s.params)) - diagonal - problem.l2, 0)
        local = dataclasses.replace(
            problem,
            l2=problem.l2 + xp.where(l1 > 0, s.damping * diagonal + floor, 0),
            free=~is_held & ~is_waiting,
        )
        preconditioner = precondition(local, curvature, full=full, diagonal=diagonal)
        magnitude, rounding = sizes_of(problem, s.scores, s.losses)
        noise = preconditioner.noise(problem, magnitude)
        rhs = -local.project(gradient)

        def overshoots(step: Array) -> Array:
            beyond = xp.where(l1 > 0, xp.minimum((s.params + step) * orthant, 0), 0)
            return xp.sum(diagonal * beyond**2 - _OVERSHOOT * rhs * step) > 0

        solve = conjugate_gradients(
            local,
            curvature,
            preconditioner,
            rhs,
            reduction=0.01 if full else 0.1,
            noise=noise,
            trust=False,
            max_products=_MAX_PRODUCTS,
            is_enough=None if full else overshoots,
        )
        step, planned = solve.step, solve.change
        length, params, change, losses = _search(problem, s, step, orthant, gradient, rounding)

        gain = (xp.where(is_waiting, own_gain, 0).sum() - dot(gradient, step)) / 2
        # Clipping can turn a step that changes no probability into one that does.
        sizes = xp.maximum(xp.abs(loss.identify(planned)), xp.abs(loss.identify(change)))
        largest, move, retreat = progress.movement(problem, s.scores, planned, sizes)
        is_minor = gain <= tol * mean_weight + noise
        signs = separation.observe(s.signs, problem, step, largest, retreat, is_minor)
        is_undamped = s.damping <= _NO_DAMPING
        is_still = move <= xp.minimum(tol, MAX_MOVE)
        if not full:
            # On wide data the optimum is nearly flat, and scores drift long after the objective
            # has settled. A loose `tol` accepts that, unless a row is still running down a tail.
            limit = xp.minimum(10 * tol, 0.5) * loss.likelihood.tail_step
            is_still = is_still | ((length == 1) & (largest <= limit))
        is_optimal = own_gain.max() <= (2 * tol) ** 2 * mean_weight
        is_settled = is_optimal & is_minor & is_still & is_undamped
        is_noise = (gain + own_gain.max() <= 4 * eps * magnitude) & (move < 2 * MAX_MOVE)
        num_stalls = xp.where((length == 0) | is_noise, s.num_stalls + 1, 0)
        status = progress.status(
            smooth,
            is_separated=signs.is_conclusive & is_minor,
            is_converged=is_settled | (is_noise & (num_stalls >= _STALLS_AT_LIMIT)),
            is_stalled=(num_stalls >= _MAX_STALLS) | xp.isnan(gain),
        )
        damping = s.damping * xp.where(length == 1, 1 / _DAMPING_FACTOR, _DAMPING_FACTOR)
        damping = xp.clip(damping, least_damping, _MAX_DAMPING)
        return _State(
            params=params,
            scores=s.scores + change,
            losses=losses,
            preconditioner=dataclasses.replace(preconditioner, diagonal=diagonal),
            damping=damping,
            was_cut=length < 1,
            num_stalls=num_stalls,
            signs=signs,
            status=status,
            num_steps=s.num_steps + 1,
        )

    zero = xp.int32(0)
    state = _State(
        params=start.params,
        scores=start.scores,
        losses=loss.values(start.scores),
        preconditioner=start.preconditioner,
        damping=xp.asarray(_NO_DAMPING if full else 1, dtype),
        was_cut=xp.bool_(False),
        num_stalls=zero,
        signs=separation.no_signs(start.params),
        status=xp.int32(RUNNING),
        num_steps=zero,
    )
    state = working_set.advance(problem, iterate, state, max_steps)
    return progress.run(problem, partial(iterate, problem), state, max_steps)


class _Clipped(NamedTuple):
    length: Array
    params: Array
    change: Array
    losses: Array


def _search(
    problem: Problem, s: _State, step: Array, orthant: Array, gradient: Array, rounding: Array
) -> _Clipped:
    """Backtrack along the step clipped to the orthant."""
    l1 = problem.l1
    assert l1 is not None
    crossings = xp.where((step * orthant < 0) & (l1 > 0), xp.abs(s.params / step), xp.inf)
    first = xp.where(crossings > 0, crossings, xp.inf).min()

    def attempt(search: tuple[Array, _Clipped]) -> tuple[Array, _Clipped]:
        # A shortened step ends where a parameter reaches zero. Merely approaching zero would
        # cut every later step short too.
        longer = search[1].length
        below_half = xp.where(crossings <= longer / 2, crossings, 0).max()
        length = xp.where(below_half > 0, below_half, xp.where(first < longer, first, longer / 2))
        length = xp.where(longer > 1, 1, length)
        params = xp.where(crossings <= length, 0, s.params + length * step)
        taken = params - s.params
        change = problem.design.matvec(taken)
        losses = problem.loss.values(s.scores + change)
        penalty_gradient = problem.l2 * (s.params + taken / 2) + l1 * orthant
        rise = xp.sum(losses - s.losses) + dot(penalty_gradient, taken)
        accepted = rise <= rounding + _ARMIJO * xp.minimum(dot(gradient, taken), 0)
        return accepted, _Clipped(length, params, change, losses)

    def goes_on(search: tuple[Array, _Clipped]) -> Array:
        accepted, trial = search
        return ~accepted & (trial.length > _SHORTEST)

    stay = _Clipped(xp.zeros((), step.dtype), s.params, xp.zeros_like(s.scores), s.losses)
    start = xp.bool_(False), stay._replace(length=stay.length + 2)
    return select(*packing.while_loop(goes_on, attempt, start), stay)
