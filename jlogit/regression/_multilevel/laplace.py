"""Laplace's approximation to a multilevel likelihood, and its exact gradient.

The scores are ``offset + x @ beta + A @ u`` with standard normal ``u``. The entries of ``A`` are
``S @ z``, where ``z`` holds the terms' columns and ``S`` is the symmetric square root of their
effects' covariance. With the mode ``u``, minus the log-likelihood is about

    loss(scores) + |u|^2 / 2 + log det(I + A.T @ W @ A) / 2

``W`` is each row's Fisher information, as in lme4. The gradient follows the mode by the adjoint
method. Unlike a Cholesky factor, ``S`` needs no bounds and is a regular coordinate at every rank.

Long products are written with `einsum`. NumPy and SciPy each have a BLAS, and if both are woken
their threads fight for the cores.
"""

import dataclasses
import functools
import itertools
import math

import numpy as np

from jlogit._core.arrays import weighted
from jlogit._core.backend import HostArray
from jlogit.likelihoods import Bernoulli
from jlogit.regression._multilevel.elimination import Factor, Pattern

_MAX_STEPS, _HALVINGS = 200, 50
# The mode is found after a step this short, or one below the second size that no longer shrinks.
_TOLERANCE, _ROUNDING = 1e-9, 1e-6
# An old factor serves while each step is at most this share of the last (the chord method).
_CONTRACTION = 0.25
# The quadratic model holds over so small a change of scores.
_SAFE_CHANGE = 0.02
_ARMIJO = 1e-4


def symmetric_basis(blocks: list[slice], size: int) -> np.ndarray:
    """An orthonormal basis of the symmetric matrices with these diagonal blocks."""
    ranges = (range(block.start, block.stop) for block in blocks)
    pairs = [pair for own in ranges for pair in itertools.combinations_with_replacement(own, 2)]
    basis = np.zeros((len(pairs), size, size))
    for matrix, (i, j) in zip(basis, pairs, strict=True):
        matrix[i, j] = matrix[j, i] = 1 if i == j else math.sqrt(0.5)
    return basis


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """The rows in whitened columns. Parameters are ``beta``, then ``S`` in the `basis`.

    Attributes:
        x, z: Shape ``(columns, rows)``.
        blocks: The columns of `z` that each term has.
    """

    likelihood: Bernoulli
    x: np.ndarray
    z: np.ndarray
    y: HostArray
    weight: HostArray
    offset: np.ndarray
    pattern: Pattern
    blocks: list[slice]

    @functools.cached_property
    def basis(self) -> np.ndarray:
        return symmetric_basis(self.blocks, len(self.z))

    def coordinates(self, root: np.ndarray) -> np.ndarray:
        """The parameters that have this symmetric `root`, and zeros for ``beta``."""
        return np.append(np.zeros(len(self.x)), np.tensordot(self.basis, root))

    def root(self, params: np.ndarray) -> np.ndarray:
        return np.tensordot(params[len(self.x) :], self.basis, 1)

    def loss(self, order: int, scores: HostArray) -> HostArray:
        """That derivative of each row's weighted loss."""
        return -self.weight * self.likelihood.derivative(order, scores, self.y)

    def information(self, scores: HostArray) -> HostArray:
        if self.likelihood.is_canonical:
            return self.loss(2, scores)
        return -self.weight * weighted(*self.likelihood.link.derivatives(1, scores))

    def information_slope(self, scores: HostArray, information: HostArray) -> HostArray:
        if self.likelihood.is_canonical:
            return -information * np.tanh(scores / 2)
        first, second = (self.likelihood.link.derivatives(order, scores) for order in (1, 2))
        return -self.weight * (weighted(second[0], first[1]) + weighted(first[0], second[1]))


