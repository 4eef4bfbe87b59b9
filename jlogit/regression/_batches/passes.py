"""One pass over the data: the summed loss and its derivatives, in float64.

The rows arrive in host memory and are used once, so the products stay on the host. Only the
likelihood is compiled, for a few padded sizes.
"""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jlogit import likelihoods
from jlogit._core import control
from jlogit._matrix import shifted
from jlogit._solvers.loss import RowLoss
from jlogit.links import Link
from jlogit.regression._batches.source import Chunk, Source, Survey


@dataclasses.dataclass
class Totals:
    """Sums over all rows. Parameters have shape (classes or 1, columns).

    Attributes:
        hessian: Of the flattened parameters, if it was asked for.
        reach: The largest change of a score that the last step made.
        retreat: The largest part of such a change that went against a label.
    """

    loss: float
    gradient: np.ndarray
    diagonal: np.ndarray
    hessian: np.ndarray | None
    reach: float = 0.0
    retreat: float = 0.0


@dataclasses.dataclass
class Passes:
    source: Source
    survey: Survey
    num_classes: int | None
    link: Link
    fit_intercept: bool

    def evaluate(self, params: np.ndarray, step: np.ndarray, *, full: bool) -> Totals:
        """The totals at `params`, which were reached by `step`."""
        hessian = np.zeros(params.shape * 2) if full else None
        totals = Totals(0.0, np.zeros_like(params), np.zeros_like(params), None)
        for chunk in self.source:
            x = shifted(chunk.x, self.survey.origin)
            scores = self._scores(x, params) + chunk.offset
            change = self._scores(x, step) * (chunk.weight > 0)
            losses, slopes, curvature, retreat = self._row_terms(chunk, scores, change)
            totals.loss += losses.sum()
            totals.gradient += self._sums(x, slopes)
            totals.reach = max(totals.reach, np.abs(change).max())
            totals.retreat = max(totals.retreat, retreat.max())
            if hessian is None:
                bends = [self._bend(chunk, curvature, k, k) for k in range(len(params))]
                totals.diagonal += self._sums(x * x, np.array(bends))
                continue
            for k, j in itertools.combinations_with_replacement(range(len(params)), 2):
                hessian[k, :, j] += self._gram(x, self._bend(chunk, curvature, k, j))
                hessian[j, :, k] = hessian[k, :, j]
        if hessian is not None:
            totals.hessian = hessian.reshape(params.size, params.size)
            totals.diagonal = np.diag(totals.hessian).reshape(params.shape)
        return totals

    @functools.cached_property
    def units(self) -> np.ndarray:
        """Each column's typical non-zero size, which an outlier hardly moves. It takes a pass."""
        logs = counts = 0
        for chunk in self.source:
            sizes = abs(shifted(chunk.x, self.survey.origin))
            counted = (chunk.weight > 0).astype(float)
            counts += counted @ (sizes > 0)
            values = sizes if isinstance(sizes, np.ndarray) else sizes.data
            np.log(values, out=values, where=values > 0)
            logs += counted @ sizes
        units = np.exp(logs / np.maximum(counts, 1))
        return np.append(units, 1) if self.fit_intercept else units

    def _scores(self, x: Any, params: np.ndarray) -> np.ndarray:
        product = (x @ params[:, : x.shape[1]].T).T
        return product + params[:, -1:] if self.fit_intercept else product

    def _sums(self, x: Any, values: np.ndarray) -> np.ndarray:
        product = values @ x
        return np.column_stack([product, values.sum(1)]) if self.fit_intercept else product

    def _gram(self, x: Any, weights: np.ndarray) -> np.ndarray:
        square = x.T @ (x * weights[:, None])
        square = square if isinstance(square, np.ndarray) else square.toarray()
        if not self.fit_intercept:
            return square
        border = self._sums(x, weights[None])
        return np.vstack([np.column_stack([square, border[0, :-1]]), border])

    def _bend(self, chunk: Chunk, curvature: np.ndarray, k: int, j: int) -> np.ndarray:
        """Each row's second derivative in the scores of classes `k` and `j`."""
        if self.num_classes is None:
            return np.abs(curvature[0])
        return chunk.weight * curvature[k] * ((k == j) - curvature[j])

    def _row_terms(self, chunk: Chunk, scores: np.ndarray, change: np.ndarray) -> list[np.ndarray]:
        rows = len(chunk.y)
        spare = max(1 << (rows - 1).bit_length(), 1024) - rows
        given = [
            np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, spare)])
            for values in (chunk.y, chunk.weight, scores, change)
        ]
        with jax.enable_x64():
            terms = _terms(self.num_classes, self.link, *given)
        return [np.asarray(values)[..., :rows] for values in terms]


@functools.partial(control.jit, static_argnums=(0, 1))
def _terms(
    num_classes: int | None, link: Link, y: Array, weight: Array, scores: Array, change: Array
) -> tuple[Array, ...]:
    likelihood = likelihoods.resolve(None, link, num_classes)
    loss = RowLoss(likelihood.encode(y, scores.dtype), weight, likelihood)
    curvature = loss.curvature(scores) if num_classes is None else jax.nn.softmax(scores, 0)
    retreat = likelihood.retreat(change, loss.y) * (weight > 0)
    return loss.values(scores), loss.gradient(scores), curvature, retreat
