"""Rank-normalised split R-hat and bulk effective sample size (Vehtari and others, 2021).

NumPyro's and ArviZ's own run on the host, so they could not be part of a jitted sampler.
"""

import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

from jlogit._matrix import map_rows


def diagnose(draws: Float[Array, "chains draws values"]) -> tuple[Array, Array]:
    """The R-hat and effective sample size of each value. A constant passes both."""
    return map_rows(_diagnose, jnp.moveaxis(draws, 2, 0), cost=draws[..., 0].size)


def _diagnose(draws: Float[Array, "chains draws"]) -> tuple[Array, Array]:
    half = draws.shape[1] // 2
    split = jnp.concatenate([draws[:, :half], draws[:, -half:]])
    bulk, median = _normal_scores(split)
    r_hat = jnp.maximum(_r_hat(bulk), _r_hat(_normal_scores(jnp.abs(split - median))[0]))
    is_constant, poison = (split == split[0, 0]).all(), 0 * split.sum()
    return (
        jnp.where(is_constant, 1, r_hat) + poison,
        jnp.where(is_constant, split.size, _effective_size(bulk)) + poison,
    )


def _normal_scores(draws: Array) -> tuple[Array, Array]:
    """The normal quantiles of the draws' ranks, and the median."""
    ordered, count = jnp.sort(draws.ravel()), draws.size
    below, through = (jnp.searchsorted(ordered, draws, side) for side in ("left", "right"))
    ranks = (below + through + 1).astype(draws.dtype) / 2
    return ndtri((ranks - 3 / 8) / (count + 1 / 4)), ordered[count // 2 - 1 : count // 2 + 1].mean()


def _variances(chains: Array) -> tuple[Array, Array]:
    """The variance within a chain, and the estimate of the posterior's from all of them."""
    return chains.var(1, ddof=1).mean(), chains.var(1).mean() + chains.mean(1).var(ddof=1)


def _r_hat(chains: Array) -> Array:
    within, total = _variances(chains)
    return jnp.sqrt(total / within)


def _effective_size(chains: Array) -> Array:
    length, (within, total) = chains.shape[1], _variances(chains)
    spectrum = jnp.fft.rfft(chains - chains.mean(1, keepdims=True), 2 * length)
    covariances = jnp.fft.irfft((jnp.abs(spectrum) ** 2).mean(0))[: length - length % 2] / length
    correlations = (1 - (within - covariances) / total).at[0].set(1)
    # Geyer's rule: sums of neighbouring lags are positive and fall, until noise takes over.
    pairs = lax.cummin(correlations.reshape(-1, 2).sum(1)).clip(0)
    # As in Stan and ArviZ, the first even lag left out counts once, which steadies the estimate
    # for chains that alternate.
    rest = jnp.where(pairs[-1] > 0, 0, correlations[2 * jnp.argmin(pairs)].clip(0))
    return chains.size / jnp.maximum(2 * pairs.sum() - 1 + rest, 1 / jnp.log10(chains.size))
