"""A dense design, standardised on the fly one block of rows at a time.

Subtracting the centre before a product keeps the digits that a column with a large offset would
lose after it. Blocks avoid a second copy of ``x``, stay in cache, and keep each matrix product
short enough that its float32 sum is accurate.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jlogit._arrays import einsum, matmul, record, static

_BLOCK_ENTRIES = 1 << 19
_BLOCK_ROWS = (256, 1 << 14)
_PROFILE_ROWS = 15


@record
class Dense:
    """The matrix ``[(x - centre) / scale, 1]``. Without `centre`, `x` is already standardised."""

    x: Float[Array, "rows features"]
    centre: Float[Array, " features"] | None
    scale: Float[Array, " features"] | None
    intercept: bool = static()
    in_blocks: bool = static(True)

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.x.shape[1] + self.intercept

    def matvec(self, params: Array) -> Array:
        coef = params[: self.x.shape[1]]
        size, count = _blocks(*self.x.shape)
        if count == 1 or not self.in_blocks:
            product = matmul(self._standardised(self.x), coef)
        else:

            def write(index: Array, out: Array) -> Array:
                # The last block overlaps the one before it and rewrites the same values.
                block = self._standardised(lax.dynamic_slice_in_dim(self.x, index * size, size))
                return lax.dynamic_update_slice_in_dim(out, matmul(block, coef), index * size, 0)

            out = jnp.zeros((len(self.x), *params.shape[1:]), params.dtype)
            product = lax.fori_loop(0, count, write, out)
        return product + params[-1] if self.intercept else product

    def rmatvec(self, values: Array) -> Array:
        product = self._sum_blocks(lambda z, v: einsum("n...,nd->...d", v, z), values)
        return self._with_total(product.T, values)

    def gram_diagonal(self, weights: Array) -> Array:
        product = self._sum_blocks(lambda z, w: einsum("n...,nd->...d", w, z * z), weights)
        return self._with_total(product.T, weights)

    def gram(self, values: Array, to_weights: Callable[[Array], Array]) -> Array:
        count, columns = jax.eval_shape(to_weights, values).shape[1], self.shape[1]

        def block_gram(z: Array, block_values: Array) -> Array:
            w = to_weights(block_values)
            if self.intercept:
                z = jnp.pad(z, ((0, 0), (0, 1)), constant_values=1)
            # Expand whichever pair of factors is narrower.
            if count > columns:
                return einsum("nq,nde->qde", w, z[:, :, None] * z[:, None, :])
            return einsum("nqd,ne->qde", w[:, :, None] * z[:, None, :], z)

        return self._sum_blocks(block_gram, values, width=columns * min(count, columns))

    def take(self, rows: Int[Array, " sample"]) -> "Dense":
        return Dense(self._standardised(self.x[rows]), None, None, self.intercept)

    def for_autodiff(self) -> "Dense":
        # The transpose of a loop over slices would build a whole cotangent of x for each block.
        return Dense(self._standardised(self.x), None, None, self.intercept, in_blocks=False)

    def _standardised(self, x: Array) -> Array:
        if self.centre is None or self.scale is None:
            return x
        return (x.astype(self.centre.dtype) - self.centre) * (1 / self.scale)

    def _with_total(self, product: Array, values: Array) -> Array:
        if not self.intercept:
            return product
        return jnp.concatenate([product, values.sum(0, keepdims=True)])

    def _sum_blocks(
        self, term: Callable[[Array, Array], Array], values: Array, width: int | None = None
    ) -> Array:
        rows = len(self.x)
        size, count = _blocks(rows, width or self.x.shape[1])
        if count == 1 or not self.in_blocks:
            return term(self._standardised(self.x), values)

        def block_term(index: Array) -> Array:
            start = jnp.minimum(index * size, rows - size)
            is_new = start + jnp.arange(size) >= index * size
            block = self._standardised(lax.dynamic_slice_in_dim(self.x, start, size))
            part = lax.dynamic_slice_in_dim(values, start, size)
            return term(block, jnp.where(is_new.reshape(-1, *[1] * (part.ndim - 1)), part, 0))

        def add(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            # Compensated summation: the error does not grow with the number of blocks.
            total, lost = carry
            addend = block_term(index) - lost
            new_total = total + addend
            return new_total, (new_total - total) - addend

        zero = jnp.zeros_like(jax.eval_shape(block_term, 0))
        return lax.fori_loop(0, count, add, (zero, zero))[0]


def _blocks(rows: int, width: int) -> tuple[int, int]:
    """The size and number of equal blocks that cover the rows."""
    limit = int(np.clip(_BLOCK_ENTRIES // max(width, 1), *_BLOCK_ROWS))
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
    dtype = min_scale.dtype
    spread = (2 * np.arange(_PROFILE_ROWS) + 1) / (2 * _PROFILE_ROWS)
    if weight is None:
        picks = (spread * len(x)).astype(np.int32)
    else:
        seen = jnp.cumsum(weight > 0)
        picks = (seen[:, None] <= (spread * seen[-1]).astype(seen.dtype)).sum(0)
    sample = lax.stop_gradient(x[picks]).astype(dtype)
    sample = jnp.where(jnp.isfinite(sample), sample, 0)

    centre = jnp.zeros(x.shape[1], dtype)
    if intercept:
        at_most = (sample[:, None] <= sample).sum(0)
        centre = jnp.where(at_most > _PROFILE_ROWS // 2, sample, jnp.inf).min(0)
    distance = jnp.abs(sample - centre)
    logs = jnp.log(jnp.where(distance > 0, distance, 1))
    scale = jnp.exp(logs.sum(0) / jnp.maximum((distance > 0).sum(0), 1).astype(dtype))
    scale = jnp.maximum(scale, lax.stop_gradient(min_scale))

    design = Dense(x, centre, scale, intercept)
    if _blocks(*x.shape)[1] == 1:
        design = Dense(design._standardised(x), None, None, intercept)
    return design, centre, scale
