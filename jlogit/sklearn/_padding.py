"""Rounding shapes up, so that tables of nearly the same size share one compiled program.

The rounding depends on the table alone, never on earlier calls, so results are reproducible.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jlogit._matrix import Sparse, as_sparse
from jlogit._matrix.host import _aligned_empty
from jlogit._matrix.layout import Bucket, Layout
from jlogit._matrix.sparse import Entries

# Below this many entries, arithmetic costs nothing beside a compilation.
_SMALL = 1 << 17
_WIDTHS = (1, 2, 4, 8, 16)


def bucket(size: int, step: int = 256) -> int:
    """`size` rounded up to a multiple of `step`, or by at most an eighth if that is coarser."""
    return _multiple(size, max(step, 1 << max(size.bit_length() - 4, 0)))


def _multiple(size: int, step: int) -> int:
    return max(-(-size // step), 1) * step


def padded_shape(x: Any) -> tuple[int, int]:
    rows, columns = bucket(x.shape[0]), bucket(x.shape[1], 8)
    if rows * columns <= _SMALL:
        return rows, columns
    # The vocabulary of a sparse table changes from fold to fold, and an empty column is cheap.
    if sparse.issparse(x) and columns > 512:
        return rows, _multiple(x.shape[1], 1 << (x.shape[1].bit_length() - 2))
    return rows, bucket(x.shape[1], 8 if sparse.issparse(x) else 1)


def extended(values: Any, *shape: int, fill: float = 0) -> np.ndarray:
    """`values` with its leading axes lengthened to `shape`."""
    values = np.asarray(values)
    result = np.full((*shape, *values.shape[len(shape) :]), fill, values.dtype)
    result[tuple(map(slice, values.shape))] = values
    return result


def padded(x: Any, rows: int, columns: int) -> np.ndarray | Sparse:
    """`x` with empty columns, and with more rows, which the caller gives weight zero."""
    if sparse.issparse(x) and rows * columns > _SMALL:
        return _padded_sparse(jax.device_get(as_sparse(x)), x.nnz, rows, columns)
    return padded_dense(x.toarray() if sparse.issparse(x) else x, rows, columns)


def padded_dense(x: np.ndarray, rows: int, columns: int | None = None) -> np.ndarray:
    # On a CPU, JAX adopts an aligned buffer without a second copy.
    result = _aligned_empty((rows, *x.shape[1:]) if columns is None else (rows, columns), x.dtype)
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
        return padded_dense(x, bucket(count))
    order = extended(np.arange(count), bucket(count), fill=np.diff(x.indptr).argmin())
    return padded(x[order], len(order), x.shape[1])


def by_rows(function: Callable[[Any], Any], x: Any) -> Any:
    """Apply a compiled function to padded rows, and return host arrays for the real ones."""
    return jax.tree.map(lambda values: np.array(values)[: x.shape[0]], function(with_more_rows(x)))


def _padded_sparse(x: Sparse, non_zeros: int, rows: int, columns: int) -> Sparse:
    # One coarse step serves every count, so that few of them can fall on either side of a step.
    step = max(1 << max(non_zeros.bit_length() - 5, 0), 1 << 13)
    entries = x.entries
    if entries is not None:
        size = _multiple(non_zeros, step)
        entries = Entries(
            *_arrays(
                extended(entries.rows, size),
                extended(entries.columns, size, fill=columns),  # out of range, so dropped
                extended(entries.values, size),
                extended(entries.leverage, rows),
            )
        )
    origin, scale = _arrays(extended(x.origin, columns), extended(x.scale, columns, fill=1))
    layouts = _padded_layout(x.by_rows, rows, step), _padded_layout(x.by_columns, columns, step)
    return Sparse(*layouts, origin, scale, entries, shape=(rows, columns))


def _padded_layout(layout: Layout, rows: int, step: int) -> Layout:
    """`layout` with a bucket of every width, each holding a multiple of `step` slots."""
    empty = Bucket(*_arrays(np.zeros((0, 0), np.int32), np.zeros((0, 0), np.float32)))
    short = layout.buckets[:-1] if layout.num_long else layout.buckets
    by_width = {1 << (len(part.values) - 1).bit_length(): part for part in short}
    parts = [(width, by_width.get(width, empty)) for width in _WIDTHS]
    parts.append((_WIDTHS[-1], layout.buckets[-1] if layout.num_long else empty))

    dtype = layout.buckets[0].values.dtype if layout.buckets else np.float32
    buckets, moved, start = [], [np.zeros(1, np.int32)], 1
    for width, part in parts:
        shape = width, _multiple(part.values.shape[1], step // width)
        values = extended(part.values, *shape).astype(dtype, copy=False)
        indices = extended(part.indices, *shape)
        # As in any layout, a row's spare slots repeat its last index.
        indices[len(part.indices) :] = indices[len(part.indices) - 1]
        buckets.append(Bucket(*_arrays(indices, values)))
        moved.append(start + np.arange(part.values.shape[1], dtype=np.int32))
        start += shape[1]

    # A long row has at least two pieces for each of its runs. The padding joins the last run.
    pieces = buckets[-1].values.shape[1]
    runs, owners, positions = _arrays(
        extended(layout.runs, pieces, fill=pieces // 2 - 1),
        extended(layout.owners, pieces // 2, fill=pieces // 2 - 1),
        extended(np.concatenate(moved)[layout.positions], rows),
    )
    return Layout(tuple(buckets), runs, owners, positions, pieces // 2)


def _arrays(*host: np.ndarray) -> tuple[jax.Array, ...]:
    return jax.device_put(host)
