"""The semi-Markov recursions for one sequence, at ``longest x tags + tags²`` terms a position.

One pass runs from the end, and chooses a segment's length apart from its tag:

``begun[t, k] = logsumexp_l(scores[t, l, k] + ended[t + l + 1, k])``
``ended[t, i] = logsumexp_k(transitions[i, k] + begun[t, k])``

The terms of those sums are the probabilities of a length given its tag, and of a tag given the one
before. Marginals, entropy and draws follow them from the front.

Segments compare messages of different positions, so no one normaliser would keep them all small.
A message is a whole number and a remainder instead. Whole numbers subtract exactly, which lets
large scores and long sequences cancel before anything is rounded.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jlogit._core import control
from jlogit._core.arrays import accumulate
from jlogit.crf._exact import finite_max, normalise
from jlogit.crf._information import _log_softmax, _surprise


class Row(NamedTuple):
    """One sequence, without bad values. A segment that runs past `length` scores ``-inf``."""

    scores: Float[Array, "time longest tags"]
    transitions: Float[Array, "tags tags"]
    length: Int[Array, ""]

    def incoming(self, position: Array) -> Float[Array, "tags tags"]:
        """The transitions into a position, transposed. The first segment takes none."""
        return jnp.where(position > 0, self.transitions.T, 0)


class Path(NamedTuple):
    """A segmentation. Where a segment begins, `sizes` is its length; elsewhere it is zero."""

    tags: Int[Array, " time"]
    sizes: Int[Array, " time"]


class Message(NamedTuple):
    """The log-weight ``whole + rest``. Only `rest` has a derivative, or can be ``-inf``."""

    whole: Array
    rest: Array

    def at(self, index: Any) -> "Message":
        return Message(self.whole[index], self.rest[index])

    def plus(self, scores: Array, less: Array) -> Array:
        """``self + scores - less`` for a whole number `less`, with the large parts added first."""
        return ((self.whole - less) + scores) + self.rest

    def share(self, logits: Array) -> Array:
        """The log of a term's share in this sum, given the term less the whole part."""
        # Where the sum is -inf the term is too, and their difference would be NaN.
        return logits - jnp.where(self.rest > -jnp.inf, self.rest, 0)


class Messages(NamedTuple):
    """The result of the pass from the end.

    Attributes:
        begun: ``(time, tags)``, the weight of all from a segment of that tag and start onward.
        ended: ``(time + 1, tags)``, the weight of all that follows a segment of that tag and stop.
        length_logits: The terms of `begun`, less its whole part.
    """

    begun: Message
    ended: Message
    length_logits: Float[Array, "time longest tags"]


def _logsumexp(logits: Array) -> Array:
    return normalise(logits, 0)[1]


def _messages(row: Row, reduce: Callable[[Array], Array] = _logsumexp) -> Messages:
    time, longest, tags = row.scores.shape

    def merge(scores: Array, later: Message) -> tuple[Message, Array]:
        whole = jnp.round(finite_max(later.whole + later.rest + scores, 0))
        logits = later.plus(scores, whole)
        return Message(whole[0], reduce(logits)), logits

    # Recomputing a step in reverse mode keeps tags² numbers per position out of memory.
    @jax.checkpoint
    def step(window: Message, here: tuple[Array, Array]) -> tuple[Message, Messages]:
        position, scores = here
        begun, logits = merge(scores, window)
        ended = merge(row.incoming(position), begun.at(jnp.s_[:, None]))[0]
        ended = Message(ended.whole, jnp.where(position < row.length, ended.rest, 0))
        window = jax.tree.map(lambda new, old: jnp.vstack([new, old[:-1]]), ended, window)
        return window, Messages(begun, ended, logits)

    zeros = jnp.zeros((longest, tags), row.scores.dtype)
    steps = jnp.arange(time), row.scores
    found = control.scan(step, Message(zeros, zeros), steps, reverse=True)[1]
    return found._replace(ended=Message(*(jnp.pad(part, ((0, 1), (0, 0))) for part in found.ended)))


def _tag_logits(row: Row, position: Array, begun: Message, ended: Message) -> Array:
    """Column ``i`` has the logits of the tag that begins at `position`, after tag ``i``."""
    return begun.at(jnp.s_[:, None]).plus(row.incoming(position), ended.whole)


def _steps(messages: Messages) -> tuple[Array, Message, Message, Array]:
    begun, ended, logits = messages
    return jnp.arange(len(logits)), begun, ended.at(jnp.s_[:-1]), logits


class Posterior(NamedTuple):
    """Probabilities of segments.

    Attributes:
        stopping: The probability that a segment of each tag stops just before each position.
        pairs: The expected number of each transition.
    """

    marginals: Float[Array, "time longest tags"]
    stopping: Float[Array, "time tags"]
    pairs: Float[Array, "tags tags"]


def _posterior(row: Row, messages: Messages) -> Posterior:
    """Probability flows from the front. `covering[l]` is that of segments with `l` more to go."""

    @jax.checkpoint
    def step(carry: tuple, here: tuple) -> tuple[tuple, tuple[Array, Array]]:
        (covering, counts), (position, begun, ended, logits) = carry, here
        stopping = covering[0]
        pairs = jnp.exp(ended.share(_tag_logits(row, position, begun, ended))) * stopping
        marginals = jnp.exp(begun.share(logits)) * pairs.sum(1)
        covering = jnp.pad(covering[1:], ((0, 1), (0, 0))) + marginals
        # One segment covers each position. Dividing keeps rounding from building up.
        total = covering.sum()
        counts = accumulate(counts, jnp.where(position > 0, pairs, 0))
        return (covering / jnp.where(total > 0, total, 1), counts), (marginals, stopping)

    # An imagined segment stops before the first position.
    covering = jnp.zeros(row.scores.shape[1:], row.scores.dtype).at[0, 0].set(1)
    start = covering, (jnp.zeros_like(row.transitions),) * 2
    (_, (counts, _)), (marginals, stopping) = control.scan(step, start, _steps(messages))
    return Posterior(marginals, stopping, counts.T)


