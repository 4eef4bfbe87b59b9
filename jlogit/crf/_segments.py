"""A semi-Markov chain and a segmentation: their checks, and their forms for one sequence."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jlogit._core.arrays import (
    AnyArray,
    ArrayLike,
    as_array,
    as_indices,
    class_indices,
    describe_first,
    first_index,
    float_dtype,
)
from jlogit._core.records import record
from jlogit.crf._semi_markov import Path, Row

T = TypeVar("T")


@record
class Segments:
    """A semi-Markov chain: a distribution over ways to cut a sequence into tagged segments.

    Leading axes are batch axes and broadcast together. ``-inf`` forbids a segment or a pair.

    Attributes:
        scores: ``(..., time, longest, tags)``; entry ``[t, l, k]`` scores tag ``k`` on the
            ``l + 1`` positions from ``t``. One that runs past the end may hold anything.
        transitions: ``(..., tags, tags)``; entry ``[i, j]`` scores a segment of tag ``i`` followed
            by one of tag ``j``.
        lengths: ``(...)``, the number of positions in each sequence; all if None.
    """

    scores: ArrayLike
    transitions: ArrayLike
    lengths: ArrayLike | None = None


@record
class Segmentation:
    """Tagged segments, written position by position. Leading axes are batch axes.

    Attributes:
        tags: ``(..., time)``, the tag of the segment that covers each position; -1 past the end.
        begins: ``(..., time)``, bool or 0/1: whether a segment begins here. This tells apart
            neighbours of one tag. The first position always begins one.
    """

    tags: ArrayLike
    begins: ArrayLike


# The axes of each array that belong to one sequence.
AXES = {
    "scores": ("time", "longest", "tags"),
    "transitions": ("tags", "tags"),
    "lengths": (),
    "tags": ("time",),
    "begins": ("time",),
}
_RANKS = {key: len(axes) for key, axes in AXES.items()}
Arrays = dict[str, AnyArray]


def read(segments: Segments) -> Arrays:
    """The fields as arrays, if their shapes agree. Absent lengths are filled in."""
    if segments.scores is None or segments.transitions is None:
        raise ValueError("a Segments needs both scores and transitions.")
    scores = as_array("scores", segments.scores)
    if scores.ndim < 3 or 0 in scores.shape[-2:]:
        raise ValueError(f"scores has shape {scores.shape}; expected (..., time, longest, tags).")
    time, _, tags = scores.shape[-3:]
    transitions = as_array("transitions", segments.transitions)
    if transitions.shape[-2:] != (tags, tags):
        raise ValueError(
            f"transitions has shape {transitions.shape}, expected (..., {tags}, {tags}) for scores "
            f"{scores.shape}, whose last three axes must be time, longest and tags."
        )
    lengths = as_indices("lengths", time if segments.lengths is None else segments.lengths)
    if lengths.dtype == bool:
        raise ValueError("lengths has dtype bool; give numbers of positions, as in mask.sum(-1).")
    return {"scores": scores, "transitions": transitions, "lengths": lengths}


def read_segmentation(segmentation: Any, time: int | None = None) -> Arrays:
    if not isinstance(segmentation, Segmentation):
        raise ValueError(
            f"the segmentation is a {type(segmentation).__name__}; give a crf.Segmentation, such "
            "as crf.to_segmentation makes from tags."
        )
    tags, begins = as_indices("tags", segmentation.tags), as_array("begins", segmentation.begins)
    if not tags.ndim or tags.shape != begins.shape or time not in (None, tags.shape[-1]):
        raise ValueError(
            f"the segmentation has tags {tags.shape} and begins {begins.shape}; both need one "
            f"shape, (..., {'time' if time is None else time}), with an entry per position."
        )
    return {"tags": tags, "begins": begins}


def batch_shape(arrays: Arrays) -> tuple[int, ...]:
    shapes = {key: value.shape[: value.ndim - _RANKS[key]] for key, value in arrays.items()}
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{key} {shape}" for key, shape in shapes.items() if shape)
        raise ValueError(f"the batch axes do not broadcast together: {listed}.") from None


def over_batch(function: Callable[[Row, Path | None, Array], T], arrays: Arrays) -> tuple[T, Array]:
    """Map ``function(row, path, index)`` over the batch, and flag the sequences with bad values.

    What has no batch axes stays shared, so many segmentations of one sequence take one pass.
    """
    batch = batch_shape(arrays)
    size = math.prod(batch)
    shared = {key: jnp.asarray(value) for key, value in arrays.items() if value.ndim == _RANKS[key]}

    def flattened(key: str) -> Array:
        own = arrays[key].shape[arrays[key].ndim - _RANKS[key] :]
        return jnp.broadcast_to(arrays[key], batch + own).reshape(size, *own)

    def one(own: dict[str, Array], index: Array) -> tuple[T, Array]:
        given = shared | own
        row, is_bad = _row(given["scores"], given["transitions"], given["lengths"])
        if "tags" not in given:
            return function(row, None, index), is_bad
        path, is_broken = _path(row, given["tags"], given["begins"])
        return function(row, path, index), is_bad | is_broken

    result = jax.vmap(one)(
        {key: flattened(key) for key in arrays.keys() - shared}, jnp.arange(size)
    )
    return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), result)


def _largest(dtype: np.dtype, lengths: AnyArray) -> AnyArray:
    """A bound on scores under which no segmentation's sum, or difference of two, overflows."""
    return float(jnp.finfo(dtype).max) / 4 / lengths.clip(1)


