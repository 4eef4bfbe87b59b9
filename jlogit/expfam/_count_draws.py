"""Draws of counts that stay right where JAX's rejection tests round, from about 10⁵ in float32."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jlogit._core.arrays import is_traced

# Twenty standard deviations below the end of int32.
_MAX_COUNT = 2**31 - 2**20
# With 64-bit integers the limit is where float64 stops counting.
_MAX_WIDE_COUNT = 2**53


def _is_large(count: Array | int, dtype: DTypeLike) -> Array | bool:
    return count > 2**-8 / float(jnp.finfo(dtype).eps)


def _max_rate() -> int:
    return _MAX_WIDE_COUNT if jnp.result_type(int) == jnp.int64 else _MAX_COUNT


def rate_limit() -> str:
    """Why a Poisson rate has no draw, with the remedy."""
    remedy = "Turn on jax_enable_x64, or count" if _max_rate() == _MAX_COUNT else "Count"
    return (
        f"a Poisson rate above {_max_rate():,} cannot be drawn as {jnp.result_type(int)}. "
        f"{remedy} in larger units."
    )


def poisson(key: Array, rate: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
    """At large rates a skewed normal is all but exact. A traced rate past the limit gives -1."""
    is_beyond = rate > float(_max_rate())
    if not is_traced(is_beyond) and is_beyond.any():
        raise ValueError(rate_limit())
    # JAX draws Poisson counts in float32, whatever the rate's dtype.
    is_large, whole = _is_large(rate, jnp.float32), jnp.floor(rate)
    z = jax.random.normal(jax.random.fold_in(key, 1), rate.shape, rate.dtype)
    rest = jnp.round((rate - whole) + jnp.sqrt(rate) * z + (z**2 - 1) / 6)
    small = jax.random.poisson(key, jnp.where(is_large, 0, rate))
    large = jnp.maximum(whole.astype(int) + rest.astype(int), 0)
    # JAX leaves -1 where XLA rounds two copies of its acceptance test differently.
    counts = jnp.where(is_large | (small < 0), large, small)
    return jnp.where(is_beyond | jnp.isnan(rate), -1, counts)


def multinomial(
    key: Array, total: int, probs: Float[Array, "*shape outcomes"]
) -> Int[Array, "*shape outcomes"]:
    """Independent Poisson counts are multinomial given their sum, so they supply most draws."""
    if total > _MAX_COUNT:
        raise ValueError(
            f"cannot sample rows with a total of {total:,}; the limit is {_MAX_COUNT:,}. Add up "
            "several draws with smaller totals."
        )
    if not _is_large(total, probs.dtype):
        return jax.random.multinomial(key, total, probs).astype(jnp.int32)
    first, second = jax.random.split(key)
    # Eight standard deviations short, their sum passes the total once in 10¹⁵ rows.
    most = poisson(first, (total - 8 * math.sqrt(total)) * probs)
    rest = jax.random.multinomial(second, (total - most.sum(-1)).astype(probs.dtype), probs)
    return most.astype(jnp.int32) + rest.astype(jnp.int32)
