"""Backtracking along a step whose change of scores is known, so it needs no matrix product."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jlogit._solvers.problem import Problem, dot

# The quadratic model holds over so small a change of scores, while a difference of losses
# may be all rounding.
_SAFE_REACH = 0.02


def backtrack(
    problem: Problem,
    params: Array,
    scores: Array,
    losses: Array,
    step: Array,
    change: Array,
    gain: Array,
    reach: Array,
) -> tuple[Array, Array]:
    """A step length that lowers the objective, or zero, and the rows' losses there.

    Args:
        gain: What the quadratic model expects of the whole step.
        reach: The largest change of a score.
    """
    rounding = 4 * jnp.finfo(params.dtype).eps * jnp.sqrt(dot(losses, losses))
    pull = problem.l2 * step

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        length = carry[0] / 2
        trial = problem.loss.values(scores + length * change)
        rise = jnp.sum(trial - losses) + length * dot(pull, params + length / 2 * step)
        accepted = (rise <= rounding - 0.2 * length * gain) | (length * reach <= _SAFE_REACH)
        return length, trial, accepted

    is_usable = jnp.isfinite(reach) & jnp.isfinite(gain)
    start = jnp.asarray(2, params.dtype), losses, ~is_usable
    length, trial, _ = lax.while_loop(lambda carry: ~carry[2], attempt, start)
    return jnp.where(is_usable, length, 0), trial
