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

from jlogit._matrix import is_sparse, shifted
from jlogit.regression._row_terms import Terms

# A NumPy array or a SciPy sparse array; the two share no type.
Matrix = Any

# Eigenvalues below this share of the largest are rounding error of a float64 Gram matrix.
RANK_TOLERANCE = 1e-13
# Directions with eigenvalues below this are measured again on the rows, if there are not too many.
_WEAK, _MOST_WEAK = 1e-9, 256
# Measured so, a dependence that holds to within this relative error is exact.
LEAST_ROUNDING = 1e3 * float(np.finfo(float).eps)
_NUMBERS_AT_ONCE = 1 << 22


def dense(matrix: Matrix) -> np.ndarray:
    return matrix.toarray() if is_sparse(matrix) else matrix


def scale_rows(matrix: Matrix, factors: np.ndarray) -> Matrix:
    if is_sparse(matrix):
        return scipy.sparse.diags_array(factors) @ matrix
    return factors[:, None] * matrix


class Columns:
    """The columns ``(x - centre) / scale``, after a column of ones."""

    def __init__(self, x: Matrix, importance: np.ndarray, fit_intercept: bool) -> None:
        rows, features = x.shape
        largest = dense(abs(x).max(axis=0)).ravel()
        self.scale, self.centre = np.where(largest > 0, largest, 1), np.zeros(features)
        # A column that is mostly zeros is far from parallel to the ones, and stays sparse.
        is_full = x.getnnz(axis=0) > rows / 2 if is_sparse(x) else np.ones(features, bool)
        moved = np.flatnonzero(is_full & fit_intercept)
        if importance.any():
            # Measuring from one row leaves a constant column exactly zero.
            block = dense(x[:, moved])
            origin = block[importance.argmax()]
            self.centre[moved] = origin + importance @ (block - origin) / importance.sum()
        ones = np.ones((rows, 1))
        self.z: Matrix
        if is_sparse(x):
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

    def gram_times(self, weights: Callable[[int], np.ndarray], vectors: np.ndarray) -> np.ndarray:
        """``gram @ vectors`` by way of the rows' scores, which keeps the digits of a small one."""
        (rows, size), result = self.z.shape, np.empty_like(vectors)
        outputs = len(vectors) // size
        step = max(_NUMBERS_AT_ONCE // (rows * outputs), 1)
        for part in (slice(first, first + step) for first in range(0, vectors.shape[1], step)):
            scores = [self.z @ own for own in np.split(vectors[:, part], outputs)]
            for k in range(outputs):
                terms = np.einsum("nm,mnv->nv", weights(k), scores)
                result[k * size : (k + 1) * size, part] = self.z.T @ terms
        return result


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
        matrix = self._gram()

        diagonal = abs(matrix.diagonal()).reshape(outputs, -1)
        uncentred = diagonal + diagonal[:, :1] * np.append(0, design.centre / design.scale) ** 2
        penalty = np.tile(np.append(0, parameters.l2 / design.scale / design.scale), outputs)[free]
        total = diagonal.ravel()[free] + penalty
        self._unit = np.sqrt(np.where(total > 0, total, diagonal.max() or 1))
        matrix = (matrix[np.ix_(free, free)] + np.diag(penalty)) / np.outer(self._unit, self._unit)
        values, vectors = np.linalg.eigh(matrix)

        rank_tolerance = RANK_TOLERANCE * values.max(initial=1)
        weak = np.flatnonzero(values < _WEAK)
        if 0 < len(weak) <= _MOST_WEAK and values[0] > -_WEAK:
            # Near dependence, as among a year's powers, is lost in the rounding of a Gram matrix.
            raw = vectors[:, weak] / self._unit[:, None]
            products = self._gram_times(self._contrasts(self._whole(raw)))
            products = self._contrasts(products)[free] + penalty[:, None] * raw
            values, vectors = _refined(values, vectors, products / self._unit[:, None])
            rank_tolerance = 0

        # A dependence among columns holds only up to the rounding of their entries.
        eps = max(parameters.eps, LEAST_ROUNDING)
        noise = (eps**2 * uncentred.ravel()[free] / self._unit**2) @ vectors**2
        kept = values > max(rank_tolerance, LEAST_ROUNDING**2) + noise
        self._null = vectors[:, ~kept]
        self._leak = np.clip(10 * np.sqrt(abs(values[~kept]).max(initial=0)), 1e-6, 1e-3)
        # The inverse is ``root @ root.T``, a product that would round away the strong directions.
        self._root = vectors[:, kept] / np.sqrt(values[kept]) / self._unit[:, None]
        self._is_weak = values[kept] < _WEAK
        self.degrees_of_freedom = float(kept.sum() - penalty @ (self._root**2).sum(1))

    def _curvature(self, k: int) -> np.ndarray:
        return self._weight[:, None] * self._terms.curvature(k)

    def _gram(self) -> np.ndarray:
        return self.design.gram(self._curvature, self._terms)

    def _gram_times(self, vectors: np.ndarray) -> np.ndarray:
        return self.design.gram_times(self._curvature, vectors)

    @property
    def root(self) -> np.ndarray:
        """The inverse is ``root @ root.T``, with zeros for the parameters that are not free."""
        return self._whole(self._root)

    def _whole(self, vectors: np.ndarray) -> np.ndarray:
        """Vectors in the free parameters, with zeros for the others."""
        result = np.zeros((self._terms.width * self.design.z.shape[1], vectors.shape[1]))
        result[self._free] = vectors
        return result

    def _contrasts(self, vectors: np.ndarray) -> np.ndarray:
        """Without any shift that the likelihood ignores, where its curvature is only rounding."""
        if not self._terms.likelihood.ignores_shift:
            return vectors
        by_score = vectors.reshape(self._terms.width, -1, vectors.shape[1])
        return (by_score - by_score.mean(0)).reshape(vectors.shape)

    def _whitened(self, meat: np.ndarray, times: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """``root.T @ meat @ root``, where `times` is the meat's accurate product."""
        root, is_weak = self._root, self._is_weak
        result = root.T @ meat[np.ix_(self._free, self._free)] @ root
        result[:, is_weak] = root.T @ times(self._whole(root[:, is_weak]))[self._free]
        result[is_weak] = result[:, is_weak].T
        return result

    def identifies(self, jacobian: np.ndarray) -> np.ndarray:
        """Whether the data determines each quantity, given its derivative in the parameters."""
        scaled = jacobian[:, self._free] / self._unit
        leak = np.linalg.norm(scaled @ self._null, axis=1)
        return leak <= self._leak * np.linalg.norm(scaled, axis=1)

    def propagate(self, jacobian: np.ndarray, meat: np.ndarray | None) -> np.ndarray:
        """The delta method, with the inverse information or a sandwich around `meat`."""
        half = jacobian[:, self._free] @ self._root
        return half @ half.T if meat is None else half @ meat @ half.T

    def row_meat(self, are_single: bool) -> np.ndarray:
        """The summed outer products of the rows' gradients, in the form that `propagate` takes.

        A frequency repeats a row's product. If the rows `are_single`, as under sampling weights or
        binomial trials, a weight scales the gradient.
        """
        gradient, factor = self._terms.gradient, self._weight ** (2 if are_single else 1)

        def products(k: int) -> np.ndarray:
            return (factor * gradient[:, k])[:, None] * gradient

        meat = self.design.gram(products, self._terms)
        return self._whitened(meat, lambda vectors: self.design.gram_times(products, vectors))

    def cluster_meat(self, groups: np.ndarray, total: float) -> np.ndarray:
        """The same for each group's sum, with the small-sample factor for `total` observations."""
        count = groups.max() + 1
        index = (groups, np.arange(len(groups)))
        sums = [
            scipy.sparse.csr_matrix((self._weight * gradient, index)) @ self.design.z
            for gradient in self._terms.gradient.T
        ]
        stacked: Matrix = scipy.sparse.hstack(sums) if is_sparse(sums[0]) else np.hstack(sums)
        factor = count / (count - 1)
        # Weights that sum to less than the number of parameters are not counts.
        if total > max(self.degrees_of_freedom, 1) * (1 + 1e-9):
            factor *= (total - 1) / (total - self.degrees_of_freedom)
        meat = dense(stacked.T @ stacked)
        return factor * self._whitened(meat, lambda vectors: stacked.T @ (stacked @ vectors))


def _refined(
    values: np.ndarray, vectors: np.ndarray, products: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A matrix's eigenpairs, given its accurate `products` with the first few vectors.

    These are made conjugate to the others, and their Schur complement is diagonalised.
    """
    count = products.shape[1]
    weak, strong = vectors[:, :count], vectors[:, count:]
    cross = strong.T @ products
    shift = cross / values[count:, None]
    small, rotation = np.linalg.eigh(weak.T @ products - cross.T @ shift)
    return np.append(small, values[count:]), np.hstack([(weak - strong @ shift) @ rotation, strong])
