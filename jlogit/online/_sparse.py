"""Sparse rows laid end to end, so that a loop can visit one row's entries and no others."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from jlogit._arrays import AnyArray, as_array, record, static
from jlogit._matrix import Sparse, to_scipy
from jlogit._matrix.layout import Stacked

Carry = TypeVar("Carry")

_PIECE = 32


@record
class Entries:
    columns: AnyArray
    values: AnyArray


@record
class Compressed:
    """Row ``i`` is the entries from ``spans[i, 0]`` up to ``spans[i, 1]``."""

    spans: AnyArray
    entries: Entries
    shape: tuple[int, int] = static()


def compressed(matrix: Any) -> Compressed | Sparse:
    """A sparse matrix as a pytree. Unlike `as_sparse` this lets a NaN pass, to be reported."""
    if isinstance(matrix, Sparse):
        return matrix
    rows = to_scipy(matrix)
    if max(*rows.shape, rows.nnz) >= 2**30:
        raise ValueError("x has 2**30 rows, columns or non-zeros or more; split it.")
    # Batches differ in their number of entries. Rounding it up spares most compilations.
    room = max(1 << int(rows.nnz).bit_length(), 2 * _PIECE)
    values = as_array("x", rows.data)
    entries = Entries(np.zeros(room, np.int32), np.zeros(room, values.dtype))
    entries.columns[: rows.nnz], entries.values[: rows.nnz] = rows.indices, values
    ends = np.column_stack([rows.indptr[:-1], rows.indptr[1:]]).astype(np.int32)
    return Compressed(ends, entries, (int(rows.shape[0]), int(rows.shape[1])))


def of(matrix: Sparse) -> Compressed:
    """The rows of an `as_sparse` matrix, which may be traced."""
    layout, filled = matrix.by_rows, 1
    if isinstance(layout, Stacked):
        raise ValueError("x is sharded, and a learner takes rows in order on one device.")
    starts, columns, values = [jnp.ones(1, int)], [jnp.zeros(1, int)], [jnp.zeros(1, matrix.dtype)]
    for bucket in layout.buckets:
        indices, entries = bucket.untiled()
        width, count = indices.shape
        pieces = jnp.arange(count)
        if layout.num_long and bucket is layout.buckets[-1]:
            # The layout scatters a long row's pieces among the others'.
            owners = layout.owners[layout.runs]
            order = jnp.argsort(owners, stable=True)
            indices, entries = indices[:, order], entries[:, order]
            pieces = jnp.searchsorted(owners[order], jnp.arange(layout.num_long))
        # The layout pads a row by repeating its last column.
        is_entry = jnp.diff(indices, axis=0, prepend=-1) != 0
        starts.append(filled + width * pieces)
        columns.append(indices.T.ravel())
        values.append((entries + is_entry * matrix.origin[indices]).T.ravel())
        filled += width * count
    ends = jnp.concatenate([*starts, jnp.array([filled])])
    return Compressed(
        jnp.column_stack([ends[layout.positions], ends[layout.positions + 1]]),
        Entries(jnp.concatenate(columns), jnp.concatenate(values)),
        matrix.shape,
    )


def spans(
    matrix: Compressed, dtype: np.dtype
) -> tuple[Int[Array, "rows 2"], Entries, Bool[Array, " rows"]]:
    """The matrix's spans and entries in `dtype`, and which rows have finite squares."""
    ends, values = jnp.asarray(matrix.spans, jnp.int32), jnp.asarray(matrix.entries.values, dtype)
    num_bad = jnp.cumulative_sum(~jnp.isfinite(values**2), dtype=jnp.int32, include_initial=True)
    entries = Entries(jnp.asarray(matrix.entries.columns, jnp.int32), values)
    return ends, entries, num_bad[ends[:, 0]] == num_bad[ends[:, 1]]


def fold(
    function: Callable[[Carry, Array, Array], Carry],
    carry: Carry,
    span: Int[Array, " 2"],
    entries: Entries,
    num_features: int,
    has_intercept: bool,
) -> Carry:
    """See `_rows.fold`."""

    def visit(piece: Array, carry: Carry) -> Carry:
        slots = span[0] + _PIECE * piece + jnp.arange(_PIECE, dtype=jnp.int32)
        is_entry, is_intercept = slots < span[1], (slots == span[1]) & has_intercept
        values = jnp.where(is_entry, jnp.take(entries.values, slots, mode="clip"), is_intercept)
        columns = jnp.where(is_entry, jnp.take(entries.columns, slots, mode="clip"), num_features)
        return function(carry, jnp.where(values != 0, columns, num_features + 1), values)

    return lax.fori_loop(0, -((span[0] - span[1] - has_intercept) // _PIECE), visit, carry)
