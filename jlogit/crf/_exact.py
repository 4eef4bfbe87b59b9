"""The forward-backward algorithm on log-space messages: tags² exponentials a step, at any range."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jlogit._core import control
from jlogit._core.arrays import accumulate
from jlogit._core.records import record
from jlogit.crf._chain import Lattice, Position
from jlogit.crf._maxima import largest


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
    values = lax.stop_gradient(values)
    if axis is None:
        top = values.max(keepdims=True)
    else:
        top = jnp.expand_dims(largest(values, axis), axis)
    return jnp.where(top > -jnp.inf, top, 0)


def scores_at(lattice: Lattice, here: Position, arriving: Array) -> tuple[Array, Array]:
    """A position's emissions and, apart, its other scores, given what arrives by transitions."""
    others = jnp.where(here.is_linked, arriving, lattice.start)
    others = others + jnp.where(here.is_followed, 0, lattice.end)
    return jnp.where(here.is_used, here.emissions, 0), others


def arrive(lattice: Lattice, here: Position, arriving: Array) -> tuple[Array, Array]:
    """A position's scores less their peak, and that peak, given what arrives by transitions.

    The peak comes off the emissions first: adding the other scores to large ones would round them.
    """
    emissions, others = scores_at(lattice, here, arriving)
    peak = finite_max(emissions + others, 0)
    return (emissions - peak) + others, peak[0]


def normalise(scores: Array, axis: int = -1) -> tuple[Array, Array]:
    """Softmax and logsumexp. Where all is forbidden: zeros and ``-inf``, with zero derivatives."""
    top = finite_max(scores, axis)
    odds = jnp.exp(scores - top)
    total = odds.sum(axis, keepdims=True)
    safe = jnp.where(total > 0, total, 1)
    return odds / safe, jnp.where(total > 0, jnp.log(safe) + top, -jnp.inf).squeeze(axis)


def log_softmax(scores: Array) -> Array:
    """Log-probabilities down each column, accurate near zero; ``-inf`` if all is forbidden.

    It has no custom derivative, which JAX would drop inside a scan after one reverse pass.
    """
    shifted = scores - finite_max(scores, 0)
    is_top = (shifted == 0).astype(scores.dtype)
    rest = (jnp.exp(shifted) - is_top).sum(0) + jnp.maximum(is_top.sum(0) - 1, 0)
    return shifted - jnp.log1p(rest)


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
    """The message that enters each position and, last, the final one; peaks; residuals.

    The final message is ``-inf`` throughout if any sequence of the row has no legal path.
    """

    # Recomputing a step in reverse mode keeps tags² numbers per position out of memory.
    @jax.checkpoint
    def step(message: Array, here: Position) -> tuple[Array, tuple[Array, Array]]:
        leaving, *terms = advance(lattice, message, here)
        return leaving, (message, jnp.stack(terms))

    start = jnp.zeros_like(lattice.start)
    last, (messages, terms) = control.scan(step, start, lattice.positions())
    peaks, residuals = terms.T
    if lattice.is_reset is not None:
        last = jnp.where(residuals.sum() > -jnp.inf, last, -jnp.inf)
    return jnp.concatenate([messages, last[None]]), peaks, residuals


def predecessors(lattice: Lattice, message: Array, here: Position) -> Array:
    """``P(previous tag i | this tag j)``, given the message that enters this position."""
    return normalise(backward_scores(lattice, message, here), 0)[0]


def backward_scores(lattice: Lattice, message: Array, here: Position) -> Array:
    """`predecessors` as unnormalised logarithms."""
    return message[:, None] + here.unless_reset(lattice.pair_scores(here))


def posterior(lattice: Lattice) -> Posterior:
    """Marginals flow backward through `predecessors`, so they need no message that could round."""
    messages, peaks, residuals = forward(lattice)

    @jax.checkpoint
    def step(carry: tuple, given: tuple) -> tuple[tuple, tuple]:
        (marginal, counts), (message, here) = carry, given
        scores = backward_scores(lattice, message, here)
        odds = jnp.exp(scores - finite_max(scores, 0))
        # Dividing by the marginal's own sum too keeps its rounding from building up.
        pairs = odds * _divided(marginal, odds.sum(0) * marginal.sum())
        earlier = jnp.where(here.is_preceded, pairs.sum(1), marginal)
        pairs = jnp.where(here.is_linked, pairs, 0)
        carry = earlier, accumulate(counts, pairs)
        marginal = jnp.where(here.is_used, _divided(marginal, marginal.sum()), 0)
        return carry, (marginal, None if here.edges is None else pairs)

    start = jnp.exp(messages[-1]), (jnp.zeros_like(lattice.transitions),) * 2
    steps = messages[:-1], lattice.positions()
    (_, (counts, _)), (marginals, pairs) = control.scan(step, start, steps, reverse=True)
    return Posterior(peaks, residuals, marginals, counts if pairs is None else pairs)


def _divided(values: Array, totals: Array) -> Array:
    return values / jnp.where(totals > 0, totals, 1)
