"""The sequential part of the fast forward-backward algorithm, in a form for each platform.

``arriving[j] = (sum_i message[i] kernel[i, j] + floor) / sum_i message[i]``
``message'[j] = odds[j] * arriving[j]``
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jlogit._core import control, devices
from jlogit._core.arrays import matmul
from jlogit._core.derivatives import ratio
from jlogit._core.records import record
from jlogit.crf._chain import Lattice

_UNROLL = 16
# This many numbers of each row make a kernel wide, and keep its scratch small.
_BLOCK_NUMBERS = 2**16


@record
class Sweep:
    """One direction. `first` arrives where no link does, and an unused position is skipped."""

    odds: Float[Array, "time tags"]
    is_used: Bool[Array, " time"]
    is_linked: Bool[Array, " time"]
    kernel: Float[Array, "tags tags"]
    first: Float[Array, " tags"]
    floor: Float[Array, ""]


def is_fused(lattice: Lattice) -> bool:
    """Whether to take the forms with the fewest kernels, which need one matrix for all steps."""
    return not devices.is_cpu() and lattice.edges is None and len(lattice.mask) > 0


def scan(step: Callable[..., Any], start: Any, steps: Any, *, reverse: bool = False) -> Any:
    """A scan, unrolled on an accelerator, where counting trips and slicing are kernels too."""
    unroll = 1 if devices.is_cpu() else _UNROLL
    return control.scan(step, start, steps, reverse=reverse, unroll=unroll)


def map_steps(function: Callable[[Any], Array], steps: Any, width: int) -> Array:
    """`function` of each step, which handles `width` numbers. An accelerator takes many at once."""
    size = None if devices.is_cpu() else max(_BLOCK_NUMBERS // width, _UNROLL)
    return control.map_over(function, steps, batch_size=size)


def both(forward: Sweep, backward: Sweep) -> tuple[Array, Array]:
    """The messages of `forward`, and what arrives at each position in `backward`."""
    if devices.is_cpu():
        return _scan(forward, reverse=False)[0], _scan(backward, reverse=True)[1]
    ahead, behind = arrivals(forward, backward)
    last_used = lax.cummax(jnp.where(forward.is_used, jnp.arange(len(forward.odds)), 0))
    return (ahead * forward.odds)[last_used], behind


def arrivals(forward: Sweep, backward: Sweep) -> tuple[Array, Array]:
    """What arrives at each position. The directions share their kernels, for an accelerator."""
    mirrored = dataclasses.replace(
        backward,
        odds=backward.odds[::-1],
        is_used=backward.is_used[::-1],
        is_linked=backward.is_linked[::-1],
    )
    found = jax.vmap(_fused_scan)(jax.tree.map(lambda *pair: jnp.stack(pair), forward, mirrored))
    return found[0], found[1, ::-1]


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
    sums = scan(step, jnp.ones(tags + 1, weights.dtype), steps)[1]
    return arriving(sums, sweep.is_linked[:, None])
