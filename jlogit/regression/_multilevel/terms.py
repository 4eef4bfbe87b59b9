"""A term of group effects as the caller gives it, and reading its labels and columns."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jlogit._core.arrays import AnyArray, as_array, is_traced
from jlogit._core.records import record, static
from jlogit._data import frames


@record
class GroupTerm:
    """Effects that vary by group: a term ``(1 + slopes | groups)`` of lme4, for some rows.

    Attributes:
        groups: Each row's label: integers, text or the like. For the inner factor of ``a/b`` give
            tuples, ``list(zip(a, b))``. In a prediction, None makes every row's group new.
        slopes: The columns whose coefficients vary by group, ``(rows, slopes)``, or a frame.
        intercept: Whether each group has an intercept. It is correlated with these slopes, and
            independent of other terms, even on the same groups.
        name, slope_names: For tables and messages; by default those of the series and the frame.
        is_located: Whether `groups` holds positions among a model's levels, or -1, as it does
            after `Multilevel.locate`.
    """

    groups: Any
    slopes: Any = None
    intercept: bool = static(True, kw_only=True)
    name: str | None = static(None, kw_only=True)
    slope_names: tuple[str, ...] | None = static(None, kw_only=True)
    is_located: bool = static(False, kw_only=True)


def listed(terms: Any) -> tuple[GroupTerm, ...]:
    terms = [terms] if isinstance(terms, GroupTerm) else terms
    if not (isinstance(terms, Sequence) and terms and all(isinstance(t, GroupTerm) for t in terms)):
        raise ValueError(
            "terms must be a GroupTerm or a list of them; for an intercept in each group, pass "
            "jlogit.GroupTerm(groups)."
        )
    return tuple(terms)


def slope_names(term: GroupTerm) -> tuple[str, ...] | None:
    return frames.names(term.slopes) if term.slope_names is None else tuple(term.slope_names)


def slopes(term: GroupTerm, name: str) -> AnyArray | None:
    frames.refuse_categories(term.slopes)
    return None if term.slopes is None else as_array(name, term.slopes)


def columns(term: GroupTerm, name: str, rows: tuple[int, ...]) -> AnyArray:
    """What multiplies the term's effects in each row: any ones, then the slopes."""
    values = np.zeros((*rows, 0)) if (given := slopes(term, name)) is None else given
    if values.shape[:-1] != rows or values.ndim == 0:
        raise ValueError(
            f"{name} has shape {values.shape}; give a row for each row of x and a column for each "
            "slope. For one slope pass values[:, None]."
        )
    if not (term.intercept or values.shape[-1]):
        raise ValueError(f"{name} has no columns, and the term has no intercept either.")
    ones = np.ones((*rows, int(term.intercept)), values.dtype)
    return (jnp if is_traced(values) else np).concatenate([ones, values], -1)


def labels(groups: Any, name: str, rows: tuple[int, ...] | None = None) -> np.ndarray:
    """The labels as an array, in which a tuple is one label."""
    if isinstance(groups, list | tuple):
        array = np.fromiter(groups, object, len(groups))
    else:
        array = np.asarray(groups)
        if array.dtype == object and hasattr(groups, "isna"):
            array = np.where(groups.isna(), np.array(None), array)
    if rows is not None and array.shape != rows:
        raise ValueError(
            f"{name} has shape {array.shape}, expected {rows}; give one label per row."
        )
    return array


def distinct(array: np.ndarray, name: str) -> tuple[list[Any], np.ndarray]:
    """The distinct labels as plain values, None for any missing, and each row's place in them."""
    if array.dtype != object:
        found, index = np.unique(array, return_inverse=True)
        plain = found.tolist() if found.dtype.kind in "biuU" else list(map(_plain, found))
        return plain, index.reshape(array.shape)
    places: dict[Any, int] = {}
    try:
        index = [places.setdefault(label, len(places)) for label in array.flat]
    except TypeError:
        raise ValueError(f"{name} holds lists or arrays; give one label per row.") from None
    return list(map(_plain, places)), np.array(index, np.intp).reshape(array.shape)


def _plain(label: Any) -> Any:
    """A label in a form that a file can hold."""
    if isinstance(label, tuple):
        parts = tuple(map(_plain, label))
        return None if None in parts else parts
    # NaN differs from itself, and for the NA of pandas that is neither true nor false.
    differs = label != label
    if label is None or not isinstance(differs, bool | np.bool_) or differs:
        return None
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, "auto"))
    label = label.item() if isinstance(label, np.generic) else label
    return label if type(label) in (bool, int, float, str) else str(label)


def numbered(array: np.ndarray, name: str) -> tuple[tuple[Any, ...], np.ndarray]:
    """The sorted levels, and each row's position among them."""
    found, index = distinct(array, name)
    if None in found:
        raise ValueError(f"{name} has missing values; label every row, or drop those rows.")
    try:
        levels = tuple(sorted(set(found)))
    except TypeError:
        raise ValueError(f"{name} mixes types, such as text and numbers; use one.") from None
    return levels, positions(found, levels)[index]


def positions(found: list[Any], levels: tuple[Any, ...]) -> np.ndarray:
    places = {level: place for place, level in enumerate(levels)}
    if not all(label in places for label in found):
        # 0.1 in float32 and in float64 are different numbers, but one label.
        rounded = list(map(_in_float32, levels))
        counts = Counter(rounded)
        twins = {label: places.get(_in_float32(label), -1) for label in found}
        twins |= {single: place for place, single in enumerate(rounded) if counts[single] == 1}
        places = twins | places
    return np.array([places.get(label, -1) for label in found], np.intp)


def _in_float32(label: Any) -> Any:
    """The label with each fraction rounded, unless that would leave a whole number."""
    if isinstance(label, tuple):
        return tuple(map(_in_float32, label))
    if not isinstance(label, float) or label.is_integer():
        return label
    return label if (single := float(np.float32(label))).is_integer() else single
