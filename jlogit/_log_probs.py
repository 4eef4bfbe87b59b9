"""The log-likelihood kernels, for labels that are already in canonical form."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jlogit._core import control
from jlogit._core.arrays import weighted
from jlogit._core.derivatives import custom_jvp_except, derivative
from jlogit.links import Link


@custom_jvp_except(0, 1)
def bernoulli(link: Link, order: int, scores: Array, y: Array) -> Array:
    """The `order`-th derivative in `scores` of ``y log F + (1 - y) log(1 - F)``.

    Each order masks the unused term afresh. Masking only the value would leave zero times
    infinity in the derivatives.
    """
    positive, negative = _outcomes(link, order, scores)
    return weighted(y, positive) + weighted(1 - y, negative)


def _outcomes(link: Link, order: int, scores: Array) -> tuple[Array, Array]:
    return derivative(link.log_cdf, order)(scores), derivative(link.log_sf, order)(scores)


@partial(bernoulli.defjvp, symbolic_zeros=True)
@control.default_promotion
def _bernoulli_jvp(
    link: Link, order: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (scores, y), (d_scores, d_y) = primals, tangents
    value = bernoulli(link, order, scores, y)
    tangent = jnp.zeros_like(value)
    if not isinstance(d_scores, SymbolicZero):
        tangent += bernoulli(link, order + 1, scores, y) * d_scores
    if not isinstance(d_y, SymbolicZero):
        tangent += jnp.subtract(*_outcomes(link, order, scores)) * d_y
    return value, tangent


@custom_jvp_except(1)
def log_softmax(scores: Array, axis: int = -1) -> Array:
    """Log-probabilities along `axis`, with full relative accuracy near zero."""
    top = scores.max(axis, keepdims=True)
    shifted = jnp.where((scores >= top) & (top > -jnp.inf), 0, scores - top)
    odds = jnp.exp(shifted)
    # XLA may compute the scores again for each sum and round them differently, so the sums cannot
    # rely on equality with the top. Where one class stands out, no odds lie near this threshold.
    total, is_near = odds.sum(axis, keepdims=True), odds > 0.75
    stands_out = total < 1.5
    rest = jnp.where(stands_out, jnp.where(is_near, 0, odds).sum(axis, keepdims=True), total - 1)
    return jnp.where(stands_out & is_near, 0, shifted) - jnp.log1p(rest)


@log_softmax.defjvp
def _log_softmax_jvp(
    axis: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    log_probs = log_softmax(primals[0], axis)
    return log_probs, centred(jnp.exp(log_probs), tangents[0], axis)


def centred(probs: Array, values: Array, axis: int) -> Array:
    """`values` minus their mean under `probs`, accurate when one probability is nearly 1."""
    values = values - jnp.where(probs > 0.5, values, 0).sum(axis, keepdims=True)
    return values - (probs * values).sum(axis, keepdims=True)


def categorical(scores: Array, y: Array, axis: int = -1) -> Array:
    """The log-probability of class `y`; NaN where `y` is -1."""
    is_label = jax.nn.one_hot(y, scores.shape[axis], dtype=bool, axis=axis)
    return jnp.where(y < 0, jnp.nan, jnp.where(is_label, log_softmax(scores, axis), 0).sum(axis))
