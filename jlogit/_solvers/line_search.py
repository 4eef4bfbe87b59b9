"""Armijo's backtracking, along a step whose change of scores is known. It needs no product."""

from typing import NamedTuple

from jaxtyping import Array

from jlogit._core import control
from jlogit._core.backend import xp
from jlogit._solvers.problem import Problem, dot

# The quadratic model holds over so small a change of scores, while a difference of losses
# may be all rounding.
_SAFE_CHANGE = 0.02
# A step must realise this share of the gain that the quadratic model expects.
_ARMIJO = 0.2
# If the full step beats that model by this share, a longer one is tried.
_SURPLUS = 0.08
# It is longer by this multiple of the surplus, which suits a logistic tail, up to a limit.
_EXTRAPOLATION, _LONGEST = 3, 1.9


class Step(NamedTuple):
    """A change of the parameters, what it does to the scores, and the gain expected of it."""

    params: Array
    scores: Array
    gain: Array
    largest_change: Array


class _Trial(NamedTuple):
    length: Array
    rise: Array
    losses: Array


class _Backtracking(NamedTuple):
    next_length: Array
    done: Array
    best: _Trial


def rounding_of(problem: Problem, scores: Array, losses: Array) -> Array:
    """The rounding error of a difference between two sums of such losses."""
    sizes = problem.loss.magnitudes(scores, losses)
    return 4 * xp.finfo(losses.dtype).eps * xp.sqrt(dot(sizes, sizes))


def backtrack(
    problem: Problem, params: Array, scores: Array, losses: Array, step: Step
) -> tuple[Array, Array]:
    """A step length that lowers the objective, or zero, and the rows' losses there."""
    rounding, gain = rounding_of(problem, scores, losses), step.gain
    is_worth_extending = gain > problem.loss.weight.mean()

    def attempt(search: _Backtracking) -> _Backtracking:
        length = search.next_length
        trial = problem.loss.values(scores + length * step.scores)
        midpoint = params + length / 2 * step.params
        rise = xp.sum(trial - losses) + length * dot(problem.l2 * step.params, midpoint)
        # However short, a step may leave the likelihood's domain.
        is_safe = (length * step.largest_change <= _SAFE_CHANGE) & (
            ~xp.isnan(rise) | ~xp.isfinite(rounding) | (length == 0)
        )
        is_enough = (rise <= rounding - _ARMIJO * length * gain) | is_safe
        accepted = xp.where(length > 1, rise < search.best.rise, is_enough)
        surplus = (-rise - rounding) / gain - 1
        extends = accepted & (length == 1) & (surplus > _SURPLUS) & is_worth_extending
        return _Backtracking(
            xp.where(extends, xp.minimum(1 + _EXTRAPOLATION * surplus, _LONGEST), length / 2),
            (accepted | (length > 1)) & ~extends,
            control.select(accepted, _Trial(length, rise, trial), search.best),
        )

    zero = xp.zeros((), params.dtype)
    is_hopeless = ~(xp.isfinite(step.largest_change) & xp.isfinite(gain))
    start = _Backtracking(zero + 1, is_hopeless, _Trial(zero, zero, losses))
    best = control.while_loop(lambda search: ~search.done, attempt, start).best
    return best.length, best.losses
