"""A stream's rows: reading them, setting bad ones aside, and looping over them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jlogit import _labels
from jlogit._core import control
from jlogit._core.arrays import AnyArray, as_array
from jlogit._core.records import record
from jlogit._matrix import Sparse, is_sparse
from jlogit.bayes._belief import Belief, num_features
from jlogit.online import _sparse
from jlogit.online._sparse import Compressed, Entries
from jlogit.regression import _inputs

Carry = TypeVar("Carry")

# 4 GiB in float32, of which a fit needs several copies.
_MAX_DENSE = 2**30


@record
class Rows:
    """Finite rows of one float dtype.

    Attributes:
        x: The features or, if there are `entries`, each row's first and past-the-last entry.
        y: The share of positives, or the class index.
        weight: Zero for padding. A stream without weights has the integers 0 and 1, which spares
            compiling the rule for heavy rows.
    """

    x: Array
    y: Array
    weight: Array
    offset: Array
    entries: Entries | None = None


def features(x: Any) -> Any:
    """`x` in a form that can enter a jitted call."""
    if type(x) is np.ndarray or not is_sparse(x):
        return numbers("x", x)
    # A call passes over all weights anyway, so a lone row loses nothing by being dense.
    return numbers("x", x.todense()) if len(x.shape) == 1 else _sparse.compressed(x)


def numbers(name: str, value: Any) -> Any:
    """`value` as an array or None. Host integers become floats, as JAX would wrap large ones."""
    if value is None:
        return None
    if type(value) in (int, float, bool):
        return np.array(value, np.float64)
    if type(value) is not np.ndarray or value.dtype.kind not in "biuf":
        value = as_array(name, value)
    is_integer = type(value) is np.ndarray and value.dtype.kind != "f"
    return value.astype(np.float64) if is_integer else value


def is_one_row(x: Any, y: AnyArray) -> bool:
    # The rows of a SciPy matrix keep their first axis.
    return y.ndim == 0 and len(x.shape) > 0 and x.shape[:-1] in ((), (1,))


def as_batch(x: Any, y: AnyArray, weight: Any, offset: Any) -> tuple[Any, Any, Any, Any]:
    """The arguments with an axis of rows, which one row with a scalar label lacks."""
    if not is_one_row(x, y):
        return x, y, weight, offset
    y, weight, offset = jax.tree.map(lambda values: values[None], (y, weight, offset))
    return x[None] if len(x.shape) == 1 else x, y, weight, offset


def cleaned(
    belief: Belief, x: Any, y: AnyArray | None, weight: AnyArray | None, offset: AnyArray | None
) -> tuple[Rows, Bool[Array, " rows"]]:
    """The rows with bad ones turned into padding, and which those were. Bad shapes raise."""
    rows, faults = read(belief, x, y, weight, offset)
    is_bad, counts = functools.reduce(jnp.logical_or, faults.values()), rows.weight != 0
    return masked(rows, counts & ~is_bad), counts & is_bad


def read(
    belief: Belief, x: Any, y: AnyArray | None, weight: AnyArray | None, offset: AnyArray | None
) -> tuple[Rows, dict[str, Bool[Array, " rows"]]]:
    """The rows, bad ones too, and for each argument's name the rows in which it is bad."""
    dtype, entries = belief.loc.dtype, None
    x = _sparse.of(x) if isinstance(x, Sparse) else x
    count, width = x.shape if isinstance(x, Compressed) else _inputs.table(x).shape
    if width != num_features(belief):
        raise ValueError(f"x has {width} features but the prior has {num_features(belief)}.")
    # A row whose squares overflow has a score of infinite variance.
    if isinstance(x, Compressed):
        x, entries, is_finite = _sparse.spans(x, dtype)
    else:
        x = jnp.asarray(x, dtype)
        is_finite = jnp.isfinite((x**2).sum(1))

    weight, offset = (
        _inputs.weights(weight, (count,)),
        _inputs.offsets(offset, (count,), belief.num_classes),
    )
    weight = jnp.ones(count, dtype) if weight is None else jnp.asarray(weight, dtype)
    shape = (count,) if belief.num_classes is None else (count, belief.num_classes)
    offset = jnp.full(shape, 0 if offset is None else offset, dtype)

    labels = jnp.zeros(count) if y is None else jnp.asarray(_inputs.labels(y, (count,)))
    if belief.num_classes is None:
        # Each label is read alone, so that its meaning does not depend on the rest of its batch.
        labels = jnp.where(labels == -1, 0, labels.astype(dtype))
        is_label = (labels >= 0) & (labels <= 1)
    else:
        labels = _labels.class_indices(labels, belief.num_classes)
        is_label = labels >= 0

    return Rows(x, labels, weight, offset, entries), {
        "x": ~is_finite,
        "y": ~is_label,
        "sample_weight": ~(jnp.isfinite(weight) & (weight >= 0)),
        "offset": ~jnp.isfinite(offset).all(tuple(range(1, offset.ndim))),
    }


def per_row(function: Callable[..., Array], rows: Rows, *others: Rows) -> Rows:
    """Apply `function` to each array that has one entry per row."""
    bare = [dataclasses.replace(part, entries=None) for part in (rows, *others)]
    return dataclasses.replace(jax.tree.map(function, *bare), entries=rows.entries)


def masked(rows: Rows, is_kept: Array) -> Rows:
    """`rows` with all that are not kept turned into padding."""

    def mask(values: Array) -> Array:
        return jnp.where(jnp.expand_dims(is_kept, range(is_kept.ndim, values.ndim)), values, 0)

    return per_row(mask, rows)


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
        carry, outputs = scan(step, carry, per_row(batched, rows))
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
        return _sparse.fold(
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
    zeros = jnp.zeros(num_features(belief), belief.loc.dtype)

    def place(x: Array, columns: Array, values: Array) -> Array:
        return x.at[columns].add(values, mode="drop")

    _, x = scan(lambda _, row: (None, fold(place, zeros, row, belief)), None, rows)
    return dataclasses.replace(rows, x=x, entries=None)
