"""Newton's method with conjugate-gradient steps.

The Hessian is factored only when the products spent since the last factoring have cost as much
as a new one. So small problems take exact Newton steps, while tall ones may finish on a factor
from a sample of rows.
"""

import jax.numpy as jnp
from jaxtyping import Array

from jlogit._core.control import replace_where
from jlogit._core.records import record
from jlogit._solvers import outliers, progress, separation
from jlogit._solvers.cg import conjugate_gradients
from jlogit._solvers.line_search import backtrack
from jlogit._solvers.preconditioners import Preconditioner, precondition
from jlogit._solvers.problem import Problem, dot
from jlogit._solvers.progress import MAX_MOVE, RUNNING, Solution, Start

_MAX_PRODUCTS = 250
# Curvature can fall by a factor e in one step, and an old factor would hide that.
_MAX_AGE = 6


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

    @property
    def diagonal(self) -> Array:
        return self.preconditioner.diagonal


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
    eps, mean_weight = float(jnp.finfo(dtype).eps), progress.mean_weight(problem)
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
        reach, move = progress.movement(problem, s.scores, change)
        length, losses = backtrack(problem, s.params, s.scores, s.losses, step, change, gain, reach)

        is_minor = gain <= tol * mean_weight + noise
        evidence = separation.observe(s.evidence, problem, step, change, reach, is_minor)
        # Small steps that no longer shrink are rounding noise.
        is_stalled = (length == 0) | ((move < 2 * MAX_MOVE) & (gain >= 0.9 * s.best_gain))
        num_stalls = jnp.where(is_stalled, s.num_stalls + 1, 0)
        is_settled = is_minor & (move <= jnp.minimum(tol, MAX_MOVE)) & solve.done
        at_limit = (num_stalls >= 3) & solve.done & (is_minor | (gain <= 4 * eps * value))
        # A factor made while one row dominated several columns hides their other directions, even
        # once that row's curvature has faded. So confirm with a new one.
        is_converged = is_settled | at_limit
        is_doubtful = is_converged & ~renew & outliers.are_suspected(problem, s.diagonal)
        status = progress.status(
            gradient,
            is_separated=evidence.is_conclusive & (is_minor | (num_stalls >= 3)),
            is_converged=is_converged & ~is_doubtful,
            is_stalled=(num_stalls >= 10) | jnp.isnan(gain),
        )
        return _State(
            jnp.where(length > 0, s.params + length * step, s.params),
            jnp.where(length > 0, s.scores + length * change, s.scores),
            losses,
            preconditioner,
            jnp.where(is_doubtful, _MAX_AGE, jnp.where(renew, 0, s.age) + 1),
            jnp.where(renew, 0, s.spent) + solve.num_products,
            move,
            jnp.where(move < 2 * MAX_MOVE, jnp.minimum(gain, s.best_gain), jnp.inf),
            num_stalls,
            evidence,
            status,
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
    return progress.run(problem, iterate, state, max_steps)
