"""Padding sparse matrices to given shapes, on the host, so that several can share one program."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jlogit._matrix.layout import WIDTHS, Bucket, Layout, to_tiles
from jlogit._matrix.sparse import Sparse, Triplets


class Room(NamedTuple):
    """The lengths of a sparse matrix's arrays that its shape does not fix.

    Attributes:
        by_rows: The pieces of short rows of each width, and then those of long rows.
        by_columns: Likewise.
        has_values: Whether some entry is not 1.
    """

    by_rows: np.ndarray
    by_columns: np.ndarray
    entries: int
    has_values: bool


def room_of(x: Sparse) -> Room:
    by_rows, by_columns = (
        np.array([part.size if part else 0 for part in _parts(layout)])
        for layout in (x.by_rows, x.by_columns)
    )
    has_values = any(part.tails is None for part in x.by_rows.buckets)
    return Room(by_rows, by_columns, 0 if x.entries is None else len(x.entries.values), has_values)


def extended(values: Any, *shape: int, fill: float = 0) -> np.ndarray:
    """`values` with its leading axes lengthened to `shape`."""
    values = np.asarray(values)
    result = np.full((*shape, *values.shape[len(shape) :]), fill, values.dtype)
    result[tuple(map(slice, values.shape))] = values
    return result


def padded(x: Sparse, shape: tuple[int, int], room: Room) -> Sparse:
    """`x` with empty rows and columns. The shapes of its arrays depend on the arguments alone."""
    rows, columns = shape
    entries: Any = x.entries and (
        extended(x.entries.rows, room.entries),
        extended(x.entries.columns, room.entries, fill=columns),  # out of range, so dropped
        extended(x.entries.values, room.entries),
        extended(x.entries.leverage, rows),
    )
    parts: Any = (
        _padded_layout(x.by_rows, rows, room.by_rows, x.dtype, not room.has_values),
        _padded_layout(x.by_columns, columns, room.by_columns, x.dtype, not room.has_values),
        extended(x.origin, columns),
        extended(x.scale, columns, fill=1),
    )
    return Sparse(*parts, entries=entries and Triplets(*entries), shape=shape)


def _parts(layout: Layout) -> list[Bucket | None]:
    """The bucket of short rows for every width, and that of long rows, where they exist."""
    short = layout.buckets[:-1] if layout.num_long else layout.buckets
    by_width = {1 << (part.values.shape[1] - 1).bit_length(): part for part in short}
    return [*map(by_width.get, WIDTHS), layout.buckets[-1] if layout.num_long else None]


def _padded_layout(
    layout: Layout, rows: int, pieces: np.ndarray, dtype: np.dtype, is_unit: bool
) -> Layout:
    buckets, moved, start = [], [np.zeros(1, np.int32)], 1
    widths = (*WIDTHS, WIDTHS[-1])
    for width, part, count in zip(widths, _parts(layout), pieces.tolist(), strict=True):
        if count:
            given = jax.device_get(part).untiled() if part else np.zeros((2, 0, 0), np.int32)
            used, own = given[0].shape
            indices, values = (extended(array, width, count) for array in given)
            # As in `layout.build`, a padding slot repeats the index before it.
            indices[used:] = indices[used - 1]
            indices = np.ascontiguousarray(to_tiles(indices.T))
            values = np.ascontiguousarray(to_tiles(values.T), dtype)
            buckets.append(Bucket.of_tiles(indices, values, count, is_unit))
            moved.append(start + np.arange(own, dtype=np.int32))
            start += count

    # A long row has at least two pieces for each of its runs. The padding joins a spare run.
    count = int(pieces[-1])
    runs = count and count // 2 + 1
    rest: Any = (
        extended(layout.runs, count, fill=runs - 1),
        extended(layout.owners, runs, fill=runs - 1),
        extended(np.concatenate(moved)[layout.positions], rows),
    )
    return Layout(tuple(buckets), *rest, num_long=runs)
