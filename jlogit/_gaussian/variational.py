"""Gaussian approximations of a posterior, by natural-gradient steps (Khan and Lin, 2017).

One climb finds either the maximum of the evidence lower bound (ELBO) or, with the likelihood
taken at the mean and not averaged, the mode and its curvature.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array

from jlogit._core import control, devices
from jlogit._core.arrays import AnyArray
from jlogit._core.backend import is_host, stop_gradient, xp
from jlogit._core.control import select
from jlogit._core.records import record
from jlogit._gaussian import Belief, diagonal, full, newton
from jlogit._gaussian.evidence import Change, Evidence, Guide, Point, axes, compose, unit_like
from jlogit._solvers import packing
from jlogit._solvers.implicit import stationary

T = TypeVar("T")

MAX_STEPS = 500
# Ordinary data need fewer steps than this, and momentum would only disturb them.
_PLAIN_STEPS = 12
# Past this many, Newton's steps are worth their cost, which is that of dozens of these.
NATURAL_STEPS = 150
# Factors on the step size: after a good step on the ELBO or toward the mode, and after a poor one.
_GROWTH, _AFTER_OVERSHOOT, _AFTER_REJECTION = {False: 1.25, True: 2}, 0.8, 0.4
_LEAST_STEP = 1e-30
_MOST_JOINED = 4096


def _family(evidence: Evidence) -> ModuleType:
    return diagonal if evidence.is_diagonal else full


def cautious(evidence: Evidence) -> Guide:
    """Where a climb starts: the prior, narrowed until no row's score is wide."""
    return _family(evidence).cautious_guide(evidence)


def guide_of(belief: Belief, prior: Belief) -> Guide:
    """`belief` in the coordinates of `prior`; NaN if that is degenerate."""
    if prior.is_diagonal:
        root = belief.root / prior.root
        return Guide((belief.loc - prior.loc) / prior.root, root, jnp.log(root).sum())
    # Eliminating beside the right sides spares the loop that turns pivots into a permutation.
    system = jnp.column_stack([axes(prior), belief.loc - prior.loc, belief.root])
    upper, sides = jnp.split(lax.linalg.lu(system)[0], [len(system)], 1)
    both = solve_triangular(upper, sides)
    pivots = packing.diagonal(lax.linalg.lu(both[:, 1:])[0])
    return Guide(both[:, 0], both[:, 1:], jnp.log(jnp.abs(pivots)).sum())


def maximise(
    evidence: Evidence, guess: Guide | None, *, tol: AnyArray | None, max_steps: AnyArray
) -> tuple[Guide, Array, Array, Array]:
    """The best guide, its ELBO, whether it converged and the number of steps."""
    point, converged, steps = climb(evidence, guess, tol, max_steps, at_mean=False)
    return *_differentiable(evidence, point.guide, point.value), converged, steps


def maximise_thoroughly(
    evidence: Evidence, guess: Guide | None, *, tol: AnyArray | None, max_steps: AnyArray
) -> tuple[Guide, Array, Array, Array]:
    """`maximise`, finished by Newton's method if it is slow. It takes longer to compile."""
    point, converged, steps = climb(evidence, guess, tol, max_steps, at_mean=False, thorough=True)
    return *_differentiable(evidence, point.guide, point.value), converged, steps


def find_mode(
    evidence: Evidence, *, tol: AnyArray | None, max_steps: AnyArray
) -> tuple[Guide, Array, Array, Array]:
    """Like `maximise`, for Laplace's approximation and its estimate of the log evidence."""
    family = _family(evidence)
    point, converged, steps = climb(evidence, None, tol, max_steps, at_mean=True)
    problem = evidence, point.guide
    mode, _ = stationary(
        _mode_conditions, _solve_at_mode, problem, point.guide.loc, point.value, converged
    )
    # The curvature there is a function of the rows and of the mode.
    last = family.evaluate(evidence, dataclasses.replace(point.guide, loc=mode), True)
    # The climb has already solved for the direction.
    shift, factor = family.natural_step(dataclasses.replace(last, direction=point.direction), 1.0)
    found = last.guide.moved(stop_gradient(shift), factor), last.value
    guide, value = select(converged, found, (point.guide, point.value))
    return guide, value + guide.log_det, converged, steps


def _mode_conditions(problem: tuple[Evidence, Guide], mode: Array) -> tuple[Array, Array]:
    """The log-density's gradient, in the coordinates of the problem's guide, and its value."""
    evidence, guide = problem
    point = _family(evidence).evaluate(evidence, dataclasses.replace(guide, loc=mode), True)
    return point.gradient, point.value


def _solve_at_mode(
    problem: tuple[Evidence, Guide], mode: Array, gradient: Array, _: Array
) -> Array:
    def gradient_after(shift: Array) -> Array:
        return -_mode_conditions(problem, mode + compose(problem[1].root, shift))[0]

    _, multiply = jax.linearize(gradient_after, jnp.zeros_like(mode))
    return -compose(problem[1].root, _solve(multiply, gradient))


