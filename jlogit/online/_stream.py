"""A stream's rows: reading them one at a time or in batches, and looping over them."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jlogit import _data
from jlogit._core import control
from jlogit._core.arrays import AnyArray, ArrayLike, as_array
from jlogit._data import Rows, frames
from jlogit._gaussian.belief import Belief, num_features
from jlogit._matrix import (
    Sparse,
    compressed,
    is_sparse,
)
from jlogit._matrix.compressed import Compressed

Carry = TypeVar("Carry")

# 4 GiB in float32, of which a fit needs several copies.
_MAX_DENSE = 2**30


def features(x: Any) -> Any:
    """`x` in a form that `_padding` takes, which may be the caller's own array."""
    if type(x) is np.ndarray:
        return x if x.dtype.kind == "f" else numbers("x", x)
    if not is_sparse(x):
        return numbers("x", x)
    # A call passes over all weights anyway, so a lone row loses nothing by being dense.
    return numbers("x", x.todense()) if len(x.shape) == 1 else compressed.of_host(x)


def numbers(name: str, value: Any) -> Any:
    """`value` as an array or None.

    A host array is copied, since an update returns before the device has read it. Its integers
    become floats, as JAX would wrap large ones.
    """
    if value is None:
        return None
    if type(value) in (int, float, bool):
        return np.array(value, np.float64)
    if type(value) is not np.ndarray or value.dtype.kind not in "biuf":
        frames.refuse_categories(value)
        value = as_array(name, value)
    if type(value) is not np.ndarray:
        return value
    return value.copy() if value.dtype.kind == "f" else value.astype(np.float64)


def is_one_row(x: Any, y: AnyArray) -> bool:
    # The rows of a SciPy matrix keep their first axis.
    return y.ndim == 0 and len(x.shape) > 0 and x.shape[:-1] in ((), (1,))


def as_batch(x: Any, y: AnyArray, weight: Any, offset: Any) -> tuple[Any, Any, Any, Any]:
    """The arguments with an axis of rows, which one row with a scalar label lacks."""
    if not is_one_row(x, y):
        return x, y, weight, offset
    y, weight, offset = jax.tree.map(lambda values: values[None], (y, weight, offset))
    return x[None] if len(x.shape) == 1 else x, y, weight, offset


def read(
    belief: Belief, x: Any, y: ArrayLike, weight: ArrayLike | None, offset: ArrayLike | None
) -> Rows:
    """The arguments as `Rows`, with a sparse matrix as spans of entries. Bad shapes raise."""
    x = compressed.of_sparse(x) if isinstance(x, Sparse) else x
    x, entries, width = (
        (x.spans, x.entries, x.shape[1]) if isinstance(x, Compressed) else (x, None, None)
    )
    rows = _data.read(belief.likelihood, x, y, weight, offset, has_labels=y is not None)
    if (width := rows.x.shape[1] if width is None else width) != num_features(belief):
        raise ValueError(f"x has {width} features but the prior has {num_features(belief)}.")
    return dataclasses.replace(rows, entries=entries)


def cleaned(
    belief: Belief, x: Any, y: Any, weight: Any, offset: Any
) -> tuple[Rows, Bool[Array, " rows"]]:
    """`Rows.cleaned`. Each label is read alone, so its meaning does not depend on its batch."""
    rows = read(belief, x, y, weight, offset)
    return rows.cleaned(belief.likelihood, belief.loc.dtype, alone=True)


def empty(belief: Belief, count: int) -> Rows:
    """`count` rows of padding."""
    x = jnp.zeros((count, num_features(belief)), belief.loc.dtype)
    return cleaned(belief, x, None, jnp.zeros(count, x.dtype), None)[0]


def scan(
    step: Callable[[Carry, Rows], tuple[Carry, Any]], carry: Carry, rows: Rows
) -> tuple[Carry, Any]:
    """`lax.scan` over the first axis of `rows`."""

    def with_entries(carry: Carry, row: Rows) -> tuple[Carry, Any]:
        return step(carry, dataclasses.replace(row, entries=rows.entries))

    return control.scan(with_entries, carry, dataclasses.replace(rows, entries=None))


def in_batches(
    step: Callable[[Carry, Any], tuple[Carry, Any]], carry: Carry, rows: Rows | tuple, size: int
) -> tuple[Carry, Any]:
    """`scan` over batches of `size` rows, for a `step` whose outputs have one entry per row."""
    count = len(jax.tree.leaves(rows)[0])
    if count <= size:
        return step(carry, rows)
    num_batches = -(-count // size)

    def batched(values: Array) -> Array:
        padding = [(0, num_batches * size - count)] + [(0, 0)] * (values.ndim - 1)
        return jnp.pad(values, padding).reshape(num_batches, size, *values.shape[1:])

    if isinstance(rows, Rows):
        carry, outputs = scan(step, carry, rows.per_row(batched))
    else:
        carry, outputs = control.scan(step, carry, jax.tree.map(batched, rows))
    return carry, jax.tree.map(lambda values: lax.collapse(values, 0, 2)[:count], outputs)


def fold(
    function: Callable[[Carry, Any, Array], Carry], carry: Carry, row: Rows, belief: Belief
) -> Carry:
    """Fold ``function(carry, columns, values)`` over pieces of one row and its intercept's 1.

    A sparse row costs in proportion to its entries. Its unused slots have the value zero and a
    column out of range.
    """
    if row.entries is not None:
        return compressed.fold(
            function, carry, row.x, row.entries, num_features(belief), belief.fit_intercept
        )
    return function(carry, slice(None), jnp.append(row.x, 1) if belief.fit_intercept else row.x)


def squared_norm(row: Rows, belief: Belief) -> Array:
    """That of one row, in which an intercept is one more column."""
    zero = jnp.zeros((), belief.loc.dtype)
    return fold(lambda total, _, values: total + (values**2).sum(), zero, row, belief)


def dense(rows: Rows, belief: Belief) -> Rows:
    if rows.entries is None:
        return rows
    if len(rows.y) * num_features(belief) > _MAX_DENSE:
        raise ValueError(
            f"x would be made dense, and {len(rows.y):,} rows of {num_features(belief):,} features "
            "are past the limit of 2**30 numbers; pass fewer rows at a time."
        )
    _, x = scan(lambda _, row: (None, dense_row(row, belief)), None, rows)
    return dataclasses.replace(rows, x=x, entries=None)


def dense_row(row: Rows, belief: Belief) -> Array:
    if row.entries is None:
        return row.x
    return compressed.dense_row(row.x, row.entries, num_features(belief), belief.loc.dtype)
