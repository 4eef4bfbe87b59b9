"""The fast forward-backward step: one matrix product, with a guard against underflow.

A message is held as a logarithmic normaliser and the exponential of the rest, so a position costs
one exponential per tag. Underflow drops at most the smallest normal number from an entry. That
matters only if the two passes disagree so sharply that their overlap is tiny as well, which is
what the guard measures. A forbidden pair is an exact zero and does no harm.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jlogit._core.arrays import einsum, matmul
from jlogit._core.derivatives import ratio
from jlogit.crf import _sweeps
from jlogit.crf._chain import Lattice
from jlogit.crf._exact import Posterior, finite_max
from jlogit.crf._sweeps import Sweep


def posterior(lattice: Lattice) -> tuple[Posterior, Array]:
    """The posterior of a lattice without edges, and whether it can be trusted."""
    info = jnp.finfo(lattice.emissions.dtype)
    mask, is_linked, is_followed = lattice.mask, lattice.is_linked, lattice.is_followed
    tags = len(lattice.transitions)
    dropped = 4 * tags * float(info.tiny)
    odds, peaks = _odds(lattice)
    kernel, shift = _exponentiate(lattice.transitions)
    start, start_shift = _exponentiate(lattice.start)
    end, end_shift = _exponentiate(lattice.end)

    # The backward pass adds back all that underflow can drop, so it bounds the truth from above.
    # A path that both passes lose would otherwise stay hidden, however much it gains in between.
    messages, futures = _sweeps.both(
        Sweep(odds, mask, is_linked, kernel, start, jnp.zeros((), odds.dtype)),
        Sweep(odds, mask, is_followed, kernel.T, end + dropped, jnp.asarray(dropped, odds.dtype)),
    )

    totals = messages.sum(-1)
    overlaps = jnp.where(mask, (messages * futures).sum(-1), 1)
    divisors = overlaps * jnp.where(is_linked, jnp.pad(totals, (1, 0))[:-1], 1)
    damage = lax.stop_gradient((tags * dropped / divisors).sum())

    marginals = ratio(messages * futures, overlaps[:, None])
    entering = jnp.where(is_linked[:, None], ratio(odds * futures, divisors[:, None]), 0)
    pairs = kernel * einsum("ti,tj->ij", messages[:-1], entering[1:])
    residuals = jnp.log(jnp.where(is_followed, totals, overlaps))
    residuals += jnp.where(is_linked, shift, start_shift) + jnp.where(is_followed, 0, end_shift)
    # What lies below the bound on the damage is noise, and may stand for an impossible tag.
    result = Posterior(
        jnp.where(mask, peaks[:, 0], 0),
        jnp.where(mask, residuals, 0),
        jnp.where(mask[:, None] & (marginals > 2 * damage), marginals, 0),
        jnp.where(pairs > 2 * damage, pairs, 0),
    )
    return result, damage < float(info.eps) / 16


def log_passes(lattice: Lattice) -> tuple[Array, Array, Array]:
    """The logarithms of what arrives at each position from the front and from the back.

    The third result says whether the row has a legal path and each entry has all its digits. By
    induction, one has if it is far above what underflow can drop, or if no path leads to it.
    """
    info, mask = jnp.finfo(lattice.emissions.dtype), lattice.mask[:, None]
    odds, no_floor = _odds(lattice)[0], jnp.zeros((), lattice.emissions.dtype)
    scores = lattice.transitions, lattice.start, lattice.end
    kernel, start, end = (_exponentiate(part)[0] for part in scores)
    ahead, behind = _sweeps.arrivals(
        Sweep(odds, lattice.mask, lattice.is_linked, kernel, start, no_floor),
        Sweep(odds, lattice.mask, lattice.is_followed, kernel.T, end, no_floor),
    )
    arrivals = jnp.where(lattice.is_linked[:, None], _log(ahead), lattice.start)
    futures = jnp.where(lattice.is_followed[:, None], _log(behind), lattice.end)

    totals = jnp.where(lattice.mask, (jnp.stack([ahead, behind]) * odds).sum(-1), 1)
    least = 64 * len(kernel) * float(info.tiny / info.eps)
    bound, previous = least / totals.min(), lattice.previous.clip(0)
    is_entered, is_left = (
        (part > -jnp.inf) & (lattice.emissions > -jnp.inf) for part in (arrivals, futures)
    )
    is_allowed = (lattice.transitions > -jnp.inf).astype(odds.dtype)
    is_lost = (matmul(is_entered[previous].astype(odds.dtype), is_allowed) > 0) & (ahead < bound)
    is_lost |= (matmul(is_left.astype(odds.dtype), is_allowed.T) > 0) & (behind[previous] < bound)
    is_legal = (~mask | (is_entered & is_left)).any(1).all()
    is_safe = is_legal & (totals > least).all() & ~(is_lost & lattice.is_linked[:, None]).any()
    return arrivals, futures, is_safe


def _log(values: Array) -> Array:
    """The logarithm. JAX's own second derivative squares its argument, which could underflow."""
    safe = jnp.where(values > 0, values, 1)
    held = lax.stop_gradient(safe)
    return jnp.where(values > 0, jnp.log(held) + jnp.log1p((safe - held) / held), -jnp.inf)


def _odds(lattice: Lattice) -> tuple[Array, Array]:
    peaks = finite_max(lattice.emissions)
    return jnp.exp(jnp.where(lattice.mask[:, None], lattice.emissions - peaks, 0)), peaks


def _exponentiate(scores: Array) -> tuple[Array, Array]:
    shift = finite_max(scores, None)
    return jnp.exp(scores - shift), shift.reshape(())
