"""Reading a source of batches, again and again, as float64 chunks of bounded size."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jlogit import _labels
from jlogit._arrays import as_array, float_dtype
from jlogit._matrix import is_sparse, to_scipy
from jlogit.regression import _inputs
from jlogit.regression._model import class_shape

_CHUNK_ENTRIES = 1 << 21
_CHUNK_ROWS = 1 << 15


@dataclasses.dataclass
class Chunk:
    """Some rows. `x` is a NumPy or CSR array, `y` is canonical and `offset` has classes first."""

    x: Any
    y: np.ndarray
    weight: np.ndarray
    offset: np.ndarray


class Source:
    """The chunks of a user's batches. The first pass checks their values, and later ones their sum.

    Attributes:
        origin: What is taken off the columns, so that those far from zero keep their digits.
        dtype: The precision that `fit` would use for the first batch.
    """

    origin: np.ndarray
    dtype: np.dtype

    def __init__(self, batches: Any, num_classes: int | None, fit_intercept: bool) -> None:
        if isinstance(batches, Iterator):
            raise ValueError(
                "batches is an iterator, which can be read only once; pass a list, or a function "
                "that returns a new iterator."
            )
        self._batches, self._num_classes, self._fit_intercept = batches, num_classes, fit_intercept
        self._is_sparse: bool | None = None
        self._totals: np.ndarray | None = None
        self._negatives: set[bool] = set()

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
            raise ValueError("batches gave other rows than on its first pass; it must not change.")
        if totals[0] == 0:
            raise ValueError("batches has no row of positive weight, so there is nothing to fit.")

    def _chunks(self, batch: Any) -> Iterator[Chunk]:
        if not isinstance(batch, tuple | list) or not 2 <= len(batch) <= 4:
            raise ValueError("expected a tuple (x, y), optionally with sample_weight and offset.")
        x, y, weight, offset = (*batch, None, None)[:4]
        x = to_scipy(x) if is_sparse(x) else _inputs.table(x)
        rows, classes = x.shape[0], class_shape(self._num_classes)
        if rows == 0:
            return
        # Checking a stand-in's shape spares a copy of all the labels.
        y = as_array("y", y)
        _inputs.labels(np.broadcast_to(False, y.shape), (rows,))
        weight = _inputs.weights(weight, (rows,))
        offset = _inputs.offsets(offset, (rows,), self._num_classes)
        offset = np.broadcast_to(0.0 if offset is None else offset, (rows, *classes))
        self._check_kind(x)

        width = x.size // rows + (self._num_classes or 1)
        size = int(np.clip(_CHUNK_ENTRIES // width, 1, _CHUNK_ROWS))
        for start in range(0, rows, size):
            part = slice(start, start + size)
            labels = np.asarray(y[part])
            counts = np.ones(len(labels)) if weight is None else np.asarray(weight[part], float)
            block = x[part].astype(float) if self._is_sparse else np.asarray(x[part]) - self.origin
            if self._totals is None:
                self._check_values(start, block, labels, counts, offset[part])
            yield Chunk(block, labels.astype(float).clip(0), counts, offset[part].T)

    def _check_kind(self, x: Any) -> None:
        if self._is_sparse is None:
            self._is_sparse, self.dtype = is_sparse(x), float_dtype(x)
            self.origin = np.zeros(x.shape[1])
            if self._fit_intercept and not self._is_sparse:
                self.origin = np.nan_to_num(
                    np.median(np.asarray(x[:101], float), 0), posinf=0, neginf=0
                )
        if x.shape[1] != len(self.origin):
            raise ValueError(f"x has {x.shape[1]} features, and the first had {len(self.origin)}.")
        if is_sparse(x) != self._is_sparse:
            raise ValueError("dense and sparse batches are mixed; convert one kind.")

    def _check_values(self, start: int, x: Any, y: Any, weight: Any, offset: Any) -> None:
        # Whether -1 may stand for a negative depends on every batch, so it is checked apart.
        unsigned = y if self._num_classes else np.where(y == -1, 0, y)
        try:
            _inputs.check_finite(*(("x.data", x.data) if self._is_sparse else ("x", x)), self.dtype)
            _inputs.check_non_negative("sample_weight", weight, self.dtype)
            _inputs.check_finite("offset", offset, self.dtype)
            if self._num_classes or not ((unsigned >= 0) & (unsigned <= 1)).all():
                _labels.check_labels(unsigned, self._num_classes)
        except ValueError as error:
            raise ValueError(f"counting from row {start}, {error}" if start else error) from None
        if self._num_classes is None:
            self._negatives.update(np.unique(y[(weight > 0) & (y < 1)] == -1).tolist())
            if len(self._negatives) > 1:
                raise ValueError("y mixes -1 with 0 or proportions. Use 0/1 or -1/+1 throughout.")
