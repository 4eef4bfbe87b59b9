"""`fit_batches`: its arguments, its starting point and its result."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jlogit import likelihoods, links
from jlogit._core import checks, status
from jlogit._core.arrays import ArrayLike
from jlogit._core.backend import on_host
from jlogit._data import frames
from jlogit.likelihoods import Likelihood
from jlogit.regression._batches import minimise, outliers
from jlogit.regression._batches.passes import Passes, Sums
from jlogit.regression._batches.source import Source
from jlogit.regression._coordinates import Coordinates
from jlogit.regression._fit import MAX_STEPS, too_few_classes
from jlogit.regression._model import Logistic, check_model_values, checked_start
from jlogit.regression._result import Fit, advice, final_status, separating

_MAX_HESSIAN_PARAMS = 2048
# A model stays in float64 if rounding could move a typical score by more than about this.
_MOST_SHIFT = 4e-4
_TOL = 1e-4
# A class without rows starts with this share of the probability.
_LEAST_SHARE = 1e-12


def fit_batches(
    batches: Iterable[tuple] | Callable[[], Iterable[tuple]],
    *,
    likelihood: Likelihood | None = None,
    num_classes: int | None = None,
    l2: ArrayLike = 0.0,
    l1: ArrayLike | None = None,
    link: links.Link = links.logit,
    fit_intercept: bool = True,
    init: Logistic | None = None,
    tol: float | None = _TOL,
    max_steps: int | None = MAX_STEPS,
) -> Fit:
    """The optimum of `fit`, for data that is read in batches and never held at once.

    Up to 2,048 parameters it takes Newton steps, about ten passes in all. Wider problems take
    L-BFGS steps, a pass each, and need a penalty on every feature. It runs on the host in float64,
    and cannot be traced.

    Args:
        batches: Something that can be iterated many times, or a function that returns a new
            iterator. It gives the same rows on each pass, in any order, as tuples
            ``(x, y[, sample_weight[, offset]])``. `x` is dense or sparse, and may be one
            memory-mapped array of any size. Frames must have the same columns in the same order.
        tol: Stop when what is left to gain is below this many nats, per unit of mean weight.

    The other arguments are those of `fit`.

    Examples:
        >>> batches = [([[0], [0], [0], [0]], [1, 0, 0, 0]), ([[1], [1], [1], [1]], [1, 1, 1, 0])]
        >>> round(float(fit_batches(batches).model.coef[0]), 4)
        2.1972
    """
    likelihood = likelihoods.resolve(likelihood, link, num_classes)
    fit_intercept = bool(fit_intercept) or likelihood.has_thresholds
    tolerance, limit = checks.stopping(_TOL if tol is None else tol, max_steps, MAX_STEPS)
    source = Source(batches, likelihood, fit_intercept, frames.known_by(init))
    ridge, lasso = _penalty("l2", l2, source), _penalty("l1", 0 if l1 is None else l1, source)
    has_hessian = source.num_params <= _MAX_HESSIAN_PARAMS
    if not has_hessian and not (ridge + lasso).all():
        raise ValueError(
            f"{source.num_params:,} parameters are too many for a Hessian, past the limit of "
            f"{_MAX_HESSIAN_PARAMS:,}; give every feature a positive l2 or l1."
        )
    if init is not None:
        init = checked_start("init", init, source.num_features, likelihood)
        check_model_values("init", init, source.dtype)

    survey = source.survey()
    seen = np.flatnonzero(survey.class_weights)
    if len(seen) < likelihood.fewest_classes(fit_intercept):
        raise ValueError(too_few_classes(likelihood, seen, fit_intercept))
    origin: Any = survey.origin
    coordinates = Coordinates(origin, 0 * origin, 0 * origin + 1, likelihood, fit_intercept)
    passes = Passes(source, survey, coordinates, has_hessian)
    nats = np.asarray(tolerance).item() * survey.total_weight / survey.num_rows
    objective = minimise.Objective(passes, passes.stack(ridge), passes.stack(lasso), nats)

    start = null = passes.evaluate(_null_params(passes))
    if init is not None:
        warm = passes.evaluate(_to_params(init, passes))
        start = warm if objective.prefers(warm, null) else null
    end = (minimise.newton if has_hessian else minimise.quasi_newton)(objective, start, int(limit))
    result = frames.attached(_result(objective, null, end, has_l1=l1 is not None), source.names)
    if status.has_failed(result):
        status.warn(advice(result))
    return result


def _penalty(name: str, value: Any, source: Source) -> np.ndarray:
    value = checks.per_feature(name, value, source.num_features)
    checks.non_negative(name, value, source.dtype)
    return np.broadcast_to(np.asarray(value, float), source.num_features)


@on_host()
def _null_params(passes: Passes) -> np.ndarray:
    """Parameters that predict the classes' frequencies."""
    survey = passes.survey
    weights: Any = survey.class_weights.clip(_LEAST_SHARE * survey.total_weight)
    return passes.stack(0.0, passes.source.likelihood.null_scores(weights) - survey.mean_offset)


@on_host()
def _to_params(model: Logistic, passes: Passes) -> np.ndarray:
    return np.array(passes.coordinates.to_params(_cast(model, np.dtype(float))))


def _result(
    objective: minimise.Objective, null: Sums, end: minimise.Outcome, *, has_l1: bool
) -> Fit:
    passes, params = objective.passes, end.sums.params
    source, is_empty = passes.source, passes.survey.class_weights == 0
    has_outliers = outliers.are_hiding_rows(objective, end.sums)
    # A column is named for how far it moves the scores, whatever its units.
    moves = (0 if end.escape is None else end.escape) * np.sqrt(objective.diagonal(null))
    if source.likelihood.ignores_shift:
        params = params - np.where(objective.l1 == 0, params.mean(0), 0)
    terms = (np.abs(passes.features(params)) * passes.survey.sizes).sum(-1).max()
    is_rounded = np.finfo(source.dtype).eps * terms > _MOST_SHIFT and end.escape is None
    dtype = np.dtype(float) if source.is_float64 and is_rounded else source.dtype
    with on_host():
        # The coefficients are rounded first, so that the intercept makes up for it.
        rounded: Any = np.where(passes.stack(1.0), params.astype(dtype), params)
        model = passes.coordinates.to_model(rounded)
        found: Any = {
            "solved": np.int32(end.status),
            "lacks_class": source.fit_intercept & is_empty.any(),
            "has_outliers": np.bool_(has_outliers),
            "rounding": _cast(passes.coordinates, dtype).rounding(model),
        }
        fields: Any = {
            "model": _cast(model, source.dtype),
            "objective": _cast(objective.value(end.sums), source.dtype),
            "status": final_status(**found),
            "num_steps": np.int32(end.num_steps),
            "separating_features": separating(passes.features(moves)) & (not has_outliers),
            "empty_classes": is_empty,
            "l2": _cast(passes.features(objective.l2), source.dtype),
            "l1": _cast(passes.features(objective.l1), source.dtype) if has_l1 else None,
        }
    result = jax.device_put(Fit(**fields, fit_intercept=source.fit_intercept, firth=False))
    if dtype == source.dtype:
        return result
    model = dataclasses.replace(_cast(model, dtype), needs_float64=True)
    return dataclasses.replace(result, model=model)


def _cast(tree: Any, dtype: np.dtype) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf, dtype), tree)
