"""Integrals of a link's log-likelihood against a normal score, at any width.

A binary likelihood depends on the weights through one score, so every expectation is
one-dimensional. The link bends within a few units of zero while the normal may be thousands wide,
which defeats Gauss-Hermite. The trapezoid rule in ``asinh(score)`` resolves both scales.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jlogit import _log_probs
from jlogit._core import devices
from jlogit._core.arrays import weighted
from jlogit._core.derivatives import ratio
from jlogit.links import Link, cloglog

_NODES = 64
_REACH = 6.5
_BEND = 2.0
_NUMBERS_AT_ONCE = 1 << 18


def over_rows(function: Callable[..., Any], *per_row: Array, cost: int = _NODES) -> Any:
    """Map a function over rows, a few at a time, given that each needs `cost` numbers."""
    at_once = max(_NUMBERS_AT_ONCE // cost, 8)
    if len(per_row[0]) <= at_once:
        return jax.vmap(function)(*per_row)
    in_batches = partial(lax.map, lambda row: function(*row), batch_size=at_once)
    return devices.over_shards(in_batches, per_row)


def _is_wide(middle: Array, sd: Array) -> Array:
    return (sd > 1) & (jnp.abs(middle) < 2 * _REACH * sd)


def _rule(mean: Array, sd: Array, focus: Array | float = 0.0) -> tuple[Array, Array, Array]:
    """Nodes for a standard normal ``e``, the scores ``mean + sd * e``, and the nodes' spacing.

    The nodes cover the neighbourhood of ``e = focus``. Nothing here has a derivative.
    """
    mean, sd, focus = lax.stop_gradient((mean, sd, focus))
    grid = np.linspace(-1, 1, _NODES, dtype=mean.dtype)
    middle = mean + sd * focus
    is_wide = _is_wide(middle, sd)
    low, high = (jnp.arcsinh((middle + side * _REACH * sd) / _BEND) for side in (-1, 1))
    growth = jnp.exp((high + low) / 2 + (high - low) / 2 * grid)
    even, stretched = focus + _REACH * grid, _BEND * (growth - 1 / growth) / 2
    stretch = _BEND * (growth + 1 / growth) / 2 / sd * (high - low) / 2
    return (
        jnp.where(is_wide, (stretched - mean) / sd, even),
        jnp.where(is_wide, stretched, mean + sd * even),
        jnp.where(is_wide, stretch, _REACH) * (2 / (_NODES - 1) * (2 * jnp.pi) ** -0.5),
    )


def normal_rule(mean: Array, sd: Array) -> tuple[Array, Array]:
    """Weights and scores for a mean over ``N(mean, sd**2)``."""
    nodes, _, spacing = _rule(mean, sd)
    return jax.nn.softmax(jnp.log(spacing) - nodes**2 / 2), mean + sd * nodes


def expectations(
    function: Callable[[int, Array], Array],
    orders: int,
    mean: Array,
    sd: Array,
    focus: Array | float = 0.0,
) -> list[Array]:
    """Normal means of ``function(k, score)``, a `k`-th derivative, for k below `orders` (1 to 3).

    Under a wide normal, a second derivative's mean is a tiny difference of large terms. So there
    the density is differentiated in place of the function: the scores stay, and their mass moves.
    """
    nodes, scores, spacing = _rule(mean, sd, focus)
    is_wide = _is_wide(mean + sd * focus, sd)
    fixed_mean, fixed_sd = lax.stop_gradient((mean, sd))
    motion, width = mean - fixed_mean + (sd - fixed_sd) * nodes, jnp.where(is_wide, sd, 1)
    scores += jnp.where(is_wide, 0, motion)
    nodes -= jnp.where(is_wide, motion, 0) / width
    weights = spacing * (lax.stop_gradient(width) / width) * jnp.exp(-(nodes**2) / 2)
    # The nodes are sparse far from zero, so the mass that they miss is put at the mean.
    centres = [jnp.where(is_wide, function(k, fixed_mean), 0) for k in range(min(orders, 2))]
    terms = [function(k, scores) - centre for k, centre in enumerate(centres)]
    if orders > 2:
        terms.append(jnp.where(is_wide, terms[1] * nodes / width, function(2, scores)))
    return [(weights * t).sum() + centre for t, centre in zip(terms, [*centres, 0], strict=False)]


def expected_log_likelihood(
    link: Link, orders: int, mean: Array, sd: Array, y: Array
) -> list[Array]:
    """The mean of one row's log-likelihood and of its derivatives below order `orders`."""
    label = jnp.ones_like(y) if link is cloglog else y
    # A wide row that is well predicted has all its loss in the tail past zero.
    side = 2 * label - 1
    focus = jnp.where(sd > 1, -side * jnp.clip(side * mean / sd - 4, 0, 2.5), 0)
    terms = expectations(
        lambda k, scores: _log_probs.bernoulli(link, k, scores, label), orders, mean, sd, focus
    )
    if link is not cloglog:
        return terms
    # A negative's loss is exp(score), whose mean can come from far beyond the nodes.
    negative = (y - 1) * jnp.exp(jnp.where(y < 1, mean + sd**2 / 2, 0))
    return [y * positive + negative for positive in terms]


