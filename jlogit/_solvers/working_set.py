"""L1 steps on just the columns of a wide sparse matrix that are in use or nearly so.

Those are few, so their vectors are short and stay in cache. After each round of steps, the gradient
of all columns chooses the set anew, and a fit has ended only if no column outside it should move.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jlogit._core import control, devices
from jlogit._core.status import Status
from jlogit._matrix import SparseDesign
from jlogit._solvers import packing
from jlogit._solvers.problem import Problem
from jlogit._solvers.progress import RUNNING

State = TypeVar("State", bound=Any)

_SHARE = 8
_MIN_CAPACITY = 1024
# The set changes most at first, so the rounds grow longer.
_FIRST_STEPS, _GROWTH = 4, 3
# After so many steps, a set that cannot hold every column that should move is given up.
_CROWDED_STEPS = 8
# A column joins if its gradient exceeds a multiple of its penalty, between these powers of 2.
_LEAST_POWER, _MOST_POWER, _BISECTIONS = -1.0, 15.0, 8


class _Round(NamedTuple):
    state: Any
    slopes: Float[Array, " features"]
    has_room: Array


def advance(
    problem: Problem, iterate: Callable[[Problem, State], State], state: State, max_steps: Array
) -> State:
    """The `state` of `orthant` after as many steps as a working set can serve."""
    design, l1 = problem.design, problem.l1
    capacity = design.shape[1] // _SHARE
    is_wide = capacity >= _MIN_CAPACITY and state.preconditioner.factor is None
    # An accelerator's time goes to launches and waits, and the rounds would only add to those.
    if not (is_wide and isinstance(design, SparseDesign) and devices.is_cpu()):
        return state
    assert l1 is not None
    num_features, num_columns = design.x.shape[1], design.shape[1]

    def slopes_at(s: State) -> Array:
        """Each feature's gradient over its penalty; infinite if it is in use or has none."""
        gradient = problem.pull_back(problem.loss.gradient(s.scores), s.params)
        slopes = jnp.where((s.params != 0) | (l1 == 0), jnp.inf, jnp.abs(gradient) / l1)
        return jnp.atleast_2d(slopes).max(0)[:num_features]

    def has_room(s: State, slopes: Array) -> Array:
        least = jnp.where(s.num_steps < _CROWDED_STEPS, 2**_MOST_POWER, 1)
        return (slopes > least).sum() < capacity

    def run_round(r: _Round) -> _Round:
        is_member = _steepest(r.slopes, capacity)
        # The last slot stays empty, and stands in for every feature that is left out.
        slots = jnp.minimum(jnp.cumsum(is_member, dtype=jnp.int32) - 1, capacity - 1)
        slots = jnp.where(is_member, slots, capacity - 1)
        features = jnp.full(capacity, num_columns, jnp.int32)
        features = features.at[slots].set(jnp.arange(num_features, dtype=jnp.int32))
        features = features.at[-1].set(num_columns)
        columns = jnp.append(features, jnp.arange(num_features, num_columns, dtype=jnp.int32))

        def kept(values: Array, fill: int = 0) -> Array:
            return values.at[..., columns].get(mode="fill", fill_value=fill)

        def spread(values: Array) -> Array:
            return jnp.zeros_like(l1).at[..., columns].set(values, mode="drop")

        small = dataclasses.replace(
            problem,
            design=design.restricted(features, slots),
            l2=kept(problem.l2, 1),
            l1=kept(l1, 1),
            blur=None if problem.blur is None else kept(problem.blur),
        )
        limit = jnp.minimum(_GROWTH * r.state.num_steps + _FIRST_STEPS, max_steps)
        s = packing.while_loop(
            lambda s: (s.status == RUNNING) & (s.num_steps < limit),
            lambda s: iterate(small, s),
            r.state.over_columns(kept),
        ).over_columns(spread)
        slopes = slopes_at(s)
        is_unfinished = ((slopes > 1 + 8 * problem.eps) & ~is_member).any()
        has_stopped = (s.status == Status.CONVERGED) | (s.status == Status.STALLED)
        s = dataclasses.replace(s, status=jnp.where(is_unfinished & has_stopped, RUNNING, s.status))
        return _Round(s, slopes, has_room(s, slopes))

    def goes_on(r: _Round) -> Array:
        return (r.state.status == RUNNING) & (r.state.num_steps < max_steps) & r.has_room

    slopes = slopes_at(state)
    return control.while_loop(
        goes_on, run_round, _Round(state, slopes, has_room(state, slopes))
    ).state


def _steepest(slopes: Array, capacity: int) -> Bool[Array, " features"]:
    """Fewer than `capacity` features. Bisection finds them far sooner than a sort."""

    def fits(power: Array | float) -> Array:
        return (slopes > 2**power).sum() < capacity

    def halve(_: Array, bounds: Array) -> Array:
        middle = bounds.mean()
        return jnp.where(fits(middle), bounds.at[1].set(middle), bounds.at[0].set(middle))

    bounds = jnp.array([_LEAST_POWER, _MOST_POWER], slopes.dtype)
    # One of the midpoints is 0, so if all features that should move fit, they are all taken.
    return slopes > 2 ** control.fori_loop(0, _BISECTIONS, halve, bounds)[1]
