"""`fit_batches`: its arguments, its starting point and its result."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jlogit import likelihoods, links
from jlogit._core import checks
from jlogit._core.arrays import ArrayLike
from jlogit._core.status import ConvergenceWarning, Status
from jlogit.regression._batches.passes import Passes
from jlogit.regression._batches.source import Source
from jlogit.regression._fit import too_few_classes
from jlogit.regression._model import Logistic, check_model_values, checked_start
from jlogit.regression._result import _MAX_ROUNDING as MAX_ROUNDING
from jlogit.regression._result import Fit, advice

_MAX_HESSIAN_PARAMS = 2048
# SciPy's L-BFGS-B keeps up to 50 numbers for each, in an array with 32-bit indices.
_MAX_PARAMS = 40_000_000
_MAX_STEPS = 500
_TOL = 1e-4


def fit_batches(
    batches: Iterable[tuple] | Callable[[], Iterable[tuple]],
    *,
    num_classes: int | None = None,
    l2: ArrayLike = 0.0,
    l1: ArrayLike | None = None,
    link: links.Link = links.logit,
    fit_intercept: bool = True,
    init: Logistic | None = None,
    tol: float | None = _TOL,
    max_steps: int | None = _MAX_STEPS,
) -> Fit:
    """The optimum of `fit`, for data that is read in batches and never held at once.

    Up to 2,048 parameters it takes Newton steps, about ten passes in all. Wider problems take
    L-BFGS steps, a pass each, and need a penalty on every feature. It runs on the host in float64,
    and cannot be traced.

    Args:
        batches: Something that can be iterated many times, or a function that returns a new
            iterator. It gives the same rows on each pass, in any order, as tuples
            ``(x, y[, sample_weight[, offset]])``. `x` is dense or sparse, and may be one
            memory-mapped array of any size.
        tol: Stop when what is left to gain is below this many nats, per unit of mean weight.

    The other arguments are those of `fit`.

    Examples:
        >>> batches = [([[0], [0], [0], [0]], [1, 0, 0, 0]), ([[1], [1], [1], [1]], [1, 1, 1, 0])]
        >>> round(float(fit_batches(batches).model.coef[0]), 4)
        2.1972
    """
    # SciPy's optimisers are slow to import.
    from jlogit.regression._batches import minimise, outliers

    likelihood, fit_intercept = likelihoods.resolve(None, link, num_classes), bool(fit_intercept)
    num_classes = likelihood.num_classes
    tolerance, limit = checks.stopping(tol, max_steps, _MAX_STEPS)
    source = Source(batches, likelihood)
    num_features, shape = (
        source.num_features,
        (num_classes or 1, source.num_features + fit_intercept),
    )
    _check_size(math.prod(shape))
    ridge = _per_param("l2", l2, source, shape)
    lasso = _per_param("l1", 0 if l1 is None else l1, source, shape)
    full = ridge.size <= _MAX_HESSIAN_PARAMS
    if not full and not (ridge + lasso)[:, :num_features].all():
        raise ValueError(
            f"{ridge.size:,} parameters are too many for a Hessian, past the limit of "
            f"{_MAX_HESSIAN_PARAMS:,}; give every feature a positive l2 or l1."
        )
    survey = source.survey(fit_intercept)
    passes, classes = Passes(source, survey, num_classes, link, fit_intercept), survey.classes
    if fit_intercept and np.count_nonzero(classes) < 2:
        raise ValueError(too_few_classes(likelihood, np.flatnonzero(classes), True))

    nats = float(_TOL if tolerance is None else tolerance) * survey.mean_weight
    objective = minimise.Objective(passes, ridge, lasso, nats)
    null, still = _null(passes, ridge.shape), np.zeros(ridge.shape)
    start = at_null = null, passes.evaluate(null, still, full=full)
    if init is not None:
        params = _to_params(init, passes)
        warm = params, passes.evaluate(params, still, full=full)
        start = warm if objective.prefers(warm, at_null) else start
    end = (minimise.newton if full else minimise.quasi_newton)(objective, *start, int(limit))

    params = end.params
    if num_classes is not None:
        params = params - np.where(lasso == 0, params.mean(0), 0)
    model = _to_model(params, passes)
    rounding = np.finfo(source.dtype).eps * np.abs(params[:, :num_features]) @ np.abs(survey.origin)
    status = end.status
    if fit_intercept and not classes.all():
        status = Status.EMPTY_CLASS
    elif outliers.hide_rows(objective, end):
        status = Status.OUTLIERS
    elif status == Status.CONVERGED and rounding.max() > MAX_ROUNDING:
        status = Status.IMPRECISE
    # A column is named for how far it moves the scores, whatever its units.
    escape = still if end.escape is None else np.abs(end.escape) / objective.scale(at_null[1])
    escape = escape.max(0)[:num_features]
    result = Fit(
        model,
        jnp.asarray(end.value, source.dtype),
        jnp.int32(status),
        jnp.int32(end.num_steps),
        jnp.asarray(escape > 1e-2 * escape.max(initial=0)),
        jnp.asarray(classes == 0),
        jnp.asarray(ridge[0, :num_features], source.dtype),
        None if l1 is None else jnp.asarray(lasso[0, :num_features], source.dtype),
        passes.fit_intercept,
        firth=False,
    )
    if status != Status.CONVERGED:
        warnings.warn(advice(result), ConvergenceWarning, stacklevel=2)
    return result


def _check_size(size: int) -> None:
    if size == 0:
        raise ValueError("x has no features and there is no intercept, so there is nothing to fit.")
    if size > _MAX_PARAMS:
        raise ValueError(
            f"{size:,} parameters are past the limit of {_MAX_PARAMS:,}; hash the features into "
            "fewer, or stream the batches to online.adf with a diagonal prior."
        )


def _per_param(name: str, penalty: Any, source: Source, shape: tuple[int, int]) -> np.ndarray:
    penalty = checks.per_feature(name, penalty, source.num_features)
    checks.non_negative(name, penalty, source.dtype)
    values = np.zeros(shape)
    values[:, : source.num_features] = penalty
    return values


def _null(passes: Passes, shape: tuple[int, ...]) -> np.ndarray:
    """Parameters that predict the classes' frequencies."""
    classes = passes.survey.classes
    params, shares = np.zeros(shape), (classes / classes.sum()).clip(1e-12, 1 - 1e-6)
    if passes.fit_intercept:
        params[:, -1] = (
            np.log(shares) if passes.num_classes else passes.link(jnp.asarray(shares[1]))
        )
        params[:, -1] -= passes.survey.mean_offset
    return params


def _to_params(model: Logistic, passes: Passes) -> np.ndarray:
    origin = passes.survey.origin
    model = checked_start("init", model, len(origin), passes.source.likelihood)
    check_model_values("init", model, passes.source.dtype)
    coef = np.atleast_2d(np.asarray(model.coef, float).T)
    intercept = np.asarray(model.intercept, float) + coef @ origin
    return np.column_stack([coef, intercept]) if passes.fit_intercept else coef


def _to_model(params: np.ndarray, passes: Passes) -> Logistic:
    origin, dtype = passes.survey.origin, passes.source.dtype
    # The intercept makes up for the rounding of the coefficients.
    coef = params[:, : len(origin)].astype(dtype)
    intercept = (params[:, -1] - coef @ origin) * passes.fit_intercept
    if passes.num_classes is None:
        coef, intercept = coef[0], intercept[0]
    else:
        intercept -= intercept.mean()
    return Logistic(
        jnp.asarray(coef.T),
        jnp.asarray(intercept, dtype),
        link=passes.link,
        num_classes=passes.num_classes,
    )
