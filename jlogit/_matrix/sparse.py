"""The sparse matrix that users pass around, and its conversions."""

import dataclasses
import operator
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jlogit._core import devices
from jlogit._core.arrays import as_array, float_dtype, is_traced, matmul
from jlogit._core.records import record, static
from jlogit._matrix import columns, layout
from jlogit._matrix.layout import Layout, Stacked

# Past this width a Hessian is not worth estimating.
NARROW = 512
# Even an empty column costs some 50 bytes to convert. Hashed features rarely pass 2**26.
MAX_COLUMNS = 2**28
# Indices have 32 bits, and padding takes a few.
_MAX_INDEX = 2**31 - 64

# The entrywise maximum over the processes that hold parts of a matrix.
Largest = Callable[[np.ndarray], np.ndarray]


@record
class Triplets:
    """A narrow matrix as (row, column, value), from which to draw rows for a Hessian.

    Attributes:
        leverage: Each row's share of its columns' sums of squares; large with a rare feature.
    """

    rows: Int[Array, " entries"]
    columns: Int[Array, " entries"]
    values: Float[Array, " entries"]
    leverage: Float[Array, " rows"]


@record
class Sparse:
    """A sparse matrix that can cross `jit`, from `as_sparse`. Only `shape` and `dtype` are public.

    It stores the matrix less `origin`, by rows and by columns, so that neither product scatters.
    The origin is zero except in full columns that lie far from zero. On a mesh the layouts are
    `Stacked`, and `entries` has a first axis of shards too.
    """

    by_rows: Layout
    by_columns: Layout
    origin: Float[Array, " columns"]
    scale: Float[Array, " columns"]
    entries: Triplets | None
    shape: tuple[int, int] = static()

    @property
    def dtype(self) -> np.dtype:
        return self.scale.dtype

    def times(self, coef: Array, *, squared: bool = False) -> Array:
        """``x @ coef``, or ``x**2 @ coef``."""
        origin = self._origin_beside(coef)
        if not squared:
            return self.by_rows.times(coef) + matmul(self.origin.astype(coef.dtype), coef)
        stored = self.by_rows.squared().times(coef) + 2 * self.by_rows.times(origin * coef)
        return stored + (origin**2 * coef).sum(0)

    def transposed_times(self, values: Array, *, squared: bool = False) -> Array:
        """``x.T @ values``, or ``(x**2).T @ values``."""
        stored, origin = self.by_columns.times(values), self._origin_beside(values)
        shifted = origin * values.sum(0, keepdims=True)
        if not squared:
            return stored + shifted
        return self.by_columns.squared().times(values) + origin * (2 * stored + shifted)

    def row_sums(self, function: Callable[[Array], Array]) -> Array:
        """The sum over each row of a function of one entry that is zero at zero."""
        mapped = self.by_rows.map_entries(
            lambda values, columns: function(values + self.origin[columns]).astype(self.dtype)
        )
        return mapped.times(jax.numpy.ones(self.shape[1], self.dtype))

    def _origin_beside(self, like: Array) -> Array:
        return self.origin.astype(like.dtype).reshape(-1, *[1] * (like.ndim - 1))

    def shards(self) -> tuple["Sparse", Any]:
        """A sharded matrix as a stack of its shards, and the axes with which to `vmap` it."""
        assert isinstance(self.by_rows, Stacked) and isinstance(self.by_columns, Stacked)
        shape = self.by_rows.positions.shape[1], self.shape[1]
        layouts = self.by_rows.shards, self.by_columns.shards
        axes: Any = 0, 0, None, None, 0, shape
        return Sparse(*layouts, self.origin, self.scale, self.entries, shape), Sparse(*axes)

    def __repr__(self) -> str:
        return f"Sparse(shape={self.shape})"


