"""Scores, probabilities and likelihoods of a given model.

`x` is sparse or has shape ``(..., features)``, so it may be one row. A row with a NaN or an
infinite entry raises `ValueError`; under a trace its result is NaN, or -1 from `predict`.
`backend` is as in `fit`. Float64 host rows and models are evaluated in float64 on either back end.
Compiled float32 products follow `jax.default_matmul_precision` if it is set, and are otherwise in
full precision.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jlogit import _data
from jlogit._core import buckets, checks, devices, dispatch
from jlogit._core.arrays import (
    FULL,
    AnyArray,
    ArrayLike,
    chosen_precision,
    describe_first,
    float_dtype,
    is_traced,
    weighted,
)
from jlogit._core.backend import xp
from jlogit._data import Rows, frames
from jlogit._matrix import MatrixLike, is_sparse, placed, placed_times, to_scipy
from jlogit.likelihoods import Likelihood
from jlogit.regression._model import Logistic, check_thresholds, checked_model, refuse_rounding

# NumPy's seconds for an entry of x and for a score, times ten: a prediction compiles in a tenth
# of the time that a fit does.
_PER_ENTRY, _PER_SCORE = 2e-8, 4e-7


def scores(
    model: Logistic, x: MatrixLike, *, offset: ArrayLike | None = None, backend: str = "auto"
) -> Float[Array, "*rows_classes"]:
    """``x @ coef + intercept + offset``: shape ``(rows,)``, or ``(rows, classes)`` for softmax."""
    return _call(_scores, model, x, offset, backend)


def predict_log_proba(
    model: Logistic, x: MatrixLike, *, offset: ArrayLike | None = None, backend: str = "auto"
) -> Float[Array, "*rows_classes"]:
    """The logarithm of `predict_proba`, accurate where that would round to 0 or 1."""
    return _call(_log_proba, model, x, offset, backend)


def predict_proba(
    model: Logistic, x: MatrixLike, *, offset: ArrayLike | None = None, backend: str = "auto"
) -> Float[Array, "*rows_classes"]:
    """The positive class's probability, ``(rows,)``, or every class's, ``(rows, classes)``.

    Examples:
        >>> model = Logistic(np.array([1.0, -1.0]), np.array(0.0))
        >>> predict_proba(model, [[2.0, 2.0]]).tolist()
        [0.5]
    """
    return _call(_proba, model, x, offset, backend)


def predict(
    model: Logistic, x: MatrixLike, *, offset: ArrayLike | None = None, backend: str = "auto"
) -> Int[Array, " *rows"]:
    """The most probable class as an integer: 0 or 1 for a binary model. A tie goes to the lower."""
    return _call(_most_probable, model, x, offset, backend)


def log_likelihood(
    model: Logistic,
    x: MatrixLike,
    y: ArrayLike,
    *,
    offset: ArrayLike | None = None,
    backend: str = "auto",
) -> Float[Array, " *rows"]:
    """``log P(y | x)`` for each row, in nats."""
    return _call(_log_likelihood, model, x, offset, backend, y=y)


def objective(
    model: Logistic,
    x: MatrixLike,
    y: ArrayLike,
    *,
    l2: ArrayLike = 0.0,
    l1: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    backend: str = "auto",
) -> Float[Array, ""]:
    """What `fit` minimises, for use with any optimiser.

    ``sum(sample_weight * -log_likelihood) + l2/2 * sum(coef**2) + l1 * sum(abs(coef))``
    """
    return _call(_objective, model, x, offset, backend, y=y, weight=sample_weight, l2=l2, l1=l1)


class _Penalty(NamedTuple):
    l2: AnyArray | None = None
    l1: AnyArray | None = None


class _Scores(NamedTuple):
    """The rows' own scores, and the constants that hold any which they share."""

    likelihood: Likelihood
    linear: Array
    constants: Array

    def each(self, function: Callable[..., Array], *per_row: Array) -> Array:
        """``function(scores, *per_row)``, where the scores are as the likelihood takes them."""

        def apply(linear: Array, *per_row: Array) -> Array:
            return function(self.likelihood.scores(linear, self.constants), *per_row)

        return self.likelihood.rowwise(apply, self.linear.ndim)(self.linear, *per_row)


# What a call makes of the scores.
_Head = Callable[[Logistic, _Scores, Rows, _Penalty], Array]


def _scores(model: Logistic, scores: _Scores, *_: Any) -> Array:
    return scores.linear