def marginals(row: Row) -> Float[Array, "time longest tags"]:
    return _posterior(row, _messages(row)).marginals


@jax.custom_jvp
def _normaliser(row: Row) -> tuple[Message, Message, Array]:
    """`begun` and `ended` as constants, and a zero that has the derivative of ``log Z``."""
    return _parts(_messages(row))


def _parts(messages: Messages) -> tuple[Message, Message, Array]:
    rest = messages.ended.rest[0, 0]
    rest = jnp.where(rest > -jnp.inf, rest, 0)
    return *lax.stop_gradient((messages.begun, messages.ended)), rest - lax.stop_gradient(rest)


@partial(_normaliser.defjvp, symbolic_zeros=True)
@control.default_promotion
def _normaliser_jvp(primals: tuple[Row], tangents: tuple[Row]) -> tuple[tuple, tuple]:
    # The derivative of log Z in any score is that score's expected count.
    (row,), (tangent,) = primals, tangents
    messages = _messages(row)
    found, parts = _posterior(row, messages), _parts(messages)
    change = jnp.zeros((), row.scores.dtype)
    for d_score, count in ((tangent.scores, found.marginals), (tangent.transitions, found.pairs)):
        if not isinstance(d_score, SymbolicZero):
            change += jnp.sum(d_score * count)
    return parts, (*jax.tree.map(jnp.zeros_like, parts[:2]), change)


def log_partition(row: Row) -> Float[Array, ""]:
    _, ended, zero = _normaliser(row)
    return ended.whole[0, 0] + ended.rest[0, 0] + zero


def _path_scores(row: Row, path: Path) -> tuple[Array, Array]:
    """The scores of the transition and the segment at each position where one begins."""
    position, tags = jnp.arange(len(path.tags)), path.tags
    transitions = jnp.where(position > 0, row.transitions[jnp.roll(tags, 1), tags], 0)
    return transitions, row.scores[position, path.sizes - 1, tags]


def score(row: Row, path: Path) -> Float[Array, ""]:
    return jnp.where(path.sizes > 0, jnp.add(*_path_scores(row, path)), 0).sum()


def log_prob(row: Row, path: Path) -> Float[Array, ""]:
    """The sum of each tag's and length's conditional log-probability, so no large totals meet."""
    begun, ended, zero = _normaliser(row)
    position, tags = jnp.arange(len(path.tags)), path.tags
    before, inside = ended.at((position, jnp.roll(tags, 1))), begun.at((position, tags))
    after = ended.at((position + path.sizes, tags))
    transitions, scores = _path_scores(row, path)
    terms = before.share(inside.plus(transitions, before.whole))
    terms += inside.share(after.plus(scores, inside.whole))
    return jnp.where(path.sizes > 0, terms, 0).sum() - zero


def entropy(row: Row) -> Float[Array, ""]:
    """By the chain rule: the expected entropy of each choice of a tag and of a length."""
    messages = _messages(row)
    found = _posterior(row, messages)

    @jax.checkpoint
    def term(given: tuple) -> Array:
        (position, begun, ended, logits), stopping, starting = given
        of_tag = _surprise(_log_softmax(_tag_logits(row, position, begun, ended)))
        return (of_tag * stopping).sum() + (_surprise(_log_softmax(logits)) * starting).sum()

    steps = _steps(messages), found.stopping, found.marginals.sum(1)
    return control.map_over(term, steps).sum()


def best_path(row: Row) -> Path:
    """Viterbi's algorithm."""
    row = lax.stop_gradient(row)
    messages = _messages(row, partial(jnp.max, axis=0))
    paths = _walk(row, messages, 1, lambda _, logits: lax.argmax(logits, 1, jnp.int32))
    return Path(paths.tags[0], paths.sizes[0])


def random_paths(key: PRNGKeyArray, row: Row, count: int) -> Path:
    """`count` draws. A choice's key depends on its position alone, so padding changes none."""

    def draw(index: Array, logits: Array) -> Array:
        # Noise added to large logits would be rounded.
        logits = logits - finite_max(logits)
        return jax.random.categorical(jax.random.fold_in(key, index), logits).astype(jnp.int32)

    row = lax.stop_gradient(row)
    return _walk(row, _messages(row), count, draw)


def _walk(
    row: Row, messages: Messages, count: int, choose: Callable[[Array, Array], Array]
) -> Path:
    """`count` paths, by ``choose(index, logits)`` of a tag and a length wherever a segment stops.

    Tags are -1 past the end, and throughout if no path is legal.
    """

    def step(carry: tuple[Array, Array], here: tuple) -> tuple[tuple[Array, Array], Path]:
        (tags, to_go), (position, begun, ended, logits) = carry, here
        transitions = jnp.where(position > 0, row.transitions[tags], 0)
        new_tags = choose(2 * position, begun.plus(transitions, ended.whole[tags, None]))
        sizes = jnp.where(to_go == 0, choose(2 * position + 1, logits.T[new_tags]) + 1, 0)
        tags = jnp.where(to_go == 0, new_tags, tags)
        return (tags, to_go + sizes - 1), Path(tags, sizes)

    tags, sizes = control.scan(step, (jnp.zeros(count, jnp.int32),) * 2, _steps(messages))[1]
    is_used = (jnp.arange(len(tags)) < row.length) & (messages.ended.rest[0, 0] > -jnp.inf)
    return Path(jnp.where(is_used, tags.T, -1), jnp.where(is_used, sizes.T, 0))
