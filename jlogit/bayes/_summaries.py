"""What each prediction computes from a posterior and checked rows, on either back end."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlogit._core import devices, dispatch
from jlogit._core.arrays import float_dtype, weighted
from jlogit._core.backend import special, xp
from jlogit._core.records import record
from jlogit._core.softmax import log_softmax
from jlogit._data import Rows
from jlogit._gaussian import Belief, predictive
from jlogit._matrix import is_sparse
from jlogit.bayes import _scores
from jlogit.bayes._draws import Draws, num_listed
from jlogit.likelihoods import Likelihood

Posterior = Belief | Draws


@record
class Uncertainty:
    """The entropy of each row's prediction in nats, split by its cause.

    Attributes:
        total: The sum of the other two.
        noise: What would be left if the weights were known: the aleatoric part.
        ignorance: What more data could remove: the epistemic part, which is the mutual
            information between the label and the weights.
    """

    total: Float[Array, " *rows"]
    noise: Float[Array, " *rows"]
    ignorance: Float[Array, " *rows"]


def kind_of(posterior: Posterior) -> tuple[np.dtype, Likelihood]:
    if isinstance(posterior, Draws):
        return float_dtype(posterior.models.coef), posterior.models.likelihood
    return posterior.loc.dtype, posterior.likelihood


def _is_group(groups: Any) -> Array:
    # Against unsigned groups, an integer -1 would wrap around.
    return (groups >= -1.0) & (groups % 1 == 0)


@partial(dispatch.either, static_argnums=(0, 1))
@devices.maps_rows
def summarised(
    call: str, shown: np.dtype, posterior: Posterior, given: Rows, groups: Any, tail: Any
) -> tuple[Any, Array]:
    """The result of the public function named `call`, in the dtype `shown`; and if it has NaN."""
    (dtype, likelihood), x, rows = kind_of(posterior), given.x, given.x.shape[:-1]
    count, each = math.prod(rows), likelihood.coef_shape
    if not is_sparse(x):
        x = x.astype(dtype).reshape(count, x.shape[-1])
    offset = xp.full((*rows, *each), 0 if given.offset is None else given.offset, dtype)
    offset = offset.reshape(count, *each)
    y = None if given.y is None else likelihood.encode(given.y, dtype, given.weight).reshape(count)
    if tail is not None:
        tail = xp.where((tail > 0) & (tail < 0.5), tail, xp.nan).astype(dtype)
    if isinstance(posterior, Draws):
        shape = count, num_listed(posterior) or 1
        groups = jnp.full(shape, -1) if groups is None else groups.reshape(shape)
        offset = jax.vmap(jnp.where, (0, 0, None))(_is_group(groups).all(1), offset, jnp.nan)
        summarise = partial(_of_values, call, likelihood, tail)
        result = _scores.over_draws(summarise, posterior, x, offset, groups.astype(jnp.int32), y)
    else:
        summarise = partial(_of_normal, call, likelihood, tail)
        moments = predictive.moments(posterior, x, offset)
        result = predictive.over_rows(summarise, *moments, y, cost=likelihood.nodes_per_row)
    is_bad = xp.isnan(sum(leaf.sum(tuple(range(1, leaf.ndim))) for leaf in jax.tree.leaves(result)))
    is_bad = (is_bad if given.weight is None else is_bad & (given.weight != 0)).any()
    result = jax.tree.map(lambda leaf: leaf.reshape((*rows, *leaf.shape[1:])), result)
    return jax.tree.map(lambda leaf: leaf.astype(shown), result), is_bad


def _split(log_probs: Float[Array, "outcomes values *rows"], weights: Array | float) -> Uncertainty:
    masses = weights * xp.exp(log_probs)
    log_means = special.logsumexp(log_probs + xp.log(weights), 1, keepdims=True)
    noise = -weighted(masses, log_probs).sum((0, 1))
    # The divergence, as terms that are each positive and of second order in `log_ratio`. The terms
    # of first order sum to zero, but their rounding would drown what a narrow posterior leaves.
    log_ratio = xp.where(masses > 0, log_probs - log_means, 0)
    lower = xp.maximum(log_ratio, -1)
    terms = xp.where(
        (masses > 0) & (log_ratio > -1),
        masses * (lower + xp.expm1(-lower)),
        masses * (log_ratio - 1) + weights * xp.exp(log_means),
    )
    ignorance = terms.sum((0, 1))
    return Uncertainty(noise + ignorance, noise, ignorance)


def _of_log_probs(call: str, likelihood: Likelihood, log_probs: Array, y: Array | None) -> Array:
    """What a call shows of one row's predictive log-probabilities."""
    if y is not None:
        return likelihood.pick(log_probs, y)
    return likelihood.reported(xp.exp(log_probs) if call == "predict_proba" else log_probs)


def _of_values(call: str, likelihood: Likelihood, tail: Any, scores: Array, y: Any) -> Any:
    """The summary of one row's equally likely scores."""
    log_probs, count = likelihood.log_probs(scores, y), scores.shape[-1]
    if call == "uncertainty":
        result = _split(log_probs, 1 / count)
    elif call == "credible_interval":
        probs = likelihood.reported(jnp.exp(log_probs))
        result = tuple(jnp.quantile(probs, jnp.stack([tail, 1 - tail]), 0))
    else:
        averaged = jax.nn.logsumexp(log_probs, 1) - math.log(count)
        # Normalising again gives a probability near 1 the digits of the others.
        averaged = averaged if likelihood.num_outcomes is None else log_softmax(averaged)
        result = _of_log_probs(call, likelihood, averaged, y)
    return predictive.if_finite(result, scores)


def _of_normal(
    call: str, likelihood: Likelihood, tail: Any, mean: Array, scale: Array, y: Any
) -> Any:
    """The summary of one row's normal scores."""
    if call == "credible_interval":
        return likelihood.interval(mean, scale, tail)
    if call == "uncertainty":
        scores, weights = likelihood.nodes(mean, scale)
        return _split(likelihood.log_probs(scores), weights)
    return _of_log_probs(call, likelihood, likelihood.log_predictive(mean, scale, y), y)
