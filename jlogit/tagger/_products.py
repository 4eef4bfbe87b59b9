"""From weights to the tokens' scores, and from the scores' gradient back to the weights.

An attribute that occurs often and with many labels gets a row in a small dense table, and each of
its occurrences moves a whole row at once. The long tail of attributes has one or two labels each,
and moves single numbers.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import sparse

from jlogit._core.buckets import bucket
from jlogit._core.records import record
from jlogit._matrix.layout import gather

# A row of up to _WIDEST entries is summed in one go, and longer ones in pieces.
_WIDEST, _PIECE = 32, 16
# In units of the cost of one scattered number, for each label: an occurrence, and a table row.
_OCCURRENCE_COST, _ROW_COST = 1 / 16, 1.0
# A scattered number costs as much as this many in a row, and every step pays for the padding.
_SINGLE_COST, _LEAST = 16, 256
# One line of the cache, so that the streams of a gather fall in different sets.
_SPARE = 16


def _scatter(sums: Array, indices: Array, terms: Array) -> Array:
    return sums.at[indices].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)


@record
class Pieces:
    """A sparse matrix as pieces of equal width. Padding points to a row of zeros.

    Attributes:
        values: None if all are one.
        owners: Each piece's row, or None if each row is one piece.
    """

    indices: Int[Array, "width pieces"]
    values: Float[Array, "width pieces"] | None
    owners: Int[Array, " pieces"] | None

    def times(self, dense: Array, num_rows: int, power: int = 1) -> Array:
        terms = [gather(dense, indices) for indices in self.indices]
        if self.values is not None:
            terms = [v[:, None] ** power * term for v, term in zip(self.values, terms, strict=True)]
        sums = functools.reduce(jnp.add, terms)
        if self.owners is None:
            return sums
        zeros = jnp.zeros((num_rows, dense.shape[1]), dense.dtype)
        return _scatter(zeros, self.owners, sums)


@record
class Products:
    """The linear map from weights to scores. The last weight is a spare, always zero.

    Attributes:
        table: The weight in each cell of the dense table, whose last row is spare.
        by_position: The table's rows that each position sums.
        by_attribute: The transpose of that.
        cells: For each single number, its place among the flattened scores.
        sources: Its weight.
        values: Its factor, or None if all are one.
    """

    table: Int[Array, "frequent labels"]
    by_position: Pieces
    by_attribute: Pieces
    cells: Int[Array, " singles"]
    sources: Int[Array, " singles"]
    values: Float[Array, " singles"] | None

    def scores(self, weights: Array, num_positions: int) -> Float[Array, "positions labels"]:
        dense = self.by_position.times(gather(weights, self.table), num_positions)
        singles = gather(weights, self.sources)
        singles = singles if self.values is None else singles * self.values
        return _scatter(dense.ravel(), self.cells, singles).reshape(dense.shape)

    def transposed(self, terms: Array, num_weights: int, power: int = 1) -> Array:
        """Each weight's sum of `terms` times its values to `power`. The last term must be zero."""
        table = self.by_attribute.times(terms, len(self.table), power)
        singles = gather(terms.ravel(), self.cells)
        singles = singles if self.values is None else singles * self.values**power
        sums = _scatter(jnp.zeros(num_weights, terms.dtype), self.sources, singles)
        return _scatter(sums, self.table.ravel(), table.ravel())


def num_columns(matrix: Any) -> int:
    return matrix.shape[1]


def with_spare(size: int, width: int = _SINGLE_COST) -> int:
    """A little more than a bucket, so that corpora of about one size share programs."""
    return bucket(max(size, _LEAST), width) + _SPARE


def build(matrix: sparse.csr_array, pairs: sparse.csr_array, width: int, spare: int) -> Products:
    """The products for positions by attributes, on the host. The last position must be empty.

    Args:
        pairs: Attributes by labels. Its entries are the weights, in the order stored.
        width: The number of scores per position.
        spare: The index of the spare weight.
    """
    num_positions, num_attributes = len(matrix.indptr) - 1, num_columns(matrix)
    is_binary = bool((matrix.data == 1).all())
    labels_per = np.diff(pairs.indptr)
    counts = np.bincount(matrix.indices, minlength=num_attributes)
    is_frequent = counts * (labels_per - width * _OCCURRENCE_COST) > width * _ROW_COST
    frequent, rare = np.flatnonzero(is_frequent), np.flatnonzero(~is_frequent)

    numbers = np.arange(1, pairs.nnz + 1, dtype=np.int32)
    numbered = sparse.csr_array((numbers, pairs.indices, pairs.indptr), (num_attributes, width))
    table = np.full((with_spare(len(frequent), width * _SINGLE_COST), width), spare, np.int32)
    chosen = numbered[frequent].toarray()
    table[: len(frequent)] = np.where(chosen, chosen - 1, spare)
    dense = matrix[:, frequent]
    by_position = _pieces(dense, len(table) - 1, is_binary, in_pieces=False)
    by_attribute = _pieces(dense.tocsc(), num_positions - 1, is_binary, in_pieces=True)

    rest = matrix[:, rare].tocoo()
    found = numbered[rare[rest.col]]
    repeats = np.diff(found.indptr)

    def padded(values: np.ndarray, filler: float) -> np.ndarray:
        return np.pad(values, (0, with_spare(len(values)) - len(values)), constant_values=filler)

    cells = np.repeat(rest.row.astype(np.int32) * np.int32(width), repeats) + found.indices
    values = None if is_binary else padded(np.repeat(rest.data, repeats), 0)
    singles = padded(cells.astype(np.int32), 0), padded(found.data - 1, spare), values
    return jax.device_put(Products(table, by_position, by_attribute, *singles))  # type: ignore


def _pieces(
    compressed: sparse.csr_array | sparse.csc_array,
    filler: int,
    is_binary: bool,
    *,
    in_pieces: bool,
) -> Pieces:
    """The rows of a CSR matrix or the columns of a CSC one."""
    starts, lengths = compressed.indptr[:-1], np.diff(compressed.indptr)
    width, owners = int(lengths.max(initial=1)), None
    if in_pieces or width > _WIDEST:
        width, counts = _PIECE, -(-lengths // _PIECE)
        owners = np.repeat(np.arange(len(lengths), dtype=np.int32), counts)
        skipped = _PIECE * (np.arange(len(owners)) - np.repeat(counts.cumsum() - counts, counts))
        starts, lengths = starts[owners] + skipped, np.minimum(lengths[owners] - skipped, _PIECE)
        # Pieces that read the same stretch of memory run one after another.
        order = np.argsort(compressed.indices[starts + lengths // 2]) if in_pieces else slice(None)
        extra = 0, with_spare(len(owners), _PIECE * _SINGLE_COST) - len(owners)
        starts, lengths, owners = (np.pad(part[order], extra) for part in (starts, lengths, owners))

    def slots(values: np.ndarray, filler: float) -> np.ndarray:
        values = np.append(values, np.array(filler, values.dtype))
        result = np.empty((width, len(starts)), values.dtype)
        for slot in range(width):
            values.take(np.where(slot < lengths, starts + slot, -1), out=result[slot], mode="wrap")
        return result

    indices = slots(compressed.indices.astype(np.int32, copy=False), filler)
    return Pieces(indices, None if is_binary else slots(compressed.data, 0), owners)  # type: ignore
