"""Rounding up the rows of an eager call, on the host, so that similar lengths share a program.

The padding has weight 0, which every learner passes over.
"""

import dataclasses
import math
from typing import Any

import numpy as np
from jaxtyping import Array

from jlogit import _data
from jlogit._core import buckets
from jlogit._core.arrays import is_traced, owned
from jlogit._data import Rows
from jlogit._gaussian import Belief
from jlogit._matrix.compressed import Compressed
from jlogit.online import _stream

# A row's integrals cost as much as this many features, however few it has.
_LEAST_WIDTH = 64


def length(count: int, width: int) -> int:
    return buckets.bucket(count, max(width, _LEAST_WIDTH))


def rows(belief: Belief, x: Any, y: Any, weight: Any, offset: Any) -> tuple[Any, Any, Any, Any]:
    """The arguments for a jitted call. Without a `weight`, a boolean one marks the given rows."""
    given = x, y, weight, offset
    is_table = len(x.shape) == 2 and x.shape[0] > 1
    if not is_table or is_traced(belief.loc) or not buckets.may_pad(given):
        return owned(given)
    # An error has to name the shapes that the caller gave.
    _stream.read(belief, *given)
    count, is_sparse = x.shape[0], isinstance(x, Compressed)
    size = length(count, 0 if is_sparse else x.shape[1])
    weight = np.ones(count, bool) if weight is None else weight
    if size == count:
        return owned((x, y, weight, offset))
    rest = Rows(x, y, weight, offset).padded(size)
    if is_sparse:
        x = dataclasses.replace(x, spans=buckets.padded(x.spans, size), shape=(size, x.shape[1]))
    else:
        x = buckets.padded(x, size)
    return x, rest.y, rest.weight, rest.offset


def unlabelled(belief: Belief, x: Any, offset: Any) -> tuple[Any, Any]:
    """`rows` for a prediction, whose `x` may have several axes of rows."""
    if len(x.shape) > 2 and not is_traced(belief.loc) and buckets.may_pad(x, offset):
        count, likelihood = math.prod(x.shape[:-1]), belief.likelihood
        offset = _data.offsets(offset, x.shape[:-1], likelihood)
        if offset is not None and offset.ndim:
            offset = np.asarray(offset).reshape(count, *likelihood.coef_shape)
        x = np.asarray(x).reshape(count, x.shape[-1])
    x, _, _, offset = rows(belief, x, None, None, offset)
    return x, offset


def restored(values: Array, padded: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """A result whose leading axes are `padded`, with the leading axes `shape` of the caller."""
    if padded == shape:
        return values
    return buckets.sliced(values, (slice(math.prod(shape)),), shape + values.shape[1:])
