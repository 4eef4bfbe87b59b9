"""Integrals over the jointly normal scores of a softmax model, on fixed quasi-random nodes.

A row's scores are ``means + spread @ e`` for a standard normal ``e``. The spread is a matrix
``(classes, dimensions)``, or the vector of standard deviations if the scores are independent.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlogit import _log_probs, links
from jlogit._core.arrays import AnyArray, matmul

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
    # A spread below the rounding of a score keeps the factor of a row of zeros differentiable.
    floor = jnp.finfo(loadings.dtype).eps * jnp.eye(len(loadings), dtype=loadings.dtype)
    upper = jnp.linalg.qr(jnp.concatenate([loadings.T, floor]), mode="r")
    return upper.T * jnp.sign(jnp.diag(upper))


def spread_of(loadings: Float[Array, "classes weights"]) -> Float[Array, "classes contrasts"]:
    """The spread of scores with these loadings, less the first score: softmax ignores a shift."""
    return with_reference(triangular_root(loadings[1:] - loadings[0]))


def with_reference(contrasts: Array, axis: int = 0) -> Array:
    """Differences from the first class, with that class's own zeros put back."""
    padding = [(0, 0)] * contrasts.ndim
    padding[axis] = (1, 0)
    return jnp.pad(contrasts, padding)


def scores_at(means: Array, spread: Array, nodes: AnyArray) -> Float[Array, "classes nodes"]:
    nodes = jnp.asarray(nodes, means.dtype)
    return means[:, None] + (spread[:, None] * nodes if spread.ndim == 1 else matmul(spread, nodes))


def node_log_probs(means: Array, spread: Array, count: int) -> tuple[Array, Array, Array]:
    """Each class's log-probability at each node ``(classes, nodes)``, the nodes, their weights."""
    nodes, weights = (jnp.asarray(part, means.dtype) for part in rule(spread.shape[-1], count))
    return _log_probs.log_softmax(scores_at(means, spread, nodes), 0), nodes, weights


def log_predictive(means: Float[Array, " classes"], spread: Array) -> Float[Array, " classes"]:
    """The log of each class's average probability.

    Under wide scores a class may win at no node, and the nodes then put its loss at its distance
    from winning: thousands of nats where ten are due. Below their resolution, a class therefore
    gets at least its chance against its hardest rival.
    """
    log_probs, _, weights = node_log_probs(means, spread, PREDICTION_NODES)
    by_nodes = jax.nn.logsumexp(log_probs + jnp.log(weights), axis=1)
    unresolved = jnp.minimum(_log_worst_chance(means, spread), -math.log(4 * len(weights)))
    return _log_probs.log_softmax(jnp.maximum(by_nodes, unresolved))


def _log_worst_chance(means: Array, spread: Array) -> Float[Array, " classes"]:
    """For each class, the log of its least chance of outscoring one other class."""
    if spread.ndim == 1:
        variances = spread[:, None] ** 2 + spread**2
    else:
        variances = ((spread[:, None] - spread) ** 2).sum(-1)
    # This much noise is less than the logistic's, so narrow scores are left to the nodes.
    margins = (means[:, None] - means) / jnp.sqrt(variances + 1 / 4)
    return links.probit.log_cdf(margins.min(1))


def _errors(log_probs: Array, y: Array) -> Array:
    """``y - probs``, accurate when the label's probability is nearly 1."""
    return jnp.where(y > 0, -jnp.expm1(log_probs), -jnp.exp(log_probs))


def terms_at_mean(scores: Array, y: Array) -> tuple[Array, Array, Array]:
    """The log-likelihood of one-hot `y`, its slope, and the probabilities."""
    log_probs = _log_probs.log_softmax(scores)
    return (y * log_probs).sum(), _errors(log_probs, y), jnp.exp(log_probs)


def expected_terms(
    means: Array, spread: Array, y: Array, count: int = FIT_NODES
) -> tuple[Array, Array, Array, tuple[Array, Array]]:
    """The mean log-likelihood of one-hot `y`, and its slopes in `means` and in `spread`.

    Last come the probabilities at the nodes and the nodes' weights.
    """
    log_probs, nodes, weights = node_log_probs(means, spread, count)
    errors = weights * _errors(log_probs, y[:, None])
    by_spread = (errors * nodes).sum(1) if spread.ndim == 1 else matmul(errors, nodes.T)
    value = (y * (weights * log_probs).sum(1)).sum()
    return value, errors.sum(1), by_spread, (jnp.exp(log_probs), weights)


def fisher(probs: Float[Array, " classes"]) -> Float[Array, "classes classes"]:
    """Minus the Hessian of the log-likelihood in the scores."""
    others = probs[:, None] * probs * (1 - jnp.eye(len(probs), dtype=probs.dtype))
    return jnp.diag(others.sum(1)) - others


def fisher_root(probs: Array, weights: Array) -> Float[Array, "contrasts contrasts"]:
    """``R`` such that ``R.T @ R`` is the mean over the nodes of `fisher`, for the contrasts."""
    errors = jnp.eye(len(probs), dtype=probs.dtype)[1:, :, None] - probs[1:, None]
    return triangular_root((errors * jnp.sqrt(probs * weights)).reshape(len(errors), -1)).T
