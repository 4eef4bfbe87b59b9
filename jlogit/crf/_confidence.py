"""The log-probabilities of tags and of spans, from log-space messages so that none underflows.

Read backward, a chain is a Markov chain. So a span's probability is its last tag's marginal times
each earlier tag's probability given the next.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jlogit._core.arrays import ArrayLike
from jlogit.crf import _calls, _logs, _paths
from jlogit.crf._arguments import STARTS, STOPS, TAGS
from jlogit.crf._chain import Chain, Lattice
from jlogit.crf._exact import log_softmax


def log_marginals(chain: Chain) -> Float[Array, "*batch time tags"]:
    """The logarithm of `marginals`, accurate where they underflow and where they round to 1.

    It is ``-inf`` for an impossible tag, where masked, and if no path is legal.

    Examples:
        >>> log_marginals(Chain(jnp.array([[0.0, -500.0]]), jnp.zeros((2, 2)))).tolist()
        [[0.0, -500.0]]
    """
    return _calls.run(_log_marginals, chain, returns="time tags")


def span_log_prob(
    chain: Chain, tags: ArrayLike, starts: ArrayLike, stops: ArrayLike
) -> Float[Array, "*batch spans"]:
    """``log P(path[start:stop] == tags[start:stop])`` for each span, whatever lies outside it.

    Spans may overlap and cross resets. Masked positions are skipped. An empty span has the
    log-probability 0, so ``start == stop`` pads a list of spans. After one pass each takes
    O(log time). For the probability that a span is a whole chunk, see `entities`.

    Args:
        chain: The scores.
        tags: ``(..., time)``.
        starts: ``(..., spans)``, each span's first position.
        stops: ``(..., spans)``, the position after its last.

    Examples:
        >>> chain = Chain(jnp.zeros((3, 2)), jnp.zeros((2, 2)))
        >>> jnp.exp(span_log_prob(chain, [0, 1, 1], [0, 1], [1, 3])).round(3).tolist()
        [0.5, 0.25]
    """
    given = {TAGS: tags, STARTS: starts, STOPS: stops}
    return _calls.run(_span_log_prob, chain, given, returns="spans")


def _log_marginals(lattice: Lattice) -> Array:
    return _logs.posterior(lattice.centred())[1]


def _span_log_prob(lattice: Lattice, tags: Array, starts: Array, stops: Array) -> Array:
    time = len(tags)
    if not time:
        return jnp.zeros(starts.shape, lattice.start.dtype)
    lattice = lattice.centred()
    (messages, log_probs), incoming = _logs.posterior(lattice), lattice.transitions.T
    alone = _paths.at_tags(log_probs, tags)
    into = jax.vmap(_paths.scores_into, (None, 0, 0))(incoming, lattice.positions(), tags)
    given_next = log_softmax((messages[:-1] + into).T).T
    # Entry t is the log-probability of the tag before position t, given the tag at t.
    terms = _paths.at_tags(given_next, _paths.previous_tags(lattice, tags))

    # A span's steps are those whose earlier position lies in it.
    latest = jnp.append(-1, jnp.where(lattice.mask, jnp.arange(time), lattice.previous))
    after_first, last = jnp.searchsorted(latest, starts), latest[stops]
    total = _paths.range_sums(jnp.where(lattice.mask, terms, 0), after_first, stops)
    return jnp.where(last >= starts, total + alone[last], 0)
