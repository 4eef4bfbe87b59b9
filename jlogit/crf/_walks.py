"""The best path and random ones: a forward pass, then a walk back that chooses each tag."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jlogit._core import devices
from jlogit.crf import _logs, _maxima, _sweeps
from jlogit.crf._chain import Lattice, Position
from jlogit.crf._exact import arrive, finite_max, scores_at
from jlogit.crf._paths import scores_into

# The earlier tag, given the later one and what a step sees.
Choice = Callable[[Array, Any], Array]

# Past this many paths times tags, a table of all choices costs more than the launches it spares.
_MAX_TABLE_WIDTH = 512
# A step of one kernel takes tags³ comparisons.
_MAX_FUSED_TAGS = 16


def best_messages(lattice: Lattice) -> tuple[Float[Array, "time tags"], Float[Array, " tags"]]:
    """Viterbi's forward pass: the message that enters each position, and the final one.

    The final message is ``-inf`` throughout if any sequence of the row has no legal path.
    """

    def step(message: Array, here: Position) -> tuple[Array, Array]:
        # message'[j] = max_i(message[i] + pair[i, j]) + emission[j] - peak
        scores, _ = arrive(lattice, here, _maxima.max_plus(message, lattice.pair_scores(here)))
        return jnp.where(here.is_used, scores, message), message

    if _sweeps.is_fused(lattice):
        found = _fused_messages(lattice)
        messages, last = found[:-1], found[-1]
    else:
        last, messages = _sweeps.scan(step, jnp.zeros_like(lattice.start), lattice.positions())
    if lattice.is_reset is not None:
        last = jnp.where((messages.max(1) > -jnp.inf).all(0), last, -jnp.inf)
    return messages, last


def _fused_messages(lattice: Lattice) -> Float[Array, "time+1 tags"]:
    """The same messages to the last bit, with one kernel a step for few tags and two for many.

    The carry is what arrives at each tag, and the position's peak. Rounding is monotone, so that
    peak is also a maximum over the pairs of tags of the step before: one more row to reduce.
    """
    tags, steps = len(lattice.start), lattice.positions()

    def reduced(pairs: Array, after: Position) -> tuple[Array, Array]:
        if tags > _MAX_FUSED_TAGS:
            arriving = pairs.max(0)
            return arriving, jnp.add(*scores_at(lattice, after, arriving)).max()
        row = jnp.arange(tags + 1)[:, None, None]
        totals = jnp.where(row == tags, jnp.add(*scores_at(lattice, after, pairs)), -jnp.inf)
        maxima = jnp.where(row == jnp.arange(tags), pairs, totals).max((1, 2))
        return maxima[:tags], maxima[tags]

    def step(carry: tuple[Array, Array], given: tuple[Position, Position]) -> tuple[tuple, Array]:
        (arriving, peak), (here, after) = carry, given
        emissions, others = scores_at(lattice, here, arriving)
        message = (emissions - jnp.where(peak > -jnp.inf, peak, 0)) + others
        pairs = jnp.where(here.is_used, message[:, None] + lattice.transitions, arriving)
        return reduced(pairs, after), arriving

    first = reduced(lattice.transitions, jax.tree.map(lambda leaf: leaf[0], steps))
    arrivals = _sweeps.scan(step, first, (steps, lattice.following()))[1]
    return lattice.entering(jax.vmap(arrive, (None, 0, 0))(lattice, steps, arrivals)[0])


def best_path(lattice: Lattice) -> Int[Array, " time"]:
    """Viterbi's algorithm; -1 where masked, and throughout if no path is legal.

    The forward pass keeps only maxima. On a CPU, finding one argmax per position on the way back
    is far cheaper than finding one per tag on the way out.
    """
    lattice = lax.stop_gradient(lattice)
    (messages, last), incoming = best_messages(lattice), lattice.transitions.T

    def choose(tag: Array, given: tuple[Array, Position]) -> Array:
        message, here = given
        earlier = _maxima.argmax(message + scores_into(incoming, here, tag))
        return jnp.where(here.is_preceded, earlier, tag)

    tags = walk_back(choose, _maxima.argmax(last), (messages, lattice.positions()), len(last))
    return jnp.where(lattice.mask & (last.max(0) > -jnp.inf), tags[1:], -1)


def random_paths(
    key: PRNGKeyArray, lattice: Lattice, count: int, time: Int[Array, ""]
) -> Int[Array, "count time"]:
    """Draw the last tag, then each tag given the next; -1 as in `best_path`.

    `time` is the length before padding, which picks the key of the last tag.
    """
    lattice = lax.stop_gradient(lattice).centred()
    messages, incoming = _logs.messages(lattice), lattice.transitions.T
    keys = jax.random.split(key, len(messages))

    def draw(key: PRNGKeyArray, scores: Array) -> Array:
        # Noise added to large scores would be rounded.
        logits = scores - finite_max(scores)
        return jax.random.categorical(key, logits, shape=(count,)).astype(jnp.int32)

    def choose(tags: Array, given: tuple[Array, Array, Position]) -> Array:
        key, message, here = given
        earlier = draw(key, message + scores_into(incoming, here, tags))
        return jnp.where(here.is_preceded, earlier, tags)

    steps = keys[:-1], messages[:-1], lattice.positions()
    tags = walk_back(choose, draw(keys[time], messages[-1]), steps, len(incoming))
    return jnp.where(lattice.mask & (messages[-1].max() > -jnp.inf), tags[1:].T, -1)


def walk_back(choose: Choice, last: Array, steps: Any, num_tags: int) -> Array:
    """``tags[t] = choose(tags[t + 1], steps[t])`` at every step, and then `last`.

    An accelerator makes the choice for every later tag at once, and follows those pointers by
    doubling, in O(log time) rounds.
    """

    def step(tags: Array, given: Any) -> tuple[Array, Array]:
        return choose(tags, given), tags

    if devices.is_cpu() or last.size * num_tags > _MAX_TABLE_WIDTH:
        first, tags = _sweeps.scan(step, last, steps, reverse=True)
        return jnp.concatenate([first[None], tags])
    table, reach = tabulate(choose, steps, num_tags), 1
    table = jnp.concatenate([table, jnp.broadcast_to(last, (1, *table.shape[1:]))])
    while reach < len(table):
        # Row t maps the tag at `t + reach` to the tag at t. One that reaches the end is constant.
        jumped = jnp.take_along_axis(table[:-reach], table[reach:], 1, mode="promise_in_bounds")
        table, reach = jnp.concatenate([jumped, table[-reach:]]), 2 * reach
    return table[:, 0]


def tabulate(choose: Choice, steps: Any, num_tags: int) -> Int[Array, "time tags *paths"]:
    """The choice at each step, for each later tag."""
    for_all_tags = jax.vmap(choose, (0, None))
    return jax.vmap(for_all_tags, (None, 0))(jnp.arange(num_tags, dtype=jnp.int32), steps)
