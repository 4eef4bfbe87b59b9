"""What the solvers share: where they start and end, and how they measure a step."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array

from jlogit._core import control
from jlogit._core.backend import xp
from jlogit._core.records import record
from jlogit._core.status import Status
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
        diagonal: That of the last Hessian.
    """

    params: Array
    value: Array
    status: Array
    num_steps: Array
    escape: Array
    diagonal: Array


@record
class Start:
    """A first iterate with its scores. The gradient and preconditioner count if `is_ready`."""

    params: Array
    scores: Array
    gradient: Array | None
    preconditioner: Preconditioner
    is_ready: Array


def mean_weight(problem: Problem) -> Array:
    """The mean over the rows that count, which makes a tolerance blind to padding and units."""
    weight = problem.loss.weight
    return weight.sum() / (weight > 0).sum().astype(weight.dtype)


def movement(problem: Problem, scores: Array, change: Array) -> tuple[Array, Array]:
    """The largest change of a score that counts: as it is, and relative to one plus its size."""
    sizes = xp.where(problem.loss.weight > 0, xp.abs(change), 0)
    return sizes.max(), (sizes / (1 + xp.abs(scores))).max()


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
    """Iterate on a state with `params`, `losses`, `signs`, `diagonal`, `status`, `num_steps`."""
    s = control.while_loop(
        lambda s: (s.status == RUNNING) & (s.num_steps < max_steps), iterate, state
    )
    unfinished = xp.where(s.signs.is_conclusive, Status.SEPARATED, Status.MAX_STEPS)
    outcome = xp.where(s.status == RUNNING, unfinished, s.status)
    escape = xp.where(outcome == Status.SEPARATED, s.signs.direction, 0)
    value = s.losses.sum() + problem.penalty(s.params)
    return Solution(s.params, value, outcome, s.num_steps, escape, s.diagonal)
