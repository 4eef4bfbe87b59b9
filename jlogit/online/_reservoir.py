"""A fixed-size random sample of the rows that `svi` has reduced to a Gaussian.

A row's Gaussian site is a quadratic fit to its log-likelihood around the score that it had then,
its *anchor*. In a shuffled stream scores hardly move afterwards. In a sorted one they move far, and
the sites no longer say what the rows did. The sample shows when that has happened, and stands in
for all those rows when they are fitted again.
"""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from jlogit._core.arrays import matmul
from jlogit._data import Rows
from jlogit._gaussian import belief as beliefs
from jlogit._gaussian import layout
from jlogit._gaussian.belief import Belief
from jlogit.online import _scores, _stream

# Stale sites that move the mean by under half a posterior standard deviation are left alone.
_LEAST_ERROR = 0.25


def scores(belief: Belief, rows: Rows) -> Array:
    """The rows' scores at the belief's mean."""
    return beliefs.linear_scores(belief, rows.x, belief.loc) + belief.likelihood.lift(
        rows.offset, 1
    )


def added(
    sample: Rows, anchors: Array, count: Int[Array, ""], rows: Rows, belief: Belief
) -> tuple[Rows, Array, Int[Array, ""]]:
    """The sample, its anchors and the count of rows offered to it, after `rows`.

    This is weighted reservoir sampling with one reservoir per slot, to which rows are dealt in
    turn. A slot keeps one of its rows, with the weight of them all.
    """
    size = len(sample.y)

    def add(carry: tuple[Rows, Array, Array], rows: Rows) -> tuple[tuple[Rows, Array, Array], None]:
        sample, anchors, count = carry
        is_row = rows.weight > 0
        # A window has no gaps between its rows, so no slot misses its turn.
        places = count + jnp.arange(len(is_row), dtype=jnp.int32) - lax.argmax(is_row, 0, jnp.int32)
        slots = jnp.where(is_row, places % size, size)
        totals = sample.weight.at[slots].get(mode="clip") + rows.weight
        taken = jnp.where(_uniform(places, totals.dtype) * totals < rows.weight, slots, size)

        def put(old: Array, new: Array) -> Array:
            return old.at[taken].set(new.astype(old.dtype), mode="drop")

        weight = sample.weight.at[slots].set(totals, mode="drop")
        sample = dataclasses.replace(sample.per_row(put, rows), weight=weight)
        count = count + is_row.sum(dtype=jnp.int32)
        return (sample, put(anchors, scores(belief, rows)), count), None

    # No two rows of a batch share a slot.
    return _stream.in_batches(add, (sample, anchors, count), rows, size)[0]


def _uniform(places: Int[Array, " rows"], dtype: np.dtype) -> Array:
    """A draw from [0, 1) for each place, by MurmurHash3's finaliser. `jax.random` takes a loop."""
    bits = places.astype(jnp.uint32) * np.uint32(0x9E3779B9)
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return (bits >> 8).astype(dtype) / 2**24


def is_stale(
    sample: Rows, anchors: Array, count: Int[Array, ""], belief: Belief
) -> Bool[Array, ""]:
    """Whether the sites put the mean further off than a fit to the sample would.

    Both are squared distances in posterior standard deviations. The first is that of a Newton step
    on what the sites miss of the gradient, which has no noise from the labels.
    """

    def gradients(at: Array) -> Array:
        return jax.vmap(partial(_scores.gradient, belief))(at, sample)

    now = scores(belief, sample)
    at_anchors, changes = jax.jvp(gradients, (anchors,), (now - anchors,))
    missed = (gradients(now) - at_anchors - changes).reshape(len(now), -1)
    gradient = matmul(missed.T, sample.x).T
    if belief.fit_intercept:
        gradient = jnp.concatenate([gradient, missed.sum(0, keepdims=True)])
    error = (matmul(layout.by_weight(belief.likelihood, gradient), belief.root) ** 2).sum()

    # A sample of m rows out of n errs by n / m - 1 for each weight that the data can tell.
    num_told = len(belief.loc) - len(gradient) * belief.likelihood.ignores_shift
    total = jnp.maximum(sample.weight.sum(), jnp.finfo(error.dtype).tiny)
    typical_weight = (sample.weight / total * sample.weight).sum()
    unsampled = 1 - len(now) / jnp.maximum(count, 1).astype(error.dtype)
    return ~(error <= num_told * typical_weight * jnp.maximum(unsampled, _LEAST_ERROR))
