"""Spreading rows and sequences over the devices of a mesh.

Every call takes arrays that you have sharded yourself. These helpers add the padding, shard sparse
matrices, and join the rows of several processes. With several, each one must make the same call,
with its own rows, however many.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jlogit import _data, crf
from jlogit._core.arrays import ArrayLike, as_indices, float_dtype, is_traced
from jlogit._matrix import MatrixLike, columns, is_sparse
from jlogit._matrix.placement import Placement, sparse_rows
from jlogit.crf import Chain

__all__ = ["local_rows", "shard_chain", "shard_rows"]

# A column must keep about three digits of its range when it is rounded.
_LEAST_STEPS = 2000


def shard_rows(
    x: MatrixLike,
    *per_row: ArrayLike,
    sample_weight: ArrayLike | None = None,
    mesh: Mesh | None = None,
    axis: str | tuple[str, ...] | None = None,
) -> tuple[Any, ...]:
    """Pad rows so that they divide evenly, and give each device its share.

    Args:
        x: Shape ``(rows, features)``, dense or sparse. A memory-mapped array is read in shards.
        *per_row: Other arrays with a first axis of rows, such as labels and offsets.
        sample_weight: One by default. A row of weight 0 may hold anything.
        mesh: By default one of all devices.
        axis: The axes of the mesh that split the rows; all by default.

    Returns:
        ``(x, *per_row, sample_weight)``. The padding follows each process's rows. Its weight is
        zero, so pass the weights on to every fit.

    Raises:
        ValueError: If a dense column lies so far from zero that float32 would blur its values.

    Examples:
        >>> x, y, weight = shard_rows([[0.5], [1.5], [2.5]], [0, 1, 1])
        >>> float(weight.sum())
        3.0
    """
    _refuse_traced(x, per_row, sample_weight)
    placement = Placement(mesh, axis)
    x = x if is_sparse(x) else np.asarray(_data.table(x))
    rows = x.shape[0]
    weight = _data.weights(sample_weight, (rows,))
    weight = np.ones(rows, np.float32) if weight is None else np.asarray(weight)
    others = [np.asarray(as_indices(f"per_row[{i}]", values)) for i, values in enumerate(per_row)]
    for values in others:
        if values.shape[:1] != (rows,):
            raise ValueError(f"x has {rows} rows, but an array after it has shape {values.shape}.")
    _check_agreement(placement, x, *others, weight)
    size = placement.shard_size(rows)
    if is_sparse(x):
        x = sparse_rows(placement, _data.without_bad_padding(x, weight), size)
    else:
        _check_digits(placement, x, weight > 0)
        # JAX would wrap a 64-bit integer.
        is_wide = x.dtype.kind in "iu" and x.itemsize > 4
        x = placement.rows(x.astype(float_dtype(x)) if is_wide else x, size)
    return x, *(placement.rows(values, size) for values in others), placement.rows(weight, size, 0)


def shard_chain(
    chain: Chain,
    *per_sequence: ArrayLike,
    mesh: Mesh | None = None,
    axis: str | tuple[str, ...] | None = None,
) -> tuple[Any, ...]:
    """Pad a batch of sequences so that it divides evenly, and give each device its share.

    Args:
        chain: With one batch axis. Fields without it go to every device.
        *per_sequence: Other arrays with that first axis, such as tags.
        mesh: By default one of all devices.
        axis: The axes of the mesh that split the sequences; all by default.

    Returns:
        ``(chain, *per_sequence)``. The padding is masked, so its log-probability is zero.
    """
    _refuse_traced(chain, per_sequence)
    placement, chain = Placement(mesh, axis), crf.checked(chain)
    batch, time = crf.batch_shape(chain), crf.sizes(chain)[0]
    others = [np.asarray(as_indices(f"per_sequence[{i}]", v)) for i, v in enumerate(per_sequence)]
    if len(batch) != 1 or any(values.shape[:1] != batch for values in others):
        raise ValueError(
            f"the chain has batch shape {batch} and the other arrays {[v.shape for v in others]}; "
            "give all one first axis of sequences."
        )
    mask = np.broadcast_to(True if chain.mask is None else np.asarray(chain.mask), (*batch, time))
    chain = dataclasses.replace(chain, mask=mask)
    batched = {
        name: np.broadcast_to(values, (*batch, *values.shape[1:]))
        for name, values in crf.batched_fields(chain).items()
    }
    _check_agreement(placement, *batched.values(), *others)
    pad = functools.partial(placement.rows, size=placement.shard_size(batch[0]), fill=0)
    shared = dataclasses.replace(chain, **dict.fromkeys(batched))
    shared = jax.tree.map(placement.everywhere, shared)
    return dataclasses.replace(shared, **jax.tree.map(pad, batched)), *map(pad, others)


def local_rows(values: Array) -> np.ndarray:
    """This process's rows of a sharded result, in the order given, followed by its padding."""
    if values.is_fully_addressable:
        return np.asarray(values)
    parts = {shard.index[0].start or 0: shard.data for shard in values.addressable_shards}
    if any(part.shape[1:] != values.shape[1:] for part in parts.values()):
        raise ValueError("values is split along another axis than its first.")
    return np.concatenate([parts[start] for start in sorted(parts)])


def _refuse_traced(*given: Any) -> None:
    if is_traced(given):
        raise ValueError("the data is traced; shard it once, outside jit, and pass the result in.")


def _check_agreement(placement: Placement, *arrays: Any) -> None:
    kinds = [(array.shape[1:], jax.dtypes.canonicalize_dtype(array.dtype).name) for array in arrays]
    if not placement.agrees(repr(kinds).encode()):
        raise ValueError(
            "the processes' arrays differ in more than their length; here the rest of their "
            f"shapes, and their dtypes, are {kinds}."
        )


def _check_digits(placement: Placement, x: np.ndarray, counted: np.ndarray) -> None:
    dtype = float_dtype(x)
    # For each column: its highest value, minus its lowest, and whether rounding changes any.
    found = np.full((3, x.shape[1]), -np.inf, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        if counted.any() and not np.can_cast(x.dtype, dtype):
            found[:2] = high, negated = columns.bounds(x, counted)
            for j in np.flatnonzero(_is_blurred(high, -negated, dtype) & (high > -negated)):
                found[2, j] = (x[:, j].astype(dtype) != x[:, j]).any(where=counted)
        high, negated, is_rounded = placement.largest(found)
        blurred = np.flatnonzero(_is_blurred(high, -negated, dtype) & (is_rounded > 0))
    if len(blurred):
        raise ValueError(
            f"column {blurred[0]} of x stays so near {high[blurred[0]]:g} that {dtype} would blur "
            "its values. Subtract one constant from it, on every process and when predicting too."
        )


def _is_blurred(high: np.ndarray, low: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return high - low < _LEAST_STEPS * np.finfo(dtype).eps * np.abs(high)
