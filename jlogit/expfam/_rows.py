"""Rows of data, dense or sparse: their classes, their products and passes over them in blocks."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jlogit._core import devices
from jlogit._core.arrays import ArrayLike, einsum
from jlogit._core.records import record, static
from jlogit._matrix import Sparse, over_blocks

T = TypeVar("T")
Table = Array | Sparse

_BLOCK_ENTRIES = 1 << 17
_BLOCK_ROWS = (512, 1 << 13)
# An accelerator takes as many blocks at once as have this many entries.
_GROUP_ENTRIES = 1 << 24
# While it is made, a block's summary takes about this many times its own size.
_PARTS = 8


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


def flat(x: Table) -> Table:
    """An array of rows as a table."""
    return x if isinstance(x, Sparse) else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def times(x: Table, coef: Float[Array, "classes columns"]) -> Float[Array, "rows classes"]:
    """``x @ coef.T``."""
    return x.times(coef.T) if isinstance(x, Sparse) else einsum("nd,kd->nk", x, coef)


def totals(x: Table, weights: Float[Array, "rows classes"]) -> Float[Array, "classes columns"]:
    """``weights.T @ x``."""
    return (
        x.transposed_times(weights).T if isinstance(x, Sparse) else einsum("nk,nd->kd", weights, x)
    )


def row_sums(x: Table, function: Callable[[Array], Array]) -> Float[Array, " rows"]:
    """The sum over each row of a function of one entry that is zero at zero."""
    return x.row_sums(function) if isinstance(x, Sparse) else function(x).sum(-1)


def _block_rows(width: int) -> int:
    """How many rows stay in cache, if the temporaries of each are `width` wide."""
    return int(np.clip(_BLOCK_ENTRIES // max(width, 1), *_BLOCK_ROWS))


def _group_rows(width: int, more_per_block: int = 0) -> int:
    """How many rows to visit at once: a block on a CPU, and several on an accelerator."""
    rows = _block_rows(width)
    count = 1 if devices.is_cpu() else _GROUP_ENTRIES // (rows * max(width, 1) + more_per_block)
    return rows << max(count.bit_length() - 1, 0)


def map_blocks(function: Callable[[Table, Any], T], x: Table, y: ArrayLike, width: int) -> T:
    """``function(x, y)`` for a function of each row whose temporaries are `width` wide."""

    def visit(block: tuple[Array, Any], *_: Any) -> tuple[T, None]:
        return jax.tree.map(jnp.transpose, function(*block)), None

    def of_shard(*rows: Any) -> T:
        return jax.tree.map(jnp.transpose, over_blocks(visit, rows, None, _group_rows(width))[0])

    return function(x, y) if isinstance(x, Sparse) else devices.over_shards(of_shard, x, y)


def fold_blocks(
    summarise: Callable[[Any, Assignment], T],
    merge: Callable[[T, T], T],
    x: Table,
    assignment: Assignment,
    width: int,
) -> T:
    """Merge the summaries of blocks, each short enough for a float32 product to be accurate."""

    def visit(block: tuple[Array, Assignment], _: None, once: Callable) -> tuple[None, T]:
        rows, part = block
        group = rows, dataclasses.replace(part, weights=once(part.weights.T).T)
        levels = (max(len(rows) - 1, 0) // _block_rows(width)).bit_length()
        if not levels:
            return None, summarise(*group)
        spare = (0, -len(rows) % 2**levels)
        group = jax.tree.map(lambda v: jnp.pad(v, [spare, (0, 0)][: v.ndim]), group)
        parts = jax.vmap(summarise)(*devices.split_rows(group, 2**levels))
        for _level in range(levels):
            parts = jax.vmap(merge)(member_of(parts, np.s_[::2]), member_of(parts, np.s_[1::2]))
        return None, member_of(parts, 0)

    def of_shard(*rows: Any) -> T:
        is_grouped = not devices.is_cpu()
        summary = jax.eval_shape(summarise, *member_of(rows, np.s_[:1])) if is_grouped else ()
        entries = _PARTS * sum(leaf.size for leaf in jax.tree.leaves(summary))
        return over_blocks(visit, rows, None, _group_rows(width, entries), merge)[1]

    if isinstance(x, Sparse):
        return summarise(x, assignment)
    return devices.merge_shards(of_shard, merge, x, assignment)


def member_of(stack: T, index: Any) -> T:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], stack)


def stack_of_one(tree: T) -> T:
    return member_of(tree, None)
