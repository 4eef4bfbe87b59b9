"""Newton's method with conjugate-gradient steps.

The Hessian is factored only when the products spent since the last factoring have cost as much
as a new one. So small problems take exact Newton steps, while tall ones may finish on a factor
from a sample of rows.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jlogit._arrays import record, replace_where
from jlogit._solvers import separation
from jlogit._solvers.cg import conjugate_gradients
from jlogit._solvers.line_search import backtrack
from jlogit._solvers.preconditioners import Preconditioner, precondition
from jlogit._solvers.problem import Problem, dot
from jlogit._solvers.status import Status

RUNNING = -1
_MAX_PRODUCTS = 250
# Curvature can fall by a factor e in one step, and an old factor would hide that.
_MAX_AGE = 6
# Scores that still move by more than this have not settled, however little the loss gains.
MAX_MOVE = 5e-3


@record
class Solution:
    """Where a solver stopped.

    Attributes:
        escape: A direction along which the loss falls for ever, or zeros.
    """

    params: Array
    value: Array
    status: Array
    num_steps: Array
    escape: Array


@record
class Start:
    """A first iterate with its scores. The gradient and preconditioner count if `is_ready`."""

    params: Array
    scores: Array
    gradient: Array | None
    preconditioner: Preconditioner
    is_ready: Array


@record
class _State:
    params: Array
    scores: Array
    losses: Array
    preconditioner: Preconditioner
    age: Array
    spent: Array
    move: Array
    best_gain: Array
    num_stalls: Array
    evidence: separation.Evidence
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
    loss, dtype = problem.loss, start.params.dtype
    eps = float(jnp.finfo(dtype).eps)
    counted = loss.weight > 0
    mean_weight = loss.weight.sum() / counted.sum().astype(dtype)
    full = start.preconditioner.factor is not None
    is_exact = full and problem.design.gram_rows == problem.design.shape[0]

    def iterate(s: _State) -> _State:
        if start.gradient is None:
            gradient = problem.gradient(s.params, s.scores)
        else:
            is_known = (s.num_steps == 0) & start.is_ready
            gradient = replace_where(
                ~is_known, lambda: problem.gradient(s.params, s.scores), start.gradient
            )
        curvature = loss.curvature(s.scores)
        renew = (s.spent >= factor_cost) | (s.age >= _MAX_AGE)
        preconditioner = replace_where(
            renew, lambda: precondition(problem, curvature, full=full), s.preconditioner
        )
        value = s.losses.sum()
        noise = preconditioner.noise(value)
        solve = conjugate_gradients(
            problem,
            curvature,
            preconditioner,
            -gradient,
            # While scores move far, the quadratic model is not worth solving closely.
            reduction=jnp.clip(s.move / 4, 0.01, 0.15),
            noise=noise,
            trust=~preconditioner.is_weak if is_exact else False,
            max_products=_MAX_PRODUCTS,
        )
        step, change = solve.step, solve.change
        gain = -0.5 * dot(gradient, step)
        sizes = jnp.where(counted, jnp.abs(change), 0)
        reach, move = sizes.max(), (sizes / (1 + jnp.abs(s.scores))).max()
        length, losses = backtrack(problem, s.params, s.scores, s.losses, step, change, gain, reach)

        is_minor = gain <= tol * mean_weight + noise
        evidence = separation.observe(s.evidence, problem, step, change, reach, is_minor)
        # Small steps that no longer shrink are rounding noise.
        is_stalled = (length == 0) | ((move < 2 * MAX_MOVE) & (gain >= 0.9 * s.best_gain))
        num_stalls = jnp.where(is_stalled, s.num_stalls + 1, 0)
        is_settled = is_minor & (move <= jnp.minimum(tol, MAX_MOVE)) & solve.done
        at_limit = (num_stalls >= 3) & solve.done & (is_minor | (gain <= 4 * eps * value))
        status = jnp.select(
            [
                ~jnp.isfinite(gradient).all(),
                evidence.is_conclusive & (is_minor | (num_stalls >= 3)),
                is_settled | at_limit,
                (num_stalls >= 10) | jnp.isnan(gain),
            ],
            [Status.INVALID_INPUT, Status.SEPARATED, Status.CONVERGED, Status.STALLED],
            RUNNING,
        )
        return _State(
            jnp.where(length > 0, s.params + length * step, s.params),
            jnp.where(length > 0, s.scores + length * change, s.scores),
            losses,
            preconditioner,
            jnp.where(renew, 0, s.age) + 1,
            jnp.where(renew, 0, s.spent) + solve.num_products,
            move,
            jnp.where(move < 2 * MAX_MOVE, jnp.minimum(gain, s.best_gain), jnp.inf),
            num_stalls,
            evidence,
            status.astype(jnp.int32),
            s.num_steps + 1,
        )

    zero = jnp.int32(0)
    state = _State(
        start.params,
        start.scores,
        loss.values(start.scores),
        start.preconditioner,
        jnp.where(start.is_ready, zero, _MAX_AGE),
        zero,
        jnp.where(start.is_ready, 0, jnp.inf).astype(dtype),
        jnp.asarray(jnp.inf, dtype),
        zero,
        separation.no_evidence(start.params),
        jnp.int32(RUNNING),
        zero,
    )
    end = lax.while_loop(
        lambda s: (s.status == RUNNING) & (s.num_steps < max_steps), iterate, state
    )
    return conclude(problem, end.params, end.losses, end.status, end.num_steps, end.evidence)


def conclude(
    problem: Problem,
    params: Array,
    losses: Array,
    status: Array,
    num_steps: Array,
    evidence: separation.Evidence,
) -> Solution:
    unfinished = jnp.where(evidence.is_conclusive, Status.SEPARATED, Status.MAX_STEPS)
    status = jnp.where(status == RUNNING, unfinished, status)
    escape = jnp.where(status == Status.SEPARATED, evidence.direction, 0)
    return Solution(params, losses.sum() + problem.penalty(params), status, num_steps, escape)