class Point:
    """The approximation at some parameters. Its `value` is infinite if it cannot be computed.

    Args:
        near: A point from whose mode to search.
    """

    def __init__(self, problem: Problem, params: np.ndarray, near: "Point | None" = None) -> None:
        self.problem, self.params, self.root = problem, params, problem.root(params)
        self._a = np.einsum("ij,jn->in", self.root, problem.z)
        self._fixed = np.einsum("j,jn->n", params[: len(problem.x)], problem.x) + problem.offset
        self.mode = np.zeros(problem.pattern.size) if near is None else near.mode
        try:
            self._find_mode(None if near is None else near.factor)
            self._information = problem.information(self.scores)
            self.factor = Factor(problem.pattern, self._a, self._information)
            value = self._joint(self.mode, self.scores) + self.factor.log_determinant() / 2
        except np.linalg.LinAlgError:
            value = math.inf
        self.value = value if math.isfinite(value) else math.inf

    def _joint(self, effects: np.ndarray, scores: np.ndarray) -> float:
        return float(self.problem.loss(0, scores).sum() + np.square(effects).sum() / 2)

    def _hessian(self) -> tuple[Factor, np.ndarray]:
        """The joint loss's in the effects, and the rows' curvatures; Fisher's if not convex."""
        problem = self.problem
        try:
            curvature = problem.loss(2, self.scores)
            return Factor(problem.pattern, self._a, curvature), curvature
        except np.linalg.LinAlgError:
            curvature = problem.information(self.scores)
            return Factor(problem.pattern, self._a, curvature), curvature

    def _find_mode(self, factor: Factor | None) -> None:
        pattern, last = self.problem.pattern, 1.0
        self.scores = self._fixed + pattern.times(self._a, self.mode)
        for _ in range(_MAX_STEPS):
            slopes = self.problem.loss(1, self.scores)
            gradient = pattern.transposed_times(self._a, slopes) + self.mode
            step = None if factor is None else factor.solve(gradient)
            if step is None or not abs(step).max() <= _CONTRACTION * min(last, 1):
                factor = self._hessian()[0]
                step = factor.solve(gradient)
            change, size = pattern.times(self._a, step), abs(step).max()
            length = self._length(step, change, (step * gradient).sum())
            self.mode, self.scores = self.mode - length * step, self.scores - length * change
            if size < _TOLERANCE or last / 2 < size < _ROUNDING:
                return
            last = size
        raise np.linalg.LinAlgError

    def _length(self, step: np.ndarray, change: np.ndarray, slope: float) -> float:
        """Armijo's backtracking."""
        largest = abs(change).max()
        if largest <= _SAFE_CHANGE:
            return 1.0
        before = self._joint(self.mode, self.scores)
        for length in 0.5 ** np.arange(_HALVINGS):
            after = self._joint(self.mode - length * step, self.scores - length * change)
            if after <= before - _ARMIJO * length * slope or length * largest <= _SAFE_CHANGE:
                return length
        raise np.linalg.LinAlgError

    @functools.cached_property
    def gradient(self) -> np.ndarray:
        problem, pattern, a = self.problem, self.problem.pattern, self._a
        # The effects' covariance times each row of A.
        spread = np.zeros_like(a)
        for i, j, covariance in self.factor.row_covariances():
            spread[i] += covariance * a[j]
            if i != j:
                spread[j] += covariance * a[i]
        slopes, information = problem.loss(1, self.scores), self._information
        variances = np.einsum("jn,jn->n", a, spread)
        by_score = slopes + problem.information_slope(self.scores, information) * variances / 2
        is_canonical = problem.likelihood.is_canonical
        hessian, curvature = (self.factor, information) if is_canonical else self._hessian()
        adjoint = hessian.solve(pattern.transposed_times(a, by_score) + self.mode)
        by_score -= curvature * pattern.times(a, adjoint)
        by_entry = by_score * self.mode.take(pattern.effects) + information * spread
        by_entry -= slopes * adjoint.take(pattern.effects)
        by_root = np.tensordot(problem.basis, np.einsum("in,jn->ij", by_entry, problem.z))
        return np.append(np.einsum("jn,n->j", problem.x, by_score), by_root)

    @functools.cached_property
    def average_information(self) -> np.ndarray:
        """A positive stand-in for the Hessian: Gauss-Newton's, with the effects eliminated."""
        problem, pattern = self.problem, self.problem.pattern
        own = math.sqrt(2) * self.mode.take(pattern.effects)
        by_root = [np.einsum("jn,jn->n", matrix @ problem.z, own) for matrix in problem.basis]
        jacobian = np.vstack([problem.x, *by_root])
        # The residuals of a ridge regression on A give a sum of squares, free of cancellation.
        absorbed = np.empty((len(jacobian), pattern.size))
        for row, effects in zip(jacobian, absorbed, strict=True):
            pulled = pattern.transposed_times(self._a, self._information * row)
            effects[:] = self.factor.solve(pulled)
            row -= pattern.times(self._a, effects)
        jacobian *= np.sqrt(self._information)
        return jacobian @ jacobian.T + absorbed @ absorbed.T
