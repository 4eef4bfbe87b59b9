"""Where a belief's weights stand among the scores.

The weights are one vector: the coefficients, then the constants. As a table, they have a row for
each feature and one for the constants, and a column for each latent score.
"""

import math

from jaxtyping import Array

from jlogit._core.backend import xp
from jlogit.likelihoods import Likelihood


def by_score(likelihood: Likelihood, values: Array, *, signed: bool = True) -> Array:
    """`values`, whose first axis is the weights, as a table. See `Likelihood.to_scores`."""
    width = math.prod(likelihood.score_shape)
    if not likelihood.has_thresholds:
        return values.reshape(len(values) // width, *likelihood.score_shape, *values.shape[1:])
    constants = likelihood.to_scores(values[-width:], signed=signed)
    return xp.concatenate([likelihood.lift(values[:-width], 1), constants[None]])


def by_weight(likelihood: Likelihood, table: Array, *, signed: bool = True) -> Array:
    """The inverse, and the transpose, of `by_score` for a vector."""
    if not likelihood.has_thresholds:
        return table.ravel()
    constants = likelihood.to_weights(table[-1], signed=signed)
    return xp.concatenate([likelihood.lower(table[:-1], 1), constants])


def columns_of(likelihood: Likelihood, table: Array, mixing: Array) -> Array:
    """The weights' coefficients in combinations ``(scores, count)`` of one row's scores.

    `table` holds the row times the units of the weights, with an axis of scores even for one.
    """
    mixed = table[..., None] * mixing
    return by_weight(likelihood, mixed).reshape(-1, mixing.shape[1])


def scores_last(likelihood: Likelihood, scores: Array) -> Array:
    return xp.moveaxis(scores, 0, -1) if likelihood.score_shape else scores


def scores_first(likelihood: Likelihood, scores: Array) -> Array:
    return xp.moveaxis(scores, -1, 0) if likelihood.score_shape else scores


def uncentred(
    likelihood: Likelihood, weights: Array, origin: Array, *, signed: bool = True
) -> Array:
    """Weights ``(..., weights)`` of ``x - origin``, as the weights that give `x` those scores."""
    stack, d, classes = weights.shape[:-1], origin.shape[-1], likelihood.coef_shape
    coef, constants = xp.split(weights, [d * math.prod(classes)], axis=-1)
    origin = xp.broadcast_to(origin, (*stack, d)).reshape(*stack, d, *[1] * len(classes))
    shift = (origin * coef.reshape(*stack, d, *classes)).sum(len(stack))
    shift = likelihood.lift(xp.moveaxis(shift, -1, 0) if classes else shift)
    shift = xp.moveaxis(likelihood.to_weights(shift, signed=signed), 0, -1)
    return xp.concatenate([coef, constants - shift], -1)
