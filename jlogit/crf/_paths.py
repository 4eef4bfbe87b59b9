"""Single paths through a lattice: their scores, the best one, and random ones."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jlogit._core import control
from jlogit.crf._chain import Lattice, Position
from jlogit.crf._exact import arrive, finite_max, forward


def path_terms(
    lattice: Lattice, tags: Int[Array, " time"]
) -> tuple[Float[Array, " time"], Float[Array, " time"]]:
    """A path's emission at each position and, apart, its other scores there."""
    position = jnp.arange(len(tags))
    tags = jnp.where(lattice.mask, tags, 0).clip(0)
    previous = jnp.roll(tags[lax.cummax(jnp.where(lattice.mask, position, 0))], 1)
    others = lattice.transitions[previous, tags]
    if lattice.edges is not None:
        others += lattice.edges[position, previous, tags]
    others = jnp.where(lattice.is_linked, others, lattice.start[tags])
    others += jnp.where(lattice.is_followed, 0, lattice.end[tags])
    terms = lattice.emissions[position, tags], others
    return jnp.where(lattice.mask, terms[0], 0), jnp.where(lattice.mask, terms[1], 0)


def path_score(lattice: Lattice, tags: Int[Array, " time"]) -> Float[Array, ""]:
    return jnp.add(*path_terms(lattice, tags)).sum()


def best_messages(lattice: Lattice) -> tuple[Float[Array, "time tags"], Float[Array, " tags"]]:
    """Viterbi's forward pass: the message that enters each position, and the final one."""

    def step(message: Array, here: Position) -> tuple[Array, Array]:
        # message'[j] = max_i(message[i] + pair[i, j]) + emission[j] - peak
        scores, _ = arrive(lattice, here, (message[:, None] + lattice.pair_scores(here)).max(0))
        return jnp.where(here.is_used, scores, message), message

    last, messages = control.scan(step, jnp.zeros_like(lattice.start), lattice.positions())
    return messages, last


def best_path(lattice: Lattice) -> Int[Array, " time"]:
    """Viterbi's algorithm; -1 where masked, and throughout if no path is legal.

    The forward pass keeps only maxima. Finding one argmax per position on the way back is far
    cheaper than finding one per tag on the way out.
    """
    lattice = lax.stop_gradient(lattice)
    messages, last = best_messages(lattice)
    incoming = lattice.transitions.T

    def backward(tag: Array, given: tuple[Array, Position]) -> tuple[Array, Array]:
        message, here = given
        options = message + scores_into(incoming, here, tag)
        return jnp.where(here.is_linked, lax.argmax(options, 0, jnp.int32), tag), tag

    steps = messages, lattice.positions()
    _, tags = control.scan(backward, lax.argmax(last, 0, jnp.int32), steps, reverse=True)
    return jnp.where(lattice.mask & (last.max() > -jnp.inf), tags, -1)


def random_paths(key: PRNGKeyArray, lattice: Lattice, count: int) -> Int[Array, "count time"]:
    """Draw the last tag, then each tag given the next; -1 as in `best_path`."""
    lattice = lax.stop_gradient(lattice).centred()
    messages, incoming = forward(lattice)[0], lattice.transitions.T
    keys = jax.random.split(key, len(messages))

    def draw(key: PRNGKeyArray, scores: Array) -> Array:
        # Noise added to large scores would be rounded.
        logits = scores - finite_max(scores)
        return jax.random.categorical(key, logits, shape=(count,)).astype(jnp.int32)

    def backward(tags: Array, given: tuple[Array, Array, Position]) -> tuple[Array, Array]:
        key, message, here = given
        earlier = draw(key, message + scores_into(incoming, here, tags))
        return jnp.where(here.is_linked, earlier, tags), tags

    steps = keys[:-1], messages[:-1], lattice.positions()
    _, tags = control.scan(backward, draw(keys[-1], messages[-1]), steps, reverse=True)
    return jnp.where(lattice.mask & (messages[-1].max() > -jnp.inf), tags.T, -1)


def scores_into(incoming: Array, here: Position, tag: Array) -> Float[Array, "*paths tags"]:
    """The score of the step from each tag into `tag`, given the transposed transitions."""
    return incoming[tag] if here.edges is None else incoming[tag] + here.edges[:, tag].T
