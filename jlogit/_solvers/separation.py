"""Recognising a direction along which the loss falls for ever.

On separated data the gradient vanishes just as at an optimum. What differs is the Newton step:
it stays large, moves some rows toward their labels and moves none away.
"""

from typing import Any

from jaxtyping import Array

from jlogit._core.arrays import AnyArray
from jlogit._core.backend import xp
from jlogit._core.records import record
from jlogit._solvers.problem import Problem

_MIN_CHANGE = 0.02
_PATIENCE = 25


@record
class Signs:
    direction: Array
    num_suspect_steps: Array
    is_conclusive: Array


def no_signs(params: Array) -> Signs:
    return Signs(xp.zeros_like(params), xp.int32(0), xp.bool_(False))


def is_one_sided(largest: Any, retreat: Any, slack: float) -> Array:
    """Whether a step moves some score far, and no row away from its label."""
    return (largest > _MIN_CHANGE) & (retreat <= slack * largest)


def is_free(step: AnyArray, is_penalised: AnyArray, slack: float) -> Array:
    """Whether a step of standardised parameters leaves the penalised ones alone."""
    return xp.where(is_penalised, xp.abs(step), 0).max() <= slack * xp.abs(step).max()


def observe(
    signs: Signs, problem: Problem, step: Array, largest: Array, retreat: Array, is_minor: Array
) -> Signs:
    """Update `signs` with a Newton step whose `largest` and `retreat` are from `movement`."""
    slack = problem.eps ** (2 / 3)
    size = xp.abs(step).max()
    is_suspect = is_free(step, problem.is_penalised, slack) & is_one_sided(largest, retreat, slack)
    # A lone outlier also outruns every other row, but it needs only a tiny step of the
    # parameters. Such steps count as proof only if they go on for longer than any outlier lasts.
    num_suspect_steps = signs.num_suspect_steps + (is_suspect & is_minor)
    is_proof = is_suspect & ((retreat <= slack * size) | (num_suspect_steps >= _PATIENCE))
    return Signs(
        xp.where(is_proof, step, signs.direction),
        num_suspect_steps,
        signs.is_conclusive | is_proof,
    )
