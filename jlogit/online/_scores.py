"""From a belief and rows to the scores' distribution, the outcomes' probabilities and the loss.

The scores' *spread* is their variance, one per class if these are independent. For softmax with a
full covariance it is a square root of their covariance. A binary row's outcomes are (0, 1).
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jlogit import _log_probs
from jlogit._core.arrays import root_of, weighted
from jlogit.bayes import _cubature
from jlogit.bayes._belief import Belief, by_feature, whiten
from jlogit.bayes._quadrature import over_rows
from jlogit.online import _rows, _sites
from jlogit.online._rows import Rows

# One wide score sends this many rows to the long rule.
_BATCH = 128


def whitened(belief: Belief, x: Array, offset: Array) -> tuple[Array, Array]:
    """`whiten` for a full covariance, with softmax loadings relative to the first class's.

    Softmax ignores a shift, whose variance stays large and would swamp the rest.
    """
    if belief.num_classes is not None:
        root = by_feature(belief.root, belief.num_classes)
        belief = dataclasses.replace(belief, root=(root - root[:, :1]).reshape(belief.root.shape))
    return whiten(belief, x, offset)


def spread(belief: Belief, loadings: Float[Array, "*classes weights"]) -> Array:
    """The spread of one row's scores, which are `loadings` times standard normal noise."""
    return (loadings**2).sum() if belief.num_classes is None else _cubature.spread_of(loadings)


def by_column(belief: Belief, weights: Array) -> Float[Array, "columns scores"]:
    return weights.reshape(-1, belief.num_classes or 1)


def gather(table: Array, columns: Any) -> Array:
    """The table's rows for a piece of a row from `_rows.fold`, with zeros in unused slots."""
    return table.at[columns].get(mode="fill", fill_value=0)


def independent(
    belief: Belief, row: Rows, read: Callable[[Any], Sequence[Array]]
) -> tuple[Array, Array]:
    """One row's scores and their variances, where `read` gives some columns' means and sds."""

    def add(totals: Array, columns: Any, values: Array) -> Array:
        loc, sd = read(columns)
        return totals + jnp.stack([values[:, None] * loc, (values[:, None] * sd) ** 2]).sum(1)

    zeros = jnp.zeros((2, belief.num_classes or 1), belief.loc.dtype)
    mean, variance = _rows.fold(add, zeros, row, belief).reshape(2, *row.offset.shape)
    return mean + row.offset, variance


def moments(belief: Belief, rows: Rows) -> tuple[Array, Array]:
    """The mean and spread of each row's scores."""
    if belief.is_diagonal:
        tables = by_column(belief, belief.loc), by_column(belief, belief.root)

        def of_row(row: Rows) -> tuple[Array, Array]:
            return independent(belief, row, lambda at: [gather(table, at) for table in tables])

        if rows.entries is None:
            return jax.vmap(of_row)(rows)
        return _rows.scan(lambda _, row: (None, of_row(row)), None, rows)[1]

    def of_dense(x: Array, offset: Array) -> tuple[Array, Array]:
        mean, loadings = whitened(belief, x, offset)
        return mean, spread(belief, loadings)

    return over_rows(of_dense, rows.x, rows.offset, cost=belief.num_classes or 1)


def log_predictive(belief: Belief, means: Array, spreads: Array) -> Float[Array, "rows outcomes"]:
    """The log-probabilities averaged over normal scores; NaN where these are not finite."""
    if belief.num_classes is None:
        integrate = jax.vmap(partial(_sites.log_predictive, belief.link))
        _, averaged = _rows.in_batches(
            lambda _, batch: (None, integrate(*batch)), None, (means, root_of(spreads)), _BATCH
        )
    else:
        roots = root_of(spreads) if spreads.ndim == 2 else spreads
        cost = belief.num_classes * _cubature.PREDICTION_NODES
        averaged = over_rows(_cubature.log_predictive, means, roots, cost=cost)
    is_finite = jax.vmap(lambda mean, spread: jnp.isfinite(mean.sum() + spread.sum()))
    return jnp.where(is_finite(means, spreads)[:, None], averaged, jnp.nan)


def log_probs(belief: Belief, scores: Array) -> Float[Array, "*rows outcomes"]:
    """The log-probabilities at known scores."""
    if belief.num_classes is not None:
        return _log_probs.log_softmax(scores)
    return jnp.stack([belief.link.log_sf(scores), belief.link.log_cdf(scores)], -1)


def losses(belief: Belief, log_probs: Float[Array, "*rows outcomes"], y: Array) -> Array:
    if belief.num_classes is None:
        return -weighted(y, log_probs[..., 1]) - weighted(1 - y, log_probs[..., 0])
    return -jnp.where(y[..., None] == jnp.arange(belief.num_classes), log_probs, 0).sum(-1)


def slope(belief: Belief, scores: Array, row: Rows) -> Array:
    """The derivative of one row's weighted log-likelihood in its scores."""
    if belief.num_classes is None:
        return weighted(row.weight, _log_probs.bernoulli(belief.link, 1, scores, row.y))
    probs = jnp.exp(_log_probs.log_softmax(scores))
    return weighted(row.weight, (jnp.arange(len(scores)) == row.y) - probs)


def targets(belief: Belief, y: Array) -> Array:
    """Labels as `bayes` holds them: proportions, or one-hot rows."""
    classes = belief.num_classes
    return y if classes is None else jax.nn.one_hot(y, classes, dtype=belief.loc.dtype)
