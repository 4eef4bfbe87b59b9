"""Scalar functions that stay accurate where their textbook forms cancel, and discrete draws."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, Int

from jlogit._core import control

_STIRLING = (1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_STIRLING_FROM = 10


def safe_log(value: Array) -> Array:
    """The logarithm, whose derivative at zero is zero and so spoils no other."""
    return jnp.where(value == 0, -jnp.inf, jnp.log(jnp.where(value == 0, 1, value)))


def share(part: Array, whole: Array) -> Array:
    """``part / whole``, for a `part` that is zero wherever `whole` is."""
    return part / jnp.where(whole == 0, 1, whole)


def log_ratio(a: Array, b: Array) -> Array:
    """``log(a / b)``, with full relative accuracy where they are close."""
    is_close = jnp.abs(a - b) < b / 2
    return jnp.where(is_close, jnp.log1p(jnp.where(is_close, (a - b) / b, 0)), safe_log(a / b))


def itakura_saito(a: Array, b: Array) -> Array:
    """``r - 1 - log(r)`` for ``r = a / b``, likewise."""
    step = (a - b) / b
    is_close = jnp.abs(step) < 0.1
    small = jnp.where(is_close, step, 0)
    s = small / (2 + small)
    tail = sum(s ** (2 * k + 3) / (2 * k + 3) for k in range(6))
    return jnp.where(is_close, small * s - 2 * tail, step - safe_log(a / b))


def _stirling(a: Array) -> Array:
    series = jnp.zeros_like(a)
    for term in _STIRLING:
        series = series / (a * a) + term
    return (math.log(2 * math.pi) - jnp.log(a)) / 2 + series / a


def log_gamma_rest(a: Array) -> Array:
    """``log Γ(a) - (a log a - a)``."""
    is_large = a >= _STIRLING_FROM
    small = jnp.where(is_large, 1, a)
    direct = gammaln(small) - small * jnp.log(small) + small
    return jnp.where(is_large, _stirling(jnp.where(is_large, a, _STIRLING_FROM)), direct)


def log_gamma(a: Array) -> Array:
    """``log Γ(a)``, also for complex `a` of positive real part."""
    if not jnp.iscomplexobj(a):
        return gammaln(a)
    far = a + _STIRLING_FROM
    steps = sum(jnp.log(a + k) for k in range(_STIRLING_FROM))
    return far * jnp.log(far) - far + _stirling(far) - steps


def choose(
    key: Array, probs: Float[Array, "tables options"], table: Int[Array, "*draws"]
) -> Int[Array, "*draws"]:
    """Draw an option from each named row of `probs` by bisection, with no draws x options array."""
    # A parallel sum need not be flat across an option of probability zero.
    cdf = lax.cummax(jnp.where(probs > 0, jnp.cumsum(probs, 1), 0), 1)
    level = (1 - jax.random.uniform(key, table.shape, cdf.dtype)) * cdf[table, -1]

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) // 2
        is_below = cdf[table, middle] < level
        return jnp.where(is_below, middle + 1, low), jnp.where(is_below, high, middle)

    options = probs.shape[1]
    bounds = jnp.zeros(table.shape, jnp.int32), jnp.full(table.shape, options - 1, jnp.int32)
    return control.fori_loop(0, options.bit_length(), halve, bounds)[1]
