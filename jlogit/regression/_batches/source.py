"""Reading a source of batches, again and again, as float64 chunks of bounded size."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jlogit import _data
from jlogit._core import checks
from jlogit._core.arrays import as_array, float_dtype
from jlogit._matrix import is_sparse, shifted, to_scipy

_CHUNK_ENTRIES = 1 << 21
_CHUNK_ROWS = 1 << 15


@dataclasses.dataclass
class Chunk:
    """Some rows. `x` is a NumPy or CSR array, `y` is canonical and `offset` has classes first."""

    x: Any
    y: np.ndarray
    weight: np.ndarray
    offset: np.ndarray


@dataclasses.dataclass(frozen=True)
class Survey:
    """What the first pass learns.

    Attributes:
        origin: What to take off the columns. Far from zero they would look like the intercept.
        classes: The weight of each class.
        mean_weight: Over the rows that count.
        mean_offset: Weighted, with one entry for each score of a row.
    """

    origin: np.ndarray
    classes: np.ndarray
    mean_weight: float
    mean_offset: np.ndarray


class Source:
    """The chunks of a user's batches. The first pass, `survey`, also checks their values.

    Attributes:
        num_features: Of the first batch, which is read at once.
        dtype: The precision that `fit` would use for it.
    """

    num_features: int
    dtype: np.dtype

    def __init__(self, batches: Any, likelihood: Any) -> None:
        self.likelihood, num_classes = likelihood, likelihood.num_classes
        if isinstance(batches, Iterator):
            raise ValueError(
                "batches is an iterator, which can be read only once; pass a list, or a function "
                "that returns a new iterator."
            )
        self._batches, self._num_classes = batches, num_classes
        self._is_sparse: bool | None = None
        self._totals: np.ndarray | None = None
        self._negatives: set[bool] = set()
        chunks = iter(self)
        first = next(chunks, None)
        if first is None:
            raise ValueError("batches has no row of positive weight, so there is nothing to fit.")
        self._first_pass = itertools.chain([first], chunks)

    def survey(self, fit_intercept: bool) -> Survey:
        classes = np.zeros(self._num_classes or 2)
        count = offsets = sums = squares = 0
        first_row = None
        for chunk in self._first_pass:
            if first_row is None:
                first_row = _reference_row(chunk)
            y, weight = chunk.y, chunk.weight
            count += np.count_nonzero(weight)
            offsets += chunk.offset @ weight
            if self._num_classes is None:
                classes += weight @ (1 - y), weight @ y
            else:
                classes += np.bincount(y.astype(int), weight, self._num_classes)
            x = shifted(chunk.x, first_row)
            sums, squares = sums + weight @ x, squares + weight @ (x * x)
        total = classes.sum()
        mean, variance = first_row + sums / total, squares / total - (sums / total) ** 2
        # Such a column is mostly non-zero, so a sparse matrix stays sparse.
        origin = np.where(fit_intercept & (mean**2 > variance), mean, 0)
        return Survey(origin, classes, total / count, offsets / total)

    def __iter__(self) -> Iterator[Chunk]:
        totals = np.zeros(2)
        batches: Any = self._batches() if callable(self._batches) else self._batches
        for index, batch in enumerate(batches):
            try:
                for chunk in self._chunks(batch):
                    totals += chunk.weight.sum(), chunk.weight @ chunk.y
                    yield chunk
            except ValueError as error:
                raise ValueError(f"in batch {index}, {error}") from None
        if self._totals is None:
            self._totals = totals
        if not np.allclose(totals, self._totals, rtol=1e-9, atol=0):
            raise ValueError(
                "batches gave other rows than on its first pass; it must not change, and a "
                "function must return a new iterator each time."
            )

    def _chunks(self, batch: Any) -> Iterator[Chunk]:
        if not isinstance(batch, tuple | list) or not 2 <= len(batch) <= 4:
            raise ValueError(
                "expected a tuple (x, y), optionally with sample_weight and offset. For a single "
                "batch pass [(x, y)]."
            )
        x, y, weight, offset = (*batch, None, None)[:4]
        x, y = to_scipy(x) if is_sparse(x) else as_array("x", x), as_array("y", y)
        if x.shape[:1] == y.shape == (0,):
            return
        self._check_kind(x if is_sparse(x) else _data.table(x))
        rows = x.shape[0]
        _data.labels(_stand_in(y), (rows,), self.likelihood)
        if weight is not None:
            weight = as_array("sample_weight", weight)
            _data.weights(_stand_in(weight), (rows,))
        offset = as_array("offset", 0.0 if offset is None else offset)
        _data.offsets(_stand_in(offset), (rows,), self.likelihood)
        offset = np.broadcast_to(offset, (rows, *self.likelihood.coef_shape))

        width = x.size // rows + (self._num_classes or 1)
        size = int(np.clip(_CHUNK_ENTRIES // width, 1, _CHUNK_ROWS))
        for start in range(0, rows, size):
            part = slice(start, start + size)
            labels, offsets = np.asarray(y[part]), np.asarray(offset[part], float)
            counts = np.ones(len(labels)) if weight is None else np.asarray(weight[part], float)
            block = x[part] if self._is_sparse else np.asarray(x[part])
            if self._totals is None:
                self._check_values(start, block, labels, counts, offsets)
            if counts.any():
                yield Chunk(block, labels.astype(float).clip(0), counts, offsets.T)

    def _check_kind(self, x: Any) -> None:
        if self._is_sparse is None:
            self._is_sparse, self.dtype = is_sparse(x), float_dtype(x)
            self.num_features = x.shape[1]
        if x.shape[1] != self.num_features:
            raise ValueError(f"x has {x.shape[1]} features, and the first had {self.num_features}.")
        if is_sparse(x) != self._is_sparse:
            raise ValueError("dense and sparse batches are mixed; convert one kind.")

    def _check_values(self, start: int, x: Any, y: Any, weight: Any, offset: Any) -> None:
        # Whether -1 may stand for a negative depends on every batch, so it is checked apart.
        unsigned = y if self._num_classes else np.where(y == -1, 0, y)
        try:
            checks.finite(*(("x.data", x.data) if self._is_sparse else ("x", x)), self.dtype)
            checks.non_negative("sample_weight", weight, self.dtype)
            checks.finite("offset", offset, self.dtype)
            if self._num_classes or not ((unsigned >= 0) & (unsigned <= 1)).all():
                self.likelihood.check_labels(unsigned)
        except ValueError as error:
            raise ValueError(f"counting from row {start}, {error}" if start else error) from None
        if self._num_classes is None:
            self._negatives.update(np.unique(y[(weight > 0) & (y < 1)] == -1).tolist())
            if len(self._negatives) > 1:
                raise ValueError("y mixes -1 with 0 or proportions. Use 0/1 or -1/+1 throughout.")


def _reference_row(chunk: Chunk) -> np.ndarray:
    """A row from which to measure the columns, so that a constant one is exactly zero."""
    # Shifting a column that is mostly zero would fill a sparse matrix.
    is_filled = chunk.weight @ (chunk.x != 0) > chunk.weight.sum() / 2
    return np.ones(1) @ chunk.x[[chunk.weight.argmax()]] * is_filled


def _stand_in(values: Any) -> np.ndarray:
    """Zeros of the same shape, which can be checked without a copy of a mapped array."""
    return np.broadcast_to(0.0, values.shape)
