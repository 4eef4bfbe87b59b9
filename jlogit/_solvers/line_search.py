"""Backtracking along a step whose change of scores is known, so it needs no matrix product."""

import jax.numpy as jnp
from jaxtyping import Array

from jlogit._core import control
from jlogit._core.control import select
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
    stretch_above = problem.loss.weight.mean()
    pull = problem.l2 * step

    def attempt(carry: tuple) -> tuple:
        length, _, best, best_rise, best_losses = carry
        trial = problem.loss.values(scores + length * change)
        rise = jnp.sum(trial - losses) + length * dot(pull, params + length / 2 * step)
        is_enough = (rise <= rounding - 0.2 * length * gain) | (length * reach <= _SAFE_REACH)
        accepted = jnp.where(length > 1, rise < best_rise, is_enough)
        # Curvature that fades along the step yields more than expected, and more lies beyond.
        surplus = (-rise - rounding) / gain - 1
        goes_further = accepted & (length == 1) & (surplus > 0.08) & (gain > stretch_above)
        following = jnp.where(goes_further, 1 + 3 * jnp.minimum(surplus, 0.3), length / 2)
        done = (accepted | (length > 1)) & ~goes_further
        return (
            following,
            done,
            *select(accepted, (length, rise, trial), (best, best_rise, best_losses)),
        )

    zero = jnp.zeros((), params.dtype)
    start = zero + 1, ~(jnp.isfinite(reach) & jnp.isfinite(gain)), zero, zero, losses
    _, _, length, _, trial = control.while_loop(lambda carry: ~carry[1], attempt, start)
    return length, trial
