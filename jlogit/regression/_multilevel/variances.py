"""The table of a multilevel fit's standard deviations and correlations."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from jlogit._core.records import record, static
from jlogit.regression._multilevel.model import GroupEffects
from jlogit.regression._table import Block, as_frame, as_html, as_text, cell

AT_ZERO, AT_ONE, UNDEFINED, SINGULAR = "at zero", "at its limit", "undefined", "singular"


@record
class Variances:
    """How much each term's effects vary: a row for each standard deviation and correlation.

    Attributes:
        std_err: By the delta method; NaN in a term whose covariance is singular. The estimates are
            skewed, so these are a guide to their precision and not a test.
        groups, parameters: The name of each row's term, and what the row holds.
        marks: "at zero" for a standard deviation of exactly 0, "undefined" for its correlations,
            "at its limit" for a correlation of exactly 1 or -1, and "singular" for any other row
            of a term whose covariance has less than full rank. Otherwise "".
    """

    estimate: Float[np.ndarray, " rows"]
    std_err: Float[np.ndarray, " rows"]
    groups: tuple[str, ...] = static()
    parameters: tuple[str, ...] = static()
    marks: tuple[str, ...] = static()

    def to_dict(self) -> dict[str, Any]:
        """The columns "group", "parameter", "estimate", "std_err" and "mark"."""
        names = {"group": list(self.groups), "parameter": list(self.parameters)}
        return {**names, "estimate": self.estimate, "std_err": self.std_err, "mark": [*self.marks]}

    def to_frame(self) -> Any:
        """`to_dict` as a frame of pandas."""
        return as_frame(self.to_dict())

    def __repr__(self) -> str:
        return as_text([], [block(self, 2)], []).lstrip("\n")

    def _repr_html_(self) -> str:
        return as_html([], [block(self, 2)], [])


def block(variances: Variances, width: int) -> Block:
    """Its rows in a table that has `width` columns of numbers."""
    blank = [""] * (width - 2)
    return [["among groups", "estimate", "std err", *blank, ""]] + [
        [f"{group}: {name}", cell(value), "-" if np.isnan(error) else cell(error), *blank, mark]
        for group, name, value, error, mark in zip(*variances.to_dict().values(), strict=True)
    ]


def tabulated(terms: list[GroupEffects], changes: list[np.ndarray]) -> Variances:
    """From each term's `changes` of covariance along independent errors of unit size."""
    rows = [row for pair in zip(terms, changes, strict=True) for row in _rows(*pair)]
    estimate, std_err, *names = zip(*rows, strict=True)
    return Variances(np.array(estimate), np.array(std_err), *names)


def _rows(term: GroupEffects, changes: np.ndarray) -> Iterator[tuple[float, float, str, str, str]]:
    std, names, rank = term.std, term.column_names, np.asarray(term.root).any(0).sum()
    mark = SINGULAR * bool(rank < len(std))
    relative = changes / np.outer(std, std) * (np.nan if mark else 1)
    for j, name in enumerate(names):
        error = std[j] / 2 * np.sqrt(np.square(relative[:, j, j]).sum())
        yield std[j], error, term.name, f"sd({name})", mark if std[j] else AT_ZERO
    for i, j in itertools.combinations(range(len(std)), 2):
        value, own = term.correlation[i, j], mark
        moves = relative[:, i, j] - value * (relative[:, i, i] + relative[:, j, j]) / 2
        if np.isnan(value):
            own = UNDEFINED
        elif rank == 1:
            value, own = np.sign(value), AT_ONE
        yield value, np.sqrt(moves @ moves), term.name, f"cor({names[i]}, {names[j]})", own
