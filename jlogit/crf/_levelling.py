"""Taking scores that would swallow the others out of a semi-Markov chain, by reweighting.

This is Johnson's reweighting for shortest paths. A Viterbi pass over the large scores alone gives
each state a potential. Adding to each score the potential after it, less the one before, changes
every segmentation's score by one total, and leaves no large score on the best of them.

A potential is the unevaluated sum of two floats, which holds any multiple of a large score exactly.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jlogit._core import control
from jlogit.crf._exact import finite_max


class Levels(NamedTuple):
    """What the transitions and the total lack after `level`. It has no derivative.

    Attributes:
        transitions: The large ones.
        begun: The potential where a segment of each tag begins, less the best at that position.
        ended: Likewise where one has stopped.
    """

    transitions: Float[Array, "tags tags"]
    begun: Float[Array, "time tags"]
    ended: Float[Array, "time tags"]
    total: Float[Array, ""]

    def gains(self, position: Array, earlier: Array, later: Array) -> Array:
        """What a step between the indexed tags adds to its small transition."""
        pairs = jnp.where(position > 0, self.transitions[earlier, later], 0)
        return (pairs + self.begun[position, later]) - self.ended[position, earlier]

    def incoming(self, position: Array) -> Float[Array, "tags tags"]:
        """`gains` for all pairs of tags, transposed."""
        pairs = jnp.where(position > 0, self.transitions.T, 0)
        return (pairs + self.begun[position][:, None]) - self.ended[position]


def level(
    given: Float[Array, "time longest tags"],
    scores_at: Callable[[Array, Array], Array],
    transitions: Float[Array, "tags tags"],
    length: Int[Array, ""],
) -> tuple[Array, Array, Levels]:
    """The reweighted scores, the small transitions, and what those lack.

    ``scores_at(position, given[position])`` gives the scores of one position.
    """
    pairs, skeleton = _large_part(transitions)

    def step(window: tuple[Array, Array], here: tuple[Array, Array]) -> tuple[tuple, tuple]:
        position, scores = here[0], scores_at(*here)
        large, own = _large_part(scores)
        gains, (high, low) = _below_best(*_add(*window, own))
        is_alive = gains.max(0) > -jnp.inf
        begun, best = _below_best(jnp.where(is_alive, high, -jnp.inf), low)
        ended = (jnp.where(position > 0, skeleton, 0) + begun).max(1)
        ended = jnp.where(position < length, ended, 0)
        window = jax.tree.map(
            lambda new, old: jnp.vstack([new, old[:-1]]), _add(*best, ended), window
        )
        return window, ((scores - large) + gains, begun, jnp.where(ended > -jnp.inf, ended, 0))

    zeros, steps = jnp.zeros(given.shape[1:], given.dtype), (jnp.arange(len(given)), given)
    (high, low), (scores, begun, ended) = control.scan(step, (zeros, zeros), steps, reverse=True)
    return scores, transitions - pairs, Levels(pairs, begun, ended, high[0, 0] + low[0, 0])


def is_large(values: Array) -> Array:
    """Whether each is too large to hold a fraction, and yet not ``-inf``."""
    return (jnp.abs(values) >= 1 / jnp.finfo(values.dtype).eps) & (values > -jnp.inf)


def _large_part(values: Array) -> tuple[Array, Array]:
    """The large values and zero elsewhere, first without those that are ``-inf`` and then with."""
    values = lax.stop_gradient(values)
    large = jnp.where(is_large(values), values, 0)
    return large, jnp.where(values > -jnp.inf, large, values)


def _add(high: Array, low: Array, scores: Array) -> tuple[Array, Array]:
    """``high + low + scores`` as two floats, by Knuth's two-sum."""
    total = high + scores
    added = total - high
    error = (high - (total - added)) + (scores - added)
    return total, low + jnp.where(jnp.isfinite(error), error, 0)


def _below_best(high: Array, low: Array) -> tuple[Array, tuple[Array, Array]]:
    """``high + low`` less its maximum along the first axis, and that maximum as two floats."""
    top = finite_max(high + low, 0)[0]
    rest = (high - top) + low
    extra = finite_max(rest, 0)[0]
    return rest - extra, (top, extra)
