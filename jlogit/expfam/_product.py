"""Independent families side by side, for tables of mixed columns."""

import dataclasses
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlogit._core.arrays import is_traced
from jlogit._core.records import static
from jlogit.expfam._family import Family, Regularisation, Scorer
from jlogit.expfam._rows import Assignment


class Product(Family):
    """Independent groups of columns, each with its own family. The statistics are joined in order.

    Attributes:
        families: One for each group.
        columns: The index or indices of each group's columns. Every column appears once.

    Examples:
        >>> from jlogit.expfam import Gaussian, Poisson
        >>> Product([Gaussian("diagonal"), Poisson()], [[0, 2], 1]).columns
        ((0, 2), (1,))
    """

    families: Sequence[Family]
    columns: Sequence[Any] = static()

    def __post_init__(self) -> None:
        try:
            groups = tuple(tuple(map(operator.index, np.atleast_1d(own))) for own in self.columns)
        except TypeError:
            raise ValueError(
                f"columns is {self.columns!r}; give each family's positions, such as [[0, 2], 1]. "
                "frame.columns.get_indexer(names) finds those of names."
            ) from None
        object.__setattr__(self, "columns", groups)
        if isinstance(self.families, list):
            object.__setattr__(self, "families", tuple(self.families))

    def statistic(self, x: Array) -> Array:
        return jnp.concatenate([f.statistic(x[..., at]) for f, at in self._parts()], -1)

    def log_partition(self, natural: Array) -> Array:
        return jnp.asarray(sum(f.log_partition(part) for f, part in self._split(natural)))

    def log_base(self, x: Array) -> Array:
        return jnp.asarray(sum(f.log_base(x[..., at]) for f, at in self._parts()))

    def in_support(self, x: Array) -> Array:
        return self._joined([f.in_support(x[..., at]) for f, at in self._parts()])

    def in_domain(self, natural: Array) -> Array:
        return jnp.stack([f.in_domain(part) for f, part in self._split(natural)]).all(0)

    def to_mean(self, natural: Array) -> Array:
        return jnp.concatenate([f.to_mean(part) for f, part in self._split(natural)], -1)

    def to_natural(self, mean: Array) -> Array:
        return jnp.concatenate([f.to_natural(part) for f, part in self._split(mean)], -1)

    def sample(self, key: Array, natural: Array) -> Array:
        return self._draw_one(key, natural)

    def _parts(self, *others: Any) -> Iterator[tuple]:
        """Each family with its columns and its entry in each of `others`."""
        return zip(self.families, map(np.array, self.columns), *others, strict=True)

    def _ends(self) -> np.ndarray:
        return np.cumsum([f._size(len(at)) for f, at in self._parts()])

    def _split(self, values: Array) -> Iterator[tuple[Family, Array]]:
        return zip(self.families, jnp.split(values, self._ends()[:-1], -1), strict=True)

    def _joined(self, parts: list, library: Any = jnp) -> Any:
        """Values for each group's columns, in the order of the table."""
        return library.concatenate(parts, -1)[..., np.argsort(np.concatenate(self.columns))]

    def _owner(self, column: int) -> tuple[Family, int]:
        return next((f, at.tolist().index(column)) for f, at in self._parts() if column in at)

    @property
    def _options(self) -> tuple[str, ...]:
        return tuple(name for family in self.families for name in family._options)

    @property
    def _is_maximum_likelihood(self) -> bool:
        return all(family._is_maximum_likelihood for family in self.families)

    def _statistic_names(self, names: tuple[str, ...]) -> tuple[str, ...] | None:
        ordered = tuple(names[column] for group in self.columns for column in group)
        return super()._statistic_names(ordered)

    def _support(self, column: int) -> str:
        family, index = self._owner(column)
        return family._support(index)

    def _is_possible(self, x: Array) -> Array:
        return jnp.stack([f._is_possible(x[:, at]) for f, at in self._parts()]).all(0)

    def _flaw(self, column: int, name: int) -> str:
        family, index = self._owner(column)
        return family._flaw(index, name)

    def _check(self, columns: int, count: int) -> None:
        if len(self.families) != len(self.columns) or not all(
            isinstance(family, Family) for family in self.families
        ):
            raise ValueError("a Product takes a list of families, and a list of columns for each.")
        listed = sorted(column for group in self.columns for column in group)
        if listed != list(range(columns)) or not all(self.columns):
            raise ValueError(
                f"the Product lists the columns {self.columns}; it must list each of 0 to "
                f"{columns - 1} once, and some for every family."
            )
        for family, at in self._parts():
            family._check(len(at), count)

    def _size(self, columns: int) -> int:
        return int(self._ends()[-1])

    def _columns(self, size: int) -> int:
        return sum(map(len, self.columns))

    def _width(self, columns: int, count: int) -> int:
        return sum(f._width(len(at), count) for f, at in self._parts())

    def _movable(self, columns: int) -> np.ndarray:
        return self._joined([f._movable(len(at)) for f, at in self._parts()], np)

    def _origin(self, columns: int) -> Any:
        origins = [f._origin(len(at)) for f, at in self._parts()]
        return self._joined(origins, jnp if is_traced(origins) else np)

    def _moved(self, shift: Array) -> "Product":
        return Product([f._moved(shift[at]) for f, at in self._parts()], self.columns)

    def _restored(self, moments: tuple, shift: Array) -> tuple:
        return tuple(f._restored(own, shift[at]) for f, at, own in self._parts(moments))

    def _summarise(self, x: Array, assignment: Assignment) -> tuple:
        return tuple(f._summarise(x[:, at], assignment) for f, at in self._parts())

    def _merge(self, a: tuple, weight_a: Array, b: tuple, weight_b: Array) -> tuple:
        return tuple(f._merge(p, weight_a, q, weight_b) for f, _, p, q in self._parts(a, b))

    def _estimate(self, moments: tuple, weights: Array, options: Regularisation) -> tuple:
        parts = [
            f._estimate(own, weights, dataclasses.replace(options, ridge=options.ridge[at]))
            for f, at, own in self._parts(moments)
        ]
        families, stack, flaws = zip(*parts, strict=True)
        return Product(families, self.columns), stack, self._joined(list(flaws))

    def _emphasis(self, moments: tuple, weights: Any) -> Any:
        return sum(f._emphasis(own, weights) for f, _, own in self._parts(moments))

    def _penalty(self, params: tuple, options: Regularisation) -> tuple[Any, Any]:
        return _sums(
            f._penalty(own, dataclasses.replace(options, ridge=options.ridge[at]))
            for f, at, own in self._parts(params)
        )

    def _natural(self, params: tuple) -> Array:
        return jnp.concatenate([f._natural(own) for f, _, own in self._parts(params)])

    def _params(self, natural: Array) -> tuple:
        return tuple(f._params(part) for f, part in self._split(natural))

    def _mean_statistic(self, params: tuple) -> Array:
        return jnp.concatenate([f._mean_statistic(own) for f, _, own in self._parts(params)])

    def _mean(self, params: tuple) -> Array:
        return self._joined([f._mean(own) for f, _, own in self._parts(params)])

    def _contrast(self, stack: tuple) -> tuple[Array, Array]:
        parts = [f._contrast(own) for f, _, own in self._parts(stack)]
        return jnp.concatenate([coef for coef, _ in parts], 1), jnp.asarray(
            sum(b for _, b in parts)
        )

    def _scorer(self, stack: tuple) -> Scorer:
        scorers = [(f._scorer(own), at) for f, at, own in self._parts(stack)]
        return lambda x: _sums(score(x[:, at]) for score, at in scorers)

    def _tilt(self, params: tuple, step: Array) -> tuple[tuple, Array]:
        parts = [
            f._tilt(own, part) for (f, part), own in zip(self._split(step), params, strict=True)
        ]
        return tuple(own for own, _ in parts), jnp.asarray(sum(gain for _, gain in parts))

    def _linear(self, columns: int) -> np.ndarray | None:
        places = []
        for family, at, start in self._parts([0, *self._ends()[:-1]]):
            own = family._linear(len(at))
            if own is None:
                return None
            places.append(start + own)
        return self._joined(places, np)

    def _is_comparable(self, other: Family) -> bool:
        return (
            isinstance(other, Product)
            and other.columns == self.columns
            and all(f._is_comparable(g) for f, _, g in self._parts(other.families))
        )

    def _kl(self, p: tuple, other: Any, q: tuple) -> Array:
        return jnp.asarray(sum(f._kl(*rest) for f, _, *rest in self._parts(p, other.families, q)))

    def _draw(self, key: Array, stack: tuple, labels: Array) -> Array:
        keys = jax.random.split(key, len(stack))
        return self._joined([f._draw(k, own, labels) for f, _, k, own in self._parts(keys, stack)])


def _sums(pairs: Iterator[tuple[Any, Any]]) -> tuple[Any, Any]:
    first, second = zip(*pairs, strict=True)
    return sum(first), sum(second)
