"""A caller's rows: reading them, checking them and setting bad ones aside."""

from jlogit._data import frames
from jlogit._data.reading import (
    dense_rows,
    labels,
    matrix,
    offsets,
    table,
    weights,
    without_bad_padding,
)
from jlogit._data.rows import Rows, read

__all__ = [
    "Rows",
    "dense_rows",
    "frames",
    "labels",
    "matrix",
    "offsets",
    "read",
    "table",
    "weights",
    "without_bad_padding",
]
