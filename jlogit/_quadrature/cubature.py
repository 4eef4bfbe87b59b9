"""Integrals over jointly normal scores, on fixed quasi-random (Sobol) nodes.

A row's scores are ``mean + scale @ e`` for a standard normal ``e``. The scale is a matrix
``(scores, dimensions)``, or the vector of standard deviations if the scores are independent.
"""

import functools

import numpy as np
from jaxtyping import Array, Float

from jlogit._core.arrays import AnyArray, matmul
from jlogit._core.backend import xp

FIT_NODES = 256
# Under wide scores, a fit can place the rows' losses between fewer nodes than these.
FINE_NODES = 4096
PREDICTION_NODES = 2048
# The nodes grow in number with the classes, and at this many one row's scores take 260 MB.
_MAX_CLASSES = 4000


@functools.cache
def even_nodes(dimensions: int, count: int) -> np.ndarray:
    """Equally likely standard normal nodes ``(dimensions, count)``; any run of them is even too."""
    # scipy.stats is slow to import, and a binary belief never gets here.
    from scipy import special, stats

    if dimensions > _MAX_CLASSES:
        raise ValueError(
            f"averaging over a softmax of {dimensions:,} classes is past the limit of "
            f"{_MAX_CLASSES:,}; merge rare classes."
        )
    sobol = stats.qmc.Sobol(dimensions, seed=0)  # pyright: ignore[reportCallIssue]
    return special.ndtri(sobol.random_base2((count - 1).bit_length())[:count].T + 2.0**-31)


@functools.cache
def rule(dimensions: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes ``(dimensions, count or more)`` and weights that are exact for cubic polynomials."""
    from scipy import special

    half = max(count // 2, 1 << (2 * dimensions).bit_length())
    if dimensions == 1:
        nodes = special.ndtri((np.arange(half)[None] + half + 0.5) / (2 * half))
    else:
        nodes = even_nodes(dimensions, half)
    # A confident row's loss comes from the tails, so the nodes are wider than the normal.
    width = 1 + dimensions**-0.75
    nodes = width * nodes
    weights = special.softmax(-(nodes**2).sum(0) * (1 - width**-2) / 2)
    values, vectors = np.linalg.eigh((nodes * weights) @ nodes.T)
    nodes = (vectors / np.sqrt(values)) @ vectors.T @ nodes
    return np.hstack([nodes, -nodes]), np.tile(weights / 2, 2)


def triangular_root(loadings: Float[Array, "scores weights"]) -> Float[Array, "scores scores"]:
    """The Cholesky factor of ``loadings @ loadings.T``, found without squaring."""
    # A scale below the rounding of a score keeps the factor of a row of zeros differentiable.
    floor = xp.finfo(loadings.dtype).eps * xp.eye(len(loadings), dtype=loadings.dtype)
    upper = xp.linalg.qr(xp.concatenate([loadings.T, floor]), mode="r")
    return upper.T * xp.sign(xp.diag(upper))


def scores_at(mean: Array, scale: Array, nodes: AnyArray) -> Float[Array, "scores nodes"]:
    nodes = xp.asarray(nodes, mean.dtype)
    return mean[:, None] + (scale[:, None] * nodes if scale.ndim == 1 else matmul(scale, nodes))