def _row(scores: Array, transitions: Array, length: Array) -> tuple[Row, Array]:
    """One sequence's row, and whether it holds a bad value.

    Bad values are replaced, which keeps NaN out of the gradients of parameters that other
    sequences share.
    """
    dtype = float_dtype(scores, transitions)
    scores, transitions = scores.astype(dtype), transitions.astype(dtype)
    length = class_indices(length, len(scores) + 1)
    largest = jnp.asarray(_largest(dtype, length.astype(dtype)))
    row = Row(scores, largest, jnp.where(transitions < jnp.inf, transitions, 0), length.clip(0))
    is_bad = (length < 0) | (row.is_inside & ~row.is_used).any()
    return row, is_bad | ~(transitions <= largest).all()


def _path(row: Row, tags: Array, begins: Array) -> tuple[Path, Array]:
    """One sequence's path, and whether it is no segmentation of `row`."""
    time, longest, count = row.given.shape
    position, tags = jnp.arange(time), class_indices(tags, count)
    is_used = position < row.length
    is_first = is_used & ((begins == 1) | (position == 0))
    next_start = jnp.roll(jnp.where(is_first & (position > 0), position, row.length), -1)
    sizes = jnp.where(is_first, lax.cummin(next_start, reverse=True) - position, 0)
    is_broken = (tags < 0) | (sizes > longest) | ((begins != 0) & (begins != 1))
    is_broken |= ~is_first & (tags != jnp.roll(tags, 1))
    return Path(tags.clip(0), sizes.clip(0, longest)), (is_used & is_broken).any()


def check_values(arrays: Arrays) -> None:
    """Raise for the first bad value that concrete arrays use."""
    host = {key: np.asarray(value) for key, value in arrays.items()}
    lengths, (time, longest, count) = host["lengths"], host["scores"].shape[-3:]
    is_bad = ~np.isin(lengths, np.arange(time + 1))
    refuse("lengths", lengths, is_bad, f"a length is an integer from 0 to {time}.")
    dtype, lengths = float_dtype(host["scores"], host["transitions"]), lengths[..., None, None]
    is_inside = (np.arange(time)[:, None] + np.arange(longest) < lengths)[..., None]
    largest = _largest(dtype, lengths.astype(np.float64))
    remedy = f"a score is finite, or -inf to forbid, and their sums must fit in {dtype}."
    refuse("scores", host["scores"], is_inside & ~(host["scores"] <= largest[..., None]), remedy)
    refuse("transitions", host["transitions"], ~(host["transitions"] <= largest), remedy)
    if "tags" in host:
        is_used = np.arange(time) < lengths[..., 0]
        check_segmentation(host["tags"], host["begins"], is_used, count, longest)


def check_segmentation(
    tags: np.ndarray, begins: np.ndarray, is_used: np.ndarray, count: float, longest: float
) -> None:
    """Raise unless the used positions are whole segments of known tags, up to `longest` long."""
    tags, begins, is_used = np.broadcast_arrays(tags, begins, is_used)
    with np.errstate(invalid="ignore"):
        is_known = (tags >= 0) & (tags < count) & (tags % 1 == 0)
    known = "from 0" if count == math.inf else f"0 to {count - 1}"
    refuse("tags", tags, is_used & ~is_known, f"tags are the integers {known}, up to each length.")
    refuse("begins", begins, is_used & ~np.isin(begins, (0, 1)), "begins is bool or 0/1.")
    position = np.arange(tags.shape[-1])
    is_first = (begins == 1) | (position == 0)
    changes = is_used & ~is_first & (tags != np.roll(tags, 1, -1))
    refuse("tags", tags, changes, "the tag changes there, so begins must be true there.")
    starts = np.maximum.accumulate(np.where(is_first, position, 0), -1)
    if (is_long := is_used & (position - starts >= longest)).any():
        *row, last = first_index(is_long)
        start = starts[*row, last]
        size = (is_used[*row] & (starts[*row] == start)).sum()
        raise ValueError(
            f"the segment at tags[{''.join(f'{i}, ' for i in row)}{start}:{start + size}], of tag "
            f"{tags[*row, start]}, covers {size} positions, but the longest allowed is {longest}. "
            "Score longer segments, split this one, or leave its sequence out."
        )


def refuse(name: str, values: np.ndarray, flags: np.ndarray, remedy: str) -> None:
    if flags.any():
        found = describe_first(name, np.broadcast_to(values, flags.shape), flags)
        raise ValueError(f"{found}; {remedy}")
