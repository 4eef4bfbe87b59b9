"""Sparse rows stored for multiplication by gathers alone.

Rows of similar length share a bucket and are padded to its width, and the product is one gather
per slot. On a CPU that is several times as fast as a scatter or as a gather followed by a sum.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jlogit._core import devices
from jlogit._core.records import record, static

# Longer rows are cut into pieces of the last width.
WIDTHS = (1, 2, 4, 8, 16)
_PIECES_PER_RUN = 256
LANES = 16
_PIECES_AT_ONCE = 256 * LANES


@record
class Bucket:
    """Pieces of one width, in tiles whose slots each fill a cache line.

    A product then reads two streams of memory, and not two for each slot, which no CPU prefetches.

    Attributes:
        tails: Only if every entry is 1. A product then adds all slots without reading their
            values, and this factor on the last takes out the padding, which repeats it.
    """

    indices: Int[Array, "tiles width lanes"]
    values: Float[Array, "tiles width lanes"]
    size: int = static()
    tails: Float[Array, "tiles lanes"] | None = None

    @staticmethod
    def of_tiles(indices: Any, values: Any, size: int, is_unit: bool) -> "Bucket":
        tails = values.sum(1) - (values.shape[1] - 1) if is_unit else None
        return Bucket(indices, values, size, tails)

    def untiled(self) -> tuple[Any, Any]:
        """The indices and values, of shape ``(width, pieces)``."""
        indices, values = (
            part.swapaxes(0, 1).reshape(part.shape[1], -1)[:, : self.size]
            for part in (self.indices, self.values)
        )
        return indices, values

    def sums(self, dense: Array) -> Float[Array, " pieces *classes"]:
        def times(factors: Array, term: Array) -> Array:
            return jnp.expand_dims(factors.astype(term.dtype), range(2, term.ndim)) * term

        terms = [gather(dense, self.indices[:, k]) for k in range(self.indices.shape[1])]
        if self.tails is None:
            terms = [times(self.values[:, k], term) for k, term in enumerate(terms)]
        else:
            terms[-1] = times(self.tails, terms[-1])
        return lax.collapse(functools.reduce(jnp.add, terms), 0, 2)[: self.size]


@record
class Layout:
    """A sparse matrix by rows.

    Attributes:
        buckets: The last holds the pieces of the long rows, if there are any.
        runs: For each such piece, the run of pieces it is summed into.
        owners: For each run, its long row. Two levels keep a sum of millions accurate.
        positions: Where each row's sum stands among the buckets' sums, after a leading zero.
    """

    buckets: tuple[Bucket, ...]
    runs: Int[Array, " pieces"]
    owners: Int[Array, " runs"]
    positions: Int[Array, " rows"]
    num_long: int = static()

    @property
    def num_sums(self) -> int:
        """How many `positions` there can be."""
        short = self.buckets[:-1] if self.num_long else self.buckets
        return 1 + sum(bucket.size for bucket in short) + self.num_long

    @property
    def num_single(self) -> int:
        """The size of the first bucket, if that holds the rows of one entry; else 0."""
        return sum(bucket.size for bucket in self.buckets[:1] if bucket.values.shape[-2] == 1)

    def times(self, dense: Float[Array, " columns *classes"]) -> Float[Array, " rows *classes"]:
        sums = [jnp.zeros((1, *dense.shape[1:]), dense.dtype)]
        sums += [bucket.sums(dense) for bucket in self.buckets]
        if self.num_long:
            for groups, count in ((self.runs, len(self.owners)), (self.owners, self.num_long)):
                sums[-1] = jax.ops.segment_sum(sums[-1], groups, count, mode="promise_in_bounds")
        return gather(join(sums, 0), self.positions)

    def mapped(self, function: Callable[[Bucket], Bucket]) -> "Layout":
        return dataclasses.replace(self, buckets=tuple(map(function, self.buckets)))

    def map_entries(self, function: Callable[[Array, Array], Array]) -> "Layout":
        """The matrix with ``function(value, column)`` in place of each stored value."""

        def of_bucket(bucket: Bucket) -> Bucket:
            # A padding slot repeats the index before it.
            is_entry = jnp.diff(bucket.indices, axis=1, prepend=-1) != 0
            values = jnp.where(is_entry, function(bucket.values, bucket.indices), 0)
            return Bucket(bucket.indices, values, bucket.size)

        return self.mapped(of_bucket)

    def end_to_end(self) -> tuple[Any, Any, Any, Any]:
        """Each row's first and past-the-last slot, then all slots' columns and values.

        Padding slots have the value zero. A layout on the host gives NumPy arrays.
        """
        xp = self.positions.__array_namespace__()
        # Empty rows point at the leading sum, whose span is empty.
        starts, columns, values = [xp.ones(1, int)], [xp.zeros(1, int)], [xp.zeros(1, np.float32)]
        filled = 1
        for bucket in self.buckets:
            indices, entries = bucket.untiled()
            pieces = xp.arange(bucket.size)
            if self.num_long and bucket is self.buckets[-1]:
                # A long row's pieces lie scattered among the others'.
                owners = self.owners[self.runs]
                order = xp.argsort(owners, stable=True)
                indices, entries = indices[:, order], entries[:, order]
                pieces = xp.searchsorted(owners[order], xp.arange(self.num_long))
            starts.append(filled + len(indices) * pieces)
            columns.append(indices.T.ravel())
            values.append(entries.T.ravel())
            filled += indices.size
        ends = xp.concatenate([*starts, xp.asarray([filled])])
        spans = ends[self.positions], ends[self.positions + 1]
        return *spans, xp.concatenate(columns), xp.concatenate(values)

    def squared(self, factor: Array | float = 1) -> "Layout":
        """The squares of `factor` times the entries. If all entries are 1, so must it be."""
        return self.mapped(lambda b: dataclasses.replace(b, values=(factor * b.values) ** 2))

    def renumbered(self, columns: Int[Array, " columns"]) -> "Layout":
        """The matrix with each column moved to the place that `columns` gives it."""
        return self.mapped(lambda b: dataclasses.replace(b, indices=gather(columns, b.indices)))

    def selected(self, rows: Int[Array, " kept"]) -> "Layout":
        """The given rows. One that is out of range is empty."""
        positions = self.positions.at[..., rows].get(mode="fill", fill_value=0)
        count, single = len(rows), self.num_single
        if positions.ndim > 1 or single < 2 * count:
            return dataclasses.replace(self, positions=positions)
        # Most sums would be those of unwanted rows with one entry, so that bucket is made anew.
        first = self.buckets[0]
        pieces = jnp.pad(positions - 1, (0, -count % LANES)).reshape(-1, 1, LANES)
        indices, values = (
            jnp.take(part.ravel(), pieces, mode="clip") for part in (first.indices, first.values)
        )
        first = Bucket.of_tiles(indices, values, count, is_unit=first.tails is not None)
        own = jnp.where(positions > 0, 1 + jnp.arange(count, dtype=positions.dtype), 0)
        positions = jnp.where(positions > single, positions - single + count, own)
        return dataclasses.replace(self, buckets=(first, *self.buckets[1:]), positions=positions)


@record
class Stacked(Layout):
    """The layouts of equal shards of the data, stacked along a first axis of every leaf.

    Attributes:
        is_transposed: Whether the shards stand side by side, and not one above the other.
    """

    is_transposed: bool = static()

    @property
    def shards(self) -> Layout:
        return Layout(self.buckets, self.runs, self.owners, self.positions, self.num_long)

    def times(self, dense: Array) -> Array:
        if self.is_transposed:
            parts = devices.split_rows(dense, len(self.positions))
            return jax.vmap(Layout.times)(self.shards, parts).sum(0)
        # With a copy for each shard, a gradient sends one sum and not one for every slot.
        copies = jnp.broadcast_to(dense, (len(self.positions), *dense.shape))
        return lax.collapse(jax.vmap(Layout.times)(self.shards, copies), 0, 2)

    def mapped(self, function: Callable[[Bucket], Bucket]) -> Layout:
        return super().mapped(jax.vmap(function))


def gather(values: Array, indices: Array) -> Array:
    return values.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _bucket(
    compressed: Any, starts: np.ndarray, ends: np.ndarray, width: int, is_unit: bool
) -> Bucket:
    """The pieces from `starts`, a few thousand at a time so that the work stays in cache."""
    steps = np.arange(min(width, (ends - starts).max()))
    shape = -(-len(starts) // LANES), len(steps), LANES
    indices, values = np.empty(shape, np.int32), np.empty(shape, compressed.data.dtype)
    for first in range(0, len(starts), _PIECES_AT_ONCE):
        block = slice(first, first + _PIECES_AT_ONCE)
        tiles = slice(block.start // LANES, block.stop // LANES)
        slots, last = starts[block, None] + steps, ends[block, None] - 1
        # Padding repeats a row's last index with value zero, so it reads nothing foreign.
        source = np.minimum(slots, last)
        indices[tiles] = to_tiles(compressed.indices.take(source))
        values[tiles] = to_tiles(compressed.data.take(source) * (slots <= last))
    return Bucket.of_tiles(indices, values, len(starts), is_unit)


def join(parts: list[Array], axis: int) -> Array:
    """Concatenate. XLA would fuse its own form into the next loop, with a branch per element."""
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    joined, start = jnp.zeros(shape, parts[0].dtype), 0
    for part in parts:
        joined = lax.dynamic_update_slice_in_dim(joined, part, start, axis)
        start += part.shape[axis]
    return joined


def to_tiles(pieces: Shaped[np.ndarray, "pieces width"]) -> Shaped[np.ndarray, "tiles width lanes"]:
    padded = np.pad(pieces, ((0, -len(pieces) % LANES), (0, 0)))
    return padded.reshape(-1, LANES, pieces.shape[1]).swapaxes(1, 2)


def build(compressed: Any) -> Layout:
    """The layout, on the host, of the rows of a CSR matrix or the columns of a CSC one."""
    starts, lengths = compressed.indptr[:-1], np.diff(compressed.indptr)
    positions, buckets, filled = np.zeros(len(lengths), np.int32), [], 1
    is_unit = bool((compressed.data == 1).all())

    def add(rows: np.ndarray, starts: np.ndarray, ends: np.ndarray, width: int) -> None:
        nonlocal filled
        if len(rows):
            buckets.append(_bucket(compressed, starts, ends, width, is_unit))
            positions[rows] = filled + np.arange(len(rows))
            filled += len(rows)

    for low, high in zip((0, *WIDTHS), WIDTHS, strict=False):
        rows = np.flatnonzero((lengths > low) & (lengths <= high))
        add(rows, starts[rows], starts[rows] + lengths[rows], high)

    width = WIDTHS[-1]
    rows = np.flatnonzero(lengths > width)
    counts = -(-lengths[rows] // width)
    owner = np.repeat(np.arange(len(rows), dtype=np.int32), counts)
    rank = np.arange(len(owner)) - np.repeat(np.cumsum(counts) - counts, counts)
    first = starts[rows][owner] + width * rank
    # Pieces that read the same stretch of the dense operand go together, so it stays in cache.
    order = np.argsort(compressed.indices[first] >> 6, kind="stable")
    add(rows, first[order], (starts + lengths)[rows][owner[order]], width)
    opens_run = rank % _PIECES_PER_RUN == 0
    runs = (np.cumsum(opens_run, dtype=np.int32) - 1)[order]
    rest: Any = runs, owner[opens_run], positions
    return Layout(tuple(buckets), *rest, num_long=len(rows))
