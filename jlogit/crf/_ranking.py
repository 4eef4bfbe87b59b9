"""The k best paths, found one at a time.

Walking backward through Viterbi's messages, each position has a best tag given the next one, and
any other tag there has a known regret. A path's score is the best score less its regrets. Undoing
a path's earliest regret gives its parent, which is at least as good. So the next best path is
always a child of one already found, and only the k best children need be remembered.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jlogit._arrays import anywhere, record
from jlogit.crf._chain import Lattice, Position
from jlogit.crf._exact import finite_max
from jlogit.crf._paths import best_messages, scores_into


@record
class _Queue:
    """Paths that wait their turn, best first.

    Attributes:
        gaps: Each one's score less the best score; ``-inf`` for an empty slot.
        parents: The rank of the path that it follows after its departure.
        departures: Where it leaves that path, and for which tag: ``position * tags + tag``.
    """

    gaps: Float[Array, " k"]
    parents: Int[Array, " k"]
    departures: Int[Array, " k"]


def best_paths(lattice: Lattice, k: int) -> tuple[Int[Array, "k time"], Bool[Array, " k"]]:
    """The `k` best paths, with -1 where masked, and which of them exist."""
    lattice = lax.stop_gradient(lattice)
    time, tags = lattice.emissions.shape
    entering, last = best_messages(lattice)
    leaving = jnp.concatenate([entering, last[None]])[1:]

    def take_next(state: tuple[Array, Array, Array, _Queue]) -> tuple[Array, Array, Array, _Queue]:
        rank, paths, exists, queue = state
        gap = queue.gaps[0]
        path, changes = _follow(lattice, leaving, paths[queue.parents[0]], queue.departures[0])
        waiting = queue.gaps.at[0].set(-jnp.inf)
        gaps, kept = lax.top_k(jnp.concatenate([waiting, gap + changes.ravel()]), k)
        is_old = kept < k
        queue = _Queue(
            gaps,
            jnp.where(is_old, queue.parents[kept % k], rank),
            jnp.where(is_old, queue.departures[kept % k], kept - k),
        )
        path = jnp.where(lattice.mask & (gap > -jnp.inf), path, -1)
        return rank + 1, paths.at[rank].set(path), exists.at[rank].set(gap > -jnp.inf), queue

    def has_more(state: tuple[Array, Array, Array, _Queue]) -> Array:
        # One answer for the whole batch: `vmap` would otherwise copy every path on every trip.
        return (state[0] < k) & anywhere(state[-1].gaps[0] > -jnp.inf)

    # The best path departs beyond the end, and so takes the best tag everywhere.
    gaps = jnp.where((jnp.arange(k) == 0) & (last.max() > -jnp.inf), 0, -jnp.inf)
    queue = _Queue(
        gaps.astype(last.dtype), jnp.zeros(k, jnp.int32), jnp.full(k, time * tags, jnp.int32)
    )
    start = jnp.int32(0), jnp.full((k, time), -1, jnp.int32), jnp.zeros(k, bool), queue
    return lax.while_loop(has_more, take_next, start)[1:3]


def _follow(
    lattice: Lattice, leaving: Array, parent: Array, departure: Array
) -> tuple[Int[Array, " time"], Float[Array, "time tags"]]:
    """The path that departs from `parent`, and the change of score to each of its children."""
    (time, tags), incoming = leaving.shape, lattice.transitions.T
    position, (turn, turn_tag) = jnp.arange(time), jnp.divmod(departure, tags)
    fixed = jnp.where(position == turn, turn_tag, parent)

    def step(onward: Array, given: tuple[Array, Array, Array, Position]) -> tuple[Array, tuple]:
        message, tag, is_free, here = given
        options = message + onward
        tag = jnp.where(is_free, lax.argmax(options, 0, jnp.int32), tag)
        return jnp.where(here.is_used, scores_into(incoming, here, tag), onward), (tag, options)

    is_free = lattice.mask & (position < turn)
    steps = leaving, fixed, is_free, lattice.positions()
    _, (path, options) = lax.scan(step, jnp.zeros_like(lattice.end), steps, reverse=True)
    is_child = is_free[:, None] & (path[:, None] != jnp.arange(tags))
    return path, jnp.where(is_child, options - finite_max(options), -jnp.inf)
