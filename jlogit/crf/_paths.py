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
    position, count = jnp.arange(len(tags)), len(lattice.start)
    tags = jnp.where(lattice.mask, tags, 0).clip(0)
    previous = previous_tags(lattice, tags)
    # One flat index spares XLA the kernels that would join two.
    others = lattice.transitions.ravel()[previous * count + tags]
    if lattice.edges is not None:
        others += lattice.edges[position, previous, tags]
    others = jnp.where(lattice.is_linked, others, lattice.start[tags])
    others += jnp.where(lattice.is_followed, 0, lattice.end[tags])
    emissions = at_tags(lattice.emissions, tags)
    return jnp.where(lattice.mask, emissions, 0), jnp.where(lattice.mask, others, 0)


def previous_tags(lattice: Lattice, tags: Int[Array, " time"]) -> Int[Array, " time"]:
    """The tag at the last unmasked position before each; the first tag where there is none."""
    return tags[lattice.previous.clip(0)]


def at_tags(values: Float[Array, "time tags"], tags: Int[Array, " time"]) -> Float[Array, " time"]:
    return jnp.take_along_axis(values, tags[:, None], 1, mode="promise_in_bounds")[:, 0]


def path_score(lattice: Lattice, tags: Int[Array, " time"]) -> Float[Array, ""]:
    return jnp.add(*path_terms(lattice, tags)).sum()


def range_sums(terms: Float[Array, " time"], starts: Array, stops: Array) -> Float[Array, " spans"]:
    """``terms[start:stop].sum()`` for many ranges, from blocks whose lengths are powers of two.

    A difference of running totals would lose a small sum that follows a large or infinite term.
    """

    def level(carry: tuple, _: None) -> tuple[tuple, None]:
        blocks, low, high, total = carry
        for index, is_odd in (low, low % 2 == 1), (high - 1, high % 2 == 1):
            total += jnp.where(is_odd & (low < high), blocks.at[index].get(mode="clip"), 0)
        doubled = jnp.pad(blocks, (0, len(blocks))).reshape(-1, 2).sum(1)
        return (doubled, (low + 1) // 2, high // 2, total), None

    start = terms, starts, stops, jnp.zeros(starts.shape, terms.dtype)
    levels = len(terms).bit_length()
    return control.scan(level, start, length=levels)[0][-1] if levels else start[-1]


def best_messages(lattice: Lattice) -> tuple[Float[Array, "time tags"], Float[Array, " tags"]]:
    """Viterbi's forward pass: the message that enters each position, and the final one.

    The final message is ``-inf`` throughout if any sequence of the row has no legal path.
    """

    def step(message: Array, here: Position) -> tuple[Array, Array]:
        # message'[j] = max_i(message[i] + pair[i, j]) + emission[j] - peak
        scores, _ = arrive(lattice, here, (message[:, None] + lattice.pair_scores(here)).max(0))
        return jnp.where(here.is_used, scores, message), message

    start = jnp.zeros_like(lattice.start)
    last, messages = control.scan(step, start, lattice.positions())
    if lattice.is_reset is not None:
        last = jnp.where((messages.max(1) > -jnp.inf).all(0), last, -jnp.inf)
    return messages, last


def best_path(lattice: Lattice) -> Int[Array, " time"]:
    """Viterbi's algorithm; -1 where masked, and throughout if no path is legal.

    The forward pass keeps only maxima. Finding one argmax per position on the way back is far
    cheaper than finding one per tag on the way out.
    """
    lattice = lax.stop_gradient(lattice)
    messages, last = best_messages(lattice)

    def backward(tag: Array, given: tuple[Array, Position]) -> tuple[Array, Array]:
        message, here = given
        earlier = lax.argmax(message + scores_into(incoming, here, tag), 0, jnp.int32)
        return jnp.where(here.is_preceded, earlier, tag), tag

    incoming, final = lattice.transitions.T, lax.argmax(last, 0, jnp.int32)
    _, tags = control.scan(backward, final, (messages, lattice.positions()), reverse=True)
    return jnp.where(lattice.mask & (last.max(0) > -jnp.inf), tags, -1)


def random_paths(
    key: PRNGKeyArray, lattice: Lattice, count: int, time: Int[Array, ""]
) -> Int[Array, "count time"]:
    """Draw the last tag, then each tag given the next; -1 as in `best_path`.

    `time` is the length before padding, which picks the key of the last tag.
    """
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
        return jnp.where(here.is_preceded, earlier, tags), tags

    steps = keys[:-1], messages[:-1], lattice.positions()
    _, tags = control.scan(backward, draw(keys[time], messages[-1]), steps, reverse=True)
    return jnp.where(lattice.mask & (messages[-1].max() > -jnp.inf), tags.T, -1)


def scores_into(incoming: Array, here: Position, tag: Array) -> Float[Array, "*paths tags"]:
    """The score of the step from each tag into `tag`, given the transposed transitions."""
    pairs = incoming[tag] if here.edges is None else incoming[tag] + here.edges[:, tag].T
    return here.unless_reset(pairs)
