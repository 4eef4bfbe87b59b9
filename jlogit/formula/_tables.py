"""The tables that a result gives: they print, and become frames of the caller's library."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jlogit import regression
from jlogit.formula import _frames

_MAX_PRINTED = 200


class Table:
    """A table that prints as text and as HTML, and gives a column by ``table["estimate"]``.

    The table of `Result.summary` also has the attributes of a `jlogit.Summary`.
    """

    def __init__(self, content: Any, library: str, preface: Sequence[str] = ()) -> None:
        self._content, self._library, self._preface = content, library, list(preface)

    def to_dict(self, *, odds_ratios: bool = False) -> dict[str, Any]:
        """The columns, of which the first names the rows."""
        return self._content.to_dict(odds_ratios=odds_ratios)

    def to_frame(self, *, odds_ratios: bool = False) -> Any:
        """A frame of the library whose frame was fitted. In pandas the first column is the index.

        Args:
            odds_ratios: Add the exponentials of a logit model's coefficients and of their ends.
        """
        columns = self.to_dict(odds_ratios=odds_ratios)
        return _frames.table(self._library, columns)

    def __getitem__(self, column: str) -> Any:
        return self.to_dict()[column]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._content, name):
            raise AttributeError(f"a Table has no attribute {name!r}; to_frame() gives a frame.")
        return getattr(self._content, name)

    def __repr__(self) -> str:
        return "\n".join([*self._preface, repr(self._content)])

    def _repr_html_(self) -> str:
        preface = regression.as_html(self._preface, [], ()) if self._preface else ""
        return preface + self._content._repr_html_()


@dataclasses.dataclass(frozen=True, repr=False)
class Columns:
    """The content of a `Table`: the rows' names, then numbers, and last any column "mark"."""

    header: Sequence[str]
    columns: dict[str, Any]
    notes: Sequence[str] = ()

    def to_dict(self, *, odds_ratios: bool = False) -> dict[str, Any]:
        if odds_ratios:
            raise ValueError("only coefficients have odds ratios; see summary().to_frame.")
        return dict(self.columns)

    def __repr__(self) -> str:
        return regression.as_text(*self._parts())

    def _repr_html_(self) -> str:
        return regression.as_html(*self._parts())

    def _parts(self) -> tuple[list[str], list[list[list[str]]], Sequence[str]]:
        (_, names), *others = self.columns.items()
        shown = {key: values for key, values in others if key != "mark"}
        marks, count = self.columns.get("mark", [""] * len(names)), len(names)
        rows = [["", *(key.replace("_value", "").replace("_", " ") for key in shown), ""]]
        for i in range(min(count, _MAX_PRINTED)):
            cells = (_cell(key, values[i]) for key, values in shown.items())
            rows.append([str(names[i]), *cells, marks[i]])
        more = [f"{count - _MAX_PRINTED:,} more rows are in to_frame()."] * (count > _MAX_PRINTED)
        return list(self.header), [rows], [*more, *self.notes]


def _cell(column: str, value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    if np.isnan(value):
        return "-"
    if column == "p_value":
        return "<0.0001" if value < 1e-4 else f"{value:.4f}"
    is_fixed = column in ("z", "statistic", "log_likelihood", "deviance", "aic", "bic")
    return f"{value:.2f}" if is_fixed else regression.cell(value)
