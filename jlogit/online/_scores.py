"""From a belief and a stream's rows to the scores' distribution, log-probabilities and the loss."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jlogit._core.arrays import root_of, weighted
from jlogit._data import Rows
from jlogit._gaussian import Belief, layout, predictive
from jlogit.online import _stream

# The cost at which `map_rows` takes 128 rows at a time. One wide score, as is common early in a
# stream, sends all of those to the long rule.
_COST = 2048


def by_column(
    belief: Belief, weights: Array, *, signed: bool = True
) -> Float[Array, "columns scores"]:
    table = layout.by_score(belief.likelihood, weights, signed=signed)
    return table if table.ndim == 2 else table[:, None]


def gather(table: Array, columns: Any) -> Array:
    """The table's rows for a piece of a row from `_stream.fold`, with zeros in unused slots."""
    return table.at[columns].get(mode="fill", fill_value=0)


def independent(
    belief: Belief, row: Rows, read: Callable[[Any], Sequence[Array]], origin: Array | None = None
) -> tuple[Array, Array]:
    """The means and sds of one row's scores, where `read` gives those of some columns' weights.

    An `origin` is as in a `Belief`, and needs a dense row.
    """

    def add(totals: Array, columns: Any, values: Array) -> Array:
        loc, sd = read(columns)
        moved = values if origin is None else values - jnp.append(origin, 0)
        return totals + jnp.stack([values[:, None] * loc, (moved[:, None] * sd) ** 2]).sum(1)

    offset = belief.likelihood.lift(row.offset)
    zeros = jnp.zeros((2, offset.size), belief.loc.dtype)
    mean, variance = _stream.fold(add, zeros, row, belief).reshape(2, *offset.shape)
    return mean + offset, root_of(variance)


def moments(belief: Belief, rows: Rows) -> tuple[Array, Array]:
    """`predictive.moments`, for rows that may be spans of entries."""
    if rows.entries is None:
        return predictive.moments(belief, rows.x, rows.offset)
    if not belief.is_diagonal:

        def of_dense(_: None, row: Rows) -> tuple[None, tuple[Array, Array]]:
            x = _stream.dense_row(row, belief)
            means, scales = predictive.moments(belief, x[None], row.offset[None])
            return None, (means[0], scales[0])

        return _stream.scan(of_dense, None, rows)[1]
    tables = by_column(belief, belief.loc), by_column(belief, belief.root, signed=False)

    def of_row(_: None, row: Rows) -> tuple[None, tuple[Array, Array]]:
        return None, independent(belief, row, lambda at: [gather(table, at) for table in tables])

    return _stream.scan(of_row, None, rows)[1]


def log_predictive(
    belief: Belief, means: Array, scales: Array, *, y: Array | None = None
) -> Float[Array, "rows outcomes"]:
    return predictive.log_probs(belief.likelihood, means, scales, y, _COST)


def log_probs(belief: Belief, latent: Array) -> Float[Array, "*rows outcomes"]:
    """The log-probabilities at known latent scores."""
    likelihood = belief.likelihood
    scores = likelihood.constrain(layout.scores_first(likelihood, latent))
    return jnp.moveaxis(likelihood.log_probs(scores), 0, -1)


def losses(belief: Belief, log_probs: Float[Array, "*rows outcomes"], y: Array) -> Array:
    y = jnp.broadcast_to(y, log_probs.shape[:-1])
    return -belief.likelihood.pick(jnp.moveaxis(log_probs, -1, 0), y)


def gradient(belief: Belief, latent: Array, row: Rows) -> Array:
    """That of one row's weighted log-likelihood in its latent scores."""
    return weighted(row.weight, belief.likelihood.latent_gradient(latent, row.y))
