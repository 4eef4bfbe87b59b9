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

        A feature out of range is a column of zeros. Those left out must share such a place, and
        its parameter must stay zero.
        """
        x, is_real = self.x, features < len(self.scale)
        by_columns = x.by_columns.selected(features)
        features = jnp.where(is_real, features, 0)
        parts = x.by_rows.renumbered(slots), by_columns, x.origin[features], x.scale[features]
        return SparseDesign(
            Sparse(*parts, entries=None, shape=(x.shape[0], len(features))),
            self.scale[features],
            None if self.shift is None else self.shift[features] * is_real,
            self.intercept,
        )

    @property
    def num_shared_columns(self) -> int | None:
        """At least the number with several entries; None if the layout cannot tell them apart."""
        layout = self.x.by_columns
        if isinstance(layout, Stacked) or not layout.num_single:
            return None
        return layout.num_sums - layout.num_single

    def shared_columns(self) -> tuple["SparseDesign", Int[Array, " kept"], Int[Array, " columns"]]:
        """The design of those columns, each one's source, and each column's place among them.

        The first place is that of all other columns. An intercept is a column too.
        """
        layout, count, width = self.x.by_columns, self.num_shared_columns or 0, self.shape[1]
        slots = jnp.maximum(layout.positions - layout.num_single, 0)
        features = jnp.full(count, width, jnp.int32)
        features = features.at[slots].set(jnp.arange(len(slots), dtype=jnp.int32)).at[0].set(width)
        shorter = dataclasses.replace(layout, buckets=layout.buckets[1:], positions=slots)
        design = dataclasses.replace(self, x=dataclasses.replace(self.x, by_columns=shorter))
        design = design.restricted(features, slots)
        if not self.intercept:
            return design, features, slots
        return design, jnp.append(features, width - 1), jnp.append(slots, count)

    def single_entries(self) -> tuple[Int[Array, " columns"], Float[Array, " columns"]]:
        """The row and the entry of each column that has just one; zeros for the others."""
        layout = self.x.by_columns
        pieces = jnp.where(layout.positions > 0, layout.positions - 1, layout.num_single)
        rows, values = (
            part[0].at[pieces].get(mode="fill", fill_value=0)
            for part in layout.buckets[0].untiled()
        )
        if self.shift is not None:
            # Only a full column has a shift. If it has one entry, any further rows are padding.
            values = jnp.where(pieces < layout.num_single, values + self.shift, 0)
        padding = 0, int(self.intercept)
        return jnp.pad(rows, padding), jnp.pad(values / self.scale, padding)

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


@record
class WithDiagonal:
    """The matrix ``[diag(diagonal), inner]``, which gives each row a parameter of its own."""

    diagonal: Float[Array, " rows"]
    inner: SparseDesign

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape[0], sum(self.inner.shape)

    @property
    def gram_rows(self) -> int:
        return 0

    def matvec(self, params: Array) -> Array:
        own, shared = jnp.split(params, [len(self.diagonal)], -1)
        return self.diagonal * own + self.inner.matvec(shared)

    def rmatvec(self, values: Array) -> Array:
        return join([self.diagonal * values, self.inner.rmatvec(values)], -1)

    def sweep(
        self, params: Array, respond: Callable[[Array, Any], Array], per_row: Any
    ) -> tuple[Array, Array]:
        scores = self.matvec(params)
        return scores, self.rmatvec(respond(scores, per_row))

    def gram_diagonal(self, weights: Array) -> Array:
        return join([self.diagonal**2 * weights, self.inner.gram_diagonal(weights)], -1)

    def gram(self, values: Array, to_weights: Callable[[Array], Array]) -> Array:
        raise NotImplementedError("this design is too wide for a Gram matrix.")

    def for_autodiff(self) -> "WithDiagonal":
        return self
