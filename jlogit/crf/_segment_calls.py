"""The calls on a `Segments`: check shapes, pad, run one jitted kernel, explain a bad value."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jlogit._core import buckets, control, devices
from jlogit._core.arrays import is_traced
from jlogit.crf import _chain, _padding, _segments, _semi_markov
from jlogit.crf._segments import Arrays, Segmentation, Segments
from jlogit.crf._semi_markov import Path, Row


def log_partition(segments: Segments) -> Array:
    return _run(_plain, _segments.read(segments), _semi_markov.log_partition)


def entropy(segments: Segments) -> Array:
    return _run(_plain, _segments.read(segments), _semi_markov.entropy)


def marginals(segments: Segments) -> Array:
    arrays = _segments.read(segments)
    return _run(_plain, arrays, _semi_markov.marginals, returns="time longest tags")


def score(segments: Any, segmentation: Any) -> Array:
    return _run(_on_path, _with_path(segments, segmentation), _semi_markov.score)


def log_prob(segments: Any, segmentation: Any) -> Array:
    return _run(_on_path, _with_path(segments, segmentation), _semi_markov.log_prob)


def viterbi(segments: Segments) -> tuple[Segmentation, Array]:
    return _run(_plain, _segments.read(segments), _viterbi, returns="time, time,")


def sample(
    key: PRNGKeyArray, segments: Segments, shape: tuple[int, ...], limit: int
) -> Segmentation:
    arrays = _segments.read(segments)
    if (entries := math.prod((*shape, *_segments.batch_shape(arrays), _time(arrays)))) > limit:
        raise ValueError(
            f"the result would hold {entries:,} tags and the limit is {limit:,}; ask for fewer "
            "segmentations or split the batch."
        )
    return _run(_sample, arrays, shape, key, returns="time, time", draws=shape)


def _time(arrays: Arrays) -> int:
    return arrays["scores"].shape[-3]


def _with_path(segments: Any, segmentation: Any) -> Arrays:
    if not isinstance(segments, Segments):
        raise ValueError(
            f"a Segmentation needs a crf.Segments, not a {type(segments).__name__}; crf.to_tags "
            "gives the tags that a Chain takes."
        )
    arrays = _segments.read(segments)
    return arrays | _segments.read_segmentation(segmentation, _time(arrays))


def _run(
    kernel: Callable[..., Any],
    arrays: Arrays,
    *options: Any,
    returns: str = "",
    draws: tuple[int, ...] | None = None,
) -> Any:
    """``kernel(arrays, time, *options)``, on a rounded batch and length if the call is eager.

    `returns` is as in `_calls.run`, and `draws` is the shape that precedes the batch.
    """
    batch, (time, longest, tags) = _segments.batch_shape(arrays), arrays["scores"].shape[-3:]
    if not buckets.may_pad(arrays, options):
        return _finish(kernel(arrays, time, *options), arrays)
    count = 0 if draws is None else math.prod(draws)
    padding = _padding.plan(batch, {"time": time}, (tags + count) * (longest + tags))
    given = {key: padding.array(value, _segments.AXES[key]) for key, value in arrays.items()}
    results, structure = jax.tree.flatten(_finish(kernel(given, time, *options), arrays))
    trimmed = partial(padding.trimmed, leading=len(draws or ()))
    axes = [tuple(names.split()) for names in returns.split(",")]
    return structure.unflatten(map(trimmed, results, axes))


def _finish(outcome: tuple[Any, Array], arrays: Arrays) -> Any:
    result, is_bad = outcome
    if not is_traced(result, is_bad, arrays) and is_bad:
        devices.require_local(arrays)
        _segments.check_values(arrays)
        raise ValueError("the scores overflow when added; scale them down.")
    return result


def _spoiled(result: Any, is_bad: Array) -> tuple[Any, Array]:
    """`result` with NaN or no segments for the flagged sequences, and whether there are any."""

    def spoil(part: Any) -> Any:
        if not isinstance(part, Path):
            return _chain.spoil(part, is_bad)
        return Segmentation(spoil(part.tags), spoil(part.sizes) > 0)

    return jax.tree.map(spoil, result, is_leaf=lambda part: isinstance(part, Path)), is_bad.any()


def _over_batch(function: Callable[..., Any], arrays: Arrays, time: Array) -> tuple[Any, Array]:
    """`time` counts the positions before padding, which no length may exceed."""
    lengths = jnp.asarray(arrays["lengths"])
    # -1 would wrap around in an unsigned dtype.
    lengths = lengths.astype(jnp.promote_types(lengths.dtype, jnp.int32))
    arrays = arrays | {"lengths": jnp.where(lengths > time, -1, lengths)}
    return _spoiled(*_segments.over_batch(function, arrays))


@partial(control.jit, static_argnums=2)
@devices.maps_rows
def _plain(arrays: Arrays, time: Array, function: Callable[[Row], Any]) -> tuple[Any, Array]:
    return _over_batch(lambda row, path, index: function(row), arrays, time)


@partial(control.jit, static_argnums=2)
@devices.maps_rows
def _on_path(
    arrays: Arrays, time: Array, function: Callable[[Row, Path], Array]
) -> tuple[Array, Array]:
    return _over_batch(lambda row, path, index: function(row, path), arrays, time)


def _viterbi(row: Row) -> tuple[Path, Array]:
    path = _semi_markov.best_path(row)
    is_legal = path.sizes.sum() == row.length
    return path, jnp.where(is_legal, _semi_markov.score(row, path), -jnp.inf)


@partial(control.jit, static_argnums=2)
def _sample(
    arrays: Arrays, time: Array, shape: tuple[int, ...], key: PRNGKeyArray
) -> tuple[Segmentation, Array]:
    def draws_first(leaf: Array) -> Array:
        return jnp.moveaxis(leaf, -2, 0).reshape(*shape, *leaf.shape[:-2], leaf.shape[-1])

    found, is_bad = _draw(arrays, time, math.prod(shape), key)
    return jax.tree.map(draws_first, found), is_bad


@devices.maps_rows
def _draw(arrays: Arrays, time: Array, count: int, key: PRNGKeyArray) -> tuple[Segmentation, Array]:
    def one(row: Row, path: None, index: Array) -> Path:
        return _semi_markov.random_paths(jax.random.fold_in(key, index), row, count)

    return _over_batch(one, arrays, time)
