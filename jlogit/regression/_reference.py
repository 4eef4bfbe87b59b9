"""The two ways to pin down a softmax model, whose scores matter only up to a shared shift."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jlogit._core import buckets, dispatch
from jlogit._core.arrays import ArrayLike, as_indices, float_dtype, is_traced
from jlogit._core.backend import xp
from jlogit._data import frames
from jlogit.regression._model import Logistic, checked_model


def with_reference_class(model: Logistic, k: ArrayLike) -> Logistic:
    """The same probabilities from a model whose class `k` has zero coefficients and intercept.

    Every other class then holds its log-odds against class `k`. Shapes do not change.

    Raises:
        ValueError: For a binary model, or a `k` that is not a class. A traced `k` out of range
            gives a NaN model.

    Examples:
        >>> model = Logistic(jnp.array([[1.0, 2.0, -3.0]]), jnp.zeros(3))
        >>> with_reference_class(model, 1).coef.tolist()
        [[-1.0, 0.0, -5.0]]
    """
    model = _softmax(model)
    count = model.coef.shape[1]
    index = as_indices("k", k)
    is_valid = (index >= 0) & (index < count)
    if index.shape or index.dtype.kind not in "iu" or not (is_traced(is_valid) or is_valid):
        raise ValueError(f"k is {k}; give one class index, an integer from 0 to {count - 1}.")
    return _shifted(model, lambda values: xp.where(is_valid, values[..., index], xp.nan), index)


def without_reference_class(model: Logistic) -> Logistic:
    """The same probabilities from a model whose parameters sum to zero over the classes.

    This is the form that `fit` returns without an L1 penalty.

    Examples:
        >>> model = Logistic(jnp.array([[-1.0, 0.0, -5.0]]), jnp.zeros(3))
        >>> without_reference_class(model).coef.tolist()
        [[1.0, 2.0, -3.0]]
    """
    return _shifted(_softmax(model), lambda values: values.mean(-1))


def _softmax(model: Logistic) -> Logistic:
    if isinstance(model, Logistic) and not model.likelihood.ignores_shift:
        raise ValueError(
            f"model is for {model.likelihood}, and only a softmax model has a choice of reference "
            "class. A binary one's is its negative class."
        )
    shape = jnp.shape(model.coef) if isinstance(model, Logistic) else ()
    return checked_model("model", model, shape[-2] if len(shape) > 1 else 0)


def _shifted(model: Logistic, shift: Callable[[Array], Array], *read: ArrayLike) -> Logistic:
    """The model less `shift` of its parameters, a function that also reads the arrays `read`."""

    def apply(model: Logistic) -> Logistic:
        dtype = float_dtype(model.coef, model.intercept)
        coef, intercept = xp.asarray(model.coef, dtype), xp.asarray(model.intercept, dtype)
        return dataclasses.replace(
            model, coef=coef - shift(coef)[:, None], intercept=intercept - shift(intercept)
        )

    if not buckets.may_pad(model, read):
        return apply(model)
    result = dispatch.in_numpy(apply, model)
    if not model.needs_float64:
        result = dispatch.to_jax(result, float_dtype(model.coef, model.intercept))
    return frames.attached(result, model.feature_names)
