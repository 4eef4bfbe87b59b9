"""Newton's method with conjugate-gradient steps (truncated Newton).

The Hessian is factored only when the products spent since the last factoring have cost as much
as a new one. So small problems take exact Newton steps, while tall ones may finish on a factor
from a sample of rows.
"""

import dataclasses

import numpy as np
from jaxtyping import Array

from jlogit._core.backend import xp
from jlogit._core.control import replace_where
from jlogit._core.records import record
from jlogit._solvers import outliers, progress, separation
from jlogit._solvers.cg import conjugate_gradients
from jlogit._solvers.line_search import Step, backtrack, sizes_of
from jlogit._solvers.preconditioners import Preconditioner, precondition
from jlogit._solvers.problem import Problem, dot
from jlogit._solvers.progress import MAX_MOVE, RUNNING, Solution, Start

_MAX_PRODUCTS = 250
# Curvature can fall by a factor e in one step, and an old factor would hide that.
_MAX_AGE = 6
# The least and most that a solve may leave of its squared residual (Eisenstat and Walker, 1996).
_FORCING = 0.01, 0.15
# A small step has stalled unless its gain falls below this share of the least so far.
_STALLED_GAIN = 0.9
# After so many stalls in a row, rounding is the limit; after more, the fit is given up.
_STALLS_AT_LIMIT, _MAX_STALLS = 3, 10


@record
class _State:
    params: Array
    scores: Array
    losses: Array
    preconditioner: Preconditioner
    age: Array
    num_products: Array
    move: Array
    best_gain: Array
    num_stalls: Array
    signs: separation.Signs
    status: Array
    num_steps: Array


def minimise(
    problem: Problem, start: Start, *, tol: Array, max_steps: Array | int, factor_cost: float
) -> Solution:
    """Minimise `problem` from `start`.

    It stops after a step that gains less than `tol` per unit of mean weight and moves no score
    by more than `tol`, relative to one plus its size.

    Args:
        factor_cost: The cost of a new preconditioner, in Hessian-vector products.
    """
    given, loss, dtype = problem, problem.loss, start.params.dtype
    eps, mean_weight = problem.eps, loss.mean_weight
    full = start.preconditioner.factor is not None
    is_exact = full and problem.design.gram_rows == problem.design.shape[0]

    # With so few parameters a factor is cheaper than one product, and so is never kept.
    always_renews = factor_cost <= 1 and start.gradient is None

    def iterate(s: _State) -> _State:
        problem = dataclasses.replace(given, loss=given.loss.inside_loop(s.scores))
        loss = problem.loss
        if start.gradient is None:
            gradient = problem.gradient(s.params, s.scores)
        else:
            is_known = (s.num_steps == 0) & start.is_ready
            gradient = replace_where(
                ~is_known, lambda: problem.gradient(s.params, s.scores), start.gradient
            )
        curvature = loss.curvature(s.scores)
        if always_renews:
            renew, preconditioner = np.True_, precondition(problem, curvature, full=full)
        else:
            renew = (s.num_products >= factor_cost) | (s.age >= _MAX_AGE)
            preconditioner = replace_where(
                renew, lambda: precondition(problem, curvature, full=full), s.preconditioner
            )
        magnitude, rounding = sizes_of(problem, s.scores, s.losses)
        noise = preconditioner.noise(problem, magnitude)
        solve = conjugate_gradients(
            problem,
            curvature,
            preconditioner,
            -gradient,
            # While scores move far, the quadratic model is not worth solving closely.
            reduction=xp.clip(s.move / 4, *_FORCING),
            noise=noise,
            trust=~preconditioner.is_weak if is_exact else False,
            max_products=_MAX_PRODUCTS,
        )
        step, change = solve.step, solve.change
        # Half the squared Newton decrement.
        gain = -0.5 * dot(gradient, step)
        largest, move, retreat = progress.movement(problem, s.scores, change)
        planned = Step(step, change, gain, largest)
        length, losses = backtrack(problem, s.params, s.scores, s.losses, planned, rounding)

        is_minor = gain <= tol * mean_weight + noise
        signs = separation.observe(s.signs, problem, step, largest, retreat, is_minor)
        # Small steps that no longer shrink are rounding noise.
        is_stalled = (length == 0) | ((move < 2 * MAX_MOVE) & (gain >= _STALLED_GAIN * s.best_gain))
        num_stalls = xp.where(is_stalled, s.num_stalls + 1, 0)
        is_settled = is_minor & (move <= xp.minimum(tol, MAX_MOVE)) & solve.done
        at_limit = (
            (num_stalls >= _STALLS_AT_LIMIT)
            & solve.done
            & (is_minor | (gain <= 4 * eps * magnitude))
        )
        # A factor made while one row dominated several columns hides their other directions, even
        # once that row's curvature has faded. So confirm with a new one.
        is_converged = is_settled | at_limit
        is_doubtful = (
            is_converged & ~renew & outliers.are_suspected(problem, preconditioner.diagonal)
        )
        status = progress.status(
            gradient,
            is_separated=signs.is_conclusive & (is_minor | (num_stalls >= _STALLS_AT_LIMIT)),
            is_converged=is_converged & ~is_doubtful,
            is_stalled=(num_stalls >= _MAX_STALLS) | xp.isnan(gain),
        )
        return _State(
            params=xp.where(length > 0, s.params + length * step, s.params),
            scores=xp.where(length > 0, s.scores + length * change, s.scores),
            losses=losses,
            preconditioner=preconditioner,
            age=xp.where(is_doubtful, _MAX_AGE, xp.where(renew, 0, s.age) + 1),
            num_products=xp.where(renew, 0, s.num_products) + solve.num_products,
            move=move,
            best_gain=xp.where(move < 2 * MAX_MOVE, xp.minimum(gain, s.best_gain), xp.inf),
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
        age=xp.where(start.is_ready, zero, _MAX_AGE),
        num_products=zero,
        move=xp.where(start.is_ready, 0, xp.inf).astype(dtype),
        best_gain=xp.asarray(xp.inf, dtype),
        num_stalls=zero,
        signs=separation.no_signs(start.params),
        status=xp.int32(RUNNING),
        num_steps=zero,
    )
    return progress.run(problem, iterate, state, max_steps)
