"""Sparse rows laid end to end, so that a loop can visit one row's entries and no others."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jlogit._core import buckets, control
from jlogit._core.arrays import AnyArray, as_array
from jlogit._core.records import record, static
from jlogit._matrix.layout import Stacked
from jlogit._matrix.sparse import Sparse, to_scipy

Carry = TypeVar("Carry")

_PIECE = 32


@record
class Entries:
    columns: AnyArray
    values: AnyArray

    def checked(
        self, spans: AnyArray, dtype: np.dtype
    ) -> tuple[Int[Array, "rows 2"], "Entries", Bool[Array, " rows"]]:
        """The spans and the entries in `dtype`, and which rows have finite squares."""
        ends, values = jnp.asarray(spans, jnp.int32), jnp.asarray(self.values, dtype)
        is_bad = ~jnp.isfinite(values**2)
        num_bad = jnp.cumulative_sum(is_bad, dtype=jnp.int32, include_initial=True)
        entries = Entries(jnp.asarray(self.columns, jnp.int32), values)
        return ends, entries, num_bad[ends[:, 0]] == num_bad[ends[:, 1]]


@record
class Compressed:
    """Row ``i`` is the entries from ``spans[i, 0]`` up to ``spans[i, 1]``."""

    spans: AnyArray
    entries: Entries
    shape: tuple[int, int] = static()


def of_host(matrix: Any) -> Compressed | Sparse:
    """A sparse matrix as a pytree. Unlike `as_sparse` this lets a NaN pass, to be reported."""
    if isinstance(matrix, Sparse) and not buckets.may_pad(matrix):
        return matrix
    rows = to_scipy(matrix)
    if rows.shape[1] >= 2**30:
        raise ValueError("x has 2**30 columns or more; hash them into fewer.")
    if max(rows.shape[0], rows.nnz) >= 2**30:
        raise ValueError("x has 2**30 rows or non-zeros or more; pass fewer rows at a time.")
    # Batches differ in their number of entries. Rounding it up spares most compilations.
    room = buckets.bucket(max(int(rows.nnz), 2 * _PIECE))
    values = as_array("x", rows.data)
    entries = Entries(np.zeros(room, np.int32), np.zeros(room, values.dtype))
    entries.columns[: rows.nnz], entries.values[: rows.nnz] = rows.indices, values
    ends = np.column_stack([rows.indptr[:-1], rows.indptr[1:]]).astype(np.int32)
    return Compressed(ends, entries, (int(rows.shape[0]), int(rows.shape[1])))


def of_sparse(matrix: Sparse) -> Compressed:
    """The rows of an `as_sparse` matrix, which may be traced."""
    if isinstance(matrix.by_rows, Stacked):
        raise ValueError(
            "x is sharded, and a learner takes rows in order on one device; pass the matrix as it "
            "was before shard_rows."
        )
    layout = matrix.by_rows.map_entries(lambda values, columns: values + matrix.origin[columns])
    starts, ends, *entries = layout.end_to_end()
    return Compressed(jnp.column_stack([starts, ends]), Entries(*entries), matrix.shape)


def fold(
    function: Callable[[Carry, Array, Array], Carry],
    carry: Carry,
    span: Int[Array, " 2"],
    entries: Entries,
    num_features: int,
    has_intercept: bool,
) -> Carry:
    """Fold ``function(carry, columns, values)`` over pieces of one row and its intercept's 1."""

    def visit(piece: Array, carry: Carry) -> Carry:
        slots = span[0] + _PIECE * piece + jnp.arange(_PIECE, dtype=jnp.int32)
        is_entry, is_intercept = slots < span[1], (slots == span[1]) & has_intercept
        values = jnp.where(is_entry, jnp.take(entries.values, slots, mode="clip"), is_intercept)
        columns = jnp.where(is_entry, jnp.take(entries.columns, slots, mode="clip"), num_features)
        return function(carry, jnp.where(values != 0, columns, num_features + 1), values)

    return control.fori_loop(0, -((span[0] - span[1] - has_intercept) // _PIECE), visit, carry)


def dense_row(span: Int[Array, " 2"], entries: Entries, width: int, dtype: np.dtype) -> Array:
    def place(x: Array, columns: Array, values: Array) -> Array:
        return x.at[columns].add(values.astype(dtype), mode="drop")

    return fold(place, jnp.zeros(width, dtype), span, entries, width, False)
