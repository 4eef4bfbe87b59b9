"""A fit once its arguments are checked: standardise, solve, and map back to raw columns."""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jlogit._core import control, devices
from jlogit._core.arrays import AnyArray
from jlogit._core.backend import barrier, is_host, stop_gradient, xp
from jlogit._core.derivatives import custom_jvp_except
from jlogit._core.records import record, static
from jlogit._core.status import Status
from jlogit._data import Rows
from jlogit._matrix import Design, WithShared, in_groups, is_sparse, standardise
from jlogit._solvers import collinearity, implicit, outliers, strategy
from jlogit._solvers.loss import RowLoss
from jlogit._solvers.problem import Problem
from jlogit.likelihoods import Likelihood
from jlogit.regression import _empty_classes, _firth
from jlogit.regression._coordinates import Coordinates
from jlogit.regression._model import Logistic
from jlogit.regression._result import Fit, final_status, separating

_NULL_STEPS = 100
# A fit that uses up so many steps is creeping, and more would not help.
_AMPLE_STEPS = 200
# A variance below so many roundings of the mean square is none.
_ROUNDINGS = 16


@record
class Task:
    """Rows of checked shapes, and the kind of model. The raw features are ``rows.x + origin``."""

    rows: Rows
    origin: AnyArray
    likelihood: Likelihood = static()
    fit_intercept: bool = static()
    firth: bool = static(False)
    # The machine epsilon of the dtype in which the caller gave the features.
    resolution: float = static(0.0)
    # Whether the penalties are meant for columns of unit standard deviation.
    standardises: bool = static(False)

    @property
    def num_features(self) -> int:
        return self.rows.x.shape[1]

    @property
    def may_lack_classes(self) -> bool:
        """Whether a valid task can have a class whose intercept has no finite estimate."""
        return self.fit_intercept and self.likelihood.coef_shape > (2,)


class _Posed(NamedTuple):
    """The standardised problem, and whether the task's values are valid."""

    problem: Problem
    coordinates: Coordinates
    class_weights: Array
    is_valid: Array


def _is_non_negative(values: Array) -> Array:
    return ((values >= 0) & (values < np.inf)).all()


def _pose(task: Task, l2: Array, l1: Array | None) -> _Posed:
    likelihood, dtype = task.likelihood, task.origin.dtype
    rows, is_bad = task.rows.cleaned_except_x(likelihood, dtype)
    loss = RowLoss(rows.y, rows.weight, likelihood)
    totals, total = stop_gradient((barrier(loss.class_weights()), rows.weight.sum()))
    has_classes = (totals > 0).sum() >= likelihood.fewest_classes(task.fit_intercept)
    is_valid = ~is_bad.any() & (total > 0) & has_classes & _is_non_negative(l2)

    # A column far smaller than its penalty is left small, since the scaled penalty would overflow.
    min_scale = xp.sqrt(l2 / total)
    if l1 is not None:
        is_valid = is_valid & _is_non_negative(l1)
        min_scale = xp.maximum(min_scale, xp.finfo(dtype).eps * l1 / total)
    design, centre, scale = standardise(
        rows.x,
        None if task.rows.weight is None else rows.weight,
        xp.where(is_valid, min_scale, 0),
        intercept=task.fit_intercept,
    )
    if likelihood.has_thresholds:
        design = WithShared(design, likelihood.num_shared)
    coordinates = Coordinates(
        xp.asarray(task.origin), centre, scale, likelihood, task.fit_intercept
    )
    lasso = None if l1 is None else coordinates.stack(l1 / scale)
    # Without the barrier XLA divides by the square of the scale, which may underflow.
    ridge = coordinates.stack(barrier(l2 / scale) / scale)
    offset = None if rows.offset is None else likelihood.lift(rows.offset.T)
    blur = stop_gradient(coordinates.blur(task.resolution))
    problem = Problem(design, loss, offset, ridge, lasso, blur=blur, resolution=task.resolution)
    if task.may_lack_classes:
        problem = _empty_classes.rule_out(problem, xp.where(is_valid, totals, 1))
    return _Posed(problem, coordinates, totals, is_valid)


def spreads(task: Task) -> Array:
    """Each column's weighted standard deviation, or 1 if it is constant."""
    dtype, weight = task.origin.dtype, task.rows.weight
    weight = None if weight is None else xp.asarray(weight, dtype)
    design, _, scale = standardise(task.rows.x, weight, xp.zeros((), dtype), intercept=True)
    share = xp.ones(design.shape[0], dtype) if weight is None else weight
    mean, square = _moments(design, share / xp.where(share.sum() > 0, share.sum(), 1))
    varies = square - mean**2 > _ROUNDINGS * xp.finfo(dtype).eps * square
    return xp.where(varies, scale * xp.sqrt(xp.where(varies, square - mean**2, 1)), 1)


