"""A dense design, standardised on the fly one block of rows at a time.

Subtracting the centre before a product keeps the digits that a column with a large offset would
lose after it. Blocks avoid a second copy of ``x``, stay in cache, and keep each matrix product
short enough that its float32 sum is accurate.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jlogit._core import control, devices
from jlogit._core.arrays import accumulate, einsum, matmul
from jlogit._core.records import record, static
from jlogit._matrix.products import sum_over_rows

# A block's entries, and its least and most rows. On an accelerator blocks only bound the memory.
_CPU_BLOCK = 1 << 19, 256, 1 << 13
_ACCELERATOR_BLOCK = 1 << 28, 256, 1 << 24
_PROFILE_ROWS = 15
# A value this many times all others in its column is taken for a code, however often it occurs.
CODE_RATIO = 1e3

_Mask = Callable[[Array], Array]


@record
class Dense:
    """The matrix ``[(x - centre) / scale, 1]``. Without `centre`, `x` is already standardised."""

    x: Float[Array, "rows features"]
    centre: Float[Array, " features"] | None
    scale: Float[Array, " features"] | None
    intercept: bool = static()
    in_blocks: bool = static(True)
    shards: int = static(1)

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.x.shape[1] + self.intercept

    @property
    def gram_rows(self) -> int:
        return len(self.x)

    def matvec(self, params: Array) -> Array:
        return self._pass(lambda z, _, __: (self._times(z, params), None), None)[0]

    def rmatvec(self, values: Array) -> Array:
        return self._pass(lambda z, v, once: (None, self._sum(z, once(v))), values)[1]

    def sweep(
        self, params: Array, respond: Callable[[Array, Any], Array], per_row: Any
    ) -> tuple[Array, Array]:
        def both(z: Array, part: Any, once: _Mask) -> tuple[Array, Array]:
            scores = self._times(z, params)
            return scores, self._sum(z, once(respond(scores, part)))

        return self._pass(both, per_row)

    def gram_diagonal(self, weights: Array) -> Array:
        return self._pass(lambda z, w, once: (None, self._sum(z * z, once(w))), weights)[1]

    def gram(self, values: Array, to_weights: Callable[[Array], Array]) -> Array:
        count, columns = jax.eval_shape(to_weights, values).shape[0], self.shape[1]
        # Multiply out whichever pair of the three factors gives the narrower operand.
        by_pairs = count > columns / 2 + 1
        first, second = np.triu_indices(columns if by_pairs else 0)

        def block_gram(z: Array, part: Array, once: _Mask) -> tuple[None, Array]:
            w = once(to_weights(part))
            z = self._completed(z)
            if by_pairs:
                return None, sum_over_rows(w, (z.T[first] * z.T[second]).T)
            return None, sum_over_rows(w[:, None] * z.T, z)

        width = len(first) + count if by_pairs else count * columns
        total = self._pass(block_gram, values, width)[1]
        return total[:, pair_index(columns, diagonal=True)] if by_pairs else total

    def take(self, rows: Int[Array, " sample"]) -> "Dense":
        """The given rows of each shard."""
        return dataclasses.replace(self, x=take_rows(self.x, rows, self.shards, 0)).stored()

    def stored(self) -> "Dense":
        """The same matrix written out, with its column of ones."""
        z = self._completed(self._standardised(self.x))
        return Dense(z, None, None, intercept=False, shards=self.shards)

    def for_autodiff(self) -> "Dense":
        # The transpose of a loop over slices would build a whole cotangent of x for each block.
        z = self._standardised(self.x)
        return Dense(z, None, None, self.intercept, in_blocks=False, shards=self.shards)

    def _standardised(self, x: Array) -> Array:
        if self.centre is None or self.scale is None:
            return x
        return (x.astype(self.centre.dtype) - self.centre) * (1 / self.scale)

    def _completed(self, z: Array) -> Array:
        return jnp.pad(z, ((0, 0), (0, 1)), constant_values=1) if self.intercept else z

    def _times(self, z: Array, params: Array) -> Array:
        coef = params[..., : z.shape[1]]
        if coef.ndim > 1:
            product = einsum("kd,nd->kn", coef, z)
        else:
            product = matmul(z, coef) if devices.is_cpu() else (z * coef).sum(1)
        return product + params[..., -1:] if self.intercept else product

    def _sum(self, z: Array, values: Array) -> Array:
        # A tree of sums is the more accurate; between blocks, compensation does the same.
        by_tree = values.ndim == 1 and (self.centre is None or not devices.is_cpu())
        product = (values[:, None] * z).sum(0) if by_tree else sum_over_rows(values, z)
        if not self.intercept:
            return product
        return jnp.concatenate([product, values.sum(-1, keepdims=True)], -1)

    def _pass(
        self, visit: Callable[[Array, Any, _Mask], Any], per_row: Any, width: int | None = None
    ) -> tuple[Any, Any]:
        """Call ``visit(block, its part of per_row, once)`` on each block of standardised rows.

        `visit` returns values for each row, which are joined, and a term, which is summed;
        either may be None. The last block overlaps the one before, and `once` zeroes the repeats.
        """
        if self.shards > 1:
            return self._sharded_pass(visit, per_row, width)
        rows = len(self.x)
        size, count = _blocks(rows, width or self.x.shape[1])
        if count == 1 or not self.in_blocks:
            return visit(self._standardised(self.x), per_row, lambda values: values)

        def visit_block(index: Array) -> Any:
            start = jnp.minimum(index * size, rows - size)
            is_new = start + jnp.arange(size) >= index * size
            block = self._standardised(lax.dynamic_slice_in_dim(self.x, start, size))
            part = jax.tree.map(lambda v: lax.dynamic_slice_in_dim(v, start, size, -1), per_row)
            return visit(block, part, lambda values: jnp.where(is_new, values, 0))

        def step(index: Array, carry: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
            joined, total, lost = carry
            values, term = visit_block(index)
            if values is not None:
                joined = lax.dynamic_update_slice_in_dim(joined, values, index * size, -1)
            if term is None:
                return joined, None, None
            return joined, *accumulate((total, lost), term)

        values, term = jax.eval_shape(visit_block, 0)
        joined = None if values is None else jnp.zeros((*values.shape[:-1], rows), values.dtype)
        zero = None if term is None else jnp.zeros_like(term)
        return control.fori_loop(0, count, step, (joined, zero, zero))[:2]

    def _sharded_pass(
        self, visit: Callable[[Array, Any, _Mask], Any], per_row: Any, width: int | None
    ) -> tuple[Any, Any]:
        def on_shard(x: Array, part: Any) -> tuple[Any, Any]:
            return dataclasses.replace(self, x=x, shards=1)._pass(visit, part, width)

        values, terms = jax.vmap(on_shard, (0, -2), (-2, 0))(
            devices.split_rows(self.x, self.shards), devices.split_rows(per_row, self.shards, -1)
        )
        joined = None if values is None else lax.collapse(values, values.ndim - 2)
        return joined, None if terms is None else terms.sum(0)


def take_rows(values: Array, rows: Int[Array, " sample"], shards: int, axis: int) -> Array:
    """The same `rows` of each shard, which therefore stay on their devices."""
    axis %= values.ndim
    before = (slice(None),) * axis
    if shards == 1:
        return values[*before, rows]
    taken = devices.split_rows(values, shards, axis)[*before, :, rows]
    return lax.collapse(taken, axis, axis + 2)


def pair_index(size: int, *, diagonal: bool) -> np.ndarray:
    """The position of each unordered pair in the order of `np.triu_indices`."""
    first, second = np.triu_indices(size, 0 if diagonal else 1)
    index = np.zeros((size, size), np.int32)
    index[first, second] = index[second, first] = np.arange(len(first))
    return index


def _blocks(rows: int, width: int) -> tuple[int, int]:
    """The size and number of equal blocks that cover the rows."""
    entries, least, most = _CPU_BLOCK if devices.is_cpu() else _ACCELERATOR_BLOCK
    limit = int(np.clip(entries // max(width, 1), least, most))
    count = max(-(-rows // limit), 1)
    return -(-rows // count), count


def standardise(
    x: Array, weight: Array | None, min_scale: Array, *, intercept: bool
) -> tuple[Dense, Array, Array]:
    """The design of `x`, with its centre and scale.

    Both need only be of the right order, so they come from a few evenly spread rows of non-zero
    weight. The centre is their median and the scale the geometric mean of their distances from
    it: an outlier moves neither, and a constant column becomes exactly zero.
    """
    dtype, shards = min_scale.dtype, devices.num_shards(len(x))
    spread = (2 * np.arange(_PROFILE_ROWS) + 1) / (2 * _PROFILE_ROWS)
    if weight is None:
        picks = (spread * len(x)).astype(np.int32)
    else:
        seen, total = _running_count(weight > 0, shards)
        picks = (seen[:, None] <= (spread * total).astype(seen.dtype)).sum(0)
    sample = lax.stop_gradient(x[picks]).astype(dtype)
    sample = jnp.where(jnp.isfinite(sample), sample, 0)
    sizes = jnp.abs(sample)
    second = jnp.where(sizes < sizes.max(0), sizes, 0).max(0)
    is_real = (sizes <= CODE_RATIO * second) | (second == 0)

    centre = jnp.zeros(x.shape[1], dtype)
    if intercept:
        at_most = ((sample[:, None] <= sample) & is_real[:, None]).sum(0)
        centre = jnp.where(is_real & (2 * at_most > is_real.sum(0)), sample, jnp.inf).min(0)
    distance = jnp.where(is_real, jnp.abs(sample - centre), 0)
    logs = jnp.log(jnp.where(distance > 0, distance, 1))
    scale = jnp.exp(logs.sum(0) / jnp.maximum((distance > 0).sum(0), 1).astype(dtype))
    scale = jnp.maximum(scale, lax.stop_gradient(min_scale))

    design = Dense(x, centre, scale, intercept, shards=shards)
    is_small = _blocks(len(x) // shards, x.shape[1])[1] == 1
    return design.stored() if is_small else design, centre, scale


def _running_count(flags: Array, shards: int) -> tuple[Array, Array]:
    """The cumulative sum and the total. Shards exchange only their totals."""
    if shards == 1:
        seen = jnp.cumsum(flags)
        return seen, seen[-1]
    parts = devices.split_rows(flags, shards)
    is_before = jnp.arange(shards)[:, None] < jnp.arange(shards)
    before = jnp.where(is_before, parts.sum(1, keepdims=True), 0).sum(0)
    before = lax.with_sharding_constraint(before, PartitionSpec())
    return (jnp.cumsum(parts, 1) + before[:, None]).ravel(), flags.sum()
