"""Paths from a chain: the best, the k best, the most accurate, and random ones.

A masked position decodes to -1. So does every position of a path that does not exist.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jlogit._core import buckets, checks, control, devices
from jlogit.crf import (
    _calls,
    _chain,
    _padding,
    _paths,
    _posterior,
    _ranking,
    _segment_calls,
    _walks,
)
from jlogit.crf._chain import Chain, Lattice
from jlogit.crf._segments import Segmentation, Segments

MAX_PATHS = 10_000
# With its scratch, a result of this many tags takes up to 8 GB.
MAX_ENTRIES = 2**29


@overload
def viterbi(chain: Chain) -> tuple[Int[Array, "*batch time"], Float[Array, "*batch"]]: ...
@overload
def viterbi(chain: Segments) -> tuple[Segmentation, Float[Array, "*batch"]]: ...
def viterbi(chain: Chain | Segments) -> tuple[Array | Segmentation, Array]:
    """The best path and its score; for `Segments`, the best `Segmentation`.

    A masked position decodes to -1. If no path is legal, all do and the score is ``-inf``.

    Examples:
        >>> tags, best = viterbi(Chain(jnp.eye(2), jnp.zeros((2, 2))))
        >>> tags.tolist(), float(best)
        ([0, 1], 2.0)
    """
    if isinstance(chain, Segments):
        return _segment_calls.viterbi(chain)
    return _calls.run(_viterbi, chain, returns="time,")


def top_k(chain: Chain, k: int) -> tuple[Int[Array, "*batch k time"], Float[Array, "*batch k"]]:
    """The `k` best paths and their scores, best first.

    If fewer than `k` paths are legal, the remaining rows have tags -1 and score ``-inf``. After
    one Viterbi pass, each path takes time of order ``time x tags + k``.

    Args:
        chain: The scores.
        k: From 1 to 10,000. It is static under `jax.jit`.

    Examples:
        >>> tags, scores = top_k(Chain(jnp.array([[1.0, 2.0]]), jnp.zeros((2, 2))), 3)
        >>> tags.tolist(), scores.tolist()
        ([[1], [0], [-1]], [2.0, 1.0, -inf])
    """
    chain, k = _chain.checked(chain), checks.count("k", k)
    if k > MAX_PATHS:
        raise ValueError(
            f"k is {k:,}; top_k finds from 1 to {MAX_PATHS:,} paths. For more, use crf.sample."
        )
    _check_size(chain, k)
    return _calls.run(_top_k, chain, returns="k time, k", copies=k, k=k)


def marginal_decode(chain: Chain) -> Int[Array, "*batch time"]:
    """The legal path with the most correct tags in expectation.

    That is the most probable tag at each position, unless those tags form a forbidden path.
    `viterbi` gives the path most likely to be correct as a whole.
    """
    return _calls.run(_marginal_decode, chain, returns="time")


@overload
def sample(
    key: PRNGKeyArray, chain: Chain, shape: int | Sequence[int] = ()
) -> Int[Array, "*shape_and_batch time"]: ...
@overload
def sample(key: PRNGKeyArray, chain: Segments, shape: int | Sequence[int] = ()) -> Segmentation: ...
def sample(
    key: PRNGKeyArray, chain: Chain | Segments, shape: int | Sequence[int] = ()
) -> Array | Segmentation:
    """Exact, independent draws of paths or segmentations, of shape ``(*shape, *batch, time)``.

    After one forward pass, each draw takes time of order ``time x tags``. `shape` is static under
    `jax.jit`.

    Examples:
        >>> chain = Chain(jnp.zeros((4, 3, 2)), jnp.zeros((2, 2)))
        >>> sample(jax.random.key(0), chain, (10,)).shape
        (10, 4, 3)
    """
    checks.key(key)
    if isinstance(chain, Segments):
        return _segment_calls.sample(key, chain, checks.shape("shape", shape), MAX_ENTRIES)
    chain, shape = _chain.checked(chain), checks.shape("shape", shape)
    _check_size(chain, math.prod(shape))
    time, tags = _chain.sizes(chain)
    if not (buckets.may_pad(key, chain) and buckets.extends_draws(key)):
        return _calls.finish(_sample(key, chain, shape, np.int32(time)), chain)
    width = _calls.width(chain) + math.prod(shape) * tags
    padding = _padding.plan(_chain.batch_shape(chain), _chain.axis_lengths(time, tags), width)
    draws = _calls.finish(_sample(key, padding.chain(chain), shape, np.int32(time)), chain)
    return padding.trimmed(draws, ("time",), len(shape))


def _check_size(chain: Chain, paths: int) -> None:
    entries = paths * math.prod(_chain.batch_shape(chain)) * _chain.sizes(chain)[0]
    if entries > MAX_ENTRIES:
        raise ValueError(
            f"the result would hold {entries:,} tags and the limit is {MAX_ENTRIES:,}; ask for "
            "fewer paths or split the batch."
        )


def _viterbi(lattice: Lattice) -> tuple[Array, Array]:
    tags = _walks.best_path(lattice)
    is_legal = ((tags >= 0) == lattice.mask).all()
    return tags, jnp.where(is_legal, _paths.path_score(lattice, tags), -jnp.inf)


def _top_k(lattice: Lattice, k: int) -> tuple[Array, Array]:
    tags, exists = _ranking.best_paths(lattice, k)
    scores = jnp.where(exists, jax.vmap(_paths.path_score, (None, 0))(lattice, tags), -jnp.inf)
    # Summed afresh, the scores of nearly tied paths can come out in the other order.
    order = jnp.argsort(lax.stop_gradient(scores), descending=True, stable=True)
    return tags[order], scores[order]


def _marginal_decode(lattice: Lattice) -> Array:
    lattice = lax.stop_gradient(lattice)
    rules = lattice.map_scores(lambda scores: jnp.where(scores > -jnp.inf, 0, scores))
    gains = rules.emissions + _posterior.posterior(lattice).marginals
    return _walks.best_path(replace(rules, emissions=gains))


@partial(control.jit, static_argnums=2)
def _sample(
    key: PRNGKeyArray, chain: Chain, shape: tuple[int, ...], given_time: Array
) -> _calls.Outcome:
    batch, time = _chain.batch_shape(chain), _chain.sizes(chain)[0]
    tags, is_bad = _draw(key, chain, math.prod(shape), given_time)
    return jnp.moveaxis(tags, -2, 0).reshape(*shape, *batch, time), is_bad


@devices.maps_rows
def _draw(key: PRNGKeyArray, chain: Chain, count: int, time: Array) -> _calls.Outcome:
    def one(lattice: Lattice, index: Array) -> Array:
        return _walks.random_paths(jax.random.fold_in(key, index[0]), lattice, count, time)

    batch = _chain.batch_shape(chain)
    indices = jnp.arange(math.prod(batch)).reshape(*batch, 1)
    return _calls.outcome(*_chain.over_batch(one, chain, (indices, 1)))
