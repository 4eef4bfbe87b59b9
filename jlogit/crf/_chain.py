"""A chain of scores, its checks, and its form for one sequence."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jlogit._core.arrays import AnyArray, ArrayLike, as_array, describe_first, float_dtype
from jlogit._core.backend import is_host, on_host, xp
from jlogit._core.records import record, static

T = TypeVar("T")

_MAX_PARALLEL_TAGS = 32


@record
class Chain:
    """A distribution over tag sequences, proportional to the exponential of a path's score.

    Leading axes are batch axes and broadcast together. ``-inf`` forbids a tag or a pair.

    Attributes:
        emissions: ``(..., time, tags)``, the score of each tag at each position.
        transitions: ``(..., tags, tags)``; entry ``[i, j]`` scores tag ``i`` followed by ``j``.
        start: ``(..., tags)``, added for the first tag.
        end: ``(..., tags)``, added for the last tag.
        mask: ``(..., time)``, bool or 0/1. A false position is skipped wherever it stands and
            whatever it holds, so its neighbours become adjacent.
        edges: ``(..., time - 1, tags, tags)``, pair scores added to `transitions`. Entry ``t``
            scores the step into position ``t + 1`` from the last unmasked position before it.
        resets: ``(..., time)``, bool or 0/1, true where a new sequence begins in a packed row.
            There `end` and `start` take the place of the pair scores. The first unmasked position
            always begins one, and a masked reset passes to the next unmasked position. Totals are
            over the whole row.
        parallel: Find the normaliser and the marginals in O(log time) rounds, for up to 32 tags.
            It pays for long sequences on an accelerator. Static.
    """

    emissions: ArrayLike
    transitions: ArrayLike
    start: ArrayLike | None = None
    end: ArrayLike | None = None
    mask: ArrayLike | None = None
    edges: ArrayLike | None = None
    resets: ArrayLike | None = None
    parallel: bool = static(False, kw_only=True)


# The axes of each field that belong to one sequence. There is a step fewer than positions.
AXES = {
    "emissions": ("time", "tags"),
    "transitions": ("tags", "tags"),
    "start": ("tags",),
    "end": ("tags",),
    "mask": ("time",),
    "edges": ("steps", "tags", "tags"),
    "resets": ("time",),
}
_RANKS = {key: len(axes) for key, axes in AXES.items()}
_SCORES = "emissions", "transitions", "start", "end", "edges"


@record
class Position:
    """What a step of a scan sees of a `Lattice`."""

    emissions: Float[Array, " tags"]
    edges: Float[Array, "tags tags"] | None
    is_used: Bool[Array, ""]
    is_linked: Bool[Array, ""]
    is_followed: Bool[Array, ""]
    is_reset: Bool[Array, ""] | None

    @property
    def is_preceded(self) -> Array:
        """Whether a backward pass goes on from here, into this sequence or the one before."""
        return self.is_linked if self.is_reset is None else self.is_linked | self.is_reset

    def unless_reset(self, pairs: Array) -> Array:
        """Pair scores for a backward pass. Across a reset, the earlier tag is independent."""
        return pairs if self.is_reset is None else jnp.where(self.is_reset, 0, pairs)


@record
class Lattice:
    """One row. Only `emissions` may hold bad values, and only where masked.

    Attributes:
        edges: Entry ``t`` scores the step into position ``t``.
        previous: The last unmasked position before each, or -1.
        is_linked: Whether a position follows another of its sequence, and so takes a transition.
        is_followed: Whether a position precedes another of its sequence.
        is_reset: Whether a position begins a sequence other than the first. None if not packed.
    """

    emissions: Float[Array, "time tags"]
    transitions: Float[Array, "tags tags"]
    start: Float[Array, " tags"]
    end: Float[Array, " tags"]
    edges: Float[Array, "time tags tags"] | None
    mask: Bool[Array, " time"]
    previous: Int[Array, " time"]
    is_linked: Bool[Array, " time"]
    is_followed: Bool[Array, " time"]
    is_reset: Bool[Array, " time"] | None
    is_parallel: bool = static(False, kw_only=True)

    def positions(self) -> Position:
        flags = self.mask, self.is_linked, self.is_followed, self.is_reset
        return Position(self.emissions, self.edges, *flags)

    def following(self) -> Position:
        """The position after each. The end of the row counts as the start of another sequence."""
        after = jax.tree.map(lambda leaf: jnp.roll(leaf, -1, 0), self.positions())
        is_last = (jnp.arange(len(self.mask)) == len(self.mask) - 1) & self.mask.any()
        is_reset = is_last if after.is_reset is None else is_last | after.is_reset
        return replace(after, is_reset=is_reset)

    def pair_scores(self, here: Position) -> Array:
        return self.transitions if here.edges is None else self.transitions + here.edges

    def entering(self, leaving: Float[Array, "time tags"]) -> Float[Array, "time+1 tags"]:
        """What enters each position and then the end, given what leaves the unmasked ones."""
        latest = jnp.where(self.mask, jnp.arange(len(leaving)), self.previous)
        return jnp.pad(leaving, ((1, 0), (0, 0)))[jnp.pad(latest + 1, (1, 0))]

    def map_scores(self, function: Callable[[Array], Array]) -> "Lattice":
        scores = {key: getattr(self, key) for key in _SCORES}
        return replace(self, **jax.tree.map(function, scores))

    def centred(self) -> "Lattice":
        """The same distribution, without a common offset that would round the messages."""
        return replace(
            self,
            transitions=_without_offset(self.transitions),
            start=_without_offset(self.start),
            end=_without_offset(self.end),
            edges=None if self.edges is None else jax.vmap(_without_offset)(self.edges),
        )


def _without_offset(scores: Array) -> Array:
    """`scores` moved toward zero until one reaches it, so that none grows and loses digits."""
    values = lax.stop_gradient(scores)
    highest, lowest = values.max(), jnp.where(values > -jnp.inf, values, jnp.inf).min()
    offset = jnp.maximum(lowest, 0) + jnp.minimum(highest, 0)
    return scores - jnp.where(highest > -jnp.inf, offset, 0)


def checked(chain: Any, name: str = "chain") -> Chain:
    """`chain` with arrays for fields, if their shapes agree."""
    if not isinstance(chain, Chain):
        raise ValueError(f"{name} is a {type(chain).__name__}; wrap the scores in a crf.Chain.")
    fields = {key: as_array(key, value) for key, value in _fields(chain).items()}
    if "emissions" not in fields or "transitions" not in fields:
        raise ValueError("a Chain needs both emissions and transitions.")
    shape = fields["emissions"].shape
    if len(shape) < 2 or shape[-1] == 0:
        raise ValueError(f"emissions has shape {shape}; expected (..., time, tags).")
    time, tags = shape[-2:]
    lengths = axis_lengths(time, tags)
    for key, axes in AXES.items():
        expected = tuple(lengths[axis] for axis in axes)
        if key in fields and fields[key].shape[-len(expected) :] != expected:
            raise ValueError(
                f"{key} has shape {fields[key].shape}, expected (..., "
                f"{', '.join(map(str, expected))}) for emissions {shape}, whose last two axes "
                "must be time and tags."
            )
    if chain.parallel and tags > _MAX_PARALLEL_TAGS:
        raise ValueError(
            f"parallel=True with {tags} tags is past the limit of {_MAX_PARALLEL_TAGS}, as it "
            "takes time x tags³ memory; leave it out."
        )
    result = Chain(**fields, parallel=bool(chain.parallel))
    batch_shape(result)
    return result


def axis_lengths(time: int, tags: int) -> dict[str, int]:
    return {"time": time, "steps": max(time - 1, 0), "tags": tags}


def _fields(chain: Chain) -> dict[str, Any]:
    return {key: getattr(chain, key) for key in _RANKS if getattr(chain, key) is not None}


def batched_fields(chain: Chain) -> dict[str, Any]:
    return {key: value for key, value in _fields(chain).items() if value.ndim > _RANKS[key]}


def sizes(chain: Chain) -> tuple[int, int]:
    """The numbers of positions and of tags."""
    *_, time, tags = np.shape(chain.emissions)
    return time, tags


def batch_shape(chain: Chain, **others: tuple[int, ...]) -> tuple[int, ...]:
    shapes = {key: value.shape[: -_RANKS[key]] for key, value in _fields(chain).items()} | others
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{key} {shape}" for key, shape in shapes.items() if shape)
        raise ValueError(f"the batch axes do not broadcast together: {listed}.") from None


def over_batch(
    function: Callable[..., T], chain: Chain, *extras: tuple[AnyArray, int]
) -> tuple[T, Array]:
    """Map ``function(lattice, *extras)`` over the batch, and flag the sequences with bad values.

    Each extra comes with the number of its axes that belong to one sequence. What has no batch
    axes stays shared, which turns a step of the whole batch into one matrix product.
    """
    fields = _fields(chain)
    arrays = [(value, _RANKS[key]) for key, value in fields.items()] + list(extras)
    batch = np.broadcast_shapes(*(value.shape[:-rank] for value, rank in arrays))

    def one(*values: Array) -> tuple[T, Array]:
        lattice, is_bad = _lattice(dict(zip(fields, values, strict=False)))
        lattice = replace(lattice, is_parallel=chain.parallel)
        return function(lattice, *values[len(fields) :]), is_bad

    def flattened(value: Array, rank: int) -> Array:
        own = value.shape[-rank:]
        if value.ndim == rank:
            return value
        return jnp.broadcast_to(value, batch + own).reshape(math.prod(batch), *own)

    values = [flattened(jnp.asarray(value), rank) for value, rank in arrays]
    if not batch:
        return one(*values)
    axes = [0 if value.ndim > rank else None for value, rank in arrays]
    result = jax.vmap(one, axes)(*values)
    return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), result)


def over_pairs(function: Callable[[Lattice, Lattice], T], p: Chain, q: Chain) -> tuple[T, Array]:
    """Like `over_batch`, for a function of two lattices. Both take the wider dtype."""
    dtype = score_dtype(p, q)
    p, q = (replace(chain, transitions=jnp.asarray(chain.transitions, dtype)) for chain in (p, q))
    fields = _fields(q)

    def one(first: Lattice, *values: Array) -> tuple[T, Array]:
        second, is_bad = _lattice(dict(zip(fields, values, strict=True)))
        return function(first, second), is_bad

    extras = [(value, _RANKS[key]) for key, value in fields.items()]
    (result, is_q_bad), is_p_bad = over_batch(one, p, *extras)
    return result, is_p_bad | is_q_bad


def _lattice(fields: dict[str, Array]) -> tuple[Lattice, Array]:
    """One sequence's lattice, and whether it holds a bad value.

    Bad values are masked or replaced, which keeps NaN out of the gradients of parameters that
    other sequences share.
    """
    given, resets = fields.pop("mask", None), fields.pop("resets", None)
    dtype = float_dtype(*fields.values())
    fields = {key: value.astype(dtype) for key, value in fields.items()}
    emissions = fields.pop("emissions")
    time, tags = emissions.shape

    is_sound = emissions.sum(-1) < jnp.inf
    mask = is_sound if given is None else is_sound & (given == 1)
    is_clear = mask if given is None else mask | (given == 0)
    is_bad = any_of(~(is_clear if resets is None else is_clear & is_flag(resets)))
    order = links(mask, None if resets is None else resets == 1)

    if "edges" in fields:
        entering = jnp.pad(fields["edges"], ((min(time, 1), 0), (0, 0), (0, 0)))
        fields["edges"] = jnp.where(order["is_linked"][:, None, None], entering, 0)
    for key, value in fields.items():
        is_bad |= ~(value < jnp.inf).all()
        fields[key] = jnp.where(value < jnp.inf, value, 0)
    start, end = (fields.get(key, jnp.zeros(tags, dtype)) for key in ("start", "end"))
    transitions, edges = fields["transitions"], fields.get("edges")
    return Lattice(emissions, transitions, start, end, edges, mask, **order), is_bad


def links(mask: Any, resets: Any) -> dict[str, Any]:
    """The fields of a `Lattice` that follow from its mask and resets, along their last axis."""
    time = mask.shape[-1]
    position = xp.arange(time, dtype=np.int32)
    latest = _running_max(xp.where(mask, position, -1))
    previous, is_reset = latest[..., :-1], None
    is_linked, is_followed = mask & (previous >= 0), mask & (position < latest[..., -1:])
    if resets is not None:
        is_reset = is_linked & (previous < _running_max(xp.where(resets, position, -1))[..., 1:])
        is_linked = is_linked & ~is_reset
        # The nearest unmasked position ahead has the largest code, whose last bit is its link.
        codes = xp.where(mask, 2 * (time - position) + is_linked, 0)
        is_followed = is_followed & (_running_max(codes[..., ::-1])[..., -2::-1] & 1 == 1)
    flags = {"is_linked": is_linked, "is_followed": is_followed, "is_reset": is_reset}
    return {"previous": previous} | flags


def _running_max(values: Array) -> Array:
    """-1, then the maximum up to each entry of the last axis."""
    values = xp.concatenate([xp.full((*values.shape[:-1], 1), -1, values.dtype), values], -1)
    axis = values.ndim - 1
    return xp.maximum.accumulate(values, axis=axis) if is_host() else lax.cummax(values, axis)


def any_of(flags: Array) -> Array:
    """``flags.any()``, which on a CPU is three kernels where a sum of floats is one."""
    return flags.sum(dtype=jnp.float32) > 0


def is_flag(values: Any) -> Any:
    return (values == 0) | (values == 1)


def spoil(values: Array, is_bad: Array) -> Array:
    """`values`, with NaN, or -1 if they are tags, for the flagged sequences."""
    marker = jnp.nan if jnp.issubdtype(values.dtype, jnp.floating) else -1
    return jnp.where(lax.expand_dims(is_bad, range(is_bad.ndim, values.ndim)), marker, values)


def score_dtype(*chains: Chain) -> np.dtype:
    return float_dtype(*(getattr(chain, key) for chain in chains for key in _SCORES))


def host_mask(chain: Chain) -> np.ndarray:
    return np.ones(sizes(chain)[0], bool) if chain.mask is None else np.asarray(chain.mask) != 0


def host_links(chain: Chain) -> dict[str, Any]:
    with on_host():
        return links(host_mask(chain), None if chain.resets is None else np.asarray(chain.resets))


def check_values(chain: Chain, prefix: str = "") -> None:
    """Raise for the first bad value that a concrete chain uses, with `prefix` before its name."""
    fields = {key: np.asarray(value) for key, value in _fields(chain).items()}
    remedies = {
        "mask": "a mask is bool or 0/1. From lengths, use arange(time) < lengths[:, None].",
        "resets": "resets is bool or 0/1. From segment ids, use crf.resets_from_ids.",
    }
    for key, remedy in remedies.items():
        flags = fields.pop(key, np.zeros(0))
        if not is_flag(flags).all():
            raise ValueError(f"{describe_first(prefix + key, flags, ~is_flag(flags))}; {remedy}")
    mask, linked = host_mask(chain), host_links(chain)["is_linked"]
    used = {"emissions": mask[..., None], "edges": linked[..., 1:, None, None]}
    largest = jnp.finfo(float_dtype(*fields.values())).max
    for key, value in fields.items():
        bad = ~(value <= largest) & used.get(key, True)
        if bad.any():
            found = describe_first(prefix + key, np.broadcast_to(value, bad.shape), bad)
            raise ValueError(f"{found}; a score is finite, or -inf to forbid. Fix it or mask it.")
