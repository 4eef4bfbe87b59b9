"""Entropy and divergence, by the chain rule.

Read backward, a chain is a Markov chain: draw the last tag, then each tag given the next. So both
measures are sums of small non-negative terms, one per step. The textbook ``log Z - E[score]``
subtracts two large totals and keeps no digit on a long or confident chain.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jlogit._core import control
from jlogit._core.control import select
from jlogit.crf import _exact, _logs, _sweeps
from jlogit.crf._chain import Lattice, Position
from jlogit.crf._exact import log_softmax


def entropy(lattice: Lattice) -> Float[Array, ""]:
    return _expected(_surprise, lattice)


def kl(p: Lattice, q: Lattice) -> Float[Array, ""]:
    return _expected(_divergence, p, q)


def _surprise(log_p: Array) -> Array:
    return jnp.exp(log_p) * jnp.where(log_p > -jnp.inf, -log_p, 0)


def _divergence(log_p: Array, log_q: Array) -> Array:
    """``p log(p / q) - p + q``. The last two terms sum to zero, and cancel the first's rounding."""
    p, q = jnp.exp(log_p), jnp.exp(log_q)
    in_p, in_q = log_p > -jnp.inf, log_q > -jnp.inf
    gap = jnp.where(in_p & in_q, log_p - log_q, 0)
    is_near = in_p & in_q & (jnp.abs(gap) < 1)
    difference = jnp.where(is_near, p * jnp.expm1(-jnp.where(is_near, gap, 0)), q - p)
    terms = jnp.where(in_p.any(0), p * gap + difference, 0)
    return jnp.where(in_p & ~in_q, jnp.inf, terms)


def _expected(cost: Callable[..., Array], *lattices: Lattice) -> Array:
    """The sum over steps of `cost`, averaged over the next tag under the first lattice.

    `cost` maps each lattice's ``log P(tag | next tag)`` to terms that are summed over the tag.
    """
    lattices = tuple(lattice.centred() for lattice in lattices)
    first, log_marginals = lattices[0], None
    if _sweeps.is_fused(first):
        own, log_marginals = _logs.posterior(first)
    else:
        own = _logs.messages(first)
    messages = [own, *map(_logs.messages, lattices[1:])]

    def retreat(later: tuple[Array, Array], log_probs: list[Array]) -> tuple[tuple, Array]:
        # A marginal can underflow, so what is possible, and can make the sum infinite, is kept too.
        marginal, is_possible = later
        costs = cost(*log_probs)
        is_infinite = costs == jnp.inf
        term = (jnp.where(is_infinite, 0, costs) * marginal).sum()
        term = jnp.where((is_infinite & is_possible).any(), jnp.inf, term)
        earlier = (jnp.exp(log_probs[0]) * marginal).sum(1)
        total = earlier.sum()
        was_possible = ((log_probs[0] > -jnp.inf) & is_possible).any(1)
        return (earlier / jnp.where(total > 0, total, 1), was_possible), term

    # Recomputing a step in reverse mode keeps tags² numbers per position out of memory.
    @jax.checkpoint
    def step(later: tuple, given: list[tuple[Array, Position]]) -> tuple[tuple, Array]:
        log_probs = [
            log_softmax(_exact.backward_scores(lattice, message, here))
            for lattice, (message, here) in zip(lattices, given, strict=True)
        ]
        earlier, term = retreat(later, log_probs)
        is_preceded = given[0][1].is_preceded
        return select(is_preceded, earlier, later), jnp.where(is_preceded, term, 0)

    # The last tag is followed by the end of the sequence, one certain outcome.
    end = jnp.ones(1, messages[0].dtype), jnp.ones(1, bool)
    last, last_term = retreat(end, [log_softmax(message[-1, :, None]) for message in messages])
    steps = [(m[:-1], lattice.positions()) for m, lattice in zip(messages, lattices, strict=True)]
    if log_marginals is None:
        _, terms = control.scan(step, last, steps, reverse=True)
    else:
        laters = jnp.exp(log_marginals), log_marginals > -jnp.inf
        terms = _sweeps.map_steps(lambda x: step(*x)[1], (laters, steps), first.transitions.size)
    total = terms.sum() + jnp.where(first.mask.any(), last_term, 0)
    return jnp.where(total < jnp.inf, total, lax.stop_gradient(total))
