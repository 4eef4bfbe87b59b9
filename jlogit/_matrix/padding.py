"""Padding sparse matrices to given shapes, on the host, so that several can share one program."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jlogit._core import buckets
from jlogit._core.buckets import bucket
from jlogit._matrix.layout import LANES, WIDTHS, Bucket, Layout
from jlogit._matrix.sparse import Sparse, Triplets, checked_rows, on_host, stored

# In a matrix of few non-zeros, every width of row gets a multiple of this many slots.
_LEAST_SLOTS = 1 << 13
_FEW_NON_ZEROS = 1 << 17
_WIDTHS = np.array([*WIDTHS, WIDTHS[-1]])


class Room(NamedTuple):
    """The lengths of a sparse matrix's arrays that its shape does not fix.

    Attributes:
        by_rows: For short rows of each width and then for long rows, the number of pieces and
            their slots; and last the numbers of runs and of long rows.
        by_columns: Likewise.
        has_values: Whether some entry is not 1.
    """

    by_rows: np.ndarray
    by_columns: np.ndarray
    entries: int
    has_values: bool


def room_of(x: Sparse) -> Room:
    def of_layout(layout: Layout) -> np.ndarray:
        pieces = [(part.size, part.values.shape[1]) if part else (0, 0) for part in _parts(layout)]
        # Padding pieces join a spare run, which belongs to a spare row.
        return np.array([*pieces, (len(layout.owners) + 1, layout.num_long + 1)])

    has_values = any(part.tails is None for part in x.by_rows.buckets)
    entries = 0 if x.entries is None else len(x.entries.values)
    return Room(of_layout(x.by_rows), of_layout(x.by_columns), entries, has_values)


def bucketed(x: Any, rows: int, columns: int | None = None) -> Sparse:
    """Any sparse `x` with empty rows and columns, in arrays whose lengths are rounded up."""
    x = jax.device_get(x) if isinstance(x, Sparse) else on_host(*stored(*checked_rows(x)))
    room = room_of(x)
    slots = bucket(int(room.by_rows[:-1].prod(1).sum()))

    def rounded(needs: np.ndarray) -> np.ndarray:
        pieces, widths = needs[:-1].T
        # One coarse step serves every width, so that few counts can fall on either side of a step.
        steps = max(1 << max(slots.bit_length() - 7, 0), _LEAST_SLOTS) // _WIDTHS
        if slots <= _FEW_NON_ZEROS:
            pieces, widths = np.maximum(pieces, 1), _WIDTHS
        pieces = [bucket(int(count)) for count in -(-pieces // steps)] * steps
        runs = min(bucket(int(max(needs[-1, 0], steps[-1]))), pieces[-1] // 2 + 1)
        return np.array([*zip(pieces, widths, strict=True), (runs, runs)])

    entries = bucket(max(room.entries, _LEAST_SLOTS))
    room = Room(rounded(room.by_rows), rounded(room.by_columns), entries, room.has_values)
    return jax.device_put(padded(x, (rows, x.shape[1] if columns is None else columns), room))


def padded(x: Sparse, shape: tuple[int, int], room: Room) -> Sparse:
    """A host `x` with empty rows and columns. Its arrays' shapes depend on the others alone."""
    rows, columns = shape
    entries: Any = x.entries and (
        buckets.padded(x.entries.rows, room.entries),
        buckets.padded(x.entries.columns, room.entries, fill=columns),  # out of range, so dropped
        buckets.padded(x.entries.values, room.entries),
        buckets.padded(x.entries.leverage, rows),
    )
    parts: Any = (
        _padded_layout(x.by_rows, rows, room.by_rows, x.dtype, not room.has_values),
        _padded_layout(x.by_columns, columns, room.by_columns, x.dtype, not room.has_values),
        buckets.padded(x.origin, columns),
        buckets.padded(x.scale, columns, fill=1),
    )
    return Sparse(*parts, entries=entries and Triplets(*entries), shape=shape)


def _parts(layout: Layout) -> list[Bucket | None]:
    """The bucket of short rows for every width, and that of long rows, where they exist."""
    short = layout.buckets[:-1] if layout.num_long else layout.buckets
    by_width = {1 << (part.values.shape[1] - 1).bit_length(): part for part in short}
    return [*map(by_width.get, WIDTHS), layout.buckets[-1] if layout.num_long else None]


def _padded_layout(
    layout: Layout, rows: int, room: np.ndarray, dtype: np.dtype, is_unit: bool
) -> Layout:
    parts, moved, start = [], [np.zeros(1, np.int32)], 1
    *pieces, (runs, num_long) = room.tolist()
    for part, (count, width) in zip(_parts(layout), pieces, strict=True):
        if count:
            shape = -(-count // LANES), width, LANES
            indices, values = np.zeros(shape, np.int32), np.zeros(shape, dtype)
            if part:
                tiles, used = part.values.shape[:2]
                indices[:tiles, :used], values[:tiles, :used] = part.indices, part.values
                # As in `layout.build`, a padding slot repeats the index before it.
                indices[:, used:] = indices[:, used - 1, None]
                moved.append(start + np.arange(part.size, dtype=np.int32))
            parts.append(Bucket.of_tiles(indices, values, count, is_unit))
            start += count

    count = pieces[-1][0]
    runs, num_long = (runs, num_long) if count else (0, 0)
    rest: Any = (
        buckets.padded(layout.runs, count, fill=runs - 1),
        buckets.padded(layout.owners, runs, fill=num_long - 1),
        buckets.padded(np.concatenate(moved)[layout.positions], rows),
    )
    return Layout(tuple(parts), *rest, num_long=num_long)
