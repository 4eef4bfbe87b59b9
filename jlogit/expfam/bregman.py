"""Bregman divergences, and the average that minimises them (Banerjee's Theorem 9).

A convex function ``phi`` from a vector to a number defines the divergence
``d(p, q) = phi(p) - phi(q) - <p - q, grad phi(q)>``. Whichever it is, the ``q`` that minimises
the expected ``d(p, q)`` over predictions ``p`` is their average. The ``p`` that minimises it over
predictions ``q`` is in general something else.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jlogit._core import buckets, checks, control, dispatch
from jlogit._core.arrays import (
    AnyArray,
    ArrayLike,
    as_array,
    first_index,
    float_dtype,
    is_traced,
    weighted,
)
from jlogit._core.backend import xp
from jlogit.expfam import _padding

__all__ = [
    "average",
    "burg_entropy",
    "divergence",
    "information",
    "negative_entropy",
    "squared_norm",
]

_Convex = Callable[[Array], Array]


def squared_norm(p: Float[Array, " size"]) -> Float[Array, ""]:
    """``sum(p**2)``, whose divergence is the squared Euclidean distance."""
    return jnp.sum(p**2)


def negative_entropy(p: Float[Array, " size"]) -> Float[Array, ""]:
    """``sum(p log p)``, whose divergence between distributions is KL(p || q), in nats."""
    return jnp.where((p < 0).any(), jnp.nan, -jax.scipy.special.entr(p).sum())


def burg_entropy(p: Float[Array, " size"]) -> Float[Array, ""]:
    """``-sum(log p)``, whose divergence is Itakura and Saito's."""
    return -jnp.log(p).sum()


def divergence(phi: _Convex, p: ArrayLike, q: ArrayLike) -> Float[Array, " *batch"]:
    """The Bregman divergence ``d(p, q)`` of the convex function `phi`.

    Args:
        phi: Maps one vector to a number, and JAX can differentiate it twice. Static.
        p: Vectors along the last axis. For a binary prediction give both classes.
        q: Likewise; the other axes broadcast.

    Raises:
        ValueError: Outside the domain of `phi`, or where it is seen not to be convex. Under a
            trace that divergence is NaN.

    Examples:
        >>> round(float(divergence(negative_entropy, [1, 0], [0.5, 0.5])), 4)
        0.6931
    """
    p, q = as_array("p", p), as_array("q", q)
    if p.ndim == 0 or p.shape[-1:] != q.shape[-1:]:
        raise ValueError(
            f"p has shape {p.shape} and q {q.shape}; both need vectors of one size along the last "
            "axis."
        )
    if buckets.may_pad(p, q):
        p, q = np.broadcast_arrays(p, q)
    padding = _padding.of_rows(p, q)
    result = padding.trimmed(_divergences(phi, padding.padded(p), padding.padded(q)))
    if not is_traced(result) and (is_nan := np.isnan(np.asarray(result))).any():
        index = first_index(is_nan)
        raise ValueError(
            f"the divergence{f' at {list(index)}' if index else ''} is undefined: p or q lies "
            "outside the domain of phi, or phi is not convex between them."
        )
    return result


def average(predictions: ArrayLike, *, weights: ArrayLike | None = None) -> Float[Array, "..."]:
    """The prediction with the least expected divergence from `predictions`, for every `phi`.

    Args:
        predictions: One per predictor along the first axis, such as one per posterior draw.
        weights: Non-negative, one per predictor, in any units. Equal by default. A predictor of
            weight 0 may hold anything.
    """
    predictions = as_array("predictions", predictions)
    weights = _checked_weights(weights, predictions)
    checks.finite_rows("predictions", predictions, float_dtype(predictions), weights)
    return _average(predictions, weights)


