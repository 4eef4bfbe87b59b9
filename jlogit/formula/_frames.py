"""Any library's frame as a plain pandas one, and tables back in that library.

A plain frame is numbered from 0 and has no missing value. Each column is of bool, int64, float64,
text, times, or categories whose levels are strings or numbers.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from jlogit.formula._expressions import is_plain, unknown

# A column as a file holds it: its kind, its numbers or codes, and its levels.
Packed = tuple[str, np.ndarray, tuple[Any, ...]]

# NumPy's kind for what pandas finds in a column of objects.
_KINDS = {"integer": "i", "boolean": "b", "date": "M", "datetime": "M", "timedelta": "m"}
_KINDS |= dict.fromkeys(("floating", "mixed-integer-float", "decimal"), "f")
_SHOWN = 8


class Source:
    """A caller's frame, whose columns are read one at a time."""

    def __init__(self, frame: Any) -> None:
        frame = frame.to_native() if isinstance(frame, nw.DataFrame) else frame
        if isinstance(frame, Mapping):
            is_one_row = all(np.ndim(value) == 0 for value in frame.values())
            frame = pd.DataFrame([frame] if is_one_row else frame)
        self._frame: Any = frame
        self.index: pd.Index | None = None
        if isinstance(self._frame, pd.DataFrame):
            self.library, self.index = "pandas", self._frame.index
        else:
            try:
                self._frame = nw.from_native(frame, eager_only=True)
            except TypeError:
                raise ValueError(
                    f"frame is a {type(frame).__name__}; give a pandas or polars DataFrame or a "
                    "dict of columns, and collect a lazy frame first."
                ) from None
            self.library = "polars" if self._frame.implementation.is_polars() else "pandas"
        self.size, self.names = len(self._frame), list(map(str, self._frame.columns))

    def lacks(self, name: str) -> str:
        if self.index is not None and name in self.index.names:
            return f"the frame has no column {name!r} (it is in the index; use reset_index())"
        return unknown(name, self.names)

    def column(self, name: str) -> pd.Series:
        if (count := self.names.count(name)) != 1:
            many = f"the frame has {count} columns named {name!r}"
            raise ValueError(f"{many if count else self.lacks(name)}.")
        if isinstance(self._frame, nw.DataFrame):
            return _from_narwhals(self._frame[name])
        return self._frame.iloc[:, self.names.index(name)].reset_index(drop=True)

    def aligned(self, name: str, given: Any) -> pd.Series:
        """The option `name`, which is a column's name or has a value for each row."""
        if isinstance(given, str):
            return self.column(given)
        if np.shape(given) != (self.size,):
            raise ValueError(
                f"{name} has shape {np.shape(given)}; give a column's name, or a value for each "
                f"of the frame's {self.size:,} rows."
            )
        if isinstance(given, pd.Series):
            if self.index is not None and not given.index.equals(self.index):
                raise ValueError(
                    f"{name} is a Series whose index is not the frame's. Match its labels with "
                    ".loc[frame.index], or take it in its own order with .to_numpy()."
                )
            return given.reset_index(drop=True)
        if isinstance(given, list | tuple | np.ndarray | pd.api.extensions.ExtensionArray):
            return pd.Series(given)
        series = nw.from_native(given, series_only=True, pass_through=True)
        is_series = isinstance(series, nw.Series)
        return _from_narwhals(series) if is_series else pd.Series(np.asarray(given))


def _from_narwhals(series: nw.Series) -> pd.Series:
    """By way of NumPy, since `to_pandas` needs pyarrow."""
    dtype = series.dtype
    if isinstance(dtype, nw.Enum):
        return pd.Series(pd.Categorical(series.to_list(), list(dtype.categories), ordered=True))
    if isinstance(dtype, nw.Datetime):
        series = series.dt.replace_time_zone(None)
    if dtype.is_float() or dtype.is_temporal() or (dtype.is_integer() and not series.null_count()):
        return pd.Series(series.to_numpy())
    return pd.Series(series.to_list(), dtype=object)


def is_missing(column: pd.Series) -> np.ndarray:
    missing = column.isna().to_numpy(bool)
    if column.dtype.kind == "f":
        # A nullable or Arrow column may hold NaN beside its nulls.
        return missing | np.isnan(column.to_numpy(float, na_value=np.nan))
    return missing


