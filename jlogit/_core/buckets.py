"""Rounding sizes up to a few, so that eager calls of nearly the same shape share one program.

The rounding depends on the arguments alone, so earlier calls cannot change a result. Padding and
trimming happen in NumPy, since JAX would compile them for each shape.
"""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import Tracer

# Below this many numbers, arithmetic costs nothing beside a compilation.
_SMALL = 1 << 16
_STEPS_PER_DOUBLING = 8
_LEAST = 8
# Past this many numbers, a JAX array costs too much to bring to the host and back.
_LARGE_ON_DEVICE = 1 << 18


def bucket(size: int, width: int = 1) -> int:
    """`size` rounded up, for an axis that has `width` numbers at each position.

    Small work rounds up to a power of two, and other work by at most an eighth. Sizes 0 and 1 stay.
    """
    if size <= 1:
        return size
    power = 1 << (size - 1).bit_length()
    if max(power, _LEAST) * width <= _SMALL:
        return max(power, _LEAST)
    step = max(power // (2 * _STEPS_PER_DOUBLING), 1)
    return -(-size // step) * step


def may_pad(*trees: Any) -> bool:
    """Whether every array is on the host, or is concrete, small and on the one default device."""
    return all(map(_is_paddable, jax.tree.leaves(trees)))


def _is_paddable(leaf: Any) -> bool:
    if not isinstance(leaf, Array):
        return True
    if isinstance(leaf, Tracer) or leaf.size > _LARGE_ON_DEVICE:
        return False
    return not leaf.committed or leaf.devices() == {jax.local_devices()[0]}


def padded(values: Any, size: int, axis: int = 0, fill: Any = 0) -> np.ndarray:
    """A NumPy copy of `values`, lengthened to `size` along `axis` with `fill`."""
    values = np.asarray(values)
    shape = list(values.shape)
    shape[axis] = size
    result = np.full(shape, fill, values.dtype)
    result[tuple(map(slice, values.shape))] = values
    return result


def trimmed(values: Array, size: int, axis: int = 0) -> Array:
    """The first `size` entries along `axis` of a padded call's result."""
    if values.shape[axis] == size:
        return values
    part = (slice(None),) * (axis % values.ndim) + (slice(size),)
    # Concrete arguments still give a tracer inside the caller's `jit`.
    return values[part] if isinstance(values, Tracer) else jax.device_put(np.asarray(values)[part])
