"""What the solvers share: where they start and end, and how they measure a step."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array

from jlogit._core.backend import xp
from jlogit._core.records import record
from jlogit._core.status import Status
from jlogit._solvers import packing
from jlogit._solvers.preconditioners import Preconditioner
from jlogit._solvers.problem import Problem

RUNNING = -1
# Scores that still move by more than this have not settled, however little the loss gains.
MAX_MOVE = 5e-3


@record
class Solution:
    """Where a solver stopped.

    Attributes:
        escape: A direction along which the loss falls for ever, or zeros.
        preconditioner: That of the last step.
    """

    params: Array
    scores: Array
    losses: Array
    value: Array
    status: Array
    num_steps: Array
    escape: Array
    preconditioner: Preconditioner


@record
class Start:
    """A first iterate with its scores. The gradient and preconditioner count if `is_ready`."""

    params: Array
    scores: Array
    gradient: Array | None
    preconditioner: Preconditioner
    is_ready: Array


def movement(
    problem: Problem, scores: Array, change: Array, sizes: Array | None = None
) -> tuple[Array, ...]:
    """The most that a score which counts changes, as it is and relative to one plus its size; and
    the most that a row retreats from its label.

    Args:
        sizes: In place of the absolute `change`.
    """
    loss = problem.loss
    sizes = xp.where(loss.weight > 0, xp.abs(change) if sizes is None else sizes, 0)
    retreat = xp.where(loss.weight > 0, loss.likelihood.retreat(change, loss.y), 0)
    return packing.maxima(sizes, sizes / (1 + xp.abs(scores)), retreat)


def status(
    gradient: Array, *, is_separated: Array, is_converged: Array, is_stalled: Array
) -> Array:
    return first_of(
        (~xp.isfinite(gradient).all(), Status.INVALID_INPUT),
        (is_separated, Status.SEPARATED),
        (is_converged, Status.CONVERGED),
        (is_stalled, Status.STALLED),
        otherwise=RUNNING,
    )


def first_of(*cases: tuple[Array | bool, Status], otherwise: Array | int) -> Array:
    """The first status whose flag holds. `select` would cost a search, on either back end."""
    for flag, code in reversed(cases):
        otherwise = xp.where(flag, code.value, otherwise)
    return xp.asarray(otherwise, xp.int32)


def run(
    problem: Problem, iterate: Callable[[Any], Any], state: Any, max_steps: Array | int
) -> Solution:
    """Iterate on a state that has `signs`, and the fields of a `Solution` up to them."""
    s = packing.while_loop(
        lambda s: (s.status == RUNNING) & (s.num_steps < max_steps), iterate, state
    )
    unfinished = xp.where(s.signs.is_conclusive, Status.SEPARATED, Status.MAX_STEPS)
    outcome = xp.where(s.status == RUNNING, unfinished, s.status)
    escape = xp.where(outcome == Status.SEPARATED, s.signs.direction, 0)
    value = s.losses.sum() + problem.penalty(s.params)
    return Solution(
        s.params, s.scores, s.losses, value, outcome, s.num_steps, escape, s.preconditioner
    )