def _total(terms: Array) -> Array:
    """The sum over the nodes. XLA spends two kernels on a sum of more than 32 terms."""
    return jnp.add(*jnp.split(terms, 2, -1)).sum(-1)


def _tilted(link: Link, mean: Array, sd: Array, y: Array, weight: Array) -> tuple[Array, ...]:
    """The standard normal times one row's likelihood: nodes, their mass, and its log-scale."""

    def log_likelihood(nodes: Array) -> Array:
        return weighted(weight, _log_probs.bernoulli(link, 0, mean + sd * nodes, y))

    # A surprising label moves the mass many standard deviations toward a score of zero.
    farthest = jnp.where(sd > 0, jnp.clip(ratio(-mean, sd), -256, 256), 0)
    candidates = lax.stop_gradient(farthest) * np.linspace(0, 1, _NODES, dtype=mean.dtype) ** 2
    focus = candidates[jnp.argmax(log_likelihood(candidates) - candidates**2 / 2)]
    nodes, _, spacing = _rule(mean, sd, focus)
    log_density = log_likelihood(nodes) - nodes**2 / 2
    top = lax.stop_gradient(jnp.maximum(*jnp.split(log_density, 2)).max())
    top = jnp.where(top > -jnp.inf, top, 0)
    return nodes, spacing * jnp.exp(log_density - top), top


def log_predictive(link: Link, mean: Array, sd: Array) -> tuple[Array, Array]:
    """``log E F(score)`` and ``log E (1 - F(score))``, each accurate when it is tiny."""
    # Integrate the less likely label; the other follows without cancellation.
    is_positive = link.log_cdf(mean) < link.log_sf(mean)
    _, mass, scale = _tilted(link, mean, sd, is_positive.astype(mean.dtype), jnp.ones_like(mean))
    lesser = scale + jnp.log(_total(mass))
    greater = jnp.log1p(-jnp.exp(lesser))
    return jnp.where(is_positive, lesser, greater), jnp.where(is_positive, greater, lesser)


def tilted_moments(
    link: Link, mean: Array, sd: Array, y: Array, weight: Array
) -> tuple[Array, Array]:
    """The mean and standard deviation of the standardised score after seeing one row."""
    nodes, mass, _ = _tilted(link, mean, sd, y, weight)
    total = _total(mass)
    shift = _total(mass * nodes) / total
    variance = _total(mass * (nodes - shift) ** 2) / total
    # A very heavy row is narrower than the nodes. Unit curvature bounds what it can teach.
    return shift, jnp.sqrt(jnp.maximum(variance, 1 / (1 + weight * sd**2)))