@custom_jvp_except()
def _moments(design: Design, share: Array) -> tuple[Array, Array]:
    """Each feature's mean and mean square. Only their derivative needs a copy of the rows."""
    return design.rmatvec(share)[:-1], design.gram_diagonal(share)[:-1]


@_moments.defjvp
@control.default_promotion
def _moments_jvp(primals: tuple, tangents: tuple) -> tuple:
    return jax.jvp(lambda z, share: _moments.fun(z.for_autodiff(), share), primals, tangents)


def on_raw_columns(
    task: Task, l2: AnyArray, l1: AnyArray | None
) -> tuple[Task, Array, Array | None]:
    """A task that `standardises` as one that does not. Penalties have the features last."""
    spread = spreads(task)
    plain = dataclasses.replace(task, standardises=False)
    return plain, spread * l2 * spread, None if l1 is None else spread * l1


def fit_constants(task: Task) -> Fit:
    """The fit of the intercept or thresholds alone, beside any offset."""
    rows = dataclasses.replace(task.rows, x=xp.zeros((len(task.rows.y), 0), task.origin.dtype))
    alone = Task(rows, task.origin[:0], task.likelihood, fit_intercept=True)
    fit = solve_task if is_host() else estimate
    return fit(alone, np.zeros(()), None, None, None, np.array(_NULL_STEPS), "auto")


def penalty_scales(task: Task) -> tuple[Array, Array]:
    """The size of the loss's gradient, and its curvature, in each coefficient at the null model."""
    posed = _pose(task, xp.zeros((), task.origin.dtype), None)
    problem, coordinates, likelihood = posed.problem, posed.coordinates, task.likelihood
    params, scores = _null_model(posed)
    if task.fit_intercept and (task.rows.offset is not None or likelihood.num_outcomes is None):
        # The best constants then have no closed form.
        model = fit_constants(task).model
        constants = likelihood.constants(model.intercept, model.thresholds)
        scores = problem.scores(coordinates.stack(xp.zeros_like(coordinates.scale), constants))
    gradient = coordinates.features(problem.gradient(params, scores))
    diagonal = problem.loss.hessian_diagonal(problem.loss.curvature(scores), problem.design)
    return xp.abs(gradient) * coordinates.scale, coordinates.features(
        diagonal
    ) * coordinates.scale**2


def solve_task(
    task: Task,
    l2: AnyArray,
    l1: AnyArray | None,
    init: Logistic | None,
    tol: AnyArray | None,
    max_steps: AnyArray,
    solver: str,
) -> Fit:
    dtype, x = task.origin.dtype, task.rows.x
    l2, l1 = xp.asarray(l2, dtype), None if l1 is None else xp.asarray(l1, dtype)
    if task.standardises:
        task, l2, l1 = on_raw_columns(task, l2, l1)
    posed = _pose(task, l2, l1)
    full = strategy.can_factor(posed.problem) if solver == "auto" else solver == "newton"
    # A user's function may close over a value that is being mapped, which a group cannot slice.
    if is_host() or task.firth or is_sparse(x) or not task.likelihood.is_built_in:
        found = _search(task, posed, init, tol, max_steps, full=full)
    else:
        # Each group poses its own problems, so `posed` is computed only for a derivative.
        cost = len(x) * (task.num_features + math.prod(task.likelihood.score_shape))
        search = in_groups(partial(_pose_and_search, full=full), cost)
        found = search(*stop_gradient((task, l2, l1, init, tol, max_steps)))

    coordinates, params, value = found.coordinates, found.params, found.value
    if not task.firth:
        params, value = implicit.differentiable(
            full, posed.problem, params, value, found.is_optimum
        )
    if found.restored is not None:
        params = xp.where((found.is_valid & found.is_empty)[:, None], found.restored, params)
    model = coordinates.to_model(params)
    rounding = coordinates.rounding(model, task.resolution)
    status = final_status(
        xp.where(found.is_valid, found.status, Status.INVALID_INPUT),
        lacks_class=task.fit_intercept & found.is_valid & found.is_empty.any(),
        has_outliers=found.is_hidden,
        rounding=rounding,
        falls_short=found.falls_short,
    )
    spoilt = xp.where(found.falls_short, coordinates.features(found.missed), rounding)
    moves = xp.where(status == Status.IMPRECISE, spoilt, coordinates.features(found.moves))
    poison = xp.where(found.is_valid, 0, np.nan).astype(dtype)
    return Fit(
        model=jax.tree.map(lambda leaf: leaf + poison, model),
        objective=value + poison,
        status=status,
        num_steps=found.num_steps,
        separating_features=separating(moves) & ~found.is_hidden,
        empty_classes=found.is_empty,
        l2=xp.broadcast_to(l2, task.num_features),
        l1=None if l1 is None else xp.broadcast_to(l1, task.num_features),
        fit_intercept=task.fit_intercept,
        firth=task.firth,
    )


