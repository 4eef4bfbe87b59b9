"""Rows of data, dense or sparse: their classes, their products and passes over them in blocks."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jlogit._core import control, devices
from jlogit._core.arrays import einsum, matmul
from jlogit._core.records import record, static
from jlogit._matrix import Sparse

T = TypeVar("T")
Rows = Array | Sparse

_BLOCK_ENTRIES = 1 << 17
_BLOCK_ROWS = (512, 1 << 13)


@record
class Assignment:
    """How much each row counts in each class.

    Attributes:
        weights: One per row if there are `labels`, else one per row and class.
    """

    weights: Float[Array, " rows *classes"]
    labels: Int[Array, " rows"] | None
    count: int = static()

    @property
    def matrix(self) -> Float[Array, "rows classes"]:
        if self.labels is None:
            return self.weights
        return jnp.where(self.labels[:, None] == jnp.arange(self.count), self.weights[:, None], 0)

    @property
    def of_rows(self) -> Float[Array, " rows"]:
        return self.weights.sum(1) if self.labels is None else self.weights

    @property
    def of_classes(self) -> Float[Array, " classes"]:
        return self.matrix.sum(0)


def flat(x: Rows) -> Rows:
    """An array of rows as a table."""
    return x if isinstance(x, Sparse) else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def times(x: Rows, coef: Float[Array, "classes columns"]) -> Float[Array, "rows classes"]:
    """``x @ coef.T``."""
    if not isinstance(x, Sparse):
        return einsum("nd,kd->nk", x, coef)
    return x.by_rows.times(coef.T) + matmul(coef, x.origin.astype(coef.dtype))


def totals(x: Rows, weights: Float[Array, "rows classes"]) -> Float[Array, "classes columns"]:
    """``weights.T @ x``."""
    if not isinstance(x, Sparse):
        return einsum("nk,nd->kd", weights, x)
    return x.by_columns.times(weights).T + weights.sum(0)[:, None] * x.origin.astype(weights.dtype)


def row_sums(x: Rows, function: Callable[[Array], Array]) -> Float[Array, " rows"]:
    """The sum over each row of a function of one entry that is zero at zero."""
    if not isinstance(x, Sparse):
        return function(x).sum(-1)
    mapped = x.by_rows.map_entries(
        lambda values, columns: function(values + x.origin[columns]).astype(x.dtype)
    )
    return mapped.times(jnp.ones(x.shape[1], x.dtype))


def _split(per_row: T, rows: int, width: int) -> T | None:
    """Equal blocks, padded with zeros, that stay in cache; None if one block will do."""
    limit = int(np.clip(_BLOCK_ENTRIES // max(width, 1), *_BLOCK_ROWS))
    if rows <= limit:
        return None
    # A size that divides the rows saves a padded copy of them.
    size = next((size for size in range(limit, limit // 4, -1) if rows % size == 0), limit)
    count = -(-rows // size)

    def blocks(values: Array) -> Array:
        padding = [(0, count * size - rows)] + [(0, 0)] * (values.ndim - 1)
        return jnp.pad(values, padding).reshape(count, size, *values.shape[1:])

    return jax.tree.map(blocks, per_row)


def map_blocks(function: Callable[[Rows, Any], T], x: Rows, y: Any, width: int) -> T:
    """``function(x, y)`` for a function of each row whose temporaries are `width` wide."""

    def of_shard(x: Array, y: Any) -> T:
        blocks = _split((x, y), len(x), width)
        if blocks is None:
            return function(x, y)
        parts = lax.map(lambda block: function(*block), blocks)
        return jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:])[: len(x)], parts)

    return function(x, y) if isinstance(x, Sparse) else devices.over_shards(of_shard, x, y)


def fold_blocks(
    summarise: Callable[[Any, Assignment], T],
    merge: Callable[[T, T], T],
    x: Rows,
    assignment: Assignment,
    width: int,
) -> T:
    """Merge the summaries of blocks, each short enough for a float32 product to be accurate."""

    def of_shard(*rows: Any) -> T:
        blocks = _split(rows, len(rows[0]), width)
        if blocks is None:
            return summarise(*rows)
        shapes = jax.eval_shape(lambda parts: summarise(*member_of(parts, 0)), blocks)
        empty = jax.tree.map(jnp.zeros_like, shapes)
        return control.scan(
            lambda done, part: (merge(done, summarise(*part)), None), empty, blocks
        )[0]

    if isinstance(x, Sparse):
        return summarise(x, assignment)
    return devices.merge_shards(of_shard, merge, x, assignment)


def member_of(stack: T, index: Any) -> T:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], stack)


def stack_of_one(tree: T) -> T:
    return member_of(tree, None)