def plain(name: str, column: pd.Series) -> pd.Series:
    """A column without missing values, in one of the plain kinds."""
    column = column.reset_index(drop=True)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.rename_categories(plain_levels(column.cat.categories))
    kind = column.dtype.kind
    if kind not in "biufMm":
        column = column.astype(object)
        found = pd.api.types.infer_dtype(column)
        if found in ("string", "empty"):
            return column
        kind = _KINDS.get(found)
    match kind:
        case "b" | "f":
            return pd.Series(column.to_numpy(bool if kind == "b" else float))
        case "i" | "u":
            # Identifiers may pass the range of int64, and must not wrap around or merge.
            fits = not len(column) or -(2**63) <= column.min() <= column.max() < 2**63
            return pd.Series(column.to_numpy(np.int64)) if fits else column.map(str).astype(object)
        case "M":
            return pd.Series(pd.DatetimeIndex(column).tz_localize(None))
        case "m":
            return pd.Series(pd.TimedeltaIndex(column))
    types = sorted({type(value).__name__ for value in column})
    if len(types) > 1:
        raise ValueError(f"{name} mixes values of the types {listed(types)}; give it one type.")
    return column.map(str).astype(object)


def plain_levels(levels: Any) -> list[Any]:
    return [level if is_plain(level) else str(level) for level in pd.Index(levels).tolist()]


def listed(values: Sequence[Any]) -> str:
    more = f" and {len(values) - _SHOWN:,} more" * (len(values) > _SHOWN)
    return ", ".join(map(repr, values[:_SHOWN])) + more


def coded(name: str, values: Any, levels: Sequence[Any]) -> np.ndarray:
    """The place of each value among the `levels`."""
    codes, found = pd.factorize(values)
    found, places = plain_levels(found), {level: k for k, level in enumerate(levels)}
    if unseen := [level for level in found if level not in places]:
        raise ValueError(
            f"{name} has the unknown level{'s' * (len(unseen) > 1)} {listed(unseen)}; the model "
            f"knows {listed(levels)}."
        )
    return np.array([places[level] for level in found], int)[codes]


def packed(column: pd.Series) -> Packed:
    if isinstance(column.dtype, pd.CategoricalDtype):
        kind = "ordered" if column.cat.ordered else "category"
        return kind, column.cat.codes.to_numpy(), tuple(column.cat.categories.tolist())
    if column.dtype.kind in "Mm":
        return str(column.dtype), column.to_numpy().view(np.int64).copy(), ()
    if column.dtype.kind in "bif":
        return "number", column.to_numpy().copy(), ()
    codes, levels = pd.factorize(column)
    return "text", codes, tuple(map(str, levels))


def unpacked(column: Packed) -> pd.Series:
    kind, values, levels = column
    if kind in ("ordered", "category"):
        return pd.Series(pd.Categorical.from_codes(values, pd.Index(levels), kind == "ordered"))
    if kind == "text":
        return pd.Series(np.array(levels, object)[values], dtype=object)
    return pd.Series(values if kind == "number" else values.view(np.dtype(kind)))


def conformed(name: str, column: pd.Series, fitted: Packed) -> pd.Series:
    """A plain column of new rows, in the kind that the column had in the fit."""
    kind, values, levels = fitted
    if kind in ("ordered", "category"):
        return unpacked((kind, coded(name, column, levels), levels))
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = plain(name, column.astype(object))
    is_number = column.dtype.kind in "bif"
    if is_number != (kind == "number"):
        held = {"number": "numbers", "text": "text"}.get(kind, "times")
        raise ValueError(f"{name} held {held} in the fit, and here holds {column.tolist()[0]!r}.")
    if kind == "number" and values.dtype == bool and column.isin([0, 1]).all():
        return column.astype(bool)
    return column


def table(library: str, columns: Mapping[str, Any]) -> Any:
    """A frame of that library. The first column is pandas' index. Polars gets no index."""
    (key, labels), *others = columns.items()
    is_index = isinstance(labels, pd.Index)
    if library == "polars":
        return nw.from_dict(dict(others if is_index else columns), backend="polars").to_native()
    return pd.DataFrame(dict(others), index=labels if is_index else pd.Index(labels, name=key))