def _log_proba(model: Logistic, scores: _Scores, *_: Any) -> Array:
    likelihood = model.likelihood
    likelihood.need_outcomes("predict_proba or predict_log_proba")
    return scores.each(lambda s: likelihood.reported(likelihood.log_probs(s)))


def _proba(model: Logistic, scores: _Scores, *_: Any) -> Array:
    return xp.exp(_log_proba(model, scores))


def _most_probable(model: Logistic, scores: _Scores, *_: Any) -> Array:
    likelihood = model.likelihood
    likelihood.need_outcomes("predict")

    def best(scores: Array) -> Array:
        is_nan = xp.isnan(likelihood.log_probs(scores) if likelihood.has_thresholds else scores)
        if likelihood.score_shape:
            is_nan = is_nan.any(0) | (likelihood.ignores_shift & (scores == -xp.inf).all(0))
        return xp.where(is_nan, -1, likelihood.most_probable(scores).astype(xp.int32))

    return scores.each(best)


def _log_likelihood(model: Logistic, scores: _Scores, rows: Rows, _: Any) -> Array:
    y = model.likelihood.encode(rows.y, scores.linear.dtype)
    return scores.each(model.likelihood.log_prob, y)


def _objective(model: Logistic, scores: _Scores, rows: Rows, penalty: _Penalty) -> Array:
    likelihood, dtype = model.likelihood, scores.linear.dtype

    def checked(values: AnyArray) -> Array:
        array = xp.asarray(values, dtype)
        return xp.where((array >= 0) & (array < xp.inf), array, xp.nan)

    def weighted_log_prob(scores: Array, y: Array, weight: Array) -> Array:
        # Masking only the losses of padding would leave their derivatives NaN.
        y = xp.where((weight != 0) | likelihood.is_label(y), y, 0)
        scores = xp.where((weight != 0) | xp.isfinite(scores), scores, 0)
        return weighted(weight, likelihood.log_prob(scores, y))

    y = likelihood.encode(rows.y, dtype, rows.weight)
    if rows.weight is None:
        total = -scores.each(likelihood.log_prob, y).sum()
    else:
        total = -scores.each(weighted_log_prob, y, checked(rows.weight)).sum()
    coef = model.coef.T
    if penalty.l2 is not None:
        total = total + 0.5 * xp.sum(checked(penalty.l2) * coef**2)
    if penalty.l1 is not None:
        # The sign makes zero a stationary point of the penalty; JAX's abs has slope 1 there.
        total = total + xp.sum(checked(penalty.l1) * xp.sign(coef) * coef)
    return total


def _call(
    head: _Head,
    model: Logistic,
    x: MatrixLike,
    offset: ArrayLike | None,
    backend: str,
    *,
    y: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    l2: ArrayLike | None = None,
    l1: ArrayLike | None = None,
) -> Array:
    frames.agreed(getattr(model, "feature_names", None), x, "the model")
    x = _data.matrix(x, weight, any_rank=True, converts=False)
    model = checked_model("model", model, x.shape[-1])
    has_labels = head in (_log_likelihood, _objective)
    rows = _data.read(
        model.likelihood, x, y, weight, offset, any_rank=True, has_labels=has_labels, converts=False
    )
    penalty = _Penalty(
        None if l2 is None else checks.per_feature("l2", l2, x.shape[-1]),
        None if l1 is None else checks.per_feature("l1", l1, x.shape[-1]),
    )
    dtype, count, likelihood = float_dtype(x, model.coef), math.prod(x.shape[:-1]), model.likelihood
    per_row = _PER_ENTRY * x.shape[-1] * (1 + math.prod(likelihood.coef_shape) / 16)
    per_row += _PER_SCORE * math.prod(likelihood.score_shape)
    # SciPy multiplies a sparse matrix sooner than it could be converted.
    seconds = 0 if is_sparse(x) else count * per_row
    if dispatch.stays_on_host(
        backend, x, (model, rows, penalty), seconds=seconds, is_built_in=likelihood.is_built_in
    ):
        host = dataclasses.replace(rows, x=to_scipy(x)) if is_sparse(x) else rows
        origin = np.zeros(x.shape[-1])
        result, is_bad = dispatch.in_numpy(partial(_evaluate, head), model, host, origin, penalty)
        result = dispatch.to_jax(result, dtype)
    else:
        result, is_bad = _compiled(head, model, rows, penalty, dtype)
    if not is_traced(result, model, rows, penalty) and is_bad:
        # Here an offset may be infinite.
        dataclasses.replace(rows, offset=None).raise_cause(model.likelihood, dtype)
        checks.non_negative("l2", penalty.l2, dtype)
        checks.non_negative("l1", penalty.l1, dtype)
        checks.finite("model.coef", model.coef, dtype)
        checks.finite("model.thresholds", model.thresholds, dtype)
        check_thresholds("model", model)
        for name, values in (("model.intercept", model.intercept), ("offset", rows.offset)):
            if values is not None and (is_nan := np.isnan(np.asarray(values))).any():
                raise ValueError(f"{describe_first(name, values, is_nan)}.")
        raise ValueError(
            f"a score is undefined: x @ coef overflows {dtype}, or infinite offsets cancel or "
            "rule out every class."
        )
    return result


