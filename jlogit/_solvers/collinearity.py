"""Recognising a fit that stopped short along a direction in which columns nearly cancel.

A solver cannot see curvature far below the Hessian's rounding. It ignores such a direction, which
is right if the columns cancel to within the rounding of their entries, and wrong if they do not.
The scores tell the two apart, since they keep twice the digits that the Hessian does.

So conjugate gradients go on from the solution, past the limits that keep a solver's steps short,
and each direction is judged by its change of the scores. If the objective falls along one that is
more than rounding, that proves the fit is not at its optimum.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array

from jlogit._core import control
from jlogit._core.backend import xp
from jlogit._core.control import anywhere
from jlogit._solvers import packing
from jlogit._solvers.preconditioners import FLAT, damping, precondition
from jlogit._solvers.problem import Problem, dot
from jlogit._solvers.progress import Solution

# The most parameters for which a solver that factors no Hessian is checked with one.
_MAX_PARAMS = 256
# A gain matters above this many nats per unit of mean weight, and this multiple of the tolerance.
_LEAST_GAIN, _TOLERANCES = 0.02, 5
# Columns that cancel to within this many times their entries' precision are redundant.
_ROUNDINGS = 2
# Unless the labels follow what is left, by this many standard errors, and it is this many times
# the rounding of the centred columns. Then the rounding of an offset has drowned a real effect.
_EVIDENCE, _CENTRED_ROUNDINGS = 5, 8
_MAX_STEPS = 12


class _Search(NamedTuple):
    residual: Array
    direction: Array
    response: Array
    length: Array
    size: Array
    is_proof: Array
    is_flat: Array
    steps_left: Array


def missed_direction(
    problem: Problem,
    solution: Solution,
    tol: Array,
    is_wanted: Array,
    row_gradient: Callable[[Array], Array],
) -> tuple[Array, Array]:
    """A direction that the solver could not resolve, and whether the fit falls short along it.

    Each parameter's entry is in units of its effect on the scores. All are zero if there is no
    such direction, or unless it `is_wanted`.

    Args:
        row_gradient: The objective's derivatives in the given scores.
    """
    last, params, loss = solution.preconditioner, solution.params, problem.loss
    zeros, no = xp.zeros_like(params), xp.bool_(False)
    if last.factor is None and (params.size > _MAX_PARAMS or not problem.design.gram_rows):
        return zeros, no
    is_reusable = last.factor is not None and problem.l1 is None

    def search() -> tuple[Array, Array]:
        curvature = loss.likelihood.definite(loss.curvature(solution.scores))
        inverse = last if is_reusable else precondition(problem, curvature, full=True)
        residuals = row_gradient(solution.scores)
        tolerated = xp.maximum(_TOLERANCES * tol, _LEAST_GAIN) * loss.mean_weight

        def advance(s: _Search) -> _Search:
            constants = inverse.diagonal, solution.params, solution.value
            diagonal, params, value = packing.inside_loop(constants, s.direction)
            offsets, least = problem.offset_rounding(diagonal), tolerated + 4 * problem.eps * value
            residual = s.residual - s.length * problem.pull_back(s.response, s.direction)
            # The solver leaves out a column that is constant but for rounding.
            left_out = xp.where(problem.is_blurred(diagonal), residual / diagonal, 0)
            descent = problem.project(inverse.solve(residual) + left_out)
            size = dot(residual, descent)
            direction = descent + size / s.size * s.direction
            change = problem.design.matvec(direction)
            response, terms = loss.hessian_product(curvature, change), residuals * change
            slope, variance, along = packing.sums(terms, terms**2, change * response)
            # The last two are what rounding every entry would add to the curvature: that of the
            # centred columns, and that of their offsets.
            factors = problem.l2 * direction, diagonal * direction, offsets * direction
            penalty_slope, penalty, centred, raw = packing.sums(
                *(factor * direction for factor in (problem.l2 * params, *factors))
            )
            along, centred = along + penalty, problem.eps**2 * centred
            slope, raw = xp.abs(slope + penalty_slope), centred + raw
            if problem.l1 is not None:
                slope = xp.maximum(slope - dot(problem.l1, xp.abs(direction)), 0)
            # Rounding has a slope of its own, so weak evidence needs a clearer direction.
            evidence = slope**2 / variance
            is_real = (along * xp.minimum(evidence, 1) > _ROUNDINGS**2 * raw) | (
                (evidence > _EVIDENCE**2) & (along > _CENTRED_ROUNDINGS**2 * centred)
            )
            is_proof = is_real & (slope**2 > 2 * least * along)
            is_open = (along > _ROUNDINGS**2 * centred) & (size > problem.eps**2 * least)
            steps_left = xp.where(is_open & ~is_proof, s.steps_left - 1, 0)
            flags = is_proof, along <= FLAT**2 * centred
            return _Search(residual, direction, response, size / along, size, *flags, steps_left)

        # From this state the first step's update of the residual gives minus the gradient.
        residual = zeros if problem.l1 is None else -problem.l1 * xp.sign(params)
        one, steps = xp.ones((), params.dtype), xp.where(is_needed, _MAX_STEPS, 0).astype(xp.int32)
        start = _Search(residual, params, residuals, one, one * xp.inf, no, no, steps)
        end = packing.while_loop(lambda s: s.steps_left > 0, advance, start)
        effects = end.direction * xp.sqrt(inverse.diagonal)
        return xp.where(end.is_proof | end.is_flat, effects, 0), end.is_proof

    is_needed = is_wanted & _may_hide(problem, solution, last.pivot if is_reusable else 0)
    return control.cond(anywhere(is_needed), search, lambda: (zeros, no))


def _may_hide(problem: Problem, solution: Solution, pivot: Array | float) -> Array:
    """Whether the Hessian may be nearly singular in a direction that no penalty settles."""
    diagonal, least = solution.preconditioner.diagonal, damping(problem.l2.size, problem.eps)
    unseen = least * diagonal + problem.offset_rounding(diagonal)
    is_loose = problem.l2 < unseen
    if problem.l1 is not None:
        # Along so little curvature, a steeper slope would gain more than the whole objective.
        is_loose = is_loose & (problem.l1**2 < 2 * unseen * solution.value)
    # The last column may be the intercept, which is weak only together with a feature.
    # Two pivots can share a small eigenvalue between them, hence the root.
    return is_loose[..., :-1].any() & (pivot < 3 * least**0.5)
