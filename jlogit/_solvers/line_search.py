"""Armijo's backtracking, along a step whose change of scores is known. It needs no product."""

from typing import NamedTuple

from jaxtyping import Array

from jlogit._core import control
from jlogit._core.backend import xp
from jlogit._solvers import packing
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


def sizes_of(problem: Problem, scores: Array, losses: Array) -> tuple[Array, Array]:
    """The summed magnitudes of the losses, and the rounding of a difference of two such sums."""
    sizes = problem.loss.magnitudes(scores, losses)
    total, squares = packing.sums(sizes, sizes**2)
    return total, 4 * xp.finfo(losses.dtype).eps * xp.sqrt(squares)


def backtrack(
    problem: Problem, params: Array, scores: Array, losses: Array, step: Step, rounding: Array
) -> tuple[Array, Array]:
    """A step length that lowers the objective, or zero, and the rows' losses there."""
    constants = step.params, step.gain, step.largest_change, rounding
    mean_weight = problem.loss.mean_weight

    def attempt(search: _Backtracking) -> _Backtracking:
        length = search.next_length
        direction, gain, largest, noise = packing.inside_loop(constants, length)
        trial = problem.loss.inside_loop(length).values(scores + length * step.scores)
        midpoint = params + length / 2 * direction
        rise = xp.sum(trial - losses) + length * dot(problem.l2 * direction, midpoint)
        # However short, a step may leave the likelihood's domain.
        is_safe = (length * largest <= _SAFE_CHANGE) & (
            ~xp.isnan(rise) | ~xp.isfinite(noise) | (length == 0)
        )
        is_enough = (rise <= noise - _ARMIJO * length * gain) | is_safe
        accepted = xp.where(length > 1, rise < search.best.rise, is_enough)
        surplus = (-rise - noise) / gain - 1
        extends = accepted & (length == 1) & (surplus > _SURPLUS) & (gain > mean_weight)
        return _Backtracking(
            xp.where(extends, xp.minimum(1 + _EXTRAPOLATION * surplus, _LONGEST), length / 2),
            (accepted | (length > 1)) & ~extends,
            control.select(accepted, _Trial(length, rise, trial), search.best),
        )

    zero = xp.zeros((), params.dtype)
    is_hopeless = ~(xp.isfinite(step.largest_change) & xp.isfinite(step.gain))
    start = _Backtracking(zero + 1, is_hopeless, _Trial(zero, zero, losses))
    best = packing.while_loop(lambda search: ~search.done, attempt, start).best
    return best.length, best.losses
