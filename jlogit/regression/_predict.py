"""Scores, probabilities and likelihoods of a given model.

`x` is sparse or has shape ``(..., features)``, so it may be one row. A row with a NaN or an
infinite entry raises `ValueError`; under a trace its result is NaN, or -1 from `predict`.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jlogit import _labels, _log_probs
from jlogit._core import control, devices
from jlogit._core.arrays import (
    AnyArray,
    ArrayLike,
    describe_first,
    float_dtype,
    is_traced,
    weighted,
)
from jlogit._core.records import record
from jlogit._matrix import MatrixLike, Sparse, as_sparse, is_sparse, placed, product, split_product
from jlogit.regression import _inputs
from jlogit.regression._model import Logistic


def scores(
    model: Logistic, x: MatrixLike, *, offset: ArrayLike | None = None
) -> Float[Array, "*rows_classes"]:
    """``x @ coef + intercept + offset``: shape ``(rows,)``, or ``(rows, classes)`` for softmax."""
    return _call(_scores, model, x, offset)


def predict_log_proba(
    model: Logistic, x: MatrixLike, *, offset: ArrayLike | None = None
) -> Float[Array, "*rows_classes"]:
    """The logarithm of `predict_proba`, accurate where that would round to 0 or 1."""
    return _call(_log_proba, model, x, offset)


def predict_proba(
    model: Logistic, x: MatrixLike, *, offset: ArrayLike | None = None
) -> Float[Array, "*rows_classes"]:
    """The positive class's probability, ``(rows,)``, or every class's, ``(rows, classes)``.

    Examples:
        >>> model = Logistic(jnp.array([1.0, -1.0]), jnp.array(0.0))
        >>> predict_proba(model, [[2.0, 2.0]]).tolist()
        [0.5]
    """
    return _call(_proba, model, x, offset)


def predict(
    model: Logistic, x: MatrixLike, *, offset: ArrayLike | None = None
) -> Int[Array, " *rows"]:
    """The most probable class as an integer: 0 or 1 for a binary model. A tie goes to the lower."""
    return _call(_most_probable, model, x, offset)


def log_likelihood(
    model: Logistic, x: MatrixLike, y: ArrayLike, *, offset: ArrayLike | None = None
) -> Float[Array, " *rows"]:
    """``log P(y | x)`` for each row, in nats."""
    return _call(_log_likelihood, model, x, offset, y=y)


def objective(
    model: Logistic,
    x: MatrixLike,
    y: ArrayLike,
    *,
    l2: ArrayLike = 0.0,
    l1: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> Float[Array, ""]:
    """What `fit` minimises, for use with any optimiser.

    ``sum(sample_weight * -log_likelihood) + l2/2 * sum(coef**2) + l1 * sum(abs(coef))``
    """
    return _call(_objective, model, x, offset, y=y, weight=sample_weight, l2=l2, l1=l1)


@record
class _Extras:
    """The arguments that only some of the calls take."""

    y: AnyArray | None
    weight: AnyArray | None
    l2: AnyArray | None
    l1: AnyArray | None


_Head = Callable[[Logistic, Array, _Extras], Array]


def _scores(model: Logistic, scores: Array, given: _Extras) -> Array:
    return scores


def _log_proba(model: Logistic, scores: Array, given: _Extras) -> Array:
    return (
        model.link.log_cdf(scores) if model.num_classes is None else _log_probs.log_softmax(scores)
    )


def _proba(model: Logistic, scores: Array, given: _Extras) -> Array:
    return jnp.exp(_log_proba(model, scores, given))


def _most_probable(model: Logistic, scores: Array, given: _Extras) -> Array:
    if model.num_classes is None:
        best = scores > model.link(jnp.asarray(0.5, scores.dtype))
        return jnp.where(jnp.isnan(scores), -1, best.astype(jnp.int32))
    is_defined = (scores > -jnp.inf).any(-1) & ~jnp.isnan(scores).any(-1)
    return jnp.where(is_defined, scores.argmax(-1).astype(jnp.int32), -1)


def _log_likelihood(model: Logistic, scores: Array, given: _Extras) -> Array:
    assert given.y is not None
    if model.num_classes is None:
        y = _labels.proportions(given.y, scores.dtype, given.weight)
        return _log_probs.bernoulli(model.link, 0, scores, y)
    return _log_probs.categorical(scores, _labels.class_indices(given.y, model.num_classes))


def _objective(model: Logistic, scores: Array, given: _Extras) -> Array:
    def checked(values: AnyArray) -> Array:
        array = jnp.asarray(values, scores.dtype)
        return jnp.where((array >= 0) & (array < jnp.inf), array, jnp.nan)

    losses = -_log_likelihood(model, scores, given)
    total = (losses if given.weight is None else weighted(checked(given.weight), losses)).sum()
    coef = model.coef.T
    if given.l2 is not None:
        total += 0.5 * jnp.sum(checked(given.l2) * coef**2)
    if given.l1 is not None:
        # The sign makes zero a stationary point of the penalty; JAX's abs has slope 1 there.
        total += jnp.sum(checked(given.l1) * jnp.sign(coef) * coef)
    return total


def _call(
    head: _Head,
    model: Logistic,
    x: MatrixLike,
    offset: ArrayLike | None,
    *,
    y: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    l2: ArrayLike | None = None,
    l1: ArrayLike | None = None,
) -> Array:
    x = as_sparse(x) if is_sparse(x) else _inputs.rows(x)
    rows, num_features = x.shape[:-1], x.shape[-1]
    model = _inputs.model("model", model, num_features)
    offset = _inputs.offsets(offset, rows, model.num_classes)
    given = _Extras(
        _inputs.labels(y, rows) if head in (_log_likelihood, _objective) else None,
        _inputs.weights(weight, rows),
        None if l2 is None else _inputs.penalty("l2", l2, num_features),
        None if l1 is None else _inputs.penalty("l1", l1, num_features),
    )
    dtype = float_dtype(x, model.coef)
    result, is_bad = _evaluate(head, model, *placed(x, dtype, centre=True), offset, given)
    if not is_traced(result, model, x, offset, given) and is_bad:
        _inputs.check_rows(x, given.y, given.weight, model.num_classes, dtype)
        _inputs.check_non_negative("l2", given.l2, dtype)
        _inputs.check_non_negative("l1", given.l1, dtype)
        _inputs.check_finite("model.coef", model.coef, dtype)
        for name, values in (("model.intercept", model.intercept), ("offset", offset)):
            if values is not None and np.isnan(values).any():
                raise ValueError(f"{describe_first(name, values, np.isnan(values))}.")
        raise ValueError(
            f"a score is undefined: x @ coef overflows {dtype}, or infinite offsets cancel or "
            "rule out every class."
        )
    return result


def weighted_loss(model: Logistic, x: Any, origin: Any, y: Any, weight: Any, offset: Any) -> Array:
    """The unpenalised objective of checked data whose raw rows are ``x + origin``."""
    return _evaluate(_objective, model, x, origin, offset, _Extras(y, weight, None, None))[0]


@partial(control.jit, static_argnames="head")
@devices.maps_rows
def _evaluate(
    head: _Head,
    model: Logistic,
    x: Array | Sparse,
    origin: Array,
    offset: Array | None,
    given: _Extras,
) -> tuple[Array, Array]:
    dtype = origin.dtype
    coef, intercept = model.coef.astype(dtype), model.intercept.astype(dtype)
    linear = x.by_rows.times(coef) if isinstance(x, Sparse) else product(x.astype(dtype), coef)
    leading, rest = split_product(origin, coef)
    scores = linear + jnp.where(jnp.isfinite(linear), (intercept + leading) + rest, jnp.nan)
    if offset is not None:
        scores += offset.astype(dtype)
    result = head(dataclasses.replace(model, coef=coef), scores, given)
    return result, (result < 0 if head is _most_probable else jnp.isnan(result)).any()
