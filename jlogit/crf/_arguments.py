"""The arrays that a call takes beside its chain: their axes, and which of their values are valid.

Each rule is written against `xp`. A kernel uses it to flag a row, and the host to name the entry.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jlogit._core.arrays import class_indices
from jlogit._core.backend import xp
from jlogit.crf._chain import is_flag


class Context(NamedTuple):
    """What a rule may consult. `given` has all the arguments by name."""

    time: Any
    tags: int
    dtype: np.dtype
    given: dict[str, Any]


class Argument(NamedTuple):
    """A kind of argument. If its first axis is time, masked positions may hold anything.

    Attributes:
        axes: Those that belong to one row.
        read: Gives the values as a kernel takes them, and which are valid.
        layout: What to give, after a wrong shape.
        remedy: What to give, after a bad value. It may name ``{time}`` and ``{last_tag}``.
    """

    name: str
    axes: tuple[str, ...]
    read: Callable[[Any, Context], tuple[Any, Any]]
    layout: str
    remedy: str


def _tags(values: Any, context: Context) -> tuple[Any, Any]:
    tags = class_indices(values, context.tags)
    return tags, tags >= 0


def _flags(values: Any, _: Context) -> tuple[Any, Any]:
    return values != 0, is_flag(values)


def _starts(values: Any, context: Context) -> tuple[Any, Any]:
    starts = class_indices(values, context.time + 1)
    return starts, starts >= 0


def _stops(values: Any, context: Context) -> tuple[Any, Any]:
    stops = class_indices(values, context.time + 1)
    return stops, stops >= xp.maximum(_starts(context.given["starts"], context)[0], 0)


def _amounts(values: Any, context: Context) -> tuple[Any, Any]:
    values = values.astype(context.dtype)
    return values, (values >= 0) & (values < np.inf)


_SPAN = "a span has integers 0 <= start <= stop <= {time}."
_WEIGHT = "a weight is finite and not negative."

TAGS = Argument(
    "tags",
    ("time",),
    _tags,
    "one tag index per position",
    "tags are the integers 0 to {last_tag}. Mask padded positions.",
)
ALLOWED = Argument(
    "allowed",
    ("time", "tags"),
    _flags,
    "one boolean per position and tag",
    "allowed is bool or 0/1.",
)
STARTS = Argument("starts", ("spans",), _starts, "one start per span", _SPAN)
STOPS = Argument("stops", ("spans",), _stops, "one stop per start", _SPAN)
TOKEN_WEIGHTS = Argument("token_weights", ("time",), _amounts, "one weight per position", _WEIGHT)
TAG_WEIGHTS = Argument("tag_weights", ("tags",), _amounts, "one weight per tag", _WEIGHT)
COSTS = Argument(
    "costs",
    ("tags", "tags"),
    _amounts,
    "one number, or one per true and predicted tag",
    "a cost is finite and not negative.",
)
