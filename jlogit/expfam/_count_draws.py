"""Draws of counts that stay right where JAX's rejection tests round, from about 10⁵ in float32."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# Twenty standard deviations below the end of int32.
_MAX_COUNT = 2**31 - 2**20


def _is_large(count: Array | int, like: Array) -> Array | bool:
    return count > 2**-8 / float(jnp.finfo(like.dtype).eps)


def poisson(key: Array, rate: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
    """At large rates a skewed normal is all but exact. A rate beyond int32 gives -1."""
    is_large, whole = _is_large(rate, rate), jnp.floor(rate)
    z = jax.random.normal(jax.random.fold_in(key, 1), rate.shape, rate.dtype)
    rest = jnp.round((rate - whole) + jnp.sqrt(rate) * z + (z**2 - 1) / 6)
    small = jax.random.poisson(key, jnp.where(is_large, 0, rate), dtype=jnp.int32)
    large = jnp.maximum(whole.astype(jnp.int32) + rest.astype(jnp.int32), 0)
    # JAX leaves -1 where XLA rounds two copies of its acceptance test differently.
    counts = jnp.where(is_large | (small < 0), large, small)
    return jnp.where(rate <= _MAX_COUNT, counts, -1)


def multinomial(
    key: Array, total: int, probs: Float[Array, "*shape outcomes"]
) -> Int[Array, "*shape outcomes"]:
    """Independent Poisson counts are multinomial given their sum, so they supply most draws."""
    if total > _MAX_COUNT:
        raise ValueError(
            f"cannot sample rows with a total of {total:,}; the limit is {_MAX_COUNT:,}. Add up "
            "several draws with smaller totals."
        )
    if not _is_large(total, probs):
        return jax.random.multinomial(key, total, probs).astype(jnp.int32)
    first, second = jax.random.split(key)
    # Eight standard deviations short, their sum passes the total once in 10¹⁵ rows.
    most = poisson(first, (total - 8 * math.sqrt(total)) * probs)
    rest = jax.random.multinomial(second, (total - most.sum(-1)).astype(probs.dtype), probs)
    return most + rest.astype(jnp.int32)
