"""The forward-backward algorithm on log-space messages: tags² exponentials a step, at any range."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jlogit._core import control
from jlogit._core.arrays import accumulate
from jlogit._core.records import record
from jlogit.crf._chain import Lattice, Position


@record
class Posterior:
    """What both passes yield for one sequence.

    ``log Z`` is the sum of `peaks` and `residuals`. A path's large scores are compared with the
    peaks position by position, so they never meet the small residuals in one rounded sum.

    Attributes:
        pairs: The expected number of each transition or, with edges, its probability at each step.
    """

    peaks: Float[Array, " time"]
    residuals: Float[Array, " time"]
    marginals: Float[Array, "time tags"]
    pairs: Float[Array, "*time tags tags"]


def finite_max(values: Array, axis: int | None = -1) -> Array:
    """A shift for exponentials: the maximum, or zero if all is forbidden. It has no derivative."""
    top = lax.stop_gradient(values).max(axis, keepdims=True)
    return jnp.where(top > -jnp.inf, top, 0)


def arrive(lattice: Lattice, here: Position, arriving: Array) -> tuple[Array, Array]:
    """A position's scores less their peak, and that peak, given what arrives by transitions.

    The peak comes off the emissions first: adding the other scores to large ones would round them.
    """
    others = jnp.where(here.is_linked, arriving, lattice.start)
    others += jnp.where(here.is_followed, 0, lattice.end)
    emissions = jnp.where(here.is_used, here.emissions, 0)
    peak = finite_max(emissions + others)
    return (emissions - peak) + others, peak[0]


def normalise(scores: Array, axis: int = -1) -> tuple[Array, Array]:
    """Softmax and logsumexp. Where all is forbidden: zeros and ``-inf``, with zero derivatives."""
    top = finite_max(scores, axis)
    odds = jnp.exp(scores - top)
    total = odds.sum(axis, keepdims=True)
    safe = jnp.where(total > 0, total, 1)
    return odds / safe, jnp.where(total > 0, jnp.log(safe) + top, -jnp.inf).squeeze(axis)


def advance(lattice: Lattice, message: Array, here: Position) -> tuple[Array, Array, Array]:
    """The normalised message that leaves a position, and the peak and residual that it adds.

    ``message'[j] = logsumexp_i(message[i] + pair[i, j]) + emission[j] - normaliser``
    """
    arriving = normalise(message[:, None] + lattice.pair_scores(here), 0)[1]
    scores, peak = arrive(lattice, here, arriving)
    residual = normalise(scores)[1]
    scores = scores - jnp.where(residual > -jnp.inf, residual, 0)
    terms = jnp.where(here.is_used, peak, 0), jnp.where(here.is_used, residual, 0)
    return jnp.where(here.is_used, scores, message), *terms


def forward(lattice: Lattice) -> tuple[Array, Array, Array]:
    """The message that enters each position and, last, the final one; peaks; residuals."""

    # Recomputing a step in reverse mode keeps tags² numbers per position out of memory.
    @jax.checkpoint
    def step(message: Array, here: Position) -> tuple[Array, tuple[Array, Array, Array]]:
        leaving, peak, residual = advance(lattice, message, here)
        return leaving, (message, peak, residual)

    start = jnp.zeros_like(lattice.start)
    last, (messages, peaks, residuals) = control.scan(step, start, lattice.positions())
    return jnp.concatenate([messages, last[None]]), peaks, residuals


def predecessors(lattice: Lattice, message: Array, here: Position) -> Array:
    """``P(previous tag i | this tag j)``, given the message that enters this position."""
    return normalise(message[:, None] + lattice.pair_scores(here), 0)[0]


def posterior(lattice: Lattice) -> Posterior:
    """Marginals flow backward through `predecessors`, so they need no message that could round."""
    messages, peaks, residuals = forward(lattice)

    @jax.checkpoint
    def step(carry: tuple, given: tuple) -> tuple[tuple, tuple]:
        (marginal, counts), (message, here) = carry, given
        pairs = jnp.where(here.is_linked, predecessors(lattice, message, here) * marginal, 0)
        earlier = jnp.where(here.is_linked, pairs.sum(1), marginal)
        total = earlier.sum()
        carry = earlier / jnp.where(total > 0, total, 1), accumulate(counts, pairs)
        return carry, (jnp.where(here.is_used, marginal, 0), None if here.edges is None else pairs)

    start = normalise(messages[-1])[0], (jnp.zeros_like(lattice.transitions),) * 2
    steps = messages[:-1], lattice.positions()
    (_, (counts, _)), (marginals, pairs) = control.scan(step, start, steps, reverse=True)
    return Posterior(peaks, residuals, marginals, counts if pairs is None else pairs)