def information(
    phi: _Convex, predictions: ArrayLike, *, weights: ArrayLike | None = None
) -> Float[Array, " *batch"]:
    """The expected divergence of `predictions` from their `average`: how much they disagree.

    With `squared_norm` this is their variance. With `negative_entropy` it is the mutual
    information between the label and the predictor.

    Examples:
        >>> float(information(squared_norm, [[1.0], [3.0]]))
        1.0
    """
    predictions = as_array("predictions", predictions)
    if predictions.ndim < 2:
        raise ValueError(
            f"predictions has shape {predictions.shape}; expected (predictors, ..., size)."
        )
    mean, weights = average(predictions, weights=weights), _checked_weights(weights, predictions)
    return _average(divergence(phi, _filled(predictions, weights, mean), mean), weights)


@dispatch.light
def _filled(predictions: Array, weights: Array, mean: Array) -> Array:
    """With their mean for the predictions of weight 0, which may lie outside a domain."""
    return xp.where((weights != 0).reshape(-1, *[1] * mean.ndim), predictions, mean)


def _checked_weights(weights: ArrayLike | None, predictions: AnyArray) -> AnyArray:
    if predictions.ndim == 0 or len(predictions) == 0:
        raise ValueError(f"predictions has shape {predictions.shape}; give at least one.")
    weights = checks.real("weights", np.ones(len(predictions)) if weights is None else weights)
    if weights.shape != predictions.shape[:1]:
        raise ValueError(
            f"weights has shape {weights.shape}, expected {predictions.shape[:1]}; give one "
            "weight per predictor."
        )
    checks.non_negative("weights", weights, float_dtype(predictions))
    if not is_traced(weights) and not np.any(np.asarray(weights)):
        raise ValueError("every weight is zero, so there is nothing to average.")
    return weights


@dispatch.light
def _average(values: Array, weights: Array) -> Array:
    dtype = float_dtype(values)
    weights = xp.where(weights >= 0, weights, np.nan).astype(dtype)
    shares = (weights / weights.sum()).reshape(-1, *[1] * (values.ndim - 1))
    return weighted(shares, values.astype(dtype)).sum(0)


@partial(control.jit, static_argnames="phi")
def _divergences(phi: _Convex, p: Array, q: Array) -> Array:
    dtype = float_dtype(p, q)
    each = jnp.vectorize(partial(_divergence, phi), signature="(n),(n)->()")
    return each(p.astype(dtype), q.astype(dtype))


def _divergence(phi: _Convex, p: Array, q: Array) -> Array:
    at_q, gradient = jax.value_and_grad(phi)(q)
    at_p, rises = phi(p), weighted(p - q, gradient)
    direct = at_p - at_q - rises.sum()
    size = jnp.abs(at_p) + jnp.abs(at_q) + jnp.abs(rises).sum()
    eps = jnp.finfo(p.dtype).eps

    # The definition cancels when p is near q, which is just where the integral is accurate.
    # phi's own terms may cancel too, but its rounding stays near that of its argument.
    rounding = 8 * eps * (size + weighted(jnp.abs(q), jnp.abs(gradient)).sum())
    integral = _integral_of_curvature(phi, lax.stop_gradient(p), lax.stop_gradient(q))
    is_near = jnp.isfinite(direct) & (jnp.abs(integral - direct) <= rounding)
    value = jnp.where(is_near, integral + (direct - lax.stop_gradient(direct)), direct)
    return jnp.where(value >= -rounding, value, jnp.nan)


def _integral_of_curvature(phi: _Convex, p: Array, q: Array) -> Array:
    """The divergence as Taylor's remainder, by Gauss-Legendre quadrature from `q` to `p`."""
    nodes, weights = np.polynomial.legendre.leggauss(4)
    times, step = jnp.asarray((nodes + 1) / 2, p.dtype), p - q

    def curvature(time: Array) -> Array:
        hessian_step = jax.jvp(jax.grad(phi), (q + time * step,), (step,))[1]
        return jnp.where(step == 0, 0, hessian_step * step).sum()

    return (jax.vmap(curvature)(times) * (1 - times) * jnp.asarray(weights / 2, p.dtype)).sum()
