"""Newton's method under an L1 penalty.

Within an orthant the penalty is linear. Each step is a damped Newton step in the parameters that
are non-zero or that most want to be, and one that would change sign stops at exactly zero.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from jlogit._core import control
from jlogit._core.control import select
from jlogit._core.records import record
from jlogit._solvers import progress, separation, working_set
from jlogit._solvers.cg import conjugate_gradients
from jlogit._solvers.preconditioners import Preconditioner, precondition
from jlogit._solvers.problem import Problem, dot
from jlogit._solvers.progress import MAX_MOVE, RUNNING, Solution, Start

_MAX_PRODUCTS = 100


@record
class _State:
    params: Array
    scores: Array
    losses: Array
    diagonal: Array
    damping: Array
    was_cut: Array
    num_stalls: Array
    evidence: separation.Evidence
    status: Array
    num_steps: Array


def minimise(problem: Problem, start: Start, *, tol: Array, max_steps: Array) -> Solution:
    """Minimise until the step that the optimality conditions call for is below `tol`."""
    loss, l1, dtype = problem.loss, problem.l1, start.params.dtype
    assert l1 is not None
    eps, mean_weight = float(jnp.finfo(dtype).eps), progress.mean_weight(problem)
    full = start.preconditioner.factor is not None
    # Shifting all classes of a feature can leave both loss and penalty flat.
    least_damping = eps if start.params.ndim == 1 else eps**0.75

    def iterate(s: _State) -> _State:
        smooth = problem.pull_back(loss.gradient(s.scores), s.params)
        # The smallest subgradient: it is zero exactly where the optimality conditions hold.
        signs = jnp.where(s.params == 0, -jnp.sign(smooth), jnp.sign(s.params))
        is_held = (s.params == 0) & (jnp.abs(smooth) <= l1 * (1 + 8 * eps)) & (l1 > 0)
        gradient = jnp.where(is_held, 0, smooth + l1 * signs)

        curvature = loss.curvature(s.scores)
        diagonal = loss.hessian_diagonal(curvature, problem.design)
        # Releasing every violator at once overshoots, since most explain the same rows.
        urge = gradient**2 / (diagonal + problem.l2 + eps * l1)
        is_waiting = (s.params == 0) & (l1 > 0) & ~is_held
        threshold = 0.1 * jnp.where(is_waiting, urge, 0).max()
        # After a step was cut short, settle the present set first, or it would keep changing.
        is_waiting &= (urge < threshold) | s.was_cut
        # Where the rows are predicted perfectly the loss has no curvature, yet the penalty pulls.
        shortfall = jnp.maximum(l1 / (4 + 4 * jnp.abs(s.params)) - diagonal - problem.l2, 0)
        local = dataclasses.replace(
            problem,
            l2=problem.l2 + jnp.where(l1 > 0, s.damping * diagonal + shortfall, 0),
            free=~is_held & ~is_waiting,
        )
        preconditioner = precondition(local, curvature, full=full, diagonal=diagonal)
        value = s.losses.sum()
        noise = preconditioner.noise(value)

        def solver(part: Problem, scaling: Preconditioner, rhs: Array) -> tuple[Array, Array]:
            solve = conjugate_gradients(
                part,
                curvature,
                scaling,
                rhs,
                reduction=0.01 if full else 0.1,
                noise=noise,
                trust=False,
                max_products=_MAX_PRODUCTS,
            )
            return solve.step, solve.change

        step, planned = working_set.solve(solver, local, preconditioner, -local.project(gradient))
        length, params, change, losses = _search(problem, s, step, signs, gradient)

        gain = (jnp.where(is_waiting, urge, 0).sum() - dot(gradient, step)) / 2
        # Clipping can turn a step that changes no probability into one that does.
        sizes = jnp.maximum(jnp.abs(loss.identify(planned)), jnp.abs(loss.identify(change)))
        reach, move = progress.movement(problem, s.scores, sizes)
        is_minor = gain <= tol * mean_weight + noise
        evidence = separation.observe(s.evidence, problem, step, planned, reach, is_minor)
        is_undamped = s.damping <= 1e-3
        is_still = move <= jnp.minimum(tol, MAX_MOVE)
        if not full:
            # On wide data the optimum is nearly flat, and scores drift long after the objective
            # has settled. A loose `tol` accepts that, unless a row is still running down a tail.
            is_still |= (length == 1) & (reach <= jnp.minimum(10 * tol, 0.5) * loss.tail_step)
        is_optimal = urge.max() <= (2 * tol) ** 2 * mean_weight
        is_settled = is_optimal & is_minor & is_still & is_undamped
        is_noise = (gain + urge.max() <= 4 * eps * value) & (move < 2 * MAX_MOVE)
        num_stalls = jnp.where((length == 0) | is_noise, s.num_stalls + 1, 0)
        status = progress.status(
            smooth,
            is_separated=evidence.is_conclusive & is_minor,
            is_converged=is_settled | (is_noise & (num_stalls >= 8)),
            is_stalled=(num_stalls >= 20) | jnp.isnan(gain),
        )
        damping = jnp.clip(s.damping * jnp.where(length == 1, 0.25, 4), least_damping, 10)
        return _State(
            params,
            s.scores + change,
            losses,
            diagonal,
            damping,
            length < 1,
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
        jnp.zeros_like(start.params),
        jnp.asarray(1e-3 if full else 0.1, dtype),
        jnp.bool_(False),
        zero,
        separation.no_evidence(start.params),
        jnp.int32(RUNNING),
        zero,
    )
    return progress.run(problem, iterate, state, max_steps)


def _search(
    problem: Problem, s: _State, step: Array, signs: Array, gradient: Array
) -> tuple[Array, ...]:
    """Backtrack along the step clipped to the orthant: length, parameters, score change, losses."""
    l1 = problem.l1
    assert l1 is not None
    rounding = 4 * jnp.finfo(step.dtype).eps * jnp.sqrt(dot(s.losses, s.losses))
    crossings = jnp.where((step * signs < 0) & (l1 > 0), jnp.abs(s.params / step), jnp.inf)
    first = jnp.where(crossings > 0, crossings, jnp.inf).min()

    def attempt(carry: tuple) -> tuple:
        # A shortened step ends where a parameter reaches zero. Merely approaching zero would
        # cut every later step short too.
        longer = carry[1]
        below_half = jnp.where(crossings <= longer / 2, crossings, 0).max()
        length = jnp.where(below_half > 0, below_half, jnp.where(first < longer, first, longer / 2))
        length = jnp.where(longer > 1, 1, length)
        params = jnp.where(crossings <= length, 0, s.params + length * step)
        taken = params - s.params
        change = problem.design.matvec(taken)
        losses = problem.loss.values(s.scores + change)
        pull = problem.l2 * (s.params + taken / 2) + l1 * signs
        rise = jnp.sum(losses - s.losses) + dot(pull, taken)
        return (
            rise <= rounding + 0.01 * jnp.minimum(dot(gradient, taken), 0),
            length,
            params,
            change,
            losses,
        )

    stay = jnp.zeros((), step.dtype), s.params, jnp.zeros_like(s.scores), s.losses
    start = jnp.bool_(False), stay[0] + 2, *stay[1:]
    accepted, *found = control.while_loop(lambda c: ~c[0] & (c[1] > 1e-12), attempt, start)
    return select(accepted, tuple(found), stay)
