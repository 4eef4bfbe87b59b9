"""The sequential part of the fast forward-backward algorithm, in a form for each platform.

``arriving[j] = (sum_i message[i] kernel[i, j] + floor) / sum_i message[i]``
``message'[j] = odds[j] * arriving[j]``
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jlogit._core import control, devices
from jlogit._core.arrays import matmul
from jlogit._core.derivatives import ratio
from jlogit._core.records import record

_UNROLL = 16


@record
class Sweep:
    """One direction. `first` arrives where no link does, and an unused position is skipped."""

    odds: Float[Array, "time tags"]
    is_used: Bool[Array, " time"]
    is_linked: Bool[Array, " time"]
    kernel: Float[Array, "tags tags"]
    first: Float[Array, " tags"]
    floor: Float[Array, ""]


def both(forward: Sweep, backward: Sweep) -> tuple[Array, Array]:
    """The messages of `forward`, and what arrives at each position in `backward`."""
    if devices.is_cpu():
        return _scan(forward, reverse=False)[0], _scan(backward, reverse=True)[1]
    # Launching kernels is what costs on an accelerator, so the two directions share theirs.
    mirrored = dataclasses.replace(
        backward,
        odds=backward.odds[::-1],
        is_used=backward.is_used[::-1],
        is_linked=backward.is_linked[::-1],
    )
    arrivals = jax.vmap(_fused_scan)(jax.tree.map(lambda *pair: jnp.stack(pair), forward, mirrored))
    last_used = lax.cummax(jnp.where(forward.is_used, jnp.arange(len(forward.odds)), 0))
    return (arrivals[0] * forward.odds)[last_used], arrivals[1, ::-1]


def _scan(sweep: Sweep, *, reverse: bool) -> tuple[Array, Array]:
    def step(message: Array, here: tuple) -> tuple[Array, tuple[Array, Array]]:
        odds, is_used, is_linked = here
        arriving = ratio(matmul(message, sweep.kernel) + sweep.floor, message.sum())
        arriving = jnp.where(is_linked, arriving, sweep.first)
        message = jnp.where(is_used, arriving * odds, message)
        return message, (message, arriving)

    steps = sweep.odds, sweep.is_used, sweep.is_linked
    return control.scan(step, jnp.ones_like(sweep.first), steps, reverse=reverse)[1]


def _fused_scan(sweep: Sweep) -> Float[Array, "time tags"]:
    """What arrives at each position, with a step that XLA can make one kernel.

    The carry is a step's sums, the divisor last. All else happens before the next reduction.
    """
    tags = len(sweep.first)
    weights = jnp.pad(sweep.kernel.T, ((0, 1), (0, 0)), constant_values=1)

    def arriving(sums: Array, is_linked: Array) -> Array:
        linked = ratio(sums[..., :tags] + sweep.floor, sums[..., tags:])
        return jnp.where(is_linked, linked, sweep.first)

    def step(sums: Array, here: tuple) -> tuple[Array, Array]:
        odds, is_used, is_linked = here
        unchanged = jnp.where(jnp.arange(tags) == 0, sums[:, None], 0)
        terms = jnp.where(is_used, weights * (arriving(sums, is_linked) * odds), unchanged)
        return terms.sum(1), sums

    steps = sweep.odds, sweep.is_used, sweep.is_linked
    sums = control.scan(step, jnp.ones(tags + 1, weights.dtype), steps, unroll=_UNROLL)[1]
    return arriving(sums, sweep.is_linked[:, None])
