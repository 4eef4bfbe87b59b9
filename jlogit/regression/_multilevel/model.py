"""A multilevel model: the coefficients that all rows share, and each term's group effects."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float

from jlogit._core.arrays import AnyArray
from jlogit._core.records import record, static
from jlogit.regression._model import Logistic
from jlogit.regression._multilevel import terms as reading
from jlogit.regression._multilevel.terms import GroupTerm
from jlogit.regression._table import as_frame


@record
class GroupEffects:
    """One term's effects, and the normal distribution from which they come.

    Attributes:
        estimate: Each group's most probable effects, given its rows: lme4's ``ranef``.
        std_err: Their standard deviations given the rows, at the estimated parameters.
        root: The covariance of a group's effects is ``root @ root.T``. That has lower rank if a
            column here is zero.
        levels: The groups' labels, sorted.
        column_names: "intercept" if the term has one, then its slopes.
    """

    estimate: Float[Array, "levels columns"]
    std_err: Float[Array, "levels columns"]
    root: Float[Array, "columns columns"]
    levels: tuple[Any, ...] = static()
    name: str = static()
    column_names: tuple[str, ...] = static()

    @property
    def covariance(self) -> Float[np.ndarray, "columns columns"]:
        root = np.asarray(self.root, float)
        return root @ root.T

    @property
    def std(self) -> Float[np.ndarray, " columns"]:
        """How much each effect varies among groups."""
        return np.sqrt(self.covariance.diagonal())

    @property
    @np.errstate(invalid="ignore")
    def correlation(self) -> Float[np.ndarray, "columns columns"]:
        """NaN beside a standard deviation of zero."""
        unit = np.asarray(self.root, float) / self.std[:, None]
        return (unit @ unit.T).clip(-1, 1)

    def to_dict(self) -> dict[str, Any]:
        """A row for each effect: "level", "column", "estimate" and "std_err"."""
        return {
            "level": [level for level in self.levels for _ in self.column_names],
            "column": list(self.column_names) * len(self.levels),
            "estimate": np.asarray(self.estimate, float).ravel(),
            "std_err": np.asarray(self.std_err, float).ravel(),
        }

    def to_frame(self) -> Any:
        """`to_dict` as a frame of pandas."""
        return as_frame(self.to_dict())

    def __repr__(self) -> str:
        return f"GroupEffects({self.name!r}, {len(self.levels):,} levels, {self.column_names})"


@record
class Multilevel:
    """A model whose scores are those of `fixed`, plus the effects of each row's groups.

    If ``fixed.needs_float64``, the terms' arrays are NumPy's float64 too.
    """

    fixed: Logistic
    terms: tuple[GroupEffects, ...]

    def locate(self, terms: GroupTerm | Sequence[GroupTerm] | None) -> tuple[GroupTerm, ...]:
        """`terms` with positions in place of labels, so that text can pass through `jit`."""
        given = [GroupTerm(None)] * len(self.terms) if terms is None else reading.listed(terms)
        if len(given) != len(self.terms):
            raise ValueError(
                f"the model has {len(self.terms)} terms, and {len(given)} are given; give those of "
                "the fit, in its order. For new groups, GroupTerm(None) will do."
            )
        return tuple(
            _located(*pair, k) for k, pair in enumerate(zip(self.terms, given, strict=True))
        )


def _located(effects: GroupEffects, term: GroupTerm, k: int) -> GroupTerm:
    names, own = reading.slope_names(term), effects.column_names[term.intercept :]
    if term.name not in (None, effects.name) or names not in (None, own):
        raise ValueError(
            f"terms[{k}] has the name {term.name!r} and the slopes {names}, but the model's term "
            f"is {effects.name!r} with the columns {effects.column_names}."
        )
    groups = term.groups
    if groups is not None and not term.is_located:
        groups = _positions(groups, effects.levels, f"terms[{k}].groups")
    slopes = reading.slopes(term, f"terms[{k}].slopes")
    return dataclasses.replace(term, groups=groups, slopes=slopes, slope_names=own, is_located=True)


def _positions(groups: Any, levels: tuple[Any, ...], name: str) -> AnyArray:
    if isinstance(groups, Tracer):
        return _traced_positions(groups, levels, name)
    found, index = reading.distinct(reading.labels(groups, name), name)
    for label in found:
        if label is not None and _kind(label) != _kind(levels[0]):
            raise ValueError(
                f"{name} has the label {label!r}, and those of the fit were like {levels[0]!r}; "
                "give them in the same type."
            )
    return reading.positions(found, levels)[index]


def _kind(label: Any) -> Any:
    return tuple(map(_kind, label)) if isinstance(label, tuple) else isinstance(label, str)


def _traced_positions(groups: Array, levels: tuple[Any, ...], name: str) -> Array:
    limits = np.iinfo(groups.dtype) if jnp.issubdtype(groups.dtype, jnp.integer) else None
    are_whole = all(isinstance(level, int) for level in levels)
    if not (limits and are_whole and limits.min <= levels[0] and levels[-1] <= limits.max):
        raise ValueError(
            f"{name} is traced, and the model's labels are not integers of its type, "
            f"{groups.dtype}; pass model.locate(terms) into jit instead."
        )
    known = jnp.asarray(np.array(levels, groups.dtype))
    places = jnp.minimum(jnp.searchsorted(known, groups), len(known) - 1)
    return jnp.where(known[places] == groups, places, -1)
