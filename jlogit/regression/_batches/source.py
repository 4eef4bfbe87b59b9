"""Reading a source of batches, again and again, as chunks of bounded size."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jlogit import _data
from jlogit._core import checks
from jlogit._core.arrays import as_array, float_dtype, resolution
from jlogit._core.backend import on_host
from jlogit._data import Rows, frames
from jlogit._matrix import columns, is_sparse, shifted, to_scipy
from jlogit._solvers.loss import RowLoss
from jlogit.likelihoods import Likelihood

CHUNK_ENTRIES = 1 << 21
_CHUNK_ROWS = 1 << 15
# L-BFGS holds some fifty numbers for each: 16 GB in float64.
_MAX_PARAMS = 40_000_000


class Survey(NamedTuple):
    """What the first pass learns.

    Attributes:
        origin: What to take off the columns. Far from zero they would look like the intercept.
        sizes: The columns' root mean squares.
        mean_offset: Weighted, with one entry for each score of a row.
    """

    origin: np.ndarray
    sizes: np.ndarray
    class_weights: np.ndarray
    total_weight: float
    num_rows: int
    mean_offset: np.ndarray


class Source:
    """A user's batches as encoded `Rows` of positive weight, whose `x` is a NumPy or CSR array.

    The first pass, `survey`, also checks the values. The user's code runs between chunks, so
    nothing iterates under `on_host`.

    Attributes:
        num_features: Of the first batch, which is read at once.
        dtype: The precision that `fit` would use for it.
        is_float64: Whether it has float64's digits, as integers do.
        names: The columns that every frame must have.
    """

    num_features: int
    dtype: np.dtype
    is_float64: bool

    def __init__(
        self, batches: Any, likelihood: Likelihood, fit_intercept: bool, names: frames.Names
    ) -> None:
        if isinstance(batches, Iterator):
            raise ValueError(
                "batches is an iterator, which can be read only once; pass a list, or a function "
                "that returns a new iterator."
            )
        self.likelihood, self.fit_intercept, self.names = likelihood, fit_intercept, names
        self._batches, self._lowest_labels = batches, np.zeros(0)
        self._is_sparse: bool | None = None
        self._checksums: np.ndarray | None = None
        chunks = iter(self)
        first = next(chunks, None)
        if first is None:
            raise ValueError("batches has no row of positive weight, so there is nothing to fit.")
        self._first_pass = itertools.chain([first], chunks)

    @property
    def num_params(self) -> int:
        width, likelihood = self.num_features + self.fit_intercept, self.likelihood
        return width * math.prod(likelihood.coef_shape) + likelihood.num_shared

    def survey(self) -> Survey:
        classes, count, total = np.zeros(self.likelihood.num_outcomes or 0), 0, 0.0
        offsets, (sums, squares) = np.zeros(()), np.zeros((2, self.num_features))
        middle: Any = None
        for rows in self._first_pass:
            # Measured from one of its values, a constant column is exactly zero.
            middle = columns.medians(rows.x) if middle is None else middle
            x, weight = shifted(rows.x, middle), rows.weight
            count, total = count + len(weight), total + weight.sum()
            with on_host():
                classes += RowLoss(rows.y, weight, self.likelihood).class_weights()
                offsets = offsets + rows.offset @ weight
                sums, squares = sums + weight @ x, squares + weight @ (x * x)
        mean, variance = middle + sums / total, squares / total - (sums / total) ** 2
        # This centres more columns than `columns.origins`, for the sake of the solvers and not of
        # rounding. Such a column is mostly non-zero, so a sparse matrix stays sparse.
        origin = np.where(self.fit_intercept & (mean**2 > variance), mean, 0)
        return Survey(
            origin, np.sqrt(mean**2 + abs(variance)), classes, total, count, offsets / total
        )

    def __iter__(self) -> Iterator[Rows]:
        checksums = np.zeros(2)
        batches: Any = self._batches() if callable(self._batches) else self._batches
        for index, batch in enumerate(batches):
            try:
                for rows in self._chunks(batch):
                    checksums += rows.weight.sum(), rows.weight @ np.abs(rows.y)
                    yield rows
            except ValueError as error:
                raise ValueError(f"in batch {index}, {error}") from None
        if self._checksums is None:
            self._checksums = checksums
        if not np.allclose(checksums, self._checksums, rtol=1e-9, atol=0):
            raise ValueError(
                "batches gave other rows than on its first pass; it must not change, and a "
                "function must return a new iterator each time."
            )

    def _chunks(self, batch: Any) -> Iterator[Rows]:
        if not isinstance(batch, tuple | list) or not 2 <= len(batch) <= 4:
            raise ValueError(
                "expected a tuple (x, y), optionally with sample_weight and offset. For a single "
                "batch pass [(x, y)]."
            )
        parts: Any = *batch, None, None
        x, y, weight, offset = parts[:4]
        y = as_array("y", frames.ranks(y, self.likelihood))
        if y.shape == (0,) == np.shape(x)[:1]:
            return
        x, likelihood = self._matrix(x), self.likelihood
        weight = np.broadcast_to(1.0, y.shape) if weight is None else weight
        weight = as_array("sample_weight", weight)
        offset = as_array("offset", 0.0 if offset is None else offset)
        # Zeros of the same shapes can be read without a copy of a mapped array.
        _data.read(likelihood, *(np.broadcast_to(0.0, a.shape) for a in (x, y, weight, offset)))
        offset = np.broadcast_to(offset, (len(y), *likelihood.coef_shape))

        width = x.size // len(y) + math.prod(likelihood.score_shape)
        size = int(np.clip(CHUNK_ENTRIES // width, 1, _CHUNK_ROWS))
        for start in range(0, len(y), size):
            part = slice(start, start + size)
            rows = Rows(x[part], np.asarray(y[part]), np.asarray(weight[part]), offset[part])
            if self._checksums is None:
                self._check_values(rows, start)
            if rows.weight.any():
                yield self._encoded(rows)

    def _matrix(self, x: Any) -> Any:
        self.names = frames.agreed(self.names, x, "the model")
        x = x if is_sparse(x) else np.asarray(_data.table(x))
        if self._is_sparse is None:
            self._is_sparse, self.num_features = is_sparse(x), x.shape[-1]
            self.dtype, self.is_float64 = float_dtype(x), resolution(x) == np.finfo(float).eps
            _check_size(self.num_params)
        if x.shape[-1] != self.num_features:
            raise ValueError(
                f"x has {x.shape[-1]} features, and the first had {self.num_features}."
            )
        if is_sparse(x) != self._is_sparse:
            raise ValueError("dense and sparse batches are mixed; convert one kind.")
        return to_scipy(x) if self._is_sparse else x

    @on_host()
    def _encoded(self, rows: Rows) -> Rows:
        """The rows that count, with offsets in the shape of their scores."""
        kept = slice(None) if rows.weight.all() else np.flatnonzero(rows.weight)
        y = self.likelihood.encode(rows.y[kept], np.dtype(float))
        offset: Any = rows.offset[kept].astype(float).T
        x = rows.x if isinstance(kept, slice) else rows.x[kept]
        return Rows(x, y, rows.weight[kept].astype(float), self.likelihood.lift(offset))

    def _check_values(self, rows: Rows, start: int) -> None:
        x, counted, likelihood = rows.x, rows.weight != 0, self.likelihood
        try:
            dense = None if self._is_sparse else x
            Rows(dense, rows.y, rows.weight, rows.offset).raise_cause(likelihood, self.dtype)
            if self._is_sparse:
                checks.finite("x.data", x.data, self.dtype, np.repeat(counted, np.diff(x.indptr)))
        except ValueError as error:
            raise ValueError(f"counting from row {start}, {error}" if start else error) from None
        # Whether -1 may stand for a negative depends on the next lowest label of any batch.
        lowest = self._lowest_labels = np.union1d(self._lowest_labels, rows.y[counted])[:2]
        with on_host():
            if not likelihood.is_label(likelihood.encode(lowest, lowest.dtype)).all():
                raise ValueError(
                    f"y mixes {lowest[0]:g} with {lowest[1]:g}; {likelihood.label_rule}, and every "
                    "batch must write them the same way."
                )


def _check_size(size: int) -> None:
    if size == 0:
        raise ValueError("x has no features and there is no intercept, so there is nothing to fit.")
    if size > _MAX_PARAMS:
        raise ValueError(
            f"{size:,} parameters are past the limit of {_MAX_PARAMS:,}; drop the rare columns, "
            "hash them into fewer, or stream the batches to online.adf with a diagonal prior."
        )
