"""Moving a host matrix to the device without losing the digits that tell its rows apart."""

import math
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jlogit._core import devices
from jlogit._core.arrays import AnyArray
from jlogit._matrix import columns

_ALIGNMENT = 64
_LARGE = 1 << 21


def to_device(
    x: AnyArray,
    dtype: np.dtype,
    *,
    centre: bool,
    counted: np.ndarray | None = None,
    size: int | None = None,
) -> tuple[AnyArray, np.ndarray]:
    """`x` minus an origin, ready for a jitted call, and that origin.

    Args:
        x: Rows along all but the last axis.
        dtype: The precision of the computation.
        centre: Whether columns far from zero may be moved to it before a cast that could round.
        counted: The rows that matter; all by default.
        size: If given, the result is a table of this many rows, the new ones copies of a real one.
    """
    origin = np.zeros(x.shape[-1], dtype)
    if size is None or x.shape[:-1] == (size,):
        if not isinstance(x, np.ndarray) or x.size == 0:
            return x, origin
        if x.dtype == dtype and (x.size < _LARGE or not devices.is_cpu()):
            return x, origin
    rows = np.asarray(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if centre and not np.can_cast(x.dtype, dtype):
        origin = _origin(rows, counted, dtype)
    shape = x.shape if size is None else (size, x.shape[-1])
    moved = aligned_empty((size or len(rows), x.shape[-1]), dtype)

    def fill(part: slice) -> None:
        # An overflow becomes inf, which the caller reports with its position.
        with np.errstate(over="ignore", invalid="ignore"):
            if not origin.any():
                moved[part] = rows[part]
            else:
                np.subtract(
                    rows[part], origin.astype(np.float64), out=moved[part], casting="unsafe"
                )

    half = len(rows) // 2
    if x.size < _LARGE:
        fill(slice(len(rows)))
    else:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(fill, [slice(half), slice(half, len(rows))]))
    if len(moved) > len(rows):
        # A real row is valid wherever the data is, and has no outlying score.
        moved[len(rows) :] = moved[0 if counted is None else counted.argmax()]
    # On a CPU, JAX adopts an aligned buffer as it is; its own copy takes several times as long.
    return moved.reshape(shape) if x.size < _LARGE else jax.device_put(moved.reshape(shape)), origin


def _origin(rows: np.ndarray, counted: np.ndarray | None, dtype: np.dtype) -> np.ndarray:
    """`columns.origins`, reading only the columns that lie far from zero in a sample."""
    counted = counted if counted is not None and counted.any() else None
    sample, origin = columns.sample(rows, counted), np.zeros(rows.shape[1], dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        middle = columns.medians(sample)
        for j in np.flatnonzero(columns.bounds(sample).sum(0) < np.abs(middle) / 8):
            one = slice(j, j + 1)
            origin[one] = columns.origins(middle[one], columns.bounds(rows[:, one], counted), dtype)
    return origin


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = int(np.prod(shape)) * dtype.itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)