def is_sparse(value: Any) -> bool:
    # Whoever holds such a matrix has imported its module, so jlogit need not.
    scipy, bcoo = sys.modules.get("scipy.sparse"), sys.modules.get("jax.experimental.sparse")
    return (
        isinstance(value, Sparse)
        or (scipy is not None and scipy.issparse(value))
        or (bcoo is not None and isinstance(value, bcoo.BCOO | bcoo.BCSR))
    )


def as_sparse(matrix: Any) -> Sparse:
    """Convert a SciPy sparse matrix or a BCOO array once, for use in many calls or under `jit`.

    Duplicate entries are summed, and the input is not modified. Time and memory are proportional
    to the non-zeros plus the rows plus the columns.

    Examples:
        >>> from scipy import sparse
        >>> as_sparse(sparse.eye(3))
        Sparse(shape=(3, 3))
    """
    if isinstance(matrix, Sparse):
        return matrix
    return jax.device_put(on_host(*stored(*checked_rows(matrix))))


def checked_rows(matrix: Any, *, exact: bool = False) -> tuple[Any, np.dtype]:
    """`to_scipy` of a matrix that is finite and not too large, and the dtype to compute in.

    With `exact`, float64 entries are computed with as they are.
    """
    rows = to_scipy(matrix)
    dtype = float_dtype(as_array("x", rows.data))
    dtype = np.promote_types(dtype, rows.dtype) if exact else dtype
    if rows.nnz >= _MAX_INDEX:
        raise ValueError("x has 2**31 non-zeros or more; split it.")
    bad = np.flatnonzero(~(np.abs(rows.data) <= np.finfo(dtype).max))
    if len(bad):
        row = np.searchsorted(rows.indptr, bad[0], "right") - 1
        raise ValueError(
            f"x[{row}, {rows.indices[bad[0]]}] is {rows.data[bad[0]]}; x must be finite in "
            f"{dtype}, without NaN or inf. Drop or replace such values."
        )
    return rows, dtype


def stored(rows: Any, dtype: np.dtype, largest: Largest = np.asarray) -> tuple[Any, np.ndarray]:
    """A CSR array less the origins of its full columns, in `dtype`; and those origins."""
    origin = _origin(rows, dtype, largest)
    moved, values = np.flatnonzero(origin), rows.data
    if len(moved):
        # What rounding the origin leaves of a constant column would be scaled up like a feature.
        exact, varies = origin.astype(np.float64), np.ones(len(origin), bool)
        rest = (rows[:, moved].toarray() - exact[moved]).astype(dtype)
        varies[moved] = largest(columns.bounds(rest)).sum(0) > 0
        values = (values - exact[rows.indices]) * varies[rows.indices]
    parts = values.astype(dtype, copy=False), rows.indices, rows.indptr
    return type(rows)(parts, rows.shape), origin


def on_host(rows: Any, origin: np.ndarray) -> Sparse:
    """The result of `stored` as a `Sparse` of NumPy arrays."""
    flipped = rows.tocsc()
    scale = columns.typical_sizes(columns.log_sizes(flipped))
    parts: Any = layout.build(rows), layout.build(flipped), origin, scale, _triplets(rows, scale)
    return Sparse(*parts, shape=(int(rows.shape[0]), int(rows.shape[1])))


