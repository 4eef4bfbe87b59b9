"""Rounding sizes up to a few, so that eager calls of nearly the same shape share one program.

The rounding depends on the arguments alone, so earlier calls cannot change a result. Padding and
trimming happen in NumPy, since JAX would compile them for each shape.
"""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.sharding import NamedSharding

# Below this many numbers, arithmetic costs nothing beside a compilation.
_SMALL = 1 << 16
# Past this many, a few percent more work soon costs as much as a compilation.
_LARGE = 1 << 24
_VAST = 1 << 23
_LEAST = 8
# Past this many numbers, a JAX array costs too much to bring to the host and back.
_LARGE_ON_DEVICE = 1 << 18


def bucket(size: int, width: int = 1) -> int:
    """`size` rounded up, for an axis that has `width` numbers at each position.

    Small work rounds up to a power of two, other work by at most an eighth, and large work by at
    most a thirty-second. Sizes 0 and 1 stay.
    """
    if size <= 1:
        return size
    power = 1 << (size - 1).bit_length()
    if max(power, _LEAST) * width <= _SMALL:
        return max(power, _LEAST)
    step = max(power // (16 if size * width <= _LARGE else 64), 1)
    return -(-size // step) * step


def may_pad(*trees: Any) -> bool:
    """Whether any JAX arrays among the leaves are concrete, small and on the one default device."""
    arrays = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, Array)]
    return all(array.size <= _LARGE_ON_DEVICE and _is_near(array) for array in arrays)


def is_vast(x: Any) -> bool:
    """Whether `x` is a dense table so large that masking any padding would slow each call."""
    return isinstance(x, np.ndarray) and x.size > _VAST


def _is_near(array: Array) -> bool:
    if isinstance(array, Tracer):
        return False
    return not array.committed or (
        not isinstance(array.sharding, NamedSharding)
        and array.devices() == {jax.local_devices()[0]}
    )


def extends_draws(key: Array) -> bool:
    """Whether a longer array of draws with this key begins with a shorter one's."""
    is_threefry = "threefry" in str(jax.random.key_impl(key))
    return is_threefry and jax.config.values.get("jax_threefry_partitionable", True)


def padded(values: Any, size: int, axis: int = 0, fill: Any = 0) -> np.ndarray:
    """A NumPy copy of `values`, lengthened to `size` along `axis` with `fill`."""
    values = np.asarray(values)
    shape = list(values.shape)
    shape[axis] = size
    result = np.full(shape, fill, values.dtype)
    result[tuple(map(slice, values.shape))] = values
    return result


def trimmed(
    values: Array, size: int, axis: int = 0, *, shape: tuple[int, ...] | None = None
) -> Array:
    """The first `size` entries along `axis` of a padded result, with that axis in `shape`."""
    axis %= values.ndim
    whole = (*values.shape[:axis], *(shape or (size,)), *values.shape[axis + 1 :])
    if values.shape == whole:
        return values
    return sliced(values, (slice(None),) * axis + (slice(size),), whole)


def sliced(values: Any, part: tuple[slice, ...], shape: tuple[int, ...]) -> Array:
    """``values[part].reshape(shape)``, which compiles nothing."""
    # Concrete arguments still give a tracer inside the caller's `jit`.
    if isinstance(values, Tracer):
        return values[part].reshape(shape)
    return jax.device_put(np.asarray(values)[part].reshape(shape))