class _Found(NamedTuple):
    """Where the solver stopped, and the diagnoses that need the rows.

    Attributes:
        restored: The parameters with finite intercepts for empty classes, if there can be any.
        moves: How far each parameter moves the scores along a separating direction.
        missed: Likewise along a direction that the solver could not resolve.
    """

    coordinates: Coordinates
    params: Array
    restored: Array | None
    value: Array
    status: Array
    num_steps: Array
    moves: Array
    missed: Array
    is_empty: Array
    is_valid: Array
    is_hidden: Array
    falls_short: Array
    is_optimum: Array


@partial(control.jit, static_argnames="full")
def _pose_and_search(task: Task, l2: Array, l1: Array | None, *options: Any, full: bool) -> _Found:
    return _search(task, _pose(task, l2, l1), *options, full=full)


def _search(
    task: Task,
    posed: _Posed,
    init: Logistic | None,
    tol: AnyArray | None,
    max_steps: AnyArray,
    *,
    full: bool,
) -> _Found:
    dtype, (problem, coordinates, totals, is_valid) = task.origin.dtype, posed
    for leaf in jax.tree.leaves(init):
        is_valid = is_valid & xp.isfinite(leaf).all()

    fixed, is_empty = stop_gradient(problem), is_valid & (totals == 0)
    null, null_scores = _null_model(_Posed(fixed, coordinates, totals, is_valid))
    start = None if init is None else coordinates.to_params(stop_gradient(init))
    if start is not None:
        if task.may_lack_classes:
            start = _empty_classes.without(fixed, start, is_empty)
        start = fixed.project(start)
    given_tol = None if tol is None else stop_gradient(xp.asarray(tol, dtype))
    tol = strategy.default_tol(fixed) if given_tol is None else given_tol
    max_steps = xp.where(is_valid, max_steps, 0)
    # Firth's objective can have a poor local optimum, so start from a lightly ridged fit.
    first = fixed.lightly_penalised() if task.firth else fixed
    solution = strategy.solve(
        first, null, null_scores, start, full=full, tol=tol, max_steps=max_steps
    )
    diagonal, row_gradient = solution.preconditioner.diagonal, fixed.loss.gradient
    if task.firth:
        solution = _firth.solve(problem, solution.params, given_tol, max_steps, full=full)
        row_gradient = partial(_firth.row_gradient, fixed)

    is_valid = is_valid & (solution.status != Status.INVALID_INPUT)
    is_converged = is_valid & (solution.status == Status.CONVERGED)
    has_stopped = is_converged | (solution.status == Status.STALLED)
    has_stopped = has_stopped | (
        (solution.status == Status.MAX_STEPS) & (max_steps >= _AMPLE_STEPS)
    )
    missed, falls_short = collinearity.missed_direction(
        fixed, stop_gradient(solution), tol, has_stopped, row_gradient
    )
    is_hidden, is_coded = outliers.are_hiding_rows(fixed, diagonal, separating(missed))
    falls_short = falls_short | is_coded
    # One huge entry can take so many steps to satisfy that it looks like separation.
    is_swamped = outliers.num_dominated(fixed, diagonal) > 0
    is_hidden = is_hidden | (is_swamped & (solution.status == Status.SEPARATED))
    restored = None
    if task.may_lack_classes:
        restored = _empty_classes.restored(fixed, solution.params, is_empty, task.rows.offset)
    # A column is named for how far it moves the scores, whatever its units.
    weights = xp.broadcast_to(fixed.loss.weight, fixed.loss.score_shape)
    moves = control.cond(
        control.anywhere(solution.status == Status.SEPARATED),
        lambda: solution.escape * xp.sqrt(fixed.design.gram_diagonal(weights)),
        lambda: solution.escape,
    )
    return _Found(
        coordinates=coordinates,
        params=solution.params,
        restored=restored,
        value=solution.value,
        status=solution.status,
        num_steps=solution.num_steps,
        moves=moves,
        missed=missed,
        is_empty=totals == 0,
        is_valid=is_valid,
        is_hidden=is_hidden,
        falls_short=falls_short,
        is_optimum=is_converged & ~is_hidden & ~falls_short,
    )


estimate = control.jit(devices.reduces_rows(solve_task), static_argnames="solver")


def _null_model(posed: _Posed) -> tuple[Array, Array]:
    """Parameters that predict the classes' frequencies, and their scores."""
    problem, coordinates, totals, is_valid = posed
    loss, zeros = problem.loss, xp.zeros_like(problem.l2)
    offset = xp.zeros(loss.score_shape, zeros.dtype) if problem.offset is None else problem.offset
    if not coordinates.fit_intercept:
        return zeros, offset
    mean_offset = (xp.where(offset > -np.inf, offset, 0) * loss.weight).sum(-1) / loss.weight.sum()
    constants = loss.likelihood.null_scores(totals) - mean_offset
    if loss.likelihood.ignores_shift:
        constants = _empty_classes.centred(constants, totals == 0)
    constants = xp.where(is_valid, constants, 0)
    params = coordinates.stack(xp.zeros_like(coordinates.scale), constants)
    return params, offset + constants[..., None]
