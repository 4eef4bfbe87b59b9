"""Products of the sparse matrix ``M`` that joins a column's groups to the crossed effects.

They meet a symmetric matrix of which only the lower triangle counts. A group with few entries goes
through a list of its pairs of entries, and one with many through the BLAS at full width.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy  # Its subpackages are slow to load, and this way load on first use.

_NUMBERS_AT_ONCE, _PAIRS_AT_ONCE = 1 << 17, 1 << 16
# More pairs than this are listed again at each use, since each takes 16 bytes.
_MOST_KEPT = 1 << 25
# Nanoseconds for a pair that is listed, and for an entry and a pair in the BLAS.
_PER_PAIR, _PER_DENSE_ENTRY, _PER_DENSE_PAIR = 5, 4, 0.05


class _Pairs(NamedTuple):
    """Some entries, each paired with itself and those before it in its group, as CSR rows.

    Attributes:
        rows: The rows of the triangle in which the pairs lie.
        partner: Each pair's earlier entry.
        place: Each pair's place in those rows, flattened.
    """

    entries: np.ndarray
    rows: slice
    starts: np.ndarray
    partner: np.ndarray
    place: np.ndarray

    def matrix(self, values: np.ndarray, columns: np.ndarray, width: int) -> Any:
        return scipy.sparse.csr_array((values, columns, self.starts), (len(self.starts) - 1, width))


class Crossings:
    """The pattern of ``M``, from the sorted `keys` ``group * width + crossed`` of its entries."""

    def __init__(self, keys: np.ndarray, width: int) -> None:
        self.group, self.crossed = np.divmod(keys, max(width, 1))
        self._width, counts = width, np.bincount(self.group)
        full = (_PER_DENSE_ENTRY + _PER_DENSE_PAIR * width) * width
        self._is_dense = (_PER_PAIR * counts * (counts + 1) / 2 > full)[self.group]
        ranks = np.arange(len(keys)) - (np.cumsum(counts) - counts)[self.group]
        self._num_pairs = np.where(self._is_dense, 0, ranks + 1)

    @functools.cached_property
    def _blocks(self) -> list[tuple[np.ndarray, np.ndarray, int]]:
        """The dense groups in blocks: their entries, the entries' places, and the block's rows."""
        entries, width = np.flatnonzero(self._is_dense), self._width
        rows = np.unique(self.group[entries], return_inverse=True)[1]
        each, blocks = max(_NUMBERS_AT_ONCE // width, width), []
        for first in range(0, rows.max(initial=-1) + 1, each):
            part = slice(*np.searchsorted(rows, [first, first + each]))
            own, row = entries[part], rows[part] - first
            blocks.append((own, row * width + self.crossed[own], row[-1] + 1))
        return blocks

    def _spread(self, values: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Each block's entries, their places, and its transpose at full width."""
        for entries, places, count in self._blocks:
            block = np.zeros(count * self._width)
            block[places] = values[entries]
            yield entries, places, block.reshape(count, -1).T

    def _listed(self) -> Iterator[_Pairs]:
        # In this order the pairs go through the triangle row by row, and so stay in cache.
        order = np.argsort(self.crossed, kind="stable")
        ends = np.cumsum(self._num_pairs[order])
        # Each part costs a pass over all entries, so it must outweigh them.
        cuts = np.searchsorted(
            ends, np.arange(0, ends[-1], max(_PAIRS_AT_ONCE, len(ends))), "right"
        )
        for first, last in itertools.pairwise([*cuts, len(ends)]):
            entries = order[first:last]
            counts, rows = self._num_pairs[entries], self.crossed[entries]
            starts = np.append(0, np.cumsum(counts))
            partner = np.repeat(entries + 1 - starts[1:], counts) + np.arange(starts[-1])
            place = np.repeat((rows - rows[0]) * self._width, counts) + self.crossed.take(partner)
            yield _Pairs(entries, slice(rows[0], rows[-1] + 1), starts, partner, place)

    @functools.cached_property
    def _kept(self) -> list[_Pairs] | None:
        return list(self._listed()) if self._num_pairs.sum() <= _MOST_KEPT else None

    def _pairs(self) -> Iterable[_Pairs]:
        return self._listed() if self._kept is None else self._kept

    def subtract_gram(self, lower: np.ndarray, values: np.ndarray) -> None:
        """Take ``M.T @ M`` from the triangle `lower`, where ``M`` has these `values`."""
        for _, _, block in self._spread(values):
            scipy.linalg.blas.dsyrk(-1, block, 1, lower.T, overwrite_c=1)
        for pairs in self._pairs():
            rows = lower[pairs.rows]
            partners = pairs.matrix(values.take(pairs.partner), pairs.place, rows.size)
            rows -= (values[pairs.entries] @ partners).reshape(rows.shape)

    def times(self, values: np.ndarray, lower: np.ndarray) -> np.ndarray:
        """``M`` times the symmetric matrix of that triangle, in the places of ``M``'s entries."""
        # The pairs are read in both orders, which counts the diagonal twice.
        result = -values * lower.diagonal()[self.crossed]
        for pairs in self._pairs():
            found = pairs.matrix(lower[pairs.rows].take(pairs.place), pairs.partner, len(values))
            result[pairs.entries] += found @ values
            result += values[pairs.entries] @ found
        for entries, places, block in self._spread(values):
            result[entries] = scipy.linalg.blas.dsymm(1, lower.T, block).T.take(places)
        return result
