"""The normaliser, likelihoods, marginals and information measures of a chain.

Each costs O(time x tags²) per sequence. A NaN or ``+inf`` score, or an unknown tag, raises
`ValueError` unless it is masked; under a trace it gives NaN for that sequence alone.
"""

import math
from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, Float

from jlogit._core.arrays import ArrayLike
from jlogit.crf import _calls, _chain, _exact, _information, _paths, _posterior
from jlogit.crf._chain import Chain, Lattice

_MAX_PAIRS = 2**32


def log_partition(chain: Chain) -> Float[Array, "*batch"]:
    """``log Z``, the log of the summed exponential scores of all paths.

    It is 0 for an empty sequence and ``-inf`` if no path is legal.

    Examples:
        >>> chain = Chain(jnp.zeros((3, 2)), jnp.zeros((2, 2)))
        >>> round(float(jnp.exp(log_partition(chain))))
        8
    """
    return _calls.run(_log_partition, chain)


def score(chain: Chain, tags: ArrayLike) -> Float[Array, "*batch"]:
    """The unnormalised log-probability of `tags`, of shape ``(..., time)``."""
    return _calls.run_on_tags(_paths.path_score, chain, tags)


def log_prob(chain: Chain, tags: ArrayLike) -> Float[Array, "*batch"]:
    """``score - log_partition``, summed position by position so that long chains stay accurate."""
    return _calls.run_on_tags(_log_prob, chain, tags)


def partial_log_prob(chain: Chain, allowed: ArrayLike) -> Float[Array, "*batch"]:
    """The log-probability that every position takes one of its allowed tags.

    This is the likelihood of a partly labelled sequence.

    Args:
        chain: The scores.
        allowed: ``(..., time, tags)``, bool or 0/1. A known tag is a one-hot row and an unknown
            one is a row of ones.

    Examples:
        >>> chain = Chain(jnp.zeros((2, 2)), jnp.zeros((2, 2)))
        >>> round(float(jnp.exp(partial_log_prob(chain, [[1, 0], [1, 1]]))), 3)
        0.5
    """
    return _calls.run_on_sets(_partial_log_prob, chain, allowed)


def marginals(chain: Chain) -> Float[Array, "*batch time tags"]:
    """The probability of each tag at each position; zero where masked or if no path is legal."""
    return _calls.run(_marginals, chain)


def pair_marginals(chain: Chain) -> Float[Array, "*batch steps tags tags"]:
    """The probability of each pair of tags at each of the ``time - 1`` steps.

    They are laid out like `Chain.edges`: entry ``[t, i, j]`` is the probability of tag ``j`` at
    position ``t + 1`` and tag ``i`` at the last unmasked position before it. It is zero if
    ``t + 1`` is masked or is the first unmasked position.
    """
    chain = _chain.checked(chain)
    time, tags = _chain.sizes(chain)
    entries = math.prod(_chain.batch_shape(chain)) * (time - 1) * tags**2
    if entries > _MAX_PAIRS:
        raise ValueError(
            f"the result would hold {entries:,} probabilities and the limit is {_MAX_PAIRS:,}; "
            "split the batch. Their sum is the gradient of log_partition in the transitions."
        )
    return _calls.run(_pair_marginals, chain)


def entropy(chain: Chain) -> Float[Array, "*batch"]:
    """The entropy of the distribution over paths, in nats; 0 if no path is legal.

    Examples:
        >>> chain = Chain(jnp.zeros((3, 2)), jnp.zeros((2, 2)))
        >>> round(float(entropy(chain) / jnp.log(2)), 3)
        3.0
    """
    return _calls.run(_information.entropy, chain)


def kl(p: Chain, q: Chain) -> Float[Array, "*batch"]:
    """``KL(p || q)``, the mean of ``log p - log q`` over the paths of `p`, in nats.

    The chains need the same positions, tags and mask; their batch axes broadcast. The result is
    ``inf``, with a zero gradient, if `q` forbids a path that `p` allows, and 0 if `p` allows none.
    """
    return _calls.run_on_pair(_information.kl, p, q)


def _log_partition(lattice: Lattice) -> Array:
    peaks, residuals, zero = _posterior.normaliser(lattice)
    return peaks.sum() + residuals.sum() + zero


def _log_prob(lattice: Lattice, tags: Array) -> Array:
    return _less_normaliser(lattice, *_paths.path_terms(lattice, tags))


def _partial_log_prob(lattice: Lattice, allowed: Array) -> Array:
    lattice = lattice.centred()
    narrowed = replace(lattice, emissions=jnp.where(allowed, lattice.emissions, -jnp.inf))
    peaks, residuals, zero = _posterior.normaliser(narrowed)
    return _less_normaliser(lattice, peaks, residuals) + zero


def _less_normaliser(lattice: Lattice, large: Array, small: Array) -> Array:
    """``sum(large + small) - log Z``, subtracted position by position, the large parts first."""
    peaks, residuals, zero = _posterior.normaliser(lattice)
    # Without a legal path the terms are -inf already, and a -inf normaliser would make them NaN.
    residuals = jnp.where(residuals > -jnp.inf, residuals, 0)
    return (((large - peaks) + small) - residuals).sum() - zero


def _marginals(lattice: Lattice) -> Array:
    return _posterior.posterior(lattice).marginals


def _pair_marginals(lattice: Lattice) -> Array:
    lattice = lattice.centred()
    if lattice.edges is None:
        # With edges, a posterior keeps the pairs of each step apart.
        shape = lattice.mask.shape + lattice.transitions.shape
        lattice = replace(lattice, edges=jnp.zeros(shape, lattice.transitions.dtype))
    return _exact.posterior(lattice).pairs[1:]