def _compiled(
    head: _Head, model: Logistic, rows: Rows, penalty: _Penalty, dtype: np.dtype
) -> tuple[Array, Array]:
    """`_evaluate` in JAX, on padded rows and in float64 where the arguments are concrete."""
    is_eager, shape = not is_traced(model, rows, penalty), rows.x.shape[:-1]
    is_wide = dtype != np.float64 and dispatch.exceeds_float32(rows.x, model)
    is_wide = is_wide and is_eager and dispatch.is_eager()
    if model.needs_float64 and dtype != np.float64 and not is_wide:
        refuse_rounding("the model")
    count, size, x = math.prod(shape), None, rows.x
    if is_eager and count > 1 and buckets.may_pad(rows):
        size = buckets.bucket(count, 32 if is_sparse(x) else max(x.shape[-1], 1))
        flat = rows.per_row(lambda v: _flat(v, shape)) if len(shape) > 1 else rows
        padded = flat.padded(size)
        rows = dataclasses.replace(padded, weight=padded.weight if head is _objective else None)
    with dispatch.float64_scope(is_wide):
        wide = np.dtype(np.float64) if is_wide else dtype
        x, origin = placed(rows.x, wide, centre=True, weight=rows.weight, rows=size)
        placed_rows = dataclasses.replace(rows, x=x)
        real = None if size is None else np.int32(count)
        result, is_bad = _evaluate(head, model, placed_rows, origin, penalty, dtype, real)
    if size is not None and head is not _objective:
        result = buckets.trimmed(result, count, shape=shape)
    return result, is_bad


def _flat(values: Any, shape: tuple[int, ...]) -> Any:
    """`values` with its leading axes of rows merged into one."""
    values = np.asarray(values)
    return values.reshape(math.prod(shape), *values.shape[len(shape) :]) if values.ndim else values


def weighted_loss(model: Logistic, rows: Rows, origin: AnyArray) -> Array:
    """The unpenalised objective of tame rows whose raw features are ``rows.x + origin``."""
    return _apply(_objective, model, rows, origin, _Penalty(), FULL)


@partial(dispatch.either, static_argnames=["head", "dtype"])
@devices.maps_rows
def _evaluate(
    head: _Head,
    model: Logistic,
    rows: Rows,
    origin: Array,
    penalty: _Penalty,
    dtype: np.dtype | None = None,
    count: Any = None,
) -> tuple[Array, Array]:
    """The result in `dtype`, and whether it is bad in any of the first `count` rows."""
    precision = chosen_precision(origin.dtype)
    result = _apply(head, model, rows.with_tame_padding(), origin, penalty, precision)
    is_bad = result < 0 if head is _most_probable else xp.isnan(result)
    if count is not None and is_bad.ndim:
        is_bad = is_bad.T & (xp.arange(len(is_bad)) < count)
    is_rounded = dtype is not None and head is not _most_probable
    return result.astype(dtype) if is_rounded else result, is_bad.any()


def _apply(
    head: _Head, model: Logistic, rows: Rows, origin: Any, penalty: _Penalty, precision: str
) -> Array:
    model = jax.tree.map(lambda leaf: leaf.astype(origin.dtype), model)
    likelihood, thresholds = model.likelihood, model.thresholds
    if head is _scores and thresholds is not None:
        thresholds = xp.zeros_like(thresholds)
    constants = likelihood.constants(model.intercept, thresholds)
    linear = placed_times(rows.x, origin, model.coef, likelihood.lower(constants), precision)
    if rows.offset is not None:
        linear = linear + rows.offset.astype(origin.dtype)
    return head(model, _Scores(likelihood, linear, constants), rows, penalty)
