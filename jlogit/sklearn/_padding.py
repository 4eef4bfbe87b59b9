"""Rounding shapes up, so that tables of nearly the same size share one compiled program.

The rounding depends on the table alone, so earlier calls cannot change a result.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jlogit._matrix import Sparse, aligned_empty, padding
from jlogit._matrix.padding import extended

# Below this many entries, arithmetic costs nothing beside a compilation.
_SMALL = 1 << 17
_MAX_PADDING = 1 << 22


def bucket(size: int, step: int = 256) -> int:
    """`size` rounded up to a multiple of `step`, or by at most an eighth if that is coarser."""
    return _multiple(size, max(step, 1 << max(size.bit_length() - 4, 0)))


def padded_rows(x: Any) -> int:
    """The rows to give `x`. A very wide table gets finer steps, as each row of it is large."""
    width = 1 if sparse.issparse(x) else math.prod(x.shape[1:])
    return bucket(x.shape[0], min(256, max(_MAX_PADDING >> width.bit_length(), 1)))


def _multiple(size: int, step: int) -> int:
    return max(-(-size // step), 1) * step


def padded_shape(x: Any) -> tuple[int, int]:
    rows, columns = padded_rows(x), bucket(x.shape[1], 8)
    if rows * columns <= _SMALL:
        return rows, columns
    # The vocabulary of a sparse table changes from fold to fold, and an empty column is cheap.
    if sparse.issparse(x) and columns > 512:
        return rows, _multiple(x.shape[1], 1 << (x.shape[1].bit_length() - 2))
    return rows, bucket(x.shape[1], 8 if sparse.issparse(x) else 1)


def padded(x: Any, rows: int, columns: int) -> np.ndarray | Sparse:
    """`x` with empty columns, and with more rows, which the caller gives weight zero."""
    if sparse.issparse(x) and rows * columns > _SMALL:
        return padding.bucketed(x, rows, columns)
    return padded_dense(x.toarray() if sparse.issparse(x) else x, rows, columns)


def padded_dense(x: np.ndarray, rows: int, columns: int | None = None) -> np.ndarray:
    # On a CPU, JAX adopts an aligned buffer without a second copy.
    result = aligned_empty((rows, *x.shape[1:]) if columns is None else (rows, columns), x.dtype)
    result[tuple(map(slice, x.shape))] = x
    if columns is not None:
        result[:, x.shape[1] :] = 0
    # A real row is valid wherever the data is, and has no outlying score.
    result[len(x) :] = result[0]
    return result


def with_more_rows(x: Any) -> np.ndarray | Sparse:
    """`x` with its columns as they are, and copies of one real row after the last."""
    count = x.shape[0]
    if not sparse.issparse(x):
        return padded_dense(x, padded_rows(x))
    order = extended(np.arange(count), padded_rows(x), fill=np.diff(x.indptr).argmin())
    return padded(x[order], len(order), x.shape[1])


def by_rows(function: Callable[[Any], Any], x: Any) -> Any:
    """Apply a compiled function to padded rows, and return host arrays for the real ones."""
    return jax.tree.map(lambda values: np.array(values)[: x.shape[0]], function(with_more_rows(x)))


