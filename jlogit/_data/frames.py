"""The columns of a data frame, which a model remembers so that a swapped pair cannot pass."""

import dataclasses
from typing import Any, TypeVar

from jlogit.likelihoods import Likelihood

T = TypeVar("T")
Names = tuple[str, ...] | None

_SHOWN = 6


def names(x: Any) -> Names:
    """The columns of a frame or of one of its rows, as text; None if they are only numbered."""
    if hasattr(x, "iloc") and x.ndim == 1:
        found = x.index if any(isinstance(name, str) for name in x.index) else ()
    else:
        found = getattr(x, "columns", ()) if hasattr(x, "dtypes") else ()
    found = tuple(map(str, found))
    return None if found == tuple(map(str, range(len(found)))) else found


def is_ordered(y: Any) -> bool:
    """Whether `y` is an ordered categorical of pandas."""
    return bool(getattr(getattr(y, "dtype", None), "ordered", False))


def ranks(y: Any, likelihood: Likelihood) -> Any:
    """`y`, or the ranks of its levels if it and the likelihood both have an order."""
    return getattr(y, "cat", y).codes if likelihood.has_thresholds and is_ordered(y) else y


def levels(y: Any, count: int) -> list[Any] | None:
    """Those of an ordered categorical, if it has `count`."""
    return list(y.dtype.categories) if is_ordered(y) and len(y.dtype.categories) == count else None


def categorical(x: Any) -> list[Any]:
    """The columns of a frame that hold categories, whose levels are not quantities."""
    if not (hasattr(x, "columns") and hasattr(x, "dtypes")):
        return []
    kinds = (str(dtype).lower() for dtype in x.dtypes)
    pairs = zip(x.columns, kinds, strict=True)
    return [name for name, kind in pairs if kind.startswith(("categor", "enum"))]


def refuse_categories(x: Any) -> None:
    if found := categorical(x):
        raise ValueError(
            f"x has the categorical {listed(found)}; give each level a column, as "
            "pandas.get_dummies(x, drop_first=True) does, or use astype(float) to fit one slope."
        )


def listed(columns: list[Any]) -> str:
    more = f" and {len(columns) - _SHOWN} more" * (len(columns) > _SHOWN)
    return f"column{'s' * (len(columns) > 1)} {', '.join(map(repr, columns[:_SHOWN]))}{more}"


def agreed(known: Names, x: Any, owner: str) -> Names:
    """The names that `owner` knows or else those of `x`. If both have names, they must match."""
    given = names(x)
    if known is None or given is None or given == known:
        return known or given
    missing, extra = ([n for n in a if n not in b] for a, b in ((known, given), (given, known)))
    moved = [new for new, old in zip(given, known, strict=False) if new != old]
    faults = [f"lacks the {listed(missing)}"] * bool(missing)
    faults += [f"has the unknown {listed(extra)}"] * bool(extra)
    fault = " and ".join(faults) or f"has the {listed(moved or list(given))} in other places"
    raise ValueError(
        f"x {fault}; {owner} knows its columns from a frame, and takes them in that order: "
        f"{listed(list(known))}. They are in its feature_names."
    )


def known_by(record: Any) -> Names:
    """The first names that a record, or one inside it, holds."""
    for field in dataclasses.fields(record) if dataclasses.is_dataclass(record) else ():
        value = getattr(record, field.name)
        found = value if field.metadata.get("role") == "annotation" else known_by(value)
        if found is not None:
            return found
    return None


def attached(record: T, columns: Names) -> T:
    """`record`, with `columns` as the names in it and in every record inside it."""
    if columns is None or not dataclasses.is_dataclass(record):
        return record
    changes = {
        field.name: columns if role else attached(getattr(record, field.name), columns)
        for field in dataclasses.fields(record)
        if field.init and (role := field.metadata.get("role")) != "static"
    }
    return dataclasses.replace(record, **changes)  # pyright: ignore[reportArgumentType]
