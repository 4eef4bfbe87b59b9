"""The scores of single paths through a lattice, and of their parts."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jlogit._core import control
from jlogit.crf._chain import Lattice, Position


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


def scores_into(incoming: Array, here: Position, tag: Array) -> Float[Array, "*paths tags"]:
    """The score of the step from each tag into `tag`, given the transposed transitions."""
    pairs = incoming[tag] if here.edges is None else incoming[tag] + here.edges[:, tag].T
    return here.unless_reset(pairs)
