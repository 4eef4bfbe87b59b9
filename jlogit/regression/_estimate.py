"""The traced part of a fit: standardise, solve, and map the optimum back to raw columns."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jlogit import _labels
from jlogit._core import control, devices
from jlogit._core.arrays import AnyArray
from jlogit._core.control import replace_where
from jlogit._core.records import record, static
from jlogit._core.status import Status
from jlogit._matrix import Matrix, split_product, standardise
from jlogit._solvers import implicit, outliers, strategy
from jlogit._solvers.problem import Problem
from jlogit.links import Link
from jlogit.regression import _empty_classes, _firth
from jlogit.regression._losses import BinaryLoss, SoftmaxLoss
from jlogit.regression._model import Logistic, class_shape
from jlogit.regression._result import Fit

# The most that rounding the raw coefficients may shift the scores of a converged fit.
MAX_ROUNDING = 0.1

_Loss = BinaryLoss | SoftmaxLoss


@record
class Task:
    """Data of checked shapes, and the kind of model. The raw rows are ``x + origin``."""

    x: Matrix
    origin: AnyArray
    y: AnyArray
    weight: AnyArray | None
    offset: AnyArray | None
    num_classes: int | None = static()
    link: Link = static()
    fit_intercept: bool = static()
    firth: bool = static()


@record
class Coordinates:
    """The map between a model and the solver's parameters, whose last column is the intercept."""

    origin: Array
    centre: Array
    scale: Array
    num_classes: int | None = static()
    link: Link = static()
    fit_intercept: bool = static()

    def to_model(self, params: Array) -> Logistic:
        coef = (params[..., : len(self.scale)] / self.scale).T
        intercept = jnp.zeros(params.shape[:-1], params.dtype)
        if self.fit_intercept:
            leading, rest = self._score_at_centre(coef)
            intercept = (params[..., -1] - rest) - leading
            if self.num_classes is not None:
                # Under L1 the coefficients need not sum to zero, and nor would this.
                intercept -= intercept.mean()
        return Logistic(coef, intercept, link=self.link, num_classes=self.num_classes)

    def to_params(self, model: Logistic) -> Array:
        coef = model.coef.astype(self.scale.dtype)
        leading, rest = self._score_at_centre(coef)
        return self.stack(coef.T * self.scale, (model.intercept + leading) + rest)

    def stack(self, per_feature: Array, intercept: Array | float = 0.0) -> Array:
        """Values for the features and for the intercept, in the shape of the parameters."""
        classes = class_shape(self.num_classes)
        values = jnp.broadcast_to(per_feature, (*classes, len(self.scale)))
        if not self.fit_intercept:
            return values
        last = jnp.broadcast_to(jnp.asarray(intercept, values.dtype), classes)
        return jnp.concatenate([values, last[..., None]], -1)

    def rounding(self, model: Logistic) -> Array:
        """How far rounding `model`'s entries can shift a typical row's score."""
        distance = jnp.abs(self.origin + self.centre)
        return jnp.finfo(distance.dtype).eps * (jnp.abs(model.coef.T) * distance).sum(-1).max()

    def _score_at_centre(self, coef: Array) -> tuple[Array, Array]:
        return split_product(
            jnp.concatenate([self.origin, self.centre]), jnp.concatenate([coef] * 2)
        )


def _is_non_negative(values: Array) -> Array:
    return ((values >= 0) & (values < jnp.inf)).all()


def _loss(task: Task) -> tuple[_Loss, Array]:
    """The task's loss, and whether its labels and weights are valid."""
    dtype = task.origin.dtype
    weight = (
        jnp.ones(task.y.shape, dtype) if task.weight is None else jnp.asarray(task.weight, dtype)
    )
    if task.num_classes is None:
        y = _labels.proportions(task.y, dtype, task.weight)
        loss = BinaryLoss(y, weight, task.link)
    else:
        y = _labels.class_indices(task.y, task.num_classes)
        loss = SoftmaxLoss(y, weight, task.num_classes)
    return loss, _is_non_negative(jnp.where(y >= 0, weight, -1))


