"""The sequential part of the fast forward-backward algorithm, in a form for each platform.

``arriving[j] = (sum_i message[i] kernel[i, j] + floor) / sum_i message[i]``
``message'[j] = odds[j] * arriving[j]``
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jlogit._arrays import matmul, ratio, record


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
    return _scan(forward, reverse=False)[0], _scan(backward, reverse=True)[1]


def _scan(sweep: Sweep, *, reverse: bool) -> tuple[Array, Array]:
    def step(message: Array, here: tuple) -> tuple[Array, tuple[Array, Array]]:
        odds, is_used, is_linked = here
        arriving = ratio(matmul(message, sweep.kernel) + sweep.floor, message.sum())
        arriving = jnp.where(is_linked, arriving, sweep.first)
        message = jnp.where(is_used, arriving * odds, message)
        return message, (message, arriving)

    steps = sweep.odds, sweep.is_used, sweep.is_linked
    return lax.scan(step, jnp.ones_like(sweep.first), steps, reverse=reverse)[1]
