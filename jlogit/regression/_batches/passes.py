"""One pass over the data: the summed loss and its derivatives, in float64.

The rows arrive in host memory and are used once, so everything stays on the host.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from jlogit._core.backend import on_host
from jlogit._data import Rows
from jlogit._matrix import Dense, WithShared, columns, shifted
from jlogit._solvers.loss import RowLoss
from jlogit.regression._batches.source import CHUNK_ENTRIES, Source, Survey
from jlogit.regression._coordinates import Coordinates


@dataclasses.dataclass
class Sums:
    """Over all rows, at `params`.

    Attributes:
        diagonal: The Hessian's, in the shape of `params`.
        hessian: Of the flattened parameters, if it was asked for.
        largest: The largest change of a score that the last step made.
        retreat: The largest part of such a change that went against a label.
    """

    params: np.ndarray
    loss: float
    gradient: np.ndarray
    diagonal: np.ndarray
    hessian: np.ndarray | None
    largest: float = 0.0
    retreat: float = 0.0


@dataclasses.dataclass
class Passes:
    """The passes over a source, and the layout of the parameters.

    Attributes:
        coordinates: They centre the columns, and do not scale them.
        has_hessian: Whether a pass forms the whole Hessian, or only its diagonal.
    """

    source: Source
    survey: Survey
    coordinates: Coordinates
    has_hessian: bool

    def evaluate(self, params: np.ndarray, step: np.ndarray | None = None) -> Sums:
        """The sums at `params`, which were reached by `step`."""
        hessian = np.zeros((params.size, params.size)) if self.has_hessian else None
        sums = Sums(params, 0.0, np.zeros_like(params), np.zeros_like(params), hessian)
        for rows in self.source:
            self._add(sums, rows, step)
        if hessian is not None:
            sums.diagonal = np.diag(hessian).reshape(params.shape)
        return sums

    @on_host()
    def _add(self, sums: Sums, rows: Rows, step: np.ndarray | None) -> None:
        likelihood = self.source.likelihood
        loss = RowLoss(rows.y, rows.weight, likelihood)
        design: Any = _HostDesign(shifted(rows.x, self.survey.origin), self.source.fit_intercept)
        if likelihood.has_thresholds:
            design = WithShared(design, likelihood.num_shared)
        scores = design.matvec(sums.params) + rows.offset
        sums.loss += float(loss.values(scores).sum())
        sums.gradient += design.rmatvec(loss.gradient(scores))
        if sums.hessian is None:
            sums.diagonal += loss.hessian_diagonal(loss.curvature(scores), design)
        else:
            none: Any = np.zeros_like(sums.params)
            sums.hessian += loss.hessian(loss.curvature(scores), design, l2=none, is_tied=none)
        if step is not None:
            change = design.matvec(step)
            sums.largest = max(sums.largest, np.abs(change).max())
            sums.retreat = max(sums.retreat, float(likelihood.retreat(change, rows.y).max()))

    def typical_sizes(self, origin: np.ndarray) -> np.ndarray:
        """Those of the features' distances from `origin`. It takes a pass."""
        logs = np.zeros((2, len(origin)))
        for rows in self.source:
            logs += columns.log_sizes(scipy.sparse.csc_array(shifted(rows.x, origin)))
        return columns.typical_sizes(logs)

    @functools.cached_property
    def units(self) -> np.ndarray:
        """How far a unit of each parameter moves a typical score."""
        return self.stack(self.typical_sizes(self.survey.origin), 1.0)

    @on_host()
    def stack(self, per_feature: Any, constants: Any = 0.0) -> np.ndarray:
        return np.array(self.coordinates.stack(per_feature, constants), float)

    def features(self, params: Any) -> Any:
        """For each feature, the largest size among its parameters."""
        return np.abs(np.atleast_2d(self.coordinates.features(params))).max(0)


@dataclasses.dataclass
class _HostDesign:
    """The products of a `Design`, for a NumPy or CSR array and perhaps a column of ones."""

    x: Any
    intercept: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.x.shape[1] + self.intercept

    @property
    def gram_rows(self) -> int:
        return self.x.shape[0]

    def matvec(self, params: np.ndarray) -> np.ndarray:
        product = np.ascontiguousarray((self.x @ params[..., : self.x.shape[1]].T).T)
        return product + params[..., -1:] if self.intercept else product

    def rmatvec(self, values: np.ndarray) -> np.ndarray:
        product, total = values @ self.x, values.sum(-1, keepdims=True)
        return np.concatenate([product, total], -1) if self.intercept else product

    def gram_diagonal(self, weights: np.ndarray) -> np.ndarray:
        return _HostDesign(self.x * self.x, self.intercept).rmatvec(weights)

    def gram(self, values: Any, to_weights: Callable[[Any], Any]) -> Any:
        (rows, width), count = self.shape, len(to_weights(values[:, :0]))
        if count <= width / 2 + 1:
            return np.stack([self._gram(weights) for weights in to_weights(values)])
        # With many pairs of classes and few columns, one product serves all pairs.
        size = max(CHUNK_ENTRIES // (count + width**2), 1)
        parts = (slice(start, start + size) for start in range(0, rows, size))
        return sum(
            Dense(as_numpy(self.x[part]), None, None, self.intercept).gram(
                values[:, part], to_weights
            )
            for part in parts
        )

    def _gram(self, weights: np.ndarray) -> np.ndarray:
        square = as_numpy(self.x.T @ (self.x * weights[:, None]))
        if not self.intercept:
            return square
        border = self.rmatvec(weights)
        return np.block([[square, border[:-1, None]], [border]])


def as_numpy(x: Any) -> Any:
    return x if isinstance(x, np.ndarray) else x.toarray()