def _pose(task: Task, l2: Array, l1: Array | None) -> tuple[Problem, _Loss, Coordinates, Array]:
    """The standardised problem, its loss, its coordinates, and whether its values are valid."""
    dtype = task.origin.dtype
    loss, is_valid = _loss(task)
    totals = lax.stop_gradient(loss.class_weights())
    # One class would send an intercept to infinity. Without one, as for the differences within
    # matched pairs, the estimate may be finite.
    is_valid &= ((totals > 0).sum() > int(task.fit_intercept)) & _is_non_negative(l2)
    if l1 is not None:
        is_valid &= _is_non_negative(l1)
    offset = task.offset
    if offset is not None:
        shape = (task.x.shape[0], *class_shape(task.num_classes))
        offset = jnp.broadcast_to(jnp.asarray(offset, dtype), shape).T
        is_valid &= jnp.isfinite(offset).all()

    # A column far smaller than its penalty is left small, since the scaled penalty would overflow.
    min_scale = jnp.sqrt(l2 / totals.sum())
    if l1 is not None:
        min_scale = jnp.maximum(min_scale, jnp.finfo(dtype).eps * l1 / totals.sum())
    design, centre, scale = standardise(
        task.x,
        None if task.weight is None else loss.weight,
        jnp.where(is_valid, min_scale, 0),
        intercept=task.fit_intercept,
    )
    coordinates = Coordinates(
        jnp.asarray(task.origin), centre, scale, task.num_classes, task.link, task.fit_intercept
    )
    lasso = None if l1 is None else coordinates.stack(l1 / scale)
    # Without the barrier XLA divides by the square of the scale, which may underflow.
    ridge = coordinates.stack(lax.optimization_barrier(l2 / scale) / scale)
    problem = Problem(design, loss, offset, ridge, lasso)
    if _may_lack_classes(task):
        problem = _empty_classes.rule_out(problem, jnp.where(is_valid, totals, 1))
    return problem, loss, coordinates, is_valid


def _may_lack_classes(task: Task) -> bool:
    """Whether a valid task can have a class whose intercept has no finite estimate."""
    return task.fit_intercept and (task.num_classes or 2) > 2


def penalty_scales(task: Task) -> tuple[Array, Array]:
    """The size of the loss's slope, and its curvature, in each coefficient at the null model."""
    problem, loss, coordinates, is_valid = _pose(task, jnp.zeros((), task.origin.dtype), None)
    params, scores = _null_model(problem, loss, coordinates, is_valid)
    if task.fit_intercept and task.offset is not None:
        # With offsets the best intercept has no closed form.
        alone = dataclasses.replace(task, x=jnp.zeros((len(task.y), 0)), origin=task.origin[:0])
        shift = estimate(
            alone, np.zeros(()), None, None, None, np.array(100), "auto"
        ).model.intercept
        scores += (shift - params[..., -1])[..., None]
    slopes = problem.gradient(params, scores)[..., : task.x.shape[1]]
    curvatures = loss.hessian_diagonal(loss.curvature(scores), problem.design)[
        ..., : task.x.shape[1]
    ]
    return jnp.abs(slopes) * coordinates.scale, curvatures * coordinates.scale**2


