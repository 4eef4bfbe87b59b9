"""The normaliser, likelihood, marginals and best path of a chain.

Each costs O(time x tags²) per sequence. A NaN or ``+inf`` score, or an unknown tag, raises
`ValueError` unless it is masked; under a trace it gives NaN for that sequence alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jlogit._arrays import AnyArray, ArrayLike, as_indices, describe_first, is_traced
from jlogit._labels import class_indices
from jlogit.crf import _chain, _paths, _posterior
from jlogit.crf._chain import Chain, Lattice


def log_partition(chain: Chain) -> Float[Array, "*batch"]:
    """``log Z``, the log of the summed exponential scores of all paths.

    It is 0 for an empty sequence and ``-inf`` if no path is legal.

    Example:
        >>> chain = Chain(jnp.zeros((3, 2)), jnp.zeros((2, 2)))
        >>> round(float(jnp.exp(log_partition(chain))))
        8
    """
    return run(_log_partition, chain)


def score(chain: Chain, tags: ArrayLike) -> Float[Array, "*batch"]:
    """The unnormalised log-probability of `tags`, of shape ``(..., time)``."""
    return run(_paths.path_score, chain, tags=tags)


def log_prob(chain: Chain, tags: ArrayLike) -> Float[Array, "*batch"]:
    """``score - log_partition``, summed position by position so that long chains stay accurate."""
    return run(_log_prob, chain, tags=tags)


def marginals(chain: Chain) -> Float[Array, "*batch time tags"]:
    """The probability of each tag at each position; zero where masked or if no path is legal."""
    return run(_marginals, chain)


def viterbi(chain: Chain) -> tuple[Int[Array, "*batch time"], Float[Array, "*batch"]]:
    """The best path and its score.

    A masked position decodes to -1. If no path is legal, all do and the score is ``-inf``.

    Example:
        >>> tags, best = viterbi(Chain(jnp.eye(2), jnp.zeros((2, 2))))
        >>> tags.tolist(), float(best)
        ([0, 1], 2.0)
    """
    return run(_viterbi, chain)


def _log_partition(lattice: Lattice) -> Array:
    peaks, residuals, zero = _posterior.normaliser(lattice)
    return peaks.sum() + residuals.sum() + zero


def _log_prob(lattice: Lattice, tags: Array) -> Array:
    peaks, residuals, zero = _posterior.normaliser(lattice)
    emissions, others = _paths.path_terms(lattice, tags)
    # Without a legal path the terms are -inf already, and a -inf normaliser would make them NaN.
    residuals = jnp.where(residuals > -jnp.inf, residuals, 0)
    return (((emissions - peaks) + others) - residuals).sum() - zero


def _marginals(lattice: Lattice) -> Array:
    return _posterior.posterior(lattice).marginals


def _viterbi(lattice: Lattice) -> tuple[Array, Array]:
    tags = _paths.best_path(lattice)
    is_legal = ((tags >= 0) == lattice.mask).all()
    return tags, jnp.where(is_legal, _paths.path_score(lattice, tags), -jnp.inf)


_NO_TAGS: Any = object()


def run(function: Callable[..., Any], chain: Chain, *, tags: ArrayLike = _NO_TAGS) -> Any:
    """Check a call, then evaluate ``function(lattice[, tags])`` over the batch."""
    chain = _chain.checked(chain)
    path = None if tags is _NO_TAGS else _checked_tags(chain, tags)
    result, is_bad = _evaluate(function, chain, path)
    if not is_traced(result, chain, path) and is_bad:
        _chain.check_values(chain)
        _raise_bad_tag(chain, path)
    return result


@partial(jax.jit, static_argnames="function")
def _evaluate(function: Callable[..., Any], chain: Chain, tags: Array | None) -> tuple[Any, Array]:
    def one(lattice: Lattice, *path: Array) -> tuple[Any, Array]:
        is_unknown = ((path[0] < 0) & lattice.mask).any() if path else jnp.bool_(False)
        return function(lattice, *path), is_unknown

    extras = [] if tags is None else [(class_indices(tags, _chain.sizes(chain)[1]), 1)]
    (result, is_unknown), is_bad = _chain.over_batch(one, chain, *extras)
    is_bad |= is_unknown
    return jax.tree.map(lambda leaf: _chain.spoil(leaf, is_bad), result), is_bad.any()


def _checked_tags(chain: Chain, tags: ArrayLike) -> AnyArray:
    tags, time = as_indices("tags", tags), _chain.sizes(chain)[0]
    if tags.shape[-1:] != (time,):
        raise ValueError(
            f"tags has shape {tags.shape}, expected (..., {time}); give one tag index per position."
        )
    _chain.batch_shape(chain, tags=tags.shape[:-1])
    return tags


def _raise_bad_tag(chain: Chain, tags: AnyArray | None) -> None:
    count = _chain.sizes(chain)[1]
    given, mask = np.broadcast_arrays(np.asarray(tags), True if chain.mask is None else chain.mask)
    found = describe_first("tags", given, ~np.isin(given, np.arange(count)) & (mask != 0))
    raise ValueError(f"{found}; tags are the integers 0 to {count - 1}. Mask padded positions.")
