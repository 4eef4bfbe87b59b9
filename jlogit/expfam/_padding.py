"""Rows and sequences rounded up on the host, so that calls of nearly one shape share a program."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jlogit._core import buckets
from jlogit._core.arrays import is_traced
from jlogit._matrix import is_sparse


@dataclasses.dataclass(frozen=True)
class Padding:
    """How the leading axes of a call's arrays are merged and lengthened.

    Attributes:
        given: Those axes as the caller has them.
        merged: As ``(rows,)``, or as ``(sequences, time)``.
        sizes: `merged` rounded up, or None if the arrays stay as they are.
    """

    given: tuple[int, ...]
    merged: tuple[int, ...]
    sizes: tuple[int, ...] | None

    @property
    def rows(self) -> int | None:
        """The length of a padded table."""
        return self.sizes[0] if self.sizes and len(self.sizes) == 1 else None

    @property
    def of_batch(self) -> "Padding":
        """That of an array with an entry for each sequence."""
        return Padding(self.given[:-1], self.merged[:-1], self.sizes and self.sizes[:-1])

    def padded(self, values: Any, fill: Any = 0) -> Any:
        if self.sizes is None or values is None:
            return values
        values = np.reshape(np.asarray(values), self.merged + values.shape[len(self.given) :])
        for axis, size in enumerate(self.sizes):
            values = buckets.padded(values, size, axis, fill)
        return values

    def weights(self, weight: Any) -> Any:
        """Zero for the new rows. None stands for ones."""
        is_needed = weight is None and self.sizes is not None
        return self.padded(np.ones(self.given, np.int8) if is_needed else weight)

    def trimmed(self, values: Array) -> Array:
        """The caller's part of a result."""
        if self.sizes is None or self.sizes == self.given:
            return values
        shape = self.given + values.shape[len(self.sizes) :]
        return buckets.sliced(values, tuple(map(slice, self.merged)), shape)


def of_rows(
    x: Any, per_row: Any = None, others: Any = None, *, width: int = 1, key: Array | None = None
) -> Padding:
    """For an array of rows, each of which takes at least `width` numbers.

    Args:
        per_row: The other arrays that are padded with `x`.
        others: The rest of the arguments. Nothing is padded under a trace.
        key: That of any draws for each row. Nothing is padded if that would change them.
    """
    given = x.shape[:-1]
    return _rounded(given, (math.prod(given),), max(_width(x), width), (x, per_row), others, key)


def of_sequences(x: Any, per_row: Any, others: Any, *, key: Array | None = None) -> Padding:
    """Likewise for ``(..., time, columns)``."""
    given = x.shape[:-1]
    merged = given if len(given) == 1 else (math.prod(given[:-1]), given[-1])
    return _rounded(given, merged, _width(x), (x, per_row), others, key)


def of_draws(key: Array, shape: tuple[int, ...], width: int, others: Any) -> Padding:
    """Likewise for draws of `width` numbers each."""
    return _rounded(shape, (math.prod(shape),), width, None, others, key)


def _width(x: Any) -> int:
    return 1 if is_sparse(x) else x.shape[-1]


def _rounded(
    given: tuple, merged: tuple, width: int, padded: Any, others: Any, key: Array | None
) -> Padding:
    is_fixed = 0 in merged or is_traced(others, key) or not buckets.may_pad(padded)
    is_fixed = is_fixed or any(map(buckets.is_vast, jax.tree.leaves(padded)))
    if is_fixed or not (key is None or buckets.extends_draws(key)):
        return Padding(given, merged, None)
    numbers = math.prod(merged) * width
    return Padding(given, merged, tuple(buckets.bucket(n, numbers // n) for n in merged))
