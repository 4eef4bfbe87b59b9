"""Labelled rows, from a caller's arguments to the form that engines take.

`read` checks shapes, and leaves the values as they were given. Under the trace, `Rows.cleaned`
turns bad rows into padding and flags them. A caller then skips those rows or, on the host, has
`Rows.raise_cause` name the first. A row of weight 0 is never bad, whatever it holds.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool

from jlogit._core import buckets, checks, devices
from jlogit._core.arrays import is_traced
from jlogit._core.backend import xp
from jlogit._core.records import record
from jlogit._data import reading
from jlogit._matrix import Entries, Sparse, is_sparse, tamed
from jlogit.likelihoods import Likelihood

Flags = Bool[Array, " rows"]


@record
class Rows:
    """Features with their labels, weights and offsets. Until `encoded`, those three may be None.

    Attributes:
        x: A dense or sparse matrix or, if there are `entries`, each row's span of them.
        weight: Zero for padding. A stream without weights has the integers 0 and 1, which spares
            compiling the rules for heavy rows.
    """

    x: Any
    y: Any
    weight: Any = None
    offset: Any = None
    entries: Entries | None = None

    def encoded(
        self, likelihood: Likelihood, dtype: np.dtype, *, alone: bool = False
    ) -> tuple["Rows", dict[str, Flags]]:
        """The rows in canonical form, bad ones too, and for each argument where it is bad.

        With `alone`, the meaning of a label does not depend on the other rows.
        """
        rows = (self.y if self.x is None else self.x).shape[:1]
        weight = xp.ones(rows, dtype) if self.weight is None else xp.asarray(self.weight, dtype)
        offset = xp.asarray(0 if self.offset is None else self.offset, dtype)
        offset = xp.broadcast_to(offset, (*rows, *likelihood.coef_shape))
        y = xp.zeros(rows) if self.y is None else self.y
        y = likelihood.encode(y, dtype, 0 if alone else self.weight)
        x, entries, is_finite = self.x, self.entries, xp.ones(rows, bool)
        # A row whose squares overflow has a score of infinite variance.
        if x is not None and entries is not None:
            x, entries, is_finite = entries.checked(x, dtype)
        elif x is not None and not isinstance(x, Sparse):
            x = xp.asarray(x, dtype)
            is_finite = xp.isfinite((x**2).sum(1))
        faults = {
            "x": ~is_finite,
            "y": ~likelihood.is_label(y),
            "sample_weight": ~(xp.isfinite(weight) & (weight >= 0)),
            "offset": ~xp.isfinite(offset).all(tuple(range(1, offset.ndim))),
        }
        # XLA would take seconds to work out that the stand-ins for what was not given are sound.
        given = {"y": self.y, "sample_weight": self.weight, "offset": self.offset}
        absent = {name: xp.zeros(rows, bool) for name, value in given.items() if value is None}
        return Rows(x, y, weight, offset, entries), faults | absent

    def cleaned(
        self, likelihood: Likelihood, dtype: np.dtype, *, alone: bool = False
    ) -> tuple["Rows", Flags]:
        """The `encoded` rows, with zeros for bad ones and for padding; and which were bad."""
        rows, faults = self.encoded(likelihood, dtype, alone=alone)
        is_bad, counts = functools.reduce(xp.logical_or, faults.values()), rows.weight != 0
        return rows.masked(counts & ~is_bad), counts & is_bad

    def cleaned_except_x(self, likelihood: Likelihood, dtype: np.dtype) -> tuple["Rows", Flags]:
        """`cleaned` for a table too large to copy: `x` is not read, so a bad one is not flagged.

        Sound padding keeps its values, and with them a derivative in its weight.
        """
        rows, faults = dataclasses.replace(self, x=None).encoded(likelihood, dtype)
        is_bad = faults["y"] | faults["sample_weight"] | faults["offset"]
        sound = rows if self.weight is None else rows.masked(~is_bad)
        offset = None if self.offset is None else sound.offset
        return Rows(self.x, sound.y, sound.weight, offset), is_bad & (rows.weight != 0)

    def with_tame_padding(self) -> "Rows":
        """The same rows, with zeros in the padding's `x` for NaN and for what could overflow."""
        if self.weight is None or is_sparse(self.x):
            return self
        return dataclasses.replace(self, x=tamed(self.x, self.weight != 0))

    def padded(self, size: int) -> "Rows":
        """Concrete rows lengthened on the host with weight 0. `_matrix.placed` pads `x`."""
        weight = np.ones(self.x.shape[0], np.int8) if self.weight is None else self.weight
        # A zero beside labels of -1 would change what they mean to a call that takes no weights.
        y = (
            None
            if self.y is None
            else buckets.padded(self.y, size, fill=np.asarray(self.y)[:1].sum())
        )
        offset = buckets.padded(self.offset, size) if np.ndim(self.offset) else self.offset
        return Rows(self.x, y, buckets.padded(weight, size), offset, self.entries)

    def per_row(self, function: Callable[..., Array], *others: "Rows") -> "Rows":
        """Apply `function` to each array that has one entry per row."""
        shared = {"entries": self.entries} | ({"x": self.x} if isinstance(self.x, Sparse) else {})
        bare = [dataclasses.replace(part, **dict.fromkeys(shared)) for part in (self, *others)]
        return dataclasses.replace(jax.tree.map(function, *bare), **shared)

    def masked(self, is_kept: Flags) -> "Rows":
        """These rows with all that are not kept turned into padding."""

        def mask(values: Array) -> Array:
            extra = tuple(range(is_kept.ndim, values.ndim))
            return xp.where(xp.expand_dims(is_kept, extra), values, 0)

        return self.per_row(mask)

    def raise_cause(self, likelihood: Likelihood, dtype: np.dtype) -> None:
        """Raise for the first bad value among the arguments that are concrete, if there is one."""
        devices.require_local(self)
        checks.non_negative("sample_weight", self.weight, dtype)
        if is_traced(self.weight):
            return
        counted = None if self.weight is None else np.asarray(self.weight) != 0
        if not is_sparse(self.x):
            checks.finite("x", self.x, dtype, counted)
        if self.y is not None and not is_traced(self.y):
            likelihood.check_labels(self.y, self.weight)
        checks.finite("offset", self.offset, dtype, counted)


def read(
    likelihood: Likelihood,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    *,
    any_rank: bool = False,
    has_labels: bool = True,
    converts: bool = True,
) -> Rows:
    """The arguments as arrays whose shapes fit each other. The options are those of `matrix`."""
    x = reading.matrix(x, sample_weight, any_rank=any_rank, converts=converts)
    rows = x.shape[:-1]
    return Rows(
        x,
        reading.labels(y, rows, likelihood) if has_labels else None,
        reading.weights(sample_weight, rows),
        reading.offsets(offset, rows, likelihood),
    )
