"""Maxima of scores that hold no NaN, in the forms that are quickest on a CPU.

XLA's own maximum looks for NaN, which takes several instructions where a comparison and a select
become one. A reduction of up to 32 terms is unrolled and vectorised, and a longer one is not. Nor
is one along a vector, so a long vector is folded into a matrix, whose columns are reduced first.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jlogit._core import devices

_MAX_TERMS = 32
# The floats in a vector register.
_LANES = 8
# Past this, the blocks would take long to compile.
_MAX_BLOCKED_TAGS = 1024


def largest(values: Array, axis: int) -> Array:
    """``values.max(axis)``, for values without a derivative."""
    if values.ndim == 1 and _is_long(values):
        return largest(largest(_folded(values), 0), 0)
    if not devices.is_cpu() or values.shape[axis] > _MAX_TERMS:
        return values.max(axis)
    return lax.reduce(values, np.array(-np.inf, values.dtype), _larger, (axis % values.ndim,))


def max_plus(message: Float[Array, " tags"], pairs: Float[Array, "tags tags"]) -> Array:
    """``max_i(message[i] + pairs[i, j])``. A CPU takes the rows in blocks, a kernel for each."""
    tags = len(message)
    count = -(-tags // _MAX_TERMS) if devices.is_cpu() and tags <= _MAX_BLOCKED_TAGS else 1
    size = -(-tags // count)
    blocks = (slice(first, first + size) for first in range(0, tags, size))
    maxima = (largest(message[rows][:, None] + pairs[rows], 0) for rows in blocks)
    return functools.reduce(_larger, maxima)


def argmax(values: Float[Array, " tags"]) -> Int[Array, ""]:
    """The index of the first of the largest values."""

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        is_second = (b[0] > a[0]) | ((b[0] == a[0]) & (b[1] < a[1]))
        return _larger(b[0], a[0]), lax.select(is_second, b[1], a[1])

    start = np.array(-np.inf, values.dtype), np.int32(0)
    values = _folded(values) if _is_long(values) else values
    best = values, lax.iota(np.int32, values.size).reshape(values.shape)
    for _ in values.shape:
        best = lax.reduce(best, start, better, (0,))
    return best[1]


def _is_long(vector: Array) -> bool:
    return devices.is_cpu() and len(vector) > 2 * _LANES


def _folded(vector: Array) -> Array:
    width = _LANES * -(-len(vector) // (_LANES * _MAX_TERMS))
    return jnp.pad(vector, (0, -len(vector) % width), constant_values=-jnp.inf).reshape(-1, width)


def _larger(a: Array, b: Array) -> Array:
    return lax.select(a > b, a, b)
