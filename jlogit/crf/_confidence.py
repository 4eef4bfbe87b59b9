"""The log-probabilities of tags and of spans, from log-space messages so that none underflows.

Read backward, a chain is a Markov chain. So a span's probability is its last tag's marginal times
each earlier tag's probability given the next.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jlogit._core import control
from jlogit._core.arrays import ArrayLike
from jlogit.crf import _calls, _exact, _paths
from jlogit.crf._arguments import STARTS, STOPS, TAGS
from jlogit.crf._chain import Chain, Lattice, Position
from jlogit.crf._information import _log_softmax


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

    Spans may overlap and cross resets. Masked positions are skipped, and a span without another
    has 0, so ``start == stop`` pads a list of spans. After one pass each takes O(log time).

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
    lattice = lattice.centred()
    return _from_messages(lattice, _exact.forward(lattice)[0])


def _from_messages(lattice: Lattice, messages: Array) -> Array:
    # Recomputing a step in reverse mode keeps tags² numbers per position out of memory.
    @jax.checkpoint
    def step(later: Array, given: tuple[Array, Position]) -> tuple[Array, Array]:
        # earlier[i] = logsumexp_j(log P(previous tag i | this tag j) + later[j])
        message, here = given
        later = _log_softmax(later)
        pairs = _log_softmax(_exact.backward_scores(lattice, message, here)) + later
        return jnp.where(here.is_preceded, _exact.normalise(pairs)[1], later), later

    steps = messages[:-1], lattice.positions()
    _, log_probs = control.scan(step, messages[-1], steps, reverse=True)
    return jnp.where(lattice.mask[:, None], log_probs, -jnp.inf)


def _span_log_prob(lattice: Lattice, tags: Array, starts: Array, stops: Array) -> Array:
    time = len(tags)
    if not time:
        return jnp.zeros(starts.shape, lattice.start.dtype)
    lattice = lattice.centred()
    messages, incoming = _exact.forward(lattice)[0], lattice.transitions.T
    alone = _paths.at_tags(_from_messages(lattice, messages), tags)
    into = jax.vmap(_paths.scores_into, (None, 0, 0))(incoming, lattice.positions(), tags)
    given_next = _log_softmax((messages[:-1] + into).T).T
    # Entry t is the log-probability of the tag before position t, given the tag at t.
    terms = _paths.at_tags(given_next, _paths.previous_tags(lattice, tags))

    # A span's steps are those whose earlier position lies in it.
    latest = jnp.append(-1, jnp.where(lattice.mask, jnp.arange(time), lattice.previous))
    after_first, last = jnp.searchsorted(latest, starts), latest[stops]
    total = _paths.range_sums(jnp.where(lattice.mask, terms, 0), after_first, stops)
    return jnp.where(last >= starts, total + alone[last], 0)
