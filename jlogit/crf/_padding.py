"""Rounding the batch and the length of an eager call up, so that many shapes share a program.

The batch axes become one. Added rows repeat the first, so they are bad only if it is. Added
positions are masked.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jlogit._core import buckets
from jlogit._core.arrays import AnyArray
from jlogit.crf._chain import AXES, Chain


class Padding(NamedTuple):
    """The shapes of one call. Axes are named as in `AXES`, and those not listed keep their length.

    Attributes:
        rows: The padded size of the batch.
        lengths: The lengths of the axes as given.
        padded_lengths: Their lengths with padding.
    """

    batch: tuple[int, ...]
    rows: int
    lengths: dict[str, int]
    padded_lengths: dict[str, int]

    def array(self, values: AnyArray, axes: tuple[str, ...]) -> AnyArray:
        """`values` padded. Without batch axes, it stays shared."""
        own = values.shape[values.ndim - len(axes) :]
        shape = tuple(map(self.padded_lengths.get, axes, own))
        is_shared = values.ndim == len(axes)
        shape = shape if is_shared else (self.rows, *shape)
        if values.shape == shape and (is_shared or self.batch == (self.rows,)):
            return values
        result, part = np.zeros(shape, values.dtype), tuple(map(slice, own))
        if is_shared:
            result[part] = values
        else:
            count = math.prod(self.batch)
            result[:count].reshape(*self.batch, *shape[1:])[..., *part] = values
            result[count:] = result[:1]
        return result

    def chain(self, chain: Chain) -> Chain:
        fields = {key: getattr(chain, key) for key in AXES}
        if chain.mask is None:
            fields["mask"] = np.ones(self.lengths["time"], bool)
        given = {key: value for key, value in fields.items() if value is not None}
        return replace(chain, **{key: self.array(value, AXES[key]) for key, value in given.items()})

    def trimmed(self, values: Any, axes: tuple[str, ...], leading: int = 0) -> Any:
        """A result without its padding, given its last axes and how many precede the batch."""
        part = [slice(None)] * leading + [slice(math.prod(self.batch))] * bool(self.batch)
        own = tuple(map(self.lengths.get, axes, values.shape[len(part) :]))
        shape = values.shape[:leading] + self.batch + own
        if shape == values.shape:
            return values
        return buckets.sliced(values, (*part, *map(slice, own)), shape)


def plan(batch: tuple[int, ...], lengths: dict[str, int], width: int) -> Padding:
    """The padding of a call that handles `width` numbers at each position."""
    rows = buckets.bucket(math.prod(batch), lengths["time"] * width)
    time = buckets.bucket(lengths["time"], rows * width)
    padded = {"time": time, "steps": max(time - 1, 0)}
    if "spans" in lengths:
        padded["spans"] = buckets.bucket(lengths["spans"], rows)
    return Padding(batch, rows, lengths, padded)
