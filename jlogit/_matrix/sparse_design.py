"""A sparse design. It is scaled but not centred, which would fill it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jlogit._core import devices
from jlogit._core.records import record, static
from jlogit._matrix.dense import Dense
from jlogit._matrix.layout import Stacked, join
from jlogit._matrix.sparse import Sparse

_MIN_SAMPLE = 2048
_SAMPLE_PER_COLUMN = 10


@record
class SparseDesign:
    """The matrix ``[(stored + shift) / scale, 1]``.

    Attributes:
        shift: The stored matrix's origin, where no intercept can absorb it.
    """

    x: Sparse
    scale: Float[Array, " features"]
    shift: Float[Array, " features"] | None
    intercept: bool = static()

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.x.shape[1] + self.intercept

    @property
    def gram_rows(self) -> int:
        return (
            0
            if self.x.entries is None
            else min(self.shape[0], max(_MIN_SAMPLE, _SAMPLE_PER_COLUMN * self.shape[1]))
        )

    def matvec(self, params: Array) -> Array:
        coef = params[..., : len(self.scale)] / self.scale
        # Without the barrier XLA repeats the division for every non-zero.
        product = self.x.by_rows.times(lax.optimization_barrier(coef.T)).T
        if self.shift is None:
            return product + params[..., -1:]
        return product + (coef * self.shift).sum(-1, keepdims=True)

    def rmatvec(self, values: Array) -> Array:
        product = self.x.by_columns.times(lax.optimization_barrier(values.T)).T
        return self._completed(product, values, self.scale, self.shift)

    def sweep(
        self, params: Array, respond: Callable[[Array, Any], Array], per_row: Any
    ) -> tuple[Array, Array]:
        scores = self.matvec(params)
        return scores, self.rmatvec(respond(scores, per_row))

    def gram_diagonal(self, weights: Array) -> Array:
        # The square of a tiny or huge column would leave the dtype's range, so all columns are
        # first moved by the factor that centres their sizes on 1.
        least, most = self.scale.min(initial=1), self.x.scale.max(initial=1)
        factor = lax.stop_gradient(1 / (jnp.sqrt(least) * jnp.sqrt(most)))
        product = self.x.by_columns.squared(factor).times(lax.optimization_barrier(weights.T)).T
        shift = None if self.shift is None else (factor * self.shift) ** 2
        return self._completed(product, weights, (factor * self.scale) ** 2, shift)

    def gram(self, values: Array, to_weights: Callable[[Array], Array]) -> Array:
        if isinstance(self.x.by_rows, Stacked):
            return self._sharded_gram(values, to_weights)
        entries, count = self.x.entries, self.gram_rows
        assert entries is not None
        chance = jnp.ones(self.shape[0], self.scale.dtype)
        slots = picked = jnp.arange(self.shape[0])
        if count < self.shape[0]:
            # Draw rows in proportion to their part in the result, at even steps of its sum.
            importance = to_weights(values).sum(0) * entries.leverage
            chance = jnp.minimum(importance * (count / importance.sum()), 1)
            reached = jnp.cumsum((chance * 1024).round().astype(jnp.int32)) // 1024
            slots = jnp.where(jnp.diff(reached, prepend=0) > 0, reached - 1, count)
            picked = jnp.full(count, self.shape[0]).at[slots].set(picked, mode="drop")
        block = jnp.zeros((count, len(self.scale)), self.scale.dtype)
        block = block.at[slots[entries.rows], entries.columns].set(entries.values, mode="drop")
        block = block if self.shift is None else block + self.shift
        factor = 1 / jnp.maximum(chance, 1 / 1024).at[picked].get(mode="fill", fill_value=jnp.inf)
        sampled = jnp.concatenate([values.at[:, picked].get(mode="clip"), factor[None]])
        design = Dense(block / self.scale, None, None, self.intercept)
        return design.gram(sampled, lambda part: to_weights(part[:-1]) * part[-1])

    def restricted(
        self, features: Int[Array, " kept"], slots: Int[Array, " features"]
    ) -> "SparseDesign":
        """The design of some `features`, where `slots` gives each feature's place among them.

        The others must share a place whose parameter is zero and whose result is ignored.
        """
        x, features = self.x, jnp.minimum(features, len(self.scale) - 1)
        by_columns = x.by_columns.selected(features)
        parts = x.by_rows.renumbered(slots), by_columns, x.origin[features], x.scale[features]
        return SparseDesign(
            Sparse(*parts, entries=None, shape=(x.shape[0], len(features))),
            self.scale[features],
            None if self.shift is None else self.shift[features],
            self.intercept,
        )

    def for_autodiff(self) -> "SparseDesign":
        return self

    def _sharded_gram(self, values: Array, to_weights: Callable[[Array], Array]) -> Array:
        """Each shard draws a sample of its own."""

        def on_shard(x: Sparse, part: Array) -> Array:
            gram = dataclasses.replace(self, x=x).gram(part, to_weights)
            return jnp.where(to_weights(part).sum() == 0, 0, gram)

        shards, axes = self.x.shards()
        parts = devices.split_rows(values, self.shape[0] // shards.shape[0], -1)
        return jax.vmap(on_shard, (axes, -2))(shards, parts).sum(0)

    def _completed(self, product: Array, values: Array, scale: Array, shift: Array | None) -> Array:
        total = values.sum(-1, keepdims=True)
        if shift is None:
            return join([product / scale, total], -1)
        return (product + total * shift) / scale