def _solve(multiply: Callable[[T], T], rhs: T) -> T:
    """Conjugate gradients in a guide's coordinates, where Hessians are near the identity."""
    tol = float(jnp.finfo(jax.tree.leaves(rhs)[0].dtype).eps) ** 0.75
    solve = partial(control.cg, tol=tol)
    return cast(T, lax.custom_linear_solve(multiply, rhs, solve, symmetric=True))


def minibatch_guess(key: Array, evidence: Evidence, batch_size: int) -> Guide:
    """One pass of stochastic natural-gradient steps over the rows in random order."""
    evidence, family = lax.stop_gradient(evidence), _family(evidence)
    # Every shard gives an equal part of each batch.
    shards = devices.num_shards(len(evidence.y))
    count, batch_size = len(evidence.y) // shards, -(-batch_size // shards)
    order = jax.random.permutation(key, count)[: count - count % batch_size]
    share = jnp.asarray(count / batch_size, evidence.y.dtype)

    def step(guide: Guide, batch: tuple[Array, Array]) -> tuple[Guide, None]:
        index, memory = batch
        point = family.evaluate(evidence.subset(index, share, shards), guide, False, memory)
        moved = guide.moved(*family.natural_step(point, 1 / (1 + memory)))
        return select(jnp.isfinite(moved.loc.sum() + moved.log_det), moved, guide), None

    # A rate of about 2/t forgets the first steps, and still averages over most of the pass.
    memories = 1 + jnp.arange(count // batch_size, dtype=share.dtype) / 2
    batches = order.reshape(-1, batch_size), memories
    return control.scan(step, family.cautious_guide(evidence), batches)[0]


@record
class _Climb:
    """The best point so far, the `last` step to it, and how many in a row were accepted.

    Without a `last` step there is no momentum, and without a `search` no Newton's method.
    """

    point: Point
    step_size: Array
    count: Array
    last: Change | None
    streak: Array
    search: newton.Search | None


def climb(
    evidence: Evidence,
    guess: Guide | None,
    tol: AnyArray | None,
    max_steps: AnyArray | int,
    *,
    at_mean: bool,
    start: Guide | None = None,
    thorough: bool = False,
) -> tuple[Point, Array, Array]:
    """The optimum, without derivatives, whether it converged and the number of steps.

    It sets out from `guess` if that is better than `start`, which is `cautious` by default. If
    `thorough`, Newton's method takes over from natural steps that are slow or stuck.
    """
    family, (fixed, guess) = _family(evidence), stop_gradient((evidence, guess))
    start = start or cautious(fixed)
    starts = [start] if guess is None else [start, guess]
    dtype = start.loc.dtype
    eps = float(xp.finfo(dtype).eps)
    target = 8 * eps if tol is None else tol

    unit, evaluate = unit_like(start.root), partial(family.evaluate, fixed, at_mean=at_mean)

    def is_converged(state: _Climb) -> Array:
        # Rounding the mean by its last bit leaves a residual that grows with the data.
        floor = 64 * eps**2 * xp.abs(state.point.value) * len(unit)
        # Nearly collinear columns leave more, which shows in that no step helps.
        floor = floor + xp.where(state.step_size < 1e-3, 1e4 * eps, 0)
        is_near = (state.point.residual <= target + floor) & xp.isfinite(state.point.value)
        if state.search is None:
            return is_near
        return xp.where(state.search.has_begun, state.search.converged, is_near)

    def is_newtons_turn(state: _Climb, search: newton.Search) -> Array:
        return search.has_begun | (state.count >= NATURAL_STEPS) | (state.step_size < _LEAST_STEP)

    def step(state: _Climb) -> _Climb:
        point, rate, count = state.point, state.step_size, state.count
        change, last = family.natural_step(point, rate), state.last
        if last is not None:
            # On separable rows the mean and the width must grow together, which takes momentum.
            momentum = state.streak / (state.streak + 2)
            change = change[0] + momentum * last[0], change[1] + momentum * (last[1] - unit)
        search, is_step = state.search, True
        if search is not None:
            is_turn = is_newtons_turn(state, search)
            change, search = newton.proposed(evaluate, point, search, is_turn, change)
        first = select(count == -1, starts[-1], start)
        trial = evaluate(select(count < 0, first, point.guide.moved(*change)))
        # Near the optimum only the residual is above rounding; far away only the value is a guide.
        rounding = 1e-4 + 16 * eps * xp.abs(point.value)
        residual = trial.residual
        is_closer = residual < point.residual
        is_higher = (trial.value > point.value + rounding) & xp.isfinite(residual)
        is_accepted = is_higher | (is_closer & (trial.value > point.value - 10 * rounding))
        is_accepted = is_accepted | (count == -len(starts))
        if search is not None:
            is_higher = (trial.value > point.value) & xp.isfinite(residual)
            search, is_step = newton.judged(search, is_higher, target)
            is_accepted = xp.where(search.has_begun, is_higher, is_accepted)
        # A gradient that turns back means that the step overshot, which Newton's can afford.
        goes_forward = at_mean | ((trial.gradient * point.direction).sum() >= 0)
        is_steady = (count < 0) | (is_accepted & goes_forward)
        faster = xp.minimum(_GROWTH[at_mean] * rate, 1)
        has_momentum = is_accepted & (count >= _PLAIN_STEPS)
        return _Climb(
            select(is_accepted, trial, point),
            xp.where(
                is_steady, faster, xp.where(is_accepted, _AFTER_OVERSHOOT, _AFTER_REJECTION) * rate
            ),
            count + is_step,
            last and select(has_momentum, change, at_rest),
            xp.where(has_momentum, state.streak + 1, 0),
            search,
        )

    def goes_on(state: _Climb, max_steps: AnyArray | int = max_steps) -> Array:
        value, search, is_stuck = state.point.value, state.search, state.step_size < _LEAST_STEP
        if search is not None:
            cannot_begin = is_newtons_turn(state, search) & ~xp.isfinite(value)
            is_stuck = xp.where(search.has_begun, search.is_stuck, cannot_begin)
        is_hopeless = xp.isnan(value) | is_stuck
        return ~is_converged(state) & ~is_hopeless & (state.count < max_steps)

    # The first trips evaluate the starts, which saves compiling the evaluation again.
    zero, far = xp.zeros((), dtype), xp.full_like(start.loc, xp.inf)
    at_rest = xp.zeros_like(start.loc), unit
    point = Point(start, zero, far, unit, far)
    state = _Climb(point, zero + 1, xp.int32(-len(starts)), None, zero, None)

    def result(state: _Climb) -> tuple[Point, Array, Array]:
        return state.point, is_converged(state), state.count.clip(0)

    def finished() -> tuple[Point, Array, Array]:
        search = newton.waiting(start) if thorough else None
        whole = dataclasses.replace(state, last=None if at_mean else at_rest, search=search)
        return result(_while_loop(goes_on, step, whole))

    if not thorough or devices.is_cpu():
        return finished()
    # The plain steps get a loop of their own, which need not wait for the host to pick a method.
    is_plain = partial(goes_on, max_steps=jnp.minimum(max_steps, _PLAIN_STEPS))
    state = _while_loop(is_plain, step, state)
    is_unfinished = ~is_converged(state) & (state.count < max_steps)
    return control.replace_where(is_unfinished, finished, result(state))


def _while_loop(goes_on: Callable[[_Climb], Array], step: Callable, start: _Climb) -> _Climb:
    """`packing.while_loop`, with a small state's vectors and matrices side by side."""
    leaves, structure = jax.tree.flatten(start)
    if is_host() or start.point.precision.size > _MOST_JOINED:
        return packing.while_loop(goes_on, step, start)

    def joined(state: _Climb) -> tuple[Array, list]:
        leaves = jax.tree.leaves(state)
        return jnp.column_stack([v for v in leaves if v.ndim]), [v for v in leaves if not v.ndim]

    def apart(both: tuple[Array, list]) -> _Climb:
        widths = [math.prod(v.shape[1:]) for v in leaves if v.ndim]
        arrays, scalars = iter(lax.split(both[0], widths, 1)), iter(both[1])
        return structure.unflatten(
            [next(arrays if v.ndim else scalars).reshape(v.shape) for v in leaves]
        )

    return apart(
        packing.while_loop(
            lambda both: goes_on(apart(both)), lambda both: joined(step(apart(both))), joined(start)
        )
    )


def _triangle(factor: Array) -> Array:
    return factor if factor.ndim == 1 else jnp.tril(factor)


def _elbo_and_gradient(evidence: Evidence, guide: Guide, change: Change) -> tuple[Array, Change]:
    """As a function of a change to `guide`."""

    def elbo(change: Change) -> Array:
        factor = unit_like(guide.root) + _triangle(change[1])
        return _family(evidence).elbo(evidence, guide.moved(change[0], factor))

    return jax.value_and_grad(elbo)(change)


def _no_change(guide: Guide) -> Change:
    return jnp.zeros_like(guide.loc), jnp.zeros_like(guide.root)


def _conditions(evidence: Evidence, guide: Guide) -> tuple[Change, Array]:
    elbo, gradient = _elbo_and_gradient(evidence, guide, _no_change(guide))
    return gradient, elbo


def _solve_hessian(evidence: Evidence, guide: Guide, gradient: Change, _: Array) -> Guide:
    """`gradient` divided by the ELBO's Hessian, as a tangent of `guide`."""
    _, hessian = jax.linearize(
        lambda change: _elbo_and_gradient(evidence, guide, change)[1], _no_change(guide)
    )

    def multiply(change: Change) -> Change:
        shift, factor = hessian(change)
        # The unused upper triangle is given unit curvature.
        return -shift, change[1] - _triangle(change[1]) - factor

    shift, factor = _solve(multiply, gradient)
    stretch = factor.sum() if factor.ndim == 1 else jnp.trace(factor)
    return Guide(-compose(guide.root, shift), -compose(guide.root, _triangle(factor)), -stretch)


def _differentiable(evidence: Evidence, guide: Guide, elbo: Array) -> tuple[Guide, Array]:
    """The optimum as a function of `evidence`, through its optimality condition."""
    return stationary(_conditions, _solve_hessian, evidence, guide, elbo, jnp.bool_(True))