def to_scipy(matrix: Any) -> Any:
    """Any supported sparse matrix as a SciPy CSR array without duplicates."""
    from scipy import sparse

    if not is_sparse(matrix):
        raise ValueError(
            f"expected a SciPy sparse matrix or a BCOO array, got {type(matrix).__name__}."
        )
    if is_traced(matrix):
        raise ValueError("a BCOO array is traced here; call jlogit.as_sparse on it outside jit.")
    if len(matrix.shape) != 2:
        raise ValueError(f"x has shape {matrix.shape}; expected (rows, features).")
    if matrix.shape[1] > MAX_COLUMNS:
        raise ValueError(
            f"x has {matrix.shape[1]:,} columns, past the limit of {MAX_COLUMNS:,} for a sparse "
            "matrix; drop the empty or rare columns, or hash them into fewer."
        )
    if matrix.shape[0] >= _MAX_INDEX:
        raise ValueError("x has 2**31 rows or more; split it.")
    if isinstance(matrix, Sparse):
        devices.require_local(matrix, "x lies on several hosts, and this call needs it on one.")
        parts = [sparse.coo_array(_entries(part), part.shape) for part in _host_shards(matrix)]
        matrix = sparse.vstack(parts)
    elif not sparse.issparse(matrix):
        matrix = matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix
        matrix = matrix.update_layout(n_batch=0, n_dense=0, on_inefficient=None)
        where, values = (
            np.asarray(matrix.indices),
            np.asarray(matrix.data, float_dtype(matrix.data)),
        )
        # BCOO pads with indices beyond its shape.
        kept = (where < matrix.shape).all(1)
        matrix = sparse.coo_array((values[kept], tuple(where[kept].T)), matrix.shape)
    # Summing duplicates in a narrow integer type would wrap around.
    rows = sparse.csr_array(matrix.astype(np.float64) if matrix.dtype.kind in "iu" else matrix)
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows


def shifted(x: Any, origin: np.ndarray) -> Any:
    """``x - origin`` in float64, for a NumPy array or a SciPy matrix, which stays sparse."""
    if not is_sparse(x):
        return x - origin
    if not origin.any():
        return x.astype(float, copy=False)
    from scipy import sparse

    return x - sparse.csr_array(np.ones((x.shape[0], 1))) @ sparse.csr_array(origin[None])


def _host_shards(matrix: Sparse) -> list[Sparse]:
    if not isinstance(matrix.by_rows, Stacked):
        return [matrix]
    stack = matrix.shards()[0]
    layouts = jax.device_get(stack.by_rows)
    return [
        dataclasses.replace(stack, by_rows=jax.tree.map(operator.itemgetter(i), layouts))
        for i in range(len(layouts.positions))
    ]


def _entries(matrix: Sparse) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    starts, ends, indices, entries = jax.device_get(matrix.by_rows).end_to_end()
    lengths = ends - starts
    slots = np.arange(lengths.sum()) + np.repeat(ends - lengths.cumsum(), lengths)
    rows, places = [np.repeat(np.arange(len(lengths)), lengths)], [indices[slots]]
    values = [entries[slots].astype(np.float64)]
    origin = np.asarray(matrix.origin)
    for j in np.flatnonzero(origin):
        rows.append(np.arange(matrix.shape[0]))
        places.append(np.full(matrix.shape[0], j))
        values.append(np.full(matrix.shape[0], origin[j]))
    return np.concatenate(values), (np.concatenate(rows), np.concatenate(places))


def _origin(rows: Any, dtype: np.dtype, largest: Largest) -> np.ndarray:
    origin = np.zeros(rows.shape[1], dtype)
    has_gap = np.bincount(rows.indices, minlength=rows.shape[1]) < rows.shape[0]
    full = np.flatnonzero(~largest(has_gap))
    if len(full):
        values = rows[:, full].toarray()
        middle = columns.medians(values) if len(values) else np.full(len(full), -np.inf)
        origin[full] = columns.origins(largest(middle), largest(columns.bounds(values)), dtype)
    return origin


def _triplets(rows: Any, scale: np.ndarray) -> Triplets | None:
    count, width = rows.shape
    if width > NARROW:
        return None
    with np.errstate(over="ignore"):
        values = np.minimum((rows.data / scale[rows.indices]) ** 2, np.finfo(scale.dtype).max)
    squares = type(rows)((values, rows.indices, rows.indptr), rows.shape)
    leverage = squares @ (1 / (np.ones(count) @ squares).clip(1)) + 1 / max(count, 1)
    owners: Any = np.repeat(np.arange(count, dtype=np.int32), np.diff(rows.indptr))
    # The device may adopt these arrays, so they must not be the caller's.
    indices, values = rows.indices.astype(np.int32), rows.data.copy()
    return Triplets(owners, indices, values, leverage.astype(scale.dtype))
