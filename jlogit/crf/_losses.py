"""Training losses that refine ``-log_prob``: with weights for tokens and tags, and with costs."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jlogit._core.arrays import ArrayLike, as_array, is_traced
from jlogit.crf import _calls, _chain, _logs, _paths
from jlogit.crf._arguments import COSTS, TAG_WEIGHTS, TAGS, TOKEN_WEIGHTS
from jlogit.crf._chain import Chain, Lattice, Position
from jlogit.crf._exact import log_softmax
from jlogit.crf._inference import path_log_prob


def weighted_loss(
    chain: Chain,
    tags: ArrayLike,
    *,
    token_weights: ArrayLike | None = None,
    tag_weights: ArrayLike | None = None,
) -> Float[Array, "*batch"]:
    """``-sum_t token_weights[t] * tag_weights[tags[t]] * log P(tags[t] | the tags before t)``.

    With weights of 1 the chain rule makes this ``-log_prob``. Every term is non-negative. A weight
    of 0 drops its term, though the next tag is still conditioned on that one. A forbidden
    step of positive weight gives ``inf``; `check_path` names its row and position.

    Args:
        chain: The scores.
        tags: ``(..., time)``.
        token_weights: ``(..., time)``, finite and not negative.
        tag_weights: ``(..., tags)``, likewise. Raise those of rare tags.

    Examples:
        >>> chain = Chain(jnp.zeros((2, 2)), jnp.zeros((2, 2)))
        >>> round(float(weighted_loss(chain, [0, 1], tag_weights=[1, 3]) / jnp.log(2)), 3)
        4.0
    """
    weights = {TOKEN_WEIGHTS: token_weights, TAG_WEIGHTS: tag_weights}
    given = {kind: value for kind, value in weights.items() if value is not None}
    return _calls.run(_weighted_loss, chain, {TAGS: tags} | given)


def softmax_margin_loss(
    chain: Chain, tags: ArrayLike, *, costs: ArrayLike = 1.0
) -> Float[Array, "*batch"]:
    """``log sum_path exp(score(path) + sum_t costs[tags[t], path[t]]) - score(tags)``.

    This is Gimpel and Smith's softmax-margin loss. With costs of 0 it is ``-log_prob``. A
    forbidden path gives ``inf``; `check_path` names the row and position.

    Args:
        chain: The scores.
        tags: ``(..., time)``.
        costs: ``(..., tags, tags)``, finite and not negative; entry ``[i, j]`` is the cost of
            predicting ``j`` where ``i`` is true. One number stands for every entry. The right tag
            costs nothing, whatever the diagonal holds.

    Examples:
        >>> chain = Chain(jnp.zeros((1, 2)), jnp.zeros((2, 2)))
        >>> round(float(jnp.exp(softmax_margin_loss(chain, [0], costs=jnp.log(3.0)))), 3)
        4.0
    """
    chain, costs = _chain.checked(chain), as_array("costs", costs)
    if not costs.ndim:
        shape = (_chain.sizes(chain)[1],) * 2
        costs = jnp.broadcast_to(costs, shape) if is_traced(costs) else np.full(shape, costs)
    return _calls.run(_softmax_margin_loss, chain, {TAGS: tags, COSTS: costs})


def _softmax_margin_loss(lattice: Lattice, tags: Array, costs: Array) -> Array:
    # Costs added to large emissions would be rounded, so those are taken from the true tag's.
    true = lax.stop_gradient(_paths.at_tags(lattice.emissions, tags))
    emissions = lattice.emissions - jnp.where(jnp.isfinite(true), true, 0)[:, None]
    costs = jnp.where(jnp.eye(len(costs), dtype=bool), 0, costs)
    return -path_log_prob(replace(lattice, emissions=emissions + costs[tags]), tags)


def _weighted_loss(
    lattice: Lattice,
    tags: Array,
    token_weights: Array | None = None,
    tag_weights: Array | None = None,
) -> Array:
    weights = jnp.where(lattice.mask, 1 if token_weights is None else token_weights, 0)
    weights = weights if tag_weights is None else weights * tag_weights[tags]
    log_probs = _conditionals(lattice.centred(), tags)
    # An impossible tag must not turn a weight of zero, or the weights' gradient, into NaN.
    is_possible = log_probs > -jnp.inf
    total = -(weights * jnp.where(is_possible, log_probs, 0)).sum()
    return total + jnp.where((~is_possible & (weights > 0)).any(), jnp.inf, 0)


def _conditionals(lattice: Lattice, tags: Array) -> Float[Array, " time"]:
    """``log P(tags[t] | the tags before t)``, where the position is not masked."""

    def scores(here: Position, previous: Array, onward: Array) -> Array:
        pairs = lattice.transitions[previous]
        pairs = pairs if here.edges is None else pairs + here.edges[previous]
        return _logs.with_emissions(here, jnp.where(here.is_linked, pairs, lattice.start) + onward)

    steps = lattice.positions(), _paths.previous_tags(lattice, tags), _logs.futures(lattice)
    return _paths.at_tags(log_softmax(jax.vmap(scores)(*steps).T).T, tags)
