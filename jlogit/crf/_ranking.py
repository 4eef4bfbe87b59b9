"""The k best paths, found one at a time.

Walking backward through Viterbi's messages, each position has a best tag given the next one, and
any other tag there has a known regret. A path's score is the best score less its regrets. Undoing
a path's earliest regret gives its parent, which is at least as good. So the next best path is
always a child of one already found, and each of those remembers only its best remaining child.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jlogit._core import control, devices
from jlogit._core.control import anywhere
from jlogit._core.records import record
from jlogit.crf import _maxima
from jlogit.crf._chain import Lattice, Position
from jlogit.crf._exact import finite_max
from jlogit.crf._paths import scores_into
from jlogit.crf._walks import best_messages, tabulate, walk_back

# The message that leaves a position, and the position after it.
Step = tuple[Array, Position]


@record
class _Found:
    """The paths found so far, by rank.

    A departure is where a path leaves its parent, and for which tag: ``position * tags + tag``.
    A gap is a path's score less the best score, or ``-inf`` if there is no such path.

    Attributes:
        child_departures: Those of each path's best child that has not been found yet.
        child_gaps: Likewise.
    """

    paths: Int[Array, "k time"]
    departures: Int[Array, " k"]
    gaps: Float[Array, " k"]
    child_departures: Int[Array, " k"]
    child_gaps: Float[Array, " k"]

    def with_child(self, rank: Array, gap: Array, changes: Array) -> "_Found":
        best = lax.argmax(changes, 0, jnp.int32)
        return replace(
            self,
            child_departures=self.child_departures.at[rank].set(best),
            child_gaps=self.child_gaps.at[rank].set(gap + changes[best]),
        )


def best_paths(lattice: Lattice, k: int) -> tuple[Int[Array, "k time"], Bool[Array, " k"]]:
    """The `k` best paths, with -1 where masked, and which of them exist."""
    lattice = lax.stop_gradient(lattice)
    time, tags = lattice.emissions.shape
    entering, last = best_messages(lattice)
    steps = jnp.concatenate([entering, last[None]])[1:], lattice.following()
    # An accelerator's walks choose for every later tag, and all of them share those choices.
    best = None if devices.is_cpu() else tabulate(partial(_best_before, lattice), steps, tags)
    follow = jax.vmap(partial(_follow, lattice, steps, best), (None, 0))

    def take_next(state: tuple[Array, _Found]) -> tuple[Array, _Found]:
        rank, found = state
        parent = found.child_gaps.argmax()
        departure, gap = found.child_departures[parent], found.child_gaps[parent]
        # Walking the parent again costs less than storing all its children.
        both = jnp.stack([found.departures[parent], departure])
        (_, path), (siblings, children) = follow(found.paths[parent], both)
        is_tied = (siblings == siblings[departure]) & (jnp.arange(len(siblings)) > departure)
        # A sequence that has run out of paths still makes the trips of the rest of its batch.
        remains = ((siblings < siblings[departure]) | is_tied) & (gap > -jnp.inf)
        found = found.with_child(parent, found.gaps[parent], jnp.where(remains, siblings, -jnp.inf))
        return rank + 1, replace(
            found.with_child(rank, gap, children),
            paths=found.paths.at[rank].set(path),
            departures=found.departures.at[rank].set(departure),
            gaps=found.gaps.at[rank].set(gap),
        )

    def has_more(state: tuple[Array, _Found]) -> Array:
        # One answer for the whole batch: `vmap` would otherwise copy every path on every trip.
        return (state[0] < k) & anywhere(state[1].child_gaps.max() > -jnp.inf)

    # The best path departs beyond the end, and so takes the best tag everywhere.
    beyond, nothing = jnp.full(k, time * tags, jnp.int32), jnp.full(k, -jnp.inf, last.dtype)
    first = nothing.at[0].set(jnp.where(last.max() > -jnp.inf, 0, -jnp.inf))
    found = _Found(jnp.zeros((k, time), jnp.int32), beyond, nothing, beyond, first)
    _, found = control.while_loop(has_more, take_next, (jnp.int32(0), found))
    exists = found.gaps > -jnp.inf
    return jnp.where(exists[:, None] & lattice.mask, found.paths, -1), exists


def _options(lattice: Lattice, tag: Array, step: Step) -> Float[Array, " tags"]:
    """The best score with each tag just before `tag`."""
    message, after = step
    return message + scores_into(lattice.transitions.T, after, tag)


def _best_before(lattice: Lattice, tag: Array, step: Step) -> Array:
    return _maxima.argmax(_options(lattice, tag, step))


def _follow(
    lattice: Lattice, steps: Step, best: Array | None, parent: Array, departure: Array
) -> tuple[Int[Array, " time"], Float[Array, " departures"]]:
    """The path that departs from `parent`, and the change of score by each departure from it.

    A tag is chosen at the last of the masked positions that follow it, and they all hold it.
    """
    time, tags = lattice.emissions.shape
    position, (turn, turn_tag) = jnp.arange(time), jnp.divmod(departure, tags)
    fixed = jnp.where(position == turn, turn_tag, parent)
    is_free = steps[1].is_preceded & (position < turn)

    def choose(later: Array, given: tuple[Step, Array | None, Array, Array]) -> Array:
        step, best, fixed, is_free = given
        tag = _best_before(lattice, later, step) if best is None else best[later]
        return jnp.where(is_free, tag, jnp.where(step[1].is_preceded, fixed, later))

    walked = walk_back(choose, jnp.int32(0), (steps, best, fixed, is_free), tags)
    path, options = walked[:-1], jax.vmap(partial(_options, lattice))(walked[1:], steps)
    is_child = is_free[:, None] & (path[:, None] != jnp.arange(tags))
    changes = jnp.where(is_child, options - finite_max(options), -jnp.inf)
    # The last entry is the departure beyond the end.
    return path, jnp.append(changes, -jnp.inf)
