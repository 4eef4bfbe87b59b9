"""Taking scores that would swallow the others out of a semi-Markov chain, by reweighting.

This is Johnson's reweighting for shortest paths. A Viterbi pass over the large scores alone gives
each state a potential. Adding to each score the potential after it, less the one before, changes
every segmentation's score by one total, and leaves no large score on the best of them.

A potential is the unevaluated sum of two floats, which holds any multiple of a large score exactly.
"""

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
    scores: Float[Array, "time longest tags"],
    transitions: Float[Array, "tags tags"],
    length: Int[Array, ""],
) -> tuple[Array, Array, Levels]:
    """The reweighted scores, the small transitions, and what those lack."""
    given = lax.stop_gradient((scores, transitions))
    large, pairs = (jnp.where(is_large(part) & (part > -jnp.inf), part, 0) for part in given)
    skeleton = [jnp.where(is_large(part), part, 0) for part in given]
    gains, *potentials = _potentials(skeleton[0], skeleton[1], length)
    return (scores - large) + gains, transitions - pairs, Levels(pairs, *potentials)


def is_large(values: Array) -> Array:
    """Whether each is too large to hold a fraction, as ``-inf`` is."""
    return jnp.abs(values) >= 1 / jnp.finfo(values.dtype).eps


def _potentials(scores: Array, transitions: Array, length: Array) -> tuple[Array, ...]:
    """The reweighted `scores`, and the last three fields of `Levels`."""

    def step(window: tuple[Array, Array], here: tuple[Array, Array]) -> tuple[tuple, tuple]:
        position, scores = here
        gains, (high, low) = _below_best(*_add(*window, scores))
        is_alive = gains.max(0) > -jnp.inf
        begun, best = _below_best(jnp.where(is_alive, high, -jnp.inf), low)
        ended = (jnp.where(position > 0, transitions, 0) + begun).max(1)
        ended = jnp.where(position < length, ended, 0)
        window = jax.tree.map(
            lambda new, old: jnp.vstack([new, old[:-1]]), _add(*best, ended), window
        )
        return window, (gains, begun, jnp.where(ended > -jnp.inf, ended, 0))

    zeros, steps = jnp.zeros(scores.shape[1:], scores.dtype), (jnp.arange(len(scores)), scores)
    (high, low), found = control.scan(step, (zeros, zeros), steps, reverse=True)
    return *found, high[0, 0] + low[0, 0]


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
