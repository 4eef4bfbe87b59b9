"""A dense design, standardised on the fly one block of rows at a time.

Subtracting the centre before a product keeps the digits that a column with a large offset would
lose after it. Blocks avoid a second copy of ``x``, stay in cache, and keep each matrix product
short enough that its float32 sum is accurate.
"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from jlogit._core import devices
from jlogit._core.arrays import einsum, float_dtype, matmul, pair_index
from jlogit._core.backend import barrier, is_host, stop_gradient, xp
from jlogit._core.records import record, static
from jlogit._matrix.blocks import Once, Visit, over_blocks
from jlogit._matrix.products import sum_over_rows

# A block's entries, and its least and most rows. On an accelerator blocks only bound the memory.
_CPU_BLOCK = 1 << 19, 256, 1 << 13
_ACCELERATOR_BLOCK = 1 << 24, 256, 1 << 24
# Rows of up to this many columns fill only a few of a CPU's vectors.
_NARROW = 32
PROFILE_ROWS = 15
# A value this many times all others in its column is taken for a code, however often it occurs.
CODE_RATIO = 1e3


@record
class Dense:
    """The matrix ``[(x - centre) / scale, 1]``. Without `centre`, `x` is already standardised.

    Attributes:
        counted: If given, the other rows are padding, and may hold anything.
        by_columns: A second copy of a stored `x`, since a CPU is slow along short rows of memory.
            It is flat, or XLA would undo the transposition.
    """

    x: Float[Array, "rows features"]
    centre: Float[Array, " features"] | None
    scale: Float[Array, " features"] | None
    intercept: bool = static()
    in_blocks: bool = static(True)
    shards: int = static(1)
    counted: Bool[Array, " rows"] | None = None
    by_columns: Float[Array, " features*rows"] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.x.shape[1] + self.intercept

    @property
    def gram_rows(self) -> int:
        return len(self.x)

    def matvec(self, params: Array) -> Array:
        if (transposed := self._transposed()) is not None:
            return matmul(params, transposed)
        return self._pass(lambda z, _, __: (self._times(z, params), None), None, params.ndim)[0]

    def rmatvec(self, values: Array) -> Array:
        if values.ndim == 1 and (transposed := self._transposed()) is not None:
            return matmul(transposed, values)
        return self._pass(lambda z, v, once: (None, self._sum(z, once(v))), values, values.ndim)[1]

    def sweep(
        self, params: Array, respond: Callable[[Array, Any], Array], per_row: Any
    ) -> tuple[Array, Array]:
        def both(z: Array, part: Any, once: Once) -> tuple[Array, Array]:
            scores = self._times(z, params)
            return scores, self._sum(z, once(barrier(respond(scores, part))))

        return self._pass(both, per_row, params.ndim)

    def gram_diagonal(self, weights: Array) -> Array:
        def squares(z: Array, part: Array, once: Once) -> tuple[None, Array]:
            return None, self._sum(z * z, once(part))

        return self._pass(squares, weights, weights.ndim)[1]

    def gram(self, values: Array, to_weights: Callable[[Array], Array]) -> Array:
        probe = to_weights(values[:, :0]) if is_host() else jax.eval_shape(to_weights, values)
        count, columns = probe.shape[0], self.shape[1]
        # Multiply out whichever pair of the three factors gives the narrower operand.
        by_pairs = count > (2 * columns if is_host() else columns / 2 + 1)
        first, second = np.triu_indices(columns) if by_pairs else (np.arange(0),) * 2

        def block_gram(z: Array, part: tuple, once: Once) -> tuple[None, Array]:
            w, z = once(to_weights(part[0])), self._completed(z)
            z, across = (z, z.T) if part[1] is None else (part[1].T, part[1])
            if by_pairs:
                return None, sum_over_rows(w, (across[first] * across[second]).T)
            if is_host():
                return None, xp.stack([matmul(row * across, z) for row in w])
            return None, sum_over_rows(w[:, None] * across, z)

        width = len(first) + count if by_pairs else count * columns
        total = self._pass(block_gram, (values, self._transposed()), 2, width)[1]
        return total[:, pair_index(columns, diagonal=True)] if by_pairs else total

    def take(self, rows: Int[Array, " sample"]) -> "Dense":
        """The given rows of each shard."""
        x, counted = jax.tree.map(
            lambda leaf: take_rows(leaf, rows, self.shards, 0), (self.x, self.counted)
        )
        return dataclasses.replace(self, x=x, counted=counted).stored()

    def stored(self) -> "Dense":
        """The same matrix written out, with its column of ones."""
        z = self._completed(self._standardised(self.x, self.counted))
        return Dense(z, None, None, intercept=False, shards=self.shards)

    def for_autodiff(self) -> "Dense":
        # The transpose of a loop over slices would build a whole cotangent of x for each block.
        z = self._standardised(self.x, self.counted)
        return Dense(z, None, None, self.intercept, in_blocks=False, shards=self.shards)

    def _transposed(self) -> Array | None:
        return None if self.by_columns is None else self.by_columns.reshape(self.shape[::-1])

    def _standardised(self, x: Array, counted: Array | None) -> Array:
        if self.centre is None or self.scale is None:
            return x
        x = x.astype(self.centre.dtype)
        return ((x if counted is None else tamed(x, counted)) - self.centre) * (1 / self.scale)

    def _completed(self, z: Array) -> Array:
        return xp.pad(z, ((0, 0), (0, 1)), constant_values=1) if self.intercept else z

    def _times(self, z: Array, params: Array) -> Array:
        coef = params[..., : z.shape[1]]
        if coef.ndim > 1:
            product = matmul(coef, z.T) if is_host() else einsum("kd,nd->kn", coef, z)
        else:
            product = matmul(z, coef) if is_host() or devices.is_cpu() else (z * coef).sum(1)
        return product + params[..., -1:] if self.intercept else product

    def _sum(self, z: Array, values: Array) -> Array:
        # A tree of sums is the more accurate; between blocks, compensation does the same.
        by_tree = (
            values.ndim == 1 and not is_host() and (self.centre is None or not devices.is_cpu())
        )
        product = (values[:, None] * z).sum(0) if by_tree else sum_over_rows(values, z)
        if not self.intercept:
            return product
        return xp.concatenate([product, values.sum(-1, keepdims=True)], -1)

    def _pass(self, visit: Visit, per_row: Any, rank: int, width: int = 0) -> tuple[Any, Any]:
        """`over_blocks` of the standardised rows.

        Args:
            rank: That of what `visit` multiplies the rows by.
            width: How many numbers it holds for each row, if more than the row's own.
        """
        # Beside a vector, an accelerator standardises inside the kernel that sums.
        is_written = rank > 1 or (self.centre is not None and devices.is_cpu())
        in_blocks = self.in_blocks and is_written
        most = _block_rows(width or self.x.shape[1]) if in_blocks else len(self.x)

        def visit_raw(raw: tuple, part: Any, once: Once) -> tuple[Any, Any]:
            return visit(self._standardised(*raw), part, once)

        def on_shard(raw: tuple, part: Any) -> tuple[Any, Any]:
            return over_blocks(visit_raw, raw, part, most)

        raw = self.x, self.counted
        if self.shards == 1:
            return on_shard(raw, per_row)
        values, terms = jax.vmap(on_shard, (0, -2), (-2, 0))(
            devices.split_rows(raw, self.shards), devices.split_rows(per_row, self.shards, -1)
        )
        joined = None if values is None else lax.collapse(values, values.ndim - 2)
        return joined, None if terms is None else terms.sum(0)


def tamed(x: Array, counted: Array) -> Array:
    """`x`, with zeros for what could give a NaN, even at weight 0, in the rows not `counted`."""
    limit = float(xp.finfo(float_dtype(x)).max) ** (1 / 3)
    return xp.where(counted[..., None] | (xp.abs(x) < np.asarray(limit, float_dtype(x))), x, 0)


def take_rows(values: Array, rows: Int[Array, " sample"], shards: int, axis: int) -> Array:
    """The same `rows` of each shard, which therefore stay on their devices."""
    axis %= values.ndim
    before = (slice(None),) * axis
    if shards == 1:
        return values[*before, rows]
    taken = devices.split_rows(values, shards, axis)[*before, :, rows]
    return lax.collapse(taken, axis, axis + 2)


def _block_rows(width: int) -> int:
    """The most rows in a block. NumPy takes only small tables, and those whole."""
    if is_host():
        return sys.maxsize
    entries, least, most = _CPU_BLOCK if devices.is_cpu() else _ACCELERATOR_BLOCK
    return int(np.clip(entries // max(width, 1), least, most))


def standardise(
    x: Array, weight: Array | None, min_scale: Array, *, intercept: bool
) -> tuple[Dense, Array, Array]:
    """The design of `x`, with its centre and scale.

    Both need only be of the right order, so they come from a few evenly spread rows of non-zero
    weight. The centre is their median and the scale the geometric mean of their distances from
    it: an outlier moves neither, and a constant column becomes exactly zero.
    """
    dtype, shards = min_scale.dtype, 1 if is_host() else devices.num_shards(len(x))
    spread = (2 * np.arange(PROFILE_ROWS) + 1) / (2 * PROFILE_ROWS)
    if weight is None:
        picks = (spread * len(x)).astype(np.int32)
    else:
        seen, total = _running_count(weight > 0, shards)
        picks = (seen[:, None] <= (spread * total).astype(seen.dtype)).sum(0).clip(max=len(x) - 1)
    sample = stop_gradient(x[picks]).astype(dtype)
    sample = xp.where(xp.isfinite(sample), sample, 0)
    sizes = xp.abs(sample)
    second = xp.where(sizes < sizes.max(0), sizes, 0).max(0)
    is_real = (sizes <= CODE_RATIO * second) | (second == 0)

    centre = xp.zeros(x.shape[1], dtype)
    if intercept:
        real = barrier(xp.where(is_real, sample, xp.inf))
        at_most = sum((row <= real).astype(dtype) for row in real)
        centre = xp.where(2 * at_most > is_real.sum(0), real, xp.inf).min(0)
    distance = xp.where(is_real, xp.abs(sample - centre), 0)
    logs = xp.log(xp.where(distance > 0, distance, 1))
    scale = xp.exp(logs.sum(0) / xp.maximum((distance > 0).sum(0), 1).astype(dtype))
    scale = xp.maximum(scale, stop_gradient(min_scale))

    counted = None if weight is None else weight != 0
    # NumPy is quick along the axis that is contiguous, which should be the long one.
    x = xp.asarray(x, order="F") if is_host() else x
    design = Dense(x, centre, scale, intercept, shards=shards, counted=counted)
    if len(x) // shards <= _block_rows(x.shape[1]):
        design = design.stored()
        if not is_host() and devices.is_cpu() and shards == 1 and design.shape[1] <= _NARROW:
            design = dataclasses.replace(design, by_columns=barrier(design.x.T.ravel()))
    return design, centre, scale


def _running_count(flags: Array, shards: int) -> tuple[Array, Array]:
    """The cumulative sum and the total. Shards exchange only their totals."""
    if shards == 1:
        seen = xp.cumsum(flags)
        return seen, seen[-1]
    parts = devices.split_rows(flags, shards)
    is_before = xp.arange(shards)[:, None] < xp.arange(shards)
    before = xp.where(is_before, parts.sum(1, keepdims=True), 0).sum(0)
    before = lax.with_sharding_constraint(before, PartitionSpec())
    return (xp.cumsum(parts, 1) + before[:, None]).ravel(), flags.sum()
