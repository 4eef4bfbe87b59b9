"""The covariance of an estimate, on the host in float64.

Work happens on centred and scaled columns. Parameters are laid out score by score, the
intercept first. A softmax model keeps all its classes, so that penalties apply as they did in the
fit; the shift that the classes share is one more direction that the data does not identify.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy  # Its subpackages are slow to load, and this way load on first use.

from jlogit._matrix import shifted
from jlogit.regression._row_terms import Terms

# A NumPy array or a SciPy sparse array; the two share no type.
Matrix = Any

# Eigenvalues below this share of the largest are rounding error of a float64 Gram matrix.
RANK_TOLERANCE = 1e-13


def dense(matrix: Matrix) -> np.ndarray:
    return matrix.toarray() if scipy.sparse.issparse(matrix) else matrix


def scale_rows(matrix: Matrix, factors: np.ndarray) -> Matrix:
    if scipy.sparse.issparse(matrix):
        return scipy.sparse.diags_array(factors) @ matrix
    return factors[:, None] * matrix


class Columns:
    """The columns ``(x - centre) / scale``, after a column of ones."""

    def __init__(self, x: Matrix, importance: np.ndarray, fit_intercept: bool) -> None:
        rows, features = x.shape
        largest = dense(abs(x).max(axis=0)).ravel()
        self.scale, self.centre = np.where(largest > 0, largest, 1), np.zeros(features)
        # A column that is mostly zeros is far from parallel to the ones, and stays sparse.
        is_sparse = scipy.sparse.issparse(x)
        is_full = x.getnnz(axis=0) > rows / 2 if is_sparse else np.ones(features, bool)
        moved = np.flatnonzero(is_full & fit_intercept)
        if importance.any():
            # Measuring from one row leaves a constant column exactly zero.
            block = dense(x[:, moved])
            origin = block[importance.argmax()]
            self.centre[moved] = origin + importance @ (block - origin) / importance.sum()
        ones = np.ones((rows, 1))
        self.z: Matrix
        if is_sparse:
            columns = shifted(x, self.centre) @ scipy.sparse.diags_array(1 / self.scale)
            self.z = scipy.sparse.hstack([scipy.sparse.csr_matrix(ones), columns], format="csr")
        else:
            self.z = np.hstack([ones, (x - self.centre) / self.scale])

    def to_raw(self) -> np.ndarray:
        """The map from one score's parameters to its raw intercept and coefficients."""
        matrix = np.diag(np.append(1, 1 / self.scale))
        matrix[0, 1:] = -self.centre / self.scale
        return matrix

    def gram(self, weights: Callable[[int], np.ndarray], terms: Terms) -> np.ndarray:
        """The symmetric matrix whose block (k, m) is ``z.T @ diag(weights(k)[:, m]) @ z``."""
        size, outputs = self.z.shape[1], terms.width
        blocks = np.zeros((outputs, size, outputs, size))
        for k in range(outputs):
            factors = weights(k)
            for m in range(k + 1):
                if m < terms.likelihood.num_shared:
                    # A shared score has only its constant.
                    blocks[k, :, m, 0] = blocks[m, 0, k] = self.z.T @ factors[:, m]
                    continue
                block = dense(self.z.T @ scale_rows(self.z, factors[:, m]))
                blocks[k, :, m], blocks[m, :, k] = block, block.T
        return blocks.reshape(outputs * size, -1)


@dataclasses.dataclass(frozen=True, eq=False)
class Parameters:
    """Which parameters were estimated, their L2 strengths, and the rounding of the columns."""

    free: np.ndarray
    l2: np.ndarray
    fit_intercept: bool
    eps: float


class Information:
    """The penalised information matrix, inverted along the directions that the data identifies."""

    def __init__(self, x: Matrix, weight: np.ndarray, terms: Terms, parameters: Parameters) -> None:
        self._weight, self._terms = weight, terms
        outputs, own = terms.width, range(terms.likelihood.num_shared, terms.width)
        self._free = free = np.flatnonzero(parameters.free)
        importance = weight * sum(abs(terms.curvature(k)[:, k]) for k in own)
        self.importance = importance
        self.design = design = Columns(x, importance, parameters.fit_intercept)
        matrix = design.gram(lambda k: weight[:, None] * terms.curvature(k), terms)

        diagonal = abs(matrix.diagonal()).reshape(outputs, -1)
        uncentred = diagonal + diagonal[:, :1] * np.append(0, design.centre / design.scale) ** 2
        penalty = np.tile(np.append(0, parameters.l2 / design.scale / design.scale), outputs)[free]
        total = diagonal.ravel()[free] + penalty
        self._unit = np.sqrt(np.where(total > 0, total, diagonal.max() or 1))
        matrix = (matrix[np.ix_(free, free)] + np.diag(penalty)) / np.outer(self._unit, self._unit)
        values, vectors = np.linalg.eigh(matrix)

        # A dependence among columns holds only up to the rounding of their entries.
        noise = (parameters.eps**2 * uncentred.ravel()[free] / self._unit**2) @ vectors**2
        kept = values > RANK_TOLERANCE * values.max(initial=1) + noise
        self._null = vectors[:, ~kept]
        self._leak = np.clip(10 * np.sqrt(abs(values[~kept]).max(initial=0)), 1e-6, 1e-3)
        root = vectors[:, kept] / np.sqrt(values[kept]) / self._unit[:, None]
        self.inverse = root @ root.T
        self.degrees_of_freedom = float(kept.sum() - penalty @ self.inverse.diagonal())

    def identifies(self, jacobian: np.ndarray) -> np.ndarray:
        """Whether the data determines each quantity, given its derivative in the parameters."""
        scaled = jacobian[:, self._free] / self._unit
        leak = np.linalg.norm(scaled @ self._null, axis=1)
        return leak <= self._leak * np.linalg.norm(scaled, axis=1)

    def propagate(self, jacobian: np.ndarray, meat: np.ndarray | None) -> np.ndarray:
        """The delta method, with the inverse information or a sandwich around `meat`."""
        jacobian = jacobian[:, self._free]
        half = jacobian @ self.inverse
        if meat is None:
            return half @ jacobian.T
        return half @ meat[np.ix_(self._free, self._free)] @ half.T

    def row_meat(self, are_single: bool) -> np.ndarray:
        """The summed outer products of the rows' gradients.

        A frequency repeats a row's product. If the rows `are_single`, as under sampling weights or
        binomial trials, a weight scales the gradient.
        """
        gradient, factor = self._terms.gradient, self._weight ** (2 if are_single else 1)
        return self.design.gram(
            lambda k: (factor * gradient[:, k])[:, None] * gradient, self._terms
        )

    def cluster_meat(self, groups: np.ndarray) -> np.ndarray:
        """The same for the sums over each group, with the usual small-sample factor."""
        count, total = groups.max() + 1, self._weight.sum()
        index = (groups, np.arange(len(groups)))
        sums = [
            scipy.sparse.csr_matrix((self._weight * gradient, index)) @ self.design.z
            for gradient in self._terms.gradient.T
        ]
        stacked: Matrix = (
            scipy.sparse.hstack(sums) if scipy.sparse.issparse(sums[0]) else np.hstack(sums)
        )
        factor = count / (count - 1)
        # Weights that sum to less than the number of parameters are not counts.
        if total > max(self.degrees_of_freedom, 1) * (1 + 1e-9):
            factor *= (total - 1) / (total - self.degrees_of_freedom)
        return factor * dense(stacked.T @ stacked)
