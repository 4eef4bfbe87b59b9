"""Recognising a direction along which the loss falls for ever.

On separated data the gradient vanishes just as at an optimum. What differs is the Newton step:
it stays large, moves some rows toward their labels and moves none away.
"""

import jax.numpy as jnp
from jaxtyping import Array

from jlogit._core.records import record
from jlogit._solvers.problem import Problem

_MIN_REACH = 0.02
_PATIENCE = 25


@record
class Evidence:
    direction: Array
    num_suspect_steps: Array
    is_conclusive: Array


def no_evidence(params: Array) -> Evidence:
    return Evidence(jnp.zeros_like(params), jnp.int32(0), jnp.bool_(False))


def observe(
    evidence: Evidence, problem: Problem, step: Array, change: Array, reach: Array, is_minor: Array
) -> Evidence:
    """Update `evidence` with a Newton step that changes scores by `change`, at most `reach`."""
    slack = float(jnp.finfo(step.dtype).eps) ** (2 / 3)
    size = jnp.abs(step).max()
    retreat = jnp.where(problem.loss.weight > 0, problem.loss.retreat(change), 0).max()
    is_free = jnp.where(problem.is_penalised, jnp.abs(step), 0).max() <= slack * size
    is_suspect = is_free & (reach > _MIN_REACH) & (retreat <= slack * reach)
    # A lone outlier also outruns every other row, but it needs only a tiny step of the
    # parameters. Such steps count as proof only if they go on for longer than any outlier lasts.
    num_suspect_steps = evidence.num_suspect_steps + (is_suspect & is_minor)
    is_proof = is_suspect & ((retreat <= slack * size) | (num_suspect_steps >= _PATIENCE))
    return Evidence(
        jnp.where(is_proof, step, evidence.direction),
        num_suspect_steps,
        evidence.is_conclusive | is_proof,
    )
