"""The normaliser, likelihoods, marginals and information measures of a chain.

Each costs O(time x tags²) per sequence. A NaN or ``+inf`` score, or an unknown tag, raises
`ValueError` unless it is masked; under a trace it gives NaN for that sequence alone.
"""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jlogit._core.arrays import ArrayLike
from jlogit.crf import (
    _calls,
    _chain,
    _exact,
    _information,
    _logs,
    _paths,
    _posterior,
    _segment_calls,
    _sweeps,
)
from jlogit.crf._arguments import ALLOWED, TAGS
from jlogit.crf._chain import Chain, Lattice
from jlogit.crf._segments import Segmentation, Segments

_MAX_PAIRS = 2**32


def log_partition(chain: Chain | Segments) -> Float[Array, "*batch"]:
    """``log Z``, the log of the summed exponential scores of all paths.

    It is 0 for an empty sequence and ``-inf`` if no path is legal.

    Examples:
        >>> chain = Chain(jnp.zeros((3, 2)), jnp.zeros((2, 2)))
        >>> round(float(jnp.exp(log_partition(chain))))
        8
    """
    if isinstance(chain, Segments):
        return _segment_calls.log_partition(chain)
    return _calls.run(_log_partition, chain)


def score(chain: Chain | Segments, tags: ArrayLike | Segmentation) -> Float[Array, "*batch"]:
    """The unnormalised log-probability of `tags`, of shape ``(..., time)`` or a `Segmentation`."""
    if isinstance(chain, Segments) or isinstance(tags, Segmentation):
        return _segment_calls.score(chain, tags)
    return _calls.run(_paths.path_score, chain, {TAGS: tags})


def log_prob(chain: Chain | Segments, tags: ArrayLike | Segmentation) -> Float[Array, "*batch"]:
    """``score - log_partition``, summed position by position so that long chains stay accurate.

    A forbidden path gives ``-inf``, as IOB1 tags do under BIO's constraints. For a `Chain`,
    `check_path` names the row and position. `Segments` take a `Segmentation`.
    """
    if isinstance(chain, Segments) or isinstance(tags, Segmentation):
        return _segment_calls.log_prob(chain, tags)
    return _calls.run(path_log_prob, chain, {TAGS: tags})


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
    return _calls.run(_partial_log_prob, chain, {ALLOWED: allowed})


def marginals(chain: Chain | Segments) -> Float[Array, "*batch_and_time tags"]:
    """The probability of each tag at each position; zero where masked or if no path is legal.

    For `Segments` it is the probability of each segment, laid out like their scores.
    """
    if isinstance(chain, Segments):
        return _segment_calls.marginals(chain)
    return _calls.run(_marginals, chain, returns="time tags")


def pair_marginals(chain: Chain) -> Float[Array, "*batch steps tags tags"]:
    """The probability of each pair of tags at each of the ``time - 1`` steps.

    They are laid out like `Chain.edges`: entry ``[t, i, j]`` is the probability of tag ``j`` at
    position ``t + 1`` and tag ``i`` at the last unmasked position before it. It is zero if
    ``t + 1`` is masked or begins a sequence.
    """
    chain = _chain.checked(chain)
    time, tags = _chain.sizes(chain)
    entries = math.prod(_chain.batch_shape(chain)) * (time - 1) * tags**2
    if entries > _MAX_PAIRS:
        raise ValueError(
            f"the result would hold {entries:,} probabilities and the limit is {_MAX_PAIRS:,}; "
            "split the batch. Their sum is the gradient of log_partition in the transitions."
        )
    return _calls.run(_pair_marginals, chain, returns="steps tags tags", copies=tags)


def entropy(chain: Chain | Segments) -> Float[Array, "*batch"]:
    """The entropy of the distribution over paths, in nats; 0 if no path is legal.

    Examples:
        >>> chain = Chain(jnp.zeros((3, 2)), jnp.zeros((2, 2)))
        >>> round(float(entropy(chain) / jnp.log(2)), 3)
        3.0
    """
    if isinstance(chain, Segments):
        return _segment_calls.entropy(chain)
    return _calls.run(_information.entropy, chain)


def kl(p: Chain, q: Chain) -> Float[Array, "*batch"]:
    """``KL(p || q)``, the mean of ``log p - log q`` over the paths of `p`, in nats.

    The chains need the same positions, tags, mask and resets; their batch axes broadcast. The
    result is ``inf``, with a zero gradient, if `q` forbids a path that `p` allows, and 0 if `p`
    allows none.
    """
    return _calls.run_on_pair(_information.kl, p, q)


def _log_partition(lattice: Lattice) -> Array:
    peaks, residuals, zero = _posterior.normaliser(lattice)
    return peaks.sum() + residuals.sum() + zero


def path_log_prob(lattice: Lattice, tags: Array) -> Array:
    # The normaliser, given the tags, carries the derivatives in these scores.
    held = {key: lax.stop_gradient(getattr(lattice, key)) for key in ("emissions", "start", "end")}
    terms = _paths.path_terms(replace(lattice, **held), tags)
    peaks, residuals, zero = _posterior.normaliser(lattice, tags)
    return less_normaliser(*terms, peaks, residuals).sum() - zero


def _partial_log_prob(lattice: Lattice, allowed: Array) -> Array:
    lattice = lattice.centred()
    narrowed = replace(lattice, emissions=jnp.where(allowed, lattice.emissions, -jnp.inf))
    *terms, own_zero = _posterior.normaliser(narrowed)
    *whole, zero = _posterior.normaliser(lattice)
    return less_normaliser(*terms, *whole).sum() - zero + own_zero


def less_normaliser(large: Array, small: Array, peaks: Array, residuals: Array) -> Array:
    """Each position's ``large + small`` less its share of ``log Z``, the large parts first."""
    # Without a legal path the terms are -inf already, and a -inf normaliser would make them NaN.
    return ((large - peaks) + small) - jnp.where(residuals > -jnp.inf, residuals, 0)


def _marginals(lattice: Lattice) -> Array:
    return _posterior.posterior(lattice).marginals


def _pair_marginals(lattice: Lattice) -> Array:
    lattice = lattice.centred()
    if _sweeps.is_fused(lattice):
        messages, log_probs = _logs.posterior(lattice)
        back = jax.vmap(_exact.predecessors, (None, 0, 0))(
            lattice, messages[:-1], lattice.positions()
        )
        pairs = back * jnp.exp(log_probs)[:, None]
        return jnp.where(lattice.is_linked[:, None, None], pairs, 0)[1:]
    if lattice.edges is None:
        # With edges, a posterior keeps the pairs of each step apart.
        shape = lattice.mask.shape + lattice.transitions.shape
        lattice = replace(lattice, edges=jnp.zeros(shape, lattice.transitions.dtype))
    return _exact.posterior(lattice).pairs[1:]
