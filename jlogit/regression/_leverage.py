"""Finding the coefficients for which a sandwich has nothing to measure.

A sandwich reads a coefficient's variance from the clusters' gradients. Along a direction in which
one cluster holds all the information, that is, has leverage 1, the fit makes that cluster's
gradient zero whatever its labels were. The variance along it is then missing from the sandwich.
A dummy that is 1 in a single cluster is the usual cause.

Leverage is that of the columns under each row's curvature, summed over the classes of a softmax
model. Without groups, each row is a cluster.
"""

from collections.abc import Iterator

import numpy as np

from jlogit._matrix import is_sparse
from jlogit.regression._covariance import RANK_TOLERANCE, Columns, Matrix, dense, scale_rows

# From this leverage on, the sandwich sees about a tenth or less of a direction's variance.
_HIGH = 0.9
# A penalty keeps a cluster from fitting itself, so then only its sole directions count.
_HIGH_UNDER_PENALTY = 0.999
# The share of a coefficient's variance that may lie along such directions.
_MAX_MISSING = 0.1
_BLOCK_ENTRIES = 1 << 20


def rests_on_one_cluster(
    design: Columns,
    importance: np.ndarray,
    free: np.ndarray,
    groups: np.ndarray | None,
    repeats: np.ndarray | float,
    *,
    has_penalty: bool,
) -> np.ndarray:
    """A flag for the intercept and for each feature.

    Args:
        importance: Each row's weight times its curvature.
        free: Which of them were estimated.
        repeats: How many clusters each row's cluster stands for.
    """
    z = scale_rows(design.z, np.sqrt(importance))
    root = _whitener(dense(z.T @ z) * np.outer(free, free))
    size = max(_BLOCK_ENTRIES // len(free), 1)
    blocks = (z[start : start + size] @ root for start in range(0, z.shape[0], size))
    leverage = np.concatenate([np.einsum("nr,nr->n", block, block) for block in blocks])
    if groups is None:
        groups = np.arange(len(leverage))

    high = _HIGH_UNDER_PENALTY if has_penalty else _HIGH
    # In whitened coordinates a coefficient's variance is the squared length of its row here.
    loadings = design.to_raw() @ root
    missing = np.zeros(len(free))
    for rows in _suspects(groups, leverage / repeats, high):
        whitened = _compressed(z[rows], root)
        values, vectors = np.linalg.eigh(whitened @ whitened.T)
        is_high = values > high
        directions = whitened.T @ vectors[:, is_high] / np.sqrt(values[is_high])
        missing += ((loadings @ directions) ** 2).sum(1)
    return missing > _MAX_MISSING * (loadings**2).sum(1)


def _suspects(groups: np.ndarray, leverage: np.ndarray, high: float) -> Iterator[np.ndarray]:
    """The rows of each cluster whose leverages sum to `high`: about one per column at most."""
    rows = np.flatnonzero((np.bincount(groups, leverage) > high)[groups])
    rows = rows[np.argsort(groups[rows], kind="stable")]
    if len(rows):
        yield from np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1)


def _spectrum(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The columns' lengths, and the eigenpairs above rounding of `gram` at unit lengths."""
    lengths = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    values, vectors = np.linalg.eigh(gram / np.outer(lengths, lengths))
    kept = values > RANK_TOLERANCE * values.max(initial=1)
    return lengths, values[kept], vectors[:, kept] * (gram.diagonal() > 0)[:, None]


def _whitener(gram: np.ndarray) -> np.ndarray:
    lengths, values, vectors = _spectrum(gram)
    return vectors / np.sqrt(values) / lengths[:, None]


def _compressed(block: Matrix, root: np.ndarray) -> np.ndarray:
    """A matrix with the Gram matrix of ``block @ root``, and no more rows than columns in use."""
    if is_sparse(block):
        used = np.unique(block.indices)
        block, root = block[:, used], root[used]
    if block.shape[0] <= block.shape[1]:
        return block @ root
    lengths, values, vectors = _spectrum(dense(block.T @ block))
    return (vectors * np.sqrt(values) * lengths[:, None]).T @ root
