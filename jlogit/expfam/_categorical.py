"""Columns of category codes, handled by look-ups and never as one-hot rows."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlogit._core import control
from jlogit._core.arrays import weighted
from jlogit._core.records import static
from jlogit.expfam._family import MAX_PARAMS, Family, Regularisation, Scorer
from jlogit.expfam._rows import Assignment
from jlogit.expfam._special import choose, safe_log

# Codes travel as floats beside other columns, and float32 counts no further.
_MAX_CATEGORIES = 1 << 24


class Categorical(Family):
    """Independent columns of codes from 0. The statistic joins their one-hot vectors.

    The natural parameters are the log-probabilities, up to a shift for each column.

    Attributes:
        num_categories: One number for all columns, or one for each.
    """

    num_categories: int | tuple[int, ...] = static()

    def __post_init__(self) -> None:
        given: Any = self.num_categories
        sizes = tuple(map(operator.index, given)) if np.ndim(given) else operator.index(given)
        object.__setattr__(self, "num_categories", sizes)

    def statistic(self, x: Array) -> Array:
        x = jnp.asarray(x)
        sizes = self._sizes(x.shape[-1])
        codes = np.concatenate([np.arange(size) for size in sizes])
        is_code = x[..., np.repeat(np.arange(len(sizes)), sizes)] == codes
        return is_code.astype(jnp.result_type(x, float))

    def log_partition(self, natural: Array) -> Array:
        groups = self._groups(natural.shape[-1])
        return jnp.asarray(sum(jax.nn.logsumexp(natural[..., at], -1).sum(-1) for _, at in groups))

    def in_support(self, x: Array) -> Array:
        return (x >= 0) & (x < self._sizes(x.shape[-1])) & (x == jnp.floor(x))

    def to_mean(self, natural: Array) -> Array:
        return self._by_column(jax.nn.softmax, natural)

    def to_natural(self, mean: Array) -> Array:
        return self._by_column(lambda part: safe_log(part / part.sum(-1, keepdims=True)), mean)

    def sample(self, key: Array, natural: Array) -> Array:
        return self._draw_one(key, natural)

    def _sizes(self, columns: int) -> np.ndarray:
        return np.broadcast_to(self.num_categories, columns)

    def _groups(self, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each number of categories, its columns and their places in the statistic."""
        sizes = self._sizes(self._columns(size))
        starts = np.cumsum(sizes) - sizes
        return [
            (np.flatnonzero(sizes == n), starts[sizes == n, None] + np.arange(n))
            for n in np.unique(sizes)
        ]

    def _by_column(self, function: Callable[[Array], Array], values: Array) -> Array:
        result = jnp.asarray(values)
        for _, at in self._groups(values.shape[-1]):
            result = result.at[..., at].set(function(values[..., at]))
        return result

    def _places(self, x: Array) -> Array:
        sizes = self._sizes(x.shape[-1])
        return x.astype(jnp.int32) + (np.cumsum(sizes) - sizes).astype(np.int32)

    @property
    def _options(self) -> tuple[str, ...]:
        return ("smoothing",)

    def _support(self, column: int) -> str:
        sizes = self.num_categories
        last = (sizes if isinstance(sizes, int) else sizes[column]) - 1
        return f"Categorical takes the integers 0 to {last} there"

    def _check(self, columns: int, count: int) -> None:
        if np.shape(self.num_categories) not in ((), (columns,)):
            raise ValueError(
                f"num_categories has {np.size(self.num_categories)} entries for {columns} columns."
            )
        sizes = self._sizes(columns)
        if sizes.min() < 1 or sizes.max() > _MAX_CATEGORIES:
            raise ValueError(
                f"num_categories must lie between 1 and {_MAX_CATEGORIES:,}; hash a larger "
                "vocabulary into fewer codes."
            )
        if self._size(columns) * count > MAX_PARAMS:
            raise ValueError(
                f"{count:,} classes x {self._size(columns):,} categories are past the limit of "
                "2**31; hash the categories into fewer codes."
            )

    def _size(self, columns: int) -> int:
        return int(self._sizes(columns).sum())

    def _columns(self, size: int) -> int:
        sizes = self.num_categories
        return max(size // max(sizes, 1), 1) if isinstance(sizes, int) else len(sizes)

    def _summarise(self, x: Array, assignment: Assignment) -> Array:
        weights, places = assignment.weights, self._places(x)
        counts = jnp.zeros((self._size(x.shape[1]), assignment.count), weights.dtype)
        index = places if assignment.labels is None else (places, assignment.labels[:, None])
        return counts.at[index].add(weights[:, None])

    def _estimate(self, moments: Array, weights: Array, options: Regularisation) -> tuple:
        is_empty = weights + options.smoothing == 0
        flaws = is_empty[:, None] & jnp.ones(len(options.ridge), bool)
        return self, self.to_natural(moments.T + options.smoothing), flaws

    def _penalty(self, params: Array, options: Regularisation) -> tuple[Any, Any]:
        return weighted(options.smoothing, params.sum()), 0.0

    def _params(self, natural: Array) -> Array:
        return self._by_column(jax.nn.log_softmax, natural)

    def _mean(self, params: Array) -> Array:
        means = jnp.zeros(self._columns(len(params)), params.dtype)
        for columns, at in self._groups(len(params)):
            means = means.at[columns].set((jnp.exp(params[at]) * jnp.arange(at.shape[1])).sum(1))
        return means

    def _scorer(self, stack: Array) -> Scorer:
        # What the classes share is summed apart, so that their differences keep their digits.
        shared = jnp.where(jnp.isinf(stack), 0, stack).mean(0)
        table = jnp.vstack([stack - shared, shared]).T

        def score(x: Array) -> tuple[Array, Array]:
            zeros = jnp.zeros((len(x), table.shape[1]), stack.dtype)
            sums = control.scan(
                lambda total, at: (total + table[at], None), zeros, self._places(x).T
            )
            return sums[0][:, :-1], sums[0][:, -1]

        return score

    def _draw(self, key: Array, stack: Array, labels: Array) -> Array:
        rows = jnp.zeros((len(labels), self._columns(stack.shape[1])), jnp.int32)
        for index, (columns, at) in enumerate(self._groups(stack.shape[1])):
            tables = labels[:, None] * len(columns) + jnp.arange(len(columns))
            probs = jnp.exp(stack[:, at]).reshape(-1, at.shape[1])
            rows = rows.at[:, columns].set(choose(jax.random.fold_in(key, index), probs, tables))
        return rows

    def _numpyro(self, distributions: Any, params: Array) -> Any:
        groups = self._groups(params.shape[-1])
        shape = (*params.shape[:-1], self._columns(params.shape[-1]), groups[-1][1].shape[1])
        probs = jnp.zeros(shape, params.dtype)
        for columns, at in groups:
            probs = probs.at[..., columns, : at.shape[1]].set(jnp.exp(params[..., at]))
        return distributions.Categorical(probs=probs).to_event(1)