@partial(control.jit, static_argnames="solver")
@devices.reduces_rows
def estimate(
    task: Task,
    l2: AnyArray,
    l1: AnyArray | None,
    init: Logistic | None,
    tol: AnyArray | None,
    max_steps: AnyArray,
    solver: str,
) -> Fit:
    dtype, num_features = task.origin.dtype, task.x.shape[1]
    l2, l1 = jnp.asarray(l2, dtype), None if l1 is None else jnp.asarray(l1, dtype)
    problem, loss, coordinates, is_valid = _pose(task, l2, l1)
    totals = lax.stop_gradient(loss.class_weights())
    if init is not None:
        is_valid &= jnp.isfinite(init.coef).all() & jnp.isfinite(init.intercept).all()
    full = strategy.can_factor(problem) if solver == "auto" else solver == "newton"

    fixed = lax.stop_gradient(problem)
    null, null_scores = _null_model(fixed, lax.stop_gradient(loss), coordinates, is_valid)
    is_empty = is_valid & (totals == 0)
    start = None if init is None else coordinates.to_params(lax.stop_gradient(init))
    if start is not None:
        if _may_lack_classes(task):
            start = _empty_classes.without(fixed, start, is_empty)
        start = fixed.project(start)
    tol = None if tol is None else lax.stop_gradient(jnp.asarray(tol, dtype))
    max_steps = jnp.where(is_valid, max_steps, 0)
    if task.firth:
        # Firth's objective can have a poor local optimum, so start from a lightly ridged fit.
        fixed = dataclasses.replace(fixed, l2=fixed.l2 + 0.1 * fixed.loss.weight.mean())
    solution = strategy.solve(
        fixed, null, null_scores, start, full=full, tol=tol, max_steps=max_steps
    )
    is_hidden = outliers.hide_rows(fixed, solution.diagonal)
    if task.firth:
        solution = _firth.solve(problem, task.link, solution.params, tol, max_steps)

    is_valid &= solution.status != Status.INVALID_INPUT
    is_optimum = is_valid & ~is_hidden & (solution.status == Status.CONVERGED)
    params, value = solution.params, solution.value
    if not task.firth:
        params, value = implicit.differentiable(full, problem, params, value, is_optimum)
    if _may_lack_classes(task):
        params = _empty_classes.restored(fixed, params, is_empty, task.offset)
    model = coordinates.to_model(params)
    # A column is named for how far it moves the scores, whatever its units.
    escape = jnp.abs(jnp.atleast_2d(solution.escape)).max(0)
    escape = replace_where(
        solution.status == Status.SEPARATED,
        lambda: escape * jnp.sqrt(fixed.design.gram_diagonal(fixed.loss.weight)),
        escape,
    )[:num_features]
    is_unfinished = (solution.status == Status.MAX_STEPS) | (solution.status == Status.STALLED)
    status = jnp.select(
        [
            ~is_valid,
            task.fit_intercept & is_empty.any() & ~is_unfinished,
            is_hidden,
            is_optimum & (coordinates.rounding(model) > MAX_ROUNDING),
        ],
        [Status.INVALID_INPUT, Status.EMPTY_CLASS, Status.OUTLIERS, Status.IMPRECISE],
        solution.status,
    )
    poison = jnp.where(is_valid, 0, jnp.nan).astype(dtype)
    return Fit(
        jax.tree.map(lambda leaf: leaf + poison, model),
        value + poison,
        status.astype(jnp.int32),
        solution.num_steps,
        (escape > 1e-2 * escape.max(initial=0)) & ~is_hidden,
        totals == 0,
        jnp.broadcast_to(l2, num_features),
        None if l1 is None else jnp.broadcast_to(l1, num_features),
        task.fit_intercept,
        task.firth,
    )


def _null_model(
    problem: Problem, loss: _Loss, coordinates: Coordinates, is_valid: Array
) -> tuple[Array, Array]:
    """Parameters that predict the classes' frequencies, and their scores."""
    shape = (*problem.l2.shape[:-1], problem.design.shape[0])
    offset = jnp.zeros(shape, problem.l2.dtype) if problem.offset is None else problem.offset
    zeros = jnp.zeros_like(problem.l2)
    if not coordinates.fit_intercept:
        return zeros, offset
    mean_offset = jnp.where(offset > -jnp.inf, offset, 0)
    mean_offset = (mean_offset * jnp.broadcast_to(loss.weight, shape)).sum(-1) / loss.weight.sum()
    intercept = loss.null_intercept() - mean_offset
    if coordinates.num_classes is not None:
        intercept = _empty_classes.centred(intercept, loss.class_weights() == 0)
    intercept = jnp.where(is_valid, intercept, 0)
    return zeros.at[..., -1].set(intercept), offset + intercept[..., None]
